"""Regression: its accuracy on real tables, and its time beside statsmodels and a density."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import torch
from plotnine import data as ggplot
from sklearn.datasets import make_friedman1
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels import datasets
from statsmodels.nonparametric.kernel_regression import KernelReg

import torchparzen as tp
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
        is_ggplot = hasattr(ggplot, name)
        frame = getattr(ggplot, name) if is_ggplot else getattr(datasets, name).load_pandas().data
        frame = (frame if features is None else frame[[*features.split(), target]]).dropna()
        yield name, frame.drop(columns=target), frame[target].to_numpy(float)


def accuracy():
    title = "Test R² on real tables"
    table(title, "Table", "Training rows", "Features", "`ParzenRegressor`", "10 neighbours")
    neighbours, means = make_pipeline(StandardScaler(), KNeighborsRegressor(10)), []
    for name, frame, y in cases():
        scores, numbers = [], pd.get_dummies(frame, dtype=float)
        for seed in range(SPLITS):
            rows = np.random.default_rng(seed).permutation(len(y))[:MOST_ROWS]
            train, test = np.split(rows, [len(rows) * 2 // 3])
            scores.append(
                [
                    model.fit(X.iloc[train], y[train]).score(X.iloc[test], y[test])
                    for model, X in [(ParzenRegressor(), frame), (neighbours, numbers)]
                ]
            )
        means.append(np.mean(scores, 0))
        row(name, len(train), frame.shape[1], *(f"{x:.3f}" for x in means[-1]))
    row("Mean", "", "", *(f"{x:.3f}" for x in np.mean(means, 0)))


def against_statsmodels(n=10_000, timed=500):
    """statsmodels loops over the queries, so its time for some of them is scaled to all."""
    title = f"`regress` at {n:,} samples and queries, in float64"
    table(title, "Features", "`regress`", "`KernelReg`", "Speed-up", "Largest difference")
    for d in (1, 2, 4, 8):
        samples, x = torch.randn(2, n, d, dtype=torch.float64).numpy()
        y, lengths = np.sin(samples.sum(1)), tp.select_bandwidth(samples).scale.numpy()
        with warnings.catch_warnings(action="ignore"):
            peer = KernelReg(y, samples, "c" * d, "lc", lengths)
        ours = seconds(partial(tp.regress, x, samples, y, lengths))
        theirs = seconds(partial(peer.fit, x[:timed]), 0, warm=False) * n / timed
        gap = abs(tp.regress(x, samples, y, lengths)[:50].numpy() - peer.fit(x[:50])[0]).max()
        row(d, duration(ours), duration(theirs), ratio(theirs / ours), f"{gap:.0e}")


def against_a_density(n=10_000):
    title = f"The time of `regress` over that of `log_density`, at {n:,} rows in float32"
    table(title, "Features", "`log_density`", "1 target", "4", "16")
    for d in (2, 4, 8, 16):
        x, samples = torch.randn(2, n, d)
        calls = [partial(tp.regress, x, samples, torch.randn(n, t)) for t in (1, 4, 16)]
        density, *others = seconds_each(partial(tp.log_density, x, samples), *calls, budget=0.5)
        row(d, duration(density), *(ratio(time / density) for time in others))


def speed():
    against_statsmodels()
    against_a_density()


def fitting():
    table("`ParzenRegressor().fit` on ten features, five of them useless", "Rows", "Time")
    ParzenRegressor().fit(*make_friedman1(300, noise=1, random_state=0))  # compiles
    for n in (1000, 5000, 20_000):
        X, y = make_friedman1(n, noise=1, random_state=0)
        row(f"{n:,}", duration(seconds(partial(ParzenRegressor().fit, X, y), 0, warm=False)))
