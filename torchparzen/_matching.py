"""Put labelled arguments in the samples' order: features by name, and rows by index.

Where either side has no labels, position decides.
"""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchparzen._codings import Codings
from torchparzen._frames import as_list, column_names, read_frame, row_index
from torchparzen._inputs import ArrayLike, align, as_numpy, is_plain

type Names = tuple[Any, ...]


class Table(NamedTuple):
    """Samples with their labels set apart."""

    values: ArrayLike
    columns: Names | None
    rows: Any  # a pandas index, or None
    codings: Codings | None = None  # given if `values` hold codes in place of labels


def as_table(samples: ArrayLike, name: str) -> Table:
    if isinstance(samples, Table):
        return samples
    if isinstance(samples, list | tuple) and samples:  # which may be records, or a batch of frames
        columns = feature_names(samples[0], name)
        return Table(by_column(samples, columns, name), columns, None)
    array = read_frame(samples, name)
    values = samples if array is None else array
    return Table(values, column_names(samples, name), row_index(samples))


def _shown(labels: Any) -> str:
    return reprlib.repr(list(labels[:7]))


def feature_names(value: Any, name: str) -> Names | None:
    """The labels along the last axis: a frame's columns, a Series' index or a dict's keys."""
    if isinstance(value, Mapping):
        return tuple(value)
    if (index := row_index(value)) is not None and value.ndim == 1:
        return tuple(index.tolist())
    return column_names(value, name)


def is_numbered(names: Names) -> bool:
    """Whether these are the labels that pandas gives when it is given none."""
    return bool(names) and names == tuple(range(len(names)))


def _are_unrelated(found: Names, columns: Names) -> bool:
    """Whether one side has names and the other only the default numbers."""
    return (is_numbered(found) or is_numbered(columns)) and not (
        all(isinstance(label, int) for label in (*found, *columns))
    )


def _unknown(labels: Names, known: Names) -> list[Any]:
    lookup = set(known)
    return [label for label in labels if label not in lookup]


def column_order(
    found: Names | None, columns: Names | None, name: str, owner: str = "samples"
) -> list[int] | None:
    """The place of each of the samples' columns among those `found`; None to leave them be."""
    if found is None or columns is None or found == columns:
        return None
    place_of = {label: place for place, label in enumerate(found)}
    if len(found) == len(place_of) == len(columns) and place_of.keys() == set(columns):
        return [place_of[label] for label in columns]
    if _are_unrelated(found, columns):
        return None
    missing = _unknown(columns, found)
    extra = _unknown(found, columns)
    causes = [f"lacks {_shown(missing)}"] * bool(missing) + [f"adds {_shown(extra)}"] * bool(extra)
    raise ValueError(
        f"{name} has columns {_shown(found)}, but {owner} has {_shown(columns)}: it "
        f"{' and '.join(causes) or 'repeats a name'}. Give each name once, or give one of the "
        "two as an array to go by position."
    )


def require_keys(keys: Names, columns: Names, name: str) -> None:
    if unknown := _unknown(keys, columns):
        raise ValueError(
            f"{name} names {_shown(unknown)}, but samples has the columns {_shown(columns)}."
        )


def stack_features(values: Sequence[ArrayLike], name: str) -> ArrayLike:
    """A number or an array for each feature, side by side. Numbers and lists stay plain."""
    index = next((x for x in map(row_index, values) if x is not None), None)
    parts = {
        f"Feature {k} of {name}": by_row(x, index, f"Feature {k} of {name}", "the first")
        for k, x in enumerate(values)
    }
    tensors = align(**parts)
    if len(shapes := {tuple(x.shape) for x in tensors if x.ndim}) > 1 or not tensors:
        raise ValueError(
            f"{name} must hold numbers or arrays of one shape, not shapes {sorted(shapes)}."
        )
    stacked = torch.stack(torch.broadcast_tensors(*tensors), -1)
    if any(isinstance(x, Tensor) for x in values):
        return stacked
    return stacked.tolist() if all(map(is_plain, values)) else stacked.numpy()


def by_column(value: ArrayLike, columns: Names | None, name: str) -> ArrayLike:
    """Points or lengths, with their last axis in the order of the samples' columns."""
    if columns is None or isinstance(value, Tensor | np.ndarray):
        return value
    if isinstance(value, list | tuple):  # which may hold records
        is_labelled = value and feature_names(value[0], name) is not None
        return [by_column(x, columns, name) for x in value] if is_labelled else value
    found = feature_names(value, name)
    order = column_order(found, columns, name)
    if isinstance(value, Mapping):
        require_keys(tuple(value), columns, name)
        return stack_features([value[label] for label in columns], name)
    return value if order is None else as_numpy(value, name)[..., order]


def per_column(value: Any, columns: Names | None, name: str, default: Any) -> Any:
    """A setting for each feature as a list, in which columns that are not named get `default`."""
    found = feature_names(value, name)
    if found is None:
        return value if isinstance(value, Tensor) else as_list(value, name)
    if isinstance(value, Mapping):
        values = list(value.values())
    elif column_names(value, name) is None:
        values = value.tolist()
    elif len(value) == 1:  # a summary, as `frame.min()` gives in Polars
        values = as_numpy(value, name)[0].tolist()
    else:
        raise ValueError(f"{name} is a frame of several rows; give one value for each feature.")
    if columns is None or found == columns:
        return value if columns is None and isinstance(value, Mapping) else values
    if not isinstance(value, Mapping) and _are_unrelated(found, columns):
        return values
    require_keys(found, columns, name)
    if len(given := dict(zip(found, values, strict=True))) < len(found):
        raise ValueError(f"{name} names a column twice: {_shown(found)}.")
    return [given.get(label, default) for label in columns]


def _is_one_pair(series: Any, columns: Names | None) -> bool:
    """Whether a Series is (low, high), as ``column.agg(["min", "max"])`` is."""
    named = tuple(series.index)
    is_by_column = not is_numbered(named) and len(_unknown(named, columns or ())) < len(named)
    return series.dtype != object and not is_by_column


def domain_by_column(bounds: Any, periodic: Any, columns: Names | None) -> tuple[Any, Any]:
    """`bounds` as (low, high), and `periodic`, with nothing left that has labels."""
    named = feature_names(bounds, "bounds")
    if column_names(bounds, "bounds") is not None:
        if len(limits := as_numpy(by_column(bounds, columns, "bounds"), "bounds")) != 2:
            raise ValueError("A frame of bounds must have two rows, the lows and the highs.")
        bounds = limits.tolist()
    elif named is not None and not isinstance(bounds, Mapping) and _is_one_pair(bounds, columns):
        bounds = bounds.tolist()
    elif named is not None:
        require_keys(named, columns or (), "bounds")
        pairs = per_column(bounds, columns, "bounds", (None, None))
        if not all(np.shape(pair) == (2,) for pair in pairs):
            raise ValueError(f"bounds must give (low, high) for each name, not {bounds!r}.")
        bounds = tuple(zip(*pairs, strict=True))
    elif isinstance(bounds, list | tuple):
        bounds = tuple(per_column(limit, columns, "bounds", None) for limit in bounds)
    return bounds, per_column(periodic, columns, "periodic", False)


def row_order(found: Any, index: Any, name: str, owner: str = "samples") -> np.ndarray | None:
    """The place of each label of `index` in the index `found`; None to leave the rows be.

    Indexes that merely overlap are refused: one of them has usually been filtered or reset,
    and its labels no longer mean the same rows.
    """
    if found is None or index is None or found.equals(index):
        return None
    cause = "they hold different labels"
    if len(found) == len(index) and found.nlevels == index.nlevels:
        if not (found.is_unique and index.is_unique):
            cause = "a repeated label cannot be matched"
        elif ((order := found.get_indexer(index)) >= 0).all():
            return order
    raise ValueError(
        f"The index of {name} is {_shown(found)} ({len(found)} rows) and that of {owner} "
        f"{_shown(index)} ({len(index)} rows), but {cause}. Give both the same index, or pass "
        "one as .to_numpy() to pair the rows by position."
    )


def by_row(value: ArrayLike, index: Any, name: str, owner: str = "samples") -> ArrayLike:
    """A value for each row, in the order of `index`. A frame is a batch, with rows as columns."""
    if isinstance(value, list | tuple) and value and row_index(value[0]) is not None:
        return [by_row(x, index, name, owner) for x in value]
    if index is None or (found := row_index(value)) is None:
        return value
    if value.ndim == 2 and len(found := value.columns) != len(index):
        return value  # the fault is in its shape
    order = row_order(found, index, name, owner)
    return value if order is None else value.take(order, axis=value.ndim - 1)


def require_same_order(value: ArrayLike, index: Any, name: str, owner: str) -> None:
    """Where position must decide, refuse an index that shows the same rows in another order."""
    if index is None or (found := row_index(value)) is None or found.equals(index):
        return
    if len(found) == len(index) and set(found.tolist()) == set(index.tolist()):
        raise ValueError(
            f"The index of {name} has the labels of {owner} in another order, but scikit-learn "
            f"pairs rows by position. Pass {name}.loc[{owner}.index] to pair them by label, or "
            f"{name}.to_numpy() by position."
        )


def _names_of_half(half: ArrayLike, name: str) -> Names | None:
    own = getattr(half, "name", None) if len(getattr(half, "shape", ())) == 1 else None
    return column_names(half, name) if own in (None, "") else (own,)


def pair_up(a: ArrayLike, b: ArrayLike) -> tuple[ArrayLike, Names | None, Any]:
    """`b` in the order of the rows of `a`, and the columns and the index of both side by side."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return b, None, None
    first, second, index = _names_of_half(a, "a"), _names_of_half(b, "b"), row_index(a)
    if (order := row_order(row_index(b), index, "b", "a")) is not None:
        b = b.take(order)
    columns = None if first is None or second is None else first + second
    return b, columns, row_index(b) if index is None else index
