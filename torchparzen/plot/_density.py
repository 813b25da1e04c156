"""The picture that suits an estimate's features."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib import pyplot
from matplotlib.axes import Axes

from torchparzen import nn
from torchparzen._bandwidth.value import BandwidthLike
from torchparzen._distribution.parzen import Parzen
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._estimate.reading import Options, read_setup
from torchparzen._inputs import ArrayLike
from torchparzen._learning.named import read_or_learn
from torchparzen.plot._bandwidth import learned_estimate
from torchparzen.plot._categories import bars, table
from torchparzen.plot._contours import GROUP_LEVELS, LEVELS, contours
from torchparzen.plot._curves import MOST_HISTOGRAMS, curve, curve_for_each_category
from torchparzen.plot._groups import (
    estimates_by_group,
    group_colours,
    group_legend,
    without_group_column,
)
from torchparzen.plot._marks import (
    angle_names,
    as_legend_label,
    label_features,
    label_ranks,
)
from torchparzen.plot._view import require_features


def _is_default(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default


def _estimates_of(
    source: Any, bandwidth: BandwidthLike | None, options: Options, groups: Any
) -> tuple[list[Estimate], list[Any] | None]:
    """One estimate, or one for each group with their labels."""
    source = source.distribution() if isinstance(source, nn.ParzenDensity) else source
    whole: Estimate | Setup
    if isinstance(source, Parzen):
        if not all(map(_is_default, (bandwidth, *options), (None, *Options()), strict=True)):
            raise ValueError(
                "A Parzen or a ParzenDensity has its own bandwidth and options; leave them out."
            )
        whole = source._estimate
    else:
        source, groups = without_group_column(source, groups)
        if bandwidth is None or (isinstance(bandwidth, str) and groups is not None):
            whole = read_setup(source, options)
        else:
            whole = read_or_learn(source, bandwidth, options)
    batch = whole.batch_shape if isinstance(whole, Estimate) else whole.data.batch_shape
    require_features(whole.data, batch, (1, 2))
    if groups is not None:
        return estimates_by_group(whole, groups, bandwidth)
    return [whole if isinstance(whole, Estimate) else learned_estimate(whole)], None


def _draw(
    ax: Axes,
    estimate: Estimate,
    levels: Sequence[float] | float,
    color: Any,
    text: str | None,
    show_samples: bool,
    is_group: bool,
) -> Estimate:
    """Gives the estimate of the features that the axes show."""
    numbers, coded = estimate.data.continuous, estimate.data.categorical
    numbers = numbers[estimate.data.spherical :]  # directions are shown by their angles
    if is_group and coded and len(numbers + coded) == 2:
        raise ValueError(
            "groups cannot be told apart in a picture of two features of which one is "
            "categorical; draw each group on axes of its own, or leave that feature out."
        )
    if numbers and coded:
        estimate = estimate.select(numbers + coded)
        curve_for_each_category(ax, estimate, color, text, show_samples)
        return estimate.select([0])
    if len(coded) == 2:
        table(ax, estimate, color, text)
    elif len(numbers) == 2:
        contours(ax, estimate, levels, color, text, show_samples, is_group)
    else:
        (bars if coded else curve)(ax, estimate, color, text, show_samples)
    return estimate


@torch.no_grad()
def density(
    samples: ArrayLike | Parzen | nn.ParzenDensity,
    bandwidth: BandwidthLike | None = None,
    *,
    ax: Axes | None = None,
    groups: Any = None,
    levels: Sequence[float] | float | None = None,
    show_samples: bool | None = None,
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
    """Draw the density of one or two features.

    One feature gives a curve over its histogram, and two give contours over their points.

    A categorical feature gets bars of probability, a curve for each category if it is beside a
    number, and a table of colours if it is beside another. Of many categories, the most probable
    are shown.

    Directions of two features are shown by their angle, and of three by longitude and latitude.

    Everything is shown but a few rows so far out that they would flatten the rest. A note beside
    the axes then says how much of the mass that is.

    Parameters
    ----------
    samples : array, Parzen or ParzenDensity
        The data, of shape (n,), (n, 1) or (n, 2), or a finished estimate. An estimate has its own
        bandwidth and options, so it takes neither `bandwidth` nor the keywords from `kernel` on.
    bandwidth : str, float, array of shape (d,) or Bandwidth, optional
        By default it is learned, from at most 8,192 of the rows. With fewer than eight rows,
        Scott's rule is used.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on the current axes.
    groups : column name or array of shape (n,), optional
        Draws the density of each group's rows in a colour of its own, with a legend. Each has
        unit mass, and its own bandwidth if that is learned or comes from a rule. Up to 24 groups.
    levels : float or sequence of float, optional
        The probabilities that the contours enclose: by default 25%, 50%, 75% and 95%, and for
        groups 50% and 95%.
    show_samples : bool, optional
        Whether to draw the histogram, the points or the categories' observed shares. By default
        they are drawn, but for the histograms of over five groups and the shares of any groups.
    color : color, optional
        A Matplotlib colour. For groups, a list of them or a dict by the groups' labels.
    label : str, optional
        The legend's entry, which is shown as plain text.
    kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
        As in `torchparzen.log_density`.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> pets = {"kg": [3.5, 4, 5, 12, 20, 31], "kind": ["cat"] * 3 + ["dog"] * 3}
    >>> ax = tp.plot.density(pets["kg"], groups=pets["kind"], ax=Figure().subplots())
    >>> [text.get_text() for text in ax.get_legend().texts]
    ['cat', 'dog']
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    estimates, names = _estimates_of(samples, bandwidth, options, groups)
    data, is_group = estimates[0].data, names is not None
    shown = data.samples.shape[-1] - data.spherical
    if levels is None:
        levels = GROUP_LEVELS if is_group else LEVELS
    if show_samples is None:
        is_crowded = len(estimates) > (1 if data.categorical else MOST_HISTOGRAMS)
        show_samples = shown == 2 or not is_crowded
    ax, colours, texts = ax or pyplot.gca(), [color], [label]
    if names is not None:
        colours = group_colours(color, names)
        texts = [str(name) if label is None else f"{label}: {name}" for name in names]
    for each, colour, text in zip(estimates, colours, texts, strict=True):
        text = None if text is None else as_legend_label(text)
        estimate = _draw(ax, each, levels, colour, text, show_samples, is_group)
    if is_group:
        group_legend(ax, groups, keeps_keys=shown == 2)
    name = getattr(samples, "name", None)
    label_features(ax, estimate.data.columns or (None if name is None else [name]))
    if estimate.data.spherical:
        label_features(ax, angle_names(shown + 1))
    label_ranks(ax, estimate.data.codings)
    return ax
