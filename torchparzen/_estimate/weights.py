"""The weights of the samples.

The engine takes their logarithms, through which the gradient of a *faint* weight would
underflow, and that of a zero would be lost. Such gradients travel on *dormant* weights:
zeros, added to the faint ones, that change no value.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._compat import is_traced, may_differentiate, readable
from torchparzen._engine import Totals, detached
from torchparzen._estimate.shards import WHOLE, Shards
from torchparzen._inputs import require
from torchparzen._tensors import converted, widest_float

FAINT = -45.0  # the log share below which a weight is faint
SOFTMAX_ROWS = 2**13  # beyond this many, the running sum in `log_softmax` loses float32 digits


@dataclass(frozen=True)
class Weights:
    """The shares ``exp(logs) + dormant``, which sum to one over the rows of all shards."""

    logs: Tensor  # (*batch, n), in the samples' dtype
    dormant: Tensor | None = None  # (*batch, n), in the widest dtype

    @classmethod
    def from_logs(cls, logs: Tensor, shards: Shards = WHOLE) -> Weights:
        """From relative log weights. A problem whose weights are invalid gets NaN throughout."""
        if shards.size == 1 and not is_traced() and logs.shape[-1] <= SOFTMAX_ROWS:
            return cls(logs.log_softmax(-1))
        logs = logs - shards.largest(logs)[..., None]
        return cls(logs - _total(logs.exp(), shards).log())

    def shares(self) -> Tensor:
        """In the widest dtype. They sum to one only to the rounding of `logs`."""
        shares = self.logs.to(widest_float(self.logs.device)).exp()
        return shares if self.dormant is None else shares + self.dormant

    def to(self, dtype: torch.dtype, shards: Shards) -> Weights:
        logs = self.logs.to(dtype)
        if dtype.itemsize > self.logs.dtype.itemsize:  # make the sum one in the new digits too
            logs = logs - _total(detached(logs).exp(), shards).log()
        return Weights(logs, self.dormant)

    def times(self, log_factors: Tensor) -> Weights:
        """Each weight multiplied by a factor, in one process."""
        logs = self.logs + log_factors
        product = Weights.from_logs(logs)
        if self.dormant is None:
            return product
        relative = (log_factors - WHOLE.largest(logs)[..., None]).to(self.dormant)
        factors = relative.clamp_max(_largest_exponent(relative)).exp()
        return product.differentiable_in(self.shares() * factors, WHOLE)

    def differentiable_in(self, relative: Tensor, shards: Shards) -> Weights:
        """With the derivatives of `relative`, which are these weights up to a factor."""
        logs = detached(self.logs)
        faint = logs < FAINT
        relative = _widened(relative)
        relative = relative / shards.largest(relative)[..., None]
        shares = relative / _total(relative, shards)
        moving = shares.masked_fill(faint | (shares == 0), 1).log()
        return Weights(
            logs + (moving - detached(moving)).to(logs), (shares - detached(shares)) * faint
        )

    def add_dormant(self, totals: Totals, sum_with: Callable[[Tensor], Totals]) -> Totals:
        """Add to `totals` the dormant weights, whose terms `sum_with` sums given their logs.

        That changes no value, only derivatives. A zero has no logarithm, so the sum is taken
        with one added to each, less the sum with ones alone.
        """
        assert self.dormant is not None
        logs, log_sum = (
            self.dormant.log1p().masked_fill(self.logs >= FAINT, -math.inf),
            totals.log_sum,
        )
        # A node of its own, at which two large and opposite gradients cancel exactly.
        divisor = log_sum.to(logs.dtype).masked_fill(log_sum == -math.inf, math.inf)
        parts = [sum_with(x) for x in (logs, detached(logs))]
        shares, limit = [part.log_sum - divisor for part in parts], _largest_exponent(logs)
        plus, minus = ((x - (detached(x) - limit).clamp_min(0)).exp() for x in shares)
        gain, means = plus - minus, totals.means
        if means is not None:
            added, taken = (part.means for part in parts)
            assert added is not None and taken is not None
            pull = plus[..., None] * added - minus[..., None] * taken
            means = ((means + pull) / (1 + gain[..., None])).to(means.dtype)
        return Totals(log_sum + gain.log1p().to(log_sum.dtype), means)


def _widened(weights: Tensor) -> Tensor:
    """In the widest dtype. A faint weight's gradient may not fit its own, and is then clamped."""
    wide, largest = weights.to(widest_float(weights.device)), torch.finfo(weights.dtype).max
    if wide is not weights and wide.requires_grad and not is_traced():
        wide.register_hook(lambda x: x if x is None else x.clamp(-largest, largest))
    return wide


def _total(values: Tensor, shards: Shards) -> Tensor:
    return shards.spread(shards.total(values.sum(-1, keepdim=True)))


def _largest_exponent(like: Tensor) -> float:
    return 0.8 * math.log(torch.finfo(like.dtype).max)


class GivenWeights(NamedTuple):
    """One process's relative weights, as the user gave them."""

    values: Tensor  # (*batch, n)
    are_logs: bool

    def checked(self) -> Tensor:
        values = self.values
        if self.are_logs:
            rule = "log_weights must be finite or -inf"
            return require(values, values < math.inf, "log_weights", rule)
        valid = (values >= 0) & (values < math.inf)
        return require(values, valid, "weights", "weights must be finite and not negative")

    def normalised(self, samples: Tensor, shards: Shards) -> Weights:
        values = self.values if self.are_logs else self.checked()
        logs = values = values.double() if samples.dtype is torch.float64 else values
        if not self.are_logs:
            zero = values == 0
            logs = values.masked_fill(zero, 1).log().masked_fill(zero, -math.inf)
        weights = Weights.from_logs(logs, shards)
        # Whatever is wrong with a problem's weights shows in its first. A shard may have none.
        first = weights.logs.detach()[..., :1]
        if shards.size > 1 or (readable(first) and math.isnan(first.sum())):
            self.checked()
            top = shards.largest(logs)
            rule = "weights must not all be zero; give some row a positive weight"
            require(top, top > -math.inf, "The largest log weight", rule)
        weights = Weights(converted(weights.logs, samples.dtype, samples.device))
        if self.are_logs or not may_differentiate(values):
            return weights
        if readable(weights.logs) and shards.total((weights.logs < FAINT).sum()) == 0:
            return weights
        if values.device != samples.device:
            values = values.to(samples.device, widest_float(samples.device))
        return weights.differentiable_in(values, shards)
