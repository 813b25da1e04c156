"""The job of a `sweep`, and a worker's panel of own points. It is compiled with that module."""

import math
from typing import Any, NamedTuple

from torchparzen._engine.backends.cpu.compiler import (
    PER_VARIANT,
    Doubles,
    Integers,
    Reals,
    at,
    given,
)
from torchparzen._engine.backends.cpu.lanes import widen
from torchparzen._engine.problem import LEAF

LANES: int = PER_VARIANT
BACKWARD: bool = PER_VARIANT  # the lanes hold samples, not queries
MOMENTS: bool = PER_VARIANT
PRODUCT: bool = PER_VARIANT  # distances come from matrix products
COMPACT: bool = PER_VARIANT
LOWEST: float = PER_VARIANT
fill: Any = PER_VARIANT
load: Any = PER_VARIANT
store: Any = PER_VARIANT


INF = math.inf
TILE = LEAF
# A worker's scratch has rows of LANES numbers: a tile's distances, then one row each for
# these, then d rows for the own points and d for their standardised form.
STEEPNESS, BIAS, NORM, SHIFT, POINTS = range(TILE, TILE + 5)


class Job(NamedTuple):
    """A sweep as pointers; see `problem.Sweep`. Outputs have a leading axis of splits."""

    own: Reals
    other: Reals
    scale: Reals  # one over the width; for a box, half the width
    log_weights: Reals  # in bits
    stretch: Reals  # one over its square; for a box, itself
    own_groups: Integers
    other_groups: Integers
    query_shift: Reals
    query_gain: Reals
    own_standard: Reals  # this and the next four serve the product form
    other_standard: Reals
    other_squares: Reals
    own_norms: Reals
    other_norms: Reals
    low: Reals  # this and the next six are the tree
    high: Reals
    peak: Reals
    node_stretch: Reals
    home: Integers
    depth: int
    tolerance: float
    shift: Reals
    total: Reals
    first: Reals
    second: Reals
    ranked: Reals  # this and the next three serve `nearest`; (workers, k, LANES)
    ranked_rows: Integers
    kth_rows: Integers
    k: int
    scratch: Reals  # (workers, POINTS + 2 d, LANES)
    sums: Doubles  # (workers, 1 + 2 d, LANES): the total, the first and second moments
    labels: Integers  # (workers, LANES)
    counter: Integers
    stop: int
    batch: int
    own_count: int
    other_count: int
    d: int
    splits: int


class Panel(NamedTuple):
    """One worker's memory, and the problem that it is working on."""

    worker: int
    scratch: Reals
    sums: Doubles
    labels: Integers
    scale: Reals
    least_label: int
    greatest_label: int


def pack(source: Any, target: Any, start: int, count: int, d: int) -> None:
    """Transpose `count` rows into lanes, repeating the last to fill them."""
    for lane in range(LANES):
        row = (start + min(lane, count - 1)) * d
        for k in range(d):
            target[k * LANES + lane] = source[row + k]


def coordinate(panel: Panel, k: int) -> Any:
    return load(panel.scratch, (POINTS + k) * LANES)


def open_panel(job: Job, worker: int, problem: int, start: int, count: int) -> Panel:
    d = job.d
    scratch = at(job.scratch, worker * (POINTS + 2 * d) * LANES)
    sums, labels = at(job.sums, worker * (1 + 2 * d) * LANES), at(job.labels, worker * LANES)
    pack(job.own, at(scratch, POINTS * LANES), start, count, d)
    if PRODUCT:
        pack(job.own_standard, at(scratch, (POINTS + d) * LANES), start, count, d)
        pack(job.own_norms, at(scratch, NORM * LANES), start, count, 1)
    if BACKWARD:
        store(scratch, BIAS * LANES, fill(0.0))
        if given(job.log_weights):
            pack(job.log_weights, at(scratch, BIAS * LANES), start, count, 1)
        if given(job.stretch):
            pack(job.stretch, at(scratch, STEEPNESS * LANES), start, count, 1)
    unshifted = BACKWARD or (COMPACT and not given(job.log_weights))
    store(scratch, SHIFT * LANES, fill(0.0 if unshifted else LOWEST))
    for k in range(1 + 2 * d if MOMENTS else 1):
        store(sums, k * LANES, widen(fill(0.0)))
    least = greatest = 0
    if given(job.own_groups):
        least = greatest = job.own_groups[start]
        for lane in range(LANES):
            label = labels[lane] = job.own_groups[start + min(lane, count - 1)]
            least, greatest = min(least, label), max(greatest, label)
    return Panel(worker, scratch, sums, labels, at(job.scale, problem * d), least, greatest)


def unpack(rows: Any, target: Any, start: int, count: int, d: int) -> None:
    for lane in range(count):
        for k in range(d):
            target[(start + lane) * d + k] = rows[k * LANES + lane]


def close_panel(job: Job, panel: Panel, start: int, count: int) -> None:
    for lane in range(count):
        job.shift[start + lane] = panel.scratch[SHIFT * LANES + lane]
        job.total[start + lane] = panel.sums[lane]
    if MOMENTS:
        if given(job.first):
            unpack(at(panel.sums, LANES), job.first, start, count, job.d)
        if given(job.second):
            unpack(at(panel.sums, (1 + job.d) * LANES), job.second, start, count, job.d)
