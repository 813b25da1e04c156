"""The default classifier against k-nearest-neighbours, on rows that neither has seen."""

import time

import numpy as np
import pandas as pd
from plotnine import data
from sklearn import datasets
from sklearn.model_selection import StratifiedShuffleSplit
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.data import load
from benchmarks.timing import duration, row, table
from torchparzen.sklearn import ParzenClassifier

MOST_ROWS = 2400
NEIGHBOURS = (1, 3, 5, 9, 15, 31)


def telling_column():
    rng = np.random.default_rng(0)
    labels = rng.random(800) < 0.23
    return np.c_[labels ^ (rng.random(800) < 0.02), rng.normal(size=(800, 3))], labels


def two_widths():
    labels = np.arange(800) % 2
    return np.random.default_rng(0).normal(size=(800, 8)) * (1 + labels[:, None]), labels


def from_frame(frame, label, without=()):
    """The numeric columns of complete rows, in classes large enough to split."""
    columns = frame.drop(columns=[label, *without]).select_dtypes("number").columns
    frame = frame[[*columns, label]].dropna()
    frame = frame.sample(min(len(frame), MOST_ROWS), random_state=0)
    frame = frame[frame.groupby(label, observed=True)[label].transform("size") >= 4]
    return frame[columns].to_numpy(float), pd.factorize(frame[label])[0]


def design_sets():
    """The defaults were chosen with these in view."""
    pixels, digits = datasets.load_digits(return_X_y=True)
    measures, progress = datasets.load_diabetes(return_X_y=True)
    return {
        "a telling 0/1 column among noise": telling_column(),
        "two normals, one twice as wide": two_widths(),
        "digits": (pixels, digits),
        "digits, binarised": (1.0 * (pixels > 7), digits),
        "breast cancer": datasets.load_breast_cancer(return_X_y=True),
        "wine": datasets.load_wine(return_X_y=True),
        "iris": datasets.load_iris(return_X_y=True),
        "diabetes: progress above 140": (measures, progress > 140),
        "penguins: sex": from_frame(data.penguins, "sex"),
        "diamonds: cut": from_frame(data.diamonds, "cut"),
    }


def other_sets():
    fair, health = load("fair"), load("randhie")
    return {
        "penguins: species": from_frame(data.penguins, "species"),
        "diamonds: clarity": from_frame(data.diamonds, "clarity"),
        "mpg: drive": from_frame(data.mpg, "drv"),
        "mpg: class": from_frame(data.mpg, "class"),
        "mtcars: gears": from_frame(data.mtcars, "gear"),
        "msleep: diet": from_frame(data.msleep, "vore", ["sleep_rem", "sleep_cycle", "brainwt"]),
        "midwest: metropolitan": from_frame(data.midwest, "inmetro", ["PID"]),
        "midwest: state": from_frame(data.midwest, "state", ["PID"]),
        "txhousing: city": from_frame(data.txhousing, "city"),
        "anes96: vote": from_frame(load("anes96"), "vote"),
        "fair: any affair": from_frame(fair.assign(affairs=fair.affairs > 0), "affairs"),
        "randhie: any visit": from_frame(health.assign(mdvis=health.mdvis > 0), "mdvis"),
        "modechoice: chosen": from_frame(load("modechoice"), "choice", ["individual"]),
        "grunfeld: firm": from_frame(load("grunfeld"), "firm"),
    }


def compare(name, rows, labels):
    count = 4 if len(rows) > 1000 else 12
    splits = list(StratifiedShuffleSplit(count, test_size=0.25, random_state=0).split(rows, labels))

    def accuracy(model):
        return np.mean([model.fit(rows[a], labels[a]).score(rows[b], labels[b]) for a, b in splits])

    rivals = [
        make_pipeline(scaler, KNeighborsClassifier(k))
        for scaler in (None, StandardScaler())
        for k in NEIGHBOURS
        if k < len(splits[0][0])
    ]
    each, nearest = accuracy(ParzenClassifier(shared=False)), max(map(accuracy, rivals))
    default = ParzenClassifier()
    ours, start = accuracy(default), time.perf_counter()
    default.fit(rows, labels)
    elapsed, shape = time.perf_counter() - start, f"{len(rows):,} × {rows.shape[1]}"
    row(name, shape, *(f"{x:.3f}" for x in (ours, each, nearest)), duration(elapsed))


def accuracy():
    for title, sets in ("Sets used in the design", design_sets()), ("Other sets", other_sets()):
        columns = "Data", "Size", "Default", "`shared=False`", "Best neighbours", "Default fit"
        table(f"{title}: accuracy on a random quarter of the rows", *columns)
        for name, (rows, labels) in sets.items():
            compare(name, rows, labels)
