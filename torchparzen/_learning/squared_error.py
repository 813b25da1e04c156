"""How well a bandwidth predicts targets: the squared error at rows that it has not seen."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.estimate import Setup
from torchparzen._learning.likelihood import Likelihood, Scored
from torchparzen._learning.thinning import affordable_rows, priority_sample

EXACT = 1e-12  # of the targets' variance; a smaller error is no better
HOPELESS = 0.1  # nats a row below the best, from where a scan of sizes goes no farther


class Examples(NamedTuple):
    """Rows of positive weight, with their targets."""

    points: Tensor  # (n, d)
    log_weights: Tensor  # (n,), relative, in the widest dtype
    targets: Tensor  # (n, t), in the widest dtype
    groups: Tensor  # (n,); a row is predicted from the samples of other groups

    @property
    def shares(self) -> Tensor:
        return self.log_weights.softmax(0)

    def take(self, rows: Tensor) -> Examples:
        return Examples._make(field[rows] for field in self)

    def thinned(self, most: int) -> Examples:
        """At most so many rows, with weights that keep every weighted sum unbiased."""
        if len(self.points) <= most:
            return self
        rows, log_chance = priority_sample(self.log_weights, most)
        return self._replace(log_weights=self.log_weights - log_chance).take(rows)

    def setup(self, like: Setup) -> Setup:
        equal = bool((self.log_weights == self.log_weights[0]).all())
        data = like.data.with_rows(self.points, None if equal else self.log_weights)
        return replace(like, data=data)

    def means_at(self, queries: Examples, setup: Setup, bandwidth: Bandwidth) -> Tensor:
        """The targets that `regress` predicts from these rows, which are the data of `setup`."""
        estimate = replace(setup.estimate(bandwidth.to(self.points.dtype)), ignores_unseen=True)
        values, overall = (x.to(self.points) for x in (self.targets, self.shares @ self.targets))
        means = estimate.local_mean(values, queries.points, (queries.groups, self.groups), overall)
        return means.to(self.targets)


@dataclass(frozen=True)
class SquaredError(Likelihood):
    """The likelihood of the targets under normal noise, whose variance is fitted too.

    So its maximum is the least squared error, and its unit is the nat that penalties are counted
    in, however much or little noise there is. Each target is in units of its own deviation.
    """

    samples: Examples
    queries: Examples  # the scored rows
    log_unit: float  # the mean log deviation of the targets that vary
    varying: int  # how many do

    @classmethod
    def among(
        cls,
        template: Setup,
        samples: Examples,
        held_out: Examples | None,
        on_evaluation: Callable[[], object],
        scores_all: bool,
    ) -> SquaredError:
        shares, scored = samples.shares, samples if held_out is None else held_out
        # In steps, so that a constant becomes exactly zero and no square overflows.
        origin = samples.targets[shares.argmax()]
        size = (samples.targets - origin).abs().amax(0)
        varies, size = size > 0, size.where(size > 0, math.inf)
        values = (samples.targets - origin) / size
        deviation = (shares @ (values - shares @ values).square()).sqrt()
        unit = (size * deviation).where(varies & (deviation > 0), math.inf)
        samples, scored = (
            x._replace(targets=(x.targets - origin) / unit) for x in (samples, scored)
        )
        if not scores_all:
            scored = scored.thinned(affordable_rows(samples.points))
        logs = unit[unit < math.inf].log()
        varying = max(len(logs), 1)
        means, setup = Scored(scored.points, scored.shares, None), samples.setup(template)
        log_unit = float(logs.sum()) / varying
        return cls(setup, means, samples.groups, on_evaluation, samples, scored, log_unit, varying)

    def scores(self, bandwidth: Bandwidth) -> Tensor:
        """Minus each row's squared error, as a share of the variance."""
        errors = self.samples.means_at(self.queries, self.setup, bandwidth) - self.queries.targets
        return -errors.square().sum(1) / self.varying

    def mean(self, scores: Tensor) -> Tensor:
        return -torch.log(EXACT - super().mean(scores)) / 2

    def far_below(self, best: float) -> float:
        return best - HOPELESS

    def in_given_units(self, mean: float) -> float:
        """The log density of a target, from a value of `mean`."""
        return mean - self.log_unit - math.log(2 * math.pi * math.e) / 2
