"""Add the splits' sums in a fixed order, as `sweep.merge` does with torch."""

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.places import live_points, live_splits, whole_tiles
from torchparzen._engine.backends.cuda.records import SIZES, Form
from torchparzen._engine.backends.cuda.sums import offset_of, rows_of

WANTED = ("first", "second", "carried", "codes", "unlike")
READS = (*WANTED, "dtype", "lowest", "own", "group", "by_point")  # of the form


@triton.jit(do_not_specialize=SIZES)
def merge(
    parts: tl.tensor,
    out: tl.tensor,
    live: tl.tensor,
    own_count: tl.tensor,
    other_count: tl.tensor,
    splits: tl.tensor,
    d: tl.tensor,
    columns: tl.tensor,
    form: Form,
    SPLITS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """A program takes a run of one problem's elements, and `SPLITS` of the splits at a time."""
    rows = rows_of(whole_tiles(d, form.group) if form.by_point else d, columns, form)
    runs = whole_tiles(own_count.to(tl.int64) * rows.extent, RUN) // RUN
    problem, batch = tl.program_id(0) // runs, tl.num_programs(0) // runs
    start, extent = tl.program_id(0) % runs * RUN, own_count
    if live is not None:
        extent = live_points(live, own_count)
        splits = live_splits(splits, own_count, extent, other_count, form)
    if start < extent.to(tl.int64) * rows.extent:
        # Only the run's start needs a 64-bit division.
        inner = (rows.extent if form.by_point else extent).to(tl.int32)
        along = (start % inner).to(tl.uint32) + tl.arange(0, RUN)[None, :].to(tl.uint32)
        major = start // inner + (along // inner.to(tl.uint32)).to(tl.int32)
        minor = (along % inner.to(tl.uint32)).to(tl.int32)
        point, row = (major, minor) if form.by_point else (minor, major)
        real = (point < extent) & (row < rows.shift + 2)
        shift = tl.full((1, RUN), form.lowest, form.dtype)
        total = tl.full((1, RUN), 0.0, form.dtype)
        for first in range(0, splits, SPLITS):
            split = first + tl.arange(0, SPLITS)[:, None]
            part, there = split * batch + problem, real & (split < splits)
            shifts = tl.load(
                parts + offset_of(part, point, rows.shift, extent, rows, form), there, 0.0
            )
            sums = tl.load(parts + offset_of(part, point, row, extent, rows, form), there, 0.0)
            shifts = tl.where(there, shifts, tl.full((), form.lowest, form.dtype))
            raised = tl.maximum(shift, tl.max(shifts, 0, keep_dims=True))
            added = tl.sum(sums * tl.exp2(shifts - raised), 0, keep_dims=True)
            shift, total = raised, tl.fma(total, tl.exp2(shift - raised), added)
        target = out + offset_of(problem, point, row, own_count, rows, form)
        tl.store(target, tl.where(row == rows.shift, shift, total), real)
