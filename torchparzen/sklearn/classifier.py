"""The Bayes classifier as an estimator."""

import math
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from torch import Tensor

from torchparzen import nn
from torchparzen._inputs import ArrayLike, as_numpy
from torchparzen._learning.labels import in_class_order
from torchparzen.sklearn._base import as_sklearn_array, refuse_masked, refuse_reordered
from torchparzen.sklearn._rows import Rows
from torchparzen.sklearn._windowed import Windowed


class ParzenClassifier(ClassifierMixin, Windowed):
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

    _declared: np.ndarray | None = None  # the classes that `partial_fit` was told of

    def __init__(
        self,
        bandwidth: Any = "learn",
        *,
        shared: bool | None = None,
        kernel: str = "gaussian",
        structure: str | None = None,
        adaptive: bool | None = None,
        bounds: Any = None,
        periodic: Any = False,
        priors: ArrayLike | None = None,
        categorical: Any = None,
        metric: str = "euclidean",
        device: Any = None,
    ) -> None:
        self.bandwidth = bandwidth
        self.shared = shared
        self.kernel = kernel
        self.structure = structure
        self.adaptive = adaptive
        self.bounds = bounds
        self.periodic = periodic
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
        return self._fit_anew(X, y, sample_weight, groups)

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Add rows. The results are those of one `fit` on all rows so far, made when first used.

        New classes may come at any time. Those listed in `classes` have a column in
        `predict_proba` from now on, which is zero until they have rows.
        """
        declared = self._declared
        if classes is not None:
            declared = unique_labels(
                as_sklearn_array(classes, "classes"),
                as_sklearn_array(y, "y"),
                *([] if declared is None else [declared]),
            )
        self._add(X, y, sample_weight, groups)._declared = declared
        return self

    def _read(self, X: ArrayLike, y: Any, weights: Any, groups: Any, is_part: bool) -> Rows:
        rows = super()._read(X, y, weights, groups, is_part)
        check_classification_targets(rows.y)
        self._declared = None
        return rows

    def _fit(self, rows: Rows) -> None:
        classes = np.unique(rows.y if self._declared is None else np.r_[rows.y, self._declared])
        places = np.searchsorted(classes, rows.y)
        priors = in_class_order(self.priors, classes.tolist())
        if self._declared is not None and np.shape(priors) == classes.shape:
            priors = as_numpy(priors, "priors")[np.unique(places)]
        self.classifier_ = nn.ParzenClassifier(
            self._table(rows),
            places,
            self._on_device(self.bandwidth, rows.values),
            shared=self.shared,
            groups=self._group_numbers(rows),
            priors=priors,
            structure=self.structure,
            adaptive=self.adaptive,
            learn_bandwidth=False,
            **self._options(rows.weights),
        )
        self.classes_ = classes[self.classifier_.classes] if self._declared is None else classes
        self.class_prior_ = self._for_all_classes(self.classifier_.log_priors.exp(), 0.0)
        self.shared_ = self.classifier_.shared
        densities: Any = self.classifier_.densities
        self._codings = self.classifier_._record().codings
        lengths = torch.stack([x.bandwidth.scale for x in densities], 1)
        # A place has three lengths, all equal.
        self.bandwidth_ = self._for_all_classes(lengths[: self.n_features_in_], math.nan).T

    def _for_all_classes(self, values: Tensor, otherwise: float) -> np.ndarray:
        """The last axis is of the classes with rows, and becomes that of `classes_`."""
        if values.shape[-1] == len(self.classes_):
            return values.cpu().numpy()
        result = np.full((*values.shape[:-1], len(self.classes_)), otherwise)
        result[..., self.classifier_.classes] = values.cpu().numpy()
        return result

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """Log posteriors, in the order of `classes_`."""
        return self._for_all_classes(self.classifier_(self._queries(X)), -math.inf)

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
