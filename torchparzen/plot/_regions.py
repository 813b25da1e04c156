"""A classifier's decisions as coloured regions."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.image import PcolorImage

from torchparzen import nn
from torchparzen._distribution.categories import coding_of, places_of
from torchparzen._distribution.grids import Windows, as_numpy
from torchparzen._estimate.directions import from_angles, to_angles
from torchparzen._estimate.estimate import Estimate
from torchparzen.plot._marks import (
    MOST_TICKS,
    PLAIN,
    angle_names,
    distinct_colours,
    label_features,
    label_ranks,
    note_outside,
    place_categories,
    scatter,
)
from torchparzen.plot._view import Cloud, commonest, inside, require_features, ticks

OPACITY = 0.25


class _Cells(NamedTuple):
    """How one feature is laid along an axis."""

    edges: np.ndarray
    values: np.ndarray  # of the feature in each cell
    positions: list[np.ndarray]  # of each class's rows; beyond the edges if they are not shown


def _cells_of_numbers(estimates: list[Estimate]) -> list[_Cells]:
    clouds = [Cloud.of(estimate) for estimate in estimates]
    corners = np.concatenate([cloud.extent() for cloud in clouds])
    box = np.stack([corners.min(0), corners.max(0)])
    rows = [to_angles(x.data.samples) if x.data.spherical else x.data.samples for x in estimates]
    cells = []
    for k in range(box.shape[1]):
        # Each class counts alike, however few its rows.
        windows = Windows(*map(np.concatenate, zip(*(x.windows(k) for x in clouds), strict=True)))
        edges = ticks(windows, box[:, k], 300, 450)
        positions = [as_numpy(x[:, k]) for x in rows]
        cells.append(_Cells(edges, (edges[1:] + edges[:-1]) / 2, positions))
    return cells


def _cells_of_categories(estimates: list[Estimate], feature: int, axis: Axis) -> _Cells:
    """A strip for each category, across which its rows are strewn."""
    coding, shown = coding_of(estimates[0].data, feature), commonest(estimates, feature, MOST_TICKS)
    strips, random = np.full(len(coding.labels), -1), np.random.default_rng(feature)
    strips[shown] = np.arange(len(shown))
    place_categories(axis, [coding.labels[k] for k in shown], afresh=True)
    rows = [strips[places_of(x.data, feature).cpu().numpy()] for x in estimates]
    positions = [random.uniform(x - 0.3, x + 0.3) for x in rows]
    return _Cells(np.arange(len(shown) + 1) - 0.5, coding.codes[shown], positions)


@torch.no_grad()
def decision_regions(classifier: Any, *, ax: Axes | None = None) -> Axes:
    """Draw where each class is the most probable, under the training points.

    A categorical feature gets a strip for each of its commonest categories.

    Parameters
    ----------
    classifier : torchparzen.nn.ParzenClassifier or torchparzen.sklearn.ParzenClassifier
        A module or a fitted estimator, of two features or of directions with three.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on the current axes.

    Returns
    -------
    matplotlib.axes.Axes
    """
    module = getattr(classifier, "classifier_", classifier)
    if not isinstance(module, nn.ParzenClassifier):
        raise TypeError(f"classifier must be a fitted ParzenClassifier, not {classifier!r}.")
    densities: Any = module.densities
    estimates = [density.distribution()._estimate for density in densities]
    if (codings := module._record().codings) is not None:  # the densities may know only codes
        estimates = [replace(x, data=replace(x.data, codings=codings)) for x in estimates]
    require_features(estimates[0].data, estimates[0].batch_shape, (2,))
    data, ax = estimates[0].data, ax or pyplot.gca()
    cells = {
        k: _cells_of_categories(estimates, k, (ax.xaxis, ax.yaxis)[k]) for k in data.categorical
    }
    if numbers := [0, 1] if data.spherical else data.continuous:
        parts = [x.select(numbers) for x in estimates] if cells else estimates
        cells.update(zip(numbers, _cells_of_numbers(parts), strict=True))
    x, y = cells[0].edges, cells[1].edges
    box = np.stack([x[[0, -1]], y[[0, -1]]], 1)
    centres = (data.samples.new_tensor(cells[k].values) for k in range(2))
    grid = torch.cartesian_prod(*centres)
    grid = from_angles(grid) if data.spherical else grid
    winners = module(grid).argmax(-1).view(len(x) - 1, -1).T.cpu().numpy()
    count = len(estimates)
    palette = distinct_colours(count)

    image = ax.pcolorfast(x, y, palette[winners], alpha=OPACITY)
    if isinstance(image, PcolorImage):  # which uneven cells get, and which ignores its alpha
        image.set(alpha=None)
        image.set_data(x, y, palette[winners] * [1, 1, 1, OPACITY])
    points = [np.stack(xy, 1) for xy in zip(cells[0].positions, cells[1].positions, strict=True)]
    shown = [rows[inside(rows, box)] for rows in points]
    handles = [scatter(ax, rows, s=14, color=c) for rows, c in zip(shown, palette, strict=True)]
    names = [str(name) for name in getattr(classifier, "classes_", module.classes)]
    for text, name in zip(ax.legend(handles, ["class"] * count).get_texts(), names, strict=True):
        text.set(text=name, **PLAIN)
    ax.set(xlim=box[:, 0], ylim=box[:, 1])
    note_outside(ax, 1 - sum(map(len, shown)) / sum(map(len, points)), "the data", "0.3")
    label_features(ax, list(getattr(classifier, "feature_names_in_", data.columns or ())))
    if data.spherical:
        label_features(ax, angle_names(3))
    label_ranks(ax, data.codings)
    return ax
