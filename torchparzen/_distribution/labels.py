"""From the numbers in a tensor back to the labels that they stand for."""

from typing import Any

import numpy as np
from torch import Tensor

from torchparzen._codings import Coding
from torchparzen._estimate.data import Data


def feature_keys(data: Data) -> tuple[Any, ...]:
    return data.columns or tuple(range(data.samples.shape[-1]))


def _as_array(labels: tuple[Any, ...]) -> np.ndarray:
    """In an array of objects, unless NumPy holds them as they are."""
    is_plain = {type(label) for label in labels} in ({bool}, {int}, {float})
    return np.array(labels) if is_plain else np.fromiter(labels, object, len(labels))


def _labels_of(coding: Coding, values: np.ndarray, key: Any) -> np.ndarray:
    nearest = values.round().clip(0, len(coding.codes) - 1) if coding.is_ordered else values
    places = np.searchsorted(coding.codes, nearest).clip(max=len(coding.codes) - 1)
    if (wrong := coding.codes[places] != nearest).any():
        raise ValueError(f"value holds {values[wrong][0]:g} for {key!r}, which is no label's code.")
    return _as_array(coding.labels)[places, ...]


def decoded(data: Data, points: Tensor) -> dict[Any, np.ndarray]:
    """Points (..., d) as an array (...) for each feature."""
    columns, keys = np.moveaxis(points.numpy(force=True), -1, 0), feature_keys(data)
    return {
        key: np.array(values) if coding is None else _labels_of(coding, np.array(values), key)
        for key, values, coding in zip(
            keys, columns, data.codings or (None,) * len(keys), strict=True
        )
    }
