"""A kernel's one-dimensional mass beyond a point, with small relative error however far out."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from numpy.polynomial import chebyshev
from torch import Tensor

from torchparzen._engine.backends.cuda.formulas import for_triton
from torchparzen._engine.backends.cuda.tiles import BITS
from torchparzen._kernels import Compact, Kernel, Student


class Tail(NamedTuple):
    """A compact kernel's tail is a polynomial. Another's is a factor on a profile or power."""

    edge: Any  # zero if there is none
    pivot: Any  # the distance, in bandwidths, that `_fitted` maps to zero
    power: Any  # of 1 / (u + pivot), if the tail falls as one; else zero
    formula: Any
    coefficients: Any  # ascending; for the factor, a constant or `_fitted`
    degree: Any


def _fitted(
    function: Callable[[Tensor], Tensor], pivot: float, power: int, degree: int
) -> tuple[float, ...]:
    """P, for which a function of u is P(q) / (u + pivot)^power, with q = (u - pivot) / (u + pivot).

    Triton has no erfc or arctangent that every card and its interpreter share, and subtracting
    from one would lose the tail.
    """
    q = chebyshev.chebpts1(256)
    shifted = 2 * pivot / (1 - q)
    exact = function(torch.from_numpy(shifted - pivot)).numpy() * shifted**power
    return tuple(chebyshev.cheb2poly(chebyshev.chebfit(q, exact, degree)).tolist())


def _mills_ratio(u: Tensor) -> Tensor:
    """The Gaussian's tail over its profile."""
    return torch.special.erfcx(u * math.sqrt(0.5)) / 2


@cache
def tail_of(kernel: Kernel, dtype: torch.dtype) -> Tail:
    edge, pivot, power, single = 0.0, 4.0, 0, dtype == torch.float32
    if isinstance(kernel, Compact):
        edge, coefficients = kernel.edge, kernel.tail_coefficients()
    elif isinstance(kernel, Student):
        pivot, power = 2.0, kernel.degrees
        coefficients = _fitted(kernel.tail, pivot, power, 19 if single else 43)
    else:
        mills = _fitted(_mills_ratio, pivot, 1, 9 if single else 23)
        coefficients = {"gaussian": mills, "exponential": (0.5,)}[kernel.name]
    return Tail(edge, pivot, power, for_triton(kernel.formula), coefficients, len(coefficients) - 1)


@triton.jit
def _polynomial(x: tl.tensor, tail: Tail) -> tl.tensor:
    value = tl.full(x.shape, tail.coefficients[tail.degree], x.dtype)
    for power in tl.static_range(tail.degree - 1, -1, -1):
        value = tl.fma(value, x, tl.full((), tail.coefficients[power], x.dtype))
    return value


@triton.jit
def mass_beyond(distance: tl.tensor, scale: tl.tensor, tail: Tail) -> tl.tensor:
    """`Kernel.tail` at a distance that is not negative, and may be infinite."""
    inverse = 1.0 / scale
    if tail.edge > 0.0:
        # Subtracted before scaling, which would round a point on the edge to either side.
        gap = tl.maximum(scale * tail.edge - distance, 0.0)
        mass = _polynomial(gap * inverse, tail)
    else:
        u = distance * inverse
        if tail.degree == 0:
            factor = _polynomial(u, tail)
        else:
            ratio = 1.0 / (u + tail.pivot)
            factor = ratio * _polynomial(1.0 - ratio * (2.0 * tail.pivot), tail)
        if tail.power > 0:
            mass = factor
            for _ in tl.static_range(tail.power - 1):
                mass *= ratio
        else:
            log_profile, _ = tail.formula(u * u, 1)
            mass = factor * tl.exp2(log_profile * BITS)
    return mass


@triton.jit
def mass_above(offset: tl.tensor, scale: tl.tensor, tail: Tail) -> tl.tensor:
    """`Kernel.survival`, at an offset of either sign."""
    mass = mass_beyond(tl.abs(offset), scale, tail)
    return tl.where(offset >= 0.0, mass, 1.0 - mass)
