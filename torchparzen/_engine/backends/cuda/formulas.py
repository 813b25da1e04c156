"""Compile for Triton the formulas that all back ends share."""

from functools import cache
from typing import Any

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.rebind import rebind


@triton.jit
def root(t: tl.tensor) -> tl.tensor:
    return tl.sqrt(t)


@triton.jit
def inverse_root(t: tl.tensor) -> tl.tensor:
    return tl.where(t > 0.0, tl.rsqrt(tl.where(t > 0.0, t, 1.0)), 0.0)


@cache
def for_triton(function: Any) -> Any:
    names = {"tl": tl, "Any": tl, "root": root, "inverse_root": inverse_root}
    return triton.jit(rebind(function, names))
