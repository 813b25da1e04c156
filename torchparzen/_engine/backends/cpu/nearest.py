"""The k-th nearest sample.

For small k each lane keeps its k least squared distances in order, and all lanes insert at once.
For large k each collects candidates under a limit, and now and then selects the k least.
"""

from typing import Any

import torch

from torchparzen._engine.backends.cpu.compiler import compiled
from torchparzen._engine.backends.cpu.distances import distance_to_node, measure
from torchparzen._engine.backends.cpu.job import array, constant, number, rows
from torchparzen._engine.backends.cpu.lanes import any_lane, fill, lane_bits, lowest_lane, where
from torchparzen._engine.backends.cpu.memory import at, numbers
from torchparzen._engine.backends.cpu.panel import INF, PanelJob, open_panel, visit_tiles


class NearestJob(PanelJob):
    collects: bool = constant()
    k: int = number()
    capacity: int = number()  # k, or when collecting more
    out: Any = array("own_count", dtype=torch.int64)

    limit: Any = rows()  # no sample this far away is among the k nearest
    # In order, these have a row for each rank. When collecting, each lane has a run of numbers.
    found: Any = rows("capacity")
    found_rows: Any = rows("capacity", torch.int64)
    found_count: Any = rows(1, torch.int64)


@compiled
def _insert(job: NearestJob, t: Any, row: int) -> None:
    """One step of an insertion sort."""
    here, here_rows = job.found[job.k - 1], job.found_rows[job.k - 1]
    for rank in range(job.k - 1, -1, -1):
        nearer = t < here
        if not any_lane(nearer):
            break
        kept, kept_rows = where(nearer, t, here), where(nearer, row, here_rows)
        if rank > 0:
            here, here_rows = job.found[rank - 1], job.found_rows[rank - 1]
            kept, kept_rows = where(t < here, here, kept), where(t < here, here_rows, kept_rows)
        job.found[rank], job.found_rows[rank] = kept, kept_rows
    job.limit[0] = job.found[job.k - 1]


@compiled
def _partition(found: Any, places: Any, low: int, high: int, pivot: float, ties: bool) -> int:
    """Move what is under the pivot to the front, with no branch, and return where that ends."""
    for i in range(low, high):
        t, place = found[i], places[i]
        found[i], places[i] = found[low], places[low]
        found[low], places[low] = t, place
        low += t <= pivot if ties else t < pivot
    return low


@compiled
def _scrambled(seed: int) -> int:
    """The next of a sequence of numbers under 2³¹ that look random."""
    return seed * 48271 % (2**31 - 1)


@compiled
def _select(job: NearestJob, lane: int) -> None:
    """Keep a lane's k least candidates, with the k-th last."""
    found = at(numbers(job.found), lane * job.capacity)
    places = at(numbers(job.found_rows), lane * job.capacity)
    low, high = 0, numbers(job.found_count)[lane]
    seed = 2**30 + high % 2**29
    while high - low > 1:
        # Pivots from fixed places would take quadratic time on samples that are in order.
        first = _scrambled(seed)
        second = _scrambled(first)
        seed, size = _scrambled(second), high - low
        a, b = found[low + (first * size >> 31)], found[low + (second * size >> 31)]
        c = found[low + (seed * size >> 31)]
        pivot = max(min(a, b), min(max(a, b), c))
        middle = _partition(found, places, low, high, pivot, False)
        if middle >= job.k:
            high = middle
        elif middle > low:
            low = middle
        else:  # the pivot is the least, so its ties go together
            low = _partition(found, places, low, high, pivot, True)
            if low >= job.k:
                break
    numbers(job.found_count)[lane], numbers(job.limit)[lane] = job.k, found[job.k - 1]


@compiled
def _collect(job: NearestJob, j: int, row: int) -> None:
    lanes, counts = lane_bits(job.tile[j] < job.limit[0]), numbers(job.found_count)
    while lanes:
        lane = lowest_lane(lanes)
        place = lane * job.capacity + counts[lane]
        numbers(job.found)[place] = numbers(at(job.tile, j))[lane]
        numbers(job.found_rows)[place] = row
        counts[lane] += 1
        lanes &= lanes - 1


@compiled
def _search_tile(job: NearestJob, start: int, count: int) -> None:
    measure(job, start, count)
    if job.collects:
        for lane in range(job.lanes):
            if numbers(job.found_count)[lane] + count > job.capacity:
                _select(job, lane)
    for j in range(count):
        if job.collects:
            _collect(job, j, start + j)
        elif any_lane(job.tile[j] < job.limit[0]):
            _insert(job, job.tile[j], start + j)


@compiled
def _matters(job: NearestJob, node: int) -> bool:
    return any_lane(distance_to_node(job, node) < job.limit[0])


@compiled
def search_panel(job: NearestJob, task: int) -> None:
    """Where fewer than k distances are finite, the answer is the first sample."""
    open_panel(job, task)
    job.limit[0], job.found_count[0] = fill(job.limit, INF), fill(job.found_count, 0)
    for rank in range(0 if job.collects else job.k):
        job.found[rank], job.found_rows[rank] = job.limit[0], job.found_count[0]
    for lane in range(job.count, job.lanes):  # these hold no query, and need collect nothing
        numbers(job.limit)[lane] = 0.0
    visit_tiles(job, 0, _matters, _search_tile)
    for lane in range(job.count):
        if not job.collects:
            job.out[job.start + lane] = numbers(at(job.found_rows, job.k - 1))[lane]
        elif numbers(job.found_count)[lane] < job.k:
            job.out[job.start + lane] = 0
        else:
            _select(job, lane)
            job.out[job.start + lane] = numbers(job.found_rows)[lane * job.capacity + job.k - 1]
