"""The samples of an estimate, with their weights and their domain."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchparzen._codings import Codings, categorical_features
from torchparzen._encoding import encoded
from torchparzen._estimate.directions import unit_rows
from torchparzen._estimate.domain import Domain
from torchparzen._estimate.shards import WHOLE, Shards
from torchparzen._estimate.weights import GivenWeights, Weights
from torchparzen._frames import column_names
from torchparzen._inputs import ArrayLike, as_tensor, common_format
from torchparzen._matching import by_column
from torchparzen._tensors import broadcast_batches


@dataclass(frozen=True)
class Data:
    samples: Tensor  # (*batch, n, d)
    weights: Weights | None = None  # None if they are equal
    domain: Domain | None = None
    is_scalar: bool = False  # the samples came as (n,)
    columns: tuple[Any, ...] | None = None
    divided: Shards | None = None  # given if other processes hold more rows
    index: Any = None  # the labels of the rows, if they came from pandas
    codings: Codings | None = None  # given if a feature is categorical or ordered
    spherical: bool = False  # the samples are unit vectors

    @property
    def categorical(self) -> list[int]:
        """The features whose values are only compared for equality."""
        return categorical_features(self.codings)

    @property
    def continuous(self) -> list[int]:
        coded = self.categorical
        return [k for k in range(self.samples.shape[-1]) if k not in coded]

    @property
    def shards(self) -> Shards:
        return WHOLE if self.divided is None else self.divided

    @property
    def log_weights(self) -> Tensor | None:
        return None if self.weights is None else self.weights.logs

    @property
    def batch_shape(self) -> tuple[int, ...]:
        batch = tuple(self.samples.shape[:-2]) if self.samples.ndim > 2 else ()
        if self.weights is None:
            return batch
        return broadcast_batches(samples=batch, weights=self.weights.logs.shape[:-1])

    @property
    def count(self) -> int:
        """The number of rows, in all shards."""
        n = self.samples.shape[-2]
        return n if self.divided is None else self.divided.count(n, self.samples.device)[1]

    def weighted(self, given: GivenWeights | None) -> Data:
        """These rows, of which there must be some, with these weights."""
        if self.count == 0:
            raise ValueError("samples is empty; an estimate needs at least one row.")
        if given is None:
            return self
        return replace(self, weights=given.normalised(self.samples, self.shards))

    def with_rows(self, samples: Tensor, log_weights: Tensor | None) -> Data:
        """Other rows of the same features, with relative log weights."""
        given = None if log_weights is None else GivenWeights(log_weights, are_logs=True)
        return replace(self, samples=samples, weights=None, index=None).weighted(given)

    def shares(self) -> Tensor | None:
        """The weights in the widest dtype, summing to one in its digits."""
        if self.weights is None:
            return None
        shares = self.weights.shares()
        return shares / self.shards.spread(self.shards.total(shares.sum(-1, keepdim=True)))

    def average(self, values: Tensor) -> Tensor:
        """The weighted mean of values (*batch, n). A row of no weight may hold an infinity."""
        if (shares := self.shares()) is None:
            return values.mean(-1)
        return (values.where((shares > 0) | values.isfinite(), 0) * shares.to(values)).sum(-1)

    def to(self, dtype: torch.dtype) -> Data:
        weights = None if self.weights is None else self.weights.to(dtype, self.shards)
        return replace(self, samples=self.samples.to(dtype), weights=weights)

    def copied(self, pick: Callable[[Tensor], Tensor]) -> Data:
        """The rows that `pick` takes of (*batch, n, columns), free of graphs and inference mode."""
        logs = None if self.weights is None else pick(self.weights.logs.detach()[..., None])[..., 0]
        return self.with_rows(pick(self.samples.detach()).clone(), logs)

    def select(self, features: list[int]) -> Data:
        """Some of the features. Those of directions become plain numbers."""
        domain = self.domain and self.domain.select(features)
        columns = self.columns and tuple(self.columns[k] for k in features)
        codings = self.codings and tuple(self.codings[k] for k in features)
        codings = codings if any(x is not None for x in codings or ()) else None
        samples = self.samples[..., features]
        return replace(
            self, samples=samples, domain=domain, columns=columns, codings=codings, spherical=False
        )

    def unwrapped(self, points: Tensor | None = None) -> Tensor:
        """The samples, or other points, with each periodic feature cut open opposite the
        samples' circular mean."""
        points = self.samples if points is None else points
        if self.domain is None or not self.domain.is_periodic:
            return points
        weights, columns = self.shares(), []
        for k, axis in enumerate(self.domain.axes):
            column = points[..., k]
            if axis.periodic:
                angle = self.samples.detach()[..., k] * (2 * math.pi / axis.length)
                ends = torch.stack([angle.sin(), angle.cos()], -2)
                ends = ends if weights is None else ends * weights.detach()[..., None, :]
                sine, cosine = self.shards.total(ends.sum(-1, keepdim=True)).unbind(-2)
                turns = (column.detach() / axis.length - sine.atan2(cosine) / (2 * math.pi)).round()
                column = column - turns.to(column) * axis.length
            columns.append(column)
        return torch.stack(torch.broadcast_tensors(*columns), -1)

    def accept(self, x: ArrayLike, name: str = "x", may_sync: bool = True) -> Tensor:
        """Points (..., d) on the samples' device, in their dtype or, if `x` has it, a wider one.

        Labels become the samples' codes. A tensor or an array of numbers holds codes already.
        Directions become unit vectors.
        """
        samples, is_scalar = self.samples, self.is_scalar
        if self.codings is not None:
            x = encoded(x, self.columns, self.codings, is_scalar, name)
        elif self.columns is not None:
            is_scalar = is_scalar and not isinstance(x, Mapping)  # which has an axis of features
            # To a single feature a Series is so many values, and its index labels rows.
            if not is_scalar or column_names(x, name) is not None:
                x = by_column(x, self.columns, name)
        points = as_tensor(x, name)
        if points.dtype is not samples.dtype or points.device != samples.device:
            given = {"samples": samples, name: x}
            dtype, device = common_format(given, given | {name: points})
            points = points.to(device, dtype)
        shape, d = points.shape, samples.shape[-1]
        if is_scalar:
            return points[..., None]
        if shape and shape[-1] == d:
            return unit_rows(points, name, may_sync) if self.spherical else points
        if shape == (0,):
            return points.reshape(0, d)
        raise ValueError(
            f"{name} has shape {tuple(shape)} and samples {tuple(samples.shape)}, but their last "
            "axes must both be the features. Rows are points: transpose (d, n) data, and give one "
            "feature as (n, 1) in both or as (n,) in both."
        )
