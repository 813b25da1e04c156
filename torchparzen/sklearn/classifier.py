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
from torchparzen.sklearn._base import refuse_masked, refuse_reordered
from torchparzen.sklearn._rows import Rows
from torchparzen.sklearn._windowed import Windowed


class ParzenClassifier(ClassifierMixin, Windowed):
    """A Bayes classifier, with a Parzen-window density for each class.

    By default the bandwidth is learned from the classes, so the features need no scaling. A row
    with a category that `fit` did not see is classified by its other features.

    Parameters
    ----------
    bandwidth : str, float, array of shape (d,) or Bandwidth
        "learn", the name of a rule, or a bandwidth for all classes.
    shared : bool, optional
        True gives all classes one bandwidth, and False gives each its own. By default "learn"
        tries both and keeps the better, and a rule is applied to each class.
    structure : {"auto", "scalar", "diagonal", "full", "covariance"}, optional
        The form of a bandwidth that is learned or given by a rule. See
        `torchparzen.learn_bandwidth`.
    adaptive : bool, optional
        Whether "learn" widens the windows where rows are sparse. True gives each class a bandwidth
        of its own.
    priors : array of shape (classes,) or dict, optional
        The classes' relative probabilities, in the order of `classes_` or by label. The default is
        each class's share of the weight.
    kernel, bounds, periodic, categorical
        As in `torchparzen.log_density`.
    metric : {"euclidean", "haversine"}
        With "haversine", rows are (latitude, longitude) in radians.
    device : str or torch.device, optional
        Where to compute. The default is the CPU.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        The labels, in ascending order.
    class_prior_ : ndarray of shape (classes,)
        The probability of each class.
    bandwidth_ : ndarray of shape (classes, d)
        Each class's length along each feature. The whole bandwidths, which may be matrices, are
        those of ``classifier_.densities``.
    shared_ : bool
        Whether all classes have the same bandwidth.
    classifier_ : torchparzen.nn.ParzenClassifier
        The module that computes the probabilities.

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
        """Fit a density to each class.

        Parameters
        ----------
        X : array or frame of shape (n, d)
            The training rows.
        y : array of shape (n,)
            Each row's class.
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
        return self._fit_anew(X, y, sample_weight, groups)

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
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
        y : array of shape (n,)
            Each row's class.
        classes : array of shape (classes,), optional
            Classes that are to have a column in `predict_proba` from now on, which is zero until
            they have rows. Other classes may still come at any time.
        sample_weight : array of shape (n,), optional
            The rows' weights, on the same scale in every call. The default is one.
        groups : array of shape (n,), optional
            As in `fit`. Give them in every call, or in none.

        Returns
        -------
        self
            The estimator.
        """
        declared = self._declared
        if classes is not None:
            declared = unique_labels(
                classes,
                y,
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
        """Give the log probability of each class, for each row.

        Parameters
        ----------
        X : array or frame of shape (m, d)
            Rows with the same columns as the training rows.

        Returns
        -------
        ndarray of shape (m, classes)
            The columns are in the order of `classes_`.
        """
        queries = self._queries(X)  # first, as it says if there has been no fit
        return self._for_all_classes(self.classifier_(queries), -math.inf)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Give the probability of each class, for each row.

        Parameters
        ----------
        X : array or frame of shape (m, d)
            Rows with the same columns as the training rows.

        Returns
        -------
        ndarray of shape (m, classes)
            The columns are in the order of `classes_`.
        """
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Give the most probable class of each row.

        Parameters
        ----------
        X : array or frame of shape (m, d)
            Rows with the same columns as the training rows.

        Returns
        -------
        ndarray of shape (m,)
        """
        places = self.predict_log_proba(X).argmax(1)
        return self.classes_[places]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Give the accuracy of `predict`.

        Parameters
        ----------
        X : array or frame of shape (m, d)
            Rows with the same columns as the training rows.
        y : array of shape (m,)
            Each row's true class.
        sample_weight : array of shape (m,), optional
            How much each row counts.

        Returns
        -------
        float
            The weighted share of the rows whose class is predicted correctly.
        """
        refuse_masked(y=y, sample_weight=sample_weight)
        refuse_reordered(X, y=y, sample_weight=sample_weight)
        return super().score(X, y, sample_weight)
