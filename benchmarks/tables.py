"""Learning and classifying on tables that mix numbers with categories."""

import time
from functools import partial

import numpy as np
import pandas as pd
from plotnine import data as ggplot
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from statsmodels.nonparametric.kernel_density import KDEMultivariate

import torchparzen as tp
from benchmarks.data import load
from benchmarks.real import rounding_step
from benchmarks.timing import duration, ratio, row, table

SPLITS, MOST_TRAINING_ROWS, MOST_TEST_ROWS = 3, 1500, 4000


def unordered(frame, also=()):
    """The complete rows, with the labels, and the columns `also`, as unordered categories."""
    frame = frame.dropna().copy()
    for name in [*frame.select_dtypes(exclude="number"), *also]:
        frame[name] = frame[name].astype("category").cat.as_unordered()
    return frame


def density_cases():
    """Each has a name, a frame and a number of training rows."""
    diamonds = ggplot.diamonds[["carat", "price", "cut", "color", "clarity"]]
    yield "penguins", unordered(ggplot.penguins.drop(columns="year")), 250
    yield "diamonds, unordered", unordered(diamonds), 2000
    yield "diamonds, ordered", diamonds, 2000


def as_numbers(frame):
    """The values and the codes, and statsmodels' letter for the kind of each column."""
    columns = [frame[name] for name in frame]
    kinds = "".join(
        "c" if x.dtype != "category" else "o" if x.cat.ordered else "u" for x in columns
    )
    values = [x if kind == "c" else x.cat.codes for x, kind in zip(columns, kinds, strict=True)]
    return np.column_stack(values).astype(float), kinds


def timed(call):
    start = time.process_time()
    return call(), time.process_time() - start


def learning():
    """Test rows are spread over their rounding cells, so that a spike on ties earns nothing.

    An ordered category is a number for us, so it is spread too. That gives a lower bound on the log
    of its probability, which is what statsmodels gives.
    """
    columns = ("Data", "Fit", "CPU time", "Speed-up", "Mean test log density", "Median", "Remark")
    table("Learning on mixed tables", *columns)
    for name, frame, n in density_cases():
        frame = frame.sample(frac=1, random_state=0)[: n + MOST_TEST_ROWS]
        values, kinds = as_numbers(frame)
        train, test, letters = frame[:n], values[n:], np.array(list(kinds))
        offsets = np.random.default_rng(0).random(test.shape) - 0.5
        test = test + offsets * [rounding_step(x) for x in values.T] * (letters == "c")

        peer, slow = timed(partial(KDEMultivariate, values[:n], kinds, "cv_ml", rng=0))
        with np.errstate(divide="ignore"):
            scores = np.log(peer.pdf(test))
        # It clips a bandwidth that its search left below zero or, for a category, above one.
        is_clipped = (peer.bw == 1e-10) | ((peer.bw == 1) & (letters != "c"))
        remark = f"clipped: {', '.join(frame.columns[is_clipped])}" if is_clipped.any() else ""
        cells = f"{scores.mean():.3f}", f"{np.median(scores):.3f}"
        row(name, "statsmodels", duration(slow), "", *cells, remark)
        for structure in ("diagonal", "auto"):
            learn = partial(tp.learn_bandwidth, train, structure=structure)
            fit, fast = learn(), min(timed(learn)[1] for _ in range(3))
            scores = tp.log_density(test + offsets * (letters == "o"), train, fit).numpy()
            cells = f"{scores.mean():.3f}", f"{np.median(scores):.3f}"
            row("", structure, duration(fast), ratio(slow / fast), *cells, "")


def classification_cases():
    """Each has a name, a frame and the column to predict."""
    penguins, fair = ggplot.penguins.drop(columns="year"), load("fair")
    fair = fair.assign(affairs=fair.affairs > 0)
    voters = load("anes96").drop(columns="logpopul")
    counties = ggplot.midwest[["state", "inmetro", "area", "popdensity", "percwhite", "percollege"]]
    yield "penguins: species", unordered(penguins), "species"
    yield "penguins: sex", unordered(penguins), "sex"
    yield "diamonds: cut", unordered(ggplot.diamonds), "cut"
    yield "diamonds: clarity", unordered(ggplot.diamonds), "clarity"
    yield "cars: class", unordered(ggplot.mpg.drop(columns="model")), "class"
    yield "affairs", unordered(fair, ["occupation", "occupation_husb"]), "affairs"
    yield "voters", unordered(voters, ["PID", "educ", "vote"]), "vote"
    yield "counties: metropolitan", unordered(counties, ["inmetro"]), "inmetro"


def nearest_neighbours():
    """On standardised numbers and one-hot categories, with k chosen by cross-validation."""
    encoder = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    search = GridSearchCV(KNeighborsClassifier(), {"n_neighbors": [1, 3, 5, 10, 20, 40]}, cv=3)
    return make_pipeline(encoder, search)


def classification():
    table("Test accuracy on mixed tables", "Data", "Training rows", "Neighbours", "torchparzen")
    for name, frame, target in classification_cases():
        n, found = min(MOST_TRAINING_ROWS, len(frame) * 3 // 4), []
        for seed in range(SPLITS):
            rows = frame.sample(frac=1, random_state=seed)[: 2 * n]
            labels = pd.factorize(rows.pop(target))[0]  # so the training rows' classes come first
            theirs = nearest_neighbours().fit(rows[:n], labels[:n]).predict(rows[n:])
            ours = (
                tp.nn.ParzenClassifier(rows[:n], labels[:n], "learn")(rows[n:]).argmax(-1).numpy()
            )
            found.append([np.mean(x == labels[n:]) for x in (theirs, ours)])
        row(name, f"{n} × {rows.shape[1]}", *(f"{x:.3f}" for x in np.mean(found, 0)))


def main():
    classification()
    learning()
