"""The Bayes classifier as an estimator."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from torchparzen import nn
from torchparzen._inputs import ArrayLike
from torchparzen.nn.classifier import in_class_order
from torchparzen.sklearn._base import Estimator


class ParzenClassifier(ClassifierMixin, Estimator):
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
