"""Timing, and tables in Markdown."""

import time

import torch


def seconds(call, budget=1.0, warm=True):
    """The best of as many runs as fit in the budget, after one that compiles."""

    def once():
        start = time.perf_counter()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    if warm:
        once()
    times = [once()]
    while sum(times) < budget and len(times) < 2000:
        times.append(once())
    return min(times)


def duration(value):
    unit, factor = ("s", 1) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{value * factor:.3g}'):g} {unit}"


def ratio(value):
    return f"{float(f'{value:.3g}'):g}×"


def table(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def comparison(title):
    table(title, "Case", "torchparzen", "Peer", "Its time", "Speed-up")


def compare(case, ours, peers):
    """A row for our time against the fastest of the peers' times."""
    name = min(peers, key=peers.get)
    row(case, duration(ours), name, duration(peers[name]), ratio(peers[name] / ours))


def seconds_each(*calls, budget=1.0):
    """The best time of each call. They take turns, so that a noisy spell slows all alike."""
    rounds = [[seconds(call, budget / 4, warm=turn == 0) for call in calls] for turn in range(4)]
    return [min(times) for times in zip(*rounds, strict=True)]
