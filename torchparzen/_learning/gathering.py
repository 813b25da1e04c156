"""Fit a bandwidth to labels or targets whose rows are divided among processes.

Such a fit draws a limited number of rows in any case, so every process can hold them.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.estimate import Setup
from torchparzen._learning.supervised import rescaled
from torchparzen._learning.thinning import MOST_SAMPLES


def learned_from_all(
    setup: Setup, outcomes: Tensor, fit: Callable[[Setup, Tensor], Bandwidth]
) -> Bandwidth:
    """What `fit` gives for all shards' rows and their `outcomes` (n, ...), or for a random part."""
    data, shards = setup.data, setup.data.shards
    logs, device = data.log_weights, data.samples.device
    rows = torch.arange(len(data.samples), device=device)
    rows = rows if logs is None else rows[logs.isfinite()]
    share = min(1.0, MOST_SAMPLES / shards.count(len(rows), device)[1])
    luck = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
    rows = rows[luck[: round(share * len(rows))].sort().values.to(device)]

    def gathered(values: Tensor) -> Tensor:
        return torch.cat(list(shards.each(values.detach()[rows])))

    whole = replace(data, divided=None).with_rows(
        gathered(data.samples), None if logs is None else gathered(logs)
    )
    found = rescaled(fit(replace(setup, data=whole), gathered(outcomes)), share, whole)
    # Processes with other numbers of threads may round otherwise.
    return Bandwidth.unchecked(shards.stacked(found.factor)[0], found.is_matrix)
