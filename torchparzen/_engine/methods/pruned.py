"""Sweeps over spatially ordered points, which skip the tiles that provably do not matter."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchparzen._engine.methods.ordering import Frame, Order, OrderMemo
from torchparzen._engine.problem import BITS_PER_NAT, LEAF, Pairs, Runner, Sums, Sweep, Tree, take

MAX_FEATURES = 8  # beyond this, boxes around tiles are too loose to skip any


def skipped_share(dtype: torch.dtype) -> float:
    """The most that all skipped pairs together may hold of a query's total."""
    return 1e-5 if dtype == torch.float32 else 1e-11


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


def _tree(sweep: Sweep, own: Order, other: Order) -> Tree:
    pairs, points = sweep.pairs, sweep.sides[1][0]
    low, high = _heap(points, torch.amin), _heap(points, torch.amax)

    def largest(values: Tensor | None, default: float) -> Tensor:
        if values is None:
            return low.new_full((len(low),), default)
        return _heap(values[0, :, None], torch.amax)[:, 0]

    if sweep.upstream is None:
        peak, stretch = largest(pairs.log_weights, 0) * BITS_PER_NAT, largest(pairs.stretch, 1)
    else:
        peak, stretch = largest(-sweep.upstream.shift, 0), largest(None, 1)
    place = torch.searchsorted(other.keys, own.keys[::LEAF].contiguous())
    home = place.clamp_max_(len(points) - 1) // LEAF
    return Tree(low, high, peak, stretch, home, skipped_share(low.dtype) / pairs.samples.shape[1])


def _inverse(rows: Tensor) -> Tensor:
    return torch.empty_like(rows).scatter_(0, rows, torch.arange(len(rows), device=rows.device))


class PrunedRoute:
    """Runs the sweeps of one problem, forward and backward, on one ordering."""

    def __init__(self, run: Runner, pairs: Pairs, memo: OrderMemo | None = None) -> None:
        queries, samples = pairs.queries[0], pairs.samples[0]
        frame = Frame.around(samples, pairs.width[0])
        self._run = run
        self._samples = Order.of(samples, frame) if memo is None else memo.order(samples, frame)
        self._queries = self._samples if queries.is_set_to(samples) else Order.of(queries, frame)

    def _orders(self, sweep: Sweep) -> tuple[Order, Order]:
        backward = sweep.upstream is not None
        return (self._samples, self._queries) if backward else (self._queries, self._samples)

    def _ordered(self, sweep: Sweep) -> Sweep:
        own, other = self._orders(sweep)
        ordered = sweep.take_own(own.rows).take_other(other.rows)
        return ordered._replace(tree=_tree(ordered, own, other))

    def __call__(self, sweep: Sweep) -> Sums:
        inverse = _inverse(self._orders(sweep)[0].rows)
        return Sums._make(take(part, inverse) for part in self._run(self._ordered(sweep)))

    def search(self, sweep: Sweep, find: Callable[[Sweep], Tensor]) -> Tensor:
        """Run a sweep that finds the index of one sample for each query."""
        return self._samples.rows[take(find(self._ordered(sweep)), _inverse(self._queries.rows))]


def visited_share(sweep: Sweep, queries: Tensor, samples: Tensor) -> float:
    """Estimate, from a few of the points, what share of the pairs a pruned sweep visits."""
    kernel, pairs = sweep.kernel, sweep.pairs
    (_, m, d), n = pairs.queries.shape, pairs.samples.shape[1]
    width = pairs.width[0] * (1 if pairs.stretch is None else pairs.stretch.mean())
    ranked = samples.sort(0).values
    spread = ranked[len(ranked) * 9 // 10] - ranked[len(ranked) // 10]
    tile_reach = spread * ((LEAF / n) ** (1 / d) + (LEAF / m) ** (1 / d))
    gaps = (queries.T[:, :, None] - samples.T[:, None]).abs_().sub_(tile_reach[:, None, None])
    t = gaps.clamp_min_(0).div_(width[:, None, None]).square_().sum(0)
    logs = kernel.log_profile(4 * t / d if kernel.box else t)
    floor = logs.amax(1, keepdim=True) + math.log(skipped_share(t.dtype) / len(samples))
    return (logs > floor).float().mean().item()
