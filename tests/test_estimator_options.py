"""What the estimators share: the functions' options, and `partial_fit`."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import torchparzen as tp
from torchparzen.sklearn import KernelDensity, ParzenClassifier, ParzenOutlierDetector

RANDOM = np.random.default_rng(0)
ROWS, WEIGHTS, CLASSES = RANDOM.random((40, 2)), RANDOM.random(40), np.repeat(list("zyxw"), 10)
FRAME = pd.DataFrame({"size": ROWS[:, 0], "kind": np.repeat(list("dcbaa"), 8)})


def outcome(estimator, rows):
    for method in "predict_proba", "decision_function", "score_samples":
        if hasattr(estimator, method):
            return getattr(estimator, method)(rows)


def test_bounds_and_periods_mean_what_they_do_in_the_functions():
    options, frame = (
        {"bounds": {"a": (0, 1), "b": (0, 1)}, "periodic": {"b": True}},
        pd.DataFrame(ROWS, columns=["a", "b"]),
    )
    expected = tp.log_density(frame, frame, 0.3, **options)
    assert_allclose(
        KernelDensity(bandwidth=0.3, **options).fit(frame).score_samples(frame), expected
    )
    module = tp.nn.ParzenClassifier(frame, CLASSES, 0.3, **options)
    classifier = ParzenClassifier(0.3, **options).fit(frame, CLASSES)
    assert_allclose(classifier.predict_log_proba(frame), module(frame).detach())


def test_structure_and_adaptive():
    options = {"structure": "full", "adaptive": True}
    found = KernelDensity(bandwidth="learn", **options).fit(ROWS).score_samples(ROWS)
    assert_allclose(found, tp.log_density(ROWS, ROWS, tp.learn_bandwidth(ROWS, **options)))
    found = KernelDensity(bandwidth="scott", structure="covariance").fit(ROWS).score_samples(ROWS)
    rule = tp.select_bandwidth(ROWS, structure="covariance")
    assert_allclose(found, tp.log_density(ROWS, ROWS, rule))
    classifier = ParzenClassifier(adaptive=True).fit(ROWS, np.arange(40) % 2)
    assert all(x.bandwidth.per_sample is not None for x in classifier.classifier_.densities)
    with pytest.raises(ValueError, match="shared=True"):
        classifier.set_params(shared=True).fit(ROWS, CLASSES)


@pytest.mark.parametrize(
    "estimator",
    [KernelDensity(bandwidth="scott"), ParzenClassifier("scott"), ParzenOutlierDetector()],
    ids=str,
)
@settings(max_examples=4, deadline=None, derandomize=True)
@given(cuts=st.sets(st.integers(3, 39), min_size=1, max_size=4), starts_with_fit=st.booleans())
def test_batches_equal_one_fit(estimator, cuts, starts_with_fit):
    """Later batches bring categories and classes that sort before the earlier ones."""
    parts, whole = clone(estimator), clone(estimator).fit(FRAME, CLASSES, sample_weight=WEIGHTS)
    for k, rows in enumerate(np.split(np.arange(40), sorted(cuts))):
        add = parts.fit if starts_with_fit and k == 0 else parts.partial_fit
        add(FRAME.iloc[rows], CLASSES[rows], sample_weight=WEIGHTS[rows])
        parts = pickle.loads(pickle.dumps(parts))
    assert_array_equal(outcome(parts, FRAME), outcome(whole, FRAME))
    assert_array_equal(parts.bandwidth_, whole.bandwidth_)


def test_many_batches_cost_one_fit(monkeypatch):
    sizes, fit = [], KernelDensity._fit
    monkeypatch.setattr(
        KernelDensity, "_fit", lambda x, y: (sizes.append(len(y.values)), fit(x, y))
    )
    estimator, buffer = KernelDensity(bandwidth="scott"), np.empty((1, 2))
    for buffer[0] in ROWS:
        estimator.partial_fit(buffer)
    assert (estimator.n_features_in_, sizes) == (2, [])
    estimator.set_params(bandwidth=5.0)  # as after `fit`, this changes no result
    assert_allclose(estimator.bandwidth_, tp.select_bandwidth(ROWS).scale)
    assert_allclose(estimator.score_samples(ROWS), tp.log_density(ROWS, ROWS))
    assert (estimator.bandwidth, sizes) == (5.0, [40])


def test_a_refused_call_loses_nothing():
    options = {"bandwidth": 0.3, "bounds": {"size": (0, 1)}}
    estimator = ParzenClassifier(**options).partial_fit(FRAME[:20], CLASSES[:20])
    for rows, labels, groups, message in [
        (FRAME.assign(size=2.0), CLASSES, None, "bounds"),
        (FRAME.assign(size=np.nan), CLASSES, None, "NaN"),
        (FRAME.assign(kind=1.0), CLASSES, None, "must agree"),
        (FRAME.assign(more=1.0), CLASSES, None, "feature names"),
        (FRAME, np.arange(40) % 2, None, "earlier rows had text"),
        (FRAME, CLASSES, CLASSES, "For groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator.partial_fit(rows, labels, groups=groups)
    with pytest.raises(ValueError, match="bounds"):
        estimator.fit(FRAME.assign(size=2.0), CLASSES)
    estimator.partial_fit(FRAME[20:], CLASSES[20:]).partial_fit(FRAME, CLASSES, None, np.zeros(40))
    whole = ParzenClassifier(**options).fit(FRAME, CLASSES)
    assert_allclose(estimator.predict_proba(FRAME), whole.predict_proba(FRAME))


def test_declared_classes_have_columns_before_they_have_rows():
    estimator = ParzenClassifier(0.3, priors={"w": 1, "x": 1, "y": 1, "z": 3})
    estimator.partial_fit(ROWS[:10], CLASSES[:10], classes=list("wxyz"))
    estimator.partial_fit(ROWS[10:20], CLASSES[10:20])
    plain = ParzenClassifier(0.3, priors=[1, 3]).fit(ROWS[:20], CLASSES[:20])
    assert estimator.classes_.tolist() == list("wxyz")
    assert_allclose(estimator.predict_proba(ROWS), np.c_[0 * ROWS, plain.predict_proba(ROWS)])
    assert_array_equal(estimator.predict(ROWS), plain.predict(ROWS))
    assert estimator.set_params(priors=None).fit(ROWS[:20], CLASSES[:20]).classes_.tolist() == [
        "y",
        "z",
    ]


def test_batches_are_matched_by_column_and_drawn_as_frames():
    numbered = FRAME.set_axis([0, 1], axis=1)
    estimator = KernelDensity(bandwidth=1.0).fit(numbered[:20]).partial_fit(numbered[20:][[1, 0]])
    assert_allclose(estimator.score_samples(numbered), tp.log_density(FRAME, FRAME, 1.0))
    frame = pl.from_pandas(FRAME)
    draws = KernelDensity().partial_fit(frame[:9]).partial_fit(frame[9:]).sample(99, random_state=0)
    assert (draws.schema, set(draws["kind"])) == (frame.schema, set("abcd"))
