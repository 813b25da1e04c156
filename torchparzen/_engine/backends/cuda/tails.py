"""A kernel's one-dimensional mass beyond a point, with small relative error however far out."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from numpy.polynomial import chebyshev

from torchparzen._engine.backends.cuda.formulas import for_triton
from torchparzen._engine.backends.cuda.tiles import BITS
from torchparzen._kernels import Compact, Kernel

PIVOT = tl.constexpr(4.0)  # the distance, in bandwidths, that `_mills_polynomial` maps to zero


class Tail(NamedTuple):
    """A compact kernel's tail is a polynomial. Another's is its profile times a factor."""

    edge: Any  # zero if there is none
    formula: Any
    coefficients: Any  # ascending; for the factor, a constant or `_mills_polynomial`
    degree: Any


def _mills_polynomial(dtype: torch.dtype) -> tuple[float, ...]:
    """P, for which the Gaussian's tail over its profile is P(q) / (u + PIVOT).

    Here q = (u - PIVOT) / (u + PIVOT). Triton has no erfc that every card and its interpreter
    share, and one minus erf would lose the tail.
    """
    q = chebyshev.chebpts1(256)
    shifted = 2 * PIVOT.value / (1 - q)
    scaled = torch.from_numpy((shifted - PIVOT.value) * math.sqrt(0.5))
    exact = torch.special.erfcx(scaled).numpy() * shifted / 2
    fit = chebyshev.chebfit(q, exact, 9 if dtype == torch.float32 else 23)
    return tuple(chebyshev.cheb2poly(fit).tolist())


@cache
def tail_of(kernel: Kernel, dtype: torch.dtype) -> Tail:
    if isinstance(kernel, Compact):
        edge, coefficients = kernel.edge, kernel.tail_coefficients()
    else:
        factors = {"gaussian": _mills_polynomial(dtype), "exponential": (0.5,)}
        edge, coefficients = 0.0, factors[kernel.name]
    return Tail(edge, for_triton(kernel.formula), coefficients, len(coefficients) - 1)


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
        log_profile, _ = tail.formula(u * u)
        if tail.degree == 0:
            factor = _polynomial(u, tail)
        else:
            ratio = 1.0 / (u + PIVOT)
            factor = ratio * _polynomial(1.0 - ratio * (2.0 * PIVOT), tail)
        mass = factor * tl.exp2(log_profile * BITS)
    return mass


@triton.jit
def mass_above(offset: tl.tensor, scale: tl.tensor, tail: Tail) -> tl.tensor:
    """`Kernel.survival`, at an offset of either sign."""
    mass = mass_beyond(tl.abs(offset), scale, tail)
    return tl.where(offset >= 0.0, mass, 1.0 - mass)
