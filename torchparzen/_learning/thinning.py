"""Draw some of the rows, where a fit to labels or targets cannot afford them all."""

import torch
from torch import Tensor

from torchparzen._estimate.shards import WHOLE, Shards

MOST_SAMPLES = 20_000  # from which a shared bandwidth is learned; more are thinned at random
# So many rows are scored that a pass has about PASS_WORK pairs times features.
LEAST_SCORED, MOST_SCORED = 1500, 5000
PASS_WORK = 10**9


def affordable_rows(samples: Tensor) -> int:
    """How many rows to score from these samples."""
    return min(max(PASS_WORK // samples.numel(), LEAST_SCORED), MOST_SCORED)


def priority_sample(
    log_importance: Tensor, most: int, shards: Shards = WHOLE
) -> tuple[Tensor, Tensor]:
    """Draw `most` rows from all the shards together, which must hold more than that.

    It gives the indices of this shard's drawn rows, in order, and the log of each of its rows'
    chance to be drawn. Dividing the weights by those chances keeps every weighted sum unbiased.
    """
    generator = torch.Generator().manual_seed(most + shards.rank)
    luck = torch.rand(len(log_importance), generator=generator, dtype=torch.float32, device="cpu")
    priorities = log_importance - (-luck.to(log_importance)).log1p()
    highest, rows = priorities.topk(min(most + 1, len(priorities)))
    of_all, places = torch.cat(list(shards.each(highest))).topk(most + 1)
    first = shards.count(len(rows), rows.device)[0]
    places = places[:-1] - first
    drawn = rows[places[(places >= 0) & (places < len(rows))]]
    return drawn.sort().values, (log_importance - of_all[-1]).clamp_max(0)
