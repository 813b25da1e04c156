import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import datasets, neighbors
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from torchparzen.sklearn import KernelDensity, KNeighborsDensity, ParzenClassifier


def expected_failures(estimator):
    if isinstance(estimator, ParzenClassifier) and estimator.bandwidth == "learn":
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
    assert KernelDensity().get_params() == neighbors.KernelDensity().get_params() | {"device": None}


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
