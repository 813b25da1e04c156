"""Learn the bandwidth of one problem: fit the screened rows, and restore what was set aside."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.categories import continuous_part
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Setup
from torchparzen._learning.blend import BlendFit
from torchparzen._learning.directions import learn_directions
from torchparzen._learning.likelihood import Likelihood, outlier_notes, thinned
from torchparzen._learning.objective import Objective
from torchparzen._learning.problem import Problem, pose
from torchparzen._learning.request import Outcome, Request
from torchparzen._learning.screening import Screened, listed, screen
from torchparzen._learning.structured import adapt, fit_structure

ALL_SCORED = 2**14  # rows, beyond which a fit that the lattice cannot serve scores only some
LEAST_ROWS = 8  # for a blend, whose neighbours come from four folds
MOST_IMAGES = 256  # of a query under bounds, beyond which listing them takes too long


def _images(data: Data) -> int:
    """About how many images a query has under a window as wide as the data."""
    axes = () if data.domain is None else data.domain.axes
    return math.prod(1 if axis.is_open else 2 if axis.length == math.inf else 5 for axis in axes)


def _affordable(problem: Problem, is_auto: bool) -> Likelihood:
    """The whole likelihood where that is quick, or is what a named structure was asked for."""
    likelihood = problem.likelihood
    is_whole = likelihood.suits_a_lattice or not (is_auto or problem.is_rearranged)
    return likelihood if is_whole else thinned(likelihood, ALL_SCORED)


def _enrich(
    problem: Problem,
    lengths: Objective,
    plain: Outcome,
    adaptive: bool | None,
    points: Tensor,
    kept: Tensor,
) -> Outcome:
    """The blend's fit if it is significantly better than `plain`, or if factors were asked for."""
    data, d = problem.likelihood.setup.data, len(problem.ceiling)
    # Only a product kernel with no matrix can do without a list of the images.
    may_list = _images(data) <= MOST_IMAGES
    correlated = d > 1 and may_list
    has_factors = adaptive or (
        adaptive is None and (may_list or problem.likelihood.setup.kernel.separable)
    )
    if not may_list:
        spared = "correlations" if has_factors or adaptive is False else "correlations or factors"
        plain = plain._replace(notes=[f"auto: with so many bounds, no {spared} were tried"])
    if not (correlated or has_factors):
        return plain
    most = max(2048 if d <= 3 else 4096, 12 * math.isqrt(data.count))
    fit = BlendFit(problem, thinned(problem.likelihood, most), correlated, has_factors)
    objective, converged = fit.run(problem.ceiling, lengths)
    if not adaptive and not (converged and fit.gains_on(plain.bandwidth, objective)):
        return plain
    parts = ["correlations"] * correlated + ["per-sample factors"] * has_factors
    notes = [] if adaptive else [f"auto: {' and '.join(parts)} gained significantly"]

    final = _affordable(problem, is_auto=True)
    shift = final.mean(final.scores(objective.result())).item() - objective.history[-1]
    *steps, last = (value + shift for value in objective.history)
    history = [*plain.history, *(x for x in steps if plain.history[-1] < x < last), last]
    return Outcome(
        fit.bandwidth_at(points, kept, objective), history, converged, plain.notes + notes
    )


def _safeguard_notes(problem: Problem, bandwidth: Bandwidth, varying: list[int]) -> list[str]:
    """Notes on the ties and the outliers that made a difference to this bandwidth."""
    notes, likelihood = [], problem.likelihood
    scale = continuous_part(likelihood.setup.data, bandwidth).scale
    columns = zip(varying, problem.steps, scale.tolist(), strict=True)
    unit = math.sqrt(likelihood.setup.kernel.variance(len(varying) or 1))
    if coarse := [k for k, step, length in columns if step > length * unit]:
        notes.append(f"ties: {listed(coarse)} were scored across their rounding cells")
    return notes + outlier_notes(likelihood, bandwidth)


def _in_given_columns(bandwidth: Bandwidth, screened: Screened) -> Bandwidth:
    """A column with nothing to learn from takes the geometric mean of the continuous others."""
    d, used = screened.rows.points.samples.shape[1], screened.used
    if used == list(range(d)):
        return bandwidth
    scale, rows = bandwidth.scale, torch.tensor(used, device=bandwidth.factor.device)
    others = scale[: len(screened.varying)] if screened.varying else scale.new_ones(1)
    factor = (others[0] * (others / others[0]).log().mean().exp()).repeat(d)
    if bandwidth.is_matrix:
        factor = factor.diag().index_put((rows[:, None], rows), bandwidth.factor)
    else:
        factor[rows] = scale
    return Bandwidth.unchecked(factor, bandwidth.is_matrix, bandwidth.per_sample)


def _with_all_columns(likelihood: Likelihood, screened: Screened, bandwidth: Bandwidth) -> float:
    """The log-likelihood with the constant columns put back."""
    rows, scored = screened.rows, likelihood.scored
    data = rows.where(~rows.is_held_out).weighted()
    points = rows.points.samples[:1].repeat(len(scored.points), 1)
    points[:, screened.used] = scored.points
    setup = replace(likelihood.setup, data=data)
    wide = replace(likelihood, setup=setup, scored=scored._replace(points=points))
    return wide.mean(wide.scores(bandwidth)).item()


def learn_one(
    whole: Setup, held_out: Tensor | None, labels: Tensor | None, request: Request
) -> Outcome:
    """Fit a density's bandwidth. `whole` has no batch, and `labels` are its samples' groups."""
    if whole.data.spherical:
        is_auto = request.structure == "auto" and request.robust
        adaptive = request.adaptive if is_auto else bool(request.adaptive)
        return learn_directions(whole, held_out, labels, replace(request, adaptive=adaptive))
    if request.adaptive and not whole.data.continuous:
        raise ValueError(
            "adaptive=True needs a continuous feature, as per-sample factors do not stretch "
            "categorical ones."
        )
    notes: list[str] = []
    screened = screen(whole, held_out, labels, request.robust, notes)
    problem = pose(screened, whole, request.least_steps, request.on_evaluation, notes)
    rows, varying = screened.rows, screened.varying
    given, kept = whole.data.samples[:, screened.used], rows.places[~rows.is_held_out]

    is_auto = request.structure == "auto" and request.robust
    likelihood = _affordable(problem, is_auto)
    objective, converged = fit_structure(problem, likelihood, request.structure, notes)
    found = Outcome(objective.result(), objective.history, converged, [])
    if not objective.history:
        raise ValueError(
            f"No bandwidth gives every scored row a positive density with the {whole.kernel.name} "
            "kernel; check held_out for rows far from the samples."
        )
    if varying and is_auto and likelihood.setup.data.count >= LEAST_ROWS:
        found = _enrich(problem, objective, found, request.adaptive, given, kept)
    elif varying and request.adaptive:
        bandwidth, history, settled = adapt(objective, problem, given, kept)
        found = Outcome(bandwidth, found.history + history, converged and settled, [])
    notes += found.notes + _safeguard_notes(problem, found.bandwidth.of_rows(kept), varying)

    d, history = whole.data.samples.shape[1], found.history
    bandwidth = _in_given_columns(found.bandwidth, screened).to(whole.data.samples.dtype)
    if len(screened.used) < d:
        gain = _with_all_columns(likelihood, screened, bandwidth.of_rows(kept)) - history[-1]
        history = [value + gain for value in history]
    return Outcome(bandwidth, history, found.converged, notes)
