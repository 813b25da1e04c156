"""Spreading onto a lattice and gathering from it. `compiler.compile_work` compiles this.

The Gaussian is a product over axes, so a point's window is an outer product of one
vector of weights for each axis. The last axis lies along the SIMD lanes; a problem in
fewer than three dimensions has a single row along each axis that it lacks.
"""

from typing import Any, NamedTuple

from torchparzen._engine.backends.cpu.compiler import (
    PER_VARIANT,
    Doubles,
    Integers,
    Reals,
    at,
    given,
)
from torchparzen._engine.backends.cpu.lanes import exp2, lane_sum
from torchparzen._engine.problem import BITS_PER_NAT

LANES: int = PER_VARIANT
D: int = PER_VARIANT
WINDOW: int = PER_VARIANT
SPACING: float = PER_VARIANT
MOMENTS: bool = PER_VARIANT
fill: Any = PER_VARIANT
load: Any = PER_VARIANT
store: Any = PER_VARIANT


class Job(NamedTuple):
    points: Reals
    weights: Doubles
    out: Doubles  # given to gather, absent to spread
    masses: Doubles  # when spreading, one padded grid for each worker
    origin: Doubles
    per_length: Doubles  # nodes in one unit of length
    shape: Integers
    ramp: Doubles  # 0, 1, … for each lane
    scratch: Doubles  # (workers, 4, LANES): weights and offsets along the two outer axes
    padded_nodes: int
    length: int
    workers: int


def place(job: Job, point: int, axis: int) -> float:
    return (job.points[point * D + axis] - job.origin[axis]) * job.per_length[axis]


def corner(job: Job, point: int) -> int:
    """The flat index of the first node of the point's window; -1 if it leaves the grid."""
    index = 0
    for axis in range(D):
        position = place(job, point, axis)
        if not WINDOW // 2 <= position < job.shape[axis] - WINDOW // 2:
            return -1
        index = index * job.shape[axis] + int(position) - WINDOW // 2 + 1
    return index


def window(job: Job, point: int, axis: int) -> tuple[Any, Any]:
    """The weights along one axis, and the offsets from node to point in bandwidths."""
    position = place(job, point, axis)
    offsets = (position - int(position) + (WINDOW // 2 - 1) - load(job.ramp, 0)) * SPACING
    return exp2(offsets * offsets * -BITS_PER_NAT), offsets


def outer_windows(job: Job, scratch: Any, point: int) -> None:
    for axis in range(D - 1):
        weights, offsets = window(job, point, axis)
        store(scratch, 2 * (axis + 3 - D) * LANES, weights)
        if MOMENTS:
            store(scratch, (2 * (axis + 3 - D) + 1) * LANES, offsets)


def row_start(job: Job, outer: int, middle: int) -> int:
    return (outer * job.shape[max(D - 2, 0)] + middle) * job.shape[D - 1]


def spread(job: Job, scratch: Any, masses: Any, point: int) -> None:
    along = window(job, point, D - 1)[0]
    if given(job.weights):
        along = along * job.weights[point]
    for outer in range(WINDOW if D == 3 else 1):
        plane = along * scratch[outer] if D == 3 else along
        for middle in range(WINDOW if D > 1 else 1):
            row = row_start(job, outer, middle)
            added = plane * scratch[2 * LANES + middle] if D > 1 else plane
            store(masses, row, load(masses, row) + added)


def gather(job: Job, scratch: Any, masses: Any, point: int, out: Any) -> None:
    total = middle_v = middle_vv = outer_v = outer_vv = fill(-0.0)
    for outer in range(WINDOW if D == 3 else 1):
        plane = plane_v = plane_vv = fill(-0.0)
        for middle in range(WINDOW if D > 1 else 1):
            row = load(masses, row_start(job, outer, middle))
            weight = scratch[2 * LANES + middle] if D > 1 else 1.0
            plane = plane + row * weight
            if MOMENTS and D > 1:
                v = scratch[3 * LANES + middle]
                plane_v = plane_v + row * (weight * v)
                plane_vv = plane_vv + row * (weight * v * v)
        weight = scratch[outer] if D == 3 else 1.0
        total = total + plane * weight
        middle_v, middle_vv = middle_v + plane_v * weight, middle_vv + plane_vv * weight
        if MOMENTS and D == 3:
            v = scratch[LANES + outer]
            outer_v, outer_vv = outer_v + plane * (weight * v), outer_vv + plane * (weight * v * v)

    along, offsets = window(job, point, D - 1)
    out[0] = lane_sum(total * along)
    if MOMENTS:
        out[D] = lane_sum(total * along * offsets)
        out[2 * D] = lane_sum(total * along * offsets * offsets)
        if D > 1:
            out[D - 1], out[2 * D - 1] = lane_sum(middle_v * along), lane_sum(middle_vv * along)
        if D == 3:
            out[1], out[4] = lane_sum(outer_v * along), lane_sum(outer_vv * along)


def work(job: Job, worker: int) -> None:
    scratch, columns = at(job.scratch, worker * 4 * LANES), 1 + 2 * D * MOMENTS
    for point in range(
        job.length * worker // job.workers, job.length * (worker + 1) // job.workers
    ):
        first = corner(job, point)
        if first >= 0:
            outer_windows(job, scratch, point)
            if given(job.out):
                gather(job, scratch, at(job.masses, first), point, at(job.out, point * columns))
            else:
                spread(job, scratch, at(job.masses, worker * job.padded_nodes + first), point)
        elif given(job.out):
            for column in range(columns):
                job.out[point * columns + column] = 0.0
