"""Walk a `Tree` from the leaf nearest the own points, and skip the boxes that cannot matter."""

from typing import Any

import triton
import triton.language as tl

from torchparzen._engine import sweep
from torchparzen._engine.backends.cuda.offsets import add_square
from torchparzen._engine.backends.cuda.places import count_other_tiles
from torchparzen._engine.backends.cuda.records import Boxes, Form, Inputs, Place, Resident, Running
from torchparzen._engine.backends.cuda.terms import log_terms
from torchparzen._engine.backends.cuda.tiles import INF, coordinate

LEAF = tl.constexpr(sweep.LEAF)


@triton.jit
def _highest_logs(
    tree: Boxes, node: tl.tensor, kept: Resident, inputs: Inputs, at: Place, form: Form
) -> tl.tensor:
    """For each own point, a bound on its log terms with the points in a node's box."""
    own = kept.own
    if form.owns_samples:
        # A light sample's gradient is as accurate as if it weighed one.
        bias, stretch = tl.maximum(own.bias, 0.0), own.stretch
    else:
        bias, stretch = tl.load(tree.peak + node), tl.load(tree.stretch + node)
    t = tl.full(own.points[0].shape, 0.0, bias.dtype)
    for k in tl.static_range(form.held_features):
        below = coordinate(tl.load(tree.low + node * at.d + k), k, inputs, at, form)
        above = coordinate(tl.load(tree.high + node * at.d + k), k, inputs, at, form)
        gap = tl.maximum(tl.maximum(below - own.points[k], own.points[k] - above), 0.0)
        t = add_square(t, gap, kept.scales[k], stretch, form)
    return log_terms(t - bias if form.prescaled else t * stretch, bias, at.d, form)


@triton.jit
def _matters(
    tree: Boxes,
    node: tl.tensor,
    kept: Resident,
    sums: Running,
    inputs: Inputs,
    at: Place,
    form: Form,
) -> tl.tensor:
    bound = _highest_logs(tree, node, kept, inputs, at, form)
    if form.compact:
        needed = bound > -INF
    else:
        # The margin covers a bound that was rounded differently from the terms.
        bound = bound * tl.where(bound < 0.0, 1.0 - 2e-6, 1.0 + 2e-6)
        if form.owns_samples:
            needed = tl.exp2(tl.minimum(bound + tl.load(tree.peak + node), 0.0)) > tree.tolerance
        else:
            known = kept.own if form.replay else sums
            needed = tl.exp2(tl.minimum(bound - known.shift, 1.0)) > known.total * tree.tolerance
    return tl.max(tl.max(needed.to(tl.int32), 1 - form.axis), 0) > 0


@triton.jit
def _step(place: tl.tensor, height: tl.tensor, descend: tl.tensor) -> Any:
    """The next node of a walk without a stack; place zero is the end."""
    if descend:
        place, height = 2 * place, height - 1
    else:
        while place % 2 == 1:
            place, height = place // 2, height + 1
        place += (place > 0).to(tl.int64)
    return place, height


@triton.jit
def visit(
    tree: Boxes,
    depth: tl.tensor,
    place: tl.tensor,
    height: tl.tensor,
    kept: Resident,
    sums: Running,
    inputs: Inputs,
    at: Place,
    form: Form,
) -> Any:
    """The range of other tiles to sum at this node, often empty, and the next place and height."""
    node = place ^ (tl.load(tree.home + at.own.start // LEAF) >> height)
    leaf = (node << height) - (tl.full((), 1, tl.int64) << depth)
    start, tiles = leaf * (LEAF // form.others), count_other_tiles(at, form)
    matters = _matters(tree, node, kept, sums, inputs, at, form) & (start < tiles)
    mine = matters & (height == 0) & (leaf % at.splits == at.split)
    stop = tl.where(mine, tl.minimum(start + LEAF // form.others, tiles), start)
    place, height = _step(place, height, matters & (height > 0))
    return start, stop, place, height
