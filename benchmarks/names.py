"""Every public name beside its fastest peer, from ten rows to a million."""

import ctypes
import re
import warnings
from functools import partial
from pathlib import Path

from benchmarks import exact
from benchmarks.name_jobs import JOBS, Problem
from benchmarks.timing import duration, ratio, row, seconds, seconds_scaled, table

SIZES = (10, 130, 1700, 23_000, 100_000, 1_000_000)
PAIRS_FOR_PEERS = 2 * 10**7  # beyond which a peer is timed on some of the queries, and scaled


def _time(call):
    """A slow call is not repeated. Smaller sizes have mostly compiled it."""
    first = seconds(call, 0, warm=False)
    return first if first > 8 else seconds(call, 0.15, warm=False)


def _megabytes_added(call):
    """To the peak of resident memory, which Linux lets a process reset."""

    def status(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    call()
    return f"{(status('VmHWM') - before) / 1024:.0f}"


def _measure(job, problem):
    """Our call and its time, the peers' times, and how far their results are from ours."""
    n = len(problem.samples)
    x = problem.x[: min(n, job.queries or n)]
    ours, times, gaps = partial(job.ours(problem), x), {}, [0.0]
    rows = max(10, PAIRS_FOR_PEERS // n) if job.queries else n
    result = exact.double(ours()[:rows]) if job.is_same else None
    for name, prepare in job.peers.items() if n <= job.most_for_peers else ():
        peer = prepare(problem)
        times[name] = _time(partial(peer, x)) if rows >= len(x) else seconds_scaled(peer, x, rows)
        if job.is_same:
            gaps.append(exact.error(peer(x[:rows]), result))
    return ours, _time(ours), times, max(gaps)


def main(jobs=JOBS, sizes=SIZES):
    growth = []
    title = "Speed-up over the fastest peer, in float64 with two features"
    table(title, "Name", "Peer", *(f"{n:,}" for n in sizes), "Largest difference")
    for job in jobs:
        with warnings.catch_warnings(action="ignore"):
            found = [_measure(job, Problem.of(n, job.d)) for n in sizes]
            memory = [_megabytes_added(call) for call, *_ in found[-2:]]
        cells = [
            ratio(min(others.values()) / time) if others else "" for _, time, others, _ in found
        ]
        gap = f"{max(gap for *_, gap in found):.0e}" if job.is_same else ""
        row(f"`{job.name}`", " or ".join(job.peers), *cells, gap)
        times = [duration(found[k][1]) for k in (0, -2, -1)]
        growth.append([f"`{job.name}`", *times, *memory])
    large = [f"{n:,}" for n in sizes[-2:]]
    columns = (f"{sizes[0]} rows", *large, *(f"MB at {n}" for n in large))
    table("Our time, and the memory that a call adds", "Name", *columns)
    for cells in growth:
        row(*cells)
