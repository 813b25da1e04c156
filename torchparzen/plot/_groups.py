"""Split a plot's rows into groups, each with an estimate, a colour and a line in the legend."""

import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from matplotlib import colors
from matplotlib.axes import Axes
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._columns import factorised
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._estimate.selection import apply_rule
from torchparzen._frames import as_frame, boxed, column_names, row_index
from torchparzen._learning.named import learned
from torchparzen._matching import by_row
from torchparzen.plot._bandwidth import learned_estimate, varies
from torchparzen.plot._marks import PLAIN, distinct_colours, shortened

MOST_GROUPS = 24


def _is_name(groups: Any) -> bool:
    return isinstance(groups, str | int | np.integer)


def without_group_column(samples: Any, groups: Any) -> tuple[Any, Any]:
    """If `groups` names a column, the rest of the frame and that column."""
    if not _is_name(groups):
        return samples, groups
    if groups not in (columns := column_names(samples, "samples") or ()):
        raise ValueError(
            f"groups={groups!r} is none of samples' column names, {reprlib.repr(list(columns))}; "
            "name one, or give a label for each row."
        )
    if row_index(samples) is not None:
        return samples.drop(columns=groups), samples[groups]
    frame: Any = as_frame(samples, "samples")
    return frame.drop(groups).to_native(), frame[groups].to_native()


def _rows_by_label(data: Data, groups: Any) -> dict[Any, Tensor]:
    """The rows with weight of each group that has any, in the labels' declared or sorted order."""
    if _is_name(groups):
        raise ValueError(f"groups={groups!r} names a column, which takes a frame; give the labels.")
    groups = boxed(by_row(groups, data.index, "groups"))
    groups = groups.detach().cpu().numpy() if isinstance(groups, Tensor) else groups
    column: Any = as_frame(groups, "groups")
    if column is None:
        column = groups if isinstance(groups, np.ndarray) else np.array(groups, object)
    if (shape := tuple(column.shape)) != (data.count,):
        raise ValueError(f"groups has shape {shape}; give one label for each of {data.count} rows.")
    labels, places, is_declared, _ = factorised(column, "groups")
    if data.log_weights is not None:
        places = np.where((data.log_weights > -math.inf).cpu().numpy(), places, len(labels))
    if (places < 0).any():
        raise ValueError(f"groups has no label for row {places.argmin()}; fill it or drop the row.")
    present = np.unique(places[places < len(labels)]).tolist()
    if len(present) > MOST_GROUPS:
        raise ValueError(
            f"groups has {len(present):,} labels, and over {MOST_GROUPS} cannot be told apart; "
            "merge or select some."
        )
    if not is_declared:
        with suppress(TypeError):  # labels of several types stay in their order of appearance
            present = sorted(present, key=labels.__getitem__)
    device = data.samples.device
    return {labels[k]: torch.tensor(np.flatnonzero(places == k), device=device) for k in present}


def _with_own_bandwidth(part: Setup, whole: Setup, rule: Any) -> Estimate:
    is_learned = rule in (None, "learn")
    if not varies(part.data):
        pooled = apply_rule(whole.data, whole.kernel, "scott" if is_learned else rule)
        return part.estimate(Bandwidth.unchecked(pooled.factor, pooled.is_matrix))
    if is_learned:
        return learned_estimate(part) if rule is None else part.estimate(learned(part))
    return part.estimate(apply_rule(part.data, part.kernel, rule))


def estimates_by_group(
    whole: Estimate | Setup, groups: Any, rule: Any
) -> tuple[list[Estimate], list[Any]]:
    """An estimate's groups share its bandwidth, and a setup's get their own by the `rule`."""
    data, estimates = whole.data, []
    members = _rows_by_label(data, groups)
    for rows in members.values():
        logs = None if data.log_weights is None else data.log_weights[rows]
        part = data.with_rows(data.samples[rows], logs)
        if isinstance(whole, Estimate):
            estimates.append(replace(whole, data=part, bandwidth=whole.bandwidth.of_rows(rows)))
        else:
            estimates.append(_with_own_bandwidth(replace(whole, data=part), whole, rule))
    return estimates, list(members)


def group_colours(color: Any, labels: list[Any]) -> list[Any]:
    """None takes the axes' next colour."""
    if color is None:
        return [None] * len(labels) if len(labels) <= 10 else list(distinct_colours(len(labels)))
    if isinstance(color, Mapping):
        chosen = [color[label] for label in labels if label in color]
    else:
        chosen = [color] if colors.is_color_like(color) else list(color)
    if len(chosen) < len(labels) or not all(map(colors.is_color_like, chosen)):
        raise ValueError(
            f"color={color!r} must be a list or a dict with a colour for each of the groups "
            f"{reprlib.repr(labels)}."
        )
    return chosen[: len(labels)]


def group_legend(ax: Axes, groups: Any, keeps_keys: bool) -> None:
    """Titled by the groups' column. Contours have made a legend, with keys to their levels."""
    legend: Any = ax.get_legend() if keeps_keys else ax.legend(fontsize="small")
    name = groups if _is_name(groups) else getattr(groups, "name", None)
    legend.set_title("" if name is None else shortened(name), {"size": "small"})
    legend.get_title().set(**PLAIN)
