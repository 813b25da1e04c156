"""Batches of weightings of the same samples, which need each distance only once.

With the same queries too, the weightings become the values of one sum. With few queries for
each, as in a mixture head, they become a weight for each pair.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from torchparzen._compat import readable
from torchparzen._engine import dispatch
from torchparzen._engine.batches import aligned
from torchparzen._engine.problem import PAIR_AXES, Pairs, Totals, lowest_shift
from torchparzen._engine.settings import Settings
from torchparzen._engine.sweep import Sweep
from torchparzen._kernels import Kernel

type Summer = Callable[[Pairs, Settings], Totals]

FEW_QUERIES = 32  # for each weighting; with more, a problem fills a kernel's lanes by itself
# A weighting's share of the common sum below which it is summed again by itself. Terms
# underflow not far below the first, and pruning costs more the smaller the second is.
LEAST_MEAN, LEAST_PRUNED_MEAN = 2.0**-50, 2.0**-20


def _axes_where_only(pairs: Pairs, batch: tuple[int, ...], *names: str) -> list[int]:
    """The batch axes along which no operand but these varies."""
    others = [x for name, x in pairs._asdict().items() if name not in names and x is not None]
    return [
        axis
        for axis, size in enumerate(batch)
        if size > 1 and all(x.shape[axis] == 1 for x in others)
    ]


def _by_pair(summer: Summer, pairs: Pairs, rank: int, settings: Settings) -> Totals:
    """The queries become a batch axis, so that `batches` can fold the weightings in their place."""
    assert pairs.log_weights is not None
    apart = Pairs._make(
        x if x is None else x.unsqueeze(rank + ("m" in last))
        for x, last in zip(pairs, PAIR_AXES, strict=True)
    )
    apart = apart._replace(log_weights=None, pair_log_weights=pairs.log_weights[..., None, None, :])
    return Totals._make(x if x is None else x.squeeze(rank + 1) for x in summer(apart, settings))


def _least_mean(kernel: Kernel, pairs: Pairs, settings: Settings) -> float | None:
    """For a sum whose values are weightings; None if each alone, as on a lattice, is faster."""
    first = Pairs._make(
        x if x is None else x.detach()[(0,) * (x.ndim - len(last))][None]
        for x, last in zip(pairs, PAIR_AXES, strict=True)
    )
    sweep, settings = Sweep(kernel, first), replace(settings, least_mean=LEAST_PRUNED_MEAN)
    backend = dispatch.choose_backend(sweep, settings)
    together = dispatch.first_offer(sweep, backend, settings)
    alone = dispatch.first_offer(Sweep(kernel, first._replace(values=None)), backend, settings)
    if alone.cost * sweep.columns < together.cost:
        return None
    return LEAST_MEAN if together.method is dispatch.DIRECT else LEAST_PRUNED_MEAN


def _by_values(
    summer: Summer, kernel: Kernel, pairs: Pairs, axes: list[int], settings: Settings
) -> Totals:
    """Weigh each sample by its largest weight, and carry each weighting's share of that."""
    assert pairs.log_weights is not None
    last, lowest = tuple(range(-len(axes), 0)), lowest_shift(pairs.samples.dtype)
    logs = pairs.log_weights.movedim(axes, last)
    counts, logs = logs.shape[-len(axes) :], logs.flatten(-len(axes))
    offset = logs.detach().amax(-2, keepdim=True).clamp_min(lowest)
    logs = logs - offset
    top = logs.detach().amax(-1)
    shared = pairs._replace(log_weights=None, floor=None).map(lambda x: x.squeeze(axes))
    shared = shared._replace(
        log_weights=top, values=(logs - top.clamp_min(lowest)[..., None]).exp()
    )
    if (least := _least_mean(kernel, shared, settings)) is None:
        return summer(pairs, settings)

    method = "direct" if least == LEAST_MEAN else settings.method
    common, means = summer(shared, replace(settings, method=method, least_mean=least))
    assert means is not None
    faint = means < least
    log_sums = means.masked_fill(faint, 1).log() + (common[..., None] + offset)
    log_sums = log_sums.unflatten(-1, counts).movedim(last, axes)
    again = (faint.any(-1) & (common > -math.inf)).reshape(-1, common.shape[-1]).any(0)
    if len(rows := again.nonzero()[:, 0]):
        some = Pairs._make(
            x.index_select(-len(last), rows) if x is not None and "m" in last else x
            for x, last in zip(pairs, PAIR_AXES, strict=True)
        )
        log_sums = log_sums.index_copy(-1, rows, summer(some, settings).log_sum)
    return Totals(log_sums.contiguous())


def sum_weightings(summer: Summer, kernel: Kernel, pairs: Pairs, settings: Settings) -> Totals:
    """What `summer` gives for these pairs, but sooner if weightings share their samples."""
    if pairs.log_weights is None or pairs.log_weights.ndim == 1:
        return summer(pairs, settings)
    batch = pairs.batch_shape
    pairs = Pairs(*aligned(pairs, PAIR_AXES, len(batch)))
    assert pairs.log_weights is not None
    of_queries = ("queries", "query_groups", "query_codes", "floor")
    sharing = _axes_where_only(pairs, batch, "log_weights", *of_queries)
    weightings = math.prod(pairs.log_weights.shape[axis] for axis in sharing)
    queries = pairs.queries.shape[-2] * math.prod(batch[axis] for axis in sharing) // weightings
    if queries < min(weightings, FEW_QUERIES) and pairs.pair_log_weights is None:
        return _by_pair(summer, pairs, len(batch), settings)

    axes = _axes_where_only(pairs, batch, "log_weights", "floor")
    axes = [axis for axis in axes if pairs.log_weights.shape[axis] > 1]
    may_read = (settings.may_sync or pairs.samples.is_cpu) and readable(*pairs)
    if axes and may_read and pairs.values is None:
        return _by_values(summer, kernel, pairs, axes, settings)
    return summer(pairs, settings)
