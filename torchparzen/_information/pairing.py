"""Read the two sides of a mutual information as one table."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchparzen._encoding import listed_features, read_table
from torchparzen._frames import column_names
from torchparzen._inputs import ArrayLike, align, as_rows
from torchparzen._matching import Table, feature_names, pair_up
from torchparzen._tensors import broadcast_batches


class Paired(NamedTuple):
    table: Table
    split: int  # the number of features of `a`
    categorical: list[bool] | None  # for each feature, whether it was listed


def _width(side: Any, name: str) -> int:
    """The number of features, which is needed before labels can be read."""
    names = column_names(side, name)
    if isinstance(side, list | tuple) and side:
        names = feature_names(side[0], name)
    if names is not None:
        return len(names)
    shape = side.shape if hasattr(side, "shape") else np.array(side, dtype=object).shape
    return shape[-1] if len(shape) > 1 else 1


def _has_only_codes(table: Table) -> bool:
    return all(x is not None and not x.needs_double for x in table.codings or [None])


def read_pair(a: ArrayLike, b: ArrayLike, categorical: Any) -> Paired:
    b, columns, index = pair_up(a, b)
    sides, flags = {"a": a, "b": b}, None
    listed: dict[str, Any] = {}
    if categorical is not None:
        split = _width(a, "a")
        d = split + _width(b, "b")
        features = listed_features(categorical, columns, d)
        flags = [k in features for k in range(d)]
        listed = {"a": flags[:split], "b": flags[split:]}
    tables = [
        Table(x, None, None) if isinstance(x, Tensor) else read_table(x, name, listed.get(name))
        for name, x in sides.items()
    ]
    for name, table, other in zip("ab", tables, tables[::-1], strict=True):
        # Codes take the dtype of the numbers beside them.
        is_narrowed = _has_only_codes(table) and not _has_only_codes(other)
        sides[name] = np.asarray(table.values, np.float32) if is_narrowed else table.values
    first, second = (as_rows(x, name) for x, name in zip(align(**sides), "ab", strict=True))
    if first.shape[-2] != second.shape[-2]:
        raise ValueError(
            f"a has {first.shape[-2]} rows and b {second.shape[-2]}, but they must be paired."
        )
    batch = broadcast_batches(a=first.shape[:-2], b=second.shape[:-2])
    joined = torch.cat([x.expand(*batch, *x.shape[-2:]) for x in (first, second)], -1)
    left, right = (
        table.codings or (None,) * x.shape[-1]
        for table, x in zip(tables, (first, second), strict=True)
    )
    codings = left + right if any(left + right) else None
    return Paired(Table(joined, columns, index, codings), first.shape[-1], flags)
