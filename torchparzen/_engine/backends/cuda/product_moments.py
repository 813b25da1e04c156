"""Moments as a second product: with own point a and others b, Σ c (a - b) = a Σ c - Σ c b."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.halves import (
    LOW_SQUARE_UNIT,
    SQUARE_UNIT,
    joined,
    load_block,
    multiply,
)
from torchparzen._engine.backends.cuda.places import is_real
from torchparzen._engine.backends.cuda.records import Factors, Form, Outputs, Place, Span
from torchparzen._engine.backends.cuda.sums import add_to_row, find_row, find_rows, in_bandwidths

LIFT = tl.constexpr(2.0**14)  # a row's largest pull, so that float16 holds the small ones


class Pulled(NamedTuple):
    """A tile's pulls c, as a factor."""

    parts: Any
    unit: Any  # of the parts, for each own point
    mass: Any  # Σ c


class Gathered(NamedTuple):
    mass: Any
    linear: Any  # Σ c b
    squares: Any  # Σ c b²


@triton.jit
def as_factor(pulls: tl.tensor, form: Form) -> Pulled:
    mass = tl.sum(pulls, 1, keep_dims=True)
    if pulls.dtype == tl.float64:
        pulled = Pulled((pulls,), 1.0, mass)
    else:
        largest = 1.0  # so it is of a Gaussian's shifted terms
        if form.replay or not form.prescaled:
            largest = tl.maximum(tl.max(tl.abs(pulls), 1, keep_dims=True), 1e-33)
        lifted = pulls * (LIFT / largest)
        # Masking takes fewer instructions than converting to float16 and back.
        high = (lifted.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
        parts = (high.to(tl.float16), (lifted - high).to(tl.float16))
        pulled = Pulled(parts, largest * (1 / LIFT), mass)
    return pulled


@triton.jit
def start_gathering(form: Form) -> Gathered:
    zero = tl.full((form.own, form.block), 0.0, form.dtype)
    return Gathered(tl.full((form.own, 1), 0.0, form.dtype), zero, zero)


@triton.jit
def gather(
    so_far: Gathered,
    decay: tl.tensor,
    pulled: Pulled,
    others: tl.tuple,
    span: Span,
    features: tl.tensor,
    factors: Factors,
    at: Place,
    form: Form,
) -> Gathered:
    """Add a block of the other points, whose parts have been loaded."""
    linear = tl.fma(multiply(pulled.parts, others, 1, True), pulled.unit, so_far.linear * decay)
    squares = so_far.squares
    if form.second:
        other = factors.other
        parts = load_block(other.high_squares, other.low_squares, span, features, at.d, form)
        added = multiply(pulled.parts, parts, LOW_SQUARE_UNIT, True)
        squares = tl.fma(added, pulled.unit * SQUARE_UNIT, squares * decay)
    return Gathered(tl.fma(so_far.mass, decay, pulled.mass), linear, squares)


@triton.jit
def _moments(gathered: Gathered, own: tl.tuple, form: Form) -> Any:
    a = joined(own)
    first = a * gathered.mass - gathered.linear
    second = a * (first - gathered.linear) + gathered.squares
    return in_bandwidths(first, 1, form), in_bandwidths(second, 2, form)


@triton.jit
def _store(
    first: tl.tensor, second: tl.tensor, features: tl.tensor, out: Outputs, at: Place, form: Form
) -> None:
    if form.first:
        tl.store(find_row(out, features, at, form), first, is_real(at.own))
    if form.second:
        rows = find_rows(at, form).second + features
        tl.store(find_row(out, rows, at, form), second, is_real(at.own))


@triton.jit
def store_gathered(gathered: Gathered, own: tl.tuple, out: Outputs, at: Place, form: Form) -> None:
    first, second = _moments(gathered, own, form)
    _store(first, second, tl.arange(0, form.block)[None, :], out, at, form)


@triton.jit
def start_in_memory(out: Outputs, at: Place, form: Form) -> None:
    zero = start_gathering(form).linear
    for low in range(0, at.d, form.block):
        _store(zero, zero, low + tl.arange(0, form.block)[None, :], out, at, form)
    tl.debug_barrier()


@triton.jit
def add_in_memory(
    decay: tl.tensor,
    pulled: Pulled,
    own_span: Span,
    span: Span,
    factors: Factors,
    out: Outputs,
    at: Place,
    form: Form,
) -> None:
    """Add a tile's moments to the outputs, a block of features at a time."""
    for low in range(0, at.d, form.block):
        features = low + tl.arange(0, form.block)[None, :]
        others = load_block(factors.other.high, factors.other.low, span, features, at.d, form)
        block = gather(
            start_gathering(form), 1.0, pulled, others, span, features, factors, at, form
        )
        own = load_block(factors.own.high, factors.own.low, own_span, features, at.d, form)
        first, second = _moments(block, own, form)
        if form.first:
            add_to_row(out, features, decay, first, at, form)
        if form.second:
            add_to_row(out, find_rows(at, form).second + features, decay, second, at, form)
    tl.debug_barrier()
