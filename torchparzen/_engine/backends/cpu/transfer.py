"""The lattice's transfer on the CPU: jobs for the routines of `windows`, `pieces` and `columns`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchparzen._engine.backends.cpu import columns, pieces, windows
from torchparzen._engine.backends.cpu.compiler import routine
from torchparzen._engine.backends.cpu.launcher import launch
from torchparzen._engine.grid import Grid, Transfer
from torchparzen._process import interruptibly

POINTS_PER_TASK = 2048
POINTS_PER_NODE = 256  # from which pieces are faster than windows
FEWEST_IN_LANES = 5  # columns of values, from which they go together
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
    job_class: Any,
    task: Any,
    constants: dict[str, Any],
    whole: dict[str, Any],
    **each: Tensor | None,
) -> None:
    """Launch a job on the `whole` fields, and on arrays that have a row for `each` point."""
    points, out, lanes = each["points"], each.get("out"), constants["lanes"]
    assert points is not None
    d, spacing = points.shape[1], grid.precision.spacing
    usual = {"dtype": points.dtype, "d": d, "window": grid.precision.window, "spacing": spacing}
    width = 1 if out is None else out.shape[1]
    job = routine(job_class, task=task, **usual | {"columns": width, "moments": False} | constants)
    fields = {"origin": grid.origin, "per_length": grid.per_length, **whole}
    fields["shape"] = torch.tensor(grid.shape, device=points.device)
    fields["ramp"] = torch.arange(lanes, dtype=torch.float64, device=points.device)
    work = lanes**d * (grid.precision.window if job_class is columns.ColumnJob else 1)
    tasks, step = whole["copies"] if out is None else _tasks(points), NODES_PER_LAUNCH // work
    for start in range(0, len(points), step):
        fields |= {name: x if x is None else x[start : start + step] for name, x in each.items()}
        fields["length"] = length = len(fields["points"])
        launch(job, fields, tasks, max(1, length * (work + 128) // tasks))


def _run_one_column(
    grid: Grid,
    masses: Tensor,
    points: Tensor,
    weights: Tensor | None = None,
    out: Tensor | None = None,
    sharpness: Tensor | None = None,
) -> None:
    """Gather from the masses (1, size) into `out`, or else spread onto each copy of them."""
    constants: dict[str, Any] = {"moments": out is not None and out.shape[1] > 1}
    whole = {"masses": masses, "copies": len(masses), "size": masses.shape[1]}
    each = {"points": points, "weights": weights, "out": out}
    if _in_pieces(grid, points, sharpness):
        constants["lanes"] = pieces.POWERS[points.dtype]
        task: Any = pieces.spread if out is None else pieces.gather
        _run(grid, pieces.PieceJob, task, constants, whole, **each)
    else:
        constants |= {"lanes": _lanes(grid, sharpness), "varied": sharpness is not None}
        constants["window"] = grid.precision.window_for(sharpness)
        task = windows.spread if out is None else windows.gather
        _run(grid, windows.WindowJob, task, constants, whole, **each, sharpness=sharpness)


def _visiting_order(grid: Grid, points: Tensor, lanes: int = 1) -> Tensor | None:
    if grid.nodes * lanes <= NODES_IN_CACHE or len(grid.shape) == 1:
        return None
    index, *others = grid.cells(points)
    for cells, count in zip(others, grid.cell_shape[1:], strict=True):
        index = cells.add(index, alpha=count)
    return interruptibly(torch.argsort, index.int(), stable=True)


def _in_order(order: Tensor | None, *tensors: Tensor | None) -> Any:
    return [x if x is None or order is None else x.index_select(0, order) for x in tensors]


def _put_back(order: Tensor | None, rows: Tensor) -> Tensor:
    return rows if order is None else torch.empty_like(rows).index_copy_(0, order, rows)


def _spread_in_pieces(grid: Grid, points: Tensor, weights: Tensor | None) -> Tensor:
    table, window = pieces.coefficients(points.dtype)[:, :, 0].flatten(1), grid.precision.window
    copies = grid.origin.new_zeros(_tasks(points), grid.nodes * table.shape[1])
    _run_one_column(grid, copies, points, weights=weights)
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


def _carry_in_lanes(
    grid: Grid, sources: Tensor, weights: Tensor | None, values: Tensor, targets: Tensor
) -> Tensor:
    count = values.shape[1]
    lanes = columns.FEWEST_LANES if count <= columns.FEWEST_LANES else columns.MOST_LANES
    run, size = partial(_run, grid, columns.ColumnJob), grid.nodes * lanes
    values = values if count == lanes else functional.pad(values, (0, lanes - count))
    order = _visiting_order(grid, sources, lanes)
    sources, weights, values = _in_order(order, sources, weights, values)
    copies = grid.origin.new_zeros(_tasks(sources), size)
    whole = {"masses": copies, "copies": len(copies), "size": size}
    run(columns.spread, {"lanes": lanes}, whole, points=sources, weights=weights, values=values)

    nodes = copies.sum(0).mul_(grid.precision.quadrature(len(grid.shape))).to(targets.dtype)
    order, out = _visiting_order(grid, targets, lanes), targets.new_empty(len(targets), lanes)
    (targets,) = _in_order(order, targets)
    run(columns.gather, {"lanes": lanes}, {"nodes": nodes, "size": size}, points=targets, out=out)
    return _put_back(order, out)[:, :count]


class WindowTransfer(Transfer):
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
        _run_one_column(grid, copies, points, weights=weights, sharpness=sharpness)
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
            _run_one_column(
                grid,
                _polynomials(grid, masses, points.dtype, out.shape[1]).view(1, -1),
                points,
                out=out,
            )
            return out
        padded = functional.pad(masses.reshape(1, -1), (0, _lanes(grid, sharpness)))
        order = _visiting_order(grid, points)
        points, sharpness = _in_order(order, points, sharpness)
        _run_one_column(grid, padded, points, out=out, sharpness=sharpness)
        return _put_back(order, out)

    def carry(
        self, grid: Grid, sources: Tensor, weights: Tensor | None, values: Tensor, targets: Tensor
    ) -> Tensor:
        # In three dimensions the sums, and not the windows, take the time.
        is_small = grid.nodes * columns.MOST_LANES * _tasks(sources) <= NODES_IN_COPIES
        if values.shape[1] < FEWEST_IN_LANES or len(grid.shape) > 2 or not is_small:
            return super().carry(grid, sources, weights, values, targets)
        grid.check(sources, None, weights=weights)
        grid.check(targets, None)
        parts = values.split(columns.MOST_LANES, 1)
        found = [_carry_in_lanes(grid, sources, weights, part, targets) for part in parts]
        return found[0] if len(found) == 1 else torch.cat(found, 1)
