"""Class labels, from what users pass to each row's place among the classes."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchparzen._frames import as_list, row_index
from torchparzen._inputs import ArrayLike
from torchparzen._matching import feature_names, is_numbered


def _checked(labels: ArrayLike, n: int, name: str) -> list[Any]:
    values = np.array(as_list(labels, name), dtype=object)
    if values.shape != (n,):
        raise ValueError(
            f"{name} has shape {values.shape}, but there are {n} rows; give one for each."
        )
    for row, value in enumerate(values):
        is_integer = isinstance(value, int) or (
            isinstance(value, Real | np.bool_) and float(value).is_integer()
        )
        if not (isinstance(value, str) if isinstance(values[0], str) else is_integer):
            raise ValueError(
                f"{name}[{row}] is {value!r}, but labels must be all integers or all strings."
            )
    return values.tolist()


def read_labels(labels: ArrayLike, samples: Tensor) -> tuple[list[Any], Tensor]:
    """The distinct labels in ascending order, and each sample's place among them."""
    values = _checked(labels, samples.shape[-2], "labels")
    classes, places = np.unique(values, return_inverse=True)
    return classes.tolist(), torch.as_tensor(places, device=samples.device)


def read_held_out_labels(labels: ArrayLike, held_out: Tensor, classes: list[Any]) -> Tensor:
    """Each held-out row's place among the samples' classes."""
    values = _checked(labels, held_out.shape[-2], "held_out_labels")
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
