"""Learn the bandwidth of one problem: guard the rows, fit, and restore what was set aside."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._bandwidth import Bandwidth
from torchparzen._data import Data
from torchparzen._estimate import Estimate
from torchparzen._kernels import GAUSSIAN
from torchparzen._learning import safeguards
from torchparzen._learning.maximise import ascend, search
from torchparzen._learning.objective import Family, Likelihood, Objective, shares_of
from torchparzen._parametrisation import is_matrix
from torchparzen._rules import measure_spread, reference_bandwidth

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


class Rows(NamedTuple):
    """The samples followed by the held-out rows."""

    data: Data
    is_held_out: Tensor
    labels: Tensor | None
    places: Tensor  # each row's place before any was set aside

    def where(self, keep: Tensor) -> "Rows":
        labels = None if self.labels is None else self.labels[keep]
        return Rows(
            self.data.map_rows(lambda x: x[keep]), self.is_held_out[keep], labels, self.places[keep]
        )

    def total(self, flags: Tensor) -> int:
        return int(self.data.shards.total(flags.sum()))

    def unwrapped(self) -> Data:
        return replace(self.data, samples=self.data.unwrapped(), log_weights=None, domain=None)


def _pool(data: Data, held_out: Tensor | None, labels: Tensor | None) -> Rows:
    n = len(data.samples)
    if held_out is not None:
        extra = held_out.new_zeros(len(held_out))
        logs = None if data.log_weights is None else torch.cat([data.log_weights, extra])
        data = replace(data, samples=torch.cat([data.samples, held_out]), log_weights=logs)
    index = torch.arange(len(data.samples), device=data.samples.device)
    return Rows(data, index >= n, labels, index)


def describe_columns(data: Data) -> list[safeguards.Column]:
    deviations = measure_spread(data, correlated=False).deviation.tolist()
    columns = zip(data.samples.T.contiguous(), deviations, strict=True)
    return [
        safeguards.describe_column(values, deviation, data.shards) for values, deviation in columns
    ]


def _merge_copies(
    rows: Rows, template: Estimate, notes: list[str]
) -> tuple[Rows, list[safeguards.Column]]:
    shards, before = rows.data.shards, rows.data.count
    copies = safeguards.Copies.of(rows.data.samples, rows.is_held_out, shards)
    if (repetitions := copies.repetitions(shards)) > 1:
        keep = copies.earlier % repetitions == 0
        rows, copies = (
            rows.where(keep),
            safeguards.Copies._make(x[keep] // repetitions for x in copies),
        )
    columns = describe_columns(rows.unwrapped())
    if safeguards.are_true_copies(replace(template, data=rows.unwrapped()), columns, copies):
        rows = rows.where(copies.earlier == 0)
        columns = describe_columns(rows.unwrapped())
    if rows.data.count < before:
        notes.append(f"copies: {before - rows.data.count} repeated rows were counted once")
        if rows.labels is not None:
            extremes = shards.largest(torch.stack([rows.labels, -rows.labels]).double())
            rows = rows._replace(labels=None) if extremes.sum() == 0 else rows
    return rows, columns


def _likelihood(rows: Rows, outliers: Tensor, template: Estimate, request: Request) -> Likelihood:
    """Held-out rows are scored if any remain; else the samples are, each from the others."""
    scored = rows.is_held_out & ~outliers
    estimate = replace(template, data=rows.where(~rows.is_held_out).data.normalised())
    if rows.total(scored):
        held_out = rows.data.samples[scored]
        shares = shares_of(None, scored[scored], estimate)
        return Likelihood(estimate, held_out, None, shares, request.on_evaluation)
    shares = shares_of(estimate.data.log_weights, ~outliers[~rows.is_held_out], estimate)
    return Likelihood(estimate, None, rows.labels, shares, request.on_evaluation)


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
    size = spread.size.item()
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
    kernel = objective.likelihood.estimate.kernel
    if not kernel.compact:
        return ascend(objective)
    converged = search(objective, each_parameter=kernel.flat)
    if converged and not kernel.flat:
        ascend(objective)
    return converged


def _fit_kernel(likelihood: Likelihood, family: Family) -> tuple[Objective, bool]:
    """Fit the Gaussian, whose likelihood is smooth and finite; start any other kernel there."""
    kernel, d = likelihood.estimate.kernel, len(family.floor)
    gaussian = Objective(
        replace(likelihood, estimate=replace(likelihood.estimate, kernel=GAUSSIAN)), family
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
    pilot = replace(likelihood.estimate, bandwidth=bandwidth.to(points.dtype))
    logs, data = pilot.at(points).to(bandwidth.factor), pilot.data
    everyone = torch.ones_like(index, dtype=torch.bool)
    typical = data.shards.total((logs[index] * shares_of(data.log_weights, everyone, pilot)).sum())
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


def _listed(columns: list[int]) -> str:
    return f"columns {columns}" if len(columns) <= 10 else f"{len(columns)} columns"


def learn_one(
    whole: Estimate, held_out: Tensor | None, labels: Tensor | None, request: Request
) -> Outcome:
    """`whole` is an unbatched estimate whose bandwidth is ignored."""
    notes: list[str] = []
    rows, d = _pool(whole.data, held_out, labels), whole.data.samples.shape[1]
    pooled = rows.data
    if pooled.log_weights is not None:
        rows = rows.where(pooled.log_weights > -math.inf)
    constant = measure_spread(rows.data, correlated=False).constant.tolist()
    varying = [k for k in range(d) if not constant[k]]
    if len(varying) < d:
        notes.append(
            f"constant: {_listed([k for k in range(d) if constant[k]])} took no part in the fit"
        )
        rows = rows._replace(data=rows.data.select(varying))

    outliers, steps = torch.zeros_like(rows.is_held_out), [0.0] * len(varying)
    if request.robust:
        rows, columns = _merge_copies(rows, whole, notes)
        outliers = safeguards.find_outliers(replace(whole, data=rows.unwrapped()), columns)
        steps = [column.step for column in columns]
        if count := rows.total(outliers):
            notes.append(f"outliers: {count} of the rows stay in the density but were not scored")
    if request.least_steps is not None:
        steps = [max(step, request.least_steps[k]) for step, k in zip(steps, varying, strict=True)]

    inliers = rows.where(~outliers & ~rows.is_held_out).data
    inliers = inliers if _varies(inliers) else rows.data
    family = _family(inliers.normalised(), steps, request, notes)
    objective, converged = _fit_kernel(_likelihood(rows, outliers, whole, request), family)
    bandwidth, history = objective.result(), objective.history
    floored = (bandwidth.scale <= 1.05 * objective.family.floor).tolist()
    if held := [k for k, flag, step in zip(varying, floored, steps, strict=True) if flag and step]:
        notes.append(f"ties: {_listed(held)} were held at half their rounding step")

    if request.adaptive:
        objective, factors = _adapt(
            objective, whole.data.samples[:, varying], rows.places[~rows.is_held_out]
        )
        converged = _maximise(objective) and converged
        bandwidth = replace(objective.family, per_sample=factors).bandwidth(
            objective.family.shaped(objective.best)
        )
        history = history + objective.history

    if not objective.history:
        raise ValueError(
            f"No bandwidth gives every scored row a positive density with the {whole.kernel.name} "
            "kernel; check held_out for rows far from the samples."
        )
    bandwidth = _with_constant_columns(bandwidth, varying, d).to(whole.data.samples.dtype)
    if len(varying) < d:
        restored = _likelihood(
            rows._replace(data=pooled.map_rows(lambda x: x[rows.places])), outliers, whole, request
        )
        kept = (
            None
            if bandwidth.per_sample is None
            else bandwidth.per_sample[rows.places[~rows.is_held_out]]
        )
        gain = (
            restored(Bandwidth.unchecked(bandwidth.factor, bandwidth.is_matrix, kept)).item()
            - history[-1]
        )
        history = [value + gain for value in history]
    return Outcome(bandwidth, history, converged, notes)


def _varies(data: Data) -> bool:
    extremes = data.shards.largest(torch.stack([data.samples.T, -data.samples.T]))
    return bool((extremes.sum(0) > 0).any())
