"""Learning a bandwidth: time against cross-validation, and on many rows."""

import warnings
from functools import partial

import numpy as np
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KernelDensity
from statsmodels.nonparametric.kernel_density import KDEMultivariate

import torchparzen as tp
from benchmarks.timing import duration, ratio, row, seconds, table


def mixture(n):
    rng = np.random.default_rng(0)
    return rng.normal(size=(n, 2)) * [1, 0.6] + rng.integers(3, size=(n, 1)) * [3, 2]


def skewed(n):
    return np.exp(np.random.default_rng(0).normal(size=(n, 2)) @ [[1, 0.5], [0, 0.8]])


def grid_search(rows):
    grid = {"bandwidth": rows.std(0).mean() * np.geomspace(0.003, 1, 20)}
    return GridSearchCV(KernelDensity(), grid, cv=5, n_jobs=2).fit(rows).best_params_["bandwidth"]


def statsmodels(rows):
    with warnings.catch_warnings(action="ignore"):
        return np.abs(KDEMultivariate(rows, "c" * rows.shape[1], "cv_ml").bw)


def ours(rows, **options):
    return tp.learn_bandwidth(rows, progress=False, **options).bandwidth


def learning_time():
    table(
        "Learning a bandwidth: two features, float64",
        "Method",
        "Rows",
        "Time",
        "GridSearchCV's time over it",
        "Leave-one-out log-likelihood",
    )
    diagonal, base = partial(ours, structure="diagonal"), None
    for name, learn, draw, n in [
        ("GridSearchCV, 20 candidates, 5 folds", grid_search, mixture, 5000),
        ("statsmodels cv_ml", statsmodels, mixture, 5000),
        ("torchparzen, default", ours, mixture, 5000),
        ("torchparzen, diagonal", diagonal, mixture, 5000),
        ("torchparzen, default", ours, skewed, 30_000),
        ("torchparzen, default", ours, skewed, 300_000),
        ("torchparzen, diagonal", diagonal, mixture, 10**6),
    ]:
        rows, found = draw(n), []
        time = seconds(
            partial(lambda learn, rows, found: found.append(learn(rows)), learn, rows, found),
            warm=name.startswith("torchparzen"),
        )
        base = base or time
        row(
            name,
            f"{n:,}, {draw.__name__}",
            duration(time),
            ratio(base / time) if n == 5000 else "",
            f"{tp.loo_log_density(rows, found[0]).mean():.5f}",
        )
