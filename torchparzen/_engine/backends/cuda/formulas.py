"""Compile for Triton the formulas that all back ends share."""

from functools import cache
from types import FunctionType
from typing import Any

import triton
import triton.language as tl


@triton.jit
def root(t: tl.tensor) -> tl.tensor:
    return tl.sqrt(t)


@triton.jit
def inverse_root(t: tl.tensor) -> tl.tensor:
    return tl.where(t > 0.0, tl.rsqrt(tl.where(t > 0.0, t, 1.0)), 0.0)


@triton.jit
def log1p(t: tl.tensor) -> tl.tensor:
    """What rounding takes from a small t, as one is added, is given back to the logarithm."""
    whole = 1.0 + t
    return tl.log(whole) + tl.where(whole < 2.0, t - (whole - 1.0), 0.0)


@triton.jit
def choose(condition: tl.tensor, if_true: tl.tensor, if_false: tl.tensor) -> tl.tensor:
    return tl.where(condition, if_true, if_false)


@triton.jit
def lesser(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y)


@triton.jit
def power_of_two(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x)


@triton.jit
def floor(x: tl.tensor) -> tl.tensor:
    return tl.floor(x)


@cache
def for_triton(function: Any) -> Any:
    """The same source, with Triton's meaning for the few global names that it may use."""
    helpers = (root, inverse_root, log1p, choose, lesser, power_of_two, floor)
    names = {"tl": tl, "Any": tl} | {helper.__name__: helper for helper in helpers}
    namespace = {"__name__": function.__module__, **names}
    return triton.jit(FunctionType(function.__code__, namespace, function.__name__))
