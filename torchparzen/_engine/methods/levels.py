"""Gaussian sums with a stretch in up to three dimensions, in about linear time.

The samples are split into *levels* of similar stretch, and each level is summed in the cheapest
way: on a lattice of its own (see `level`), or exactly. A query whose error bound, over all the
lattices, is too large beside its whole sum goes to an exact method instead.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._engine.grid import PRECISION, Grid, fit_grid
from torchparzen._engine.methods import Offer, Task
from torchparzen._engine.methods.lattice import (
    LARGEST_SHARE,
    MAX_NODES,
    fits_a_lattice,
    leaves_out_only_itself,
    worth_risking,
)
from torchparzen._engine.methods.level import MARGIN, VARIANCE_RATIO, Level, on_grid
from torchparzen._engine.methods.pruned import PrunedMethod
from torchparzen._engine.methods.unserved import Listed
from torchparzen._engine.problem import Pairs
from torchparzen._engine.sweep import BITS_PER_NAT, Sums, Sweep, Upstream
from torchparzen._process import interruptibly

LEAST_SUM = 2.0**-70  # of the largest weight: float32 holds a served sum and its reciprocal


class Part(NamedTuple):
    """Some of the samples, and how they are summed."""

    rows: Tensor
    cost: float
    grid: Grid | None = None  # None for an exact sum
    base: float = 1.0
    direct: bool = False


def _zeros(sweep: Sweep) -> Sums:
    """Float64 sums for the own points, with no batch axis."""
    own = sweep.sides[0][0]
    zeros = partial(own.new_zeros, dtype=torch.float64)
    first, second = (zeros(own.shape) if x else None for x in (sweep.first, sweep.second))
    return Sums(zeros(()), zeros(len(own)), first, second)


def _moments(sums: Sums) -> list[Tensor]:
    """The total, and the moments that there are, each with a row for an own point."""
    return [x for x in (sums.total[..., None], sums.first, sums.second) if x is not None]


def _add(whole: Sums, rows: Tensor, part: Sums) -> None:
    for target, source in zip(_moments(whole), _moments(part), strict=True):
        source = source.reshape(len(rows), -1)
        target.index_copy_(0, rows, target.index_select(0, rows).add_(source))


def _as_results(sums: Sums, shift: Tensor, dtype: torch.dtype) -> Sums:
    return Sums._make(x if x is None else x.to(dtype)[None] for x in sums._replace(shift=shift))


class Levels:
    """Runs the sweeps of one problem, which has no groups or leaves each row out of its own sum.

    Until the end, sums are in units of two to the power `_top`, which is about the largest weight.
    """

    def __init__(self, parts: list[Part], task: Task) -> None:
        pairs, transfer = task.sweep.pairs, task.backend.transfer()
        assert pairs.stretch is not None
        queries, samples, stretch = pairs.queries[0], pairs.samples[0], pairs.stretch[0].double()
        bits = torch.zeros_like(stretch)
        if pairs.log_weights is not None:
            bits = pairs.log_weights[0].double() * BITS_PER_NAT
        self._task, self._top = task, bits.amax().nan_to_num(0, 0, 0).round()
        self._unserved: Listed | None = None
        self._exact = [
            (part.rows, task.plan_exactly(task.sweep.select("n", part.rows)))
            for part in parts
            if part.grid is None
        ]
        # Each lattice, with the rows of its queries and of its samples.
        self._lattices: list[tuple[Level, Tensor, Tensor]] = []
        self._lattice_weights = torch.zeros_like(bits)
        columns = queries.T.double().contiguous()
        for rows, _, grid, base, _ in parts:
            if grid is not None:
                near = on_grid(grid, columns, 1).nonzero()[:, 0]
                self._lattice_weights[rows] = weights = (bits[rows] - self._top).exp2_()
                points = queries.index_select(0, near), samples.index_select(0, rows)
                level = Level(transfer, grid, base, *points, (stretch[rows] / base) ** 2, weights)
                self._lattices.append((level, near, rows))
        precision = PRECISION[samples.dtype]
        own_error = samples.shape[1] * precision.aliasing + transfer.error(samples.dtype)
        self._least_beside_own = own_error / precision.tolerance

    def __call__(self, sweep: Sweep) -> Sums:
        if sweep.upstream is not None:
            return self._backward(sweep, sweep.upstream)
        sums, least = self._on_lattices(sweep)
        for rows, run in self._exact:
            part = run(sweep.select("n", rows))
            scale = (part.shift[0].double() - self._top).exp2_()[:, None]
            for whole, piece in zip(_moments(sums), _moments(part), strict=True):
                whole.addcmul_(piece[0], scale)
        self._unserved = self._unserved or self._find_unserved(sweep.pairs, sums.total, least)

        # An exact replay needs a shift near each query's own sum.
        shift = sums.total.clamp_min_(0).log2().nan_to_num_(0, 0, 0).round_().clamp_min_(-1000)
        scale = shift.neg().exp2_()[:, None]
        for whole in _moments(sums):
            whole *= scale
        results = _as_results(sums, shift + self._top, sweep.pairs.samples.dtype)
        return self._unserved.overwrite(sweep, results)

    def _on_lattices(self, sweep: Sweep) -> tuple[Sums, Tensor]:
        """Their sums, and the size above which each query's whole sum is within the tolerance."""
        sums = _zeros(sweep)
        least = torch.zeros_like(sums.total)
        for level, near, _ in self._lattices:
            if len(near):
                part, its_least = level.forward(sweep)
                _add(sums, near, part)
                least.index_add_(0, near, its_least)
        least += sum((level.least_anywhere for level, *_ in self._lattices), LEAST_SUM)
        if sweep.pairs.query_groups is not None:
            sums.total.sub_(self._lattice_weights)
            # The error of a row's own term stays when that term is taken away.
            least.add_(self._lattice_weights, alpha=self._least_beside_own)
        return sums, least

    def _find_unserved(self, pairs: Pairs, size: Tensor, least: Tensor) -> Listed:
        if pairs.floor is not None:
            floor = (pairs.floor[0].double() * BITS_PER_NAT - self._top).exp2_()
            size = size.add(floor, alpha=1 / 8)
        return Listed((size > least).logical_not_().nonzero()[:, 0], self._task)

    def _backward(self, sweep: Sweep, upstream: Upstream) -> Sums:
        assert self._unserved is not None
        sums, without = _zeros(sweep), self._unserved.without
        gain = without(upstream.gain[0] * (self._top - upstream.shift[0].double()).exp2_())
        for level, near, rows in self._lattices:
            if len(near):
                _add(sums, rows, level.backward(sweep, gain[near]))
        if sweep.pairs.query_groups is not None:
            sums.total.addcmul_(gain, self._lattice_weights, value=-1)
        served = sweep._replace(upstream=upstream._replace(gain=without(upstream.gain[0])[None]))
        for rows, run in self._exact:
            _add(sums, rows, run(served.select("n", rows)))
        if rest := self._unserved.replay(sweep):
            for whole, piece in zip(_moments(sums), _moments(rest), strict=True):
                whole += piece[0]
        return _as_results(sums, torch.zeros_like(sums.total), sweep.pairs.samples.dtype)


def _split(stretch: Tensor) -> Iterator[tuple[Tensor, float]]:
    """The rows of each level, and its base."""
    least, step = stretch.amin().item(), math.log2(VARIANCE_RATIO) / 2
    levels = stretch.double().log2().sub_(math.log2(least)).div_(step).int()
    counts = levels.bincount().tolist()
    for level, rows in enumerate(interruptibly(torch.argsort, levels, stable=True).split(counts)):
        if len(rows):
            yield rows, least * 2 ** (level * step)


def _lattice_cost(task: Task, near: float, count: int, nodes: int) -> float:
    """Of one level with `count` samples, on whose grid the share `near` of the queries lies."""
    costs, (_, m, d) = task.costs, task.sweep.pairs.queries.shape
    window = PRECISION[task.sweep.pairs.samples.dtype].window
    of_queries = m * (costs.window + near * (costs.ordering + costs.window_node * window**d))
    of_samples = count * (costs.ordering + costs.window_node * (2 * window) ** d)
    return 2 * costs.lattice_setup + of_queries + of_samples + costs.node * nodes


def _exact_part(task: Task, rows: Tensor) -> Part:
    direct = task.every_pair_cost * len(rows) / task.sweep.pairs.samples.shape[1]
    if direct > task.costs.least:
        offer = PrunedMethod().offer(replace(task, sweep=task.sweep.select("n", rows)), direct)
        if offer is not None:
            return Part(rows, offer.cost)
    return Part(rows, direct, direct=True)


def _cheapest_parts(task: Task, rows: Tensor, base: float) -> list[Part]:
    """One level's. If its grid leaves out some far samples, they are a part of their own."""
    pairs, exact = task.sweep.pairs, _exact_part(task, rows)
    nodes = min(MAX_NODES, (exact.cost - _lattice_cost(task, 0, len(rows), 0)) / task.costs.node)
    if nodes <= 0:
        return [exact]
    samples = pairs.samples[0].index_select(0, rows)
    if (grid := fit_grid(samples, pairs.width[0].double() * base, nodes, margin=MARGIN)) is None:
        return [exact]
    parts = []
    if not grid.complete:
        inside = on_grid(grid, samples.T.double(), MARGIN - 1e-6)
        rows, outside = rows[inside], rows[~inside]
        parts = [_exact_part(task, outside)] if len(outside) else []
    near = on_grid(grid, task.probes[0].T.double(), 1).float().mean().item()
    parts.append(Part(rows, _lattice_cost(task, near, len(rows), grid.nodes), grid, base))
    return parts if len(rows) and sum(part.cost for part in parts) < exact.cost else [exact]


def plan_parts(task: Task) -> list[Part]:
    """Direct parts are joined. Pruned ones are not, as one wide kernel spoils a whole box."""
    stretch = task.sweep.pairs.stretch
    assert stretch is not None
    parts = [part for level in _split(stretch[0]) for part in _cheapest_parts(task, *level)]
    if direct := [part for part in parts if part.direct]:
        joined = Part(torch.cat([x.rows for x in direct]), sum(x.cost for x in direct))
        parts = [part for part in parts if not part.direct] + [joined]
    return parts


class LevelsMethod:
    name = "lattice"

    def serves(self, sweep: Sweep) -> bool:
        return sweep.pairs.stretch is not None and not sweep.columns and fits_a_lattice(sweep)

    def offer(self, task: Task, limit: float) -> Offer | None:
        pairs, limit = task.sweep.pairs, min(limit, LARGEST_SHARE * task.every_pair_cost)
        assert pairs.stretch is not None
        if not task.may_read or _lattice_cost(task, 1, pairs.samples.shape[1], 0) >= limit:
            return None
        low, high = pairs.stretch.aminmax()
        if not (low > 0 and high < math.inf and leaves_out_only_itself(task)):
            return None
        parts = plan_parts(task)
        cost = sum(part.cost for part in parts)
        if cost >= limit or not worth_risking(task, cost):
            return None
        return Offer(self, cost, lambda: Levels(parts, task))
