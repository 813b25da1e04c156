"""Pictures of estimates. Each function draws on Matplotlib axes and returns them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchparzen import nn
from torchparzen._bandwidth.value import Bandwidth, BandwidthLike
from torchparzen._distribution.intervals import axes_of
from torchparzen._distribution.parzen import Parzen
from torchparzen._estimate.estimate import Estimate
from torchparzen._estimate.reading import Options, read_estimate
from torchparzen._extras import needs_extra
from torchparzen._inputs import ArrayLike, as_tensor, require_positive
from torchparzen._learning.fit import BandwidthFit, read_held_out

with needs_extra("plot"):
    from matplotlib import colors, patches, pyplot
    from matplotlib.axes import Axes

__all__ = ["bandwidth_curve", "decision_regions", "density", "history"]

MOST_POINTS = 2000  # that a scatter shows
LIKELIHOOD = "mean held-out log-likelihood"


def _numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def _present(estimate: Estimate) -> Tensor:
    samples, weights = estimate.data.samples, estimate.data.shares()
    return samples if weights is None else samples[weights > 0]


def _require_features(estimate: Estimate, allowed: tuple[int, ...]) -> None:
    if estimate.batch_shape or estimate.data.samples.shape[-1] not in allowed:
        raise ValueError(
            f"This plot shows one problem with {' or '.join(map(str, allowed))} features, but "
            f"samples has shape {tuple(estimate.data.samples.shape)}; select columns, or take a "
            "marginal."
        )


def _extent(estimate: Estimate) -> np.ndarray:
    """The least and greatest value to show of each feature: all but gross outliers."""
    points, weights = _numpy(_present(estimate)), estimate.data.shares()
    shares = None if weights is None else _numpy(weights[weights > 0])
    lower, upper = np.quantile(points, [0.02, 0.98], 0, method="inverted_cdf", weights=shares)
    reach = np.where(upper > lower, 2 * (upper - lower), np.inf)
    margin = 3 * _deviation(estimate)
    return np.stack(
        [
            np.maximum(points.min(0), lower - reach) - margin,
            np.minimum(points.max(0), upper + reach) + margin,
        ]
    )


def _deviation(estimate: Estimate) -> np.ndarray:
    scale = _numpy(estimate.bandwidth.scale)
    return scale * estimate.kernel.variance(len(scale)) ** 0.5


def _ticks(estimates: list[Estimate], count: int) -> list[Tensor]:
    """Values along each feature: evenly spaced, and closer near samples if windows are narrow."""
    extents, ticks = np.concatenate([_extent(estimate) for estimate in estimates]), []
    points, deviations = _numpy(_present(estimates[0])), _deviation(estimates[0])
    for k, axis in enumerate(axes_of(estimates[0])):
        low, high = max(extents[:, k].min(), axis.low), min(extents[:, k].max(), axis.high)
        values = np.linspace(*(axis[:2] if axis.periodic else (low, high)), count)
        if len(estimates) == 1 and values[1] - values[0] > deviations[k]:
            cells = np.unique(np.round(points[:, k] / deviations[k])[:, None] + np.arange(-3, 4))
            near = cells[:: -(-len(cells) // (2 * count))] * deviations[k]
            values = np.union1d(values, near.clip(values[0], values[-1]))
        ticks.append(estimates[0].data.samples.new_tensor(values))
    return ticks


def _is_default(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default


def _label_features(ax: Axes, names: Sequence[Any] | None) -> None:
    for axis, name in zip((ax.xaxis, ax.yaxis), names or (), strict=False):
        axis.set_label_text(str(name), parse_math=False)


def _scatter(ax: Axes, points: Tensor, **style: Any) -> Any:
    shown = np.random.default_rng(0).permutation(len(points))[:MOST_POINTS]
    return ax.scatter(*_numpy(points)[shown].T, linewidths=0, **style)


def _curve(ax: Axes, estimate: Estimate, color: Any, label: str | None, show_samples: bool) -> None:
    (x,) = _ticks([estimate], 1024)
    (line,) = ax.plot(_numpy(x), _numpy(estimate.at(x[:, None]).exp()), color=color, label=label)
    if show_samples:
        values, weights = _numpy(estimate.data.samples[:, 0]), estimate.data.shares()
        edges = np.linspace(
            x[0].item(), x[-1].item(), int(np.clip(3 * len(values) ** (1 / 3), 10, 100)) + 1
        )
        shares = np.full(len(values), 1 / len(values)) if weights is None else _numpy(weights)
        heights = np.histogram(values, edges, weights=shares)[0] / np.diff(edges)
        ax.stairs(heights, edges, fill=True, color=line.get_color(), alpha=0.2)
    ax.set_ylabel("density")


def _contours(
    ax: Axes, estimate: Estimate, levels: Sequence[float], color: Any, show_samples: bool
) -> None:
    if not len(levels) or not all(0 < level < 1 for level in levels):
        raise ValueError(f"levels={levels!r} must be probabilities between 0 and 1.")
    # The contour that encloses probability p lies at the density that p of the draws exceed.
    generator = torch.Generator(estimate.data.samples.device).manual_seed(0)
    draws = Parzen._of(estimate).sample((20_000,), generator=generator)
    levels = sorted(levels, reverse=True)
    heights = np.quantile(_numpy(estimate.at(draws)), 1 - np.array(levels))
    x, y = _ticks([estimate], 256)
    logs = _numpy(estimate.at(torch.cartesian_prod(x, y))).reshape(len(x), len(y)).T
    peak = max(logs.max(), heights[-1])
    surface, heights = np.exp(logs - peak), np.exp(heights - peak)
    names = {height: f"{100 * level:g}%" for height, level in zip(heights, levels, strict=True)}

    color = color or "C0"
    fills = [colors.to_rgba(color, 0.5 * (k + 1) / len(names)) for k in range(len(names))]
    ax.contourf(_numpy(x), _numpy(y), surface, [*names, 2], colors=fills)
    ax.contour(_numpy(x), _numpy(y), surface, list(names), colors=[color], linewidths=0.8)
    keys = [
        patches.Patch(color=fill, label=name)
        for fill, name in zip(fills, names.values(), strict=True)
    ]
    ax.legend(handles=keys[::-1], title="encloses", fontsize="small", title_fontsize="small")
    if show_samples:
        _scatter(ax, _present(estimate), s=6, color="0.15", alpha=0.5)
    ax.set(xlim=_numpy(x[[0, -1]]), ylim=_numpy(y[[0, -1]]))


@torch.no_grad()
def density(
    samples: ArrayLike | Parzen | nn.ParzenDensity,
    bandwidth: BandwidthLike = "scott",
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
    method: str = "auto",
    backend: str = "auto",
) -> Axes:
    """One feature's density over its histogram, or two features' contours over their points.

    Parameters
    ----------
    samples : array, Parzen or ParzenDensity
        An array goes with `bandwidth` and the keywords from `kernel` on, as in `log_density`.
    levels : sequence of float
        The probabilities that the contours enclose.
    show_samples : bool
        Whether to draw the histogram or the points.
    color, label
        Of the curve, as in Matplotlib; contours take the colour.
    """
    options = Options(kernel, weights, log_weights, bounds, periodic, method, backend)
    source = samples.distribution() if isinstance(samples, nn.ParzenDensity) else samples
    if not isinstance(source, Parzen):
        source = Parzen._of(read_estimate(samples, bandwidth, options))
    elif not all(map(_is_default, (bandwidth, *options), ("scott", *Options()))):
        raise ValueError(
            "A Parzen or a ParzenDensity has its own bandwidth and options; leave them out."
        )
    estimate = source._estimate
    _require_features(estimate, (1, 2))
    ax = ax or pyplot.gca()
    if estimate.data.samples.shape[1] == 1:
        _curve(ax, estimate, color, label and label.replace("$", r"\$"), show_samples)
    else:
        _contours(ax, estimate, levels, color, show_samples)
    name = getattr(samples, "name", None)
    _label_features(ax, estimate.data.columns or (None if name is None else [name]))
    return ax


@torch.no_grad()
def bandwidth_curve(
    samples: ArrayLike,
    held_out: ArrayLike | None = None,
    *,
    bandwidths: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    ax: Axes | None = None,
    kernel: str = "gaussian",
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    bounds: Any = None,
    periodic: Any = False,
    method: str = "auto",
    backend: str = "auto",
) -> Axes:
    """The plain held-out log-likelihood against the bandwidth, with Scott's rule marked.

    `bandwidths` are the lengths to try. By default they run from a twentieth of Scott's rule
    to four times it; with several features the axis then shows that multiple.
    """
    options = Options(kernel, weights, log_weights, bounds, periodic, method, backend)
    scott = read_estimate(samples, "scott", options, held_out)
    if scott.batch_shape:
        raise ValueError(f"This plot shows one problem, not a batch {scott.batch_shape}.")
    rows, scale = (
        None if held_out is None else read_held_out(scott.data, held_out),
        scott.bandwidth.scale,
    )
    relative = bandwidths is None and len(scale) > 1
    unit, rule = (
        (scale, 1.0) if relative else (torch.ones_like(scale), scale.square().mean().sqrt().item())
    )
    given = np.geomspace(rule / 20, rule * 4, 40) if bandwidths is None else bandwidths
    sizes = sorted(
        require_positive(as_tensor(given, "bandwidths"), "bandwidths").flatten().tolist()
    )

    def likelihood(size: float) -> float:
        estimate = replace(scott, bandwidth=Bandwidth.unchecked(unit * size))
        scores = (
            scott.data.average(estimate.leave_out(groups)) if rows is None else estimate.at(rows)
        )
        return scores.mean().item()

    values = np.array([likelihood(size) for size in sizes])
    ax = ax or pyplot.gca()
    (line,) = ax.semilogx(sizes, values)
    ax.plot(sizes[values.argmax()], values.max(), "o", color=line.get_color(), label="highest")
    ax.axvline(rule, color="0.5", linestyle="--", label="Scott's rule")
    if np.isfinite(values).all() and values.min() < (floor := 2 * values[-1] - values.max() - 0.1):
        ax.set_ylim(
            floor, values.max() + 0.05 * (values.max() - floor)
        )  # narrow windows score far lower
    ax.set(xlabel="bandwidth / Scott's rule" if relative else "bandwidth", ylabel=LIKELIHOOD)
    ax.legend()
    return ax


def history(fit: BandwidthFit, *, ax: Axes | None = None) -> Axes:
    """The log-likelihood after each step of `learn_bandwidth`, a line for each problem."""
    ax = ax or pyplot.gca()
    ax.plot(_numpy(fit.history).reshape(len(fit.history), -1), marker="o")
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="step", ylabel=LIKELIHOOD)
    return ax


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
    _require_features(estimates[0], (2,))
    x, y = _ticks(estimates, 300)
    winners = _numpy(module(torch.cartesian_prod(x, y)).argmax(-1)).reshape(len(x), len(y)).T
    count = len(estimates)
    palette = (
        colors.to_rgba_array([f"C{k}" for k in range(count)])
        if count <= 10
        else pyplot.get_cmap("turbo")(np.linspace(0, 1, count))
    )

    ax = ax or pyplot.gca()
    extent = (x[0].item(), x[-1].item(), y[0].item(), y[-1].item())
    ax.imshow(palette[winners], extent=extent, origin="lower", aspect="auto", alpha=0.25)
    handles = [
        _scatter(ax, _present(e), s=14, color=c) for e, c in zip(estimates, palette, strict=True)
    ]
    names = [str(name) for name in getattr(classifier, "classes_", module.classes)]
    for text, name in zip(ax.legend(handles, ["class"] * count).get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)
    ax.set(xlim=extent[:2], ylim=extent[2:])
    _label_features(
        ax, list(getattr(classifier, "feature_names_in_", estimates[0].data.columns or ()))
    )
    return ax
