"""A bandwidth that is "learn", or another one times a factor."""

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from torch.testing import assert_close

import torchparzen as tp

ROWS = torch.tensor(np.random.default_rng(0).normal(size=(30, 2)) @ [[1, 1], [0, 0.05]])


@pytest.fixture(scope="module")
def fit():
    return tp.learn_bandwidth(ROWS)


def test_learn_is_the_default_fit(fit):
    assert fit.bandwidth.is_matrix
    for call in [
        lambda bandwidth: tp.density(ROWS[:3], ROWS, bandwidth),
        lambda bandwidth: tp.entropy(ROWS, bandwidth),
        lambda bandwidth: tp.Parzen(ROWS, bandwidth).covariance_matrix,
        lambda bandwidth: dict(tp.nn.ParzenDensity(ROWS, bandwidth).state_dict()),
    ]:
        assert_close(call("learn"), call(fit))
    assert_close(tp.select_bandwidth(ROWS, "learn").covariance, fit.bandwidth.covariance)
    assert_close(tp.mutual_information(*ROWS.T, "learn"), tp.mutual_information(*ROWS.T))


def test_a_plot_learns_by_name():
    column, axes = ROWS[:, 0], Figure().subplots(1, 2)
    bandwidths = ("learn", tp.learn_bandwidth(column))
    drawn = [tp.plot.density(column, x, ax=ax) for x, ax in zip(bandwidths, axes, strict=True)]
    assert_close(*(ax.lines[0].get_xydata() for ax in drawn))


def test_learning_heeds_groups_and_structure():
    column, groups = ROWS[:, 0], torch.arange(30) % 2
    fit = tp.learn_bandwidth(column, groups=groups)
    assert_close(*(tp.loo_log_density(column, x, groups=groups) for x in ("learn", fit)))
    expected = tp.learn_bandwidth(ROWS, structure="scalar").bandwidth.scale
    assert_close(tp.nn.ParzenDensity(ROWS, "learn", structure="scalar").bandwidth.scale, expected)


def test_a_learned_bandwidth_is_a_constant(fit):
    rows = ROWS.clone().requires_grad_()
    assert_close(*(torch.autograd.grad(tp.entropy(rows, x), rows) for x in ("learn", fit)))
    with pytest.raises(ValueError, match="learn_bandwidth outside"):
        torch.vmap(lambda rows: tp.entropy(rows, "learn"))(ROWS[None])


def test_each_episode_learns_from_its_own_labels():
    labels = torch.stack([ROWS[:, 0] > 0, ROWS[:, 0].abs() > 0.5]).long() * torch.tensor([[1], [2]])
    found = tp.classify(ROWS[:3], ROWS, labels, "learn")
    fit = tp.learn_bandwidth(ROWS, labels=labels[1])
    assert_close(found[1, :, ::2], tp.classify(ROWS[:3], ROWS, labels[1], fit))


@pytest.mark.parametrize("half", [0.5, np.float32(0.5), torch.tensor(0.5), np.full(2, 0.5)])
def test_a_factor_scales_every_length(fit, half):
    for scaled in (fit * half, half * fit, half * fit.bandwidth, fit.bandwidth / (1 / half)):
        assert isinstance(scaled, tp.Bandwidth)
        assert_close(scaled.covariance, fit.bandwidth.covariance / 4)


def test_a_factor_has_a_gradient_and_one_number_widens_nothing():
    factor, rows = torch.tensor(2.0, dtype=torch.float64, requires_grad=True), ROWS.float()
    found = tp.entropy(rows, tp.Bandwidth(scale=[0.2, 0.3]) * factor)
    expected = tp.entropy(rows, torch.tensor([0.2, 0.3]) * factor)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x, factor) for x in (found, expected)), rtol=1e-5, atol=0)


def test_a_scaled_bandwidth_keeps_its_labels():
    frame = pd.DataFrame(ROWS.numpy(), columns=["a", "b"])
    factors = 1 + frame.a.abs()
    bandwidth = tp.Bandwidth(scale={"b": 0.3, "a": 0.2}, per_sample=factors[::-1])
    plain = tp.Bandwidth(scale=[0.4, 0.9], per_sample=factors.to_numpy())
    for scaled in (bandwidth * {"a": 2, "b": 3}, pd.Series({"a": 4, "b": 6}) * bandwidth / 2):
        assert_close(tp.loo_log_density(frame, scaled), tp.loo_log_density(ROWS, plain))


def test_bad_factors(fit):
    for factor in (0, -1, float("nan"), [1, 2, 3], {"a": 1, "b": 2}):
        with pytest.raises(ValueError, match="factor"):
            fit * factor
    for factor in (fit, "2", None):
        with pytest.raises(TypeError, match="cannot be scaled"):
            fit * factor
