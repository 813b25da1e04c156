"""A lattice for Gaussians whose widths differ by up to √2, and the bound on its error.

Lengths here are in the level's *base*, the width of its narrowest kernel. Queries have the usual
window, exp(-v²). A sample of width σ has exp(-a v²), with the sharpness a = 1 / (2σ² - 1), so that
the two convolve to exactly its own Gaussian.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchparzen._engine.grid import Grid, Transfer, sum_within
from torchparzen._engine.sweep import Sums, Sweep

VARIANCE_RATIO = 2  # of a level's widest kernel to its narrowest
# Cells on each side of the samples. The last holds no window, so queries are gathered up to three
# cells away, which is as far as the two windows overlap.
MARGIN = 4


def on_grid(grid: Grid, columns: Tensor, border: float) -> Tensor:
    """Which of the points (d, n), in float64, lie at least `border` cells inside the grid."""
    nodes = border * grid.precision.cell
    low = grid.origin + nodes / grid.per_length
    high = grid.origin + (grid.origin.new_tensor(grid.shape) - nodes) / grid.per_length
    inside = torch.ones_like(columns[0], dtype=torch.bool)
    for column, start, stop in zip(columns, low, high, strict=True):
        inside &= (column >= start) & (column <= stop)
    return inside


class Level(NamedTuple):
    """Its sums are float64, with no batch axis and no shift."""

    transfer: Transfer
    grid: Grid  # with a `MARGIN` around all the samples
    base: float  # in the problem's widths
    queries: Tensor  # those on the grid
    samples: Tensor
    variances: Tensor  # of each sample, σ²; float64
    weights: Tensor  # float64

    @property
    def _sharpness(self) -> Tensor:
        return (2 * self.variances - 1).reciprocal_()

    def _heights(self, sharpness: Tensor) -> Tensor:
        """Of the samples' windows, for each pair's term to peak at the sample's weight."""
        d = len(self.grid.shape)
        return self.weights * ((1 + sharpness) / 2) ** (d / 2) * self.grid.precision.quadrature(d)

    @property
    def least_anywhere(self) -> Tensor:
        """The sum beside which all samples more than three cells from a query are negligible."""
        precision = self.grid.precision
        term = math.exp(-((3 * precision.reach) ** 2) / (2 * VARIANCE_RATIO))
        return self.weights.sum() * (term / precision.tolerance)

    def _least_served(self, masses: Tensor) -> Tensor:
        """For each query, the sum beside which what the windows cut off is within the tolerance.

        A query's window leaves out nodes that weigh under exp(-reach²), and that matter up to two
        cells away. A sample's cuts off less than exp(-a (2 reach)²) of a pair's peak on each side
        of each axis. That is charged for the samples within three cells, whose masses lie within
        four and add up to more than their weights.
        """
        grid, precision, d = self.grid, self.grid.precision, len(self.grid.shape)
        of_cells, squared_reach = grid.by_cell(masses), precision.reach**2
        of_samples = 2 * d * math.exp(-4 * squared_reach / (2 * VARIANCE_RATIO - 1))
        lost = sum_within(of_cells, 2, 1).mul_(math.exp(-squared_reach))
        lost.add_(sum_within(of_cells, 4, 1), alpha=of_samples)
        lost.add_(self.weights.sum(), alpha=self.transfer.noise(self.samples) * 2 ** (d / 2))
        least = functional.pad(lost.div_(precision.tolerance), (1,) * 2 * d, value=math.inf)
        return least[grid.cells(self.queries)]

    def forward(self, sweep: Sweep) -> tuple[Sums, Tensor]:
        """The queries' sums, and how large each one's whole sum must be for them to serve."""
        transfer, grid, d = self.transfer, self.grid, len(self.grid.shape)
        sharpness = self._sharpness
        heights = self._heights(sharpness)
        masses = transfer.spread(grid, self.samples, heights, sharpness)
        rows = transfer.gather(grid, masses, self.queries, sweep.first).double()
        total, second = rows[:, 0], None
        first = rows[:, 1 : 1 + d] * (2 / self.base) if sweep.first else None
        if sweep.second:
            # A term times u²/σ² is the term plus σ² times its second derivative.
            scaled = transfer.spread(grid, self.samples, heights * self.variances, sharpness)
            rows = transfer.gather(grid, scaled, self.queries, True).double()
            second = 4 * rows[:, 1 + d :] + (total - 2 * rows[:, 0])[:, None]
        return Sums(total.new_zeros(()), total, first, second), self._least_served(masses)

    def backward(self, sweep: Sweep, gain: Tensor) -> Sums:
        """The samples' sums, from the queries' gain."""
        transfer, grid, d = self.transfer, self.grid, len(self.grid.shape)
        sharpness, moments = self._sharpness, sweep.first or sweep.second
        masses = transfer.spread(grid, self.queries, gain)
        rows = transfer.gather(grid, masses, self.samples, moments, sharpness)
        rows, a = rows * self._heights(sharpness)[:, None], sharpness[:, None]
        first = rows[:, 1 : 1 + d] * (a * (2 / self.base)) if sweep.first else None
        # As above, with σ² = (1 + a) / 2a.
        second = a * (2 * (1 + a) * rows[:, 1 + d :] - rows[:, :1]) if sweep.second else None
        return Sums(rows.new_zeros(()), rows[:, 0], first, second)
