"""The lattice's transfer on the CPU: jobs for the compiled window kernels."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchparzen._engine.backends.cpu import windows
from torchparzen._engine.backends.cpu.compiler import compile_work, launch
from torchparzen._engine.methods.grid import PRECISION, Grid

POINTS_PER_THREAD = 2048
NODES_IN_CACHE = 2**17  # on a larger grid, points are visited cell by cell
NODES_IN_COPIES = 2**26  # limits the workers that each spread onto a grid of their own
NODES_PER_LAUNCH = 4 * 10**9  # Python sees Ctrl-C only between launches


def _lanes(dtype: torch.dtype) -> int:
    return 1 << (PRECISION[dtype].window - 1).bit_length()


@cache
def _routine(dtype: torch.dtype, d: int, moments: bool) -> Any:
    spacing, window, _ = PRECISION[dtype]
    constants = {"D": d, "WINDOW": window, "SPACING": spacing, "MOMENTS": moments}
    return compile_work((windows,), dtype, _lanes(dtype), lane_dtype=torch.float64, **constants)


def _workers(points: Tensor) -> int:
    return max(1, min(torch.get_num_threads(), len(points) // POINTS_PER_THREAD))


def _run(
    grid: Grid,
    masses: Tensor,
    points: Tensor,
    workers: int,
    weights: Tensor | None = None,
    out: Tensor | None = None,
) -> None:
    d, lanes = points.shape[1], _lanes(points.dtype)
    routine = _routine(points.dtype, d, out is not None and out.shape[1] > 1)
    fields: dict[str, Any] = {
        "masses": masses,
        "origin": grid.origin,
        "per_length": grid.step.reciprocal(),
        "shape": torch.tensor(grid.shape, device=masses.device),
        "ramp": torch.arange(lanes, dtype=masses.dtype, device=masses.device),
        "scratch": masses.new_zeros(workers, 4, lanes),
        "padded_nodes": masses.shape[-1],
        "workers": workers,
    }
    step = NODES_PER_LAUNCH // lanes**d
    for start in range(0, len(points), step):
        part = slice(start, start + step)
        fields.update(points=points[part], length=len(points[part]))
        fields.update(
            weights=None if weights is None else weights[part],
            out=None if out is None else out[part],
        )
        launch(routine, windows.Job, fields, workers)


def _visiting_order(grid: Grid, points: Tensor) -> Tensor | None:
    if grid.nodes <= NODES_IN_CACHE or len(grid.shape) == 1:
        return None
    return grid.cells(points).int().argsort(stable=True)


class WindowTransfer:
    """See `lattice.Transfer`. Grids are padded, as the lanes may reach past a window."""

    def error(self, dtype: torch.dtype) -> float:
        return 1e-13

    def spread(self, grid: Grid, points: Tensor, weights: Tensor | None) -> Tensor:
        if (order := _visiting_order(grid, points)) is not None:
            points, weights = points[order], None if weights is None else weights[order]
        workers = min(_workers(points), max(1, NODES_IN_COPIES // grid.nodes))
        copies = grid.step.new_zeros(workers, grid.nodes + _lanes(points.dtype))
        _run(grid, copies, points, workers, weights=weights)
        return copies[:, : grid.nodes].sum(0).view(grid.shape)

    def gather(self, grid: Grid, masses: Tensor, points: Tensor, moments: bool) -> Tensor:
        padded = torch.cat([masses.flatten(), masses.new_zeros(_lanes(points.dtype))])
        out = masses.new_empty(len(points), 1 + 2 * points.shape[1] * moments)
        order = _visiting_order(grid, points)
        _run(grid, padded, points if order is None else points[order], _workers(points), out=out)
        return out if order is None else torch.empty_like(out).index_copy_(0, order, out)
