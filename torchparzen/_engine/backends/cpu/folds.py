"""A tile's distances and moments when each feature's images are summed; see `_engine.folds`."""

from typing import Any

from torchparzen._engine import folds
from torchparzen._engine.backends.cpu.compiler import compiled
from torchparzen._engine.backends.cpu.distances import stretch_of
from torchparzen._engine.backends.cpu.lanes import fill, maximum, where
from torchparzen._engine.backends.cpu.memory import at, given
from torchparzen._engine.backends.cpu.panel import INF
from torchparzen._engine.backends.cpu.sweep_job import SweepJob
from torchparzen._engine.folds import LIMITS, PERIOD, STEEPEST
from torchparzen._kernels import log1p, root

run_starts, sum_gaussians = compiled(folds.run_starts), compiled(folds.sum_gaussians)
count_in_box = compiled(folds.count_in_box)

BETWEEN_LOGS = 32  # features, the product of whose sums of Gaussians cannot overflow


@compiled
def _starts(job: SweepJob, row: int, k: int) -> Any:
    x, other = at(job.limits, k * LIMITS), fill(job.tile, job.other[row * job.d + k])
    return run_starts(job.points[k], other, x[0], x[1], x[2], x[3], x[4])


@compiled
def _sharpness(job: SweepJob, row: int) -> Any:
    """One over the sample's stretch."""
    return root(stretch_of(job, row)) if given(job.stretch) else fill(job.tile, 1.0)


@compiled
def _gaussians(job: SweepJob, row: int, k: int, sharpness: Any, moments: bool) -> Any:
    scale = sharpness * job.scale[k]
    if job.rings[k] == 0:
        u = (job.points[k] - job.other[row * job.d + k]) * scale
        return u * u, fill(job.tile, 1.0), u, u * u
    limits = at(job.limits, k * LIMITS)
    scale = maximum(scale, limits[STEEPEST])
    return sum_gaussians(_starts(job, row, k), limits[PERIOD], scale, job.rings[k], moments)


@compiled
def _measure_gaussians(job: SweepJob, start: int, count: int) -> None:
    for j in range(count):
        t, sharpness = fill(job.tile, 0.0), _sharpness(job, start + j)
        for low in range(0, job.d, BETWEEN_LOGS):
            run, product = fill(job.tile, 0.0), fill(job.tile, 1.0)
            for k in range(low, min(low + BETWEEN_LOGS, job.d)):
                least, total, _, _ = _gaussians(job, start + j, k, sharpness, False)
                run, product = run + least, product * total
            t += run
            job.pair_bias[j] += log1p(maximum(product - 1.0, 0.0))
        job.tile[j] = t


@compiled
def _measure_boxes(job: SweepJob, start: int, count: int) -> None:
    for j in range(count):
        t, stretch = fill(job.tile, 0.0), fill(job.tile, 1.0)
        if given(job.stretch):
            stretch = stretch_of(job, start + j)
        for k in range(job.d):
            half = maximum(stretch * job.scale[k], 0.0)  # rounded, as in `distances`
            found = count_in_box(_starts(job, start + j, k), job.limits[k * LIMITS + PERIOD], half)
            t = where(found > 0.0, t, INF)
            job.pair_bias[j] += log1p(maximum(found - 1.0, 0.0))
        job.tile[j] = t


@compiled
def measure(job: SweepJob, start: int, count: int) -> None:
    """The tile gets the distances to the nearest images, and its weights what the rest add."""
    if job.box:
        _measure_boxes(job, start, count)
    else:
        _measure_gaussians(job, start, count)


@compiled
def add_moments(job: SweepJob, start: int, count: int) -> None:
    for j in range(count):
        sharpness = _sharpness(job, start + j)
        linear = job.tile[j] / sharpness
        square = linear / sharpness
        for k in range(job.d):
            _, total, first, second = _gaussians(job, start + j, k, sharpness, True)
            share = 1.0 / total
            job.recent[k] += where(linear == 0.0, 0.0, first * share * linear)
            if given(job.second_out):
                job.recent[job.d + k] += where(linear == 0.0, 0.0, second * share * square)
