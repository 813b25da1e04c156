"""Check a job's tensors, and run its routine on threads."""

import os
import struct
import threading
from array import array
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types

from torchparzen._engine.backends.cpu.compiler import Routine, with_cache
from torchparzen._engine.backends.cpu.job import INT64, Field, fields_of, row_bytes
from torchparzen._engine.backends.cpu.lanes import intrinsic
from torchparzen._engine.pointers import in_memory

# Work is counted in operations on one lane, such as pairs times (features + 4).
WORK_PER_THREAD = 500_000
WORK_PER_CLAIM = 4_000_000  # small tasks go in runs, which spares the counter and suits the cache
WORK_PER_LAUNCH = 10**10  # Python sees Ctrl-C only between launches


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
    def run(cls, routine: Routine, job: int, workers: int) -> None:
        if workers == 1 or not cls.usable or not cls.lock.acquire(blocking=False):
            routine.call(job, 0)  # one worker takes every task
            return
        try:
            cls._run_on_threads(routine.native.address or 0, job, workers)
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
def _layout(routine: Routine) -> tuple[dict[str, tuple[int, Field]], dict[Any, int]]:
    """Each field's slot, and the bytes of a worker's rows for each unit of each size."""
    fields, unit_bytes = fields_of(routine.job_class), Counter[Any]()
    for field in fields.values():
        if field.kind == "rows":
            size, length = field.sizes[0], row_bytes(field, routine.constants)
            unit_bytes.update({size: length} if isinstance(size, str) else {1: size * length})
    return {name: (2 * i, x) for i, (name, x) in enumerate(fields.items())}, unit_bytes


def _checked_step(name: str, tensor: torch.Tensor, field: Field, values: dict[Any, Any]) -> int:
    """The bytes from one problem's array to the next, or zero if they share it."""
    size, dtype, length = 1, field.dtype or values["dtype"], tensor.numel()
    for factor in field.sizes:
        size *= values.get(factor, factor)
    if not tensor.is_cpu or tensor.dtype != dtype or length not in (size, size * values["batch"]):
        raise ValueError(
            f"{name} has {length} elements of {tensor.dtype} on {tensor.device}, but the CPU "
            f"kernel takes {size} of {dtype} for each of {values['batch']} problems."
        )
    return 0 if length == size else size * dtype.itemsize


def launch(routine: Routine, fields: dict[str, Any], tasks: int, task_work: int) -> None:
    """Run this many tasks for each problem. A field that is left out is zero or None."""
    places, unit_bytes = _layout(routine)
    fields = {"batch": 1, "tasks": tasks, **fields}
    values, tasks = routine.constants | fields, tasks * fields["batch"]
    workers = max(1, min(torch.get_num_threads(), tasks, tasks * task_work // WORK_PER_THREAD))
    size = sum([values.get(name, name) * length for name, length in unit_bytes.items()])
    size += -size % 128  # so that no two workers share a line of the cache
    alive = [torch.empty(workers * size, dtype=torch.uint8, device="cpu")]
    fields["scratch"], fields["scratch_bytes"] = alive[0].data_ptr(), size
    fields["run_length"] = max(1, min(WORK_PER_CLAIM // task_work, tasks // (8 * workers)))

    slots = array("q", bytes(16 * len(places)))
    for name, value in fields.items():
        slot, field = places[name]
        if value is None:
            continue
        if field.kind == "array":
            slots[slot + 1] = _checked_step(name, value, field, values)
            alive.append(value := in_memory(value))
            slots[slot] = value.data_ptr()
        elif field.dtype is torch.float64:
            struct.pack_into("d", slots, 8 * slot, value)
        else:
            slots[slot] = value

    step = workers * max(1, WORK_PER_LAUNCH // task_work)
    for task in range(0, tasks, step):
        slots[places["counter"][0]], slots[places["stop"][0]] = task, min(task + step, tasks)
        _Pool.run(routine, slots.buffer_info()[0], workers)
