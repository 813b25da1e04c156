"""Find the pairs whose product is too inexact, and measure them again by differences."""

from typing import Any

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.places import is_real, point_indices, start_of
from torchparzen._engine.backends.cuda.records import (
    Doubt,
    Doubted,
    Factors,
    Form,
    Inputs,
    Outputs,
    Place,
    Span,
    Tile,
)
from torchparzen._engine.backends.cuda.sums import add_to_row, find_rows, in_bandwidths
from torchparzen._engine.backends.cuda.tiles import prescale

PIECE = tl.constexpr(16)  # features at a time


@triton.jit
def is_doubtful(
    t: tl.tensor, norms: tl.tensor, stretch: tl.tensor, doubt: Doubt, form: Form
) -> tl.tensor:
    # The added one covers low parts so small that float16 holds few of their bits.
    error = tl.fma(norms, doubt.error, doubt.error) * stretch
    # `value`, because the interpreter cannot multiply a constexpr by a tensor.
    return doubt.test(t, error, doubt.margin.value, doubt.slack, form.compact)


@triton.jit
def may_be_doubtful(nearest: tl.tensor, own_norm: tl.tensor, doubt: Doubt, form: Form) -> tl.tensor:
    """Whether any pair of a row may be, from its least squared distance t alone.

    The other point's squared norm is at most 1.5 |a|² + 3 t.
    """
    return is_doubtful(nearest, 2.5 * own_norm + 3.0 * nearest, 1.0, doubt, form)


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
def _piece(low: tl.tensor) -> tl.tensor:
    """Four features a thread, whatever the dtype and the tile.

    That saves converting layouts, and a replay adds them in the forward sweep's order.
    """
    return tl.max_contiguous(low + tl.arange(0, PIECE), 4)[None, :]


@triton.jit
def _offsets(
    column: tl.tensor,
    features: tl.tensor,
    tile: Tile,
    inputs: Inputs,
    factors: Factors,
    at: Place,
    form: Form,
) -> tl.tensor:
    """From the other point in each column to its own point."""
    d, other = at.d.to(tl.int64), tile.span
    wanted = (column >= 0) & (features < d)
    here = start_of(inputs.own.points, at.own, d * at.own.size) + point_indices(at.own) * d
    there = start_of(factors.others_given, other, d * other.size) + (other.start + column) * d
    scale = tl.load(start_of(inputs.scale, other, d) + features, features < d, 0.0)
    gap = tl.load(here + features, wanted, 0.0) - tl.load(there + features, wanted, 0.0)
    return gap * (prescale(scale) if form.prescaled else scale)


@triton.jit
def measure_again(
    t: tl.tensor,
    pending: tl.tensor,
    rounds: tl.tensor,
    tile: Tile,
    inputs: Inputs,
    factors: Factors,
    at: Place,
    form: Form,
) -> tl.tensor:
    for _ in range(rounds):
        column, taken = _take_one(pending)
        exact = tl.full((t.shape[0],), 0.0, t.dtype)
        for low in range(0, at.d, PIECE):
            u = _offsets(column, _piece(low), tile, inputs, factors, at, form)
            exact += tl.sum(u * u, 1)
        t, pending = tl.where(taken, exact[:, None] * tile.sample.stretch, t), pending & ~taken
    return t


@triton.jit
def add_doubtful_moments(
    pulls: tl.tensor,
    pending: tl.tensor,
    rounds: tl.tensor,
    tile: Tile,
    inputs: Inputs,
    factors: Factors,
    out: Outputs,
    at: Place,
    form: Form,
) -> None:
    for _ in range(rounds):
        column, taken = _take_one(pending)
        pull = tl.sum(tl.where(taken, pulls, 0.0), 1)[:, None]
        column = tl.where(pull != 0.0, column, -1)  # a far pair's offset may have overflowed
        for low in range(0, at.d, PIECE):
            piece = _piece(low)
            u = _offsets(column, piece, tile, inputs, factors, at, form)
            u = in_bandwidths(u, 1, form)
            if form.first:
                add_to_row(out, piece, 1.0, pull * u, at, form)
            if form.second:
                add_to_row(out, find_rows(at, form).second + piece, 1.0, pull * u * u, at, form)
        pending = pending & ~taken
        tl.debug_barrier()
