"""Turn tables that hold labels into numbers: the samples by their own labels, and other points by
the samples'."""

import reprlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from torchparzen._codings import Coding, Codings, feature_name, united
from torchparzen._columns import Factors, factorised, is_missing, may_hold_labels
from torchparzen._compat import uncompiled
from torchparzen._frames import (
    as_frame,
    boxed,
    column_names,
    has_only_numbers,
    read_column,
    row_index,
)
from torchparzen._inputs import ArrayLike, as_numpy, as_tensor, is_plain
from torchparzen._matching import (
    Names,
    Table,
    as_table,
    by_row,
    column_order,
    feature_names,
    per_column,
    require_keys,
    stack_features,
)

_GIVE_CODES = "Labels cannot be read in a graph; give a tensor, with codes for the labels."

type Column = Any  # a Narwhals series, or an array with a value for each row


def listed_features(categorical: Any, columns: Names | None, d: int) -> list[int]:
    """The features that the argument `categorical` names, in ascending order."""
    if categorical is None or categorical is False:
        return []
    if isinstance(categorical, Mapping) or str(getattr(categorical, "dtype", "")) == "bool":
        categorical = per_column(categorical, columns, "categorical", False)
    if isinstance(categorical, Mapping):
        raise TypeError("categorical cannot be a dict here: samples has no column names.")
    given = categorical.tolist() if hasattr(categorical, "tolist") else categorical
    if given is True:
        return list(range(d))
    keys = list(given) if hasattr(given, "__iter__") and not isinstance(given, str) else [given]
    if not (keys and all(isinstance(key, bool | np.bool_) for key in keys)):
        return sorted({_feature(key, columns, d) for key in keys})
    if len(keys) != d:
        raise ValueError(f"categorical has {len(keys)} flags, but samples has {d} features.")
    return [k for k, flag in enumerate(keys) if flag]


def _feature(key: Any, columns: Names | None, d: int) -> int:
    """A column's name wins over a position, as it does in ``frame[key]``."""
    is_flag = isinstance(key, bool | np.bool_)
    if columns is not None and not is_flag and key in columns:
        return columns.index(key)
    if isinstance(key, Integral) and not is_flag and -d <= int(key) < d:
        return int(key) % d
    known = "no column names" if columns is None else f"the columns {reprlib.repr(list(columns))}"
    raise ValueError(
        f"categorical lists {key!r}, but samples has {d} features and {known}. Give indices, "
        "column names, or a bool for each feature."
    )


def _labels_of(column: Column, name: str, feature: str) -> Factors:
    found = factorised(column, f"{name}, in {feature},")
    if (found.places < 0).any():
        *batch, row = np.argwhere(np.atleast_1d(found.places < 0))[0].tolist()
        problem = f" of problem {batch}" if batch else ""
        index = None if isinstance(column, np.ndarray) else row_index(column.to_native())
        own = row if index is None else index[row : row + 1].tolist()[0]
        raise ValueError(
            f"{name} has no label in row {row}{problem}{f' (index {own!r})' * (own != row)} of "
            f"{feature}; drop such rows, or fill them with a label such as 'missing'."
        )
    return found


def _numbers_of(column: Column, name: str, feature: str) -> np.ndarray:
    if not isinstance(column, np.ndarray):
        return read_column(column, name)
    if column.dtype == object:
        values = [np.nan if is_missing(x) else x for x in column.flat]
        return as_numpy(values, f"{name}, in {feature},").reshape(column.shape).astype(float)
    return as_numpy(column, f"{name}, in {feature},")


def _side_by_side(parts: list[np.ndarray], codings: Codings, otherwise: Any) -> np.ndarray:
    """Codes take the dtype of the numbers beside them, unless it cannot hold them."""
    dtypes = [x.dtype for x, coding in zip(parts, codings, strict=True) if coding is None]
    least = np.float64 if any(x and x.needs_double for x in codings) else np.float32
    return np.stack(parts, -1, dtype=np.result_type(least, *(dtypes or [otherwise])))


def _as_objects(value: Any, columns: Names | None, name: str) -> np.ndarray:
    """A record or nested lists of them, with the last axis in the order of the `columns`."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, list | tuple):
        if not value or feature_names(_innermost(value), name) is None:
            return np.array(value, dtype=object)
        return np.stack([_as_objects(x, columns, name) for x in value])
    if isinstance(value, Mapping):
        if columns is None:
            return as_numpy(value, name)  # which says why not
        require_keys(tuple(value), columns, name)
        column_order(tuple(value), columns, name)
        return np.fromiter((value[key] for key in columns), object)
    order = column_order(feature_names(value, name), columns, name)
    series: Any = as_frame(value, name)
    values = np.array(value if series is None else series.to_list(), dtype=object)
    return values if order is None else values[..., order]


def _innermost(value: Any) -> Any:
    """The first element of nested lists."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value


def _is_array_of_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _holds_text(value: Any) -> bool:
    """Of lists only the first record is looked at: any other's text is refused as no number."""
    if isinstance(value, np.ndarray):
        if value.dtype != object:
            return value.dtype.kind in "UT"
        return any(issubclass(kind, str) for kind in set(map(type, value.flat)))
    if isinstance(value, Mapping):
        value = list(value.values())
    elif row_index(value) is not None:
        value = value.tolist()
    if not isinstance(value, list | tuple) or not value:
        return False
    if isinstance(value[0], list | tuple | Mapping | np.ndarray) or row_index(value[0]) is not None:
        return _holds_text(value[0]) or _holds_text(value[-1])
    return any(isinstance(x, str) or x is None for x in value)


def _reads_as_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _coding_of(found: Factors, is_listed: bool, is_frame: bool, owner: str) -> Coding:
    labels = found.labels
    if found.is_declared:
        return Coding.of(labels, found.is_ordered and not is_listed, is_declared=True)
    if (odd := next((x for x in labels if isinstance(x, float)), None)) is not None and is_listed:
        raise ValueError(
            f"{owner} is listed as categorical, but holds {odd!r}. Categories that are numbers "
            "must be whole; convert them to text, or to a category dtype."
        )
    if not is_listed and not all(isinstance(x, str) for x in labels):
        text = next(x for x in labels if isinstance(x, str))
        other = next(x for x in labels if not isinstance(x, str))
        raise TypeError(
            f"{owner} holds both {text!r} and {other!r}; convert it to numbers or to text, or "
            "list it in categorical."
        )
    # NumPy turns all of a mixed record into text.
    if not is_listed and not is_frame and labels and all(map(_reads_as_number, labels)):
        raise TypeError(
            f"{owner} holds numbers as text, such as {labels[0]!r}; convert it to numbers (an "
            "array of mixed columns needs dtype=object), or list it in categorical."
        )
    return Coding.of(labels)


def read_table(samples: ArrayLike, name: str, categorical: Any = None) -> Table:
    """Samples as numbers, with the codings of the columns that had labels.

    An array of numbers holds codes already. It is left as it is, and gets no codings here.
    """
    if isinstance(samples, Table | Tensor):
        return as_table(samples, name)
    if isinstance(samples, np.ndarray) or is_plain(samples):
        may_have_labels = _holds_text(samples)
    else:
        may_have_labels = categorical is not None or not has_only_numbers(samples)
    return (
        _read_labelled(samples, name, categorical) if may_have_labels else as_table(samples, name)
    )


@uncompiled(_GIVE_CODES)
def _read_labelled(samples: ArrayLike, name: str, categorical: Any) -> Table:
    samples = boxed(samples)
    is_list = isinstance(samples, list | tuple) and len(samples) > 0
    if is_list and column_names(samples[0], name) is not None:
        return _read_batch(samples, name, categorical)
    if is_list or isinstance(samples, np.ndarray):
        if not _holds_text(samples):
            return as_table(samples, name)
        names = feature_names(samples[0], name) if is_list else None
        array = _as_objects(samples, names, name)
        is_scalar, is_frame = array.ndim < 2, False
        columns = [array] if is_scalar else list(np.moveaxis(array, -1, 0))
    else:
        frame: Any = as_frame(samples, name)
        if frame is None:
            return as_table(samples, name)
        names = column_names(samples, name)
        is_scalar, is_frame = names is None, True
        if is_scalar and frame.dtype.is_nested():
            return as_table(samples, name)
        columns = [frame] if is_scalar else list(frame.iter_columns())
    own_name = getattr(samples, "name", None) if is_scalar else None
    known = names if own_name in (None, "") else (own_name,)
    listed = listed_features(categorical, known, len(columns))
    coded = [k in listed or may_hold_labels(column) for k, column in enumerate(columns)]
    if not any(coded):
        return as_table(samples, name)
    parts, codings = [], list[Coding | None]()
    for k, column in enumerate(columns):
        feature, coding = feature_name(k, known), None
        if coded[k]:
            found = _labels_of(column, name, feature)
            coding = _coding_of(found, k in listed, is_frame, f"{name}, in {feature},")
            parts.append(coding.encode(found.labels)[found.places])
        else:
            parts.append(_numbers_of(column, name, feature))
        codings.append(coding)
    values = _side_by_side(parts, tuple(codings), np.float64)
    return Table(values[..., 0] if is_scalar else values, names, row_index(samples), tuple(codings))


def _read_batch(frames: Any, name: str, categorical: Any) -> Table:
    """Frames that are the problems of a batch, which has the categories of them all."""
    columns: Any = column_names(frames[0], name)
    listed = [columns[k] for k in listed_features(categorical, columns, len(columns))]
    parts = []
    for frame in frames:
        order = column_order(column_names(frame, name), columns, name)
        own = read_table(frame, name, listed or None).codings
        parts.append(own if own is None or order is None else tuple(own[k] for k in order))
    if (codings := united(parts, columns, f"frames of {name}")) is None:
        return as_table(frames, name)
    return Table(encoded(frames, columns, codings, False, name), columns, None, codings)


def _codes_of(column: Column, coding: Coding, name: str, feature: str, may_be_codes: bool) -> Any:
    """Numbers beside labels that are not numbers can only be codes, or a mistake."""
    found = _labels_of(column, name, feature)
    labels = found.labels
    are_numbers = all(isinstance(x, int | float) for x in labels)
    if are_numbers and not coding.has_numbers and may_be_codes:
        return np.array(labels, float)[found.places]
    are_text = all(isinstance(x, str) for x in labels)
    clashes = are_numbers > coding.has_numbers or (
        are_text and coding.has_numbers > coding.has_text
    )
    if clashes and labels and coding.labels:
        raise TypeError(
            f"{name} holds {labels[0]!r} in {feature}, where the samples have labels such as "
            f"{coding.labels[0]!r}. Give labels of that kind, or codes in a tensor or an array."
        )
    return coding.encode(labels)[found.places]


def _encoded_dict(points: Mapping[Any, Any], columns: Names, codings: Codings, name: str) -> Any:
    require_keys(tuple(points), columns, name)
    column_order(tuple(points), columns, name)
    values = [points[key] for key in columns]
    index = next((x for x in map(row_index, values) if x is not None), None)
    for k, coding in enumerate(codings):
        value = values[k] = by_row(values[k], index, f"Feature {k} of {name}", "the first")
        if coding is not None and not isinstance(value, Tensor):
            column: Column = as_frame(boxed(value), name)
            column = _as_objects(value, None, name) if column is None else column
            is_array = isinstance(value, np.ndarray)
            codes = np.asarray(_codes_of(column, coding, name, feature_name(k, columns), is_array))
            values[k] = codes if coding.needs_double else codes.tolist()  # a list sets no dtype
    return stack_features(values, name)


def encoded(
    points: ArrayLike, columns: Names | None, codings: Codings, is_scalar: bool, name: str
) -> ArrayLike:
    """Points in any form as numbers (..., d), or (...) if `is_scalar`, in the samples' order."""
    first = _innermost(points)
    if isinstance(first, Tensor) or _is_array_of_numbers(first):
        return points
    return _encoded(boxed(points), columns, codings, is_scalar, name)


@uncompiled(_GIVE_CODES)
def _encoded(
    points: ArrayLike, columns: Names | None, codings: Codings, is_scalar: bool, name: str
) -> ArrayLike:
    first = _innermost(points)
    if isinstance(points, Mapping) and columns is not None:
        stacked = _encoded_dict(points, columns, codings, name)
        return as_tensor(stacked, name)[..., 0] if is_scalar else stacked
    found = column_names(first, name)
    if found is not None and first is not points:
        return np.stack([encoded(x, columns, codings, is_scalar, name) for x in points])
    frame: Any = as_frame(points, name) if found is not None or is_scalar else None
    if found is not None:
        parts = list(frame.iter_columns())
        parts = [parts[k] for k in column_order(found, columns, name) or range(len(parts))]
    elif frame is not None:
        parts = [frame]
    else:
        array = _as_objects(points, None if is_scalar else columns, name)
        if not is_scalar and array.shape == (0,):
            return []
        parts = [array] if is_scalar else [array[..., k] for k in range((array.shape or (0,))[-1])]
    if len(parts) != len(codings):
        raise ValueError(
            f"{name} has {len(parts)} values for each point, but samples has {len(codings)} "
            "features. Rows are points, and all must have the same length."
        )
    is_bare = frame is None and feature_names(first, name) is None
    for k, coding in enumerate(codings):
        feature = feature_name(k, columns or found)
        if coding is None:
            parts[k] = _numbers_of(parts[k], name, feature)
        else:
            parts[k] = _codes_of(parts[k], coding, name, feature, is_bare)
    values = _side_by_side(parts, codings, np.float32 if frame is not None else np.float64)
    values = values[..., 0] if is_scalar and found is None else values
    # Python's numbers have no dtype, and stay so.
    return (
        values.tolist()
        if frame is None and isinstance(first, str | int | float | Mapping)
        else values
    )
