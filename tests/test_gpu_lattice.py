"""The lattice as a GPU runs it: with little host work, and in a module with no read."""

import contextlib
import copy
import math
from unittest import mock

import pytest
import torch

import torchparzen as tp
from tests import oracle
from tests.test_lean_calls import Work
from torchparzen._engine import backends, dispatch, plans
from torchparzen._engine.methods import lattice
from torchparzen._estimate import estimate

pytest.importorskip("triton")
from torchparzen._engine.backends.cuda import backend
from torchparzen._engine.backends.cuda.launching import Call

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
READS = {"_local_scalar_dense", "nonzero", "equal", "is_nonzero"}


class Seen:
    """What the engine has done since it was last asked."""

    def __init__(self):
        self.lattice, self.exact, self.fits, self.operations, self.launches = [], [], 0, [], 0

    def take(self):
        taken = copy.copy(self)
        self.__init__()
        return taken


@pytest.fixture
def seen(monkeypatch):
    """Plan a few hundred points as if they were many, and never prune unless a test allows it."""
    found, work = Seen(), Work()
    costs = backends.TritonBackend.costs._replace(pair=1e4, pruning_setup=math.inf)
    monkeypatch.setattr(backends.TritonBackend, "costs", costs)
    route, sweep_lattice, run = dispatch.Route.__call__, lattice.Lattice.__call__, backend.run
    launch, fit = Call.run, lattice.fit_grid

    def counted_route(*given):
        with work:
            sums = route(*given)
        found.operations += work.names
        work.names.clear()
        return sums

    def counted_launch(*given):
        before, arguments = len(work.names), launch(*given)
        del work.names[before:]  # the interpreter's own
        found.launches += 1
        return arguments

    def counted_fit(*given):
        found.fits += 1
        return fit(*given)

    def noted_lattice(runner, sweep):
        found.lattice.append(sweep)
        return sweep_lattice(runner, sweep)

    def spoilt_past_live(sweep):
        found.exact.append(sweep)
        sums, before = run(sweep), len(work.names)
        if sweep.live is not None and sweep.owns_samples:
            assert not sweep.upstream.gain[:, sweep.live :].any()
        elif sweep.live is not None:
            sums = sums._make(x if x is None else x.clone() for x in sums)
            for part in filter(torch.is_tensor, sums):
                part[:, sweep.live :] = math.nan
        del work.names[before:]
        return sums

    monkeypatch.setattr(estimate, "log_density_at_once", lambda *_: None)
    monkeypatch.setattr(dispatch.Route, "__call__", counted_route)
    monkeypatch.setattr(Call, "run", counted_launch)
    monkeypatch.setattr(lattice, "fit_grid", counted_fit)
    monkeypatch.setattr(lattice.Lattice, "__call__", noted_lattice)
    monkeypatch.setattr(backend, "run", spoilt_past_live)
    return found


def points(count, d=1, dtype=torch.float32):
    """The second is so far from the rest that no lattice can serve it."""
    rows = torch.randn(count, d, dtype=dtype, device=DEVICE)
    rows[1] = 9 if count % 2 else -9
    return rows


def layer_of(samples, bandwidth=0.4, **options):
    return tp.nn.ParzenDensity(samples, bandwidth, backend="triton", **options)


def assert_exact(layer, x=None, groups=None):
    """Hold a module's values and gradients to the promise; with no queries, leaving rows out."""
    found = layer.loo_log_density(groups) if x is None else layer(x)
    samples, bandwidth = layer.samples.cpu().double(), layer.bandwidth
    tril, logs = bandwidth.scale_tril.cpu().double(), layer.log_weight_offsets
    if x is None and groups is None:
        groups = torch.arange(samples.shape[-2])
    expected = oracle.log_density(
        samples if x is None else x.cpu().double(),
        samples,
        weights=None if logs is None else logs.cpu().double().exp(),
        groups=groups,
        scale_tril=tril,
    )
    log_volume = tril.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)
    peak = oracle.log_peak("gaussian", samples.shape[-1]) - log_volume
    assert ((found.cpu() - expected).abs() <= oracle.allowance(expected, found.dtype, peak)).all()

    leaves = [*layer.parameters(), *([x] if x is not None and x.requires_grad else [])]
    upstream = torch.randn_like(expected)
    wanted = torch.autograd.grad(expected, leaves, upstream)
    actual = torch.autograd.grad(found, leaves, upstream.to(found))
    for got, want in zip(actual, wanted, strict=True):
        assert (got - want).norm() <= (1e-3 if found.dtype == torch.float32 else 1e-8) * want.norm()
    return found


@pytest.mark.parametrize("scoring", ["queries", "loo"])
@pytest.mark.parametrize(
    ("d", "dtype", "options"),
    [
        (1, torch.float32, {}),
        (1, torch.float64, {"learn_weights": True}),
        (2, torch.float32, {"learn_weights": True, "structure": "full"}),
        (3, torch.float32, {}),
    ],
    ids=str,
)
def test_a_module_reads_only_in_its_first_call(seen, d, dtype, options, scoring):
    layer = layer_of(points(40, d, dtype), 0.8, learn_samples=True, **options)
    x = points(31, d, dtype).mul_(1.5).requires_grad_() if scoring == "queries" else None
    first = assert_exact(layer, x)
    assert seen.take().fits == 1
    assert torch.equal(first, assert_exact(layer, x))
    assert [sweep.owns_samples for sweep in seen.lattice] == [False, True]
    assert [0 < sweep.live < 10 for sweep in seen.exact] == [True, True]
    assert not seen.fits and not READS & set(seen.operations)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.samples.data.add_(7),
        lambda layer: layer.samples.data.mul_(6),
        lambda layer: layer.samples.data[::2].add_(1e4),
        lambda layer: layer.raw_bandwidth.data.sub_(2),
        lambda layer: layer.raw_bandwidth.data.add_(2),
    ],
    ids=["moved", "spread out", "half gone", "narrower", "wider"],
)
def test_a_plan_that_is_out_of_date_gives_no_wrong_number(seen, change):
    layer = layer_of(torch.randn(150, 1, device=DEVICE), learn_samples=True)
    x = torch.linspace(-20, 20, 130, device=DEVICE)[:, None]
    layer(x / 20), layer.loo_log_density(), seen.take()
    change(layer)
    assert_exact(layer, x), assert_exact(layer)
    assert len(seen.lattice) == 4 and not seen.fits


def test_when_a_module_plans_again(seen, monkeypatch):
    monkeypatch.setattr(plans, "STEPS_PER_PLAN", 3)
    layer, x = layer_of(points(60)), points(21)

    def plans_again(module=layer):
        module(x).sum().backward()
        taken = seen.take()
        assert taken.lattice
        return bool(taken.fits)

    assert plans_again()
    optimiser = torch.optim.SGD(layer.parameters(), 1e-6)
    assert [optimiser.step() or plans_again() for _ in range(4)] == [False, False, True, False]
    layer.samples.add_(0.1)
    assert plans_again() and not plans_again()
    layer.load_state_dict(layer_of(points(60)).state_dict())
    assert plans_again() and plans_again(copy.deepcopy(layer))
    with torch.inference_mode():
        assert torch.equal(layer_of(layer.samples)(x), layer(x))


def test_each_problem_of_a_batch_has_its_own_plan(seen):
    apart = torch.tensor([0.0, 500.0], device=DEVICE)[:, None, None]
    assert_exact(layer_of(points(60) + apart), points(21) + apart)
    assert seen.fits == 2 and [sweep.live < 5 for sweep in seen.exact] == [True, True]


def test_a_module_sums_groups_exactly(seen):
    layer = layer_of(points(60))
    layer.loo_log_density(), seen.take()
    assert_exact(layer, groups=torch.arange(60) % 7)
    assert not seen.lattice and not READS & set(seen.operations)


@pytest.mark.parametrize(
    ("bandwidth", "reach", "method"),
    [(0.4, 1, "lattice"), (1e-4, 1, "pruned"), (0.02, 30, "pruned")],
    ids=["friendly", "a tiny bandwidth", "queries far outside"],
)
def test_a_module_prunes_what_a_lattice_would_not_serve(seen, bandwidth, reach, method):
    costs = backends.TritonBackend.costs._replace(pruning_setup=2e6)
    layer = layer_of(torch.randn(300, 1, device=DEVICE), bandwidth)
    x = reach * torch.randn(200, 1, device=DEVICE)
    with mock.patch.object(backends.TritonBackend, "costs", costs), torch.no_grad():
        first, _ = layer(x), seen.take()
        assert torch.equal(first, layer(x))
    assert bool(seen.lattice) == (method == "lattice") == (seen.exact[0].tree is None)
    assert not seen.fits


@pytest.mark.skipif(DEVICE == "cuda", reason="counts the branches that CPU tensors take")
@pytest.mark.parametrize(("job", "budget"), [("function", 53), ("module", 50), ("training", 89)])
def test_the_host_work_of_the_lattice(seen, job, budget):
    """Of the engine, with the exact sum of a few queries. On a card it rivals the kernels' time."""
    x, samples = points(21, 2), points(30, 2)
    layer = layer_of(samples, 0.8, learn_samples=True)
    for _ in range(2):
        seen.take()
        with contextlib.nullcontext() if job == "training" else torch.no_grad():
            found = (
                tp.log_density(x, samples, 0.8, backend="triton") if job == "function" else layer(x)
            )
        if job == "training":
            found.sum().backward()
    assert seen.lattice and seen.exact
    assert len(seen.operations) + 3 * seen.launches <= budget, seen.operations


@pytest.mark.parametrize(
    ("n", "d", "bandwidth", "method"),
    [
        (30_000, 2, 0.2, "direct"),
        (10**5, 2, 0.15, "lattice"),
        (10**5, 3, 0.2, "lattice"),
        (10**6, 1, 0.06, "lattice"),
        (10**6, 2, 0.1, "lattice"),
        (10**6, 3, 0.14, "lattice"),
        (10**6, 2, 1e-4, "pruned"),
    ],
)
def test_the_cost_model_of_a_card(n, d, bandwidth, method):
    x, samples = torch.randn(2, n, d, device=DEVICE)
    assert tp.plan(x, samples, bandwidth, backend="triton") == ("triton", method)
