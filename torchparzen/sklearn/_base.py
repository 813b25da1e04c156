"""What the estimators share: validation, and the way from arrays to tensors."""

from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth, HoldsBandwidth
from torchparzen._inputs import ArrayLike, as_tensor
from torchparzen._tensors import widest_float


def refuse_masked(**arrays: ArrayLike) -> None:
    """scikit-learn's validation drops a mask, and would use the values beneath it."""
    for name, array in arrays.items():
        if isinstance(array, list | tuple) or np.ma.is_masked(array):
            row = next((k for k, values in enumerate(array) if np.ma.is_masked(values)), None)
            if row is not None:
                raise ValueError(f"{name} is masked in row {row}; drop or fill such rows.")


def _checked_weights(sample_weight: ArrayLike, X: np.ndarray) -> np.ndarray:
    refuse_masked(sample_weight=sample_weight)
    return _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)


class Estimator(BaseEstimator):
    device: Any

    def _validated(self, X: ArrayLike, y: Any = "no_validation", reset: bool = True) -> Any:
        refuse_masked(X=X, y=y)
        return validate_data(self, X, y, dtype=np.float64, reset=reset)

    def _tensor(self, array: ArrayLike, name: str = "X") -> Tensor:
        device = torch.device(self.device or "cpu")
        return as_tensor(array, name).to(device, widest_float(device))

    def _queries(self, X: ArrayLike) -> Tensor:
        if not self._needs_no_validation(X):
            check_is_fitted(self)
            X = self._validated(X, reset=False)
        return self._tensor(X)

    def _needs_no_validation(self, X: ArrayLike) -> bool:
        """Whether scikit-learn would pass `X` as it is. It takes longer than a small call."""
        return (
            type(X) is np.ndarray
            and X.dtype == np.float64
            and X.ndim == 2
            and X.size > 0
            and X.shape[1] == getattr(self, "n_features_in_", None)
            and not hasattr(self, "feature_names_in_")
            and bool(np.isfinite(X).all())
        )

    def _weights(self, sample_weight: ArrayLike | None, X: np.ndarray) -> Tensor | None:
        if sample_weight is None:
            return None
        return self._tensor(_checked_weights(sample_weight, X), "sample_weight")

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
    def _log_density(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """The log density of each row."""
        return self._log_density(self._queries(X)).cpu().numpy()

    def score(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """The total log density of the rows, each times its weight."""
        scores = self.score_samples(X)
        if sample_weight is None:
            return scores.sum()
        refuse_masked(sample_weight=sample_weight)
        # A fold of a search may have no weight at all, which scikit-learn's check refuses.
        if np.shape(sample_weight) == scores.shape and not np.any(sample_weight):
            return 0.0
        counts = _checked_weights(sample_weight, scores)
        return scores[counts > 0] @ counts[counts > 0]
