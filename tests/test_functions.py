"""Conventions of the functions: mass, shapes, weights, rules and information."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


@pytest.mark.parametrize("kernel", oracle.KERNELS)
@pytest.mark.parametrize("d", [1, 2])
def test_unit_mass_and_equal_smoothing_by_a_rule(kernel, d):
    samples = normal(6, d)
    bandwidth = tp.select_bandwidth(samples, kernel=kernel)
    axis = torch.linspace(-14, 14, 40_001 if d == 1 else 901, dtype=torch.float64)
    grid = torch.cartesian_prod(*[axis] * d).view(-1, d)
    mass = (
        tp.density(grid, samples, bandwidth, kernel=kernel, backend="torch") * axis.diff()[0] ** d
    )
    assert mass.sum().item() == pytest.approx(1, abs=0.01)
    added = mass @ (grid - samples.mean(0)).square() / mass.sum() - samples.var(0, correction=0)
    assert_close(added, tp.select_bandwidth(samples).scale.square(), rtol=0.03, atol=0)


@pytest.mark.parametrize("kernel", oracle.KERNELS)
def test_the_peak_in_many_dimensions(kernel):
    for d in (3, 4, 7, 50, 1000):
        found = tp.log_density(np.zeros(d), np.zeros((1, d)), 1, kernel=kernel).item()
        assert found == pytest.approx(oracle.log_peak(kernel, d), abs=1e-8)


@pytest.mark.parametrize(
    ("queries", "samples", "result"),
    [
        ((5, 2), (7, 2), (5,)),
        ((2,), (7, 2), ()),
        ((3, 4, 5, 2), (7, 2), (3, 4, 5)),
        ((5, 2), (3, 7, 2), (3, 5)),
        ((4, 1, 5, 2), (3, 7, 2), (4, 3, 5)),
        ((2,), (3, 7, 2), (3,)),
        ((), (7,), ()),
        ((5, 1), (7,), (5, 1)),
        ((0, 2), (7, 2), (0,)),
        ((0,), (7,), (0,)),
        ((5, 2), (0, 7, 2), (0, 5)),
    ],
)
def test_shapes(queries, samples, result):
    x, rows = normal(queries), normal(samples)
    assert tp.log_density(x, rows).shape == result
    assert tp.log_density(x, rows, 1, bounds=(-9, 9)).shape == result
    assert tp.knn_log_density(x, rows, 2).shape == result


def test_only_the_bandwidth_or_the_weights_may_be_batched():
    x, samples, scale, weights = normal(3, 2), normal(3, 2), normal(3, 2).exp(), normal(3, 3).exp()
    found = tp.log_density(x, samples, tp.Bandwidth(scale=scale), weights=weights)
    assert_close(found, oracle.log_density(x, samples, scale=scale, weights=weights))


@pytest.mark.parametrize("rule", ["scott", "silverman"])
@pytest.mark.parametrize("weighted", [False, True])
def test_full_rules_equal_scipy(rule, weighted):
    samples, weights = normal(50, 3) @ normal(3, 3), normal(50).exp() if weighted else None
    scipy = stats.gaussian_kde(
        samples.numpy().T, rule, weights=None if weights is None else weights.numpy()
    )
    bandwidth = tp.select_bandwidth(samples, rule, structure="full", weights=weights)
    assert_close(bandwidth.covariance.numpy(), scipy.covariance)
    assert_close(tp.select_bandwidth(samples, rule, weights=weights).scale, bandwidth.scale)
    assert_close(
        tp.log_density(samples, samples, bandwidth, weights=weights).numpy(),
        scipy.logpdf(samples.numpy().T),
    )


@pytest.mark.parametrize(("column", "expected"), [("eruptions", 0.139683), ("waiting", 2.496845)])
def test_sheather_jones_equals_r(column, expected):
    from plotnine.data import faithful

    assert tp.select_bandwidth(faithful[column], "sheather-jones").scale.item() == pytest.approx(
        expected, rel=1e-3
    )


def test_sheather_jones_is_unmoved_by_an_outlier():
    samples = normal(500)
    clean, dirty = (
        tp.select_bandwidth(x, "sheather-jones").scale for x in (samples, [*samples.tolist(), 1e9])
    )
    assert_close(dirty, clean, rtol=0.05, atol=0)


def test_root_n():
    assert tp.select_bandwidth(normal(16, 2), "root-n", h0=[1, 2]).scale.tolist() == [0.25, 0.5]


@pytest.mark.parametrize("structure", ["scalar", "diagonal", "full"])
def test_rules_serve_constant_and_collinear_columns(structure):
    column = normal(4, 1)
    samples = torch.cat([column, 2 * column, 0 * column + 0.1, normal(4, 3)], 1)
    bandwidth = tp.select_bandwidth(samples, structure=structure)
    assert torch.linalg.cond(bandwidth.covariance) < 1e4


def test_weights_are_relative_and_zero_is_missing():
    x, samples, weights = normal(5, 2), normal(20, 2), normal(20).exp()
    padded = torch.cat([samples, torch.full((60, 2), 1e12)])
    with_zeros = torch.cat([weights * 1e200, torch.zeros(60)])
    for structure in ("diagonal", "full"):
        bandwidth = tp.select_bandwidth(samples, structure=structure, weights=weights)
        assert_close(
            tp.select_bandwidth(padded, structure=structure, weights=with_zeros).covariance,
            bandwidth.covariance,
        )
        expected = tp.log_density(x, samples, bandwidth, weights=weights)
        assert_close(tp.log_density(x, padded, bandwidth, weights=with_zeros), expected)
        assert_close(
            tp.log_density(x, samples, bandwidth, log_weights=weights.log() - 1e4), expected
        )
    assert_close(tp.entropy(padded, weights=with_zeros), tp.entropy(samples, weights=weights))


def test_leaving_out_a_row_that_holds_nearly_all_the_weight():
    samples, weights = normal(6, 1), torch.tensor([1e30, 1, 2, 1, 1, 3], dtype=torch.float64)
    expected = oracle.log_density(
        samples, samples, weights=weights, groups=torch.arange(6), scale=torch.tensor(1.0)
    )
    assert_close(tp.loo_log_density(samples, 1, weights=weights), expected)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_bad_queries_stay_in_their_rows(backend):
    x = torch.tensor([[0.0] * 4, [math.nan] * 4, [math.inf] * 4, [50.0] * 4], requires_grad=True)
    samples, scale = torch.rand(9, 4).requires_grad_(), torch.tensor(2.0, requires_grad=True)
    result = tp.log_density(x, samples, scale, kernel="epanechnikov", backend=backend)
    assert result[1].isnan() and result[2:].tolist() == [-math.inf] * 2
    alone = tp.log_density(x[:1], samples, scale, kernel="epanechnikov", backend=backend)
    inputs = (x, samples, scale)
    assert_close(
        torch.autograd.grad(result, inputs, torch.ones(4)), torch.autograd.grad(alone, inputs)
    )


def test_entropy_and_mutual_information_of_gaussians():
    correlation = torch.tensor([0.0, 0.5, 0.9])[:, None, None]
    a = torch.randn(3, 4000, 1)
    b = 100 * (correlation * a + (1 - correlation**2).sqrt() * torch.randn(3, 4000, 1))
    assert tp.entropy(b).tolist() == pytest.approx(
        [0.5 * math.log(2 * math.pi * math.e * 1e4)] * 3, abs=0.04
    )
    exact = -0.5 * (1 - correlation.flatten() ** 2).log()
    assert_close(tp.mutual_information(a, b), exact, atol=0.06, rtol=0)


def test_information_losses_have_the_right_gradient():
    a, b = normal(2, 9, 2).requires_grad_(), normal(9).requires_grad_()
    assert torch.autograd.gradcheck(lambda a, b: tp.mutual_information(a, b, 0.7), (a, b))
    assert torch.autograd.gradcheck(tp.entropy, (a,))


@pytest.mark.parametrize(
    ("m", "n", "d"), [(5, 9, 3), (300, 900, 4), (200, 500, 40), (20_000, 60_000, 2)]
)
@pytest.mark.parametrize("k", [1, 7])
def test_knn_equals_the_textbook(m, n, d, k):
    x, samples = (
        (torch.randn(m, d) + 1000).requires_grad_(),
        (torch.randn(n, d) + 1000).requires_grad_(),
    )
    found = tp.knn_log_density(x, samples, k)[:200]
    radius = (
        torch.cdist(x[:200].double(), samples.double(), compute_mode="donot_use_mm_for_euclid_dist")
        .kthvalue(k)
        .values
    )
    expected = (math.log(k / n) + oracle.log_peak("tophat", d) - d * radius.log()).float()
    assert_close(found, expected)
    assert_close(
        torch.autograd.grad(found.sum(), (x, samples)),
        torch.autograd.grad(expected.sum(), (x, samples)),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("kernel", ["hypercube", "epanechnikov"])
def test_information_with_a_compact_kernel_survives_isolated_rows(kernel):
    a, b = normal(2, 1500)
    assert tp.mutual_information(a, b, kernel=kernel).item() == pytest.approx(0, abs=0.03)
    assert tp.entropy(torch.stack([a, b], 1), kernel=kernel).item() == pytest.approx(
        2.838, abs=0.08
    )
