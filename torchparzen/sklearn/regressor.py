"""The Nadaraya-Watson regression as an estimator."""

from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array

from torchparzen._estimate.regression import predict
from torchparzen._frames import read_frame, row_index
from torchparzen._inputs import ArrayLike
from torchparzen.sklearn._base import as_sklearn_array, refuse_masked, refuse_reordered
from torchparzen.sklearn._rows import Rows
from torchparzen.sklearn._windowed import Windowed


def _readable(y: ArrayLike) -> ArrayLike:
    """Polars and Arrow as NumPy, since scikit-learn would read a date or a null as a number."""
    array = None if row_index(y) is not None else read_frame(y, "y")
    return y if array is None else array


class ParzenRegressor(MultiOutputMixin, RegressorMixin, Windowed):
    """Predicts the kernel-weighted mean of the training targets, as `torchparzen.regress` does.

    By default the bandwidth is learned from the targets. So the features need no scaling, and
    useless ones are ignored. A row with a category that `fit` did not see is predicted from its
    other features.

    Parameters
    ----------
    bandwidth : str, float, array of shape (d,) or Bandwidth
        "learn" minimises the leave-one-out squared error. A rule looks at the features alone.
    kernel, bounds, periodic, categorical
        As in `log_density`.
    structure : str, optional
        As in `learn_bandwidth`. A rule takes one too, as in `select_bandwidth`.
    metric : {"euclidean", "haversine"}
        With "haversine", rows are (latitude, longitude) in radians.
    device : str or torch.device, optional
        Where to compute; the CPU by default.

    Attributes
    ----------
    bandwidth_ : ndarray of shape (d,)
        The length along each feature. `density_.bandwidth` is the whole of it, which "learn" may
        make a matrix.
    density_ : torchparzen.nn.ParzenDensity
        Holds the training rows.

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
        """Keep the rows, and settle the bandwidth. Rows of equal `groups` are left out together."""
        return self._fit_anew(X, _readable(y), sample_weight, groups)

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Add rows. The results are those of one `fit` on all rows so far, made when first used."""
        return self._add(X, _readable(y), sample_weight, groups)

    def _read(self, X: ArrayLike, y: Any, weights: Any, groups: Any, is_part: bool) -> Rows:
        rows = super()._read(X, y, weights, groups, is_part)
        return rows._replace(
            y=check_array(rows.y, dtype=np.float64, ensure_2d=False, input_name="y")
        )

    def _fit(self, rows: Rows) -> None:
        self._targets = self._tensor(rows.y, "y")
        bandwidth = self._learned_or_given(rows, targets=self._targets)
        self.density_ = self._density(rows, bandwidth)
        self._codings = self.density_._estimate().data.codings
        # A place has three lengths, all equal.
        self.bandwidth_ = self.density_.bandwidth.scale.cpu().numpy()[: self.n_features_in_]

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Of shape (m,) or (m, t), as `y` was."""
        queries, targets = self._queries(X), self._targets
        means = predict(self.density_._estimate(), targets.reshape(len(targets), -1), queries)
        return means.reshape(-1, *targets.shape[1:]).cpu().numpy()

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """R², averaged over the targets."""
        refuse_masked(y=y, sample_weight=sample_weight)
        refuse_reordered(X, y=y, sample_weight=sample_weight)
        return super().score(X, _readable(y), as_sklearn_array(sample_weight, "sample_weight"))
