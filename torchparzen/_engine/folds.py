"""Bounds inside a pair's term, for the two kernels that are products over the features.

Along a bounded feature a sample has *images*, its copies beyond the bounds. The pair's term is
the product over the features of the kernel summed over that feature's images, so its cost is
linear in the number of features.

Along one feature, the images lie in four runs, each spaced by the feature's period: moved copies
on either side of the other point, and mirrored copies below and above the bounds. A run that does
not exist starts very far away. Numba and Triton compile `run_starts`, `sum_gaussians` and
`count_in_box`, so those may use only arithmetic and the four functions before them.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchparzen._engine.problem import Pairs, skipped_share

FLAT_FROM = 1.25  # a Gaussian this many periods wide folds to a constant, to within 1e-13


class Limits(NamedTuple):
    """One feature's row of `Pairs.limits`. Distances are measured from `low` and `high`."""

    low: float
    high: float
    below: float  # what to add to the distance to the first image below the bounds,
    above: float  # to the first above them,
    around: float  # and to the first moved copy that lies across them
    period: float
    steepest: float  # one over the width from which a Gaussian is flat

    @classmethod
    def of(cls, low: float, high: float, periodic: bool, dtype: torch.dtype) -> Limits:
        """What the dtype cannot hold of a bound is kept in what is added."""
        far = torch.finfo(dtype).max / 16
        near_low, near_high = (_rounded(x, dtype) if abs(x) < far else 0.0 for x in (low, high))
        under, over, length = near_low - low, high - near_high, high - low
        period = length if periodic else 2 * length
        return cls(
            near_low,
            near_high,
            far if periodic else min(2 * under, far),
            far if periodic else min(2 * over, far),
            min(under + over + (0.0 if periodic else length), far),
            min(period, far),
            1 / (FLAT_FROM * period),
        )


def _rounded(x: float, dtype: torch.dtype) -> float:
    """Plain arithmetic, which `torch.compile` can follow."""
    split = x * (2**29 + 1)
    return x if dtype == torch.float64 else split - (split - x)


LIMITS = len(Limits._fields)
BELOW, PERIOD, STEEPEST = map(Limits._fields.index, ("below", "period", "steepest"))


def choose(condition: Tensor, if_true: Any, if_false: Any) -> Tensor:
    return torch.where(condition, if_true, if_false)


def lesser(x: Tensor, y: Any) -> Tensor:
    return x.minimum(y) if isinstance(y, Tensor) else x.clamp_max(y)


def power_of_two(x: Tensor) -> Tensor:
    return x.exp2()


def floor(x: Tensor) -> Tensor:
    return x.floor()


def run_starts(
    own: Any, other: Any, low: Any, high: Any, below: Any, above: Any, around: Any
) -> tuple[Any, Any, Any, Any]:
    """The distance to each run's first image. The first and third rise with the own point.

    Each is a sum of distances to the bounds, so nothing cancels, and swapping the two points
    gives the same bits.
    """
    # Zero stands in for a missing bound, and a huge point beyond it must not make a start negative.
    gap, own_low, other_low = own - other, -lesser(low - own, 0.0), -lesser(low - other, 0.0)
    own_high, other_high = -lesser(own - high, 0.0), -lesser(other - high, 0.0)
    rising = choose(gap < 0.0, (own_low + other_high) + around, gap)
    falling = choose(gap < 0.0, -gap, (other_low + own_high) + around)
    return rising, falling, (own_low + other_low) + below, (own_high + other_high) + above


def sum_gaussians(
    starts: Any, period: Any, scale: Any, rings: Any, moments: Any
) -> tuple[Any, Any, Any, Any]:
    """For `rings` images of each run, at offsets u in standard deviations: the least u², and the
    sums of the Gaussian over its value there, times 1, u and u²."""
    a, b, c, e = starts[0] * scale, starts[1] * scale, starts[2] * scale, starts[3] * scale
    nearest = lesser(lesser(a, b), lesser(c, e))
    least = lesser(nearest, 1e18)
    top, cap = least * least, least * 2.0 + 64.0  # an image at the cap has no weight
    step = lesser(scale * period, cap)
    total, first, second = least * 0.0, least * 0.0, least * 0.0
    for _ in range(rings):
        a, b, c, e = lesser(a, cap), lesser(b, cap), lesser(c, cap), lesser(e, cap)
        of_a = power_of_two((least - a) * (least + a) * 0.7213475204444817)  # log2(e) / 2
        of_b = power_of_two((least - b) * (least + b) * 0.7213475204444817)
        of_c = power_of_two((least - c) * (least + c) * 0.7213475204444817)
        of_e = power_of_two((least - e) * (least + e) * 0.7213475204444817)
        total = total + ((of_a + of_b) + (of_c + of_e))
        if moments:
            of_a, of_b, of_c, of_e = of_a * a, of_b * b, of_c * c, of_e * e
            first = first + ((of_a - of_b) + (of_c - of_e))
            second = second + ((of_a * a + of_b * b) + (of_c * c + of_e * e))
        a, b, c, e = a + step, b + step, c + step, e + step
    # A pair too far apart to square has no weight, and must still have a logarithm.
    is_near = nearest < 1e18
    return choose(is_near, top, nearest * nearest), choose(is_near, total, 1.0), first, second


def count_in_box(starts: Any, period: Any, half: Any) -> Any:
    """How many images lie within `half` of the own point."""
    a, b, c, e = half - starts[0], half - starts[1], half - starts[2], half - starts[3]
    a = choose(a < 0.0, 0.0, floor(a / period) + 1.0)
    b = choose(b < 0.0, 0.0, floor(b / period) + 1.0)
    c = choose(c < 0.0, 0.0, floor(c / period) + 1.0)
    e = choose(e < 0.0, 0.0, floor(e / period) + 1.0)
    return (a + b) + (c + e)


def _reach(dtype: torch.dtype, d: int) -> float:
    """The standard deviations past a pair's nearest image at which others no longer matter."""
    return math.sqrt(2 * (math.log(4 * d / skipped_share(dtype)) + 2))


def most_rings(dtype: torch.dtype, d: int) -> int:
    return math.ceil(FLAT_FROM * _reach(dtype, d))


def rings_needed(pairs: Pairs) -> Tensor:
    """How many images of each run a Gaussian needs, as int64 (..., d). It is 0 for no bounds."""
    assert pairs.limits is not None
    width, limits = pairs.width.detach(), pairs.limits
    if pairs.stretch is not None:
        width = width * pairs.stretch.detach().amax(-1, keepdim=True)
    d, far = width.shape[-1], torch.finfo(width.dtype).max / 32
    periods = (width / limits[..., PERIOD]).nan_to_num(0).clamp(0, FLAT_FROM)
    rings = (periods * _reach(width.dtype, d)).ceil().long().clamp_min(1)
    return rings * (limits[..., BELOW : PERIOD + 1].amin(-1) < far)


def with_flat_excess(pairs: Pairs) -> Pairs:
    """Sweeps take a flat Gaussian as only just flat. The rest of its height goes into its weight.

    That is a constant: from there on the height is proportional to the width, as sweeps find.
    """
    assert pairs.limits is not None
    excess = (pairs.width.detach() * pairs.limits[..., STEEPEST])[..., None, :]
    if pairs.stretch is not None:
        excess = excess * pairs.stretch.detach()[..., None]
    logs = excess.clamp_min(1).log().sum(-1)
    if pairs.log_weights is None:
        return pairs._replace(log_weights=logs.expand(*logs.shape[:-1], pairs.samples.shape[-2]))
    return pairs._replace(log_weights=pairs.log_weights + logs)
