"""A tile's moments pair by pair, with the features along a register.

In many dimensions a few pairs outweigh all the rest, and adding those alone beats a matrix
product. A lane's run of `sparse_sums` has a first moment, then perhaps a second, in whole
registers; the last register of each overlaps the one before it.
"""

from typing import Any

from torchparzen._engine.backends.cpu.compiler import compiled
from torchparzen._engine.backends.cpu.lanes import fill, lowest_lane
from torchparzen._engine.backends.cpu.memory import at, given, numbers, registers
from torchparzen._engine.backends.cpu.panel import transpose
from torchparzen._engine.backends.cpu.sweep_job import SweepJob


@compiled
def _register_count(job: SweepJob) -> int:
    return job.sparse_registers or (job.d + job.register - 1) // job.register


@compiled
def is_faster(job: SweepJob, count: int, close: bool) -> bool:
    """By the cycles that a pair takes here, and that a tile takes by product or differences."""
    whole = count * (job.lanes // job.register) * job.d * (2 if close else 1)
    return job.notable_count * (4 + 2.5 * _register_count(job)) < whole


@compiled
def _add_register(job: SweepJob, own: Any, other: Any, pull: Any, sums: Any, squares: bool) -> None:
    gap = own[0] - other[0]
    sums[0] += gap * pull
    if squares:
        sums[_register_count(job)] += gap * pull * gap


@compiled
def _add_pairs(job: SweepJob, start: int, count: int, squares: bool) -> None:
    last, tail = _register_count(job) - 1, job.d - job.register
    present = -1 if job.count == 64 else (1 << job.count) - 1
    for j in range(count):
        other, lanes = at(job.other, (start + j) * job.d), numbers(job.notable)[j] & present
        while lanes:
            lane = lowest_lane(lanes)
            lanes &= lanes - 1
            own, pull = at(job.own, (job.start + lane) * job.d), numbers(at(job.tile, j))[lane]
            sums = registers(at(numbers(job.sparse_sums), lane * job.sparse_length))
            for part in range(last):
                here, there = at(registers(own), part), at(registers(other), part)
                _add_register(job, here, there, pull, at(sums, part), squares)
            here, there = registers(at(own, tail)), registers(at(other, tail))
            _add_register(job, here, there, pull, at(sums, last), squares)


@compiled
def add_moments(job: SweepJob, start: int, count: int) -> None:
    if given(job.second_out):
        _add_pairs(job, start, count, True)
    else:
        _add_pairs(job, start, count, False)


@compiled
def rescale(job: SweepJob, factors: Any) -> None:
    for lane in range(job.lanes):
        sums = registers(at(numbers(job.sparse_sums), lane * job.sparse_length))
        for part in range(job.sparse_length // job.register):
            sums[part] *= numbers(factors)[lane]


@compiled
def move_to_recent(job: SweepJob) -> None:
    padded = _register_count(job) * job.register
    for power in range(2 if given(job.second_out) else 1):
        for low in range(0, padded, job.register):
            source = at(numbers(job.sparse_sums), power * padded + low)
            transpose(job, source, job.sparse_length, job.register, job.lanes - 1, job.tile)
            for k in range(low, min(low + job.register, job.d)):
                moment = job.tile[k - min(low, job.d - job.register)] * job.scale[k]
                job.recent[power * job.d + k] += moment * job.scale[k] if power else moment
    for k in range(job.sparse_length):
        job.sparse_sums[k] = fill(job.tile, 0.0)
