"""Mutual information on normal scores, with a learned window.

A window that is too wide or too narrow makes the estimate low, so several are tried and the
highest estimate is kept. There is no search that branches on values, so this also compiles.

- *Tilted* windows have the shape of the scores' covariance. The widest is infinite: its
  estimate is the information of a normal with that covariance.
- *Upright* windows serve tied values, on which a tilted window would count its own tilt on
  top of the information in the ties. A column of few values is taken as categories.

Only continuous features have scores. Categorical ones keep their codes and their own kernel, and
each window is tried with a few smoothings of them.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._bandwidth.rules import length_at_share, require_rule
from torchparzen._bandwidth.value import Bandwidth
from torchparzen._compat import may_differentiate, readable
from torchparzen._engine import detached
from torchparzen._estimate.categories import category_counts, in_feature_order
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.groups import group_weights
from torchparzen._estimate.selection import apply_rule
from torchparzen._estimate.weights import Weights
from torchparzen._information.ranks import Ranks, rank
from torchparzen._information.ratio import information_at, log_prior_share, scrambled
from torchparzen._kernels import GAUSSIAN
from torchparzen._process import interruptibly, search_sorted
from torchparzen._tensors import constants

SIZES = (2.0, 1.0, 1 / 2, 1 / 4, 1 / 8, 1 / 16)  # in multiples of Scott's rule
SPREADS = (1e-4, 0.3, 0.05, 0.6)  # shares of a sample's weight that go evenly to all categories
CATEGORY_GAP = 3.0  # in scores, between neighbouring categories
MOST_SEEN = 0.8  # the share of the information that plain values must show to give the gradient
MANY_ROWS = 2**12  # from which a lattice may take less time than all pairs
HALF_STEP = 3.0  # times the variance within a cell, this is the square of half its width


class _Rows(NamedTuple):
    """How the rows count."""

    shares: Tensor  # (*batch, n, 1)
    size: Tensor  # (*batch, 1), the effective number of rows that are not copies
    originals: Tensor | None  # (*batch, n), each row's first copy; None if there are no copies

    def count_distinct(self) -> Tensor:
        """Of the rows that have weight, as (*batch, 1, 1)."""
        counted = self.shares > 0
        if self.originals is not None:
            places = torch.arange(counted.shape[-2], device=counted.device)
            counted = counted & (self.originals == places)[..., None]
        return counted.sum(-2, keepdim=True)


class _Windows(NamedTuple):
    """Windows to try, along a first axis, and the points that they are for."""

    points: Tensor  # (*batch, n, d)
    covariance: Tensor  # (k, *batch, d, d)
    chance: Tensor  # (k, *batch), what each window's tilt would be for independent data
    log_prior: Tensor  # (*batch, 1)


def _possibly(condition: Tensor) -> bool:
    return not readable(condition) or bool(condition.any())


def _count_rows(ranks: Ranks, shares: Tensor, continuous: list[int]) -> _Rows:
    """Copies of a row would vouch for each other, so they are left out together.

    Equal rows are copies if they are few, and alone in a cell of a continuous feature. Otherwise
    they are draws of a discrete variable.
    """
    (n, d), device = ranks.codes.shape[-2:], shares.device
    keys = ranks.codes * d + torch.arange(d, device=device)
    labels = (scrambled(keys) * 2**10 + keys).sum(-1)
    weights = detached(shares).expand_as(labels)
    squares = weights.square().sum(-1, keepdim=True)
    equal = group_weights(labels, weights, labels)
    alone = (ranks.masses[..., continuous] < equal[..., None] * (1 + 1e-3)).any(-1)
    copied = alone & (equal > weights * (1 + 1e-3)) & (equal < squares.sqrt()) & (weights > 0)
    size = 1 / (weights * equal.where(copied, weights)).sum(-1, keepdim=True)
    if not _possibly(copied):
        return _Rows(shares[..., None], size, None)
    labels = labels.where(copied, -1 - torch.arange(n, device=device)).contiguous()
    ordered, order = interruptibly(torch.sort, labels, stable=True)
    return _Rows(shares[..., None], size, order.gather(-1, search_sorted(ordered, labels)))


def _with_copies_merged(data: Data, rows: _Rows) -> Data:
    """The first copy of a row takes the weight of all, so leaving it out leaves them all out.

    Leaving out groups would do the same, but no lattice serves that, so it takes quadratic time.
    """
    if (originals := rows.originals) is None:
        return data
    shares, points = rows.shares[..., 0].expand_as(originals), data.samples
    shares = shares.where(shares > 0, 1)  # a row of no weight is no copy, and keeps its zero
    totals = torch.zeros_like(shares).scatter_add(-1, originals, shares)
    parts = shares / totals.gather(-1, originals)
    # The merged row moves with the mean of its copies, so each gets its part of the gradient.
    moves = detached(parts).to(points)[..., None] * (points - detached(points))
    points = detached(points).scatter_add(-2, originals[..., None].expand_as(points), moves)
    gains = (-parts.log()).to(points).masked_fill(totals == 0, -math.inf)
    weights = Weights.from_logs(gains) if data.weights is None else data.weights.times(gains)
    return replace(data, samples=points, weights=weights)


def _standardised(columns: Tensor, shares: Tensor, variance: Tensor) -> Tensor:
    """With mean zero and this variance, so that a shift or a scaling has no gradient."""
    centred = columns - (shares * columns).sum(-2, keepdim=True)
    size = detached((shares * centred.abs()).sum(-2, keepdim=True))
    unit = centred / size.where(size > 0, 1)  # whose squares neither overflow nor vanish
    own = (shares * unit.square()).sum(-2, keepdim=True).where(size > 0, 1)
    return unit * own.rsqrt() * variance.sqrt()


def _covariance(scores: Tensor, rows: _Rows) -> tuple[Tensor, Tensor, Tensor]:
    """That of the scores, and the diagonal matrices that are added to it.

    The first is the variance within the cells. The second keeps many features from fitting
    few rows exactly.
    """
    between = scores.mT @ (rows.shares * scores)
    within = (1 - detached(between).diagonal(dim1=-2, dim2=-1)).clamp_min(1e-6)
    ridge = (2 * (1 - within).sum(-1, keepdim=True) / (rows.size - 1).clamp_min(1) - 1).relu()
    return between, within.diag_embed(), ridge.expand_as(within).diag_embed()


def _chance_tilt(between: Tensor, window: Tensor, split: int, size: Tensor) -> Tensor:
    """The mean tilt of a window fitted to independent data: that of Wilks's statistic."""
    # The features that count: constant, tied and repeated columns count for less than one.
    a, b = (
        detached(torch.linalg.solve_ex(window[..., part, part], between[..., part, part])[0])
        .diagonal(dim1=-2, dim2=-1)
        .sum(-1)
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


def _size_by_rule(data: Data, scores: Tensor, varying: Tensor, rule: str) -> Tensor | None:
    """One length (*batch, 1) for the scores, if there are any."""
    require_rule(rule, None)
    if not data.continuous:
        return None
    # If every column is constant the size makes no difference, but a rule needs some spread.
    ramp = torch.linspace(-1, 1, data.count, dtype=scores.dtype, device=scores.device)[:, None]
    points = scores.detach().where(varying.any(-1, keepdim=True), ramp)
    normal = replace(data.select(data.continuous), samples=points, domain=None)
    return detached(apply_rule(normal, GAUSSIAN, rule, "scalar").scale[..., :1])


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
    chance = chance.masked_fill((ridge > 0).flatten(-2).any(-1), math.inf)
    return _Windows(scores, covariance, chance, log_prior_share(rows.size, features))


def _upright(points: Tensor, rows: _Rows, features: Tensor, given: Tensor | None) -> _Windows:
    squares = _squared_sizes(rows, features, given)
    identity = torch.eye(points.shape[-1], dtype=points.dtype, device=points.device)
    chance = torch.zeros_like(squares[..., 0, 0])
    return _Windows(points, squares * identity, chance, log_prior_share(rows.size, features))


def _category_lengths(data: Data, like: Tensor) -> Tensor:
    """Those to try, as (k, f). Beside continuous features, whose windows are many, they are few."""
    spreads = constants(SPREADS[:2] if data.continuous else SPREADS, like)[:, None]
    counts = constants([float(count) for count in category_counts(data)], like)
    return length_at_share(counts, spreads)


def _with_categories(data: Data, windows: _Windows, variance: float) -> _Windows:
    """Each window with each smoothing. `variance` is the kernel's."""
    points, covariance, chance, log_prior = windows
    if not data.continuous:  # the windows are all alike
        covariance, chance = covariance[:1], chance[:1]
    squares = _category_lengths(data, covariance).square() * variance
    (k, f), d, pad = squares.shape, points.shape[-1], torch.nn.functional.pad
    coded = pad(squares, (d, 0)).diag_embed().view(k, *[1] * (covariance.ndim - 2), d + f, d + f)
    order = in_feature_order(data)
    covariance = (pad(covariance, (0, f, 0, f)) + coded).flatten(0, 1)[..., order, :][..., order]
    codes = detached(data.samples)[..., data.categorical].to(points).expand(*points.shape[:-1], f)
    return _Windows(
        torch.cat([points, codes], -1)[..., order], covariance, torch.cat([chance] * k), log_prior
    )


def _estimates(
    setup: Setup, windows: _Windows, rows: _Rows, split: int, chosen: Tensor | None = None
) -> Tensor:
    """Of shape (k, *batch), for all the windows or for one `chosen` for each problem."""
    variance = setup.kernel.variance(len(setup.data.continuous) or 1)
    if setup.data.categorical:
        windows = _with_categories(setup.data, windows, variance)
    covariance, chance = windows.covariance, windows.chance
    if chosen is not None:
        covariance = covariance.take_along_dim(chosen[..., None, None], 0)
        chance = chance.take_along_dim(chosen, 0)
    dtype = setup.data.samples.dtype
    data = replace(setup.data, samples=windows.points.to(dtype), domain=None)
    data = _with_copies_merged(data, rows)
    trils = torch.linalg.cholesky_ex(covariance / variance)[0].to(dtype)

    def information(tril: Tensor) -> Tensor:
        joint = replace(setup, data=data).estimate(Bandwidth.unchecked(tril, is_matrix=True))
        return information_at(joint, split, windows.log_prior)

    if data.categorical and data.count >= MANY_ROWS and readable(trils):
        # With codes, the engine has a lattice only for a problem that comes alone.
        return torch.stack([information(tril) for tril in trils]) - chance
    return information(trils) - chance


def _steadiest(
    estimate: Callable[[Tensor], Tensor], value: Tensor, values: Tensor, scores: Tensor
) -> Tensor:
    """The estimate to differentiate: on the `values`, if that sees most of the scores' `value`.

    Any monotone map would do in theory. But ranks magnify the noise in an image's flat
    background and hide its edges, while plain values lose the detail of a skewed column.
    """
    plain = estimate(values)
    skewed = plain < MOST_SEEN * value
    return plain.where(~skewed, estimate(scores)) if _possibly(skewed) else plain


def learned_information(setup: Setup, split: int, rule: str | None) -> Tensor:
    """Between the features before `split` and the rest. A `rule` fixes the windows' size."""
    data, ranks = setup.data, rank(setup.data)
    shares = data.shares()
    shares = torch.ones_like(ranks.masses[..., 0]) / data.count if shares is None else shares
    numbers = data.continuous
    rows, ranks = _count_rows(ranks, shares, numbers), Ranks._make(x[..., numbers] for x in ranks)
    first = sum(k < split for k in numbers)  # the continuous features before the split
    levels, present = ranks.codes.amax(-2, keepdim=True), rows.count_distinct()
    varying, few = levels > 1, levels * levels <= present
    variance = detached((rows.shares * ranks.scores.square()).sum(-2, keepdim=True))
    scores = _standardised(ranks.scores, rows.shares, variance)
    given = None if rule is None else _size_by_rule(data, scores, varying, rule)

    def tilted(points: Tensor, chosen: Tensor | None = None) -> Tensor:
        windows = _tilted(points, rows, varying.sum(-1).to(points), first, given)
        return _estimates(setup, windows, rows, split, chosen)

    def upright(points: Tensor, chosen: Tensor | None = None) -> Tensor:
        points = points.where(~few, CATEGORY_GAP * ranks.codes.to(points))
        windows = _upright(points, rows, (~few).sum(-1).to(points), given)
        return _estimates(setup, windows, rows, split, chosen)

    def widest(points: Tensor, chosen: Tensor | None = None) -> Tensor:
        return _normal_information(points, rows, first)[None]

    tied = (varying & (10 * levels < 9 * present)).any(-1)[..., 0]
    kinds = [widest, tilted, upright] if _possibly(tied) else [widest, tilted]
    with torch.no_grad():
        highest = [kind(scores).max(0, keepdim=True) for kind in kinds]
        found = [x.values for x in highest]
        found[2:] = [x.where(tied, -math.inf) for x in found[2:]]
        value, winner = torch.cat(found).max(0)
    value = detached(value)  # export's decompositions drop `no_grad` too
    result = value.clamp_min(0)
    if not may_differentiate(data.samples, data.log_weights):
        return result.to(data.samples.dtype)

    plain = data.unwrapped()[..., numbers].to(scores).where(varying & (rows.shares > 0), 0)
    values = _standardised(plain, rows.shares, variance)
    source = torch.zeros_like(value)
    for number, (kind, best) in enumerate(zip(kinds, highest, strict=True)):
        if _possibly(winner == number):
            estimate = partial(kind, chosen=best.indices)
            source = source + _steadiest(estimate, value, values, scores)[0].where(
                winner == number, 0
            )
    if len(kinds) == 3:
        # Categories lie too far apart to pull on each other, yet a mask or an image of few
        # shades must be able to start moving.
        fixed = rows._replace(shares=detached(rows.shares))
        pull = _normal_information(values.where(few, detached(values)), fixed, first)
        source = source + pull.where(winner == 2, 0)
    return (result + (source - detached(source))).to(data.samples.dtype)
