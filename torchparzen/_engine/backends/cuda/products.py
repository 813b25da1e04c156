"""The sweep on tensor cores, for float32 in high dimension.

Each standardised point is the sum of a high and a low float16 part, and three products of those
give 22 bits. Pairs that `product_form.is_doubtful` flags are measured again from the original
points, one for each own point at a time. A tile is [own, others].
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.offsets import add_moments
from torchparzen._engine.backends.cuda.records import (
    SIZES,
    Doubt,
    Factors,
    Form,
    Halves,
    Inputs,
    Place,
    Pulls,
    Span,
    Tile,
)
from torchparzen._engine.backends.cuda.sums import start_sums, store_sums
from torchparzen._engine.backends.cuda.terms import add_terms
from torchparzen._engine.backends.cuda.tiles import (
    INF,
    load_resident,
    load_row,
    load_tile,
    locate,
    locate_others,
    share_of_tiles,
    start_of,
)
from torchparzen._engine.sweep import Sums

PRODUCT_BLOCK = 32  # features in one product; more would not fit the registers of sm_80
BLOCK = tl.constexpr(PRODUCT_BLOCK)
PIECE = tl.constexpr(16)  # features at a time, where registers are short


class Rows(NamedTuple):
    """Where one tile's points begin in the arrays of `Halves`."""

    points: Any
    high: Any
    low: Any
    rows: Any  # (points, 1), each point's offset from there
    width: Any  # the padded number of features


@triton.jit
def _find_rows(halves: Halves, span: Span, at: Place, COUNT: tl.constexpr) -> Rows:
    width = ((at.d - 1) // BLOCK + 1) * BLOCK
    stride, start = span.padded * width, span.start * width
    return Rows(
        start_of(halves.points, at, stride) + start,
        start_of(halves.high, at, stride) + start,
        start_of(halves.low, at, stride) + start,
        tl.arange(0, COUNT)[:, None] * width,
        width,
    )


@triton.jit
def _dots(own: Rows, other: Rows, form: Form) -> tl.tensor:
    dots = tl.full((form.own, form.others), 0.0, tl.float32)
    for block in range(own.width // BLOCK):
        features = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        a_high = tl.load(own.high + (own.rows + features))
        a_low = tl.load(own.low + (own.rows + features))
        b_high = tl.trans(tl.load(other.high + (other.rows + features)))
        b_low = tl.trans(tl.load(other.low + (other.rows + features)))
        # Tensor cores truncate as they add, so the small products go first, in the same order
        # whichever side is owned, and each block starts afresh.
        if form.owns_samples:
            part = tl.dot(a_low, b_high, tl.dot(a_high, b_low))
        else:
            part = tl.dot(a_high, b_low, tl.dot(a_low, b_high))
        dots += tl.dot(a_high, b_high, part)
    return dots


@triton.jit
def _estimate(
    dots: tl.tensor, norms: tl.tensor, tile: Tile, inputs: Inputs, doubt: Doubt, form: Form
) -> Any:
    """The squared distances, and which of them are doubtful."""
    t = tl.fma(dots, -2.0, norms) * tile.sample.stretch
    # The added one covers low parts so small that float16 holds few of their bits.
    error = tl.fma(norms, doubt.error, doubt.error) * tile.sample.stretch
    # `value`, because the interpreter cannot multiply a constexpr by a tensor.
    doubtful = doubt.test(t, error, doubt.margin.value, doubt.slack, form.compact)
    if inputs.own.groups is not None:
        doubtful &= tile.own.groups != tile.other.groups
    return t, doubtful


@triton.jit
def _piece(low: tl.tensor) -> tl.tensor:
    """Four features a thread, whatever the dtype and the tile.

    That saves converting layouts, and a replay adds them in the forward sweep's order.
    """
    return tl.max_contiguous(low + tl.arange(0, PIECE), 4)[None, :]


@triton.jit
def _take_one(pending: tl.tensor) -> Any:
    """For each own point a pending column, or -1, and the mask of those pairs."""
    columns = tl.arange(0, pending.shape[1])[None, :]
    column = tl.max(tl.where(pending, columns, -1), 1)[:, None]
    return column, columns == column


@triton.jit
def _offsets(
    own: Rows, other: Rows, scale: tl.tensor, column: tl.tensor, features: tl.tensor
) -> tl.tensor:
    """From the other point in each column to its own point, by direct differences."""
    here = tl.load(own.points + own.rows + features, mask=column >= 0, other=0.0)
    there = tl.load(other.points + column * other.width + features, mask=column >= 0, other=0.0)
    return (here - there) * tl.load(scale + features)


@triton.jit
def _measure_again(
    t: tl.tensor,
    pending: tl.tensor,
    rounds: tl.tensor,
    stretch: tl.tensor,
    own: Rows,
    other: Rows,
    scale: tl.tensor,
) -> tl.tensor:
    for _ in range(rounds):
        column, taken = _take_one(pending)
        exact = tl.full((t.shape[0],), 0.0, tl.float32)
        for low in range(0, own.width, PIECE):
            u = _offsets(own, other, scale, column, _piece(low))
            exact += tl.sum(u * u, 1)
        t, pending = tl.where(taken, exact[:, None] * stretch, t), pending & ~taken
    return t


@triton.jit
def _standardised(side: Rows, features: tl.tensor) -> tl.tensor:
    """A point that overflowed has only doubtful pairs, so zero will do for it."""
    high, low = tl.load(side.high + side.rows + features), tl.load(side.low + side.rows + features)
    value = high.to(tl.float32) + low.to(tl.float32)
    return tl.where(tl.abs(value) < INF, value, 0.0)


@triton.jit
def _add_to(
    output: tl.tensor,
    own: Rows,
    features: tl.tensor,
    at: Place,
    decay: tl.tensor,
    part: tl.tensor,
    mask: tl.tensor,
) -> None:
    """Add to moments, which are stored row by row like the points."""
    target = output + (at.part * at.own.padded + at.own.start) * own.width + own.rows + features
    tl.store(target, tl.fma(tl.load(target, mask=mask, other=0.0), decay, part), mask=mask)


@triton.jit
def _add_sound_moments(
    pull: tl.tensor, decay: tl.tensor, own: Rows, other: Rows, out: Sums, at: Place, form: Form
) -> None:
    mass = tl.sum(pull, 1)[:, None]
    for low in range(0, own.width, PIECE):
        piece = _piece(low)
        a, b = _standardised(own, piece), _standardised(other, piece)
        linear = tl.dot(pull, b, input_precision=form.precision)
        first = a * mass - linear
        if out.first is not None:
            _add_to(out.first, own, piece, at, decay, first, True)
        if out.second is not None:
            second = a * (first - linear) + tl.dot(pull, b * b, input_precision=form.precision)
            _add_to(out.second, own, piece, at, decay, second, True)
    tl.debug_barrier()


@triton.jit
def _add_doubtful_moments(
    pulls: Pulls,
    pending: tl.tensor,
    rounds: tl.tensor,
    own: Rows,
    other: Rows,
    scale: tl.tensor,
    out: Sums,
    at: Place,
) -> None:
    for _ in range(rounds):
        column, taken = _take_one(pending)
        pull = tl.sum(tl.where(taken, pulls.pull, 0.0), 1)[:, None]
        for low in range(0, own.width, PIECE):
            piece = _piece(low)
            u = _offsets(own, other, scale, column, piece)
            if out.first is not None:
                _add_to(out.first, own, piece, at, 1.0, pull * u, pull != 0.0)
            if out.second is not None:
                _add_to(out.second, own, piece, at, 1.0, pull * u * u, pull != 0.0)
        pending = pending & ~taken
        tl.debug_barrier()


@triton.jit(do_not_specialize=SIZES)
def sweep(
    inputs: Inputs,
    out: Sums,
    factors: Factors,
    doubt: Doubt,
    own_count: tl.tensor,
    other_count: tl.tensor,
    splits: tl.tensor,
    d: tl.tensor,
    columns: tl.tensor,
    form: Form,
) -> None:
    at = locate(own_count, other_count, splits, d, columns, form)
    kept = load_resident(inputs, at, form)
    sums = start_sums(out, at, form)
    own = _find_rows(factors.own, at.own, at, form.own)
    scale = start_of(factors.scale, at, own.width)
    start, stop = share_of_tiles(at)
    for index in range(start, stop):
        span = locate_others(at, index, form)
        other = _find_rows(factors.other, span, at, form.others)
        dots = _dots(own, other, form)
        tile = load_tile(inputs, kept, at, span, form)
        norms = load_row(factors.own.norms, at.own, 0, 1, form) + load_row(
            factors.other.norms, span, 0, 1, form
        )
        t, doubtful = _estimate(dots, norms, tile, inputs, doubt, form)
        rounds = tl.max(tl.sum(doubtful.to(tl.int32), 1), 0)
        t = _measure_again(t, doubtful, rounds, tile.sample.stretch, own, other, scale)
        sums, pulls = add_terms(sums, t, tile, inputs, out, at, form)
        if out.first is not None or out.second is not None:
            if form.drifting:  # by differences, but with the forward sweep's terms
                sums = add_moments(sums, pulls, tile, inputs, out, at, form)
            else:
                sound = tl.where(doubtful, 0.0, pulls.pull)
                _add_sound_moments(sound, pulls.decay, own, other, out, at, form)
                _add_doubtful_moments(pulls, doubtful, rounds, own, other, scale, out, at)
    store_sums(sums, out, at)
