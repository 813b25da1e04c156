import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import datasets, neighbors
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV, PredefinedSplit, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import torchparzen as tp
from torchparzen.sklearn import (
    KernelDensity,
    KNeighborsDensity,
    ParzenClassifier,
    ParzenOutlierDetector,
    ParzenRegressor,
)


def expected_failures(estimator):
    if not isinstance(estimator, KernelDensity) and getattr(estimator, "bandwidth", 0) == "learn":
        reason = (
            "weights are relative, not counts: they choose another bandwidth than repeated rows do"
        )
        return {"check_sample_weight_equivalence_on_dense_data": reason}
    return {}


@parametrize_with_checks(
    [
        KernelDensity(),
        KernelDensity(bandwidth="learn"),
        KNeighborsDensity(),
        ParzenClassifier(),
        ParzenClassifier(1.0),
        ParzenOutlierDetector(),
        ParzenRegressor(),
        ParzenRegressor(1.0),
    ],
    expected_failed_checks=expected_failures,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "kernel", ["gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine"]
)
def test_changing_the_import_keeps_the_results(kernel):
    rng = np.random.default_rng(0)
    rows, queries, weights = rng.normal(size=(80, 3)), rng.normal(size=(20, 3)) / 2, rng.random(80)
    options = {"kernel": kernel, "bandwidth": 1.5, "algorithm": "ball_tree", "leaf_size": 100}
    ours, theirs = (
        kind(**options).fit(rows, sample_weight=weights)
        for kind in (KernelDensity, neighbors.KernelDensity)
    )
    assert_allclose(ours.score_samples(queries), theirs.score_samples(queries), atol=1e-9)
    assert ours.score(queries) == pytest.approx(theirs.score(queries))
    assert ours.bandwidth_ == theirs.bandwidth_
    added = dict.fromkeys(["structure", "adaptive", "bounds", "categorical", "device"])
    added |= {"periodic": False, "bandwidth": None}  # which is 1.0 along numbers
    assert KernelDensity().get_params() == neighbors.KernelDensity().get_params() | added


def test_sampling_and_refusals():
    estimator = KernelDensity(bandwidth=[0.1, 2.0]).fit([[0, 0]])
    draws = estimator.sample(20_000, random_state=1)
    assert np.array_equal(draws, estimator.sample(20_000, random_state=1))
    assert_allclose(draws.std(0), [0.1, 2], rtol=0.02)
    with pytest.raises(ValueError, match="manhattan"):
        KernelDensity(metric="manhattan").fit([[0]])


@pytest.mark.parametrize(
    ("name", "least"), [("iris", 0.95), ("wine", 0.97), ("breast_cancer", 0.95), ("digits", 0.975)]
)
def test_accuracy_on_raw_columns(name, least):
    rows, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    assert cross_val_score(ParzenClassifier(), rows, labels, cv=folds).mean() >= least


def test_pipelines_searches_frames_and_pickle():
    iris = datasets.load_iris(as_frame=True)
    names = iris.target_names[iris.target]
    pipeline = make_pipeline(StandardScaler(), PCA(3), ParzenClassifier()).fit(iris.data, names)
    assert (pickle.loads(pickle.dumps(pipeline)).predict(iris.data) == names).mean() > 0.95

    grid = {"bandwidth": [0.03, 0.3, 3]}
    ours, theirs = (
        GridSearchCV(kind(), grid, n_jobs=2).fit(iris.data)
        for kind in (KernelDensity, neighbors.KernelDensity)
    )
    assert ours.best_params_ == theirs.best_params_
    with pytest.raises(ValueError, match="feature names"):
        ours.best_estimator_.score_samples(iris.data.iloc[:, ::-1])


@pytest.mark.parametrize("rule", ["scott", "silverman"])
def test_a_rule_follows_each_features_scale(rule):
    rows = datasets.load_wine().data
    train, test = rows[::2], rows[1::2]
    size = len(train) * (1 if rule == "scott" else 15 / 4)
    lengths = train.std(0, ddof=1) * size ** (-1 / 17)
    estimator = KernelDensity(bandwidth=rule).fit(train)
    assert_allclose(estimator.bandwidth_, lengths)
    expected = neighbors.KernelDensity(leaf_size=100).fit(train / lengths).score(test / lengths)
    assert estimator.score(test) == pytest.approx(expected - len(test) * np.log(lengths).sum())
    assert estimator.score(test) / len(test) > -20.3
    assert isinstance(estimator.fit(train[:, :1]).bandwidth_, float)


def test_learning_is_the_default_of_learn_bandwidth():
    rows = np.random.default_rng(0).lognormal(size=(200, 2)) @ [[1, 1], [0, 0.1]]
    bandwidth = tp.learn_bandwidth(rows).bandwidth
    assert bandwidth.is_matrix
    assert bandwidth.per_sample is not None
    estimator = pickle.loads(pickle.dumps(KernelDensity(bandwidth="learn").fit(rows)))
    assert_allclose(estimator.score_samples(rows), tp.log_density(rows, rows, bandwidth))
    assert_allclose(estimator.bandwidth_, bandwidth.scale)
    assert estimator.sample(3).shape == (3, 2)


@pytest.mark.parametrize(
    "estimator",
    [KernelDensity(bandwidth="scott"), KNeighborsDensity(), ParzenClassifier()],
    ids=str,
)
def test_masked_rows_are_refused(estimator):
    masked, labels = np.ma.masked_equal([[4.0], [6], [-1], [9]], -1), [0, 0, 1, 1]
    rows, weights = np.ma.masked_invalid(masked.data), np.ma.masked_equal([1, 1, 2, 1], 2)
    estimator.fit(rows, labels)  # nothing is masked
    calls = [
        lambda: estimator.score(masked, labels),
        lambda: estimator.score(rows, labels, sample_weight=weights),
        lambda: estimator.fit(masked, labels),
        lambda: estimator.fit(list(masked), labels),
    ]
    if not isinstance(estimator, KNeighborsDensity):
        calls.append(lambda: estimator.fit(rows, labels, sample_weight=weights))
    if isinstance(estimator, ParzenClassifier):
        calls += [lambda: estimator.fit(rows, weights), lambda: estimator.score(rows, weights)]
    for call in calls:
        with pytest.raises(ValueError, match="masked in row 2"):
            call()


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_rows_of_no_weight_change_nothing_in_a_search(kernel):
    rng = np.random.default_rng(0)
    rows = np.r_[rng.random((60, 1)), 50 + 50 * rng.random((30, 1))]
    weights, folds = np.r_[1 + rng.random(60), np.zeros(30)], np.r_[np.arange(80) % 3, [3] * 10]

    def search(n):
        grid, splits = {"bandwidth": [0.2, 0.5, 5]}, PredefinedSplit(folds[:n])
        return GridSearchCV(KernelDensity(kernel=kernel), grid, cv=splits, error_score="raise").fit(
            rows[:n], sample_weight=weights[:n]
        )

    padded, plain = search(90), search(60)
    assert padded.best_params_ == plain.best_params_
    assert 4 * padded.best_score_ == pytest.approx(3 * plain.best_score_)  # a fold has no weight
    assert plain.best_estimator_.score(rows[:2], sample_weight=[2, 1]) == pytest.approx(
        plain.score(rows[[0, 0, 1]])
    )


def test_groups_of_any_type_reach_the_classifier():
    rng = np.random.default_rng(0)
    rows, labels, groups = rng.normal(size=(40, 2)), np.arange(40) % 2, np.arange(40) // 10
    estimator = ParzenClassifier(shared=True).fit(rows, labels, groups=groups.astype(str))
    fit = tp.learn_bandwidth(rows, labels=labels, groups=groups)
    assert_allclose(estimator.bandwidth_, fit.bandwidth.scale.expand(2, 2))
