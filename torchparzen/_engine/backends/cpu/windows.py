"""Spreading onto a lattice and gathering from it. A task is a run of the points.

The Gaussian is a product over axes, so a point's window is an outer product of one
vector of weights for each axis. The last axis lies along the SIMD lanes; a problem in
fewer than three dimensions has a single row along each axis that it lacks.
"""

from typing import Any

import torch

from torchparzen._engine.backends.cpu.compiler import compiled
from torchparzen._engine.backends.cpu.exponential import exp2
from torchparzen._engine.backends.cpu.job import Job, array, constant, number, rows
from torchparzen._engine.backends.cpu.lanes import fill, lane_sum
from torchparzen._engine.backends.cpu.memory import at, given, numbers, rows_like
from torchparzen._engine.sweep import BITS_PER_NAT

DOUBLE = torch.float64


class TransferJob(Job):
    d: int = constant()
    window: int = constant()  # nodes along an axis that one point touches
    spacing: float = constant()  # between nodes, in bandwidths
    moments: bool = constant()
    columns: int = constant()  # of a gathered row

    length: int = number()
    points: Any = array("length", "d")
    weights: Any = array("length", dtype=DOUBLE)
    out: Any = array("length", "columns")
    origin: Any = array("d", dtype=DOUBLE)
    per_length: Any = array("d", dtype=DOUBLE)  # nodes in one unit of length
    shape: Any = array("d", dtype=torch.int64)
    ramp: Any = array("lanes", dtype=DOUBLE)  # 0, 1, … for each lane
    copies: int = number()  # to spread, each task has a copy of its own
    size: int = number()
    masses: Any = array("copies", "size", dtype=DOUBLE)


class WindowJob(TransferJob):
    """The masses are those of the nodes, padded because the lanes may reach past a window."""

    varied: bool = constant()  # whether each point has a sharpness
    sharpness: Any = array("length", dtype=DOUBLE)
    outer: Any = rows(4, DOUBLE)  # weights and offsets along the two outer axes


@compiled
def points_of(job: TransferJob, task: int) -> tuple[int, int]:
    return job.length * task // job.tasks, job.length * (task + 1) // job.tasks


@compiled
def _place(job: TransferJob, point: int, axis: int) -> float:
    """In nodes from the origin."""
    return (job.points[point * job.d + axis] - job.origin[axis]) * job.per_length[axis]


@compiled
def corner(job: TransferJob, point: int) -> int:
    """The flat index of the first node of the point's window; -1 if it leaves the grid."""
    index = 0
    for axis in range(job.d):
        position = _place(job, point, axis)
        if not job.window // 2 <= position < job.shape[axis] - job.window // 2:
            return -1
        index = index * job.shape[axis] + int(position) - job.window // 2 + 1
    return index


@compiled
def offsets_from_nodes(job: TransferJob, point: int, axis: int, nodes: Any) -> Any:
    """In bandwidths along one axis. The nodes are counted from the first of the point's window."""
    position = _place(job, point, axis)
    return (position - int(position) + (job.window // 2 - 1) - nodes) * job.spacing


@compiled
def _window(job: WindowJob, point: int, axis: int) -> tuple[Any, Any]:
    """The weights along one axis, and the offsets from node to point in bandwidths."""
    offsets = offsets_from_nodes(job, point, axis, rows_like(job.outer, job.ramp)[0])
    rate = job.sharpness[point] * -BITS_PER_NAT if job.varied else -BITS_PER_NAT
    return exp2(offsets * offsets * rate), offsets


@compiled
def _keep_outer_windows(job: WindowJob, point: int) -> None:
    for axis in range(job.d - 1):
        weights, offsets = _window(job, point, axis)
        job.outer[2 * (axis + 3 - job.d)] = weights
        if job.moments:
            job.outer[2 * (axis + 3 - job.d) + 1] = offsets


@compiled
def _row(job: WindowJob, masses: Any, outer: int, middle: int) -> Any:
    start = (outer * job.shape[max(job.d - 2, 0)] + middle) * job.shape[job.d - 1]
    return rows_like(job.outer, at(masses, start))


@compiled
def spread(job: WindowJob, task: int) -> None:
    across, between = numbers(job.outer), numbers(at(job.outer, 2))
    start, stop = points_of(job, task)
    for point in range(start, stop):
        first = corner(job, point)
        if first < 0:
            continue
        _keep_outer_windows(job, point)
        masses, along = at(job.masses, task * job.size + first), _window(job, point, job.d - 1)[0]
        if given(job.weights):
            along *= job.weights[point]
        for outer in range(job.window if job.d == 3 else 1):
            plane = along * across[outer] if job.d == 3 else along
            for middle in range(job.window if job.d > 1 else 1):
                _row(job, masses, outer, middle)[0] += (
                    plane * between[middle] if job.d > 1 else plane
                )


@compiled
def _gather_point(job: WindowJob, masses: Any, point: int, out: Any) -> None:
    d, scratch = job.d, numbers(job.outer)
    total = middle_v = middle_vv = outer_v = outer_vv = fill(job.outer, -0.0)
    for outer in range(job.window if d == 3 else 1):
        plane = plane_v = plane_vv = fill(job.outer, -0.0)
        for middle in range(job.window if d > 1 else 1):
            row = _row(job, masses, outer, middle)[0]
            weight = scratch[2 * job.lanes + middle] if d > 1 else 1.0
            plane += row * weight
            if job.moments and d > 1:
                v = scratch[3 * job.lanes + middle]
                plane_v += row * (weight * v)
                plane_vv += row * (weight * v * v)
        weight = scratch[outer] if d == 3 else 1.0
        total += plane * weight
        middle_v, middle_vv = middle_v + plane_v * weight, middle_vv + plane_vv * weight
        if job.moments and d == 3:
            v = scratch[job.lanes + outer]
            outer_v, outer_vv = outer_v + plane * (weight * v), outer_vv + plane * (weight * v * v)

    along, offsets = _window(job, point, d - 1)
    out[0] = lane_sum(total * along)
    if job.moments:
        out[d] = lane_sum(total * along * offsets)
        out[2 * d] = lane_sum(total * along * offsets * offsets)
        if d > 1:
            out[d - 1], out[2 * d - 1] = lane_sum(middle_v * along), lane_sum(middle_vv * along)
        if d == 3:
            out[1], out[4] = lane_sum(outer_v * along), lane_sum(outer_vv * along)


@compiled
def gather(job: WindowJob, task: int) -> None:
    start, stop = points_of(job, task)
    for point in range(start, stop):
        first, out = corner(job, point), at(job.out, point * job.columns)
        if first < 0:
            for column in range(job.columns):
                out[column] = 0.0
        else:
            _keep_outer_windows(job, point)
            _gather_point(job, at(job.masses, first), point, out)
