"""Find which categories the samples have, which takes a look at their values and their weights."""

import math
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._codings import UNSEEN, Coding, Codings, feature_name
from torchparzen._compat import is_traced, members_as_array, readable, uncompiled, unwrapped
from torchparzen._estimate.data import Data
from torchparzen._estimate.weights import GivenWeights
from torchparzen._inputs import require
from torchparzen._tensors import broadcast_batches

USE_A_MODULE = (
    "The categories are found from the values of the samples and the weights, which cannot be "
    "read here. Build a torchparzen.nn.ParzenDensity beforehand, which keeps them, and call that."
)


def _members(values: Tensor) -> np.ndarray:
    if is_traced() or not readable(unwrapped(values)):
        raise RuntimeError(USE_A_MODULE)
    return members_as_array(values)


def in_any_problem(flags: Tensor, samples: Tensor) -> Tensor:
    """For each row of the samples, whether any problem that shares it has its flag (..., n)."""
    batch = broadcast_batches(samples=samples.shape[:-2], weights=flags.shape[:-1])
    return flags.expand(*batch, -1).sum_to_size(samples.shape[:-1]) != 0


def _weighed_rows(weights: GivenWeights | None, samples: Tensor) -> Tensor | None:
    """Which rows (*batch, n) have weight; None for all."""
    if weights is None:
        return None
    present = weights.values != (-math.inf if weights.are_logs else 0)
    if _members(present).all():
        return None
    return in_any_problem(present.to(samples.device), samples)


def _require_whole(codes: np.ndarray, feature: str) -> None:
    exact = 2 ** (np.finfo(codes.dtype).nmant + 1)
    if not (valid := (codes == codes.round()) & (abs(codes) < exact)).all():
        place = tuple(np.argwhere(~valid)[0])
        raise ValueError(
            f"samples holds {codes[place]} in row {place[-1]} of {feature}, which is categorical. "
            f"Its codes must be whole numbers, and in {codes.dtype} smaller than {exact:,}."
        )


def _codes_seen(column: Tensor) -> np.ndarray:
    first, *others = (np.setdiff1d(member, [UNSEEN]) for member in _members(column))
    if not all(np.array_equal(first, other) for other in others):
        raise ValueError(
            "Under vmap all members must have the same categories in rows of positive weight. "
            "Pass them as one batch, which has the categories of all, or call them one by one."
        )
    return first


def weighed_codings(data: Data, weights: GivenWeights | None) -> Codings | None:
    """Without the categories that no dtype declares and only rows of no weight hold."""
    codings: list[Any] = list(data.codings or ())
    read = [k for k in data.categorical if not codings[k].is_declared]
    if not read or (present := _weighed_rows(weights, data.samples)) is None:
        return data.codings
    for k in read:
        seen = _codes_seen(data.samples[..., k].where(present, UNSEEN))
        codings[k] = Coding.of(codings[k].decode(seen).tolist())
    return tuple(codings)


@uncompiled(USE_A_MODULE)
def catalogued(data: Data, listed: list[int], weights: GivenWeights | None) -> Data:
    """With the categories that a dtype declares or that a row of positive weight holds.

    The features that are `listed` hold codes, and have no coding yet.
    """
    codings = list(data.codings or [None] * data.samples.shape[-1])
    for k in listed:
        _require_whole(_members(column := data.samples[..., k]), feature_name(k, data.columns))
        codings[k] = Coding(tuple(_codes_seen(column).astype(int).tolist()))
    data = replace(data, codings=tuple(codings))
    return recoded(data, weighed_codings(data, weights))


def recoded(data: Data, codings: Codings | None) -> Data:
    """The same rows under other codings. A label that these lack becomes no category."""
    samples = data.samples
    for old, new, k in zip(data.codings or (), codings or (), count()):
        if old is None or new is None or old == new:
            continue
        if old.labels and not np.array_equal(new.encode(old.labels), old.codes):
            known = torch.as_tensor(old.codes, dtype=samples.dtype, device=samples.device)
            table = samples.new_tensor(new.encode(old.labels))
            codes = samples.detach()[..., k].contiguous()
            places = torch.bucketize(codes, known).clamp_max(len(known) - 1)
            samples = samples.clone()
            samples[..., k] = table[places].where(known[places] == codes, UNSEEN)
    return replace(data, samples=samples, codings=codings)


def require_exact_codes(data: Data) -> None:
    if data.samples.dtype is torch.float64:
        return
    for k, coding in enumerate(data.codings or ()):
        if coding is not None and coding.needs_double:
            raise ValueError(
                f"The categories of {feature_name(k, data.columns)} are integers that "
                f"{data.samples.dtype} cannot tell apart; use float64, or convert them to text."
            )


def feature_mask(features: list[int], like: Tensor) -> Tensor:
    """True at these places of the last axis. It is made on the device, with no copy."""
    places = torch.arange(like.shape[-1], device=like.device)
    return torch.stack([places == k for k in features]).any(0)


def ties_of(categorical: list[int], matrix: Tensor) -> Tensor:
    """The entries of a bandwidth matrix that would correlate a categorical feature."""
    coded = feature_mask(categorical, matrix)
    return (coded[:, None] | coded) & ~coded.diag_embed()


def uncorrelated(bandwidth: Bandwidth, categorical: list[int]) -> Bandwidth:
    """The bandwidth, once it is known to tie no categorical feature to another."""
    if not (bandwidth.is_matrix and categorical):
        return bandwidth
    factor = bandwidth.factor
    ties = ties_of(categorical, factor)
    rule = (
        "it must be zero: categories have no direction, so a categorical feature cannot be "
        "correlated with another"
    )
    checked = require(factor, ~ties | (factor == 0), "bandwidth", rule)
    if checked is factor:
        return bandwidth
    poisoned = factor + (checked * 0).sum((-2, -1), keepdim=True)  # as only a part of it is read
    return Bandwidth.unchecked(poisoned, True, bandwidth.per_sample)
