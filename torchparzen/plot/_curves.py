"""The density of one number as a curve over its histogram, or as a curve for each category."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from torchparzen._distribution.categories import coding_of, places_of
from torchparzen._estimate.estimate import Estimate
from torchparzen.plot._marks import PLAIN, as_legend_label, note_outside, shortened
from torchparzen.plot._view import Cloud, commonest, log_density_at, ticks

WIDEST_BIN = 5  # in deviations of the windows in it
FULL_BIN = 16  # rows, from which a bin that is too wide is halved
MOST_CURVES = 10  # as many as Matplotlib has colours
MOST_HISTOGRAMS = 5  # that can be told apart where they overlap
LINE_STYLES = ["-", "--", "-.", ":"]


def _bin_edges(ends: np.ndarray, values: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """Equal bins, halved wherever the curve shows much finer detail than they could."""
    edges = np.linspace(ends[0], ends[1], int(np.clip(3 * len(values) ** (1 / 3), 10, 100)) + 1)
    order = values.argsort()
    values, totals = values[order], np.append(0, np.log(deviations[order]).cumsum())
    while len(edges) < 300:
        starts = np.append(np.searchsorted(values, edges[:-1]), len(values))
        counts = np.diff(starts)
        typical = np.exp(np.diff(totals[starts]) / counts.clip(1))
        coarse = (counts >= FULL_BIN) & (np.diff(edges) > WIDEST_BIN * typical)
        finer = np.union1d(edges, (edges[:-1] + edges[1:])[coarse] / 2)
        if len(finer) == len(edges):
            break
        edges = finer
    return _between_steps(edges, values)


def _between_steps(edges: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """If the values are rounded, edges halfway between their steps, so that no bin is a gap."""
    distinct = np.unique(ordered)
    if not 1 < len(distinct) < len(ordered) / 2:
        return edges
    first, step = distinct[0], np.diff(distinct).min()
    counts = (distinct - first) / step
    if np.abs(counts - counts.round()).max() > 0.05:
        return edges
    halfway = first + step * (np.floor((edges - first) / step) + 0.5)
    return np.union1d(halfway.clip(edges[0], edges[-1]), edges[[0, -1]])


def _abscissas(cloud: Cloud, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where to evaluate a curve, and the edges of its histogram."""
    shown = cloud.within(box)
    edges = _bin_edges(box[:, 0], cloud.points[shown, 0], cloud.deviations[shown, 0])
    return ticks(cloud.windows(0), box[:, 0], 1024, 2**13), edges


def _histogram(
    ax: Axes, values: np.ndarray, shares: np.ndarray, edges: np.ndarray, color: Any
) -> None:
    heights = np.histogram(values, edges, weights=shares)[0] / np.diff(edges)
    ax.stairs(heights, edges, fill=True, color=color, alpha=0.2)


def curve(ax: Axes, estimate: Estimate, color: Any, label: str | None, show_samples: bool) -> None:
    cloud = Cloud.of(estimate)
    box = cloud.extent()
    x, edges = _abscissas(cloud, box)
    (line,) = ax.plot(x, np.exp(log_density_at(estimate, x[:, None])), color=color, label=label)
    if show_samples:
        _histogram(ax, cloud.points[:, 0], cloud.shares, edges, line.get_color())
    ax.set_ylabel("density")
    note_outside(ax, cloud.share_outside(box), "the mass", line.get_color())


def curve_for_each_category(
    ax: Axes, estimate: Estimate, color: Any, label: str | None, show_samples: bool
) -> None:
    """The joint density of a number and a category, so that each area is a probability."""
    data, total = estimate.data, estimate.select([0])
    cloud, coding = Cloud.of(total), coding_of(data, 1)
    box = cloud.extent()
    x, edges = _abscissas(cloud, box)
    # One colour leaves only the lines' styles to tell the curves apart.
    shown = commonest([estimate], 1, MOST_CURVES if color is None else len(LINE_STYLES))
    points = np.stack(np.broadcast_arrays(x, coding.codes[shown, None]), -1)
    heights, places = np.exp(log_density_at(estimate, points)), places_of(data, 1).cpu().numpy()
    prefix = "" if label is None else f"{label}: "
    for k, (place, y) in enumerate(zip(shown, heights, strict=True)):
        name = prefix + as_legend_label(shortened(coding.labels[place]))
        style = {} if color is None else {"color": color, "linestyle": LINE_STYLES[k]}
        (line,) = ax.plot(x, y, label=name, **style)
        if show_samples and len(shown) <= MOST_HISTOGRAMS:
            shares = cloud.shares * (places[cloud.rows] == place)
            _histogram(ax, cloud.points[:, 0], shares, edges, line.get_color())
    if others := len(coding.labels) - len(shown):
        # Their sum could flatten the curves beside it.
        mean = (np.exp(log_density_at(total, x[:, None])) - heights.sum(0)).clip(0) / others
        ax.plot(x, mean, color="black", linewidth=0.7, label=f"{prefix}mean of {others:,} others")
    title = data.columns and shortened(data.columns[1])
    ax.legend(title=title, fontsize="small", title_fontsize="small").get_title().set(**PLAIN)
    ax.set_ylabel("density")
    note_outside(ax, cloud.share_outside(box), "the mass", "0.3")
