"""Estimators for scikit-learn: NumPy in and out, computed in float64 on `device`."""

import math
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchparzen import nn
from torchparzen._bandwidth import Bandwidth
from torchparzen._extras import needs_extra
from torchparzen._inputs import ArrayLike, as_tensor, widest_float
from torchparzen._knn import knn_log_density
from torchparzen._learning.fit import learn_bandwidth
from torchparzen.nn.classifier import in_class_order

with needs_extra("sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, DensityMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

__all__ = ["KNeighborsDensity", "KernelDensity", "ParzenClassifier"]


class _Estimator(BaseEstimator):
    device: Any

    def _tensor(self, array: ArrayLike, name: str = "X") -> Tensor:
        device = torch.device(self.device or "cpu")
        return as_tensor(array, name).to(device, widest_float(device))

    def _queries(self, X: ArrayLike) -> Tensor:
        check_is_fitted(self)
        return self._tensor(validate_data(self, X, dtype=np.float64, reset=False))

    def _weights(self, sample_weight: ArrayLike | None, X: np.ndarray) -> Tensor | None:
        if sample_weight is None:
            return None
        checked = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        return self._tensor(checked, "sample_weight")

    def _on_device(self, bandwidth: Any, X: np.ndarray) -> Any:
        if isinstance(bandwidth, str) and len(X) == 1:
            raise ValueError(
                f"bandwidth={bandwidth!r} cannot be chosen from 1 sample; give a number."
            )
        return bandwidth.to(self.device or "cpu") if isinstance(bandwidth, Bandwidth) else bandwidth


class _Density(DensityMixin, _Estimator):
    def _log_density(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """The log density of each row."""
        return self._log_density(self._queries(X)).cpu().numpy()

    def score(self, X: ArrayLike, y: Any = None) -> float:
        """The total log density of the rows."""
        return self.score_samples(X).sum()


class KernelDensity(_Density):
    """A replacement for `sklearn.neighbors.KernelDensity`.

    Parameters
    ----------
    bandwidth : float, array of shape (d,), Bandwidth or str
        A length, one for each feature, "learn" for `learn_bandwidth`, or a rule. A rule
        gives one length that, unlike scikit-learn's, follows the scale of the data.
    kernel : str
        Any of torchparzen's ten.
    metric, metric_params
        Only the Euclidean metric is available.
    algorithm, atol, rtol, breadth_first, leaf_size
        Accepted and unused: the result is always within the accuracy promise.
    device : str or torch.device, optional
        Where to compute; the CPU by default.

    Attributes
    ----------
    bandwidth_ : float or ndarray of shape (d,)
        A float if `bandwidth` is a number or a rule, else the length along each feature.
    density_ : torchparzen.nn.ParzenDensity

    Examples
    --------
    >>> KernelDensity(bandwidth=1.0).fit([[0.0], [1.0]]).score_samples([[20.0]]).round(4)
    array([-182.1121])
    """

    def __init__(
        self,
        *,
        bandwidth: Any = 1.0,
        algorithm: str = "auto",
        kernel: str = "gaussian",
        metric: str = "euclidean",
        atol: float = 0,
        rtol: float = 0,
        breadth_first: bool = True,
        leaf_size: int = 40,
        metric_params: dict[str, Any] | None = None,
        device: Any = None,
    ) -> None:
        self.bandwidth = bandwidth
        self.algorithm = algorithm
        self.kernel = kernel
        self.metric = metric
        self.atol = atol
        self.rtol = rtol
        self.breadth_first = breadth_first
        self.leaf_size = leaf_size
        self.metric_params = metric_params
        self.device = device

    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Keep a copy of the rows, and settle the bandwidth."""
        params = self.metric_params or {}
        minkowski = self.metric in ("minkowski", "p") and params in ({}, {"p": 2})
        if not minkowski and (self.metric not in ("euclidean", "l2") or params):
            raise ValueError(
                f"metric={self.metric!r} with metric_params={self.metric_params!r} is not "
                "available; use 'euclidean', with a bandwidth for each feature to weight them."
            )
        X = validate_data(self, X, dtype=np.float64)
        samples, weights = self._tensor(X), self._weights(sample_weight, X)
        bandwidth, structure = self._on_device(self.bandwidth, X), None
        if isinstance(bandwidth, str) and bandwidth == "learn":
            bandwidth = learn_bandwidth(samples, kernel=self.kernel, weights=weights).bandwidth
        elif isinstance(bandwidth, str | Real):
            structure = "scalar"
        self.density_ = nn.ParzenDensity(
            samples,
            bandwidth,
            structure=structure,
            learn_bandwidth=False,
            kernel=self.kernel,
            weights=weights,
        )
        scale = self.density_.bandwidth.scale.cpu().numpy()
        self.bandwidth_ = float(scale[0]) if structure else scale
        return self

    def _log_density(self, x: Tensor) -> Tensor:
        return self.density_(x)

    def sample(self, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Draw rows from the estimate."""
        check_is_fitted(self)
        seed = int(check_random_state(random_state).randint(2**63, dtype=np.int64))
        generator = torch.Generator(self.density_.samples.device).manual_seed(seed)
        return self.density_.distribution().sample((n_samples,), generator=generator).cpu().numpy()


class KNeighborsDensity(_Density):
    """The k-nearest-neighbour density; see `torchparzen.knn_log_density`.

    Parameters
    ----------
    n_neighbors : int, optional
        By default the root of the number of rows, rounded up.
    device : str or torch.device, optional

    Examples
    --------
    >>> KNeighborsDensity(2).fit([[0], [1], [3], [7]]).score_samples([[2]]).round(4)
    array([-1.3863])
    """

    def __init__(self, n_neighbors: int | None = None, *, device: Any = None) -> None:
        self.n_neighbors = n_neighbors
        self.device = device

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Keep a copy of the rows."""
        X = validate_data(self, X, dtype=np.float64)
        k = math.ceil(math.sqrt(len(X))) if self.n_neighbors is None else self.n_neighbors
        if not isinstance(k, Integral) or not 1 <= k <= len(X):
            raise ValueError(f"n_neighbors={k!r} must be an integer from 1 to n_samples={len(X)}.")
        self.n_neighbors_: int = int(k)
        self.samples_: Tensor = self._tensor(X).clone()
        return self

    def _log_density(self, x: Tensor) -> Tensor:
        return knn_log_density(x, self.samples_, self.n_neighbors_)


class ParzenClassifier(ClassifierMixin, _Estimator):
    """The Bayes classifier; see `torchparzen.nn.ParzenClassifier` for the parameters.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
    class_prior_ : ndarray of shape (classes,)
    bandwidth_ : ndarray of shape (classes, d)
    classifier_ : torchparzen.nn.ParzenClassifier

    Examples
    --------
    >>> ParzenClassifier().fit([[0], [1], [5], [7]], list("aabb")).predict([[6]]).tolist()
    ['b']
    """

    def __init__(
        self,
        bandwidth: Any = "learn",
        *,
        kernel: str = "gaussian",
        structure: str | None = None,
        priors: ArrayLike | None = None,
        device: Any = None,
    ) -> None:
        self.bandwidth = bandwidth
        self.kernel = kernel
        self.structure = structure
        self.priors = priors
        self.device = device

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit a density to each class."""
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        classes, places = np.unique(y, return_inverse=True)
        self.classifier_ = nn.ParzenClassifier(
            self._tensor(X),
            places,
            self._on_device(self.bandwidth, X),
            priors=in_class_order(self.priors, classes.tolist()),
            structure=self.structure,
            learn_bandwidth=False,
            kernel=self.kernel,
            weights=self._weights(sample_weight, X),
        )
        self.classes_ = classes[self.classifier_.classes]
        self.class_prior_ = self.classifier_.log_priors.exp().cpu().numpy()
        densities: Any = self.classifier_.densities
        self.bandwidth_ = torch.stack([x.bandwidth.scale for x in densities]).cpu().numpy()
        return self

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """Log posteriors, in the order of `classes_`."""
        queries = self._queries(X)
        return self.classifier_(queries).cpu().numpy()

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Posteriors, in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable class of each row."""
        places = self.predict_log_proba(X).argmax(1)
        return self.classes_[places]
