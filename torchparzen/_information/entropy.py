"""Differential entropy: minus the mean leave-one-out log density."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth, log_determinant
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._estimate.selection import NOISE, apply_rule
from torchparzen._tensors import constants

FINEST_SPAN = {torch.float32: 1e-30, torch.float64: 1e-290}  # a window can still be this narrow


def entropy_at(estimate: Estimate) -> Tensor:
    """One isolated row must not make it infinite, so none scores less than its own window."""
    scores, data, bandwidth = estimate.leave_out(), estimate.data, estimate.bandwidth
    if estimate.kernel.compact:
        d, weights = data.samples.shape[-1], data.shares()
        log_volume = log_determinant(bandwidth)
        if bandwidth.per_sample is not None:
            log_volume = log_volume + d * bandwidth.per_sample.log()
        log_share = (
            -math.log(data.count) if weights is None else weights.clamp_min(1e-30).log().to(scores)
        )
        scores = scores.clamp_min(log_share - log_volume - estimate.kernel.log_mass(d))
    return -data.average(scores)


def entropy_by_rule(setup: Setup, rule: str) -> Tensor:
    """A constant column counts as narrower than any that varies.

    Its true entropy, minus infinity, would leave a loss nothing to say about the other columns.
    """
    data, values = setup.data, setup.data.unwrapped()
    low = high = values.detach()
    if data.log_weights is not None:
        absent = (data.log_weights == -math.inf)[..., None]
        low, high = low.where(~absent, math.inf), high.where(~absent, -math.inf)
    low, high = low.amin(-2, keepdim=True), high.amax(-2, keepdim=True)
    noise = 6 * NOISE[values.dtype] * low.abs().maximum(high.abs())  # a span is six deviations
    constant = high - low <= noise.clamp_min(FINEST_SPAN[values.dtype])

    # The rule sees columns of unit span, whose variance cannot underflow. It sees a ramp in
    # place of a constant, whose width then makes no difference.
    span = (high - low).masked_fill(constant, 1)
    ramp = torch.arange(values.shape[-2], device=values.device)[:, None] / values.shape[-2]
    unit = replace(data, samples=((values - low) / span).where(~constant, ramp), domain=None)
    scale = apply_rule(unit, setup.kernel, rule).scale * span[..., 0, :]
    scale = scale.masked_fill(constant[..., 0, :], 1)

    samples = data.samples.where(~constant, low)
    if data.domain is not None:  # a window of unit width might fold many times
        lengths = [min(axis.length / 100, 1.0) for axis in data.domain.axes]
        scale = scale.where(~constant[..., 0, :], constants(lengths, scale))
        samples = data.domain.enter(samples)[0]
    estimate = replace(setup, data=replace(data, samples=samples)).estimate(
        Bandwidth.unchecked(scale)
    )
    narrowing = math.log(torch.finfo(values.dtype).tiny) - scale.log()
    return entropy_at(estimate) + narrowing.where(constant[..., 0, :], 0).sum(-1)
