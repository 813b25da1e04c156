"""Points and text on the axes. What users wrote is never read as mathematics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from torchparzen._codings import Codings

MOST_POINTS = 2000  # that a scatter shows
MOST_TICKS = 24  # whose labels an axis has room for
LONGEST_LABEL = 24  # characters
# Ids by which a later plot on the same axes finds these marks. A tick's ends with its whole label.
CATEGORY = "torchparzen-category:"
NOTE = "torchparzen-outside"
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def as_legend_label(label: Any) -> str:
    """Text that a legend shows as it is, whenever the legend is made."""
    text = str(label).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + text if text[:1] in ("_", "") else text


def distinct_colours(count: int) -> np.ndarray:
    if count <= 10:
        return colors.to_rgba_array([f"C{k}" for k in range(count)])
    return colormaps["turbo"](np.linspace(0, 1, count))


def angle_names(d: int) -> list[str]:
    """Of the axes that show directions of d features."""
    return ["angle (rad)"] if d == 2 else ["longitude (rad)", "latitude (rad)"]


def label_features(ax: Axes, names: Sequence[Any] | None) -> None:
    for axis, name in zip((ax.xaxis, ax.yaxis), names or (), strict=False):
        axis.set_label_text(str(name), **PLAIN)


def shortened(label: Any) -> str:
    text, half = str(label), LONGEST_LABEL // 2
    return text if len(text) <= LONGEST_LABEL else f"{text[:half]}…{text[1 - half :]}"


def _set_ticks(axis: Axis, places: Sequence[int], labels: Sequence[Any]) -> None:
    """Along the bottom, labels are turned if they would run into each other."""
    texts = [shortened(label) for label in labels]
    axis.set_ticks(places, texts, **PLAIN)
    dpi, box, size = axis.figure.dpi, axis.axes.bbox, float(axis.get_ticklabels()[0].get_fontsize())
    is_bottom = axis is axis.axes.xaxis
    room = (box.width if is_bottom else box.height) * 72 / dpi / (len(texts) + 1)  # in points
    if is_bottom and 0.6 * size * max(map(len, texts)) > room:
        axis.set_tick_params(labelrotation=45 if room > 1.5 * size else 90)
    for text in axis.get_ticklabels():
        text.set_fontsize(min(size, room))
        if text.get_rotation():
            text.set(ha="right", va="center", rotation_mode="anchor")


def label_ranks(ax: Axes, codings: Codings | None) -> None:
    """The labels of ordered features as ticks, within the present limits."""
    for axis, coding in zip((ax.xaxis, ax.yaxis), codings or (), strict=False):
        if coding is not None and coding.is_ordered:
            low, high = axis.get_view_interval()
            ranks = [k for k in range(len(coding.labels)) if low <= k <= high]
            if ranks := ranks[:: len(ranks) // (MOST_TICKS + 1) + 1]:
                _set_ticks(axis, ranks, [coding.labels[k] for k in ranks])


def place_categories(axis: Axis, labels: Sequence[Any], afresh: bool = False) -> np.ndarray:
    """Give each label a tick, and say where. Those of an earlier plot keep their places."""
    ids = [text.get_gid() or "" for text in axis.get_ticklabels()]
    earlier = [x.removeprefix(CATEGORY) for x in ids if x.startswith(CATEGORY) and not afresh]
    texts = [str(label) for label in labels]
    whole = list(dict.fromkeys(earlier + texts)) if earlier else texts
    _set_ticks(axis, range(len(whole)), whole)
    for text, label in zip(axis.get_ticklabels(), whole, strict=False):
        text.set_gid(CATEGORY + label)
    return np.array([whole.index(text) for text in texts]) if earlier else np.arange(len(texts))


def scatter(ax: Axes, points: np.ndarray, **style: Any) -> Any:
    """Of many points a sample, with the outermost, since they set the axes' limits."""
    if len(points) > MOST_POINTS:
        some = np.random.default_rng(0).choice(len(points), MOST_POINTS, replace=False)
        points = points[np.union1d(some, [points.argmin(0), points.argmax(0)])]
    return ax.scatter(*points.T, linewidths=0, **style)


def note_outside(
    ax: Axes, share: float, whole: str, color: Any, where: str = "further out"
) -> None:
    """Say what share is not drawn, beside the axes, where no title or legend will cover it."""
    if share > 0:
        percent = np.format_float_positional(100 * share, 2, fractional=False, trim="-")
        earlier = sum(text.get_gid() == NOTE for text in ax.texts)
        ax.annotate(
            f"{percent}% of {whole} lies {where}",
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
