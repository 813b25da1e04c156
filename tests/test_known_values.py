"""Small inputs on which density libraries have gone wrong, each with its right answer."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import torchparzen as tp
from tests import oracle

approx = pytest.approx


@pytest.fixture(params=["torch", "numba", "triton"])
def on(request):
    if request.param == "triton":
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("these inputs are on the CPU, and Triton is not being interpreted")
    return {"backend": request.param}


def test_the_tail_does_not_underflow(on):
    x = torch.tensor([20.0], requires_grad=True)
    result = tp.log_density(x, [0, 1], 1, **on)
    assert result.dtype == torch.float32
    assert result.item() == approx(-182.1120857, abs=1e-4)
    assert torch.autograd.grad(result, x)[0].item() == approx(-19, abs=1e-4)


@pytest.mark.parametrize(("d", "expected"), [(200, -183.7877066), (1000, -918.9385332)])
def test_the_normaliser_in_high_dimension(on, d, expected):
    assert tp.log_density(np.zeros(d), np.zeros((1, d)), 1, **on).item() == approx(expected)


@pytest.mark.parametrize(("d", "peak"), [(2, 0.6879846), (4, 0.6838594), (6, 0.8922441)])
def test_the_cosine_kernel_in_even_dimensions(d, peak):
    assert tp.density(np.zeros(d), np.zeros((1, d)), 1, kernel="cosine").item() == approx(peak)


def test_data_far_from_the_origin(on):
    samples = torch.arange(100_000.0, 100_030.0)
    assert tp.log_density(100_000, samples, 1, **on).item() == approx(-3.7586281, abs=1e-5)


def test_a_sample_is_at_distance_zero_from_itself(on):
    samples = torch.randn(40, 8)
    expected = -math.log(40) - 8 * math.log(1e-4 * math.sqrt(2 * math.pi))
    assert tp.log_density(samples, samples, 1e-4, **on).tolist() == approx(
        [expected] * 40, abs=1e-4
    )


def test_the_edges_of_compact_kernels(on):
    assert tp.density([0.5, 9], [0, 1], 1, kernel="tophat", **on).tolist() == approx([0.5, 0])
    assert tp.density(1, [0, 1, 2], 2, kernel="hypercube", **on).item() == approx(0.5)


@pytest.mark.parametrize("kernel", oracle.KERNELS)
def test_the_gradient_at_zero_distance(on, kernel):
    x = torch.zeros(4, requires_grad=True)
    samples = torch.tensor([[0.0, 0, 0, 0], [1, 0, 0, 0]])
    (slope,) = torch.autograd.grad(tp.log_density(x, samples, 1, kernel=kernel, **on), x)
    expected = {
        "gaussian": 0.3775407,
        "exponential": 1 / (1 + math.e),
        "student": 1.5 / (1 + 1.2**4.5),
    }.get(kernel, 0)
    assert slope.tolist() == approx([expected, 0, 0, 0], abs=1e-6)


def test_the_second_derivative(on):
    curvature = torch.func.hessian(lambda x: tp.log_density(x, [-3.0, 3.0], 1, **on))
    assert curvature(torch.tensor(0.0)).item() == approx(8, abs=1e-5)


def test_degenerate_samples(on):
    line = [(0, 0), (1, 2), (2, 4), (3, 6)]
    assert tp.log_density((1, 2), line, 1, **on).item() == approx(-3.072124)
    assert tp.log_density(np.zeros(5), np.eye(5)[:2], 1, **on).item() == approx(-5.0946927)


def test_integer_samples_and_weights(on):
    weights = np.array([3, 1])
    found = tp.density([0, 2, 4], [0, 4], 1, weights=weights, **on)
    assert found.tolist() == approx([0.2992402, 0.0539910, 0.0998359])
    assert weights.tolist() == [3, 1]
    assert tp.density(2, torch.tensor([1, 2, 5]), 1, **on).item() == approx(0.215115, abs=1e-6)


def test_missing_values_and_an_offset_index():
    with pytest.raises(ValueError, match="row 2 holds nan"):
        tp.log_density(0, [0, 1, math.nan], 1)
    series = pd.Series([0.0, 1.0], index=[5, 6])
    assert tp.log_density(20, series, 1).item() == approx(-182.1120857)


def test_a_row_does_not_score_itself(on):
    assert tp.loo_log_density([0, 1, 3], 1, **on).mean().item() == approx(-2.5126014)


@pytest.mark.parametrize("unit", [1, 1000])
def test_a_rule_follows_the_scale(unit):
    samples = np.array([0, 1, 2, 4, 7, 11, 16, 40]) * unit
    assert tp.select_bandwidth(samples).scale.item() == approx(8.7344013 * unit)


def test_no_selector_depends_on_units():
    points = stats.norm.ppf((np.arange(200) + 0.5) / 200)
    selectors = [
        lambda x, rule=rule: tp.select_bandwidth(x, rule)
        for rule in ("silverman", "sheather-jones")
    ]
    for select in [*selectors, lambda x: tp.learn_bandwidth(x).bandwidth]:
        found = [select(points * unit).scale.item() / unit for unit in (0.01, 1, 100)]
        assert found == approx([found[1]] * 3, rel=1e-5)


def test_zero_spread():
    for rule in ("scott", "silverman", "sheather-jones"):
        assert tp.select_bandwidth([3] * 7 + [9], rule).scale > 0
    assert tp.learn_bandwidth([3] * 7 + [9]).bandwidth.scale > 0
    for choose in (tp.select_bandwidth, tp.learn_bandwidth):
        with pytest.raises(ValueError, match="no spread"):
            choose([3, 3, 3])
    assert tp.log_density(3, [3, 3, 3], 0.5).item() == approx(-0.2257914)


@pytest.mark.parametrize("times", [1, 2, 3])
def test_repeated_rows(times):
    fit = tp.learn_bandwidth([0, 1, 3, 4.5, 7, 10] * times)
    assert fit.bandwidth.scale.item() == approx(3.622846)


def test_a_compact_kernel_with_an_isolated_row():
    samples = [0, 1, 2, 3, 30]
    bandwidth = tp.learn_bandwidth(samples, kernel="epanechnikov").bandwidth
    assert bandwidth.scale > 27
    assert tp.loo_log_density(samples, bandwidth, kernel="epanechnikov").isfinite().all()


def test_no_bias_at_a_boundary(on):
    samples = (np.arange(100) + 0.5) / 100
    found = tp.density([-0.01, 0, 0.03, 0.5, 1, 1.01], samples, 0.1, bounds=(0, 1), **on)
    assert found.tolist() == approx([0, 1, 1, 1, 1, 0])


def test_draws_follow_the_density():
    draws = tp.Parzen([0, 5], 1, bounds=(0, math.inf)).sample((200_000,))
    assert (draws < 2.5).double().mean().item() == approx(0.497, abs=0.004)
    assert tp.Parzen([0], 0.1).sample((100_000,)).std().item() == approx(0.1, rel=0.01)


def test_nearest_neighbours():
    assert tp.knn_log_density(np.zeros(1000), np.eye(1000)[:10], 1).item() == approx(2036.66293)
    assert tp.knn_log_density(2, [0, 1, 3, 7], 2).exp().item() == approx(0.25)
    x = torch.zeros(1, requires_grad=True)
    result = tp.knn_log_density(x, [0, 0, 0, 5], 2)
    assert (result.item(), torch.autograd.grad(result, x)[0].item()) == (math.inf, 0)


def test_posteriors_do_not_underflow():
    assert tp.nn.ParzenClassifier([0, 1], ["A", "B"], 1)(60).diff().item() == approx(59.5)
    compact = tp.nn.ParzenClassifier([0, 1], ["A", "B"], 1, priors=[1, 3], kernel="tophat")
    assert compact(60).exp().tolist() == approx([0.25, 0.75])
