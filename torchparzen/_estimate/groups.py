"""Leave-one-out, K-fold and grouped scoring: a row is scored from outside its group."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from torchparzen._engine import Totals
from torchparzen._estimate.data import Data
from torchparzen._inputs import ArrayLike, as_labels, require
from torchparzen._matching import by_row
from torchparzen._process import interruptibly, search_sorted
from torchparzen._tensors import widest_float

_NOTHING = -1e30  # a log weight of nothing that, unlike -inf, has finite gradients


def row_labels(data: Data, groups: ArrayLike | None) -> Tensor:
    """Labels (*batch, n) from `groups`, or a label of its own for each row."""
    n, device = data.samples.shape[-2], data.samples.device
    if groups is not None:
        return as_labels(by_row(groups, data.index, "groups"), n, device)
    start, count = data.shards.count(n, device)
    if count < 2:
        raise ValueError("samples has one row, but leaving a row out takes at least two.")
    return torch.arange(start, start + n, device=device)


def group_weights(wanted: Tensor, weights: Tensor, labels: Tensor) -> Tensor:
    """For each wanted label, the sum of the weights that have it."""
    labels, order = interruptibly(torch.sort, labels.contiguous())
    wanted = wanted.expand(*labels.shape[:-1], wanted.shape[-1]).contiguous()
    before = functional.pad(weights.gather(-1, order).cumsum(-1), (1, 0))
    first, last = (search_sorted(labels, wanted, right=right) for right in (False, True))
    return before.gather(-1, last) - before.gather(-1, first)


def _sum_outside(wanted: Tensor | None, log_weights: Tensor, labels: Tensor) -> Tensor:
    """For each wanted label, the log of the weight that has another label.

    With `wanted` None, it is for each row, and each row has a label of its own.
    """
    log_weights, labels = torch.broadcast_tensors(log_weights.clamp_min(_NOTHING), labels)
    top, place = log_weights.detach().max(-1, keepdim=True)
    weights = (log_weights - top).exp()
    inside = weights if wanted is None else group_weights(wanted, weights, labels)
    # The total less a group cancels only for the group of the heaviest row.
    heavy = labels.gather(-1, place)
    is_heavy = (labels if wanted is None else wanted) == heavy
    beside_heavy = log_weights.masked_fill(labels == heavy, _NOTHING).logsumexp(-1, keepdim=True)
    others = (weights.sum(-1, keepdim=True) - inside).masked_fill(is_heavy, 1)
    return beside_heavy.where(is_heavy, others.log() + top)


def log_weight_outside(
    data: Data, labels: Tensor, distinct: bool, may_sync: bool
) -> Tensor | float:
    """The log of the weight that scores each row. `distinct` says that no two labels are equal."""
    if distinct and data.log_weights is None:
        return math.log(data.count - 1)
    samples, shards, wide = data.samples, data.shards, widest_float(data.samples.device)
    wanted = [None if distinct and shards.size == 1 else labels]

    def outside(logs: Tensor) -> Tensor:
        return shards.log_sum(_sum_outside, wanted, [logs.to(wide), labels])

    result = outside(
        samples.new_zeros(samples.shape[-2]) if data.log_weights is None else data.log_weights
    )
    result = result.where(~(result < _NOTHING / 2), math.nan)
    if may_sync or samples.is_cpu:
        alone = shards.largest(result.isnan().to(wide))
        rule = "it must be zero: give weight to at least two groups"
        require(alone, alone != 1, "The number of groups that hold all the weight", rule)
    if data.weights is not None and data.weights.dormant is not None:
        result = data.weights.add_dormant(
            Totals(result, None), lambda x: Totals(outside(x), None)
        ).log_sum
    return result.to(samples.dtype)
