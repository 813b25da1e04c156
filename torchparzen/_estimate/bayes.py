"""Bayes' rule, for the function `classify` and for the classifier module."""

import math

from torch import Tensor

from torchparzen._compat import readable
from torchparzen._engine import Totals
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Estimate
from torchparzen._estimate.partition import Partition
from torchparzen._estimate.unseen import from_seen_features
from torchparzen._inputs import ArrayLike, all_finite, as_tensor, require
from torchparzen._tensors import broadcast_batches, converted, widest_float


def read_log_priors(priors: ArrayLike, classes: int, like: Tensor) -> Tensor:
    """From relative priors (*batch, classes). A zero has no gradient."""
    shares = as_tensor(priors, "priors")
    if shares.shape[-1:] != (classes,):
        raise ValueError(
            f"priors has shape {tuple(shares.shape)}, but there are {classes} classes."
        )
    valid = (shares >= 0) & (shares < math.inf) & (shares.sum(-1, keepdim=True) > 0)
    rule = "priors must be finite, not negative and not all zero"
    shares, zero = require(shares, valid, "priors", rule), valid & (shares == 0)
    logs = shares.masked_fill(zero, 1).log().masked_fill(zero, -math.inf).log_softmax(-1)
    return converted(logs, like.dtype, like.device)


def log_class_weights(data: Data, partition: Partition) -> Tensor:
    """The log of each class's weight (*batch, classes), in the units of the estimate's sums."""
    samples, (places, classes) = data.samples, partition
    if data.weights is None:
        return data.shards.total(partition.totals(places.new_ones(places.shape))).to(samples).log()

    def of_shard(_: Tensor, logs: Tensor, places: Tensor) -> Tensor:
        return Partition(places, classes).log_totals(logs)[None]

    def summed(logs: Tensor) -> Totals:
        shard = [logs.to(widest_float(logs.device)), places]
        return Totals(data.shards.log_sum(of_shard, [logs.new_zeros(1)], shard, (classes,))[0])

    totals = summed(data.weights.logs)
    if data.weights.dormant is not None:
        totals = data.weights.add_dormant(totals, summed)
    return totals.log_sum.to(samples.dtype)


def normalised(joint: Tensor, log_priors: Tensor) -> Tensor:
    """Log posteriors from log joints (..., classes). Where all are -inf they are the priors."""
    unreached = (joint == -math.inf).all(-1, keepdim=True)
    return joint.where(~unreached, log_priors).log_softmax(-1)


def log_posteriors(
    estimate: Estimate, partition: Partition, log_priors: Tensor | None, x: Tensor
) -> Tensor:
    """Of shape (*batch, m, classes), by the shape rules of `log_density` for any queries x."""
    batch = broadcast_batches(
        samples=estimate.batch_shape,
        labels=partition.places.shape[:-1],
        priors=() if log_priors is None else log_priors.shape[:-1],
    )
    if x.ndim != 2 and not (batch and x.ndim > 2):
        found = log_posteriors(estimate, partition, log_priors, x.reshape(-1, x.shape[-1]))
        return found.reshape(*batch, *x.shape[:-1], partition.classes)
    broadcast_batches(samples=batch, x=x.shape[:-2])
    estimate = estimate.to(x.dtype)
    joint = from_seen_features(
        lambda part, x: part.class_sums(partition, x).movedim(0, -1), estimate, x
    )
    may_look = joint.is_cpu and estimate.data.divided is None and readable(joint)
    if log_priors is None and may_look and all_finite(joint):
        # The sums hold the classes' weights already, so only an unreached query needs them.
        return joint.log_softmax(-1)
    logs = log_class_weights(estimate.data, partition)[..., None, :]
    if log_priors is None:
        return normalised(joint, logs)
    absent = logs == -math.inf
    log_priors = log_priors[..., None, :].to(joint).where(~absent, -math.inf)
    best = log_priors.amax(-1)
    rule = "priors must be positive for some class that has samples"
    require(best, best != -math.inf, "The largest log prior", rule)
    return normalised(joint + (log_priors - logs.masked_fill(absent, 0)), log_priors)
