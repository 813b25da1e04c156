"""Find which categories the samples have, which takes a look at their values and their weights."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._codings import UNSEEN, Coding, Codings, categorical_features, feature_name
from torchparzen._compat import is_traced, mapped_members, outside_transforms, readable, unwrapped
from torchparzen._estimate.data import Data
from torchparzen._estimate.weights import GivenWeights
from torchparzen._inputs import require

USE_A_MODULE = (
    "The categories are found from the values of the samples and the weights, which cannot be "
    "read here. Build a torchparzen.nn.ParzenDensity beforehand, which keeps them, and call that."
)


def _members(values: Tensor) -> np.ndarray:
    """The values of each member of the enclosing `vmap` calls, along a new first axis."""
    if is_traced() or not readable(unwrapped(values)):
        raise RuntimeError(USE_A_MODULE)
    rows = mapped_members(values.detach().flatten())
    with outside_transforms():
        return rows.cpu().numpy().reshape(len(rows), *values.shape)


def _weighed_rows(weights: GivenWeights | None, samples: Tensor) -> Tensor | None:
    """Which rows (*batch, n) have weight; None for all."""
    if weights is None:
        return None
    present = weights.values != (-math.inf if weights.are_logs else 0)
    if _members(present).all():
        return None
    if samples.ndim == 2 and present.ndim > 1:
        present = present.flatten(0, -2).any(0)
    return present.to(samples.device)


def _require_whole(codes: np.ndarray, feature: str) -> None:
    exact = 2 ** (np.finfo(codes.dtype).nmant + 1)
    if not (valid := (codes == codes.round()) & (abs(codes) < exact)).all():
        place = tuple(np.argwhere(~valid)[0])
        raise ValueError(
            f"samples holds {codes[place]} in row {place[-1]} of {feature}, which is categorical. "
            f"Its codes must be whole numbers, and in {codes.dtype} smaller than {exact:,}."
        )


def _codes_seen(column: Tensor, present: Tensor | None) -> np.ndarray:
    members = _members(column if present is None else column.where(present, UNSEEN))
    first, *others = (np.setdiff1d(member, [UNSEEN]) for member in members)
    if not all(np.array_equal(first, other) for other in others):
        raise ValueError(
            "Under vmap all members must have the same categories in rows of positive weight. "
            "Pass them as one batch, which has the categories of all, or call them one by one."
        )
    return first


def _catalogued(data: Data, listed: list[int], weights: GivenWeights | None) -> Data:
    samples = data.samples
    codings: list[Any] = list(data.codings or [None] * samples.shape[-1])
    read = [k for k in categorical_features(data.codings) if not codings[k].is_declared]
    bare = [k for k in listed if codings[k] is None]
    present = _weighed_rows(weights, samples) if read or bare else None
    for k in bare:
        _require_whole(_members(samples[..., k]), feature_name(k, data.columns))
        codings[k] = Coding(tuple(_codes_seen(samples[..., k], present).astype(int).tolist()))
    data = replace(data, codings=tuple(codings))
    if present is None:
        return data
    for k in read:
        seen = codings[k].decode(_codes_seen(samples[..., k], present))
        codings[k] = Coding.of(seen.tolist())
    return recoded(data, tuple(codings))


def catalogued(data: Data, listed: list[int], weights: GivenWeights | None) -> Data:
    """With the categories that a dtype declares or that a row of positive weight holds."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_catalogued, reason=USE_A_MODULE)(data, listed, weights)
    return _catalogued(data, listed, weights)


def recoded(data: Data, codings: Codings | None) -> Data:
    """The same rows under other codings. A label that these lack becomes no category."""
    samples = data.samples
    for k in data.categorical:
        old, new = (x[k] for x in (data.codings, codings) if x is not None)
        assert old is not None and new is not None
        if old != new and not np.array_equal(new.encode(old.labels), old.codes):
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


def uncorrelated(bandwidth: Bandwidth, categorical: list[int]) -> Bandwidth:
    """The bandwidth, once it is known to tie no categorical feature to another."""
    if not (bandwidth.is_matrix and categorical):
        return bandwidth
    factor = bandwidth.factor
    places = torch.arange(factor.shape[-1], device=factor.device)
    coded = torch.stack([places == k for k in categorical]).any(0)
    ties = (coded[:, None] | coded) & (places[:, None] != places)
    rule = (
        "it must be zero: categories have no direction, so a categorical feature cannot be "
        "correlated with another"
    )
    checked = require(factor, ~ties | (factor == 0), "bandwidth", rule)
    if checked is factor:
        return bandwidth
    poisoned = factor + (checked * 0).sum((-2, -1), keepdim=True)  # as only a part of it is read
    return Bandwidth.unchecked(poisoned, True, bandwidth.per_sample)
