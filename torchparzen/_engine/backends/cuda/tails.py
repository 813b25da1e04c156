"""A kernel's one-dimensional mass beyond a point, with small relative error however far out."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.formulas import for_triton
from torchparzen._engine.backends.cuda.tiles import BITS
from torchparzen._engine.tails import fit_tail
from torchparzen._kernels import Kernel


class Tail(NamedTuple):
    """A `TailFit`, with the kernel's formula."""

    edge: Any
    degrees: Any
    pivot: Any
    coefficients: Any
    degree: Any
    formula: Any


@cache
def tail_of(kernel: Kernel, dtype: torch.dtype) -> Tail:
    fit = fit_tail(kernel, dtype)
    return Tail(*fit, len(fit.coefficients) - 1, for_triton(kernel.formula))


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
        if tail.degrees > 0:
            fall = 1.0 / (u * u + tail.degrees)
            mass = factor * fall * fall
        else:
            log_profile, _ = tail.formula(u * u, 1)
            mass = factor * tl.exp2(log_profile * BITS)
    return mass


@triton.jit
def mass_above(offset: tl.tensor, scale: tl.tensor, tail: Tail) -> tl.tensor:
    """`Kernel.survival`, at an offset of either sign."""
    mass = mass_beyond(tl.abs(offset), scale, tail)
    return tl.where(offset >= 0.0, mass, 1.0 - mass)
