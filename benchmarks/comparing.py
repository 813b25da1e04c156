"""A fair comparison: every side does the whole job, and is checked against the exact answer.

Each side is a function of the queries that includes its own set-up. Only compilation is left out.
"""

import functools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks import exact
from benchmarks.timing import duration, ratio, row, seconds_each, seconds_scaled, table

WRONG = 1e-2  # an error beyond this is no answer, however fast it came
LONGEST_RUN = 6.0  # seconds; a peer that would take longer is never run on all the queries
CLOSE = 1.5  # peers within this factor of the fastest are timed again with it


class Peer(NamedTuple):
    evaluate: Callable
    rows: int | None = None  # how many queries it is first timed on, if not all
    has_set_up: bool = True  # if not, its time is proportional to the queries


class Result(NamedTuple):
    name: str
    seconds: float = 0.0
    error: float = 0.0
    is_scaled: bool = False
    failure: str = ""

    @property
    def is_right(self):
        return not self.failure and self.error <= WRONG

    @property
    def time_cell(self):
        if self.failure:
            return f"cannot run: {self.failure}"
        return duration(self.seconds) + " scaled" * self.is_scaled

    @property
    def error_cell(self):
        return "" if self.failure else f"{self.error:.0e}" + " WRONG" * (not self.is_right)

    def __str__(self):
        return f"{self.name} {self.time_cell}" + f" ({self.error_cell})" * (not self.failure)


def lazily(make, *arguments, **options):
    """A factory's function, built at its first call, so that a failure is that peer's alone."""
    built = functools.cache(partial(make, *arguments, **options))
    return lambda x: built()(x)


def unchanged(output):
    return output


def measure(name, peer, x, expected, read=unchanged, budget=0.1):
    """One peer's time and error. `read` turns its output into the form of `expected`."""
    rows = min(len(x), peer.rows or len(x))
    try:
        error = exact.error(read(peer.evaluate(x[:rows])), expected)
        time = seconds_scaled(peer.evaluate, x, rows, peer.has_set_up, budget)
    except Exception as failure:
        return Result(name, failure=type(failure).__name__)
    return Result(name, time, error, is_scaled=rows < len(x))


def race(x, expected, ours, peers, read=unchanged):
    """The results of our named functions, and those of the peers with the fastest right one first.

    The leading peers are timed again on all the queries, in turns with ours.
    """
    peers = {name: peer if isinstance(peer, Peer) else Peer(peer) for name, peer in peers.items()}
    results = {name: measure(name, peer, x, expected, read) for name, peer in peers.items()}
    times = {name: result.seconds for name, result in results.items() if result.is_right}
    limit = min(LONGEST_RUN, CLOSE * min(times.values(), default=0))
    leaders = [name for name in sorted(times, key=times.get)[:2] if times[name] <= limit]
    calls = [*ours.values(), *(peers[name].evaluate for name in leaders)]
    again = seconds_each(*(partial(call, x) for call in calls), budget=0.3)
    for name, time in zip(leaders, again[len(ours) :], strict=True):
        results[name] = results[name]._replace(seconds=time, is_scaled=False)
    own = [
        Result(name, time, exact.error(read(call(x)), expected))
        for (name, call), time in zip(ours.items(), again, strict=False)
    ]
    return own, sorted(results.values(), key=lambda result: (not result.is_right, result.seconds))


def speed_up(ours, peer):
    return ratio(peer.seconds / ours.seconds) if ours.is_right and peer.is_right else ""


def comparison(title):
    columns = ("Fastest peer", "Its time", "Its error", "Speed-up", "Other peers (error)")
    table(title, "Case", "torchparzen", "Our error", *columns)


def compare(case, x, expected, ours, peers, read=unchanged):
    """Print a row of a `comparison`, and return every result."""
    (own,), results = race(x, expected, {"torchparzen": ours}, peers, read)
    best, *others = results
    cells = (best.name, best.time_cell, best.error_cell, speed_up(own, best))
    if not best.is_right:
        cells, others = ("none is right", "", "", ""), results
    row(case, own.time_cell, own.error_cell, *cells, "; ".join(map(str, others)))
    return [own, *results]
