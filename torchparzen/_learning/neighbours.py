"""Each sample's near neighbours, found fold by fold so that any fold can be left out."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._engine import kth_nearest
from torchparzen._estimate.shards import Shards
from torchparzen._process import interruptibly

FOLDS = 4
MOST_NEIGHBOURS = 16  # in a fold; to look farther than this, the candidates are thinned instead
MOST_RANKS = 2  # neighbours in a fold whose distances stand for those of all the nearer ones


def _evenly(places: Tensor, irrational: float) -> Tensor:
    """Numbers that fill [0, 1) evenly, and fall in with no period of the rows."""
    return (places.cpu().double() * irrational).frac()


class Neighbours(NamedTuple):
    offsets: Tensor  # (FOLDS, ranks, m, d), from each query
    distances: Tensor  # (FOLDS, m), the mean in each fold, in bandwidths


class Candidates(NamedTuple):
    """The rows among which neighbours are sought. Every process holds the same `points`."""

    points: list[Tensor]  # of each fold
    ranks: list[int]  # which together span the nearest √n / 2 of all the rows
    folds: Tensor  # (n,), the fold of each of this process's samples
    homes: Tensor  # (n,), the same for samples that are candidates, and -1 for the others

    @classmethod
    def of(cls, points: Tensor, labels: Tensor | None, shards: Shards) -> Candidates:
        """A fold keeps groups together, if that leaves the folds of like sizes."""
        first, n = shards.count(len(points), points.device)
        places = torch.arange(first, first + len(points), device=points.device)
        # Each run of rows is dealt to all the folds, starting from a different one.
        turns = (_evenly(places // FOLDS, (math.sqrt(5) - 1) / 2) * FOLDS).to(places)
        folds = (places + turns) % FOLDS
        if labels is not None:
            sizes = shards.total((labels % FOLDS).bincount(minlength=FOLDS))
            folds = labels % FOLDS if 2 * FOLDS * sizes.min() > max(n, 8 * FOLDS) else folds
        k, homes = max(1, round(math.sqrt(n) / 2 / FOLDS)), folds
        if k > MOST_NEIGHBOURS:
            is_kept = (_evenly(places, math.sqrt(2)) < MOST_NEIGHBOURS / k).to(folds.device)
            k, homes = MOST_NEIGHBOURS, folds.where(is_kept, -1)
        count = min(k, MOST_RANKS)
        ranks = [1 + int((index + 0.5) * k / count) for index in range(count)]
        each = [torch.cat(list(shards.each(points[homes == fold]))) for fold in range(FOLDS)]
        return cls(each, ranks, folds, homes)

    def near(self, queries: Tensor, homes: Tensor, tril: Tensor) -> Neighbours:
        """Neighbours under the bandwidth `tril`. In its home fold a query skips itself."""

        def white(x: Tensor) -> Tensor:
            solved = interruptibly(
                torch.linalg.solve_triangular, tril.T, x.to(tril), upper=True, left=False
            )
            return solved.to(x).contiguous()

        at, offsets, distances = white(queries), [], []
        for fold, points in enumerate(self.points):
            among, found = white(points), homes.new_empty(len(self.ranks), len(queries))
            for skip in (0, 1):
                if len(rows := ((homes == fold) == skip).nonzero()[:, 0]):
                    ranks = [min(rank + skip, len(points)) for rank in self.ranks]
                    found[:, rows] = torch.stack([kth_nearest(at[rows], among, k) for k in ranks])
            offsets.append(points[found] - queries)
            distances.append(torch.linalg.vector_norm(among[found] - at, dim=-1).mean(0))
        return Neighbours(torch.stack(offsets), torch.stack(distances).to(tril).clamp(1e-6, 1e30))
