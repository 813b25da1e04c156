"""The samples of an estimate, with their weights and their domain."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchparzen._compat import may_differentiate, readable
from torchparzen._domain import Domain, as_domain
from torchparzen._inputs import (
    ArrayLike,
    as_rows,
    as_tensor,
    broadcast_batches,
    column_names,
    common_format,
    require,
    require_finite_rows,
    require_one_per_row,
    widest_float,
)
from torchparzen._shards import WHOLE, Shards

# Log weight, relative to the largest, below which a gradient taken through the logarithm
# underflows. At a weight of zero it is lost altogether.
FAINT = -45.0


@dataclass(frozen=True)
class Data:
    samples: Tensor  # (*batch, n, d)
    log_weights: Tensor | None = None  # (*batch, n); once `normalised`, the largest is zero
    # Once `normalised`: zeros that carry the gradient of the faint weights. Before: the weights.
    dormant: Tensor | None = None
    domain: Domain | None = None
    is_scalar: bool = False  # the samples came as (n,)
    columns: tuple[Any, ...] | None = None
    divided: Shards | None = None  # given if other processes hold more rows

    @property
    def shards(self) -> Shards:
        return WHOLE if self.divided is None else self.divided

    @property
    def batch_shape(self) -> tuple[int, ...]:
        weights = () if self.log_weights is None else self.log_weights.shape[:-1]
        return broadcast_batches(samples=self.samples.shape[:-2], weights=weights)

    @property
    def count(self) -> int:
        """The number of rows, in all shards."""
        return self.shards.count(self.samples.shape[-2], self.samples.device)[1]

    def normalised(self) -> "Data":
        """Checked for any weight at all, and with the largest weight scaled to one."""
        if self.count == 0:
            raise ValueError("samples is empty; an estimate needs at least one row.")
        if self.log_weights is None:
            return self
        top = self.shards.largest(self.log_weights)
        rule = "weights must not all be zero; give some row a positive weight"
        top = require(top, top > -math.inf, "The largest log weight", rule)[..., None]
        logs, dormant = self.log_weights - top, None
        if self.dormant is not None:
            faint = logs < FAINT
            if not readable(faint) or self.shards.total(faint.sum()) > 0:
                logs = logs.where(~faint, logs.detach())
                given = self.dormant.to(self.samples.device, widest_float(self.samples.device))
                dormant = (given - given.detach()) * faint.to(given) / top.to(given).exp()
        return replace(self, log_weights=logs.to(self.samples), dormant=dormant)

    def weights(self) -> Tensor | None:
        """The weights in the widest dtype, summing to one."""
        if self.log_weights is None:
            return None
        weights = self.log_weights.to(widest_float(self.samples.device)).exp()
        if self.dormant is not None:
            weights = weights + self.dormant
        return weights / self.shards.spread(self.shards.total(weights.sum(-1, keepdim=True)))

    def add_dormant(self, log_total: Tensor, log_sum: Callable[[Tensor], Tensor]) -> Tensor:
        """Add to a total the dormant weights, whose terms `log_sum` sums given their logs.

        That changes no value, only derivatives. A zero has no logarithm, so the sum is taken
        with one added to each, less the sum with ones alone.
        """
        assert self.dormant is not None and self.log_weights is not None
        logs = self.dormant.log1p().masked_fill(self.log_weights >= FAINT, -math.inf)
        empty = log_total == -math.inf
        # A node of its own, at which two large and opposite gradients cancel exactly.
        divisor = log_total.to(logs.dtype).masked_fill(empty, math.inf)
        limit = 0.8 * math.log(torch.finfo(logs.dtype).max)
        shares = [log_sum(x) - divisor for x in (logs, logs.detach())]
        plus, minus = ((x - (x.detach() - limit).clamp_min(0)).exp() for x in shares)
        return log_total + (plus - minus).log1p().to(log_total.dtype)

    def average(self, values: Tensor) -> Tensor:
        """The weighted mean of values (*batch, n). A row of no weight may hold an infinity."""
        if (weights := self.weights()) is None:
            return values.mean(-1)
        return (values.where((weights > 0) | values.isfinite(), 0) * weights.to(values)).sum(-1)

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "Data":
        """Apply a function of (*batch, n, columns) to everything that has a value for each row."""
        log_weights, dormant = (
            None if x is None else function(x[..., None])[..., 0]
            for x in (self.log_weights, self.dormant)
        )
        return replace(
            self, samples=function(self.samples), log_weights=log_weights, dormant=dormant
        )

    def problem(self, batch: tuple[int, ...], index: tuple[int, ...]) -> "Data":
        return self.map_rows(lambda x: x.expand(*batch, *x.shape[-2:])[index])

    def select(self, features: list[int]) -> "Data":
        domain = self.domain and self.domain.select(features)
        columns = self.columns and tuple(self.columns[k] for k in features)
        return replace(self, samples=self.samples[..., features], domain=domain, columns=columns)

    def unwrapped(self) -> Tensor:
        """The samples, with each periodic feature cut open opposite its circular mean."""
        if self.domain is None or not self.domain.is_periodic:
            return self.samples
        weights, columns = self.weights(), []
        for axis, column in zip(self.domain.axes, self.samples.unbind(-1), strict=True):
            if axis.periodic:
                angle = column.detach() * (2 * math.pi / axis.length)
                ends = torch.stack([angle.sin(), angle.cos()], -2)
                ends = ends if weights is None else ends * weights.detach()[..., None, :]
                sine, cosine = self.shards.total(ends.sum(-1, keepdim=True)).unbind(-2)
                turns = ((angle - sine.atan2(cosine)) / (2 * math.pi)).round()
                column = column - turns.to(column) * axis.length
            columns.append(column)
        return torch.stack(torch.broadcast_tensors(*columns), -1)


def _log_weights(weights: Tensor) -> tuple[Tensor, Tensor | None]:
    valid = (weights >= 0) & (weights < math.inf)
    weights = require(weights, valid, "weights", "weights must be finite and not negative")
    zero = weights == 0
    logs = weights.masked_fill(zero, 1).log().masked_fill(zero, -math.inf)
    return logs, weights if may_differentiate(weights) else None


def read_data(
    samples: ArrayLike,
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    bounds: Any = None,
    periodic: Any = False,
    beside: dict[str, Any] | None = None,
) -> Data:
    """Check one process's rows. The arguments `beside` them share in the dtype and device."""
    if weights is not None and log_weights is not None:
        raise ValueError("Give weights or log_weights, not both.")
    given = {"samples": samples, "weights": weights, "log_weights": log_weights, **(beside or {})}
    tensors = {name: as_tensor(value, name) for name, value in given.items() if value is not None}
    if samples is None:
        raise TypeError("samples is None; give an array of shape (n,) or (*batch, n, d).")
    # Weights are relative, so counts do not call for a wider dtype.
    counted = weights is not None and "int" in str(getattr(weights, "dtype", ""))
    dtype, device = common_format(
        given, tensors | {"weights": tensors["weights"].float()} if counted else tensors
    )

    rows = as_rows(tensors["samples"].to(device, dtype), "samples")
    require_finite_rows(rows, "samples")
    n, d = rows.shape[-2:]
    if (domain := as_domain(bounds, periodic, d)) is not None:
        rows = domain.checked(rows)

    logs = dormant = None
    if weights is not None:
        require_one_per_row(tensors["weights"], n, "weights")
        logs, dormant = _log_weights(tensors["weights"])
    elif log_weights is not None:
        logs = tensors["log_weights"]
        require_one_per_row(logs, n, "log_weights")
        logs = require(logs, logs < math.inf, "log_weights", "log_weights must be finite or -inf")
    return Data(rows, logs, dormant, domain, tensors["samples"].ndim == 1, column_names(samples))
