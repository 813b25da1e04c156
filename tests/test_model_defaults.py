"""What the modules and the estimators give where a user has not thought to ask."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn import neighbors
from sklearn.base import clone
from torch.nn.utils import prune
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle
from torchparzen.sklearn import (
    KernelDensity,
    ParzenClassifier,
    ParzenOutlierDetector,
    ParzenRegressor,
)


def test_the_default_density_keeps_the_shares_of_categories():
    frame = pd.DataFrame({"kind": ["common"] * 900 + ["rare"] * 100})
    found = np.exp(KernelDensity().fit(frame).score_samples(frame[899:901]))
    assert found.round(2).tolist() == [0.9, 0.1]  # a length of 1 would give 0.6 and 0.4


def test_the_default_density_of_numbers_is_that_of_scikit_learn():
    rows = np.random.default_rng(0).normal(size=(30, 2))
    ours, theirs = KernelDensity().fit(rows), neighbors.KernelDensity().fit(rows)
    assert_allclose(ours.score_samples(rows), theirs.score_samples(rows))
    assert ours.bandwidth_ == theirs.bandwidth_
    mixed = pd.DataFrame({"a": rows[:, 0], "kind": rows[:, 1] > 0, "b": rows[:, 1]})
    of_rule = tp.select_bandwidth(mixed).scale[1]
    assert_allclose(KernelDensity().fit(mixed).bandwidth_, [1, of_rule, 1])


@pytest.mark.parametrize(
    ("estimator", "method"),
    [
        (KernelDensity(bandwidth="learn"), "score_samples"),
        (ParzenClassifier(), "predict_proba"),
        (ParzenOutlierDetector(), "decision_function"),
        (ParzenRegressor(), "predict"),
    ],
    ids=str,
)
def test_weights_are_relative_and_zero_removes_a_row(estimator, method):
    random = np.random.default_rng(0)
    rows, weights = random.normal(size=(50, 2)), random.integers(4, size=50)
    labels, kept = 1 * (rows[:, 0] + random.normal(size=50) > 0), weights > 0
    padded = clone(estimator).fit(rows, labels, sample_weight=weights)
    scaled = clone(estimator).fit(rows[kept], labels[kept], sample_weight=weights[kept] / 1000)
    assert_allclose(*(getattr(x, method)(rows) for x in (padded, scaled)), atol=1e-6)


def test_every_method_of_a_pruned_module_sees_the_latest_step():
    module = tp.nn.ParzenDensity(torch.randn(20, 2), [0.5, 0.5], learn_samples=True)
    for name in ("samples", "raw_bandwidth"):
        prune.l1_unstructured(module, name, 1)
    optimiser, x = torch.optim.SGD(module.parameters(), lr=0.1), torch.randn(3, 2)

    def present():
        scale = 0.5 * (module.raw_bandwidth_orig * module.raw_bandwidth_mask).exp()
        return module.samples_orig * module.samples_mask, scale

    for ask, expect in [
        (lambda: module.bandwidth.scale, lambda _, scale: scale),
        (
            lambda: module.distribution().log_prob(x),
            lambda samples, scale: oracle.log_density(x, samples, scale=scale),
        ),
        (
            module.loo_log_density,
            lambda rows, scale: oracle.log_density(
                rows, rows, scale=scale, groups=torch.arange(20)
            ),
        ),
    ]:
        optimiser.zero_grad()
        (-module.loo_log_density().mean()).backward()
        optimiser.step()
        assert_close(ask(), expect(*present()))


@pytest.mark.parametrize("job", ["density", "bounded", "targets", "labels", "each class"])
def test_timestamps_in_float32_learn_what_float64_does(job):
    offsets = torch.randn(300, dtype=torch.float64)
    times, y = (1.7e9 + 1e3 * offsets).float(), offsets.sin().float() + 0.2 * torch.randn(300)
    keywords = {"bounded": {"bounds": (0, None)}, "targets": {"targets": y}}
    keywords["labels"] = {"labels": y > 0}

    def length(rows):
        if job == "each class":
            return tp.nn.ParzenClassifier(rows, y > 0, shared=False).densities[0].bandwidth.scale
        return tp.learn_bandwidth(rows, **keywords.get(job, {})).bandwidth.scale

    assert length(times).item() == pytest.approx(length(times.double()).item(), rel=0.02)
