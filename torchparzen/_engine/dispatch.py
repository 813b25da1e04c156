"""Give each sweep to a back end, by the method that offers to be fastest."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torchparzen._compat import readable
from torchparzen._engine import backends
from torchparzen._engine.backends import Backend
from torchparzen._engine.methods import Method, Offer, Task, every_pair_cost
from torchparzen._engine.methods.direct import DirectMethod
from torchparzen._engine.methods.lattice import LatticeMethod
from torchparzen._engine.methods.levels import LevelsMethod
from torchparzen._engine.methods.pruned import PrunedMethod
from torchparzen._engine.problem import Pairs
from torchparzen._engine.settings import Settings
from torchparzen._engine.sweep import Runner, Sums, Sweep

DIRECT = DirectMethod()
PRUNED = PrunedMethod()
LATTICE = LatticeMethod()
LEVELS = LevelsMethod()
EXACT: tuple[Method, ...] = (DIRECT, PRUNED)
METHODS: tuple[Method, ...] = (*EXACT, LATTICE, LEVELS)


class Plan(NamedTuple):
    """How a call is evaluated.

    Attributes
    ----------
    backend : {"torch", "numba", "triton"}
    method : {"direct", "pruned", "lattice"}
    """

    backend: str
    method: str


def work_of(pairs: Pairs, problems: int) -> int:
    """Pairs times features, counting each carried value and each code as a feature."""
    n, d = pairs.samples.shape[-2:]
    columns = 0 if pairs.values is None else pairs.values.shape[-1]
    codes = 0 if pairs.penalties is None else pairs.penalties.shape[-1]
    return problems * pairs.queries.shape[-2] * n * (d + columns + codes)


def choose_backend(sweep: Sweep, settings: Settings) -> Backend:
    pairs = sweep.pairs
    return backends.choose(settings.backend, pairs.samples, work_of(pairs, sweep.batch))


def worth_planning(sweep: Sweep, backend: Backend, settings: Settings) -> bool:
    """Whether one problem of the batch is large enough for any method but the direct one."""
    return (
        settings.method == "auto"
        and backend.costs is not None
        and every_pair_cost(sweep, backend.costs) > backend.costs.least
        and readable(sweep.pairs.samples)
    )


def best_offer(task: Task, methods: Sequence[Method]) -> Offer:
    best = None
    for method in methods:
        if method.serves(task.sweep):
            best = method.offer(task, math.inf if best is None else best.cost) or best
    assert best is not None
    return best


def _plan(backend: Backend, settings: Settings, methods: Sequence[Method], sweep: Sweep) -> Offer:
    assert backend.costs is not None
    exact = partial(_plan, backend, settings, EXACT)
    task = Task(sweep, backend, backend.costs, settings, lambda rest: exact(rest).start())
    if task.on_gpu and LATTICE in methods:
        # There even the largest grid is cheap, and its offer spares pruning a look at the data.
        methods = (DIRECT, LATTICE, PRUNED, LEVELS)
    return best_offer(task, methods)


def first_offer(sweep: Sweep, backend: Backend, settings: Settings) -> Offer:
    """How the first problem of a batch would be summed. The torch back end states no cost."""
    if worth_planning(sweep, backend, settings):
        return _plan(backend, settings, METHODS, sweep.select("b", slice(1)))
    cost = 0.0 if backend.costs is None else every_pair_cost(sweep, backend.costs)
    return Offer(DIRECT, cost, lambda: backend.run)


class Route:
    """Runs the sweeps of one call. The first picks the back end and the method for the rest.

    A replay must meet the same back end as the forward sweep did: far in the tails, another's
    rounding would not fit the shift.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._backend: Backend | None = None
        self._planned: dict[tuple[int, ...], list[tuple[Method, Runner]]] = {}

    def __call__(self, sweep: Sweep) -> Sums:
        self._backend = self._backend or choose_backend(sweep, self._settings)
        try:
            return self._run(self._backend, sweep)
        except backends.GaveWay:
            self._backend = backends.TORCH
        return self._run(self._backend, sweep)

    def _run(self, backend: Backend, sweep: Sweep) -> Sums:
        if not worth_planning(sweep, backend, self._settings):
            return backend.run(sweep)
        # Under vmap a replay may hold more problems or queries than the forward sweep did.
        size = (batch := sweep.batch, sweep.pairs.queries.shape[1])
        if batch == 1:
            return self._runner((*size, 0), backend, sweep)(sweep)
        sums = sweep.empty_sums()
        for index in range(batch):
            problem = sweep.select("b", one := slice(index, index + 1))
            sums.fill(one, self._runner((*size, index), backend, problem)(problem))
        return sums

    def _runner(self, key: tuple[int, ...], backend: Backend, sweep: Sweep) -> Runner:
        planned = self._planned.setdefault(key, [])
        for method, runner in planned:
            if method.serves(sweep):
                return runner
        # A lattice can replay only a forward sweep of its own.
        offer = _plan(backend, self._settings, EXACT if sweep.upstream else METHODS, sweep)
        planned.append((offer.method, runner := offer.start()))
        return runner
