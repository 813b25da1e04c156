"""Gaussian sums with per-sample factors, on a lattice for each level of the factors."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchparzen as tp
from tests import conformance, oracle
from tests.test_routes import DATA
from torchparzen._engine.methods import levels

FACTORS = {
    "equal": lambda x, span: torch.full((len(x),), span),
    "random": lambda x, span: span ** torch.rand(len(x)),
    "by rank": lambda x, span: span ** (x[:, 0].argsort().argsort() / len(x)),
    "two values": lambda x, span: span ** torch.randint(2, (len(x),)),
}


@pytest.fixture
def runners():
    """Each `Levels` that is started."""
    made, start = [], levels.Levels.__init__
    with mock.patch.object(levels.Levels, "__init__", lambda *x: made.append(x[0]) or start(*x)):
        yield made


@pytest.mark.parametrize(
    ("dtype", "d"), [(torch.float32, 1), (torch.float64, 1), (torch.float32, 2)], ids=str
)
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 1000),
    shape=st.sampled_from(list(DATA)),
    factors=st.sampled_from(list(FACTORS)),
    span=st.sampled_from([1.9, 100.0, 1e5]),
    width=st.sampled_from([1e-3, 0.11, 0.53]),
    weight_range=st.sampled_from([None, 2, 30]),
    reach=st.sampled_from([None, 1, 4, 1000]),
)
def test_unfriendly_data(dtype, d, seed, shape, factors, span, width, weight_range, reach):
    torch.manual_seed(seed)
    samples = DATA[shape](torch.randn(300, d).double())
    tensors = {"samples": samples, "scale": width * (1 + torch.rand(d).double())}
    tensors["per_sample"] = FACTORS[factors](samples, span).double()
    if reach is not None:
        tensors["x"] = samples[:100] + reach * torch.randn(100, d)
    if weight_range is not None:
        tensors["weights"] = 10 ** (-weight_range * torch.rand(300).double())
    # Relative errors mean nothing for a gradient that vanishes or is all rounding.
    gradients = width > 0.1 and shape != "all equal" and reach != 1000
    gradients &= (shape, reach) != ("one far point", None)
    gradients &= span < 2 or factors != "equal"
    with conformance.forcing("levels"):
        conformance.check(tensors, "gaussian", dtype, gradients=gradients, backend="numba")


@pytest.mark.parametrize(
    ("dtype", "d"), [(torch.float64, 2), (torch.float32, 3), (torch.float64, 3)], ids=str
)
def test_lattices_serve_the_rows_among_the_samples(runners, dtype, d):
    samples = torch.cat([torch.rand(99, d), torch.full((1, d), 40.0)])
    tensors = {"samples": samples, "scale": 0.4 + 0.1 * torch.rand(d)}
    tensors["per_sample"] = torch.cat([1 + 0.9 * torch.rand(99), torch.tensor([0.99])])
    with conformance.forcing("levels"):
        conformance.check(tensors, "gaussian", dtype, backend="numba")
    assert runners[0]._lattices and runners[0]._unserved._rows.tolist() == [99]


@pytest.mark.parametrize("dtype", conformance.DTYPES, ids=str)
def test_the_bandwidth_alone_has_its_gradient_from_the_forward_sweep(dtype):
    x, samples, factors = torch.randn(50, 2), torch.randn(200, 2), 5 ** torch.rand(200)
    scale = torch.tensor([0.2, 0.3], dtype=dtype, requires_grad=True)
    bandwidth = tp.Bandwidth(scale=scale, per_sample=factors.to(dtype))
    with conformance.forcing("levels") as ran:
        found = tp.log_density(x.to(dtype), samples.to(dtype), bandwidth, backend="numba")
        (slope,) = torch.autograd.grad(found.sum(), scale)
    assert [sweep.second for sweep in ran] == [True]
    form = {"scale": scale.double(), "per_sample": factors.double()}
    expected = oracle.log_density(x.double(), samples.double(), **form)
    (want,) = torch.autograd.grad(expected.sum(), scale)
    assert (slope - want).norm() <= (1e-3 if dtype == torch.float32 else 1e-8) * want.norm()


def test_bounds():
    x, samples = torch.rand(100, 2), (torch.rand(300, 2) ** 2).requires_grad_()
    form = {"scale": torch.tensor(0.03125), "per_sample": 4 ** torch.rand(300)}
    options = {"bounds": (0, 1), "periodic": [False, True], "backend": "numba"}
    with conformance.forcing("levels") as ran:
        found = tp.log_density(x, samples, tp.Bandwidth(**form), **options)
        (slope,) = torch.autograd.grad(found.sum(), samples)
    assert any(sweep.pairs.floor is not None for sweep in ran)
    form = {name: value.double() for name, value in form.items()}
    expected = oracle.folded_log_density(
        x.double(), samples.double(), [0, 0], [1, 1], [False, True], 1, **form
    )
    assert ((found - expected).abs() <= oracle.allowance(expected, torch.float32, 5.1)).all()
    (want,) = torch.autograd.grad(expected.sum(), samples)
    assert (slope - want).norm() <= 1e-3 * want.norm()


def test_the_planner_takes_levels_for_many_skewed_rows(runners):
    samples = torch.randn(200_000, 2).exp()
    form = {"scale": torch.tensor(0.15), "per_sample": samples.prod(1).sqrt().clamp(0.1, 10)}
    bandwidth = tp.Bandwidth(**form)
    assert tp.plan(samples, samples, bandwidth) == ("numba", "lattice")
    found = tp.log_density(samples, samples, bandwidth)
    assert len(runners[-1]._lattices) > 5 and len(runners[-1]._unserved._rows) < 100
    rows = found.argsort()[::10_000]
    form = {name: value.double() for name, value in form.items()}
    expected = oracle.log_density(samples[rows].double(), samples.double(), **form)
    torch.testing.assert_close(found[rows].double(), expected, atol=1e-4, rtol=0)
