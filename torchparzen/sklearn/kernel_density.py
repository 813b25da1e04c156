"""The Parzen density as an estimator."""

import warnings
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchparzen._codings import decoded, feature_name
from torchparzen._estimate.categories import unseen_codes
from torchparzen._estimate.selection import category_lengths
from torchparzen._inputs import ArrayLike
from torchparzen.sklearn._base import Density
from torchparzen.sklearn._frame_kind import FrameKind
from torchparzen.sklearn._places import as_places
from torchparzen.sklearn._rows import Rows
from torchparzen.sklearn._windowed import Windowed


class KernelDensity(Windowed, Density):
    """A Parzen-window density, which can stand in for `sklearn.neighbors.KernelDensity`.

    A category that `fit` did not see has no density, so `score_samples` gives its row -inf.
    `score` counts such a row by its other features, so that a search can still choose.

    Parameters
    ----------
    bandwidth : float, array of shape (d,), Bandwidth or str, optional
        A length in the data's units, one for each feature, "learn" for the result of
        `torchparzen.learn_bandwidth`, or the name of a rule. Unlike scikit-learn's, a rule follows
        each feature's scale. The default is scikit-learn's length of 1 for numbers, and the length
        that a rule gives for categories.
    kernel : str
        Any kernel of `torchparzen.log_density`.
    metric : {"euclidean", "haversine"}
        With "haversine", rows are (latitude, longitude) in radians. The density is then per
        steradian, with the von Mises-Fisher kernel and a bandwidth in radians.
    metric_params : dict, optional
        Accepted only as ``{"p": 2}`` beside "minkowski", which is the Euclidean metric.
    algorithm, atol, rtol, breadth_first, leaf_size
        Accepted and unused. They steer scikit-learn's tree, and there is none here.
    structure : {"auto", "scalar", "diagonal", "full", "covariance"}, optional
        The form of a bandwidth that is learned or given by a rule. See
        `torchparzen.learn_bandwidth`.
    adaptive : bool, optional
        Whether "learn" widens the windows where rows are sparse. By default it does so if that
        fits clearly better.
    bounds, periodic
        As in `torchparzen.log_density`.
    categorical : list of int or str, optional
        Columns of numbers to treat as categories. Text, bool and category columns need no listing.
    device : str or torch.device, optional
        Where to compute. The default is the CPU.

    Attributes
    ----------
    bandwidth_ : float or ndarray of shape (d,)
        The length along each feature. It is a float if the bandwidth is one number, if the metric
        is "haversine", or if a rule was applied to a single feature.
    density_ : torchparzen.nn.ParzenDensity
        The module that computes the density. Its ``bandwidth`` is the whole bandwidth, which
        "learn" may make a matrix with a factor for each row.

    Examples
    --------
    >>> KernelDensity(bandwidth=1.0).fit([[0.0], [1.0]]).score_samples([[20.0]]).round(4)
    array([-182.1121])
    """

    _frame_kind: FrameKind | None = None  # if the rows came in a frame with labels

    def __init__(
        self,
        *,
        bandwidth: Any = None,
        algorithm: str = "auto",
        kernel: str = "gaussian",
        metric: str = "euclidean",
        atol: float = 0,
        rtol: float = 0,
        breadth_first: bool = True,
        leaf_size: int = 40,
        metric_params: dict[str, Any] | None = None,
        structure: str | None = None,
        adaptive: bool | None = None,
        bounds: Any = None,
        periodic: Any = False,
        categorical: Any = None,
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
        self.structure = structure
        self.adaptive = adaptive
        self.bounds = bounds
        self.periodic = periodic
        self.categorical = categorical
        self.device = device

    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Keep a copy of the rows, and choose the bandwidth if none was given.

        Parameters
        ----------
        X : array or frame of shape (n, d)
            The training rows.
        y : None
            Ignored. Pipelines pass it.
        sample_weight : array of shape (n,), optional
            The rows' relative weights. A row of weight zero takes no part.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit_anew(X, sample_weight=sample_weight)._note_frame(X)

    def partial_fit(
        self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None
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

        Returns
        -------
        self
            The estimator.
        """
        return self._add(X, sample_weight=sample_weight)._note_frame(X)

    def _note_frame(self, X: ArrayLike) -> Self:
        codings = self._batch_codings
        self._frame_kind = None if codings is None else FrameKind.of(X, codings, self._columns)
        return self

    def _default_bandwidth(self, rows: Rows) -> Any:
        """scikit-learn's length of 1, but not for categories, which it would make nearly equal."""
        if rows.codings is None:
            return 1.0
        data = self._density(rows, 1.0)._estimate().data
        if not data.categorical:
            return 1.0
        lengths = torch.ones_like(data.samples[0])
        lengths[data.categorical] = category_lengths(data)
        return lengths

    def _fit(self, rows: Rows) -> None:
        values, is_default = rows.values, self.bandwidth is None
        bandwidth = self._default_bandwidth(rows) if is_default else self._learned_or_given(rows)
        self._keep_density(self._density(rows, bandwidth))
        is_rule_for_one = isinstance(bandwidth, str) and values.shape[1] == 1
        if isinstance(bandwidth, Real) or is_rule_for_one or self._has_places:
            self.bandwidth_ = float(self.bandwidth_[0])
        self._starts_at_zero = self._has_places and bool(
            values[:, 1].min() >= 0 and values[:, 1].max() > np.pi
        )

    def _log_density(self, x: Tensor) -> Tensor:
        return self.density_(x)

    def _scores_to_total(self, x: Tensor) -> Tensor:
        if self._codings is None:
            return self._log_density(x)
        # An ordered feature's unseen label has an infinite rank.
        new = unseen_codes(self.density_._estimate().data, x) | x.isinf()
        if not new.any():
            return self._log_density(x)
        row, feature = new.nonzero()[0].tolist()
        warnings.warn(
            f"{int(new.any(1).sum())} of {len(x)} rows hold a category that fit did not see, as "
            f"row {row} does in {feature_name(feature, self._columns)}. score counts them by "
            "their other features. To give every category a probability, declare them all in a "
            "category dtype.",
            stacklevel=3,
        )
        return self.density_(x, ignore_unseen=True)

    def sample(self, n_samples: int = 1, random_state: Any = None) -> Any:
        """Draw rows from the estimate.

        Parameters
        ----------
        n_samples : int
            How many rows to draw.
        random_state : int or numpy.random.RandomState, optional
            A seed, for draws that can be repeated.

        Returns
        -------
        ndarray or frame of shape (n_samples, d)
            A frame if `fit` took a frame with categories, and then of the same library.
        """
        check_is_fitted(self)
        seed = int(check_random_state(random_state).randint(2**63, dtype=np.int64))
        generator = torch.Generator(self.density_.samples.device).manual_seed(seed)
        parzen = self.density_.distribution()
        draws = parzen.sample((n_samples,), generator=generator)
        if self._has_places:
            return as_places(draws, self._starts_at_zero).cpu().numpy()
        if self._frame_kind is not None:
            return self._frame_kind.holding(parzen.decode(draws))
        codings = filter(None, self._codings or ())
        has_labels = any(x.has_text or not x.has_numbers for x in codings)
        return decoded(draws.cpu().numpy(), self._codings if has_labels else None)
