"""The fused CPU sweep. `compiler.compile_work` compiles it; it never runs as Python.

Each SIMD lane holds one own point, a *panel* of them at a time. The other points pass
by in tiles, and each tile goes through three steps that share a buffer in the first
level cache: measure the squared distances, weigh them by the kernel, add the moments.
"""

from typing import Any

from torchparzen._engine.backends.cpu.compiler import PER_VARIANT, at, claim, given
from torchparzen._engine.backends.cpu.distances import (
    distance_to_node,
    four_dots,
    measure,
    steepness,
)
from torchparzen._engine.backends.cpu.lanes import (
    any_lane,
    exp2,
    maximum,
    minimum,
    root,
    where,
    widen,
)
from torchparzen._engine.backends.cpu.panel import (
    BIAS,
    INF,
    POINTS,
    SHIFT,
    TILE,
    Job,
    Panel,
    close_panel,
    coordinate,
    open_panel,
)
from torchparzen._engine.problem import BITS_PER_NAT, LEAF

LANES: int = PER_VARIANT
BACKWARD: bool = PER_VARIANT  # the lanes hold samples, not queries
MOMENTS: bool = PER_VARIANT
PRODUCT: bool = PER_VARIANT  # distances come from matrix products
PRUNED: bool = PER_VARIANT  # tiles come from a walk over a tree
COMPACT: bool = PER_VARIANT
GAUSSIAN: bool = PER_VARIANT
EDGE: float = PER_VARIANT
formula: Any = PER_VARIANT
fill: Any = PER_VARIANT
load: Any = PER_VARIANT
store: Any = PER_VARIANT


def inverse_root(t: Any) -> Any:
    return where(t > 0.0, 1.0 / root(t), 0.0)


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
