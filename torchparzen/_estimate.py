"""The Parzen estimate, which every function, distribution and module evaluates."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, TypedDict

import torch
from torch import Tensor

from torchparzen._bandwidth import Bandwidth, BandwidthLike, as_bandwidth
from torchparzen._compat import readable
from torchparzen._data import Data, read_data
from torchparzen._engine import reduction
from torchparzen._engine.planner import Plan, Settings
from torchparzen._engine.problem import Pairs
from torchparzen._folding import flatten_wide, folded_log_sum
from torchparzen._groups import log_total_weight, log_weight_outside, row_labels
from torchparzen._inputs import (
    ArrayLike,
    all_finite,
    as_tensor,
    broadcast_batches,
    common_format,
    in_column_order,
    is_plain,
    require_memory,
)
from torchparzen._kernels import Kernel, get_kernel
from torchparzen._rules import apply_rule
from torchparzen._whitening import split_tril, whiten, whitened_log_sum

Formula = Callable[[Tensor], Tensor]  # a log density at finite queries (*batch, m, d)


class Options(TypedDict, total=False):
    """The keywords that all estimates share; `log_density` describes them."""

    kernel: str
    weights: ArrayLike | None
    log_weights: ArrayLike | None
    bounds: Any
    periodic: Any
    method: str
    backend: str


def flatten_batch(tensor: Tensor, batch: tuple[int, ...], event_dims: int) -> Tensor:
    """Broadcast a tensor's leading axes to `batch` and make them one."""
    if not batch:
        return tensor[None]
    event = tensor.shape[tensor.ndim - event_dims :]
    return tensor.expand(*batch, *event).reshape(math.prod(batch), *event)


@dataclass(frozen=True)
class Estimate:
    """Checked data, with a bandwidth in their dtype that has all d features."""

    data: Data
    bandwidth: Bandwidth
    kernel: Kernel
    settings: Settings

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return broadcast_batches(
            samples=self.data.batch_shape, bandwidth=self.bandwidth.batch_shape
        )

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        data, bandwidth = self.data, self.bandwidth
        return data.samples, data.log_weights, bandwidth.factor, bandwidth.per_sample

    def log_density(self, x: Tensor) -> Tensor:
        """The logarithm, at finite queries (*batch, m, d), of the Parzen estimate::

        p(x) = Σ_i w_i K(L_i⁻¹ (x - x_i)) / det L_i  /  Σ_i w_i
        """
        return self._normalise(self.log_sum(x), log_total_weight(self.data))

    def leave_out(self, groups: ArrayLike | None = None) -> Tensor:
        """Each sample's log density from the samples outside its group."""
        labels = row_labels(self.data, groups)
        log_weight = log_weight_outside(self.data, labels, groups is None, self.settings.may_sync)
        return self._normalise(self.log_sum(self.data.samples, labels), log_weight)

    def _normalise(self, log_sum: Tensor, log_weight: Tensor | float) -> Tensor:
        result = log_sum - (log_weight + self.kernel.log_mass(self.data.samples.shape[-1]))
        if not self.kernel.compact and self.data.domain is None:
            return result
        # A zero density stays zero whatever the normaliser does, so it has no gradient.
        return result.masked_fill(result == -math.inf, -math.inf)

    def log_sum(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        """log Σ_i w_i k(L_i⁻¹ (x - x_i)) / det L_i for the kernel's profile k.

        With `labels`, the queries are the samples, and each skips those with its own label.
        """
        data, bandwidth = self.data, self.bandwidth
        if data.shards.size == 1:
            total = self._log_sum_here(x, labels, labels)
        else:
            own = (x, labels, data.shards.spread(bandwidth.factor))
            shard = (data.samples, data.log_weights, bandwidth.per_sample, labels)
            total = data.shards.log_sum(self._log_sum_of_shard, own, shard)
        if data.dormant is None:
            return total

        # Copies, because the gradients that `add_dormant` sends to each must cancel first.
        wide: Any = {"dtype": data.dormant.dtype, "copy": True}
        fresh = replace(data, samples=data.samples.to(**wide), dormant=None)
        estimate, queries = replace(self, bandwidth=bandwidth.to(**wide)), x.to(**wide)
        return data.add_dormant(
            total,
            lambda logs: replace(estimate, data=replace(fresh, log_weights=logs)).log_sum(
                queries, labels
            ),
        )

    def _log_sum_of_shard(
        self, x: Tensor, query_labels: Any, factor: Tensor, *shard: Any
    ) -> Tensor:
        samples, log_weights, per_sample, labels = shard
        if labels is not None and (
            labels.min() > query_labels.max() or labels.max() < query_labels.min()
        ):
            labels = query_labels = None  # nothing to exclude, so the lattice may serve
        data = Data(samples, log_weights, domain=self.data.domain)
        bandwidth = Bandwidth.unchecked(factor, self.bandwidth.is_matrix, per_sample)
        return replace(self, data=data, bandwidth=bandwidth)._log_sum_here(x, query_labels, labels)

    def _log_sum_here(
        self, x: Tensor, query_labels: Tensor | None, labels: Tensor | None
    ) -> Tensor:
        batch = broadcast_batches(
            samples=self.batch_shape,
            x=x.shape[:-2],
            groups=() if labels is None else labels.shape[:-1],
        )
        pairs, shear = self._operands(batch, x, query_labels, labels)
        if (domain := self.data.domain) is None:
            total = whitened_log_sum(self.kernel, pairs, shear, self.settings)
        else:
            queries, inside = domain.enter(pairs.queries)
            total = folded_log_sum(
                self.kernel, pairs._replace(queries=queries), shear, self.settings, domain
            )
            total = total.masked_fill(~inside.all(-1), -math.inf)
        total = (total - pairs.width.log().sum(1, keepdim=True)).reshape(*batch, x.shape[-2])

        if not self._may_read(*pairs[1:5]):
            total = total + _nan_if_invalid(pairs, shear).reshape(*batch, 1)
        return total

    def _operands(
        self, batch: tuple[int, ...], x: Tensor, query_labels: Tensor | None, labels: Tensor | None
    ) -> tuple[Pairs, Tensor | None]:
        samples, log_weights = self.data.samples, self.data.log_weights
        shear, width, stretch = None, self.bandwidth.factor, self.bandwidth.per_sample
        if self.bandwidth.is_matrix:
            shear, width = split_tril(width)
            shear = flatten_batch(shear, batch, 2)
        elif self.data.domain is not None and stretch is None:
            width = flatten_wide(self.kernel, self.data.domain, width)
        if stretch is not None:
            shrink = -samples.shape[-1] * stretch.log()
            log_weights = shrink if log_weights is None else log_weights + shrink
        elements = math.prod(batch) * (x.shape[-2] + samples.shape[-2]) * (samples.shape[-1] + 3)
        require_memory(elements, samples, "Broadcasting these queries and samples")
        points = [flatten_batch(tensor, batch, 2) for tensor in (x, samples)]
        rest = (width, log_weights, stretch, query_labels, labels)
        return Pairs._make(
            points + [t if t is None else flatten_batch(t, batch, 1) for t in rest]
        ), shear

    def _may_read(self, *tensors: Tensor | None) -> bool:
        return (self.settings.may_sync or self.data.samples.is_cpu) and readable(*tensors)

    def at(self, x: Tensor, formula: Formula | None = None) -> Tensor:
        """The log density at any queries (*batch, m, d): NaN and infinity stay in their rows."""
        formula = self.log_density if formula is None else formula
        if x.is_cpu and readable(x) and all_finite(x):
            return formula(x)
        finite = x.isfinite().all(-1)
        stand_in = self.data.samples.detach().flatten(0, -2)[:1].sum(0)
        result = formula(x.where(finite[..., None], stand_in))
        return result.masked_fill(~finite, -math.inf).masked_fill(x.isnan().any(-1), math.nan)

    def evaluate(self, x: ArrayLike, formula: Formula | None = None) -> Tensor:
        """The log density at queries as users give them, by the shape rules of `log_density`."""
        estimate, queries = self.accept(x)
        if queries.ndim == 2 or (self.batch_shape and queries.ndim > 2):
            return estimate.at(queries, formula)
        result = estimate.at(queries.reshape(-1, queries.shape[-1]), formula)
        return result.reshape(result.shape[:-1] + queries.shape[:-1])

    def accept(self, x: ArrayLike, name: str = "x") -> tuple[Self, Tensor]:
        """This estimate and the points (..., d), in one dtype and on one device."""
        data = self.data
        queries = as_tensor(in_column_order(x, data.columns, name), name)
        given = {"samples": data.samples, name: x}
        dtype, device = common_format(given, given | {name: queries})
        queries, d = queries.to(device, dtype), data.samples.shape[-1]
        if data.is_scalar:
            queries = queries[..., None]
        elif queries.shape == (0,):
            queries = queries.reshape(0, d)
        elif queries.ndim == 0 or queries.shape[-1] != d:
            raise ValueError(
                f"{name} has shape {tuple(queries.shape)} and samples "
                f"{tuple(data.samples.shape)}, but their last axes must both be the features. "
                "Rows are points: transpose (d, n) data, and give one feature as (n, 1) in both "
                "or as (n,) in both."
            )
        return self.to(dtype), queries

    def to(self, dtype: torch.dtype) -> Self:
        if dtype == self.data.samples.dtype:
            return self
        data = self.data.map_rows(lambda tensor: tensor.to(dtype))
        return replace(self, data=data, bandwidth=self.bandwidth.to(dtype))

    def plan(self, x: ArrayLike | None) -> Plan:
        """How `evaluate` would run, or `leave_out` if there are no queries."""
        estimate, queries = (self, self.data.samples) if x is None else self.accept(x)
        labels = row_labels(self.data, None) if x is None else None
        if not self.batch_shape or queries.ndim == 1:
            queries = queries.reshape(-1, queries.shape[-1])
        batch = broadcast_batches(samples=self.batch_shape, x=queries.shape[:-2])
        pairs, shear = estimate._operands(batch, queries, labels, labels)
        return reduction.plan(
            self.kernel, whiten(self.kernel, pairs, shear, self.settings.may_sync), self.settings
        )

    def select(self, features: list[int]) -> Self:
        """The estimate of some features, with their part of the bandwidth."""
        bandwidth = self.bandwidth
        if bandwidth.is_matrix:
            rows = bandwidth.factor[..., features, :]
            # QR, because forming L Lᵀ would square its condition number.
            upper = torch.linalg.qr(rows.mT).R
            factor = upper.mT * upper.diagonal(dim1=-2, dim2=-1).sign()[..., None, :]
        else:
            factor = bandwidth.factor[..., features]
        bandwidth = Bandwidth.unchecked(factor, bandwidth.is_matrix, bandwidth.per_sample)
        return replace(self, data=self.data.select(features), bandwidth=bandwidth)


def _nan_if_invalid(pairs: Pairs, shear: Tensor | None) -> Tensor:
    """For each problem NaN or zero: a kernel may pass over a bad value without a trace."""
    logs = None if pairs.log_weights is None else pairs.log_weights.clamp_min(0)
    operands = [
        x.detach().flatten(1) for x in (pairs.samples, pairs.width, logs, shear) if x is not None
    ]
    return torch.stack([(x * 0).sum(1) for x in operands]).sum(0)


def read_operands(
    samples: ArrayLike, bandwidth: BandwidthLike, x: ArrayLike | None = None, **options: Any
) -> tuple[Data, Bandwidth | str]:
    """Check the samples and the bandwidth, and give them the dtype that they share with `x`."""
    beside = {} if x is None or is_plain(x) else {"x": x}
    if isinstance(bandwidth, str):
        return read_data(samples, **options, beside=beside), bandwidth
    bandwidth = as_bandwidth(bandwidth)
    if not bandwidth.is_plain and bandwidth.factor.ndim:
        beside["bandwidth"] = bandwidth.factor
    data = read_data(samples, **options, beside=beside)
    return data, bandwidth.fitted_to(data.samples)


def make_estimate(
    samples: ArrayLike,
    bandwidth: BandwidthLike,
    *,
    x: ArrayLike | None = None,
    structure: str = "diagonal",
    kernel: str = "gaussian",
    method: str = "auto",
    backend: str = "auto",
    **options: Any,
) -> Estimate:
    """An estimate from what users pass; `options` are those of `read_data`."""
    profile, settings = get_kernel(kernel), Settings(method, backend)
    data, given = read_operands(samples, bandwidth, x, **options)
    data = data.normalised()
    chosen = apply_rule(data, profile, given, structure) if isinstance(given, str) else given
    return Estimate(data, chosen, profile, settings)
