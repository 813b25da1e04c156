"""Normal scores: each column mapped by its ranks to a standard normal.

The rows that share a value of a column form a *cell*. It takes up a stretch of the normal
as heavy as those rows, and their score is the mean of that stretch.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchparzen._engine import detached
from torchparzen._estimate.data import Data
from torchparzen._process import interruptibly, search_sorted
from torchparzen._tensors import widest_float

SLOPE_REACH = 0.3  # in scores, how far to each side of a cell the map's slope is measured
LARGEST_SCORE = 6.0
TIED = {torch.float32: 2.0**-21, torch.float64: 2.0**-44}  # relative gaps that are float noise


class Ranks(NamedTuple):
    """Each of shape (*batch, n, d)."""

    scores: Tensor  # in the widest dtype
    codes: Tensor  # the number of cells, of those that have weight, up to the row's own
    masses: Tensor  # the share of the weight in the row's cell


def _runs(joined: Tensor) -> tuple[Tensor, Tensor]:
    """The first and last place of each value's run, from which values join the one before."""
    n = joined.shape[-1] + 1
    places = torch.arange(n, device=joined.device)
    first = places.where(~functional.pad(joined, (1, 0)), 0).cummax(-1).values
    last = places.where(~functional.pad(joined, (0, 1)), n).flip(-1).cummin(-1).values.flip(-1)
    return first, last


def _cells(ordered: Tensor, noise: float) -> tuple[Tensor, Tensor]:
    """The first and last place of each sorted value's cell."""
    gaps, slack = ordered.diff(), noise * ordered.abs()
    close = gaps <= slack[..., 1:]
    first, last = _runs(close)
    # A long chain of close values is a real spread on a large offset.
    short = ordered.gather(-1, last) - ordered.gather(-1, first) <= 2 * slack
    return _runs((gaps == 0) | (close & short[..., 1:]))


def _quantile(share: Tensor) -> Tensor:
    return torch.special.ndtri(share.clamp(0, 1)).clamp(-LARGEST_SCORE, LARGEST_SCORE)


def _slopes(ordered: Tensor, scores: Tensor, through: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The rise of the scores over that of the values, about cells that span `low` to `high`.

    `through` is the weight up to and including each value.
    """
    ends = [
        search_sorted(through, torch.special.ndtr(reach.clamp(-5, 5)))
        for reach in (low - SLOPE_REACH, high + SLOPE_REACH)
    ]
    left, right = (end.clamp_max(ordered.shape[-1] - 1) for end in ends)
    run = ordered.gather(-1, right) - ordered.gather(-1, left)
    return ((scores.gather(-1, right) - scores.gather(-1, left)) / run).where(run > 0, 0)


def rank(data: Data) -> Ranks:
    """The scores depend on the order of the values alone.

    Ranks have no gradient, so the scores take that of a smoothed copy of the map, held fixed.
    Mutual information does not change with the map, so this leaves out nothing that it needs.
    """
    wide, shares = widest_float(data.samples.device), data.shares()
    values = data.unwrapped().to(wide).mT
    values = values.expand(*data.batch_shape, *values.shape[-2:])
    ordered, order = interruptibly(torch.sort, detached(values).contiguous())
    if shares is None:
        weights = torch.ones_like(ordered) / ordered.shape[-1]
    else:
        weights = detached(shares)[..., None, :].expand_as(ordered).gather(-1, order)
    first, last = _cells(ordered, TIED[data.samples.dtype])
    through = weights.cumsum(-1)
    below, above = functional.pad(through, (1, 0)).gather(-1, first), through.gather(-1, last)

    low, high, masses = _quantile(below), _quantile(above), above - below
    means = ((-low * low / 2).exp() - (-high * high / 2).exp()) / math.sqrt(2 * math.pi) / masses
    scores = means.where(masses > torch.finfo(wide).eps ** 0.5, (low + high) / 2)
    opens = (first == torch.arange(first.shape[-1], device=first.device)) & (masses > 0)
    codes = opens.cumsum(-1)
    varies = codes[..., -1:] > 1
    scores = scores.where(varies, 0)
    slopes = _slopes(ordered, scores, through, low, high).where(varies, 0)

    place = interruptibly(torch.argsort, order)
    scores, slopes, codes, masses = (x.gather(-1, place) for x in (scores, slopes, codes, masses))
    return Ranks((scores + slopes * (values - detached(values))).mT, codes.mT, masses.mT)
