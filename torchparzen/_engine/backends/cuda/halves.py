"""Standardised points as the factors of a product, and their products.

A float32 is the sum of a high and a low float16 part, and three products of those give 22 bits.
Tensor cores multiply float64 as it is.
"""

from typing import Any

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.packing import locate_run
from torchparzen._engine.backends.cuda.places import is_real, point_indices, start_of, whole_tiles
from torchparzen._engine.backends.cuda.records import Factors, Form, Halves, Operand, Place, Span
from torchparzen._engine.backends.cuda.tiles import INF, packed_row, standardise

READS = ("prescaled", "centred", "dtype", "block", "blocks", "group")  # by `split`, of the form
RUN = tl.constexpr(16)  # points that one program splits
REACH = tl.constexpr(4096.0)  # the largest coordinate, for which its square fits float16 too
SQUARE_UNIT = tl.constexpr(512.0)
LOW_SQUARE_UNIT = tl.constexpr(1 / 2048)  # of the high part's, so that small squares keep bits


@triton.jit
def halve(x: tl.tensor, LOW_UNIT: tl.constexpr) -> Any:
    high = x.to(tl.float16)
    return high, ((x - high.to(tl.float32)) * (1 / LOW_UNIT)).to(tl.float16)


@triton.jit
def find_block(
    operand: Operand, span: Span, features: tl.tensor, d: tl.tensor, form: Form
) -> tl.tensor:
    """The addresses [points, features] in one of the arrays of `Halves`."""
    width = form.group if form.blocks > 0 else whole_tiles(d, form.group).to(tl.int32)
    return (
        start_of(operand, span, span.padded * width)
        + span.start * width
        + ((span.lanes.to(tl.int64) if form.careful else span.lanes) * width + features)
    )


@triton.jit
def load_block(
    high: Operand, low: Operand, span: Span, features: tl.tensor, d: tl.tensor, form: Form
) -> Any:
    """The parts of some points, whose lanes are along axis 0."""
    parts: tl.tuple = (tl.load(find_block(high, span, features, d, form)),)
    if low is not None:
        parts = parts + (tl.load(find_block(low, span, features, d, form)),)
    return parts


@triton.jit
def load_blocks(halves: Halves, span: Span, d: tl.tensor, form: Form) -> Any:
    """The parts of each resident block of features."""
    blocks: tl.tuple = ()
    for k in tl.static_range(form.blocks):
        features = k * form.block + tl.arange(0, form.block)[None, :]
        blocks = blocks + (load_block(halves.high, halves.low, span, features, d, form),)
    return blocks


@triton.jit
def other_rows(at: Place, start: tl.tensor, COUNT: tl.constexpr) -> Span:
    """Some of the other points, with their lanes along axis 0."""
    other, lanes = at.other, tl.arange(0, COUNT)[:, None]
    return Span(other.problem, other.size, other.extent, other.padded, start, lanes)


@triton.jit
def joined(parts: tl.tuple) -> tl.tensor:
    whole = parts[0]
    if len(parts) == 2:
        whole = whole.to(tl.float32) + parts[1].to(tl.float32)
    return whole


@triton.jit
def multiply(
    left: tl.tuple, right: tl.tuple, LOW_UNIT: tl.constexpr, RIGHT_FIRST: tl.constexpr
) -> tl.tensor:
    """Tensor cores truncate as they add, so each product starts afresh, with its small parts."""
    if len(left) == 1:
        product = tl.dot(left[0], right[0])
    else:
        if RIGHT_FIRST:
            product = tl.dot(left[0], right[1])
            if LOW_UNIT != 1:
                product *= LOW_UNIT
            product = tl.dot(left[1], right[0], product)
        else:
            product = tl.dot(left[0], right[1], tl.dot(left[1], right[0]))
        product = tl.dot(left[0], right[0], product)
    return product


@triton.jit
def _block_dots(own: tl.tuple, others: tl.tuple, form: Form) -> tl.tensor:
    """The parts are added in the same order whichever side is owned, so the bits are the same."""
    transposed: tl.tuple = ()
    for part in tl.static_range(len(others)):
        transposed = transposed + (tl.trans(others[part]),)
    return multiply(own, transposed, 1, form.owns_samples)


@triton.jit
def dots_of(
    own_blocks: tl.tuple,
    other_blocks: tl.tuple,
    own: Span,
    other: Span,
    factors: Factors,
    d: tl.tensor,
    form: Form,
) -> tl.tensor:
    """Of a tile's pairs, from the resident blocks or else from memory."""
    if form.blocks > 0:
        dots = _block_dots(own_blocks[0], other_blocks[0], form)
        for k in tl.static_range(1, form.blocks):
            dots += _block_dots(own_blocks[k], other_blocks[k], form)
    else:
        dots = tl.zeros((form.own, form.others), form.dtype)
        for low in range(0, d, form.block):
            features = low + tl.arange(0, form.block)[None, :]
            a = load_block(factors.own.high, factors.own.low, own, features, d, form)
            b = load_block(factors.other.high, factors.other.low, other, features, d, form)
            dots += _block_dots(a, b, form)
    return dots


@triton.jit
def _store_block(
    high: Operand,
    low: Operand,
    x: tl.tensor,
    LOW_UNIT: tl.constexpr,
    span: Span,
    features: tl.tensor,
    d: tl.tensor,
    form: Form,
) -> None:
    if low is not None:
        x, rest = halve(x, LOW_UNIT)
        tl.store(find_block(low, span, features, d, form), rest)
    tl.store(find_block(high, span, features, d, form), x)


@triton.jit(do_not_specialize=["size", "d"])
def split(
    points: Operand,
    halves: Halves,
    origin: Operand,
    scale: Operand,
    live: tl.tensor,
    size: tl.tensor,
    d: tl.tensor,
    form: Form,
    TILE: tl.constexpr,
    OF_QUERIES: tl.constexpr,
) -> None:
    lanes = tl.arange(0, RUN)[:, None]
    span = locate_run(live, size, lanes, TILE, OF_QUERIES)
    if span.start >= whole_tiles(span.extent, TILE):
        return
    given = start_of(points, span, size.to(tl.int64) * d) + point_indices(span) * d
    norms = tl.full((RUN, form.block), 0.0, tl.float64)
    for first in range(0, whole_tiles(d, form.group).to(tl.int32), form.block):
        features = first + tl.arange(0, form.block)[None, :]
        centre = tl.load(start_of(origin, span, d) + features, features < d, 0.0)
        factor = tl.load(start_of(scale, span, d) + features, features < d, 0.0)
        x = tl.load(given + features, features < d, 0.0)
        tl.store(find_block(halves.points, span, features, d, form), x)
        x = standardise(x, centre, factor, form)
        # A point out of range has only doubtful pairs, so zeros will do for its products.
        fits = tl.abs(x) < (1e37 if halves.low is None else REACH)
        x = tl.where(fits, x, 0.0)
        _store_block(halves.high, halves.low, x, 1, span, features, d, form)
        if halves.low is not None:
            x = joined(halve(x, 1))
        if halves.high_squares is not None:
            squares = x * x * (1 / SQUARE_UNIT)
            _store_block(
                halves.high_squares,
                halves.low_squares,
                squares,
                LOW_SQUARE_UNIT,
                span,
                features,
                d,
                form,
            )
        norms += tl.where(fits, x.to(tl.float64) * x.to(tl.float64), INF)
    norm = tl.sum(norms, 1, keep_dims=True)
    norm = tl.where(is_real(span), tl.where(norm < INF, norm, norm * 0.0), INF)
    tl.store(packed_row(halves.norms, span, 0, 1), norm.to(form.dtype))
