"""Tell rows that are copies, as in a bootstrap, from rows that tie by rounding.

Everything here takes data with no weights and no bounds, and reaches other processes'
rows only through `Shards`.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.rounding import Column
from torchparzen._estimate.shards import Shards
from torchparzen._kernels import GAUSSIAN
from torchparzen._process import interruptibly, search_sorted

NOTICEABLE_COPIES = 0.1  # below this share of the rows, copies move the optimum little
UNEXPLAINED_COPIES = 10  # times the number of tied pairs that rounding explains
MOSTLY_COPIES = 0.7  # a share of the rows that is far beyond a bootstrap's
FEW_LEVELS = 20  # with no more values in any column, equal rows are the cells of a table


def _count(shards: Shards, values: Tensor) -> int:
    return int(shards.total(values.sum()))


def fingerprints(rows: Tensor) -> Tensor:
    """A 64-bit hash of each row."""
    bits = (rows + 0.0).view(torch.int64 if rows.dtype == torch.float64 else torch.int32)
    hashes = torch.zeros(len(rows), dtype=torch.int64, device=rows.device)
    for column in bits.unbind(1):
        hashes = hashes + column
        for multiplier in (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15):
            hashes = (hashes ^ (hashes >> 30 & 2**34 - 1)) * multiplier
    return hashes


class Copies(NamedTuple):
    multiplicity: Tensor  # for each row, how many rows equal it, itself included
    earlier: Tensor  # and how many of those come before it

    @classmethod
    def of(cls, rows: Tensor, last: Tensor, shards: Shards) -> Copies:
        """Rows marked `last` count as coming after their other copies."""
        keys, order = interruptibly(torch.sort, fingerprints(rows) & ~1 | last, stable=True)
        first_key, last_key = keys & ~1, keys | 1
        count = torch.zeros_like(order)
        earlier = torch.arange(len(order), device=order.device) - search_sorted(keys, keys)
        for rank, shard in enumerate(shards.each(keys)):
            start = search_sorted(shard, first_key)
            count += search_sorted(shard, last_key, right=True) - start
            earlier += search_sorted(shard, keys, right=rank < shards.rank) - start
        return cls(*(torch.empty_like(order).scatter_(0, order, x) for x in (count, earlier)))

    def redundant(self, shards: Shards) -> int:
        """How many rows equal an earlier one."""
        return _count(shards, self.earlier > 0)

    def repetitions(self, shards: Shards) -> int:
        """How many times the whole data set is repeated."""
        local = int(np.gcd.reduce(self.multiplicity.unique().cpu().numpy(), initial=0))
        return math.gcd(*shards.stacked(self.multiplicity.new_tensor(local)).tolist())


def are_true_copies(setup: Setup, columns: list[Column], copies: Copies) -> bool:
    """Whether equal rows are copies, as in a bootstrap, rather than ties from rounding."""
    shards, n = setup.data.shards, setup.data.count
    redundant = copies.redundant(shards)
    if redundant < NOTICEABLE_COPIES * n:
        return False
    # Off a grid and with few copies of each row, merging them cannot flatten the density.
    if redundant < MOSTLY_COPIES * n and not all(column.on_grid for column in columns):
        return True
    factor = n ** (-1 / (len(columns) + 4))
    scale = setup.data.samples.new_tensor([column.spread * factor for column in columns])
    pilot = replace(setup, kernel=GAUSSIAN).estimate(Bandwidth.unchecked(scale))
    log_cell = sum(math.log(column.cell) for column in columns)
    explained = (n - 1) * shards.total((pilot.at(pilot.data.samples) + log_cell).exp().sum())
    excess = _count(shards, copies.multiplicity - 1) / max(float(explained), 1e-300)
    # Merging flattens only a grid whose cells are mostly occupied; elsewhere less proof will do.
    occupancy = float(explained) / (n * (n - 1)) * (n - redundant)
    return excess > (UNEXPLAINED_COPIES if occupancy > 0.5 else 3)
