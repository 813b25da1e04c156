"""Learning a bandwidth: time against cross-validation, and likelihood on unseen real rows."""

import warnings
from functools import partial

import numpy as np
from plotnine import data
from scipy.stats import gaussian_kde
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KernelDensity
from statsmodels.nonparametric.kernel_density import KDEMultivariate

import torchparzen as tp
from benchmarks.timing import duration, ratio, row, seconds, table


def mixture(n):
    rng = np.random.default_rng(0)
    return rng.normal(size=(n, 2)) * [1, 0.6] + rng.integers(3, size=(n, 1)) * [3, 2]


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
        "Learning a bandwidth: a two-dimensional mixture, float64",
        "Method",
        "Rows",
        "Time",
        "Over ours at 5,000",
        "Leave-one-out log-likelihood",
    )
    base = None
    for name, learn, n in [
        ("torchparzen", ours, 5000),
        ("GridSearchCV, 20 candidates, 5 folds", grid_search, 5000),
        ("statsmodels cv_ml", statsmodels, 5000),
        ("torchparzen", ours, 10**6),
    ]:
        rows, found = mixture(n), []
        time = seconds(
            partial(lambda learn, rows, found: found.append(learn(rows)), learn, rows, found),
            warm=learn is ours,
        )
        base = base or time
        row(
            name,
            f"{n:,}",
            duration(time),
            ratio(time / base),
            f"{tp.loo_log_density(rows, found[0]).mean():.5f}",
        )


def real_data():
    table(
        "Mean log-likelihood of a random fifth of the rows, held out",
        "Data",
        "SciPy",
        "GridSearchCV",
        "statsmodels",
        "diagonal",
        "full",
        "adaptive",
    )
    sets = {
        "Old Faithful": data.faithful,
        "penguins, 4 measurements": data.penguins.select_dtypes("number")
        .drop(columns="year")
        .dropna(),
        "diamonds: carat, depth, table, price": data.diamonds[["carat", "depth", "table", "price"]],
    }
    for name, frame in sets.items():
        rows = np.random.default_rng(0).permutation(frame.to_numpy(float))[:2000]
        test, train = np.split(rows, [len(rows) // 5])
        bandwidths = [
            tp.Bandwidth.from_covariance(gaussian_kde(train.T).covariance),
            grid_search(train),
            statsmodels(train),
            ours(train),
            ours(train, structure="full"),
            ours(train, adaptive=True),
        ]
        row(
            name,
            *(f"{tp.log_density(test, train, bandwidth).mean():.2f}" for bandwidth in bandwidths),
        )
