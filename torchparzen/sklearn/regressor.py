"""The Nadaraya-Watson regression as an estimator."""

from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array

from torchparzen._estimate.regression import predict
from torchparzen._frames import read_frame, row_index
from torchparzen._inputs import ArrayLike
from torchparzen.sklearn._base import refuse_masked, refuse_reordered
from torchparzen.sklearn._rows import Rows
from torchparzen.sklearn._windowed import Windowed


def _readable(y: ArrayLike) -> ArrayLike:
    """Polars and Arrow as NumPy, since scikit-learn would read a date or a null as a number."""
    array = None if row_index(y) is not None else read_frame(y, "y")
    return y if array is None else array


class ParzenRegressor(MultiOutputMixin, RegressorMixin, Windowed):
    """Kernel regression, which predicts the mean of the targets of the nearby training rows.

    This is the Nadaraya-Watson estimate of `torchparzen.regress`. By default the bandwidth is
    learned from the targets, so the features need no scaling and useless ones are ignored. A row
    with a category that `fit` did not see is predicted from its other features.

    Parameters
    ----------
    bandwidth : str, float, array of shape (d,) or Bandwidth
        "learn" minimises the squared error of each row as predicted from the others. A rule looks
        at the features alone.
    structure : {"auto", "scalar", "diagonal", "full", "covariance"}, optional
        The form of a bandwidth that is learned or given by a rule. See
        `torchparzen.learn_bandwidth`.
    kernel, bounds, periodic, categorical
        As in `torchparzen.log_density`.
    metric : {"euclidean", "haversine"}
        With "haversine", rows are (latitude, longitude) in radians.
    device : str or torch.device, optional
        Where to compute. The default is the CPU.

    Attributes
    ----------
    bandwidth_ : ndarray of shape (d,)
        The length along each feature.
    density_ : torchparzen.nn.ParzenDensity
        The module that holds the training rows. Its ``bandwidth`` is the whole bandwidth, which
        "learn" may make a matrix.

    Examples
    --------
    >>> ParzenRegressor(1.0).fit([[0], [1]], [10, 20]).predict([[0.5]])
    array([15.])
    """

    adaptive = None  # a fit to targets has no per-sample factors

    def __init__(
        self,
        bandwidth: Any = "learn",
        *,
        kernel: str = "gaussian",
        structure: str | None = None,
        bounds: Any = None,
        periodic: Any = False,
        categorical: Any = None,
        metric: str = "euclidean",
        device: Any = None,
    ) -> None:
        self.bandwidth = bandwidth
        self.kernel = kernel
        self.structure = structure
        self.bounds = bounds
        self.periodic = periodic
        self.categorical = categorical
        self.metric = metric
        self.device = device

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Keep a copy of the rows, and choose the bandwidth if none was given.

        Parameters
        ----------
        X : array or frame of shape (n, d)
            The training rows.
        y : array of shape (n,) or (n, t)
            Each row's target, or its t targets.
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
        return self._fit_anew(X, _readable(y), sample_weight, groups)

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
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
        y : array of shape (n,) or (n, t)
            Each row's target, or its t targets.
        sample_weight : array of shape (n,), optional
            The rows' weights, on the same scale in every call. The default is one.
        groups : array of shape (n,), optional
            As in `fit`. Give them in every call, or in none.

        Returns
        -------
        self
            The estimator.
        """
        return self._add(X, _readable(y), sample_weight, groups)

    def _read(self, X: ArrayLike, y: Any, weights: Any, groups: Any, is_part: bool) -> Rows:
        rows = super()._read(X, y, weights, groups, is_part)
        return rows._replace(
            y=check_array(rows.y, dtype=np.float64, ensure_2d=False, input_name="y")
        )

    def _fit(self, rows: Rows) -> None:
        self._targets = self._tensor(rows.y, "y")
        bandwidth = self._learned_or_given(rows, targets=self._targets)
        self._keep_density(self._density(rows, bandwidth))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the targets of each row.

        Parameters
        ----------
        X : array or frame of shape (m, d)
            Rows with the same columns as the training rows.

        Returns
        -------
        ndarray of shape (m,) or (m, t)
            With as many axes as the training targets had.
        """
        queries, targets = self._queries(X), self._targets
        means = predict(self.density_._estimate(), targets.reshape(len(targets), -1), queries)
        return means.reshape(-1, *targets.shape[1:]).cpu().numpy()

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Give the coefficient of determination, R², of `predict`.

        Parameters
        ----------
        X : array or frame of shape (m, d)
            Rows with the same columns as the training rows.
        y : array of shape (m,) or (m, t)
            The true targets.
        sample_weight : array of shape (m,), optional
            How much each row counts.

        Returns
        -------
        float
            The mean over the targets. One is perfect, and zero is no better than a constant.
        """
        refuse_masked(y=y, sample_weight=sample_weight)
        refuse_reordered(X, y=y, sample_weight=sample_weight)
        return super().score(X, _readable(y), sample_weight)
