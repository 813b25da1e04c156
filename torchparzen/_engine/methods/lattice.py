"""Gaussian sums in up to three dimensions, in time linear in the number of points.

A Gaussian is the convolution of two narrower ones, and the trapezoid rule on that
integral converges exponentially. So the other points are *spread* onto a lattice with
weights ``exp(-v²)``, ``v`` in bandwidths, and each own point *gathers* from it with the
same weights. A query whose error bound is too large goes to an exact method instead.
"""

import math

import torch
from torch import Tensor

from torchparzen._engine.grid import PRECISION, Grid, fit_grid
from torchparzen._engine.methods import Offer, Task
from torchparzen._engine.problem import Pairs
from torchparzen._engine.sweep import Runner, Sums, Sweep, Upstream
from torchparzen._kernels import GAUSSIAN

MAX_FEATURES = 3
MAX_NODES = 2**25
MANY_ROWS = 2**17  # from which a pass over the results costs more than a few small operations


def _rows_at_most(values: Tensor, limit: float) -> Tensor:
    """Of many values few are, and a minimum is far faster than a comparison."""
    if len(values) < MANY_ROWS:
        return (values <= limit).nonzero()[:, 0]
    step = len(values) // 32
    found = (values[: 32 * step].view(32, step).amin(0) <= limit).nonzero()[:, 0]
    rows = (found + step * torch.arange(32, device=values.device)[:, None]).flatten()
    rows = torch.cat([rows, torch.arange(32 * step, len(values), device=values.device)])
    return rows[values[rows] <= limit]


def _with_rows(sums: Sums, rows: Tensor, exact: Sums) -> Sums:
    """Put exact sums among the lattice's, whose shifts are all one zero if they can stay so."""
    if sums.total.shape[1] >= MANY_ROWS and exact.shift.abs().amax() < 50:
        scale = exact.shift.exp2()
        first, second = (
            x if x is None else x * scale[..., None] for x in (exact.first, exact.second)
        )
        sums.fill((slice(None), rows), Sums(None, exact.total * scale, first, second))  # type: ignore[arg-type]
        return sums
    sums = sums._replace(shift=sums.shift.clone(memory_format=torch.contiguous_format))
    sums.fill((slice(None), rows), exact)
    return sums


class Lattice:
    """Runs the sweeps of one problem, which has no groups or leaves each row out of its own sum."""

    def __init__(self, grid: Grid, task: Task) -> None:
        self._grid, self._plan_exactly = grid, task.plan_exactly
        self._transfer = task.backend.transfer()
        self._unserved = torch.empty(0)
        self._exact: Runner | None = None

    def __call__(self, sweep: Sweep) -> Sums:
        if sweep.upstream is None:
            return self._forward(sweep)
        return self._backward(sweep, sweep.upstream)

    def _gather(self, sweep: Sweep, masses: Tensor) -> Sums:
        points, moments = sweep.sides[0][0], sweep.first or sweep.second
        d = points.shape[1]
        masses = masses * (self._grid.precision.spacing / math.sqrt(math.pi / 2)) ** d
        rows = self._transfer.gather(self._grid, masses, points, moments)[None]
        total = rows[..., 0].contiguous()
        # Differentiating the convolution gives u = 2v and u² = 4v² - 1 under the sum.
        first = 2 * rows[..., 1 : 1 + d] if sweep.first else None
        second = (4 * rows[..., 1 + d :]).sub_(rows[..., :1]) if sweep.second else None
        return Sums(total.new_zeros(()).expand_as(total), total, first, second)

    def _forward(self, sweep: Sweep) -> Sums:
        pairs = sweep.pairs
        weights = None if pairs.log_weights is None else pairs.log_weights[0].double().exp()
        masses = self._transfer.spread(self._grid, pairs.samples[0], weights)
        sums = self._gather(sweep, masses)
        if pairs.query_groups is not None:
            sums.total.sub_(1.0 if weights is None else weights)
        self._unserved = self._find_unserved(pairs, weights, masses, sums.total[0])
        if len(self._unserved):
            rest = sweep.select("m", self._unserved)
            self._exact = self._exact or self._plan_exactly(rest)
            sums = _with_rows(sums, self._unserved, self._exact(rest))
        return sums

    def _find_unserved(
        self, pairs: Pairs, weights: Tensor | None, masses: Tensor, total: Tensor
    ) -> Tensor:
        """The queries whose error bound is not within the tolerance of their size."""
        grid, (n, d), size = self._grid, pairs.samples.shape[1:], total
        tolerance = grid.precision.tolerance
        if pairs.query_groups is not None:
            # The error of a row's own term stays when that term is taken away.
            own_error = d * grid.precision.aliasing + self._transfer.error(total.dtype)
            size = size - (1.0 if weights is None else weights) * (own_error / tolerance)
        if pairs.floor is not None:
            size = size.add(pairs.floor[0].double().exp_(), alpha=1 / 8)
        weight = n if weights is None else weights.sum().item()
        # A window's weights add up to 2^(d/2).
        noise = self._transfer.noise(pairs.samples[0]) * 2 ** (d / 2) * weight
        least = (grid.error_by_cell(masses, weight) + noise) / tolerance
        if grid.complete:
            # The largest bound clears most rows at once; a total of zero may be off the grid.
            lowest = size if pairs.floor is None else size.where(total != 0, 0)
            rows = _rows_at_most(lowest, least.nan_to_num(posinf=0).amax().item())
        else:
            rows = torch.arange(len(size), device=size.device)
        return rows[size[rows] <= least[grid.cells(pairs.queries[0, rows])]]

    def _backward(self, sweep: Sweep, upstream: Upstream) -> Sums:
        pairs = sweep.pairs
        gain = upstream.gain[0].double().index_fill(0, self._unserved, 0)
        sums = self._gather(sweep, self._transfer.spread(self._grid, pairs.queries[0], gain))
        if pairs.query_groups is not None:
            sums.total.sub_(gain)
        weights = None if pairs.log_weights is None else pairs.log_weights.exp()
        rest = self._exact and self._exact(sweep.select("m", self._unserved))
        for name in ("total", "first", "second"):
            if (whole := getattr(sums, name)) is not None:
                if weights is not None:
                    whole *= weights if name == "total" else weights[..., None]
                if rest:
                    whole += getattr(rest, name)
        return sums


def _leaves_out_only_itself(pairs: Pairs) -> bool:
    """Of all groupings, the lattice can take away only each row's own term."""
    if pairs.query_groups is None or pairs.sample_groups is None:
        return True
    return (
        torch.equal(pairs.query_groups, pairs.sample_groups)
        and bool((pairs.query_groups.diff() > 0).all())
        and torch.equal(pairs.queries, pairs.samples)
    )


class LatticeMethod:
    name = "lattice"

    def serves(self, sweep: Sweep) -> bool:
        pairs = sweep.pairs
        unserved = (pairs.stretch, pairs.values, pairs.pair_log_weights, sweep.drift)
        return (
            sweep.kernel is GAUSSIAN
            and pairs.samples.shape[2] <= MAX_FEATURES
            and all(x is None for x in unserved)
            and (sweep.upstream is None or sweep.owns_samples)
        )

    def offer(self, task: Task, limit: float) -> Offer | None:
        pairs, costs, every_pair = task.sweep.pairs, task.costs, task.every_pair_cost
        (_, m, d), n = pairs.queries.shape, pairs.samples.shape[1]
        per_point = costs.window + costs.window_node * PRECISION[pairs.samples.dtype].window ** d
        transfers = costs.setup + per_point * (m + n)
        if not task.may_read or transfers >= min(limit, 0.7 * every_pair):
            return None
        # It may serve no query that lies outside the samples; little must then be lost.
        queries, samples = task.probes
        among = ((queries >= samples.amin(0)) & (queries <= samples.amax(0))).all(1).sum().item()
        spare = min(limit, (0.7 if 4 * among >= 3 * len(queries) else 0.2) * every_pair) - transfers
        if spare <= 0 or not _leaves_out_only_itself(pairs):
            return None
        grid = fit_grid(pairs.samples[0], pairs.width[0], min(MAX_NODES, spare / costs.node))
        return grid and Offer(
            self, transfers + costs.node * grid.nodes, lambda: Lattice(grid, task)
        )
