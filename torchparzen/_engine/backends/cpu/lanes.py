"""A SIMD vector type for Numba.

A `Lanes` value is an LLVM vector with the arithmetic operators. The kernels spell out
their vectorisation with it instead of hoping for the auto-vectoriser's; LLVM maps it to
whatever registers the processor has. A scalar operand takes the vector's dtype.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

from torchparzen import _kernels
from torchparzen._engine import folds

intrinsic: Callable[[Any], Any] = extending.intrinsic  # callers omit the first argument


def has(feature: str) -> bool:
    """Whether the processor that Numba compiles for has an instruction set."""
    return f"+{feature}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


@cache
def register_file() -> tuple[int, int]:
    """The bytes in one vector register, and how many registers a kernel's row fills."""
    if has("avx512f"):
        return 64, 4
    return (32, 2) if has("avx") else (16, 4)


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


def call(builder: Any, name: str, *arguments: Any) -> Any:
    vector = arguments[0].type
    bits = 32 if isinstance(vector.element, ir.FloatType) else 64
    signature = ir.FunctionType(vector, [vector] * len(arguments))
    name = f"llvm.{name}.v{vector.count}f{bits}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def define_binary(function: Any, emit: Callable[..., Any], is_test: bool = False) -> None:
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


def define_unary(function: Any, emit: Callable[..., Any]) -> None:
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


def constant(vector: Any, value: float) -> Any:
    return ir.Constant(vector, [value] * vector.count)


def pick(builder: Any, left: Any, right: Any, lanes: Sequence[int]) -> Any:
    """Some lanes of two vectors laid end to end."""
    return builder.shuffle_vector(
        left, right, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes))
    )


def _inverse_root(builder: Any, x: Any) -> Any:
    zero, one = constant(x.type, 0.0), constant(x.type, 1.0)
    inverse = builder.fdiv(one, call(builder, "sqrt", x))
    return builder.select(builder.fcmp_ordered(">", x, zero), inverse, zero)


def _compare(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        if isinstance(left.type.element, ir.IntType):
            return builder.icmp_signed(symbol, left, right)
        return builder.fcmp_ordered(symbol, left, right)

    return emit


# "contract" allows fused multiply-adds and nothing else: NaN and infinity keep their meaning.
for _addition in (operator.add, operator.iadd):
    define_binary(_addition, lambda b, x, y: b.fadd(x, y, flags=["contract"]))
for _product in (operator.mul, operator.imul):
    define_binary(_product, lambda b, x, y: b.fmul(x, y, flags=["contract"]))
define_binary(operator.sub, lambda b, x, y: b.fsub(x, y, flags=["contract"]))
define_binary(operator.truediv, lambda b, x, y: b.fdiv(x, y))
define_binary(operator.and_, lambda b, x, y: b.and_(x, y))
define_binary(operator.or_, lambda b, x, y: b.or_(x, y))
define_binary(operator.lt, _compare("<"), is_test=True)
define_binary(operator.le, _compare("<="), is_test=True)
define_binary(operator.gt, _compare(">"), is_test=True)
define_binary(operator.eq, _compare("=="), is_test=True)
define_binary(operator.ne, _compare("!="), is_test=True)  # like the others, false for NaN
define_binary(maximum, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
for _lesser in (minimum, folds.lesser):
    define_binary(_lesser, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
define_unary(operator.neg, lambda b, x: b.fneg(x))
define_unary(operator.invert, lambda b, x: b.not_(x))
define_unary(abs, lambda b, x: call(b, "fabs", x))
define_unary(folds.floor, lambda b, x: call(b, "floor", x))
define_unary(_kernels.root, lambda b, x: call(b, "sqrt", x))
define_unary(_kernels.inverse_root, _inverse_root)


where: Any = folds.choose  # in each lane; at least one of the two choices is a vector


@type_callable(where)
def _type_where(context: Any) -> Any:
    return lambda mask, left, right: left if isinstance(left, Lanes) else right


@lower_builtin(where, Lanes, types.Any, types.Any)
def _lower_where(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    choices = zip(values[1:], signature.args[1:], strict=True)
    return builder.select(
        values[0], *(_broadcast(context, builder, *x, signature.return_type) for x in choices)
    )


@intrinsic
def any_lane(typing: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = ir.IntType(mask.count)
        return builder.icmp_unsigned("!=", builder.bitcast(values[0], bits), bits(0))

    return types.boolean(mask), emit


@intrinsic
def lane_bits(typing: Any, mask: Any) -> Any:
    """An integer with a bit for each lane, of which there are at most 64."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.count)), ir.IntType(64))

    return types.int64(mask), emit


@intrinsic
def count_lanes(typing: Any, bits: Any) -> Any:
    """How many lanes are set in `lane_bits`."""
    return bits(bits), lambda _, builder, __, v: builder.ctpop(v[0])


@intrinsic
def lowest_lane(typing: Any, bits: Any) -> Any:
    """The first lane that is set in `lane_bits`."""
    return bits(bits), lambda _, builder, __, v: builder.cttz(v[0], cgutils.true_bit)


@intrinsic
def lane_sum(typing: Any, value: Any) -> Any:
    """The sum of a power of two of lanes, by halving."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = values[0]
        while (half := vector.type.count // 2) > 0:
            vector = builder.fadd(
                *[pick(builder, vector, vector, range(k, k + half)) for k in (0, half)]
            )
        return builder.extract_element(vector, ir.IntType(32)(0))

    return value.dtype(value), emit


@intrinsic
def fill(typing: Any, rows: Any, value: Any) -> Any:
    """One value in every lane, of the type that these `Rows` hold."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _broadcast(context, builder, values[1], value, rows.lanes)

    return rows.lanes(rows, value), emit


@intrinsic
def widen(typing: Any, value: Any) -> Any:
    """The lanes as float64."""
    wide = Lanes(types.float64, value.count)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return (
            values[0] if value == wide else builder.fpext(values[0], context.get_value_type(wide))
        )

    return wide(value), emit
