"""The Triton sweep on tensor cores, for float32 in high dimension.

Each standardised point is the sum of a high and a low float16 part, and three products of
those give 22 bits. Pairs that `product_form.is_doubtful` flags are measured again from
the original points, one for each own point at a time. A tile is [OWN, OTHERS]. Points
are stored row by row and padded to whole tiles and whole blocks of features.
"""

from typing import Any

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.terms import INF, add_compensated, locate, log_terms, weigh


@triton.jit
def _take_one(pending: tl.tensor) -> Any:
    """For each own point a pending column, or -1, and the mask of those pairs."""
    columns = tl.arange(0, pending.shape[1])[None, :]
    column = tl.max(tl.where(pending, columns, -1), 1)
    return column, columns == column[:, None]


@triton.jit
def _offsets(
    own: tl.tensor,
    other: tl.tensor,
    scale: tl.tensor,
    column: tl.tensor,
    features: tl.tensor,
    d: tl.tensor,
) -> tl.tensor:
    """From the other point in each column to its own point, by direct differences."""
    wanted = column[:, None] >= 0
    here = tl.load(own + features, mask=wanted, other=0.0)
    there = tl.load(other + column[:, None] * d + features, mask=wanted, other=0.0)
    return (here - there) * tl.load(scale + features)


@triton.jit
def _add_to(target: tl.tensor, factor: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(target, tl.fma(tl.load(target, mask=mask, other=0.0), factor, value), mask=mask)


@triton.jit
def _joined(high: tl.tensor, low: tl.tensor, at: tl.tensor) -> tl.tensor:
    """Standardised points. One that overflowed has only doubtful pairs, so zero will do."""
    value = tl.load(high + at).to(tl.float32) + tl.load(low + at).to(tl.float32)
    return tl.where(tl.abs(value) < INF, value, 0.0)


@triton.jit(do_not_specialize=["own_tiles", "other_tiles", "splits", "blocks"])
def sweep(
    own: tl.tensor,  # (batch, m, d)
    other: tl.tensor,  # (batch, n, d)
    own_high: tl.tensor,
    own_low: tl.tensor,
    own_norms: tl.tensor,
    other_high: tl.tensor,
    other_low: tl.tensor,
    other_norms: tl.tensor,
    scale: tl.tensor,  # from here on as in `differences.sweep`, but for the moments' layout
    bias: tl.tensor,
    stretch: tl.tensor,
    own_groups: tl.tensor,
    other_groups: tl.tensor,
    query_shift: tl.tensor,
    query_gain: tl.tensor,
    out_shift: tl.tensor,
    out_total: tl.tensor,
    out_first: tl.tensor,  # (batch, splits, m, d), zeroed
    out_second: tl.tensor,
    own_tiles: tl.tensor,
    other_tiles: tl.tensor,
    splits: tl.tensor,
    blocks: tl.tensor,
    formula: tl.constexpr,
    is_doubtful: tl.constexpr,
    ERROR: tl.constexpr,
    MARGIN: tl.constexpr,
    SLACK: tl.constexpr,
    COMPACT: tl.constexpr,
    SHIFTED: tl.constexpr,
    BACKWARD: tl.constexpr,
    EDGE: tl.constexpr,
    LOWEST: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    PIECE: tl.constexpr = 16  # features at a time, where registers are short
    tile, split, problem = locate(own_tiles, splits)
    m, n, d = own_tiles.to(tl.int64) * OWN, other_tiles.to(tl.int64) * OTHERS, blocks * BLOCK
    base = problem * m + tile * OWN
    lanes, own_rows = base + tl.arange(0, OWN), tl.arange(0, OWN)[:, None] * d
    own, own_high, own_low = own + base * d, own_high + base * d, own_low + base * d
    other_rows = tl.arange(0, OTHERS)[:, None] * d
    scale += problem * d
    out = (problem * splits + split) * m + tile * OWN

    total, lost = tl.zeros((OWN,), tl.float32), tl.zeros((OWN,), tl.float32)
    shift = tl.full((OWN,), LOWEST if SHIFTED and not BACKWARD else 0.0, tl.float32)
    own_norm = tl.load(own_norms + lanes)[:, None]

    share = tl.cdiv(other_tiles, splits).to(tl.int64)
    for index in range(split * share, tl.minimum((split + 1) * share, other_tiles)):
        start = problem * n + index * OTHERS
        rows = start + tl.arange(0, OTHERS)[None, :]
        there, there_high, there_low = (
            other + start * d,
            other_high + start * d,
            other_low + start * d,
        )

        dots = tl.zeros((OWN, OTHERS), tl.float32)
        for block in range(blocks):
            features = block * BLOCK + tl.arange(0, BLOCK)[None, :]
            a_high, a_low = (
                tl.load(own_high + own_rows + features),
                tl.load(own_low + own_rows + features),
            )
            b_high = tl.trans(tl.load(there_high + other_rows + features))
            b_low = tl.trans(tl.load(there_low + other_rows + features))
            # Tensor cores truncate as they add, so the small products go first, in the same
            # order in both directions, and each block starts afresh.
            if BACKWARD:
                part = tl.dot(a_low, b_high, tl.dot(a_high, b_low))
            else:
                part = tl.dot(a_high, b_low, tl.dot(a_low, b_high))
            dots += tl.dot(a_high, b_high, part)

        samples = lanes[:, None] if BACKWARD else rows
        pair_bias, pair_stretch = tl.load(bias + samples), tl.full((), 1.0, tl.float32)
        if stretch is not None:
            pair_stretch = tl.load(stretch + samples)
        norms = own_norm + tl.load(other_norms + rows)
        t = tl.fma(dots, -2.0, norms) * pair_stretch
        # The added one covers low parts so small that float16 holds few of their bits.
        doubtful = is_doubtful(
            t, tl.fma(norms, ERROR, ERROR) * pair_stretch, MARGIN, SLACK, COMPACT
        )
        if own_groups is not None:
            same = tl.load(own_groups + lanes)[:, None] == tl.load(other_groups + rows)
            t, doubtful = tl.where(same, INF, t), doubtful & ~same

        rounds = tl.max(tl.sum(doubtful.to(tl.int32), 1), 0)
        pending = doubtful
        for _ in range(rounds):
            column, taken = _take_one(pending)
            exact = tl.zeros((OWN,), tl.float32)
            for low in range(0, d, PIECE):
                u = _offsets(
                    own + own_rows, there, scale, column, low + tl.arange(0, PIECE)[None, :], d
                )
                exact += tl.sum(u * u, 1)
            t, pending = tl.where(taken, exact[:, None] * pair_stretch, t), pending & ~taken

        logs = log_terms(t, pair_bias, formula, COMPACT, EDGE)
        factor = tl.full((OWN,), 1.0, tl.float32)
        if BACKWARD:
            term, pull = weigh(t, logs, tl.load(query_shift + rows), formula, COMPACT, SHIFTED)
            gain = tl.load(query_gain + rows)
            term, pull = term * gain, pull * gain
        else:
            if SHIFTED:
                raised = tl.maximum(shift, tl.max(logs, 1))
                factor, shift = tl.exp2(shift - raised), raised
            term, pull = weigh(t, logs, shift[:, None], formula, COMPACT, SHIFTED)
        total, lost = add_compensated(total, lost, factor, tl.sum(term, 1))

        if out_first is not None or out_second is not None:
            pull *= pair_stretch
            distant = tl.where(doubtful, 0.0, pull)
            mass = tl.sum(distant, 1)[:, None]
            for low in range(0, d, PIECE):
                piece = low + tl.arange(0, PIECE)[None, :]
                a = _joined(own_high, own_low, own_rows + piece)
                b = _joined(there_high, there_low, other_rows + piece)
                linear = tl.dot(distant, b, input_precision="tf32x3")
                first = a * mass - linear
                if out_first is not None:
                    _add_to(
                        out_first + out * d + own_rows + piece, factor[:, None], first, piece < d
                    )
                if out_second is not None:
                    second = a * (first - linear) + tl.dot(distant, b * b, input_precision="tf32x3")
                    _add_to(
                        out_second + out * d + own_rows + piece, factor[:, None], second, piece < d
                    )
            tl.debug_barrier()

            pending = doubtful
            for _ in range(rounds):
                column, taken = _take_one(pending)
                near = tl.sum(tl.where(taken, pull, 0.0), 1)[:, None]
                for low in range(0, d, PIECE):
                    piece = low + tl.arange(0, PIECE)[None, :]
                    u = _offsets(own + own_rows, there, scale, column, piece, d)
                    if out_first is not None:
                        _add_to(out_first + out * d + own_rows + piece, 1.0, near * u, near != 0.0)
                    if out_second is not None:
                        _add_to(
                            out_second + out * d + own_rows + piece, 1.0, near * u * u, near != 0.0
                        )
                pending = pending & ~taken
                tl.debug_barrier()

    tl.store(out_shift + out + tl.arange(0, OWN), shift)
    tl.store(out_total + out + tl.arange(0, OWN), total)
