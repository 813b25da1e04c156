"""A density as a curve or as contours."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colors, patches, pyplot
from matplotlib.axes import Axes

from torchparzen import nn
from torchparzen._bandwidth.value import BandwidthLike
from torchparzen._distribution.parzen import Parzen
from torchparzen._estimate.estimate import Estimate
from torchparzen._estimate.reading import Options, read_estimate, read_setup
from torchparzen._inputs import ArrayLike
from torchparzen.plot._bandwidth import learned_estimate
from torchparzen.plot._marks import as_legend_label, label_features, note_outside, scatter
from torchparzen.plot._view import Cloud, as_numpy, require_features, ticks

WIDEST_BIN = 5  # in deviations of the windows in it
FULL_BIN = 16  # rows, from which a bin that is too wide is halved


def _log_density(estimate: Estimate, points: np.ndarray) -> np.ndarray:
    queries = estimate.data.samples.new_tensor(points.reshape(-1, points.shape[-1]))
    return as_numpy(estimate.at(queries)).reshape(points.shape[:-1])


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


def _curve(ax: Axes, estimate: Estimate, color: Any, label: str | None, show_samples: bool) -> None:
    cloud = Cloud.of(estimate)
    box = cloud.extent()
    shown = cloud.within(box)
    values, deviations = cloud.points[shown, 0], cloud.deviations[shown, 0]
    x = ticks(box[:, 0], values, deviations, 1024, 2**15)
    (line,) = ax.plot(x, np.exp(_log_density(estimate, x[:, None])), color=color, label=label)
    if show_samples:
        edges = _bin_edges(box[:, 0], values, deviations)
        heights = np.histogram(values, edges, weights=cloud.shares[shown])[0] / np.diff(edges)
        ax.stairs(heights, edges, fill=True, color=line.get_color(), alpha=0.2)
    ax.set_ylabel("density")
    note_outside(ax, cloud.share_outside(box), "the mass", line.get_color())


def _mesh(estimate: Estimate, cloud: Cloud, box: np.ndarray) -> np.ndarray:
    """Points (rows, columns, 2) that fill the box, in rows that run along a tilted window."""
    (width, _), (rise, thickness) = as_numpy(estimate.bandwidth.scale_tril)
    slope, (x, y), along = rise / width, cloud.points.T, cloud.deviations[:, 0]
    columns = ticks(box[:, 0], x, along, 160, 240)
    corners = box[:, 1, None] - slope * box[:, 0]
    ends = np.array([corners.min(), corners.max()])
    rows = ticks(ends, y - slope * x, along * thickness / width, 160, 240)
    heights = (rows[:, None] + slope * columns).clip(*box[:, 1])
    return np.stack(np.broadcast_arrays(columns, heights), -1)


def _contours(
    ax: Axes,
    estimate: Estimate,
    levels: Sequence[float],
    color: Any,
    label: str | None,
    show_samples: bool,
) -> None:
    if not len(levels) or not all(0 < level < 1 for level in levels):
        raise ValueError(f"levels={levels!r} must be probabilities between 0 and 1.")
    cloud, levels = Cloud.of(estimate), sorted(levels, reverse=True)
    # The contour that encloses probability p lies at the density that p of the draws exceed.
    drawn = _log_density(estimate, cloud.draws)
    heights = np.quantile(drawn, 1 - np.array(levels), method="higher")
    box = cloud.extent()
    mesh = _mesh(estimate, cloud, box)
    logs = _log_density(estimate, mesh)
    peak = max(logs.max(), heights[-1])
    surface, heights = np.exp(logs - peak), np.exp(heights - peak)
    names = {height: f"{100 * level:g}%" for height, level in zip(heights, levels, strict=True)}

    if label is not None:  # an empty line stands for the contours in any legend
        color = ax.plot([], [], color=color, label=label)[0].get_color()
    color = "C0" if color is None else color
    fills = [colors.to_rgba(color, 0.5 * (k + 1) / len(names)) for k in range(len(names))]
    x, y = mesh[..., 0], mesh[..., 1]
    ax.contourf(x, y, surface, [*names, 2], colors=fills)
    ax.contour(x, y, surface, list(names), colors=[color], linewidths=0.8)
    keys = [
        patches.Patch(color=fill, label=name)
        for fill, name in zip(fills, names.values(), strict=True)
    ]
    ax.legend(
        handles=[*keys[::-1], *ax.get_legend_handles_labels()[0]],
        title="encloses",
        fontsize="small",
        title_fontsize="small",
    )
    if show_samples:
        scatter(ax, cloud.points[cloud.within(box)], s=6, color="0.15", alpha=0.5)
    note_outside(ax, cloud.share_outside(box), "the mass", color)


def _is_default(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default


def _estimate_of(source: Any, bandwidth: BandwidthLike | None, options: Options) -> Estimate:
    source = source.distribution() if isinstance(source, nn.ParzenDensity) else source
    if isinstance(source, Parzen):
        if not all(map(_is_default, (bandwidth, *options), (None, *Options()))):
            raise ValueError(
                "A Parzen or a ParzenDensity has its own bandwidth and options; leave them out."
            )
        estimate = source._estimate
    elif bandwidth is None:
        setup = read_setup(source, options)
        require_features(setup.data, setup.data.batch_shape, (1, 2))
        estimate = learned_estimate(setup)
    else:
        estimate = read_estimate(source, bandwidth, options)
    require_features(estimate.data, estimate.batch_shape, (1, 2))
    return estimate


@torch.no_grad()
def density(
    samples: ArrayLike | Parzen | nn.ParzenDensity,
    bandwidth: BandwidthLike | None = None,
    *,
    ax: Axes | None = None,
    levels: Sequence[float] = (0.25, 0.5, 0.75, 0.95),
    show_samples: bool = True,
    color: Any = None,
    label: str | None = None,
    kernel: str = "gaussian",
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    bounds: Any = None,
    periodic: Any = False,
    categorical: Any = None,
    spherical: bool = False,
    method: str = "auto",
    backend: str = "auto",
) -> Axes:
    """One feature's density over its histogram, or two features' contours over their points.

    Everything is shown but a few rows so far out that they would flatten the rest. A note beside
    the axes then says how much of the mass that is.

    Parameters
    ----------
    samples : array, Parzen or ParzenDensity
        An array goes with `bandwidth` and the keywords from `kernel` on, as in `log_density`.
    bandwidth : optional
        By default it is learned, from at most 8,192 of the rows. Under eight take Scott's rule.
    levels : sequence of float
        The probabilities that the contours enclose.
    show_samples : bool
        Whether to draw the histogram or the points.
    color, label
        Of the curve or the contours. The label is shown as plain text.
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    estimate = _estimate_of(samples, bandwidth, options)
    ax, text = ax or pyplot.gca(), None if label is None else as_legend_label(label)
    if estimate.data.samples.shape[1] == 1:
        _curve(ax, estimate, color, text, show_samples)
    else:
        _contours(ax, estimate, levels, color, text, show_samples)
    name = getattr(samples, "name", None)
    label_features(ax, estimate.data.columns or (None if name is None else [name]))
    return ax
