"""Class labels, from what users pass to each row's place among the classes."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchparzen._frames import as_list, row_index
from torchparzen._inputs import ArrayLike
from torchparzen._matching import feature_names, is_numbered


def distinct_labels(values: np.ndarray, name: str) -> tuple[list[Any], np.ndarray]:
    """The distinct labels in ascending order, and each value's place among them."""
    if values.dtype == object:
        flat = values.ravel().tolist()
        if set(map(type, flat)) not in ({str}, {int}):
            _require_labels(values, name)
        place_of = {label: place for place, label in enumerate(sorted(set(flat)))}
        classes = np.array(list(place_of)).tolist()  # as Python's own types
        places = np.fromiter(map(place_of.__getitem__, flat), np.int64, len(flat))
        return classes, places.reshape(values.shape)
    found, places = np.unique(values, return_inverse=True)
    return found.tolist(), places.reshape(values.shape)


def _require_labels(values: np.ndarray, name: str) -> None:
    for index, value in np.ndenumerate(values):
        is_integer = isinstance(value, int) or (
            isinstance(value, Real | np.bool_) and float(value).is_integer()
        )
        if not (isinstance(value, str) if isinstance(values.flat[0], str) else is_integer):
            raise ValueError(
                f"{name}{list(index)} is {value!r}, but labels must be all integers or all strings."
            )


def _one_for_each(labels: ArrayLike, n: int, name: str) -> np.ndarray:
    values = np.array(as_list(labels, name), dtype=object)
    if values.shape != (n,):
        raise ValueError(
            f"{name} has shape {values.shape}, but there are {n} rows; give one for each."
        )
    return values


def read_labels(labels: ArrayLike, samples: Tensor) -> tuple[list[Any], Tensor]:
    """The distinct labels in ascending order, and each sample's place among them."""
    classes, places = distinct_labels(_one_for_each(labels, samples.shape[-2], "labels"), "labels")
    return classes, torch.as_tensor(places, device=samples.device)


def read_held_out_labels(labels: ArrayLike, held_out: Tensor, classes: list[Any]) -> Tensor:
    """Each held-out row's place among the samples' classes."""
    values = _one_for_each(labels, held_out.shape[-2], "held_out_labels")
    _require_labels(values, "held_out_labels")
    place_of = {label: place for place, label in enumerate(classes)}
    for row, value in enumerate(values):
        if value not in place_of:
            raise ValueError(
                f"held_out_labels[{row}] is {value!r}, but no sample has that label; drop the row."
            )
    return torch.tensor([place_of[value] for value in values], device=held_out.device)


def in_class_order(priors: Any, classes: list[Any]) -> Any:
    """Priors given by label, in a dict or a pandas Series, as a list."""
    if not hasattr(priors, "items") or (found := feature_names(priors, "priors")) is None:
        return priors
    if len(found) == len(classes) and set(found) == set(classes):
        given = dict(priors.items())
        return [given[label] for label in classes]
    if row_index(priors) is not None and is_numbered(found):
        return priors
    raise ValueError(f"priors has the labels {list(found)}, but the classes are {classes}.")


def rows_by_class(places: Tensor, count: int) -> tuple[Tensor, ...]:
    """The indices of the rows of each of `count` classes."""
    return places.argsort(stable=True).split(places.bincount(minlength=count).tolist())
