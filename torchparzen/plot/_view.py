"""What part of an estimate to show, and where to evaluate it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchparzen._distribution.categories import observed_shares
from torchparzen._distribution.grids import Windows, as_numpy, charted
from torchparzen._distribution.sampling import draw, own_generator
from torchparzen._estimate.data import Data
from torchparzen._estimate.directions import from_angles, to_angles
from torchparzen._estimate.domain import Axis
from torchparzen._estimate.estimate import Estimate

DRAWS = 20_000
# The bulk of a feature lies between its 2% and 98% points. Distances are in its width.
CLUSTER_SHARE = 0.004  # of the weight, that makes far rows a cluster worth showing
CLUSTER_REACH = 25  # from the bulk, up to which such a cluster is shown
ROW_REACH = 2  # beyond the bulk and those clusters, up to which any row is shown
TAIL = 0.001  # of the mass, on each side, that the kernels' tails may leave out
MISPLACED = 0.002  # of the mass, that lines between the points of a picture may put elsewhere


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
    axes: tuple[Axis, ...]
    is_map: bool  # of the angles of directions

    @classmethod
    def of(cls, estimate: Estimate) -> Cloud:
        (points, deviations, shares, axes), data = charted(estimate), estimate.data
        draws = draw(estimate, (), DRAWS, own_generator(data.samples))
        draws = to_angles(draws) if data.spherical else draws
        present = shares > 0
        return cls(
            np.flatnonzero(present),
            points[present],
            shares[present],
            deviations[present],
            as_numpy(draws),
            axes,
            data.spherical,
        )

    def windows(self, feature: int) -> Windows:
        along = (self.points[:, feature], self.deviations[:, feature], self.shares)
        return Windows(*along).wrapped(self.axes[feature])

    def extent(self) -> np.ndarray:
        """The corners (2, d) of a box around all but a few rows that would flatten the rest."""
        levels = [CLUSTER_SHARE, 0.02, 0.98, 1 - CLUSTER_SHARE]
        first, lower, upper, last = np.quantile(
            self.points, levels, 0, method="inverted_cdf", weights=self.shares
        )
        typical = np.median(self.deviations, 0)
        width = upper - lower + 2 * typical
        low = np.maximum(first, lower - CLUSTER_REACH * width) - ROW_REACH * width
        high = np.minimum(last, upper + CLUSTER_REACH * width) + ROW_REACH * width
        kept = inside(self.points, np.stack([low, high]))
        # A lone row's wide window is too faint to need room. The draws show the tails that do.
        margins = 3 * np.minimum(self.deviations[kept], typical)
        near = inside(self.draws, np.stack([low, high]))
        tails = np.quantile(self.draws[near], [TAIL, 1 - TAIL], 0)
        ends = np.concatenate([self.points[kept] - margins, self.points[kept] + margins, tails])
        padding = 0.02 * np.ptp(ends, 0)
        bounds = np.array([axis[:2] for axis in self.axes]).T
        box = np.stack([ends.min(0) - padding, ends.max(0) + padding]).clip(*bounds)
        return np.where([axis.periodic and not self.is_map for axis in self.axes], bounds, box)

    def within(self, box: np.ndarray) -> np.ndarray:
        return inside(self.points, box)

    def share_outside(self, box: np.ndarray) -> float:
        """Of the rows, or of the mass if far more of that is outside than the usual tails."""
        mass = 1 - inside(self.draws, box).mean()
        return max(self.shares[~self.within(box)].sum(), mass if mass > 6 * TAIL else 0)


def inside(points: np.ndarray, box: np.ndarray) -> np.ndarray:
    return ((points >= box[0]) & (points <= box[1])).all(1)


def ticks(windows: Windows, ends: np.ndarray, even: int, most: int) -> np.ndarray:
    """A grid's axis: `even` evenly spaced values, and up to `most` in all if peaks need them."""
    return windows.refined(np.linspace(ends[0], ends[1], even), most, MISPLACED)
