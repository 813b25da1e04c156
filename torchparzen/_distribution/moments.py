"""The mean and the covariance of an estimate."""

import math
from typing import Literal

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._distribution import directions
from torchparzen._distribution.intervals import axes_of, rings_needed, sample_scales, series_for
from torchparzen._estimate.estimate import Estimate
from torchparzen._estimate.scatter import scatter, weighted_sum
from torchparzen._estimate.shards import WHOLE
from torchparzen._tensors import widest_float

type Moment = Literal["mean", "variance", "covariance"]


def _folded(
    estimate: Estimate, feature: int, centres: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor]:
    """Each kernel's mean and variance along one feature.

    Folding is piecewise linear, so each edge that a draw crosses adds a kink or a jump to the first
    two moments about the centre, whose expectation is the kernel's tail or that tail's integral.
    """
    if series := series_for(estimate, feature, order=2):
        return series.moments()
    axis, kernel = axes_of(estimate)[feature], estimate.kernel
    first = second = torch.zeros_like(centres * scale)
    for side, near, far in ((1, axis.high, axis.low), (-1, axis.low, axis.high)):
        if math.isinf(near):
            continue
        ahead = side * (near - centres)
        for edge in range(1 if math.isinf(far) else rings_needed(estimate, feature, order=2)):
            u = (ahead + (edge * axis.length if edge else 0)) / scale
            overshoot = scale * kernel.tail(u, integrated=True)
            if axis.periodic:
                first = first - side * axis.length * kernel.tail(u)
                second = second + axis.length * (
                    (axis.length - 2 * ahead) * kernel.tail(u) - 2 * overshoot
                )
            else:
                slope, value = (1, ahead) if edge % 2 == 0 else (-1, ahead - axis.length)
                first = first - 2 * side * slope * overshoot
                second = second - 4 * slope * value * overshoot
    variance = kernel.variance(estimate.data.samples.shape[-1]) * scale.square()
    return centres + first, variance + second - first**2


def kernel_moments(estimate: Estimate) -> tuple[Tensor, Tensor]:
    """Each kernel's mean (..., n, d) and variances (..., n or 1, d), in the widest dtype."""
    samples = estimate.data.samples
    wide, d = widest_float(samples.device), samples.shape[-1]
    means, scales = samples.to(wide), sample_scales(estimate).to(wide)
    if estimate.data.domain is None:
        return means, estimate.kernel.variance(d) * scales.square()
    # Unbound, since the gradient of each slice would be as large as the whole.
    columns = zip(means.unbind(-1), scales.unbind(-1), strict=True)
    folded = [_folded(estimate, k, *column) for k, column in enumerate(columns)]
    means, variances = (torch.stack(part, -1) for part in zip(*folded, strict=True))
    return means, variances


def kernel_covariance(bandwidth: Bandwidth, variances: Tensor) -> Tensor:
    """The covariance that has these variances (..., d) and the bandwidth's correlations."""
    if not bandwidth.is_matrix:
        return variances.diag_embed()
    correlation_tril = (bandwidth.factor / bandwidth.scale[..., None]).to(variances)
    tril = correlation_tril * variances.sqrt()[..., None]
    return tril @ tril.mT


def _average(values: Tensor, shares: Tensor | None) -> Tensor:
    if shares is None or values.shape[-2] != shares.shape[-1]:  # one row may stand for all
        return values.mean(-2)
    return weighted_sum(values, shares)


def moment(estimate: Estimate, which: Moment) -> Tensor:
    """A moment of the mixture from those of its kernels, in the widest dtype."""
    if estimate.data.spherical:
        return directions.moment(estimate, which)
    (means, variances), shares = kernel_moments(estimate), estimate.data.shares()
    if which == "mean":
        return _average(means, shares)
    between = scatter(means, shares, WHOLE, which == "covariance")
    within = _average(variances, shares)
    if between.covariance is None:
        return between.variance + within
    return between.covariance + kernel_covariance(estimate.bandwidth, within)
