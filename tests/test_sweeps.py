"""The fused back ends answer every kind of sweep as the dense one does in float64."""

import importlib
import math
from typing import NamedTuple

import pytest
import torch

from tests.conformance import SIZE_LIMITS
from torchparzen._engine.backends import dense
from torchparzen._engine.methods.pruned import Pruned
from torchparzen._engine.problem import PAIR_AXES, Pairs
from torchparzen._engine.sweep import Drift, Sums, Sweep, Upstream
from torchparzen._kernels import KERNELS

BACKENDS = ["numba", "triton"]
SINGLE, DOUBLE = torch.float32, torch.float64
TOLERANCE = {SINGLE: 1e-4, DOUBLE: 1e-10}
EVERYTHING = "queries samples width log_weights stretch"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # NumPy's


def converted(record, convert):
    """A record of tensors, or of such records, with each tensor converted."""
    if isinstance(record, tuple):
        return record._make(converted(field, convert) for field in record)
    return convert(record) if isinstance(record, torch.Tensor) else record


def in_float64(sweep):
    return converted(sweep, lambda x: x.double() if x.is_floating_point() else x)


@pytest.fixture(params=BACKENDS)
def run(request, monkeypatch):
    """A back end's entrance, which takes and returns tensors on the CPU."""
    pytest.importorskip(request.param)
    folder = {"numba": "cpu", "triton": "cuda"}[request.param]
    backend = importlib.import_module(f"torchparzen._engine.backends.{folder}.backend")
    monkeypatch.setattr(f"torchparzen._engine.backends.{SIZE_LIMITS[request.param]}", 0)
    if folder == "cpu" or not torch.cuda.is_available():
        return backend.run

    def on_the_card(sweep):
        sums = backend.run(converted(sweep, lambda x: x if x.is_meta else x.cuda()))
        return converted(sums, torch.Tensor.cpu)

    return on_the_card


class Case(NamedTuple):
    kernel: str
    d: int
    dtype: torch.dtype = SINGLE
    given: str = ""  # of log_weights, stretch, pair_log_weights and groups
    columns: int = 0
    batched: str = ""  # the operands that the batch does not share
    drifting: str = ""
    m: int = 19
    n: int = 37
    pruned: bool = False

    def __str__(self):
        fields = (str(field).removeprefix("torch.") for field in self if field)
        return "-".join(fields).replace(" ", "+")

    def draw(self, name, axes):
        """Uniform on (-1, 1), with a batch of two if `name` is batched."""
        sizes = {"m": self.m, "n": self.n, "d": self.d, "c": self.columns, "l": 0, "f": 0}
        batch = 2 if name in self.batched.split() else 1
        return 2 * torch.rand(batch, *[sizes[axis] for axis in axes], dtype=self.dtype) - 1

    def sweep(self):
        x = Pairs(*map(self.draw, Pairs._fields, PAIR_AXES, strict=True))
        # Most queries have some samples inside a compact kernel, but not all of them.
        reach = {"gaussian": 0.15 * self.d**0.5, "hypercube": 3.2}.get(self.kernel, self.d**0.5)
        optional = {
            "log_weights": (3 * x.log_weights).masked_fill(x.log_weights < -0.7, -math.inf),
            "stretch": 1 + 0.3 * x.stretch,
            "pair_log_weights": x.pair_log_weights.masked_fill(x.pair_log_weights > 0.7, -math.inf),
        }
        optional["pair_log_weights"][:, 0] = -math.inf  # an empty sum
        pairs = Pairs(
            x.queries + 3,
            x.samples + 3,
            reach * (1 + 0.1 * x.width) / (4 if self.pruned else 1),
            values=x.values if self.columns else None,
            **{name: optional[name] for name in self.given.split() if name != "groups"},
        )
        if "groups" in self.given:
            groups = [(3 * side).long() for side in (x.query_groups, x.sample_groups)]
            pairs = pairs._replace(query_groups=groups[0], sample_groups=groups[1])
        moments = not KERNELS[self.kernel].flat
        return Sweep(
            KERNELS[self.kernel], pairs, first=moments, second=moments, carried=self.columns > 0
        )

    def replay(self, sweep, forward, owns_samples):
        """Gains that are of the size of one over the total, as those of a log sum are."""
        unit = forward.total.reciprocal().nan_to_num(posinf=0)
        value_gain = self.draw("", "mc") * unit[..., None] if self.columns else None
        drift = None
        if self.drifting:
            axes = dict(zip(Pairs._fields, PAIR_AXES, strict=True))
            rates = {name: self.draw(f"{name}_rate", axes[name]) for name in self.drifting.split()}
            drift = Drift(self.draw("centre", "m"), self.draw("", "m") * unit, **rates)
        return sweep._replace(
            upstream=Upstream(forward.shift, forward.total, self.draw("", "m") * unit, value_gain),
            drift=drift,
            owns_samples=owns_samples,
            carried=sweep.carried and owns_samples,
            terms=sweep.pairs.pair_log_weights is not None and owns_samples,
        )


ALL = "log_weights stretch pair_log_weights groups"
CASES = [
    Case("gaussian", 2, m=1, n=1),
    Case("gaussian", 2, given="log_weights", columns=1, m=131, batched="log_weights"),
    Case("gaussian", 2, given="pair_log_weights", columns=3, m=3, n=520, batched="queries"),
    Case("gaussian", 2, given="groups", columns=35, m=9, n=11, batched="width values"),
    Case("gaussian", 5, given=ALL, columns=7, batched="samples stretch sample_groups"),
    Case("gaussian", 5, DOUBLE, "pair_log_weights", m=515, n=3, batched="pair_log_weights"),
    Case("gaussian", 20, given=ALL, columns=2, m=67, batched="samples values query_groups"),
    Case("gaussian", 20, m=5, n=515, batched="queries"),
    Case("gaussian", 20, DOUBLE, ALL, columns=2, m=9, n=11, batched="width"),
    Case("gaussian", 70, given="log_weights", n=70),
    Case("gaussian", 140, given="log_weights", m=5, n=1100),
    Case("exponential", 70, DOUBLE, "stretch", m=9, n=40),
    Case("exponential", 2, given="stretch", columns=20, m=9, n=11),
    Case("biweight", 2, columns=2, batched="values"),
    Case("biweight", 5, DOUBLE, "pair_log_weights stretch"),
    Case("biweight", 20, given="log_weights groups", columns=3, batched="width"),
    Case("hypercube", 2, DOUBLE, ALL, columns=2, batched="queries"),
    Case("hypercube", 20, DOUBLE, columns=1, m=9, n=11),
    Case("gaussian", 2, drifting="queries", batched="queries_rate"),
    Case("gaussian", 2, given="log_weights", drifting="samples width log_weights", m=3, n=520),
    Case("gaussian", 5, given="log_weights stretch groups", drifting=EVERYTHING, batched="samples"),
    Case("gaussian", 5, DOUBLE, "stretch", drifting="stretch", batched="centre stretch_rate"),
    Case("gaussian", 20, given="log_weights stretch", drifting=EVERYTHING, batched="width_rate"),
    Case("gaussian", 20, DOUBLE, drifting="samples", m=9, n=11),
    Case("gaussian", 2, given="log_weights groups", columns=2, m=70, n=530, pruned=True),
    Case("gaussian", 2, DOUBLE, "log_weights stretch", drifting=EVERYTHING, n=140, pruned=True),
    Case("biweight", 2, DOUBLE, "stretch", columns=1, m=140, n=70, pruned=True),
    Case("hypercube", 5, DOUBLE, "log_weights", m=70, n=140, pruned=True),
]


def assert_agree(found, expected, dtype):
    for name, a, b in zip(Sums._fields, found, expected, strict=True):
        assert (a is None) == (b is None), name
        if b is not None:
            allowed = TOLERANCE[dtype] * b.abs().max().item()
            torch.testing.assert_close(
                a.double(), b, rtol=0, atol=allowed, msg=f"{name}: {{}}".format
            )


def over_total(sums, reference):
    """Each query's sums over the reference's total, whichever shift a back end chose."""
    factor = (sums.shift.double() - reference.shift).exp2() / reference.total
    factor = factor.where(reference.total > 0, 1)
    rest = (x if x is None else x * factor[..., None] for x in sums[2:])
    return Sums(None, sums.total * factor, *rest)


def as_compiled(backend, case):
    """Numba compiles for each small number of features, so one case stands for five of them."""
    is_spared = backend == "numba" and case.d == 5 and case.given != ALL
    return case._replace(d=2) if is_spared else case


@pytest.mark.parametrize(
    ("run", "case"),
    [(backend, as_compiled(backend, case)) for backend in BACKENDS for case in CASES],
    ids=str,
    indirect=["run"],
)
def test_every_sum_matches_the_dense_sweep(case, run):
    sweep, trees = case.sweep(), []

    def watched(sweep):
        trees.append(sweep.tree is not None)
        return run(sweep)

    route = Pruned(watched, sweep.pairs) if case.pruned else watched
    forward, expected = route(sweep), dense.run(in_float64(sweep))
    assert (expected.total > 0).float().mean() > 0.5
    assert_agree(over_total(forward, expected), over_total(expected, expected), case.dtype)
    for owns_samples in (False, True):
        replay = case.replay(sweep, forward, owns_samples)
        assert_agree(route(replay), dense.run(in_float64(replay)), case.dtype)
    assert trees == [case.pruned] * 3


@pytest.mark.parametrize("owns_samples", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        Case("gaussian", 2, given="log_weights", drifting="queries"),
        Case("gaussian", 5, given="pair_log_weights stretch", columns=2),
        Case("gaussian", 20, given="log_weights", drifting="queries"),
    ],
    ids=str,
)
def test_replays_repeat_the_forward_terms_in_the_far_tails(case, owns_samples, run):
    """Log terms are near -1e8, so one that was rounded differently is off by a large factor."""
    sweep = case.sweep()._replace(first=False, second=False)
    sweep = sweep._replace(pairs=sweep.pairs._replace(queries=1000 * sweep.pairs.queries))
    forward = run(sweep)
    replay = case.replay(sweep._replace(first=True), forward, owns_samples)
    one, upstream = torch.ones_like(forward.total), replay.upstream
    if case.drifting:
        gains = {
            "upstream": upstream._replace(gain=0 * one),
            "drift": replay.drift._replace(gain=one),
        }
    else:
        gains = {"upstream": upstream._replace(gain=one, value_gain=0 * upstream.value_gain)}
    assert forward.total.sum() > case.m / 2
    torch.testing.assert_close(run(replay._replace(**gains)).total.sum(), forward.total.sum())


def test_a_tree_skips_far_samples(run):
    samples = torch.rand(1, 384, 2) + 100 * (torch.arange(384) >= 192)[:, None]
    values = torch.ones(1, 384, 1).masked_fill(samples[..., :1] > 50, math.nan)
    pairs = Pairs(torch.rand(1, 5, 2), samples, torch.ones(1, 2), values=values)
    sums = Pruned(run, pairs)(Sweep(KERNELS["gaussian"], pairs, carried=True))
    torch.testing.assert_close(sums.carried[..., 0], sums.total)


@pytest.mark.parametrize(
    "case",
    [
        Case("gaussian", 2),
        Case("gaussian", 20, n=17),
        Case("biweight", 2, columns=2),
    ],
    ids=str,
)
def test_a_query_that_is_not_finite_spoils_only_its_own_row(case, run):
    sweep = case.sweep()
    queries = sweep.pairs.queries.clone()
    queries[0, -3:, 0] = torch.tensor([math.inf, -math.inf, math.nan])
    clean, spoilt = run(sweep), run(sweep._replace(pairs=sweep.pairs._replace(queries=queries)))
    assert not (spoilt.total[0, -3:].log2() + spoilt.shift[0, -3:]).isfinite().any()
    for a, b in zip(clean, spoilt, strict=True):
        assert a is None or torch.equal(a[0, :-3], b[0, :-3])


FAULTS = {
    "length": lambda x: torch.cat([x, x], -1),
    "dtype": lambda x: x.double() if x.is_floating_point() else x.int(),
    "device": lambda x: x.to("meta"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("record", "field"),
    [
        ("pairs", "width"),
        ("pairs", "log_weights"),
        ("pairs", "query_groups"),
        ("upstream", "shift"),
        ("drift", "samples"),
        ("tree", "low"),
        ("tree", "home"),
    ],
)
def test_a_tensor_that_a_kernel_would_misread_is_refused(record, field, fault, run):
    case = Case("gaussian", 2, given="log_weights groups", drifting="samples")
    sweep = case.sweep()

    def spoil_and_run(sweep):
        tensors = getattr(sweep, record)
        tensors = tensors._replace(**{field: FAULTS[fault](getattr(tensors, field))})
        return run(sweep._replace(**{record: tensors}))

    with pytest.raises(ValueError, match=f"{field} is torch"):
        Pruned(spoil_and_run, sweep.pairs)(case.replay(sweep, dense.run(sweep), True))
