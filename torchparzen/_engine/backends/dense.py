"""The reduction in ordinary torch: the dense formula, and a sweep of it tile by tile."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._compat import is_traced, may_differentiate, readable
from torchparzen._engine import folds
from torchparzen._engine.backends import product_form
from torchparzen._engine.problem import Pairs, Totals, lowest_shift
from torchparzen._engine.sweep import BITS_PER_NAT, FAR, Drift, Sums, Sweep, merge
from torchparzen._kernels import GAUSSIAN, Kernel, support_edge
from torchparzen._tensors import widest_float

FOLDED_BULK = 16  # times the usual memory that autograd keeps of a pair with images


def tile_elements(device: torch.device) -> int:
    """Pairs times features in one tile: cache-sized, or enough to hide a launch."""
    return 2**19 if device.type == "cpu" else 2**24


def bulk_of(pairs: Pairs) -> int:
    """How many times the usual memory autograd keeps of a pair."""
    codes = 0 if pairs.penalties is None else pairs.penalties.shape[-1]
    return (1 if pairs.limits is None else FOLDED_BULK) + codes // pairs.samples.shape[-1]


def _differences(queries: Tensor, samples: Tensor) -> Tensor:
    """Query minus sample as (..., d, m, n): torch is slow along a short last axis."""
    return queries.mT.contiguous().unsqueeze(-1) - samples.mT.contiguous().unsqueeze(-2)


def _squared_distances(kernel: Kernel, pairs: Pairs, slopes: bool) -> tuple[Tensor, Tensor]:
    """The offsets (..., d, m, n) in bandwidths, and the squared distances.

    For `slopes`, a pair whose distance overflows gets no offset, as zero times infinity is NaN.
    """
    differences = _differences(pairs.queries, pairs.samples)
    width = pairs.width.view(*pairs.width.shape, 1, 1)
    if pairs.stretch is not None:
        width = width * pairs.stretch[..., None, None, :]
    offsets = differences / width
    if kernel.box:
        # Compared before any scaling, which would round a sample off the face.
        outside = ~(differences.abs() <= width / 2).all(-3)
        zero = (differences[..., 0, :, :] - width[..., 0, :, :]).nan_to_num() * 0  # with a graph
        return offsets, zero + 2 * outside
    t = (offsets * offsets).sum(-3)
    if not slopes or (t.is_cpu and readable(t) and t.detach().sum().item() < math.inf):
        return offsets, t
    far = t == math.inf
    offsets = torch.where(far.unsqueeze(-3), 0, differences) / width
    return offsets, (offsets * offsets).sum(-3).masked_fill(far, math.inf)


def _add_scaled(x: Tensor, other: Tensor, factor: float) -> Tensor:
    """torch crashes while it traces `alpha` in forward mode, as `linearize` does."""
    return x + other * factor if is_traced() else x.add(other, alpha=factor)


class _Folded(NamedTuple):
    pairs: Pairs  # with what further images add in their weights
    t: Tensor  # the squared distances to the nearest images
    first: Tensor  # (..., d, m, n), the images' mean offset, if it is wanted
    second: Tensor


def _folded(kernel: Kernel, pairs: Pairs, moments: bool, of_samples: bool = False) -> _Folded:
    assert pairs.limits is not None
    sides = pairs.queries.mT.contiguous().unsqueeze(-1), pairs.samples.mT.contiguous().unsqueeze(-2)
    *ends, period, steepest = pairs.limits[..., None, None, :].unbind(-1)
    starts = folds.run_starts(*(sides[::-1] if of_samples else sides), *ends)
    width = pairs.width[..., None, None]
    if pairs.stretch is not None:
        width = width * pairs.stretch[..., None, None, :]
    if kernel.box:
        total = folds.count_in_box(starts, period, width / 2).detach()
        t = first = second = (starts[0] / width).nan_to_num() * 0 + 2 * ~(total > 0)
    else:
        needed = folds.rings_needed(pairs)
        most = folds.most_rings(width.dtype, needed.shape[-1])
        rings = max(1, int(needed.max())) if readable(needed) else most
        scale = (width.detach() * steepest).clamp_min(1) / width
        if may_differentiate(*pairs):  # an overflow would make the gradient zero times infinity
            far = torch.finfo(scale.dtype).max * FAR / scale.detach().clamp_min(1)
            starts = [start.clamp_max(far) for start in starts]  # type: ignore[assignment]
        t, total, first, second = folds.sum_gaussians(starts, period, scale, rings, moments)
    logs = total.where(total > 0, 1).log().sum(-3)
    logs = logs if pairs.pair_log_weights is None else logs + pairs.pair_log_weights
    if moments:
        first, second = first / total, second / total
    return _Folded(pairs._replace(pair_log_weights=logs), t.sum(-3), first, second)


def _unlike(pairs: Pairs) -> Tensor:
    """Which codes differ, as (..., f, m, n)."""
    assert pairs.query_codes is not None and pairs.sample_codes is not None
    return _differences(pairs.query_codes, pairs.sample_codes).abs() > 0


def _with_weights(log_terms: Tensor, pairs: Pairs) -> Tensor:
    """The terms are in bits, because torch's `exp2` is twice as fast as its `exp`."""
    if pairs.log_weights is not None:
        log_terms = _add_scaled(log_terms, pairs.log_weights.unsqueeze(-2), BITS_PER_NAT)
    if pairs.pair_log_weights is not None:
        log_terms = _add_scaled(log_terms, pairs.pair_log_weights, BITS_PER_NAT)
    if pairs.penalties is not None:
        bits = pairs.penalties[..., None, None] * BITS_PER_NAT
        log_terms = log_terms - (bits * _unlike(pairs)).sum(-3)
    if pairs.query_groups is not None and pairs.sample_groups is not None:
        same = pairs.query_groups.unsqueeze(-1) == pairs.sample_groups.unsqueeze(-2)
        log_terms = torch.where(same, -math.inf, log_terms)
    return log_terms


def _in_bits(kernel: Kernel, t: Tensor, d: int) -> Tensor:
    if kernel is GAUSSIAN:  # its formula is linear, so the change of base can go into the constant
        return t * kernel.formula(BITS_PER_NAT, d)[0]
    return kernel.log_profile(t, d) * BITS_PER_NAT


def totals(kernel: Kernel, pairs: Pairs) -> Totals:
    """The whole reduction at once. Autograd gives its derivatives of every order."""
    slopes = may_differentiate(*pairs)
    if pairs.limits is None:
        t = _squared_distances(kernel, pairs, slopes)[1]
    else:
        pairs, t, *_ = _folded(kernel, pairs, False)
    logs = _with_weights(_in_bits(kernel, t, pairs.samples.shape[-1]), pairs)
    top = logs.detach().amax(-1)
    shift = top.clamp_min(lowest_shift(logs.dtype)).unsqueeze(-1)
    # Denormal results would make the exponential many times slower.
    least = -115.0 if logs.dtype is torch.float32 else -900.0
    terms = (logs - shift).clamp_min(least)
    terms = terms.exp2() if slopes else terms.exp2_()
    total = terms.sum(-1)
    log_sum = _add_scaled(total.log(), top, 1 / BITS_PER_NAT)
    if pairs.values is None:
        return Totals(log_sum)
    # Those that were raised to the least would let a huge value through.
    means = _product(terms.masked_fill(logs - shift < least, 0), pairs.values) / total[..., None]
    return Totals(log_sum.expand(means.shape[:-1]), means)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A matrix product that neither autocast nor TF32 can coarsen."""
    wide = widest_float(left.device)
    factors = left.to(wide), right.to(wide)
    if left.ndim == right.ndim == 2:
        return torch.mm(*factors).to(left.dtype)
    return torch.einsum("...ij,...jk->...ik", *factors).to(left.dtype)  # which expands neither


def _shifted_terms(sweep: Sweep, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The shift, each pair's p, and its c but for the stretch."""
    kernel, d = sweep.kernel, sweep.pairs.samples.shape[2]
    value, slope = kernel.formula(t.clamp_max(1) if kernel.compact else t, d)
    if kernel.compact:
        logs = torch.zeros_like(t).masked_fill_(t >= support_edge(t.dtype), -math.inf)
    else:
        logs, value = _in_bits(kernel, t, d), 1.0
    logs = _with_weights(logs, sweep.pairs)
    if sweep.upstream is None:
        shift = logs.amax(-1).clamp_min_(lowest_shift(t.dtype))
    else:
        shift = sweep.upstream.shift
    logs = logs - shift[..., None]
    negligible = logs < -100
    weight = logs.clamp_min_(-100).exp2_().masked_fill_(negligible, 0)
    return shift, weight * value, weight * slope


def _drift_of_offsets(sweep: Sweep, drift: Drift, offsets: Tensor) -> Tensor:
    """The w of `Drift`, from sample to query and over the stretch like the `offsets`."""
    pairs = sweep.pairs
    moved = _differences(
        torch.zeros_like(pairs.queries) if drift.queries is None else drift.queries,
        torch.zeros_like(pairs.samples) if drift.samples is None else drift.samples,
    )
    if pairs.stretch is not None:
        moved = moved / pairs.stretch[:, None, None]
    if drift.width is not None:
        moved = moved - offsets * drift.width[..., None, None]
    if drift.stretch is not None:
        moved = moved - offsets * drift.stretch[:, None, None]
    return moved


def _sweep_tile(sweep: Sweep) -> Sums:
    pairs, upstream, drift = sweep.pairs, sweep.upstream, sweep.drift
    axis, sign = (-2, -1) if sweep.owns_samples else (-1, 1)
    moments, mean_squares = sweep.first or sweep.second, None
    if pairs.limits is None:
        offsets, t = _squared_distances(sweep.kernel, pairs, moments)
    else:
        pairs, t, offsets, mean_squares = _folded(sweep.kernel, pairs, moments, sweep.owns_samples)
        sweep, sign = sweep._replace(pairs=pairs), 1
    shift, terms, pulls = _shifted_terms(sweep, t)
    carried = first = second = None
    if sweep.carried and (values := sweep.values[1]) is not None:
        carried = _product(terms.mT if sweep.owns_samples else terms, values)

    if upstream is not None:
        factor = upstream.gain[..., None]
        if upstream.value_gain is not None and pairs.values is not None:
            factor = factor + _product(upstream.value_gain, pairs.values.mT)
        if drift is not None:
            moved = _drift_of_offsets(sweep, drift, offsets)
            rate = -(offsets * moved).sum(-3)
            if drift.log_weights is not None:
                rate = rate + drift.log_weights[:, None]
            still = (terms * factor)[:, None]
            factor = factor * (rate - drift.centre[..., None]) + drift.gain[..., None]
            factor = factor.where(terms > 0, 0)  # a far pair's rate may have overflowed
        terms, pulls = terms * factor, pulls * factor

    if moments:
        linear = pulls[:, None] * offsets
        if drift is not None:
            linear = linear + still * moved
        if sweep.second and mean_squares is not None:
            second = (pulls[:, None] * mean_squares).sum(axis).mT
        elif sweep.second:
            squares = linear if drift is None else linear + still * moved
            second = (squares * offsets).sum(axis).mT
        if sweep.first:
            if drift is not None and drift.stretch is not None:
                linear = linear - still * offsets * drift.stretch[:, None, None]
            if pairs.stretch is not None:
                linear = linear / pairs.stretch[:, None, None]
            first = sign * linear.sum(axis).mT
    total = terms.sum(axis)
    shift = shift if upstream is None else torch.zeros_like(total)
    unlike = (terms[:, None] * _unlike(pairs)).sum(axis).mT if sweep.unlike else None
    return Sums(shift, total, first, second, carried, terms if sweep.terms else None, unlike)


def run(sweep: Sweep) -> Sums:
    own, other = sweep.sides
    _, count, d = own.shape
    budget = max(1, tile_elements(own.device) // (sweep.batch * (d + sweep.code_count)))
    columns = min(other.shape[1], max(math.isqrt(budget), budget // count))
    rows = max(1, budget // columns)
    spans = [slice(start, start + columns) for start in range(0, other.shape[1], columns)]

    sums = sweep.empty_sums()
    for row in range(0, count, rows):
        kept = slice(row, row + rows)
        block = sweep.select_own(kept)
        parts = block._replace(terms=False).empty_sums(len(spans))
        for index, span in enumerate(spans):
            parts.fill(index, tile := _sweep_tile(block.select_other(span)))
            if sums.terms is not None and tile.terms is not None:
                sums.terms[:, span, kept] = tile.terms
        sums.fill((slice(None), kept), merge(parts))
    return sums


def kth_nearest(sweep: Sweep, k: int) -> Tensor:
    pairs, batch = sweep.pairs, sweep.batch
    queries, samples = pairs.queries, pairs.samples
    _, n, d = samples.shape
    # In float64, products keep all the bits that float32 differences would.
    by_product = samples.is_cuda and samples.dtype == torch.float32 and d > 8
    if by_product:
        queries, samples = product_form.standardise(pairs.map(Tensor.double))

    def distances(part: Tensor) -> Tensor:
        if by_product:
            return torch.cdist(part, samples, compute_mode="use_mm_for_euclid_dist")
        # cdist's own differences are hundreds of times slower on a GPU.
        return _differences(part, samples).pow_(2).sum(1)

    def kth(tile: Tensor) -> Tensor:
        least = tile.topk(k, largest=False, sorted=False)  # sorting would cost more than selecting
        return least.indices.gather(-1, least.values.argmax(-1, keepdim=True))[..., 0]

    step = max(1, tile_elements(samples.device) // (batch * n * (1 if by_product else d)))
    return torch.cat([kth(distances(part)) for part in queries.split(step, 1)], 1)
