"""The bandwidth of a regression: the one with the least held-out squared error."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Setup
from torchparzen._learning.leaks import copies, leaking_groups
from torchparzen._learning.request import Outcome, Request
from torchparzen._learning.squared_error import Examples, SquaredError
from torchparzen._learning.stray_targets import Fences
from torchparzen._learning.supervised import effective_size, fit_shared, rescaled, residual_shape
from torchparzen._learning.thinning import MOST_SAMPLES
from torchparzen._process import interruptibly
from torchparzen._tensors import widest_float

STEEPNESS = 30.0  # what a window's precision along the trend adds, in units of that across it


def _examples(points: Tensor, logs: Tensor | None, targets: Tensor, groups: Tensor) -> Examples:
    logs = points.new_zeros(len(points)) if logs is None else logs
    wide = widest_float(points.device)
    return Examples(points, logs.to(wide), targets.to(wide), groups).take(logs > -math.inf)


def _centred(error: SquaredError) -> Data:
    """The continuous features, less their means."""
    data, shares = error.setup.data.select(error.setup.data.continuous), error.samples.shares
    points = data.unwrapped().to(shares)
    return replace(data, samples=points - shares @ points, domain=None)


def _trend_shape(error: SquaredError, deviation: Tensor) -> Bandwidth:
    """Narrow along the slopes of a linear fit, and wide where that fit is level."""
    points, shares = _centred(error).samples / deviation, error.samples.shares
    weighted, identity = points.T * shares, torch.ones_like(deviation).diag()
    gram, cross = (interruptibly(torch.mm, weighted, x) for x in (points, error.samples.targets))
    ridge = len(deviation) / effective_size(shares) * gram.diagonal().clamp_min(1)
    slopes = torch.linalg.solve(gram + ridge.diag(), cross)
    slopes = slopes / slopes.norm().clamp_min(1e-30)
    covariance = torch.linalg.inv(identity + STEEPNESS * slopes @ slopes.T)
    return Bandwidth.unchecked(deviation[:, None] * torch.linalg.cholesky(covariance), True)


def _fit(
    template: Setup, samples: Examples, held_out: Examples | None, request: Request
) -> Outcome:
    error = SquaredError.among(
        template, samples, held_out, request.on_evaluation, scores_all=not request.robust
    )
    structure = (
        "diagonal" if request.structure == "auto" and not request.robust else request.structure
    )
    structure = "scalar" if template.data.spherical else structure
    matrix_of = partial(_trend_shape, error)
    if structure == "covariance":
        matrix_of = partial(residual_shape, _centred(error))
    found = fit_shared(
        error, structure, matrix_of, error.queries.groups, request.robust, restarts=True
    )
    notes = [f"held-out R² {1 - math.exp(-2 * found.history[-1]):.4f}"]
    if not error.samples.targets.any():
        notes = ["constant: the targets do not vary, so any bandwidth would do"]
    return found._replace(history=list(map(error.in_given_units, found.history)), notes=notes)


def _without_strays(
    template: Setup, samples: Examples, held_out: Examples | None, request: Request
) -> tuple[Examples, Examples | None, int]:
    """Both sets of rows with their stray targets mended, and how many those were."""
    fences = Fences.around(samples.targets)
    given = [samples] if held_out is None else [samples, held_out]
    if not any(fences.sides(rows).any() for rows in given):
        return samples, held_out, 0
    tamed = None if held_out is None else fences.pulled_in(held_out)
    pilot = _fit(template, fences.pulled_in(samples), tamed, request).bandwidth
    mended = [fences.mended(rows, samples, template, pilot) for rows in given]
    count = sum(int((a.targets != b.targets).sum()) for a, b in zip(given, mended, strict=True))
    return mended[0], None if held_out is None else mended[1], count


def _apart_from_copies(
    template: Setup, samples: Examples, held_out: Examples, notes: list[str]
) -> tuple[Examples, Examples]:
    """Both sets of rows in groups, so that no held-out row is predicted from a copy of itself."""
    both = Examples._make(map(torch.cat, zip(samples, held_out, strict=True)))
    if (labels := copies(both.setup(template).data, both.targets)) is None:
        return samples, held_out
    own, apart = labels.split([len(samples.points), len(held_out.points)])
    if torch.isin(apart, own).any():
        notes.append("copies: rows of held_out were predicted without the samples that equal them")
    return samples._replace(groups=own), held_out._replace(groups=apart)


def learn_regression(
    setup: Setup,
    held_out: Tensor | None,
    groups: Tensor | None,
    request: Request,
    targets: Tensor,
    held_out_targets: Tensor | None = None,
) -> Outcome:
    """What `learn_bandwidth` does with targets (n, t), for one problem."""
    if request.adaptive:
        raise ValueError(
            "adaptive=True does not go with targets, which give no per-sample factors."
        )
    data, scored = setup.data, None
    notes: list[str] = []
    own = torch.arange(data.count, device=targets.device)
    samples = _examples(data.samples, data.log_weights, targets, own if groups is None else groups)
    if held_out is not None and held_out_targets is not None:
        apart = own.new_full((len(held_out),), data.count)  # a group that no sample is in
        scored = _examples(held_out, None, held_out_targets, apart)
        if request.robust:
            samples, scored = _apart_from_copies(setup, samples, scored, notes)
    elif (samples.groups == samples.groups[0]).all():
        raise ValueError(
            "targets leave nothing to learn from: there must be weight in two groups, or on two "
            "rows if there are no groups."
        )
    elif request.robust and groups is None:
        found_groups = leaking_groups(samples.setup(setup).data, samples.targets, notes)
        samples = samples._replace(groups=found_groups)
    count = len(samples.points)
    if request.robust:
        if count > MOST_SAMPLES:
            samples = samples.thinned(MOST_SAMPLES)
            notes.append(f"many rows: {MOST_SAMPLES} were drawn, and the result scaled to all")
        samples, scored, strays = _without_strays(setup, samples, scored, request)
        if strays:
            notes.append(f"outliers: {strays} of the targets were too far out to take part")
    found = _fit(setup, samples, scored, request)
    bandwidth = rescaled(found.bandwidth, len(samples.points) / count, data)
    return found._replace(bandwidth=bandwidth, notes=notes + found.notes)
