"""The Gaussian's fused second derivatives and forward mode, against the oracle."""

from unittest import mock

import pytest
import torch
from torch import func

from tests import conformance
from tests.test_conformance import BACKENDS, device_for
from torchparzen._engine import rowwise

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


def reverse_over_reverse(function, inputs, directions, upstream):
    inputs = [x.detach().requires_grad_() for x in (*inputs, upstream)]
    slopes = torch.autograd.grad(function(*inputs[:-1]), inputs[:-1], inputs[-1], create_graph=True)
    return torch.autograd.grad(slopes, inputs, directions)


def forward_over_reverse(function, inputs, directions, upstream):
    def slopes(upstream, *inputs):
        return func.vjp(function, *inputs)[1](upstream)

    return func.jvp(slopes, (upstream, *inputs), (upstream.cos(), *directions))[1]


def reverse_over_forward(function, inputs, directions, upstream):
    def tangent(inputs, directions):
        return func.jvp(function, inputs, directions)[1]

    value, pull = func.vjp(tangent, inputs, directions)
    by_input, by_direction = pull(upstream)
    return value, *by_input, *by_direction


MODES = [reverse_over_reverse, forward_over_reverse, reverse_over_forward]


def check(tensors, dtype, backend, mode=reverse_over_reverse, moving=None, as_large=True):
    """Hold a Hessian's product with a direction to the promise that gradients have."""
    exact = {name: x.to(dtype).double() for name, x in tensors.items()}
    moving = moving or list(exact)
    generator = torch.Generator().manual_seed(2)
    directions = [torch.randn(exact[name].shape, generator=generator).double() for name in moving]
    upstream = torch.randn(conformance.reference(exact, "gaussian").shape, generator=generator)

    def differentiate(evaluate, convert):
        def function(*inputs):
            fixed = {name: convert(x) for name, x in exact.items()}
            return evaluate(fixed | dict(zip(moving, inputs, strict=True)))

        inputs = tuple(convert(exact[name]) for name in moving)
        return mode(function, inputs, tuple(map(convert, directions)), convert(upstream))

    chunked = mock.patch.object(rowwise.RowMap, "chunks", side_effect=AssertionError("not fused"))
    with chunked, conformance.watching(backend, as_large) as sweeps:
        found = differentiate(
            lambda given: conformance.evaluate(given, "gaussian", backend=backend),
            lambda x: x.to(device_for(backend), dtype),
        )
    assert any(call.args[0].drift is not None for call in sweeps.call_args_list)
    expected = differentiate(
        lambda given: conformance.reference(given, "gaussian"), torch.Tensor.double
    )
    for place, (got, want) in enumerate(zip(found, expected, strict=True)):
        error = (got.cpu() - want).norm() / want.norm()
        assert error <= (1e-3 if dtype == torch.float32 else 1e-8), f"{place}: {error:.1e}"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", MODES)
def test_every_operand_in_every_mode(backend, mode):
    case = conformance.Case("gaussian", "per_sample", None, weighted=True)
    check(case.tensors(), torch.float64, backend, mode)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("sizes", "moving"),
    [
        ({}, ["x"]),
        ({}, ["scale"]),
        ({"batch": (2,), "scoring": "loo"}, None),
        ({"d": 17, "m": 66, "n": 70}, None),
    ],
    ids=str,
)
def test_in_single_precision(backend, sizes, moving):
    tensors = conformance.Case("gaussian", "diagonal", None, **sizes).tensors()
    check(tensors, torch.float32, backend, moving=moving)


def test_a_small_triton_problem_far_in_the_tails():
    """Its forward sweep reads the caller's tensors, and its drifting ones padded copies."""
    tensors = {
        "x": 1000 * torch.randn(9, 3),
        "samples": torch.randn(20, 3),
        "scale": torch.rand(3) + 1,
    }
    check(tensors, torch.float32, "triton", as_large=False)


@pytest.mark.parametrize("method", ["pruned", "lattice"])
def test_after_a_method_that_skips_pairs(method):
    case = conformance.Case("gaussian", "diagonal", None, 2, 150, 600, (), True, method=method)
    with conformance.forcing(method):
        check(case.tensors(), torch.float32, "numba")


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize(
    "tensors",
    [
        pytest.param(tensors, id=name)
        for name, kernel, tensors in conformance.hard_inputs()
        if name.endswith("d=4") and name.startswith(("far", "one outlier"))
    ],
)
def test_hard_inputs(tensors, backend):
    check(tensors, torch.float32, backend)
    check(tensors, torch.float32, backend, moving=["x"])
