"""Mutual information on normal scores, with a learned window.

A window that is too wide or too narrow makes the estimate low, so several are tried and the
highest estimate is kept. There is no search that branches on values, so this also compiles.

- *Tilted* windows have the shape of the scores' covariance. The widest is infinite: its
  estimate is the information of a normal with that covariance.
- *Upright* windows serve tied values, on which a tilted window would count its own tilt on
  top of the information in the ties. A column of few values is taken as categories.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._compat import may_differentiate, readable
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.groups import group_weights
from torchparzen._estimate.selection import apply_rule
from torchparzen._information.ranks import Ranks, rank
from torchparzen._information.ratio import information_at, log_prior_share, scrambled
from torchparzen._kernels import GAUSSIAN
from torchparzen._tensors import constants

SIZES = (2.0, 1.0, 1 / 2, 1 / 4, 1 / 8, 1 / 16)  # in multiples of Scott's rule
CATEGORY_GAP = 3.0  # in scores, between neighbouring categories
HALF_STEP = 3.0  # times the variance within a cell, this is the square of half its width


class _Rows(NamedTuple):
    """How the rows count."""

    shares: Tensor  # (*batch, n, 1)
    size: Tensor  # (*batch, 1), the effective number of rows that are not copies
    groups: Tensor | None  # (*batch, n), the same for copies; None if there are known to be none


class _Windows(NamedTuple):
    """Windows to try, along a first axis, and the points that they are for."""

    points: Tensor  # (*batch, n, d)
    covariance: Tensor  # (k, *batch, d, d)
    chance: Tensor  # (k, *batch), what each window's tilt would be for independent data
    log_prior: Tensor  # (*batch, 1)


def _possibly(condition: Tensor) -> bool:
    return not readable(condition) or bool(condition.any())


def _count_rows(ranks: Ranks, shares: Tensor) -> _Rows:
    """Copies of a row would vouch for each other, so they are left out together.

    Equal rows are copies if they are few, and alone in a cell. Otherwise they are draws of
    a discrete variable.
    """
    (n, d), device = ranks.codes.shape[-2:], shares.device
    keys = ranks.codes * d + torch.arange(d, device=device)
    labels = (scrambled(keys) * 2**10 + keys).sum(-1)
    weights = shares.detach().expand_as(labels)
    squares = weights.square().sum(-1, keepdim=True)
    equal = group_weights(labels, weights, labels)
    alone = ranks.masses.amin(-1) < equal * (1 + 1e-3)
    copied = alone & (equal > weights * (1 + 1e-3)) & (equal < squares.sqrt()) & (weights > 0)
    size = 1 / (weights * equal.where(copied, weights)).sum(-1, keepdim=True)
    own = -1 - torch.arange(n, device=device)
    return _Rows(shares[..., None], size, labels.where(copied, own) if _possibly(copied) else None)


def _standardised(scores: Tensor, shares: Tensor) -> Tensor:
    """The same values, with no gradient for a shift or a scaling of a column."""
    centred = scores - (shares * scores).sum(-2, keepdim=True)
    variance = (shares * centred.square()).sum(-2, keepdim=True).clamp_min(1e-12)
    return centred * (variance.detach() / variance).sqrt()


def _covariance(scores: Tensor, rows: _Rows) -> tuple[Tensor, Tensor, Tensor]:
    """That of the scores, and the diagonal matrices that are added to it.

    The first is the variance within the cells. The second keeps many features from fitting
    few rows exactly.
    """
    between = scores.mT @ (rows.shares * scores)
    within = (1 - between.detach().diagonal(dim1=-2, dim2=-1)).clamp_min(1e-6)
    ridge = (2 * (1 - within).sum(-1, keepdim=True) / (rows.size - 1).clamp_min(1) - 1).relu()
    return between, within.diag_embed(), ridge.expand_as(within).diag_embed()


def _chance_tilt(between: Tensor, window: Tensor, split: int, size: Tensor) -> Tensor:
    """The mean tilt of a window fitted to independent data: that of Wilks's statistic."""
    # The features that count: constant, tied and repeated columns count for less than one.
    a, b = (
        torch.linalg.solve_ex(window[..., part, part], between[..., part, part].detach())[0]
        .diagonal(dim1=-2, dim2=-1)
        .sum(-1)
        .detach()
        for part in (slice(split), slice(split, None))
    )
    free = (size[..., 0] - 1.5).maximum(a + b + 1e-3)
    terms = [x * x.log() for x in (free, free - a, free - b, free - a - b)]
    return (terms[0] - terms[1] - terms[2] + terms[3]) / 2


def _normal_information(scores: Tensor, rows: _Rows, split: int) -> Tensor:
    between, within, ridge = _covariance(scores, rows)
    whole = between + within + ridge
    a, b, both = (
        torch.linalg.cholesky_ex(whole[..., part, part])[0].diagonal(dim1=-2, dim2=-1).log().sum(-1)
        for part in (slice(split), slice(split, None), slice(None))
    )
    return a + b - both - _chance_tilt(between, whole, split, rows.size)


def _squared_sizes(rows: _Rows, features: Tensor, given: Tensor | None) -> Tensor:
    """Of shape (k, *batch, 1, 1)."""
    if given is not None:
        return given[None, ..., None].square()
    scott = rows.size ** (-1 / (features + 4))
    return (scott[..., None] * constants(SIZES, scott)).movedim(-1, 0)[..., None].square()


def _tilted(
    scores: Tensor, rows: _Rows, features: Tensor, split: int, given: Tensor | None
) -> _Windows:
    between, within, ridge = _covariance(scores, rows)
    squares = _squared_sizes(rows, features, given)
    # No window is thinner than half a cell, so none tells ties from their neighbours.
    covariance = squares * (between + within + ridge) + HALF_STEP * within
    chance = _chance_tilt(squares * between, covariance, split, rows.size)
    # With so many features that they need the ridge, distances show only what chance fitted.
    chance = chance.masked_fill(ridge[..., 0, 0] > 0, math.inf)
    return _Windows(scores, covariance, chance, log_prior_share(rows.size, features))


def _upright(points: Tensor, rows: _Rows, features: Tensor, given: Tensor | None) -> _Windows:
    squares = _squared_sizes(rows, features, given)
    identity = torch.eye(points.shape[-1], dtype=points.dtype, device=points.device)
    chance = torch.zeros_like(squares[..., 0, 0])
    return _Windows(points, squares * identity, chance, log_prior_share(rows.size, features))


def _highest(setup: Setup, windows: _Windows, rows: _Rows, split: int) -> Tensor:
    """The highest of the windows' estimates. Only that one is differentiated."""
    dtype, d = setup.data.samples.dtype, windows.points.shape[-1]
    data = replace(setup.data, samples=windows.points.to(dtype), domain=None)
    trils = torch.linalg.cholesky_ex(windows.covariance / setup.kernel.variance(d))[0].to(dtype)

    def estimate(tril: Tensor) -> Tensor:
        joint = replace(setup, data=data).estimate(Bandwidth.unchecked(tril, is_matrix=True))
        return information_at(joint, split, windows.log_prior, rows.groups)

    with torch.no_grad():
        highest, best = (estimate(trils) - windows.chance).max(0, keepdim=True)
    if not may_differentiate(data.samples, data.log_weights):
        return highest[0]
    tril = trils.take_along_dim(best[..., None, None], 0)[0]
    return _with_gradient(highest[0].detach(), estimate(tril))


def _with_gradient(value: Tensor, source: Tensor) -> Tensor:
    return value + (source - source.detach())


def learned_information(setup: Setup, split: int, rule: str | None) -> Tensor:
    """Between the features before `split` and the rest. A `rule` fixes the windows' size."""
    data, ranks = setup.data, rank(setup.data)
    shares = data.shares()
    shares = torch.ones_like(ranks.masses[..., 0]) / data.count if shares is None else shares
    rows = _count_rows(ranks, shares)
    scores = _standardised(ranks.scores, rows.shares)
    levels = ranks.codes.amax(-2)
    given = None
    if rule is not None:
        normal = replace(data, samples=scores.detach(), domain=None)
        given = apply_rule(normal, GAUSSIAN, rule, "scalar").scale[..., :1].detach()

    def count(columns: Tensor) -> Tensor:
        return columns.sum(-1, keepdim=True).to(scores)

    tilted = _highest(setup, _tilted(scores, rows, count(levels > 1), split, given), rows, split)
    best = tilted.maximum(_normal_information(scores, rows, split))

    present = (rows.shares > 0).sum(-2)
    tied = ((levels > 1) & (levels < 0.9 * present)).any(-1)
    if _possibly(tied):
        few = (levels * levels <= present)[..., None, :]
        points = scores.where(~few, CATEGORY_GAP * ranks.codes)
        upright = _highest(
            setup, _upright(points, rows, count(~few[..., 0, :]), given), rows, split
        )
        # Categories lie too far apart to pull on each other, yet a mask or an image of few
        # shades must be able to start moving.
        fixed = rows._replace(shares=rows.shares.detach())
        pull = _normal_information(scores.where(few, scores.detach()), fixed, split)
        best = best.where(~(tied & (upright > best)), _with_gradient(upright, pull))
    return _with_gradient(best.detach().clamp_min(0), best).to(data.samples.dtype)
