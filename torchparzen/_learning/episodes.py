"""The labels and priors of `classify`, which may be batched, mapped or traced."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchparzen._compat import (
    is_traced,
    mapped_members,
    outside_transforms,
    readable,
    uncompiled,
    unwrapped,
)
from torchparzen._estimate.bayes import read_log_priors
from torchparzen._estimate.data import Data
from torchparzen._estimate.partition import Partition
from torchparzen._frames import as_list, row_index
from torchparzen._inputs import ArrayLike, as_tensor, require, require_one_per_row
from torchparzen._learning.labels import distinct_labels, in_class_order
from torchparzen._matching import by_row, feature_names, is_numbered
from torchparzen._process import interruptibly

# The labels in ascending order, and each sample's place among them.
type Found = tuple[list[Any], Tensor]

_WHY_EAGER = (
    "classify must read the labels to count the classes. Inside a graph, give a tensor of labels "
    "and priors with an entry for each class."
)


def _whole_numbers(labels: Tensor, samples: Tensor) -> Tensor:
    require_one_per_row(labels, samples.shape[-2], "labels")
    if labels.device != samples.device:
        raise ValueError(
            f"labels is on {labels.device} but samples is on {samples.device}; move one."
        )
    if labels.is_floating_point():
        require(labels, labels % 1 == 0, "labels", "labels must be all integers or all strings")
    return labels if labels.dtype is torch.int64 else labels.long()


def _of_tensor(labels: Tensor) -> Found:
    if readable(labels):
        classes, places = interruptibly(torch.unique, labels, return_inverse=True)
        with outside_transforms():
            return unwrapped(classes).tolist(), places
    if not readable(unwrapped(labels)):
        raise ValueError(_WHY_EAGER)
    members = mapped_members(labels.flatten())  # vmap has the classes that a batch would
    with outside_transforms():
        found = (classes := members.unique()).tolist()
    return found, torch.searchsorted(classes, labels.contiguous())


def _as_array(labels: ArrayLike) -> np.ndarray:
    """An array of Python objects, unless a dtype shows that all are integers or all strings."""
    if hasattr(labels, "__array__") and not np.ma.is_masked(labels):
        values = np.asarray(labels)
        if values.dtype.kind in "biuU":
            return values
        if values.ndim > 1:
            return values.astype(object)
    if isinstance(labels, list | tuple) and labels and hasattr(labels[0], "__array__"):
        labels = [as_list(part, "labels") for part in labels]
    return np.array(as_list(labels, "labels"), dtype=object)


def _find_classes(labels: ArrayLike, data: Data) -> Found:
    """The classes among labels (*batch, n) in any form."""
    samples = data.samples
    if labels is None:
        raise TypeError("labels is None; give an integer or a string for each sample.")
    if isinstance(labels, Tensor):
        return _of_tensor(_whole_numbers(labels, samples))
    classes, places = distinct_labels(_as_array(by_row(labels, data.index, "labels")), "labels")
    found = torch.as_tensor(places, device=samples.device)
    require_one_per_row(found, samples.shape[-2], "labels")
    return classes, found


def _among(found: Found, classes: list[Any]) -> Tensor:
    """The samples' places in a longer list of classes."""
    own, places = found
    if own == classes:
        return places
    place_of = {label: place for place, label in enumerate(classes)}
    moved = torch.tensor([place_of[x] for x in own], dtype=places.dtype, device=places.device)
    return moved[places]


def _declared(priors: ArrayLike, present: list[Any]) -> list[Any]:
    """The classes, of which the priors may have more than the samples do."""
    names = feature_names(priors, "priors") if hasattr(priors, "items") else None
    if names is not None and not (row_index(priors) is not None and is_numbered(names)):
        is_alike = len({isinstance(name, str) for name in names}) == 1
        return sorted(names) if is_alike and set(present) < set(names) else present
    count = (as_tensor(priors, "priors").shape or (0,))[-1]
    if count > len(present) and set(present) <= set(range(count)):
        return list(range(count))
    return present


@uncompiled(_WHY_EAGER)
def _read(
    labels: ArrayLike, priors: ArrayLike | None, data: Data, unite: Callable[..., Any] | None
) -> tuple[Partition, Tensor | None]:
    found = _find_classes(labels, data)
    classes = found[0] if unite is None else unite(found[0])
    if not classes and priors is None and data.count:
        raise ValueError(
            "labels is an empty batch, which names no class; give priors to count them."
        )
    log_priors = None
    if priors is not None:
        classes = _declared(priors, classes)
        log_priors = read_log_priors(in_class_order(priors, classes), len(classes), data.samples)
    return Partition(_among(found, classes), len(classes)), log_priors


def _without_reading(
    labels: Tensor, priors: ArrayLike, samples: Tensor
) -> tuple[Partition, Tensor]:
    """What `_read` gives, with NaN priors in place of its errors."""
    count = (as_tensor(priors, "priors").shape or (0,))[-1]
    log_priors, whole = read_log_priors(priors, count, samples), _whole_numbers(labels, samples)
    ordered, order = whole.flatten().sort()
    steps = (ordered.diff(prepend=ordered[:1]) != 0).cumsum(0)
    ranks = steps.scatter(0, order, steps).view_as(whole)
    are_places = (ordered[0] >= 0) & (ordered[-1] < count)
    is_valid = (are_places | (steps[-1] == count - 1)) & (whole == labels).all()
    places = whole.where(are_places, ranks).clamp_max(count - 1)
    return Partition(places, count), log_priors.where(is_valid, math.nan)


def read_classes(
    labels: ArrayLike,
    priors: ArrayLike | None,
    data: Data,
    unite: Callable[[list[Any]], list[Any]] | None = None,
) -> tuple[Partition, Tensor | None]:
    """The samples' classes and any log priors. `unite` adds the classes of other shards."""
    is_counted = isinstance(labels, Tensor) and isinstance(priors, Tensor | list | tuple)
    if is_counted and (is_traced() or not readable(unwrapped(labels))):
        return _without_reading(labels, priors, data.samples)
    return _read(labels, priors, data, unite)
