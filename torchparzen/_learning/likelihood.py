"""The rows that a fit scores, and their log density from the samples that they may see."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._estimate.selection import with_category_lengths
from torchparzen._estimate.shards import Shards
from torchparzen._kernels import GAUSSIAN, Kernel, log_ball_volume
from torchparzen._process import interruptibly
from torchparzen._tensors import widest_float

# A row's *gap* is its distance to the nearest sample that it may see. It is *lonely* if that is:
LONELY = 3  # over so many starting bandwidths, and so many median gaps,
APART = 3  # and over so many times the gap of any row that is not lonely.
FORGIVEN = 10  # nats below its nearest-neighbour density, under which a lonely row cannot score
LATTICE_FEATURES = 3  # the most in which the engine has a lattice
SUBTRACTED_FROM = 3000  # rows, from which a lattice may be the fastest sum


class Scored(NamedTuple):
    points: Tensor  # (m, d)
    shares: Tensor  # of each row in the mean, in the widest dtype
    rows: Tensor | None  # the sample that each stands for; None for held-out rows
    floors: Tensor | None = None  # the least score of each; -inf but for lonely rows
    gaps: Tensor | None = None  # to the nearest sample that each may see, in starting bandwidths

    def take(self, index: Tensor) -> Scored:
        fields: list[Any] = [None if part is None else part[index] for part in self]
        return Scored(*fields)


def _less_own_terms(estimate: Estimate, points: Tensor) -> Tensor:
    """Leave-one-out scores of a Gaussian estimate, at a point near each sample.

    The lattice cannot skip a sample that is not at its query, so that term is subtracted.
    """
    data, window, d = estimate.data, estimate.bandwidth, points.shape[1]
    tril = data.shards.spread(window.scale_tril)
    offsets = interruptibly(
        torch.linalg.solve_triangular, tril.T, points - data.samples, upper=True, left=False
    )
    stretch = points.new_ones(()) if window.per_sample is None else window.per_sample
    log_volume = GAUSSIAN.log_mass(d) + tril.diagonal().log().sum() + d * stretch.log()
    log_share = data.log_weights
    if log_share is None:
        log_share = points.new_tensor(-math.log(data.count))
    everyone = estimate.log_density(points)
    own = (log_share - offsets.square().sum(1) / (2 * stretch**2) - log_volume - everyone).exp()
    scores = everyone + (-own.clamp_max(0.5)).log1p() - (-log_share.exp().clamp_max(0.5)).log1p()
    # Where the own term is most of the sum, the rest has too few digits.
    rows = (own.maximum(log_share.exp()) > 0.5).nonzero()[:, 0]
    return scores.index_put((rows,), estimate.leave_out_at(points[rows], rows))


@dataclass(frozen=True)
class Likelihood:
    """Scores held-out rows from all the samples, or samples from the other groups."""

    setup: Setup
    scored: Scored
    labels: Tensor | None  # the samples' groups
    on_evaluation: Callable[[], object]
    # If these are given, `scores` takes the bandwidth of only the continuous features.
    category_lengths: Tensor | None = field(default=None, kw_only=True)

    @property
    def shards(self) -> Shards:
        return self.setup.data.shards

    @property
    def count(self) -> int:
        return self.shards.count(len(self.scored.points), self.scored.points.device)[1]

    @property
    def scores_the_samples(self) -> bool:
        """Whether all the samples are scored, and where they lie."""
        return self.scored.points is self.setup.data.samples

    @property
    def suits_a_lattice(self) -> bool:
        """Whether the engine can score all the rows in linear time, with a Gaussian kernel."""
        data = self.setup.data
        is_plain = self.scored.rows is None or self.scores_the_samples or data.domain is None
        is_small = data.samples.shape[1] <= LATTICE_FEATURES and not data.categorical
        return is_small and self.labels is None and is_plain

    def _may_subtract(self) -> bool:
        scores_all = self.count == self.setup.data.count > SUBTRACTED_FROM
        return scores_all and self.suits_a_lattice and self.setup.kernel is GAUSSIAN

    def scores(self, bandwidth: Bandwidth) -> Tensor:
        points, _, rows, floors, _ = self.scored
        if self.category_lengths is not None:
            bandwidth = with_category_lengths(self.setup.data, bandwidth, self.category_lengths)
        estimate = self.setup.estimate(bandwidth.to(points.dtype))
        if rows is None:
            scores = estimate.log_density(points)
        elif self.scores_the_samples:
            scores = estimate.leave_out(self.labels)
        elif self._may_subtract():
            scores = _less_own_terms(estimate, points)
        else:
            scores = estimate.leave_out_at(points, rows, self.labels)
        return scores if floors is None else scores.maximum(floors)

    def mean(self, scores: Tensor) -> Tensor:
        self.on_evaluation()
        shares = self.scored.shares
        return self.shards.total((scores.where(shares > 0, 0) * shares).sum())

    def far_below(self, best: float) -> float:
        """A mean so much worse than `best` that a scan of sizes need go no farther."""
        return 1.2 * best

    def with_kernel(self, kernel: Kernel) -> Likelihood:
        return replace(self, setup=replace(self.setup, kernel=kernel))

    def of(self, index: Tensor) -> Likelihood:
        """The likelihood of some of the scored rows."""
        return replace(self, scored=self.scored.take(index))


def shares_of(log_weights: Tensor | None, rows: Tensor, shards: Shards) -> Tensor:
    """The rows' weights in the widest dtype, summing to one over all shards."""
    shares = torch.ones(len(rows), dtype=widest_float(rows.device), device=rows.device)
    if log_weights is not None:
        shares = log_weights.to(shares).exp()
    return shares / shards.total(shares.sum())


def measure_gaps(likelihood: Likelihood, start: Tensor) -> Tensor:
    """Each scored row's distance to the nearest sample that it may see, in units of `start`.

    A narrow Gaussian sum is ruled by its nearest term, and honours groups, bounds and shards.
    """
    data, d = likelihood.setup.data, len(start)
    narrow = min(data.count ** (1 / (d + 4) - 1 / max(d, 2)) * 4, 0.5)
    unweighted = replace(likelihood.setup, data=replace(data, weights=None), kernel=GAUSSIAN)
    logs = replace(likelihood, setup=unweighted).scores(Bandwidth.unchecked(narrow * start))
    one_term = -math.log(data.count) - GAUSSIAN.log_mass(d) - (narrow * start).log().sum()
    gaps = narrow * (2 * (one_term - logs.to(start))).clamp_min(0).sqrt()
    return gaps.nan_to_num(math.inf).clamp_max(1e30)


def forgiving(likelihood: Likelihood, gaps: Tensor, start: Tensor) -> Likelihood:
    """Put a floor under the scores of the few rows that are far lonelier than all the others.

    The last rows of a tail are not, so they are scored in full: unseen rows will fall there too.
    """
    shards, m, d = likelihood.shards, likelihood.count, len(start)
    most = min(2 + m // 400, m // 5)
    levels = [1 - place / max(m - 1, 1) for place in range(most + 1)]
    median, *largest = shards.quantiles(gaps, [0.5, *levels])
    rough = LONELY * (1 + 50 / m) * max(median, 1)  # a few rows give only a rough start
    lonely = [gap for gap, then in pairwise(largest) if gap > max(rough, APART * then)]
    if lonely:  # where tail values recur, gaps are small however long the tail is
        points = likelihood.setup.data.unwrapped(likelihood.scored.points)
        centre = start.new_tensor([shards.quantiles(column, [0.5])[0] for column in points.T])
        radii = torch.linalg.vector_norm((points - centre) / start, dim=1)
        (extent,) = shards.quantiles(radii, levels[-1:])
        lonely = [gap for gap in lonely if gap > extent]
    floors = None
    if lonely:
        volume = log_ball_volume(d) + d * gaps.log() + start.log().sum()
        floors = -math.log(likelihood.setup.data.count) - volume - FORGIVEN
        floors = floors.where(gaps >= lonely[-1], -math.inf).to(likelihood.scored.points)
    return replace(likelihood, scored=likelihood.scored._replace(floors=floors, gaps=gaps))


def outlier_notes(likelihood: Likelihood, bandwidth: Bandwidth) -> list[str]:
    """A note, if some rows score only their floor under this bandwidth."""
    if (floors := likelihood.scored.floors) is None:
        return []
    lonely = (floors > -math.inf).nonzero()[:, 0]
    at_floor = likelihood.of(lonely).scores(bandwidth) == floors[lonely]
    if not (count := int(likelihood.shards.total(at_floor.sum()))):
        return []
    return [f"outliers: {count} of the rows were too far out to widen the bandwidth"]


def _spatial_order(points: Tensor, pieces: int) -> Tensor:
    """An order in which each of `pieces` equal runs is compact along the first three features."""
    (m, d), order = points.shape, torch.arange(len(points), device=points.device)
    if d == 0:  # a shuffle, which falls in with no period of the rows
        return torch.randperm(m, generator=torch.Generator().manual_seed(0), device="cpu").to(order)
    places, slab, cuts = order, torch.zeros_like(order), round(pieces ** (1 / min(d, 3)))
    for axis in range(min(d, 3)):
        by_value = interruptibly(torch.argsort, points[order, axis], stable=True)
        order = order[by_value[interruptibly(torch.argsort, slab[by_value], stable=True)]]
        slab = places * cuts ** (axis + 1) // m
    return order


def thinned(likelihood: Likelihood, most: int) -> Likelihood:
    """Score about `most` of the rows, still from all the samples.

    The loneliest rows decide much, so a quarter are those. The rest are taken evenly through
    space, where scores vary smoothly, so that their mean is far closer than a random draw's.
    """
    scored, m = likelihood.scored, likelihood.count
    if m <= 1.25 * most or scored.gaps is None:
        return likelihood
    is_lonely = scored.gaps > likelihood.shards.quantiles(scored.gaps, [1 - most / 4 / m])[0]
    lonely, rest = is_lonely.nonzero()[:, 0], (~is_lonely).nonzero()[:, 0]
    shares = scored.shares[lonely]
    if draws := math.ceil(0.75 * most * len(rest) / m):
        numbers = scored.points[rest][:, likelihood.setup.data.continuous]
        rest = rest[_spatial_order(numbers, draws)]
        before = scored.shares[rest].cumsum(0)
        middles = torch.arange(draws, dtype=before.dtype, device=before.device) + 0.5
        marks = middles / draws * before[-1]
        drawn, times = torch.searchsorted(before, marks).unique(return_counts=True)
        rest, shares = rest[drawn], torch.cat([shares, times * before[-1] / draws])
    return replace(
        likelihood, scored=scored.take(torch.cat([lonely, rest]))._replace(shares=shares)
    )
