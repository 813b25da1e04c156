"""Notice rows in series: each is so like the rows beside it that they would give it away."""

import math

import torch
from torch import Tensor

from torchparzen._engine import kth_nearest
from torchparzen._estimate.shards import Shards
from torchparzen._process import interruptibly

BLOCKS = 10  # of consecutive rows, which are left out in turn
SERIES_NOTE = f"series: rows resemble those beside them, so {BLOCKS} blocks were left out in turn"
LEAST_ROWS = 60  # in which a series can be noticed
PROBES = 600  # rows whose neighbours are looked at
NEAR = 2  # places, within which a row is beside another
LEAST_SHARE = 0.01  # of rows whose nearest is beside them; fewer move the optimum little
MIXED = 0.55  # of how far in the order the nearest row of another block would be by chance


def _nearest_places(
    probes: Tensor, points: Tensor, places: Tensor, shards: Shards, k: int = 1
) -> Tensor:
    """The place of each probe's k-th nearest point. All processes give the same probes."""
    distances = probes.new_full((k, len(probes)), math.inf)
    where = places.new_zeros(distances.shape)
    for rank in range(min(k, len(points))):
        index = kth_nearest(probes, points, rank + 1)
        distances[rank] = torch.linalg.vector_norm(points[index] - probes, dim=1)
        where[rank] = places[index]
    distances, where = (shards.stacked(x).flatten(0, 1) for x in (distances, where))
    return where.gather(0, distances.argsort(dim=0, stable=True)[k - 1 : k])[0]


def _has_a_sorted_column(samples: Tensor, n: int, shards: Shards) -> bool:
    """Sorted as a whole, or within each of several runs."""
    changes = samples.diff(dim=0)
    up, down = (shards.total(x.sum(0)) for x in (changes > 0, changes < 0))
    return bool(((up.maximum(down) > 9 * up.minimum(down)) & (up + down > 0.3 * n)).any())


def series_blocks(samples: Tensor, points: Tensor, shards: Shards) -> Tensor | None:
    """Labels of consecutive blocks if the rows are a series, else None.

    `points` are the samples without ties, in units of their spread. Sorting independent rows
    also puts neighbours side by side, but then each stretch of rows has a region to itself,
    whereas a series comes back to where it has been.
    """
    first, n = shards.count(len(points), points.device)
    if n < LEAST_ROWS or _has_a_sorted_column(samples, n, shards):
        return None
    places = torch.arange(first, first + len(points), device=points.device)
    is_probe = (places * PROBES) % n < PROBES
    probes, at = (torch.cat(list(shards.each(x[is_probe]))) for x in (points, places))
    lags = (_nearest_places(probes, points, places, shards, 2) - at).abs()
    beside, around = (int((lags <= reach).sum()) for reach in (NEAR, 11 * NEAR))
    # Independent rows that are listed class by class are as often some places apart as beside.
    by_chance = 2 * max((around - beside) / 10, len(at) * 2 * NEAR / n)
    if beside < max(LEAST_SHARE * len(at), by_chance + 3 * math.sqrt(by_chance) + 2):
        return None

    blocks, own, travelled, expected = places * BLOCKS // n, at * BLOCKS // n, 0.0, 0.0
    for block in range(BLOCKS):
        inside, outside = probes[own == block], blocks != block
        reached = _nearest_places(inside, points[outside], places[outside], shards) * BLOCKS // n
        travelled += int((reached - block).abs().sum())
        expected += len(inside) * sum(abs(other - block) for other in range(BLOCKS)) / (BLOCKS - 1)
    return blocks if travelled > MIXED * expected else None


def within_categories(blocks: Tensor, codes: Tensor, shards: Shards) -> Tensor:
    """If the series come category by category, cut each of them in blocks instead.

    A block of all the rows could hold a whole category, which would then seem never to recur.
    """
    if not codes.shape[1]:
        return blocks
    first, n = shards.count(len(codes), codes.device)
    starts = torch.zeros(n - 1, dtype=torch.bool, device=codes.device)
    for column in torch.cat(list(shards.each(codes))).T:
        changes = column.diff() != 0
        if changes.sum() < min(len(interruptibly(torch.unique, column)), n // BLOCKS):
            starts |= changes
    runs = torch.nn.functional.pad(starts.cumsum(0), (1, 0))
    sizes = runs.bincount()
    places = torch.arange(n, device=codes.device) - (sizes.cumsum(0) - sizes)[runs]
    return (places * BLOCKS // sizes[runs])[first : first + len(codes)]
