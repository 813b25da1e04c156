"""Find a program's part of a sweep."""

from typing import Any

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.records import Form, Operand, Place, Span

LEAST_SHARE = tl.constexpr(256)  # of the other points, that is worth a split
MOST_SPLITS = tl.constexpr(2048)


@triton.jit
def whole_tiles(count: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return (count.to(tl.int64) + (TILE - 1)) // TILE * TILE


@triton.jit
def live_points(live: tl.tensor, size: tl.tensor) -> tl.tensor:
    if live is not None:
        size = tl.minimum(tl.load(live), size).to(size.dtype)
    return size


@triton.jit
def live_splits(
    splits: tl.tensor, own_count: tl.tensor, extent: tl.tensor, others: tl.tensor, form: Form
) -> tl.tensor:
    """The programs that were launched for all own points share out the live ones."""
    tiles = (
        whole_tiles(own_count, form.own) * splits // whole_tiles(tl.maximum(extent, 1), form.own)
    )
    most = tl.maximum(tl.minimum(others // LEAST_SHARE, MOST_SPLITS), splits)
    return tl.minimum(tiles, most).to(tl.int32)


@triton.jit
def locate(
    live: tl.tensor,
    own_count: tl.tensor,
    other_count: tl.tensor,
    splits: tl.tensor,
    d: tl.tensor,
    columns: tl.tensor,
    form: Form,
) -> Place:
    """Programs run over own tiles, problems and splits. Only grid axis 0 is long enough."""
    batch = tl.num_programs(0) // ((own_count - 1) // form.own + 1) // splits
    own_extent, other_extent = own_count, other_count
    if form.owns_samples:
        other_extent = live_points(live, other_count)
    elif live is not None:
        own_extent = live_points(live, own_count)
        splits = live_splits(splits, own_count, own_extent, other_count, form)
    own_tiles = (tl.maximum(own_extent, 1) - 1) // form.own + 1
    part = (tl.program_id(0) // own_tiles).to(tl.int64)
    start = (tl.program_id(0) % own_tiles).to(tl.int64) * form.own
    lanes = tl.expand_dims(tl.arange(0, form.own), form.axis)
    if form.block == 0:
        # If a thread's own points were neighbours, it would load the other points one by one.
        lanes = tl.max_contiguous(lanes, [1, 1])
    own = Span(part % batch, own_count, own_extent, whole_tiles(own_count, form.own), start, lanes)
    padded = whole_tiles(other_count, form.padding)
    lanes = tl.expand_dims(tl.arange(0, form.others), 1 - form.axis)
    other = Span(own.problem, other_count, other_extent, padded, start * 0, lanes)
    if form.held_features > 0:
        d = tl.full((), form.held_features, tl.int32)
    return Place(own, other, part // batch, splits, part, d, columns)


@triton.jit
def is_idle(at: Place) -> tl.tensor:
    """Whether a program is one of those left over when few own points are live."""
    return (at.split >= at.splits) | (at.own.extent == 0)


@triton.jit
def locate_others(at: Place, index: tl.tensor, form: Form) -> Span:
    other = at.other
    return Span(
        other.problem, other.size, other.extent, other.padded, index * form.others, other.lanes
    )


@triton.jit
def count_other_tiles(at: Place, form: Form) -> tl.tensor:
    return whole_tiles(at.other.extent, form.others) // form.others


@triton.jit
def share_of_tiles(at: Place, form: Form) -> Any:
    """The range of other tiles that this program's split sums."""
    runs = whole_tiles(at.other.extent, form.padding) // form.padding
    start, stop = runs * at.split // at.splits, runs * (at.split + 1) // at.splits
    return start * (form.padding // form.others), stop * (form.padding // form.others)


@triton.jit
def is_real(span: Span) -> tl.tensor:
    return span.lanes + span.start < span.extent


@triton.jit
def point_indices(span: Span) -> tl.tensor:
    """Lanes past the end repeat the last point."""
    return tl.minimum(span.lanes + span.start, span.extent - 1)


@triton.jit
def start_of(operand: Operand, span: Span, stride: tl.tensor) -> tl.tensor:
    """Where a span's problem begins in an array."""
    return operand.data + span.problem * tl.where(operand.batched != 0, 1, 0) * stride


@triton.jit
def pair_offsets(own: Span, other: Span, form: Form) -> Any:
    """Where a tile's pairs lie in an unpadded (m, n) array, and which of them exist."""
    i, j = own.start + own.lanes, other.start + other.lanes
    offsets = j * own.size + i if form.owns_samples else i * other.size + j
    return offsets, (i < own.extent) & (j < other.extent)
