"""Read the frames and series of pandas, Polars and Arrow as NumPy arrays, through Narwhals.

Narwhals is imported when a frame first needs it, so that tensors and arrays never pay for it.
"""

import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
lazy import narwhals.stable.v2 as nw

_NEVER_FRAMES = (Tensor, np.ndarray, list, tuple, int, float, str, range, np.generic, Mapping)
_STORED_INDEX = re.compile(r"__index_level_\d+__")  # how Arrow keeps the index of a pandas frame
_EXACT = 2.0**53  # float64 holds every integer below this


def _may_be_frame(value: Any) -> bool:
    return value is not None and not isinstance(value, _NEVER_FRAMES)


def as_frame(value: Any, name: str) -> nw.DataFrame[Any] | nw.Series[Any] | None:
    """A frame or a series of any library in Narwhals' terms; None for anything else."""
    if not _may_be_frame(value):
        return None
    if hasattr(type(value), "to_native") and row_index(value.to_native()) is not None:
        raise TypeError(f"{name} is wrapped, which hides its index; call .to_native() on it.")
    is_stream = False
    if (arrow := nw.dependencies.get_pyarrow()) is not None:  # Narwhals takes only chunked data
        if isinstance(value, arrow.RecordBatch):
            value = arrow.Table.from_batches([value])
        elif isinstance(value, arrow.Array):
            value = arrow.chunked_array([value])
        is_stream = isinstance(value, arrow.RecordBatchReader)
    try:
        frame = nw.from_native(value, pass_through=True, allow_series=True)
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"{name} has columns of the same name; rename them. {error}") from None
    if is_stream or isinstance(frame, nw.LazyFrame):
        remedy = "read_all" if is_stream else "collect"
        raise TypeError(f"{name} is lazy, and is needed more than once; call .{remedy}() on it.")
    if not isinstance(frame, nw.DataFrame):
        return frame if isinstance(frame, nw.Series) else None
    stored = [x for x in frame.columns if isinstance(x, str) and _STORED_INDEX.fullmatch(x)]
    return frame.drop(stored) if stored and row_index(value) is None else frame


def row_index(value: Any) -> Any:
    """The labels of the rows, or None. Only pandas and its imitators have any."""
    index = getattr(value, "index", None) if _may_be_frame(value) else None
    return index if hasattr(index, "get_indexer") else None


def column_names(value: Any, name: str) -> tuple[Any, ...] | None:
    """None unless this is a frame."""
    if not _may_be_frame(value):
        return None
    if row_index(value) is not None:
        return tuple(value.columns.tolist()) if value.ndim == 2 else None
    columns = getattr(as_frame(value, name), "columns", None)
    return None if columns is None else tuple(columns)


def as_list(value: Any, name: str) -> Any:
    """A series, an array or a tensor as Python values. Anything else stays as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    series: Any = as_frame(value, name)
    return series.to_list() if hasattr(series, "to_list") else value


def _require_exact(floats: np.ndarray, originals: Any, owner: str) -> None:
    """`originals` gives the values that the floats came from; it is seldom called."""
    if not (large := np.flatnonzero((abs(floats) >= _EXACT) & np.isfinite(floats))).size:
        return
    values = originals()
    for row in large.tolist():
        if values[row] == int(values[row]) != int(floats[row]):
            raise ValueError(
                f"{owner} with integers near {floats[row]:.3g} that float64 cannot hold; "
                "subtract an offset, or convert them yourself."
            )


def _owner(column: nw.Series[Any], name: str) -> str:
    return f"{name} has a column" + ("" if column.name in (None, "") else f" {column.name!r}")


def _from_objects(column: nw.Series[Any], name: str) -> np.ndarray:
    nulls = column.is_null().to_list()
    values = [np.nan if null else x for x, null in zip(column.to_list(), nulls, strict=True)]
    floats = np.empty(len(values))
    for row, value in enumerate(values):
        if isinstance(value, str | bytes | complex) or not hasattr(value, "__float__"):
            raise TypeError(
                f"{_owner(column, name)} that holds {value!r}; drop it or convert it to numbers."
            )
        floats[row] = value
    return floats


def read_column(column: nw.Series[Any], name: str) -> np.ndarray:
    """One column of the argument `name` as the narrowest floats that hold it. A null is NaN."""
    if (dtype := column.dtype).is_float():
        return column.to_numpy()
    nulls = column.null_count()
    if dtype.is_decimal() or dtype in (nw.Int128, nw.UInt128):
        floats = column.cast(nw.Float64).to_numpy()
    elif dtype.is_integer() or dtype == nw.Boolean:
        # Left to themselves, the libraries differ on the dtype of whole numbers with nulls.
        filled = column.fill_null(False if dtype == nw.Boolean else 0) if nulls else column
        whole = filled.to_numpy()
        floats = whole.astype(np.result_type(whole.dtype, np.float32))
        if nulls:
            floats[column.is_null().to_numpy()] = np.nan
    elif dtype in (nw.Object, nw.Unknown) or nulls == len(column):
        floats = _from_objects(column, name)
    else:
        raise TypeError(
            f"{_owner(column, name)} of dtype {dtype}; drop it or convert it to numbers."
        )
    _require_exact(floats, column.to_list, _owner(column, name))
    return floats


def boxed(value: Any) -> Any:
    """An array or an index of pandas as a Series, which Narwhals can read. Others stay."""
    is_bare = hasattr(value, "factorize") and row_index(value) is None
    return (
        sys.modules["pandas"].Series(value) if is_bare and not hasattr(value, "levels") else value
    )


def has_only_numbers(value: Any) -> bool:
    """A quick look at pandas' dtypes, which spares wrapping the frame. False if in doubt."""
    if row_index(value) is None:
        return False
    dtypes = {value.dtype} if value.ndim == 1 else set(value.dtypes.tolist())
    return all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes)


def _held_as_array(value: Any) -> np.ndarray | None:
    """Most pandas data is NumPy's numbers already, and far quicker to take whole."""
    dtypes = {value.dtype} if value.ndim == 1 else set(value.dtypes.tolist())
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return None
    if len(dtypes) < 2:
        return value.to_numpy()
    array = value.to_numpy(np.result_type(*dtypes))
    has_integers = any(dtype.kind != "f" and dtype.itemsize == 8 for dtype in dtypes)
    return None if has_integers and (abs(array) >= _EXACT).any() else array


def read_frame(value: Any, name: str) -> np.ndarray | None:
    """A frame as (rows, columns) or a series as (rows,); None for anything else."""
    if row_index(value) is not None and (array := _held_as_array(value)) is not None:
        return array
    frame: Any = as_frame(value, name)
    if frame is None:
        return None
    if hasattr(frame, "iter_columns"):
        columns = [read_column(column, name) for column in frame.iter_columns()]
        return np.stack(columns, 1) if columns else np.empty(frame.shape)
    # Identifiers must stay integers. A series of vectors, such as embeddings, is a matrix.
    is_whole = frame.dtype.is_integer() and "128" not in str(frame.dtype)
    is_vectors = frame.dtype.is_nested() and not hasattr(frame.dtype, "fields")
    if (is_whole or is_vectors) and not frame.null_count():
        array = frame.to_numpy()
        return np.array(array.tolist()) if array.dtype == object else array
    return read_column(frame, name)
