"""Standardised points as the factors of a product, and their products.

A float32 is the sum of a high and a low float16 part, and three products of those give 22 bits.
Tensor cores multiply float64 as it is.
"""

from typing import Any

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.packing import locate_run
from torchparzen._engine.backends.cuda.places import is_real, point_indices, start_of, whole_tiles
from torchparzen._engine.backends.cuda.records import Form, Halves, Operand, Span
from torchparzen._engine.backends.cuda.tiles import INF, packed_row, standardise

READS = ("prescaled", "centred", "dtype", "block", "one_block")  # what `split` does of the form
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
    width = form.block if form.one_block else whole_tiles(d, form.block).to(tl.int32)
    return (
        start_of(operand, span, span.padded * width)
        + span.start * width
        + (span.lanes.to(tl.int64) * width + features)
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
    for first in range(0, d, form.block):
        features = first + tl.arange(0, form.block)[None, :]
        centre = tl.load(start_of(origin, span, d) + features, features < d, 0.0)
        factor = tl.load(start_of(scale, span, d) + features, features < d, 0.0)
        x = standardise(tl.load(given + features, features < d, 0.0), centre, factor, form)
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
