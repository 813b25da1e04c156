"""Find what in real data misleads the likelihood: rounding, copies and gross outliers.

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
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._estimate.shards import Shards
from torchparzen._kernels import GAUSSIAN

NOTICEABLE_COPIES = 0.1  # below this share of the rows, copies move the optimum little
UNEXPLAINED_COPIES = 10  # times the number of tied pairs that rounding explains
FEW_ROWS = 10


class Column(NamedTuple):
    centre: float
    spread: float  # the standard deviation of the bulk, unmoved by outliers
    step: float  # the rounding step; zero if no two values tie
    cell: float  # the resolution at which values can tie by rounding
    on_grid: bool


def _count(shards: Shards, values: Tensor) -> int:
    return int(shards.total(values.sum()))


def _gaps_to_other_values(ordered: Tensor, shards: Shards) -> Tensor:
    gaps = torch.full_like(ordered, math.inf)
    ends = ordered.new_tensor([-math.inf, math.inf])
    for shard in shards.each(ordered):
        padded = torch.cat([ends[:1], shard, ends[1:]])
        above = padded[torch.searchsorted(shard, ordered, right=True) + 1] - ordered
        gaps = gaps.minimum(above).minimum(ordered - padded[torch.searchsorted(shard, ordered)])
    return gaps


def describe_column(values: Tensor, deviation: float, shards: Shards) -> Column:
    ordered = values.sort().values
    n = shards.count(len(ordered), ordered.device)[1]
    low, lower, centre, upper, high = shards.quantiles(ordered, [0.1, 0.25, 0.5, 0.75, 0.9], True)
    # Among a few rows, the outer quantiles may be the outliers themselves.
    spread = ((high - low) / 2.563 if n >= FEW_ROWS else (upper - lower) / 1.349) or deviation

    def pairs_within(radius: float) -> int:
        near = shards.ranks(ordered, ordered + radius, right=True) - shards.ranks(
            ordered, ordered - radius
        )
        return _count(shards, near) - n

    if (shards.size == 1 and bool((ordered.diff() > 0).all())) or (tied := pairs_within(0)) == 0:
        return Column(centre, spread, 0.0, 0.0, False)
    gaps = _gaps_to_other_values(ordered, shards)
    smallest, typical = shards.quantiles(gaps, [0, 0.5])
    # The smallest gap misleads when most values are coarser, so the step is read from the
    # share of ties among the pairs within about one bandwidth.
    window = 2 * min(deviation, (upper - lower) / 1.349 or spread) * n**-0.2
    radius = (max(1, window // typical) + 0.5) * typical
    step = max(typical, 2 * radius * tied / pairs_within(radius))
    on_grid = 3 * _count(shards, (gaps - typical).abs() < 0.05 * typical) > n
    return Column(centre, max(spread, step), step, typical if on_grid else smallest, on_grid)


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
    def of(cls, rows: Tensor, last: Tensor, shards: Shards) -> "Copies":
        """Rows marked `last` count as coming after their other copies."""
        keys, order = (fingerprints(rows) & ~1 | last).sort(stable=True)
        first_key, last_key = keys & ~1, keys | 1
        count = torch.zeros_like(order)
        earlier = torch.arange(len(order), device=order.device) - torch.searchsorted(keys, keys)
        for rank, shard in enumerate(shards.each(keys)):
            start = torch.searchsorted(shard, first_key)
            count += torch.searchsorted(shard, last_key, right=True) - start
            earlier += torch.searchsorted(shard, keys, right=rank < shards.rank) - start
        return cls(*(torch.empty_like(order).scatter_(0, order, x) for x in (count, earlier)))

    def repetitions(self, shards: Shards) -> int:
        """How many times the whole data set is repeated."""
        local = int(np.gcd.reduce(self.multiplicity.unique().cpu().numpy(), initial=0))
        return math.gcd(*shards.stacked(self.multiplicity.new_tensor(local)).tolist())


def _gaussian(setup: Setup, scale: list[float]) -> Estimate:
    bandwidth = Bandwidth.unchecked(setup.data.samples.new_tensor(scale))
    return replace(setup, kernel=GAUSSIAN).estimate(bandwidth)


def are_true_copies(setup: Setup, columns: list[Column], copies: Copies) -> bool:
    """Whether equal rows are copies, as in a bootstrap, rather than ties from rounding."""
    shards, n = setup.data.shards, setup.data.count
    redundant = _count(shards, copies.earlier > 0)
    if redundant < NOTICEABLE_COPIES * n:
        return False
    # Off a grid and with few copies of each row, merging them cannot flatten the density.
    if redundant < 0.7 * n and not all(column.on_grid for column in columns):
        return True
    factor = n ** (-1 / (len(columns) + 4))
    pilot = _gaussian(setup, [column.spread * factor for column in columns])
    log_cell = sum(math.log(column.cell) for column in columns)
    explained = (n - 1) * shards.total((pilot.at(pilot.data.samples) + log_cell).exp().sum())
    excess = _count(shards, copies.multiplicity - 1) / max(float(explained), 1e-300)
    # Merging flattens only a grid whose cells are mostly occupied; elsewhere less proof will do.
    occupancy = float(explained) / (n * (n - 1)) * (n - redundant)
    return excess > (UNEXPLAINED_COPIES if occupancy > 0.5 else 3)


def find_outliers(setup: Setup, columns: list[Column]) -> Tensor:
    """Rows that are far, in units of the data's spread, from all or nearly all others."""
    shards, samples, n = setup.data.shards, setup.data.samples, setup.data.count
    if n < 5:
        return samples.new_zeros(len(samples), dtype=torch.bool)
    wide = _gaussian(setup, [column.spread for column in columns])
    peak = -GAUSSIAN.log_mass(len(columns)) - wide.bandwidth.scale.log().sum()
    log_neighbours = wide.leave_out() - peak + math.log(n - 1)
    offsets = (
        samples - samples.new_tensor([column.centre for column in columns])
    ) / wide.bandwidth.scale
    radius = torch.linalg.vector_norm(offsets, dim=1)

    if n < FEW_ROWS:  # spreads are rough, so only the grossest count
        return radius > 25 * max(1, *shards.quantiles(radius, [0.5]))

    # Each limit is also a multiple of the ninth decile, as distances grow with the dimension.
    (usual_isolation,), (usual_radius,) = (
        shards.quantiles(x, [0.89]) for x in (-log_neighbours, radius)
    )
    alone = -log_neighbours > max(8.0, 4 * usual_isolation)
    return alone | (radius > max(10.0, 4 * usual_radius)) & (log_neighbours < math.log(10))
