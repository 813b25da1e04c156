"""A job: the record that a compiled routine works from.

A job class declares its fields with the four functions below, and a kernel reads each as an
attribute. `constant` fields specialise the routine: one is compiled for each combination of
their values. Arrays are raw pointers, so `launch` holds each tensor to its declaration first.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import models, register_model

from torchparzen._engine.backends.cpu.lanes import intrinsic
from torchparzen._engine.backends.cpu.memory import Rows

INT64 = ir.IntType(64)
ELEMENTS: dict[torch.dtype, Any] = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.int64: types.int64,
}


class Field(NamedTuple):
    kind: str
    dtype: torch.dtype | None = None  # None stands for the job's own
    sizes: tuple[str | int, ...] = ()  # numbers, or the names of fields that hold them


def constant() -> Any:
    """A value, or a function, that is fixed when the routine is compiled."""
    return Field("constant")


def number(dtype: torch.dtype = torch.int64) -> Any:
    """An int64 or a float64. Each worker has a copy of its own, which it may change."""
    return Field("number", dtype)


def array(*sizes: str | int, dtype: torch.dtype | None = None) -> Any:
    """A tensor of these sizes, or a batch of them, or None. Kernels see the present problem's."""
    return Field("array", dtype, sizes)


def rows(count: str | int = 1, dtype: torch.dtype | None = None) -> Any:
    """Memory of each worker's own: this many rows, with a number for each lane in a row."""
    return Field("rows", dtype, (count,))


class Job:
    """What all jobs have. Workers take tasks from the `counter` until it reaches `stop`."""

    task: Any = constant()  # a compiled function of the job and a task's number
    dtype: torch.dtype = constant()
    lanes: int = constant()
    batch: int = number()
    problem: int = number()  # of the present task
    tasks: int = number()  # for each problem
    counter: int = number()
    stop: int = number()
    run_length: int = number()  # tasks that a worker takes at once
    workers: int = number()  # that have rows; any further threads do nothing
    started: int = number()  # threads so far
    paused: int = number()  # another thread sets it, and the workers take no more tasks
    scratch: int = number()  # the address of the first worker's rows, which lie in order
    scratch_bytes: int = number()  # for each worker


@cache
def fields_of(job_class: type) -> dict[str, Field]:
    """All but the constants. Field i takes two slots from 2i.

    They hold its value, and for an array the bytes from one problem's to the next.
    """
    declared = {name: x for base in job_class.__mro__[::-1] for name, x in vars(base).items()}
    return {
        name: x for name, x in declared.items() if isinstance(x, Field) and x.kind != "constant"
    }


COUNTER, STARTED, PAUSED = (
    2 * list(fields_of(Job)).index(name) for name in ("counter", "started", "paused")
)


def row_bytes(field: Field, constants: dict[str, Any]) -> int:
    return constants["lanes"] * (field.dtype or constants["dtype"]).itemsize


class JobType(types.Type):
    """A pointer to a job's slots. Numba's cache stores the name, and the rest is looked up."""

    known: dict[str, tuple[type, dict[str, Any]]] = {}  # noqa: RUF012

    @property
    def job_class(self) -> type:
        return self.known[self.name][0]

    @property
    def fields(self) -> dict[str, Field]:
        return fields_of(self.job_class)

    @property
    def constants(self) -> dict[str, Any]:
        return self.known[self.name][1]

    def type_of(self, name: str) -> Any:
        field = self.fields[name]
        element = ELEMENTS[field.dtype or self.constants["dtype"]]
        if field.kind == "rows":
            return Rows(element, self.constants["lanes"])
        return types.CPointer(element) if field.kind == "array" else element

    def slot(self, builder: Any, job: Any, name: str, step: bool = False) -> Any:
        return builder.gep(job, [INT64(2 * list(self.fields).index(name) + step)])


@register_model(JobType)
class _JobModel(models.PrimitiveModel):
    def __init__(self, manager: Any, job: JobType) -> None:
        super().__init__(manager, job, INT64.as_pointer())


@infer_getattr
class _JobAttributes(AttributeTemplate):
    key = JobType

    def generic_resolve(self, job: JobType, name: str) -> Any:  # type: ignore[override]
        return job.type_of(name) if name in job.fields else None


@lower_getattr_generic(JobType)
def _get(context: Any, builder: Any, job: JobType, value: Any, name: str) -> Any:
    bits = builder.load(job.slot(builder, value, name))
    convert = builder.bitcast if job.fields[name].kind == "number" else builder.inttoptr
    return convert(bits, context.get_value_type(job.type_of(name)))


@lower_setattr_generic(JobType)
def _set(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    job = signature.args[0]
    value = context.cast(builder, values[1], signature.args[1], job.type_of(name))
    builder.store(builder.bitcast(value, INT64), job.slot(builder, values[0], name))


@intrinsic
def view(typing: Any, job: Any, worker: Any, problem: Any) -> Any:
    """A copy of a job, in registers, with one worker's rows and one problem's arrays."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shared, worker, problem = values

        def read(name: str | int, step: bool = False) -> Any:
            if isinstance(name, int):
                return INT64(name)
            return builder.load(job.slot(builder, shared, name, step))

        copy = cgutils.alloca_once(builder, INT64, size=2 * len(job.fields))
        free = builder.add(read("scratch"), builder.mul(worker, read("scratch_bytes")))
        for name, field in job.fields.items():
            if field.kind == "array":
                value = builder.add(read(name), builder.mul(problem, read(name, step=True)))
            elif field.kind == "rows":
                size = builder.mul(read(field.sizes[0]), INT64(row_bytes(field, job.constants)))
                value, free = free, builder.add(free, size)
            else:
                value = problem if name == "problem" else read(name)
            builder.store(value, job.slot(builder, copy, name))
        return copy

    return job(job, types.int64, types.int64), emit


@intrinsic
def claim(typing: Any, job: Any, slot: Any, count: Any) -> Any:
    """The first of the next `count` numbers, from a counter that the workers share."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        counter = builder.gep(values[0], [values[1]])
        return builder.atomic_rmw("add", counter, values[2], "monotonic")

    return types.int64(job, types.int64, types.int64), emit
