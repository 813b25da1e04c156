"""Group the rows that would give each other's targets away: copies, and rows in series."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchparzen._estimate.data import Data
from torchparzen._estimate.rounding import spread_over_cells
from torchparzen._learning.copies import FEW_LEVELS, fingerprints
from torchparzen._learning.screening import describe_columns, varying_numbers
from torchparzen._learning.series import SERIES_NOTE, series_blocks, within_categories
from torchparzen._process import interruptibly

REPLICATED = 1.2  # distinct rows for each distinct point, from which points are replicates
CELLS_A_ROW = 4  # in a table with more cells, rows seldom meet by chance


def _count(values: Tensor) -> int:
    return len(interruptibly(torch.unique, values))


def _is_table(data: Data) -> bool:
    """Whether the features have so few combinations that unseen rows will fall on the samples."""
    levels = [_count(column) for column in data.samples.T]
    are_few = all(levels[k] <= FEW_LEVELS for k in data.continuous)
    return are_few and math.prod(levels) <= CELLS_A_ROW * data.count


def copies(data: Data, targets: Tensor) -> Tensor | None:
    """Labels that join equal rows, unless a new row would be as likely to equal a sample."""
    keys = fingerprints(torch.cat([data.samples.to(targets), targets], 1))
    distinct, labels = interruptibly(torch.unique, keys, return_inverse=True)
    if (rows := len(distinct)) in (1, data.count):
        return None
    if rows > REPLICATED * _count(fingerprints(data.samples)):
        # Measurements at one point differ, so they tie by chance only on a coarse scale.
        by_chance = 2 * _count(fingerprints(targets)) <= rows or rows <= FEW_LEVELS
    else:
        by_chance = _is_table(data)
    return None if by_chance else labels


def _blocks(data: Data) -> Tensor | None:
    numbers = data.select(varying_numbers(data))
    if not numbers.continuous:
        return None
    numbers = replace(numbers, samples=numbers.unwrapped(), weights=None, domain=None)
    columns = describe_columns(numbers)
    points = spread_over_cells(numbers.samples, [x.step for x in columns], data.shards)
    points = points / points.new_tensor([x.spread for x in columns])
    if (blocks := series_blocks(numbers.samples, points, data.shards)) is None:
        return None
    return within_categories(blocks, data.samples[:, data.categorical], data.shards)


def leaking_groups(data: Data, targets: Tensor, notes: list[str]) -> Tensor:
    """A label for each row, which is its own unless it leaks."""
    if (labels := copies(data, targets)) is None:
        labels = firsts = torch.arange(data.count, device=targets.device)
    else:
        places = torch.arange(data.count, device=labels.device)
        firsts = places.scatter_reduce(0, labels, places, "amin", include_self=False)[labels]
        notes.append("copies: equal rows were left out together")
    kept, place = interruptibly(torch.unique, firsts, return_inverse=True)
    if (blocks := _blocks(data.with_rows(data.samples[kept], None))) is not None:
        notes.append(SERIES_NOTE)
        return blocks[place]
    return labels
