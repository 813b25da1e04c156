"""Spreading onto a lattice and gathering from it.

A tile is [rows, points × columns]: side by side, one plane of each point's window, which spans the
last two axes. So a thread holds one column of one window, and its neighbours touch the next nodes.
With three dimensions in the tile, that would depend on Triton's release.

Spreading adds integers, whose sum does not depend on the order of the atomic additions.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.tiles import BITS

# Triton would compile again for a size that is 1 or a multiple of 16, and for another alignment.
VARYING = ["count", "planes", "rows", "columns", "per_length"]


class Window(NamedTuple):
    """What the kernels are compiled for. Each field is a `tl.constexpr` when it is launched."""

    d: int
    width: int  # nodes along an axis that one point touches
    padded: int  # the next power of two
    spacing: float
    points: int  # in a tile


@triton.jit
def _own(REPEATS: tl.constexpr, form: Window) -> tl.tensor:
    """The tile's points, each so many times."""
    each = tl.arange(0, form.points * REPEATS) // REPEATS
    return tl.program_id(0).to(tl.int64) * form.points + each


@triton.jit
def _place(
    points: tl.tensor,
    count: tl.tensor,
    origin: tl.tensor,
    per_length: tl.tensor,
    shape: tl.tuple,
    form: Window,
) -> Any:
    """Each window's first node, each point's fractions of a step, and whether it is on the grid.

    A point that is not is given the grid's first window.
    """
    own, half = _own(form.padded, form)[None, :], form.width // 2
    first, real = tl.zeros(own.shape, tl.int32), own < count
    fractions: tl.tuple = ()
    for axis in tl.static_range(form.d):
        x, size = tl.load(points + own * form.d + axis, own < count, 0.0), shape[3 - form.d + axis]
        place = (x.to(tl.float64) - tl.load(origin + axis)) * tl.load(per_length + axis)
        real &= (place >= half) & (place < size - half)
        place = tl.where(real, place, half)
        below = place.to(tl.int32)
        first = first * size + (below - half + 1)
        fractions = fractions + ((place - below).to(x.dtype),)
    return first, fractions, real


@triton.jit
def _rate(sharpness: tl.tensor, real: tl.tensor, dtype: tl.constexpr, form: Window) -> tl.tensor:
    """Each point's weights are two to the power of this times v²."""
    rate = -tl.full((), BITS, dtype)
    if sharpness is not None:
        rate = rate * tl.load(sharpness + _own(form.padded, form)[None, :], real, 1.0).to(dtype)
    return rate


@triton.jit
def _weigh(fraction: tl.tensor, step: tl.tensor, rate: tl.tensor, form: Window) -> Any:
    """Along one axis, the weight and the offset v of the node `step` from a window's first."""
    dtype: tl.constexpr = fraction.dtype
    v = (fraction + (form.width // 2 - 1 - step)) * tl.full((), form.spacing, dtype)
    return tl.exp2(v * v * rate), v


@triton.jit
def _plane(form: Window) -> Any:
    """Each node's row and column in a window, and whether it exists."""
    row = tl.arange(0, form.padded if form.d > 1 else 1)[:, None]
    column = tl.arange(0, form.points * form.padded)[None, :] % form.padded
    return row, column, (row < form.width) & (column < form.width)


@triton.jit
def _nodes(first: tl.tensor, columns: tl.tensor, form: Window) -> tl.tensor:
    """The windows' first planes. Triton 3.6 lays threads along the rows unless it is told this."""
    row, column, _ = _plane(form)
    return tl.max_contiguous(first + column + row * columns, [1, form.padded])


@triton.jit(do_not_specialize=[*VARYING, "copies"])
def spread(
    points: tl.tensor,
    sharpness: tl.tensor,  # float64, or None
    weights: tl.tensor,  # float64, or None
    unit: tl.tensor,  # float64: the integer for a weight of one
    fine_unit: tl.tensor,  # a power of two: the integer in `fine` for one in `coarse`
    origin: tl.tensor,
    per_length: tl.tensor,
    coarse: tl.tensor,  # (copies, planes, rows, columns), int64
    fine: tl.tensor,  # the same for what rounding left, or None
    count: tl.tensor,
    copies: tl.tensor,
    planes: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    form: Window,
) -> None:
    first, fractions, real = _place(
        points, count, origin, per_length, (planes, rows, columns), form
    )
    row, column, exists = _plane(form)
    rate = _rate(sharpness, real, fractions[0].dtype, form)
    scale = tl.where(real, tl.load(unit), 0.0)
    if weights is not None:
        scale = scale * tl.load(weights + _own(form.padded, form)[None, :], real, 0.0)
    shares = _weigh(fractions[form.d - 1], column, rate, form)[0] * scale.to(fractions[0].dtype)
    if form.d > 1:
        shares = shares * _weigh(fractions[form.d - 2], row, rate, form)[0]
    node = tl.program_id(0) % copies * (planes * rows * columns) + _nodes(first, columns, form)
    for plane in range(form.width if form.d == 3 else 1):
        mass = shares * _weigh(fractions[0], plane, rate, form)[0] if form.d == 3 else shares
        whole, at = mass.to(tl.int64), node + plane * rows * columns
        # Atomics set the pace, and the corners of a window round to nothing.
        tl.atomic_add(coarse + at, whole, exists & (tl.abs(mass) >= 1), sem="relaxed")
        if fine is not None:
            rest = ((mass - whole) * fine_unit).to(tl.int64)
            tl.atomic_add(fine + at, rest, exists & (rest != 0), sem="relaxed")


@triton.jit
def _store_sum(
    out: tl.tensor, terms: tl.tensor, weights: tl.tensor, inside: tl.tensor, form: Window
) -> None:
    """Add up each point's plane, whose terms lack the `weights` of their columns."""
    by_column = tl.sum(terms, 0, keep_dims=True) * weights
    tl.store(out, tl.sum(tl.reshape(by_column, (form.points, form.padded)), 1), inside)


@triton.jit(do_not_specialize=VARYING)
def gather(
    points: tl.tensor,
    sharpness: tl.tensor,  # float64, or None
    masses: tl.tensor,  # (planes, rows, columns)
    origin: tl.tensor,
    per_length: tl.tensor,
    out: tl.tensor,  # (count, 1), or (count, 1 + 2 d) with moments
    count: tl.tensor,
    planes: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    MOMENTS: tl.constexpr,
    form: Window,
) -> None:
    first, fractions, real = _place(
        points, count, origin, per_length, (planes, rows, columns), form
    )
    row, column, exists = _plane(form)
    rate = _rate(sharpness, real, fractions[0].dtype, form)
    node = _nodes(first, columns, form)
    if form.d == 3:
        terms = tl.zeros(node.shape, fractions[0].dtype)
        by_plane, by_plane_twice = terms, terms
        for plane in range(form.width):
            weight, depth = _weigh(fractions[0], plane, rate, form)
            mass = tl.load(masses + (node + plane * rows * columns), exists, 0.0)
            terms = tl.fma(mass, weight, terms)
            if MOMENTS:
                by_plane = tl.fma(mass, weight * depth, by_plane)
                by_plane_twice = tl.fma(mass, weight * depth * depth, by_plane_twice)
    else:
        terms = tl.load(masses + node, exists, 0.0)
    across, u = _weigh(fractions[form.d - 1], column, rate, form)
    if form.d > 1:
        down, v = _weigh(fractions[form.d - 2], row, rate, form)
        terms = terms * down

    own, across = _own(1, form), tl.where(real, across, 0.0)
    out, inside = out + own * (1 + 2 * form.d if MOMENTS else 1), own < count
    _store_sum(out, terms, across, inside, form)
    if MOMENTS:
        _store_sum(out + form.d, terms, across * u, inside, form)
        _store_sum(out + 2 * form.d, terms, across * u * u, inside, form)
        if form.d > 1:
            _store_sum(out + form.d - 1, terms * v, across, inside, form)
            _store_sum(out + 2 * form.d - 1, terms * v * v, across, inside, form)
        if form.d == 3:
            _store_sum(out + 1, by_plane * down, across, inside, form)
            _store_sum(out + 4, by_plane_twice * down, across, inside, form)
