"""Pose the likelihood of directions, so that repeats, tracks and outliers cannot mislead it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._estimate.data import Data
from torchparzen._estimate.directions import from_angles, to_angles
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.rounding import describe_column, spread_over_cells, without_noise
from torchparzen._estimate.shards import Shards
from torchparzen._learning.copies import Copies, fingerprints
from torchparzen._learning.likelihood import Likelihood, Scored, forgiving, measure_gaps, shares_of
from torchparzen._learning.series import BLOCKS, SERIES_NOTE, series_blocks
from torchparzen._tensors import widest_float

CELL = {torch.float32: 2.0**-20, torch.float64: 2.0**-36}  # in which directions are one place
NOTICEABLE = 0.02  # of the rows; fewer repeats move the optimum little
CROWDED = 0.9  # no place counts for more scored rows than this quantile of the places has
ENOUGH_LEFT = 0.2  # of the rows, to score only those whose place no other group has


class Posed(NamedTuple):
    likelihood: Likelihood
    start: Tensor  # (d,), in the widest dtype
    points: Tensor  # all the given samples, spread over their rounding cells
    kept: Tensor  # indices of those that have weight, which are the likelihood's samples
    is_distinct: Tensor  # which of the points have weight and are the first at their place
    fold_labels: Tensor | None  # the groups of those


def _robust_start(data: Data, rule: Tensor) -> Tensor:
    """The rule, or what it would be for the bulk if far rows have widened it."""
    shards, points = data.shards, data.samples
    centre = points.new_tensor([shards.quantiles(column, [0.5])[0] for column in points.T])
    (radius,) = shards.quantiles(torch.linalg.vector_norm(points - centre, dim=1), [0.8])
    dimensions = points.shape[1] - 1
    bulk = radius / math.sqrt(dimensions) * data.count ** (-1 / (dimensions + 4))
    return rule.clamp_max(bulk) if radius > CELL[points.dtype] else rule


def _off_the_grid(points: Tensor, shards: Shards) -> Tensor | None:
    """Bearings that were rounded, as to compass points, spread over their cells."""
    if points.shape[1] != 2:
        return None
    turn = 2 * math.pi
    # The cut is at an angle that no usual grid holds, or one bearing would have two values.
    angles = without_noise((to_angles(points)[:, 0] + 1e-3) % turn, shards)
    if shards.largest(angles) == -shards.largest(-angles):
        return None
    if not (column := describe_column(angles, 1.0, shards)).on_grid:
        return None
    moved = spread_over_cells(angles[:, None], [min(column.step, turn / 2)], shards) - 1e-3
    return from_angles(moved)


def _copies(shards: Shards, cells: Tensor, sides: Tensor | None = None) -> Copies:
    """Count the rows that share a place and, if `sides` are given, a side."""
    if sides is not None:  # in two parts, which any float holds exactly
        cells = torch.column_stack([cells, (sides >> 20).to(cells), (sides % 2**20).to(cells)])
    return Copies.of(cells, torch.zeros_like(cells[:, 0], dtype=torch.bool), shards)


def _scoring(likelihood: Likelihood, counts: Tensor) -> Likelihood:
    """The likelihood with each scored row counted so many times, which may be none."""
    shares = likelihood.scored.shares * counts
    scored = likelihood.scored._replace(shares=shares / likelihood.shards.total(shares.sum()))
    return replace(likelihood, scored=scored.take(counts > 0))


def _with_own_places_unseen(likelihood: Likelihood, pooled: Tensor, notes: list[str]) -> Likelihood:
    """A sample at a scored row's very place would reward ever narrower windows.

    `pooled` are the samples, followed by the held-out rows if there are any.
    """
    shards, data, labels = likelihood.shards, likelihood.setup.data, likelihood.labels
    n, m, has_held_out = len(data.samples), likelihood.count, likelihood.scored.rows is None
    cells = (pooled / CELL[pooled.dtype]).round()
    everywhere, rows = _copies(shards, cells), torch.arange(len(pooled), device=pooled.device)
    sides = (rows >= n).long() if has_held_out else labels
    beside = 1 if sides is None else _copies(shards, cells, sides).multiplicity
    is_seen = (everywhere.multiplicity > beside)[n * has_held_out :]
    if (seen := int(shards.total(is_seen.sum()))) < NOTICEABLE * m:
        return likelihood
    if sides is not None and m - seen >= ENOUGH_LEFT * m:
        notes.append(f"copies: {seen} rows lie at the place of a sample, and were not scored")
        return _scoring(likelihood, ~is_seen)

    own = _copies(shards, cells[:n]) if has_held_out else everywhere
    is_first = own.earlier == 0
    if shards.total(is_first.sum()) < 2:
        raise ValueError(
            "Nearly every row of held_out is a copy of the samples' one direction; pass other rows."
        )
    notes.append("copies: the samples at each place were left out together")
    (most,) = shards.quantiles(own.multiplicity[is_first].to(pooled), [CROWDED])
    scored = Scored(data.samples, shares_of(data.log_weights, rows[:n], shards), rows[:n])
    by_place = replace(likelihood, scored=scored, labels=fingerprints(cells[:n]))
    return _scoring(by_place, is_first * own.multiplicity.clamp_max(most))


def pose_directions(
    whole: Setup,
    held_out: Tensor | None,
    labels: Tensor | None,
    rule: Tensor,
    robust: bool,
    on_evaluation: Callable[[], object],
    notes: list[str],
) -> Posed:
    """`rule` is a bandwidth (d,) to start from."""
    data, shards, points = whole.data, whole.data.shards, whole.data.samples
    kept = torch.arange(len(points), device=points.device)
    if data.log_weights is not None:
        kept = kept[data.log_weights > -math.inf]
        data = data.with_rows(points[kept], data.log_weights[kept])
        labels = None if labels is None else labels[kept]
    n, start = len(kept), rule.to(widest_float(rule.device))
    if held_out is None:
        rows = torch.arange(n, device=kept.device)
        scored = Scored(data.samples, shares_of(data.log_weights, rows, shards), rows)
    else:
        scored = Scored(held_out, shares_of(None, held_out, shards), None)
    likelihood = Likelihood(replace(whole, data=data), scored, labels, on_evaluation)

    pooled = data.samples if held_out is None else torch.cat([data.samples, held_out])
    moved = _off_the_grid(pooled, shards) if robust else None
    if moved is not None:
        notes.append("ties: the bearings were scored across their rounding cells")
        scored = scored._replace(points=moved[n * (held_out is not None) :])
        likelihood, points = (
            replace(likelihood, scored=scored),
            points.index_put((kept,), moved[:n]),
        )
    is_first = _copies(shards, (points[kept] / CELL[points.dtype]).round()).earlier == 0
    if robust:
        start = _robust_start(replace(data, samples=pooled, weights=None), start)
        if labels is None and held_out is None:
            # Of the places, since a row's copy would be nearer than the next row of its track.
            distinct = points[kept][is_first]
            if series_blocks(distinct, distinct, shards) is not None:
                first, count = shards.count(n, kept.device)
                labels = (first + torch.arange(n, device=kept.device)) * BLOCKS // count
                notes.append(SERIES_NOTE)
                likelihood = replace(likelihood, labels=labels)
        if moved is None:
            likelihood = _with_own_places_unseen(likelihood, pooled, notes)
        # Gaps are chords, which the sums of plain points measure.
        flat = replace(likelihood, setup=replace(whole, data=replace(data, spherical=False)))
        likelihood = forgiving(likelihood, measure_gaps(flat, start), start)
    is_distinct = torch.zeros_like(points[:, 0], dtype=torch.bool).index_put((kept,), is_first)
    fold_labels = None if labels is None else labels[is_first]
    return Posed(likelihood, start, points, kept, is_distinct, fold_labels)
