"""Categorical features on every route of the engine."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import torchparzen as tp
from tests import conformance, oracle
from torchparzen._engine import matches
from torchparzen._estimate.reading import Options, read_estimate


def table(n, *counts, numbers=1):
    codes = [3 * torch.randint(count, (n, 1)) for count in counts]
    return torch.cat([*codes, torch.rand(n, numbers)], 1).double()


def lengths(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def test_ten_thousand_categories_are_one_code():
    samples = torch.stack([torch.arange(10_000.0), torch.rand(10_000)], 1).double()
    x, scale = torch.tensor([[17, 0.5], [10_000, 0.5], [0.5, 0.5]]).double(), lengths(0.2, 0.1)
    with conformance.watching("torch") as sweeps:
        found = tp.log_density(x, samples, scale, categorical=[0], backend="torch")
    (sweep,) = sweeps.call_args.args
    assert sweep.pairs.samples.shape == sweep.pairs.sample_codes.shape == (1, 10_000, 1)
    assert_close(found, oracle.mixed_log_density(x, samples, [0], scale=scale))
    assert found.isneginf().tolist() == [False, True, True]


@pytest.mark.parametrize("kernel", ["gaussian", "hypercube", "student"])
def test_a_table_of_categories_alone_sums_to_one(kernel):
    samples, cells = (
        table(30, 3, 2, numbers=0),
        torch.cartesian_prod(*torch.tensor([[0, 3, 6]] * 2)),
    )
    bandwidth = tp.Bandwidth(scale=[0.5, 0.8], per_sample=1 + torch.rand(30))
    found = tp.density(cells, samples, bandwidth, categorical=[0, 1], kernel=kernel)
    assert found.sum().item() == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize("length", [1e-30, 1e30])
def test_extreme_lengths_count_or_ignore_the_category(length):
    samples, scale = torch.tensor([[0.0], [0], [0], [1]]), torch.tensor(length, requires_grad=True)
    found = tp.density(samples[2:], samples, scale, categorical=[0])
    assert_close(found, torch.tensor([0.75, 0.25] if length < 1 else [0.5, 0.5]))
    assert torch.autograd.grad(found[0], scale)[0].isfinite()


@pytest.mark.parametrize("width", [0.02, 0.7])
def test_categories_beside_bounds(width):
    x, samples, scale = table(9, 3, numbers=2), table(40, 3, numbers=2), lengths(0.6, width, width)
    found = tp.log_density(x, samples, scale, categorical=[0], bounds=([None, 0, 0], [None, 1, 1]))
    logs = oracle.mixed_log_density  # of one feature, and summed over its images below
    shifts = [(sign, 2.0 * k) for sign in (1, -1) for k in range(-3, 4)]
    images = torch.stack(
        [
            x * x.new_tensor([1, a, c]) + x.new_tensor([0, b, e])
            for a, b in shifts
            for c, e in shifts
        ]
    )
    expected = logs(images, samples, [0], scale=scale).logsumexp(0)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.sum(), scale) for y in (found, expected)))


def test_every_derivative_of_a_sweep():
    def score(numbers, scale, weights):
        x = torch.cat([codes, numbers], 1)
        return tp.log_density(x, samples, scale, categorical=[0], weights=weights, backend="torch")

    samples, (codes, numbers) = table(12, 3), table(4, 3).split(1, 1)
    weights = 1 + torch.rand(2, 12).double()  # which become the values of one sum
    for each in (weights, weights[0]):
        inputs = [numbers.clone().requires_grad_(), lengths(0.6, 0.3), each.requires_grad_()]
        with conformance.watching("torch") as sweeps:
            assert torch.autograd.gradcheck(score, inputs, check_forward_ad=True, fast_mode=True)
            assert torch.autograd.gradgradcheck(score, inputs, fast_mode=True)
        assert any(call.args[0].unlike for call in sweeps.call_args_list)


def test_local_means_carry_the_gradient_of_a_category_s_length():
    x, samples, values = table(70, 3), table(90, 3), torch.randn(90, 2).double()
    scale, found = lengths(0.6, 0.3), {}
    for backend in ("torch", "numba"):
        estimate = read_estimate(samples, scale, Options(categorical=[0], backend=backend))
        means = estimate.local_mean(values, x)
        found[backend] = means, torch.autograd.grad(means.square().sum(), scale)
    assert_close(found["numba"], found["torch"])


@pytest.mark.parametrize(
    ("counts", "numbers", "leaves_out"), [((4,), 1, True), ((2, 3), 1, False), ((2, 3), 0, True)]
)
def test_the_lattice_serves_codes_as_sums_over_matches(counts, numbers, leaves_out):
    tensors = {
        "samples": table(150, *counts, numbers=numbers),
        "scale": torch.tensor([0.4] * len(counts) + [0.1] * numbers),
    }
    tensors |= {"weights": 1 + torch.rand(150)} | ({} if leaves_out else {"x": table(40, *counts)})
    with (
        mock.patch.multiple(matches, LEAST_PAIRS=0, _pays=lambda *_: True),
        conformance.forcing("lattice") as ran,
    ):
        categorical = list(range(len(counts)))
        conformance.check(
            tensors, "gaussian", torch.float32, categorical=categorical, backend="numba"
        )
    assert {sweep.pairs.samples.shape[2] for sweep in ran} == set(
        range(1, len(counts) + numbers + 1)
    )


@pytest.mark.parametrize("backend", ["torch", "numba", "triton"])
def test_a_classifier_passes_over_a_category_that_it_never_saw(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    samples, labels, scale = table(12, 2, 2), torch.arange(12) % 2, [1e-9, 0.6, 0.3]
    options = {"categorical": [0, 1], "backend": backend}
    classifier = tp.nn.ParzenClassifier(samples.to(device), labels.to(device), scale, **options)
    x = torch.cat([samples[:3], samples[:3]])
    x[:3, 0] = 7

    def expected(x, first):
        columns, lengths = range(first, 3), torch.tensor(scale[first:], dtype=torch.float64)
        rows, coded = (y[:, columns] for y in (x, samples)), list(range(2 - first))
        weights = torch.stack([1 - labels, labels]).double()
        return oracle.mixed_log_density(*rows, coded, weights, scale=lengths).T.log_softmax(1)

    with conformance.watching(backend) as sweeps:
        found = classifier(x.to(device)).cpu()
    assert sweeps.called
    assert_close(found, torch.cat([expected(x[:3], 1), expected(x[3:], 0)]))
