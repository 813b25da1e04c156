"""The outlier detector: a row is an outlier if the other rows give it a low density."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import OutlierMixin
from torch import Tensor

from torchparzen import nn
from torchparzen._estimate.estimate import Estimate
from torchparzen._inputs import ArrayLike
from torchparzen._learning.supervised import scaled
from torchparzen.sklearn._base import Density
from torchparzen.sklearn._left_out import DistinctRows, LeftOut, left_out
from torchparzen.sklearn._novelty import (
    NO_DENSITY,
    Constants,
    log_chance_of_new,
    scores_left_out,
    scores_of_new,
)
from torchparzen.sklearn._rows import Rows
from torchparzen.sklearn._windowed import Windowed

FOLDS = 10
ROWS_FOR_EACH_PARAMETER = 20  # with more, a bandwidth suits its own rows no better than new ones


def _quantile(scores: np.ndarray, weights: np.ndarray, share: float) -> float:
    """A weighted quantile. It lies between two scores, so rounding moves neither across it."""
    order = np.argsort(scores)
    below = np.cumsum(weights[order]) - weights[order] / 2
    return float(np.interp(share * weights.sum(), below, scores[order]))


class ParzenOutlierDetector(OutlierMixin, Windowed, Density):
    """Flag the rows whose density is low, among the training rows or among new ones.

    A training row is always scored from the other rows, so its score can be compared with a new
    row's. The threshold is the `contamination` quantile of those scores.

    Parameters
    ----------
    contamination : float
        Above 0 and at most 0.5. The share of the training rows to flag. If they are clean, it is
        the rate of false alarms on new rows.
    bandwidth : str, float, array of shape (d,) or Bandwidth
        "learn", a rule's name, or a bandwidth.
    widening : float
        Multiplies the lengths that "learn" finds for the continuous features. Under the most
        likely lengths, a few outliers that lie together hide each other.
    structure : {"auto", "scalar", "diagonal", "full", "covariance"}, optional
        The form of the bandwidth, as in `torchparzen.learn_bandwidth`. The default is a length for
        each feature.
    adaptive : bool, optional
        Whether "learn" widens the windows where rows are sparse.
    kernel, bounds, periodic, categorical
        As in `torchparzen.log_density`.
    metric : {"euclidean", "haversine"}
        With "haversine", rows are (latitude, longitude) in radians.
    device : str or torch.device, optional
        Where to compute. The default is the CPU.

    Attributes
    ----------
    offset_ : float
        The threshold. Rows that score below it are outliers.
    training_scores_ : ndarray of shape (n,)
        What `score_samples` gives the training rows.
    bandwidth_ : ndarray of shape (d,)
        The length along each feature.
    density_ : torchparzen.nn.ParzenDensity
        The module that holds the training rows. Its ``bandwidth`` is the whole bandwidth.

    Examples
    --------
    >>> rows = [[0.0], [0.4], [1.0], [1.1], [1.5], [2.0], [2.2], [2.9], [3.0], [9.0]]
    >>> detector = ParzenOutlierDetector(contamination=0.1)
    >>> detector.fit_predict(rows).tolist()
    [1, 1, 1, 1, 1, 1, 1, 1, 1, -1]
    >>> detector.predict([[1.7], [-20.0]]).tolist()
    [1, -1]
    """

    def __init__(
        self,
        contamination: float = 0.05,
        *,
        bandwidth: Any = "learn",
        widening: float = 2.0,
        kernel: str = "gaussian",
        structure: str | None = None,
        adaptive: bool | None = None,
        bounds: Any = None,
        periodic: Any = False,
        categorical: Any = None,
        metric: str = "euclidean",
        device: Any = None,
    ) -> None:
        self.contamination = contamination
        self.bandwidth = bandwidth
        self.widening = widening
        self.kernel = kernel
        self.structure = structure
        self.adaptive = adaptive
        self.bounds = bounds
        self.periodic = periodic
        self.categorical = categorical
        self.metric = metric
        self.device = device

    def fit(
        self,
        X: ArrayLike,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit the density, and set the threshold below which a row is an outlier.

        Parameters
        ----------
        X : array or frame of shape (n, d)
            The training rows.
        y : None
            Ignored. Pipelines pass it.
        sample_weight : array of shape (n,), optional
            The rows' relative weights. A row of weight zero takes no part.
        groups : array of shape (n,), optional
            A label for each row, such as its subject. A row is then judged only by the rows
            of other groups while fitting.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit_anew(X, sample_weight=sample_weight, groups=groups)

    def partial_fit(
        self,
        X: ArrayLike,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Add training rows to those of earlier calls.

        The results are those of one `fit` on all the rows so far. That fit is made when a result
        is next asked for.

        Parameters
        ----------
        X : array or frame of shape (n, d)
            More training rows, with the same columns as the earlier ones.
        y : None
            Ignored. Pipelines pass it.
        sample_weight : array of shape (n,), optional
            The rows' weights, on the same scale in every call. The default is one.
        groups : array of shape (n,), optional
            As in `fit`. Give them in every call, or in none.

        Returns
        -------
        self
            The estimator.
        """
        return self._add(X, sample_weight=sample_weight, groups=groups)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if not (isinstance(self.contamination, Real) and 0 < self.contamination <= 0.5):
            raise ValueError(
                f"contamination={self.contamination!r} must be a number above 0 and at most 0.5: "
                "the share of the rows to flag."
            )
        if not (isinstance(self.widening, Real) and 0 < self.widening < math.inf):
            raise ValueError(f"widening={self.widening!r} must be a positive number.")

    @property
    def _structure_to_learn(self) -> str:
        return self.structure or ("scalar" if self._has_places else "diagonal")

    def _chosen_density(self, rows: Rows) -> nn.ParzenDensity:
        density = self._density(rows, self._learned_or_given(rows))
        if not self._learns:
            return density
        data = density._estimate().data
        return self._density(rows, scaled(density.bandwidth, self.widening, data))

    def _scorers(
        self, rows: Rows, weights: np.ndarray, out: LeftOut, places: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Estimate]]:
        """Some of the distinct rows, and the estimate that is to score them.

        A matrix or factors suit the rows that they were chosen on better than new rows. If there
        are few rows for so many numbers, each fold is scored with those of the other folds.
        """
        estimate = self.density_._estimate()
        bandwidth, d = estimate.bandwidth, len(estimate.data.continuous)
        groups = np.unique(out.labels[out.rows], return_inverse=True)[1]
        size = min(len(out.rows), weights.sum() ** 2 / (weights**2).sum())
        is_flattering = bandwidth.per_sample is not None or (
            bandwidth.is_matrix and size < ROWS_FOR_EACH_PARAMETER * d * (d + 1) / 2
        )
        if not (is_flattering and isinstance(self.bandwidth, str) and groups.max() >= FOLDS - 1):
            yield np.arange(len(out.rows)), estimate
            return
        folds = groups % FOLDS
        for fold in range(FOLDS):
            others = rows._replace(weights=weights * (folds[places] != fold))
            chosen = self._chosen_density(others)._estimate().bandwidth
            yield np.flatnonzero(folds == fold), replace(estimate, bandwidth=chosen)

    def _fit(self, rows: Rows) -> None:
        weights = np.ones(len(rows.values)) if rows.weights is None else rows.weights
        if (count := np.count_nonzero(weights)) < 2:
            raise ValueError(
                f"X has {count} sample with weight, but a row is scored from the others; give two "
                "or more."
            )
        weights = weights / weights.max()
        self._keep_density(self._chosen_density(rows))
        estimate, points = self.density_._estimate(), self._points(rows.values)

        # A bandwidth that was given says what is near, in a constant feature too.
        is_chosen = isinstance(self.bandwidth, str) and not self._has_places
        features = estimate.data.continuous if is_chosen else []
        self._constants = Constants.of(rows.values[weights > 0], features)
        self._distinct, places = DistinctRows.of(points, estimate, weights)
        out = left_out(estimate, places, weights, self._group_numbers(rows))
        self._distinct_scores, as_new = np.empty((2, len(out.rows)))
        for part, scorer in self._scorers(rows, weights, out, places):
            scores = scores_left_out(scorer, out.rows[part], out.labels)
            self._distinct_scores[part] = scores
            if not np.array_equal(out.labels, out.labels_as_new):
                scores = scores_left_out(scorer, out.rows[part], out.labels_as_new)
            as_new[part] = scores
        present = places >= 0
        self.offset_ = self._threshold(as_new[places[present]], weights[present])
        self.training_scores_ = (
            self._distinct_scores[places] if present.all() else self._scores(points)
        )

    def _threshold(self, scores: np.ndarray, weights: np.ndarray) -> float:
        """The `contamination` quantile, or more if that would pass a row with no density."""
        has_none = scores == NO_DENSITY
        if (share := weights[has_none].sum() / weights.sum()) > self.contamination:
            warnings.warn(
                f"{share:.0%} of the rows have no other row in their window, and all of them are "
                f"flagged, though contamination={self.contamination}. Use a wider bandwidth, or "
                "the Gaussian kernel.",
                stacklevel=2,
            )
        return max(_quantile(scores, weights, self.contamination), NO_DENSITY / 2)

    def _scores(self, x: Tensor) -> np.ndarray:
        places, changes = self._distinct.places(x), self._constants.changes(x)
        scores = self._distinct_scores[places]
        if len(new := np.flatnonzero((places < 0) | (changes > 0))):
            estimate, rows = self.density_._estimate(), x[torch.as_tensor(new, device=x.device)]
            scores[new] = scores_of_new(estimate, rows)
            scores += changes * log_chance_of_new(estimate.data)
        return scores

    def _log_density(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self._scores(x))

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Give the log density of each row. The lower it is, the odder the row.

        A training row is recognised, and scored from the other training rows.

        Parameters
        ----------
        X : array or frame of shape (m, d)
            Rows with the same columns as the training rows.

        Returns
        -------
        ndarray of shape (m,)
            Always finite: a row with no density gets the lowest number of float32.
        """
        return super().score_samples(X)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Give each row's score less the threshold, `offset_`.

        Parameters
        ----------
        X : array or frame of shape (m, d)
            Rows with the same columns as the training rows.

        Returns
        -------
        ndarray of shape (m,)
            Negative for an outlier.
        """
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Say which rows are outliers.

        Parameters
        ----------
        X : array or frame of shape (m, d)
            Rows with the same columns as the training rows.

        Returns
        -------
        ndarray of shape (m,)
            -1 for an outlier, and 1 for any other row.
        """
        return np.where(self.decision_function(X) < 0, -1, 1)
