"""The geometry of a lattice, and the bound on what its truncated windows lose."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from torchparzen._engine.ordering import probe
from torchparzen._engine.pointers import Misfit, require, require_points


class Precision(NamedTuple):
    spacing: float  # between nodes, in bandwidths
    window: int  # nodes along an axis that one point touches
    tolerance: float  # the largest relative error of a sum that the lattice may serve

    @property
    def cell(self) -> int:
        return self.window // 2

    def window_for(self, sharpness: Tensor | None) -> int:
        """Points with a sharpness of their own have twice the usual window; see `Transfer`."""
        return self.window if sharpness is None else 2 * self.window

    @property
    def reach(self) -> float:
        """Distance, in bandwidths, from a point to the nearest node outside its window."""
        return self.spacing * self.window / 2

    def quadrature(self, d: int) -> float:
        """What turns a sum over nodes of two windows' weights into the Gaussian's profile."""
        return (self.spacing / math.sqrt(math.pi / 2)) ** d

    @property
    def aliasing(self) -> float:
        """Relative error of the trapezoid rule along one axis."""
        return 2 * math.exp(-((math.pi / self.spacing) ** 2) / 2)


PRECISION = {torch.float32: Precision(0.5625, 16, 4e-5), torch.float64: Precision(0.42, 28, 5e-11)}
MARGIN = 3  # cells on each side of the samples that a grid is fitted to


class Grid(NamedTuple):
    """Node ``i`` lies at ``origin + i / per_length``. A *cell* is a block of half a window."""

    origin: Tensor  # (d,), float64
    per_length: Tensor  # (d,), float64
    shape: tuple[int, ...]  # whole cells
    precision: Precision
    complete: bool  # whether every sample's window is known to lie inside

    @property
    def nodes(self) -> int:
        return math.prod(self.shape)

    @property
    def cell_shape(self) -> tuple[int, ...]:
        return tuple(size // self.precision.cell for size in self.shape)

    def check(
        self,
        points: Tensor,
        sharpness: Tensor | None,
        weights: Tensor | None = None,
        masses: Tensor | None = None,
    ) -> None:
        """Raise `Misfit` unless a `Transfer` of these stays inside every tensor."""
        require_points("points", points, 2)
        (count, d), window = points.shape, self.precision.window_for(sharpness)
        fits = len(self.shape) == d and 1 <= d <= 3 and self.precision == PRECISION[points.dtype]
        if not fits or min(self.shape) < window or self.nodes >= 2**31:  # indices have 32 bits
            raise Misfit(
                f"A grid of shape {self.shape} with windows of {window} nodes cannot serve "
                f"{points.dtype} points of {d} features."
            )
        for name, x, shape in (
            ("origin", self.origin, (d,)),
            ("per_length", self.per_length, (d,)),
            ("sharpness", sharpness, (count,)),
            ("weights", weights, (count,)),
            ("masses", masses, self.shape),
        ):
            if x is not None:
                require(name, x, shape, torch.float64, points.device)

    def cells(self, points: Tensor) -> tuple[Tensor, ...]:
        """Along each axis, the index of the cell that holds each point, or is nearest."""
        place = (points - self.origin).mul_(self.per_length / self.precision.cell).nan_to_num_()
        for column, count in zip(place.unbind(1), self.cell_shape, strict=True):
            column.clamp_(0, count - 1)
        return place.long().unbind(1)

    def by_cell(self, masses: Tensor) -> Tensor:
        for axis in range(len(self.shape)):
            masses = masses.unflatten(axis, (-1, self.precision.cell)).sum(axis + 1)
        return masses

    def least_served(self, masses: Tensor, total_weight: Tensor | float, noise: float) -> Tensor:
        """For each cell, the sum above which a query's error is within the tolerance.

        Windows cut off at most exp(-reach²) of a pair's peak on each side of each axis, whatever
        its distance. That is charged for the weight within two cells of the query, read
        from the spread `masses`; for the rest, the kernel itself is negligible. The `noise` is
        that of `Transfer`.
        """
        precision, d = self.precision, len(self.shape)
        # Border cells hold no whole window; those behind them are near any dropped sample.
        border = 1 if self.complete else MARGIN
        near = sum_within(self.by_cell(masses), 2, border)
        weight_of_mass = (precision.spacing / math.sqrt(math.pi)) ** d
        cut = 2 * d * math.exp(-(precision.reach**2)) * weight_of_mass
        # A window's weights add up to 2^(d/2).
        far = math.exp(-((2 * precision.reach - 1.5) ** 2) / 2) + noise * 2 ** (d / 2)
        least = near.mul_(cut / precision.tolerance)
        least.add_(total_weight, alpha=far / precision.tolerance)
        return functional.pad(least, (border,) * 2 * d, value=math.inf)


def sum_within(of_cells: Tensor, radius: int, border: int) -> Tensor:
    """For each cell but those of a `border`, the sum over the cells up to `radius` away."""
    near = functional.pad(of_cells, (radius - border,) * 2 * of_cells.ndim)
    for axis in range(near.ndim):
        near = near.unfold(axis, 2 * radius + 1, 1).sum(-1)
    return near


class Outline(NamedTuple):
    """A grid's middle and shape, which make a valid grid for any samples and any width."""

    middle: Tensor  # (d,), float64
    half: Tensor  # (d,), float64: half the shape, so that no call copies it to the device
    shape: tuple[int, ...]

    @classmethod
    def of(cls, grid: Grid) -> Outline:
        half = grid.origin.new_tensor([size / 2 for size in grid.shape])
        return cls(grid.origin.addcdiv(half, grid.per_length), half, grid.shape)

    def grid(self, width: Tensor) -> Grid:
        precision = PRECISION[width.dtype]
        step = width.double() * precision.spacing
        origin = self.middle.addcmul(self.half, step, value=-1)
        return Grid(origin, step.reciprocal_(), self.shape, precision, complete=False)


class Transfer(Protocol):
    """Moves weight between points and nodes.

    Points are (n, d). A point weighs exp(-a‖v‖²) at a node v bandwidths away, where its
    `sharpness` a is one unless given. That, weights and masses are float64. The last two may be
    negative.
    """

    def error(self, dtype: torch.dtype) -> float:
        """The relative error that a spread and a gather add."""

    def noise(self, points: Tensor) -> float:
        """The most that spreading them errs at any node, as a share of all their weight."""

    def spread(
        self, grid: Grid, points: Tensor, weights: Tensor | None, sharpness: Tensor | None = None
    ) -> Tensor:
        """The mass at each node."""

    def gather(
        self,
        grid: Grid,
        masses: Tensor,
        points: Tensor,
        moments: bool,
        sharpness: Tensor | None = None,
    ) -> Tensor:
        """Rows of Σ mass·exp(-a‖v‖²), then with `moments` the same times v and v²."""

    def carry(
        self, grid: Grid, sources: Tensor, weights: Tensor | None, values: Tensor, targets: Tensor
    ) -> Tensor:
        """At each target, the sum of the sources' values (n, c) times weight and Gaussian."""
        found, quadrature = [], grid.precision.quadrature(len(grid.shape))
        for column in weighted_columns(values, weights):
            masses = self.spread(grid, sources, column).mul_(quadrature)
            found.append(self.gather(grid, masses, targets, False))
        return torch.cat(found, 1)


def weighted_columns(values: Tensor, weights: Tensor | None) -> Iterator[Tensor]:
    for column in values.T:
        yield column.double().contiguous() if weights is None else column * weights


def fit_grid(
    samples: Tensor, width: Tensor, max_nodes: float, slack: float = 0, margin: int = MARGIN
) -> Grid | None:
    """A grid over all the (n, d) samples if it fits, else over most of them, else None.

    It reaches beyond them on each side by the share `slack` of their range, and `margin` cells.
    """
    precision = PRECISION[samples.dtype]

    def around(low: Tensor, high: Tensor, complete: bool) -> Grid | None:
        origin, per_length, shape = [], [], []
        for start, stop, length in torch.stack([low, high, width], 1).tolist():
            step, beyond = length * precision.spacing, slack * (stop - start)
            if not (step > 0 and (span := (stop - start + 2 * beyond) / step) <= max_nodes):
                return None
            origin.append(start - beyond - margin * precision.cell * step)
            per_length.append(1 / step)
            shape.append((int(span / precision.cell) + 1 + 2 * margin) * precision.cell)
        if math.prod(shape) > max_nodes:
            return None
        both = torch.tensor([origin, per_length], dtype=torch.float64, device=samples.device)
        return Grid(both[0], both[1], tuple(shape), precision, complete)

    columns = samples.T.contiguous()
    if grid := around(columns.amin(1), columns.amax(1), complete=True):
        return grid
    ranked = probe(samples, min(4096, max(256, len(samples) // 32))).sort(0).values
    for trim in sorted({len(ranked) // share for share in (8192, 512, 64, 16)}):
        if grid := around(ranked[trim], ranked[-1 - trim], complete=False):
            return grid
    return None
