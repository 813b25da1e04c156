"""Entropy and mutual information of data that mislead a rule of thumb."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import torchparzen as tp

RANDOM = np.random.default_rng(0)
NORMAL, NOISE = RANDOM.normal(size=(2, 1000))
NORMAL_ENTROPY = stats.norm.entropy()


@pytest.mark.parametrize(
    ("rows", "expected", "within"),
    [
        (np.r_[NORMAL, 1e6], NORMAL_ENTROPY, 0.1),
        (NORMAL + 1000 * (NOISE > 0), NORMAL_ENTROPY + math.log(2), 0.1),
        (NORMAL / NOISE, stats.cauchy.entropy(), 0.2),
        (np.exp(NORMAL), stats.lognorm(1).entropy(), 0.2),
        (np.c_[np.r_[NORMAL[1:], 1e4], NOISE], 2 * NORMAL_ENTROPY, 0.1),
    ],
    ids=["an outlier", "far clusters", "cauchy", "lognormal", "an outlier in one column"],
)
def test_entropy_where_the_deviation_overstates_the_width(rows, expected, within):
    assert tp.entropy(rows).item() == pytest.approx(expected, abs=within)


def test_a_narrowed_entropy_has_exact_gradients_and_ignores_weightless_rows():
    rows = torch.tensor(np.r_[NORMAL[:39], 500.0], requires_grad=True)
    assert tp.entropy(rows) < -tp.loo_log_density(rows).mean() - 1
    assert torch.autograd.gradcheck(tp.entropy, (rows,))
    padded = torch.cat([rows, rows[:5] + 7])
    assert_close(tp.entropy(padded, weights=torch.arange(45) < 40), tp.entropy(rows))


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov", "student"])
def test_copies_of_every_row_change_no_information(kernel):
    def information_and_gradient(rows):
        a = torch.tensor(NORMAL[:100], requires_grad=True)
        b = np.sin(2 * NORMAL[:100]) + 0.3 * NOISE[:100]
        found = tp.mutual_information(a[rows], b[rows], kernel=kernel, backend="torch")
        return found, *torch.autograd.grad(found, a)

    once, thrice = (information_and_gradient(np.arange(n) % 100) for n in (100, 300))
    assert once[0] > 0.4
    assert_close(thrice, once)


@pytest.mark.parametrize("other", [np.ones(50), ["cat", "dog"] * 25], ids=["constant", "labels"])
def test_a_constant_has_no_information_under_a_rule(other):
    assert tp.mutual_information(np.ones(50), other, "scott").item() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("correlation", [0.95, 0.999, 0.99999])
def test_the_entropy_of_strongly_correlated_columns(correlation):
    a, noise = torch.randn(2, 1000)
    rows = torch.stack([a, correlation * a + (1 - correlation**2) ** 0.5 * noise], 1)
    exact = stats.multivariate_normal(cov=np.cov(rows.double().T)).entropy()
    assert tp.entropy(rows).item() == pytest.approx(exact, abs=0.1)


def test_a_tilted_entropy_has_its_gradient_in_a_batch():
    rows = torch.randn(2, 30, 2, dtype=torch.float64)
    rows[0, :, 1] = rows[0, :, 0] + 0.3 * rows[0, :, 1]
    alone = torch.stack([tp.entropy(problem) for problem in rows])
    assert_close(tp.entropy(rows), alone)
    assert_close(torch.vmap(tp.entropy)(rows), alone)
    assert torch.autograd.gradcheck(tp.entropy, rows.requires_grad_(), fast_mode=True)
