"""Mean shift from many points at once, sped up by what each has seen of the curvature."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._distribution.landscape import Landscape

# Lengths are in the deviations of the windows at a point.
LONGEST_STEP = 0.4  # for each feature, so that no step leaps a valley
MERGED = 0.35  # climbers this near each other go on as one
MEMORY = 3  # steps, from which L-BFGS takes the curvature
MOST_STEPS = 500


class Places(NamedTuple):
    points: Tensor  # (k, d)
    heights: Tensor  # (k,)
    widths: Tensor  # (k,), the per-sample factor that prevails there

    def take(self, rows: Tensor) -> Places:
        return Places(*(x[rows] for x in self))


def joined(*parts: Places) -> Places:
    return Places(*map(torch.cat, zip(*parts, strict=True)))


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _proposed(slope: Tensor, rate: Tensor, steps: Tensor, bends: Tensor) -> Tensor:
    """L-BFGS's step, from earlier ones (k, MEMORY, d) and how much the slope fell along them.

    With none it is the slope times the window's variance, which is the step of mean shift.
    """
    products = _dot(steps, bends)
    history = list(
        zip(
            steps.unbind(1), bends.unbind(1), products.where(products > 0, 1).unbind(1), strict=True
        )
    )
    parts = []
    for step, bend, product in history:
        parts.append(_dot(step, slope) / product)
        slope = slope - parts[-1] * bend
    slope = slope * rate
    for (step, bend, product), part in zip(history[::-1], parts[::-1], strict=True):
        slope = slope + step * (part - _dot(bend, slope) / product)
    return slope


def climb(land: Landscape, x: Tensor, widths: Tensor) -> Places:
    """Where climbers from the points `x` come to rest. Those that meet go on as one."""
    (height, slope), width = land.height_and_slope(x), widths[:, None]
    longest, shortest = (
        LONGEST_STEP * land.fineness * land.root_d,
        torch.finfo(x.dtype).eps ** 0.5 / 4,
    )
    rate, radius = width.square(), longest * width
    steps = bends = x.new_zeros(len(x), MEMORY, x.shape[1])
    rested, merged = [], MERGED * land.fineness
    for _ in range(MOST_STEPS):
        step = _proposed(slope, rate, steps, bends)
        length = step.norm(dim=1, keepdim=True)
        step, length = step * (radius / length).clamp_max(1), length.minimum(radius)
        goes_on = (length > shortest * width)[:, 0] & height.isfinite()
        rows = land.one_for_each_cell(x, width[:, 0], height, merged)
        rested.append(Places(x, height, width[:, 0]).take(rows[~goes_on[rows]]))
        state = (x, height, slope, width, rate, radius, steps, bends, step, length)
        rows = rows[goes_on[rows]]
        x, height, slope, width, rate, radius, steps, bends, step, length = (y[rows] for y in state)
        if not len(x):
            break
        trial = land.moved(x, step)
        new_height, new_slope = land.height_and_slope(trial)
        bend = slope - new_slope
        is_concave = (_dot(step, bend) > 0) & new_height.isfinite()[:, None]
        rate = torch.where(is_concave, _dot(step, bend) / _dot(bend, bend), 4 * rate)
        rate = rate.minimum(width.square() / shortest**2)
        steps, bends = (
            torch.cat([new[:, None], old[:, :-1]], 1).where(is_concave[..., None], 0)
            for new, old in ((step, steps), (bend, bends))
        )
        # Near the top, heights are too alike to compare, and the slope decides.
        is_flatter = _dot(new_slope, new_slope) < _dot(slope, slope)
        rises = (new_height - height)[:, None] > land.noise * (1 - 2 * is_flatter.to(x))
        rises |= (
            is_flatter.logical_not() & (_dot(step, new_slope) > 0) & (new_height > height)[:, None]
        )
        radius = torch.where(rises, (2 * radius).minimum(longest * width), length / 4)
        x, slope = trial.where(rises, x), new_slope.where(rises, slope)
        height = new_height.where(rises[:, 0], height)
    found = joined(*rested, Places(x, height, width[:, 0]))
    found = found.take(found.heights.isfinite())
    return found.take(land.one_for_each_cell(found.points, found.widths, found.heights, merged))
