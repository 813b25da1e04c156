"""Start, add to and store a program's sums. The outputs are (splits, batch, rows, own points)."""

from typing import Any

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.records import Form, Place, Running
from torchparzen._engine.sweep import Sums


@triton.jit
def _repeat(value: tl.tensor, COUNT: tl.constexpr) -> Any:
    copies: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        copies = copies + (value,)
    return copies


@triton.jit
def start_sums(out: Sums, at: Place, form: Form) -> Running:
    dtype: tl.constexpr = out.total.dtype.element_ty  # type: ignore[attr-defined]
    zero = tl.full(at.own.lanes.shape, 0.0, dtype)
    return Running(
        tl.full(zero.shape, form.lowest, dtype) if form.shifted and not form.replay else zero,
        zero,
        zero,
        () if out.first is None else _repeat(zero, form.held_features),
        () if out.second is None else _repeat(zero, form.held_features),
        () if out.carried is None else _repeat(zero, form.held_columns),
    )


@triton.jit
def add_compensated(total: tl.tensor, lost: tl.tensor, decay: tl.tensor, part: tl.tensor) -> Any:
    """Kahan's total · decay + part: float32 alone drifts over millions of terms."""
    scaled = total * decay
    part = tl.fma(lost, decay, part)
    total = scaled + part
    return total, part - (total - scaled)


@triton.jit
def _find_row(output: tl.tensor, at: Place, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return output + (at.part * rows + row) * at.own.padded + at.own.start + at.own.lanes


@triton.jit
def add_to_row(
    output: tl.tensor,
    at: Place,
    row: tl.tensor,
    rows: tl.tensor,
    decay: tl.tensor,
    pairs: tl.tensor,
    form: Form,
) -> None:
    """Add a tile to a sum that is kept in memory. A barrier must come before the next tile."""
    target = _find_row(output, at, row, rows)
    tl.store(target, tl.fma(tl.load(target), decay, tl.sum(pairs, form.axis, keep_dims=True)))


@triton.jit
def _store_rows(output: tl.tensor, at: Place, rows: tl.tuple) -> None:
    for k in tl.static_range(len(rows)):
        tl.store(_find_row(output, at, k, len(rows)), rows[k])


@triton.jit
def store_sums(sums: Running, out: Sums, at: Place) -> None:
    _store_rows(out.shift, at, (sums.shift,))
    _store_rows(out.total, at, (sums.total,))
    _store_rows(out.first, at, sums.first)
    _store_rows(out.second, at, sums.second)
    _store_rows(out.carried, at, sums.carried)
