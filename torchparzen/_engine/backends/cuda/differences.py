"""The sweep by direct differences.

A tile is [others, own] and is reduced along axis 0, so each thread keeps a few own points and
sums the others by itself, with no shuffle.
"""

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.offsets import add_moments, measure
from torchparzen._engine.backends.cuda.records import SIZES, Boxes, Form, Inputs
from torchparzen._engine.backends.cuda.sums import start_sums, store_sums
from torchparzen._engine.backends.cuda.terms import add_terms
from torchparzen._engine.backends.cuda.tiles import (
    load_resident,
    load_tile,
    locate,
    locate_others,
    share_of_tiles,
)
from torchparzen._engine.backends.cuda.tree import visit
from torchparzen._engine.sweep import Sums


@triton.jit(do_not_specialize=[*SIZES, "depth"])
def sweep(
    inputs: Inputs,
    out: Sums,
    tree: Boxes,
    depth: tl.tensor,
    own_count: tl.tensor,
    other_count: tl.tensor,
    splits: tl.tensor,
    d: tl.tensor,
    columns: tl.tensor,
    form: Form,
) -> None:
    at = locate(own_count, other_count, splits, d, columns, form)
    kept = load_resident(inputs, at, form)
    sums = start_sums(out, at, form)
    place, height = tl.full((), 1, tl.int64), depth.to(tl.int64)
    while place != 0:
        if tree is None:  # the walk has one stop
            start, stop = share_of_tiles(at)
            place -= 1
        else:
            start, stop, place, height = visit(tree, depth, place, height, kept, sums, at, form)
        for index in range(start, stop):
            tile = load_tile(inputs, kept, at, locate_others(at, index, form), form)
            t = measure(tile, inputs, at, form)
            sums, pulls = add_terms(sums, t, tile, inputs, out, at, form)
            if out.first is not None or out.second is not None:
                sums = add_moments(sums, pulls, tile, inputs, out, at, form)
    store_sums(sums, out, at)
