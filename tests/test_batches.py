"""What a batch shares reaches the back end once, and the results are the oracle's."""

import contextlib
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import func
from torch.testing import assert_close

import torchparzen as tp
from tests import conformance, oracle
from tests.test_conformance import BACKENDS, device_for
from torchparzen._engine import batches

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


def swept(sweeps):
    return [call.args[0] for call in sweeps.call_args_list]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    varies=st.lists(st.tuples(*[st.booleans()] * 2), min_size=5, max_size=5),
    m=st.sampled_from([1, 2, 40]),
    backend=st.sampled_from(["torch", "numba"]),
    in_pieces=st.booleans(),
)
def test_any_pattern_of_sharing(varies, m, backend, in_pieces):
    torch.manual_seed(m)
    events = {"x": (m, 4), "samples": (9, 4), "scale": (4,), "weights": (9,), "per_sample": (9,)}
    tensors = {
        name: 0.5
        + torch.rand(
            *[size if flag else 1 for size, flag in zip((3, 5), flags, strict=True)], *event
        )
        for (name, event), flags in zip(events.items(), varies, strict=True)
    }
    with pytest.MonkeyPatch.context() as patch, conformance.watching(backend) as sweeps:
        if in_pieces:
            patch.setattr(batches, "tile_elements", lambda device: 20)
        conformance.check(tensors, "gaussian", torch.float64, backend=backend)
    if not any(varies[1]):
        assert {len(sweep.pairs.samples) for sweep in swept(sweeps)} == {1}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_weightings_are_the_values_of_one_sum(backend, kernel):
    tensors = conformance.Case(kernel, "diagonal", None, d=2).tensors()
    tensors["weights"] = torch.rand(2, 3, 133) * torch.tensor([1e-9, 1, 1e9])[:, None]
    with conformance.watching(backend) as sweeps:
        conformance.check(tensors, kernel, torch.float32, device_for(backend), backend=backend)
    assert {(sweep.batch, sweep.columns) for sweep in swept(sweeps)} == {(1, 6)}


@pytest.mark.parametrize("method", ["direct", "pruned"])
@pytest.mark.parametrize("scoring", ["queries", "loo"])
def test_a_weighting_that_is_faint_at_a_query_is_summed_again(method, scoring):
    samples = torch.rand(600, 2) * torch.tensor([40, 1])
    # Each weighting keeps to one end, where the other's terms are under e^-500 of its own.
    weights = torch.stack([samples[:, 0] < 8, samples[:, 0] > 32, torch.rand(600) < 0.6]).float()
    tensors = {
        "samples": samples,
        "scale": torch.tensor(0.7),
        "weights": weights + 1e-12 * weights[2],
    }
    tensors["weights"][0] = weights[0]
    tensors |= {"x": samples[:150] + 0.1} if scoring == "queries" else {}
    route = conformance.forcing(method) if method == "pruned" else contextlib.nullcontext()
    with route, conformance.watching("numba") as sweeps:
        conformance.check(tensors, "gaussian", torch.float32, gradients=False, backend="numba")
    first, again = swept(sweeps)[:2]
    assert first.columns == 3 and (first.tree is not None) == (method == "pruned")
    assert again.columns == 0
    assert method == "pruned" or 0 < again.pairs.queries.shape[1] < first.pairs.queries.shape[1]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("m", "d"), [(1, 4), (2, 4), (1, 200)])
def test_a_mixture_head_has_a_weight_for_each_pair(backend, m, d):
    tensors = conformance.Case("gaussian", "diagonal", None, d=d, n=151).tensors()
    tensors |= {"x": 3 + torch.rand(70, m, d), "weights": (3 * torch.randn(70, 151)).exp()}
    with conformance.watching(backend, as_large=m == 1) as sweeps:
        conformance.check(tensors, "gaussian", torch.float32, device_for(backend), backend=backend)
    for sweep in swept(sweeps):
        assert sweep.pairs.pair_log_weights.shape == (1, 70, 151)
        assert sweep.pairs.samples.shape == (1, 151, d)


def test_vmap_makes_more_queries_and_more_weightings():
    x, samples, weights = torch.randn(50, 4), torch.randn(90, 4), torch.rand(7, 90)

    def score(query, weights=None):
        return tp.log_density(query, samples, 0.5, weights=weights, backend="numba")

    with conformance.watching("numba") as sweeps:
        slopes = func.vmap(func.grad(score))(x)
        scores = func.vmap(score, (None, 0))(x, weights)
    assert [(s.batch, s.pairs.queries.shape[1], s.columns) for s in swept(sweeps)] == [
        (1, 50, 0),
        (1, 50, 7),
    ]
    x = x.double().requires_grad_()
    exact = {"samples": samples.double(), "scale": torch.tensor(0.5).double()}
    assert_close(scores, oracle.log_density(x, **exact, weights=weights.double()).float())
    assert_close(slopes, torch.autograd.grad(oracle.log_density(x, **exact).sum(), x)[0].float())


def test_gradients_for_each_query_far_in_the_tails():
    """The mapped replay measures by differences, where the forward sweep took products."""
    x, samples = 300 * torch.randn(100, 64), torch.randn(400, 64)

    def ours(samples, query):
        return tp.log_density(query, samples, 1.0)

    def exact(samples, query):
        return oracle.log_density(query[None], samples, scale=torch.tensor(1.0).double())[0]

    found = func.vmap(func.grad(ours), (None, 0))(samples, x).sum(1)
    expected = func.vmap(func.grad(exact), (None, 0))(samples.double(), x.double()).sum(1)
    assert (found - expected).norm() <= 1e-3 * expected.norm()


@pytest.mark.parametrize("method", ["direct", "pruned", "lattice"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_query_that_is_not_finite_disturbs_no_other(method, bad):
    x, samples = torch.randn(300, 2), torch.randn(900, 2)
    x[::7, 1] = bad
    route = contextlib.nullcontext() if method == "direct" else conformance.forcing(method)
    with route:
        found = tp.log_density(x, samples, 0.2, backend="numba")
    expected = oracle.log_density(x.double(), samples.double(), scale=torch.tensor(0.2).double())
    assert_close(found.double(), expected, atol=1e-4, rtol=1e-5, equal_nan=True)


def test_each_mapped_bandwidth_gets_a_lattice_of_its_own(monkeypatch):
    monkeypatch.setattr(batches, "tile_elements", lambda device: 300)  # explicit batches are cut
    x, samples, widths = torch.randn(90, 1), torch.randn(600, 1), torch.linspace(0.1, 0.6, 6)
    score = func.grad_and_value(lambda h: tp.log_density(x, samples, h, backend="numba").mean())
    with conformance.forcing("lattice"):
        found = func.vmap(score)(widths)
    exact = func.grad_and_value(lambda h: oracle.log_density(x, samples, scale=h).mean())
    assert_close(found, func.vmap(exact)(widths), atol=1e-4, rtol=1e-3)


def test_results_are_contiguous_however_the_batch_was_arranged():
    samples, logits = torch.rand(3, 300, 2), torch.randn(70, 300)
    assert tp.log_density(torch.rand(70, 2, 2), samples[0], 0.2, log_weights=logits).is_contiguous()
    assert tp.log_density(torch.rand(4, 1, 20, 2), samples, 0.2).is_contiguous()


def test_compile_with_a_changing_batch():
    def scores(x, samples, logits):
        head = tp.log_density(x[:, :1], samples[0], 0.3, log_weights=logits)
        return head, tp.log_density(x, samples, 0.3)

    torch.compiler.reset()
    fast = torch.compile(scores, fullgraph=True, backend="aot_eager")
    for batch in (120, 130, 140):
        tensors = torch.rand(batch, 3, 4), torch.rand(batch, 300, 4), torch.randn(batch, 300)
        assert_close(fast(*tensors), scores(*tensors))
