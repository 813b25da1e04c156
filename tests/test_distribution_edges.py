"""Slight peaks, numbered columns, repeatable draws, and `Parzen` under torch's tools."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from torch.autograd.functional import jacobian
from torch.testing import assert_close

import torchparzen as tp
from torchparzen._distribution import conditional


@pytest.mark.parametrize("seed", [4, 5, 6])
def test_peaks_between_the_creases_of_a_kernel_are_found(seed):
    random = np.random.default_rng(seed)
    rows, weights = 1.5 * random.normal(size=25), random.uniform(0.2, 1, 25)
    # Between two edges of windows the density is one parabola, with its top at their mean.
    peaks = []
    for low, high in itertools.pairwise(np.sort(np.r_[rows - 1, rows + 1])):
        inside = np.abs(rows - (low + high) / 2) < 1
        if inside.any() and low < (top := np.average(rows[inside], weights=weights[inside])) < high:
            peaks.append(top)
    found = tp.Parzen(rows, 1.0, kernel="epanechnikov", weights=weights, backend="torch").modes()
    apart = np.abs(found.numpy()[:, None] - peaks)
    assert apart.min(1).max() < 1e-6
    assert apart.min(0).max() < 5**-0.5 / 2  # within half a deviation, peaks may count as one


def test_columns_that_are_named_by_numbers():
    frame = pd.DataFrame({1: list("aab" * 2), 2: list("xyzzzz"), 2020: np.arange(6.0)})
    parzen = tp.Parzen(frame, 0.1)
    assert parzen.categories[1] == ("a", "b")
    assert parzen.category_probs(1).tolist() == pytest.approx([2 / 3, 1 / 3])
    assert parzen.marginal(2020).mean == parzen.marginal(2).mean == 2.5


def test_a_seeded_draw_does_not_depend_on_earlier_calls(monkeypatch):
    monkeypatch.setattr(conditional, "PART", 50)
    given = tp.Parzen(torch.randn(20, 2), 0.5).condition(0, torch.randn(7))
    before = given.sample((3,), generator=torch.Generator().manual_seed(1))
    given.cdf([0.0])
    assert torch.equal(given.sample((3,), generator=torch.Generator().manual_seed(1)), before)


def test_batched_gradients_through_a_conditional():
    def results(rows, values):
        given = tp.Parzen(rows, tp.select_bandwidth(rows, structure="full")).condition(0, values)
        return given.mean, given.variance, given.log_prob([0.2]), given.cdf([0.2])

    inputs = torch.randn(12, 2).double(), torch.randn(3).double()
    assert_close(jacobian(results, inputs, vectorize=True), jacobian(results, inputs))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("d", [2, 4])
def test_a_box_under_a_matrix_is_compiled_without_a_warning(d):
    window = tp.Bandwidth.from_covariance(torch.eye(d) + 0.3)

    def mass(rows):
        return tp.Parzen(rows, window).box_prob(-torch.ones(d), torch.ones(d))

    rows = torch.randn(10, d)
    assert_close(torch.compile(mass, backend="eager")(rows), mass(rows))


def test_a_plot_takes_one_level():
    ax = tp.plot.density(torch.randn(30, 2), 0.5, levels=0.9, ax=Figure().subplots())
    assert [text.get_text() for text in ax.get_legend().texts] == ["90%"]


def test_a_plot_takes_a_group_that_varies_by_float_noise():
    values = np.r_[[0.3, 0.1 + 0.2] * 5, np.linspace(-1, 1, 10)]
    ax = tp.plot.density(values, groups=["a"] * 10 + ["b"] * 10, ax=Figure().subplots())
    x, y = ax.lines[0].get_data()
    assert x[y.argmax()] == pytest.approx(0.3, abs=0.01)
    assert np.trapezoid(y, x) == pytest.approx(1, abs=0.01)


def test_sheather_jones_takes_a_spread_of_a_few_last_digits():
    offsets = 400 * torch.randn(300)
    found, expected = (tp.select_bandwidth(x + offsets, "sheather-jones") for x in (1.7e9, 0))
    assert found.scale.item() == pytest.approx(expected.scale.item(), rel=0.1)
