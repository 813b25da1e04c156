"""Fit a named structure, and give it Abramson's factors."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from torchparzen._bandwidth.parametrisation import is_matrix
from torchparzen._bandwidth.rules import reference_bandwidth
from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.categories import continuous_part
from torchparzen._estimate.selection import measure_spread
from torchparzen._kernels import GAUSSIAN
from torchparzen._learning.likelihood import Likelihood, shares_of
from torchparzen._learning.maximise import ascend, maximise
from torchparzen._learning.objective import Objective, Structured
from torchparzen._learning.problem import Problem

ROWS_PER_PARAMETER = 20  # with fewer, a bandwidth overfits and is held to the data's shape
LARGEST_FACTOR = 100.0  # of one sample's bandwidth over the typical one, or under it


def _family(problem: Problem, asked: str, notes: list[str]) -> Structured:
    """The family for the Gaussian kernel, starting from Scott's rule."""
    structure, d = "diagonal" if asked == "auto" else asked, len(problem.ceiling)
    if d == 0:
        return Structured("diagonal", problem.ceiling, problem.ceiling)
    spread = measure_spread(problem.reference, correlated=is_matrix(structure))
    scott = reference_bandwidth(spread, GAUSSIAN, structure)
    robust, size = problem.spread is not None, float(spread.size)
    family = Structured(structure, scott.factor, problem.ceiling)
    if spread.shrinkage is not None and spread.shrinkage > 0:
        notes.append("collinear columns: correlations were shrunk toward zero")
        if structure == "full" and robust:
            family = replace(family, padding=scott.scale * spread.shrinkage.sqrt() / 2)
    if robust and d > 1 and asked == "full" and size < ROWS_PER_PARAMETER * d * (d + 1) / 2:
        notes.append("few rows for a full matrix: it was held close to the shape of the covariance")
        family = replace(family, stiffness=2 * d / size)
    if robust and d > 1 and asked == "auto" and size < ROWS_PER_PARAMETER * d:
        family = replace(family, stiffness=4 / size)
    return family


def fit_structure(
    problem: Problem, likelihood: Likelihood, structure: str, notes: list[str]
) -> tuple[Objective, bool]:
    """Fit the Gaussian, whose likelihood is smooth and finite; start any other kernel there."""
    kernel, family = likelihood.setup.kernel, _family(problem, structure, notes)
    gaussian = Objective(likelihood.with_kernel(GAUSSIAN), problem.smoothing.beside(family))
    converged = ascend(gaussian)
    if kernel is GAUSSIAN or not len(family.start):
        return gaussian, converged
    ratio = 1 / math.sqrt(kernel.variance(len(family.ceiling)))
    padding = None if family.padding is None else family.padding * ratio
    family = replace(
        family, start=family.start * ratio, ceiling=family.ceiling * ratio, padding=padding
    )
    objective = Objective(likelihood, problem.smoothing.beside(family), gaussian.best)
    return objective, maximise(objective)


def adapt(
    fixed: Objective, problem: Problem, points: Tensor, kept: Tensor
) -> tuple[Bandwidth, list[float], bool]:
    """Abramson's factors at `points`, of which the fit has `kept`, with the size learned again."""
    likelihood, bandwidth = fixed.likelihood, fixed.result()
    pilot = likelihood.setup.estimate(bandwidth.to(points.dtype))
    logs, data = pilot.at(points).to(bandwidth.factor), pilot.data
    typical = data.shards.total(logs[kept] @ shares_of(data.log_weights, kept, data.shards))
    factors = ((typical - logs) / 2).exp().clamp(1 / LARGEST_FACTOR, LARGEST_FACTOR)
    bandwidth, smoothing = continuous_part(data, bandwidth), problem.smoothing
    structure = "covariance" if bandwidth.is_matrix else "scalar"
    ceiling = problem.ceiling / math.sqrt(likelihood.setup.kernel.variance(len(problem.ceiling)))
    family = Structured(structure, bandwidth.factor, ceiling, per_sample=factors[kept])
    start = np.r_[0.0, smoothing.split(fixed.best)[1]]
    objective = Objective(likelihood, smoothing.beside(family), start)
    converged = maximise(objective)
    found = smoothing.beside(replace(family, per_sample=factors)).bandwidth(
        objective.best_parameters()
    )
    return found, objective.history, converged
