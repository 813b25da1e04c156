"""Bounds that a product kernel sums inside each pair's term."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torchparzen as tp
from tests import conformance, oracle
from torchparzen._estimate import folding

INF = math.inf


def uniform(*shape):
    return torch.rand(*shape, dtype=torch.float64)


def unit_cube(x, samples, scale, **options):
    axes = [(0, 1, False)] * samples.shape[-1]
    return oracle.product_log_density(x, samples, axes, torch.as_tensor(scale).double(), **options)


def test_the_two_oracles_agree():
    x, samples, scale = uniform(5, 2), uniform(7, 2), torch.tensor([0.3, 0.7]).double()
    axes = [(0, 1, True), (0, 1, False)]
    assert_close(
        oracle.product_log_density(x, samples, axes, scale),
        oracle.folded_log_density(x, samples, *zip(*axes, strict=True), scale=scale),
    )


def test_twenty_five_bounded_features_take_one_sweep():
    x, samples = uniform(40, 25), uniform(50, 25) ** 3
    with conformance.watching("torch") as sweeps:
        found = tp.log_density(x, samples, 0.25, bounds=(0, 1), backend="torch")
    assert [call.args[0].pairs.queries.shape for call in sweeps.call_args_list] == [(1, 40, 25)]
    assert_close(found, unit_cube(x, samples, 0.25, rings=2), atol=1e-10, rtol=1e-10)


@pytest.mark.parametrize(("width", "is_listed"), [(0.01, True), (0.5, False)])
def test_images_are_listed_only_while_they_are_few(width, is_listed):
    x, samples = uniform(40, 3), uniform(900, 3)
    with conformance.watching("torch") as sweeps:
        found = tp.log_density(x, samples, width, bounds=(0, 1), backend="torch")
    assert (sweeps.call_args.args[0].pairs.limits is None) == is_listed
    expected = unit_cube(x, samples, torch.tensor(width, dtype=torch.float64), rings=3)
    assert_close(found, expected, atol=1e-10, rtol=1e-10)


@pytest.mark.parametrize("kernel", ["gaussian", "hypercube"])
@pytest.mark.parametrize("width", [0.3, 2.25])
def test_compiled_and_mapped_bounds_give_the_eager_values(kernel, width):
    def score(x, samples):
        return tp.log_density(x, samples, width, bounds=(0, 1), kernel=kernel)

    x, samples = uniform(30, 4), uniform(30, 4).requires_grad_()
    expected = unit_cube(
        x, samples, torch.tensor(width, dtype=torch.float64), kernel=kernel, rings=9
    )
    torch.compiler.reset()
    compiled = torch.compile(score, fullgraph=True, backend="aot_eager")(x, samples)
    assert_close(compiled, expected)
    assert_close(torch.vmap(score, (0, None))(x, samples), expected)
    ones = torch.ones_like(expected)
    assert_close(*(torch.autograd.grad(y, samples, ones) for y in (compiled, expected)))


LISTED = [("exponential", False), ("student", False), ("epanechnikov", False), ("gaussian", True)]


def listed_problem(kernel, matrix):
    def score(x, samples, scale):
        bandwidth = tp.Bandwidth(scale_tril=scale.diag_embed() @ shear) if matrix else scale
        return tp.log_density(x, samples, bandwidth, bounds=(0, [1, INF]), kernel=kernel)

    shear = torch.tensor([[1, 0], [0.5, 1]]).double()
    scale = torch.tensor([2.5 if kernel == "epanechnikov" else 0.6, 0.3]).double()
    return score, [y.requires_grad_() for y in (uniform(5, 2), uniform(7, 2), scale)]


@pytest.mark.parametrize(("kernel", "matrix"), LISTED)
def test_listed_images_under_vmap(kernel, matrix):
    score, (x, samples, scale) = listed_problem(kernel, matrix)
    expected = score(x, samples, scale)
    slopes, values = torch.vmap(torch.func.grad_and_value(score), (0, None, None))(
        x, samples, scale
    )
    assert_close((values, slopes), (expected, *torch.autograd.grad(expected.sum(), x)))
    scales = torch.stack([scale / 9, scale], 1)
    twice = torch.vmap(torch.vmap(score, (None, None, 1)), (0, None, None))(x, samples, scales)
    assert_close(twice, torch.stack([score(x, samples, scale / 9), expected], 1))


@pytest.mark.parametrize(("kernel", "matrix"), LISTED[2:])
def test_listed_images_when_compiled_or_exported(kernel, matrix):
    score, inputs = listed_problem(kernel, matrix)
    model = type("Model", (torch.nn.Module,), {"forward": lambda _, *given: score(*given)})()
    torch.compiler.reset()
    programs = [
        torch.compile(score, fullgraph=True, backend="aot_eager"),
        torch.export.export(model, tuple(inputs)).run_decompositions().module(),
    ]
    results = [program(*inputs) for program in (score, *programs)]
    expected, *found = [(y, torch.autograd.grad(y.sum(), inputs)) for y in results]
    assert_close(found, [expected] * 2)


@pytest.fixture
def never_listed():
    with mock.patch.object(folding, "MOST_LISTED", 0):
        yield


def test_second_derivatives_and_forward_mode(never_listed):
    def score(x, samples, scale, per_sample):
        bandwidth = tp.Bandwidth(scale=scale, per_sample=per_sample)
        return tp.log_density(x, samples, bandwidth, bounds=(0, [1, 1, INF]), periodic=wraps)

    wraps, samples = [True, False, False], 0.1 + 0.8 * uniform(3, 3)
    x = torch.cat([samples[:1], 0.1 + 0.8 * uniform(1, 3)])
    # The last factor makes a Gaussian that is flat along the first feature.
    inputs = [x, samples, torch.tensor([0.3, 0.2, 0.4]), torch.tensor([1.0, 0.6, 5.0])]
    inputs = [y.double().requires_grad_() for y in inputs]
    assert torch.autograd.gradcheck(score, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(score, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("periodic", [False, True])
def test_bounds_that_float32_cannot_hold(periodic, never_listed):
    low, high = 1000.1, 1001.3
    x, samples = ((low + 0.002 + 1.196 * uniform(200, 1)).float() for _ in range(2))
    scale = torch.tensor(0.01)
    found = tp.log_density(x, samples, scale, bounds=(low, high), periodic=periodic)
    axes = [(low, high, periodic)]
    expected = oracle.product_log_density(x.double(), samples.double(), axes, scale.double(), 1)
    assert_close(found.double(), expected, atol=1e-4, rtol=0)


def test_samples_whose_windows_dwarf_the_bounds_are_uniform():
    bandwidth = tp.Bandwidth(scale=torch.tensor(1e12), per_sample=torch.tensor([1.0, 1e9]))
    found = tp.log_density(torch.rand(3, 40), torch.rand(2, 40), bandwidth, bounds=(0, 1))
    assert_close(found, torch.zeros(3), atol=5e-4, rtol=0)  # what rounding 40 · log 1e21 costs


@pytest.mark.parametrize(
    ("bandwidth", "kernel", "cause"),
    [
        (0.3, "exponential", "exponential"),
        (tp.Bandwidth(scale_tril=torch.eye(25)), "gaussian", "matrix"),
    ],
)
def test_too_many_images_are_refused(bandwidth, kernel, cause):
    with mock.patch.object(folding, "MOST_COORDINATES", 0), pytest.raises(ValueError, match=cause):
        tp.log_density(uniform(300, 25), uniform(9, 25), bandwidth, bounds=(0, 1), kernel=kernel)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    axes=st.lists(st.sampled_from(conformance.AXES), min_size=1, max_size=6),
    width=st.floats(0.01, 3),
    kernel=st.sampled_from(["gaussian", "hypercube"]),
    dtype=st.sampled_from(conformance.DTYPES),
)
def test_any_mix_of_bounds(axes, width, kernel, dtype):
    torch.manual_seed(len(axes))
    tensors = {"x": 3 + uniform(6, len(axes)), "samples": 3 + uniform(9, len(axes))}
    tensors |= {"scale": width * (0.5 + uniform(len(axes)) / 2), "weights": uniform(9)}
    with mock.patch.object(folding, "MOST_LISTED", 0):
        conformance.check(tensors, kernel, dtype, axes=axes, gradients=width < 0.5)
