"""The probability of boxes and half-lines, and quantiles, for product kernels and any Gaussian."""

import math

import torch
from torch import Tensor

from torchparzen._compat import may_differentiate, readable
from torchparzen._distribution.series import Series
from torchparzen._distribution.tilted import tilted_mass
from torchparzen._engine import Boxes, detached, sum_masses
from torchparzen._estimate.domain import Axis
from torchparzen._estimate.estimate import Estimate
from torchparzen._kernels import Student
from torchparzen._tensors import broadcast_batches, require_memory

DEPTH = 40.0  # nats below a kernel's peak at which its images are left out
LEAST_SHARE = 1e-12  # of a power law's mass or variance that they may hold


def axes_of(estimate: Estimate) -> tuple[Axis, ...]:
    domain = estimate.data.domain
    return (Axis(),) * estimate.data.samples.shape[-1] if domain is None else domain.axes


def sample_scales(estimate: Estimate) -> Tensor:
    """Each sample's bandwidth along each feature, as (*batch, n or 1, d)."""
    scale, factors = estimate.bandwidth.scale[..., None, :], estimate.bandwidth.per_sample
    return scale if factors is None else scale * factors[..., None]


def _scales_along(estimate: Estimate, feature: int) -> Tensor:
    """One feature's part of `sample_scales`."""
    scale, factors = estimate.bandwidth.scale[..., feature, None], estimate.bandwidth.per_sample
    return scale if factors is None else scale * factors


def _rings(estimate: Estimate, feature: int, order: int) -> int:
    length = axes_of(estimate)[feature].length
    scale = _scales_along(estimate, feature).detach().max()
    if not readable(scale):
        raise NotImplementedError(
            "Between two bounds, probabilities and moments must read the bandwidth, so it cannot "
            "be mapped or compiled; give the distribution a batch of bandwidths instead."
        )
    kernel, depth = estimate.kernel, DEPTH
    if isinstance(kernel, Student):
        share = max(torch.finfo(scale.dtype).eps, LEAST_SHARE)
        depth = -math.log(share) * kernel.degrees / (kernel.degrees - order)
    return int(kernel.reach(scale.new_tensor(depth)) * scale / length) + 2


def rings_needed(estimate: Estimate, feature: int, order: int = 0) -> int:
    """How many copies of a feature's interval, on each side, add to a moment of this order."""
    if axes_of(estimate)[feature].length == math.inf:
        return 1
    rings, samples = _rings(estimate, feature, order), estimate.data.samples
    require_memory(32 * rings * samples.numel(), samples, "A bandwidth this wide beside the bounds")
    return rings


def series_for(estimate: Estimate, feature: int, order: int = 0) -> Series | None:
    """What takes the place of a feature's images, if anything does."""
    kernel, axis = estimate.kernel, axes_of(estimate)[feature]
    if not isinstance(kernel, Student) or axis.length == math.inf:
        return None
    centres, scales = estimate.data.samples[..., feature], _scales_along(estimate, feature)
    return Series.if_cheaper(kernel, axis, centres, scales, _rings(estimate, feature, order))


def _with_images(axis: Axis, rings: int, low: Tensor, high: Tensor) -> Tensor:
    """An interval and those that fold onto it, as (*batch, m, intervals, 2)."""
    ends, copies = torch.stack([low, high], -1)[None], axis.copies(rings)
    if copies:
        require_memory(
            8 * len(copies) * ends.numel(), ends, "A bandwidth this wide beside the bounds"
        )
        images = zip(copies, axis.images(ends[0], copies).split(1), strict=True)
        turned = [x.flip(-1) if copy % 2 == 1 and not axis.periodic else x for copy, x in images]
        ends = torch.cat([ends, *turned])
    return ends.movedim(0, -2)


def _mixture(
    estimate: Estimate, weights: Tensor | None, counts: tuple[int, ...] | None, rows: Tensor
) -> Tensor:
    """The estimate's mass in the boxes that rows (*batch, m, columns) describe; see `Boxes`."""
    samples = estimate.data.samples
    batch = broadcast_batches(samples=estimate.batch_shape, x=rows.shape[:-2])
    if 0 in batch or rows.numel() == 0:
        return rows.new_zeros(*batch, rows.shape[-2])
    missing = rows.isnan().any(-1)
    rows = rows.masked_fill(missing[..., None], 1)  # a NaN would reach every row's gradient
    shares = None if weights is None else weights.to(samples)[..., None]
    boxes = Boxes(estimate.kernel, counts, rows, samples, sample_scales(estimate), shares)
    return sum_masses(boxes, estimate.settings).clamp(0, 1).masked_fill(missing, math.nan)


def _by_series(series: Series, shares: Tensor | None, start: Tensor, stop: Tensor) -> Tensor:
    missing = start.isnan() | stop.isnan()
    mass = series.mass(start.masked_fill(missing, 0), stop.masked_fill(missing, 0), shares)
    return mass.to(start.dtype).clamp(0, 1).masked_fill(missing, math.nan)


def _limited_features(estimate: Estimate, low: Tensor, high: Tensor) -> list[int]:
    """Those that some box limits, and at least one."""
    if not readable(low, high):
        return list(range(low.shape[-1]))
    limited = []
    for k, axis in enumerate(axes_of(estimate)):
        start, stop = (-math.inf, math.inf) if axis.periodic else axis[:2]
        if may_differentiate(low, high):  # a limit on a bound has a gradient
            start, stop = -math.inf, math.inf
        if not ((low[..., k] <= start) & (high[..., k] >= stop)).all():
            limited.append(k)
    return limited or [0]


def box_probability(
    estimate: Estimate, low: Tensor, high: Tensor, shares: Tensor | None = None
) -> Tensor:
    """For corners (*batch, m, d). Along a periodic feature a box may run across the cut.

    The `shares` (*batch, n) take the place of the estimate's, and may sum to less than one.
    """
    d, is_tilted = low.shape[-1], estimate.bandwidth.is_matrix and low.shape[-1] > 1
    if is_tilted and len(kept := _limited_features(estimate, low, high)) < d:
        return box_probability(estimate.select(kept), low[..., kept], high[..., kept], shares)
    features, shares = [], estimate.data.shares() if shares is None else shares
    limits = zip(axes_of(estimate), low.unbind(-1), high.unbind(-1), strict=True)
    for k, (axis, start, stop) in enumerate(limits):
        if axis.periodic:
            start = start.where(~start.isinf(), axis.low)
            stop = stop.where(~stop.isinf(), axis.high)
            length = (stop - start).clamp(0, axis.length)
            start = axis.fold(start)
            stop = start + length
        else:
            start, stop = start.clamp(axis.low, axis.high), stop.clamp(axis.low, axis.high)
        if d == 1 and (series := series_for(estimate, k)):
            return _by_series(series, shares, start, stop)
        features.append(_with_images(axis, rings_needed(estimate, k), start, stop))
    if is_tilted:
        return tilted_mass(estimate, shares, features)
    counts = tuple(intervals.shape[-2] for intervals in features)
    return _mixture(estimate, shares, counts, torch.cat(features, -2).flatten(-2))


def side_probability(estimate: Estimate, x: Tensor, below: Tensor) -> Tensor:
    """One feature's mass below x (*batch, m, 1), or above it where `below` is false."""
    (axis,) = axes_of(estimate)
    if not axis.is_open:
        x = x.clamp(axis.low, axis.high)
        return box_probability(estimate, x.where(~below, axis.low), x.where(below, axis.high))
    endless, sign = x.isinf(), (2 * below - 1).expand_as(x).to(x)
    rows = torch.cat([x.masked_fill(endless, 0), sign], -1)
    mass = _mixture(estimate, estimate.data.shares(), None, rows)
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
    # With long tails, the reach of the furthest level is far too loose for the others.
    loose = sample_scales(estimate).amax(-2, keepdim=True) * reach
    low = low.fmax(data.samples.amin(-2, keepdim=True) - loose)
    high = high.fmin(data.samples.amax(-2, keepdim=True) + loose)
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
        x = detached(_solve(estimate, tail.detach(), below))
    root, interior = x, (tail > 0) & x.isfinite()
    if may_differentiate(tail, *estimate.tensors):
        # Two Newton steps from the root have the root's first three derivatives.
        x = start = x.where(interior, estimate.data.samples.detach()[..., :1, :])
        for _ in range(2):
            density = estimate.at(x).exp()[..., None]
            excess = (2 * below - 1) * (side_probability(estimate, x, below)[..., None] - tail)
            usable = interior & (density > 0)
            step = excess.where(usable, 0) / density.where(usable, 1)
            x = x - (step - detached(step))
        root = root + (x - start)
    return root.masked_fill(~(tail >= 0), math.nan)
