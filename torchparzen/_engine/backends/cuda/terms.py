"""What the two Triton kernels share: from squared distances to terms and running sums."""

from functools import cache
from typing import Any

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.rebind import rebind
from torchparzen._engine.problem import BITS_PER_NAT

INF = tl.constexpr(float("inf"))
BITS = tl.constexpr(BITS_PER_NAT)


@triton.jit
def root(t: tl.tensor) -> tl.tensor:
    return tl.sqrt(t)


@triton.jit
def inverse_root(t: tl.tensor) -> tl.tensor:
    return tl.where(t > 0.0, tl.rsqrt(tl.where(t > 0.0, t, 1.0)), 0.0)


@cache
def for_triton(function: Any) -> Any:
    """A formula that the back ends share, as a Triton function."""
    names = {"tl": tl, "Any": tl, "root": root, "inverse_root": inverse_root}
    return triton.jit(rebind(function, names))


@triton.jit
def log_terms(
    t: tl.tensor, bias: tl.tensor, formula: tl.constexpr, COMPACT: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    """The part of each pair's term that is kept as a logarithm, in bits."""
    # tl.full, because a bare Python number would be rounded to float32 here.
    if COMPACT:
        logs = tl.where(t < tl.full((), EDGE, t.dtype), bias, -INF)
    else:
        value, _ = formula(t)
        logs = tl.fma(value, tl.full((), BITS, t.dtype), bias)
    return logs


@triton.jit
def weigh(
    t: tl.tensor,
    logs: tl.tensor,
    shift: tl.tensor,
    formula: tl.constexpr,
    COMPACT: tl.constexpr,
    SHIFTED: tl.constexpr,
) -> Any:
    """Each pair's term, and its coefficient in the moments."""
    # Without weights a compact kernel's logarithms are zero or -inf.
    weight = tl.exp2(logs - shift) if SHIFTED else tl.where(logs > -INF, 1.0, 0.0).to(t.dtype)
    if COMPACT:
        value, slope = formula(tl.minimum(t, 1.0))
        term = weight * value
    else:
        _, slope = formula(t)
        term = weight
    return term, weight * slope


@triton.jit
def add_compensated(total: tl.tensor, lost: tl.tensor, factor: tl.tensor, part: tl.tensor) -> Any:
    """Kahan's total · factor + part: float32 alone drifts over millions of terms."""
    scaled = total * factor
    part = tl.fma(lost, factor, part)
    total = scaled + part
    return total, part - (total - scaled)


@triton.jit
def locate(own_tiles: tl.tensor, splits: tl.tensor) -> Any:
    """This program's tile of own points, split and problem. Only grid axis 0 is long enough."""
    program = tl.program_id(0).to(tl.int64)
    return program % own_tiles, program // own_tiles % splits, program // own_tiles // splits
