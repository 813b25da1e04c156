"""The k-th nearest sample, by overriding three steps of `sweep`; it is compiled with that module.

Each lane keeps its k least squared distances in ascending order, infinite at first.
"""

from typing import Any

from torchparzen._engine.backends.cpu.compiler import PER_VARIANT, at
from torchparzen._engine.backends.cpu.distances import distance_to_node, measure
from torchparzen._engine.backends.cpu.lanes import any_lane, where
from torchparzen._engine.backends.cpu.panel import INF, Job, Panel

LANES: int = PER_VARIANT
fill: Any = PER_VARIANT
load: Any = PER_VARIANT
store: Any = PER_VARIANT


def kth(job: Job, panel: Panel) -> int:
    """Where the worker's k-th distances start."""
    return ((panel.worker + 1) * job.k - 1) * LANES


def insert(job: Job, panel: Panel, t: Any, row: int) -> None:
    """One step of an insertion sort, in all lanes at once."""
    ranked, rows = at(job.ranked, kth(job, panel)), at(job.ranked_rows, kth(job, panel))
    here, here_rows = load(ranked, 0), load(rows, 0)
    for back in range(job.k):
        place, nearer = -back * LANES, t < here
        if not any_lane(nearer):
            return
        kept, kept_rows = where(nearer, t, here), where(nearer, row, here_rows)
        if back + 1 < job.k:
            here, here_rows = load(ranked, place - LANES), load(rows, place - LANES)
            kept, kept_rows = where(t < here, here, kept), where(t < here, here_rows, kept_rows)
        store(ranked, place, kept)
        store(rows, place, kept_rows)


def add_tile(job: Job, panel: Panel, start: int, count: int) -> None:
    measure(job, panel, start, count)
    first = start % job.other_count
    for j in range(count):
        t = load(panel.scratch, j * LANES)
        if any_lane(t < load(job.ranked, kth(job, panel))):
            insert(job, panel, t, first + j)


def matters(job: Job, panel: Panel, node: int) -> bool:
    return any_lane(distance_to_node(job, panel, node) < load(job.ranked, kth(job, panel)))


def close_panel(job: Job, panel: Panel, start: int, count: int) -> None:
    for lane in range(count):
        job.kth_rows[start + lane] = job.ranked_rows[kth(job, panel) + lane]
    for back in range(job.k):
        store(job.ranked, kth(job, panel) - back * LANES, fill(INF))
