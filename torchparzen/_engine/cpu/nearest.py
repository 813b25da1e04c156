"""The k-th nearest sample, by overriding two steps of `sweep`. It is compiled with that module.

Each lane keeps its k least distances in a heap with the largest on top. Few pairs beat the
top, so nearly all the time goes into measuring, as in a sweep.
"""

from typing import Any

from torchparzen._engine.cpu.compiler import PER_VARIANT, at
from torchparzen._engine.cpu.lanes import any_lane
from torchparzen._engine.cpu.sweep import INF, Job, Panel, measure

LANES: int = PER_VARIANT
load: Any = PER_VARIANT


def replace_top(heap: Any, rows: Any, k: int, t: float, row: int) -> None:
    place, child = 0, 1
    while child < k:
        child += child + 1 < k and heap[(child + 1) * LANES] > heap[child * LANES]
        if heap[child * LANES] <= t:
            break
        heap[place * LANES], rows[place * LANES] = heap[child * LANES], rows[child * LANES]
        place, child = child, 2 * child + 1
    heap[place * LANES], rows[place * LANES] = t, row


def add_tile(job: Job, panel: Panel, start: int, count: int) -> None:
    offset = panel.worker * job.k * LANES
    heap, rows, first = at(job.heap, offset), at(job.heap_rows, offset), start % job.other_count
    if first == 0:
        for place in range(job.k * LANES):
            heap[place], rows[place] = INF, 0
    measure(job, panel, start, count)
    for j in range(count):
        if any_lane(load(panel.scratch, j * LANES) < load(heap, 0)):
            for lane in range(LANES):
                t = panel.scratch[j * LANES + lane]
                if t < heap[lane]:
                    replace_top(at(heap, lane), at(rows, lane), job.k, t, first + j)


def close_panel(job: Job, panel: Panel, start: int, count: int) -> None:
    for lane in range(count):
        job.kth_rows[start + lane] = job.heap_rows[panel.worker * job.k * LANES + lane]
