"""What a tile's pairs pay for codes that differ, and the sums of the terms of such pairs."""

from typing import Any

from torchparzen._engine.backends.cpu.compiler import compiled
from torchparzen._engine.backends.cpu.lanes import fill, where
from torchparzen._engine.backends.cpu.memory import at
from torchparzen._engine.backends.cpu.sweep_job import SweepJob


@compiled
def charge(job: SweepJob, start: int, count: int, rows: Any, factor: float) -> None:
    """Add to each pair's row the penalties of its unlike codes, times a factor."""
    for k in range(job.code_count):
        own, other = job.codes[k], at(job.other_codes, start * job.code_count + k)
        penalty = fill(rows, job.penalties[k] * factor)
        for j in range(count):
            rows[j] = where(own != other[j * job.code_count], rows[j] + penalty, rows[j])


@compiled
def add_unlike(job: SweepJob, start: int, count: int) -> None:
    """The tile's terms are in `factors`."""
    for k in range(job.code_count):
        own, other = job.codes[k], at(job.other_codes, start * job.code_count + k)
        total = fill(job.tile, 0.0)
        for j in range(count):
            total = where(own != other[j * job.code_count], total + job.factors[j], total)
        job.recent[job.unlike_row + k] += total
