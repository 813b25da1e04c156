"""Entropy: minus the mean leave-one-out log density, guarded against what misleads a rule."""

import math
from dataclasses import replace
from itertools import pairwise
from statistics import NormalDist, fmean

import torch
from torch import Tensor

from torchparzen._bandwidth.rules import length_at_share
from torchparzen._bandwidth.value import Bandwidth
from torchparzen._compat import readable
from torchparzen._engine import detached
from torchparzen._estimate.categories import category_counts
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._estimate.groups import group_weights
from torchparzen._estimate.selection import NOISE, apply_rule, rule_for_directions
from torchparzen._information.ratio import log_volume
from torchparzen._kernels import log_ball_volume
from torchparzen._process import interruptibly, search_sorted
from torchparzen._tensors import constants, widest_float

FINEST_SPAN = {torch.float32: 1e-30, torch.float64: 1e-290}  # a window can still be this narrow
BELOW_NORMAL = 5  # nats, plus one for each feature, that a row may score below a fitted normal
FAR = 5.0  # deviations, beyond which that normal's tail becomes a power law
LEVELS = [(k + 0.4771) / 16 for k in range(16)]  # of quantiles; none is a round share of the rows
NORMAL_LOG_GAP = fmean(math.log(b - a) for a, b in pairwise(map(NormalDist().inv_cdf, LEVELS)))
ORDINARY = 0.7  # the least ratio of a column's width to its deviation at which the rule holds
ORDINARY_INFLATION = 4.0  # of a column's variance over what the others leave unexplained, at most
THINNEST = 1e-5  # of a correlation that a window leaves out, so that it is never singular
ROWS_TO_TILT = 10  # for each feature


def _scores(estimate: Estimate) -> Tensor:
    """Under a compact kernel none is less than the row's own window gives, or one would be -inf."""
    scores, data, bandwidth = estimate.leave_out(), estimate.data, estimate.bandwidth
    if not (estimate.kernel.compact and data.continuous):
        return scores
    d, weights, volume = len(data.continuous), data.shares(), log_volume(estimate)
    if bandwidth.per_sample is not None:
        volume = volume + d * bandwidth.per_sample.log()
    log_share = (
        -math.log(data.count) if weights is None else weights.clamp_min(1e-30).log().to(scores)
    )
    return scores.clamp_min(log_share - volume - estimate.kernel.log_mass(d))


def entropy_at(estimate: Estimate) -> Tensor:
    return -estimate.data.average(_scores(estimate))


def _limits(data: Data, values: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's least and greatest value that has weight, as (*batch, 1, d)."""
    low = high = values.detach()
    if data.log_weights is not None:
        absent = (data.log_weights == -math.inf)[..., None]
        low, high = low.where(~absent, math.inf), high.where(~absent, -math.inf)
    return low.amin(-2, keepdim=True), high.amax(-2, keepdim=True)


def _standardised(data: Data) -> tuple[Tensor, Tensor]:
    """The values (*batch, n, d) in deviations from their column's mean, and those deviations."""

    def mean(values: Tensor) -> Tensor:
        return data.average(values.movedim(-1, 0)).movedim(0, -1)[..., None, :]

    samples = data.samples.expand(*data.batch_shape, *data.samples.shape[-2:])
    offsets = samples - mean(samples)
    deviations = mean(offsets.square()).clamp_min(1e-20).sqrt()
    return offsets / deviations, deviations


def _normal_scores(standard: Tensor) -> Tensor:
    """The standard normal's log density, but with tails in which one wild value costs little."""
    squares = standard.square()
    beyond = squares.clamp_min(FAR**2) / FAR**2
    return -(squares.clamp_max(FAR**2) + 3 * beyond.log() + math.log(2 * math.pi)) / 2


def _narrowing(data: Data, standard: Tensor) -> Tensor:
    """Factors (*batch, 1, d) on a rule's lengths, which are one for ordinary columns.

    A rule follows the deviation, which outliers, long tails and separate clusters inflate. The
    gaps between quantiles show how wide a column really is.
    """
    ordered, order = interruptibly(torch.sort, standard.mT.contiguous())
    if (shares := data.shares()) is None:
        quantiles = torch.stack([ordered[..., int(p * data.count)] for p in LEVELS], -1)
    else:
        through = shares.detach()[..., None, :].expand_as(order).gather(-1, order).cumsum(-1)
        levels = constants(LEVELS, through).expand(*order.shape[:-1], -1).contiguous()
        quantiles = ordered.gather(-1, search_sorted(through, levels).clamp_max(data.count - 1))
    gaps = quantiles.diff()
    # Ties say nothing of the width, so they count as a normal's gap.
    is_tie = gaps <= 8 * torch.finfo(gaps.dtype).eps * quantiles[..., 1:].abs()
    logs = (gaps.masked_fill(is_tie, 1).log() - NORMAL_LOG_GAP).masked_fill(is_tie, 0)
    width = logs.mean(-1).exp()[..., None, :]
    # The factor is the width, but for a ramp that keeps the entropy continuous.
    return width.maximum((width / ORDINARY).square()).clamp_max(1)


def _tilt(data: Data, standard: Tensor, constant: Tensor) -> Tensor | None:
    """The Cholesky factor (*batch, d, d) of a window's correlations; None for ordinary columns.

    Where the other columns nearly decide one, the data are far thinner than an upright window.
    """
    n, d = standard.shape[-2:]
    if len(data.continuous) < 2 or n < ROWS_TO_TILT * d:
        return None
    wide = standard.to(widest_float(standard.device)) * _per_feature(data, ~constant, False)
    shares = data.shares()
    products = wide.mT @ (wide / n if shares is None else wide * shares[..., None])
    norms = products.diagonal(dim1=-2, dim2=-1).clamp_min(0.5).sqrt()
    identity = torch.eye(d, dtype=wide.dtype, device=wide.device)
    kept = (1 - identity) * (1 - THINNEST)
    between = products / norms[..., None] / norms[..., None, :] * kept
    inflation = torch.linalg.inv_ex(identity + between)[0].diagonal(dim1=-2, dim2=-1).amax(-1)
    share = (inflation.log() / math.log(ORDINARY_INFLATION) - 1).clamp(0, 1)
    if readable(share) and not share.any():
        return None
    return torch.linalg.cholesky_ex(identity + share[..., None, None] * between)[0].to(standard)


def _per_feature(data: Data, numbers: Tensor, categories: Tensor | float) -> Tensor:
    """Values (..., d) that are `numbers` at continuous features and `categories` at the others."""
    if not data.categorical:
        return numbers
    flags = [float(k in data.categorical) for k in range(data.samples.shape[-1])]
    return numbers.where(constants(flags, data.samples) == 0, categories)


def _entropy_of_directions(setup: Setup, rule: str) -> Tensor:
    """Equal directions count as the narrowest that the dtype can tell apart."""
    data, d = setup.data, setup.data.samples.shape[-1]
    scores = setup.estimate(rule_for_directions(data, rule, allows_one_place=True)).leave_out()
    uniform = -math.log(d) - log_ball_volume(d)
    return -data.average(scores.clamp_min(uniform - (BELOW_NORMAL + d)))


def _wide_enough_for_rare_labels(data: Data, scale: Tensor) -> Tensor:
    """A row whose label no other has is scored only by what is spread over all categories.

    So that share must be at least the share of such rows, as Good and Turing found.
    """
    n, columns = data.samples.shape[-2], list(scale.unbind(-1))
    present = data.samples.new_ones(n) if data.log_weights is None else data.log_weights > -math.inf
    for k, count in zip(data.categorical, category_counts(data), strict=True):
        codes, counted = torch.broadcast_tensors(data.samples.detach()[..., k], present.long())
        is_alone = group_weights(codes, counted, codes) == 1
        share = detached(data.average(is_alone.to(scale))).clamp_max(0.999)
        columns[k] = columns[k].maximum(length_at_share(count, share)[..., None])
    return torch.stack(torch.broadcast_tensors(*columns), -1)


def entropy_by_rule(setup: Setup, rule: str) -> Tensor:
    """Under a rule's bandwidth, narrowed for unusual columns and tilted for dependent ones.

    A constant column of numbers counts as narrower than any that varies. Its true entropy, minus
    infinity, would leave a loss nothing to say about the other columns.
    """
    data, values = setup.data, setup.data.unwrapped()
    n, d = values.shape[-2:]
    if n < 2:
        raise ValueError("samples has one row, but an entropy takes at least two.")
    if data.spherical:
        return _entropy_of_directions(setup, rule)
    low, high = _limits(data, values)
    noise = 6 * NOISE[values.dtype] * low.abs().maximum(high.abs())  # a span is six deviations
    constant = high - low <= noise.clamp_min(FINEST_SPAN[values.dtype])
    constant = _per_feature(data, constant, False)

    # The rule sees columns of unit span, whose variance cannot underflow. It sees a ramp in
    # place of a constant, whose width then makes no difference. Codes stay as they are.
    span = _per_feature(data, (high - low).masked_fill(constant, 1), 1)
    low = _per_feature(data, low, 0)
    ramp = torch.arange(n, dtype=values.dtype, device=values.device)[:, None] / n
    unit = replace(data, samples=((values - low) / span).where(~constant, ramp), domain=None)
    scale = apply_rule(unit, setup.kernel, rule).scale[..., None, :] * span
    standard, deviations = _standardised(unit)
    scale = scale * _per_feature(data, _narrowing(unit, standard), 1)
    samples, lengths = data.samples.where(~constant, low), [1.0] * d
    if data.domain is not None:  # a window of unit width might fold many times
        lengths = [min(axis.length / 100, 1.0) for axis in data.domain.axes]
        samples = data.domain.enter(samples)[0]
    scale = scale.where(~constant, constants(lengths, scale))
    scale = _wide_enough_for_rare_labels(data, scale) if data.categorical else scale
    setup = replace(setup, data=replace(data, samples=samples))
    tilt = None if data.domain else _tilt(unit, standard, constant)

    # The last few rows of a dying unit lie so many windows out that they would raise the mean.
    normal = (_normal_scores(standard) - deviations.log() - span.log()).where(
        ~constant, -scale.log()
    )
    if data.categorical:  # a category may be as rare as one row
        normal = _per_feature(data, normal, -math.log(n))
    floor = normal.sum(-1) - (BELOW_NORMAL + d)

    def mean_score(window: Bandwidth) -> Tensor:
        return data.average(_scores(setup.estimate(window)).maximum(floor))

    best = mean_score(Bandwidth.unchecked(scale[..., 0, :]))
    if tilt is not None:  # which outliers or clusters may have misled, so the better one counts
        best = best.maximum(mean_score(Bandwidth.unchecked(scale.mT * tilt, is_matrix=True)))
    shortfall = math.log(torch.finfo(values.dtype).tiny) - scale.log()
    return shortfall.where(constant, 0).sum((-2, -1)) - best
