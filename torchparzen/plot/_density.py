"""The picture that suits an estimate's features, and the contours of two numbers."""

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
from torchparzen._estimate.reading import Options, read_setup
from torchparzen._inputs import ArrayLike
from torchparzen._learning.named import read_or_learn
from torchparzen.plot._bandwidth import learned_estimate
from torchparzen.plot._categories import bars, table
from torchparzen.plot._curves import curve, curve_for_each_category
from torchparzen.plot._marks import (
    angle_names,
    as_legend_label,
    label_features,
    label_ranks,
    note_outside,
    scatter,
)
from torchparzen.plot._view import Cloud, as_numpy, log_density_at, require_features, ticks


def _mesh(estimate: Estimate, cloud: Cloud, box: np.ndarray) -> np.ndarray:
    """Points (rows, columns, 2) that fill the box, in rows that run along a tilted window."""
    (width, _), (rise, thickness) = as_numpy(estimate.bandwidth.scale_tril[:2, :2])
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
    drawn = log_density_at(estimate, cloud.draws)
    heights = np.quantile(drawn, 1 - np.array(levels), method="higher")
    box = cloud.extent()
    mesh = _mesh(estimate, cloud, box)
    logs = log_density_at(estimate, mesh)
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
        estimate = read_or_learn(source, bandwidth, options)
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

    A categorical feature gets bars of probability, a curve for each category if it is beside a
    number, and a table of colours if it is beside another. Of many categories, the most probable
    are shown.

    Directions of two features are shown by their angle, and of three by longitude and latitude.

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
        Whether to draw the histogram, the points or the categories' observed shares.
    color, label
        Of what is drawn. The label is shown as plain text.
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    estimate = _estimate_of(samples, bandwidth, options)
    ax, text = ax or pyplot.gca(), None if label is None else as_legend_label(label)
    numbers, coded = estimate.data.continuous, estimate.data.categorical
    numbers = numbers[estimate.data.spherical :]  # directions are shown by their angles
    if numbers and coded:
        estimate = estimate.select(numbers + coded)
        curve_for_each_category(ax, estimate, color, text, show_samples)
        estimate = estimate.select([0])  # which is all that the axes show
    elif len(coded) == 2:
        table(ax, estimate, color, text)
    elif len(numbers) == 2:
        _contours(ax, estimate, levels, color, text, show_samples)
    else:
        (bars if coded else curve)(ax, estimate, color, text, show_samples)
    name = getattr(samples, "name", None)
    label_features(ax, estimate.data.columns or (None if name is None else [name]))
    if estimate.data.spherical:
        label_features(ax, angle_names(len(numbers) + 1))
    label_ranks(ax, estimate.data.codings)
    return ax
