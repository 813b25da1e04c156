"""Gaussian sums in up to three dimensions, in time linear in the number of points.

A Gaussian is the convolution of two narrower ones, and the trapezoid rule on that
integral converges exponentially. So the other points are *spread* onto a lattice with
weights ``exp(-v²)``, ``v`` in bandwidths, and each own point *gathers* from it with the
same weights. A query whose error bound is too large goes to an exact method instead.

All of this is linear in the weights, which may be negative. So columns of values are spread and
gathered in the same way.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._engine.grid import PRECISION, Grid, Outline, fit_grid, weighted_columns
from torchparzen._engine.methods import Offer, Task
from torchparzen._engine.methods.pruned import PrunedMethod
from torchparzen._engine.methods.unserved import Listed, Marked, Sieve, Unserved
from torchparzen._engine.problem import Pairs
from torchparzen._engine.settings import Settings
from torchparzen._engine.sweep import Sums, Sweep, Upstream
from torchparzen._kernels import GAUSSIAN

MAX_FEATURES = 3
MAX_NODES = 2**25
# Of the direct sum's cost: the most that a lattice may take, and may lose if it serves nothing.
LARGEST_SHARE, LARGEST_STAKE = 0.7, 0.2
SLACK = 0.125  # of the samples' range on each side of a kept grid, for learning to move them into


class Lattice:
    """Runs the sweeps of one problem, which has no groups or leaves each row out of its own sum."""

    def __init__(self, grid: Grid, task: Task) -> None:
        self._grid, self._task = grid, task
        self._transfer = task.backend.transfer()
        self._unserved: Unserved | None = None

    def __call__(self, sweep: Sweep) -> Sums:
        if sweep.upstream is not None:
            replay = self._backward if sweep.owns_samples else self._replay_for_queries
            return replay(sweep, sweep.upstream)
        sums, sieve = self.attempt(sweep)
        if sweep.carried:
            sums = sums._replace(carried=self._carried(sweep.pairs))
        self._unserved = self._unserved or self._find_unserved(sweep.pairs, sieve, sums.total[0])
        return self._unserved.mend(sweep, sums)

    def _carried(self, pairs: Pairs) -> Tensor:
        assert pairs.values is not None
        weights, values = _weights(pairs), pairs.values[0]
        found = self._transfer.carry(
            self._grid, pairs.samples[0], weights, values, pairs.queries[0]
        )
        if pairs.query_groups is not None:
            found -= values if weights is None else values * weights[:, None]
        return found[None].contiguous()

    def _gather(self, sweep: Sweep, masses: Tensor) -> Sums:
        points, moments = sweep.sides[0][0], sweep.first or sweep.second
        d = points.shape[1]
        masses = masses * self._grid.precision.quadrature(d)
        rows = self._transfer.gather(self._grid, masses, points, moments)[None]
        total = rows[..., 0].contiguous()
        # Differentiating the convolution gives u = 2v and u² = 4v² - 1 under the sum.
        first = 2 * rows[..., 1 : 1 + d] if sweep.first else None
        second = (4 * rows[..., 1 + d :]).sub_(rows[..., :1]) if sweep.second else None
        return Sums(total.new_zeros(()).expand_as(total), total, first, second)

    def _convolved(self, sweep: Sweep, weights: Tensor) -> Sums:
        """The own points' sums over the other points with these weights, in float64."""
        sums = self._gather(sweep, self._transfer.spread(self._grid, sweep.sides[1][0], weights))
        if sweep.pairs.query_groups is not None:
            sums.total.sub_(weights)
        return sums

    def attempt(self, sweep: Sweep) -> tuple[Sums, Sieve]:
        """A forward sweep on the lattice alone, and what tells in which rows it is not accurate."""
        grid, transfer, pairs = self._grid, self._transfer, sweep.pairs
        queries, samples = pairs.queries[0], pairs.samples[0]
        weights = _weights(pairs)
        masses = transfer.spread(grid, samples, weights)
        sums = self._gather(sweep, masses)
        size = sums.total[0]
        if pairs.query_groups is not None:
            own = 1.0 if weights is None else weights
            # The error of a row's own term stays when that term is taken away.
            own_error = len(grid.shape) * grid.precision.aliasing + transfer.error(size.dtype)
            size = size.sub_(own) - own * (own_error / grid.precision.tolerance)
        if pairs.floor is not None:
            size = size.add(pairs.floor[0].double().exp(), alpha=1 / 8)
            # A floor serves a row with no neighbours, which rounding may leave below zero.
            sums.total.clamp_min_(0)
        if pairs.query_groups is not None and not (
            self._task.may_read or queries.is_set_to(samples)
        ):
            # Nobody has checked that each query lies on its sample.
            size.masked_fill_((queries != samples).any(1), -math.inf)
        weight = len(samples) if weights is None else weights.sum()
        least = grid.least_served(masses, weight, transfer.noise(samples))
        return sums, Sieve(grid, least, queries, size)

    def _find_unserved(self, pairs: Pairs, sieve: Sieve, total: Tensor) -> Unserved:
        task = self._task
        if not task.may_read:
            return Marked(sieve.marks(), task)
        if task.on_gpu or not self._grid.complete:
            return Listed(sieve.marks().nonzero()[:, 0], task)
        # A total of zero may be off the grid.
        lowest = sieve.size if pairs.floor is None else sieve.size.where(total != 0, 0)
        return Listed(sieve.rows(lowest), task)

    def _backward(self, sweep: Sweep, upstream: Upstream) -> Sums:
        assert self._unserved is not None
        pairs, without = sweep.pairs, self._unserved.without
        sums = self._convolved(sweep, without(upstream.gain[0]).double())
        if pairs.values is not None and upstream.value_gain is not None:
            columns = []
            for values, gain in zip(pairs.values.unbind(2), upstream.value_gain[0].T, strict=True):
                part = self._convolved(sweep, without(gain).double().contiguous())
                columns.append(part.total.clone())
                _add(sums, _scaled(part, values))
            sums = sums._replace(carried=torch.stack(columns, -1) if sweep.carried else None)
        if pairs.log_weights is not None:
            _scaled(sums, pairs.log_weights.exp())
        if rest := self._unserved.replay(sweep):
            _add(sums, rest)
        return sums

    def _replay_for_queries(self, sweep: Sweep, upstream: Upstream) -> Sums:
        assert self._unserved is not None and upstream.value_gain is not None
        pairs, weights = sweep.pairs, _weights(sweep.pairs)
        if weights is None:
            weights = pairs.samples.new_ones(pairs.samples.shape[1], dtype=torch.float64)
        sums = _scaled(self._convolved(sweep, weights), upstream.gain)
        assert pairs.values is not None
        columns = weighted_columns(pairs.values[0], weights)
        for column, gain in zip(columns, upstream.value_gain.unbind(2), strict=True):
            _add(sums, _scaled(self._convolved(sweep, column), gain))
        return self._unserved.mend(sweep, sums)


def _weights(pairs: Pairs) -> Tensor | None:
    return None if pairs.log_weights is None else pairs.log_weights[0].double().exp()


def _scaled(sums: Sums, factors: Tensor) -> Sums:
    """In place, by a factor (1, own) for each own point."""
    for part in sums[1:]:
        if part is not None:
            part *= factors if part.ndim == 2 else factors[..., None]
    return sums


def _add(sums: Sums, more: Sums) -> None:
    for whole, part in zip(sums[1:], more[1:], strict=True):
        if whole is not None and part is not None:
            whole += part


def leaves_out_only_itself(task: Task) -> bool:
    """Of all groupings, the lattice can take away only each row's own term."""
    pairs = task.sweep.pairs
    if pairs.query_groups is None or pairs.sample_groups is None:
        return True
    promised = task.settings.distinct_groups and pairs.query_groups.is_set_to(pairs.sample_groups)
    if not task.may_read:
        return promised
    return (
        promised
        or (
            torch.equal(pairs.query_groups, pairs.sample_groups)
            and bool((pairs.query_groups.diff() > 0).all())
        )
    ) and (pairs.queries.is_set_to(pairs.samples) or torch.equal(pairs.queries, pairs.samples))


def _cost(task: Task, nodes: int) -> float:
    """If it serves every query."""
    pairs, costs = task.sweep.pairs, task.costs
    (_, m, d), n = pairs.queries.shape, pairs.samples.shape[1]
    per_point = costs.window + costs.window_node * PRECISION[pairs.samples.dtype].window ** d
    passes = 1 + task.sweep.columns
    return costs.lattice_setup + passes * (per_point * (m + n) + costs.node * nodes)


def worth_risking(task: Task, cost: float) -> bool:
    """A lattice may serve no query that lies outside the samples; little must then be lost."""
    if cost <= LARGEST_STAKE * task.every_pair_cost:
        return True
    queries, samples = task.probes
    among = ((queries >= samples.amin(0)) & (queries <= samples.amax(0))).all(1).sum().item()
    return 4 * among >= 3 * len(queries)


def fits_a_lattice(sweep: Sweep) -> bool:
    """But for its stretch."""
    pairs = sweep.pairs
    extras = (pairs.pair_log_weights, pairs.limits, pairs.penalties, sweep.drift)
    return (
        sweep.kernel is GAUSSIAN
        and pairs.samples.shape[2] <= MAX_FEATURES
        and all(x is None for x in extras)
        and (sweep.upstream is None or sweep.owns_samples or pairs.values is not None)
    )


def _affordable_grid(task: Task, limit: float, slack: float = 0) -> Grid | None:
    pairs = task.sweep.pairs
    if not worth_risking(task, min(limit, _cost(task, MAX_NODES))):
        limit = LARGEST_STAKE * task.every_pair_cost
    nodes = min(MAX_NODES, (limit - _cost(task, 0)) / (task.costs.node * (1 + task.sweep.columns)))
    return fit_grid(pairs.samples[0], pairs.width[0], nodes, slack) if nodes > 0 else None


class KeptPlan(NamedTuple):
    outline: Outline
    unserved: float  # the share of the queries, when it was tried


def _plan_to_keep(task: Task, limit: float) -> KeptPlan | None:
    """Try a lattice. Later calls cannot prune what it leaves, so that must be little."""
    if (fitted := _affordable_grid(task, limit, SLACK)) is None:
        return None
    outline, sweep = Outline.of(fitted), Sweep(GAUSSIAN, task.sweep.pairs)
    marks = Lattice(outline.grid(sweep.pairs.width[0]), task).attempt(sweep)[1].marks()
    unserved = marks.sum().item() / len(marks)
    cost = _cost(task, fitted.nodes) + unserved * task.every_pair_cost
    # Pruning must be what those calls would take, and must look cheaper on these data.
    reading, pruning = replace(task, settings=replace(task.settings, may_sync=True)), PrunedMethod()
    if pruning.offer(task, math.inf) and pruning.offer(reading, cost):
        return None
    return KeptPlan(outline, unserved)


def _kind(pairs: Pairs) -> tuple[object, ...]:
    """What tells apart the problems that one owner poses, within a batch too."""
    operands = (pairs.samples, pairs.width, pairs.log_weights)
    return (
        pairs.queries.shape[1].bit_length(),
        pairs.query_groups is None,
        pairs.floor is None,
        None if pairs.values is None else pairs.values.shape,
        *(x if x is None else (x.shape, x.dtype, x.device, x.storage_offset()) for x in operands),
    )


class LatticeMethod:
    name = "lattice"

    def serves(self, sweep: Sweep) -> bool:
        return sweep.pairs.stretch is None and fits_a_lattice(sweep)

    def offer(self, task: Task, limit: float) -> Offer | None:
        limit = min(limit, LARGEST_SHARE * task.every_pair_cost)
        if _cost(task, 0) >= limit or not leaves_out_only_itself(task):
            return None
        if task.sweep.columns and task.settings.least_mean < Settings.least_mean:
            return None  # its error is relative to the size of the values, not to a small mean
        if not task.may_read:
            return self._offer_from_memory(task, limit)
        grid = _affordable_grid(task, limit)
        return grid and Offer(self, _cost(task, grid.nodes), lambda: Lattice(grid, task))

    def _offer_from_memory(self, task: Task, limit: float) -> Offer | None:
        pairs, plans = task.sweep.pairs, task.settings.plans
        if plans is None:
            return None
        if (kept := plans.recall(_kind(pairs), lambda: _plan_to_keep(task, limit))) is None:
            return None
        cost = _cost(task, math.prod(kept.outline.shape)) + kept.unserved * task.every_pair_cost
        if cost >= limit:
            return None
        return Offer(self, cost, lambda: Lattice(kept.outline.grid(pairs.width[0]), task))
