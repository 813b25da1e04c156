"""Fit a bandwidth to labels or targets whose rows are divided among processes.

Such a fit draws a limited number of rows in any case, so every process can hold them.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.shards import Shards
from torchparzen._learning.supervised import rescaled
from torchparzen._learning.thinning import MOST_SAMPLES, priority_sample
from torchparzen._tensors import widest_float


def _log_class_weights(logs: Tensor, places: Tensor, classes: int, shards: Shards) -> Tensor:
    """For each row, the log of its class's weight in all the shards."""
    totals = shards.total(logs.new_zeros(classes).index_add(0, places, logs.exp()))
    return totals.clamp_min(torch.finfo(logs.dtype).tiny).log()[places]


def learned_from_all(
    setup: Setup, outcomes: Tensor, fit: Callable[[Setup, Tensor], Bandwidth], classes: int = 0
) -> Bandwidth:
    """What `fit` gives for all shards' rows and their `outcomes` (n, ...), or for a draw of them.

    If the outcomes are places among so many `classes`, the draw keeps the rare ones. As in one
    process, it also keeps the heavy rows.
    """
    data, shards = setup.data, setup.data.shards
    logs, device = data.log_weights, data.samples.device
    rows = torch.arange(len(data.samples), device=device)
    if logs is not None:
        rows = rows[logs.isfinite()]
        logs = logs.detach()[rows]
    share = min(1.0, MOST_SAMPLES / shards.count(len(rows), device)[1])
    if share < 1:
        wide = widest_float(device)
        logs = importance = torch.zeros_like(rows, dtype=wide) if logs is None else logs.to(wide)
        if classes:
            importance = logs - _log_class_weights(logs, outcomes[rows], classes, shards)
        drawn, log_chance = priority_sample(importance, MOST_SAMPLES, shards)
        rows, logs = rows[drawn], (logs - log_chance)[drawn]

    def gathered(values: Tensor) -> Tensor:
        return torch.cat(list(shards.each(values.detach())))

    whole = replace(data, divided=None).with_rows(
        gathered(data.samples[rows]), None if logs is None else gathered(logs)
    )
    found = rescaled(fit(replace(setup, data=whole), gathered(outcomes[rows])), share, whole)
    # Processes with other numbers of threads may round otherwise.
    return Bandwidth.unchecked(shards.stacked(found.factor)[0], found.is_matrix)
