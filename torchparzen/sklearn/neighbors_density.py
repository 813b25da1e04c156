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
    """The k-nearest-neighbour density; see `torchparzen.knn_log_density`.

    Parameters
    ----------
    n_neighbors : int, optional
        By default the root of the number of rows, rounded up.
    metric : {"euclidean", "haversine"}
        The second takes (latitude, longitude) in radians, and gives a density per steradian.
    device : str or torch.device, optional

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
        """Keep a copy of the rows."""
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
