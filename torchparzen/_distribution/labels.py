"""The names of features and the labels of categories, as `Parzen` takes and gives them."""

import math
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral, Number
from typing import Any

import numpy as np
from torch import Tensor

from torchparzen._codings import Coding
from torchparzen._estimate.data import Data
from torchparzen._inputs import ArrayLike


class _Limits(Coding):
    """An infinite limit is no label, and an unknown label has no place in an order."""

    def encode(self, labels: Iterable[Any]) -> np.ndarray:
        labels = list(labels)
        codes = super().encode(labels)
        for k, label in enumerate(labels):
            if label in (-math.inf, math.inf):
                codes[k] = label
            elif codes[k] == math.inf:
                raise ValueError(
                    f"{label!r} is none of the ordered labels {reprlib.repr(list(self.labels))}. "
                    "To give a rank, pass a tensor."
                )
        return codes


def for_limits(data: Data) -> Data:
    """The data, set to `accept` the limits of intervals."""
    if data.codings is None:
        return data
    codings = (None if x is None else _Limits(x.labels, x.is_ordered) for x in data.codings)
    return replace(data, codings=tuple(codings))


def corner(data: Data, limit: ArrayLike, open_end: float) -> ArrayLike:
    """A box's corner with a limit for each feature. Those that a dict omits get `open_end`."""
    if isinstance(limit, Mapping) and data.columns is not None:
        # As a tensor, which holds codes, it is not taken for a label.
        omitted = [key for key in data.columns if key not in limit]
        return {**limit, **dict.fromkeys(omitted, data.samples.new_tensor(open_end))}
    is_one = isinstance(limit, Number | str) or getattr(limit, "ndim", None) == 0
    return [limit] * data.samples.shape[-1] if is_one else limit


def feature_keys(data: Data) -> tuple[Any, ...]:
    return data.columns or tuple(range(data.samples.shape[-1]))


def is_several(features: Any) -> bool:
    return isinstance(features, list | tuple | range) or getattr(features, "ndim", 0) > 0


def feature_indices(data: Data, features: Any) -> list[int]:
    """From one index or column name, or from several. A number that could be both is an index."""
    d, names = data.samples.shape[-1], data.columns or ()

    def is_index(k: Any) -> bool:
        return isinstance(k, Integral) and not isinstance(k, bool) and -d <= int(k) < d

    given = features.tolist() if hasattr(features, "tolist") else features
    chosen = [
        names.index(k) if not (is_index(k) or isinstance(k, bool)) and k in names else k
        for k in (given if is_several(given) else [given])
    ]
    if not chosen or not all(map(is_index, chosen)) or len({k % d for k in chosen}) < len(chosen):
        raise ValueError(
            f"features={features!r} must be distinct indices below {d}, or column names."
        )
    return [int(k) % d for k in chosen]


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
    columns, keys = np.moveaxis(points.detach().cpu().numpy(), -1, 0), feature_keys(data)
    return {
        key: np.array(values) if coding is None else _labels_of(coding, np.array(values), key)
        for key, values, coding in zip(
            keys, columns, data.codings or (None,) * len(keys), strict=True
        )
    }
