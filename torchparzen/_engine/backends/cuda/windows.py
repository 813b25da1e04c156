"""Spreading onto a lattice and gathering from it.

A tile is [points, nodes]: one plane of each point's window, which spans the last two axes.
Spreading adds integers, whose sum does not depend on the order of the atomic additions.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.tiles import BITS


class Nodes(NamedTuple):
    """A `Grid` as arrays of d numbers."""

    origin: Any  # float64
    per_length: Any  # float64, nodes in one unit of length
    shape: Any  # int32


class Window(NamedTuple):
    """What the kernels are compiled for. Each field is a `tl.constexpr` when it is launched."""

    d: int
    width: int  # nodes along an axis that one point touches
    padded: int  # the next power of two
    spacing: float
    points: int  # in a tile


@triton.jit
def _rows(form: Window) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * form.points + tl.arange(0, form.points)[:, None]


@triton.jit
def _place(points: tl.tensor, count: tl.tensor, nodes: Nodes, form: Window) -> Any:
    """Each window's first node, each point's fractions of a step, and whether it is on the grid."""
    rows, half = _rows(form), form.width // 2
    first, real = tl.zeros(rows.shape, tl.int32), rows < count
    fractions: tl.tuple = ()
    for axis in tl.static_range(form.d):
        x, size = (
            tl.load(points + rows * form.d + axis, rows < count, 0.0),
            tl.load(nodes.shape + axis),
        )
        place = (x.to(tl.float64) - tl.load(nodes.origin + axis)) * tl.load(nodes.per_length + axis)
        real &= (place >= half) & (place < size - half)
        place = tl.where(real, place, half)
        below = place.to(tl.int32)
        first = first * size + (below - half + 1)
        fractions = fractions + ((place - below).to(x.dtype),)
    return first, fractions, real


@triton.jit
def _plane(plane: tl.tensor, fractions: tl.tuple, nodes: Nodes, form: Window) -> Any:
    """Its nodes' distances from the first, their weights, their offsets v, and which exist."""
    each = tl.arange(0, form.padded if form.d == 1 else form.padded * form.padded)[None, :]
    steps = (plane, each // form.padded, each % form.padded)
    dtype: tl.constexpr = fractions[0].dtype
    index, t = tl.zeros(each.shape, tl.int32), tl.zeros((form.points, each.shape[1]), dtype)
    offsets: tl.tuple = ()
    for axis in tl.static_range(form.d):
        step = steps[3 - form.d + axis]
        v = (fractions[axis] + (form.width // 2 - 1 - step)) * tl.full((), form.spacing, dtype)
        index, t, offsets = index * tl.load(nodes.shape + axis) + step, t + v * v, offsets + (v,)
    exists = (steps[1] < form.width) & (steps[2] < form.width)
    return index, tl.exp2(t * -tl.full((), BITS, dtype)), offsets, exists


@triton.jit(do_not_specialize=["count", "copies", "size"])
def spread(
    points: tl.tensor,
    weights: tl.tensor,  # float64, or None
    unit: tl.tensor,  # float64: the integer for a weight of one, and for one of those in `fine`
    nodes: Nodes,
    coarse: tl.tensor,  # (copies, size), int64
    fine: tl.tensor,  # the same for what rounding left, or None
    count: tl.tensor,
    copies: tl.tensor,
    size: tl.tensor,
    form: Window,
) -> None:
    first, fractions, real = _place(points, count, nodes, form)
    scale = tl.load(unit)
    if weights is not None:
        scale = scale * tl.load(weights + _rows(form), real, 0.0)
    start = (tl.program_id(0) % copies).to(tl.int64) * size + first
    for plane in range(form.width if form.d == 3 else 1):
        index, shares, _, exists = _plane(plane, fractions, nodes, form)
        mass = shares * scale.to(shares.dtype)
        whole = mass.to(tl.int64)
        tl.atomic_add(coarse + start + index, whole, real & exists, sem="relaxed")
        if fine is not None:
            rest = ((mass - whole) * tl.load(unit + 1)).to(tl.int64)
            tl.atomic_add(fine + start + index, rest, real & exists, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def gather(
    points: tl.tensor,
    masses: tl.tensor,
    nodes: Nodes,
    out: tl.tensor,  # (count, COLUMNS)
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    form: Window,
) -> None:
    first, fractions, real = _place(points, count, nodes, form)
    sums: tl.tuple = ()
    for _ in tl.static_range(COLUMNS):
        sums = sums + (tl.zeros_like(_plane(0, fractions, nodes, form)[1]),)
    for plane in range(form.width if form.d == 3 else 1):
        index, shares, offsets, exists = _plane(plane, fractions, nodes, form)
        terms = shares * tl.load(masses + first + index, real & exists, 0.0)
        added: tl.tuple = (sums[0] + terms,)
        for column in tl.static_range(1, COLUMNS):
            v = offsets[column - 1 if column <= form.d else column - 1 - form.d]
            added = added + (sums[column] + (terms * v if column <= form.d else terms * v * v),)
        sums = added
    for column in tl.static_range(COLUMNS):
        total = tl.sum(sums[column], 1, keep_dims=True)
        tl.store(out + _rows(form) * COLUMNS + column, total, _rows(form) < count)
