"""The modes of an estimate: where to climb from, and which resting places are distinct peaks."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
lazy from scipy import sparse, spatial

from torchparzen._compat import uncompiled
from torchparzen._distribution.categories import coding_of
from torchparzen._distribution.climbing import Places, climb, joined
from torchparzen._distribution.grids import as_numpy
from torchparzen._distribution.landscape import Landscape
from torchparzen._distribution.sampling import draw, own_generator
from torchparzen._distribution.shapes import PART, in_parts
from torchparzen._estimate.estimate import Estimate

POINTED = ("exponential", "linear")
DRAWS = 2048  # starts besides the samples; they miss a basin of 0.5% of the mass once in 30,000
# Lengths are in the deviations of the windows at a point.
START_CELL = 1.0  # the diagonal of cells that hold one start each
NUDGE = 0.02
NEAR = 1e-3
MOST_ROUNDS = 20  # of trying to rise from a resting place
NEIGHBOURS = 6  # of a peak, from which a valley must part it
ON_THE_WAY = (1 / 256, 1 / 32, 1 / 8, 0.3, 0.5, 0.8)  # to a higher peak, where a valley is sought


def _starts(land: Landscape, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draws find the peaks between the samples, and samples the peaks of little mass."""
    # Not folded into the bounds, where a draw would lie on a ridge of the opposite tilt.
    draws = draw(replace(land.estimate, data=replace(land.data, domain=None)), (), DRAWS, generator)
    samples, widths = land.data.samples, land.sample_widths
    rows = land.one_for_each_cell(samples, widths, torch.zeros_like(widths), START_CELL)
    x, widths = torch.cat([samples[rows], draws]), torch.cat([widths[rows], land.widths(draws)])
    rows = land.one_for_each_cell(x, widths, torch.zeros_like(widths), START_CELL * land.fineness)
    return x[rows], widths[rows]


def _nearest(queries: Tensor, points: Tensor, count: int) -> Tensor:
    """Indices (count, m) into the points. A tree on the host gives all ranks in one search."""
    rows = spatial.KDTree(as_numpy(points)).query(as_numpy(queries), range(1, count + 1))[1]
    return torch.tensor(rows.T, device=points.device)


def _cusps(land: Landscape) -> Places:
    """The samples at which a pointed kernel makes a peak, often too small for a climber to see.

    A sample's own window has no slope there, so the way up, if any, is along that of the others.
    """
    x, widths = land.data.samples, land.sample_widths
    heights, slopes = land.height_and_slope(x)
    short = torch.finfo(x.dtype).eps ** 0.25 * widths[:, None]
    aside = land.height(land.moved(x, short * normalize(slopes, dim=1)))
    found = Places(x, heights, widths).take((aside < heights) | (slopes == 0).all(1))
    return found.take((_in_best_categories(land, found.points) == found.points).all(1))


def _in_best_categories(land: Landscape, x: Tensor) -> Tensor:
    """Each categorical feature in turn takes its most probable value, given the others."""
    for k in land.data.categorical if len(x) else ():
        codes = x.new_tensor(coding_of(land.data, k).codes)

        def best(rows: Tensor, k: int = k, codes: Tensor = codes) -> Tensor:
            others = rows[:, None].repeat(1, len(codes), 1)
            others[..., k] = codes
            top, place = land.height(others.flatten(0, 1)).view(len(rows), -1).max(1)
            rises = top > land.height(rows) + land.noise
            return codes[place].where(rises, rows[:, k])

        x = x.select_scatter(in_parts(best, x, PART // (len(codes) * x.shape[1])), 1, k)
    return x


def _settled(land: Landscape, found: Places, generator: torch.Generator) -> Places:
    """Climb again from beside each place until all come back, which none does to a saddle."""
    done = []
    for _ in range(MOST_ROUNDS):
        x = _in_best_categories(land, found.points)
        widths, aside = land.widths(x), torch.empty_like(x).normal_(generator=generator)
        aside = aside * (NUDGE * widths[:, None] / aside.norm(dim=1, keepdim=True))
        again = climb(land, land.moved(x, aside), widths)
        former = _nearest(land.chart(again.points), land.chart(found.points), 1)[0]
        offsets = land.offsets(land.folded(found.points[former]), land.folded(again.points))
        is_near = land.whitened(offsets).norm(dim=1) < NEAR * again.widths
        is_back = is_near | ((again.heights - found.heights[former]).abs() < land.noise)
        is_back &= (_in_best_categories(land, again.points) == again.points).all(1)
        done.append(again.take(is_back))
        if not len((found := again.take(~is_back)).points):
            break
    return joined(*done, found)


def _distinct(land: Landscape, found: Places) -> Places:
    """Without the places from which a higher one, or an equal one, is reached with no valley."""
    found = found._replace(points=land.folded(found.points))
    found = found._replace(heights=land.height(found.points))
    found = found.take(land.one_for_each_cell(found.points, found.widths, found.heights, NEAR))
    found = found.take(found.heights.argsort(descending=True, stable=True))
    if (count := len(found.points)) == 1:
        return found
    x, heights, chart = found.points, found.heights, land.chart(found.points)
    others = _nearest(chart, chart, min(count, NEIGHBOURS + 1)).flatten()
    own = torch.arange(len(others), device=x.device) % count
    high, low = own.minimum(others), own.maximum(others)
    offsets = land.offsets(x[low], x[high])
    linked = ((high != low) & ((offsets * (1 - land.is_free)) == 0).all(1)).nonzero()[:, 0]
    for share in ON_THE_WAY[::-1]:  # most pairs are parted by the first, and looked at no more
        if len(linked):
            between = land.height(x[low[linked]] + share * offsets[linked])
            linked = linked[between >= heights[low[linked]] - land.noise]
    high, low = high[linked], low[linked]
    is_level = (heights[high] - heights[low] <= land.noise).cpu().numpy()
    ends = np.stack([high.cpu().numpy(), low.cpu().numpy()])
    links = sparse.coo_array((np.ones(is_level.sum()), ends[:, is_level]), (count, count))
    plateau = sparse.csgraph.connected_components(links, directed=False)[1]
    firsts = np.unique(plateau, return_index=True)[1]
    kept = np.sort(np.delete(firsts, plateau[ends[1, ~is_level]]))
    return found.take(torch.tensor(kept, device=x.device))


@uncompiled("The number of modes depends on the values.")
def modes(estimate: Estimate) -> Tensor:
    """The local maxima (k, d) of one problem, the highest first."""
    with torch.inference_mode(False), torch.no_grad():
        land = Landscape(estimate)
        generator = own_generator(land.data.samples)
        found = _settled(land, climb(land, *_starts(land, generator)), generator)
        if estimate.kernel.name in POINTED:
            found = joined(_cusps(land), found)
        return _distinct(land, found).points.to(estimate.data.samples.dtype)
