"""Check a job's tensors, and run its routine on threads."""

import struct
from array import array
from collections import Counter
from functools import cache
from typing import Any

import torch

from torchparzen._engine.backends.cpu.compiler import Routine
from torchparzen._engine.backends.cpu.job import Field, fields_of, row_bytes
from torchparzen._engine.backends.cpu.threads import Crew

# Work is counted in operations on one lane, such as pairs times (features + 4).
WORK_PER_THREAD = 500_000
WORK_PER_CLAIM = 4_000_000  # small tasks go in runs, which spares the counter and suits the cache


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
    fields["workers"], fields["stop"] = workers, tasks
    fields["run_length"] = max(1, min(WORK_PER_CLAIM // task_work, tasks // (8 * workers)))

    slots = array("q", bytes(16 * len(places)))
    for name, value in fields.items():
        slot, field = places[name]
        if value is None:
            continue
        if field.kind == "array":
            slots[slot + 1] = _checked_step(name, value, field, values)
            alive.append(value := value.contiguous())
            slots[slot] = value.data_ptr()
        elif field.dtype is torch.float64:
            struct.pack_into("d", slots, 8 * slot, value)
        else:
            slots[slot] = value

    Crew(routine, slots, alive, workers).run(tasks, task_work)
