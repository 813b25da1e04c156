"""The Triton sweep by direct differences.

A tile is [OTHERS, OWN] and is reduced along axis 0, so each thread keeps a few own points
and sums the others by itself, with no shuffle. Points are stored feature by feature and
padded to whole tiles, so no load needs a mask. Sizes are counts of tiles.
"""

from typing import Any

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.terms import INF, add_compensated, locate, log_terms, weigh
from torchparzen._engine.backends.product_form import FEATURE_BLOCK as FEATURES_IN_BLOCK
from torchparzen._engine.problem import LEAF as POINTS_IN_LEAF

LEAF = tl.constexpr(POINTS_IN_LEAF)
FEATURE_BLOCK = tl.constexpr(FEATURES_IN_BLOCK)


@triton.jit
def _add_feature(
    t: tl.tensor, gap: tl.tensor, scale: tl.tensor, stretch: tl.tensor, BOX: tl.constexpr
) -> tl.tensor:
    if BOX:
        t = tl.where(tl.abs(gap) > scale * stretch, INF, t)
    else:
        u = gap * scale
        t = tl.fma(u, u, t)
    return t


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


@triton.jit(do_not_specialize=["own_tiles", "other_tiles", "splits", "d", "depth"])
def sweep(
    own: tl.tensor,  # (batch, d, m)
    other: tl.tensor,  # (batch, d, n)
    scale: tl.tensor,  # (batch, d): one over the width; for a box, half the width
    bias: tl.tensor,  # (batch, samples): log2 weights, -inf in the padding
    stretch: tl.tensor,  # (batch, samples): one over its square; for a box, itself
    own_groups: tl.tensor,
    other_groups: tl.tensor,
    query_shift: tl.tensor,
    query_gain: tl.tensor,
    low: tl.tensor,  # this and the next six are the tree
    high: tl.tensor,
    peak: tl.tensor,
    node_stretch: tl.tensor,
    home: tl.tensor,
    depth: tl.tensor,
    tolerance: tl.tensor,
    out_shift: tl.tensor,  # (batch, splits, m)
    out_total: tl.tensor,
    out_first: tl.tensor,  # (batch, splits, d, m), zeroed
    out_second: tl.tensor,
    own_tiles: tl.tensor,
    other_tiles: tl.tensor,
    splits: tl.tensor,
    d: tl.tensor,
    formula: tl.constexpr,
    D: tl.constexpr,  # d if the own points fit in registers, else zero
    PRESCALED: tl.constexpr,  # the points are scaled so that a term is 2^-(squared distance)
    BOX: tl.constexpr,
    COMPACT: tl.constexpr,
    SHIFTED: tl.constexpr,
    BACKWARD: tl.constexpr,
    EDGE: tl.constexpr,
    LOWEST: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = own.dtype.element_ty
    tile, split, problem = locate(own_tiles, splits)
    m, n = own_tiles.to(tl.int64) * OWN, other_tiles.to(tl.int64) * OTHERS
    lanes = tile * OWN + tl.arange(0, OWN)
    own += problem * d * m + lanes
    other += problem * d * n
    scale += problem * d
    out = (problem * splits + split) * m
    moments = out * d + lanes

    zero = tl.zeros((OWN,), dtype)
    points, scales, first, second = (), (), (), ()
    for k in tl.static_range(D):
        points = points + (tl.load(own + k * m),)
        scales = scales + (tl.load(scale + k),)
        first, second = first + (zero,), second + (zero,)
    total, lost = zero, zero
    shift = tl.full((OWN,), LOWEST if SHIFTED and not BACKWARD else 0.0, dtype)
    own_bias, own_stretch = zero, zero + 1.0
    if BACKWARD:
        own_bias = tl.load(bias + problem * m + lanes)
        if stretch is not None:
            own_stretch = tl.load(stretch + problem * m + lanes)
    if own_groups is not None:
        labels = tl.load(own_groups + problem * m + lanes)

    # Without a tree the walk has one stop, this program's split. With one it is the walk
    # of `cpu.sweep.walk_tree`.
    place, height = tl.full((), 1, tl.int64), depth.to(tl.int64)
    while place != 0:
        if low is None:
            share = tl.cdiv(other_tiles, splits).to(tl.int64)
            start, stop = split * share, tl.minimum((split + 1) * share, other_tiles)
            place -= 1
        else:
            node = place ^ (tl.load(home + tile * (OWN // LEAF)) >> height)
            leaf = (node << height) - (tl.full((), 1, tl.int64) << depth)
            reach = own_stretch if BACKWARD else tl.load(node_stretch + node)
            nearest = zero
            for k in tl.static_range(D):
                below, above = tl.load(low + node * D + k), tl.load(high + node * D + k)
                outside = tl.maximum(tl.maximum(below - points[k], points[k] - above), 0.0)
                nearest = _add_feature(nearest, outside, scales[k], reach, BOX)
            top = tl.maximum(own_bias, 0.0) if BACKWARD else tl.load(peak + node)
            bound = (
                top - nearest
                if PRESCALED
                else log_terms(nearest * reach, top, formula, COMPACT, EDGE)
            )
            if COMPACT:
                needed = bound > -INF
            else:
                # The margin covers a bound that was rounded differently from the terms.
                bound = bound * tl.where(bound < 0.0, 1.0 - 2e-6, 1.0 + 2e-6)
                if BACKWARD:
                    needed = tl.exp2(tl.minimum(bound + tl.load(peak + node), 0.0)) > tolerance
                else:
                    needed = tl.exp2(tl.minimum(bound - shift, 1.0)) > total * tolerance
            start = leaf * (LEAF // OTHERS)
            matters = (tl.max(needed.to(tl.int32), 0) > 0) & (start < other_tiles)
            mine = matters & (height == 0) & (leaf % splits == split)
            stop = tl.where(mine, tl.minimum(start + LEAF // OTHERS, other_tiles), start)
            place, height = _step(place, height, matters & (height > 0))

        for index in range(start, stop):
            rows = (index * OTHERS + tl.arange(0, OTHERS))[:, None]
            if BACKWARD:
                pair_bias, pair_stretch = own_bias[None, :], own_stretch[None, :]
            else:
                pair_bias, pair_stretch = (
                    tl.load(bias + problem * n + rows),
                    tl.full((), 1.0, dtype),
                )
                if stretch is not None:
                    pair_stretch = tl.load(stretch + problem * n + rows)

            t = tl.zeros((OTHERS, OWN), dtype)
            if PRESCALED:
                t = tl.broadcast_to(-pair_bias, (OTHERS, OWN))
            gaps = ()
            for k in tl.static_range(D):
                gap = points[k][None, :] - tl.load(other + k * n + rows)
                gaps = gaps + (gap,)
                t = (
                    tl.fma(gap, gap, t)
                    if PRESCALED
                    else _add_feature(t, gap, scales[k], pair_stretch, BOX)
                )
            if D == 0:
                for block in range(0, d, FEATURE_BLOCK):
                    run = tl.zeros((OTHERS, OWN), dtype)
                    for feature in range(block, tl.minimum(block + FEATURE_BLOCK, d)):
                        apart = tl.load(own + feature * m)[None, :] - tl.load(
                            other + feature * n + rows
                        )
                        run = _add_feature(run, apart, tl.load(scale + feature), pair_stretch, BOX)
                    t += run
            if stretch is not None:
                t *= pair_stretch
            if own_groups is not None:
                t = tl.where(labels[None, :] == tl.load(other_groups + problem * n + rows), INF, t)

            logs = t * -1.0 if PRESCALED else log_terms(t, pair_bias, formula, COMPACT, EDGE)
            factor = zero + 1.0
            if BACKWARD:
                row_shift = tl.load(query_shift + problem * n + rows)
                term, pull = weigh(t, logs, row_shift, formula, COMPACT, SHIFTED)
                gain = tl.load(query_gain + problem * n + rows)
                term, pull = term * gain, pull * gain
            else:
                if SHIFTED:
                    raised = tl.maximum(shift, tl.max(logs, 0))
                    factor, shift = tl.exp2(shift - raised), raised
                term, pull = weigh(t, logs, shift[None, :], formula, COMPACT, SHIFTED)
            total, lost = add_compensated(total, lost, factor, tl.sum(term, 0))

            if out_first is not None or out_second is not None:
                if stretch is not None:
                    pull *= pair_stretch
                firsts, seconds = (), ()
                for k in tl.static_range(D):
                    u = gaps[k] if PRESCALED else gaps[k] * scales[k]
                    firsts = firsts + (tl.fma(first[k], factor, tl.sum(pull * u, 0)),)
                    seconds = seconds + (tl.fma(second[k], factor, tl.sum(pull * u * u, 0)),)
                first, second = firsts, seconds
                if D == 0:
                    for feature in range(d):
                        apart = tl.load(own + feature * m)[None, :] - tl.load(
                            other + feature * n + rows
                        )
                        apart *= tl.load(scale + feature)
                        at = moments + feature * m
                        if out_first is not None:
                            old = tl.load(out_first + at)
                            tl.store(out_first + at, tl.fma(old, factor, tl.sum(pull * apart, 0)))
                        if out_second is not None:
                            old = tl.load(out_second + at)
                            tl.store(
                                out_second + at,
                                tl.fma(old, factor, tl.sum(pull * apart * apart, 0)),
                            )
                    tl.debug_barrier()

    tl.store(out_shift + out + lanes, shift)
    tl.store(out_total + out + lanes, total)
    for k in tl.static_range(D):
        if out_first is not None:
            tl.store(out_first + moments + k * m, first[k])
        if out_second is not None:
            tl.store(out_second + moments + k * m, second[k])
