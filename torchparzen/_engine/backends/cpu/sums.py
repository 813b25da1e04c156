"""A panel's running sums."""

from typing import Any

from torchparzen._engine.backends.cpu import sparse
from torchparzen._engine.backends.cpu.compiler import compiled
from torchparzen._engine.backends.cpu.exponential import exp2
from torchparzen._engine.backends.cpu.lanes import fill, widen
from torchparzen._engine.backends.cpu.sweep_job import SweepJob


@compiled
def clear_sums(job: SweepJob) -> None:
    zero = job.largest_pull[0] = fill(job.recent, 0.0)
    job.total[0] = widen(zero)
    for k in range(job.sum_count):
        job.recent[k], job.sums[k] = zero, widen(zero)
    for k in range(job.sparse_length):
        job.sparse_sums[k] = zero


@compiled
def widen_recent(job: SweepJob) -> None:
    if job.sifts:
        sparse.move_to_recent(job)
    job.recent_tiles = 0
    for k in range(job.sum_count):
        job.sums[k] += widen(job.recent[k])
        job.recent[k] = fill(job.recent, 0.0)


@compiled
def move_shift(job: SweepJob, shift: Any) -> None:
    """Raise the shift, and rescale the sums to it."""
    factor = job.factors[0] = exp2(job.shift[0] - shift)
    job.shift[0] = shift
    job.total[0] *= widen(factor)
    job.largest_pull[0] *= factor
    for k in range(job.sum_count):
        job.recent[k] *= factor
        job.sums[k] *= widen(factor)
    if job.sifts:
        sparse.rescale(job, job.factors)
