"""Read one column of labels, from a frame or an array, without a step of Python for each row."""

from typing import Any, NamedTuple

import numpy as np
lazy import narwhals.stable.v2 as nw

from torchparzen._codings import plain_label
from torchparzen._frames import row_index


class Factors(NamedTuple):
    """A column as its distinct labels, and the place of each row's among them."""

    labels: list[Any]
    places: np.ndarray  # -1 where the label is missing
    is_declared: bool = False  # the labels are the dtype's, and some may be in no row
    is_ordered: bool = False


def is_missing(label: Any) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas' NA, which is neither equal to itself nor unequal
        return True


def _tidied(found: Factors) -> Factors:
    """With plain labels, once each, and none that stands for a missing one."""
    place_of: dict[Any, int] = {}
    moves = [
        -1 if is_missing(x) else place_of.setdefault(plain_label(x), len(place_of))
        for x in found.labels
    ]
    return found._replace(labels=list(place_of), places=np.array([*moves, -1])[found.places])


def _of_array(column: np.ndarray) -> Factors:
    if column.dtype.kind in "biuf":
        labels, places = np.unique(np.asarray(column), return_inverse=True)
        return Factors(labels.tolist(), np.where(np.ma.getmaskarray(column), -1, places))
    values = column.ravel().tolist()  # hashing is far quicker than sorting text
    place_of = {label: place for place, label in enumerate(dict.fromkeys(values))}
    places = np.fromiter(map(place_of.__getitem__, values), np.int64, len(values))
    return Factors(list(place_of), places.reshape(column.shape))


def _of_pandas(column: Any) -> Factors:
    if hasattr(column, "cat"):
        categories = column.cat
        labels, places = categories.categories.tolist(), categories.codes.to_numpy()
        return Factors(labels, places, True, bool(categories.ordered))
    places, labels = column.factorize()
    return Factors(labels.tolist(), places)


def _of_arrow(column: Any) -> Factors:
    is_declared = hasattr(column.type, "ordered")
    whole = (column if is_declared else column.dictionary_encode()).combine_chunks()
    places = whole.indices.cast("int64").fill_null(-1).to_numpy()
    return Factors(whole.dictionary.to_pylist(), places, is_declared, whole.type.ordered)


def _of_series(column: nw.Series[Any]) -> Factors:
    native, dtype = column.to_native(), column.dtype
    if row_index(native) is not None and hasattr(native, "cat"):
        return _of_pandas(native)
    if hasattr(getattr(native, "dtype", None), "pyarrow_dtype") and dtype == nw.Categorical:
        return _of_arrow(nw.dependencies.get_pyarrow().chunked_array([native.array]))
    if row_index(native) is not None:
        return _of_pandas(native)
    if column.implementation.is_pyarrow():
        return _of_arrow(native)
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        is_plain = (dtype.is_numeric() or dtype == nw.Boolean) and not column.null_count()
        return _of_array(column.to_numpy() if is_plain else np.fromiter(column.to_list(), object))
    # Polars' categoricals share their labels with other columns, so only an enum declares any.
    if not (is_declared := dtype == nw.Enum):
        column = column.cast(nw.String)
        column = column.cast(nw.Enum(column.drop_nulls().unique().to_list()))
    enum: Any = column.dtype
    places = nw.from_native(column.to_native().to_physical(), series_only=True).cast(nw.Int64)
    return Factors(list(enum.categories), places.fill_null(-1).to_numpy(), is_declared)


def factorised(column: nw.Series[Any] | np.ndarray, owner: str) -> Factors:
    try:
        found = _tidied(_of_array(column) if isinstance(column, np.ndarray) else _of_series(column))
    except (TypeError, NotImplementedError) as error:
        raise TypeError(f"{owner} holds values that cannot be labels: {error}") from None
    if found.labels and all(isinstance(x, bool) for x in found.labels) and not found.is_declared:
        places = np.array([*found.labels, -1], np.int64)[found.places]
        return Factors([False, True], places, is_declared=True)
    return found


def may_hold_labels(column: nw.Series[Any] | np.ndarray) -> bool:
    """By its dtype, or for Python objects by whether any is text or all are bools."""
    if isinstance(column, np.ndarray):
        return column.dtype.kind in "UT" or (column.dtype == object and _has_labels(column))
    native = column.to_native()
    if row_index(native) is not None and native.dtype == object:
        return _has_labels(native.to_numpy())
    return column.dtype in (nw.String, nw.Boolean, nw.Categorical, nw.Enum)


def _has_labels(values: np.ndarray) -> bool:
    kinds = set(map(type, values.flat))
    if any(issubclass(kind, str) for kind in kinds):
        return True
    if kinds.isdisjoint((bool, np.bool_)):
        return False
    return all(isinstance(x, bool | np.bool_) or is_missing(x) for x in values.flat)
