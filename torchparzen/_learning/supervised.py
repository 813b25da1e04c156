"""One bandwidth for all rows, fitted to predict something about each row from the others.

What is predicted is up to the `Likelihood`, whose scores must not exceed zero.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchparzen._bandwidth.parametrisation import is_matrix
from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.data import Data
from torchparzen._estimate.selection import measure_spread
from torchparzen._kernels import GAUSSIAN
from torchparzen._learning.likelihood import Likelihood
from torchparzen._learning.maximise import ascend
from torchparzen._learning.objective import LOG_RANGE, Objective
from torchparzen._learning.single import Outcome

# A feature's log length t costs PRICE · log(1 + (t / FREEDOM)²) nats over all scored rows. So
# weak evidence hardly moves it, while strong evidence can switch the feature off.
PRICE, FREEDOM = 2.0, 0.35
ENOUGH = 0.1  # nats over all scored rows; steps that gain less end the fit
SCAN_STEPS = 10  # each way from the starting size
BULK = 6.0  # robust deviations beyond which a value does not add to its feature's spread


def effective_size(shares: Tensor) -> float:
    return 1 / float(shares.square().sum())


def _gains_clearly(scores: Tensor, rival: Tensor, shares: Tensor) -> bool:
    """Whether the mean score leads by more than the standard error of the difference."""
    gain = (scores - rival) @ shares
    return bool(gain > ((scores - rival - gain) * shares).norm())


def scaled(bandwidth: Bandwidth, factor: float) -> Bandwidth:
    return Bandwidth.unchecked(bandwidth.factor * factor, bandwidth.is_matrix, bandwidth.per_sample)


@dataclass(frozen=True)
class _Family:
    """The parameters are a log size, then log lengths and shears if the structure has them."""

    start: Bandwidth
    structure: str
    rows: float

    def searched(self) -> np.ndarray:
        d = len(self.start.factor)
        extra = {"auto": d, "diagonal": d, "full": d * (d + 1) // 2}.get(self.structure, 0)
        return np.ones(1 + extra * (d > 1))

    def lengths(self) -> np.ndarray:
        return 1.0 * (self.searched().cumsum() <= 1 + len(self.start.factor))

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        return -LOG_RANGE * self.searched(), LOG_RANGE * self.searched()

    def scores(self, likelihood: Likelihood, parameters: Tensor) -> Tensor:
        return likelihood.scores(self.bandwidth(parameters))

    def bandwidth(self, parameters: Tensor) -> Bandwidth:
        factor, d = self.start.factor * parameters[0].exp(), len(self.start.factor)
        lengths, shears = parameters[1 : d + 1].exp(), parameters[d + 1 :]
        if len(shears):
            below = tuple(torch.tril_indices(d, d, -1, device=factor.device))
            factor = factor + factor @ torch.zeros_like(factor).index_put(below, shears)
        if len(lengths):
            factor = factor * (lengths[:, None] if self.start.is_matrix else lengths)
        return Bandwidth.unchecked(factor, self.start.is_matrix)

    def penalty(self, parameters: Tensor) -> Tensor:
        # Classes that do not overlap would take the size to zero, and useless features to infinity.
        shape = PRICE * (parameters[1:] / FREEDOM).square().log1p().sum()
        return (parameters[0].square() / 4 + shape) / self.rows


def _objective(likelihood: Likelihood, start: Bandwidth, structure: str) -> Objective:
    rows = effective_size(likelihood.scored.shares)
    return Objective(likelihood, _Family(start, structure, rows))


def _best_size(likelihood: Likelihood, start: Bandwidth, step: float, halvings: int) -> Objective:
    """Scan the overall size, which may have flat stretches and several maxima, then refine it."""
    objective = _objective(likelihood, start, "scalar")
    objective.value(np.zeros(1))
    for sign in (-1, 1):
        for count in range(1, SCAN_STEPS + 1):
            if objective.value(np.full(1, sign * count * step)) < 1.2 * objective.best_value:
                break
    for _ in range(halvings):
        step, best, value = step / 2, objective.best, objective.best_value
        if objective.value(best + step) <= value:
            objective.value(best - step)
    return objective


def _bulk(data: Data) -> Data:
    """The rows with their gross outliers pulled in."""
    points = data.unwrapped()
    low, centre, high = points.sort(0)[0][[round(q * (len(points) - 1)) for q in (0.1, 0.5, 0.9)]]
    reach = (BULK / 2.563 * (high - low)).where(high > low, math.inf)
    return replace(data, samples=points.clamp(centre - reach, centre + reach), domain=None)


def _shapes(data: Data, structure: str, residuals: Data) -> tuple[list[Bandwidth], list[Bandwidth]]:
    """The shapes to start from: the usual ones, and those that must gain clearly on them."""
    spread = measure_spread(_bulk(data), correlated=False)
    deviation, d = spread.deviation, len(spread.deviation)
    points = data.unwrapped().to(deviation)
    # A feature that is nearly always zero has a tiny deviation, but an ordinary range.
    ranges = (points.amax(0) - points.amin(0)) / 4
    ranges = ranges if spread.constant is None else ranges.where(~spread.constant, deviation)
    usual = [Bandwidth.unchecked(lengths) for lengths in (deviation, ranges)[: 1 + (d > 1)]]
    round_ = Bandwidth.unchecked(deviation.square().mean().sqrt().expand(d))
    if structure == "scalar":
        return [round_], []
    # A covariance that is measured on few rows flatters those rows.
    affords_matrix = d > 1 and data.domain is None and float(spread.size) >= 10 * d
    rivals = [round_] * (d > 1)
    if is_matrix(structure) or (structure == "auto" and affords_matrix):
        matrix = _residual_shape(residuals, deviation)
        if structure == "covariance":
            return [matrix], []
        rivals.append(matrix)
    return usual, rivals


def _residual_shape(residuals: Data, deviation: Tensor) -> Bandwidth:
    """The covariance that the predicted quantity leaves unexplained, kept from being singular."""
    offsets, shares = residuals.samples.to(deviation) / deviation, residuals.shares()
    shares = offsets.new_full((len(offsets),), 1 / len(offsets)) if shares is None else shares
    d = len(deviation)
    ridge = max(d / (effective_size(shares) + d), 1e-4)
    covariance = (offsets.T * shares) @ offsets + ridge * torch.ones_like(deviation).diag()
    return Bandwidth.unchecked(deviation[:, None] * torch.linalg.cholesky(covariance), True)


def _best_start(likelihood: Likelihood, structure: str, residuals: Data) -> Objective:
    data, shares = likelihood.setup.data, likelihood.scored.shares
    size = data.count ** (-1 / (data.samples.shape[1] + 4))
    usual, rivals = (
        [_best_size(likelihood, scaled(shape, size), 0.5, 1) for shape in shapes]
        for shapes in _shapes(data, structure, residuals)
    )
    best = max(usual, key=lambda objective: objective.best_value)
    for rival in rivals:
        if rival.best_value > best.best_value and _gains_clearly(
            likelihood.scores(rival.result()), likelihood.scores(best.result()), shares
        ):
            best = rival
    return best


def fit_shared(likelihood: Likelihood, structure: str, residuals: Data) -> Outcome:
    """`residuals` are the samples less what the predicted quantity explains of them."""
    kernel, d = likelihood.setup.kernel, residuals.samples.shape[1]
    # The Gaussian's score is smooth at every size, so it finds the shape for all kernels.
    gaussian = likelihood.with_kernel(GAUSSIAN)
    first = _best_start(gaussian, structure, residuals)
    start = first.result()
    if structure == "full":
        start = Bandwidth.unchecked(start.scale_tril, True)
    objective = _objective(gaussian, start, structure)
    converged = ascend(objective, ENOUGH / effective_size(likelihood.scored.shares))
    history = first.history + objective.history[1:]
    if kernel is not GAUSSIAN:
        start = scaled(objective.result(), 1 / math.sqrt(kernel.variance(d)))
        objective = _best_size(likelihood, start, 0.25, 4)
        history = objective.history
    return Outcome(objective.result(), history, converged, [])
