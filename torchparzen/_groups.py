"""Leave-one-out, K-fold and grouped scoring: a row is scored from outside its group."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from torchparzen._data import Data
from torchparzen._engine.context import readable
from torchparzen._inputs import ArrayLike, as_labels, require, widest_float

_NOTHING = -1e30  # a log weight of nothing that, unlike -inf, has finite gradients


def row_labels(data: Data, groups: ArrayLike | None) -> Tensor:
    """Labels (*batch, n) from `groups`, or a label of its own for each row."""
    n, device = data.samples.shape[-2], data.samples.device
    if groups is not None:
        return as_labels(groups, n, device)
    start, count = data.shards.count(n, device)
    if count < 2:
        raise ValueError("samples has one row, but leaving a row out takes at least two.")
    return torch.arange(start, start + n, device=device)


def _log_total(data: Data) -> Tensor | float:
    if data.log_weights is None:
        return math.log(data.count)
    weights = (
        data.log_weights.exp() if data.dormant is None else data.log_weights.exp() + data.dormant
    )
    return data.shards.spread(data.shards.total(weights.sum(-1, keepdim=True))).log()


def _sum_outside(wanted: Tensor, log_weights: Tensor, labels: Tensor) -> Tensor:
    """For each wanted label, the log of the weight that has another label.

    It is summed from both ends of the labels' order. Subtracting a group from the total
    would cancel when that group holds nearly all the weight.
    """
    log_weights, labels = torch.broadcast_tensors(log_weights, labels)
    labels, order = labels.contiguous().sort(-1)
    wanted = wanted.expand(*labels.shape[:-1], wanted.shape[-1]).contiguous()
    ordered = log_weights.gather(-1, order).clamp_min(_NOTHING)
    before = functional.pad(ordered.logcumsumexp(-1), (1, 0), value=_NOTHING)
    after = functional.pad(ordered.flip(-1).logcumsumexp(-1).flip(-1), (0, 1), value=_NOTHING)
    first, last = (torch.searchsorted(labels, wanted, right=right) for right in (False, True))
    return before.gather(-1, first).logaddexp(after.gather(-1, last))


def _are_distinct(labels: Tensor, data: Data) -> bool:
    """A quick test, which may miss, for the labels of leave-one-out."""
    if data.shards.size > 1 or not labels.is_cpu or not readable(labels):
        return False
    return labels.shape[-1] > 1 and bool((labels[..., 1:] > labels[..., :-1]).all())


def log_weight_outside(data: Data, labels: Tensor | None, may_sync: bool) -> Tensor | float:
    """The log of the weight that scores each row: all of it if there are no labels."""
    if labels is None:
        return _log_total(data)
    samples, shards = data.samples, data.shards
    n, wide = samples.shape[-2], widest_float(samples.device)
    if data.log_weights is None and _are_distinct(labels, data):
        return math.log(n - 1)

    logs = samples.new_zeros(n) if data.log_weights is None else data.log_weights
    outside = shards.log_sum(_sum_outside, [labels], [logs.to(wide), labels])
    outside = outside.where(~(outside < _NOTHING / 2), math.nan)
    if may_sync or samples.is_cpu:
        alone = shards.largest(outside.isnan().to(wide))
        rule = "it must be zero: give weight to at least two groups"
        require(alone, alone != 1, "The number of groups that hold all the weight", rule)
    if data.dormant is not None:
        woken = shards.log_sum(_sum_outside, [labels], [data.dormant.to(wide), labels]).exp()
        outside = outside + (woken - woken.detach()) / outside.detach().exp()
    return outside.to(samples.dtype)
