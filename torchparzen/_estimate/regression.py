"""Nadaraya and Watson's regression: the mean of the targets under the kernels at a query."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchparzen._compat import readable
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Estimate
from torchparzen._estimate.targets import Targets
from torchparzen._inputs import ArrayLike
from torchparzen._tensors import broadcast_batches


def overall_mean(data: Data, values: Tensor) -> Tensor:
    """Of values (*batch, n, t) under the samples' weights, as (*batch, 1, t)."""
    shares, shards = data.shares(), data.shards
    parts = values / data.count if shares is None else shares.to(values)[..., None] * values
    return shards.spread(shards.total(parts.sum(-2, keepdim=True)))


def _unranked(data: Data, x: Tensor) -> Tensor | None:
    """Which values of the queries are labels that an ordered feature lacks; None if none are."""
    is_ordered = [coding is not None and coding.is_ordered for coding in data.codings or ()]
    if not any(is_ordered) or not readable(x):
        return None
    unranked = (x == math.inf) & torch.tensor(is_ordered, device=x.device)
    return unranked if data.shards.total(unranked.sum()) else None


def predict(estimate: Estimate, values: Tensor, x: Tensor) -> Tensor:
    """At any queries (*batch, m, d), as (*batch, m, t).

    A label that the samples lack counts for nothing. Where no sample is in reach, the answer is
    that of no feature at all: the overall mean.
    """
    estimate = replace(estimate, ignores_unseen=True)
    means = estimate.local_mean(values, x, elsewhere=overall_mean(estimate.data, values))
    if (unranked := _unranked(estimate.data, x)) is None:
        return means
    # All shards take part in every sum, so each goes through the patterns of all.
    patterns = unranked.flatten(0, -2).cpu().unique(dim=0).to(x.device)
    for lacking in torch.cat(list(estimate.data.shards.each(patterns))).cpu().unique(dim=0):
        if lacking.any() and (kept := (~lacking).nonzero()[:, 0].tolist()):
            is_alike = (unranked == lacking.to(x.device)).all(-1, keepdim=True)
            rows = is_alike[None, ..., 0].flatten(0, -2).any(0).nonzero()[:, 0]
            found = predict(estimate.select(kept), values, x[..., rows, :][..., kept])
            found = found.where(is_alike[..., rows, :], means[..., rows, :])
            means = means.index_copy(-2, rows, found)
    return means


def regress_at(estimate: Estimate, targets: Targets, x: ArrayLike) -> Tensor:
    """At queries as users give them, by the shape rules of `regress`."""
    points = estimate.data.accept(x, "x", estimate.settings.may_sync)
    return regress_at_points(estimate, targets, points)


def regress_at_points(estimate: Estimate, targets: Targets, points: Tensor) -> Tensor:
    """The same at queries (..., d) that the data have accepted."""
    estimate, values = estimate.to(points.dtype), targets.values.to(points.dtype)
    batch = broadcast_batches(samples=estimate.batch_shape, targets=values.shape[:-2])
    if points.ndim == 2 or (batch and points.ndim > 2):
        broadcast_batches(samples=batch, x=points.shape[:-2])
        means = predict(estimate, values, points)
    else:
        means = predict(estimate, values, points.reshape(-1, points.shape[-1]))
        means = means.reshape(*batch, *points.shape[:-1], values.shape[-1])
    return means[..., 0] if targets.is_single else means
