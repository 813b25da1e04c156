"""A tile's part of the derivatives of a Gaussian's sums. `sweep.Drift` has the formulas."""

from typing import Any

from torchparzen._engine.backends.cpu.compiler import compiled
from torchparzen._engine.backends.cpu.distances import offset, stretch_of
from torchparzen._engine.backends.cpu.lanes import fill, where
from torchparzen._engine.backends.cpu.memory import at, given
from torchparzen._engine.backends.cpu.panel import load_points, pack, pack_one
from torchparzen._engine.backends.cpu.sweep_job import SweepJob
from torchparzen._engine.backends.cpu.terms import gain_of, weight_of
from torchparzen._engine.sweep import FAR


@compiled
def load_drift(job: SweepJob) -> None:
    load_points(job)
    pack(job, job.own_drift, job.d, job.d, job.drift)
    pack_one(job, job.weight_drift if job.owns_samples else job.centre, job.own_rates)
    pack_one(job, job.stretch_drift if job.owns_samples else job.gain_drift, at(job.own_rates, 1))


@compiled
def _rates(job: SweepJob, row: int) -> Any:
    """The log weight's drift less the centre, the stretch's drift, and the gain's."""
    one, two = job.own_rates[0], job.own_rates[1]
    if job.owns_samples:
        return one - job.centre[row], two, fill(job.tile, job.gain_drift[row])
    return job.weight_drift[row] - one, fill(job.tile, job.stretch_drift[row]), two


@compiled
def _offset_and_drift(job: SweepJob, row: int, k: int) -> Any:
    """The latter is w, but for the stretch's part."""
    u, w = offset(job, row, k), job.drift[k] - job.other_drift[row * job.d + k]
    u = where(abs(u) < job.lowest * -FAR, u, 0.0)  # a far pair's term is zero, and stays so
    return u, w - u * job.width_drift[k] if job.rescales else w


@compiled
def weigh_drifting(job: SweepJob, start: int, count: int) -> Any:
    """Sum q̇. For the moments, leave the coefficient of u in the tile and that of w beside it."""
    total = fill(job.tile, 0.0)
    for j in range(count):
        row, approach = start + j, fill(job.tile, -0.0)
        for k in range(job.features or job.d):
            u, w = _offset_and_drift(job, row, k)
            approach += u * w
        if given(job.stretch):
            approach *= stretch_of(job, row)
        bias_rate, stretch_rate, gain_rate = _rates(job, row)
        weight, gain = weight_of(job, start, j, given(job.log_weights)), gain_of(job, row)
        rate = bias_rate - approach
        if job.rescales:
            rate += job.tile[j] * stretch_rate
        # A far or excluded pair's rate may be infinite.
        moving, still = where(weight > 0.0, weight * (gain * rate + gain_rate), 0.0), weight * gain
        total += moving
        if job.moments:
            if given(job.stretch):
                moving = (moving - 2.0 * still * stretch_rate) * stretch_of(job, row)
                still *= stretch_of(job, row)
            job.tile[j], job.weights[j] = moving, still
    return total


@compiled
def _add_moments(job: SweepJob, start: int, count: int, squares: bool) -> None:
    for k in range(job.d):
        first = carried = second = fill(job.tile, 0.0)
        for j in range(count):
            u, w = _offset_and_drift(job, start + j, k)
            first += job.tile[j] * u
            carried += job.weights[j] * w
            if squares:
                second += (job.tile[j] * u + job.weights[j] * (w + w)) * u
        job.recent[k] += first + carried
        if squares:
            job.recent[job.d + k] += second


@compiled
def add_drifting_moments(job: SweepJob, start: int, count: int) -> None:
    if given(job.second_out):
        _add_moments(job, start, count, True)
    else:
        _add_moments(job, start, count, False)
