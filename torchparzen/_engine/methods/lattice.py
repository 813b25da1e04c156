"""Gaussian sums in up to three dimensions, in time linear in the number of points.

A Gaussian is the convolution of two narrower ones, and the trapezoid rule on that
integral converges exponentially. So the other points are *spread* onto a lattice with
weights ``exp(-v²)``, ``v`` in bandwidths, and each own point *gathers* from it with the
same weights. A query whose error bound is too large goes to an exact route instead.
"""

import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from torchparzen._engine.methods.grid import Grid
from torchparzen._engine.problem import Pairs, Runner, Sums, Sweep
from torchparzen._engine.methods.pruned import PrunedRoute, skipped_share
from torchparzen._kernels import GAUSSIAN

MAX_FEATURES = 3


class Transfer(Protocol):
    """Moves weight between points (n, d) and a grid."""

    def error(self, dtype: torch.dtype) -> float:
        """The relative error that a spread and a gather add."""

    def spread(self, grid: Grid, points: Tensor, weights: Tensor | None) -> Tensor:
        """The float64 mass at each node."""

    def gather(self, grid: Grid, masses: Tensor, points: Tensor, moments: bool) -> Tensor:
        """Rows of Σ mass·exp(-‖v‖²) in float64, then with `moments` the same times v and v²."""


class SweptTransfer:
    """A transfer by pruned sweeps between points and nodes, deterministic on a GPU."""

    def __init__(self, run: Runner) -> None:
        self._run = run

    def error(self, dtype: torch.dtype) -> float:
        return 2 * skipped_share(dtype)

    def _sum(self, own: Tensor, other: Tensor, logs: Tensor | None, moments: bool) -> Tensor:
        width = own.new_full((1, own.shape[1]), math.sqrt(0.5))
        pairs = Pairs(own[None], other[None], width, None if logs is None else logs[None].to(own))
        sums = PrunedRoute(self._run, pairs)(Sweep(GAUSSIAN, pairs, moments, moments))
        columns = [sums.total[0, :, None]]
        if sums.first is not None and sums.second is not None:
            columns += [sums.first[0] * math.sqrt(0.5), sums.second[0] / 2]
        return torch.cat(columns, 1) * sums.shift[0, :, None].double().exp2()

    @staticmethod
    def _in_bandwidths(grid: Grid, points: Tensor) -> tuple[Tensor, Tensor]:
        """The points and the nodes, measured from the grid's centre."""
        axes = [torch.arange(size, device=points.device) for size in grid.shape]
        nodes = (
            torch.cartesian_prod(*axes).view(grid.nodes, -1)
            + (grid.origin - grid.centre) / grid.step
        )
        places, spacing = (points - grid.centre.double()) / grid.step, grid.precision.spacing
        return (places * spacing).to(points), (nodes * spacing).to(points)

    def spread(self, grid: Grid, points: Tensor, weights: Tensor | None) -> Tensor:
        points, nodes = self._in_bandwidths(grid, points)
        logs = None if weights is None else weights.log()
        return self._sum(nodes, points, logs, moments=False).view(grid.shape)

    def gather(self, grid: Grid, masses: Tensor, points: Tensor, moments: bool) -> Tensor:
        points, nodes = self._in_bandwidths(grid, points)
        return self._sum(points, nodes, masses.flatten().log(), moments)


class LatticeRoute:
    """Runs the sweeps of one problem, which has no groups or leaves each row out of its own sum."""

    def __init__(
        self, grid: Grid, transfer: Transfer, floor: Tensor | None, exact: Callable[[Sweep], Runner]
    ) -> None:
        self._grid, self._transfer, self._floor, self._plan_exact = grid, transfer, floor, exact
        self._unserved = torch.empty(0)
        self._exact: Runner | None = None

    def __call__(self, sweep: Sweep) -> Sums:
        return self._forward(sweep) if sweep.upstream is None else self._backward(sweep)

    def _gather(self, sweep: Sweep, masses: Tensor) -> Tensor:
        """Rows of the total and, if wanted, of the first and second moments."""
        points = sweep.sides[0][0]
        d = points.shape[1]
        masses = masses * (self._grid.precision.spacing / math.sqrt(math.pi / 2)) ** d
        rows = self._transfer.gather(self._grid, masses, points, sweep.first or sweep.second)
        if rows.shape[1] > 1:
            # Differentiating the convolution gives u = 2v and u² = 4v² - 1 under the sum.
            rows[:, 1 : 1 + d] *= 2
            rows[:, 1 + d :].mul_(4).sub_(rows[:, :1])
        return rows

    @staticmethod
    def _as_sums(sweep: Sweep, rows: Tensor) -> Sums:
        sums, d = sweep.empty_sums(), sweep.pairs.width.shape[1]
        columns = Sums(rows.new_zeros(()), rows[:, 0], rows[:, 1 : 1 + d], rows[:, 1 + d :])
        sums.fill(0, columns)
        return sums

    def _forward(self, sweep: Sweep) -> Sums:
        grid, pairs = self._grid, sweep.pairs
        queries, samples = pairs.queries[0], pairs.samples[0]
        weights = None if pairs.log_weights is None else pairs.log_weights[0].double().exp()
        masses = self._transfer.spread(grid, samples, weights)
        rows = self._gather(sweep, masses)

        # A query is served if its error bound is within the tolerance of its `size`.
        size, tolerance = rows[:, 0], grid.precision.tolerance
        if pairs.query_groups is not None:
            own_weight = 1.0 if weights is None else weights
            size = size.sub_(own_weight) - own_weight * (self._own_error(sweep) / tolerance)
        if self._floor is not None:
            size = size.add(self._floor.double().exp_(), alpha=1 / 8)
        weight = len(samples) if weights is None else weights.sum().item()
        least = grid.error_by_cell(masses, weight) / tolerance
        if grid.complete:
            # The largest bound clears most rows at once; a total of zero may be off the grid.
            cleared = size > least.nan_to_num(posinf=0).amax()
            doubtful = (
                ~cleared if self._floor is None else ~cleared | (rows[:, 0] == 0)
            ).nonzero()[:, 0]
        else:
            doubtful = torch.arange(len(queries), device=queries.device)
        self._unserved = doubtful[size[doubtful] <= least[grid.cells(queries[doubtful])]]

        sums = self._as_sums(sweep, rows)
        if len(self._unserved):
            rest = sweep.take_queries(self._unserved)
            self._exact = self._exact or self._plan_exact(rest)
            sums.fill((slice(None), self._unserved), self._exact(rest))
        return sums

    def _own_error(self, sweep: Sweep) -> float:
        """The error of a row's own term, which stays when that term is taken away."""
        samples = sweep.pairs.samples
        aliasing = samples.shape[2] * self._grid.precision.aliasing
        return aliasing + self._transfer.error(samples.dtype)

    def _backward(self, sweep: Sweep) -> Sums:
        assert sweep.upstream is not None
        pairs = sweep.pairs
        gain = sweep.upstream.gain[0].double().index_fill(0, self._unserved, 0)
        size = 1 + 2 * pairs.width.shape[1] * (sweep.first or sweep.second)
        rows = gain.new_zeros(pairs.samples.shape[1], size)
        for sign in (1, -1):
            if (part := (sign * gain).clamp_min_(0)).any():
                masses = self._transfer.spread(self._grid, pairs.queries[0], part)
                rows.add_(self._gather(sweep, masses), alpha=sign)
        if pairs.query_groups is not None:
            rows[:, 0] -= gain
        if pairs.log_weights is not None:
            rows *= pairs.log_weights[0, :, None].double().exp()
        sums = self._as_sums(sweep, rows)
        if self._exact is not None:
            rest = self._exact(sweep.take_queries(self._unserved))
            for whole, piece in zip(sums, rest, strict=True):
                if whole is not None and piece is not None:
                    whole += piece
        return sums
