"""Fused `cdf`, `icdf` and `box_prob`, against SciPy and integrals of the oracle's profiles."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle
from torchparzen._engine import Boxes, backends
from torchparzen._engine.backends.cpu import masses as masses_on_cpu
from torchparzen._kernels import GAUSSIAN

pytest.importorskip("triton")
from torchparzen._engine.backends.cuda import masses
from torchparzen._engine.backends.cuda.launching import Call

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INF = math.inf
LAWS = {"gaussian": stats.norm, "exponential": stats.laplace, "hypercube": stats.uniform(-0.5)}
LAWS["student"] = stats.t(5)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


@pytest.fixture(params=["numba", "triton"])
def backend(request, monkeypatch):
    if request.param == "numba":
        monkeypatch.setitem(globals(), "DEVICE", "cpu")
    return request.param


@pytest.fixture
def launched(monkeypatch):
    """The arguments of each launch of either back end's kernel for masses."""
    calls, run, launch = [], Call.run, masses_on_cpu.launch

    def listed(call, like):
        if call.kernel is masses.sum_tiles:
            calls.append(call.arguments)
        return run(call, like)

    monkeypatch.setattr(Call, "run", listed)
    monkeypatch.setattr(masses_on_cpu, "launch", lambda *x: calls.append(x[1]) or launch(*x))
    return calls


def uniform(*shape, dtype=torch.float64):
    return torch.rand(shape, dtype=dtype).to(DEVICE)


def exact(*tensors):
    return [x.detach().cpu().double().numpy() for x in tensors]


def mass_below(kernel, u):
    if kernel in LAWS:
        return LAWS[kernel].cdf(u)
    nodes, weights = np.polynomial.legendre.leggauss(12)
    gap = (1 - np.minimum(abs(u), 1))[..., None]
    heights = oracle.PROFILES[kernel](torch.from_numpy(1 - gap * (nodes + 1) / 2)).numpy()
    tail = (heights * weights * gap / 2).sum(-1) * math.exp(oracle.log_peak(kernel, 1))
    return np.where(u < 0, tail, 1 - tail)


def assert_mass(found, expected):
    assert_close(exact(found)[0], expected, rtol=0, atol=16 * torch.finfo(found.dtype).eps)


@each_dtype
@pytest.mark.parametrize("kernel", oracle.KERNELS)
def test_the_cdf_of_every_kernel(kernel, dtype, backend, launched):
    x, samples = 3 * uniform(30, dtype=dtype) - 1, uniform(11, dtype=dtype)
    found = tp.Parzen(samples, 0.75, kernel=kernel, backend=backend).cdf(x)
    x, samples = exact(x, samples)
    assert_mass(found, mass_below(kernel, (x[:, None] - samples) / 0.75).mean(1))
    assert len(launched) == 1


@pytest.mark.parametrize(("m", "n", "own"), [(520, 70, 512), (2, 8200, 1)])
def test_splits_with_weights_and_a_scale_for_each_sample(m, n, own, backend, launched):
    x, samples, weights, factors = (uniform(size, dtype=torch.float32) for size in (m, n, n, n))
    bandwidth = tp.Bandwidth(scale=0.25, per_sample=(factors := factors + 0.5))
    parzen = tp.Parzen(samples, bandwidth, weights=weights, backend=backend)
    found = parzen.cdf(x)
    assert torch.equal(found, parzen.cdf(x))
    x, samples, weights, factors = exact(x, samples, weights, factors)
    assert_mass(found, stats.norm.cdf(x[:, None], samples, factors / 4) @ weights / weights.sum())
    if backend == "triton":
        assert launched[0]["OWN"] == own and launched[0]["out"].shape[1] > 1
    else:
        assert (launched[0]["splits"] > 1) == (m == 2)


@pytest.mark.parametrize("batched", ["samples", "scale", "weights", "factors", "everything"])
def test_batches(batched, backend, launched):
    def operand(name, *shape):
        return 0.5 + uniform(*(3,) * (batched in (name, "everything")), *shape)

    samples, scale = operand("samples", 3, 3), operand("scale", 3)
    weights, factors = operand("weights", 3), operand("factors", 3)
    high = operand("high", 3)[None] + uniform(3, 1, 3)
    bandwidth = tp.Bandwidth(scale=scale, per_sample=factors)
    found = tp.Parzen(samples, bandwidth, weights=weights, backend=backend).box_prob(-INF, high)
    high, samples, scale, weights, factors = exact(high, samples, scale, weights, factors)
    terms = stats.norm.cdf(high[..., None, :], samples, scale[..., None, :] * factors[..., None])
    assert_mass(found, (terms.prod(-1) * weights).sum(-1) / weights.sum(-1))
    assert len(launched) == 1


@each_dtype
@pytest.mark.parametrize("kernel", ["gaussian", "hypercube"])
def test_boxes_with_every_kind_of_bound(kernel, dtype, backend, launched):
    samples, low = uniform(5, 4, dtype=dtype), uniform(6, 4, dtype=dtype) / 4
    high = low + 0.7
    bounds, periodic = ([None, 0, 0, 0], [None, None, 1, 1]), [False, False, False, True]
    options = {"kernel": kernel, "bounds": bounds, "periodic": periodic, "backend": backend}
    found = tp.Parzen(samples, 0.5, **options).box_prob(low, high)

    (samples, low, high), turns, expected = exact(samples, low, high), range(-9, 10), 1
    for k, s in enumerate(samples.T):
        reflected = [sign * s + 2 * turn for sign in (1, -1) for turn in turns]
        images = np.array([[s], [s, -s], reflected, [s + turn for turn in turns]][k])
        a, b = (mass_below(kernel, (end[:, k, None, None] - images) / 0.5) for end in (low, high))
        expected = expected * (b - a).sum(1)
    assert_mass(found, expected.mean(1))
    assert len(launched) == 1


@each_dtype
@pytest.mark.parametrize("kernel", ["gaussian", "exponential"])
def test_far_tails_keep_their_relative_accuracy(kernel, dtype, backend, launched):
    parzen = tp.Parzen(uniform(1, dtype=dtype) * 0, 1, kernel=kernel, backend=backend)
    limits = torch.finfo(dtype)
    u = torch.linspace(0, LAWS[kernel].isf(100 * limits.tiny), 250, dtype=dtype, device=DEVICE)
    expected = LAWS[kernel].sf(*exact(u))
    # Rounding u alone changes the tail by about this much.
    allowed = 4 * limits.eps * (1 - np.log(expected)) * expected
    for found in exact(parzen.cdf(-u), parzen.box_prob(u, INF), parzen.box_prob(-INF, -u)):
        assert (abs(found - expected) <= allowed).all()
    assert len(launched) == 3


@each_dtype
def test_edges_infinities_and_nan(dtype, backend, launched):
    origin = uniform(1, dtype=dtype) * 0
    compact = tp.Parzen(origin, 3, kernel="epanechnikov", backend=backend)
    edge, near = compact.cdf([-3, 3 * 2**-20 - 3]).tolist()
    assert edge == 0 and near == pytest.approx(0.75 * 2**-40, rel=1e-6, abs=0)
    for parzen in (compact, tp.Parzen(origin, 3, backend=backend)):
        found = parzen.cdf([-INF, -1e30, 1e30, INF, math.nan]).tolist()
        assert_close(found, [0.0, 0.0, 1.0, 1.0, math.nan], rtol=0, atol=0, equal_nan=True)
        assert parzen.box_prob([-INF, INF, -INF], [INF, INF, -INF]).tolist() == [1, 0, 0]
    assert len(launched) == 5


def test_quantiles(backend, launched):
    levels = [1e-200, 1e-9, 0.3, 0.5, 1 - 2**-40]
    found = tp.Parzen(uniform(1) * 0, 1, backend=backend).icdf(levels)
    assert_close(exact(found)[0], stats.norm.ppf(levels), rtol=1e-13, atol=1e-13)
    assert launched


def test_derivatives_and_maps_take_the_fused_value(backend, launched):
    x, samples = uniform(4).requires_grad_(), uniform(6)
    parzen = tp.Parzen(samples, 0.5, backend=backend)
    law = stats.norm(*exact(samples), 0.5)
    (slope,) = torch.autograd.grad(parzen.cdf(x).sum(), x)
    assert_close(exact(slope)[0], law.pdf(*exact(x[:, None])).mean(1))
    assert len(launched) == 1
    assert_mass(torch.vmap(parzen.cdf)(x), law.cdf(*exact(x[:, None])).mean(1))
    assert_close(torch.func.grad(lambda x: parzen.cdf(x).sum())(x), slope)


def test_the_torch_back_end_launches_nothing(launched):
    tp.Parzen(uniform(6), 0.5, backend="torch").cdf(0.3)
    assert not launched


def test_only_auto_gives_way_to_torch(monkeypatch):
    x, samples = uniform(2, 9)
    monkeypatch.setattr(Call, "run", mock.Mock(side_effect=RuntimeError("no compiler")))
    with pytest.raises(RuntimeError, match="no compiler"):
        tp.Parzen(samples, 0.5, backend="triton").cdf(x)
    monkeypatch.setattr(backends, "choose", lambda *_: backends.TritonOrTorchBackend())
    with pytest.warns(match="no compiler"):
        found = tp.Parzen(samples, 0.5).cdf(x)
    assert_mass(found, stats.norm.cdf(*exact(x[:, None], samples), 0.5).mean(1))


@pytest.mark.parametrize("name", ["ends", "scales", "shares"])
def test_operands_are_checked_before_a_launch(name, launched):
    boxes = Boxes(GAUSSIAN, (1,), uniform(1, 3, 2), *uniform(3, 1, 4, 1))
    for wrong in (getattr(boxes, name).float(), getattr(boxes, name).repeat(1, 1, 2)):
        for fused in (backends.NUMBA, backends.TritonOrTorchBackend()):
            with pytest.raises(ValueError, match=name):
                fused.sum_masses(boxes._replace(**{name: wrong}))
    assert not launched


def test_torch_compile_keeps_the_fused_kernel(backend, launched):
    def cdf(x, samples):
        return tp.Parzen(samples, 0.5, backend=backend).cdf(x)

    x, samples = uniform(2, 9)
    found = torch.compile(cdf, backend="eager", fullgraph=True)(x, samples)
    assert_mass(found, stats.norm.cdf(*exact(x[:, None], samples), 0.5).mean(1))
    assert launched
