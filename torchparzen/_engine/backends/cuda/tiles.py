"""Load a program's points, and what is known of them.

The own points are read from the caller's tensors. The others are read many times, so unless the
problem is small they have been read once already, and packed. The two sides lie along different
axes of a tile, so they broadcast to its pairs whichever way round a kernel lays it out.
"""

import math
from typing import Any

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.codes import charged
from torchparzen._engine.backends.cuda.places import is_real, pair_offsets, point_indices, start_of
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
PRESCALE = tl.constexpr(math.sqrt(BITS_PER_NAT / 2))  # makes a Gaussian 2^-(squared distance)
FARTHEST = tl.constexpr(1e37)  # keeps the difference of two coordinates finite in float32
FAINT = tl.constexpr(-50.0)  # bits. Beside a larger term, none that matters underflows float32.
HEAVIEST = tl.constexpr(30.0)  # the largest log weight beside which a shift of zero is safe
FIELDS = tl.constexpr(len(Side._fields))
POINTS, MOTION, COLUMNS, BIAS, STRETCH, GAIN, GAIN_RATE = (
    tl.constexpr(Side._fields.index(name))
    for name in ("points", "motion", "columns", "bias", "stretch", "gain", "gain_rate")
)


@triton.jit
def prescale(x: tl.tensor) -> tl.tensor:
    # tl.full, because a bare Python number would be rounded to float32.
    return x * tl.full((), PRESCALE, x.dtype)


@triton.jit
def standardise(x: tl.tensor, origin: tl.tensor, scale: tl.tensor, form: Form) -> tl.tensor:
    """Coordinates about the origin, in the kernel's units. Through float64, to round them once."""
    unit = scale.to(tl.float64)
    if form.prescaled:
        unit = prescale(unit)
    found = ((x.to(tl.float64) - origin.to(tl.float64)) * unit).to(x.dtype)
    if form.centred:
        found = tl.where(found > FARTHEST, FARTHEST, tl.where(found < -FARTHEST, -FARTHEST, found))
    return found


@triton.jit
def coordinate(x: tl.tensor, k: tl.tensor, inputs: Inputs, at: Place, form: Form) -> tl.tensor:
    """The caller's feature k, as differences are taken of it."""
    if form.centred:
        origin = tl.load(start_of(inputs.origin, at.own, at.d) + k)
        x = standardise(x, origin, tl.load(start_of(inputs.scale, at.own, at.d) + k), form)
    if form.at_once:  # zero stands in, so that a flawed query spoils no gradient
        x = tl.where(tl.abs(x) < INF, x, 0.0)
    return x


@triton.jit
def read_row(
    operand: Operand,
    FIELD: tl.constexpr,
    span: Span,
    row: tl.tensor,
    inputs: Inputs,
    at: Place,
    form: Form,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """One row of a field of a `Side`, from the caller's tensor and in the kernel's units."""
    rows = at.d if FIELD <= MOTION else at.columns if FIELD == COLUMNS else 1
    point, size = point_indices(span), span.size.to(tl.int64)
    if operand is None:
        x = tl.full(point.shape, 0.0, form.dtype)
    else:
        offset = size * row + point if TRANSPOSED else point * rows + row
        address = start_of(operand, span, size * rows) + offset
        if FIELD == COLUMNS:
            # The interpreter refuses a mask that is one number.
            x = tl.load(address, tl.zeros(point.shape, tl.int32) + row < rows, 0.0)
        else:
            x = tl.load(address)
    if FIELD == POINTS:
        x = coordinate(x, row, inputs, at, form)
    elif FIELD == MOTION and form.prescaled:
        x = prescale(x)
    elif FIELD == BIAS:
        x = tl.where(is_real(span), x * tl.full((), BITS, x.dtype), -INF)
    elif FIELD == COLUMNS or (FIELD == GAIN or FIELD == GAIN_RATE):
        x = tl.where(is_real(span), x, 0.0)
    return x


@triton.jit
def packed_rows(FIELD: tl.constexpr, at: Place, form: Form) -> tl.tensor:
    columns = form.held_columns if form.held_columns > 0 else at.columns
    return at.d if FIELD <= MOTION else columns if FIELD == COLUMNS else 1


@triton.jit
def packed_row(operand: Operand, span: Span, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The addresses of one row of a packed field."""
    return start_of(operand, span, span.padded * rows) + span.padded * row + span.start + span.lanes


@triton.jit
def _load_side(
    side: Side, span: Span, inputs: Inputs, at: Place, form: Form, PACKED: tl.constexpr
) -> Side:
    """Points, motions and columns are tuples of the rows that are held in registers."""
    fields: tl.tuple = ()
    for field in tl.static_range(FIELDS):
        rows: tl.tuple = ()
        for row in tl.static_range(
            form.held_features if field <= MOTION else form.held_columns if field == COLUMNS else 1
        ):
            if side[field] is None:
                rows = rows + (1.0 if field == STRETCH or field == GAIN else 0.0,)
            elif PACKED:
                address = packed_row(side[field], span, row, packed_rows(field, at, form))
                rows = rows + (tl.load(address),)
            else:
                rows = rows + (read_row(side[field], field, span, row, inputs, at, form),)
        fields = fields + (rows if field <= COLUMNS else rows[0],)
    return Side(*fields)


@triton.jit
def stream_own(
    FIELD: tl.constexpr, row: tl.tensor, inputs: Inputs, at: Place, form: Form
) -> tl.tensor:
    """A row that is not held. Where each thread has its own points, their rows are contiguous."""
    return read_row(inputs.own[FIELD], FIELD, at.own, row, inputs, at, form, form.axis == 0)


@triton.jit
def stream_other(
    FIELD: tl.constexpr, row: tl.tensor, tile: Tile, inputs: Inputs, at: Place, form: Form
) -> tl.tensor:
    if form.in_place:
        x = read_row(inputs.other[FIELD], FIELD, tile.span, row, inputs, at, form)
    else:
        x = tl.load(packed_row(inputs.other[FIELD], tile.span, row, packed_rows(FIELD, at, form)))
    return x


@triton.jit
def load_width(inputs: Inputs, at: Place, k: tl.tensor, form: Form) -> Any:
    """The factor on one feature's differences, and the rate of its width."""
    scale, rate = 1.0, 0.0
    if not form.centred:
        scale = tl.load(start_of(inputs.scale, at.own, at.d) + k)
        if form.prescaled:
            scale = prescale(scale)
        if form.at_once:
            scale = tl.div_rn(1.0, scale) if scale.dtype == tl.float32 else 1.0 / scale
    if inputs.width_rate is not None:
        rate = tl.load(start_of(inputs.width_rate, at.own, at.d) + k)
    return scale, rate


@triton.jit
def load_resident(inputs: Inputs, at: Place, form: Form) -> Resident:
    scales: tl.tuple = ()
    rates: tl.tuple = ()
    for k in tl.static_range(form.held_features):
        scale, rate = load_width(inputs, at, k, form)
        scales, rates = scales + (scale,), rates + (rate,)
    faint = tl.full((), FAINT, form.dtype)
    if inputs.heaviest is not None:
        faint = tl.where(tl.load(start_of(inputs.heaviest, at.own, 1)) < HEAVIEST, faint, INF)
    own = _load_side(inputs.own, at.own, inputs, at, form, False)
    return Resident(own, scales, rates, faint)


@triton.jit
def load_tile(inputs: Inputs, kept: Resident, at: Place, span: Span, form: Form) -> Tile:
    own, other = kept.own, _load_side(inputs.other, span, inputs, at, form, not form.in_place)
    query, sample = (other, own) if form.owns_samples else (own, other)
    bias = (
        tl.full((), 0.0, form.dtype)
        if (inputs.own.bias is None and inputs.other.bias is None)
        else sample.bias
    )
    if form.in_place and (not form.owns_samples and inputs.other.bias is None):
        bias = read_row(None, BIAS, span, 0, inputs, at, form)
    if inputs.pair_log_weights is not None:
        offsets, real = pair_offsets(at.own, span, form)
        first = start_of(inputs.pair_log_weights, span, at.own.size.to(tl.int64) * span.size)
        logs = tl.load(first + offsets, mask=real, other=-INF)
        bias = tl.fma(logs, tl.full((), BITS, logs.dtype), bias)
    if form.codes > 0:
        bias = charged(bias, span, inputs, at, form)
    return Tile(span, own, other, query, sample, kept.scales, kept.width_rates, bias)
