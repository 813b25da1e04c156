"""Check a job's tensors, and run its routine on threads."""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types

from torchparzen._engine.backends.cpu.compiler import Routine, with_cache
from torchparzen._engine.backends.cpu.job import INT64, Field, fields_of
from torchparzen._engine.backends.cpu.lanes import intrinsic

# Work is counted in operations on one lane, such as pairs times (features + 4).
WORK_PER_THREAD = 500_000
WORK_PER_CLAIM = 200_000  # workers that claim tiny tasks one by one fight over the counter
WORK_PER_LAUNCH = 10**10  # Python sees Ctrl-C only between launches

_Native = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)


@intrinsic
def _call_routine(typing: Any, routine: Any, job: Any, worker: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = ir.FunctionType(ir.VoidType(), [INT64] * 2)
        builder.call(builder.inttoptr(values[0], function.as_pointer()), values[1:])

    return types.none(types.int64, types.int64, types.int64), emit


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
        if workers == 1 or not cls.usable or not cls.lock.acquire(blocking=False):
            _Native(routine)(job, 0)  # one worker takes every task
            return
        try:
            cls._run_on_threads(routine, job, workers)
        finally:
            cls.lock.release()

    @classmethod
    def _run_on_threads(cls, routine: int, job: int, workers: int) -> None:
        torch_threads = torch.get_num_threads()
        numba_threads = numba.get_num_threads()
        try:
            if cls.fan_out is None:
                cls.fan_out = with_cache(numba.njit(parallel=True, nogil=True)(_fan_out))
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
def _layout(job_class: type) -> tuple[dict[str, tuple[int, Field]], list[tuple[int, Field]]]:
    """The slot of each field that the caller gives, and of each that is a worker's rows."""
    slots = {name: (2 * i, x) for i, (name, x) in enumerate(fields_of(job_class).items())}
    given = {name: slot for name, slot in slots.items() if slot[1].kind != "rows"}
    return given, [slot for slot in slots.values() if slot[1].kind == "rows"]


def _checked_step(name: str, tensor: torch.Tensor, field: Field, values: dict[str, Any]) -> int:
    """The bytes from one problem's array to the next, or zero if they share it."""
    size, dtype, length = 1, field.dtype or values["dtype"], tensor.numel()
    for factor in field.sizes:
        size *= values.get(factor, factor)  # type: ignore[arg-type]
    if not tensor.is_cpu or tensor.dtype != dtype or length not in (size, size * values["batch"]):
        raise ValueError(
            f"{name} has {length} elements of {tensor.dtype} on {tensor.device}, but the CPU "
            f"kernel takes {size} of {dtype} for each of {values['batch']} problems."
        )
    return 0 if length == size else size * dtype.itemsize


def launch(routine: Routine, fields: dict[str, Any], tasks: int, task_work: int) -> None:
    """Run this many tasks for each problem. A field that is left out is zero or None."""
    values = {"batch": 1, "tasks": tasks, **routine.constants, **fields}
    given, scratch_rows = _layout(routine.job_class)
    tasks *= values["batch"]
    workers = max(1, min(torch.get_num_threads(), tasks, tasks * task_work // WORK_PER_THREAD))
    values["run_length"] = max(1, min(WORK_PER_CLAIM // task_work, tasks // (8 * workers)))

    slots, alive = (ctypes.c_int64 * (2 * (len(given) + len(scratch_rows))))(), []
    for name in ("batch", "tasks", "run_length", *fields):
        value, (slot, field) = values[name], given[name]
        if field.kind == "array" and value is not None:
            slots[slot + 1] = _checked_step(name, value, field, values)
            alive.append(value := value.contiguous())
            slots[slot] = value.data_ptr()
        elif field.dtype == torch.float64 and field.kind == "number":
            ctypes.c_double.from_buffer(slots, 8 * slot).value = value
        elif value:
            slots[slot] = value

    offsets, size = [], 0
    for _, field in scratch_rows:
        offsets.append(size)
        count = values.get(field.sizes[0], field.sizes[0])  # type: ignore[arg-type]
        size += count * values["lanes"] * (field.dtype or values["dtype"]).itemsize
    size += -size % 128  # so that no two workers share a line of the cache
    start = (scratch := torch.empty(workers * size, dtype=torch.uint8, device="cpu")).data_ptr()
    for (slot, _), offset in zip(scratch_rows, offsets, strict=True):
        slots[slot], slots[slot + 1] = start + offset, size

    step = workers * max(1, WORK_PER_LAUNCH // task_work)
    for task in range(0, tasks, step):
        slots[given["counter"][0]], slots[given["stop"][0]] = task, min(task + step, tasks)
        _Pool.run(routine.address, ctypes.addressof(slots), workers)
    del scratch, alive
