"""The lattice's transfer on the CPU: jobs for the routines of `windows` and `pieces`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchparzen._engine.backends.cpu import pieces, windows
from torchparzen._engine.backends.cpu.compiler import routine
from torchparzen._engine.backends.cpu.launcher import launch
from torchparzen._engine.grid import Grid
from torchparzen._process import interruptibly

POINTS_PER_TASK = 2048
POINTS_PER_NODE = 256  # from which pieces are faster than windows
NODES_IN_CACHE = 2**17  # on a larger grid, points are visited cell by cell
NODES_IN_COPIES = 2**26  # limits the tasks that each spread onto a grid of their own
NODES_PER_LAUNCH = 4 * 10**9  # Python sees Ctrl-C only between launches


def _lanes(grid: Grid, sharpness: Tensor | None) -> int:
    return 1 << (grid.precision.window_for(sharpness) - 1).bit_length()


def _in_pieces(grid: Grid, points: Tensor, sharpness: Tensor | None) -> bool:
    return (
        sharpness is None and points.shape[1] == 1 and len(points) >= POINTS_PER_NODE * grid.nodes
    )


def _tasks(points: Tensor) -> int:
    return max(1, min(torch.get_num_threads(), len(points) // POINTS_PER_TASK))


def _run(
    grid: Grid,
    masses: Tensor,
    points: Tensor,
    weights: Tensor | None = None,
    out: Tensor | None = None,
    sharpness: Tensor | None = None,
) -> None:
    """Gather from the masses (1, size) into `out`, or else spread onto each copy of them."""
    d, columns = points.shape[1], 1 if out is None else out.shape[1]
    in_pieces, window = _in_pieces(grid, points, sharpness), grid.precision.window_for(sharpness)
    lanes = pieces.POWERS[points.dtype] if in_pieces else _lanes(grid, sharpness)
    constants = {"dtype": points.dtype, "lanes": lanes, "d": d, "window": window}
    constants |= {"columns": columns, "moments": columns > 1}
    fields: dict[str, Any] = {"masses": masses, "copies": len(masses), "size": masses.shape[1]}
    fields |= {"origin": grid.origin, "per_length": grid.per_length}
    fields["shape"] = torch.tensor(grid.shape, device=masses.device)
    if in_pieces:
        task: Any = pieces.spread if out is None else pieces.gather
        job = routine(pieces.PieceJob, task=task, **constants)
    else:
        task = windows.spread if out is None else windows.gather
        constants |= {"spacing": grid.precision.spacing, "varied": sharpness is not None}
        job = routine(windows.WindowJob, task=task, **constants)
    fields["ramp"] = torch.arange(lanes, dtype=masses.dtype, device=masses.device)

    step, tasks = (
        NODES_PER_LAUNCH // _lanes(grid, sharpness) ** d,
        len(masses) if out is None else _tasks(points),
    )
    for start in range(0, len(points), step):
        part = slice(start, start + step)
        fields.update(points=points[part], length=len(points[part]))
        fields.update(weights=None if weights is None else weights[part])
        fields.update(out=None if out is None else out[part])
        if sharpness is not None:
            fields.update(sharpness=sharpness[part])
        launch(job, fields, tasks, max(1, fields["length"] * (lanes**d + 128) // tasks))


def _visiting_order(grid: Grid, points: Tensor) -> Tensor | None:
    if grid.nodes <= NODES_IN_CACHE or len(grid.shape) == 1:
        return None
    index, *others = grid.cells(points)
    for cells, count in zip(others, grid.cell_shape[1:], strict=True):
        index = cells.add(index, alpha=count)
    return interruptibly(torch.argsort, index.int(), stable=True)


def _in_order(order: Tensor | None, *tensors: Tensor | None) -> Any:
    return [x if x is None or order is None else x.index_select(0, order) for x in tensors]


def _spread_in_pieces(grid: Grid, points: Tensor, weights: Tensor | None) -> Tensor:
    table, window = pieces.coefficients(points.dtype)[:, :, 0].flatten(1), grid.precision.window
    copies = grid.origin.new_zeros(_tasks(points), grid.nodes * table.shape[1])
    _run(grid, copies, points, weights=weights)
    copies[:, : table.shape[1]] = 0
    # What the points after each node add to each node of their window, summed along diagonals.
    shares = copies.sum(0).view(grid.nodes, -1) @ table.T
    shares = functional.pad(shares, (0, 0, window // 2, window // 2 - 1))
    return shares.flip(1).unfold(0, window, 1).diagonal(dim1=1, dim2=2).sum(1)


def _polynomials(grid: Grid, masses: Tensor, dtype: torch.dtype, columns: int) -> Tensor:
    table, window = pieces.coefficients(dtype)[:, :, :columns].flatten(1), grid.precision.window
    polynomials = (
        functional.pad(masses, (window // 2 - 1, window // 2)).unfold(0, window, 1) @ table
    )
    polynomials[0] = 0
    return polynomials


class WindowTransfer:
    """See `grid.Transfer`."""

    def error(self, dtype: torch.dtype) -> float:
        return 2e-7 if dtype == torch.float32 else 1e-13

    def noise(self, points: Tensor) -> float:
        return 0.0

    def spread(
        self, grid: Grid, points: Tensor, weights: Tensor | None, sharpness: Tensor | None = None
    ) -> Tensor:
        grid.check(points, sharpness, weights=weights)
        if _in_pieces(grid, points, sharpness):
            return _spread_in_pieces(grid, points, weights)
        order = _visiting_order(grid, points)
        points, weights, sharpness = _in_order(order, points, weights, sharpness)
        count = min(_tasks(points), max(1, NODES_IN_COPIES // grid.nodes))
        copies = grid.origin.new_zeros(count, grid.nodes + _lanes(grid, sharpness))
        _run(grid, copies, points, weights=weights, sharpness=sharpness)
        return copies[:, : grid.nodes].sum(0).view(grid.shape)

    def gather(
        self,
        grid: Grid,
        masses: Tensor,
        points: Tensor,
        moments: bool,
        sharpness: Tensor | None = None,
    ) -> Tensor:
        grid.check(points, sharpness, masses=masses)
        out = points.new_empty(len(points), 1 + 2 * points.shape[1] * moments)
        if _in_pieces(grid, points, sharpness):
            _run(
                grid,
                _polynomials(grid, masses, points.dtype, out.shape[1]).view(1, -1),
                points,
                out=out,
            )
            return out
        padded = functional.pad(masses.reshape(1, -1), (0, _lanes(grid, sharpness)))
        order = _visiting_order(grid, points)
        points, sharpness = _in_order(order, points, sharpness)
        _run(grid, padded, points, out=out, sharpness=sharpness)
        return out if order is None else torch.empty_like(out).index_copy_(0, order, out)
