"""Squared distances from a panel to a tile or a box. It is compiled with `sweep`."""

from typing import Any

from torchparzen._engine.backends.cpu.compiler import PER_VARIANT, at, given
from torchparzen._engine.backends.cpu.lanes import any_lane, maximum, where, widen
from torchparzen._engine.backends.cpu.panel import (
    INF,
    NORM,
    POINTS,
    STEEPNESS,
    Job,
    Panel,
    coordinate,
)
from torchparzen._engine.backends.product_form import FEATURE_BLOCK, is_doubtful

LANES: int = PER_VARIANT
FEATURES: int = PER_VARIANT  # d where a loop over it is worth unrolling, else zero
BACKWARD: bool = PER_VARIANT  # the lanes hold samples, not queries
PRODUCT: bool = PER_VARIANT  # distances come from matrix products
COMPACT: bool = PER_VARIANT
BOX: bool = PER_VARIANT
ERROR: float = PER_VARIANT
MARGIN: float = PER_VARIANT
SLACK: float = PER_VARIANT
fill: Any = PER_VARIANT
load: Any = PER_VARIANT
store: Any = PER_VARIANT


def distance(job: Job, panel: Panel, row: int, low: int, high: int) -> Any:
    """Squared distances to one other point over a range of features."""
    t = fill(-0.0)  # adding to minus zero compiles to nothing
    for k in range(low, high):
        u = (coordinate(panel, k) - job.other[row * job.d + k]) * panel.scale[k]
        t = t + u * u
    return t


def long_distance(job: Job, panel: Panel, row: int) -> Any:
    """`distance` over every feature, in runs short enough to bound the rounding error."""
    t = fill(0.0)
    for low in range(0, job.d, FEATURE_BLOCK):
        t = t + distance(job, panel, row, low, min(low + FEATURE_BLOCK, job.d))
    return t


def steepness(job: Job, panel: Panel, row: int) -> Any:
    return load(panel.scratch, STEEPNESS * LANES) if BACKWARD else fill(job.stretch[row])


def measure_directly(job: Job, panel: Panel, start: int, count: int) -> None:
    for j in range(count):
        row = start + j
        t = distance(job, panel, row, 0, FEATURES) if FEATURES else long_distance(job, panel, row)
        store(panel.scratch, j * LANES, t)
    if given(job.stretch):
        for j in range(count):
            t = load(panel.scratch, j * LANES) * steepness(job, panel, start + j)
            store(panel.scratch, j * LANES, t)


def excess_over_box(job: Job, panel: Panel, row: int) -> Any:
    """Positive outside the box and zero on its face, as nothing is scaled."""
    excess = fill(-INF)
    for k in range(FEATURES or job.d):
        gap, half = abs(coordinate(panel, k) - job.other[row * job.d + k]), fill(panel.scale[k])
        if given(job.stretch):
            # `maximum` rounds the product, which a fused subtraction would not.
            half = maximum(steepness(job, panel, row) * half, 0.0)
        excess = maximum(gap - half, excess)
        if k % 16 == 15 and not any_lane(~(excess > 0.0)):
            break
    return excess


def measure_box(job: Job, panel: Panel, start: int, count: int) -> None:
    """In place of a distance, the excess over the box. A stretched box comes in float64."""
    on_face = fill(0.0) > 0.0
    for j in range(count):
        excess = excess_over_box(job, panel, start + j)
        on_face = on_face | (excess == 0.0)
        store(panel.scratch, j * LANES, excess)
    # A float32 difference may have been rounded onto the face.
    for j in range(count if any_lane(on_face) and not given(job.stretch) else 0):
        t = load(panel.scratch, j * LANES)
        for k in range(job.d if any_lane(t == 0.0) else 0):
            gap = abs(widen(coordinate(panel, k)) - job.other[(start + j) * job.d + k])
            t = where(gap > panel.scale[k], INF, t)
        store(panel.scratch, j * LANES, t)


def four_dots(rows: Any, length: int, numbers: Any, step: int, stride: int, last: int) -> Any:
    """Σ_i rows[i] · numbers[i·step + r·stride] for r = 0 … 3, with r capped at `last`."""
    one, two, three = min(1, last) * stride, min(2, last) * stride, min(3, last) * stride
    a = b = c = e = fill(0.0)
    for i in range(length):
        row, column = load(rows, i * LANES), at(numbers, i * step)
        a = a + row * column[0]
        b = b + row * column[one]
        c = c + row * column[two]
        e = e + row * column[three]
    return a, b, c, e


def measure_by_product(job: Job, panel: Panel, start: int, count: int) -> bool:
    """Returns whether any pair had to be measured again."""
    d, scratch = job.d, panel.scratch
    for low in range(0, d, FEATURE_BLOCK):
        own, length = at(scratch, (POINTS + d + low) * LANES), min(FEATURE_BLOCK, d - low)
        for j in range(0, count, 4):
            other = at(job.other_standard, (start + j) * d + low)
            a, b, c, e = four_dots(own, length, other, 1, d, count - 1 - j)
            out = at(scratch, j * LANES)
            if low > 0:
                a, b = a + load(out, 0), b + load(out, LANES)
                c, e = c + load(out, 2 * LANES), e + load(out, 3 * LANES)
            store(out, 0, a)
            store(out, LANES, b)
            store(out, 2 * LANES, c)
            store(out, 3 * LANES, e)

    repeated = False
    for j in range(count):
        row = start + j
        norms = load(scratch, NORM * LANES) + job.other_norms[row]
        t, error = norms - 2.0 * load(scratch, j * LANES), norms * ERROR
        if given(job.stretch):
            t, error = t * steepness(job, panel, row), error * steepness(job, panel, row)
        doubtful = is_doubtful(t, error, MARGIN, SLACK, COMPACT)
        if any_lane(doubtful):
            repeated, exact = True, long_distance(job, panel, row)
            if given(job.stretch):
                exact = exact * steepness(job, panel, row)
            # Chosen pair by pair, so that both directions of the sweep get the same bits.
            t = where(doubtful, exact, t)
        store(scratch, j * LANES, t)
    return repeated


def measure(job: Job, panel: Panel, start: int, count: int) -> bool:
    """Fill the buffer with squared distances. Returns whether some pair may be close."""
    close = True
    if BOX:
        measure_box(job, panel, start, count)
    elif PRODUCT:
        close = measure_by_product(job, panel, start, count)
    else:
        measure_directly(job, panel, start, count)
    return close


def distance_to_node(job: Job, panel: Panel, node: int) -> Any:
    """No more than `measure` gives for any point in the node's box, rounding included."""
    t = fill(0.0)
    stretch = fill(1.0)
    if given(job.stretch):
        stretch = (
            load(panel.scratch, STEEPNESS * LANES) if BACKWARD else fill(job.node_stretch[node])
        )
    for k in range(job.d):
        own, corner = coordinate(panel, k), node * job.d + k
        gap = maximum(maximum(job.low[corner] - own, own - job.high[corner]), 0.0)
        if BOX:
            t = where(gap > stretch * panel.scale[k], INF, t)
        else:
            u = gap * panel.scale[k]
            t = t + u * u
    return t * stretch
