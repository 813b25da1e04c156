"""The richer bandwidth of ``structure="auto"``: blended correlations and per-sample factors.

It has d + 4 parameters: a log length for each feature, three logits that blend no correlation,
the data's and that of the offsets between neighbours, and a power. A sample's factor is its
*isolation*, the mean distance to its neighbours, to that power.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.shards import Shards
from torchparzen._kernels import GAUSSIAN
from torchparzen._learning.likelihood import Likelihood, shares_of
from torchparzen._learning.maximise import ascend, maximise
from torchparzen._learning.neighbours import Candidates
from torchparzen._learning.objective import LOG_RANGE, Objective

WIDEST = 2  # no factor makes a window wider than this many of a feature's deviations
LARGEST_LOGIT, LARGEST_POWER = 7.0, 1.5
BULK = 10  # spreads from the centre, beyond which a value counts no more toward correlations
FOLDS = 4
LEAK = 0.1  # nats that correlations may gain from having seen the scored rows; more takes folds
LEAST_GAIN = 0.005  # nats a row, under which factors and a matrix are not worth their trouble


@dataclass(frozen=True)
class Blend:
    """The family. Tensors are in the widest dtype."""

    start: Tensor  # (d,), the lengths at parameters of zero
    ceiling: Tensor  # (d,), the greatest lengths; finite between two bounds
    widest: Tensor  # (d,), the greatest lengths that factors may give
    correlations: Tensor  # (1 + folds, 3, d, d): of all rows, then of those outside each fold
    folds: list[Tensor]  # the scored rows in each fold
    isolation: Tensor | None  # (n,), as logarithms with a mean of zero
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

    def _factor(self, parameters: Tensor, correlations: Tensor) -> Tensor:
        lengths = self.start * parameters[:-4].exp()
        if len(lengths) == 1:
            return lengths
        blended = (parameters[-4:-1].softmax(0)[:, None, None] * correlations).sum(0)
        return lengths[:, None] * torch.linalg.cholesky(blended)

    def _per_sample(self, parameters: Tensor) -> Tensor | None:
        if self.isolation is None:
            return None
        room = ((self.widest / self.start).log() - parameters[:-4]).min().clamp_min(0)
        power, room = self.shards.spread(torch.stack([parameters[-1], room]))
        return (power * self.isolation).minimum(room).exp()

    def bandwidth(self, parameters: Tensor) -> Bandwidth:
        factor = self._factor(parameters, self.correlations[0])
        return Bandwidth.unchecked(factor, factor.ndim == 2, self._per_sample(parameters))

    def scores(self, likelihood: Likelihood, parameters: Tensor) -> Tensor:
        if not self.folds:
            return likelihood.scores(self.bandwidth(parameters))
        per_sample, parts = self._per_sample(parameters), []
        for rows, correlations in zip(self.folds, self.correlations[1:], strict=True):
            bandwidth = Bandwidth.unchecked(
                self._factor(parameters, correlations), True, per_sample
            )
            parts.append(likelihood.of(rows).scores(bandwidth))
        return torch.cat(parts)[torch.cat(self.folds).argsort()]

    def penalty(self, parameters: Tensor) -> Tensor:
        return (parameters[:-4].square().sum() + parameters[-4:-1].square().sum() / 8) / self.size


def _correlation(offsets: Tensor, shares: Tensor, shards: Shards) -> Tensor:
    """Of offsets (..., d) about zero. A feature that is zero throughout is uncorrelated."""
    weighted = (offsets * shares.sqrt()[..., None]).flatten(0, -2)
    moments = shards.total(weighted.T @ weighted)
    deviation = moments.diagonal().sqrt().clamp_min(1e-30)
    # Rounding must not leave a singular matrix with an eigenvalue below zero.
    shrunk = moments / deviation / deviation[:, None] * (1 - 100 * torch.finfo(moments.dtype).eps)
    return shrunk.fill_diagonal_(1)


class BlendFit:
    """Fits a `Blend` to one problem, in units of the features' spreads about their medians."""

    def __init__(
        self, likelihood: Likelihood, unrounded: Tensor, spread: Tensor, adaptive: bool
    ) -> None:
        """`unrounded` are the samples, spread over their rounding cells."""
        data, shards = likelihood.setup.data, likelihood.shards
        self._likelihood, self._spread, self._adaptive = likelihood, spread, adaptive
        self._shares = shares_of(data.log_weights, data.samples, shards)
        self._size = 1 / float(shards.total(self._shares.square().sum()))
        samples = data.unwrapped()
        self._centre = samples.new_tensor([shards.quantiles(x, [0.5])[0] for x in samples.T])
        self._samples, self._unrounded = self._standard(samples), self._standard(unrounded)

        first, d = shards.count(len(samples), samples.device)[0], len(spread)
        places = torch.arange(first, first + len(samples), device=samples.device)
        self._folds = (places if likelihood.labels is None else likelihood.labels) % FOLDS
        self._candidates = Candidates.of(self._unrounded, self._folds, shards)
        # Correlations fit the rows that they came from too well, and with few rows far too well.
        self._leak = 0.0 if likelihood.scored.rows is None else d * (d - 1) / 2 / self._size

    def _standard(self, points: Tensor) -> Tensor:
        return (points - self._centre) / self._spread.to(points)

    def _in_units(self, bandwidth: Bandwidth) -> Tensor:
        return bandwidth.scale_tril / self._spread[:, None]

    def _family(self, metric: Tensor, ceiling: Tensor) -> Blend:
        """With neighbours found under the bandwidth matrix `metric`."""
        shards, shares, d = self._likelihood.shards, self._shares, len(metric)
        neighbours, distance = self._candidates.near(self._samples, metric)
        offsets = (self._candidates.points[neighbours] - self._samples) / distance[:, None]
        points = self._unrounded.to(shares)
        bulk = points.clamp(-BULK, BULK)
        folds = list(range(FOLDS)) if self._leak > LEAK else []

        def correlations(fold: int) -> Tensor:
            own = shares * (self._folds != fold)
            both = own * (self._candidates.folds[neighbours] != fold)
            mean = shards.total(own @ bulk) / shards.total(own.sum()).clamp_min(1e-30)
            found = [_correlation(bulk - mean, own, shards), _correlation(offsets, both, shards)]
            return torch.stack([torch.eye(d).to(shares), *found])

        variance = shards.total(shares @ (points - shards.total(shares @ points)).square())
        self._typical, rows = shards.total(shares @ distance.log()), self._likelihood.scored.rows
        self._metric = metric
        return Blend(
            start=self._spread * self._size ** (-1 / (d + 4)),
            ceiling=ceiling,
            widest=ceiling.where(ceiling < math.inf, WIDEST * variance.sqrt() * self._spread),
            correlations=torch.stack([correlations(fold) for fold in [-1, *folds]]),
            folds=[(self._folds[rows] == fold).nonzero()[:, 0] for fold in folds],
            isolation=distance.log() - self._typical if self._adaptive else None,
            size=self._size,
            shards=shards,
        )

    def run(self, ceiling: Tensor) -> tuple[Objective, bool]:
        """Fit twice, as the neighbours are found again under the bandwidth first learned."""
        likelihood, d = self._likelihood, len(ceiling)
        kernel = likelihood.setup.kernel
        guide = likelihood.with_kernel(GAUSSIAN) if kernel.compact else likelihood
        # Chance alone moves the optimum's value by about half a nat for each parameter, in all.
        enough = 0.03 * (d + 4) / min(self._size, likelihood.count)
        metric, best = torch.eye(d).to(ceiling), np.concatenate([np.zeros(d + 3), [0.5]])
        for tolerance in (10 * enough, enough):
            family = self._family(metric, ceiling)
            objective = Objective(guide, _for_kernel(family, guide), best)
            converged = ascend(objective, tolerance)
            metric, best = self._in_units(objective.result()), objective.best
        if guide is not likelihood:
            objective = Objective(likelihood, _for_kernel(family, likelihood), best)
            converged = maximise(objective, enough)
        return objective, converged

    def gains_on(self, plain: Bandwidth, objective: Objective) -> bool:
        """Whether the blend beats `plain` by more than its standard error and its optimism."""
        likelihood = self._likelihood
        gains = objective.family.scores(likelihood, objective.best_parameters())
        gains = (gains - likelihood.scores(plain)).where(likelihood.scored.shares > 0, 0)
        gain = likelihood.mean(gains)
        error = likelihood.mean(likelihood.scored.shares * (gains - gain).square()).sqrt()
        extra = 2 * (len(self._spread) > 1) + self._adaptive
        optimism = extra / min(self._size, likelihood.count) + self._leak * (self._leak <= LEAK)
        return bool(gain > (error + optimism).clamp_min(LEAST_GAIN))

    def bandwidth_at(self, samples: Tensor | None, objective: Objective) -> Bandwidth:
        """The fitted bandwidth, with factors for these samples if they are not the fit's own."""
        family = objective.family
        assert isinstance(family, Blend)
        if samples is not None and self._adaptive:
            distance = self._candidates.near(self._standard(samples), self._metric)[1]
            family = replace(family, isolation=distance.log() - self._typical)
        return family.bandwidth(objective.best_parameters())


def _for_kernel(family: Blend, likelihood: Likelihood) -> Blend:
    """Rescaled from the Gaussian, so that the same parameters smooth as much."""
    ratio = 1 / math.sqrt(likelihood.setup.kernel.variance(len(family.start)))
    start, ceiling, widest = (x * ratio for x in (family.start, family.ceiling, family.widest))
    return replace(family, start=start, ceiling=ceiling, widest=widest)
