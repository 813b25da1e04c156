"""Pick among the direct, pruned and lattice routes by their estimated time."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._engine import backends, lattice, pruned
from torchparzen._engine.methods.grid import PRECISION, Grid, fit_grid
from torchparzen._engine.methods.ordering import OrderMemo, probe
from torchparzen._engine.problem import Runner, Sums, Sweep
from torchparzen._kernels import GAUSSIAN

METHODS = ("auto", "direct")
MAX_NODES = 2**25


class Plan(NamedTuple):
    """How a call is evaluated.

    Attributes
    ----------
    backend : {"torch", "numba", "triton"}
    method : {"direct", "pruned", "lattice"}
    """

    backend: str
    method: str


@dataclass(frozen=True)
class Settings:
    """The caller's say in how a reduction runs."""

    method: str = "auto"
    backend: str = "auto"
    may_sync: bool = True  # whether the host may wait for a GPU in order to read values
    memo: OrderMemo | None = None
    floor: Tensor | None = None  # (batch, m), log sums that the results will be added to

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method={self.method!r} is unknown; choose one of {METHODS}.")
        if self.backend not in backends.BACKENDS:
            raise ValueError(
                f"backend={self.backend!r} is unknown; choose one of {backends.BACKENDS}."
            )


class Costs(NamedTuple):
    """Nanoseconds in float32. Only their ratios matter, so threads do not enter."""

    pair: float  # the kernel, for one pair
    feature: float  # one feature of one pair
    ordering: float  # ordering and permuting one point
    window: float  # spreading or gathering one point, before the nodes of its window
    window_node: float
    node: float  # keeping one node of a lattice
    setup: float  # the fixed cost of any route but the direct one


COSTS = {
    "numba": Costs(0.045, 0.008, 45.0, 8.0, 0.04, 5.0, 5e5),
    # From instruction counts and launch latencies, not from timings.
    "triton": Costs(2e-4, 7e-5, 1.0, 2.0, 5e-3, 5.0, 3e6),
}


def _direct_cost(sweep: Sweep, costs: Costs) -> float:
    (_, m, d), n = sweep.pairs.queries.shape, sweep.pairs.samples.shape[1]
    light = sweep.kernel.compact and sweep.pairs.log_weights is None
    scale = 2.5 if sweep.pairs.samples.dtype == torch.float64 else 1.0
    return m * n * scale * (costs.pair / (3 if light else 1) + d * costs.feature)


def _suits_lattice(sweep: Sweep) -> bool:
    pairs = sweep.pairs
    if sweep.kernel is not GAUSSIAN or pairs.stretch is not None:
        return False
    if pairs.width.shape[1] > lattice.MAX_FEATURES:
        return False
    if pairs.query_groups is None or pairs.sample_groups is None:
        return True
    # Of all groupings, the lattice can take away only each row's own term.
    return (
        torch.equal(pairs.query_groups, pairs.sample_groups)
        and bool((pairs.query_groups.diff() > 0).all())
        and torch.equal(pairs.queries, pairs.samples)
    )


def choose(sweep: Sweep, backend: str, may_read: bool, exact: bool = False) -> str | Grid:
    """ "direct", "pruned", or the grid of a lattice, for one problem."""
    pairs = sweep.pairs
    (_, m, d), n = pairs.queries.shape, pairs.samples.shape[1]
    if backend not in COSTS or d > pruned.MAX_FEATURES:
        return "direct"
    costs = COSTS[backend]
    direct = _direct_cost(sweep, costs)
    ordering = (costs.setup + costs.ordering * (m + n)) * (1 + d / 4)
    if not may_read:
        return "pruned" if ordering < 0.1 * direct else "direct"

    queries, samples = probe(pairs.queries[0], 32), probe(pairs.samples[0], 256)
    per_point = costs.window + costs.window_node * PRECISION[samples.dtype].window ** d
    transfers = costs.setup + per_point * (m + n)
    eligible = not exact and transfers < 0.7 * direct and _suits_lattice(sweep)

    choice, cost = "direct", 0.8 * direct
    if ordering < 0.5 * direct:
        # Boxes are looser than the estimate takes them to be, the more so the more features.
        share = pruned.visited_share(sweep, queries, samples) ** (1 if d <= 3 else 3 / d)
        estimate = ordering + 1.1 * share * direct
        choice, cost = ("pruned", estimate) if estimate < cost else (choice, cost)
    if not eligible:
        return choice
    # The lattice may serve no query that lies outside the samples; little must then be lost.
    among = ((queries >= samples.amin(0)) & (queries <= samples.amax(0))).all(1).sum().item()
    spare = min(cost, (0.7 if 4 * among >= 3 * len(queries) else 0.2) * direct) - transfers
    if spare <= 0:
        return choice
    return fit_grid(pairs.samples[0], pairs.width[0], min(MAX_NODES, spare / costs.node)) or choice


def may_plan(sweep: Sweep, backend: str, settings: Settings) -> bool:
    """Whether one problem of the batch is large enough for any route but the direct one."""
    if settings.method == "direct" or backend not in COSTS:
        return False
    return _direct_cost(sweep, COSTS[backend]) > 5 * COSTS[backend].setup


def _may_read(sweep: Sweep, settings: Settings) -> bool:
    return settings.may_sync or sweep.pairs.samples.device.type == "cpu"


def _single_route(sweep: Sweep, backend: str, settings: Settings, exact: bool = False) -> Runner:
    run = backends.runner(backend, settings.backend)
    choice = choose(sweep, backend, _may_read(sweep, settings), exact)
    if isinstance(choice, str):
        return run if choice == "direct" else pruned.PrunedRoute(run, sweep.pairs, settings.memo)
    transfer: lattice.Transfer = lattice.SweptTransfer(run)
    if backend == "numba":
        from torchparzen._engine.backends.cpu.transfer import WindowTransfer

        transfer = WindowTransfer()
    return lattice.LatticeRoute(
        choice,
        transfer,
        settings.floor,
        lambda rest: _single_route(rest, backend, settings, exact=True),
    )


class Route:
    """Runs the sweeps of one call: planned on the first, and kept for the backward pass."""

    def __init__(self, backend: str, settings: Settings) -> None:
        self._backend, self._settings = backend, settings
        self._runners: dict[int, Runner] = {}

    def __call__(self, sweep: Sweep) -> Sums:
        if not may_plan(sweep, self._backend, self._settings):
            return backends.runner(self._backend, self._settings.backend)(sweep)
        batch = len(sweep.pairs.samples)
        if batch == 1:
            return self._run_one(0, sweep)
        sums = sweep.empty_sums()
        for index in range(batch):
            sums.fill(slice(index, index + 1), self._run_one(index, sweep.take_problem(index)))
        return sums

    def _run_one(self, index: int, sweep: Sweep) -> Sums:
        if index not in self._runners:
            settings = self._settings
            if settings.floor is not None:
                settings = replace(settings, floor=settings.floor[index])
            self._runners[index] = _single_route(sweep, self._backend, settings)
        return self._runners[index](sweep)


def describe(sweep: Sweep, settings: Settings) -> Plan:
    """The plan for the first problem of a batch."""
    backend = backends.choose(settings.backend, sweep.pairs)
    if not may_plan(sweep, backend, settings):
        return Plan(backend, "direct")
    choice = choose(sweep.take_problem(0), backend, _may_read(sweep, settings))
    return Plan(backend, choice if isinstance(choice, str) else "lattice")
