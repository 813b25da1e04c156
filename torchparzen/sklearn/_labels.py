"""Labels in the estimators: rows whose category is new, and draws as a frame."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchparzen._codings import Codings
from torchparzen._estimate.categories import is_category
from torchparzen._estimate.estimate import Estimate
from torchparzen._frames import as_frame
from torchparzen._inputs import ArrayLike


def unseen(codings: Codings, x: Tensor) -> Tensor:
    """Which values of the rows (m, d) stand for a label that the codings lack."""
    found = x.isinf()  # the rank of an ordered feature's
    for k, coding in enumerate(codings):
        if coding is not None and not coding.is_ordered:
            found[:, k] = ~is_category(coding, x[:, k])
    return found


def log_density_without(estimate: Estimate, x: Tensor, left_out: Tensor) -> Tensor:
    """Of each row (m, d), under the estimate of only the features that are not `left_out`."""
    scores = x.new_zeros(len(x))
    patterns, groups = np.unique(left_out.cpu().numpy(), axis=0, return_inverse=True)
    for group, pattern in enumerate(patterns):
        if kept := np.flatnonzero(~pattern).tolist():
            rows = torch.as_tensor(np.flatnonzero(groups == group), device=x.device)
            scores[rows] = estimate.select(kept).at(x[rows][:, kept])
    return scores


class FrameKind(NamedTuple):
    """What it takes to make a frame like another. A pickle of it needs no frame library."""

    library: str
    dtypes: dict[Any, Any]  # Narwhals', of the columns that are more than their labels

    @classmethod
    def of(cls, X: ArrayLike) -> "FrameKind | None":
        if (frame := as_frame(X, "X")) is None:
            return None
        import narwhals.stable.v2 as nw

        dtypes = {
            key: nw.Enum(dtype.categories) if isinstance(dtype, nw.Enum) else dtype
            for key, dtype in frame.schema.items()  # type: ignore[union-attr]
            if dtype in (nw.Enum, nw.Categorical)
        }
        return cls(frame.implementation.value, dtypes)

    def holding(self, columns: dict[Any, np.ndarray]) -> Any:
        import narwhals.stable.v2 as nw

        plain: Any = {k: x.tolist() if x.dtype == object else x for k, x in columns.items()}
        frame = nw.from_dict(plain, backend=self.library)  # type: ignore[arg-type]
        typed = [frame.get_column(key).cast(dtype) for key, dtype in self.dtypes.items()]
        return (frame.with_columns(typed) if typed else frame).to_native()
