"""Learn the bandwidth of one problem: fit the screened rows, and restore what was set aside."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._bandwidth.parametrisation import is_matrix
from torchparzen._bandwidth.rules import reference_bandwidth
from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.selection import measure_spread
from torchparzen._kernels import GAUSSIAN
from torchparzen._learning.maximise import ascend, search
from torchparzen._learning.objective import Family, Likelihood, Objective, shares_of
from torchparzen._learning.screening import Rows, listed, screen, varying_columns

ROWS_PER_PARAMETER = 20  # with fewer, a full matrix overfits and is held to the data's shape
LARGEST_FACTOR = 100.0  # of one sample's bandwidth over the typical one, or under it


@dataclass(frozen=True)
class Request:
    structure: str
    adaptive: bool
    robust: bool
    on_evaluation: Callable[[], object]
    least_steps: list[float] | None = None  # rounding steps known from data beyond these rows


class Outcome(NamedTuple):
    bandwidth: Bandwidth
    history: list[float]
    converged: bool
    notes: list[str]


def _likelihood(rows: Rows, template: Setup, request: Request) -> Likelihood:
    """Held-out rows are scored if there are any; else the samples, each from the others."""
    setup = replace(template, data=rows.where(~rows.is_held_out).weighted())
    if rows.total(scored := rows.is_held_out & ~rows.is_outlier):
        shares = shares_of(None, scored[scored], setup.data.shards)
        return Likelihood(setup, rows.points.samples[scored], None, shares, request.on_evaluation)
    shares = shares_of(setup.data.log_weights, ~rows.is_outlier, setup.data.shards)
    return Likelihood(setup, None, rows.labels, shares, request.on_evaluation)


def _family(inliers: Data, steps: list[float], request: Request, notes: list[str]) -> Family:
    """The family for the Gaussian kernel, starting from Scott's rule."""
    structure, d = request.structure, len(steps)
    spread = measure_spread(inliers, correlated=is_matrix(structure))
    scott = reference_bandwidth(spread, GAUSSIAN, structure)
    # Half a step is about the least width that hides the grid.
    floor, stiffness = scott.factor.new_tensor(steps) / 2, 0.0
    lengths = (
        [math.inf] * d if inliers.domain is None else [axis.length for axis in inliers.domain.axes]
    )
    if spread.shrinkage is not None and spread.shrinkage > 0:
        notes.append("collinear columns: correlations were shrunk toward zero")
        if structure == "full" and request.robust:
            floor = floor.maximum(scott.scale * spread.shrinkage.sqrt() / 2)
    size = float(spread.size)
    if (
        structure == "full"
        and request.robust
        and d > 1
        and size < ROWS_PER_PARAMETER * d * (d + 1) / 2
    ):
        notes.append("few rows for a full matrix: it was held close to the shape of the covariance")
        stiffness = 2 * d / size
    return Family(structure, scott.factor, floor, floor.new_tensor(lengths), stiffness)


def _maximise(objective: Objective) -> bool:
    kernel = objective.likelihood.setup.kernel
    if not kernel.compact:
        return ascend(objective)
    converged = search(objective, each_parameter=kernel.flat)
    if converged and not kernel.flat:
        ascend(objective)
    return converged


def _fit_kernel(likelihood: Likelihood, family: Family) -> tuple[Objective, bool]:
    """Fit the Gaussian, whose likelihood is smooth and finite; start any other kernel there."""
    kernel, d = likelihood.setup.kernel, len(family.floor)
    gaussian = Objective(
        replace(likelihood, setup=replace(likelihood.setup, kernel=GAUSSIAN)), family
    )
    converged = ascend(gaussian)
    if kernel is GAUSSIAN:
        return gaussian, converged
    ratio = 1 / math.sqrt(kernel.variance(d))
    start, floor = gaussian.result().factor * ratio, family.floor * max(ratio, 1)
    if family.structure == "covariance":
        start = family.start * math.exp(gaussian.best.item()) * ratio
    objective = Objective(
        likelihood, replace(family, start=start, floor=floor, ceiling=family.ceiling * ratio)
    )
    return objective, _maximise(objective)


def _adapt(fixed: Objective, points: Tensor, index: Tensor) -> tuple[Objective, Tensor]:
    """Abramson's factors at `points`, and the objective for their overall scale."""
    likelihood, family, bandwidth = fixed.likelihood, fixed.family, fixed.result()
    pilot = likelihood.setup.estimate(bandwidth.to(points.dtype))
    logs, data = pilot.at(points).to(bandwidth.factor), pilot.data
    everyone = torch.ones_like(index, dtype=torch.bool)
    typical = data.shards.total(
        (logs[index] * shares_of(data.log_weights, everyone, data.shards)).sum()
    )
    factors = ((typical - logs) / 2).exp().clamp(1 / LARGEST_FACTOR, LARGEST_FACTOR)
    structure = "covariance" if bandwidth.is_matrix else "scalar"
    scaled = Family(
        structure,
        bandwidth.factor,
        family.floor,
        family.ceiling,
        per_sample=factors[index],
        shards=data.shards,
    )
    return Objective(likelihood, scaled), factors


def _with_constant_columns(bandwidth: Bandwidth, varying: list[int], d: int) -> Bandwidth:
    """A column with nothing to learn from takes the others' geometric mean."""
    if len(varying) == d:
        return bandwidth
    scale, rows = bandwidth.scale, torch.tensor(varying, device=bandwidth.factor.device)
    factor = (scale[0] * (scale / scale[0]).log().mean().exp()).repeat(d)
    if bandwidth.is_matrix:
        factor = factor.diag().index_put((rows[:, None], rows), bandwidth.factor)
    else:
        factor[rows] = scale
    return Bandwidth.unchecked(factor, bandwidth.is_matrix, bandwidth.per_sample)


def learn_one(
    whole: Setup, held_out: Tensor | None, labels: Tensor | None, request: Request
) -> Outcome:
    """`whole` has no batch."""
    notes: list[str] = []
    rows, varying, steps = screen(whole, held_out, labels, request.robust, notes)
    if request.least_steps is not None:
        steps = [max(step, request.least_steps[k]) for step, k in zip(steps, varying, strict=True)]
    used, kept = rows._replace(points=rows.points.select(varying)), rows.places[~rows.is_held_out]

    inliers = used.where(~rows.is_outlier & ~rows.is_held_out)
    family = _family(
        (inliers if varying_columns(inliers.points) else used).weighted(), steps, request, notes
    )
    objective, converged = _fit_kernel(_likelihood(used, whole, request), family)
    bandwidth, history = objective.result(), objective.history
    floored = (bandwidth.scale <= 1.05 * objective.family.floor).tolist()
    if held := [k for k, flag, step in zip(varying, floored, steps, strict=True) if flag and step]:
        notes.append(f"ties: {listed(held)} were held at half their rounding step")

    if request.adaptive:
        objective, factors = _adapt(objective, whole.data.samples[:, varying], kept)
        converged = _maximise(objective) and converged
        family = replace(objective.family, per_sample=factors)
        bandwidth, history = (
            family.bandwidth(family.shaped(objective.best)),
            history + objective.history,
        )
    if not objective.history:
        raise ValueError(
            f"No bandwidth gives every scored row a positive density with the {whole.kernel.name} "
            "kernel; check held_out for rows far from the samples."
        )

    d = whole.data.samples.shape[1]
    bandwidth = _with_constant_columns(bandwidth, varying, d).to(whole.data.samples.dtype)
    if len(varying) < d:
        gain = _likelihood(rows, whole, request)(bandwidth.of_rows(kept)).item() - history[-1]
        history = [value + gain for value in history]
    return Outcome(bandwidth, history, converged, notes)
