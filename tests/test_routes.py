"""`method="auto"` keeps the accuracy promise on data that suits neither tiles nor lattices."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torchparzen as tp
from tests import conformance, oracle
from torchparzen._engine import autograd, ordering
from torchparzen._engine.backends.cpu import backend as cpu_backend
from torchparzen._engine.backends.cpu import transfer
from torchparzen._engine.grid import fit_grid
from torchparzen._engine.methods import unserved

DATA = {
    "normal": lambda x: x,
    "tight clusters": lambda x: x * 0.01 + 30 * torch.randint(3, (len(x), 1)),
    "heavy tails": lambda x: x / torch.randn(len(x), 1),
    "one far point": lambda x: torch.cat([x[1:], x[:1] + 1e9]),
    "all equal": lambda x: x * 0 + 7,
    "on a line": lambda x: x[:, :1].expand_as(x).clone(),
    "far from the origin": lambda x: x + 1e5,
}


@pytest.mark.parametrize(
    ("method", "kernel", "dtype", "d"),
    [("lattice", "gaussian", dtype, d) for dtype in conformance.DTYPES for d in (1, 2, 3)]
    + [
        ("pruned", kernel, torch.float32, 2)
        for kernel in ("exponential", "hypercube", "epanechnikov")
    ],
    ids=str,
)
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 1000),
    shape=st.sampled_from(list(DATA)),
    width=st.sampled_from([1e-5, 0.11, 0.53, 1e4]),
    weight_range=st.sampled_from([None, 2, 30]),
    reach=st.sampled_from([None, 1, 4, 1000]),
)
def test_unfriendly_data(method, kernel, dtype, d, seed, shape, width, weight_range, reach):
    torch.manual_seed(seed)
    samples = DATA[shape](torch.randn(500, d).double())
    tensors = {"samples": samples, "scale": width * (1 + torch.rand(d).double())}
    if reach is not None:
        tensors["x"] = samples[:200] + reach * torch.randn(200, d)
    if weight_range is not None:
        tensors["weights"] = 10 ** (-weight_range * torch.rand(500).double())
    # Relative errors mean nothing for a gradient that vanishes or is all rounding.
    gradients = 0.1 < width < 1 and shape != "all equal" and reach != 1000
    # Seen from 10⁹ bandwidths away, which sample is the nearest is itself a matter of rounding.
    gradients &= (shape, reach) != ("one far point", None)
    # No lattice fits data that are very wide in bandwidths, and pruning must then serve them.
    with conformance.forcing(method, must_run=False) as ran:
        conformance.check(tensors, kernel, dtype, gradients=gradients, backend="numba")
    fits = fit_grid(samples.to(dtype), tensors["scale"].to(dtype), 2**21) is not None
    assert bool(ran) == (method == "pruned" or fits)


@pytest.mark.parametrize(
    ("m", "n", "d", "options", "expected"),
    [
        (50, 50, 2, {}, ("torch", "direct")),
        (500, 500, 2, {}, ("numba", "direct")),
        (10, 200_000, 2, {}, ("numba", "direct")),
        (60_000, 60_000, 2, {}, ("numba", "lattice")),
        (60_000, 60_000, 2, {"kernel": "epanechnikov"}, ("numba", "pruned")),
        (60_000, 60_000, 2, {"bandwidth": 1e-4}, ("numba", "pruned")),
        (20_000, 20_000, 2, {"method": "direct"}, ("numba", "direct")),
        (3000, 3000, 40, {}, ("numba", "direct")),
    ],
)
def test_the_cost_model(m, n, d, options, expected):
    x, samples = torch.randn(m, d), torch.randn(n, d)
    assert tp.plan(x, samples, **options) == expected
    result = tp.log_density(x, samples, **options)
    assert torch.equal(result, tp.log_density(x, samples, **options))
    kernel = options.get("kernel", "gaussian")
    scale = torch.as_tensor(
        options.get("bandwidth", tp.select_bandwidth(samples, kernel=kernel).scale)
    ).double()
    rows = result.argsort()[:: -(-m // 20)]
    expected = oracle.log_density(x[rows].double(), samples.double(), kernel, scale=scale)
    assert_close(result[rows].double(), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("method", ["pruned", "lattice"])
@pytest.mark.parametrize("dtype", conformance.DTYPES, ids=str)
def test_bounds_on_every_route(method, dtype):
    x, samples = (
        torch.rand(300, 2, dtype=dtype),
        (torch.rand(900, 2, dtype=dtype) ** 2).requires_grad_(),
    )
    options = {"bounds": (0, 1), "periodic": [False, True], "backend": "numba"}
    with conformance.forcing(method):
        found = tp.log_density(x, samples, 0.03125, **options)
        (slope,) = torch.autograd.grad(found.sum(), samples)
    scale = torch.tensor(0.03125).double()
    expected = oracle.folded_log_density(
        x.double(), samples.double(), [0, 0], [1, 1], [False, True], 1, scale=scale
    )
    assert ((found - expected).abs() <= oracle.allowance(expected, dtype, 5.1)).all()
    (want,) = torch.autograd.grad(expected.sum(), samples)
    assert (slope - want).norm() <= (1e-3 if dtype == torch.float32 else 1e-8) * want.norm()


def test_a_module_reuses_its_order_but_never_a_stale_one(monkeypatch):
    layer, x = tp.nn.ParzenDensity(torch.randn(900, 2), 0.1, backend="numba"), torch.randn(70, 2)
    sizes, order = [], ordering.Order.of
    monkeypatch.setattr(
        ordering.Order, "of", lambda rows, frame: sizes.append(len(rows)) or order(rows, frame)
    )
    with conformance.forcing("pruned"):
        assert torch.equal(layer(x), layer(x))
        assert sizes.count(900) == 1
        layer.samples.numpy()[:450] *= -1
        assert torch.equal(layer(x), tp.log_density(x, layer.samples, 0.1, backend="numba"))
        assert sizes.count(900) == 3


@pytest.mark.parametrize(
    ("kernel", "tensors"),
    [pytest.param(*rest, id=name) for name, *rest in conformance.hard_inputs(features=[4])],
)
def test_hard_inputs_when_pruned(kernel, tensors):
    with conformance.forcing("pruned"):
        conformance.run_hard_input(kernel, tensors, torch.float32, "numba")


def test_many_equal_terms_do_not_drift():
    samples = torch.full((3_000_000, 4), 0.3)
    weights = torch.full((3_000_000,), 0.7).index_fill(0, torch.tensor(0), 1)
    found = tp.log_density(torch.zeros(4), samples, 1, weights=weights)
    assert found.item() == pytest.approx(oracle.log_peak("gaussian", 4) - 0.18, abs=1e-5)


@pytest.mark.parametrize("dtype", conformance.DTYPES, ids=str)
@pytest.mark.parametrize("scoring", ["queries", "loo"])
def test_the_lattice_of_very_many_points(monkeypatch, dtype, scoring):
    """With the limits lowered: polynomial pieces, and exact rows that share the one shift."""
    monkeypatch.setattr(transfer, "POINTS_PER_NODE", 0)
    monkeypatch.setattr(unserved, "MANY_ROWS", 0)
    pieces = mock.Mock(wraps=transfer._polynomials)
    monkeypatch.setattr(transfer, "_polynomials", pieces)
    samples = torch.cat([torch.randn(699, 1), torch.tensor([[6.5]])])
    tensors = {"samples": samples, "scale": torch.tensor(0.2), "weights": torch.rand(700)}
    for beyond in (7.6, 99) if scoring == "queries" else (None,):
        queries = {} if beyond is None else {"x": torch.linspace(-3, beyond, 333)[:, None]}
        with conformance.forcing("lattice"), conformance.watching("numba") as exact:
            conformance.check(tensors | queries, "gaussian", dtype, backend="numba")
        assert pieces.called and exact.called


@pytest.mark.parametrize("dtype", conformance.DTYPES, ids=str)
@pytest.mark.parametrize(("d", "apart"), [(24, 0), (70, 0), (24, 3e4)])
def test_gradients_in_many_dimensions(dtype, d, apart, monkeypatch):
    """A few pairs outweigh the rest, and the width's gradient follows from the points'."""
    monkeypatch.setattr(autograd, "TIED_WORK", 2**22)
    n = math.isqrt(autograd.TIED_WORK // d) + 1
    x, samples = torch.randn(2, n, d) + apart * (torch.arange(n) % 2)[:, None]
    tensors = {"x": x, "samples": samples, "scale": 0.4 + 0.1 * torch.rand(d)}
    with conformance.watching("numba") as sweeps:
        conformance.check(tensors, "gaussian", dtype, backend="numba")
    # Between far clusters that would cancel, so the second moments are summed after all.
    assert any(call.args[0].second for call in sweeps.call_args_list) == bool(apart)


@pytest.mark.parametrize(("m", "n", "d"), [(700, 2500, 2), (70, 1500, 30), (29, 1100, 3)])
@pytest.mark.parametrize("rounded", [False, True])
def test_any_k_of_neighbours(m, n, d, rounded):
    x, samples = torch.randn(m, d).double() + 0.25, torch.randn(n, d).double()
    samples = samples.round() if rounded else samples  # with ties in distance
    distances = torch.cdist(x, samples, compute_mode="donot_use_mm_for_euclid_dist").sort().values
    for k in (32, 33, 400, 1025, n):
        with mock.patch.object(cpu_backend, "kth_nearest", wraps=cpu_backend.kth_nearest) as fused:
            found = tp.knn_log_density(x, samples, k)
        expected = math.log(k / n) + oracle.log_peak("tophat", d) - d * distances[:, k - 1].log()
        assert fused.called
        assert_close(found, expected)
