"""A lattice's `Transfer` for a back end that has none of its own."""

import math

import torch
from torch import Tensor

from torchparzen._engine.grid import Grid
from torchparzen._engine.methods.pruned import Pruned
from torchparzen._engine.problem import Pairs, skipped_share
from torchparzen._engine.sweep import Runner, Sweep
from torchparzen._kernels import GAUSSIAN


class SweptTransfer:
    """A transfer by pruned sweeps between points and nodes, deterministic on a GPU."""

    def __init__(self, run: Runner) -> None:
        self._run = run

    def error(self, dtype: torch.dtype) -> float:
        return 2 * skipped_share(dtype)

    def _sum(self, own: Tensor, other: Tensor, weights: Tensor | None, moments: bool) -> Tensor:
        """In float64. Sweeps take logarithms of weights, so each sign is summed by itself."""
        if weights is not None and (weights < 0).any():
            minus = self._sum(own, other, (-weights).clamp_min_(0), moments)
            plus = weights.clamp_min(0)
            return self._sum(own, other, plus, moments) - minus if plus.any() else -minus
        width = own.new_full((1, own.shape[1]), math.sqrt(0.5))
        logs = None if weights is None else weights.log()[None].to(own)
        pairs = Pairs(own[None], other[None], width, logs)
        sums = Pruned(self._run, pairs)(Sweep(GAUSSIAN, pairs, first=moments, second=moments))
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
        return self._sum(nodes, points, weights, moments=False).view(grid.shape)

    def gather(self, grid: Grid, masses: Tensor, points: Tensor, moments: bool) -> Tensor:
        points, nodes = self._in_bandwidths(grid, points)
        return self._sum(points, nodes, masses.flatten(), moments).to(points)
