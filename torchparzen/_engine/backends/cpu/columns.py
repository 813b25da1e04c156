"""A lattice's transfer of many columns of values at once, in one or two dimensions.

A node holds a row with one column in each lane, so a point's window is computed once for them all.
"""

from typing import Any

from torchparzen._engine.backends.cpu.compiler import compiled
from torchparzen._engine.backends.cpu.exponential import exp2
from torchparzen._engine.backends.cpu.job import array, rows
from torchparzen._engine.backends.cpu.lanes import fill, widen
from torchparzen._engine.backends.cpu.memory import at, given, numbers, rows_like
from torchparzen._engine.backends.cpu.windows import (
    DOUBLE,
    TransferJob,
    corner,
    offsets_from_nodes,
    points_of,
)
from torchparzen._engine.sweep import BITS_PER_NAT

FEWEST_LANES, MOST_LANES = 8, 16
LONGEST_WINDOW = 32


class ColumnJob(TransferJob):
    """Spreading sums in float64. Gathering reads the `nodes`, which have the points' dtype."""

    values: Any = array("length", "lanes")
    nodes: Any = array("size")
    windows: Any = rows(2 * LONGEST_WINDOW // FEWEST_LANES, DOUBLE)  # one for each axis
    row: Any = rows()  # gives its type to the rows of `values`, `nodes` and `out`


@compiled
def _keep_windows(job: ColumnJob, point: int) -> None:
    for axis in range(job.d):
        window = rows_like(job.windows, at(numbers(job.windows), axis * LONGEST_WINDOW))
        for part in range((job.window + job.lanes - 1) // job.lanes):
            nodes = rows_like(job.windows, job.ramp)[0] + part * job.lanes
            offsets = offsets_from_nodes(job, point, axis, nodes)
            window[part] = exp2(offsets * offsets * -BITS_PER_NAT)


@compiled
def spread(job: ColumnJob, task: int) -> None:
    across, (start, stop) = numbers(job.windows), points_of(job, task)
    along, step = at(across, (job.d - 1) * LONGEST_WINDOW), job.shape[job.d - 1]
    masses = rows_like(job.windows, at(job.masses, task * job.size))
    for point in range(start, stop):
        first = corner(job, point)
        if first < 0:
            continue
        _keep_windows(job, point)
        values = widen(rows_like(job.row, job.values)[point])
        if given(job.weights):
            values *= job.weights[point]
        for outer in range(job.window if job.d == 2 else 1):
            line = at(masses, first + outer * step)
            scaled = values * across[outer] if job.d == 2 else values
            for node in range(job.window):
                line[node] += scaled * along[node]


@compiled
def gather(job: ColumnJob, task: int) -> None:
    across, (start, stop) = numbers(job.windows), points_of(job, task)
    along, step = at(across, (job.d - 1) * LONGEST_WINDOW), job.shape[job.d - 1]
    for point in range(start, stop):
        first, total = corner(job, point), fill(job.row, 0.0)
        if first >= 0:
            _keep_windows(job, point)
            for outer in range(job.window if job.d == 2 else 1):
                line = at(rows_like(job.row, job.nodes), first + outer * step)
                even = odd = fill(job.row, -0.0)  # two sums, as each waits for its last term
                for node in range(0, job.window, 2):
                    even += line[node] * along[node]
                    odd += line[node + 1] * along[node + 1]
                total += (even + odd) * across[outer] if job.d == 2 else even + odd
        rows_like(job.row, job.out)[point] = total
