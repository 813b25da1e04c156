"""The sweep by direct differences.

A tile is [others, own] and is reduced along axis 0, so each thread keeps a few own points and
sums the others by itself, with no shuffle.

A row's shift follows its largest term only while the row is faint, and then settles at zero. Once
all of a program's rows have settled, it goes on in a loop that keeps no shift.
"""

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.folds import measure_folded
from torchparzen._engine.backends.cuda.offsets import add_moments, measure
from torchparzen._engine.backends.cuda.places import is_idle, locate, locate_others, share_of_tiles
from torchparzen._engine.backends.cuda.records import (
    SIZES,
    Boxes,
    Form,
    Inputs,
    Outputs,
    Place,
    Resident,
    Running,
)
from torchparzen._engine.backends.cuda.sums import start_sums, store_sums
from torchparzen._engine.backends.cuda.terms import add_terms, without_own_group
from torchparzen._engine.backends.cuda.tiles import load_resident, load_tile
from torchparzen._engine.backends.cuda.tree import visit

SETTLING = tl.constexpr(64)  # other points before the first look at whether all rows have settled


@triton.jit
def _add_tiles(
    sums: Running,
    start: tl.tensor,
    stop: tl.tensor,
    kept: Resident,
    inputs: Inputs,
    out: Outputs,
    at: Place,
    form: Form,
    SETTLED: tl.constexpr,
) -> Running:
    for index in range(start, stop):
        tile = load_tile(inputs, kept, at, locate_others(at, index, form), form)
        if inputs.limits is None:
            t = measure(tile, inputs, at, form)
        else:
            t, tile = measure_folded(tile, inputs, at, form)
        t = without_own_group(t, tile, inputs)
        sums, pulls = add_terms(sums, t, tile, kept, inputs, out, at, form, SETTLED)
        if form.first or form.second:
            sums = add_moments(sums, pulls, tile, inputs, out, at, form)
    return sums


@triton.jit
def sum_share(inputs: Inputs, out: Outputs, at: Place, form: Form) -> Running:
    kept, sums = load_resident(inputs, at, form), start_sums(out, at, form)
    start, stop = share_of_tiles(at, form)
    if form.settles:
        unsettled, tiles = start < stop, tl.full((), SETTLING // form.others, tl.int64)
        while unsettled:
            look = tl.minimum(start + tiles, stop)
            sums = _add_tiles(sums, start, look, kept, inputs, out, at, form, False)
            faint = tl.max(tl.max((sums.shift <= kept.faint).to(tl.int32), 1), 0) > 0
            start, unsettled, tiles = look, (look < stop) & faint, tiles + tiles // 2
    return _add_tiles(sums, start, stop, kept, inputs, out, at, form, form.settles)


@triton.jit
def _sum_walk(
    tree: Boxes, depth: tl.tensor, inputs: Inputs, out: Outputs, at: Place, form: Form
) -> Running:
    kept, sums = load_resident(inputs, at, form), start_sums(out, at, form)
    place, height = tl.full((), 1, tl.int64), depth.to(tl.int64)
    while place != 0:
        start, stop, place, height = visit(tree, depth, place, height, kept, sums, inputs, at, form)
        sums = _add_tiles(sums, start, stop, kept, inputs, out, at, form, False)
    return sums


@triton.jit(do_not_specialize=[*SIZES, "depth"])
def sweep(
    inputs: Inputs,
    out: Outputs,
    tree: Boxes,
    depth: tl.tensor,
    own_count: tl.tensor,
    other_count: tl.tensor,
    splits: tl.tensor,
    d: tl.tensor,
    columns: tl.tensor,
    form: Form,
) -> None:
    at = locate(inputs.live, own_count, other_count, splits, d, columns, form)
    if is_idle(at):
        return
    if tree is None:
        sums = sum_share(inputs, out, at, form)
    else:
        sums = _sum_walk(tree, depth, inputs, out, at, form)
    store_sums(sums, out, at, form)
