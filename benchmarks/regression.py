"""Regression: its accuracy on real tables, and its time and memory."""

from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import make_friedman1
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import torchparzen as tp
from benchmarks import exact, job_peers, peers
from benchmarks.comparing import compare, comparison
from benchmarks.data import load
from benchmarks.evaluation import scott
from benchmarks.processes import measure_again
from benchmarks.timing import duration, ratio, row, seconds, seconds_each, table
from torchparzen.sklearn import ParzenRegressor

SPLITS, MOST_ROWS = 5, 1500


def cases():
    """Tables that the fit was not tuned on, each with its features and its target."""
    for name, target, features in [
        ("diamonds", "price", "carat depth table x y z cut color clarity"),
        ("mpg", "hwy", "displ year cyl drv fl class"),
        ("txhousing", "median", "year month sales listings inventory"),
        ("midwest", "percbelowpoverty", "area popdensity percwhite perchsd percollege percprof"),
        ("economics", "uempmed", "pce pop psavert unemploy"),
        ("fair", "affairs", None),
        ("anes96", "selfLR", None),
        ("randhie", "mdvis", None),
        ("grunfeld", "invest", "value capital year"),
        ("modechoice", "invc", "ttme invt hinc psize"),
        ("star98", "NABOVE", None),
        ("engel", "foodexp", None),
    ]:
        frame = load(name)
        frame = (frame if features is None else frame[[*features.split(), target]]).dropna()
        yield name, frame.drop(columns=target), frame[target].to_numpy(float)


def accuracy():
    title = "Test R² on real tables"
    columns = ("`ParzenRegressor`", "10 neighbours", "Neighbours, tuned")
    table(title, "Table", "Training rows", "Features", *columns)
    search = GridSearchCV(KNeighborsRegressor(), {"n_neighbors": [1, 3, 5, 10, 20, 40]})
    rivals = [make_pipeline(StandardScaler(), x) for x in (KNeighborsRegressor(10), search)]
    means = []
    for name, frame, y in cases():
        scores, numbers = [], pd.get_dummies(frame, dtype=float)
        for seed in range(SPLITS):
            rows = np.random.default_rng(seed).permutation(len(y))[:MOST_ROWS]
            train, test = np.split(rows, [len(rows) * 2 // 3])
            scores.append(
                [
                    model.fit(X.iloc[train], y[train]).score(X.iloc[test], y[test])
                    for model, X in [(ParzenRegressor(), frame), *((x, numbers) for x in rivals)]
                ]
            )
        means.append(np.mean(scores, 0))
        row(name, len(train), frame.shape[1], *(f"{x:.3f}" for x in means[-1]))
    row("Mean", "", "", *(f"{x:.3f}" for x in np.mean(means, 0)))


def against_peers():
    comparison("`regress` with one target, and as many queries as samples")
    sizes = [(10_000, 1), (10_000, 2), (10_000, 4), (10_000, 8), (100_000, 2)]
    cases = [(*size, torch.float64) for size in sizes] + [(100_000, 2, torch.float32)]
    for n, d, dtype in cases:
        (x, samples), h = torch.randn(2, n, d, dtype=dtype), scott(n, d)
        y = samples.sum(1, keepdim=True).sin()
        others = job_peers.regressions(samples, y, h)
        others["statsmodels"] = peers.on_part(
            job_peers.regress_by_statsmodels, samples, y, h, pairs=1e6
        )
        compare(
            f"{n:,} rows, d={d}, {str(dtype).removeprefix('torch.')}",
            x,
            exact.regress(x, samples, y, h),
            partial(tp.regress, samples=samples, targets=y, bandwidth=h),
            others,
        )


def against_a_density(n=10_000):
    title = f"The time of `regress` over that of `log_density`, at {n:,} rows in float32"
    table(title, "Features", "`log_density`", "1 target", "4", "16")
    for d in (2, 4, 8, 16):
        x, samples = torch.randn(2, n, d)
        calls = [partial(tp.regress, x, samples, torch.randn(n, t)) for t in (1, 4, 16)]
        density, *others = seconds_each(partial(tp.log_density, x, samples), *calls, budget=0.5)
        row(d, duration(density), *(ratio(time / density) for time in others))


def memory():
    table("Time and memory at ten times the rows, float32", "Call", "Rows", "Time", "Memory added")
    for name, values in [("regress", "torch.randn(n)"), ("classify", "torch.arange(n) % 4")]:
        for d, method, least in [(2, "auto", 100_000), (8, "direct", 5000)]:
            for n in (least, 10 * least):
                time, megabytes = measure_again(
                    f"n = {n}; x, samples = torch.randn(2, n, {d}); y = {values}",
                    f"tp.{name}(x, samples, y, method={method!r})",
                )
                row(f"`{name}`, d={d}, {method}", f"{n:,}", duration(time), f"{megabytes:.0f} MB")


def speed():
    against_peers()
    against_a_density()
    memory()


def fitting():
    table("`ParzenRegressor().fit` on ten features, five of them useless", "Rows", "Time")
    for n in (1000, 5000, 20_000):
        X, y = make_friedman1(n, noise=1, random_state=0)
        row(f"{n:,}", duration(seconds(partial(ParzenRegressor().fit, X, y), 0)))
