"""The k-nearest-neighbour density as an estimator."""

import math
from numbers import Integral
from typing import Any, Self

from torch import Tensor

from torchparzen._codings import categorical_features, feature_name
from torchparzen._estimate.nearest import log_radius
from torchparzen._inputs import ArrayLike
from torchparzen.functional import knn_log_density
from torchparzen.sklearn._base import Density
from torchparzen.sklearn._places import is_haversine


class KNeighborsDensity(Density):
    """The k-nearest-neighbour density of `torchparzen.knn_log_density`, as an estimator.

    It measures plain distances, so scale the features first.

    Parameters
    ----------
    n_neighbors : int, optional
        How many training rows the ball around a query is to hold. The default is the square root
        of their number, rounded up.
    metric : {"euclidean", "haversine"}
        With "haversine", rows are (latitude, longitude) in radians, and the density is per
        steradian.
    device : str or torch.device, optional
        Where to compute. The default is the CPU.

    Attributes
    ----------
    n_neighbors_ : int
        The number of neighbours in use.
    samples_ : Tensor
        The training rows. With "haversine" they are unit vectors.

    Examples
    --------
    >>> KNeighborsDensity(2).fit([[0], [1], [3], [7]]).score_samples([[2]]).round(4)
    array([-1.3863])
    """

    def __init__(
        self, n_neighbors: int | None = None, *, metric: str = "euclidean", device: Any = None
    ) -> None:
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.device = device

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Keep a copy of the rows.

        Parameters
        ----------
        X : array or frame of shape (n, d)
            The training rows.
        y : None
            Ignored. Pipelines pass it.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._has_places = is_haversine(self.metric)
        X = self._validated(X)
        if coded := categorical_features(self._codings):
            raise ValueError(
                f"X has categories in {feature_name(coded[0], self._columns)}, but the neighbours' "
                "density needs distances and volumes, which categories lack. Use KernelDensity, "
                "or drop the column."
            )
        k = math.ceil(math.sqrt(len(X))) if self.n_neighbors is None else self.n_neighbors
        if not isinstance(k, Integral) or not 1 <= k <= len(X):
            raise ValueError(f"n_neighbors={k!r} must be an integer from 1 to n_samples={len(X)}.")
        self.n_neighbors_: int = int(k)
        self.samples_: Tensor = self._points(X).clone()
        return self

    def _log_density(self, x: Tensor) -> Tensor:
        if self._has_places:  # a cap of the sphere has the area of a disc whose radius is its chord
            log_area = math.log(math.pi) + 2 * log_radius(x, self.samples_, self.n_neighbors_)
            return math.log(self.n_neighbors_ / len(self.samples_)) - log_area
        return knn_log_density(x, self.samples_, self.n_neighbors_)
