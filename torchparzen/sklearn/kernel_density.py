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
from torchparzen._inputs import ArrayLike
from torchparzen.sklearn._base import Density
from torchparzen.sklearn._labels import FrameKind, unseen
from torchparzen.sklearn._places import as_places
from torchparzen.sklearn._rows import Rows
from torchparzen.sklearn._windowed import Windowed


class KernelDensity(Windowed, Density):
    """A replacement for `sklearn.neighbors.KernelDensity`.

    A category that `fit` did not see has no density, so `score_samples` gives its row -inf.
    `score` counts such a row by its other features, so that a search can still choose.

    Parameters
    ----------
    bandwidth : float, array of shape (d,), Bandwidth or str
        A length, one for each feature, "learn" for `learn_bandwidth`, or a rule. A rule
        gives each feature a length that, unlike scikit-learn's, follows its scale.
    kernel : str
        Any of torchparzen's.
    metric, metric_params
        "euclidean", or "haversine" for (latitude, longitude) in radians. The density is then
        per steradian, with the von Mises-Fisher kernel and a bandwidth in radians.
    algorithm, atol, rtol, breadth_first, leaf_size
        Accepted and unused: the result is always within the accuracy promise.
    structure, adaptive
        As in `learn_bandwidth`. A rule takes a `structure` too, as in `select_bandwidth`.
    bounds, periodic
        As in `log_density`.
    categorical : list of int or str, optional
        Columns of numbers to treat as categories. Text, bool and category columns need no listing.
    device : str or torch.device, optional
        Where to compute; the CPU by default.

    Attributes
    ----------
    bandwidth_ : float or ndarray of shape (d,)
        The length along each feature; a float for a number, places, or a rule on one feature.
        `density_.bandwidth` is the whole of it, which "learn" may make a matrix with a
        factor for each sample.
    density_ : torchparzen.nn.ParzenDensity

    Examples
    --------
    >>> KernelDensity(bandwidth=1.0).fit([[0.0], [1.0]]).score_samples([[20.0]]).round(4)
    array([-182.1121])
    """

    _frame_kind: FrameKind | None = None  # if the rows came in a frame with labels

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
        """Keep a copy of the rows, and settle the bandwidth."""
        return self._fit_anew(X, sample_weight=sample_weight)._note_frame(X)

    def partial_fit(
        self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add rows. The results are those of one `fit` on all rows so far, made when first used."""
        return self._add(X, sample_weight=sample_weight)._note_frame(X)

    def _note_frame(self, X: ArrayLike) -> Self:
        codings = self._batch_codings
        self._frame_kind = None if codings is None else FrameKind.of(X, codings, self._columns)
        return self

    def _fit(self, rows: Rows) -> None:
        bandwidth, values = self._learned_or_given(rows), rows.values
        is_one_length = isinstance(bandwidth, Real) or (
            isinstance(bandwidth, str) and values.shape[1] == 1
        )
        self.density_ = self._density(rows, bandwidth)
        self._codings = self.density_._estimate().data.codings
        scale = self.density_.bandwidth.scale.cpu().numpy()
        self.bandwidth_ = float(scale[0]) if is_one_length or self._has_places else scale
        self._starts_at_zero = self._has_places and bool(
            values[:, 1].min() >= 0 and values[:, 1].max() > np.pi
        )

    def _log_density(self, x: Tensor) -> Tensor:
        return self.density_(x)

    def _scores_to_total(self, x: Tensor) -> Tensor:
        if self._codings is None or not (new := unseen(self._codings, x)).any():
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

        They are an array, unless `fit` took a frame with categories: then they are such a frame.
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
        has_labels = not all(x is None or x.has_numbers > x.has_text for x in self._codings or ())
        return decoded(draws.cpu().numpy(), self._codings if has_labels else None)
