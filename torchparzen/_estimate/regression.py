"""Nadaraya and Watson's regression: the mean of the targets under the kernels at a query."""

from torch import Tensor

from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Estimate
from torchparzen._estimate.targets import Targets
from torchparzen._estimate.unseen import from_seen_features
from torchparzen._inputs import ArrayLike
from torchparzen._tensors import broadcast_batches


def overall_mean(data: Data, values: Tensor) -> Tensor:
    """Of values (*batch, n, t) under the samples' weights, as (*batch, 1, t)."""
    shares, shards = data.shares(), data.shards
    parts = values / data.count if shares is None else shares.to(values)[..., None] * values
    return shards.spread(shards.total(parts.sum(-2, keepdim=True)))


def predict(estimate: Estimate, values: Tensor, x: Tensor) -> Tensor:
    """At any queries (*batch, m, d), as (*batch, m, t).

    A label that the samples lack counts for nothing. Where no sample is in reach, the answer is
    that of no feature at all: the overall mean.
    """
    elsewhere = overall_mean(estimate.data, values)
    return from_seen_features(
        lambda part, x: part.local_mean(values, x, None, elsewhere), estimate, x
    )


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
