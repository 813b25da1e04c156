"""Bounded and periodic features.

The bounded estimate is the distribution of an unbounded draw *folded* into the domain,
by reflection or by wrapping. Its density at a point is therefore the unbounded density
summed over the point's *images*: all the places that fold onto it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchparzen._compat import readable
from torchparzen._inputs import as_tensor, require
from torchparzen._tensors import constants


class Axis(NamedTuple):
    """The limits of one feature."""

    low: float = -math.inf
    high: float = math.inf
    periodic: bool = False

    @property
    def length(self) -> float:
        return self.high - self.low

    @property
    def is_open(self) -> bool:
        return self.low == -math.inf and self.high == math.inf

    def fold(self, x: Tensor) -> Tensor:
        """Move values into the limits. Those inside keep their bits."""
        if self.is_open:
            return x
        if self.length == math.inf:
            folded = 2 * (self.low if self.high == math.inf else self.high) - x
        elif self.periodic:
            folded = self.low + (x - self.low) % self.length
        else:
            folded = self.high - ((x - self.low) % (2 * self.length) - self.length).abs()
        return x.where(self.contains(x), folded.clamp(self.low, self.high))

    def contains(self, x: Tensor) -> Tensor:
        return (x >= self.low) & (x <= self.high)

    def copies(self, rings: int) -> list[int]:
        """The numbers of the copies of the interval, at most `rings` away, other than itself."""
        if self.length == math.inf:
            return [-1] * (self.low > -math.inf) + [1] * (self.high < math.inf)
        return [copy for copy in range(-rings, rings + 1) if copy]

    def images(self, x: Tensor, copies: list[int], origin: Tensor | None = None) -> Tensor:
        """The image of x in each of these copies of the interval, along a new first axis.

        With an `origin` in a wide dtype, x and its images are measured from there.
        """
        signs, offsets = [], []
        for copy in copies:
            mirrored = copy % 2 == 1 and not self.periodic
            lengths = copy - (1 if copy > 0 else -1) * mirrored
            edge = 2 * (self.high if copy > 0 else self.low) if mirrored else 0.0
            signs.append(-1.0 if mirrored else 1.0)
            offsets.append(edge + (lengths * self.length if lengths else 0.0))
        shape = (-1,) + (1,) * x.ndim
        sign, offset = (
            constants(y, x if origin is None else origin).view(shape) for y in (signs, offsets)
        )
        offset = offset if origin is None else offset + (sign - 1) * origin
        return torch.addcmul(offset.to(x), sign.to(x), x)


@dataclass(frozen=True)
class Domain:
    axes: tuple[Axis, ...]

    @property
    def is_periodic(self) -> bool:
        return any(axis.periodic for axis in self.axes)

    @property
    def bounded_count(self) -> int:
        return sum(not axis.is_open for axis in self.axes)

    @property
    def closed_count(self) -> int:
        """How many features lie between two bounds, and so have endless images."""
        return sum(axis.length < math.inf for axis in self.axes)

    def select(self, features: list[int]) -> Domain | None:
        axes = tuple(self.axes[feature] for feature in features)
        return None if all(axis.is_open for axis in axes) else Domain(axes)

    def fold(self, x: Tensor) -> Tensor:
        return torch.stack([a.fold(y) for a, y in zip(self.axes, x.unbind(-1), strict=True)], -1)

    def enter(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Values wrapped or clamped into the domain, and which of them needed no clamping."""
        columns = zip(self.axes, x.unbind(-1), strict=True)
        if self.is_periodic:
            x = torch.stack([axis.fold(y) if axis.periodic else y for axis, y in columns], -1)
        lows, highs = [axis.low for axis in self.axes], [axis.high for axis in self.axes]
        nearest = x.clamp(constants(lows, x), constants(highs, x))
        return nearest, nearest == x

    def checked(self, samples: Tensor, name: str = "samples") -> Tensor:
        rule = "it must lie within bounds; widen them, or drop or clip the row"
        entered, inside = self.enter(samples)
        require(samples, inside, name, rule)
        return entered if readable(inside) else entered.where(inside, math.nan)


def _per_feature(value: Any, d: int, name: str, skipped: Sequence[int], unset: Any) -> list[Any]:
    """One value for all leaves the `skipped` features `unset`."""
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(f"{name} has no gradient; detach it.")
    values = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(values, list | tuple):
        return [unset if k in skipped else values for k in range(d)]
    if len(values) != d:
        raise ValueError(f"{name} has {len(values)} values, but samples has {d} features.")
    return list(values)


def _limits(value: Any, d: int, open_end: float, skipped: Sequence[int]) -> list[float]:
    given = _per_feature(value, d, "A limit in bounds", skipped, None)
    limits = [open_end if x is None else x for x in given]
    for feature in skipped:
        if limits[feature] != open_end:
            raise ValueError(
                f"bounds gives feature {feature} the limit {limits[feature]!r}, but it is "
                "categorical, and categories have no order; give None for it."
            )
    return [
        float(x) if isinstance(x, int | float) else as_tensor(x, "bounds").item() for x in limits
    ]


def as_domain(bounds: Any, periodic: Any, d: int, categorical: Sequence[int] = ()) -> Domain | None:
    if bounds is None and periodic is False:
        return None
    bounds = (None, None) if bounds is None else bounds
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError(
            f"bounds={bounds!r} must be (low, high), each a number or one per feature."
        )
    flags = _per_feature(periodic, d, "periodic", categorical, False)
    if not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise TypeError(
            f"periodic={periodic!r} must be True or False, or one of those per feature."
        )
    if wrapped := [feature for feature in categorical if flags[feature]]:
        raise ValueError(f"Feature {wrapped[0]} is categorical, so it has no order to be periodic.")
    lows = _limits(bounds[0], d, -math.inf, categorical)
    highs = _limits(bounds[1], d, math.inf, categorical)
    axes = tuple(
        Axis(low, high, bool(flag)) for low, high, flag in zip(lows, highs, flags, strict=True)
    )
    for feature, axis in enumerate(axes):
        if not axis.low < axis.high:
            raise ValueError(f"bounds of feature {feature} are {axis[:2]}; low must be below high.")
        if axis.periodic and axis.length == math.inf:
            raise ValueError(f"periodic feature {feature} needs finite bounds, but has {axis[:2]}.")
    return Domain(axes).select(list(range(d)))
