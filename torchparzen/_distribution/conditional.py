"""The estimate of some features given the others."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchparzen._bandwidth import Bandwidth
from torchparzen._data import Data
from torchparzen._estimate import Estimate
from torchparzen._inputs import exact_matmul, require


def single_samples(estimate: Estimate) -> Estimate:
    """Each sample's kernel as an estimate of its own, along a new last batch axis."""
    data, bandwidth = estimate.data, estimate.bandwidth
    factor = bandwidth.factor.unsqueeze(-2 - bandwidth.is_matrix)
    factors = None if bandwidth.per_sample is None else bandwidth.per_sample[..., None]
    return replace(
        estimate,
        data=Data(data.samples[..., None, :], domain=data.domain),
        bandwidth=Bandwidth.unchecked(factor, bandwidth.is_matrix, factors),
    )


def _reweighted(data: Data, log_kernels: Tensor) -> Data:
    logs = log_kernels if data.log_weights is None else log_kernels + data.log_weights
    top = logs.detach().amax(-1, keepdim=True)
    rule = "only values with a positive density can be given, not NaN or a zero density"
    top = require(top, top > -math.inf, "The log density of values", rule)
    weights = None
    if data.dormant is not None and data.log_weights is not None:
        ratio = (log_kernels - top).to(data.dormant)
        weights = (data.log_weights.exp() + data.dormant) * ratio.clamp_max(80).exp()
    return replace(data, log_weights=logs - top, dormant=weights).normalised()


def conditioned(
    estimate: Estimate, given: list[int], rest: list[int], values: Tensor, log_kernels: Tensor
) -> Estimate:
    """`log_kernels` (..., n) are the samples' marginal kernels at `values` (..., len(given))."""
    data, count = _reweighted(estimate.data.select(rest), log_kernels), len(given)
    bandwidth = estimate.select(given + rest).bandwidth
    factor = bandwidth.factor[..., count:]
    if bandwidth.is_matrix:
        # Each Gaussian's centre moves along its regression on the given features.
        top, bottom = bandwidth.factor[..., :count].split([count, len(rest)], -2)
        slope = torch.linalg.solve_triangular(top, bottom, upper=False, left=False)
        offsets = values[..., None, :] - estimate.data.samples[..., given]
        samples, factor = data.samples + exact_matmul(offsets, slope.mT), factor[..., count:, :]
        data = replace(data, samples=samples if data.domain is None else data.domain.fold(samples))
    return replace(
        estimate,
        data=data,
        bandwidth=Bandwidth.unchecked(factor, bandwidth.is_matrix, bandwidth.per_sample),
    )
