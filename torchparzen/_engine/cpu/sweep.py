"""The fused CPU sweep. `compiler.compile_work` compiles it; it never runs as Python.

Each SIMD lane holds one own point, a *panel* of them at a time. The other points pass
by in tiles, and each tile goes through three steps that share a buffer in the first
level cache: measure the squared distances, weigh them by the kernel, add the moments.
"""

import math
from typing import Any, NamedTuple

from torchparzen._engine.cpu.compiler import PER_VARIANT, Doubles, Integers, Reals, at, claim, given
from torchparzen._engine.cpu.lanes import any_lane, exp2, maximum, minimum, root, where, widen
from torchparzen._engine.problem import BITS_PER_NAT, LEAF
from torchparzen._engine.product_form import FEATURE_BLOCK, is_doubtful

LANES: int = PER_VARIANT
FEATURES: int = PER_VARIANT  # d where a loop over it is worth unrolling, else zero
BACKWARD: bool = PER_VARIANT  # the lanes hold samples, not queries
MOMENTS: bool = PER_VARIANT
PRODUCT: bool = PER_VARIANT  # distances come from matrix products
PRUNED: bool = PER_VARIANT  # tiles come from a walk over a tree
COMPACT: bool = PER_VARIANT
BOX: bool = PER_VARIANT
GAUSSIAN: bool = PER_VARIANT
EDGE: float = PER_VARIANT
LOWEST: float = PER_VARIANT
ERROR: float = PER_VARIANT
MARGIN: float = PER_VARIANT
SLACK: float = PER_VARIANT
formula: Any = PER_VARIANT
fill: Any = PER_VARIANT
load: Any = PER_VARIANT
store: Any = PER_VARIANT

INF = math.inf
TILE = LEAF
# Rows of LANES numbers in a worker's scratch: fixed ones, then d for each per-feature field.
DISTANCES, STEEPNESS, BIAS, NORM, SHIFT, TOTAL, POINTS = 0, *range(TILE, TILE + 6)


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


def inverse_root(t: Any) -> Any:
    return where(t > 0.0, 1.0 / root(t), 0.0)


def pack(source: Any, target: Any, start: int, count: int, d: int) -> None:
    """Transpose `count` rows into lanes, repeating the last to fill them."""
    for lane in range(LANES):
        row = (start + min(lane, count - 1)) * d
        for k in range(d):
            target[k * LANES + lane] = source[row + k]


def coordinate(panel: Panel, k: int) -> Any:
    return load(panel.scratch, (POINTS + k) * LANES)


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
    """Zero inside the box and infinity outside. A stretched box comes in float64."""
    for j in range(count):
        row = start + j
        excess = excess_over_box(job, panel, row)
        t = where(excess > 0.0, INF, fill(0.0))
        if any_lane(excess == 0.0) and not given(job.stretch):
            # A float32 difference may have been rounded onto the face.
            for k in range(job.d):
                gap = abs(widen(coordinate(panel, k)) - job.other[row * job.d + k])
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


def exclude_own_group(job: Job, panel: Panel, start: int, count: int) -> None:
    for j in range(count):
        label = job.other_groups[start + j]
        if panel.least_label <= label <= panel.greatest_label:
            t = where(load(panel.labels, 0) == label, INF, load(panel.scratch, j * LANES))
            store(panel.scratch, j * LANES, t)


def log_term(t: Any, bias: Any) -> Any:
    """The part of a pair's term that is kept as a logarithm, in bits."""
    if COMPACT:
        return where(t < EDGE, bias, -INF)
    # A Gaussian's formula is linear, so the change of base can go into its constant.
    return t * formula(BITS_PER_NAT)[0] + bias if GAUSSIAN else formula(t)[0] * BITS_PER_NAT + bias


def raise_shift(job: Job, panel: Panel, start: int, count: int) -> None:
    """Lift each lane's shift to the tile's largest term, and rescale its sums."""
    old = top = load(panel.scratch, SHIFT * LANES)
    if given(job.log_weights):
        for j in range(count):
            t = load(panel.scratch, j * LANES)
            top = maximum(log_term(t, fill(job.log_weights[start + j])), top)
    else:
        nearest = fill(INF)
        for j in range(count):
            nearest = minimum(load(panel.scratch, j * LANES), nearest)
        top = maximum(log_term(nearest, fill(0.0)), top)
    if any_lane(top > old):
        store(panel.scratch, SHIFT * LANES, top)
        factor = widen(exp2(old - top))
        for k in range(1 + 2 * job.d if MOMENTS else 1):
            store(panel.sums, k * LANES, load(panel.sums, k * LANES) * factor)


def weigh(job: Job, panel: Panel, start: int, count: int, weighted: bool) -> Any:
    """Sum the tile's terms. For the moments, leave each pair's coefficient in its place."""
    total, shift = fill(0.0), load(panel.scratch, SHIFT * LANES)
    for j in range(count):
        row, t = start + j, load(panel.scratch, j * LANES)
        bias = fill(0.0)
        if weighted:
            bias = load(panel.scratch, BIAS * LANES) if BACKWARD else fill(job.log_weights[row])
        if COMPACT and not weighted:
            term = where(t < EDGE, fill(1.0), 0.0)
        elif BACKWARD:
            term = exp2(log_term(t, bias) - job.query_shift[row])
        else:
            term = exp2(log_term(t, bias) - shift)
        if BACKWARD:
            term = term * job.query_gain[row]
        value, slope = formula(minimum(t, 1.0) if COMPACT else t)
        total = total + (term * value if COMPACT else term)
        if MOMENTS:
            pull = term * slope
            if given(job.stretch):
                pull = pull * steepness(job, panel, row)
            store(panel.scratch, j * LANES, pull)
    return total


def accumulate(panel: Panel, row: int, value: Any) -> None:
    store(panel.sums, row * LANES, load(panel.sums, row * LANES) + widen(value))


def add_moments_directly(job: Job, panel: Panel, start: int, count: int) -> None:
    d = job.d
    for k in range(d):
        own, other = coordinate(panel, k), at(job.other, start * d + k)
        first = second = fill(0.0)
        for j in range(count):
            gap = own - other[j * d]
            pull = load(panel.scratch, j * LANES) * gap
            first = first + pull
            second = second + pull * gap
        accumulate(panel, 1 + k, first * panel.scale[k])
        accumulate(panel, 1 + d + k, second * panel.scale[k] * panel.scale[k])


def add_moments_by_product(job: Job, panel: Panel, start: int, count: int) -> None:
    """Expand Σ c (a - b) and Σ c (a - b)², for a tile in which no pair is close."""
    d, pulls, mass = job.d, panel.scratch, fill(0.0)
    for j in range(count):
        mass = mass + load(pulls, j * LANES)
    for low in range(0, d, 4):
        offset, last = start * d + low, d - 1 - low
        linear = squares = four_dots(pulls, count, at(job.other_standard, offset), d, 1, last)
        if given(job.second):
            squares = four_dots(pulls, count, at(job.other_squares, offset), d, 1, last)
        add_expanded(job, panel, low, mass, linear[0], squares[0])
        add_expanded(job, panel, low + 1, mass, linear[1], squares[1])
        add_expanded(job, panel, low + 2, mass, linear[2], squares[2])
        add_expanded(job, panel, low + 3, mass, linear[3], squares[3])


def add_expanded(job: Job, panel: Panel, k: int, mass: Any, linear: Any, square: Any) -> None:
    if k < job.d:
        own = load(panel.scratch, (POINTS + job.d + k) * LANES)
        first = own * mass - linear
        accumulate(panel, 1 + k, first)
        if given(job.second):
            accumulate(panel, 1 + job.d + k, own * (first - linear) + square)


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


def add_tile(job: Job, panel: Panel, start: int, count: int) -> None:
    close = measure(job, panel, start, count)
    if given(job.own_groups):
        exclude_own_group(job, panel, start, count)
    if not BACKWARD and (given(job.log_weights) or not COMPACT):
        raise_shift(job, panel, start, count)
    if MOMENTS or given(job.log_weights):
        total = weigh(job, panel, start, count, given(job.log_weights))
    else:  # the commonest case gets a loop of its own, with no test in it
        total = weigh(job, panel, start, count, False)
    accumulate(panel, 0, total)
    if MOMENTS:
        if PRODUCT and not close:
            add_moments_by_product(job, panel, start, count)
        else:
            add_moments_directly(job, panel, start, count)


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


def matters(job: Job, panel: Panel, node: int) -> bool:
    """Whether a point in the node's box could add more than the tolerance to any lane."""
    t = distance_to_node(job, panel, node)
    if COMPACT:
        return any_lane(t < EDGE)
    if BACKWARD:
        # A small weight does not make the derivative by that weight small.
        bias = maximum(load(panel.scratch, BIAS * LANES), 0.0)
        bound = log_term(t, bias) + job.peak[node]
        return any_lane(exp2(minimum(bound, 0.0)) > job.tolerance)
    bound = log_term(t, fill(job.peak[node])) - load(panel.scratch, SHIFT * LANES)
    return any_lane(widen(exp2(minimum(bound, 1.0))) > load(panel.sums, 0) * job.tolerance)


def walk_tree(job: Job, panel: Panel, home: int, split: int) -> None:
    """Visit the leaves that matter, nearest to `home` in the order first.

    `place` counts nodes as if home were the first leaf, and an exclusive or finds the
    real one, so the walk needs no stack.
    """
    place, height = 1, job.depth
    while True:
        node = place ^ (home >> height)
        leaf = (node << height) - (1 << job.depth)
        mine = height > 0 or leaf == home or leaf % job.splits == split
        if mine and leaf * TILE < job.other_count and matters(job, panel, node):
            if height > 0:
                place, height = 2 * place, height - 1
                continue
            if leaf % job.splits == split:
                add_tile(job, panel, leaf * TILE, min(TILE, job.other_count - leaf * TILE))
        while place & 1:
            place, height = place >> 1, height + 1
        if place == 0:
            return
        place += 1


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


def work(job: Job, worker: int) -> None:
    """Take tasks until none is left. A task is one panel against one split of the others."""
    panels = (job.own_count + LANES - 1) // LANES
    share = ((job.other_count + TILE - 1) // TILE + job.splits - 1) // job.splits * TILE
    while True:
        task = claim(job.counter)
        if task >= job.stop:
            return
        lane_zero, split = task % panels * LANES, task // panels % job.splits
        problem = task // (panels * job.splits)
        start, count = problem * job.own_count + lane_zero, min(LANES, job.own_count - lane_zero)
        panel = open_panel(job, worker, problem, start, count)
        if PRUNED:
            walk_tree(job, panel, job.home[(start + count // 2) // LEAF], split)
        else:
            stop = min((split + 1) * share, job.other_count)
            for row in range(split * share, stop, TILE):
                add_tile(job, panel, problem * job.other_count + row, min(TILE, stop - row))
        close_panel(job, panel, split * job.batch * job.own_count + start, count)
