"""What sets the student kernel apart: a formula that depends on d, and polynomial tails."""

import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.autograd import gradcheck
from torch.testing import assert_close

import torchparzen as tp
from tests import conformance, oracle
from tests.test_conformance import BACKENDS, device_for
from torchparzen._distribution import series

INF, LAW = math.inf, stats.t(5)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


def uniform(*shape):
    return torch.rand(*shape, dtype=torch.float64)


def student(*arguments, **options):
    return tp.Parzen(*arguments, kernel="student", **options)


def test_it_is_scipy_s_multivariate_t_and_so_are_its_marginals():
    centre, tril, x = uniform(4), (uniform(4, 4) + torch.eye(4)).tril(), 9 * uniform(7, 4)
    parzen, shape = student(centre[None], tp.Bandwidth(scale_tril=tril)), tril @ tril.T
    assert_close(parzen.log_prob(x).numpy(), stats.multivariate_t(centre, shape, 5).logpdf(x))
    assert_close(parzen.covariance_matrix, shape * 5 / 3)
    law = stats.multivariate_t(centre[[3, 1]], shape[[3, 1]][:, [3, 1]], 5)
    assert_close(parzen.marginal([3, 1]).log_prob(x[:, :2]).numpy(), law.logpdf(x[:, :2]))


def test_what_has_no_exact_answer_is_refused():
    x, samples = uniform(3, 2), uniform(9, 2)
    with pytest.raises(NotImplementedError, match="more degrees of freedom"):
        student(samples).condition(0, 0.5)
    with pytest.raises(NotImplementedError, match="student"):
        student(samples).box_prob(0, 1)
    with pytest.raises(ValueError, match="student kernel, these bounds"):
        tp.log_density(x, samples, 1e9, kernel="student", bounds=(0, 1))


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("distance", [1e-3, 0.1, 1.0, 30.0])
def test_float32_in_very_many_dimensions(backend, distance):
    """The logarithm is multiplied by 2,050, and so is any rounding of 1 + r²/5."""
    d = 4096
    x, samples = distance * torch.randn(2, 5, d) / d**0.5
    tensors = {"x": x, "samples": samples, "scale": torch.tensor(1.0)}
    with conformance.watching(backend) as sweeps:
        conformance.check(tensors, "student", torch.float32, backend=backend)
    assert sweeps.called


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", conformance.DTYPES, ids=str)
def test_the_profile_from_its_peak_to_its_far_tail(backend, dtype):
    x = torch.logspace(-4, 18, 300)[:, None] * torch.ones(4)
    tensors = {"x": x, "samples": torch.zeros(1, 4), "scale": torch.tensor(1.0)}
    with conformance.watching(backend) as sweeps:
        conformance.check(
            tensors, "student", dtype, device_for(backend), gradients=False, backend=backend
        )
    assert sweeps.called


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(("dtype", "decades"), [(torch.float32, 7), (torch.float64, 50)], ids=str)
def test_far_tails_and_their_quantiles_keep_their_relative_accuracy(backend, dtype, decades):
    u = torch.cat(
        [torch.linspace(0.05, 9, 60), torch.logspace(1, decades, 40, dtype=torch.float64)]
    )
    u = u.to(device_for(backend), dtype)
    parzen, expected = student(u[:1] * 0, 1, backend=backend), LAW.sf(u.double().cpu().numpy())
    close = {"rtol": 64 * torch.finfo(dtype).eps, "atol": 0}
    for found in (parzen.cdf(-u), parzen.box_prob(u, INF), parzen.box_prob(-INF, -u)):
        assert_close(found.double().cpu().numpy(), expected, **close)
    if backend == "torch":
        assert_close(parzen.icdf(torch.tensor(expected, dtype=dtype))[5:], -u[5:], **close)


def images_of(x, periodic, rings):
    """Of points (m,) in the unit interval, as (images, m)."""
    turns = torch.arange(-rings, rings + 1)[:, None]
    return x + turns if periodic else torch.cat([x + 2 * turns, 2 * turns - x])


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 1000),
    dtype=st.sampled_from(conformance.DTYPES),
    width=st.sampled_from([1e-3, 0.03, 0.4]),
    other=st.sampled_from([None, "open", "half", "closed"]),
    periodic=st.booleans(),
    span=st.sampled_from([1.0, 30.0]),
)
def test_images_keep_the_promise(seed, dtype, width, other, periodic, span):
    """The samples crowd into a corner, so that at most queries the far images count."""
    torch.manual_seed(seed)
    d = 1 if other is None else 2
    x, samples = uniform(3, d).to(dtype), (uniform(2, d) / 20).to(dtype)
    form = {"scale": torch.tensor(width, dtype=dtype), "per_sample": span ** -uniform(2).to(dtype)}
    low, high = [0, -INF if other == "open" else 0][:d], [1, 1 if other == "closed" else INF][:d]
    bounds = {"bounds": (low, high), "periodic": [periodic, False][:d]}
    found = tp.log_density(
        x, samples, tp.Bandwidth(**form), kernel="student", backend="torch", **bounds
    )

    form = {name: value.double() for name, value in form.items()}
    for point, value in zip(x.double(), found, strict=True):
        sides = [images_of(point[:1], periodic, 300 if other == "closed" else 3000)[:, 0]]
        if other == "closed":
            sides.append(images_of(point[1:], False, 150)[:, 0])
        elif other:
            sides.append(torch.cat([point[1:], -point[1:]]) if other == "half" else point[1:])
        images = torch.cartesian_prod(*sides).view(-1, d)
        expected = oracle.log_density(images, samples.double(), "student", **form).logsumexp(0)
        assert abs(value - expected) <= oracle.allowance(expected, dtype, expected)


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize(("width", "by_series"), [(2e-5, False), (0.01, True), (3.0, True)])
def test_probabilities_between_bounds(monkeypatch, periodic, width, by_series):
    samples, weights, x = torch.tensor([2 * width % 1, 0.4, 0.9]).double(), uniform(3), uniform(5)
    made, mass = [], series.Series.mass
    monkeypatch.setattr(series.Series, "mass", lambda *given: made.append(1) or mass(*given))
    parzen = student(5 + 2 * samples, 2 * width, weights=weights, bounds=(5, 7), periodic=periodic)
    centres = images_of(samples, periodic, 5000).numpy()
    masses = LAW.cdf((x.numpy()[:, None, None] - centres) / width) - LAW.cdf(-centres / width)
    expected = masses.sum(1) @ (weights / weights.sum()).numpy()
    assert_close(parzen.cdf(5 + 2 * x).numpy(), expected, atol=1e-11, rtol=0)
    assert bool(made) == by_series
    assert parzen.cdf([math.nan, 4, 7]).nan_to_num(9).tolist() == pytest.approx([9, 0, 1])


@pytest.mark.parametrize("periodic", [False, True])
def test_the_series_and_the_images_give_the_same_moments(monkeypatch, periodic):
    samples, options = uniform(2, 4, 2), {"bounds": (-0.1, [1, INF]), "periodic": [periodic, False]}
    bandwidth = tp.Bandwidth(scale=[0.004, 0.3], per_sample=1 + uniform(4))
    by_series = student(samples, bandwidth, **options)
    found = by_series.mean, by_series.variance
    monkeypatch.setattr(series, "TERMS_PER_RING", 0)
    by_images = student(samples, bandwidth, **options)
    assert not torch.equal(found[1], by_images.variance)
    assert_close(found, (by_images.mean, by_images.variance), atol=1e-13, rtol=0)


def test_the_gradients_of_probabilities_and_moments():
    def everything(x, samples, width):
        free, bounded = student(samples, width), student(samples, width, bounds=(0, 1))
        return free.cdf(9 * x), free.box_prob(x, INF), bounded.cdf(x), bounded.variance

    leaves = [x.requires_grad_() for x in (uniform(2), uniform(2), uniform(1)[0] / 9 + 0.1)]
    assert gradcheck(everything, leaves)


def test_an_outlier_costs_a_logarithm_and_the_kernel_is_saved():
    layer = tp.nn.ParzenDensity(torch.zeros(3, 1), 1.0, kernel="student")
    torch.save(layer.state_dict(), file := io.BytesIO())
    other = tp.nn.ParzenDensity(torch.randn(5, 1), kernel="student")
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert other(torch.tensor([[1e4]])).item() == pytest.approx(LAW.logpdf(np.float64(1e4)))
    with pytest.raises((ValueError, RuntimeError), match="student"):
        tp.nn.ParzenDensity(torch.randn(5, 1)).load_state_dict(layer.state_dict())
