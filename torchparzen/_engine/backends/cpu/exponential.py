"""The exponential and the logarithm on `Lanes`, by polynomials."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from torchparzen import _kernels
from torchparzen._engine import folds
from torchparzen._engine.backends.cpu.lanes import call, constant, define_unary, has, pick


def exp2(value: Any) -> Any:
    """Two to the power of lanes under 100; exactly zero before it is denormal."""


def floored_exp2(value: Any) -> Any:
    """The same but faster, with a tiny number in place of zero."""


def precise_exp2(value: Any) -> Any:
    """The same to the last place, and down to the least normal numbers."""


def _polynomial(builder: Any, x: Any, descending: list[float]) -> Any:
    value = constant(x.type, descending[0])
    for coefficient in descending[1:]:
        value = call(builder, "fmuladd", value, x, constant(x.type, coefficient))
    return value


def _exp2_of_fraction(builder: Any, fraction: Any, lowest: float) -> Any:
    """A polynomial for fractions from `lowest` to one above it."""
    degree = 4 if isinstance(fraction.type.element, ir.FloatType) else 7
    # Fitting (2^f - 1) / f keeps the value at zero exactly one.
    nodes = (np.polynomial.chebyshev.chebpts1(2 * degree + 2) + 1) / 2 + lowest
    fit = np.polyfit(nodes, np.expm1(nodes * math.log(2)) / nodes, degree, w=abs(nodes))
    return _polynomial(builder, fraction, [*fit.tolist(), 1.0])


def _exp2_anywhere(builder: Any, x: Any, single: bool, series: list[float] | None = None) -> Any:
    """Round by adding a large number, whose low bits then go into the exponent."""
    bits, mantissa = (32, 23) if single else (64, 52)
    integers, rounder = (
        ir.VectorType(ir.IntType(bits), x.type.count),
        constant(x.type, 1.5 * 2**mantissa),
    )
    rounded = builder.fadd(x, rounder)
    rest = builder.fsub(x, builder.fsub(rounded, rounder))
    power = _polynomial(builder, rest, series) if series else _exp2_of_fraction(builder, rest, -0.5)
    exponent = builder.shl(builder.bitcast(rounded, integers), constant(integers, mantissa))
    return builder.bitcast(builder.add(builder.bitcast(power, integers), exponent), x.type)


def _exp2_on_avx512(builder: Any, x: Any, wanted: Any, single: bool) -> Any:
    """The same in three instructions fewer, a register at a time; zero where not `wanted`."""
    count = x.type.count
    if count > (16 if single else 8):
        halves = [
            [pick(builder, v, v, range(start, start + count // 2)) for v in (x, wanted)]
            for start in (0, count // 2)
        ]
        low, high = (_exp2_on_avx512(builder, half, mask, single) for half, mask in halves)
        return pick(builder, low, high, range(count))

    def instruction(name: str, mask: Any, *operands: Any) -> Any:
        name = f"llvm.x86.avx512.mask.{name}.{'ps' if single else 'pd'}.512"
        arguments = [
            *operands,
            constant(x.type, 0.0),
            mask,
            ir.IntType(32)(4),
        ]  # the usual rounding
        signature = ir.FunctionType(x.type, [argument.type for argument in arguments])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, signature, name), arguments
        )

    above_floor = instruction("reduce", ir.IntType(count)(-1), x, ir.IntType(32)(9))
    mask = builder.bitcast(wanted, ir.IntType(count))
    return instruction("scalef", mask, _exp2_of_fraction(builder, above_floor, 0.0), x)


def _emit(builder: Any, x: Any, floored: bool) -> Any:
    single = isinstance(x.type.element, ir.FloatType)
    least = constant(x.type, -100.0 if single else -900.0)
    wanted = builder.fcmp_ordered(">", x, least)
    if has("avx512dq"):
        return _exp2_on_avx512(builder, x, wanted, single)
    if floored:
        return _exp2_anywhere(builder, builder.select(wanted, x, least), single)
    return builder.select(wanted, _exp2_anywhere(builder, x, single), constant(x.type, 0.0))


def _precise(builder: Any, x: Any) -> Any:
    single = isinstance(x.type.element, ir.FloatType)
    least, degree = (-125.0, 7) if single else (-1021.0, 13)
    series = [math.log(2) ** k / math.factorial(k) for k in range(degree, -1, -1)]
    wanted = builder.fcmp_ordered(">", x, constant(x.type, least))
    return builder.select(wanted, _exp2_anywhere(builder, x, single, series), constant(x.type, 0.0))


def _log1p(builder: Any, x: Any) -> Any:
    """Of lanes that are not negative. One plus x is split as 2^e (1 + f), with 1 + f under √2."""
    single = isinstance(x.type.element, ir.FloatType)
    bits, mantissa, degree = (32, 23, 8) if single else (64, 52, 17)
    integers, one = ir.VectorType(ir.IntType(bits), x.type.count), constant(x.type, 1.0)
    whole, places = builder.fadd(x, one), constant(integers, mantissa)
    pattern, lowest = (builder.bitcast(y, integers) for y in (whole, constant(x.type, 0.5**0.5)))
    exponent = builder.lshr(builder.sub(pattern, lowest), places)
    rest = builder.bitcast(builder.sub(pattern, builder.shl(exponent, places)), x.type)
    # Adding one has rounded a small x, which is f itself.
    is_small = builder.icmp_unsigned("==", exponent, constant(integers, 0))
    f = builder.select(is_small, x, builder.fsub(rest, one))

    domain = (0.5**0.5 - 1, 2**0.5 - 1)
    fit = np.polynomial.Chebyshev.interpolate(lambda y: np.log1p(y) / y, degree, domain)
    ratio = _polynomial(builder, f, fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())
    # Through int32, as only AVX-512 converts wider integers.
    narrow = (
        exponent if single else builder.trunc(exponent, ir.VectorType(ir.IntType(32), x.type.count))
    )
    doublings = builder.fmul(builder.sitofp(narrow, x.type), constant(x.type, math.log(2)))
    is_finite = builder.fcmp_ordered("<", x, constant(x.type, math.inf))
    return builder.select(is_finite, call(builder, "fmuladd", ratio, f, doublings), x)


define_unary(precise_exp2, _precise)
define_unary(_kernels.log1p, _log1p)
for _exact in (exp2, folds.power_of_two):
    define_unary(_exact, lambda builder, x: _emit(builder, x, floored=False))
define_unary(floored_exp2, lambda builder, x: _emit(builder, x, floored=True))
