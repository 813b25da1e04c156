"""The Triton neighbour search, against sorted distances."""

import math

import pytest
import torch
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle
from tests.test_lean_calls import Work
from torchparzen._engine import backends, kth_nearest

pytest.importorskip("triton")
from torchparzen._engine.backends.cuda import nearest
from torchparzen._engine.backends.cuda.launching import Call

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SINGLE, DOUBLE = torch.float32, torch.float64
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


@pytest.fixture
def launched(monkeypatch):
    """Take the Triton back end on any device, and list its launches."""
    calls, run = [], Call.run
    monkeypatch.setattr(backends, "choose", lambda *_: backends.BY_NAME["triton"])
    monkeypatch.setattr(Call, "run", lambda call, like: calls.append(call) or run(call, like))
    return calls


def check(shapes, k, dtype, levels):
    """Small integers have exact distances, and few levels give many ties."""
    queries, samples = (torch.randint(levels, shape).to(DEVICE) for shape in shapes)
    rows = kth_nearest(queries.to(dtype), samples.to(dtype), k)
    distances = (queries[..., None, :] - samples[..., None, :, :]).square().sum(-1)
    found = distances.gather(-1, rows[..., None])[..., 0]
    assert torch.equal(found, distances.sort().values[..., k - 1])


@pytest.mark.parametrize("levels", [3, 500])
@pytest.mark.parametrize(
    ("shapes", "k", "dtype"),
    [
        ([(4, 3), (531, 3)], 3, SINGLE),
        ([(2, 2, 17), (41, 17)], 10, SINGLE),
        ([(2, 2, 2), (2, 300, 2)], 4, DOUBLE),
        ([(2, 1), (3, 9, 1)], 9, DOUBLE),
        ([(1, 1), (1, 1)], 1, SINGLE),
        ([(2, 2), (1500, 2)], 39, SINGLE),
        ([(2, 2), (700, 2)], 700, SINGLE),
    ],
)
def test_the_kth_sample_is_found(shapes, k, dtype, levels, launched):
    check(shapes, k, dtype, levels)
    assert [call.kernel for call in launched] == [nearest.measure_runs, nearest.search_runs]


@pytest.mark.parametrize("levels", [2, 500])
@pytest.mark.parametrize(
    ("constants", "launches"),
    [
        ({"RUN_COST": 200, "PROGRAMS": 7}, 2),
        ({"STEP": 4, "SEARCH_BLOCK": 32, "RUN_COST": 0.5, "QUERY_BYTES": 8}, 2),
        ({"KEY_ELEMENTS": 2 * 128}, 12),
        ({"KEY_ELEMENTS": 6 * 128}, 4),
    ],
    ids=["long runs", "many runs and tiles", "queries in turns", "problems in turns"],
)
def test_any_division_of_the_work(constants, launches, levels, launched, monkeypatch):
    for name, value in constants.items():
        monkeypatch.setattr(nearest, name, value)
    check([(3, 3, 2), (3, 333, 2)], 3, SINGLE, levels)
    assert len(launched) == launches


@pytest.mark.skipif(DEVICE == "cpu", reason="too large for the interpreter")
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
@pytest.mark.parametrize(("d", "k", "levels"), [(3, 10, 500), (3, 173, 9), (8, 1, 500)])
def test_many_programs(d, k, levels, dtype, launched):
    check([(600, d), (30_001, d)], k, dtype, levels)
    assert launched


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_the_density_in_any_unit(unit, launched):
    x, samples = (unit * torch.randn(size, 3, device=DEVICE) for size in (3, 200))
    radius = (x.double()[:, None] - samples).norm(dim=-1).sort().values[:, 4]
    expected = math.log(5 / 200) + oracle.log_peak("tophat", 3) - 3 * radius.log()
    assert_close(tp.knn_log_density(x, samples, 5), expected.float())
    assert launched


def test_distances_that_overflow_still_name_a_sample(launched):
    queries = torch.tensor([[3e38], [math.inf]], device=DEVICE)
    rows = kth_nearest(queries, torch.randn(70, 1, device=DEVICE), 2)
    assert launched and ((rows >= 0) & (rows < 70)).all()


def test_the_host_work_of_a_search(launched, monkeypatch):
    def skip(call, like):
        if "out" in call.arguments:
            call.arguments["out"].zero_()

    monkeypatch.setattr(Call, "run", skip)
    x, samples = torch.randn(2, 500, 3, device=DEVICE)
    with Work() as work:
        tp.knn_log_density(x, samples, 10)
    assert len(work.names) <= (35 if x.is_cpu else 40), work.names
