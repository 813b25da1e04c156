"""Sweeps over spatially ordered points, which skip the tiles that provably do not matter."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchparzen._engine.methods import Offer, Task
from torchparzen._engine.ordering import Frame, Order, probe
from torchparzen._engine.problem import Pairs, skipped_share, take
from torchparzen._engine.settings import Settings
from torchparzen._engine.sweep import BITS_PER_NAT, LEAF, Runner, Sums, Sweep, Tree

MAX_FEATURES = 8  # beyond this, boxes around tiles are too loose to skip any


def _heap(values: Tensor, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Reduce values (n, columns) over each leaf, then up a binary heap."""
    whole, columns = len(values) // LEAF, values.shape[1]
    leaves = 1 << (-(-len(values) // LEAF) - 1).bit_length()
    # Eight rows at a time first, because torch reduces narrow columns slowly.
    runs = reduce(values[: whole * LEAF].view(whole, LEAF // 8, 8 * columns), 1)
    rest = reduce(values[min(whole * LEAF, len(values) - 1) :], 0).expand(leaves - whole, -1)
    levels = [torch.cat([reduce(runs.view(whole, 8, columns), 1), rest])]
    while len(levels[-1]) > 1:
        levels.append(reduce(levels[-1].view(-1, 2, columns), 1))
    return torch.cat([levels[-1], *reversed(levels)])


def _tree(sweep: Sweep, own: Order, other: Order, share: float) -> Tree:
    pairs, points = sweep.pairs, sweep.sides[1][0]
    low, high = _heap(points, torch.amin), _heap(points, torch.amax)

    def largest(values: Tensor | None, default: float) -> Tensor:
        if values is None:
            return low.new_full((len(low),), default)
        return _heap(values[0, :, None], torch.amax)[:, 0]

    if sweep.owns_samples and (upstream := sweep.upstream) is not None:
        log_sums = upstream.total.log2().add_(upstream.shift)
        peak = largest(-log_sums.masked_fill_(upstream.total == 0, math.inf), 0)
        stretch = largest(None, 1)
        if pairs.log_weights is not None:  # kernels take any weight as one, if it is less
            peak = peak + pairs.log_weights.amax().clamp_max(0) * BITS_PER_NAT
    else:
        peak, stretch = largest(pairs.log_weights, 0) * BITS_PER_NAT, largest(pairs.stretch, 1)
    place = torch.searchsorted(other.keys, own.keys[::LEAF].contiguous())
    home = place.clamp_max_(len(points) - 1) // LEAF
    return Tree(low, high, peak, stretch, home, share / pairs.samples.shape[1])


def _inverse(rows: Tensor) -> Tensor:
    return torch.empty_like(rows).scatter_(0, rows, torch.arange(len(rows), device=rows.device))


def _skippable_share(pairs: Pairs, settings: Settings) -> float:
    share = skipped_share(pairs.samples.dtype)
    return share if pairs.values is None else share * settings.least_mean


class Pruned:
    """Runs the sweeps of one problem, forward and backward, on one ordering."""

    def __init__(self, run: Runner, pairs: Pairs, settings: Settings | None = None) -> None:
        queries, samples, settings = pairs.queries[0], pairs.samples[0], settings or Settings()
        frame = Frame.around(samples, pairs.width[0])
        self._run, self._share = run, _skippable_share(pairs, settings)
        self._samples = (settings.memo.order if settings.memo else Order.of)(samples, frame)
        self._queries = self._samples if queries.is_set_to(samples) else Order.of(queries, frame)

    def _ordered(self, sweep: Sweep) -> Sweep:
        own, other = sweep.own_first(self._queries, self._samples)
        ordered = sweep.select_own(own.rows).select_other(other.rows)
        return ordered._replace(tree=_tree(ordered, own, other, self._share))

    def __call__(self, sweep: Sweep) -> Sums:
        inverse = _inverse(sweep.own_first(self._queries, self._samples)[0].rows)
        sums = self._run(self._ordered(sweep))
        return Sums._make(part if part is None else take(part, 1, inverse) for part in sums)

    def search(self, sweep: Sweep, find: Callable[[Sweep], Tensor]) -> Tensor:
        """Run a sweep that finds the index of one sample for each query."""
        return self._samples.rows[take(find(self._ordered(sweep)), 1, _inverse(self._queries.rows))]


def _widest_nearby(samples: Tensor, stretch: Tensor) -> Tensor:
    """A tile reaches as far as its widest kernel. Here a few neighbours stand for the tile."""
    distances = torch.cdist(samples, samples, p=math.inf)
    return stretch[distances.topk(min(4, len(samples)), largest=False).indices].amax(1)


def _visited_share(task: Task) -> float:
    """Estimate, from a few of the points, what share of the pairs a pruned sweep visits."""
    kernel, pairs, (queries, samples) = task.sweep.kernel, task.sweep.pairs, task.probes
    (_, m, d), n = pairs.queries.shape, pairs.samples.shape[1]
    ranked = samples.sort(0).values
    spread = ranked[len(ranked) * 9 // 10] - ranked[len(ranked) // 10]
    tile_reach = spread * ((LEAF / n) ** (1 / d) + (LEAF / m) ** (1 / d))
    gaps = (queries.T[:, :, None] - samples.T[:, None]).abs_().sub_(tile_reach[:, None, None])
    t = gaps.clamp_min_(0).div_(pairs.width[0, :, None, None]).square_().sum(0)
    if pairs.stretch is not None:
        t /= _widest_nearby(samples / pairs.width, probe(pairs.stretch[0], len(samples))).square()
    logs = kernel.log_profile(4 * t / d if kernel.box else t, d)
    depth = math.log(_skippable_share(pairs, task.settings) / len(samples))
    share = (logs > logs.amax(1, keepdim=True) + depth).float().mean().item()
    # Boxes are looser than this takes them to be, the more so the more features.
    return share ** (1 if d <= 3 else 3 / d)


class PrunedMethod:
    name = "pruned"

    def serves(self, sweep: Sweep) -> bool:
        pairs = sweep.pairs
        by_pair = pairs.pair_log_weights is not None or pairs.limits is not None
        return pairs.samples.shape[2] <= MAX_FEATURES and not by_pair

    def offer(self, task: Task, limit: float) -> Offer | None:
        pairs, costs, every_pair = task.sweep.pairs, task.costs, task.every_pair_cost
        (_, m, d), n = pairs.queries.shape, pairs.samples.shape[1]
        cost = (costs.pruning_setup + costs.ordering * (m + n)) * (1 + d / 4)
        # Unable to look at the data, it stakes no more than a tenth of the direct sum.
        if cost >= min(limit, (0.5 if task.may_read else 0.1) * every_pair):
            return None
        cost += (1.1 * _visited_share(task) if task.may_read else 0.5) * every_pair
        if cost >= limit:
            return None
        return Offer(self, cost, lambda: Pruned(task.backend.run, pairs, task.settings))
