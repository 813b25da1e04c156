"""The reduction in ordinary torch: the dense formula, and a sweep of it tile by tile."""

import math

import torch
from torch import Tensor

from torchparzen._engine.problem import BITS_PER_NAT, Pairs, Sums, Sweep, lowest_shift, merge
from torchparzen._kernels import Kernel, support_edge


def tile_elements(device: torch.device) -> int:
    """Pairs times features in one tile: cache-sized, or enough to hide a launch."""
    return 2**19 if device.type == "cpu" else 2**24


def _differences(pairs: Pairs) -> Tensor:
    """Query minus sample as (d, batch, m, n): torch is slow along a short last axis."""
    queries = pairs.queries.permute(2, 0, 1).contiguous()
    samples = pairs.samples.permute(2, 0, 1).contiguous()
    return queries.unsqueeze(-1) - samples.unsqueeze(-2)


def _squared_distances(kernel: Kernel, pairs: Pairs) -> tuple[Tensor, Tensor]:
    """The offsets (d, batch, m, n) in bandwidths, and the squared distances."""
    differences = _differences(pairs)
    width = pairs.width.T[..., None, None]
    if pairs.stretch is not None:
        width = width * pairs.stretch[:, None]
    offsets = differences / width
    if kernel.box:
        # Compared before any scaling, which would round a sample off the face.
        outside = (differences.abs() > width / 2).any(0)
        return offsets, offsets[0].nan_to_num() * 0 + 2 * outside
    return offsets, (offsets * offsets).sum(0)


def _with_weights(log_terms: Tensor, pairs: Pairs) -> Tensor:
    if pairs.log_weights is not None:
        log_terms = log_terms + pairs.log_weights[:, None]
    if pairs.query_groups is not None and pairs.sample_groups is not None:
        same = pairs.query_groups[:, :, None] == pairs.sample_groups[:, None]
        log_terms = log_terms.masked_fill(same, -math.inf)
    return log_terms


def log_sum_exp(terms: Tensor, dim: int = -1) -> Tensor:
    """`torch.logsumexp`, but with zero gradient where every term is -inf."""
    shift = terms.detach().amax(dim, keepdim=True).clamp_min(lowest_shift(terms.dtype))
    # Denormal results would make the exponential many times slower.
    total = (terms - shift).clamp_min(-80.0).exp().sum(dim)
    shift = shift.squeeze(dim)
    return (total.log() + shift).masked_fill(shift == lowest_shift(terms.dtype), -math.inf)


def dense_log_sum(kernel: Kernel, pairs: Pairs) -> Tensor:
    """The whole reduction at once. Autograd gives its derivatives of every order."""
    _, t = _squared_distances(kernel, pairs)
    return log_sum_exp(_with_weights(kernel.log_profile(t), pairs))


def _sweep_tile(sweep: Sweep) -> Sums:
    kernel, pairs, upstream = sweep.kernel, sweep.pairs, sweep.upstream
    offsets, t = _squared_distances(kernel, pairs)
    value, slope = kernel.formula(t.clamp_max(1) if kernel.compact else t)
    if kernel.compact:
        logs = torch.zeros_like(t).masked_fill_(t >= support_edge(t.dtype), -math.inf)
    else:
        logs, value = value, 1.0
    logs = _with_weights(logs, pairs).mul_(BITS_PER_NAT)

    shift = logs.amax(-1).clamp_min_(lowest_shift(t.dtype)) if upstream is None else upstream.shift
    logs = logs.sub_(shift[..., None])
    negligible = logs < -100
    terms = logs.clamp_min_(-100).exp2_().masked_fill_(negligible, 0)
    if upstream is not None:
        terms *= upstream.gain[..., None]

    axis, sign = (-1, 1) if upstream is None else (-2, -1)
    total = (terms * value).sum(axis)
    first = second = None
    if sweep.first or sweep.second:
        pull = terms * slope * offsets
        if sweep.first:
            scaled = pull if pairs.stretch is None else pull / pairs.stretch[:, None]
            first = sign * scaled.sum(axis).permute(1, 2, 0)
        if sweep.second:
            second = (pull * offsets).sum(axis).permute(1, 2, 0)
    return Sums(shift if upstream is None else torch.zeros_like(total), total, first, second)


def run(sweep: Sweep) -> Sums:
    own, other = sweep.sides
    batch, count, d = own.shape
    budget = max(1, tile_elements(own.device) // (batch * d))
    columns = min(other.shape[1], max(math.isqrt(budget), budget // count))
    rows = max(1, budget // columns)
    starts = range(0, other.shape[1], columns)

    sums = sweep.empty_sums()
    for row in range(0, count, rows):
        block = sweep.take_own(slice(row, row + rows))
        parts = block.empty_sums(len(starts))
        for index, start in enumerate(starts):
            parts.fill(index, _sweep_tile(block.take_other(slice(start, start + columns))))
        sums.fill((slice(None), slice(row, row + rows)), merge(parts))
    return sums
