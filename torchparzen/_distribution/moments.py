"""The mean and the covariance of an estimate."""

import math

import torch
from torch import Tensor

from torchparzen._distribution.intervals import axes_of, rings_needed, sample_scales
from torchparzen._estimate import Estimate
from torchparzen._inputs import widest_float


def _folded(
    estimate: Estimate, feature: int, centres: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor]:
    """What folding adds to the first two moments of each kernel about its centre.

    Folding is piecewise linear, so each edge that a draw crosses adds a kink or a jump,
    whose expectation is the kernel's tail or that tail's integral.
    """
    axis, kernel = axes_of(estimate)[feature], estimate.kernel
    first = second = torch.zeros_like(centres * scale)
    for side, near, far in ((1, axis.high, axis.low), (-1, axis.low, axis.high)):
        if math.isinf(near):
            continue
        ahead = side * (near - centres)
        for edge in range(1 if math.isinf(far) else rings_needed(estimate, feature)):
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
    return first, second


class Moments:
    """Moments of the mixture from those of its kernels, in the widest dtype."""

    def __init__(self, estimate: Estimate) -> None:
        samples = estimate.data.samples
        wide, d = widest_float(samples.device), samples.shape[-1]
        self._estimate, self._weights = estimate, estimate.data.weights()
        self._means, scales = samples.to(wide), sample_scales(estimate).to(wide)
        self._variances = estimate.kernel.variance(d) * scales.square()
        if estimate.data.domain is not None:
            folded = [_folded(estimate, k, self._means[..., k], scales[..., k]) for k in range(d)]
            first, second = (torch.stack(part, -1) for part in zip(*folded, strict=True))
            self._means, self._variances = self._means + first, self._variances + second - first**2

    def _average(self, values: Tensor) -> Tensor:
        return (
            values.mean(-2)
            if self._weights is None
            else (values * self._weights[..., None]).sum(-2)
        )

    def mean(self) -> Tensor:
        return self._average(self._means)

    def variance(self) -> Tensor:
        centred = self._means - self.mean()[..., None, :]
        return self._average(centred.square() + self._variances)

    def covariance(self) -> Tensor:
        centred, bandwidth = self._means - self.mean()[..., None, :], self._estimate.bandwidth
        weighted = (
            centred / centred.shape[-2]
            if self._weights is None
            else centred * self._weights[..., None]
        )
        within = self._average(self._variances)
        if not bandwidth.is_matrix:
            return weighted.mT @ centred + within.diag_embed()
        tril = (bandwidth.factor / bandwidth.scale[..., None]).to(within) * within.sqrt()[..., None]
        return weighted.mT @ centred + tril @ tril.mT
