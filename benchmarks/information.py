"""Mutual information against the truth and scikit-learn, and the cost of a training step."""

import numpy as np
import torch
from scipy import stats
from sklearn.feature_selection import mutual_info_regression

import torchparzen as tp
from benchmarks.data import load
from benchmarks.timing import duration, row, seconds, table

NORMAL, UNIFORM = stats.norm(), stats.uniform()


def correlated(correlation):
    return lambda a: stats.norm(correlation * a, np.sqrt(1 - correlation**2))


# The distribution of a, that of b given a, and how many independent such pairs a row holds.
TUNED_ON = {
    "Correlation 0.99": (NORMAL, correlated(0.99), 1),
    "Correlation 0.8, both exponentiated": (
        stats.lognorm(1),
        lambda a: stats.lognorm(0.6, scale=a**0.8),
        1,
    ),
    "Correlation 0.6, 4 + 4 features": (NORMAL, correlated(0.6), 4),
    "Independent, 16 + 16 features": (NORMAL, correlated(0), 16),
    "sin 2a, with noise": (NORMAL, lambda a: stats.norm(np.sin(2 * a), 0.2), 1),
    "sin 6a, with noise": (NORMAL, lambda a: stats.norm(np.sin(6 * a), 0.2), 1),
}
OTHERS = {
    "Independent Cauchy": (stats.cauchy(), lambda a: stats.cauchy(0 * a), 1),
    "A parabola": (NORMAL, lambda a: stats.norm(a**2, 0.5), 1),
    "a is the spread of b": (stats.lognorm(1), lambda a: stats.norm(0, a), 1),
    "Cauchy noise": (NORMAL, lambda a: stats.cauchy(a, 0.3), 1),
    "A band with sharp edges": (UNIFORM, lambda a: stats.uniform(a, 0.2), 1),
    "A sawtooth": (UNIFORM, lambda a: stats.norm(3 * a % 1, 0.1), 1),
    "Poisson counts": (stats.gamma(2, scale=3), stats.poisson, 1),
    "A rare event": (NORMAL, lambda a: stats.bernoulli(1 / (1 + np.exp(6 - 3 * a))), 1),
    "Counts from counts": (stats.geom(0.1), lambda a: stats.binom(a, 0.5), 1),
    "A parabola, 3 + 3 features": (NORMAL, lambda a: stats.norm(a**2, 0.5), 3),
}
REAL = [
    ("diamonds", "carat", "price"),
    ("diamonds", "depth", "table"),
    ("diamonds", "depth", "price"),
    ("faithful", "eruptions", "waiting"),
    ("penguins", "bill_length_mm", "bill_depth_mm"),
    ("mpg", "displ", "hwy"),
]


def truth(source, given, draws=4000):
    """The mean of log p(b | a) / p(b), over quantiles of a and draws of b."""
    a = source.ppf((np.arange(draws) + 0.5) / draws)
    a = a.astype(int) if hasattr(source, "pmf") else a
    law, rng, ratios = given(a), np.random.default_rng(0), []
    density = law.pmf if hasattr(law, "pmf") else law.pdf
    for b in law.rvs((4, draws), random_state=rng):
        margin = np.concatenate([density(part[:, None]).mean(1) for part in np.split(b, 8)])
        ratios.append(np.log(density(b) / margin))
    return np.mean(ratios)


def neighbours(a, b):
    return mutual_info_regression(a.reshape(-1, 1), b.ravel(), random_state=0)[0]


def known(title, cases, repeats=5):
    sizes = (200, 2000)
    columns = [f"{name}, {n:,} rows" for n in sizes for name in ("torchparzen", "scikit-learn")]
    table(
        f"Mutual information, mean ± deviation of {repeats} draws: {title}",
        "Data",
        "Truth",
        *columns,
    )
    for name, (source, given, pairs) in cases.items():
        rng, cells = np.random.default_rng(1), []
        for n in sizes:
            a = source.rvs((repeats, n, pairs), random_state=rng)
            b = given(a).rvs(a.shape, random_state=rng)
            ours = tp.mutual_information(a, b).numpy()
            theirs = list(map(neighbours, a, b, strict=True)) if pairs == 1 else None
            cells += [
                "" if x is None else f"{np.mean(x):.2f} ± {np.std(x):.2f}" for x in (ours, theirs)
            ]
        row(name, f"{abs(pairs * truth(source, given)):.2f}", *cells)


def real():
    table("Mutual information of real columns", "Data", "Rows", "torchparzen", "scikit-learn")
    for name, *columns in REAL:
        frame = load(name)[columns].dropna()
        a, b = frame.sample(min(len(frame), 5000), random_state=0).to_numpy(float).T
        found = tp.mutual_information(a, b), neighbours(a, b)
        row(f"{name}: {', '.join(columns)}", f"{len(a):,}", *(f"{x:.2f}" for x in found))


def step_cost():
    table("A value and its gradient, float32", "Rows", "Features", "Learned window", "Scott's rule")
    for n, d in [(256, 8), (2304, 1), (50_000, 1)]:
        a = torch.randn(n, d, requires_grad=True)
        b = (2 * a.detach()).sin() + 0.2 * torch.randn(n, d)
        times = (
            seconds(lambda a=a, b=b, rule=rule: tp.mutual_information(a, b, rule).backward())
            for rule in (None, "scott")
        )
        row(f"{n:,}", f"{d} + {d}", *map(duration, times))


def accuracy():
    known("kinds that the estimator was tuned on", TUNED_ON)
    known("other kinds", OTHERS)
    real()
