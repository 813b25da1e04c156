"""The Bayes classifier as an estimator."""

import math
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor

from torchparzen import nn
from torchparzen._inputs import ArrayLike
from torchparzen._learning.labels import in_class_order
from torchparzen.sklearn._base import Estimator, as_sklearn_array, refuse_masked, refuse_reordered
from torchparzen.sklearn._labels import log_density_without, unseen
from torchparzen.sklearn._places import is_haversine


class ParzenClassifier(ClassifierMixin, Estimator):
    """The Bayes classifier; see `torchparzen.nn.ParzenClassifier` for the parameters.

    A row with a category that `fit` did not see is classified by its other features.
    With ``metric="haversine"``, rows are (latitude, longitude) in radians.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
    class_prior_ : ndarray of shape (classes,)
    bandwidth_ : ndarray of shape (classes, d)
        The length along each feature. `classifier_.densities` hold the whole bandwidths.
    shared_ : bool
        Whether all classes have the same bandwidth.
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
        shared: bool | None = None,
        kernel: str = "gaussian",
        structure: str | None = None,
        priors: ArrayLike | None = None,
        categorical: Any = None,
        metric: str = "euclidean",
        device: Any = None,
    ) -> None:
        self.bandwidth = bandwidth
        self.shared = shared
        self.kernel = kernel
        self.structure = structure
        self.priors = priors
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
        """Fit a density to each class. Rows with equal `groups` are left out together."""
        self._has_places = is_haversine(self.metric)
        refuse_reordered(X, y=y, sample_weight=sample_weight, groups=groups)
        rows, y = self._validated(X, y)
        check_classification_targets(y)
        classes, places = np.unique(y, return_inverse=True)
        if groups is not None:
            refuse_masked(groups=groups)
            groups = np.unique(as_sklearn_array(groups, "groups"), return_inverse=True)[1]
        bandwidth = self._on_device(self.bandwidth, rows)
        self.classifier_ = nn.ParzenClassifier(
            self._samples(rows, X, bandwidth),
            places,
            bandwidth,
            shared=self.shared,
            groups=groups,
            priors=in_class_order(self.priors, classes.tolist()),
            structure=self.structure,
            learn_bandwidth=False,
            kernel=self.kernel,
            categorical=self.categorical,
            spherical=self._has_places,
            weights=self._weights(sample_weight, rows),
        )
        self.classes_ = classes[self.classifier_.classes]
        self.class_prior_ = self.classifier_.log_priors.exp().cpu().numpy()
        self.shared_ = self.classifier_.shared
        densities: Any = self.classifier_.densities
        self._codings = self.classifier_._record().codings
        self.bandwidth_ = torch.stack([x.bandwidth.scale for x in densities]).cpu().numpy()
        self.bandwidth_ = self.bandwidth_[:, : self.n_features_in_]  # a place has three, all equal
        return self

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """Log posteriors, in the order of `classes_`."""
        queries = self._queries(X)
        found = self.classifier_(queries)
        # The module itself passes over an unseen category, but not over an ordered feature's.
        if self._codings is not None and (rows := queries.isinf().any(1)).any():
            x = queries[rows]
            found[rows] = self._from_other_features(x, unseen(self._codings, x), found[rows])
        return found.cpu().numpy()

    def _from_other_features(self, x: Tensor, left_out: Tensor, log_priors: Tensor) -> Tensor:
        """Log posteriors of rows that no class reaches as they are, and that so got the priors."""
        densities: Any = self.classifier_.densities
        scores = torch.stack(
            [log_density_without(d._estimate(), x, left_out) for d in densities], 1
        )
        joint = scores + log_priors
        return joint.where((joint > -math.inf).any(1, keepdim=True), log_priors).log_softmax(1)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Posteriors, in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable class of each row."""
        places = self.predict_log_proba(X).argmax(1)
        return self.classes_[places]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The weighted share of the rows whose class is predicted."""
        refuse_masked(y=y, sample_weight=sample_weight)
        refuse_reordered(X, y=y, sample_weight=sample_weight)
        weights = as_sklearn_array(sample_weight, "sample_weight")
        return super().score(X, as_sklearn_array(y, "y"), weights)
