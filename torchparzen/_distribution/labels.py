"""From the numbers in a tensor back to the labels that they stand for."""

from typing import Any

import numpy as np
from torch import Tensor

from torchparzen._codings import Coding
from torchparzen._estimate.data import Data


def feature_keys(data: Data) -> tuple[Any, ...]:
    return data.columns or tuple(range(data.samples.shape[-1]))


def _labels_of(coding: Coding, values: np.ndarray, key: Any) -> np.ndarray:
    """In an array of objects, unless all are Python's numbers of one type."""
    found = np.asarray(coding.decode(values), object)
    if (wrong := np.equal(found, None)).any():  # type: ignore[call-overload]
        raise ValueError(f"value holds {values[wrong][0]:g} for {key!r}, which is no label's code.")
    kinds = {type(label) for label in coding.labels}
    return (
        found.astype(np.array(coding.labels).dtype) if kinds in ({bool}, {int}, {float}) else found
    )


def decoded(data: Data, points: Tensor) -> dict[Any, np.ndarray]:
    """Points (..., d) as an array (...) for each feature."""
    columns, keys = np.moveaxis(points.numpy(force=True), -1, 0), feature_keys(data)
    return {
        key: np.array(values) if coding is None else _labels_of(coding, np.array(values), key)
        for key, values, coding in zip(
            keys, columns, data.codings or (None,) * len(keys), strict=True
        )
    }
