"""What part of an estimate to show, and where to evaluate it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchparzen._distribution.categories import observed_shares
from torchparzen._distribution.intervals import axes_of, sample_scales
from torchparzen._distribution.parzen import Parzen
from torchparzen._estimate.data import Data
from torchparzen._estimate.directions import from_angles, to_angles
from torchparzen._estimate.domain import Axis
from torchparzen._estimate.estimate import Estimate

DRAWS = 20_000
# The bulk of a feature lies between its 2% and 98% points. Distances are in its width.
GROUP, GROUP_REACH = 0.004, 25  # this share of the weight is shown from this far away
ROW_REACH = 2  # any row is shown this far beyond that
TAIL = 0.001  # of the mass, on each side, that the kernels' tails may leave out
WINDOW_REACH = 4  # deviations to each side, over which a narrow window is traced


def as_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def log_density_at(estimate: Estimate, points: np.ndarray) -> np.ndarray:
    queries = estimate.data.samples.new_tensor(points.reshape(-1, points.shape[-1]))
    queries = from_angles(queries) if estimate.data.spherical else queries
    return as_numpy(estimate.at(queries)).reshape(points.shape[:-1])


def commonest(estimates: Sequence[Estimate], feature: int, most: int) -> np.ndarray:
    """The places of all a feature's categories, or of the `most` heaviest, heaviest first."""
    shares = np.sum([as_numpy(observed_shares(x.data, feature)) for x in estimates], 0)
    return (
        np.arange(len(shares)) if len(shares) <= most else np.argsort(-shares, stable=True)[:most]
    )


def require_features(data: Data, batch: tuple[int, ...], allowed: tuple[int, ...]) -> None:
    if data.spherical and (batch or data.samples.shape[-1] - 1 not in allowed):
        counts = " or ".join(str(d + 1) for d in allowed)
        raise ValueError(
            f"This plot shows one problem of directions with {counts} features, but samples has "
            f"shape {tuple(data.samples.shape)}."
        )
    if not data.spherical and (batch or data.samples.shape[-1] not in allowed):
        raise ValueError(
            f"This plot shows one problem with {' or '.join(map(str, allowed))} features, but "
            f"samples has shape {tuple(data.samples.shape)}; select columns, or take a marginal."
        )


class Cloud(NamedTuple):
    """An estimate's rows that have weight, and draws from it."""

    rows: np.ndarray  # (n,), their places among the samples
    points: np.ndarray  # (n, d)
    shares: np.ndarray  # (n,)
    deviations: np.ndarray  # (n, d), of each row's window
    draws: np.ndarray  # (DRAWS, d)
    bounds: np.ndarray  # (2, d)
    periodic: np.ndarray  # (d,)

    @classmethod
    def of(cls, estimate: Estimate) -> "Cloud":
        samples, weights, axes = estimate.data.samples, estimate.data.shares(), axes_of(estimate)
        n, d = samples.shape
        shares = np.full(n, 1 / n) if weights is None else as_numpy(weights)
        deviations = sample_scales(estimate).expand(n, d) * estimate.kernel.variance(d) ** 0.5
        generator = torch.Generator(samples.device).manual_seed(0)
        draws = Parzen._of(estimate).sample((DRAWS,), generator=generator).reshape(DRAWS, d)
        if estimate.data.spherical:  # a map of the bearing, or of longitude and latitude
            samples, draws, deviations = to_angles(samples), to_angles(draws), deviations[:, 1:]
            axes = (Axis(-np.pi, np.pi), Axis(-np.pi / 2, np.pi / 2))[: d - 1]
        present = shares > 0
        return cls(
            np.flatnonzero(present),
            as_numpy(samples)[present],
            shares[present],
            as_numpy(deviations)[present],
            as_numpy(draws),
            np.array([axis[:2] for axis in axes]).T,
            np.array([axis.periodic for axis in axes]),
        )

    def extent(self) -> np.ndarray:
        """The corners (2, d) of a box around all but a few rows that would flatten the rest."""
        levels = [GROUP, 0.02, 0.98, 1 - GROUP]
        first, lower, upper, last = np.quantile(
            self.points, levels, 0, method="inverted_cdf", weights=self.shares
        )
        typical = np.median(self.deviations, 0)
        width = upper - lower + 2 * typical
        low = np.maximum(first, lower - GROUP_REACH * width) - ROW_REACH * width
        high = np.minimum(last, upper + GROUP_REACH * width) + ROW_REACH * width
        kept = inside(self.points, np.stack([low, high]))
        # A lone row's wide window is too faint to need room. The draws show the tails that do.
        margins = 3 * np.minimum(self.deviations[kept], typical)
        near = inside(self.draws, np.stack([low, high]))
        tails = np.quantile(self.draws[near], [TAIL, 1 - TAIL], 0)
        ends = np.concatenate([self.points[kept] - margins, self.points[kept] + margins, tails])
        padding = 0.02 * np.ptp(ends, 0)
        box = np.stack([ends.min(0) - padding, ends.max(0) + padding]).clip(*self.bounds)
        return np.where(self.periodic, self.bounds, box)

    def within(self, box: np.ndarray) -> np.ndarray:
        return inside(self.points, box)

    def share_outside(self, box: np.ndarray) -> float:
        """Of the rows, or of the mass if far more of that is outside than the usual tails."""
        mass = 1 - inside(self.draws, box).mean()
        return max(self.shares[~self.within(box)].sum(), mass if mass > 6 * TAIL else 0)


def inside(points: np.ndarray, box: np.ndarray) -> np.ndarray:
    return ((points >= box[0]) & (points <= box[1])).all(1)


def ticks(
    ends: np.ndarray, values: np.ndarray, deviations: np.ndarray, even: int, most: int
) -> np.ndarray:
    """`even` evenly spaced values, and about `most` more across windows too narrow for those."""
    grid = np.linspace(ends[0], ends[1], even)
    shown = (values >= ends[0]) & (values <= ends[1])
    near = np.empty(0)
    for per_deviation in (4, 2, 1, 0.5):
        # Steps are powers of two, so that windows which overlap share their ticks.
        steps = 2 ** np.floor(np.log2(deviations / per_deviation))
        narrow = shown & (deviations < per_deviation * (grid[1] - grid[0]))
        reach = int(2 * WINDOW_REACH * per_deviation)
        parts = [near[:0]]
        for step in np.unique(steps[narrow]):
            cells = np.unique(np.round(values[narrow & (steps == step)] / step))
            parts.append(np.unique(cells[:, None] + np.arange(-reach, reach + 1)) * step)
        near = np.unique(np.concatenate(parts).clip(*ends))
        if len(near) <= most:
            break
    return np.union1d(grid, near[:: len(near) // most + 1])
