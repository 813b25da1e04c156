"""What comes from the pairs' offsets, one feature at a time: distances, drift and moments.

A few features are held in registers, and their loops are unrolled. More are streamed: a loop at
run time reads each from memory, and adds its moments to the outputs.
"""

from typing import Any

import triton
import triton.language as tl

from torchparzen._engine import sweep
from torchparzen._engine.backends import product_form
from torchparzen._engine.backends.cuda.folds import folded_moments
from torchparzen._engine.backends.cuda.records import (
    Form,
    Inputs,
    Outputs,
    Place,
    Pulls,
    Running,
    Tile,
)
from torchparzen._engine.backends.cuda.sums import add_to_row, find_rows, in_bandwidths
from torchparzen._engine.backends.cuda.tiles import (
    INF,
    MOTION,
    POINTS,
    load_width,
    stream_other,
    stream_own,
)

FEATURE_BLOCK = tl.constexpr(product_form.FEATURE_BLOCK)
FAR = tl.constexpr(sweep.FAR)


@triton.jit
def add_square(
    t: tl.tensor, gap: tl.tensor, scale: tl.tensor, stretch: tl.tensor, form: Form
) -> tl.tensor:
    """Add one feature to squared distances. Those of a box are zero inside and else infinite."""
    if form.box:
        t = tl.where(tl.abs(gap) <= scale * stretch, t, INF)  # a NaN is outside
    else:
        u = gap * scale
        t = tl.fma(u, u, t)
    return t


@triton.jit
def _streamed_gap(tile: Tile, inputs: Inputs, at: Place, k: tl.tensor, form: Form) -> tl.tensor:
    own = stream_own(POINTS, k, inputs, at, form)
    return own - stream_other(POINTS, k, tile, inputs, at, form)


@triton.jit
def measure(tile: Tile, inputs: Inputs, at: Place, form: Form) -> tl.tensor:
    """The pairs' squared distances. If prescaled, they start from minus the bias."""
    stretch = tile.sample.stretch
    shape: tl.constexpr = (form.others, form.own) if form.axis == 0 else (form.own, form.others)
    zero = tl.full(shape, 0.0, tile.bias.dtype)
    t = tl.broadcast_to(-tile.bias, shape) if form.prescaled else zero
    for k in tl.static_range(form.held_features):
        t = add_square(t, tile.own.points[k] - tile.other.points[k], tile.scales[k], stretch, form)
    if form.held_features == 0:
        for block in range(0, at.d, FEATURE_BLOCK):
            run = zero
            for feature in range(block, tl.minimum(block + FEATURE_BLOCK, at.d)):
                gap = _streamed_gap(tile, inputs, at, feature, form)
                run = add_square(run, gap, load_width(inputs, at, feature, form)[0], stretch, form)
            t += run
    return t * stretch


@triton.jit
def _offset(tile: Tile, inputs: Inputs, at: Place, k: tl.tensor, form: Form) -> Any:
    """One feature of the pairs' u, and of the w of a `Drift`."""
    w = 0.0
    if form.held_features > 0:
        u = (tile.own.points[k] - tile.other.points[k]) * tile.scales[k]
        width_rate = tile.width_rates[k]
        if form.drifting:
            w = tile.own.motion[k] - tile.other.motion[k]
    else:
        scale, width_rate = load_width(inputs, at, k, form)
        u = _streamed_gap(tile, inputs, at, k, form) * scale
        if inputs.own.motion is not None:
            w = stream_own(MOTION, k, inputs, at, form)
        if inputs.other.motion is not None:
            w = w - stream_other(MOTION, k, tile, inputs, at, form)
    if form.drifting or not form.centred:  # a far pair's term is zero, and zero times u must be
        far = tl.full((), form.lowest * -FAR, u.dtype)
        if u.dtype == tl.float32:
            u = tl.clamp(u, -far, far)
        else:  # for which Triton's clamp does not compile on sm_90
            u = tl.minimum(tl.maximum(u, -far), far)
    if form.rescaling:
        w = w - u * (width_rate + tile.sample.stretch_rate)
    return u, w


@triton.jit
def log_rates(t: tl.tensor, tile: Tile, inputs: Inputs, at: Place, form: Form) -> tl.tensor:
    """The s of a `Drift`: how fast each pair's log term changes."""
    along = tl.full(t.shape, 0.0, t.dtype)
    for k in tl.static_range(form.held_features):
        u, w = _offset(tile, inputs, at, k, form)
        along += u * w
    if form.held_features == 0:
        for feature in range(at.d):
            u, w = _offset(tile, inputs, at, feature, form)
            along += u * w
    return tile.sample.bias_rate - in_bandwidths(along, 2, form) * tile.sample.stretch


@triton.jit
def _moments(pulls: Pulls, tile: Tile, inputs: Inputs, at: Place, k: tl.tensor, form: Form) -> Any:
    """Each pair's part in one feature of the first and second moments."""
    u, w = _offset(tile, inputs, at, k, form)
    first = pulls.pull * u
    second = first * u
    if form.drifting:
        second = (first + 2.0 * pulls.still * w) * u
        if form.rescaling:
            first = (pulls.pull - pulls.still * tile.sample.stretch_rate) * u
        first += pulls.still * w
    return first, second


@triton.jit
def add_moments(
    sums: Running, pulls: Pulls, tile: Tile, inputs: Inputs, out: Outputs, at: Place, form: Form
) -> Running:
    firsts: tl.tuple = ()
    seconds: tl.tuple = ()
    for k in tl.static_range(form.held_features):
        first, second = _moments(pulls, tile, inputs, at, k, form)
        if form.first:
            first = tl.sum(first, form.axis, keep_dims=True)
            firsts = firsts + (tl.fma(sums.first[k], pulls.decay, first),)
        if form.second:
            second = tl.sum(second, form.axis, keep_dims=True)
            seconds = seconds + (tl.fma(sums.second[k], pulls.decay, second),)
    if form.held_features == 0:
        for feature in range(at.d):
            if inputs.limits is None:
                first, second = _moments(pulls, tile, inputs, at, feature, form)
            else:
                first, second = folded_moments(pulls.pull, tile, inputs, at, feature, form)
            if form.first:
                first = in_bandwidths(tl.sum(first, form.axis, keep_dims=True), 1, form)
                add_to_row(out, feature, pulls.decay, first, at, form)
            if form.second:
                second = in_bandwidths(tl.sum(second, form.axis, keep_dims=True), 2, form)
                add_to_row(out, find_rows(at, form).second + feature, pulls.decay, second, at, form)
        tl.debug_barrier()
    return Running(sums.shift, sums.total, sums.lost, firsts, seconds, sums.carried, sums.unlike)
