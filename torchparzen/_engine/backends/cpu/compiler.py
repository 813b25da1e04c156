"""Compile a module of plain functions into one native routine, and run it on threads.

A kernel module defines a `Job` record and ``work(job, worker)``. Its upper-case names
are compile-time constants, which `compile_work` overrides for each variant. Jobs
carry raw pointers: unlike arrays they need no reference counting or conversion.
"""

import ctypes
import hashlib
import inspect
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, TypeAlias

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc

from torchparzen._engine.backends.cpu import lanes
from torchparzen._engine.backends.cpu.lanes import intrinsic
from torchparzen._engine.backends.cuda.rebind import rebind

PER_VARIANT: Any = None  # the value of a kernel module's global until it is compiled

# A job's pointers: tensors or None in Python, and indexable in a kernel.
Reals: TypeAlias = Annotated[Any, "the variant's dtype"]
Doubles: TypeAlias = Annotated[Any, "float64"]
Integers: TypeAlias = Annotated[Any, "int64"]

_NUMBA_TYPES: dict[torch.dtype, Any] = {torch.float32: types.float32, torch.float64: types.float64}
_INLINED: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "forceinline": True}
_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


@intrinsic
def given(typing: Any, pointer: Any) -> Any:
    """Whether a job's field holds a tensor rather than None."""
    return types.boolean(pointer), lambda _, builder, __, v: cgutils.is_not_null(builder, v[0])


@intrinsic
def at(typing: Any, pointer: Any, offset: Any) -> Any:
    """The pointer moved on by `offset` elements."""
    return pointer(pointer, types.int64), lambda _, builder, __, v: builder.gep(v[0], [v[1]])


@intrinsic
def claim(typing: Any, counter: Any) -> Any:
    """Take the next number from a counter that the workers share."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), emit


@intrinsic
def _call_routine(typing: Any, routine: Any, job: Any, worker: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 2)
        builder.call(builder.inttoptr(values[0], function.as_pointer()), values[1:])

    return types.none(types.int64, types.int64, types.int64), emit


def _job_reader(job_class: Any, real: types.Type) -> Any:
    """An intrinsic that reads a job from the eight-byte slots that `launch` fills."""
    pointers: dict[Any, Any] = {Reals: real, Doubles: types.float64, Integers: types.int64}
    kinds: dict[Any, Any] = {name: types.CPointer(element) for name, element in pointers.items()}
    kinds |= {int: types.int64, float: types.float64}
    fields = [kinds[kind] for kind in job_class.__annotations__.values()]
    job_type = types.NamedTuple(fields, job_class)

    @intrinsic
    def read_job(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            layout = context.get_value_type(job_type)
            return builder.load(builder.inttoptr(values[0], layout.as_pointer()))

        return job_type(types.int64), emit

    return read_job


@cache
def _source_digest() -> bytes:
    """Numba's cache watches one file; a routine is built from several."""
    engine = Path(__file__).parents[1]
    files = [*engine.glob("*.py"), *engine.glob("cpu/*.py"), engine.parent / "_kernels.py"]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).digest()


def _cached(compiler: Any) -> Any:
    with suppress(RuntimeError):  # no folder is writable: compile in every process
        compiler.enable_caching()
    return compiler


def _entry(address: int, worker: int) -> None:
    work(read_job(address), worker)  # type: ignore[name-defined]  # noqa: F821


def compile_work(
    modules: tuple[ModuleType, ...],
    dtype: torch.dtype,
    count: int,
    lane_dtype: torch.dtype | None = None,
    **names: Any,
) -> CFunc:
    """The `work` function on `count` lanes. Later modules, then `names`, override globals."""
    namespace = {name: value for module in modules for name, value in vars(module).items()}
    namespace |= lanes.vector_operations(_NUMBA_TYPES[lane_dtype or dtype], count) | names
    namespace |= {"LANES": count, "read_job": _job_reader(namespace["Job"], _NUMBA_TYPES[dtype])}

    # Each variant has symbols, and so a cache file, of its own: processes cannot collide.
    labels = {name: getattr(value, "__name__", value) for name, value in names.items()}
    variant = repr((modules[-1].__name__, dtype, count, labels)).encode()
    suffix = hashlib.sha256(_source_digest() + variant).hexdigest()[:16]

    def specialised(function: Any) -> Any:
        copy = rebind(function, namespace)
        copy.__qualname__ = f"{function.__name__}_{suffix}"
        return copy

    for name, value in list(namespace.items()):
        if inspect.isfunction(value) and value.__module__ != lanes.__name__:
            # Each level of calls is optimised anew, so `work` is merged into the entry.
            inline: Any = "always" if name == "work" else "never"
            namespace[name] = numba.njit(inline=inline, **_INLINED, **_NO_WRAPPERS)(
                specialised(value)
            )
    signature = ((types.int64, types.int64), types.none)
    routine = _cached(CFunc(specialised(_entry), signature, locals={}, options={"_nrt": False}))
    routine.compile()
    return routine


def _fan_out(routine: int, job: int, workers: int) -> None:
    for worker in numba.prange(workers):
        _call_routine(routine, job, worker)


class _Pool:
    """Numba's threads, which unlike a Python pool keep their speed beside torch's."""

    lock = threading.Lock()  # Numba's fallback threading layer cannot be entered twice
    usable = True
    fan_out: Callable[[int, int, int], None] | None = None

    @classmethod
    def abandon(cls) -> None:
        cls.usable = False

    @classmethod
    def run(cls, routine: int, job: int, workers: int) -> None:
        torch_threads = torch.get_num_threads()
        numba_threads = numba.get_num_threads()
        try:
            if cls.fan_out is None:
                cls.fan_out = _cached(numba.njit(parallel=True, nogil=True)(_fan_out))
            numba.set_num_threads(min(workers, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
            cls.fan_out(routine, job, workers)
        finally:
            # Both libraries may share one OpenMP runtime, whose thread count Numba sets.
            numba.set_num_threads(numba_threads)
            if torch.get_num_threads() != torch_threads:
                torch.set_num_threads(torch_threads)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Pool.abandon)  # OpenMP would kill the child


@cache
def _slots(job_class: Any) -> dict[str, tuple[int, bool]]:
    """Each field's place in a job, and whether it is a pointer."""
    fields = job_class.__annotations__.items()
    return {name: (place, kind not in (int, float)) for place, (name, kind) in enumerate(fields)}


def launch(routine: Any, job_class: Any, fields: dict[str, Any], workers: int) -> None:
    """Call ``work(job, worker)`` once for each worker. A field that is left out is None."""
    places = _slots(job_class)
    slots, alive = (ctypes.c_int64 * len(places))(), []
    for name, value in fields.items():
        place, is_pointer = places[name]
        if is_pointer and value is not None:
            alive.append(value := value.contiguous())
            slots[place] = value.data_ptr()
        elif isinstance(value, float):
            ctypes.c_double.from_buffer(slots, 8 * place).value = value
        elif value:
            slots[place] = value
    if workers > 1 and _Pool.usable and _Pool.lock.acquire(blocking=False):
        try:
            _Pool.run(routine.address, ctypes.addressof(slots), workers)
        finally:
            _Pool.lock.release()
    else:
        for worker in range(workers):
            routine.ctypes(ctypes.addressof(slots), worker)
