"""Pointers, and rows of `Lanes` in memory. Nothing here checks a bound."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from torchparzen._engine.backends.cpu.lanes import Lanes, intrinsic, pick, register_file


class Rows(types.Type):
    """A pointer whose items are `Lanes`."""

    def __init__(self, dtype: types.Type, count: int) -> None:
        self.dtype, self.lanes = dtype, Lanes(dtype, count)
        super().__init__(f"Rows({dtype} x {count})")


@register_model(Rows)
class _RowsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, rows: Rows) -> None:
        super().__init__(manager, rows, manager.lookup(rows.dtype).get_value_type().as_pointer())


def _address(builder: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), vector.as_pointer())


def _row(context: Any, builder: Any, rows: Rows, values: Any) -> Any:
    offset = builder.mul(values[1], values[1].type(rows.lanes.count))
    return _address(builder, values[0], offset, context.get_value_type(rows.lanes))


@infer_global(operator.getitem)
class _GetRow(AbstractTemplate):
    def generic(self, arguments: Any, keywords: Any) -> Any:
        rows = arguments[0]
        return rows.lanes(rows, types.int64) if isinstance(rows, Rows) else None


@infer_global(operator.setitem)
class _SetRow(AbstractTemplate):
    def generic(self, arguments: Any, keywords: Any) -> Any:
        rows = arguments[0]
        return types.none(rows, types.int64, rows.lanes) if isinstance(rows, Rows) else None


@lower_builtin(operator.getitem, Rows, types.Integer)
def _get_row(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(_row(context, builder, signature.args[0], values), align=4)


@lower_builtin(operator.setitem, Rows, types.Integer, Lanes)
def _set_row(context: Any, builder: Any, signature: Any, values: Any) -> None:
    builder.store(values[2], _row(context, builder, signature.args[0], values), align=4)


@intrinsic
def given(typing: Any, pointer: Any) -> Any:
    """Whether a job's array holds a tensor rather than None."""
    return types.boolean(pointer), lambda _, builder, __, v: cgutils.is_not_null(builder, v[0])


@intrinsic
def at(typing: Any, pointer: Any, offset: Any) -> Any:
    """An array moved on by this many numbers, or `Rows` by this many rows."""
    size = pointer.lanes.count if isinstance(pointer, Rows) else 1

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(values[0], [builder.mul(values[1], values[1].type(size))])

    return pointer(pointer, types.int64), emit


@intrinsic
def numbers(typing: Any, rows: Any) -> Any:
    """`Rows` as an array of single numbers."""
    return types.CPointer(rows.dtype)(rows), lambda _, __, ___, values: values[0]


@intrinsic
def rows_like(typing: Any, rows: Any, pointer: Any) -> Any:
    """An array as `Rows` with as many lanes as these."""
    return Rows(pointer.dtype, rows.lanes.count)(rows, pointer), lambda _, __, ___, v: v[1]


def _register_lanes(pointer: Any) -> int:
    return register_file()[0] * 8 // pointer.dtype.bitwidth


@intrinsic
def registers(typing: Any, pointer: Any) -> Any:
    """An array as `Rows` of one vector register each."""
    return Rows(pointer.dtype, _register_lanes(pointer))(
        pointer
    ), lambda _, __, ___, values: values[0]


@intrinsic
def prefetch(typing: Any, pointer: Any) -> Any:
    """Ask for a line to be brought near. It need not be valid memory."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, int32 = builder.bitcast(values[0], cgutils.voidptr_t), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, int32(0), int32(2), int32(1)])

    return types.none(pointer), emit


@intrinsic
def transpose_square(
    typing: Any, source: Any, source_step: Any, last: Any, target: Any, target_step: Any
) -> Any:
    """Transpose a square one register wide. The source's rows after the `last` repeat that one."""

    side = _register_lanes(source)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        origin, origin_step, final, goal, goal_step = values
        vector, index = ir.VectorType(context.get_value_type(source.dtype), side), final.type
        block = []
        for row in map(index, range(side)):
            row = builder.select(builder.icmp_signed("<", row, final), row, final)
            offset = builder.mul(row, origin_step)
            block.append(builder.load(_address(builder, origin, offset, vector), align=4))
        # Each round swaps the squares of one size that lie off the diagonal.
        for size in (size for size in (8, 4, 2, 1) if size < side):
            upper = [k if k & size == 0 else side + k - size for k in range(side)]
            for row in (row for row in range(side) if row & size == 0):
                both = block[row], block[row + size]
                block[row] = pick(builder, *both, upper)
                block[row + size] = pick(builder, *both, [k + size for k in upper])
        for row, numbers in enumerate(block):
            offset = builder.mul(index(row), goal_step)
            builder.store(numbers, _address(builder, goal, offset, vector), align=4)

    return types.none(source, types.int64, types.int64, source, types.int64), emit
