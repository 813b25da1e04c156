"""Pose the likelihood of screened rows, so that rounding, series and outliers cannot mislead it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._estimate.categories import category_counts
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.rounding import spread_over_cells
from torchparzen._learning.likelihood import Likelihood, Scored, forgiving, measure_gaps, shares_of
from torchparzen._learning.screening import Rows, Screened, varying_columns
from torchparzen._learning.series import SERIES_NOTE, series_blocks, within_categories
from torchparzen._learning.smoothing import Smoothing

SPARSE = 3  # rounding steps between the last two values of a sparse tail
FINEST_STEP = 1e-4  # of a column's spread; a finer step comes from a few chance ties


class Problem(NamedTuple):
    """What the fit of any family starts from.

    The likelihood has the d continuous columns that vary, and then the categorical ones. The other
    fields describe only the former.
    """

    likelihood: Likelihood
    ceiling: Tensor  # (d,), the length between each feature's bounds
    reference: Data  # the rows whose spread and shape a fit starts from
    unrounded: Tensor  # the samples, spread over their rounding cells and not wrapped
    steps: list[float]
    spread: Tensor | None = None  # (d,), of the bulk; None for the plain likelihood
    is_rearranged: bool = False  # whether rows were moved in their cells or put in blocks

    @property
    def smoothing(self) -> Smoothing:
        data = self.likelihood.setup.data
        if self.spread is None or not data.categorical:
            return Smoothing(data, 0.0)
        shares = shares_of(data.log_weights, data.samples, data.shards)
        return Smoothing(data, float(data.shards.total(shares.square().sum())))


def _with_unseen_ends(moved: Tensor, data: Data, steps: list[float]) -> Tensor:
    """Where a sparse tail ends in a value that recurs, move one such row a gap farther out.

    Those rows would vouch for each other, and no score would pay for the values yet unseen.
    """
    shards, points = data.shards, moved.clone()
    for k, step in enumerate(steps):
        for sign in (1, -1) if step else ():
            values, places = sign * data.samples[:, k], sign * moved[:, k]
            end = shards.largest(values)
            before = shards.largest(values[values < end])
            if not (end - before > SPARSE * step and shards.total((values == end).sum()) > 1):
                continue
            tail = before - shards.quantiles(values, [0.5])[0]
            if end - before < 3 * tail:  # farther out, it is a code such as -999
                points[:, k] += (
                    sign * tail.minimum(end - before) * (places == shards.largest(places))
                )
    return points if data.domain is None else data.domain.enter(points)[0]


def _pose_numbers(
    screened: Screened,
    template: Setup,
    least_steps: list[float] | None,
    on_evaluation: Callable[[], object],
    notes: list[str],
) -> Problem:
    """Pose it as if there were no categories, whose codes say nothing of rounding or distance."""
    rows, varying, columns = screened
    codes = rows.points.samples[:, rows.points.categorical]
    rows = rows._replace(points=rows.points.select(varying))
    is_held_out, own = rows.is_held_out, rows.where(~rows.is_held_out)
    data, d = own.weighted(), len(varying)
    shards, domain, labels = data.shards, data.domain, own.labels
    if has_held_out := rows.total(is_held_out) > 0:
        points = rows.points.samples[is_held_out]
        scored = Scored(points, shares_of(None, points, shards), None)
    else:
        every_row = torch.arange(len(data.samples), device=data.samples.device)
        scored = Scored(data.samples, shares_of(data.log_weights, every_row, shards), every_row)
    likelihood = Likelihood(replace(template, data=data), scored, labels, on_evaluation)
    lengths = [math.inf] * d if domain is None else [axis.length for axis in domain.axes]
    ceiling = scored.shares.new_tensor(lengths)
    if not varying:
        likelihood = replace(likelihood, scored=scored._replace(gaps=0 * scored.shares))
        spread = None if columns is None else ceiling
        return Problem(likelihood, ceiling, data, data.samples, [], spread)
    if columns is None:
        reference = data if varying_columns(data) else rows.weighted()
        return Problem(likelihood, ceiling, reference, data.samples, [0.0] * d)

    steps = [x.step * (x.on_grid or x.step > FINEST_STEP * x.spread) for x in columns]
    if least_steps is not None:
        steps = [max(step, least_steps[k]) for step, k in zip(steps, varying, strict=True)]
    spread = ceiling.new_tensor([column.spread for column in columns])
    moved = spread_over_cells(rows.points.samples, steps, shards)
    moved = moved if domain is None else domain.fold(moved)
    unrounded = data.unwrapped(moved[~is_held_out])

    blocks = None
    if labels is None and not has_held_out:
        blocks = series_blocks(data.samples, unrounded / spread.to(unrounded), shards)
    if blocks is not None:
        notes.append(SERIES_NOTE)
        likelihood = replace(likelihood, labels=within_categories(blocks, codes, shards))
    if any(steps):
        points = moved[is_held_out] if has_held_out else _with_unseen_ends(moved, data, steps)
        likelihood = replace(likelihood, scored=scored._replace(points=points))
    start = spread * data.count ** (-1 / (d + 4))
    likelihood = forgiving(likelihood, measure_gaps(likelihood, start), start)
    scored = likelihood.scored

    is_typical = ~is_held_out if varying_columns(data) else torch.ones_like(is_held_out)
    if scored.floors is not None and not has_held_out:
        is_typical = scored.floors == -math.inf
    typical = rows._replace(points=replace(rows.points, samples=moved)).where(is_typical)
    is_rearranged = any(steps) or blocks is not None
    return Problem(likelihood, ceiling, typical.weighted(), unrounded, steps, spread, is_rearranged)


def _with_categories(likelihood: Likelihood, rows: Rows) -> Likelihood:
    """`rows` have the likelihood's columns, and then the categorical ones."""
    data, scored = rows.where(~rows.is_held_out).weighted(), likelihood.scored
    points = data.samples
    if not likelihood.scores_the_samples:
        source = rows.points.samples[rows.is_held_out] if scored.rows is None else points
        points = torch.cat([scored.points, source[:, data.categorical]], 1)
    floors = scored.floors
    if floors is not None:
        floors = floors - sum(map(math.log, category_counts(data)))
    scored = scored._replace(points=points, floors=floors)
    return replace(likelihood, setup=replace(likelihood.setup, data=data), scored=scored)


def pose(
    screened: Screened,
    template: Setup,
    least_steps: list[float] | None,
    on_evaluation: Callable[[], object],
    notes: list[str],
) -> Problem:
    """The problem of the screened rows. The `template` gives its kernel and settings."""
    problem = _pose_numbers(screened, template, least_steps, on_evaluation, notes)
    if not screened.rows.points.categorical:
        return problem
    rows = screened.rows._replace(points=screened.rows.points.select(screened.used))
    return problem._replace(likelihood=_with_categories(problem.likelihood, rows))
