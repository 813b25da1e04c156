"""What categories and bounds cost beside as many plain numbers."""

from functools import partial

import torch

import torchparzen as tp
from benchmarks.evaluation import scott
from benchmarks.timing import duration, ratio, row, seconds_each, table


def categories():
    table(
        "Categorical columns",
        "Rows",
        "Columns",
        "Of them categorical",
        "Method",
        "Time",
        "Over numbers",
    )
    sizes = [(100, 3, 1), (1000, 3, 1), (20_000, 6, 3), (20_000, 20, 4), (10_000, 64, 32)]
    sizes += [(500_000, 2, 1), (500_000, 3, 1), (500_000, 3, 3)]
    for n, d, coded, count in [
        *((*size, 5) for size in sizes),
        (20_000, 6, 1, 10_000),
        (500_000, 2, 1, 10_000),
    ]:
        numbers, scale = torch.randn(2, n, d), torch.full((d,), scott(n, d))
        mixed, lengths = numbers.clone(), scale.clone()
        mixed[..., :coded], lengths[:coded] = torch.randint(count, (2, n, coded)), 0.35
        given = {"bandwidth": lengths, "categorical": list(range(coded))}
        ours, plain = seconds_each(
            partial(tp.Parzen(mixed[1], **given).log_prob, mixed[0]),
            partial(tp.Parzen(numbers[1], scale).log_prob, numbers[0]),
            budget=0.4,
        )
        method = tp.plan(*mixed, **given).method
        row(
            f"{n:,}",
            d,
            f"{coded}, of {count:,} categories",
            method,
            duration(ours),
            ratio(ours / plain),
        )


def bounds():
    title = "Every feature between two bounds: uniform data, Scott's bandwidth"
    table(title, "Rows", "Features", "Method", "Time", "Over no bounds")
    for n, d, method in [
        (2000, 2, "auto"),
        (20_000, 2, "direct"),
        (20_000, 2, "auto"),
        (10**6, 2, "auto"),
        (3000, 4, "auto"),
        (300, 25, "auto"),
        (3000, 25, "auto"),
        (3000, 50, "auto"),
    ]:
        free = partial(tp.log_density, *torch.rand(2, n, d), method=method)
        ours, plain = seconds_each(partial(free, bounds=(0, 1)), free, budget=0.4)
        row(f"{n:,}", d, method, duration(ours), ratio(ours / plain))
