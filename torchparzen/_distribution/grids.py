"""Axes that cover an estimate's mass and resolve its peaks, and the density on them."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchparzen._compat import uncompiled
from torchparzen._distribution.categories import coding_of
from torchparzen._distribution.intervals import axes_of, sample_scales
from torchparzen._distribution.shapes import in_parts
from torchparzen._estimate.data import Data
from torchparzen._estimate.directions import from_angles, to_angles
from torchparzen._estimate.domain import Axis
from torchparzen._estimate.estimate import Estimate
from torchparzen._tensors import require_memory

TAIL = 5e-5  # of a problem's mass, that may lie beyond each end of an axis
PADDING = 0.02  # of an axis' length, at each end
MISPLACED = 0.02  # of the mass, that straight lines between even points may put elsewhere
MOST_WINDOWS = 1024  # that stand for all, in deciding where points are needed
PART = 2**22  # densities that are found at a time
ANGLES = (Axis(-math.pi, math.pi, True), Axis(-math.pi / 2, math.pi / 2))


class Grid(NamedTuple):
    axes: tuple[Tensor, ...]
    density: Tensor


def as_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def charted(estimate: Estimate) -> tuple[np.ndarray, np.ndarray, np.ndarray, tuple[Axis, ...]]:
    """The windows' centres and deviations (rows, axes) and their shares, and the axes' limits.

    The rows are those of all problems. Directions are charted by their angles.
    """
    samples, weights, axes = estimate.data.samples, estimate.data.shares(), axes_of(estimate)
    shape, d = (*estimate.batch_shape, samples.shape[-2]), len(estimate.data.continuous)
    deviations = sample_scales(estimate) * estimate.kernel.variance(max(d, 1)) ** 0.5
    if estimate.data.spherical:
        samples, deviations, axes = to_angles(samples), deviations[..., 1:], ANGLES[: d - 1]
    centres, deviations = (as_numpy(x.expand(*shape, len(axes))) for x in (samples, deviations))
    shares = np.ones(shape) if weights is None else as_numpy(weights.expand(shape))
    flat = (-1, len(axes))
    return centres.reshape(flat), deviations.reshape(flat), shares.ravel() / shares.sum(), axes


class Windows(NamedTuple):
    """An estimate's windows along one axis. Taken for Gaussians, they show where detail is."""

    centres: np.ndarray
    deviations: np.ndarray
    shares: np.ndarray

    def _few(self) -> Windows:
        """At evenly spaced quantiles, if there are many."""
        if len(self.centres) <= MOST_WINDOWS:
            return self
        order = self.centres.argsort()
        mass = self.shares[order].cumsum()
        step = mass[-1] / MOST_WINDOWS
        rows = order[np.searchsorted(mass, (np.arange(MOST_WINDOWS) + 0.5) * step)]
        return Windows(self.centres[rows], self.deviations[rows], np.full(MOST_WINDOWS, step))

    def _misplaced(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """By how much a straight line across each interval misses the mass of its halves."""
        u = (np.stack([low, (low + high) / 2, high])[..., None] - self.centres) / self.deviations
        peaks = self.shares / (self.deviations * math.sqrt(2 * math.pi))
        ends = np.exp(-0.5 * u[::2].clip(-30, 30) ** 2) @ peaks
        under_line = (high - low) * (3 * ends + ends[::-1]) / 8
        below = torch.special.ndtr(torch.from_numpy(u)).numpy() @ self.shares
        return np.abs(np.diff(below, axis=0) - under_line).sum(0)

    def refined(self, x: np.ndarray, most: int, enough: float = 0.0) -> np.ndarray:
        """Halve the worst intervals, up to `most` points or until under `enough` is misplaced."""
        if enough and self._is_far_finer(x):
            return x
        few = self._few()
        errors = few._misplaced(x[:-1], x[1:])
        while len(x) < most and errors.sum() >= enough:
            middles = (x[:-1] + x[1:]) / 2
            errors[(middles == x[:-1]) | (middles == x[1:])] = 0
            # Only a part of the points that are left, since a narrow peak takes many halvings.
            worst = np.argsort(-errors, stable=True)[: 1 + (most - len(x)) // 8]
            worst = np.sort(worst[errors[worst] >= errors.max() / 8])
            x, errors = np.insert(x, worst + 1, middles[worst]), np.insert(errors, worst + 1, 0)
            halves = (worst + np.arange(len(worst)) + [[0], [1]]).ravel()
            errors[halves] = few._misplaced(x[halves], x[halves + 1])
        return x

    def spaced(self, low: float, high: float, count: int) -> np.ndarray:
        """`count` points, which are evenly spaced if that is fine enough."""
        even = np.linspace(low, high, count)
        if count < 32 or self._is_resolved_by(even):
            return even
        return self.refined(np.linspace(low, high, count // 8), count)

    def _is_far_finer(self, x: np.ndarray) -> bool:
        return x[1] - x[0] < self.deviations.min() / 3

    def _is_resolved_by(self, x: np.ndarray) -> bool:
        if self._is_far_finer(x):
            return True
        few, starts = self._few(), range(0, len(x) - 1, MOST_WINDOWS)
        parts = (x[start : start + MOST_WINDOWS + 1] for start in starts)
        return sum(few._misplaced(part[:-1], part[1:]).sum() for part in parts) < MISPLACED

    def wrapped(self, axis: Axis) -> Windows:
        """With the copies that reach across the cut of a periodic feature."""
        if not axis.periodic:
            return self
        centres = np.concatenate([self.centres + turn * axis.length for turn in (-1, 0, 1)])
        deviations, shares = np.tile(self.deviations, 3), np.tile(self.shares, 3)
        near = np.abs(centres - centres.clip(axis.low, axis.high)) < 5 * deviations
        return Windows(centres[near], deviations[near], shares[near])


def _top_share(values: Tensor, shares: Tensor, share: float) -> float:
    """The greatest value that has, with those above it, more than this small share."""
    count = 1 + int(2 * share * len(values))
    while True:
        top, rows = values.topk(min(count, len(values)))
        if len(enough := top[shares[rows].cumsum(0) > share]):
            return enough[0].item()
        count *= 16


def _upper_end(estimate: Estimate, windows: Windows) -> float:
    """A point with at most `TAIL` of each problem's mass above it."""
    kernel, tail = estimate.kernel, TAIL / math.prod(estimate.batch_shape)
    # The kernel of one feature that is at least as wide as this one's marginal.
    d = len(estimate.data.continuous)
    stretch = kernel.variance(d if kernel.compact else 1) ** -0.5
    stretch *= d**0.5 if kernel.box and estimate.bandwidth.is_matrix else 1
    centres, scales, shares = map(torch.from_numpy, windows)
    scales = scales * stretch

    def reach(share: float) -> Tensor:
        return centres + scales * kernel.reach(centres.new_tensor(-math.log(share)))

    # Half of a window lies above its centre. Most windows add next to nothing above that point.
    low = _top_share(centres, shares, 2 * tail)
    # Windows that together hold half the tail are left out, and the others lose as much.
    high = _top_share(reach(tail / 2), shares, tail / 2)
    near = (reach(tail / 100) >= low).nonzero()[:, 0]
    centres, scales, shares, tail = centres[near], scales[near], shares[near], 0.99 * tail
    for _ in range(12):
        middle = (low + high) / 2
        is_beyond = kernel.survival((middle - centres) / scales) @ shares <= tail
        low, high = (low, middle) if is_beyond else (middle, high)
    return high


def _counts(points: Any, axes: int) -> list[int]:
    counts = points.tolist() if hasattr(points, "tolist") else points
    counts = counts if isinstance(counts, list | tuple) else [counts] * axes
    if len(counts) != axes or not all(isinstance(x, Integral) and int(x) > 1 for x in counts):
        raise ValueError(
            f"points={points!r} must be a whole number above one, or one for each of {axes} axes."
        )
    return list(counts)


@uncompiled("A grid's axes are placed by looking at the values.")
def covering_axes(estimate: Estimate, points: int | Sequence[int]) -> tuple[Tensor, ...]:
    data = estimate.data
    if (d := data.samples.shape[-1]) > 3:
        raise NotImplementedError(f"grid takes one to three features, not {d}; use marginal first.")
    if 0 in estimate.batch_shape:
        raise ValueError("An empty batch has no mass for a grid to cover.")
    counts, found = _counts(points, d - data.spherical), []
    require_memory(
        math.prod(counts[k] for k in data.continuous[: len(counts)]), data.samples, "This grid"
    )
    centres, deviations, shares, axes = charted(estimate)
    for k, (axis, count) in enumerate(zip(axes, counts, strict=True)):
        if k in data.categorical:
            found.append(coding_of(data, k).codes)
            continue
        windows = Windows(*(x[shares > 0] for x in (centres[:, k], deviations[:, k], shares)))
        low, high = axis.low, axis.high
        if not (axis.periodic or data.spherical):
            bottom = -_upper_end(estimate, windows._replace(centres=-windows.centres))
            top = _upper_end(estimate, windows)
            padding = PADDING * (top - bottom)
            low, high = max(low, bottom - padding), min(high, top + padding)
        found.append(windows.wrapped(axis).spaced(low, high, count))
    return tuple(map(data.samples.new_tensor, found))


def log_density_on(
    data: Data,
    batch: tuple[int, ...],
    log_prob: Callable[[Tensor], Tensor],
    axes: Sequence[Tensor],
) -> Tensor:
    """As (*batch, *points), from a function of points (m, *batch, d)."""
    shape, problems = [len(axis) for axis in axes], math.prod(batch)
    require_memory(3 * problems * math.prod(shape), data.samples, "This grid")

    def on_slab(first: Tensor) -> Tensor:
        points = torch.stack(torch.meshgrid(first, *axes[1:], indexing="ij"), -1)
        points = from_angles(points) if data.spherical else points
        logs = log_prob(points.view(-1, *[1] * len(batch), points.shape[-1]))
        return logs.reshape(len(first), *shape[1:], problems)

    logs = in_parts(on_slab, axes[0], PART // max(problems * math.prod(shape[1:]), 1))
    return logs.movedim(-1, 0).reshape(*batch, *shape)
