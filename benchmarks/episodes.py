"""What `classify` costs beside `log_density` on the same points, and beside plain torch."""

from functools import partial

import torch

import torchparzen as tp
from benchmarks import exact, job_peers
from benchmarks.comparing import compare, comparison
from benchmarks.evaluation import scott
from benchmarks.timing import duration, ratio, row, seconds_each, table

# Episodes, queries, samples, features, classes
CASES = [
    (1, 10, 25, 2, 5),
    (1, 100, 100, 2, 16),
    (1, 75, 25, 64, 5),
    (1, 240, 80, 512, 16),
    (32, 75, 25, 64, 5),
    (1, 1000, 1000, 2, 16),
    (1, 4000, 4000, 8, 16),
    (1, 4000, 4000, 128, 16),
    (1, 100_000, 100_000, 2, 2),
    (1, 100_000, 100_000, 2, 16),
]


def _times(episodes, m, n, d, classes):
    batch = (episodes,) * (episodes > 1)
    x, samples = torch.randn(*batch, m, d), torch.randn(*batch, n, d)
    labels = torch.randint(classes, (n,)) if n >= 100 else torch.arange(n) % classes
    learned = [points.clone().requires_grad_() for points in (x, samples)]
    width = scott(n, d)
    return seconds_each(
        lambda: tp.log_density(x, samples, width),
        lambda: tp.classify(x, samples, labels, width),
        lambda: torch.autograd.grad(tp.log_density(*learned, width).sum(), learned),
        lambda: torch.autograd.grad(tp.classify(*learned, labels, width)[..., 0].sum(), learned),
        budget=0.2,
    )


def against_a_density():
    columns = ("Episodes × queries × samples × features", "Classes", "`classify`")
    table("classify", *columns, "Over `log_density`", "With gradients")
    for *sizes, classes in CASES:
        plain, ours, plain_trained, trained = _times(*sizes, classes)
        shape = " × ".join(f"{size:,}" for size in sizes)
        row(shape, classes, duration(ours), ratio(ours / plain), ratio(trained / plain_trained))


def against_peers():
    """The peers regress indicators of the classes. That loses the tiny posteriors, whose logs we
    keep, so the error is taken in the probabilities.
    """
    comparison("`classify` beside plain torch, in float32")
    for episodes, m, n, d, classes in CASES:
        if episodes > 1:
            continue
        x, samples, h = torch.randn(m, d), torch.randn(n, d), scott(n, d)
        labels = torch.arange(n) % classes
        indicators = torch.eye(classes)[labels]
        ours = partial(tp.classify, samples=samples, labels=labels, bandwidth=h)
        compare(
            f"{m:,} × {n:,}, d={d}, {classes} classes",
            x,
            exact.regress(x, samples, indicators, h),
            lambda x, ours=ours: ours(x).exp(),
            job_peers.regressions(samples, indicators, h),
        )


def main():
    against_a_density()
    against_peers()
