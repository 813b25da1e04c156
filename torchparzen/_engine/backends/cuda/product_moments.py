"""Moments as a second product: with own point a and others b, Σ c (a - b) = a Σ c - Σ c b.

Resident features keep their sums in registers. With more, the pulls c of a run of tiles are set
aside in memory, and multiplied by a group of features at a time.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.halves import (
    LOW_SQUARE_UNIT,
    SQUARE_UNIT,
    joined,
    load_block,
    multiply,
    other_rows,
)
from torchparzen._engine.backends.cuda.places import is_real
from torchparzen._engine.backends.cuda.records import Factors, Form, Outputs, Place, Span
from torchparzen._engine.backends.cuda.sums import add_to_row, find_row, find_rows, in_bandwidths

LIFT = tl.constexpr(2.0**14)  # a row's largest pull, so that float16 holds the small ones
ASIDE = tl.constexpr(512)  # other points whose pulls are set aside at a time
ASIDE_ROWS = tl.constexpr(640)  # for an own point: those, and three numbers for each of the tiles


class Pulled(NamedTuple):
    """A tile's pulls c, as a factor."""

    parts: Any
    unit: Any  # of the parts, for each own point
    mass: Any  # Σ c
    decay: Any  # the factor on earlier sums


class Gathered(NamedTuple):
    """Of some features."""

    mass: Any
    linear: Any  # Σ c b
    squares: Any  # Σ c b²
    decay: Any  # since it started


@triton.jit
def as_factor(pulls: tl.tensor, decay: tl.tensor, form: Form) -> Pulled:
    mass = tl.sum(pulls, 1, keep_dims=True)
    if pulls.dtype == tl.float64:
        pulled = Pulled((pulls,), 1.0, mass, decay)
    else:
        largest = 1.0  # so it is of a Gaussian's shifted terms
        if form.replay or not form.prescaled:
            largest = tl.maximum(tl.max(tl.abs(pulls), 1, keep_dims=True), 1e-33)
        lifted = pulls * (LIFT / largest)
        # Masking takes fewer instructions than converting to float16 and back.
        high = (lifted.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
        parts = (high.to(tl.float16), (lifted - high).to(tl.float16))
        pulled = Pulled(parts, largest * (1 / LIFT), mass, decay)
    return pulled


@triton.jit
def start_gathering(FEATURES: tl.constexpr, form: Form) -> Gathered:
    zero, zeros = tl.zeros((form.own, 1), form.dtype), tl.zeros((form.own, FEATURES), form.dtype)
    return Gathered(zero, zeros, zeros, zero + 1.0)


@triton.jit
def gather(
    so_far: Gathered,
    pulled: Pulled,
    others: tl.tuple,
    span: Span,
    features: tl.tensor,
    factors: Factors,
    at: Place,
    form: Form,
) -> Gathered:
    """Add a tile of the other points, whose parts have been loaded."""
    decay, squares = pulled.decay, so_far.squares
    linear = tl.fma(multiply(pulled.parts, others, 1, True), pulled.unit, so_far.linear * decay)
    if form.second:
        other = factors.other
        parts = load_block(other.high_squares, other.low_squares, span, features, at.d, form)
        added = multiply(pulled.parts, parts, LOW_SQUARE_UNIT, True)
        squares = tl.fma(added, pulled.unit * SQUARE_UNIT, squares * decay)
    return Gathered(tl.fma(so_far.mass, decay, pulled.mass), linear, squares, so_far.decay * decay)


@triton.jit
def put(
    gathered: Gathered,
    features: tl.tensor,
    own: Span,
    factors: Factors,
    out: Outputs,
    at: Place,
    form: Form,
    ADDING: tl.constexpr,
) -> None:
    """Store the moments in the outputs, or add them."""
    a = joined(load_block(factors.own.high, factors.own.low, own, features, at.d, form))
    first = a * gathered.mass - gathered.linear
    second = a * (first - gathered.linear) + gathered.squares
    for power in tl.static_range(2 - form.first, 2 + form.second):
        moment = in_bandwidths(first if power == 1 else second, power, form)
        rows = features if power == 1 else features + find_rows(at, form).second
        if ADDING:
            add_to_row(out, rows, gathered.decay, moment, at, form)
        else:
            tl.store(find_row(out, rows, at, form), moment, is_real(at.own))


@triton.jit
def start_in_memory(out: Outputs, at: Place, form: Form) -> None:
    zeros = tl.zeros((form.own, form.block), form.dtype)
    for low in range(0, find_rows(at, form).carried, form.block):
        rows = low + tl.arange(0, form.block)[None, :]
        tl.store(find_row(out, rows, at, form), zeros, is_real(at.own))
    tl.debug_barrier()


@triton.jit
def add_in_memory(
    pulled: Pulled, own: Span, span: Span, factors: Factors, out: Outputs, at: Place, form: Form
) -> None:
    """Add one tile's moments to the outputs."""
    piece: tl.constexpr = 32 if form.second and form.block > 32 else form.block
    for low in range(0, at.d, piece):
        features = low + tl.arange(0, piece)[None, :]
        others = load_block(factors.other.high, factors.other.low, span, features, at.d, form)
        gathered = start_gathering(piece, form)
        gathered = gather(gathered, pulled, others, span, features, factors, at, form)
        put(gathered, features, own, factors, out, at, form, True)
    tl.debug_barrier()


@triton.jit
def _find_aside(out: Outputs, slot: tl.tensor, form: Form, OTHERS: tl.constexpr) -> Any:
    """The addresses of some pulls' first part, and of their tile's first number."""
    start = out.aside + tl.program_id(0).to(tl.int64) * (form.own * ASIDE_ROWS)
    lanes, tile = tl.arange(0, form.own)[:, None], slot * OTHERS // form.others
    parts = start if form.dtype == tl.float64 else start.to(tl.pointer_type(tl.float16))
    parts += lanes * ASIDE + (slot * OTHERS + tl.arange(0, OTHERS)[None, :])
    return parts, start + form.own * ASIDE + tile * (3 * form.own) + lanes


@triton.jit
def set_aside(pulled: Pulled, slot: tl.tensor, out: Outputs, form: Form) -> None:
    parts, numbers = _find_aside(out, slot, form, form.others)
    for part in tl.static_range(len(pulled.parts)):
        tl.store(parts + part * (form.own * ASIDE), pulled.parts[part])
    zero = tl.zeros((form.own, 1), form.dtype)
    tl.store(numbers, zero + pulled.unit)
    tl.store(numbers + form.own, pulled.mass)
    tl.store(numbers + 2 * form.own, zero + pulled.decay)


@triton.jit
def _take_up(slot: tl.tensor, out: Outputs, form: Form, OTHERS: tl.constexpr) -> Pulled:
    """Some columns of a tile that was set aside. The first of them bring its mass and decay."""
    found, numbers = _find_aside(out, slot, form, OTHERS)
    parts: tl.tuple = (tl.load(found),)
    if form.dtype != tl.float64:
        parts = parts + (tl.load(found + form.own * ASIDE),)
    is_first = slot * OTHERS // form.others * form.others == slot * OTHERS
    mass = tl.where(is_first, tl.load(numbers + form.own), 0.0)
    decay = tl.where(is_first, tl.load(numbers + 2 * form.own), 1.0)
    return Pulled(parts, tl.load(numbers), mass, decay)


@triton.jit
def add_what_was_set_aside(
    start: tl.tensor, stop: tl.tensor, factors: Factors, out: Outputs, at: Place, form: Form
) -> None:
    """Add the moments of a run of tiles to the outputs."""
    step: tl.constexpr = 64 if form.others > 64 else form.others
    tl.debug_barrier()
    for low in range(0, at.d, form.group):
        features, gathered = (
            low + tl.arange(0, form.group)[None, :],
            start_gathering(form.group, form),
        )
        for slot in range((stop - start).to(tl.int32) * (form.others // step)):
            span = other_rows(at, start * form.others + slot * step, step)
            others = load_block(factors.other.high, factors.other.low, span, features, at.d, form)
            pulled = _take_up(slot, out, form, step)
            gathered = gather(gathered, pulled, others, span, features, factors, at, form)
        put(gathered, features, at.own, factors, out, at, form, True)
    tl.debug_barrier()
