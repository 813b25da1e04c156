"""From the shapes of `torch.distributions`, (*sample, *batch, d), to rows (*batch, m, d)."""

import math
from collections.abc import Callable

from torch import Tensor

from torchparzen._compat import is_traced

PART = 2**19  # entries of a table of values × samples that are written out at a time


def stacked(points: Tensor, batch_axes: int) -> tuple[Tensor, tuple[int, ...]]:
    """Points as (m, *batch, columns), where `batch` has this many axes; and the shape of m."""
    shape = (1,) * (batch_axes + 1 - points.ndim) + tuple(points.shape)
    leading = shape[: len(shape) - batch_axes - 1]
    return points.reshape(math.prod(leading), *shape[len(leading) :]), leading


def over_points(function: Callable[[Tensor], Tensor], points: Tensor, batch_axes: int) -> Tensor:
    """Apply a function from (*batch, m, columns) to (*batch, m), expanding nothing."""
    if batch_axes == 0 and points.ndim == 2:
        return function(points)
    rows, leading = stacked(points, batch_axes)
    result = function(rows.movedim(0, -2)).movedim(-1, 0)
    return result.reshape((*leading, *result.shape[1:]))


def in_parts(function: Callable[[Tensor], Tensor], rows: Tensor, step: int) -> Tensor:
    """Apply a function whose result runs along its rows to about `step` of them at a time."""
    step = max(step, 1)
    if is_traced() or len(rows) <= step:
        return function(rows)
    first = function(rows[:step])
    # One tensor: small results left between the large temporaries would fragment the heap.
    whole = first.new_empty((len(rows), *first.shape[1:]))
    whole[:step] = first
    for start in range(step, len(rows), step):
        whole[start : start + step] = function(rows[start : start + step])
    return whole
