"""Mutual information at one bandwidth: the mean of log p(a, b) / (p(a) p(b)) over the rows."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth, log_determinant
from torchparzen._estimate.categories import continuous_part, log_masses
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Estimate
from torchparzen._process import interruptibly
from torchparzen._tensors import take_rows

SHUFFLES = 4
PRIME = 2**31 - 1
PRIOR_ROWS = 0.05  # the weight, in rows, of the assumption that a and b are independent


def scrambled(numbers: Tensor) -> Tensor:
    """A fixed hash of whole numbers, which leaves torch's random state alone."""
    for offset in (12_345, 987_654_321, 555_555_555):
        numbers = (numbers % PRIME + offset) % PRIME
        numbers = numbers * numbers % PRIME * numbers % PRIME
    return numbers


def log_volume(estimate: Estimate) -> Tensor | float:
    """The log of a window's size: det L, times the total weight of each feature's categories."""
    data, bandwidth = estimate.data, estimate.bandwidth
    numbers = log_determinant(continuous_part(data, bandwidth))
    return (
        numbers + log_masses(data, bandwidth).sum(-1, keepdim=True) if data.categorical else numbers
    )


def _shuffled(data: Data, split: int, seed: int) -> tuple[Data, Tensor]:
    """The rows, in couples that have swapped their `b`, and each row's couple."""
    samples, logs = data.samples, data.log_weights
    present = torch.ones_like(samples[..., 0], dtype=torch.bool)
    present = present if logs is None else present & (logs > -math.inf)
    numbers = present.cumsum(-1)  # so that rows of no weight change nothing
    order = interruptibly(torch.argsort, scrambled(numbers * SHUFFLES + seed).where(present, PRIME))
    places, count = interruptibly(torch.argsort, order), numbers[..., -1:]
    mates = (places ^ 1).where((places | 1 < count) & (count > 2), places)
    partners = order.gather(-1, mates)
    b = take_rows(samples[..., split:], partners)
    a = samples[..., :split].expand(*b.shape[:-1], split)
    if logs is not None:
        logs = logs + take_rows(logs[..., None], partners)[..., 0]
    return data.with_rows(torch.cat([a, b], -1), logs), places.minimum(mates)


def _if_independent(joint: Estimate, a: Estimate, b: Estimate) -> Tensor:
    """The log density that the joint estimate would give each row were a and b independent."""
    if joint.kernel.separable or not (a.data.continuous and b.data.continuous):
        return a.leave_out() + b.leave_out()
    # Any other kernel is not the product of itself on a and on b, so the margins' estimates
    # would smooth differently. Shuffled pairs are smoothed alike.
    window, split = joint.bandwidth, a.data.samples.shape[-1]
    if window.is_matrix:
        pad, rest = torch.nn.functional.pad, b.data.samples.shape[-1]
        upper, lower = pad(a.bandwidth.factor, (0, rest)), pad(b.bandwidth.factor, (split, 0))
        window = Bandwidth.unchecked(torch.cat([upper, lower], -2), True, window.per_sample)
    points = joint.data.samples
    rows = torch.arange(points.shape[-2], device=points.device)
    scores = [
        replace(joint, data=data, bandwidth=window).leave_out_at(points, rows, couples)
        for data, couples in (_shuffled(joint.data, split, seed) for seed in range(SHUFFLES))
    ]
    # The floor keeps the gradient finite at a row that no window reaches.
    return torch.stack(scores).clamp_min(-1e30).logsumexp(0) - math.log(SHUFFLES)


def information_at(joint: Estimate, split: int, log_prior: Tensor) -> Tensor:
    """Between the features before `split` and the rest, with each row left out in turn.

    Both densities of the ratio get a little more weight at the row itself, the share
    ``exp(log_prior)``, of shape (*batch, 1). A row with no neighbours then counts as no
    evidence, where it would have counted as an unbounded loss.
    """
    d, kernel = joint.data.samples.shape[-1], joint.kernel
    a, b = joint.select(list(range(split))), joint.select(list(range(split, d)))
    volume, smoothed = log_volume(joint), len(joint.data.continuous)
    # The information in the window's own tilt, which is what such a row is left with.
    tilt = log_volume(a) + log_volume(b) - volume
    # The peak is that of a Gaussian as wide as the kernel, so that all kernels get the same.
    prior = (
        log_prior - volume - smoothed / 2 * math.log(2 * math.pi * kernel.variance(smoothed or 1))
    )
    prior = prior.to(joint.data.samples)
    together, apart = joint.leave_out(), _if_independent(joint, a, b) + tilt
    return joint.data.average(together.logaddexp(prior) - apart.logaddexp(prior) + tilt)


def log_prior_share(size: Tensor, features: Tensor | int) -> Tensor:
    """For `size` rows. A typical neighbour counts for less, the more features are smoothed."""
    return (PRIOR_ROWS / size).log() - features * (math.log(2) / 2)


def fixed_information(joint: Estimate, split: int) -> Tensor:
    """At a bandwidth in the data's own units, with exact gradients."""
    samples, shares = joint.data.samples, joint.data.shares()
    size = samples.new_ones(1) * joint.data.count
    size = size if shares is None else 1 / shares.square().sum(-1, keepdim=True)
    return information_at(joint, split, log_prior_share(size, len(joint.data.continuous)))
