"""The probability of boxes and half-lines, and quantiles, for kernels that factor by feature."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from torchparzen._compat import may_differentiate, readable
from torchparzen._engine import map_queries
from torchparzen._estimate.domain import Axis
from torchparzen._estimate.estimate import Estimate
from torchparzen._kernels import Kernel
from torchparzen._tensors import broadcast_batches, require_memory

FAR = 1e6  # bandwidths; stands for infinity, whose gradients would be NaN
DEPTH = 40.0  # nats below a kernel's peak at which its images are left out


def axes_of(estimate: Estimate) -> tuple[Axis, ...]:
    domain = estimate.data.domain
    return (Axis(),) * estimate.data.samples.shape[-1] if domain is None else domain.axes


def sample_scales(estimate: Estimate) -> Tensor:
    """Each sample's bandwidth along each feature, as (*batch, n or 1, d)."""
    scale, factors = estimate.bandwidth.scale[..., None, :], estimate.bandwidth.per_sample
    return scale if factors is None else scale * factors[..., None]


def rings_needed(estimate: Estimate, feature: int) -> int:
    """How many copies of a bounded feature's interval, on each side, hold any mass."""
    length = axes_of(estimate)[feature].length
    if length == math.inf:
        return 1
    scale = sample_scales(estimate).detach()[..., feature].max()
    if not readable(scale):
        raise NotImplementedError(
            "Between two bounds, probabilities and moments must read the bandwidth, so it cannot "
            "be mapped or compiled; give the distribution a batch of bandwidths instead."
        )
    rings = int(estimate.kernel.reach(scale.new_tensor(DEPTH)) * scale / length) + 2
    samples = estimate.data.samples
    require_memory(32 * rings * samples.numel(), samples, "A bandwidth this wide beside the bounds")
    return rings


def _in_bandwidths(limit: Tensor, samples: Tensor, scale: Tensor) -> Tensor:
    endless = limit.isinf()
    u = (limit.masked_fill(endless, 0)[..., None] - samples) / scale
    return u.where(~endless[..., None], limit.sign()[..., None] * FAR)


def _interval_mass(
    kernel: Kernel, ends: Sequence[Tensor], samples: Tensor, scale: Tensor
) -> Tensor:
    a, b = (_in_bandwidths(end, samples, scale) for end in ends)
    # Mirrored onto the upper side, where two small tails do not cancel against one.
    upper = a + b > 0
    return kernel.survival(a.where(upper, -b)) - kernel.survival(b.where(upper, -a))


def _box_terms(
    kernel: Kernel, axes: tuple[Axis, ...], rings: list[int], tensors: Sequence[Tensor]
) -> Tensor:
    corners, samples, scales = tensors
    product = None
    for k, axis in enumerate(axes):
        low, high = corners[..., k], corners[..., len(axes) + k]
        centres, scale = samples[:, None, :, k], scales[:, None, :, k]
        mass = _interval_mass(kernel, (low, high), centres, scale)
        for copy in axis.copies(rings[k]):
            ends = [axis.images(end, [copy])[0] for end in (low, high)]
            mirrored = copy % 2 == 1 and not axis.periodic
            mass = mass + _interval_mass(kernel, ends[::-1] if mirrored else ends, centres, scale)
        product = mass if product is None else product * mass
    assert product is not None
    return product


def _half_line_terms(kernel: Kernel, tensors: Sequence[Tensor]) -> Tensor:
    points, samples, scales = tensors
    return kernel.survival((samples.mT - points[..., :1]) * (points[..., 1:] / scales.mT))


def _mixture(
    estimate: Estimate, terms: Callable[[Sequence[Tensor]], Tensor], rows: Tensor
) -> Tensor:
    """The weighted mean over samples of `terms`, for rows (*batch, m, columns), in chunks."""
    samples, weights = estimate.data.samples, estimate.data.shares()
    batch = broadcast_batches(samples=estimate.batch_shape, x=rows.shape[:-2])
    if 0 in batch or rows.numel() == 0:
        return rows.new_zeros(*batch, rows.shape[-2])

    def function(rows: Tensor, samples: Tensor, scales: Tensor, shares: Tensor | None) -> Tensor:
        masses = terms((rows, samples, scales))
        return masses.mean(-1) if shares is None else (masses * shares.mT).sum(-1)

    missing = rows.isnan().any(-1)
    rows = rows.masked_fill(missing[..., None], 1)  # a NaN would reach every row's gradient
    shares = None if weights is None else weights.to(samples)[..., None]
    mass = map_queries(function, rows, samples, sample_scales(estimate), shares)
    return mass.clamp(0, 1).masked_fill(missing, math.nan)


def box_probability(estimate: Estimate, low: Tensor, high: Tensor) -> Tensor:
    """For corners (*batch, m, d). Along a periodic feature a box may run across the cut."""
    axes, lows, highs = axes_of(estimate), [], []
    for axis, start, stop in zip(axes, low.unbind(-1), high.unbind(-1), strict=True):
        if axis.periodic:
            start, stop = (
                start.where(~start.isinf(), axis.low),
                stop.where(~stop.isinf(), axis.high),
            )
            length = (stop - start).clamp(0, axis.length)
            start = axis.fold(start)
            stop = start + length
        else:
            start, stop = start.clamp(axis.low, axis.high), stop.clamp(axis.low, axis.high)
        lows.append(start)
        highs.append(stop)
    rings = [rings_needed(estimate, k) for k in range(len(axes))]
    terms = partial(_box_terms, estimate.kernel, axes, rings)
    return _mixture(estimate, terms, torch.stack(lows + highs, -1))


def side_probability(estimate: Estimate, x: Tensor, below: Tensor) -> Tensor:
    """One feature's mass below x (*batch, m, 1), or above it where `below` is false."""
    (axis,) = axes_of(estimate)
    if not axis.is_open:
        x = x.clamp(axis.low, axis.high)
        return box_probability(estimate, x.where(~below, axis.low), x.where(below, axis.high))
    endless, sign = x.isinf(), (2 * below - 1).expand_as(x).to(x)
    rows = torch.cat([x.masked_fill(endless, 0), sign], -1)
    mass = _mixture(estimate, partial(_half_line_terms, estimate.kernel), rows)
    return mass.where(~endless[..., 0], (x * sign > 0)[..., 0].to(x))


def _bracket(estimate: Estimate, tail: Tensor) -> tuple[Tensor, Tensor]:
    """Points with no more than `tail` of the mass beyond them."""
    (axis,), data = axes_of(estimate), estimate.data
    reach = estimate.kernel.reach(1 - tail.log()) / (1 + estimate.kernel.box)
    margin = sample_scales(estimate) * (
        reach.nan_to_num(0, 0).amax(-2, keepdim=True).clamp_min(0.5)
    )
    if data.log_weights is not None:
        margin = margin.where(data.log_weights[..., None] > -math.inf, -math.inf)
    ends = [sign * data.samples + margin for sign in (-1, 1)]
    endless = torch.where(reach.isinf(), reach, 0)
    low, high = -ends[0].amax(-2, keepdim=True) - endless, ends[1].amax(-2, keepdim=True) + endless
    if axis.periodic:
        return torch.full_like(low, axis.low), torch.full_like(high, axis.high)
    return low.clamp_min(axis.low), high.clamp_max(axis.high)


def _solve(estimate: Estimate, tail: Tensor, below: Tensor) -> Tensor:
    """Newton's method on the log of the nearer tail, bisecting when it strays."""
    low, high = _bracket(estimate, tail)
    low, high, tail = torch.broadcast_tensors(low, high, tail)
    x = torch.where(tail == 0, low.where(below, high), (low + high) / 2)
    done, sign = ~(tail > 0), 2 * below - 1
    eps = torch.finfo(x.dtype).eps
    for step in range(200):
        mass = side_probability(estimate, x, below)[..., None]
        excess = sign * (mass.log() - tail.log())
        low, high = x.where(excess < 0, low), x.where(excess >= 0, high)
        guess = x - excess * (mass.log() - estimate.at(x)[..., None]).exp()
        done = done | (excess.abs() <= 16 * eps) | (guess == x) | (high - low <= 2 * eps * x.abs())
        if readable(done) and done.all():
            break
        trusted = (guess > low) & (guess < high) & (step < 12 or step % 2 == 0)
        x = x.where(done, guess.where(trusted, (low + high) / 2))
    return x


def quantile(estimate: Estimate, p: Tensor) -> Tensor:
    """One feature's quantiles at levels (*batch, m, 1)."""
    below = p <= 0.5
    tail = p.where(below, 1 - p)
    with torch.no_grad():
        x = _solve(estimate, tail.detach(), below).detach()
    root, interior = x, (tail > 0) & x.isfinite()
    if may_differentiate(tail, *estimate.tensors):
        # Two Newton steps from the root have the root's first three derivatives.
        x = start = x.where(interior, estimate.data.samples.detach()[..., :1, :])
        for _ in range(2):
            density = estimate.at(x).exp()[..., None]
            excess = (2 * below - 1) * (side_probability(estimate, x, below)[..., None] - tail)
            usable = interior & (density > 0)
            step = excess.where(usable, 0) / density.where(usable, 1)
            x = x - (step - step.detach())
        root = root + (x - start)
    return root.masked_fill(~(tail >= 0), math.nan)
