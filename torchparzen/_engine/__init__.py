"""TEMPORARY stand-in for the new entrance: the same interface, on the old internals.

It copies what a batch shares, and computes `means` densely. It is replaced whole on merging.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._engine import neighbours, plain, problem, product_form, reduction
from torchparzen._engine.backends import check_device
from torchparzen._engine.ordering import OrderMemo
from torchparzen._engine.planner import Plan, Settings
from torchparzen._engine.problem import lowest_shift
from torchparzen._engine.pruned import skipped_share
from torchparzen._engine.rowwise import RowMap, Rowwise
from torchparzen._kernels import Kernel

__all__ = [
    "OrderMemo", "Pairs", "Plan", "Settings", "Totals", "check_device", "kth_nearest",
    "lowest_shift", "map_queries", "plan", "skipped_share", "sum_pairs", "typical_values",
]  # fmt: skip


class Pairs(NamedTuple):
    """The operands. Their leading batch axes, of which there may be none, broadcast."""

    queries: Tensor  # (..., m, d)
    samples: Tensor  # (..., n, d)
    width: Tensor  # (..., d)
    log_weights: Tensor | None = None  # (..., n), -inf allowed
    stretch: Tensor | None = None  # (..., n)
    values: Tensor | None = None  # (..., n, c), finite
    query_groups: Tensor | None = None  # (..., m), int64
    sample_groups: Tensor | None = None  # (..., n), int64
    floor: Tensor | None = None  # (..., m), detached log sums that the results will be added to

    def map(self, function: Callable[[Tensor], Tensor]) -> "Pairs":
        return Pairs._make(None if field is None else function(field) for field in self)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        shapes = [x.shape[: x.ndim - k] for x, k in zip(self, _EVENT, strict=True) if x is not None]
        return tuple(torch.broadcast_tensors(*(torch.empty(s, device="meta") for s in shapes))[0].shape)


class Totals(NamedTuple):
    log_sum: Tensor  # (*batch, m)
    means: Tensor | None  # (*batch, m, c): Σ w K v / Σ w K; zero where the sum is zero


_EVENT = (2, 2, 1, 1, 1, 2, 1, 1, 1)


def _flat(x: Tensor, batch: tuple[int, ...], k: int) -> Tensor:
    event = x.shape[x.ndim - k :]
    return x.expand((*batch, *event)).reshape(math.prod(batch), *event)


def _old(pairs: Pairs) -> tuple:  # type: ignore[type-arg]
    batch = pairs.batch_shape
    p = [x if x is None else _flat(x, batch, k) for x, k in zip(pairs, _EVENT, strict=True)]
    return batch, problem.Pairs(*p[:5], *p[6:8]), p[5], p[8]  # type: ignore


def sum_pairs(kernel: Kernel, pairs: Pairs, settings: Settings) -> Totals:
    batch, old, values, floor = _old(pairs)
    m = old.queries.shape[1]
    logs = reduction.log_sum(kernel, old, replace(settings, floor=floor)).reshape((*batch, m))
    if values is None:
        return Totals(logs, None)
    terms = plain._with_weights(kernel.log_profile(plain._squared_distances(kernel, old)[1]), old)
    empty = (terms == -math.inf).all(-1, keepdim=True)
    shares = terms.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    return Totals(logs, (shares @ values).reshape((*batch, m, values.shape[-1])))


def plan(kernel: Kernel, pairs: Pairs, settings: Settings) -> Plan:
    return reduction.plan(kernel, _old(pairs)[1], settings)


def kth_nearest(queries: Tensor, samples: Tensor, k: int) -> Tensor:
    """Indices (*batch, m) into the samples, for detached, finite, non-empty points in units near one."""
    batch, old, _, _ = _old(Pairs(queries, samples, samples.new_ones(samples.shape[-1])))
    return neighbours.kth_nearest(old, k).reshape((*batch, queries.shape[-2]))


def map_queries(function: Callable[..., Tensor], queries: Tensor, samples: Tensor, *others: Tensor | None) -> Tensor:
    """`function(queries, samples, *others)` -> (batch, m), a few queries at a time, with
    derivatives of every order in linear memory. Each argument is (..., rows, columns); batch axes
    broadcast, and `function` sees exactly one, of the same length in all. Gives (*batch, m)."""
    tensors = [queries, samples, *others]
    batch = tuple(torch.broadcast_shapes(*(x.shape[:-2] for x in tensors if x is not None)))
    flat = [x if x is None else _flat(x, batch, 2) for x in tensors]
    row_map = RowMap(lambda t: [function(*t)], (True,) + (False,) * (len(flat) - 1), (True,))
    return Rowwise.apply(row_map, *flat)[0].reshape((*batch, queries.shape[-2]))


def typical_values(samples: Tensor, log_weights: Tensor | None) -> Tensor:
    """Up to 64 values of each feature, ascending on axis -2, drawn where the weight is.

    The result has the samples' batch shape: weightings that share samples share them too.
    """
    if log_weights is not None:
        shares = log_weights.softmax(-1)
        shares = shares.expand(torch.broadcast_shapes(shares.shape, samples.shape[:-1]))
        log_weights = shares.sum_to_size(samples.shape[:-1]).log()
    return product_form.typical_values(samples, log_weights)
