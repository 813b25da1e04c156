"""The Parzen estimate, which every function, distribution and module evaluates."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth, known_length, log_determinant
from torchparzen._compat import readable
from torchparzen._engine import Plan, Settings, Totals, log_density_at_once, plan
from torchparzen._estimate.categories import (
    are_known,
    continuous_part,
    log_masses,
    log_masses_of_unseen,
    of_features,
    unseen_codes,
)
from torchparzen._estimate.data import Data
from torchparzen._estimate.folding import narrowest
from torchparzen._estimate.groups import log_weight_outside, row_labels
from torchparzen._estimate.partition import Partition
from torchparzen._estimate.queries import at_any_value, made_finite, over_any_shape
from torchparzen._estimate.summing import Labels, operands, sum_kernels
from torchparzen._estimate.von_mises_fisher import log_window_mass
from torchparzen._estimate.whitening import median_row, whiten
from torchparzen._inputs import ArrayLike, all_finite
from torchparzen._kernels import Kernel
from torchparzen._tensors import broadcast_batches, require_memory


@dataclass(frozen=True)
class Setup:
    """All of an estimate but its bandwidth."""

    data: Data
    kernel: Kernel
    settings: Settings

    def estimate(self, bandwidth: Bandwidth) -> Estimate:
        return Estimate(self.data, bandwidth, self.kernel, self.settings)


@dataclass(frozen=True)
class Estimate:
    """Checked data, with a bandwidth in their dtype that has all d features."""

    data: Data
    bandwidth: Bandwidth
    kernel: Kernel
    settings: Settings
    # Whether a query with a category that the data lack is scored by its other features.
    ignores_unseen: bool = False

    def log_density(self, x: Tensor) -> Tensor:
        """The logarithm, at finite queries (*batch, m, d), of the Parzen estimate::

            p(x) = Σ_i w_i k(L_i⁻¹ (x - x_i)) / s_i^d  /  (det L · ∫k · Σ_i w_i)

        for the kernel's profile k and the windows L_i = s_i L. Here x has only the continuous
        features; each categorical one multiplies a term by its factor from `categories`.
        For directions, the integral in `von_mises_fisher` takes the place of s_i^d det L · ∫k.
        """
        return self._normalise(self._sum(x).log_sum, self._log_weight)

    @property
    def _log_weight(self) -> float:
        return math.log(self.data.count) if self.data.weights is None else 0.0

    def _at_once(self, x: Tensor, log_weight: float, labels: Tensor | None = None) -> Tensor | None:
        """The formula at any queries, if the engine can take all of it in one launch."""
        data, window, settings = self.data, self.bandwidth, self.settings
        if x.is_cpu and settings.backend != "triton":
            return None
        steps = (
            data.domain,
            data.divided,
            data.codings,
            data.weights and data.weights.dormant,
            window.per_sample,
        )
        if window.is_matrix or any(step is not None for step in steps):
            return None
        pairs, _ = operands(data, data.samples, data.log_weights, window, x, labels, labels)
        log_divisor = log_weight + self.kernel.log_mass(x.shape[-1])
        if data.spherical:
            if (length := known_length(window)) is None:
                return None
            if isinstance(log_mass := log_window_mass(window), Tensor):
                return None
            # The launch divides by the lengths' product itself.
            log_divisor = log_weight + log_mass - x.shape[-1] * math.log(length)
        return log_density_at_once(self.kernel, pairs, log_divisor, settings)

    def leave_out(self, groups: ArrayLike | None = None) -> Tensor:
        """Each sample's log density from the samples outside its group."""
        labels = row_labels(self.data, groups)
        log_weight = log_weight_outside(self.data, labels, groups is None, self.settings.may_sync)
        if isinstance(log_weight, float):
            found = self._at_once(self.data.samples, log_weight, labels)
            if found is not None:
                return found
        told = replace(self, settings=replace(self.settings, distinct_groups=groups is None))
        return self._normalise(told._sum(self.data.samples, (labels, labels)).log_sum, log_weight)

    def leave_out_at(self, x: Tensor, rows: Tensor, groups: ArrayLike | None = None) -> Tensor:
        """`leave_out` for only the samples `rows` (m,), each as if it lay at its row of `x`."""
        labels = row_labels(self.data, groups)
        log_weight = log_weight_outside(self.data, labels, groups is None, self.settings.may_sync)
        log_weight = log_weight[..., rows] if isinstance(log_weight, Tensor) else log_weight
        return self._normalise(self._sum(x, (labels[..., rows], labels)).log_sum, log_weight)

    def outside(self, x: Tensor, labels: Labels) -> Tensor:
        """The log of what the samples outside each finite query's group add to its density."""
        return self._normalise(self._sum(x, labels).log_sum, self._log_weight)

    def local_mean(
        self,
        values: Tensor,
        x: Tensor,
        labels: Labels | None = None,
        elsewhere: Tensor | float = math.nan,
    ) -> Tensor:
        """The kernel-weighted mean of finite values (*batch, n, c) at queries (*batch, m, d)::

            Σ_i w_i K_i(x) v_i  /  Σ_i w_i K_i(x)

        It has shape (*batch, m, c), and is `elsewhere` where the density is zero and NaN where that
        is NaN. With `labels`, each query skips its own group.
        """
        # The engine's error is relative to the size of the values.
        centre = self._centre_of(values)
        is_checked = (self.settings.may_sync or x.is_cpu) and readable(values, *self.tensors)
        finite = None
        if not (x.is_cpu and readable(x) and all_finite(x)):
            x, finite, size = made_finite(x, self.data.samples)
        log_sum, means = self._sum(x, labels, values - centre)
        assert means is not None
        log_sum, means = log_sum.detach(), means + centre
        if finite is not None:
            log_sum = log_sum.where(finite, -size)
        if not is_checked:
            log_sum = log_sum + self._nan_if_invalid()
        elif x.is_cpu and self.data.divided is None and readable(log_sum) and all_finite(log_sum):
            return means  # not in a shard, as `elsewhere` must get a gradient in all or in none
        means = means.where(log_sum[..., None] > -math.inf, elsewhere)
        return means.masked_fill(log_sum.isnan()[..., None], math.nan)

    def _centre_of(self, values: Tensor) -> Tensor:
        """A typical row (*batch, 1, c) of the values, which is the same in every shard."""
        data, logs = self.data, self.data.log_weights
        if data.divided is None:
            return median_row(values, logs)
        rows = values.detach() if logs is None else values.detach()[logs > -math.inf]
        own = median_row(rows, None) if len(rows) else rows.new_full((1, rows.shape[1]), math.nan)
        return data.divided.stacked(own).nanmedian(0).values

    def class_sums(self, partition: Partition, x: Tensor) -> Tensor:
        """The log of each class's part of the formula's numerator, as (classes, *batch, m).

        The queries may have any value. The divisor is left out, as all classes share it.
        """

        def summed(x: Tensor) -> Tensor:
            return self._sum(x, partition=partition).log_sum

        sums = at_any_value(summed, x, self.data.samples, self.settings.may_sync)
        return sums if readable(*self.tensors) else sums + self._nan_if_invalid()

    def _sum(
        self,
        x: Tensor,
        labels: Labels | None = None,
        values: Tensor | None = None,
        partition: Partition | None = None,
    ) -> Totals:
        """The numerator of the formula. With `labels`, each query skips its own group."""
        batch = self.batch_shape
        if batch or x.ndim > 2 or labels is not None:
            groups = () if labels is None else labels[1].shape[:-1]
            batch = broadcast_batches(samples=batch, x=x.shape[:-2], groups=groups)
            # A result, and the two sums it is made of.
            require_memory(3 * math.prod(batch) * x.shape[-2], x, "Broadcasting these batches")
        data, window = self.data, self._window

        def summed(x: Tensor) -> Totals:
            return sum_kernels(
                data, window, self.kernel, self.settings, x, labels, values, partition
            )

        if data.codings is None or not data.categorical:
            return summed(x)
        if not self.ignores_unseen:
            log_sum, means = summed(x)
            return Totals(log_sum.where(are_known(data, x), -math.inf), means)
        unseen = unseen_codes(data, x)
        log_sum, means = summed(x.masked_fill(unseen, math.nan))
        return Totals(log_sum + log_masses_of_unseen(data, window, unseen), means)

    def _log_mass(self) -> tuple[Tensor | float, float]:
        """The log of a window's integral: the part that the bandwidth gives, and a constant."""
        data, window = self.data, self._window
        if data.spherical:
            return log_window_mass(window), 0.0
        if data.codings is None or not data.categorical:
            return log_determinant(window), self.kernel.log_mass(data.samples.shape[-1])
        log_volume, d = log_determinant(continuous_part(data, window)), len(data.continuous)
        log_volume = log_volume + log_masses(data, window).sum(-1, keepdim=True)
        return log_volume, self.kernel.log_mass(d) if d else 0.0

    def _normalise(self, log_sum: Tensor, log_weight: Tensor | float) -> Tensor:
        data, (log_volume, log_mass) = self.data, self._log_mass()
        samples = data.samples
        if data.divided is not None and isinstance(log_volume, Tensor):
            log_volume = data.divided.spread(log_volume)
        log_divisor = log_volume + (log_weight + log_mass)
        if not ((self.settings.may_sync or samples.is_cpu) and readable(*self.tensors)):
            log_divisor = log_divisor + self._nan_if_invalid()
        # For a long sum, fresh memory costs more than the subtraction.
        in_place = log_sum.ndim == 1 and not log_sum.requires_grad and readable(log_sum)
        result = log_sum.sub_(log_divisor) if in_place else log_sum - log_divisor
        if not self.kernel.compact and data.domain is None and data.codings is None:
            return result
        # A zero density stays zero whatever the divisor does, so it has no gradient.
        return result.masked_fill(result == -math.inf, -math.inf)

    def _nan_if_invalid(self) -> Tensor:
        """For each problem NaN or zero: a kernel may pass over a bad value without a trace."""
        samples, logs, factor, per_sample = self.tensors
        lengths = factor.flatten(-2) if self.bandwidth.is_matrix else factor
        marks = (samples.detach() * 0).sum((-2, -1))[..., None]
        for operand in (lengths, per_sample, None if logs is None else logs[..., :1].exp()):
            if operand is not None:
                marks = marks + (operand.detach() * 0).sum(-1, keepdim=True)
        return marks

    @property
    def _window(self) -> Bandwidth:
        """The bandwidth to sum with, which between bounds may be narrower and do the same."""
        domain = self.data.domain
        return self.bandwidth if domain is None else narrowest(self.kernel, domain, self.bandwidth)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        data, bandwidth = self.data.batch_shape, self.bandwidth.batch_shape
        return broadcast_batches(samples=data, bandwidth=bandwidth) if bandwidth else data

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
        data, bandwidth = self.data, self.bandwidth
        return data.samples, data.log_weights, bandwidth.factor, bandwidth.per_sample

    def at(self, x: Tensor) -> Tensor:
        """The log density at any queries (*batch, m, d): NaN and infinity stay in their rows."""
        data = self.data
        if data.divided is None and (found := self._at_once(x, self._log_weight)) is not None:
            return found
        # Here a query that is not finite shows in its result, which is less to look through.
        shows = not self.kernel.compact and data.domain is None and data.divided is None
        if shows and data.codings is None and x.is_cpu and readable(x):
            result = self.log_density(x)
            if (readable(result) and all_finite(result)) or all_finite(x):
                return result
        return at_any_value(self.log_density, x, data.samples, self.settings.may_sync)

    def evaluate(self, x: ArrayLike, at: Callable[[Estimate, Tensor], Tensor] = at) -> Tensor:
        """The log density at queries as users give them, by the shape rules of `log_density`."""
        points = self.data.accept(x, "x", self.settings.may_sync)
        is_batched = points.ndim > 2 and self.batch_shape != ()
        return over_any_shape(partial(at, self.to(points.dtype)), points, is_batched)

    def plan(self, x: ArrayLike | None) -> Plan:
        """How `evaluate` would run, or `leave_out` if there are no queries."""
        queries = self.data.samples if x is None else self.data.accept(x)
        labels = row_labels(self.data, None) if x is None else None
        if not self.batch_shape or queries.ndim == 1:
            queries = queries.reshape(-1, queries.shape[-1])
        broadcast_batches(samples=self.batch_shape, x=queries.shape[:-2])
        wide = self.to(queries.dtype)
        pairs, shear = operands(
            wide.data,
            wide.data.samples,
            wide.data.log_weights,
            wide._window,
            queries,
            labels,
            labels,
        )
        return plan(
            self.kernel, whiten(self.kernel, pairs, shear, self.settings.may_sync), self.settings
        )

    def to(self, dtype: torch.dtype) -> Self:
        if dtype is self.data.samples.dtype:
            return self
        return replace(self, data=self.data.to(dtype), bandwidth=self.bandwidth.to(dtype))

    def select(self, features: list[int]) -> Self:
        """The estimate of some features, with their part of the bandwidth."""
        bandwidth = of_features(self.data, self.bandwidth, features)
        return replace(self, data=self.data.select(features), bandwidth=bandwidth)
