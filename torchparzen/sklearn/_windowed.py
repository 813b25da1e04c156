"""What the estimators with a window share: their parameters' meaning, `fit` and `partial_fit`."""

import copy
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import Tensor

from torchparzen import nn
from torchparzen._bandwidth.rules import require_structure
from torchparzen._bandwidth.value import Bandwidth, HoldsBandwidth
from torchparzen._estimate.reading import Options, read_inputs
from torchparzen._frames import row_index
from torchparzen._inputs import ArrayLike
from torchparzen._kernels import get_kernel
from torchparzen._learning.fit import learn_bandwidth
from torchparzen._matching import Table, column_order
from torchparzen.sklearn._base import (
    NO_TARGET,
    Estimator,
    checked_weights,
    refuse_masked,
    refuse_reordered,
    takes_targets,
)
from torchparzen.sklearn._places import is_haversine
from torchparzen.sklearn._rows import Rows, common_codings, joined, require_alike


def _needs_a_fit(name: str) -> bool:
    """Whether this names a fitted attribute that `partial_fit` leaves for later."""
    is_learned = name.endswith("_") and not name.startswith("_")
    return is_learned and name not in ("n_features_in_", "feature_names_in_")


class Windowed(Estimator):
    """A subclass stores the parameters below, and implements `_fit`.

    Its `fit` calls `_fit_anew`, and its `partial_fit` calls `_add`, which only checks and keeps the
    rows. They are fitted when a result is first asked for, so many batches cost one fit. Both
    work on a copy, so an error leaves the estimator as it was.
    """

    bandwidth: Any
    kernel: str
    structure: str | None
    adaptive: bool | None
    bounds: Any
    periodic: Any
    categorical: Any
    metric: str

    _batches: list[Rows] | None = None
    _batch_codings: Any = None  # common to all the batches
    _pending: dict[str, Any] | None = None  # the parameters of a fit that is still to be made

    def _fit(self, rows: Rows) -> None:
        """Set the fitted attributes."""
        raise NotImplementedError

    def _table(self, rows: Rows) -> Table:
        columns = None if self._has_places else self._columns
        return Table(self._points(rows.values), columns, rows.index, rows.codings)

    def _options(self, weights: np.ndarray | None) -> dict[str, Any]:
        """The keywords that the functions and the modules all take."""
        return {
            "kernel": self.kernel,
            "weights": None if weights is None else self._tensor(weights, "sample_weight"),
            "bounds": self.bounds,
            "periodic": self.periodic,
            "categorical": self.categorical,
            "spherical": self._has_places,
        }

    @property
    def _learns(self) -> bool:
        return isinstance(self.bandwidth, str) and self.bandwidth == "learn"

    @property
    def _structure_to_learn(self) -> str:
        return self.structure or "auto"

    def _learned_or_given(self, rows: Rows, **keywords: Any) -> Any:
        """A bandwidth or a rule's name. The `keywords` go to `learn_bandwidth`."""
        bandwidth = self._on_device(self.bandwidth, rows.values)
        if not self._learns:
            return bandwidth
        return learn_bandwidth(
            self._table(rows),
            structure=self._structure_to_learn,
            adaptive=self.adaptive,
            groups=self._group_numbers(rows),
            **self._options(rows.weights),
            **keywords,
        ).bandwidth

    def _density(self, rows: Rows, bandwidth: Any) -> nn.ParzenDensity:
        is_shaped_rule = isinstance(bandwidth, str) and self.structure != "auto"
        return nn.ParzenDensity(
            self._table(rows),
            bandwidth,
            structure=self.structure if is_shaped_rule else None,
            learn_bandwidth=False,
            **self._options(rows.weights),
        )

    def _keep_density(self, density: nn.ParzenDensity) -> None:
        """Set `density_` and `bandwidth_`."""
        self.density_ = density
        self._codings = density._record().codings
        # A place has three lengths, all equal.
        self.bandwidth_: Any = density.bandwidth.scale.cpu().numpy()[: self.n_features_in_]

    @staticmethod
    def _group_numbers(rows: Rows) -> np.ndarray | None:
        return None if rows.groups is None else np.unique(rows.groups, return_inverse=True)[1]

    def _check_parameters(self) -> None:
        get_kernel(self.kernel)
        require_structure(self.structure or "auto", also=("auto",))
        if self.adaptive not in (None, True, False):
            raise ValueError(f"adaptive={self.adaptive!r} is unknown; give True, False or None.")
        if self.adaptive and not self._learns:
            raise ValueError(
                "adaptive=True needs bandwidth='learn', as per-sample factors are learned."
            )

    def _read(self, X: ArrayLike, y: Any, weights: Any, groups: Any, is_part: bool) -> Rows:
        """Notes the features' number and names. Only a part of the rows may have no weight."""
        self._check_parameters()
        self._has_places = is_haversine(self.metric, getattr(self, "metric_params", None))
        has_y = takes_targets(y)
        refuse_reordered(X, y=y if has_y else None, sample_weight=weights, groups=groups)
        values, y = self._validated(X, y) if has_y else (self._validated(X), None)
        if weights is not None:
            weights = checked_weights(weights, values, may_be_zero=is_part).copy()
        if groups is not None:
            refuse_masked(groups=groups)
            groups = np.array(groups)
            if groups.shape != (len(values),):
                raise ValueError(f"groups has shape {groups.shape}, but X has {len(values)} rows.")
        # A pickle that held the index would need pandas, and only per-sample factors need it.
        given = self.bandwidth
        given = given.bandwidth if isinstance(given, HoldsBandwidth) else given
        index = row_index(X) if isinstance(given, Bandwidth) and given.index is not None else None
        return Rows(values.copy(), self._codings, copy.copy(y), weights, groups, index)

    def _unfitted_copy(self) -> Self:
        other = object.__new__(type(self))
        other.__dict__.update({k: x for k, x in vars(self).items() if not _needs_a_fit(k)})
        other._pending = None
        return other

    def _fit_all(self, rows: Rows) -> None:
        self._batches, self._batch_codings, self._codings = [rows], rows.codings, rows.codings
        self._fit(rows)

    def _fit_anew(
        self, X: ArrayLike, y: Any = NO_TARGET, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        other = self._unfitted_copy()
        other._fit_all(other._read(X, y, sample_weight, groups, is_part=False))
        self.__dict__ = other.__dict__
        return self

    def _add(
        self, X: ArrayLike, y: Any = NO_TARGET, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        other = self._unfitted_copy()
        rows = other._read(X, y, sample_weight, groups, is_part=True)
        other._batch_codings = rows.codings
        if self._batches:
            order = self._order_of_columns(X, y, other)
            if order is not None:
                codings = rows.codings and tuple(rows.codings[k] for k in order)
                rows = rows._replace(values=rows.values[:, order], codings=codings)
            require_alike(self._batches[0], rows)
            other._batch_codings = common_codings(
                [self._batch_codings, rows.codings], self._columns
            )
        # A row beyond the bounds is refused now, while it can still be left out.
        read_inputs(other._table(rows), Options(**other._options(None)))
        other._batches = self._batches or []
        other._batches.append(rows)
        other._pending = self.get_params(deep=False)
        self.__dict__ = other.__dict__
        return self

    def _order_of_columns(self, X: ArrayLike, y: Any, other: Self) -> Any:
        """Check `X` against the earlier rows, and give `other`, which has read it, their names."""
        self._check_features(X, y, reset=False)
        order = column_order(other._columns, self._columns, "X")
        other._columns = self._columns
        other.__dict__.pop("feature_names_in_", None)
        if "feature_names_in_" in vars(self):
            other.feature_names_in_ = self.feature_names_in_  # type: ignore[has-type]
        return order

    def _catch_up(self) -> None:
        """Make the fit that `partial_fit` put off, with the parameters of that call."""
        if (parameters := self._pending) is not None:
            other = self._unfitted_copy()
            other.__dict__.update(parameters)
            other._fit_all(joined(other._batches or [], other._batch_codings))
            self.__dict__ = other.__dict__ | self.get_params(deep=False)

    def _queries(self, X: ArrayLike) -> Tensor:
        self._catch_up()
        return super()._queries(X)

    if not TYPE_CHECKING:  # or any misspelt attribute would pass

        def __getattr__(self, name: str) -> Any:
            if _needs_a_fit(name):
                self._catch_up()
            return object.__getattribute__(self, name)
