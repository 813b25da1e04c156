"""Small calls on a GPU, which take one launch each way."""

import math
from unittest import mock

import pytest
import torch

import torchparzen as tp
from tests import conformance, oracle
from torchparzen._engine import backends

pytest.importorskip("triton")
from torchparzen._engine.backends.cuda.launching import Call

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64, device=DEVICE)


def ours(x, samples, scale, kernel="gaussian"):
    with conformance.launches() as names:
        found = tp.log_density(
            x, samples, tp.Bandwidth(scale=scale), kernel=kernel, backend="triton"
        )
    assert names == ["evaluate"]
    return found


def formula(x, samples, scale, kernel="gaussian"):
    return oracle.log_density(x.cpu(), samples.cpu(), kernel, scale=scale.cpu()).to(DEVICE)


@pytest.mark.parametrize("learned", ["x", "samples", "scale", "x scale"])
@pytest.mark.parametrize("batched", ["x samples", "samples", "scale"])
def test_any_operands_may_be_shared_or_learned(batched, learned):
    shapes = {"x": (5, 2), "samples": (9, 2), "scale": (2,)}
    given = {k: normal(*[3] * (k in batched), *v).exp() for k, v in shapes.items()}
    leaves = [given[name].requires_grad_() for name in learned.split()]
    found, expected, gain = ours(**given), formula(**given), normal(3, 5)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, gain) for y in (found, expected)))


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
@pytest.mark.parametrize("d", [2, 17])
@pytest.mark.parametrize("nested", [False, True])
def test_flawed_queries_and_zero_densities_spoil_no_gradient(kernel, d, nested):
    x, samples, scale = normal(7, d), normal(9, d), 3 * d**0.5 + normal(d).abs()
    x[:4, -1] = torch.tensor([math.nan, math.inf, -math.inf, 50 * d])
    x[0, 0] = math.inf
    leaves, sound = [y.requires_grad_() for y in (x, samples, scale)], 3 + (kernel != "gaussian")
    found, expected = ours(*leaves, kernel), formula(x[sound:], samples, scale, kernel)
    assert found[0].isnan() and (found[1:sound] == -math.inf).all()
    torch.testing.assert_close(
        torch.autograd.grad(found, leaves, torch.ones_like(found), create_graph=nested),
        torch.autograd.grad(expected.sum(), leaves),
    )


def test_second_derivatives():
    x, scale, found = normal(6, 2).requires_grad_(), normal(2).exp().requires_grad_(), []
    for function in (ours, formula):
        (score,) = torch.autograd.grad(function(x, x, scale).sum(), x, create_graph=True)
        found.append(torch.autograd.grad(score.square().sum(), [x, scale]))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("part", ["samples", "width", "log_weights"])
def test_a_layer_with_an_invalid_part_gives_nan(part):
    layer = tp.nn.ParzenDensity(normal(9, 2), weights=normal(9).exp(), backend="triton")
    estimate = layer._estimate()  # on the CPU this is where a layer would raise
    samples, log_weights, width, _ = estimate.tensors
    spoilt = {"samples": samples[-1], "width": width[-1], "log_weights": log_weights}[part]
    spoilt.detach().fill_(math.inf)
    with conformance.launches() as names:
        assert estimate.evaluate(normal(3, 2)).isnan().all()
    assert names == ["evaluate"]


def test_strided_tensors_and_far_queries():
    x, samples = 1e4 * normal(2, 5).T.requires_grad_(), normal(18, 4)[::2, ::2].requires_grad_()
    found, expected = (f(x, samples, torch.ones_like(x[0])) for f in (ours, formula))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), samples) for y in (found, expected)))


def test_auto_gives_way_to_torch_in_the_backward_pass(monkeypatch):
    x, samples, scale = normal(5, 2).requires_grad_(), normal(9, 2), normal(2).exp()
    automatic = backends.TritonOrTorchBackend()
    monkeypatch.setattr(backends, "choose", lambda *_: automatic)
    found = ours(x, samples, scale)
    monkeypatch.setattr(Call, "run", mock.Mock(side_effect=RuntimeError("no compiler")))
    with pytest.warns(match="no compiler"):
        (slope,) = torch.autograd.grad(found.sum(), x)
    torch.testing.assert_close(slope, *torch.autograd.grad(formula(x, samples, scale).sum(), x))
