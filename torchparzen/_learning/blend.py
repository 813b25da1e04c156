"""The richer bandwidth of ``structure="auto"``: blended correlations and per-sample factors.

It has d + 4 parameters: a log length for each feature, three logits that blend no correlation,
the data's and that of the offsets between neighbours, and a power. A sample's factor is its
*isolation*, the mean distance to its neighbours, to that power.

Correlations and isolation fit the rows that they were measured on better than they will fit
fresh ones. So each fold of the rows is scored with those measured on the other folds.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.shards import Shards
from torchparzen._kernels import GAUSSIAN
from torchparzen._learning.likelihood import Likelihood, shares_of
from torchparzen._learning.maximise import ascend, maximise
from torchparzen._learning.neighbours import FOLDS, Candidates, Neighbours
from torchparzen._learning.objective import LOG_RANGE, Objective
from torchparzen._learning.problem import Problem
from torchparzen._process import interruptibly

WIDEST = 2  # no factor makes a window wider than this many of a feature's deviations
FOLDED_WIDEST = 100  # or than this many intervals, between bounds that fold at a fixed cost
LARGEST_LOGIT, LARGEST_POWER = 7.0, 1.5
BULK = 10  # spreads from the centre, beyond which a value counts no more toward correlations
FEW_ROWS = 40  # around which narrowing a length starts to cost extra
BATCHED_ROWS = 1000  # up to which a call for each fold costs more than its sums do
MANY_ROWS = 20_000  # beyond this, and 50 d², having seen the scored rows gains nothing
LEAST_GAIN = 0.005  # nats a row, under which factors and a matrix are not worth their trouble


class Measures(NamedTuple):
    correlations: Tensor | None  # (3, d, d)
    isolation: Tensor | None  # (n,), as logarithms with a mean of zero


@dataclass(frozen=True)
class Blend:
    """The `Family` of these bandwidths. Tensors are in the widest dtype."""

    start: Tensor  # (d,), the lengths at parameters of zero
    ceiling: Tensor  # (d,), the greatest lengths; finite between two bounds
    widest: Tensor  # (d,), the greatest lengths that factors may give
    measures: Measures  # of all the samples
    folds: list[tuple[Tensor, Measures]]  # some scored rows, and measures of the other samples
    size: float  # the effective number of rows
    shards: Shards

    def lengths(self) -> np.ndarray:
        return np.concatenate([np.ones(len(self.start)), np.zeros(4)])

    def searched(self) -> np.ndarray:
        return self.lengths()

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        room = (self.ceiling / self.start).log().cpu().numpy().clip(-LOG_RANGE, LOG_RANGE)
        low = np.concatenate([np.full_like(room, -LOG_RANGE), [-LARGEST_LOGIT] * 3, [0]])
        return low, np.concatenate([room, [LARGEST_LOGIT] * 3, [LARGEST_POWER]])

    def bandwidth(self, parameters: Tensor, measures: Measures | None = None) -> Bandwidth:
        correlations, isolation = measures or self.measures
        factor, per_sample = self.start * parameters[:-4].exp(), None
        if isolation is not None:
            room = (self.widest / factor).min().log().clamp_min(0)
            power, room = self.shards.spread(torch.stack([parameters[-1], room]))
            per_sample = (power * isolation).minimum(room).exp()
        if correlations is not None:
            blended = (parameters[-4:-1].softmax(0)[:, None, None] * correlations).sum(-3)
            factor = factor[:, None] * torch.linalg.cholesky(blended)
        return Bandwidth.unchecked(factor, correlations is not None, per_sample)

    def scores(self, likelihood: Likelihood, parameters: Tensor) -> Tensor:
        if not self.folds:
            return likelihood.scores(self.bandwidth(parameters))
        parts = [likelihood.of(x).scores(self.bandwidth(parameters, y)) for x, y in self.folds]
        return torch.cat([part.flatten() for part in parts])[self._places]

    @cached_property
    def _places(self) -> Tensor:
        """Where each scored row first is among those of all the folds."""
        listed = torch.cat([rows.flatten() for rows, _ in self.folds])
        ordered, places = interruptibly(torch.sort, listed, stable=True)
        return places[ordered.diff(prepend=ordered[:1] - 1) > 0]

    def penalty(self, parameters: Tensor) -> Tensor:
        lengths, logits = parameters[:-4], parameters[-4:-1]
        # Too narrow costs far more than too wide, and a few rows easily ask for it by chance.
        narrowing = (FEW_ROWS / self.size * lengths.clamp_max(0)).square().sum()
        return (lengths.square().sum() + narrowing + logits.square().sum() / 8) / self.size


def _correlation(offsets: Iterable[Tensor], shares: Tensor, shards: Shards) -> Tensor:
    """The correlations about zero of sets of offsets (n, d). A feature of zeros has none."""
    moments = shards.total(
        torch.stack([interruptibly(torch.mm, x.T * shares, x) for x in offsets]).sum(0)
    )
    deviation = moments.diagonal().sqrt().clamp_min(1e-30)
    # Rounding must not leave a singular matrix with an eigenvalue below zero.
    shrunk = moments / deviation / deviation[:, None] * (1 - 100 * torch.finfo(moments.dtype).eps)
    return shrunk.fill_diagonal_(1)


def _batched(folds: list[tuple[Tensor, Measures]]) -> tuple[Tensor, Measures]:
    """The folds along a first axis, the smaller ones filled up with their first row."""
    rows, measures = zip(*folds, strict=True)
    padded = pad_sequence(list(rows), True, -1)
    fields = (None if x[0] is None else torch.stack(x) for x in zip(*measures, strict=True))
    return padded.where(padded >= 0, padded[:, :1]), Measures(*fields)


class BlendFit:
    """Fits a `Blend` to one problem, in units of the features' spreads about their medians."""

    def __init__(
        self, problem: Problem, likelihood: Likelihood, correlated: bool, adaptive: bool
    ) -> None:
        """`likelihood` is the problem's, or that of some of its rows."""
        assert problem.spread is not None
        data, shards, spread = likelihood.setup.data, likelihood.shards, problem.spread
        self._likelihood, self._spread, self._smoothing = likelihood, spread, problem.smoothing
        self._correlated, self._adaptive = correlated, adaptive
        self._shares = shares_of(data.log_weights, data.samples, shards)
        self._size = 1 / float(shards.total(self._shares.square().sum()))
        samples = self._numbers(data.samples)
        self._centre = samples.new_tensor([shards.quantiles(x, [0.5])[0] for x in samples.T])
        self._samples, self._unrounded = self._standard(samples), self._standard(problem.unrounded)
        self._candidates = Candidates.of(self._unrounded, likelihood.labels, shards)
        self._metric = torch.ones_like(spread).diag()  # in which neighbours are near

    def _numbers(self, points: Tensor) -> Tensor:
        """Neighbours and correlations are those of the continuous features alone."""
        return self._likelihood.setup.data.unwrapped(points)[:, : len(self._spread)]

    def _standard(self, points: Tensor) -> Tensor:
        return (points - self._centre) / self._spread.to(points)

    def _measures(self, neighbours: Neighbours, without: int | None = None) -> Measures:
        """Measure the samples outside the fold `without`."""
        shards, used = self._likelihood.shards, [k for k in range(FOLDS) if k != without]
        shares, distance = self._shares, neighbours.distances[used].mean(0)
        isolation = distance.log() - shards.total(shares @ distance.log())
        if not self._correlated:
            return Measures(None, isolation)
        if without is not None:
            shares = shares * (self._candidates.folds != without)
        bulk = self._unrounded.to(shares).clamp(-BULK, BULK)
        mean = shards.total(shares @ bulk) / shards.total(shares.sum()).clamp_min(1e-30)
        offsets = (x / distance[:, None] for k in used for x in neighbours.offsets[k])
        found = [_correlation(x, shares, shards) for x in ([bulk - mean], offsets)]
        correlations = torch.stack([torch.ones_like(mean).diag(), *found])
        return Measures(correlations, isolation if self._adaptive else None)

    def _family(self, ceiling: Tensor) -> Blend:
        likelihood, shares, candidates = self._likelihood, self._shares, self._candidates
        shards, rows, d, folds = likelihood.shards, likelihood.scored.rows, len(ceiling), []
        neighbours = candidates.near(self._samples, candidates.homes, self._metric)
        if rows is not None and self._size < max(MANY_ROWS, 50 * d * d):
            folds = [
                ((candidates.folds[rows] == k).nonzero()[:, 0], self._measures(neighbours, k))
                for k in range(FOLDS)
            ]
            data = likelihood.setup.data
            if data.count <= BATCHED_ROWS and shards.size == 1 and data.domain is None:
                folds = [_batched([fold for fold in folds if len(fold[0])])]
        points = self._unrounded.to(shares)
        variance = shards.total(shares @ (points - shards.total(shares @ points)).square())
        # A window that is flat along a useless feature must not hold the factors down.
        is_folded = likelihood.setup.kernel.separable and d > 1 and not self._correlated
        between = ceiling * FOLDED_WIDEST if is_folded else ceiling
        return Blend(
            start=self._spread * self._size ** (-1 / (d + 4)),
            ceiling=ceiling,
            widest=between.where(ceiling < math.inf, WIDEST * variance.sqrt() * self._spread),
            measures=self._measures(neighbours),
            folds=folds,
            size=self._size,
            shards=shards,
        )

    def _objective(self, likelihood: Likelihood, family: Blend, start: np.ndarray) -> Objective:
        self._blend = _for_kernel(family, likelihood)
        return Objective(likelihood, self._smoothing.beside(self._blend), start)

    def run(self, ceiling: Tensor, plain: Objective) -> tuple[Objective, bool]:
        """Fit twice, as the neighbours are found again under the bandwidth first learned."""
        likelihood, d = self._likelihood, len(ceiling)
        kernel = likelihood.setup.kernel
        guide = likelihood.with_kernel(GAUSSIAN) if kernel.compact else likelihood
        # Chance alone moves the optimum's value by about half a nat for each parameter, in all.
        enough = 0.03 * (d + 4) / min(self._size, likelihood.count)
        family = self._family(ceiling)
        start = np.r_[np.zeros(d + 3), 0.5, self._smoothing.split(plain.best)[1]]
        first = self._objective(guide, family, start)
        ascend(first, 10 * enough)
        if d > 1:
            self._metric = first.result().scale_tril[:d, :d] / self._spread[:, None]
            family = self._family(ceiling)
        objective = self._objective(guide, family, first.best)
        converged = ascend(objective, enough)
        if guide is not likelihood:
            objective = self._objective(likelihood, family, objective.best)
            converged = maximise(objective, enough)
        return objective, converged

    def gains_on(self, plain: Bandwidth, objective: Objective) -> bool:
        """Whether the blend beats `plain` by more than its standard error and its optimism."""
        likelihood = self._likelihood
        gains = objective.family.scores(likelihood, objective.best_parameters())
        gains = (gains - likelihood.scores(plain)).where(likelihood.scored.shares > 0, 0)
        gain = likelihood.mean(gains)
        error = likelihood.mean(likelihood.scored.shares * (gains - gain).square()).sqrt()
        extra = 2 * self._correlated + self._adaptive
        optimism = extra / min(self._size, likelihood.count)
        return bool(gain > (error + optimism).clamp_min(LEAST_GAIN))

    def bandwidth_at(self, points: Tensor, kept: Tensor, objective: Objective) -> Bandwidth:
        """The fitted bandwidth with a factor at each point. The fit's samples are those `kept`."""
        family, candidates, shards = self._blend, self._candidates, self._likelihood.shards
        measures = family.measures
        if self._adaptive and shards.total(kept.new_tensor(len(points) - len(kept))):
            at = self._standard(self._numbers(points))
            homes = kept.new_full((len(points),), -1).index_put((kept,), candidates.homes)
            logs = candidates.near(at, homes, self._metric).distances.mean(0).log()
            measures = measures._replace(isolation=logs - shards.total(self._shares @ logs[kept]))
        family = replace(family, measures=measures)
        return self._smoothing.beside(family).bandwidth(objective.best_parameters())


def _for_kernel(family: Blend, likelihood: Likelihood) -> Blend:
    """The Gaussian's family, rescaled so that the same parameters smooth as much."""
    ratio = 1 / math.sqrt(likelihood.setup.kernel.variance(len(family.start)))
    start, ceiling, widest = (x * ratio for x in (family.start, family.ceiling, family.widest))
    return replace(family, start=start, ceiling=ceiling, widest=widest)
