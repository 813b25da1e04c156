"""Categorical features, whose kernel multiplies that of the continuous ones.

Under a length h, a sample's own category weighs 1 and each other one exp(-1 / (2 h²)), normalised
over the categories. This is Aitchison and Aitken's kernel. Per-sample factors do not stretch it,
and of a bandwidth matrix it reads only the diagonal.
"""

from typing import Any

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._codings import Coding
from torchparzen._engine import Pairs
from torchparzen._estimate.data import Data
from torchparzen._tensors import constants

SHORTEST = 1e-15  # a length whose penalty float32 can still hold


def _taken(tensor: Tensor, features: list[int]) -> Tensor:
    """Along the last axis. Indexing by a list is slow, and would copy it to a GPU."""
    ends = [0, *(k for k in range(1, len(features)) if features[k] != features[k - 1] + 1)]
    runs = [
        tensor.narrow(-1, features[start] if features else 0, stop - start)
        for start, stop in zip(ends, [*ends[1:], len(features)], strict=True)
    ]
    return runs[0] if len(runs) == 1 else torch.cat(runs, -1)


def continuous_part(data: Data, bandwidth: Bandwidth) -> Bandwidth:
    """The bandwidth of the features that are not categorical, of which there may be none."""
    if not data.categorical:
        return bandwidth
    kept = data.continuous
    is_matrix, factor = bandwidth.is_matrix and bool(kept), bandwidth.factor
    factor = (
        _taken(_taken(factor, kept).mT, kept).mT if is_matrix else _taken(_lengths(bandwidth), kept)
    )
    return Bandwidth.unchecked(factor, is_matrix, bandwidth.per_sample if kept else None)


def of_features(data: Data, bandwidth: Bandwidth, features: list[int]) -> Bandwidth:
    """The bandwidth of some features. A matrix joins a categorical one to no other."""
    if not bandwidth.is_matrix or not data.categorical:
        return bandwidth.of_features(features)
    lengths, numbers = _lengths(bandwidth)[..., features], data.continuous
    places = [place for place, k in enumerate(features) if k in numbers]
    if not places:
        return Bandwidth.unchecked(lengths, False, bandwidth.per_sample)
    kept = [numbers.index(features[place]) for place in places]
    factor, rows = lengths.diag_embed(), [[place] for place in places]
    factor[..., rows, places] = continuous_part(data, bandwidth).of_features(kept).factor
    return Bandwidth.unchecked(factor, True, bandwidth.per_sample)


def _lengths(bandwidth: Bandwidth) -> Tensor:
    factor = bandwidth.factor
    return factor.diagonal(dim1=-2, dim2=-1) if bandwidth.is_matrix else factor


def penalties(data: Data, bandwidth: Bandwidth) -> Tensor:
    """The nats (*batch, f) by which another category weighs less than a sample's own."""
    return _taken(_lengths(bandwidth), data.categorical).clamp_min(SHORTEST).pow(-2) / 2


def log_masses(data: Data, bandwidth: Bandwidth) -> Tensor:
    """For each categorical feature, the log of its categories' total weight, as (*batch, f)."""
    nats = penalties(data, bandwidth)
    others = constants([len(coding.labels) - 1.0 for coding in _codings(data)], nats)
    return (others * (-nats).exp()).log1p()


def _codings(data: Data) -> list[Coding]:
    codings: Any = data.codings
    return [codings[k] for k in data.categorical]


def category_counts(data: Data) -> list[int]:
    return [len(coding.labels) for coding in _codings(data)]


def in_feature_order(data: Data) -> list[int]:
    """Each feature's place among the continuous features followed by the categorical ones."""
    listed = data.continuous + data.categorical
    return sorted(range(len(listed)), key=listed.__getitem__)


def is_category(coding: Coding, values: Tensor) -> Tensor:
    values = values.detach()
    if coding.are_places:
        return values == values.round().clamp(0, len(coding.labels) - 1)
    codes = torch.as_tensor(coding.codes, dtype=values.dtype, device=values.device)
    return values == codes[torch.bucketize(values.contiguous(), codes).clamp_max(len(codes) - 1)]


def are_known(data: Data, x: Tensor) -> Tensor:
    """Whether each of the points (..., d) holds only categories that the data have."""
    features = zip(data.categorical, _codings(data), strict=True)
    first, *others = [is_category(coding, x.select(-1, k)) for k, coding in features]
    for other in others:
        first = first & other
    return first


def unseen_codes(data: Data, x: Tensor) -> Tensor:
    """Which values of the points (..., d) are those of a categorical feature, and no category."""
    codings: Any = data.codings
    coded, known = data.categorical, torch.ones_like(x[..., 0], dtype=torch.bool)
    found = [
        is_category(codings[k], x[..., k]) if k in coded else known for k in range(x.shape[-1])
    ]
    return ~torch.stack(found, -1)


def log_masses_of_unseen(data: Data, bandwidth: Bandwidth, unseen: Tensor) -> Tensor:
    """The sum of the `log_masses` of each point's `unseen_codes`, as (*batch, m)."""
    return (log_masses(data, bandwidth)[..., None, :] * _taken(unseen, data.categorical)).sum(-1)


def with_codes_apart(data: Data, bandwidth: Bandwidth, pairs: Pairs) -> Pairs:
    """The pairs' points hold all the features, and their width is that of the continuous ones."""
    kept, coded, width = data.continuous, data.categorical, pairs.width

    def parts(points: Tensor) -> tuple[Tensor, Tensor]:
        # The engine needs a feature. One that is zero everywhere changes no term.
        numbers = _taken(points, kept) if kept else points[..., :1].nan_to_num() * 0
        return numbers.contiguous(), _taken(points.detach(), coded).contiguous()

    samples, sample_codes = both = parts(pairs.samples)
    queries, query_codes = both if pairs.queries is pairs.samples else parts(pairs.queries)
    return pairs._replace(
        queries=queries,
        samples=samples,
        width=width if kept else width.new_ones(1),
        query_codes=query_codes,
        sample_codes=sample_codes,
        penalties=penalties(data, bandwidth),
    )
