"""A tile's part of the moments and of the carried sums."""

from typing import Any

from torchparzen._engine.backends.cpu.compiler import compiled
from torchparzen._engine.backends.cpu.distances import four_dots
from torchparzen._engine.backends.cpu.lanes import fill, where
from torchparzen._engine.backends.cpu.memory import at, given
from torchparzen._engine.backends.cpu.sweep_job import SweepJob
from torchparzen._engine.sweep import FAR


@compiled
def _add_directly(job: SweepJob, start: int, count: int, squares: bool) -> None:
    for k in range(job.d):
        own, other = job.points[k], at(job.other, k)
        first = second = fill(job.tile, 0.0)
        for j in range(count):
            gap = own - other[(start + j) * job.d]
            pull = job.tile[j] * gap
            first += pull
            if squares:
                second += pull * gap
        # A huge point's gaps may overflow, and those of its pairs that have a term are zero.
        is_huge = abs(own) > job.lowest * -FAR
        first, second = where(is_huge, 0.0, first), where(is_huge, 0.0, second)
        job.recent[k] += first * job.scale[k]
        if squares:
            job.recent[job.d + k] += second * job.scale[k] * job.scale[k]


@compiled
def add_moments_directly(job: SweepJob, start: int, count: int) -> None:
    if given(job.second_out):
        _add_directly(job, start, count, True)
    else:
        _add_directly(job, start, count, False)


@compiled
def _add_expanded(job: SweepJob, k: int, mass: Any, linear: Any, square: Any) -> None:
    if k < job.d:
        first = job.standard[k] * mass - linear
        job.recent[k] += first
        if given(job.second_out):
            job.recent[job.d + k] += job.standard[k] * (first - linear) + square


@compiled
def add_moments_by_product(job: SweepJob, start: int, count: int) -> None:
    """Expand Σ c (a - b) and Σ c (a - b)², for a tile in which no pair is close."""
    mass = fill(job.tile, 0.0)
    for j in range(count):
        mass += job.tile[j]
    for k in range(0, job.d, 4):
        place, last = start * job.d + k, job.d - 1 - k
        linear = squares = four_dots(job.tile, count, at(job.other_standard, place), job.d, 1, last)
        if given(job.second_out):
            squares = four_dots(job.tile, count, at(job.other_squares, place), job.d, 1, last)
        _add_expanded(job, k, mass, linear[0], squares[0])
        _add_expanded(job, k + 1, mass, linear[1], squares[1])
        _add_expanded(job, k + 2, mass, linear[2], squares[2])
        _add_expanded(job, k + 3, mass, linear[3], squares[3])


@compiled
def carry_values(job: SweepJob, start: int, count: int) -> None:
    columns, source = job.columns, at(job.other_values, start * job.columns)
    carried = at(job.recent, job.sum_count - columns)
    for k in range(0, columns, 4):
        last = columns - 1 - k
        a, b, c, e = four_dots(job.weights, count, at(source, k), columns, 1, last)
        carried[k] += a
        if last > 0:
            carried[k + 1] += b
        if last > 1:
            carried[k + 2] += c
        if last > 2:
            carried[k + 3] += e
