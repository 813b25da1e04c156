"""What the layers above the engine do in a call, and what they leave undone."""

import inspect
import math
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torchparzen as tp
from tests import oracle
from torchparzen import _compat
from torchparzen._engine import Totals
from torchparzen._estimate import scatter, whitening


class Work(TorchDispatchMode):
    """The operations that are not views, and the most bytes that any of them returned."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0
        # A call that saw this mode would take another route, and hide its work in an operator.
        self._hidden = mock.patch.object(_compat, "count_dispatch_modes", lambda: 0)

    def __enter__(self):
        self._hidden.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._hidden.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.names.append(function.overloadpacket.__name__)
            if isinstance(result, torch.Tensor):
                self.largest = max(self.largest, result.nbytes)
        return result


@pytest.fixture
def sent(monkeypatch):
    """Replace the engine by one that does nothing, and list the operands that it is sent."""
    calls, zeros = [], torch.zeros(10**5)

    def sum_pairs(kernel, pairs, settings):
        calls.append(pairs)
        shapes = [pairs.queries.shape[:-1], (*pairs.samples.shape[:-2], 1)]
        shapes += [] if pairs.log_weights is None else [(*pairs.log_weights.shape[:-1], 1)]
        shape = torch.broadcast_shapes(*shapes)
        return Totals(zeros[: shape.numel()].view(shape), None)

    monkeypatch.setattr(whitening, "sum_pairs", sum_pairs)
    return calls


@pytest.mark.parametrize(("bandwidth", "budget"), [(0.3, 6), ("scott", 21)])
def test_the_operations_of_a_small_call(bandwidth, budget, sent):
    x, samples = torch.randn(2, 100, 2)
    with Work() as work:
        tp.log_density(x, samples, bandwidth)
    assert len(work.names) <= budget, work.names
    assert [(pairs.queries is x, pairs.samples is samples) for pairs in sent] == [(True, True)]


@pytest.mark.parametrize(
    "options",
    [
        {"bandwidth": 0.3},
        {"bandwidth": "scott"},
        {"bandwidth": tp.Bandwidth(scale_tril=torch.eye(8))},
        {"bandwidth": 0.1, "bounds": ([0] + [None] * 7, None)},
    ],
    ids=["number", "rule", "matrix", "bounds"],
)
def test_a_mixture_head_never_copies_its_samples(options, sent):
    x, samples, logits = torch.rand(64, 1, 8), torch.rand(500, 8), torch.randn(64, 500)
    with Work() as work:
        tp.log_density(x, samples, log_weights=logits, **options)
    assert {pairs.samples.shape for pairs in sent} == {samples.shape}
    assert work.largest <= logits.double().nbytes


def test_moments_and_draws_of_many_weightings_never_copy_the_samples():
    samples, weights = torch.rand(500, 8), torch.rand(100, 500)
    parzen = tp.Parzen(samples, 0.1, weights=weights)
    with Work() as work:
        found, draws = parzen.covariance_matrix, parzen.expand((3, 100)).sample((2,))
    assert work.largest <= weights.double().nbytes and draws.shape == (2, 3, 100, 8)
    assert_close(found[5], samples.T.cov(correction=0, aweights=weights[5]) + 0.01 * torch.eye(8))


@pytest.mark.parametrize("shape", [(2, 1, 3), (3, 1, 3), (1, 3, 3), (3, 3)])
def test_each_problem_draws_by_its_own_weights(shape):
    chosen = torch.randint(3, shape[:-1])
    parzen = tp.Parzen([0, 1, 2], 1e-3, weights=torch.eye(3)[chosen])
    batch = torch.broadcast_shapes((2, 1, 3), chosen.shape)
    assert torch.equal(parzen.expand(batch).sample((4,)).round().long(), chosen.expand(4, *batch))


@pytest.mark.parametrize("kernel", ["gaussian", "exponential"])
def test_queries_are_looked_at_only_after_a_result_that_is_not_finite(kernel):
    x, samples = torch.randn(4, 2), torch.randn(9, 2, requires_grad=True)
    spoilt = torch.cat([x, torch.tensor([[math.nan, math.inf], [0, -math.inf]])])
    found, expected = (tp.log_density(y, samples, 1.0, kernel=kernel) for y in (spoilt, x))
    assert_close(found, torch.cat([expected, torch.tensor([math.nan, -math.inf])]), equal_nan=True)
    assert_close(*(torch.autograd.grad(y[:4].sum(), samples) for y in (found, expected)))


@pytest.mark.parametrize("n", [9, 20_000])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([0, math.nan], r"\[1, 1\] is nan"),
        ([0, math.inf], r"\[1, 1\] is inf"),
        ([-math.inf] * 2, "all be zero"),
    ],
)
def test_bad_log_weights_are_found_through_their_normalisation(n, row, cause):
    logs = torch.full((2, n), -math.inf)
    logs[0, -1], logs[1, :2] = 0, torch.tensor(row)
    with pytest.raises(ValueError, match=cause):
        tp.log_density(0, torch.zeros(n), 1, log_weights=logs)


@pytest.mark.parametrize("n", [2**13, 2**14, 10**6])
def test_many_single_precision_weights_sum_to_one(n):
    logs = torch.full((n,), -2.3).index_fill(0, torch.tensor(0), 0)
    found = tp.Parzen(torch.zeros(n), 1, log_weights=logs)._estimate.data.log_weights
    assert abs(found.double().logsumexp(0)) < 2e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n", [50, 4097, 300_001])
@pytest.mark.parametrize(("unit", "offset"), [(1, 1e6), (1e25, 0), (1e-25, 0)])
def test_scott_s_rule_at_any_size_and_place(dtype, n, unit, offset):
    samples = ((torch.randn(n, 3).double() + offset) * unit).to(dtype)
    samples[0, 1], samples[:, 2] = (offset + 1e4) * unit, 0.1
    with Work() as work:
        found = tp.select_bandwidth(samples).scale
    varying = (samples[:, :2].double() - offset).std(0)
    expected = torch.cat([varying, varying.prod(0, True).sqrt()]) * n ** (-1 / 7)
    assert_close(found.double(), expected, atol=0, rtol=2e-7 if dtype == torch.float32 else 1e-12)
    assert work.largest <= 8 * scatter.RUN


@pytest.mark.parametrize("structure", ["diagonal", "full"])
def test_weightings_far_from_their_common_centre(structure):
    samples = torch.randn(200, 2, dtype=torch.float64)
    samples[100:] += 1e9
    samples[150:, 1] = 1e9 + 0.1
    parts = [slice(100), slice(100, 150), slice(150, 200)]
    weights = torch.zeros(3, 200, dtype=torch.float64)
    for row, part in zip(weights, parts, strict=True):
        row[part] = 1
    found = tp.select_bandwidth(samples, structure=structure, weights=weights).scale_tril
    expected = [
        tp.select_bandwidth(samples[part], structure=structure).scale_tril for part in parts
    ]
    assert_close(found, torch.stack(expected), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("matrix", [False, True])
def test_bounds_with_batches_that_only_broadcast(matrix):
    x, samples = torch.rand(2, 1, 1, 5, 2).double(), torch.rand(3, 1, 7, 2).double()
    weights, tril = (
        torch.rand(4, 7).double(),
        (0.1 + 0.2 * torch.rand(2, 1, 4, 2, 2)).tril().double(),
    )
    size = {"scale_tril": tril} if matrix else {"scale": tril.diagonal(dim1=-2, dim2=-1)}
    found = tp.log_density(x, samples, tp.Bandwidth(**size), weights=weights, bounds=(0, 1))
    expected = oracle.folded_log_density(
        x, samples, [0, 0], [1, 1], [False] * 2, 2, weights=weights, **size
    )
    assert_close(found, expected)


@pytest.mark.parametrize(
    "function",
    [
        tp.log_density, tp.density, tp.loo_log_density, tp.plan, tp.entropy, tp.mutual_information,
        tp.select_bandwidth, tp.knn_log_density, tp.learn_bandwidth, tp.Parzen, tp.nn.ParzenDensity,
        tp.nn.ParzenClassifier, tp.distributed.log_density, tp.distributed.loo_log_density,
        tp.distributed.learn_bandwidth, tp.plot.density, tp.plot.bandwidth_curve,
    ],
    ids=lambda function: f"{function.__module__}.{function.__name__}",
)  # fmt: skip
def test_a_misspelt_keyword_names_the_function_that_was_called(function):
    parameters = inspect.signature(function).parameters.values()
    required = [[0.0, 1.0] for parameter in parameters if parameter.default is parameter.empty]
    with pytest.raises(TypeError, match=rf"^{function.__name__}(\.__init__)?\(\) .* 'kernal'"):
        function(*required, kernal="tophat")


def test_a_number_as_bandwidth_keeps_its_unit_mass_when_its_tensor_is_changed():
    parzen = tp.Parzen([0.0], 1)
    parzen.bandwidth.scale.mul_(2)
    assert parzen.log_prob(1).item() == pytest.approx(-0.5 - math.log(2 * math.pi) / 2)
