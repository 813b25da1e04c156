"""The outlier detector: its ranking beside scikit-learn's detectors, and its false alarms."""

import itertools

import numpy as np
import pandas as pd
from plotnine import data as ggplot
from sklearn import datasets
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.data import load
from benchmarks.timing import row, table
from torchparzen.sklearn import ParzenOutlierDetector

MOST_ROWS, MOST_CLASSES, LEAST_CLASS_ROWS = 500, 12, 15


def labelled(frame, label, columns=None):
    numbers = frame.select_dtypes("number") if columns is None else frame[columns.split()]
    numbers = numbers.drop(columns=label, errors="ignore").astype(float)
    kept = numbers.notna().all(axis=1) & frame[label].notna()
    return numbers[kept].to_numpy(), pd.factorize(frame[label][kept], sort=True)[0]


def tuning_sets():
    """The sets on which the default was chosen."""
    return {
        "iris": datasets.load_iris(return_X_y=True),
        "wine": datasets.load_wine(return_X_y=True),
        "breast cancer": datasets.load_breast_cancer(return_X_y=True),
        "digits": datasets.load_digits(return_X_y=True),
        "voters, by vote": labelled(load("anes96"), "vote"),
        "Midwest, by state": labelled(ggplot.midwest.drop(columns="PID"), "state"),
        "fuel economy, by drive": labelled(ggplot.mpg, "drv"),
    }


def other_sets():
    trips = load("modechoice")
    schools, diabetes = load("star98"), datasets.load_diabetes(scaled=False)
    return {
        "penguins": labelled(ggplot.penguins, "species"),
        "diamonds, by cut": labelled(ggplot.diamonds, "cut"),
        "Texas housing, by city": labelled(
            ggplot.txhousing, "city", "sales volume median listings inventory"
        ),
        "travel, by mode": labelled(trips, "mode", "ttme invc invt gc hinc psize"),
        "Grunfeld, by firm": labelled(load("grunfeld"), "firm"),
        "affairs, by occupation": labelled(load("fair"), "occupation"),
        "doctor visits, by plan": labelled(load("randhie"), "idp"),
        "schools, by poverty": (schools.iloc[:, 3:14].to_numpy(), schools["LOWINC"] > 60),
        "diabetes, by progression": (diabetes.data, diabetes.target > 250),
    }


def splits(rows, labels, share):
    """For each held-out class: training rows with that `share` of it, clean rows, and its rest."""
    classes, counts = np.unique(labels, return_counts=True)
    classes = classes[(counts >= LEAST_CLASS_ROWS) & (counts <= len(rows) / 2)]
    for seed in range(np.clip(len(classes), 3, MOST_CLASSES)):
        random, held_out = np.random.default_rng(seed), classes[seed % len(classes)]
        clean, odd = (random.permutation(rows[x]) for x in (labels != held_out, labels == held_out))
        n = min(MOST_ROWS, len(clean) * 2 // 3)
        k = min(round(share * n), len(odd) // 2)
        yield random.permutation(np.r_[clean[:n], odd[:k]]), clean[n:][:1000], odd[k:][:1000]


def auc(scores_of, clean, odd):
    return roc_auc_score(
        np.arange(len(clean) + len(odd)) < len(clean), scores_of(np.r_[clean, odd])
    )


def detectors():
    """An isolation forest is blind to the features' scales, so it needs no scaler."""
    return {
        "torchparzen": ParzenOutlierDetector(),
        "LOF": LocalOutlierFactor(novelty=True),
        "LOF, standardised": make_pipeline(StandardScaler(), LocalOutlierFactor(novelty=True)),
        "Isolation forest": IsolationForest(random_state=0),
    }


def rank(title, sets, share):
    table(title, "Data", "Features", *detectors())
    means = []
    for name, (rows, labels) in sets.items():
        found = [
            [auc(x.fit(train).score_samples, clean, odd) for x in detectors().values()]
            for train, clean, odd in splits(rows, np.asarray(labels), share)
        ]
        means.append(np.mean(found, 0))
        row(name, rows.shape[1], *(f"{x:.3f}" for x in means[-1]))
    row("Mean", "", *(f"{x:.3f}" for x in np.mean(means, 0)))


def ranking():
    for share, rows in (0, "clean training rows"), (0.05, "5% outliers among the training rows"):
        rank(f"AUC with {rows}: sets that chose the default", tuning_sets(), share)
        rank(f"AUC with {rows}: other sets", other_sets(), share)


def generated(kind, n, d, random):
    rows = random.normal(size=(n, d))
    if kind == "correlated":
        return rows @ random.normal(size=(d, d))
    return np.exp(rows / 2) if kind == "skewed" else rows


def alarm_rate(rows, n):
    return np.mean(ParzenOutlierDetector().fit(rows[:n]).predict(rows[n:]) < 0)


def false_alarms():
    features = (2, 4, 8, 16, 32, 64)
    title = "False alarms at contamination=0.05, over five draws"
    table(title, "Data", "Training rows", *(f"d = {d}" for d in features))
    for kind, n in itertools.product(("normal", "correlated", "skewed"), (200, 1000)):
        random = np.random.default_rng(n)
        rates = [
            np.mean([alarm_rate(generated(kind, n + 2000, d, random), n) for _ in range(5)])
            for d in features
        ]
        row(kind, n, *(f"{x:.1%}" for x in rates))
    table("On real data, over twenty splits", "Data", "Training rows", "False alarms")
    for name, (rows, _) in (tuning_sets() | other_sets()).items():
        n, random = min(MOST_ROWS, len(rows) * 2 // 3), np.random.default_rng(0)
        rates = [alarm_rate(random.permutation(rows)[: n + 2000], n) for _ in range(20)]
        row(name, f"{n} × {rows.shape[1]}", f"{np.mean(rates):.1%}")
