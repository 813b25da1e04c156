"""Derivatives stay right beside weights of zero and values near overflow."""

import math
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torchparzen as tp
from tests import conformance, oracle
from torchparzen._estimate import folding

HUGE = 3e38


def derivatives(function, tensors):
    """The values, the gradients of their sum, and those gradients' own along a fixed direction."""
    tensors = [x.clone().requires_grad_() for x in tensors]
    result = function(*tensors)
    result = result.masked_fill(result == -math.inf, 0)
    first = torch.autograd.grad(result.sum(), tensors, create_graph=True, materialize_grads=True)
    along = sum((x * torch.arange(x.numel()).view(x.shape).cos().to(x)).sum() for x in first)
    return result, *first, *torch.autograd.grad(along, tensors, materialize_grads=True)


def assert_near(found, expected, share=2e-3):
    for index, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert (a.cpu() - b).norm() <= share * b.norm() + 1e-5, index


def form_of(name, factor, factors):
    if name == "scale_tril":
        return {"scale_tril": factor.tril()}
    return {"scale": factor.diagonal(), "per_sample": factors if name == "per_sample" else None}


def check_beside_huge(kernel, form, size, query, sample, d=2, device="cpu", **options):
    """Row 1 of each side is huge, and the oracle never sees it."""
    generator = torch.Generator().manual_seed(0)
    x, samples = torch.rand(2, size, d, generator=generator)
    x[1, 0], samples[1, 0] = query, sample
    factor = (torch.eye(d) + 0.1 * torch.ones(d, d).tril(-1) / d) * 0.6 * math.sqrt(d)
    tensors = x, samples, factor, torch.rand(size, generator=generator) + 0.7
    rest, kept = torch.arange(size) != 1, (torch.arange(size) != 1) | (abs(sample) <= 1)

    def ours(x, samples, factor, factors):
        bandwidth = tp.Bandwidth(**form_of(form, factor, factors))
        return tp.log_density(x, samples, bandwidth, kernel=kernel, **options)[rest]

    def exact(x, samples, factor, factors):
        x, window = x[rest], form_of(form, factor, factors[kept])
        logs = oracle.log_density(x, samples[kept], kernel, **window)
        if "bounds" in options:
            logs = oracle.folded_log_density(
                x, samples[kept], [0] * d, [math.inf] * d, [False] * d, kernel=kernel, **window
            )
        return logs + math.log(kept.sum().item() / size)

    found = derivatives(ours, [x.to(device) for x in tensors])
    assert_near(found, derivatives(exact, [x.double() for x in tensors]))


SIZES = st.sampled_from([0.5, 1e15, -1e15, 1e23, -1e23, HUGE, -HUGE])


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(oracle.KERNELS),
    st.sampled_from(["scale", "per_sample", "scale_tril"]),
    SIZES,
    SIZES,
)
def test_a_huge_point_spoils_no_other_row_of_a_small_problem(kernel, form, query, sample):
    check_beside_huge(kernel, form, 7, query, sample)


@pytest.mark.parametrize(
    ("query", "sample"), [(HUGE, 0.5), (0.5, HUGE), (HUGE, -HUGE), (1e15, 0.5)]
)
@pytest.mark.parametrize("route", ["torch", "direct", "pruned", "lattice"])
def test_nor_of_a_swept_one(route, query, sample):
    forced = conformance.forcing(route, sample <= 1) if route in ("pruned", "lattice") else None
    with forced or nullcontext():
        backend = "torch" if route == "torch" else "numba"
        check_beside_huge("gaussian", "scale", 200, query, sample, backend=backend)


@pytest.mark.parametrize(("kernel", "listed"), [("gaussian", 0), ("gaussian", 2), ("biweight", 2)])
@pytest.mark.parametrize(("query", "sample"), [(HUGE, 0.5), (0.5, HUGE)])
def test_nor_above_a_bound(kernel, listed, query, sample, monkeypatch):
    monkeypatch.setattr(folding, "MOST_LISTED", listed)  # with none, images are summed in the pairs
    check_beside_huge(kernel, "scale", 7, query, sample, bounds=(0, None))


def test_nor_the_mass_in_another_box():
    def mass(rows):
        return lambda corners, *estimate: tp.Parzen(*estimate).box_prob(corners[:rows], HUGE)[0]

    tensors = torch.tensor([[0, 0], [HUGE, 0]]), torch.randn(9, 2), torch.tensor([0.3, 0.4])
    assert_near(derivatives(mass(2), tensors), derivatives(mass(1), [x.double() for x in tensors]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # NumPy's, in the interpreter
def test_nor_in_triton():
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    check_beside_huge("gaussian", "per_sample", 4, HUGE, -HUGE, device=device, backend="triton")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("backend", "kernel", "form", "n"),
    [
        ("auto", "gaussian", "per_sample", 100),
        ("auto", "gaussian", "scale_tril", 100),
        ("auto", "exponential", "per_sample", 100),
        ("numba", "gaussian", "per_sample", 100),
        ("torch", "gaussian", "per_sample", 300),
    ],
)
def test_trainable_zero_weights_change_no_other_derivative(backend, kernel, form, n, dtype):
    for _ in range(3):
        samples, weights = torch.randn(n, 1).exp().to(dtype), torch.randn(n).relu().to(dtype)
        samples[0], weights[0] = samples.max() + 4, 0  # where its share would dwarf all others
        tensors = (
            samples + 0.01,
            samples,
            samples.new_full((1, 1), 0.2),
            samples[:, 0].cos() / 4 + 1,
        )
        trained = weights.clone().requires_grad_()

        def ours(x, samples, factor, factors, weights=trained):
            window = tp.Bandwidth(**form_of(form, factor, factors))
            options = {"kernel": kernel, "weights": weights, "backend": backend}
            return tp.log_density(x, samples, window, **options)

        def exact(x, samples, factor, factors, weights=weights):
            window = form_of(form, factor, factors)
            return oracle.log_density(x, samples, kernel, weights.double(), **window)

        assert_near(derivatives(ours, tensors), derivatives(exact, [x.double() for x in tensors]))
        assert torch.autograd.grad(ours(*tensors).sum(), trained)[0].isfinite().all()


def test_a_zero_weights_gradient_is_true_until_it_overflows():
    samples, roots = torch.tensor([0.0, 1.0, 20.0]), torch.tensor([1.0, 0, 0], requires_grad=True)
    (weights := roots.square()).retain_grad()
    tp.log_density(torch.tensor([1.0, 20.0]), samples, 1.0, weights=weights).sum().backward()
    largest = torch.finfo(torch.float32).max
    assert_close(weights.grad[1:], torch.tensor([math.exp(0.5) + math.exp(19.5) - 2, largest]))
    assert_close(roots.grad, torch.zeros(3))
