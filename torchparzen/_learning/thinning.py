"""Draw some of the rows, where a fit to labels or targets cannot afford them all."""

import torch
from torch import Tensor

MOST_SAMPLES = 20_000  # from which a shared bandwidth is learned; more are thinned at random
# So many rows are scored that a pass has about PASS_WORK pairs times features.
LEAST_SCORED, MOST_SCORED = 1500, 5000
PASS_WORK = 10**9


def affordable_rows(samples: Tensor) -> int:
    """How many rows to score from these samples."""
    return min(max(PASS_WORK // samples.numel(), LEAST_SCORED), MOST_SCORED)


def priority_sample(log_importance: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """So many of the rows, in their order, and the log of every row's chance to be drawn."""
    generator = torch.Generator().manual_seed(most)
    luck = torch.rand(len(log_importance), generator=generator, dtype=torch.float32, device="cpu")
    priority, order = (log_importance - (-luck.to(log_importance)).log1p()).topk(most + 1)
    return order[:-1].sort()[0], (log_importance - priority[-1]).clamp_max(0)
