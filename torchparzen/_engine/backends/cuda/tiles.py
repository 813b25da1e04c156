"""Find a program's part of a sweep, and load its points.

Own and other points are loaded along different axes of a tile, so they broadcast to its pairs
whichever way round a kernel lays it out.
"""

from typing import Any

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.records import (
    Form,
    Inputs,
    Operand,
    Place,
    Resident,
    Side,
    Span,
    Tile,
)
from torchparzen._engine.sweep import BITS_PER_NAT

INF = tl.constexpr(float("inf"))
BITS = tl.constexpr(BITS_PER_NAT)


@triton.jit
def locate(
    own_count: tl.tensor,
    other_count: tl.tensor,
    splits: tl.tensor,
    d: tl.tensor,
    columns: tl.tensor,
    form: Form,
) -> Place:
    """Programs run over own tiles, problems and splits. Only grid axis 0 is long enough."""
    own_tiles = (own_count - 1) // form.own + 1
    other_tiles = (other_count.to(tl.int64) + form.others - 1) // form.others
    part, batch = tl.program_id(0) // own_tiles, tl.num_programs(0) // own_tiles // splits
    start = (tl.program_id(0) % own_tiles).to(tl.int64) * form.own
    lanes = tl.expand_dims(tl.arange(0, form.own), form.axis)
    # If a thread's own points were neighbours, it would load the other points one by one.
    lanes = tl.max_contiguous(lanes, [1, 1])
    padded = own_tiles.to(tl.int64) * form.own
    own = Span((part % batch).to(tl.int64), own_count, padded, start, lanes)
    split = (part // batch).to(tl.int64)
    return Place(own, other_count, other_tiles, split, splits, part.to(tl.int64), d, columns)


@triton.jit
def locate_others(at: Place, index: tl.tensor, form: Form) -> Span:
    padded, start = at.other_tiles * form.others, index * form.others
    lanes = tl.expand_dims(tl.arange(0, form.others), 1 - form.axis)
    return Span(at.own.problem, at.other_count, padded, start, lanes)


@triton.jit
def share_of_tiles(at: Place) -> Any:
    """The range of other tiles that this program's split sums."""
    share = (at.other_tiles - 1) // at.splits + 1
    return at.split * share, tl.minimum((at.split + 1) * share, at.other_tiles)


@triton.jit
def load_row(
    operand: Operand, span: Span, row: tl.tensor, rows: tl.tensor, form: Form
) -> tl.tensor:
    """One row of a field of a `Side`."""
    if not form.in_place:
        first = span.problem * tl.where(operand.batched != 0, span.padded, 0) + span.start
        address = operand.data + first * rows + row * span.lanes.numel + span.lanes
    else:  # lanes past the end repeat the last point
        first = span.problem * tl.where(operand.batched != 0, span.size, 0)
        point = first + tl.minimum(span.lanes + span.start, span.size - 1)
        address = operand.data + point * rows + row
    return tl.load(address)


@triton.jit
def start_of(operand: Operand, at: Place, stride: tl.tensor) -> tl.tensor:
    """Where this program's problem begins in an array."""
    return operand.data + at.own.problem * tl.where(operand.batched != 0, stride, 0)


@triton.jit
def _load_rows(operand: Operand, span: Span, ROWS: tl.constexpr, form: Form) -> Any:
    rows: tl.tuple = ()
    for k in tl.static_range(ROWS):
        rows = rows + (0.0 if operand is None else load_row(operand, span, k, ROWS, form),)
    return rows


@triton.jit
def _load_side(side: Side, span: Span, form: Form) -> Side:
    return Side(
        _load_rows(side.points, span, form.held_features, form),
        _load_rows(side.motion, span, form.held_features, form) if form.drifting else (),
        () if side.columns is None else _load_rows(side.columns, span, form.held_columns, form),
        0 if side.groups is None else load_row(side.groups, span, 0, 1, form),
        0.0 if side.bias is None else load_row(side.bias, span, 0, 1, form),
        1.0 if side.stretch is None else load_row(side.stretch, span, 0, 1, form),
        0.0 if side.bias_rate is None else load_row(side.bias_rate, span, 0, 1, form),
        0.0 if side.stretch_rate is None else load_row(side.stretch_rate, span, 0, 1, form),
        0.0 if side.shift is None else load_row(side.shift, span, 0, 1, form),
        0.0 if side.total is None else load_row(side.total, span, 0, 1, form),
        1.0 if side.gain is None else load_row(side.gain, span, 0, 1, form),
        0.0 if side.centre is None else load_row(side.centre, span, 0, 1, form),
        0.0 if side.gain_rate is None else load_row(side.gain_rate, span, 0, 1, form),
    )


@triton.jit
def load_resident(inputs: Inputs, at: Place, form: Form) -> Resident:
    scales: tl.tuple = ()
    rates: tl.tuple = ()
    for k in tl.static_range(form.held_features):
        scale, rate = load_width(inputs, at, k)
        scales, rates = scales + (scale,), rates + (rate,)
    return Resident(_load_side(inputs.own, at.own, form), scales, rates)


@triton.jit
def load_width(inputs: Inputs, at: Place, k: tl.tensor) -> Any:
    """One feature's scale, and the rate of its width."""
    scale, rate = 1.0, 0.0
    if inputs.scale is not None:
        scale = tl.load(start_of(inputs.scale, at, at.d) + k)
    if inputs.width_rate is not None:
        rate = tl.load(start_of(inputs.width_rate, at, at.d) + k)
    return scale, rate


@triton.jit
def pair_offsets(own: Span, other: Span, form: Form) -> Any:
    """Where a tile's pairs lie in an unpadded (m, n) array, and which of them exist."""
    i, j = own.start + own.lanes, other.start + other.lanes
    offsets = j * own.size + i if form.owns_samples else i * other.size + j
    return offsets, (i < own.size) & (j < other.size)


@triton.jit
def load_tile(inputs: Inputs, kept: Resident, at: Place, span: Span, form: Form) -> Tile:
    own, other = kept.own, _load_side(inputs.other, span, form)
    query, sample = (other, own) if form.owns_samples else (own, other)
    bias = sample.bias
    if form.in_place:
        zero = tl.full((), 0.0, inputs.scale.data.dtype.element_ty)  # type: ignore[union-attr]
        bias = tl.where(span.lanes + span.start < span.size, zero + bias, -INF)
    if inputs.pair_log_weights is not None:
        offsets, real = pair_offsets(at.own, span, form)
        first = start_of(inputs.pair_log_weights, at, at.own.size.to(tl.int64) * span.size)
        logs = tl.load(first + offsets, mask=real, other=-INF)
        bias = tl.fma(logs, tl.full((), BITS, logs.dtype), bias)
    return Tile(span, own, other, query, sample, kept.scales, kept.width_rates, bias)
