"""The training rows that an estimator keeps, so that `partial_fit` can add to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchparzen._codings import Codings, united
from torchparzen._matching import Names


class Rows(NamedTuple):
    """Validated, and free of the caller's arrays."""

    values: np.ndarray  # (n, d), with codes in place of labels
    codings: Codings | None
    y: Any = None
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    index: Any = None  # only if per-sample factors are to be matched by it


def _kind(values: np.ndarray | None) -> str:
    if values is None:
        return "none"
    kind = "text" if isinstance(values.flat[0], str) else "numbers"
    return kind if values.ndim == 1 else f"{values.shape[1]} columns of {kind}"


def require_alike(first: Rows, later: Rows) -> None:
    """NumPy would join numbers and text by turning the numbers into text."""
    for name in ("y", "groups"):
        before, now = (_kind(getattr(rows, name)) for rows in (first, later))
        if before != now:
            raise ValueError(f"For {name}, the earlier rows had {before}, but these have {now}.")


def common_codings(parts: Sequence[Codings | None], columns: Names | None) -> Codings | None:
    return united(parts, columns, "batches of X")


def _recoded(rows: Rows, codings: Codings | None) -> np.ndarray:
    values = rows.values.copy()
    for k, (own, common) in enumerate(zip(rows.codings or (), codings or (), strict=True)):
        if own is not None and common is not None and own != common:
            values[:, k] = common.encode(own.labels)[own.places(values[:, k])]
    return values


def joined(batches: Sequence[Rows], codings: Codings | None) -> Rows:
    """Under the batches' common `codings`. A row that was given no weight has a weight of one."""
    first = batches[0]
    if len(batches) == 1:
        return first
    weights = [np.ones(len(x.values)) if x.weights is None else x.weights for x in batches]
    indices = [x.index for x in batches]
    return Rows(
        np.concatenate([_recoded(x, codings) for x in batches]),
        codings,
        None if first.y is None else np.concatenate([x.y for x in batches]),
        None if all(x.weights is None for x in batches) else np.concatenate(weights),
        None if first.groups is None else np.concatenate([x.groups for x in batches]),  # type: ignore[misc]
        None if any(x is None for x in indices) else first.index.append(indices[1:]),
    )
