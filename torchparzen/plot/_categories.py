"""The probabilities of one categorical feature as bars, and of two as a table of colours."""

from typing import Any

import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes

from torchparzen._distribution.categories import coding_of, observed_shares, smoothed
from torchparzen._distribution.grids import as_numpy
from torchparzen._estimate.estimate import Estimate
from torchparzen.plot._marks import MOST_TICKS, note_outside, place_categories
from torchparzen.plot._view import commonest, log_density_at

BAR = "torchparzen-bar"
GROUP_WIDTH = 0.8  # of all the bars of one category
MOST_NUMBERED = 8  # rows or columns of a table whose cells show their numbers


def _side_by_side(ax: Axes) -> None:
    """Share each category's room among its bars, with those of earlier plots."""
    sets = [bars for bars in ax.containers if len(bars) and bars[0].get_gid() == BAR]
    width = GROUP_WIDTH / len(sets)
    for slot, bars in enumerate(sets):
        for bar in bars:
            left = round(bar.get_center()[0]) - GROUP_WIDTH / 2
            bar.set(x=left + slot * width, width=width)


def bars(ax: Axes, estimate: Estimate, color: Any, label: str | None, show_samples: bool) -> None:
    labels, shown = coding_of(estimate.data, 0).labels, commonest([estimate], 0, MOST_TICKS)
    observed = observed_shares(estimate.data, 0)
    heights = as_numpy(smoothed(estimate, 0, observed))
    x = place_categories(ax.xaxis, [labels[k] for k in shown])
    drawn = ax.bar(
        x, heights[shown], color=color, label="estimate" if label is None else label, gid=BAR
    )
    color = drawn[0].get_facecolor()
    if show_samples:
        name = "observed" if label is None else f"{label}: observed"
        ax.bar(x, as_numpy(observed)[shown], color=color, alpha=0.3, label=name, gid=BAR)
        ax.legend(fontsize="small")
    _side_by_side(ax)
    ax.set_ylabel("probability")
    where = f"in {len(labels) - len(shown):,} other categories"
    note_outside(ax, np.delete(heights, shown).sum(), "the mass", color, where)


def table(ax: Axes, estimate: Estimate, color: Any, label: str | None) -> None:
    codes, is_whole = [], True
    for k, axis in enumerate((ax.xaxis, ax.yaxis)):
        coding, shown = coding_of(estimate.data, k), commonest([estimate], k, MOST_TICKS)
        place_categories(axis, [coding.labels[place] for place in shown], afresh=True)
        codes.append(coding.codes[shown])
        is_whole = is_whole and len(shown) == len(coding.labels)
    cells = np.exp(log_density_at(estimate, np.stack(np.meshgrid(*codes), -1)))
    shades = colors.LinearSegmentedColormap.from_list(
        "", ["white", "C0" if color is None else color]
    )
    is_small = max(cells.shape) <= MOST_NUMBERED
    norm = colors.PowerNorm(1 if is_small else 0.5, vmin=0)  # lest one cell make the rest white
    image = ax.imshow(cells, shades, norm, aspect="auto", origin="upper", interpolation="nearest")
    title = "probability" if label is None else f"{label}: probability"
    ax.figure.colorbar(image, ax=ax, label=title, format=ticker.PercentFormatter(1), pad=0.07)
    if is_small:
        for (row, column), p in np.ndenumerate(cells):
            is_dark = np.dot(shades(image.norm(p))[:3], [0.3, 0.59, 0.11]) < 0.5
            style: Any = {"color": "white" if is_dark else "black", "fontsize": "small"}
            ax.text(column, row, f"{p:.1%}", ha="center", va="center", usetex=False, **style)
    if not is_whole:
        note_outside(ax, 1 - cells.sum(), "the mass", "0.3", "in other categories")
