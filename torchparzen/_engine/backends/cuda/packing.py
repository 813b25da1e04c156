"""Read the other points once, and lay them out for a sweep's inner loop."""

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.places import live_points, whole_tiles
from torchparzen._engine.backends.cuda.records import Form, Inputs, Place, Side, Span
from torchparzen._engine.backends.cuda.tiles import FIELDS, packed_row, packed_rows, read_row

RUN = tl.constexpr(512)  # points that one program packs
READS = (
    "prescaled",
    "centred",
    "owns_samples",
    "dtype",
    "padding",
    "held_columns",
    "at_once",
)  # of the form


@triton.jit
def locate_run(
    live: tl.tensor, size: tl.tensor, lanes: tl.tensor, TILE: tl.constexpr, OF_QUERIES: tl.constexpr
) -> Span:
    """Programs run over runs of one side's points, then over problems."""
    padded = whole_tiles(size, TILE)
    runs, extent = (padded - 1) // lanes.numel + 1, size
    if OF_QUERIES:
        extent = live_points(live, size)
    start = tl.program_id(0) % runs * lanes.numel
    return Span(tl.program_id(0) // runs, size, extent, padded, start, lanes)


@triton.jit(do_not_specialize=["size", "d", "columns"])
def pack(
    inputs: Inputs, packed: Side, size: tl.tensor, d: tl.tensor, columns: tl.tensor, form: Form
) -> None:
    span = locate_run(inputs.live, size, tl.arange(0, RUN), form.padding, form.owns_samples)
    at = Place(span, span, 0, 1, 0, d, columns)
    if span.start < span.extent:
        wanted = span.lanes + span.start < span.padded
        for field in tl.static_range(FIELDS):
            if packed[field] is not None:
                rows = packed_rows(field, at, form)
                # What the batch shares is written by the first problem alone.
                for row in range(
                    tl.where((span.problem == 0) | (packed[field].batched != 0), rows, 0)
                ):
                    x = read_row(inputs.other[field], field, span, row, inputs, at, form)
                    tl.store(packed_row(packed[field], span, row, rows), x, wanted)
