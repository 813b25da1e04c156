"""Which training rows must be left out together, for one to be scored as a new row would be."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchparzen._engine import kth_nearest
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._learning.copies import NOTICEABLE_COPIES
from torchparzen._learning.problem import pose
from torchparzen._learning.screening import screen
from torchparzen._learning.series import LEAST_ROWS

# In bandwidths. A pipeline's `fit_transform` and `transform` may round a row differently.
SAME_ROW, SAME_COPY = 1e-5, 1e-8
FARTHEST = 1e15  # whose square float32 can hold


class DistinctRows(NamedTuple):
    """The distinct training rows that have weight, and a way to recognise them."""

    points: Tensor  # less the centre, in units
    centre: Tensor
    unit: Tensor

    @classmethod
    def of(
        cls, points: Tensor, estimate: Estimate, weights: np.ndarray
    ) -> tuple[DistinctRows, np.ndarray]:
        """Also each row's place among them, which is -1 if it has no weight."""
        present = weights > 0
        points = points[torch.as_tensor(np.flatnonzero(present), device=points.device)]
        centre, extent = points.median(0).values, points.amax(0) - points.amin(0)
        unit = estimate.bandwidth.scale.minimum(extent.where(extent > 0, math.inf))
        unit[estimate.data.categorical] = 1
        points = (points - centre) / unit
        cells = np.round(points.cpu().numpy().astype(float) / SAME_COPY) + 0.0
        _, first, inverse = np.unique(cells, axis=0, return_index=True, return_inverse=True)
        places = np.full(len(weights), -1)
        places[present] = inverse.ravel()
        return cls(points[torch.as_tensor(first, device=points.device)], centre, unit), places

    def places(self, x: Tensor) -> np.ndarray:
        """The place of each row that is one of these, and -1 for the others."""
        x = (x - self.centre) / self.unit
        queries, points = (p.clamp(-FARTHEST, FARTHEST) for p in (x, self.points))
        nearest = kth_nearest(queries, points, 1)
        is_same = (x - self.points[nearest]).abs().amax(1) <= SAME_ROW
        return nearest.where(is_same, -1).cpu().numpy()


class LeftOut(NamedTuple):
    """Rows with equal labels are left out together."""

    rows: np.ndarray  # one for each distinct row, in their order
    labels: np.ndarray  # (n,), to score a query that equals a training row
    # A new row may equal a training row too, and then loses it. To set the threshold for that, a
    # training row loses itself and one more.
    labels_as_new: np.ndarray


def _repeated_share(places: np.ndarray) -> float:
    return 1 - len(np.unique(places)) / len(places)


def _screened(estimate: Estimate, places: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The rows that `learn_bandwidth` would keep, and the groups that it would find among them."""
    present = np.flatnonzero(places >= 0)
    has_few_repeats = _repeated_share(places[present]) < NOTICEABLE_COPIES
    if places.max() == 0 or (has_few_repeats and len(present) < LEAST_ROWS):
        return present, None
    setup = Setup(replace(estimate.data, spherical=False), estimate.kernel, estimate.settings)
    screened = screen(setup, None, None, True, [])
    groups = pose(screened, setup, None, lambda: None, []).likelihood.labels
    return screened.rows.places.cpu().numpy(), None if groups is None else groups.cpu().numpy()


def left_out(
    estimate: Estimate, places: np.ndarray, weights: np.ndarray, groups: np.ndarray | None
) -> LeftOut:
    """`places` says which distinct row each one is, as `DistinctRows.of` does."""
    n, count = len(places), int((places >= 0).sum())
    order = np.lexsort((-weights, places))[n - count :]  # of equal rows, the heaviest first
    starts = np.flatnonzero(np.diff(places[order], prepend=-1))
    first, rank = order[starts], np.full(n, n)
    rank[order] = np.arange(count) - starts[places[order]]

    kept, found = _screened(estimate, places)
    # Either equal rows are the cells of a table, whose counts are the evidence, or they are copies,
    # which must not vouch for each other. A row with over √n copies is a part of the distribution.
    are_cells = _repeated_share(places[kept]) >= NOTICEABLE_COPIES
    most = round(count / len(kept)) if are_cells else math.isqrt(count)
    own = np.arange(n) if groups is None else groups
    if groups is None and found is not None:
        own = np.arange(n) + n
        own[kept] = np.unique(found, return_inverse=True)[1]
        # The rows that were not kept are copies, and go with one that was.
        of_copy = own[first]
        of_copy[places[kept]] = own[kept]
        own = np.where(own < n, own, of_copy[places])

    def labels(copies: int) -> np.ndarray:
        return np.where(rank < min(copies, count - 1), own[first][places], own)

    return LeftOut(first, labels(most), labels(2 * most if are_cells else most + 1))
