"""A SIMD vector type for Numba.

A `Lanes` value is an LLVM vector with the arithmetic operators. The kernels spell out
their vectorisation with it instead of hoping for the auto-vectoriser's; LLVM maps it to
whatever registers the processor has. A scalar operand takes the vector's dtype.
"""

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Callable[[Any], Any] = extending.intrinsic  # callers omit the first argument


def _has(feature: str) -> bool:
    """Whether the processor that Numba compiles for has an instruction set."""
    return f"+{feature}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


@cache
def register_file() -> tuple[int, int]:
    """The bytes in one vector register, and how many registers a kernel's row fills."""
    if _has("avx512f"):
        return 64, 4
    return (32, 2) if _has("avx") else (16, 4)


class Lanes(types.Type):
    def __init__(self, dtype: types.Type, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype} x {count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


def _broadcast(context: Any, builder: Any, value: Any, source: Any, lanes: Lanes) -> Any:
    if isinstance(source, Lanes):
        return value
    vector = ir.Constant(context.get_value_type(lanes), ir.Undefined)
    scalar = context.cast(builder, value, source, lanes.dtype)
    first = builder.insert_element(vector, scalar, ir.IntType(32)(0))
    zeros = ir.Constant(ir.VectorType(ir.IntType(32), lanes.count), None)
    return builder.shuffle_vector(first, vector, zeros)


def _call(builder: Any, name: str, *arguments: Any) -> Any:
    vector = arguments[0].type
    bits = 32 if isinstance(vector.element, ir.FloatType) else 64
    signature = ir.FunctionType(vector, [vector] * len(arguments))
    name = f"llvm.{name}.v{vector.count}f{bits}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _define_binary(function: Any, emit: Callable[..., Any], is_test: bool = False) -> None:
    @type_callable(function)
    def _type(context: Any) -> Any:
        def typer(left: Any, right: Any) -> Lanes | None:
            lanes = left if isinstance(left, Lanes) else right
            if not isinstance(lanes, Lanes):
                return None
            return Lanes(types.boolean, lanes.count) if is_test else lanes

        return typer

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = next(kind for kind in signature.args if isinstance(kind, Lanes))
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_broadcast(context, builder, *pair, lanes) for pair in pairs))

    for operands in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(function, *operands)(lower)


def _define_unary(function: Any, emit: Callable[..., Any]) -> None:
    @type_callable(function)
    def _type(context: Any) -> Any:
        return lambda value: value if isinstance(value, Lanes) else None

    @lower_builtin(function, Lanes)
    def _lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, values[0])


def maximum(left: Any, right: Any) -> Any:
    """The larger in each lane; `right` where either is NaN."""


def minimum(left: Any, right: Any) -> Any:
    """The smaller in each lane; `right` where either is NaN."""


def root(value: Any) -> Any:
    """The square root in each lane."""


def exp2(value: Any) -> Any:
    """Two to the power of small or negative lanes; exactly zero before it is denormal."""


def _constant(vector: Any, value: float) -> Any:
    return ir.Constant(vector, [value] * vector.count)


def _pick(builder: Any, left: Any, right: Any, start: int, count: int) -> Any:
    """`count` lanes from `start` of two vectors laid end to end."""
    indices = ir.VectorType(ir.IntType(32), count)(list(range(start, start + count)))
    return builder.shuffle_vector(left, right, indices)


def _exp2_of_fraction(builder: Any, fraction: Any, lowest: float) -> Any:
    """A polynomial for fractions from `lowest` to one above it."""
    degree = 4 if isinstance(fraction.type.element, ir.FloatType) else 7
    # Fitting (2^f - 1) / f keeps the value at zero exactly one.
    nodes = (np.polynomial.chebyshev.chebpts1(2 * degree + 2) + 1) / 2 + lowest
    fit = np.polyfit(nodes, np.expm1(nodes * math.log(2)) / nodes, degree, w=abs(nodes))
    power = _constant(fraction.type, float(fit[0]))
    for coefficient in [*fit[1:].tolist(), 1.0]:
        power = _call(builder, "fmuladd", power, fraction, _constant(fraction.type, coefficient))
    return power


def _exp2_anywhere(builder: Any, x: Any, single: bool) -> Any:
    """Round by adding a large number, whose low bits then go into the exponent."""
    bits, mantissa = (32, 23) if single else (64, 52)
    integers, rounder = (
        ir.VectorType(ir.IntType(bits), x.type.count),
        _constant(x.type, 1.5 * 2**mantissa),
    )
    rounded = builder.fadd(x, rounder)
    power = _exp2_of_fraction(builder, builder.fsub(x, builder.fsub(rounded, rounder)), -0.5)
    exponent = builder.shl(builder.bitcast(rounded, integers), _constant(integers, mantissa))
    return builder.bitcast(builder.add(builder.bitcast(power, integers), exponent), x.type)


def _exp2_on_avx512(builder: Any, x: Any, wanted: Any, single: bool) -> Any:
    """The same in three instructions fewer, a register at a time; zero where not `wanted`."""
    count = x.type.count
    if count > (16 if single else 8):
        halves = [
            [_pick(builder, v, v, start, count // 2) for v in (x, wanted)]
            for start in (0, count // 2)
        ]
        low, high = (_exp2_on_avx512(builder, half, mask, single) for half, mask in halves)
        return _pick(builder, low, high, 0, count)

    def instruction(name: str, mask: Any, *operands: Any) -> Any:
        name = f"llvm.x86.avx512.mask.{name}.{'ps' if single else 'pd'}.512"
        arguments = [
            *operands,
            _constant(x.type, 0.0),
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


def _emit_exp2(builder: Any, x: Any) -> Any:
    single = isinstance(x.type.element, ir.FloatType)
    wanted = builder.fcmp_ordered(">", x, _constant(x.type, -100.0 if single else -900.0))
    if _has("avx512dq"):
        return _exp2_on_avx512(builder, x, wanted, single)
    return builder.select(wanted, _exp2_anywhere(builder, x, single), _constant(x.type, 0.0))


def _compare(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        if isinstance(left.type.element, ir.IntType):
            return builder.icmp_signed(symbol, left, right)
        return builder.fcmp_ordered(symbol, left, right)

    return emit


# "contract" allows fused multiply-adds and nothing else: NaN and infinity keep their meaning.
_define_binary(operator.add, lambda b, x, y: b.fadd(x, y, flags=["contract"]))
_define_binary(operator.sub, lambda b, x, y: b.fsub(x, y, flags=["contract"]))
_define_binary(operator.mul, lambda b, x, y: b.fmul(x, y, flags=["contract"]))
_define_binary(operator.truediv, lambda b, x, y: b.fdiv(x, y))
_define_binary(operator.and_, lambda b, x, y: b.and_(x, y))
_define_binary(operator.or_, lambda b, x, y: b.or_(x, y))
_define_binary(operator.lt, _compare("<"), is_test=True)
_define_binary(operator.gt, _compare(">"), is_test=True)
_define_binary(operator.eq, _compare("=="), is_test=True)
_define_binary(maximum, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
_define_binary(minimum, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
_define_unary(operator.neg, lambda b, x: b.fneg(x))
_define_unary(operator.invert, lambda b, x: b.not_(x))
_define_unary(abs, lambda b, x: _call(b, "fabs", x))
_define_unary(root, lambda b, x: _call(b, "sqrt", x))
_define_unary(exp2, _emit_exp2)


@intrinsic
def where(typing: Any, mask: Any, left: Any, right: Any) -> Any:
    """Choose in each lane; at least one of the two choices is a vector."""
    lanes = left if isinstance(left, Lanes) else right

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        chosen = _broadcast(context, builder, values[1], left, lanes)
        otherwise = _broadcast(context, builder, values[2], right, lanes)
        return builder.select(values[0], chosen, otherwise)

    return lanes(mask, left, right), emit


@intrinsic
def any_lane(typing: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = ir.IntType(mask.count)
        return builder.icmp_unsigned("!=", builder.bitcast(values[0], bits), bits(0))

    return types.boolean(mask), emit


@intrinsic
def lane_sum(typing: Any, value: Any) -> Any:
    """The sum of a power of two of lanes, by halving."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = values[0]
        while (half := vector.type.count // 2) > 0:
            vector = builder.fadd(*[_pick(builder, vector, vector, k, half) for k in (0, half)])
        return builder.extract_element(vector, ir.IntType(32)(0))

    return value.dtype(value), emit


def vector_operations(dtype: types.Type, count: int) -> dict[str, Any]:
    """`fill`, `load` and `store` for `count` lanes of `dtype`.

    `load` and `store` take a pointer and an offset in elements.
    """

    def address(context: Any, builder: Any, values: Any, lanes: Lanes) -> Any:
        start = builder.gep(values[0], [values[1]])
        return builder.bitcast(start, context.get_value_type(lanes).as_pointer())

    @intrinsic
    def fill(typing: Any, value: Any) -> Any:
        lanes = Lanes(dtype, count)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _broadcast(context, builder, values[0], value, lanes)

        return lanes(value), emit

    @intrinsic
    def load(typing: Any, pointer: Any, offset: Any) -> Any:
        lanes = Lanes(pointer.dtype, count)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.load(address(context, builder, values, lanes), align=4)

        return lanes(pointer, types.int64), emit

    @intrinsic
    def store(typing: Any, pointer: Any, offset: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            builder.store(values[2], address(context, builder, values, value), align=4)

        return (
            (types.none(pointer, types.int64, value), emit)
            if value.dtype == pointer.dtype
            else None
        )

    return {"fill": fill, "load": load, "store": store}


@intrinsic
def widen(typing: Any, value: Any) -> Any:
    """The lanes as float64."""
    wide = Lanes(types.float64, value.count)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return (
            values[0] if value == wide else builder.fpext(values[0], context.get_value_type(wide))
        )

    return wide(value), emit
