"""What the estimators share: validation, and the way from arrays to tensors."""

from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, DensityMixin, MultiOutputMixin
from sklearn.utils import check_array, check_X_y
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth, HoldsBandwidth
from torchparzen._codings import Codings
from torchparzen._encoding import encoded, read_table
from torchparzen._frames import as_frame, column_names, has_only_numbers, read_frame, row_index
from torchparzen._inputs import ArrayLike, as_numpy, as_tensor
from torchparzen._matching import Names, column_order, require_same_order
from torchparzen._tensors import widest_float
from torchparzen.sklearn._places import as_directions

NO_TARGET = "no_validation"  # scikit-learn's `y` for an estimator that takes none


def takes_targets(y: Any) -> bool:
    return not (isinstance(y, str) and y == NO_TARGET)


def refuse_masked(**arrays: ArrayLike) -> None:
    """scikit-learn's validation drops a mask, and would use the values beneath it."""
    for name, array in arrays.items():
        if isinstance(array, list | tuple) or np.ma.is_masked(array):
            row = next((k for k, values in enumerate(array) if np.ma.is_masked(values)), None)
            if row is not None:
                raise ValueError(f"{name} is masked in row {row}; drop or fill such rows.")


def refuse_reordered(X: ArrayLike, **per_row: ArrayLike) -> None:
    """Searches and pipelines cut and pair rows by position, so the estimators must too."""
    for name, values in per_row.items():
        require_same_order(values, row_index(X), name, "X")


def checked_weights(sample_weight: ArrayLike, X: np.ndarray, may_be_zero: bool) -> np.ndarray:
    """All the weights `may_be_zero` in a batch, or in a fold of a search."""
    refuse_masked(sample_weight=sample_weight)
    return _check_sample_weight(
        sample_weight,
        X,
        dtype=np.float64,
        ensure_non_negative=True,
        allow_all_zero_weights=may_be_zero,
    )


class Estimator(BaseEstimator):
    """Validates rows, and turns them into tensors on the estimator's `device`."""

    device: Any
    _columns: Names | None = None  # scikit-learn keeps the names only if all are strings
    _codings: Codings | None = None  # of the rows being fitted, and afterwards of the estimate
    _has_places = False  # whether the rows are latitudes and longitudes

    def _validated(self, X: ArrayLike, y: Any = NO_TARGET, reset: bool = True) -> Any:
        """The rows as float64, with codes in place of labels; and `y`, if one is given."""
        refuse_masked(X=X, y=y)
        columns = column_names(X, "X")
        if reset:
            listed = getattr(self, "categorical", None)
            is_plain = listed is None and has_only_numbers(X)
            rows, *_, codings = (X, None) if is_plain else read_table(X, "X", listed)
            self._columns, self._codings = columns, codings
        if self._codings is not None and not issparse(X):
            self._check_features(X, y, reset)
            if reset:
                return self._checked(rows, y)
            rows = as_numpy(encoded(X, self._columns, self._codings, False, "X"), "X")
            # An ordered feature's unseen label has an infinite rank, and that is no fault.
            is_rank = [x is not None and x.is_ordered for x in self._codings]
            self._checked(np.where(np.isposinf(rows) & is_rank, 0, rows), y)
            return rows
        if columns is None or row_index(X) is not None:
            checked = validate_data(self, X, y, dtype=np.float64, reset=reset, **self._y_checks(y))
        else:  # scikit-learn would read a date or a null as a number
            self._check_features(X, y, reset)
            checked = self._checked(read_frame(X, "X"), y)
        order = column_order(columns, self._columns, "X")
        return checked if order is None else checked[:, order]

    def _check_features(self, X: ArrayLike, y: Any, reset: bool) -> None:
        """Check the features' number and names, but not their values."""
        frame = as_frame(X, "X")
        native = X if frame is None else frame.to_native()
        validate_data(self, native, y, reset=reset, skip_check_array=True)

    def _checked(self, rows: Any, y: Any) -> Any:
        options = {"dtype": np.float64, "estimator": self}
        if takes_targets(y):
            return check_X_y(rows, y, **options, **self._y_checks(y))
        return check_array(rows, **options)

    def _y_checks(self, y: Any) -> dict[str, bool]:
        is_given = not (y is None or isinstance(y, str))
        return {"multi_output": True} if is_given and isinstance(self, MultiOutputMixin) else {}

    def _points(self, rows: ArrayLike) -> Tensor:
        """Validated rows as the estimate takes them: places become unit vectors."""
        points = self._tensor(rows)
        return as_directions(points, self._columns) if self._has_places else points

    def _tensor(self, array: ArrayLike, name: str = "X") -> Tensor:
        device = torch.device(self.device or "cpu")
        return as_tensor(array, name).to(device, widest_float(device))

    def _queries(self, X: ArrayLike) -> Tensor:
        if not self._needs_no_validation(X):
            check_is_fitted(self)
            X = self._validated(X, reset=False)
        elif self.device is None and not self._has_places and X.flags.carray:
            return torch.from_numpy(X)
        return self._points(X)

    def _needs_no_validation(self, X: ArrayLike) -> bool:
        """Whether scikit-learn would pass `X` as it is. Asking it costs more than a small sum."""
        return (
            type(X) is np.ndarray
            and X.dtype == np.float64
            and X.ndim == 2
            and X.size > 0
            and X.shape[1] == getattr(self, "n_features_in_", None)
            and "feature_names_in_" not in self.__dict__
            and bool(np.isfinite(X).all())
        )

    def _on_device(self, bandwidth: Any, X: np.ndarray) -> Any:
        if isinstance(bandwidth, str) and len(X) == 1:
            raise ValueError(
                f"bandwidth={bandwidth!r} cannot be chosen from 1 sample; give a number."
            )
        bandwidth = bandwidth.bandwidth if isinstance(bandwidth, HoldsBandwidth) else bandwidth
        if not isinstance(bandwidth, Bandwidth | Tensor):
            return bandwidth
        device = torch.device(self.device or "cpu")
        return bandwidth.to("cpu").to(device, widest_float(device))  # either may lack float64


class Density(DensityMixin, Estimator):
    """An estimator of a density. A subclass implements `_log_density`."""

    def _log_density(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _scores_to_total(self, x: Tensor) -> Tensor:
        """What `score` adds up."""
        return self._log_density(x)

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Give the log density of each row.

        Parameters
        ----------
        X : array or frame of shape (m, d)
            Rows with the same columns as the training rows.

        Returns
        -------
        ndarray of shape (m,)
        """
        return self._log_density(self._queries(X)).cpu().numpy()

    def score(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """Give the total log density of the rows.

        Parameters
        ----------
        X : array or frame of shape (m, d)
            Rows with the same columns as the training rows.
        y : None
            Ignored. Pipelines pass it.
        sample_weight : array of shape (m,), optional
            How much each row counts.

        Returns
        -------
        float
            The sum of each row's log density times its weight. Higher is better.
        """
        scores = self._scores_to_total(self._queries(X)).cpu().numpy()
        if sample_weight is None:
            return scores.sum()
        refuse_reordered(X, sample_weight=sample_weight)
        counts = checked_weights(sample_weight, scores, may_be_zero=True)
        return scores[counts > 0] @ counts[counts > 0]
