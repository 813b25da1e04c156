"""The density of two numbers as contours that enclose given probabilities."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colors, patches
from matplotlib.axes import Axes

from torchparzen._distribution.grids import Windows, as_numpy
from torchparzen._distribution.parzen import Parzen
from torchparzen._estimate.estimate import Estimate
from torchparzen.plot._marks import note_outside, scatter
from torchparzen.plot._view import DRAWS, Cloud, log_density_at, ticks

LEVELS = (0.25, 0.5, 0.75, 0.95)
GROUP_LEVELS = (0.5, 0.95)


def _mesh(estimate: Estimate, cloud: Cloud, box: np.ndarray) -> np.ndarray:
    """Points (rows, columns, 2) that fill the box, in rows that run along a tilted window."""
    (width, _), (rise, thickness) = as_numpy(estimate.bandwidth.scale_tril[:2, :2])
    slope, (x, y), across = rise / width, cloud.points.T, cloud.windows(1)
    if slope:
        across = Windows(y - slope * x, cloud.deviations[:, 0] * thickness / width, cloud.shares)
    columns = ticks(cloud.windows(0), box[:, 0], 160, 400)
    corners = box[:, 1, None] - slope * box[:, 0]
    rows = ticks(across, np.array([corners.min(), corners.max()]), 160, 400)
    heights = (rows[:, None] + slope * columns).clip(*box[:, 1])
    return np.stack(np.broadcast_arrays(columns, heights), -1)


def contours(
    ax: Axes,
    estimate: Estimate,
    levels: Sequence[float] | float,
    color: Any,
    label: str | None,
    show_samples: bool,
    is_group: bool,
) -> None:
    masses = np.unique(levels)[::-1].tolist()
    if not masses or not all(0 < mass < 1 for mass in masses):
        raise ValueError(f"levels={levels!r} must be probabilities between 0 and 1.")
    cloud = Cloud.of(estimate)
    heights = as_numpy(Parzen._of(estimate).log_level(masses, draws=DRAWS))
    box = cloud.extent()
    mesh = _mesh(estimate, cloud, box)
    logs = log_density_at(estimate, mesh)
    peak = max(logs.max(), heights[-1])
    surface, heights = np.exp(logs - peak), np.exp(heights - peak)
    names = {height: f"{100 * mass:g}%" for height, mass in zip(heights, masses, strict=True)}

    if label is not None:  # an empty line stands for the contours in any legend
        color = ax.plot([], [], color=color, label=label)[0].get_color()
    color = "C0" if color is None else color
    opacities = (0.3 if is_group else 0.5) * np.arange(1, len(names) + 1) / len(names)
    x, y = mesh[..., 0], mesh[..., 1]
    ax.contourf(x, y, surface, [*names, 2], colors=[colors.to_rgba(color, a) for a in opacities])
    ax.contour(x, y, surface, list(names), colors=[color], linewidths=0.8)
    keys = [
        patches.Patch(color=colors.to_rgba("0.2" if is_group else color, a), label=name)
        for a, name in zip(opacities, names.values(), strict=True)
    ][::-1]
    others = ax.get_legend_handles_labels()[0]
    if is_group:  # whose legend has a title of its own
        for key in keys:
            key.set_label(f"encloses {key.get_label()}")
    handles = [*others, *keys] if is_group else [*keys, *others]
    ax.legend(handles=handles, title="encloses", fontsize="small", title_fontsize="small")
    if show_samples:
        dots = color if is_group else "0.15"
        scatter(ax, cloud.points[cloud.within(box)], s=6, color=dots, alpha=0.5)
    note_outside(ax, cloud.share_outside(box), "the mass", color)
