"""One bandwidth for all rows, fitted to predict something about each row from the others.

What is predicted is up to the `Likelihood`, whose mean is in nats a row.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.categories import category_counts
from torchparzen._estimate.data import Data
from torchparzen._estimate.selection import measure_spread, with_category_lengths
from torchparzen._kernels import GAUSSIAN
from torchparzen._learning.likelihood import Likelihood
from torchparzen._learning.maximise import ascend
from torchparzen._learning.objective import LOG_RANGE, Objective
from torchparzen._learning.request import Outcome
from torchparzen._learning.screening import varying_numbers
from torchparzen._learning.single import MOST_IMAGES
from torchparzen._process import interruptibly

# A feature's log length t costs PRICE · log(1 + (t / FREEDOM)²) nats over all scored rows. So
# weak evidence hardly moves it, while strong evidence can switch the feature off.
PRICE, FREEDOM = 2.0, 0.35
ENOUGH = 0.1  # nats over all scored rows; steps that gain less end the fit
SCAN_STEPS = 10  # each way from the starting size
BULK = 6.0  # robust deviations beyond which a value does not add to its feature's spread
FLAT = 2.0  # intervals, at which width a window is flat between its bounds
FEW_ROWS, MOST_TRIED = 2000, 100  # up to so many rows and features, each feature is tried alone
NARROW, WIDE = 0.2, 2.0  # deviations: the length of the feature that is tried, and of the others
MARGIN = 1.5  # nats, times the log of the number of features tried, by which that fit must win

# From the continuous features' deviations to a matrix that may suit the predicted quantity.
type MatrixShape = Callable[[Tensor], Bandwidth]


def effective_size(shares: Tensor) -> float:
    return 1 / float(shares.square().sum())


def _variances(values: Tensor, shares: Tensor, groups: Tensor) -> tuple[float, float]:
    """The variance of the values' mean if the rows are independent, and if only groups are."""
    terms = (values - values @ shares) * shares
    places = interruptibly(torch.unique, groups, return_inverse=True)[1]
    totals = torch.zeros_like(terms).index_add(0, places, terms)
    independent = max(float(terms.square().sum()), 1e-300)
    return independent, max(independent, float(totals.square().sum()))


def dependence(scores: Tensor, shares: Tensor, groups: Tensor) -> float:
    """How many scored rows are worth one independent row: over one for copies, or in a series."""
    independent, grouped = _variances(scores, shares, groups)
    return grouped / independent


def gains_clearly(gains: Tensor, shares: Tensor, groups: Tensor) -> bool:
    """Whether the rows' mean gain exceeds its standard error."""
    return float(gains @ shares) > math.sqrt(_variances(gains, shares, groups)[1])


def _deviation(likelihood: Likelihood) -> float:
    """The kernel's standard deviation at a length of one."""
    return math.sqrt(likelihood.setup.kernel.variance(len(likelihood.setup.data.continuous) or 1))


def _ceiling(likelihood: Likelihood, is_matrix: bool) -> Tensor:
    """The greatest length along each feature. Between two bounds a useless feature would grow
    without end, and with it the number of images, where those have to be listed."""
    data, kernel = likelihood.setup.data, likelihood.setup.kernel
    d = data.samples.shape[1]
    spans = [math.inf] * d if data.domain is None else [axis.length for axis in data.domain.axes]
    along_each = MOST_IMAGES ** (1 / max(sum(span < math.inf for span in spans), 1))
    share = min(max((along_each - 1) / 14, 0.1), 1)  # a window reaches seven deviations each way
    share = FLAT if kernel.separable and not is_matrix else share
    return likelihood.scored.shares.new_tensor(spans) * share / _deviation(likelihood)


def scaled(bandwidth: Bandwidth, factor: Tensor | float, data: Data) -> Bandwidth:
    """The bandwidth times `factor` along the continuous features."""
    if data.categorical:
        is_coded = [k in data.categorical for k in range(len(bandwidth.factor))]
        factor = bandwidth.factor.new_ones(1).where(
            torch.tensor(is_coded, device=bandwidth.factor.device), factor
        )
    return Bandwidth.unchecked(bandwidth.factor * factor, bandwidth.is_matrix, bandwidth.per_sample)


def rescaled(bandwidth: Bandwidth, share: float, data: Data) -> Bandwidth:
    """Scale a fit to this `share` of the rows to all of them, at the rate of Scott's rule."""
    return scaled(bandwidth, share ** (1 / (len(data.continuous) + 4)), data).to(data.samples.dtype)


@dataclass(frozen=True)
class _Family:
    """The parameters are a log size, then log lengths and shears if the structure has them.

    The size and the shears are those of the continuous features. Every structure but "size" has a
    length for each categorical one.
    """

    start: Bandwidth
    structure: str
    rows: float  # how many independent rows the penalty is weighed against
    ceiling: Tensor  # (d,)
    data: Data

    @cached_property
    def _free(self) -> list[int]:
        """The features that have a length of their own."""
        data = self.data
        return data.continuous * self.has_lengths + data.categorical * (self.structure != "size")

    @property
    def has_lengths(self) -> bool:
        """Whether each continuous feature has its own."""
        return self.structure in ("auto", "diagonal", "full") and len(self.data.continuous) > 1

    def searched(self) -> np.ndarray:
        shears = math.comb(len(self.data.continuous), 2) * (self.structure == "full")
        return np.ones(1 + len(self._free) + shears)

    def lengths(self) -> np.ndarray:
        return 1.0 * (self.searched().cumsum() <= 1 + len(self._free))

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        return -LOG_RANGE * self.searched(), LOG_RANGE * self.searched()

    def scores(self, likelihood: Likelihood, parameters: Tensor) -> Tensor:
        return likelihood.scores(self.bandwidth(parameters))

    def bandwidth(self, parameters: Tensor) -> Bandwidth:
        factor = scaled(self.start, parameters[0].exp(), self.data).factor
        is_matrix, device, count = self.start.is_matrix, factor.device, len(self._free)
        lengths, shears = parameters[1 : count + 1].exp(), parameters[count + 1 :]
        if len(shears):
            numbers = torch.tensor(self.data.continuous, device=device)
            below = tuple(
                numbers[torch.tril_indices(len(numbers), len(numbers), -1, device=device)]
            )
            factor = factor + factor @ torch.zeros_like(factor).index_put(below, shears)
        if count:
            free = torch.tensor(self._free, device=device)
            lengths = factor.new_ones(len(factor)).index_put((free,), lengths)
            factor = factor * (lengths[:, None] if is_matrix else lengths)
        excess = (Bandwidth.unchecked(factor, is_matrix).scale / self.ceiling).clamp_min(1)
        return Bandwidth.unchecked(factor / (excess[:, None] if is_matrix else excess), is_matrix)

    def penalty(self, parameters: Tensor) -> Tensor:
        # Classes that do not overlap would take the size to zero, and useless features to infinity.
        shape = PRICE * (parameters[1:] / FREEDOM).square().log1p().sum()
        return (parameters[0].square() / 4 + shape) / self.rows


def _best_size(likelihood: Likelihood, start: Bandwidth, step: float, halvings: int) -> Objective:
    """Scan the overall size, which may have flat stretches and several maxima, then refine it."""
    rows, data = effective_size(likelihood.scored.shares), likelihood.setup.data
    family = _Family(start, "size", rows, _ceiling(likelihood, start.is_matrix), data)
    objective = Objective(likelihood, family)
    objective.value(np.zeros(1))
    if not data.continuous:
        return objective
    for sign in (-1, 1):
        for count in range(1, SCAN_STEPS + 1):
            value = objective.value(np.full(1, sign * count * step))
            if value < likelihood.far_below(objective.best_value):
                break
            if (
                sign > 0
                and (start.scale * math.exp(count * step) > family.ceiling)[data.continuous].all()
            ):
                break
    for _ in range(halvings):
        step, best, value = step / 2, objective.best, objective.best_value
        if objective.value(best + step) <= value:
            objective.value(best - step)
    return objective


def _bulk(data: Data) -> Data:
    """The rows with their gross outliers pulled in."""
    points = data.unwrapped()
    ordered = interruptibly(torch.sort, points, 0).values
    low, centre, high = ordered[[round(q * (len(points) - 1)) for q in (0.1, 0.5, 0.9)]]
    reach = (BULK / 2.563 * (high - low)).where(high > low, math.inf)
    return replace(data, samples=points.clamp(centre - reach, centre + reach), domain=None)


def _shapes(
    data: Data, structure: str, matrix_of: MatrixShape
) -> tuple[list[Bandwidth], list[Bandwidth]]:
    """The shapes to start from: the usual ones, and those that must gain clearly on them.

    The `data` have only continuous features.
    """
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
    if structure in ("full", "covariance") or (structure == "auto" and affords_matrix):
        matrix = matrix_of(deviation)
        if structure == "covariance":
            return [matrix], []
        rivals.append(matrix)
    return usual, rivals


def residual_shape(residuals: Data, deviation: Tensor) -> Bandwidth:
    """The covariance that the predicted quantity leaves unexplained, kept from being singular."""
    offsets, shares = residuals.samples.to(deviation) / deviation, residuals.shares()
    shares = offsets.new_full((len(offsets),), 1 / len(offsets)) if shares is None else shares
    d = len(deviation)
    ridge = max(d / (effective_size(shares) + d), 1e-4)
    scatter = interruptibly(torch.mm, offsets.T * shares, offsets)
    covariance = scatter + ridge * torch.ones_like(deviation).diag()
    return Bandwidth.unchecked(deviation[:, None] * torch.linalg.cholesky(covariance), True)


def _category_starts(data: Data, like: Tensor) -> list[Tensor]:
    """Lengths at which a sample's category outweighs all others together, or barely counts.

    The score still has a slope at both, which it loses at shorter and at longer ones.
    """
    nats = 1 + like.new_tensor(category_counts(data)).log()
    return [(2 * nats).rsqrt(), torch.ones_like(nats)][: 1 + len(data.categorical)]


def _best_start(
    likelihood: Likelihood, structure: str, matrix_of: MatrixShape, groups: Tensor
) -> Objective:
    data, shares = likelihood.setup.data, likelihood.scored.shares
    numbers = data.select(data.continuous)
    size = data.count ** (-1 / (len(data.continuous) + 4))
    rivals: list[Bandwidth]
    if data.categorical and not varying_numbers(data):
        usual, rivals = [Bandwidth.unchecked(shares.new_ones(len(data.continuous)))], []
    else:
        usual, rivals = _shapes(numbers, structure, matrix_of)

    def scanned(shape: Bandwidth, lengths: Tensor) -> tuple[Objective, Tensor]:
        start = scaled(with_category_lengths(data, shape, lengths), size, data)
        return _best_size(likelihood, start, 0.5, 1), lengths

    tried = [scanned(shape, x) for shape in usual for x in _category_starts(data, shares)]
    best, lengths = max(tried, key=lambda pair: pair[0].best_value)
    for shape in rivals:
        rival = scanned(shape, lengths)[0]
        if rival.best_value > best.best_value:
            gains = likelihood.scores(rival.result()) - likelihood.scores(best.result())
            best = rival if gains_clearly(gains, shares, groups) else best
    return best


def _from_one_feature(fitted: Objective, family: _Family) -> Objective | None:
    """A fit that starts with only the most telling feature switched on.

    With few rows, a feature whose effect is a wave may show nothing until its length is short.
    The penalty then holds a fit that moves by small steps where it began.
    """
    data, count = family.data, len(family.data.continuous)
    if not family.has_lengths or family.rows > FEW_ROWS or count > MOST_TRIED:
        return None
    deviation = measure_spread(_bulk(data.select(data.continuous)), correlated=False).deviation
    to_deviation = (deviation / family.start.scale[data.continuous]).log().cpu().numpy()
    size = max(float(np.median(to_deviation)) + math.log(WIDE), 0)
    objective = Objective(fitted.likelihood, family)
    for k in range(count):
        flat = 0 * family.searched()
        flat[[0, 1 + k]] = size, to_deviation[k] + math.log(NARROW) - size
        objective.value(flat)
    return objective


def fit_shared(
    likelihood: Likelihood,
    structure: str,
    matrix_of: MatrixShape,
    groups: Tensor,
    penalised: bool = True,
    restarts: bool = False,
) -> Outcome:
    """Fit one bandwidth for all rows.

    The `groups` are those of the scored rows. Unless it is `penalised`, the fit is the plain
    maximiser. If it `restarts`, it also tries the features one at a time.
    """
    kernel, data = likelihood.setup.kernel, likelihood.setup.data
    # The Gaussian's score is smooth at every size, so it finds the shape for all kernels.
    gaussian = likelihood.with_kernel(GAUSSIAN)
    first = _best_start(gaussian, structure, matrix_of, groups)
    start = first.result()
    if structure == "full":
        start = Bandwidth.unchecked(start.scale_tril, True)
    shares = likelihood.scored.shares
    rows = effective_size(shares) / dependence(gaussian.scores(start), shares, groups)
    rows = rows if penalised else math.inf
    # Within the limits of the kernel that the shape is for.
    ceiling = _ceiling(likelihood, start.is_matrix) * _deviation(likelihood)
    objective = Objective(gaussian, family := _Family(start, structure, rows, ceiling, data))
    converged = ascend(objective, ENOUGH / rows)
    history = first.history + objective.history[1:]
    if restarts and (second := _from_one_feature(objective, family)) is not None:
        settled = ascend(second, ENOUGH / rows)
        margin = MARGIN * math.log(len(data.continuous)) / rows
        if second.best_value > objective.best_value + margin:
            objective, converged, history = second, settled, history + second.history[-1:]
    if kernel is not GAUSSIAN:
        start = scaled(objective.result(), 1 / _deviation(likelihood), data)
        objective = _best_size(likelihood, start, 0.25, 4)
        history = objective.history
    return Outcome(objective.result(), history, converged, [])
