"""Learn the one length of directions, and perhaps a factor for each sample.

The other fits treat ties and rounding a column at a time, but a column of a unit vector means
nothing alone. Here the unit is the *place*: the rows that point the same way.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.selection import apply_rule
from torchparzen._estimate.shards import Shards
from torchparzen._learning.blend import LARGEST_POWER, LEAST_GAIN
from torchparzen._learning.likelihood import Likelihood, outlier_notes, shares_of, thinned
from torchparzen._learning.maximise import ascend
from torchparzen._learning.neighbours import FOLDS, Candidates
from torchparzen._learning.objective import LOG_RANGE, Objective, Structured
from torchparzen._learning.places import Posed, pose_directions
from torchparzen._learning.request import Outcome, Request

FLATTEST = 100.0  # a length at which the window is uniform to one part in 10,000
LEAST_ROWS = 30  # for factors that were not asked for
MOST_SCORED, MOST_SCORED_WITH_FACTORS = 2**14, 2**12


@dataclass(frozen=True)
class Stretched:
    """A log length and a power. A sample's factor is its isolation to that power.

    As in `blend`, each fold of the rows is scored with the isolation that the others give.
    """

    start: Tensor  # (d,)
    isolation: Tensor  # (n,), as logarithms with a mean of zero
    folds: list[tuple[Tensor, Tensor]]  # some scored rows, and the isolation without them
    shards: Shards

    def lengths(self) -> np.ndarray:
        return np.array([1.0, 0.0])

    def searched(self) -> np.ndarray:
        return self.lengths()

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        room = min(math.log(FLATTEST / self.start[0].item()), LOG_RANGE)
        return np.array([-LOG_RANGE, 0.0]), np.array([room, LARGEST_POWER])

    def bandwidth(self, parameters: Tensor, isolation: Tensor | None = None) -> Bandwidth:
        isolation = self.isolation if isolation is None else isolation
        factors = (self.shards.spread(parameters[1]) * isolation).exp()
        return Bandwidth.unchecked(self.start * parameters[0].exp(), False, factors)

    def scores(self, likelihood: Likelihood, parameters: Tensor) -> Tensor:
        if not self.folds:
            return likelihood.scores(self.bandwidth(parameters))
        parts = [likelihood.of(x).scores(self.bandwidth(parameters, y)) for x, y in self.folds]
        scores = torch.cat(parts)
        return torch.empty_like(scores).index_put((torch.cat([x for x, _ in self.folds]),), scores)

    def penalty(self, parameters: Tensor) -> float:
        return 0.0


def _fit_length(likelihood: Likelihood, start: Tensor) -> tuple[Objective, bool]:
    objective = Objective(likelihood, Structured("scalar", start, torch.full_like(start, FLATTEST)))
    # Between modes that balance each other, a wide window's slope leads to the uniform density.
    for log_size in range(0, -int(LOG_RANGE) // 2, -1):
        if objective.value(np.full(1, 1.0 * log_size)) < objective.best_value - 0.02:
            break
    converged = ascend(objective)
    objective.value(objective.family.limits()[1])  # chance clumps can give a lower maximum
    return objective, converged


def _with_factors(posed: Posed, plain: Objective, is_wanted: bool) -> Outcome | None:
    """The fit with a factor for each given row, if that gains significantly or is wanted."""
    likelihood = thinned(posed.likelihood, MOST_SCORED_WITH_FACTORS)
    shards, data, start = likelihood.shards, likelihood.setup.data, plain.result().factor
    among = Candidates.of(posed.points[posed.is_distinct], posed.fold_labels, shards)
    if not all(map(len, among.points)):
        return None
    homes = torch.full_like(posed.is_distinct, -1, dtype=torch.int64)
    folds = homes.masked_scatter(posed.is_distinct, among.folds)[posed.kept]
    homes = homes.masked_scatter(posed.is_distinct, among.homes)
    distances = among.near(posed.points, homes, start.diag()).distances
    shares = shares_of(data.log_weights, data.samples, shards)

    def isolation(without: int | None = None) -> Tensor:
        logs = distances[[k for k in range(FOLDS) if k != without]].mean(0).log()
        return logs - shards.total(shares @ logs[posed.kept])

    parts = []
    if (rows := likelihood.scored.rows) is not None:
        parts = [
            ((folds[rows] == k).nonzero()[:, 0], isolation(k)[posed.kept]) for k in range(FOLDS)
        ]
    family = Stretched(start, isolation()[posed.kept], parts, shards)
    objective = Objective(likelihood, family, np.array([0.0, 0.5]))
    converged, best = ascend(objective, 0.1 / likelihood.count), objective.best_parameters()

    gains = family.scores(likelihood, best) - likelihood.scores(plain.result())
    gain, scored = likelihood.mean(gains), likelihood.scored.shares
    doubt = likelihood.mean(scored * (gains - gain).square()).sqrt() + 1 / likelihood.count
    if not is_wanted and not (converged and gain > doubt.clamp_min(LEAST_GAIN)):
        return None
    last = plain.likelihood.mean(plain.likelihood.scores(objective.result())).item()
    notes = [] if is_wanted else ["auto: per-sample factors gained significantly"]
    return Outcome(family.bandwidth(best, isolation()), [*plain.history, last], converged, notes)


def learn_directions(
    whole: Setup, held_out: Tensor | None, labels: Tensor | None, request: Request
) -> Outcome:
    """`whole` has no batch. Unless the request decides, factors are kept if they gain."""
    notes: list[str] = []
    pooled, adaptive = whole.data, request.adaptive
    if held_out is not None:  # the samples alone may have no spread
        pooled = replace(pooled, samples=torch.cat([pooled.samples, held_out]), weights=None)
    rule = apply_rule(pooled, whole.kernel, "scott").factor
    posed = pose_directions(
        whole, held_out, labels, rule, request.robust, request.on_evaluation, notes
    )
    likelihood = posed.likelihood
    is_quick = likelihood.suits_a_lattice and (
        held_out is not None or likelihood.scores_the_samples
    )
    plain, converged = _fit_length(
        likelihood if is_quick else thinned(likelihood, MOST_SCORED), posed.start
    )
    found = Outcome(plain.result(), plain.history, converged, [])
    places = likelihood.shards.total(posed.is_distinct.sum())
    if adaptive or (adaptive is None and places >= LEAST_ROWS):
        found = _with_factors(posed, plain, bool(adaptive)) or found
    if found.bandwidth.factor[0] > FLATTEST / 10:
        notes.append("uniform: no estimate scored better than a nearly flat one")
    notes += outlier_notes(likelihood, found.bandwidth.of_rows(posed.kept))
    return found._replace(bandwidth=found.bandwidth.to(rule.dtype), notes=notes + found.notes)
