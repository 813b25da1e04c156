"""Sums that carry values, and the gain on them, one column at a time in full precision.

Like features, a few columns are held in registers and more are streamed.
"""

from typing import Any

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.records import Form, Inputs, Outputs, Place, Tile
from torchparzen._engine.backends.cuda.sums import add_to_row, find_rows
from torchparzen._engine.backends.cuda.tiles import COLUMNS, stream_other, stream_own


@triton.jit
def pair_gains(terms: tl.tensor, tile: Tile, inputs: Inputs, at: Place, form: Form) -> tl.tensor:
    """Each pair's f, the gradient that arrives from upstream."""
    gains = tile.query.gain
    if form.at_once:
        gains = tl.where(tile.query.total != 0.0, gains / tile.query.total, 0.0)
    gains = tl.broadcast_to(gains, terms.shape)
    if inputs.own.columns is not None:
        for k in tl.static_range(form.held_columns):
            gains = tl.fma(tile.own.columns[k], tile.other.columns[k], gains)
        if form.held_columns == 0:
            for column in range(at.columns):
                own = stream_own(COLUMNS, column, inputs, at, form)
                other = stream_other(COLUMNS, column, tile, inputs, at, form)
                gains = tl.fma(own, other, gains)
    return gains


@triton.jit
def carry(
    held: tl.tuple,
    decay: tl.tensor,
    terms: tl.tensor,
    tile: Tile,
    inputs: Inputs,
    out: Outputs,
    at: Place,
    form: Form,
) -> Any:
    """Add the other side's values, weighted by the terms, to the held sums or to the output."""
    carried: tl.tuple = ()
    for k in tl.static_range(form.held_columns):
        part = tl.sum(terms * tile.other.columns[k], form.axis, keep_dims=True)
        carried = carried + (tl.fma(held[k], decay, part),)
    if form.held_columns == 0:
        for column in range(at.columns):
            other = stream_other(COLUMNS, column, tile, inputs, at, form)
            part = tl.sum(terms * other, form.axis, keep_dims=True)
            add_to_row(out, find_rows(at, form).carried + column, decay, part, at, form)
        tl.debug_barrier()
    return carried
