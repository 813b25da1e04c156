"""The turns that a Triton sweep takes on the device, where the host cannot see them."""

import math
from unittest import mock

import pytest
import torch

from tests import conformance
from tests.test_sweeps import Case, assert_agree, converted, in_float64, over_total
from torchparzen._engine import backends
from torchparzen._engine.backends import dense
from torchparzen._engine.problem import Pairs
from torchparzen._engine.sweep import Sums, Sweep
from torchparzen._kernels import GAUSSIAN

pytest.importorskip("triton")
from torchparzen._engine.backends.cuda import backend, layout
from torchparzen._engine.backends.cuda.launching import Call

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter


@pytest.fixture
def launched(monkeypatch):
    """The launches of sweeps, with every problem run as a large one."""
    calls, launch = [], Call.run

    def noted(call, like):
        calls.extend([call] * (call.kernel.__name__ == "sweep"))
        return launch(call, like)

    monkeypatch.setattr(backends, "SMALL_ON_GPU", 0)
    monkeypatch.setattr(Call, "run", noted)
    return calls


def run(sweep):
    return converted(backend.run(converted(sweep, lambda x: x.to(DEVICE))), torch.Tensor.cpu)


def check_forward(sweep):
    found, expected = run(sweep), dense.run(in_float64(sweep))
    assert_agree(over_total(found, expected), over_total(expected, expected), torch.float32)
    return found


def gaussian(queries, samples, **more):
    return Sweep(
        GAUSSIAN, Pairs(queries[None], samples[None], torch.ones_like(samples[:1]), **more)
    )


def test_only_faint_rows_keep_a_shift(launched):
    queries, samples = torch.randn(140, 2), torch.randn(200, 2)
    queries[-3:] += torch.tensor([[15.0], [16], [-15]])
    samples[150] = queries[-1]  # this row is faint for the first tiles only
    shift = check_forward(gaussian(queries, samples)._replace(first=True)).shift[0]
    assert (shift != 0).nonzero()[:, 0].tolist() == [137, 138]


def test_a_row_has_the_same_bits_beside_faint_rows(launched):
    queries, samples = torch.randn(9, 3), torch.randn(200, 3)
    beside = torch.cat([queries, queries[:1] + 50])
    assert torch.equal(
        run(gaussian(queries, samples)).total, run(gaussian(beside, samples)).total[:, :9]
    )


def test_a_huge_weight_late_in_the_samples_does_not_overflow(launched):
    logs = torch.zeros(1, 200).index_fill(1, torch.tensor(190), 120.0)
    check_forward(gaussian(torch.randn(9, 2), torch.randn(200, 2), log_weights=logs))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_query_that_is_a_sample_is_redone_in_that_split_alone(weighted, launched):
    samples, queries = torch.randn(768, 32), torch.randn(70, 32)
    queries[[3, 66]] = samples[[700, 5]]
    sweep = gaussian(queries, samples, log_weights=torch.randn(1, 768) if weighted else None)
    check_forward(sweep._replace(first=True, second=True))
    quick, careful = launched
    doubted = quick.arguments["doubted"]
    assert careful.arguments["form"].careful and doubted.counts.tolist() == [1, 0, 1]
    assert doubted.points[[0, 140]].tolist() == [66, 3]


@pytest.mark.parametrize("d", [16, 100, 200])
def test_far_clusters_are_all_redone(d, launched):
    points = torch.randn(60, d) / d**0.5 + 300.0 * (-1) ** torch.arange(60)[:, None]
    tensors = {"x": points[:20], "samples": points[20:], "scale": torch.ones(d)}
    conformance.check(tensors, "gaussian", torch.float32, DEVICE, backend="triton")
    assert [call.arguments["doubted"].counts.item() for call in launched] == [20, 20, 40, 40]


@pytest.mark.parametrize(("scale", "by_product"), [(1.0, True), (0.1, False)])
def test_few_features_take_products_only_if_narrow(scale, by_product, launched):
    tensors = {"x": torch.randn(20, 8), "samples": torch.randn(70, 8), "scale": torch.tensor(scale)}
    with mock.patch.object(layout, "NARROW_PAIRS", 0):
        conformance.check(
            tensors, "gaussian", torch.float32, DEVICE, centred=True, backend="triton"
        )
    working = [call for call in launched if call.arguments["inputs"].live > 0]
    assert {"factors" in call.arguments for call in working} == {by_product}


@pytest.mark.parametrize("live", [0, 5, 131, 300])
@pytest.mark.parametrize("d", [2, 20])
def test_queries_that_are_not_live_are_skipped(d, live, launched):
    case = Case("gaussian", d, given="log_weights groups", m=300, n=520)
    sweep, count = case.sweep(), torch.tensor(live)
    spoilt = sweep.pairs.queries.masked_fill(torch.arange(300)[:, None] >= live, math.nan)
    skipping = {"pairs": sweep.pairs._replace(queries=spoilt), "live": count}
    found, expected = run(sweep._replace(**skipping)), dense.run(in_float64(sweep))
    if live:
        first = [
            Sums._make(x if x is None else x[:, :live] for x in over_total(sums, expected))
            for sums in (found, expected)
        ]
        assert_agree(*first, torch.float32)

    replay = case.replay(sweep, converted(expected, torch.Tensor.float), True)
    replay.upstream.gain[:, live:] = 0
    assert_agree(run(replay._replace(**skipping)), dense.run(in_float64(replay)), torch.float32)
