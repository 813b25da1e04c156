"""Find the pairs whose product is too inexact, and measure them again by differences."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.halves import find_block
from torchparzen._engine.backends.cuda.places import is_real, start_of
from torchparzen._engine.backends.cuda.records import (
    Doubt,
    Doubted,
    Factors,
    Form,
    Inputs,
    Outputs,
    Place,
    Running,
    Span,
    Tile,
)
from torchparzen._engine.backends.cuda.sums import add_to_row, find_rows, in_bandwidths
from torchparzen._engine.backends.cuda.tiles import INF, prescale

FAR = tl.constexpr(1e30)  # a squared distance that stands for no pair at all


class Signs(NamedTuple):
    """What a launch that trusts its products notes of each row.

    Testing every pair would double a Gaussian's instructions, so it keeps minima instead.
    """

    nearest: Any  # the least squared distance t
    clearance: Any  # the least of t less the other point's part in the margin
    doubtful: Any  # for other kernels, whether any pair was


@triton.jit
def _is_doubtful(
    t: tl.tensor, norms: tl.tensor, stretch: tl.tensor, doubt: Doubt, form: Form
) -> tl.tensor:
    # The added one covers low parts so small that float16 holds few of their bits.
    error = tl.fma(norms, doubt.error, doubt.error) * stretch
    # `value`, because the interpreter cannot multiply a constexpr by a tensor.
    return doubt.test(t, error, doubt.margin.value, doubt.slack, form.compact)


@triton.jit
def find(
    t: tl.tensor,
    own_norms: tl.tensor,
    other_norms: tl.tensor,
    tile: Tile,
    inputs: Inputs,
    doubt: Doubt,
    form: Form,
) -> tl.tensor:
    """A tile's doubtful pairs, among those that count."""
    doubtful = _is_doubtful(t, own_norms + other_norms, tile.sample.stretch, doubt, form)
    doubtful &= (other_norms != INF) & (own_norms != INF)
    if inputs.own.groups is not None:
        doubtful &= tile.own.groups != tile.other.groups
    return doubtful


@triton.jit
def no_signs(form: Form) -> Signs:
    far = tl.full((form.own, 1), FAR, form.dtype)
    return Signs(far, far, tl.zeros((form.own, 1), tl.int32))


@triton.jit
def watch(
    signs: Signs,
    t: tl.tensor,
    own_norms: tl.tensor,
    other_norms: tl.tensor,
    tile: Tile,
    inputs: Inputs,
    doubt: Doubt,
    form: Form,
) -> Signs:
    nearest, clearance, doubtful = signs
    if not form.prescaled:
        found = find(t, own_norms, other_norms, tile, inputs, doubt, form)
        doubtful |= tl.max(found.to(tl.int32), 1, keep_dims=True)
    else:
        if not doubt.by_shift:
            nearest = tl.minimum(nearest, tl.min(t, 1, keep_dims=True))
        if doubt.by_clearance:
            margins = tl.minimum(other_norms, FAR) * (doubt.error * doubt.margin)
            clearance = tl.minimum(clearance, tl.min(t - margins, 1, keep_dims=True))
    return Signs(nearest, clearance, doubtful)


@triton.jit
def is_suspect(
    signs: Signs, sums: Running, own_norms: tl.tensor, doubt: Doubt, form: Form
) -> tl.tensor:
    """Whether a row may have had a doubtful pair."""
    nearest, clearance, doubtful = signs
    if form.prescaled:
        if doubt.by_shift:
            nearest = tl.minimum(-sums.shift, FAR)
        # The other point's squared norm is at most 1.5 |a|² + 3 t.
        suspect = _is_doubtful(nearest, 2.5 * own_norms + 3.0 * nearest, 1.0, doubt, form)
        if doubt.by_clearance:
            # A pair that clears the margin can be doubtful only for all but coinciding.
            margins = (own_norms + 1.0) * (doubt.error * doubt.margin)
            suspect &= ~((clearance > margins - doubt.slack) & (nearest > 0.05 * doubt.slack))
        # A minimum passes over the NaN of a point that is out of range, and a sum does not.
        suspect |= sums.total != sums.total
    else:
        suspect = doubtful != 0
    return suspect


@triton.jit
def report(doubtful: tl.tensor, doubted: Doubted, at: Place) -> None:
    """A row's sums do not depend on its place in a tile, so the list's order changes no bit."""
    doubtful &= is_real(at.own)
    counter = doubted.counts + at.part + at.own.lanes * 0
    place = tl.atomic_add(counter, 1, doubtful, sem="relaxed")
    point = (at.own.lanes + at.own.start).to(tl.int32)
    tl.store(doubted.points + at.part * at.own.extent + place, point, doubtful)


@triton.jit
def with_doubted_points(at: Place, doubted: Doubted) -> Place:
    """The place whose own points are a tile of those that were reported."""
    own, places = at.own, at.own.lanes + at.own.start
    listed = places < tl.load(doubted.counts + at.part)
    points = tl.load(doubted.points + at.part * own.extent + places, listed, 0)
    # Lanes past the list's end are past the live points too, so nothing is stored for them.
    lanes = tl.where(listed, points, own.extent)
    own = Span(own.problem, own.size, own.extent, own.padded, own.start * 0, lanes)
    return Place(own, at.other, at.split, at.splits, at.part, at.d, at.columns)


@triton.jit
def count_rounds(doubtful: tl.tensor) -> tl.tensor:
    """Each round takes one doubtful pair of every own point."""
    return tl.max(tl.sum(doubtful.to(tl.int32), 1), 0)


@triton.jit
def _take_one(pending: tl.tensor) -> Any:
    """For each own point a pending column, or -1, and the mask of those pairs."""
    columns = tl.arange(0, pending.shape[1])[None, :]
    column = tl.max(tl.where(pending, columns, -1), 1)[:, None]
    return column, columns == column


@triton.jit
def _offsets(
    column: tl.tensor,
    features: tl.tensor,
    own: Span,
    tile: Tile,
    inputs: Inputs,
    factors: Factors,
    at: Place,
    form: Form,
) -> tl.tensor:
    """From the other point in each column to its own point."""
    span = tile.span
    other = Span(span.problem, span.size, span.extent, span.padded, span.start, column)
    here = tl.load(find_block(factors.own.points, own, features, at.d, form), column >= 0, 0.0)
    there = tl.load(find_block(factors.other.points, other, features, at.d, form), column >= 0, 0.0)
    scale = tl.load(start_of(inputs.scale, span, at.d) + features, features < at.d, 0.0)
    return (here - there) * (prescale(scale) if form.prescaled else scale)


@triton.jit
def _piece(low: tl.tensor, FEATURES: tl.constexpr) -> tl.tensor:
    """Four features a thread, whatever the dtype and the tile.

    That saves converting layouts, and a replay adds them in the forward sweep's order.
    """
    return tl.max_contiguous(low + tl.arange(0, FEATURES), 4)[None, :]


@triton.jit
def measure_again(
    t: tl.tensor,
    pending: tl.tensor,
    rounds: tl.tensor,
    own: Span,
    tile: Tile,
    inputs: Inputs,
    factors: Factors,
    at: Place,
    form: Form,
) -> tl.tensor:
    for _ in range(rounds):
        column, taken = _take_one(pending)
        exact = tl.full((t.shape[0],), 0.0, t.dtype)
        for low in range(0, at.d, form.block):
            u = _offsets(column, _piece(low, form.block), own, tile, inputs, factors, at, form)
            exact += tl.sum(u * u, 1)
        t, pending = tl.where(taken, exact[:, None] * tile.sample.stretch, t), pending & ~taken
    return t


@triton.jit
def add_doubtful_moments(
    pulls: tl.tensor,
    pending: tl.tensor,
    rounds: tl.tensor,
    own: Span,
    tile: Tile,
    inputs: Inputs,
    factors: Factors,
    out: Outputs,
    at: Place,
    form: Form,
) -> None:
    features: tl.constexpr = 32 if form.second and form.block > 32 else form.block
    if rounds > 0:
        for low in range(0, at.d, features):
            piece, left = _piece(low, features), pending
            first = tl.zeros((form.own, features), form.dtype)
            second = first
            for _ in range(rounds):
                column, taken = _take_one(left)
                pull = tl.sum(tl.where(taken, pulls, 0.0), 1)[:, None]
                column = tl.where(pull != 0.0, column, -1)  # a far pair's offset may overflow
                u = _offsets(column, piece, own, tile, inputs, factors, at, form)
                first, second, left = first + pull * u, second + pull * u * u, left & ~taken
            if form.first:
                add_to_row(out, piece, 1.0, in_bandwidths(first, 1, form), at, form)
            if form.second:
                rows = find_rows(at, form).second + piece
                add_to_row(out, rows, 1.0, in_bandwidths(second, 2, form), at, form)
        tl.debug_barrier()
