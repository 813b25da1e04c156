"""Score samples from the other groups, without visiting every pair.

The engine's lattice takes linear time, but cannot skip a query's group. So the groups are dealt
into two halves. Each half is scored from the other with nothing to skip, and then from itself in
the same way, until the pairs that remain are few.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchparzen._estimate.estimate import Estimate
from torchparzen._estimate.groups import log_weight_outside
from torchparzen._kernels import GAUSSIAN
from torchparzen._learning.likelihood import LATTICE_FEATURES

FEW_PAIRS = 2**25  # up to which visiting them all costs less than halving again


def _log_sums(estimate: Estimate, x: Tensor, rows: Tensor, labels: Tensor | None = None) -> Tensor:
    """The log of the weighted kernels of the samples `rows`, summed at `x`.

    The `labels` are those of the queries and then of these samples. A query skips its own group.
    """
    data = estimate.data
    logs = None if data.log_weights is None else data.log_weights[rows]
    part = replace(
        estimate,
        data=data.with_rows(data.samples[rows], logs),
        bandwidth=estimate.bandwidth.of_rows(rows),
    )
    log_weight = math.log(len(rows)) if logs is None else logs.logsumexp(0)
    if labels is None:
        return part.log_density(x) + log_weight
    return part.outside(x, (labels[: len(x)], labels[len(x) :])) + log_weight


def _by_halves(estimate: Estimate, x: Tensor, own: Tensor, rows: Tensor, groups: Tensor) -> Tensor:
    """`_log_sums` for queries in the groups `own`. `groups` are those of all the samples."""
    labels = groups[rows]
    lowest, highest = labels.aminmax()
    if lowest == highest:  # the queries' own group
        return x.new_full((len(x),), -math.inf)
    if len(x) * len(rows) <= FEW_PAIRS:
        return _log_sums(estimate, x, rows, torch.cat([own, labels]))
    middle, sums = labels.median().minimum(highest - 1), x.new_empty(len(x))
    for side in (True, False):
        is_asked, is_inside = (own <= middle) == side, (labels <= middle) == side
        if is_asked.any():
            across = _log_sums(estimate, x[is_asked], rows[~is_inside])
            within = _by_halves(estimate, x[is_asked], own[is_asked], rows[is_inside], groups)
            sums[is_asked] = across.logaddexp(within)
    return sums


def from_other_groups(estimate: Estimate, rows: np.ndarray, labels: np.ndarray) -> Tensor:
    """The log density of the samples `rows`, each from the samples whose label is not its own.

    Those samples have weight.
    """
    data = estimate.data
    distinct, places = np.unique(labels, return_inverse=True)
    # Shuffled, so that groups listed in order of place do not give halves that lie apart.
    shuffled = np.random.default_rng(0).permutation(len(distinct))[places]
    chosen, groups = (torch.as_tensor(x, device=data.samples.device) for x in (rows, shuffled))
    x = data.samples[chosen]
    has_lattice = estimate.kernel is GAUSSIAN and len(data.continuous) <= LATTICE_FEATURES
    if not has_lattice or len(rows) * data.count <= FEW_PAIRS:
        return estimate.leave_out_at(x, chosen, groups)
    # What a module remembers of its samples does not hold for a part of them.
    settings = replace(estimate.settings, may_sync=True, memo=None, plans=None)
    present = torch.arange(data.count, device=x.device)
    present = present if data.log_weights is None else present[data.log_weights > -math.inf]
    log_weights = torch.as_tensor(log_weight_outside(data, groups, False, True), device=x.device)
    sums = _by_halves(replace(estimate, settings=settings), x, groups[chosen], present, groups)
    return sums - log_weights[chosen]
