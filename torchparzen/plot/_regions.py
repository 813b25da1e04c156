"""A classifier's decisions as coloured regions."""

from typing import Any

import numpy as np
import torch
from matplotlib import colors, pyplot
from matplotlib.axes import Axes
from matplotlib.image import PcolorImage

from torchparzen import nn
from torchparzen.plot._marks import PLAIN, label_features, note_outside, scatter
from torchparzen.plot._view import Cloud, require_features, ticks

OPACITY = 0.25


@torch.no_grad()
def decision_regions(classifier: Any, *, ax: Axes | None = None) -> Axes:
    """Where each class is the most probable, under the training points, for two features.

    `classifier` is a `torchparzen.nn.ParzenClassifier` or a fitted
    `torchparzen.sklearn.ParzenClassifier`.
    """
    module = getattr(classifier, "classifier_", classifier)
    if not isinstance(module, nn.ParzenClassifier):
        raise TypeError(f"classifier must be a fitted ParzenClassifier, not {classifier!r}.")
    densities: Any = module.densities
    estimates = [density.distribution()._estimate for density in densities]
    require_features(estimates[0].data, estimates[0].batch_shape, (2,))
    clouds = [Cloud.of(estimate) for estimate in estimates]
    corners = np.concatenate([cloud.extent() for cloud in clouds])
    box = np.stack([corners.min(0), corners.max(0)])
    points = np.concatenate([cloud.points for cloud in clouds])
    deviations = np.concatenate([cloud.deviations for cloud in clouds])
    x, y = (ticks(box[:, k], points[:, k], deviations[:, k], 300, 150) for k in range(2))
    centres = (
        estimates[0].data.samples.new_tensor((edges[1:] + edges[:-1]) / 2) for edges in (x, y)
    )
    winners = module(torch.cartesian_prod(*centres)).argmax(-1).view(len(x) - 1, -1).T.cpu().numpy()
    count = len(estimates)
    palette = (
        colors.to_rgba_array([f"C{k}" for k in range(count)])
        if count <= 10
        else pyplot.get_cmap("turbo")(np.linspace(0, 1, count))
    )

    ax = ax or pyplot.gca()
    image = ax.pcolorfast(x, y, palette[winners], alpha=OPACITY)
    if isinstance(image, PcolorImage):  # which uneven cells get, and which ignores its alpha
        image.set(alpha=None)
        image.set_data(x, y, palette[winners] * [1, 1, 1, OPACITY])
    shown = [cloud.points[cloud.within(box)] for cloud in clouds]
    handles = [scatter(ax, rows, s=14, color=c) for rows, c in zip(shown, palette, strict=True)]
    names = [str(name) for name in getattr(classifier, "classes_", module.classes)]
    for text, name in zip(ax.legend(handles, ["class"] * count).get_texts(), names, strict=True):
        text.set(text=name, **PLAIN)
    ax.set(xlim=box[:, 0], ylim=box[:, 1])
    note_outside(ax, 1 - sum(map(len, shown)) / len(points), "the data", "0.3")
    label_features(
        ax, list(getattr(classifier, "feature_names_in_", estimates[0].data.columns or ()))
    )
    return ax
