"""The lattice's transfer on a GPU: launches of the kernels in `windows`."""

import torch
from torch import Tensor

from torchparzen._engine.backends.cuda import windows
from torchparzen._engine.backends.cuda.launching import Call, as_constants
from torchparzen._engine.grid import Grid, Transfer

NODES_IN_COPIES = 2**21  # a small grid is spread onto in copies, so that fewer atomics collide
MOST_COPIES = 256
POINTS_IN_TILE = {torch.float32: (64, 8), torch.float64: (32, 2)}  # with one feature, and more
COARSE_BITS = 61  # that all the weight together takes up in an int64


def _fine_bits(count: int) -> int:
    return COARSE_BITS - count.bit_length()


def _call(
    kernel: object, grid: Grid, points: Tensor, sharpness: Tensor | None, **arguments: object
) -> Call:
    (count, d), spacing = points.shape, grid.precision.spacing
    width = grid.precision.window_for(sharpness)
    padded = 1 << (width - 1).bit_length()
    tile = POINTS_IN_TILE[points.dtype][d > 1]
    if sharpness is not None:
        sharpness, tile = sharpness.contiguous(), max(1, tile // 2 ** min(d, 2))
    arguments |= {"points": points.contiguous(), "sharpness": sharpness, "count": count}
    arguments |= {"origin": grid.origin.contiguous(), "per_length": grid.per_length.contiguous()}
    arguments |= zip(("planes", "rows", "columns"), (1, 1, *grid.shape)[-3:], strict=True)
    arguments["form"] = as_constants(windows.Window(d, width, padded, spacing, tile))
    return Call(kernel, -(-count // tile), arguments, {"num_warps": 4})


def spreading(
    grid: Grid, points: Tensor, weights: Tensor | None, sharpness: Tensor | None = None
) -> Call:
    grid.check(points, sharpness, weights=weights)
    count, copies = len(points), max(1, min(MOST_COPIES, NODES_IN_COPIES // grid.nodes))
    fine_unit = 2.0 ** _fine_bits(count)
    if weights is None:
        unit = grid.origin.new_full((), fine_unit)
    else:
        unit = 2.0**COARSE_BITS / torch.linalg.vector_norm(weights, 1).clamp_min_(1e-280)
        weights = weights.contiguous()
    coarse = points.new_zeros((copies, *grid.shape), dtype=torch.int64)
    fine = torch.zeros_like(coarse) if points.dtype == torch.float64 else None
    sums = {"coarse": coarse, "fine": fine, "unit": unit, "fine_unit": fine_unit}
    return _call(windows.spread, grid, points, sharpness, weights=weights, copies=copies, **sums)


def gathering(
    grid: Grid, masses: Tensor, points: Tensor, moments: bool, sharpness: Tensor | None = None
) -> Call:
    grid.check(points, sharpness, masses=masses)
    out = points.new_empty(len(points), 1 + 2 * points.shape[1] * moments)
    masses = masses.to(points.dtype).contiguous()
    return _call(windows.gather, grid, points, sharpness, masses=masses, out=out, MOMENTS=moments)


class AtomicTransfer(Transfer):
    def error(self, dtype: torch.dtype) -> float:
        return 2e-6 if dtype == torch.float32 else 1e-13

    def noise(self, points: Tensor) -> float:
        count = len(points)
        bits = COARSE_BITS - 1 + _fine_bits(count) * (points.dtype == torch.float64)
        return count * 2.0**-bits

    def spread(
        self, grid: Grid, points: Tensor, weights: Tensor | None, sharpness: Tensor | None = None
    ) -> Tensor:
        found = spreading(grid, points, weights, sharpness).run(points)
        masses = found["coarse"].sum(0) / found["unit"]
        if found["fine"] is not None:
            masses += found["fine"].sum(0) / found["unit"] / found["fine_unit"]
        return masses

    def gather(
        self,
        grid: Grid,
        masses: Tensor,
        points: Tensor,
        moments: bool,
        sharpness: Tensor | None = None,
    ) -> Tensor:
        return gathering(grid, masses, points, moments, sharpness).run(points)["out"]
