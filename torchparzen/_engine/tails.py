"""Polynomials for a kernel's one-dimensional mass beyond a point, which the fused kernels evaluate.

Their relative error is small however far out the point is.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from torchparzen._kernels import Compact, Kernel, Student


class TailFit(NamedTuple):
    """A compact kernel's tail is a polynomial. Another's is a factor times how it falls.

    That is the profile, or for the student kernel 1 / (degrees + u²)².
    """

    edge: float  # zero if there is none
    degrees: int  # likewise
    pivot: float  # the distance, in bandwidths, that `_fitted` maps to zero
    coefficients: tuple[float, ...]  # ascending; for the factor, a constant or `_fitted`


def _fitted(function: Callable[[Tensor], Tensor], pivot: float, degree: int) -> tuple[float, ...]:
    """P, for which a function of u is P(q) / (u + pivot), with q = (u - pivot) / (u + pivot).

    Neither compiler has a vectorised erfc or arctangent everywhere, and subtracting from one would
    lose the tail.
    """
    q = chebyshev.chebpts1(256)
    shifted = 2 * pivot / (1 - q)
    exact = function(torch.from_numpy(shifted - pivot)).numpy() * shifted
    return tuple(chebyshev.cheb2poly(chebyshev.chebfit(q, exact, degree)).tolist())


def _mills_ratio(u: Tensor) -> Tensor:
    """The Gaussian's tail over its profile."""
    return torch.special.erfcx(u * math.sqrt(0.5)) / 2


@cache
def fit_tail(kernel: Kernel, dtype: torch.dtype) -> TailFit:
    single = dtype == torch.float32
    if isinstance(kernel, Compact):
        return TailFit(kernel.edge, 0, 4.0, kernel.tail_coefficients())
    if isinstance(kernel, Student):
        degrees = kernel.degrees
        factor = _fitted(
            lambda u: kernel.tail(u) * (degrees + u * u) ** 2, 2.0, 13 if single else 31
        )
        return TailFit(0.0, degrees, 2.0, factor)
    mills = _fitted(_mills_ratio, 4.0, 9 if single else 23)
    return TailFit(0.0, 0, 4.0, {"gaussian": mills, "exponential": (0.5,)}[kernel.name])
