"""`learn_bandwidth` and its result."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
lazy from tqdm import tqdm

from torchparzen._bandwidth.rules import require_structure
from torchparzen._bandwidth.value import Bandwidth, HoldsBandwidth, labelled
from torchparzen._estimate.data import Data
from torchparzen._estimate.directions import require_one_length
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.groups import row_labels
from torchparzen._estimate.reading import Options, read_setup
from torchparzen._estimate.targets import read_targets
from torchparzen._frames import column_names, row_index
from torchparzen._inputs import ArrayLike, require_finite_rows
from torchparzen._learning.classes import learn_shared
from torchparzen._learning.origin import near_the_origin
from torchparzen._learning.regression import learn_regression
from torchparzen._learning.request import Outcome, Request
from torchparzen._learning.single import learn_one
from torchparzen._matching import by_row, column_order
from torchparzen._tensors import broadcast_batches

QUIET_SECONDS = 2.0  # a fit shorter than this shows no progress bar
QUIET_WORK = 10**8  # nor does one whose passes have fewer pairs times features
NO_MAXIMUM = "the likelihood has no maximum, or none was reached"


@dataclass(frozen=True, eq=False)
class BandwidthFit(HoldsBandwidth):
    """What `learn_bandwidth` found. It can be passed wherever a bandwidth can.

    Attributes
    ----------
    bandwidth : Bandwidth
        The best bandwidth that was found.
    log_likelihood : Tensor of shape (*batch,)
        The mean held-out log density at `bandwidth`. Rounded rows are scored across their
        rounding cells, and a gross outlier's score has a floor. With `labels`, the mean
        held-out log posterior. With `targets`, their mean log density under normal errors: for
        one target, ``-log(2πe · mean squared error) / 2``.
    history : Tensor of shape (steps, *batch)
        That mean after each improvement.
    converged : bool
        Whether every problem of the batch reached a maximum.
    notes : tuple of str
        What "auto" chose, and what was done about ties, copies, outliers, rows in series and
        constant or collinear columns.
    """

    bandwidth: Bandwidth
    log_likelihood: Tensor
    history: Tensor
    converged: bool
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        state = "converged" if self.converged else "NOT converged"
        lines = [
            f"BandwidthFit, {state} after {len(self.history)} steps",
            str(self.bandwidth),
            f"held-out log-likelihood {self.log_likelihood.mean():.4f}, from "
            f"{self.history[0].mean():.4f}",
        ]
        return "\n  ".join([*lines, *self.notes])


@contextmanager
def learning(progress: bool, problems: int, samples: Tensor) -> Iterator[Any]:
    """Autograd whatever the caller's mode, and a function that advances the progress bar."""
    # On little data only compilation could take long, and that is no fit's progress.
    work = problems * (samples.shape[-2] ** 2 * samples.shape[-1] + 10**6)
    with torch.inference_mode(False), torch.enable_grad():
        # Even a disabled bar takes locks, starts a thread and fixes multiprocessing's start method.
        if not progress or work <= QUIET_WORK:
            yield lambda *_: None
            return
        with tqdm(
            desc="Learning the bandwidth", unit=" passes", delay=QUIET_SECONDS, leave=False
        ) as bar:
            yield bar.update


def _stacked(bandwidths: list[Bandwidth], batch: tuple[int, ...], n: int) -> Bandwidth:
    """One bandwidth for the batch. If any has a matrix, or per-sample factors, all get them."""
    is_matrix, per_sample = any(x.is_matrix for x in bandwidths), None
    factor = torch.stack([x.scale_tril if is_matrix else x.factor for x in bandwidths])
    if any(x.per_sample is not None for x in bandwidths):
        each = [factor.new_ones(n) if x.per_sample is None else x.per_sample for x in bandwidths]
        per_sample = torch.stack(each).reshape(*batch, n)
    return Bandwidth.unchecked(factor.reshape(batch + factor.shape[1:]), is_matrix, per_sample)


def _rows_of_problem(batch: tuple[int, ...], index: tuple[int, ...], rows: Tensor) -> Tensor:
    return rows.expand(*batch, *rows.shape[-2:])[index]


def learn(
    setup: Setup,
    held_out: ArrayLike | None,
    groups: ArrayLike | None,
    structure: str,
    adaptive: bool | None,
    robust: bool,
    progress: bool,
    fit_one: Callable[..., Outcome] = learn_one,
    **carried: Tensor,
) -> BandwidthFit:
    """Fit each problem of the batch. `fit_one` gets its part of what is `carried`, by name."""
    require_structure(structure, also=("auto",))
    if setup.data.spherical:
        require_one_length(structure)
    if held_out is not None and groups is not None:
        raise ValueError("Give held_out or groups, not both.")
    samples, shapes = setup.data.samples, {"samples": setup.data.batch_shape}
    if groups is not None:
        groups = row_labels(setup.data, groups)
        shapes["groups"] = groups.shape[:-1]
    if held_out is not None:
        held_out = read_held_out(setup.data, held_out)
        if setup.data.shards.count(held_out.shape[-2], held_out.device)[1] == 0:
            raise ValueError("held_out is empty; give it rows, or None to leave one out.")
        shapes["held_out"] = held_out.shape[:-2]
    shapes |= {name: values.shape[:-2] for name, values in carried.items()}
    batch, outcomes, notes = broadcast_batches(**shapes), [], []
    if 0 in batch:
        raise ValueError(f"The batch shape {batch} holds no problem to learn from.")

    with learning(progress, math.prod(batch), samples) as advance:
        request = Request(structure, adaptive, robust, advance)
        for index in itertools.product(*map(range, batch)):
            # Copies, which are free of the caller's graph and of inference mode.
            pick = functools.partial(_rows_of_problem, batch, index)
            data = setup.data.copied(pick)
            rows = None if held_out is None else pick(held_out).detach().clone()
            data, rows = near_the_origin(data, rows)
            labels = None if groups is None else groups.expand(*batch, -1)[index].clone()
            own = {name: pick(x).detach().clone() for name, x in carried.items()}
            outcome = fit_one(replace(setup, data=data), rows, labels, request, **own)
            outcomes.append(outcome)
            found = outcome.notes if outcome.converged else [*outcome.notes, NO_MAXIMUM]
            notes += [f"problem {list(index)}: {note}" if batch else note for note in found]

        steps = max(len(outcome.history) for outcome in outcomes)
        padded = [x.history + x.history[-1:] * (steps - len(x.history)) for x in outcomes]
        history = torch.tensor(padded, dtype=samples.dtype, device=samples.device).T.reshape(
            steps, *batch
        )
        bandwidth = _stacked([x.bandwidth for x in outcomes], batch, samples.shape[-2])
    converged = all(outcome.converged for outcome in outcomes)
    if not converged:
        hint = "" if robust else " With ties or repeated rows, use robust=True."
        warnings.warn(f"learn_bandwidth did not converge.{hint}", RuntimeWarning, stacklevel=3)
    bandwidth = labelled(bandwidth, setup.data.columns, setup.data.index)
    return BandwidthFit(bandwidth, history[-1], history, converged, tuple(notes))


def read_held_out(data: Data, held_out: ArrayLike) -> Tensor:
    """Checked rows (*batch, m, d), in the form of the samples."""
    rows = data.accept(held_out, "held_out")
    rows = rows if data.batch_shape and rows.ndim > 1 else rows.reshape(-1, rows.shape[-1])
    require_finite_rows(rows, "held_out")
    return rows if data.domain is None else data.domain.checked(rows, "held_out")


def _read_both_targets(
    data: Data, targets: ArrayLike, held_out: ArrayLike | None, held_out_targets: ArrayLike | None
) -> dict[str, Tensor]:
    if targets is None or (held_out is None) != (held_out_targets is None):
        raise ValueError("Give targets alone, or with both held_out and held_out_targets.")
    found = {"targets": read_targets(targets, data.samples, data.index).values}
    if held_out is not None:
        name, rows = "held_out_targets", read_held_out(data, held_out)
        columns = column_names(targets, "targets")
        order = column_order(column_names(held_out_targets, name), columns, name, "targets")
        values = read_targets(held_out_targets, rows, row_index(held_out), name, "held_out").values
        if values.shape[-1] != (count := found["targets"].shape[-1]):
            raise ValueError(f"{name} has {values.shape[-1]} columns, but targets has {count}.")
        found[name] = values if order is None else values[..., order]
    return found


def learn_bandwidth(
    samples: ArrayLike,
    held_out: ArrayLike | None = None,
    *,
    structure: str = "auto",
    adaptive: bool | None = None,
    labels: ArrayLike | None = None,
    held_out_labels: ArrayLike | None = None,
    targets: ArrayLike | None = None,
    held_out_targets: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    robust: bool = True,
    progress: bool = True,
    kernel: str = "gaussian",
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    bounds: Any = None,
    periodic: Any = False,
    categorical: Any = None,
    spherical: bool = False,
    method: str = "auto",
    backend: str = "auto",
) -> BandwidthFit:
    """Find the bandwidth that maximises the held-out log-likelihood.

    A row is *held out* when its density is estimated without the row itself. By default each
    sample is held out in turn. With `labels` or `targets`, the fit instead finds the bandwidth
    that best predicts those for the held-out rows.

    Parameters
    ----------
    samples : array of shape (*batch, n, d) or (n,)
        The data. Each problem of a batch gets a bandwidth of its own.
    held_out : array of shape (*batch, m, d), optional
        The rows to score. By default each sample is scored from the others.
    structure : {"auto", "scalar", "diagonal", "full", "covariance"}
        "auto" learns a length for each feature, and adds correlations and per-sample factors
        if they gain significantly. The others are one length, one for each feature, any matrix,
        and a multiple of the data's covariance. In all of them each categorical feature has a
        length of its own.
    adaptive : bool, optional
        Whether windows are wider where samples are sparse. By default "auto" decides, and a
        named structure has no per-sample factors. With True, a named structure gets Abramson's
        factors, which are inversely proportional to the root of the density at each sample.
    labels : array of shape (n,), optional
        Each sample's class, as integers or strings. The fit then maximises the log posterior of
        each row's class, and gives the bandwidth that a classifier's classes would share.
    held_out_labels : array of shape (m,), optional
        The classes of the rows of `held_out`, if there are `labels`.
    targets : array of shape (*batch, n) or (*batch, n, t), optional
        As in `regress`. The fit then minimises the squared error of that regression, with each
        target in units of its own deviation. Useless features get great lengths.
    held_out_targets : array of shape (*batch, m) or (*batch, m, t), optional
        The targets of the rows of `held_out`, if there are `targets`.
    groups : integer array of shape (*batch, n), optional
        A label for each sample. Samples with the same label are held out together.
    robust : bool
        Guard against rounded values, repeated rows, gross outliers and rows in series.
        False gives the plain maximiser, for which "auto" is "diagonal".
    progress : bool
        Show a progress bar once a fit has run for two seconds.
    kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
        As in `log_density`.

    Returns
    -------
    BandwidthFit
        The bandwidth, with its score and notes on how it was found. Pass it wherever a bandwidth
        is wanted.

    Warns
    -----
    RuntimeWarning
        If the fit did not reach a maximum.

    Examples
    --------
    >>> tp.learn_bandwidth([0, 1, 3, 4.5, 7, 10]).bandwidth
    Bandwidth(scale=[3.623])
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    setup = read_setup(samples, options._replace(targets=targets), held_out)
    if targets is not None or held_out_targets is not None:
        if labels is not None or held_out_labels is not None:
            raise ValueError("Give labels or targets, not both.")
        both = _read_both_targets(setup.data, targets, held_out, held_out_targets)
        return learn(
            setup, held_out, groups, structure, adaptive, robust, progress, learn_regression, **both
        )
    if labels is None and held_out_labels is None:
        return learn(setup, held_out, groups, structure, adaptive, robust, progress)
    labels = by_row(labels, setup.data.index, "labels")
    held_out_labels = by_row(held_out_labels, row_index(held_out), "held_out_labels", "held_out")
    fit_one = functools.partial(learn_shared, labels, held_out_labels)
    return learn(setup, held_out, groups, structure, adaptive, robust, progress, fit_one)
