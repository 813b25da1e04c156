"""The rules' length for a categorical feature on real tables, and the time to read labels."""

import uuid
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import torchparzen as tp
from benchmarks.data import load
from benchmarks.tables import as_numbers, unordered
from benchmarks.timing import duration, row, seconds, table

SPLITS, MOST_ROWS = 5, 1500


def cases():
    """Tables that the rule was not tuned on, each with its numbers and its categories."""
    for name, numbers, labels in [
        ("fair", "age yrs_married", "occupation occupation_husb religious"),
        ("anes96", "age logpopul", "PID educ vote"),
        ("modechoice", "invc invt hinc", "mode choice"),
        ("grunfeld", "invest value", "firm"),
        ("randhie", "lpi disea", "idp hlthg hlthf"),
        ("msleep", "sleep_total", "vore order"),
        ("mtcars", "mpg wt", "cyl am gear"),
    ]:
        yield name, unordered(load(name)[f"{numbers} {labels}".split()], labels.split())


def bandwidths(train):
    """The rule's; then with its categorical lengths near zero, and by statsmodels' rule."""
    (values, kinds), ours = as_numbers(train), tp.select_bandwidth(train).scale.numpy()
    reference = 1.06 * values.std(0) * len(values) ** (-1 / (4 + len(kinds)))
    sharp, theirs = ours.copy(), ours.copy()
    for k in np.flatnonzero(np.array(list(kinds)) == "u"):
        count = len(train.iloc[:, k].cat.categories)
        others = np.clip(reference[k], 1e-9, 1 - 1 / count - 1e-6)  # it can exceed one
        sharp[k], theirs[k] = (-2 * np.log([1e-6, others / (1 - others) / (count - 1)])) ** -0.5
    return ours, sharp, theirs


def smoothing():
    title = "Test log likelihood for each row, by the categorical lengths"
    table(title, "Table", "Training rows", '`"scott"`', "Near zero", "`normal_reference`")
    for name, frame in cases():
        scores = []
        for seed in range(SPLITS):
            rows = frame.sample(frac=1, random_state=seed)[:MOST_ROWS]
            train, test = rows[: len(rows) * 2 // 3], rows[len(rows) * 2 // 3 :]
            scores.append([tp.log_density(test, train, h).mean() for h in bandwidths(train)])
        row(name, len(train), *(f"{x:.2f}" for x in np.mean(scores, 0)))


def reading():
    table("Reading a million rows of 10,000 labels", "Column", "Time")
    random = np.random.default_rng(0)
    labels = np.array([str(uuid.UUID(bytes=random.bytes(16))) for _ in range(10_000)], object)
    frame = pd.DataFrame({"label": labels[random.integers(len(labels), size=10**6)]})
    for name, samples in {
        "pandas category": frame.astype("category"),
        "pandas text": frame,
        "Arrow text": pa.table(frame),
        "Polars text": pl.from_pandas(frame),
        "Python objects": frame.astype(object),
    }.items():
        row(name, duration(seconds(partial(tp.select_bandwidth, samples))))
