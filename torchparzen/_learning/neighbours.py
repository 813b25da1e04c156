"""What each sample's near neighbours say of the density around it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._engine import kth_nearest
from torchparzen._estimate.shards import Shards

MOST_NEIGHBOURS = 32  # to look farther than this, the candidates are thinned instead
MOST_RANKS = 8  # neighbours whose distances stand for those of all the nearer ones


class Candidates(NamedTuple):
    """The rows among which neighbours are sought. Every process holds the same."""

    points: Tensor
    folds: Tensor
    ranks: list[int]

    @classmethod
    def of(cls, points: Tensor, folds: Tensor, shards: Shards) -> "Candidates":
        """So that the ranks span the nearest √n / 2 of all the rows."""
        first, n = shards.count(len(points), points.device)
        k = max(3, round(math.sqrt(n) / 2))
        if k > MOST_NEIGHBOURS:
            # The golden ratio takes rows evenly, and falls in with no period of theirs.
            places = torch.arange(first, first + len(points), dtype=torch.float64, device="cpu")
            keep = ((places * (math.sqrt(5) - 1) / 2).frac() < MOST_NEIGHBOURS / k).to(folds.device)
            points, folds, k = points[keep], folds[keep], MOST_NEIGHBOURS
        k = min(k, n - 1)
        count = min(k, MOST_RANKS if n < 2000 else MOST_RANKS // 2)
        # A sample's nearest candidate is itself, so the ranks start from two.
        ranks = [2 + int((index + 0.5) * k / count) for index in range(count)]
        points, folds = (torch.cat(list(shards.each(x))) for x in (points, folds))
        return cls(points, folds, ranks)

    def near(self, queries: Tensor, tril: Tensor) -> tuple[Tensor, Tensor]:
        """Each query's neighbours (ranks, m) under this bandwidth, and their mean distance."""
        queries, points = (
            torch.linalg.solve_triangular(tril.T, x.to(tril), upper=True, left=False).to(x)
            for x in (queries, self.points)
        )
        queries, points = queries.contiguous(), points.contiguous()
        if len(queries):
            found = torch.stack([kth_nearest(queries, points, rank) for rank in self.ranks])
        else:
            found = self.folds.new_zeros(len(self.ranks), 0)
        total = sum(torch.linalg.vector_norm(points[index] - queries, dim=1) for index in found)
        return found, (total / len(found)).to(tril).clamp(1e-6, 1e30)
