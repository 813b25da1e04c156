"""A tile's distances and moments when each feature's images are summed; see `_engine.folds`."""

from typing import Any

import triton
import triton.language as tl

from torchparzen._engine import folds
from torchparzen._engine.backends.cuda.formulas import for_triton
from torchparzen._engine.backends.cuda.places import start_of
from torchparzen._engine.backends.cuda.records import Form, Inputs, Place, Tile
from torchparzen._engine.backends.cuda.tiles import INF, POINTS, stream_other, stream_own

run_starts, sum_gaussians = for_triton(folds.run_starts), for_triton(folds.sum_gaussians)
count_in_box = for_triton(folds.count_in_box)
LIMITS, PERIOD, STEEPEST = map(tl.constexpr, (folds.LIMITS, folds.PERIOD, folds.STEEPEST))


@triton.jit
def _read_feature(tile: Tile, inputs: Inputs, at: Place, k: tl.tensor, form: Form) -> Any:
    """The own and the other coordinates, the scale, and where the feature's limits are."""
    own = stream_own(POINTS, k, inputs, at, form)
    other = stream_other(POINTS, k, tile, inputs, at, form)
    scale = tl.load(start_of(inputs.scale, at.own, at.d) + k)
    return own, other, scale, start_of(inputs.limits, at.own, at.d * LIMITS) + k * LIMITS


@triton.jit
def _starts(own: tl.tensor, other: tl.tensor, x: tl.tensor) -> Any:
    low, high = tl.load(x), tl.load(x + 1)
    return run_starts(own, other, low, high, tl.load(x + 2), tl.load(x + 3), tl.load(x + 4))


@triton.jit
def _sharpness(tile: Tile, form: Form) -> tl.tensor:
    """One over the sample's stretch."""
    return tl.sqrt(tile.sample.stretch + tl.full((), 0.0, form.dtype))


@triton.jit
def _gaussians(
    tile: Tile, inputs: Inputs, at: Place, k: tl.tensor, form: Form, MOMENTS: tl.constexpr
) -> Any:
    own, other, scale, limits = _read_feature(tile, inputs, at, k, form)
    scale = scale * _sharpness(tile, form)
    rings = tl.load(start_of(inputs.rings, at.own, at.d) + k)
    if rings == 0:
        first = (own - other) * scale
        least, total, second = first * first, tl.full(first.shape, 1.0, form.dtype), first * first
    else:
        least, total, first, second = sum_gaussians(
            _starts(own, other, limits),
            tl.load(limits + PERIOD),
            tl.maximum(scale, tl.load(limits + STEEPEST)),
            rings,
            MOMENTS,
        )
    return least, total, first, second


@triton.jit
def measure_folded(tile: Tile, inputs: Inputs, at: Place, form: Form) -> Any:
    """The distances to the nearest images, and the tile with what the rest add in its weights."""
    shape: tl.constexpr = (form.others, form.own) if form.axis == 0 else (form.own, form.others)
    t, bits = tl.full(shape, 0.0, form.dtype), tl.full(shape, 0.0, form.dtype)
    for k in range(at.d):
        if form.box:
            own, other, half, limits = _read_feature(tile, inputs, at, k, form)
            starts, period = _starts(own, other, limits), tl.load(limits + PERIOD)
            total = count_in_box(starts, period, half * tile.sample.stretch)
            least = tl.where(total > 0.0, 0.0, INF)
        else:
            least, total, _, _ = _gaussians(tile, inputs, at, k, form, False)
        t, bits = t + least, bits + tl.log2(tl.maximum(total, 1.0))
    return t, Tile(*tile[:-1], tile.bias + bits)


@triton.jit
def folded_moments(
    pull: tl.tensor, tile: Tile, inputs: Inputs, at: Place, k: tl.tensor, form: Form
) -> Any:
    """Each pair's part in one feature of the first and second moments."""
    _, total, first, second = _gaussians(tile, inputs, at, k, form, True)
    sharpness = _sharpness(tile, form)
    linear = pull / (total * sharpness)
    first, second = first * linear, second * (linear / sharpness)
    return tl.where(pull == 0.0, 0.0, first), tl.where(pull == 0.0, 0.0, second)
