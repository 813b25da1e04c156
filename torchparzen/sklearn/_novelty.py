"""Log densities that stay finite, and comparable, for a kind of value that no other row has."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchparzen._codings import UNSEEN
from torchparzen._estimate.categories import log_masses, penalties
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Estimate
from torchparzen.sklearn._group_sums import from_other_groups

NO_DENSITY = float(np.finfo(np.float32).min)  # scikit-learn's metrics refuse -inf
UNSEEN_ROWS = 0.5  # a new category is at most as likely as so many rows


def log_chance_of_new(data: Data) -> float:
    """The log of the greatest probability that a category can have if no sample has it."""
    shares = data.shares()
    return math.log(UNSEEN_ROWS * (1 / data.count if shares is None else float(shares @ shares)))


class Constants(NamedTuple):
    """The continuous features that never varied.

    Their lengths are borrowed from other features, in other units, and so say nothing. Any change
    in such a feature counts as a new category does.
    """

    features: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, continuous: list[int]) -> Constants:
        features = np.intersect1d(np.flatnonzero((rows == rows[0]).all(0)), continuous).astype(int)
        return cls(features, rows[0, features])

    def changes(self, x: Tensor) -> np.ndarray:
        """In how many of them each row differs by more than float32's rounding."""
        if not len(self.features):
            return np.zeros(len(x))
        return (~np.isclose(x.cpu().numpy()[:, self.features], self.values, 1e-6, 0)).sum(1)


def _are_new(
    estimate: Estimate, x: Tensor, query_labels: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Whether no sample outside the query's group has its category, as (m, categorical)."""
    data = estimate.data
    if not data.categorical:
        return np.zeros((len(x), 0), dtype=bool)
    samples, queries = (points.cpu().numpy()[:, data.categorical] for points in (data.samples, x))
    if data.log_weights is not None:
        present = (data.log_weights > -math.inf).cpu().numpy()
        samples, labels = samples[present], labels[present]
    found = []
    for codes, wanted in zip(samples.T, queries.T, strict=True):
        known, first, places = np.unique(codes, return_index=True, return_inverse=True)
        is_shared = np.bincount(places, labels != labels[first][places]) > 0
        place = np.searchsorted(known, wanted).clip(max=len(known) - 1)
        is_own = ~is_shared[place] & (labels[first][place] == query_labels)
        found.append((known[place] != wanted) | is_own)
    return np.stack(found, 1)


def _with_unseen(estimate: Estimate, x: Tensor, are_new: np.ndarray) -> tuple[Tensor, Tensor]:
    """The queries with each new category marked as unseen, and the log probability of those.

    That is the kernel's weight for another category, unless it is more than half a row's: a
    feature that tells nothing about the others is smoothed flat, and would find nothing odd.
    """
    data, bandwidth = estimate.data, estimate.bandwidth
    if not data.categorical:
        return x, x.new_zeros(())
    marked = torch.as_tensor(are_new, device=x.device)
    logs = -penalties(data, bandwidth) - log_masses(data, bandwidth)
    x = x.clone()
    x[:, data.categorical] = x[:, data.categorical].masked_fill(marked, UNSEEN)
    return x, (marked * logs.clamp_max(log_chance_of_new(data))).sum(1)


def _finite(scores: Tensor) -> np.ndarray:
    return np.maximum(scores.cpu().numpy().astype(float), NO_DENSITY)


def scores_of_new(estimate: Estimate, x: Tensor) -> np.ndarray:
    """The scores of rows (m, d) that are not among the samples."""
    are_new = _are_new(estimate, x, np.array(-1), np.zeros(estimate.data.count))
    x, logs = _with_unseen(estimate, x, are_new)
    return _finite(replace(estimate, ignores_unseen=True).at(x) + logs)


def scores_left_out(estimate: Estimate, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The scores of the samples `rows`, each from the samples whose label is not its own."""
    data, scores = estimate.data, np.empty(len(rows))
    chosen, groups = (torch.as_tensor(x, device=data.samples.device) for x in (rows, labels))
    are_new = _are_new(estimate, data.samples[chosen], labels[rows], labels)
    has_new = are_new.any(1)
    if has_new.any():
        chosen = torch.as_tensor(rows[has_new], device=chosen.device)
        x, logs = _with_unseen(estimate, data.samples[chosen], are_new[has_new])
        found = replace(estimate, ignores_unseen=True).leave_out_at(x, chosen, groups)
        scores[has_new] = _finite(found + logs)

    # Rows that are left out alone take one pass of the lattice, which serves every sample.
    _, places, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    is_alone = (sizes[places[rows]] == 1) & ~has_new
    is_alone &= is_alone.sum() > data.count / 2
    if is_alone.any():
        scores[is_alone] = _finite(estimate.leave_out())[rows[is_alone]]
    if (is_grouped := ~(has_new | is_alone)).any():
        scores[is_grouped] = _finite(from_other_groups(estimate, rows[is_grouped], labels))
    return scores
