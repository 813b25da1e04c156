"""Points and text on the axes. What users wrote is never read as mathematics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

MOST_POINTS = 2000  # that a scatter shows
NOTE = "torchparzen-outside"
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def as_legend_label(label: Any) -> str:
    """Text that a legend shows as it is, whenever the legend is made."""
    text = str(label).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text


def label_features(ax: Axes, names: Sequence[Any] | None) -> None:
    for axis, name in zip((ax.xaxis, ax.yaxis), names or (), strict=False):
        axis.set_label_text(str(name), **PLAIN)


def scatter(ax: Axes, points: np.ndarray, **style: Any) -> Any:
    """Of many points a sample, with the outermost, since they set the axes' limits."""
    if len(points) > MOST_POINTS:
        some = np.random.default_rng(0).choice(len(points), MOST_POINTS, replace=False)
        points = points[np.union1d(some, [points.argmin(0), points.argmax(0)])]
    return ax.scatter(*points.T, linewidths=0, **style)


def note_outside(ax: Axes, share: float, whole: str, color: Any) -> None:
    """Say what share is not drawn, beside the axes, where no title or legend will cover it."""
    if share > 0:
        percent = np.format_float_positional(100 * share, 2, fractional=False, trim="-")
        earlier = sum(text.get_gid() == NOTE for text in ax.texts)
        ax.annotate(
            f"{percent}% of {whole} lies further out",
            (1, 1),
            (3 + 11 * earlier, 0),
            xycoords="axes fraction",
            textcoords="offset points",
            rotation=90,
            verticalalignment="top",
            fontsize="small",
            color=color,
            gid=NOTE,
            **PLAIN,
        )
