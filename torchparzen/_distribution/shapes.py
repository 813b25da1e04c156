"""From the shapes of `torch.distributions`, (*sample, *batch, d), to rows (*batch, m, d)."""

import math
from collections.abc import Callable

from torch import Tensor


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
