"""The geometry of a lattice, and the bound on what its truncated windows lose."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from torchparzen._engine.ordering import probe


class Precision(NamedTuple):
    spacing: float  # between nodes, in bandwidths
    window: int  # nodes along an axis that one point touches
    tolerance: float  # the largest relative error of a sum that the lattice may serve

    @property
    def reach(self) -> float:
        """Distance, in bandwidths, from a point to the nearest node outside its window."""
        return self.spacing * self.window / 2

    @property
    def aliasing(self) -> float:
        """Relative error of the trapezoid rule along one axis."""
        return 2 * math.exp(-((math.pi / self.spacing) ** 2) / 2)


PRECISION = {torch.float32: Precision(0.5625, 16, 4e-5), torch.float64: Precision(0.42, 28, 5e-11)}


class Grid(NamedTuple):
    """Node ``i`` lies at ``origin + i * step``."""

    origin: Tensor  # (d,), float64
    step: Tensor  # (d,), float64
    shape: tuple[int, ...]  # multiples of half a window
    precision: Precision
    complete: bool  # whether every sample's window lies inside
    centre: Tensor  # (d,), a point amid the samples, which the grid's middle may be far from

    @property
    def nodes(self) -> int:
        return math.prod(self.shape)

    def cells(self, points: Tensor) -> Tensor:
        """The flat index of the block of half a window that holds each point, or is nearest."""
        block = self.precision.window // 2
        place = ((points - self.origin) / (self.step * block)).nan_to_num_()
        index = torch.zeros(len(points), dtype=torch.int64, device=points.device)
        for axis, size in enumerate(self.shape):
            index = index * (size // block) + place[:, axis].clamp(0, size // block - 1).long()
        return index

    def error_by_cell(self, masses: Tensor, total_weight: float) -> Tensor:
        """A bound, for a query in each cell, on the sum that windows cut off.

        A pair loses at most exp(-reach²) of its peak on each side of each axis, whatever
        its distance. That is charged for the weight within two cells of the query, read
        from the spread `masses`; for the rest, the kernel itself is negligible.
        """
        precision, d = self.precision, len(self.shape)
        block = precision.window // 2
        near = masses
        for axis in range(d):
            near = near.unflatten(axis, (-1, block)).sum(axis + 1)
        for _ in range(d):
            near = functional.pad(near, (2, 2)).unfold(-1, 5, 1).sum(-1).movedim(-1, 0)
        weight = near * (precision.spacing / math.sqrt(math.pi)) ** d
        far = math.exp(-((2 * precision.reach - 1.5) ** 2) / 2) * total_weight
        error = weight * (2 * d * math.exp(-(precision.reach**2))) + far
        # Border cells hold no whole window; those behind them are near any dropped sample.
        border = 1 if self.complete else 3
        inner = error[(slice(border, -border),) * d]
        return functional.pad(inner, (border,) * 2 * d, value=math.inf).flatten()


class Transfer(Protocol):
    """Moves weight between points and nodes.

    Points are (n, d). Weights and masses are float64, and may be negative.
    """

    def error(self, dtype: torch.dtype) -> float:
        """The relative error that a spread and a gather add."""

    def noise(self, points: Tensor) -> float:
        """The most that spreading them errs at any node, as a share of all their weight."""

    def spread(self, grid: Grid, points: Tensor, weights: Tensor | None) -> Tensor:
        """The mass at each node."""

    def gather(self, grid: Grid, masses: Tensor, points: Tensor, moments: bool) -> Tensor:
        """Rows of Σ mass·exp(-‖v‖²), then with `moments` the same times v and v²."""


def fit_grid(samples: Tensor, width: Tensor, max_nodes: float) -> Grid | None:
    """A grid over all the (n, d) samples if it fits, else over most of them, else None."""
    precision = PRECISION[samples.dtype]
    block = precision.window // 2
    margin = 3  # blocks
    step = width.double() * precision.spacing

    centre = probe(samples, 63).median(0).values

    def around(low: Tensor, high: Tensor, complete: bool) -> Grid | None:
        blocks = ((high.double() - low) / step / block).floor() + 1 + 2 * margin
        if not blocks.prod() * block ** len(step) <= max_nodes:
            return None
        shape = tuple(int(count) * block for count in blocks.tolist())
        return Grid(low - margin * block * step, step, shape, precision, complete, centre)

    columns = samples.T.contiguous()
    if grid := around(columns.amin(1), columns.amax(1), complete=True):
        return grid
    ranked = probe(samples, min(4096, max(256, len(samples) // 32))).sort(0).values
    for trim in sorted({len(ranked) // share for share in (8192, 512, 64, 16)}):
        if grid := around(ranked[trim], ranked[-1 - trim], complete=False):
            return grid
    return None
