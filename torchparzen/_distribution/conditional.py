"""The estimate of some features given the values of the others.

For each value it is an estimate with weights of its own, so written out it takes memory for
values × samples. Densities and moments are sums over the joint estimate instead, and the
rest is written out for a few values at a time.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._compat import readable
from torchparzen._distribution import categories, sampling
from torchparzen._distribution.moments import Moment, kernel_covariance, kernel_moments, moment
from torchparzen._distribution.shapes import PART, in_parts, over_points, stacked
from torchparzen._engine import detached
from torchparzen._estimate.domain import Domain
from torchparzen._estimate.estimate import Estimate
from torchparzen._estimate.scatter import cancels
from torchparzen._estimate.weights import Weights
from torchparzen._estimate.whitening import median_row
from torchparzen._inputs import require
from torchparzen._tensors import broadcast_batches, exact_matmul, widest_float

MOST_CARRIED = 32  # categories whose shares are a fused sum, with a column of values for each


def _single_samples(estimate: Estimate) -> Estimate:
    """Each sample's kernel as an estimate of its own, along a new last batch axis."""
    data, bandwidth = estimate.data, estimate.bandwidth
    factor = bandwidth.factor.unsqueeze(-2 - bandwidth.is_matrix)
    factors = None if bandwidth.per_sample is None else bandwidth.per_sample[..., None]
    return replace(
        estimate,
        data=replace(data, samples=data.samples[..., None, :], weights=None, index=None),
        bandwidth=Bandwidth.unchecked(factor, bandwidth.is_matrix, factors),
    )


def _snapshot(estimate: Estimate) -> Estimate:
    """With copies of what `select` shares, so that the present grad mode and values hold."""
    weights, bandwidth = estimate.data.weights, estimate.bandwidth
    if weights is not None:
        dormant = weights.dormant if torch.is_grad_enabled() else None
        weights = Weights(weights.logs.clone(), dormant)
    data = replace(estimate.data, weights=weights)
    return replace(estimate, data=data, bandwidth=bandwidth.to(bandwidth.factor.dtype, copy=True))


def _widened(points: Tensor, domain: Domain | None) -> Tensor:
    """In the widest dtype. A point that was on a bound, as rounded, stays within it."""
    wide = points.to(widest_float(points.device))
    if domain is None or wide.dtype == points.dtype:
        return wide
    return domain.enter(wide)[0].where(domain.enter(points)[1], wide)


def _log_density(estimate: Estimate, points: Tensor) -> Tensor:
    return over_points(estimate.to(points.dtype).at, points, len(estimate.batch_shape))


@dataclass(frozen=True)
class Conditional:
    joint: Estimate  # with the given features first
    given: Estimate  # the marginal of those
    rest: Estimate  # the other features with their conditional bandwidth, not yet reweighted
    slope: Tensor | None  # (..., rest, given): with a matrix, centres move along this regression
    values: Tensor  # (..., given)

    @classmethod
    def of(
        cls, estimate: Estimate, given: list[int], rest: list[int], values: Tensor
    ) -> Conditional:
        broadcast_batches(distribution=estimate.batch_shape, values=values.shape[:-1])
        joint, count = _snapshot(estimate.select(given + rest)), len(given)
        bandwidth, slope = joint.bandwidth, None
        first, last = bandwidth.factor[..., :count], bandwidth.factor[..., count:]
        if bandwidth.is_matrix:
            (first, below), last = first.split([count, len(rest)], -2), last[..., count:, :]
            if len({k < count for k in joint.data.continuous}) == 2:  # numbers on both sides
                slope = torch.linalg.solve_triangular(first, below, upper=False, left=False)

        def part(features: range, factor: Tensor) -> Estimate:
            window = Bandwidth.unchecked(factor, bandwidth.is_matrix, bandwidth.per_sample)
            return replace(joint, data=joint.data.select(list(features)), bandwidth=window)

        marginal = part(range(count), first)
        if readable(values, *joint.tensors):
            with torch.no_grad():
                logs = _log_density(marginal, values)
            rule = "only values with a positive density can be given, not NaN or a zero density"
            rule += " such as an unknown category's" * bool(marginal.data.categorical)
            require(logs, logs > -math.inf, "The log density of values", rule)
        return cls(
            joint, marginal, part(range(count, count + len(rest)), last), slope, values.clone()
        )

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return broadcast_batches(distribution=self.joint.batch_shape, values=self.values.shape[:-1])

    @property
    def follows_from_sums(self) -> bool:
        """False if centres move with the values and are then folded, which is not linear."""
        return self.slope is None or self.rest.data.domain is None

    @property
    def is_small(self) -> bool:
        """Whether it takes no more memory written out than a part of a large one does."""
        return math.prod((*self.batch_shape, *self.joint.data.samples.shape[-2:])) <= PART

    def written_out(self, values: Tensor) -> Estimate:
        """The estimate with a row of weights for each of these values (..., given)."""
        data = self.rest.data
        log_kernels = _log_density(_single_samples(self.given), values[..., None, :])
        weights = (
            Weights.from_logs(log_kernels)
            if data.weights is None
            else data.weights.times(log_kernels)
        )
        samples = data.samples
        if self.slope is not None:
            offsets = values[..., None, :] - self.given.data.samples
            samples = samples + exact_matmul(offsets, self.slope.mT)
            samples = samples if data.domain is None else data.domain.fold(samples)
        return replace(self.rest, data=replace(data, samples=samples, weights=weights))

    def _stacked(self, batch: Sequence[int]) -> Tensor:
        """The values for this batch as (m, *joint's batch, given)."""
        return stacked(self.values.expand(*batch, -1), len(self.joint.batch_shape))[0]

    def _in_parts(self, function: Callable[[Estimate], Tensor], values: Tensor) -> Tensor:
        """A function of the estimate for stacked values, whose result runs along them."""
        each = math.prod((*values.shape[1:-1], *self.joint.data.samples.shape[-2:]))
        return in_parts(lambda part: function(self.written_out(part)), values, PART // max(each, 1))

    def for_each_value(self, function: Callable[[Estimate], Tensor]) -> Tensor:
        """A function from an estimate to (*its batch, c), with few values written out at a time."""
        found = self._in_parts(function, self._stacked(self.batch_shape))
        return found.reshape((*self.batch_shape, found.shape[-1]))

    def marginal(self, features: list[int], is_scalar: bool) -> Conditional:
        """Of some of the remaining features."""
        count, rest = self.values.shape[-1], self.rest.select(features)
        has_slope = self.slope is not None and bool(rest.data.continuous)
        return replace(
            self,
            joint=self.joint.select([*range(count), *(count + k for k in features)]),
            rest=replace(rest, data=replace(rest.data, is_scalar=is_scalar)),
            slope=self.slope[..., features, :] if has_slope else None,  # type: ignore[index]
        )

    def observed_shares(self, feature: int) -> Tensor:
        """For each value, the weight of the samples in each category, as (*batch, K)."""
        batch, data = self.batch_shape, self.rest.data
        count = len(categories.coding_of(data, feature).labels)
        if count > MOST_CARRIED:
            alone = self.marginal([feature], False)
            return alone.for_each_value(lambda part: categories.observed_shares(part.data, 0))
        x = _widened(self._stacked(batch), self.given.data.domain).movedim(0, -2)
        places = categories.places_of(data, feature)
        is_own = places[..., None] == torch.arange(count, device=x.device)
        found = self.given.to(x.dtype).local_mean(is_own.to(x), x).movedim(-2, 0)
        found = found + detached(found.clamp(0, 1) - found)  # only rounding lies beyond
        return found.reshape((*batch, count))

    def log_density(self, points: Tensor) -> Tensor:
        """At points (..., rest): the joint over the marginal, whose large logarithms cancel."""
        values = _widened(self.values, self.given.data.domain)
        shape = broadcast_batches(distribution=values.shape[:-1], value=points.shape[:-1])
        halves = (values, _widened(points, self.rest.data.domain))
        whole = torch.cat([half.expand(*shape, -1) for half in halves], -1)
        logs = _log_density(self.joint, whole) - _log_density(self.given, values)
        return logs.masked_fill(logs == -math.inf, -math.inf).to(points.dtype)

    def draw(self, batch: tuple[int, ...], count: int, generator: torch.Generator | None) -> Tensor:
        sampling.require_room(count * math.prod(batch), self.rest.data.samples)

        def draws(part: Estimate) -> Tensor:
            return sampling.draw(part, part.batch_shape, count, generator).transpose(0, 1)

        return self._in_parts(draws, self._stacked(batch)).transpose(0, 1).contiguous()

    def moment(self, which: Moment) -> Tensor:
        batch = self.batch_shape
        values = self._stacked(batch)

        def exactly(chosen: Tensor) -> Tensor:
            return self._in_parts(lambda part: moment(part, which), chosen)

        # Only by reading can it be known whether second moments have cancelled.
        if self.follows_from_sums and (which == "mean" or readable(values, *self.joint.tensors)):
            found, doubtful = self._moment_from_sums(which, values)
            if doubtful is not None and doubtful.any():
                rows = doubtful.flatten(1).any(1).nonzero()[:, 0]
                found = found.index_copy(0, rows, exactly(values[rows]))
        else:
            found = exactly(values)
        return found.reshape((*batch, *found.shape[values.ndim - 1 :]))

    def _moment_from_sums(self, which: Moment, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """The moment for stacked values, and where it has lost too many digits."""
        x = _widened(values, self.given.data.domain)
        given, (means, variances) = self.given.to(x.dtype), kernel_moments(self.rest)

        def local_mean(carried: Tensor) -> Tensor:
            return given.local_mean(carried, x.movedim(0, -2)).movedim(-2, 0)

        shift: Tensor | float = 0.0
        if self.slope is not None:
            # A centre is its residual from the regression, plus a shift that all centres share.
            slope = self.slope.to(x).mT
            origin = median_row(given.data.samples, given.data.log_weights)
            means = means - (given.data.samples - origin) @ slope
            shift = ((x.movedim(0, -2) - origin) @ slope).movedim(-2, 0)
        if which == "mean":
            return local_mean(means) + shift, None

        offsets, d = means - median_row(means, given.data.log_weights), means.shape[-1]
        offsets, variances = torch.broadcast_tensors(offsets, variances)
        full = which == "covariance"
        products = (
            (offsets[..., None] * offsets[..., None, :]).flatten(-2) if full else offsets.square()
        )
        carried = torch.cat([offsets, variances, products], -1)
        first, within, second = local_mean(carried).tensor_split([d, 2 * d], -1)
        if full:
            second = second.unflatten(-1, (d, d))
            found = (
                second
                - first[..., None] * first[..., None, :]
                + kernel_covariance(self.rest.bandwidth, within)
            )
            variance, second = (matrix.diagonal(dim1=-2, dim2=-1) for matrix in (found, second))
        else:
            found = variance = second - first.square() + within
        return found, cancels(variance, second, values.dtype)
