"""The categorical features of a distribution: draws, probabilities and boxes.

A sample's kernel on K categories is a mixture: with some chance it *forgets* the sample and is
uniform, and otherwise it is the sample's own category. So nothing needs categories × samples.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchparzen._codings import Coding
from torchparzen._distribution.intervals import box_probability
from torchparzen._distribution.shapes import PART, in_parts
from torchparzen._estimate.categories import is_category, log_masses, penalties
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Estimate
from torchparzen._inputs import require
from torchparzen._tensors import broadcast_batches, widest_float


def coding_of(data: Data, feature: int) -> Coding:
    coding = None if data.codings is None else data.codings[feature]
    assert coding is not None
    return coding


def _codes(coding: Coding, like: Tensor) -> Tensor:
    return torch.as_tensor(coding.codes, dtype=like.dtype, device=like.device)


def places_of(data: Data, feature: int) -> Tensor:
    """The place of each sample's category among the feature's, as (*batch, n)."""
    coding, values = coding_of(data, feature), data.samples.detach()[..., feature].contiguous()
    return values.long() if coding.are_places else torch.bucketize(values, _codes(coding, values))


def _chances(estimate: Estimate) -> tuple[Tensor, Tensor]:
    """What a kernel gives to every category, and to its own besides. Both are (*batch, f)."""
    data = estimate.data
    bandwidth = estimate.bandwidth.to(widest_float(data.samples.device))
    nats, own = penalties(data, bandwidth), (-log_masses(data, bandwidth)).exp()
    return own * (-nats).exp(), own * -(-nats).expm1()


def redrawn(estimate: Estimate, centres: Tensor, generator: torch.Generator | None) -> list[Tensor]:
    """For each categorical feature, draws (*batch, m) from the kernels at these samples."""
    data, columns = estimate.data, []
    for k, kept in zip(data.categorical, _chances(estimate)[1].detach().unbind(-1), strict=True):
        own, coding = centres.detach()[..., k], coding_of(data, k)
        any_place = torch.randint(
            len(coding.labels), own.shape, generator=generator, device=own.device
        )
        stays = kept.new_empty(own.shape).uniform_(generator=generator) < kept[..., None]
        columns.append(own.where(stays, _codes(coding, own)[any_place]))
    return columns


def observed_shares(data: Data, feature: int) -> Tensor:
    """The weight of the samples in each category, as (*batch, K) in the widest dtype."""
    places, shares = places_of(data, feature), data.shares()
    if shares is None:
        shares = places.new_full((1,), 1 / data.count, dtype=widest_float(places.device))
    places, shares = torch.broadcast_tensors(places, shares)
    count = len(coding_of(data, feature).labels)
    return shares.new_zeros(*shares.shape[:-1], count).scatter_add(-1, places, shares)


def smoothed(estimate: Estimate, feature: int, shares: Tensor) -> Tensor:
    """The probability of each category, if the samples have these `shares` (..., *batch, K)."""
    place = estimate.data.categorical.index(feature)
    each, kept = (chance[..., place, None] for chance in _chances(estimate))
    return each + kept * shares


def rank_probabilities(estimate: Estimate) -> Tensor:
    """For one ordered feature, the mass that lies nearest to each rank, as (*batch, K)."""
    coding = coding_of(estimate.data, 0)
    ranks = _codes(coding, estimate.data.samples)[:, None]
    low = (ranks - 0.5).masked_fill(ranks == 0, -math.inf)
    high = (ranks + 0.5).masked_fill(ranks == len(ranks) - 1, math.inf)
    return box_probability(estimate, low, high)


def mixed_box_probability(estimate: Estimate, low: Tensor, high: Tensor) -> Tensor:
    """For corners (*batch, m, d) that hold, of each categorical feature, one category or all."""
    data, wanted = estimate.data, estimate.data.categorical
    first, last = low.detach()[..., wanted], high.detach()[..., wanted]
    is_any = (first == -math.inf) & (last == math.inf)
    rule = (
        "categories have no order: give one category as both limits, or -inf and inf for all of "
        "them, or drop the feature with marginal"
    )
    valid = is_any | (first == last) | first.isnan() | last.isnan()
    first = require(first, valid, "Among the categorical features, low", rule)
    rows = torch.cat([low, high, first.masked_fill(last.isnan(), math.nan), is_any.to(low)], -1)

    # Each box gives the samples other weights, so boxes become the first axis of a batch.
    batch = broadcast_batches(samples=estimate.batch_shape, x=rows.shape[:-2])
    rows = rows.expand(*batch, -1, -1).movedim(-2, 0)[..., None, :]
    sizes = [low.shape[-1]] * 2 + [len(wanted)] * 2
    step = PART // max(math.prod((*batch, data.count)), 1)
    found = in_parts(lambda part: _box_part(estimate, *part.split(sizes, -1)), rows, step)
    return found.movedim(0, -1).to(low.dtype)


def _box_part(
    estimate: Estimate, low: Tensor, high: Tensor, codes: Tensor, is_any: Tensor
) -> Tensor:
    """For boxes (m, *batch, 1, columns); the result is (m, *batch)."""
    data, (each, kept) = estimate.data, _chances(estimate)
    shares = data.shares()
    shares = each.new_full((), 1 / data.count) if shares is None else shares
    for place, k in enumerate(data.categorical):
        code = codes[..., place]
        chance = each[..., place, None] + kept[..., place, None] * (code == data.samples[..., k])
        chance = chance * is_category(coding_of(data, k), code)
        shares = shares * chance.where(is_any[..., place] == 0, 1)
    mass, numbers = shares.sum(-1), data.continuous
    if numbers:
        part = estimate.select(numbers)
        part = replace(part, data=replace(part.data, weights=None))
        mass = box_probability(part, low[..., numbers], high[..., numbers], shares)[..., 0]
    return mass.masked_fill(codes.isnan().any(-1)[..., 0], math.nan)
