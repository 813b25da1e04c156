"""Pictures of how a bandwidth is learned."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from matplotlib import pyplot
from matplotlib.axes import Axes

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._distribution.grids import as_numpy
from torchparzen._estimate.categories import are_known
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.reading import Options, read_estimate
from torchparzen._inputs import ArrayLike, as_tensor, require_positive
from torchparzen._learning.fit import BandwidthFit, read_held_out
from torchparzen.plot._bandwidth import learn_quietly

LIKELIHOOD = "mean held-out log-likelihood"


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
    categorical: Any = None,
    spherical: bool = False,
    method: str = "auto",
    backend: str = "auto",
) -> Axes:
    """Draw the held-out log-likelihood against the bandwidth, with Scott's rule marked.

    With one feature the axis shows the length, and the learned length is marked too. With several
    it shows multiples of Scott's rule, unless `bandwidths` are given. The curve has none of the
    safeguards of `torchparzen.learn_bandwidth`, so on tied data its top may lie elsewhere.

    Parameters
    ----------
    samples : array of shape (n, d) or (n,)
        The data.
    held_out : array of shape (m, d) or (m,), optional
        The rows to score. By default each sample is scored from the others. Rows with a category
        that the samples lack are left out, since no bandwidth gives them a density.
    bandwidths : array of shape (k,), optional
        The lengths to try, each for all features. By default they run from a twentieth of Scott's
        rule to four times it, or further to take in the learned lengths.
    groups : array of shape (n,), optional
        A label for each sample. Those that share one are left out together.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on the current axes.
    kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
        As in `torchparzen.log_density`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    scott = read_estimate(samples, "scott", options, held_out)
    if scott.batch_shape:
        raise ValueError(f"This plot shows one problem, not a batch {scott.batch_shape}.")
    rows = None if held_out is None else read_held_out(scott.data, held_out)
    if rows is not None and scott.data.categorical:
        rows = rows[are_known(scott.data, rows)]
        if not len(rows):
            raise ValueError("Every row of held_out has a category that samples lacks.")
    scale = scott.bandwidth.scale
    relative = bandwidths is None and len(scale) > 1 and not scott.data.spherical
    unit, rule = (
        (scale, 1.0) if relative else (torch.ones_like(scale), scale.square().mean().sqrt().item())
    )
    given, learned = bandwidths, None
    if given is None:
        setup = Setup(scott.data, scott.kernel, scott.settings)
        learned = learn_quietly(
            setup, "scalar" if scott.data.spherical else "diagonal", held_out, groups
        )
        marks = [rule] if learned is None else (learned.scale / unit).tolist()
        given = np.geomspace(min(rule / 20, min(marks) / 3), max(rule * 4, max(marks) * 2), 40)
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
    if learned is not None and not relative:
        ax.axvline(learned.scale[0].item(), color="0.2", linestyle=":", label="learned")
    # Narrow windows score so low that they would flatten the rest of the curve.
    if np.isfinite(values).all() and values.min() < (floor := 2 * values[-1] - values.max() - 0.1):
        ax.set_ylim(floor, values.max() + 0.05 * (values.max() - floor))
    ax.set(xlabel="bandwidth / Scott's rule" if relative else "bandwidth", ylabel=LIKELIHOOD)
    ax.legend()
    return ax


def history(fit: BandwidthFit, *, ax: Axes | None = None) -> Axes:
    """Draw the log-likelihood after each step of a fit.

    Parameters
    ----------
    fit : BandwidthFit
        What `torchparzen.learn_bandwidth` returned. A batch gives a line for each problem.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on the current axes.

    Returns
    -------
    matplotlib.axes.Axes
    """
    ax = ax or pyplot.gca()
    ax.plot(as_numpy(fit.history).reshape(len(fit.history), -1), marker="o")
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="step", ylabel=LIKELIHOOD)
    return ax
