"""Sums that carry values, and a weight for each pair, against the oracle."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import torchparzen as tp
from tests import conformance, oracle
from tests.test_conformance import BACKENDS, device_for
from torchparzen._engine import Pairs, Settings, matches, sum_pairs
from torchparzen._kernels import KERNELS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


def operands(kernel, d=2, m=70, n=150, c=5, batch=(), by_pair=False, narrow=1):
    tensors = conformance.Case(kernel, "per_sample", None, d, m, n, batch, True).tensors()
    found = {
        "queries": tensors["x"],
        "samples": tensors["samples"],
        "width": tensors["scale"] / narrow,
        "log_weights": tensors["weights"].log() - 8,
        "stretch": tensors["per_sample"],
        "values": torch.randn(*batch, n, c, dtype=torch.float64),
    }
    return found | ({"pair_log_weights": 3 * torch.randn(*batch, m, n).double()} if by_pair else {})


def by_the_book(kernel, queries, samples, width, log_weights, stretch, values, pair_log_weights=0):
    d = samples.shape[-1]
    logs = oracle.log_kernels(queries, samples, kernel, scale=width, per_sample=stretch)
    volume = width.log().sum(-1)[..., None] + d * stretch.log() - oracle.log_peak(kernel, d)
    logs = logs + (volume + log_weights)[..., None, :] + pair_log_weights
    empty = (logs == -math.inf).all(-1, keepdim=True)
    logs = logs.masked_fill(empty, 0)
    log_sum = logs.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    return log_sum, (logs.softmax(-1) @ values).masked_fill(empty, 0)


CASES = {
    "gaussian": ("gaussian", torch.float32, "direct", {}),
    "float64, a batch": ("gaussian", torch.float64, "direct", {"batch": (2,), "c": 1}),
    "many columns and features": ("gaussian", torch.float32, "direct", {"d": 20, "c": 70}),
    "compact": ("biweight", torch.float32, "direct", {}),
    "box": ("hypercube", torch.float32, "direct", {}),
    "a weight for each pair": ("exponential", torch.float32, "direct", {"by_pair": True}),
    "pruned": ("gaussian", torch.float32, "pruned", {"n": 600, "narrow": 8}),
    "pruned, compact": ("biweight", torch.float32, "pruned", {"n": 600, "narrow": 8}),
}


@pytest.mark.parametrize(
    ("backend", "case"),
    [(b, name) for b in BACKENDS for name in CASES if b != "torch" or "pruned" not in name],
)
def test_means_and_all_their_gradients(backend, case):
    kernel, dtype, method, sizes = CASES[case]
    exact = {name: x.to(dtype).double() for name, x in operands(kernel, **sizes).items()}
    ours = {name: x.to(device_for(backend), dtype, copy=True) for name, x in exact.items()}
    for tensor in (*exact.values(), *ours.values()):
        tensor.requires_grad_()
    expected = by_the_book(kernel, **exact)
    upstream = [
        torch.randn_like(expected[0]) * expected[0].isfinite(),
        torch.randn_like(expected[1]),
    ]

    route = conformance.forcing(method) if method == "pruned" else contextlib.nullcontext()
    with route, conformance.watching(backend) as sweeps:
        found = sum_pairs(KERNELS[kernel], Pairs(**ours), Settings(backend=backend))
        slopes = torch.autograd.grad(found, list(ours.values()), [x.to(found[0]) for x in upstream])
    ran = [call.args[0] for call in sweeps.call_args_list]
    assert all(x.columns and (x.tree is not None) == (method == "pruned") for x in ran)
    assert {x.owns_samples for x in ran} == {False, True}

    single = dtype == torch.float32
    for got, want in zip(found, expected, strict=True):
        assert_close(got.cpu().double(), want, atol=1e-4 if single else 1e-10, rtol=0)
    wanted = torch.autograd.grad(expected, list(exact.values()), upstream)
    for name, got, want in zip(exact, slopes, wanted, strict=True):
        assert (got.cpu() - want).norm() <= (1e-3 if single else 1e-8) * want.norm(), name


@pytest.mark.parametrize(
    ("backend", "dtype", "d", "scoring"),
    [
        ("numba", torch.float32, 2, "queries"),
        ("numba", torch.float64, 1, "loo"),
        ("numba", torch.float32, 1, "codes"),
        ("triton", torch.float32, 1, "unread"),
    ],
    ids=str,
)
def test_values_on_the_lattice(backend, dtype, d, scoring):
    given = operands("gaussian", d, 20, 60, 2, narrow=3)
    given["queries"][0] += 5  # which the lattice cannot serve
    del given["stretch"]
    labels, extras, bias = torch.arange(60), {}, 0
    if scoring == "loo":
        del given["queries"]
        extras = {"query_groups": labels, "sample_groups": labels}
        bias = torch.full((60,), -math.inf).diag()
    if scoring == "codes":
        codes = (labels[:, None] % 3).to(dtype)
        extras = {"query_codes": codes[:20], "sample_codes": codes, "penalties": torch.ones(1)}
        bias = -(codes[:20] != codes.T).double()
    exact = {name: x.to(dtype).double().requires_grad_() for name, x in given.items()}
    device = device_for(backend)
    ours = {name: x.detach().to(device, dtype).requires_grad_() for name, x in exact.items()}
    expected = by_the_book(
        "gaussian",
        **{"queries": exact["samples"]} | exact,
        stretch=torch.ones(60).double(),
        pair_log_weights=bias,
    )
    upstream = [torch.randn_like(x) for x in expected]
    pairs = Pairs(**{"queries": ours["samples"]} | ours, **extras)
    with (
        mock.patch.multiple(matches, LEAST_PAIRS=0, _pays=lambda *_: True),
        conformance.forcing("lattice") as ran,
    ):
        settings = Settings(backend=backend, may_sync=scoring != "unread")
        found = sum_pairs(KERNELS["gaussian"], pairs, settings)
        slopes = torch.autograd.grad(found, list(ours.values()), [x.to(found[0]) for x in upstream])
    assert {(x.upstream is None, x.owns_samples) for x in ran if x.columns} == {
        (True, False),
        (False, True),
        (False, False),
    }
    single = dtype == torch.float32
    assert_close(found[1].cpu().double(), expected[1], atol=1e-4 if single else 1e-10, rtol=0)
    wanted = torch.autograd.grad(expected, list(exact.values()), upstream)
    for name, got, want in zip(exact, slopes, wanted, strict=True):
        assert (got.cpu() - want).norm() <= (1e-3 if single else 1e-8) * want.norm(), name


@pytest.mark.parametrize(
    ("dtype", "d", "count", "weighted"),
    [(torch.float32, 2, 21, True), (torch.float64, 2, 5, False), (torch.float32, 1, 16, False)],
    ids=str,
)
def test_many_columns_share_their_windows_on_the_lattice(dtype, d, count, weighted, monkeypatch):
    from torchparzen._engine.backends.cpu import transfer

    monkeypatch.setattr(transfer, "NODES_IN_CACHE", 0 if weighted else 2**30)  # sorted, or not
    monkeypatch.setattr(transfer, "POINTS_PER_TASK", 16)
    x, samples, targets = torch.randn(40, d), torch.randn(70, d), torch.randn(70, count)
    x[0], weights = 50, torch.rand(70) if weighted else torch.ones(70)
    logs = weights.log().double() - torch.cdist(x.double(), samples.double()) ** 2 / 2 / 0.25
    spy = mock.patch.object(transfer, "_carry_in_lanes", wraps=transfer._carry_in_lanes)
    with spy as carried, conformance.forcing("lattice"):
        given = (points.to(dtype) for points in (x, samples, targets))
        found = tp.regress(*given, 0.5, weights=weights if weighted else None, backend="numba")
    assert carried.call_count == -(-count // 16)
    atol = 1e-4 if dtype == torch.float32 else 1e-10
    assert_close(found.double(), logs.softmax(1) @ targets.double(), atol=atol, rtol=0)


@pytest.mark.parametrize("backend", ["auto", "numba"])
def test_derivatives_of_every_order(backend):
    given = operands("gaussian", m=3, n=4, c=2, by_pair=True)

    def ours(*tensors):
        pairs = Pairs(**dict(zip(given, tensors, strict=True)))
        return tuple(sum_pairs(KERNELS["gaussian"], pairs, Settings(backend=backend)))

    def exact(*tensors):
        return by_the_book("gaussian", *tensors)

    inputs = [x.requires_grad_() for x in given.values()]
    assert gradcheck(ours, inputs, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(ours, inputs, fast_mode=True, check_fwd_over_rev=True)
    every = tuple(range(len(inputs)))
    assert_close(func.jacrev(ours, every)(*inputs), func.jacrev(exact, every)(*inputs))


def test_long_sums_of_values_do_not_drift():
    samples, values = torch.full((3_000_000, 2), 0.3), torch.full((3_000_000, 1), 0.7)
    pairs = Pairs(torch.zeros(1, 2), samples, torch.ones(2), values=values)
    assert sum_pairs(KERNELS["gaussian"], pairs, Settings()).means.item() == pytest.approx(
        0.7, 2e-6
    )


@pytest.mark.parametrize("backend", ["auto", "numba"])
def test_a_pair_that_has_no_term_carries_nothing(backend):
    samples, values = (
        torch.tensor([[0.0], [0], [0], [50]]),
        torch.tensor([[1], [3], [9e36], [9e36]]),
    )
    logs = torch.tensor([0, 0, -math.inf, 0])
    pairs = Pairs(torch.zeros(1, 1), samples, torch.ones(1), logs, values=values)
    assert sum_pairs(KERNELS["gaussian"], pairs, Settings(backend=backend)).means.item() == 2
