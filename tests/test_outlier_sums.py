"""The detector scores its training rows without visiting every pair."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import torchparzen as tp
from torchparzen._estimate.estimate import Estimate
from torchparzen.sklearn import ParzenOutlierDetector, _group_sums

N, H = 400, 0.5
RANDOM = np.random.default_rng(0)
SIZES, KINDS, WEIGHTS = RANDOM.normal(size=N), RANDOM.integers(3, size=N), RANDOM.random(N)
FACTORS = 0.5 + RANDOM.random(N)


def by_formula(sizes, kinds, weights, groups, factors=1.0):
    widths = H * factors
    logs = -((sizes[:, None] - sizes) ** 2) / (2 * widths**2) - np.log(widths * (2 * np.pi) ** 0.5)
    nats = 1 / (2 * H**2)
    logs = logs - nats * (kinds[:, None] != kinds) - np.log1p(2 * np.exp(-nats))
    seen = weights * (groups[:, None] != groups)
    return logsumexp(logs, 1, seen / seen.sum(1, keepdims=True))


def spy_on(method):
    return mock.patch.object(Estimate, method, autospec=True, side_effect=getattr(Estimate, method))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "groups",
    [np.arange(N) // 3, np.arange(N) % 10, np.arange(N).clip(250), np.arange(N) < 9],
    ids=["small", "ten", "one large", "two"],
)
def test_groups_are_scored_by_halves(groups, weighted, monkeypatch):
    monkeypatch.setattr(_group_sums, "FEW_PAIRS", 1000)
    weights = WEIGHTS * (np.arange(N) % 7 > 0) if weighted else np.ones(N)
    bandwidth = tp.Bandwidth(scale=[H, H], per_sample=torch.tensor(FACTORS))
    detector = ParzenOutlierDetector(bandwidth=bandwidth, categorical=[1])
    with spy_on("outside") as within, spy_on("leave_out_at") as every_pair:
        detector.fit(
            np.c_[SIZES, KINDS], sample_weight=weights if weighted else None, groups=groups
        )
    expected = by_formula(SIZES, KINDS, weights, groups, FACTORS)
    assert_allclose(detector.training_scores_[weights > 0], expected[weights > 0], rtol=1e-9)
    pairs = sum(call.args[0].data.count * len(call.args[1]) for call in within.call_args_list)
    assert pairs < N**2 / 8 and not every_pair.called


def test_copies_are_scored_by_halves(monkeypatch):
    monkeypatch.setattr(_group_sums, "FEW_PAIRS", 1000)
    picks = np.random.default_rng(1).integers(N, size=N)
    with spy_on("leave_out_at") as every_pair:
        detector = ParzenOutlierDetector(bandwidth=H, categorical=[1])
        detector.fit(np.c_[SIZES, KINDS][picks])
    expected = by_formula(SIZES[picks], KINDS[picks], np.ones(N), picks)
    assert_allclose(detector.training_scores_, expected, rtol=1e-9)
    assert not [x for x in every_pair.call_args_list if x.args[0].data.categorical]


def test_only_a_row_with_a_category_of_its_own_visits_every_sample():
    kinds = np.r_[2, KINDS[1:] % 2]
    frame = pd.DataFrame({"size": SIZES, "kind": kinds.astype(str)})
    with spy_on("leave_out") as linear, spy_on("leave_out_at") as every_pair:
        detector = ParzenOutlierDetector(bandwidth=H).fit(frame)
    expected = by_formula(SIZES, kinds, np.ones(N), np.arange(N))
    assert_allclose(detector.training_scores_[1:], expected[1:], rtol=1e-9)
    assert detector.predict(frame[:1]) == -1
    assert any(call.args[0].data.categorical for call in linear.call_args_list)
    assert [len(x.args[1]) for x in every_pair.call_args_list if x.args[0].data.categorical] == [1]


@pytest.mark.parametrize(
    "options",
    [{"metric": "haversine"}, {"bounds": (0, 1), "periodic": [True, False]}, {"structure": "full"}],
    ids=str,
)
def test_halves_give_what_every_pair_does(options, monkeypatch):
    rows, groups = np.random.default_rng(1).random((N, 2)), np.arange(N) // 4
    detector = ParzenOutlierDetector(bandwidth="scott", **options)
    expected = detector.fit(rows, groups=groups).training_scores_
    monkeypatch.setattr(_group_sums, "FEW_PAIRS", 5000)
    with spy_on("outside") as within:
        assert_allclose(detector.fit(rows, groups=groups).training_scores_, expected, atol=1e-9)
    assert within.call_count > 1
