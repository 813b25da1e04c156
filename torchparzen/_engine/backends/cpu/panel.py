"""A *panel*: as many own points as there are lanes, which the other points pass in *tiles*."""

import math
from typing import Any

import torch

from torchparzen._engine.backends.cpu.compiler import compiled
from torchparzen._engine.backends.cpu.job import Job, array, constant, number, rows
from torchparzen._engine.backends.cpu.lanes import fill
from torchparzen._engine.backends.cpu.memory import at, given, numbers, prefetch, transpose_square
from torchparzen._engine.backends.product_form import FEATURE_BLOCK
from torchparzen._engine.sweep import LEAF

INF = math.inf
TILE = LEAF


class PointsJob(Job):
    """Own points, and their standard form: centred and in bandwidths."""

    register: int = constant()  # the lanes in one vector register
    d: int = number()
    own_count: int = number()
    own: Any = array("own_count", "d")
    scale: Any = array("d")  # one over the width; for a box, half the width
    origin: Any = array("d")

    start: int = number()  # the panel's first own point
    count: int = number()  # and how many it has; further lanes repeat the last
    standard: Any = rows("d")
    norm: Any = rows()  # squared, of the standard form


class PanelJob(PointsJob):
    """What it takes to measure distances. A task is a panel against one split of the others."""

    features: int = constant()  # d where a loop over it is worth unrolling, else zero
    owns_samples: bool = constant()
    compact: bool = constant()
    box: bool = constant()
    product: bool = constant()  # whether distances come from matrix products
    trust: tuple[float, float, float] = constant()  # see `product_form.Trust`
    pruned: bool = constant()

    other_count: int = number()
    sample_count: int = number()
    splits: int = number()
    other: Any = array("other_count", "d")
    other_standard: Any = array("other_count", "d")
    other_norms: Any = array("other_count")
    stretch: Any = array("sample_count")  # one over its square; for a box, itself

    nodes: int = number()  # these are a `Tree`
    depth: int = number()
    homes: int = number()
    low: Any = array("nodes", "d")
    high: Any = array("nodes", "d")
    peak: Any = array("nodes")
    node_stretch: Any = array("nodes")
    home: Any = array("homes", dtype=torch.int64)

    points: Any = rows("d")
    has_points: int = number()
    tile: Any = rows(TILE)  # a row for each other point: first its squared distances
    own_stretch: Any = rows()


@compiled
def transpose(job: PointsJob, source: Any, step: int, columns: int, last: int, rows: Any) -> None:
    """Put rows that lie `step` apart into the lanes. Lanes after the `last` repeat that one."""
    target, side = numbers(rows), job.register
    if columns >= side:
        for column in range(0, columns, side):
            k = min(column, columns - side)
            for lane in range(0, job.lanes, side):
                row, goal = min(lane, last), at(target, k * job.lanes + lane)
                for ahead in range(side):  # the next panel's, in case this one is soon done
                    prefetch(at(source, (job.lanes + row + ahead) * step + k))
                transpose_square(at(source, row * step + k), step, last - row, goal, job.lanes)
    else:
        for k in range(columns):
            for lane in range(job.lanes):
                target[k * job.lanes + lane] = source[min(lane, last) * step + k]


@compiled
def pack(job: PointsJob, source: Any, step: int, columns: int, target: Any) -> None:
    """Transpose the panel's rows of an array."""
    transpose(job, at(source, job.start * step), step, columns, job.count - 1, target)


@compiled
def pack_one(job: PointsJob, source: Any, target: Any) -> None:
    """One number for each own point."""
    for lane in range(job.lanes):
        numbers(target)[lane] = source[job.start + min(lane, job.count - 1)]


@compiled
def unpack(job: PointsJob, source: Any, columns: int, target: Any, start: int) -> None:
    """Transpose the lanes into an array's rows from `start`, if it is given."""
    for lane in range(job.count if given(target) else 0):
        for k in range(columns):
            target[(start + lane) * columns + k] = numbers(source)[k * job.lanes + lane]


@compiled
def find_panel(job: PointsJob, panel: int) -> None:
    job.start = panel * job.lanes
    job.count = min(job.lanes, job.own_count - job.start)


@compiled
def load_points(job: PanelJob) -> None:
    """Products need the points themselves only for doubtful pairs, so they load them late."""
    if not job.has_points:
        job.has_points = True
        pack(job, job.own, job.d, job.d, job.points)


@compiled
def standardise(job: PointsJob) -> None:
    """Both sides go through here, so that a pair gets the same bits whichever side is owned."""
    pack(job, job.own, job.d, job.d, job.standard)
    norm = fill(job.norm, 0.0)
    for low in range(0, job.d, FEATURE_BLOCK):
        run = fill(job.norm, 0.0)
        for k in range(low, min(low + FEATURE_BLOCK, job.d)):
            point = job.standard[k] = (job.standard[k] - job.origin[k]) * job.scale[k]
            run += point * point
        norm += run
    job.norm[0] = norm


class StandardJob(PointsJob):
    """Puts points into the standard form that a sweep needs of its other side."""

    out: Any = array("own_count", "d")
    out_norms: Any = array("own_count")


@compiled
def write_standard(job: StandardJob, panel: int) -> None:
    find_panel(job, panel)
    standardise(job)
    unpack(job, job.norm, 1, job.out_norms, job.start)
    for row in range(job.start, job.start + job.count):
        for k in range(job.d):
            job.out[row * job.d + k] = (job.own[row * job.d + k] - job.origin[k]) * job.scale[k]


@compiled
def open_panel(job: PanelJob, task: int) -> int:
    """Load a task's own points, and return its split."""
    panels = (job.own_count + job.lanes - 1) // job.lanes
    find_panel(job, task % panels)
    if job.product:
        standardise(job)
    else:
        load_points(job)
    if job.owns_samples and given(job.stretch):
        pack_one(job, job.stretch, job.own_stretch)
    return task // panels


@compiled
def visit_tiles(job: PanelJob, split: int, matters: Any, visit: Any) -> None:
    """Call ``visit(job, start, count)`` for a split's tiles.

    With a tree, it takes only those under nodes for which ``matters(job, node)``, the nearest
    to the panel's home leaf first. `place` counts nodes as if home were the first leaf, and
    an exclusive or finds the real one, so the walk needs no stack.
    """
    if not job.pruned:
        share = ((job.other_count + TILE - 1) // TILE + job.splits - 1) // job.splits * TILE
        stop = min((split + 1) * share, job.other_count)
        for start in range(split * share, stop, TILE):
            visit(job, start, min(TILE, stop - start))
        return
    home, place, height = job.home[(job.start + job.count // 2) // LEAF], 1, job.depth
    while True:
        node = place ^ (home >> height)
        leaf = (node << height) - (1 << job.depth)
        mine = height > 0 or leaf == home or leaf % job.splits == split
        if mine and leaf * TILE < job.other_count and matters(job, node):
            if height > 0:
                place, height = 2 * place, height - 1
                continue
            if leaf % job.splits == split:
                visit(job, leaf * TILE, min(TILE, job.other_count - leaf * TILE))
        while place & 1:
            place, height = place >> 1, height + 1
        if place == 0:
            return
        place += 1
