"""The mass in boxes and half-lines, in one launch."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchparzen._engine.backends.cuda.launching import Call, as_constants
from torchparzen._engine.backends.cuda.padding import feature_rows
from torchparzen._engine.backends.cuda.sums import add_compensated
from torchparzen._engine.backends.cuda.tails import Tail, mass_above, mass_beyond, tail_of
from torchparzen._engine.boxes import Boxes


class Tiling(NamedTuple):
    queries: int  # in a program
    samples: int  # that it takes at a time
    cost: float  # of a pair, beside the other tilings'


# Threads divide the queries in the first tiling, and the samples in the second.
TILINGS = {
    torch.float32: (Tiling(512, 8, 1.0), Tiling(1, 1024, 2.0)),
    torch.float64: (Tiling(256, 4, 1.0), Tiling(1, 512, 1.5)),
}
WARPS = 4
PROGRAMS = 8192  # that splitting the samples aims for
LEAST_STEPS = 4  # in one split

SIZES = ("m", "d", "steps", "share", "end_step", "sample_step", "scale_step", "weight_step")


@triton.jit
def _load_scale(scales: tl.tensor, others: tl.tensor, PER_SAMPLE: tl.constexpr) -> tl.tensor:
    return tl.load(scales + others if PER_SAMPLE else scales)


@triton.jit
def _interval_mass(low: tl.tensor, high: tl.tensor, scale: tl.tensor, tail: Tail) -> tl.tensor:
    # Mirrored onto the upper side, where two small tails do not cancel against one.
    near, far = tl.maximum(low, -high), tl.maximum(high, -low)
    return mass_above(near, scale, tail) - mass_beyond(far, scale, tail)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=["ends"])
def sum_tiles(
    ends: tl.tensor,  # (batch, columns, m)
    counts: tl.tensor,  # (d,), or None for half-lines
    samples: tl.tensor,  # (batch, d, steps × STEP)
    scales: tl.tensor,  # the same if PER_SAMPLE, and otherwise (batch, d)
    weights: tl.tensor,  # (batch, steps × STEP), zero in the padding
    out: tl.tensor,  # (batch, splits, m)
    m: tl.tensor,
    d: tl.tensor,
    steps: tl.tensor,
    share: tl.tensor,  # steps in a split
    end_step: tl.tensor,  # this and the next three: rows from one problem to the next
    sample_step: tl.tensor,
    scale_step: tl.tensor,
    weight_step: tl.tensor,
    tail: Tail,
    PER_SAMPLE: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    tiles, splits = (m - 1) // OWN + 1, (steps - 1) // share + 1
    part = (tl.program_id(0) // tiles).to(tl.int64)
    problem, first = part // splits, part % splits * share
    # With its queries apart, a thread holds a whole step of samples and needs no shuffle.
    lanes = tl.max_contiguous(tl.arange(0, OWN)[None, :], [1, 1])
    # Lanes past the end repeat the last query, so no load needs a mask.
    rows = tl.minimum((tl.program_id(0) % tiles).to(tl.int64) * OWN + lanes, m - 1)
    padded = steps.to(tl.int64) * STEP
    scale_row = padded if PER_SAMPLE else 1
    ends += problem * end_step * m
    samples += problem * sample_step * padded
    scales += problem * scale_step * scale_row
    weights += problem * weight_step * padded

    dtype: tl.constexpr = out.dtype.element_ty
    total, lost = tl.zeros((1, OWN), dtype), tl.zeros((1, OWN), dtype)
    if counts is None:
        sign = tl.load(ends + m + rows)
        start = -sign * tl.load(ends + rows)
    for step in range(first, tl.minimum(first + share, steps)):
        others = step * STEP + tl.arange(0, STEP)[:, None]
        terms = tl.broadcast_to(tl.load(weights + others), (STEP, OWN))
        if counts is None:
            offsets = tl.fma(tl.load(samples + others), sign, start)
            terms *= mass_above(offsets, _load_scale(scales, others, PER_SAMPLE), tail)
        else:
            column = ends
            for k in range(d):
                centre = tl.load(samples + k * padded + others)
                scale = _load_scale(scales + k * scale_row, others, PER_SAMPLE)
                mass = tl.zeros((STEP, OWN), dtype)
                for _ in range(tl.load(counts + k)):
                    low, high = tl.load(column + rows), tl.load(column + m + rows)
                    mass += _interval_mass(low - centre, high - centre, scale, tail)
                    column = column + m + m
                terms *= mass
        added = tl.sum(terms, 0, keep_dims=True)
        total, lost = add_compensated(total, lost, tl.full((), 1.0, dtype), added)
    tl.store(out + part * m + rows, total + lost)


def _tiling(m: int, n: int, dtype: torch.dtype) -> Tiling:
    return min(TILINGS[dtype], key=lambda x: (m + -m % x.queries) * (n + -n % x.samples) * x.cost)


def _on_device(counts: tuple[int, ...], like: Tensor) -> Tensor:
    """Filled in, as a copy from the host would break a CUDA graph."""
    tensor = like.new_full((len(counts),), counts[0], dtype=torch.int32)
    for k, count in enumerate(counts):
        if count != counts[0]:
            tensor[k].fill_(count)
    return tensor


def prepare(boxes: Boxes) -> Call:
    kernel, counts, ends, samples, scales, shares = boxes
    batch, m, (_, n, d) = boxes.batch, ends.shape[1], samples.shape
    own, step, _ = _tiling(m, n, samples.dtype)
    tiles, steps, per_sample = batch * -(-m // own), -(-n // step), scales.shape[1] > 1
    share = max(LEAST_STEPS, -(-steps * tiles // PROGRAMS))
    splits = -(-steps // share)
    weights = samples.new_ones(1, n, 1) if shares is None else shares
    arguments: dict[str, Any] = {
        "ends": ends.mT.contiguous(),
        "counts": counts and _on_device(counts, samples),
        "samples": feature_rows(samples, step, 0),
        "scales": feature_rows(scales, step, 1) if per_sample else scales.contiguous(),
        "weights": feature_rows(weights, step, 0),
        "out": samples.new_empty(batch, splits, m),
        "tail": as_constants(tail_of(kernel, samples.dtype)),
    }
    strides = [x.shape[2] * (len(x) > 1) for x in (ends, samples, scales, weights)]
    arguments |= dict(zip(SIZES, (m, d, steps, share, *strides), strict=True))
    arguments |= {"PER_SAMPLE": per_sample, "OWN": own, "STEP": step}
    return Call(sum_tiles, tiles * splits, arguments, {"num_warps": WARPS, "num_stages": 1})


def sum_masses(boxes: Boxes) -> Tensor:
    boxes.check()
    total = prepare(boxes).run(boxes.samples)["out"].sum(1)
    return total / boxes.samples.shape[1] if boxes.shares is None else total
