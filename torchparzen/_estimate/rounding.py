"""How one column was rounded, for the rules and the fit alike.

Other processes' values are reached only through `Shards`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._estimate.shards import Shards
from torchparzen._process import interruptibly, search_sorted

FEW_ROWS = 10
CLEAR_OCTAVES = 7  # between the gaps that are float noise and the gaps between values
WIDEST_NOISE = 3e-5  # of the column's spread, as when small differences of large numbers are taken


class Column(NamedTuple):
    spread: float  # the standard deviation of the bulk, unmoved by outliers
    step: float  # the rounding step; zero if no two values tie
    cell: float  # the resolution at which values can tie by rounding
    on_grid: bool


def _count(shards: Shards, values: Tensor) -> int:
    return int(shards.total(values.sum()))


def _gaps(ordered: Tensor, shards: Shards) -> tuple[Tensor, Tensor]:
    """From each value to the next different one, downward and upward."""
    below = above = torch.full_like(ordered, math.inf)
    ends = ordered.new_tensor([-math.inf, math.inf])
    for shard in shards.each(ordered):
        padded = torch.cat([ends[:1], shard, ends[1:]])
        below = below.minimum(ordered - padded[search_sorted(shard, ordered)])
        above = above.minimum(padded[search_sorted(shard, ordered, right=True) + 1] - ordered)
    return below, above


def _earlier_ties(ordered: Tensor, shards: Shards) -> Tensor:
    """For each value, how many equal ones come before it."""
    first = search_sorted(ordered, ordered)
    earlier = torch.arange(len(ordered), device=ordered.device) - first
    for rank, shard in enumerate(shards.each(ordered)):
        if rank < shards.rank:
            earlier += search_sorted(shard, ordered, right=True)
            earlier -= search_sorted(shard, ordered)
    return earlier


def _noise_limit(gaps: Tensor, widest: float, shards: Shards) -> float:
    """The largest size, up to `widest`, that has gaps just below it and none for far above."""
    octaves = (gaps.log2() - math.log2(widest)).ceil().clamp(-64, CLEAR_OCTAVES + 1).long() + 64
    counts = shards.total(octaves.bincount(minlength=66 + CLEAR_OCTAVES)).tolist()
    for octave in range(64, -1, -1):
        if counts[octave] and not any(counts[octave + 1 : octave + 1 + CLEAR_OCTAVES]):
            return widest * 2.0 ** (octave - 64)
    return 0.0


def without_noise(values: Tensor, shards: Shards) -> Tensor:
    """Give values that differ only by float noise the least of them."""
    ordered, order = interruptibly(torch.sort, values)
    low, high = shards.quantiles(ordered, [0.02, 0.98], True)
    last_digits = 16 * torch.finfo(values.dtype).eps * max(abs(low), abs(high))
    widest = max(last_digits, WIDEST_NOISE * (high - low) / 4)
    gaps = ordered.diff() if shards.size == 1 else _gaps(ordered, shards)[0]
    if not widest or not (limit := _noise_limit(gaps[gaps > 0], widest, shards)):
        return values

    is_least, least = _gaps(ordered, shards)[0] > limit, torch.full_like(ordered, -math.inf)
    for shard in shards.each(ordered[is_least]):
        padded = torch.cat([shard.new_full((1,), -math.inf), shard])
        least = least.maximum(padded[search_sorted(shard, ordered, right=True)])
    width = float(shards.largest(ordered - least))
    if width > last_digits:
        # Tight clusters of real values look alike, but are few, or hold few exact ties.
        is_first = _earlier_ties(ordered, shards) == 0
        levels, variants, ties = (
            _count(shards, x) for x in (is_first & is_least, is_first & ~is_least, ~is_first)
        )
        if width > 2 * widest or levels < 8 or ties < variants:
            return values
    return torch.empty_like(values).scatter_(0, order, least)


def _narrowed(cells: int, tied: int, untied_within: Callable[[int], int]) -> tuple[int, int]:
    """A window of so many cells each way, cut down to the clusters in it, and its untied pairs.

    The empty cells between clusters would make ties look far more common than they are.
    """
    windows = [cells >> halvings for halvings in range(cells.bit_length())]
    counts = [untied_within(window) for window in windows]
    for place in range(len(windows) - 1, 0, -1):
        is_alone = counts[place] >= 0.9 * counts[max(place - 3, 0)]
        if is_alone and (2 * counts[place] > tied or counts[place] >= 0.9 * counts[0]):
            return windows[place], counts[place]
    return cells, counts[0]


def describe_column(values: Tensor, deviation: float, shards: Shards) -> Column:
    """Of values that are free of float noise."""
    ordered = interruptibly(torch.sort, values).values
    n = shards.count(len(ordered), ordered.device)[1]
    low, lower, upper, high = shards.quantiles(ordered, [0.1, 0.25, 0.75, 0.9], True)
    # Among a few rows, the outer quantiles may be the outliers themselves.
    spread = (high - low) / 2.563 if n >= FEW_ROWS else (upper - lower) / 1.349

    def pairs_within(radius: float) -> int:
        ends = shards.ranks(ordered, ordered + radius, right=True)
        return _count(shards, ends - shards.ranks(ordered, ordered - radius)) - n

    if (shards.size == 1 and bool((ordered.diff() > 0).all())) or (tied := pairs_within(0)) == 0:
        return Column(spread or deviation, 0.0, 0.0, False)
    gaps = torch.minimum(*_gaps(ordered, shards))
    smallest, typical = shards.quantiles(gaps, [0, 0.5])
    # The smallest gap misleads when most values are coarser, so the step is read from the
    # share of ties among the pairs within about one bandwidth.
    window = 2 * min(deviation, (upper - lower) / 1.349 or spread or deviation) * n**-0.2
    cells, untied = _narrowed(
        max(1, int(window / typical)), tied, lambda x: pairs_within((x + 0.5) * typical) - tied
    )
    # A grid as coarse as the window shows its step; its ties tell only of the density's shape.
    step = typical * (1 if cells == 1 else max(1, (2 * cells + 1) * tied / (tied + untied)))
    on_grid = 3 * _count(shards, (gaps - typical).abs() < 0.05 * typical) > n
    return Column(max(spread, step), step, typical if on_grid else smallest, on_grid)


def spread_over_cells(rows: Tensor, steps: list[float], shards: Shards) -> Tensor:
    """Move each value of rows (n, d) to a fixed place in its rounding cell.

    The place is a multiple of an irrational number, by the value's rank. So ties fill their
    cell evenly, the columns are unrelated, and neither units nor sharding matter.
    """
    moved, primes = rows.clone(), [2]
    for column, step in zip(moved.T, steps, strict=True):
        if step:
            ordered, order = interruptibly(torch.sort, column, stable=True)
            ranks = shards.ranks(ordered, ordered) + _earlier_ties(ordered, shards)
            places = ((ranks + 1).cpu().double() * math.sqrt(primes[-1])).frac()
            column[order] += (step * (places - 0.5)).to(rows)
            prime = primes[-1] + 1
            while any(prime % earlier == 0 for earlier in primes):
                prime += 1
            primes.append(prime)
    return moved
