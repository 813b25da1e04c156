"""Bring the sum in the Parzen formula down to the engine.

Each step takes away one thing that the engine does not know, and calls the next: dormant
weights, shards, per-sample factors, `categories`, bounds (`folding`) and a full matrix
(`whitening`).
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._engine import Pairs, Settings, Totals
from torchparzen._estimate.categories import continuous_part, with_codes_apart
from torchparzen._estimate.data import Data
from torchparzen._estimate.folding import folded_sum
from torchparzen._estimate.partition import Partition, sum_by_class
from torchparzen._estimate.small_classes import sum_small_classes
from torchparzen._estimate.von_mises_fisher import log_shrinkage
from torchparzen._estimate.whitening import split_tril, whiten, whitened_sum
from torchparzen._kernels import GAUSSIAN, Kernel

type Labels = tuple[Tensor, Tensor]  # the groups of the queries, and of the samples


def sum_kernels(
    data: Data,
    bandwidth: Bandwidth,
    kernel: Kernel,
    settings: Settings,
    x: Tensor,
    labels: Labels | None,
    values: Tensor | None,
    partition: Partition | None = None,
) -> Totals:
    """log Σ_i w_i k(L_i⁻¹ (x - x_i)) / s_i^d, and the means of `values` under those terms.

    With a `partition` there is a log sum for each class, along a new first axis.
    """
    totals = _sum_over_shards(
        data, data.log_weights, bandwidth, kernel, settings, x, labels, values, partition
    )
    if data.weights is None or data.weights.dormant is None:
        return totals

    # `add_dormant` sends huge and opposite gradients through two sums. They cancel exactly if each
    # is gathered in a copy of its own, and the two meet in another copy before all else.
    wide: Any = {"dtype": data.weights.dormant.dtype, "copy": True}

    def copies(*parts: Any) -> list[Any]:
        return [None if part is None else part.to(**wide) for part in parts]

    shared = copies(data.samples, bandwidth, x, values)

    def sum_with(logs: Tensor) -> Totals:
        samples, window, queries, carried = copies(*shared)
        rows = replace(data, samples=samples, weights=None)
        return _sum_over_shards(
            rows, logs, window, kernel, settings, queries, labels, carried, partition
        )

    return data.weights.add_dormant(totals, sum_with)


def _sum_over_shards(
    data: Data,
    logs: Tensor | None,
    bandwidth: Bandwidth,
    kernel: Kernel,
    settings: Settings,
    x: Tensor,
    labels: Labels | None,
    values: Tensor | None,
    partition: Partition | None = None,
) -> Totals:
    of_queries, of_samples = labels or (None, None)
    if data.shards.size == 1:
        pairs, shear = operands(
            data, data.samples, logs, bandwidth, x, of_queries, of_samples, values
        )
        if partition is None:
            return _sum_here(kernel, pairs, shear, settings, data)
        return Totals(_sum_each_class(kernel, pairs, shear, settings, data, partition))

    def sum_shard(x: Tensor, query_labels: Any, factor: Tensor, *shard: Any) -> Tensor:
        samples, log_weights, per_sample, labels, values, places = shard
        if labels is not None and (
            labels.min() > query_labels.max() or labels.max() < query_labels.min()
        ):
            labels = query_labels = None  # nothing to exclude, so the lattice may serve
        window = Bandwidth.unchecked(factor, bandwidth.is_matrix, per_sample)
        pairs, shear = operands(data, samples, log_weights, window, x, query_labels, labels, values)
        if partition is not None:
            visiting = partition._replace(places=places)
            return _sum_each_class(kernel, pairs, shear, settings, data, visiting).T
        log_sum, means = _sum_here(kernel, pairs, shear, settings, data)
        return log_sum if means is None else torch.cat([log_sum[:, None], means], 1)

    own = (x, of_queries, data.shards.spread(bandwidth.factor))
    shard = (
        data.samples,
        logs,
        bandwidth.per_sample,
        of_samples,
        values,
        partition and partition.places,
    )
    if partition is not None:
        return Totals(data.shards.log_sum(sum_shard, own, shard, (partition.classes,)).T)
    if values is not None:
        both = data.shards.log_sum(sum_shard, own, shard, (1,), values.shape[1])
        return Totals(both[:, 0], both[:, 1:])
    return Totals(data.shards.log_sum(sum_shard, own, shard), None)


def operands(
    data: Data,
    samples: Tensor,
    log_weights: Tensor | None,
    bandwidth: Bandwidth,
    x: Tensor,
    query_labels: Tensor | None,
    labels: Tensor | None,
    values: Tensor | None = None,
) -> tuple[Pairs, Tensor | None]:
    """The engine's operands, none of them expanded, and the shear of a full matrix.

    The `data` only say what kind each feature is.
    """
    window = bandwidth if data.codings is None else continuous_part(data, bandwidth)
    shear, width, stretch = None, window.factor, window.per_sample
    if window.is_matrix:
        shear, width = split_tril(width)
    if stretch is not None:
        shrink = log_shrinkage(window) if data.spherical else -width.shape[-1] * stretch.log()
        log_weights = shrink if log_weights is None else log_weights + shrink
    pairs = Pairs(
        queries=x,
        samples=samples,
        width=width,
        log_weights=log_weights,
        stretch=stretch,
        values=values,
        query_groups=query_labels,
        sample_groups=labels,
    )
    return pairs if window is bandwidth else with_codes_apart(data, bandwidth, pairs), shear


def _sum_each_class(
    kernel: Kernel,
    pairs: Pairs,
    shear: Tensor | None,
    settings: Settings,
    data: Data,
    partition: Partition,
) -> Tensor:
    dtype = pairs.samples.dtype
    if shear is not None and data.domain is None:  # once for all classes
        pairs, shear = whiten(kernel, pairs, shear, settings.may_sync), None
    elif shear is not None and shear.ndim > 2:
        shear = shear.unsqueeze(-3)
    is_free = kernel is GAUSSIAN and data.domain is None and settings.backend == "auto"
    if is_free and (sums := sum_small_classes(pairs, partition)) is not None:
        return sums.to(dtype)

    def summer(blocks: Pairs) -> Tensor:
        return _sum_here(kernel, blocks, shear, settings, data).log_sum

    return sum_by_class(summer, pairs, partition).to(dtype)


def _sum_here(
    kernel: Kernel, pairs: Pairs, shear: Tensor | None, settings: Settings, data: Data
) -> Totals:
    domain = data.domain and (data.domain.select(data.continuous) if data.codings else data.domain)
    if domain is None:
        return whitened_sum(kernel, pairs, shear, settings)
    queries, inside = domain.enter(pairs.queries)
    log_sum, means = folded_sum(kernel, pairs._replace(queries=queries), shear, settings, domain)
    return Totals(log_sum.masked_fill(~inside.all(-1), -math.inf), means)
