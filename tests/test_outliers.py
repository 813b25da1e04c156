"""The outlier detector: its scores, its threshold, and the rows that could mislead either."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import torchparzen as tp
from tests import oracle
from torchparzen.sklearn import ParzenOutlierDetector


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def flagged(detector, rows):
    return np.mean(detector.predict(rows) < 0)


def table(n, seed=0):
    """A kind that moves the size, and a colour that tells nothing."""
    random = np.random.default_rng(seed)
    kind = random.integers(3, size=n)
    columns = {"size": random.normal(8 * kind), "kind": np.array(list("abc"))[kind]}
    return pd.DataFrame(columns | {"colour": random.choice(["red", "blue"], n)})


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(4, 30), st.integers(1, 4), st.booleans(), st.integers(0, 99))
def test_training_rows_are_left_out_and_new_rows_are_not(n, d, grouped, seed):
    rows, new = normal(n, d, seed=seed), normal(5, d, seed=seed + 100)
    weights, groups = np.exp(normal(n, seed=seed)), np.arange(n) // (1 + grouped)
    detector = ParzenOutlierDetector(0.2, bandwidth=0.7)
    detector.fit(rows, sample_weight=weights, groups=groups if grouped else None)
    x, samples = torch.tensor(new), torch.tensor(rows)
    options = {"scale": torch.tensor([0.7] * d, dtype=float), "weights": torch.tensor(weights)}
    own = oracle.log_density(samples, samples, groups=torch.tensor(groups), **options).numpy()
    expected = np.r_[oracle.log_density(x, samples, **options), own[::-1]]
    assert_allclose(detector.score_samples(np.r_[new, rows[::-1]]), expected, rtol=1e-9)
    assert_allclose(detector.training_scores_, own, rtol=1e-9)
    share = weights[detector.predict(rows) < 0].sum() / weights.sum()
    assert abs(share - 0.2) <= weights.max() / weights.sum() / 2


@pytest.mark.parametrize("d", [2, 64])
def test_false_alarms(d):
    rows = normal(2400, d) @ normal(d, d, seed=1)
    detector = ParzenOutlierDetector()
    assert (detector.fit_predict(rows[:400]) < 0).sum() == 20
    assert 0.03 <= flagged(detector, rows[400:]) <= 0.07


def test_a_matrix_does_not_flatter_the_rows_it_was_chosen_on():
    rows = normal(1200, 40) @ normal(40, 40, seed=1)
    detector = ParzenOutlierDetector(bandwidth="scott", structure="covariance").fit(rows[:200])
    given = ParzenOutlierDetector(bandwidth=detector.density_.bandwidth).fit(rows[:200])
    assert flagged(detector, rows[200:]) < 0.07 < 0.14 < flagged(given, rows[200:])
    assert flagged(detector, rows[:200]) == 0.05


def test_ranking_with_a_class_held_out():
    rows, labels = datasets.load_wine(return_X_y=True)
    train, test, is_clean = rows[::2][labels[::2] != 1], rows[1::2], labels[1::2] != 1
    ours, theirs = (
        roc_auc_score(is_clean, x.fit(train).score_samples(test))
        for x in (ParzenOutlierDetector(), IsolationForest(n_estimators=30, random_state=0))
    )
    assert ours > max(theirs, 0.9)


def test_copies_do_not_vouch_for_each_other():
    rows, new = normal(300, 8), normal(2000, 8, seed=1)
    stuck = np.r_[rows, np.full((6, 8), 5.0)]
    assert (ParzenOutlierDetector().fit_predict(stuck)[300:] < 0).all()
    for picks in np.arange(900) % 300, np.random.default_rng(0).integers(300, size=600):
        detector = ParzenOutlierDetector().fit(rows[picks])
        assert 0.03 <= flagged(detector, new) <= 0.07
        assert flagged(detector, rows[picks]) == pytest.approx(0.05, abs=0.01)


def test_a_very_common_row_is_no_outlier():
    rows = np.r_[np.zeros((100, 2)), 10 + normal(200, 2)]
    assert (ParzenOutlierDetector().fit_predict(rows)[:100] > 0).all()
    same = ParzenOutlierDetector(bandwidth=1.0).fit(rows[:100])
    assert same.predict([[0, 0], [1, 0]]).tolist() == [1, -1]


def test_the_counts_of_a_table_are_evidence():
    random = np.random.default_rng(0)
    rows = random.geometric(0.6, size=(3600, 4)).clip(max=4)
    detector = ParzenOutlierDetector(categorical=True).fit(rows[:600])
    assert 0.03 <= flagged(detector, rows[600:]) <= 0.07
    assert (np.diff(detector.score_samples([[k, 1, 1, 1] for k in (1, 2, 3)])) < 0).all()


def test_rows_in_series_are_scored_from_other_stretches():
    rows = lfilter([1], [1, -0.9], normal(4600, 6), axis=0)
    assert flagged(ParzenOutlierDetector().fit(rows[:600]), rows[600:]) < 0.1


@pytest.mark.parametrize("declared", [False, True])
def test_new_categories_and_combinations(declared):
    train = table(300)
    new = pd.DataFrame({"size": 0.0, "kind": list("aacz"), "colour": ["red", "pink", "red", "red"]})
    if declared:
        train["colour"] = pd.Categorical(train["colour"], ["blue", "pink", "red"])
    detector = pickle.loads(pickle.dumps(ParzenOutlierDetector().fit(train)))
    assert detector.predict(new).tolist() == [1, -1, -1, -1]
    assert detector.score_samples(new).min() > -100
    train = pd.concat([train.astype({"colour": str}), new[1:2]])
    assert detector.fit_predict(train)[-1] == -1


def test_identifiers_raise_no_alarms():
    rows = table(300).assign(name=[f"n{k}" for k in range(300)])
    plain = ParzenOutlierDetector().fit(rows[:200].drop(columns="name"))
    expected = plain.decision_function(rows.drop(columns="name"))
    found = ParzenOutlierDetector().fit(rows[:200]).decision_function(rows)
    assert_allclose(found, expected, atol=0.05)


def test_a_change_in_a_constant_column_shows_beside_large_units():
    rows = np.c_[1e7 * normal(100), np.zeros(100)]
    new = [[0, 0], [0, 1], [rows[0, 0], 1]]
    assert ParzenOutlierDetector().fit(rows).predict(new).tolist() == [1, -1, -1]


def test_rows_of_no_weight_change_nothing():
    rows, new = normal(60, 2), normal(9, 2, seed=1)
    plain = ParzenOutlierDetector().fit(rows[:50])
    padded = ParzenOutlierDetector().fit(rows, sample_weight=np.arange(60) < 50)
    assert padded.offset_ == pytest.approx(plain.offset_)
    assert_allclose(padded.training_scores_, plain.score_samples(rows))
    assert_allclose(padded.score_samples(new), plain.score_samples(new))


def test_no_density_is_finite_and_flagged():
    rows = np.random.default_rng(0).random((40, 1))
    detector = ParzenOutlierDetector(bounds=(0, 1)).fit(rows)
    assert np.isfinite(detector.decision_function([[1.01], [1e300]])).all()
    assert detector.predict([[1.01], [1e300]]).tolist() == [-1, -1]
    with pytest.warns(UserWarning, match="no other row in their window"):
        detector = ParzenOutlierDetector(bandwidth=1e-9, kernel="tophat").fit(rows)
    assert flagged(detector, rows) == 1


def test_places_and_angles_wrap():
    rows = normal(100, 2) / 10
    rows[:, 1] = (rows[:, 1] + math.tau) % math.tau - math.pi
    for options in (
        {"metric": "haversine"},
        {"bounds": (-math.pi, math.pi), "periodic": [False, True]},
    ):
        detector = ParzenOutlierDetector(**options)
        assert (detector.fit_predict(rows) < 0).sum() == 5
        assert detector.predict([[0, math.pi], [0, 0]]).tolist() == [1, -1]


def test_only_continuous_lengths_are_widened():
    rows = table(90)
    learned = tp.learn_bandwidth(rows, structure="diagonal").bandwidth.scale.numpy()
    assert_allclose(ParzenOutlierDetector(widening=3).fit(rows).bandwidth_, learned * [3, 1, 1])


def test_pipelines_and_searches():
    rows = normal(100, 12)
    pipeline = make_pipeline(PCA(10, svd_solver="full"), ParzenOutlierDetector(bandwidth=0.5))
    found = pipeline.fit_predict(rows)
    assert_array_equal(pipeline.predict(rows), found)
    assert_array_equal(pipeline.predict(rows.astype(np.float32)), found)

    rows, labels = rows[:, :2].copy(), np.where(np.arange(100) % 10, 1, -1)
    rows[labels < 0] = 20 + normal(10, 2)
    grid = {"bandwidth": [0.05, 3.0]}
    search = GridSearchCV(ParzenOutlierDetector(), grid, scoring="roc_auc", cv=2).fit(rows, labels)
    assert search.best_score_ == 1
    assert np.isfinite(GridSearchCV(ParzenOutlierDetector(), grid, cv=2).fit(rows).best_score_)


@pytest.mark.parametrize(
    "options",
    [{"contamination": x} for x in ("auto", 0, 0.6, math.nan)]
    + [{"widening": 0}, {"adaptive": True, "bandwidth": 1.0}, {"structure": "round"}],
    ids=str,
)
def test_bad_parameters_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ParzenOutlierDetector(**options).fit(normal(5, 1))
