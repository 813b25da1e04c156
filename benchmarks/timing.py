"""Timing, and tables in Markdown."""

from functools import partial
from time import perf_counter

import torch


def seconds(call, budget=1.0, warm=True):
    """The best of as many runs as fit in the budget, after one that compiles."""

    def once():
        start = perf_counter()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return perf_counter() - start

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


def seconds_each(*calls, budget=1.0):
    """The best time of each call. They take turns, so that a noisy spell slows all alike."""
    rounds = []
    for turn in range(4):
        rounds.append([seconds(call, budget / 4, warm=turn == 0) for call in calls])
        if turn == 1 and sum(rounds[-1]) > 1:  # long calls average their own noise
            break
    return [min(times) for times in zip(*rounds, strict=True)]


def seconds_scaled(evaluate, x, rows, has_set_up=True, budget=0.1):
    """The time for all the queries, from the first `rows`. What one query takes is not scaled."""
    some = seconds(partial(evaluate, x[:rows]), budget)
    if rows >= len(x):
        return some
    if not has_set_up:
        return some * len(x) / rows
    one = seconds(partial(evaluate, x[:1]), budget)
    if some < 2 * one:  # the difference would be mostly noise
        return seconds_scaled(evaluate, x, 8 * rows, budget=budget)
    return one + (some - one) * (len(x) - 1) / (rows - 1)


def ratios_by_features(title, features, cases):
    """`cases(d)` gives each row's call, and the call that is its unit of time."""
    table(title, "Case", *(f"d={d}" for d in features))
    cells = {}
    for d in features:
        for name, calls in cases(d).items():
            time, unit = seconds_each(*calls, budget=0.1)
            cells.setdefault(name, []).append(ratio(time / unit))
    for name, values in cells.items():
        row(name, *values)
