"""Start, add to and store a program's sums.

An own point's sums are rows of one array: its first moments, its second moments, its carried
values, its unlike sums, its shift and its total.
"""

from typing import Any

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.places import is_real, whole_tiles
from torchparzen._engine.backends.cuda.records import Form, Outputs, Place, Rows, Running
from torchparzen._engine.backends.cuda.tiles import PRESCALE

UNIT = tl.constexpr(1 / PRESCALE.value)  # a prescaled length, in bandwidths


def number_rows(d: tl.tensor, columns: tl.tensor, form: Form) -> Rows:
    """Where each of the sums begins. The host and the kernels both run this."""
    second = d * form.first
    carried = second + d * form.second
    unlike = carried + columns * form.carried
    shift = unlike + form.codes * form.unlike
    extent = (shift + 5) // 4 * 4 if form.by_point else shift + 2
    return Rows(second, carried, unlike, shift, extent)


rows_of = triton.jit(number_rows)


@triton.jit
def _repeat(value: tl.tensor, COUNT: tl.constexpr) -> Any:
    copies: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        copies = copies + (value,)
    return copies


@triton.jit
def offset_of(
    part: tl.tensor, point: tl.tensor, row: tl.tensor, points: tl.tensor, rows: Rows, form: Form
) -> tl.tensor:
    if form.by_point:
        offset = (part * points + point) * rows.extent + row
    else:
        offset = (part * rows.extent + row) * points + point
    return offset


@triton.jit
def find_rows(at: Place, form: Form) -> Rows:
    return rows_of(whole_tiles(at.d, form.group) if form.by_point else at.d, at.columns, form)


@triton.jit
def find_row(out: Outputs, row: tl.tensor, at: Place, form: Form) -> tl.tensor:
    """The addresses of the own points' sums in one row, or in several."""
    point = at.own.lanes + at.own.start
    return out.sums + offset_of(at.part, point, row, at.own.extent, find_rows(at, form), form)


@triton.jit
def start_sums(out: Outputs, at: Place, form: Form) -> Running:
    zero, rows = tl.full(at.own.lanes.shape, 0.0, form.dtype), find_rows(at, form)
    if form.held_features == 0 and ((form.first or form.second) and not form.by_point):
        for row in range(rows.carried):
            tl.store(find_row(out, row, at, form), zero, is_real(at.own))
        tl.debug_barrier()
    if form.held_columns == 0 and form.carried:
        for row in range(rows.carried, rows.unlike):
            tl.store(find_row(out, row, at, form), zero, is_real(at.own))
        tl.debug_barrier()
    return Running(
        tl.full(zero.shape, form.lowest, form.dtype) if form.shifted and not form.replay else zero,
        zero,
        zero,
        _repeat(zero, form.held_features) if form.first else (),
        _repeat(zero, form.held_features) if form.second else (),
        _repeat(zero, form.held_columns) if form.carried else (),
        _repeat(zero, form.codes) if form.unlike else (),
    )


@triton.jit
def add_compensated(total: tl.tensor, lost: tl.tensor, decay: tl.tensor, part: tl.tensor) -> Any:
    """Kahan's total · decay + part: float32 alone drifts over millions of terms."""
    scaled = total * decay
    part = tl.fma(lost, decay, part)
    total = scaled + part
    return total, part - (total - scaled)


@triton.jit
def in_bandwidths(moment: tl.tensor, POWER: tl.constexpr, form: Form) -> tl.tensor:
    if form.prescaled:
        moment *= tl.full((), UNIT if POWER == 1 else UNIT * UNIT, moment.dtype)
    return moment


@triton.jit
def add_to_row(
    out: Outputs, row: tl.tensor, decay: tl.tensor, part: tl.tensor, at: Place, form: Form
) -> None:
    """Add to sums that are kept in memory. A barrier must come before they are read again."""
    target, real = find_row(out, row, at, form), is_real(at.own)
    tl.store(target, tl.fma(tl.load(target, real, 0.0), decay, part), real)


@triton.jit
def store_sums(sums: Running, out: Outputs, at: Place, form: Form) -> None:
    rows, real = find_rows(at, form), is_real(at.own)
    for k in tl.static_range(len(sums.first)):
        tl.store(find_row(out, k, at, form), in_bandwidths(sums.first[k], 1, form), real)
    for k in tl.static_range(len(sums.second)):
        second = in_bandwidths(sums.second[k], 2, form)
        tl.store(find_row(out, rows.second + k, at, form), second, real)
    for k in tl.static_range(len(sums.carried)):
        target = find_row(out, rows.carried + k, at, form)
        tl.store(target, sums.carried[k], tl.where(at.columns > k, real, False))
    for k in tl.static_range(len(sums.unlike)):
        tl.store(find_row(out, rows.unlike + k, at, form), sums.unlike[k], real)
    tl.store(find_row(out, rows.shift, at, form), sums.shift, real)
    tl.store(find_row(out, rows.shift + 1, at, form), sums.total, real)
