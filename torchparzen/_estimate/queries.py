"""Take a formula for finite rows to queries of any shape and any value."""

import math
from collections.abc import Callable

from torch import Tensor

from torchparzen._compat import readable
from torchparzen._inputs import all_finite

type LogDensity = Callable[[Tensor], Tensor]  # from queries (*batch, m, d) to (*batch, m)


def over_any_shape(function: LogDensity, points: Tensor, is_batched: bool) -> Tensor:
    """Apply a function to points (..., d) by the shape rules of `log_density`."""
    if points.ndim == 2 or (is_batched and points.ndim > 2):
        return function(points)
    result = function(points.reshape(-1, points.shape[-1]))
    return result.reshape(result.shape[:-1] + points.shape[:-1])


def made_finite(x: Tensor, samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The queries with a sample in place of each that is not finite; which rows were finite;
    and each row's largest magnitude, which is NaN if the row holds one."""
    size = x.detach().abs().amax(-1)
    finite = size < math.inf
    stand_in = samples.detach()[(0,) * (samples.ndim - 1)] if samples.numel() else x.new_zeros(())
    return x.where(finite[..., None], stand_in), finite, size


def at_any_value(formula: LogDensity, x: Tensor, samples: Tensor, may_sync: bool = False) -> Tensor:
    """A log density at any queries: NaN gives NaN and infinity -inf, in its own row alone."""
    # Looking before the sum lets the host go on, to a backward pass say, while a GPU works.
    if (x.is_cpu or may_sync) and readable(x) and all_finite(x):
        return formula(x)
    x, finite, size = made_finite(x, samples)
    return formula(x).where(finite, -size)
