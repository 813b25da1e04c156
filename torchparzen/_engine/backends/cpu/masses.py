"""The mass in boxes and half-lines. A task is one box and a run of samples, one in each lane."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchparzen._engine.backends.cpu.compiler import compiled, routine
from torchparzen._engine.backends.cpu.exponential import precise_exp2
from torchparzen._engine.backends.cpu.job import Job, array, constant, number, rows
from torchparzen._engine.backends.cpu.lanes import (
    fill,
    lane_sum,
    maximum,
    register_file,
    where,
    widen,
)
from torchparzen._engine.backends.cpu.launcher import launch
from torchparzen._engine.backends.cpu.memory import at, given, rows_like
from torchparzen._engine.boxes import Boxes
from torchparzen._engine.sweep import BITS_PER_NAT
from torchparzen._engine.tails import fit_tail

REGISTERS = 4  # in a row, so that a polynomial's steps need not wait for each other
LEAST_TASKS = 64  # fixed, so that results do not depend on the number of threads
ROWS_IN_RUN = 64  # that are summed apart, so that rounding does not grow with the samples
WORK_PER_INTERVAL = 50


class MassJob(Job):
    formula: Any = constant()
    compact: bool = constant()
    power_law: bool = constant()
    half_lines: bool = constant()
    tail: Any = constant()  # the fields of a `TailFit`

    m: int = number()
    d: int = number()
    columns: int = number()
    padded: int = number()  # samples
    splits: int = number()  # of the samples, each with a task for each box
    ends: Any = array("m", "columns")
    counts: Any = array("d", dtype=torch.int64)
    samples: Any = array("d", "padded")
    scale: Any = array("d")
    scales: Any = array("d", "padded")  # or None, if the samples share the `scale`
    weights: Any = array("padded")  # zero in the padding
    out: Any = array("m", "splits", dtype=torch.float64)
    row: Any = rows()  # gives its type to the rows of the samples


@compiled
def _polynomial(job: MassJob, x: Any) -> Any:
    coefficients = job.tail[3]
    value = fill(job.row, coefficients[-1])
    for power in range(len(coefficients) - 2, -1, -1):
        value = value * x + coefficients[power]
    return value


@compiled
def _mass_beyond(job: MassJob, distance: Any, scale: Any, inverse: Any) -> Any:
    """`Kernel.tail` at a distance that is not negative, and may be infinite."""
    edge, degrees, pivot, coefficients = job.tail
    if job.compact:
        # Subtracted before scaling, which would round a point on the edge to either side.
        return _polynomial(job, maximum(scale * edge - distance, 0.0) * inverse)
    u, factor = distance * inverse, fill(job.row, coefficients[0])
    if len(coefficients) > 1:
        ratio = 1.0 / (u + pivot)
        factor = ratio * _polynomial(job, 1.0 - ratio * (2.0 * pivot))
    if job.power_law:
        fall = 1.0 / (u * u + degrees)
        return factor * fall * fall
    return factor * precise_exp2(job.formula(u * u, 1)[0] * BITS_PER_NAT)


@compiled
def _mass_above(job: MassJob, offset: Any, scale: Any, inverse: Any) -> Any:
    mass = _mass_beyond(job, abs(offset), scale, inverse)
    return where(offset < 0.0, 1.0 - mass, mass)


@compiled
def _mass_along(job: MassJob, ends: Any, k: int, row: int) -> Any:
    """Of a row of samples, in the intervals of feature k."""
    centres = rows_like(job.row, at(job.samples, k * job.padded))[row]
    if given(job.scales):
        scale = rows_like(job.row, at(job.scales, k * job.padded))[row]
        inverse = 1.0 / scale
    else:
        scale, inverse = fill(job.row, job.scale[k]), fill(job.row, 1.0 / job.scale[k])
    if job.half_lines:
        return _mass_above(job, (centres - ends[0]) * ends[1], scale, inverse)
    mass = fill(job.row, 0.0)
    for interval in range(job.counts[k]):
        low, high = ends[2 * interval] - centres, ends[2 * interval + 1] - centres
        # Mirrored onto the upper side, where two small tails do not cancel against one.
        near, far = maximum(low, -high), maximum(high, -low)
        mass += _mass_above(job, near, scale, inverse) - _mass_beyond(job, far, scale, inverse)
    return mass


@compiled
def sum_box(job: MassJob, task: int) -> None:
    box, split, count = task // job.splits, task % job.splits, job.padded // job.lanes
    total, stop = 0.0, count * (split + 1) // job.splits
    for first in range(count * split // job.splits, stop, ROWS_IN_RUN):
        run = widen(fill(job.row, 0.0))
        for row in range(first, min(first + ROWS_IN_RUN, stop)):
            term, ends = rows_like(job.row, job.weights)[row], at(job.ends, box * job.columns)
            for k in range(job.d):
                term *= _mass_along(job, ends, k, row)
                ends = at(ends, 2 * job.counts[k])
            run += widen(term)
        total += lane_sum(run)
    job.out[task] = total


def sum_masses(boxes: Boxes) -> Tensor:
    boxes.check()
    kernel, counts, ends, samples, scales, shares = boxes
    batch, (_, m, columns), (_, n, d) = boxes.batch, ends.shape, samples.shape
    lanes, tail = (
        REGISTERS * register_file()[0] // samples.itemsize,
        fit_tail(kernel, samples.dtype),
    )
    forms = {"compact": kernel.compact, "power_law": tail.degrees > 0, "half_lines": counts is None}
    constants = {"dtype": samples.dtype, "lanes": lanes, "formula": kernel.formula, **forms}
    job = routine(MassJob, task=sum_box, tail=tuple(tail), **constants)

    def in_rows(table: Tensor, padding: float) -> Tensor:
        return functional.pad(table.mT, (0, -n % lanes), value=padding)

    splits = max(1, min(LEAST_TASKS // (batch * m), n // (lanes * ROWS_IN_RUN)))
    out = samples.new_empty(batch, m, splits, dtype=torch.float64)
    fields: dict[str, Any] = {"batch": batch, "m": m, "d": d, "columns": columns, "splits": splits}
    fields |= {"padded": n + -n % lanes, "ends": ends, "samples": in_rows(samples, 0), "out": out}
    fields |= {"scale": scales} if scales.shape[1] == 1 else {"scales": in_rows(scales, 1)}
    fields["weights"] = in_rows(samples.new_ones(1, n, 1) if shares is None else shares, 0)
    fields["counts"] = torch.tensor(counts or (1,), device=samples.device)
    launch(job, fields, m * splits, n * (columns // 2) * WORK_PER_INTERVAL // splits)
    return (out.sum(2) / (n if shares is None else 1)).to(samples.dtype)
