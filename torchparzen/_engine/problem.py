"""The one reduction of the library: its operands and its results.

For each query ``i``, the pair with sample ``j`` has the *term*::

    K_ij = exp(log_weights_j + pair_log_weights_ij - c_ij) · k(‖u_ij‖² / stretch_j²),
    c_ij = Σ_k penalties_k · [query_codes_ik ≠ sample_codes_jk],
    u_ij = (query_i - sample_j) / width,

which is zero if the two are in the same group. With `limits`, it is summed over the sample's
images; see `folds`. The results are ``log Σ_j K_ij`` and, given values, their mean
``Σ_j K_ij values_j / Σ_j K_ij``.
"""

from collections.abc import Callable
from itertools import zip_longest
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
from torch import Tensor


class Pairs(NamedTuple):
    """The operands. Each names its last axes: m queries, n samples, d features, c columns of
    values, f codes.

    Before those come the batch axes, which broadcast. Below the entrance there is exactly one,
    and an operand that the whole batch shares has length one along it.
    """

    queries: Annotated[Tensor, "md"]
    samples: Annotated[Tensor, "nd"]
    width: Annotated[Tensor, "d"]
    log_weights: Annotated[Tensor | None, "n"] = None  # -inf is allowed
    stretch: Annotated[Tensor | None, "n"] = None
    values: Annotated[Tensor | None, "nc"] = None
    pair_log_weights: Annotated[Tensor | None, "mn"] = None
    query_groups: Annotated[Tensor | None, "m"] = None  # int64
    sample_groups: Annotated[Tensor | None, "n"] = None
    # Log sums that the results will be added to, beside which they need less accuracy.
    floor: Annotated[Tensor | None, "m"] = None
    # Each feature's `Limits`, which hold all the points. Only for a product kernel.
    limits: Annotated[Tensor | None, "dl"] = None
    # Whole numbers that name categories, and the nats that a pair pays for each that differs.
    # A query's NaN matches every category.
    query_codes: Annotated[Tensor | None, "mf"] = None
    sample_codes: Annotated[Tensor | None, "nf"] = None
    penalties: Annotated[Tensor | None, "f"] = None

    def map(self, function: Callable[[Tensor], Tensor]) -> Pairs:
        return Pairs._make(None if field is None else function(field) for field in self)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return batch_shape_of(self, PAIR_AXES)


class Totals(NamedTuple):
    log_sum: Annotated[Tensor, "m"]
    means: Annotated[Tensor | None, "mc"] = None  # zero where the sum is zero


def declared_axes(record: type) -> tuple[str, ...]:
    """The last axes of each field of a record such as `Pairs`."""
    return tuple(
        hint.__metadata__[0] for hint in get_type_hints(record, include_extras=True).values()
    )


PAIR_AXES = declared_axes(Pairs)
TOTAL_AXES = declared_axes(Totals)


def batch_shape_of(tensors: Any, axes: tuple[str, ...]) -> tuple[int, ...]:
    """What the tensors' batch axes broadcast to. torch's own function takes far longer."""
    batch: tuple[int, ...] = ()
    for tensor, last in zip(tensors, axes, strict=True):
        if tensor is not None and tensor.ndim > len(last):
            own = tuple(tensor.shape[: -len(last)])
            if batch and own != batch:
                both = zip_longest(reversed(batch), reversed(own), fillvalue=1)
                own = tuple([a if b == 1 else b for a, b in both][::-1])
            batch = own
    return batch


def take(tensor: Tensor, dim: int, index: Tensor | slice) -> Tensor:
    if isinstance(index, slice):
        return tensor[(slice(None),) * dim + (index,)]
    if dim == 1 and len(tensor) == 1:  # torch is fastest along the first axis
        return tensor[0].index_select(0, index)[None]
    return tensor.index_select(dim, index)


def select(tensors: Any, axes: tuple[str, ...], axis: str, index: Tensor | slice) -> list[Any]:
    """Part of each tensor along a named axis, or along "b", its one batch axis."""
    if axis == "b":
        return [x if x is None or len(x) == 1 else take(x, 0, index) for x in tensors]
    return [
        take(x, 1 + last.index(axis), index) if x is not None and axis in last else x
        for x, last in zip(tensors, axes, strict=True)
    ]


def lowest_shift(dtype: torch.dtype) -> float:
    """The shift of an empty sum. It is finite, so that no -inf is subtracted from -inf."""
    return torch.finfo(dtype).min


def skipped_share(dtype: torch.dtype) -> float:
    """The most that all skipped pairs together may hold of a query's total."""
    return 1e-5 if dtype == torch.float32 else 1e-11
