"""`learn_bandwidth` and its result."""

import functools
import itertools
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchparzen._bandwidth.rules import require_structure
from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.reading import Options, read_setup
from torchparzen._inputs import ArrayLike, as_labels, require_finite_rows
from torchparzen._learning.single import Request, learn_one
from torchparzen._tensors import broadcast_batches

QUIET_SECONDS = 2.0  # a fit shorter than this shows no progress bar
QUIET_WORK = 10**8  # nor does one whose passes have fewer pairs times features


@dataclass(frozen=True, eq=False)
class BandwidthFit:
    """What `learn_bandwidth` found.

    Attributes
    ----------
    bandwidth : Bandwidth
    log_likelihood : Tensor of shape (*batch,)
        The mean held-out log density at `bandwidth`, over the rows that were scored.
    history : Tensor of shape (steps, *batch)
        That mean after each improvement.
    converged : bool
        Whether every problem of the batch reached a maximum.
    notes : tuple of str
        What was done about ties, copies, outliers and constant or collinear columns.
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
    from tqdm import tqdm

    # On little data only compilation could take long, and that is no fit's progress.
    progress = (
        progress and problems * (samples.shape[-2] ** 2 * samples.shape[-1] + 10**6) > QUIET_WORK
    )
    bar = tqdm(
        desc="Learning the bandwidth",
        unit=" passes",
        delay=QUIET_SECONDS,
        leave=False,
        disable=not progress,
    )
    with torch.inference_mode(False), torch.enable_grad(), bar:
        yield bar.update


def _stacked(tensors: list[Any], batch: tuple[int, ...]) -> Any:
    return None if tensors[0] is None else torch.stack(tensors).reshape(batch + tensors[0].shape)


def _problem(batch: tuple[int, ...], index: tuple[int, ...], rows: Tensor) -> Tensor:
    return rows.expand(*batch, *rows.shape[-2:])[index]


def learn(
    setup: Setup,
    held_out: ArrayLike | None,
    groups: ArrayLike | None,
    structure: str,
    adaptive: bool,
    robust: bool,
    progress: bool,
) -> BandwidthFit:
    """Fit each problem of the batch."""
    require_structure(structure)
    if held_out is not None and groups is not None:
        raise ValueError("Give held_out or groups, not both.")
    samples, shapes = setup.data.samples, {"samples": setup.data.batch_shape}
    if groups is not None:
        groups = as_labels(groups, samples.shape[-2], samples.device)
        shapes["groups"] = groups.shape[:-1]
    if held_out is not None:
        held_out = read_held_out(setup.data, held_out)
        if setup.data.shards.count(held_out.shape[-2], held_out.device)[1] == 0:
            raise ValueError("held_out is empty; give it rows, or None to leave one out.")
        shapes["held_out"] = held_out.shape[:-2]
    batch, outcomes, notes = broadcast_batches(**shapes), [], []
    if 0 in batch:
        raise ValueError(f"The batch shape {batch} holds no problem to learn from.")

    with learning(progress, math.prod(batch), samples) as advance:
        request = Request(structure, adaptive, robust, advance)
        for index in itertools.product(*map(range, batch)):
            # Copies, which are free of the caller's graph and of inference mode.
            data = setup.data.copied(functools.partial(_problem, batch, index))
            rows = None if held_out is None else _problem(batch, index, held_out).detach().clone()
            labels = None if groups is None else groups.expand(*batch, -1)[index].clone()
            outcomes.append(outcome := learn_one(replace(setup, data=data), rows, labels, request))
            found = outcome.notes + ["the likelihood has no maximum, or none was reached"] * (
                not outcome.converged
            )
            notes += [f"problem {list(index)}: {note}" if batch else note for note in found]

        steps = max(len(outcome.history) for outcome in outcomes)
        padded = [x.history + x.history[-1:] * (steps - len(x.history)) for x in outcomes]
        history = torch.tensor(padded, dtype=samples.dtype, device=samples.device).T.reshape(
            steps, *batch
        )
        factor, per_sample = (
            _stacked([getattr(x.bandwidth, name) for x in outcomes], batch)
            for name in ("factor", "per_sample")
        )
    bandwidth = Bandwidth.unchecked(factor, outcomes[0].bandwidth.is_matrix, per_sample)
    converged = all(outcome.converged for outcome in outcomes)
    if not converged:
        hint = "" if robust else " With ties or repeated rows, use robust=True."
        warnings.warn(f"learn_bandwidth did not converge.{hint}", RuntimeWarning, stacklevel=3)
    return BandwidthFit(bandwidth, history[-1], history, converged, tuple(notes))


def read_held_out(data: Data, held_out: ArrayLike) -> Tensor:
    rows = data.accept(held_out, "held_out")
    rows = rows if data.batch_shape and rows.ndim > 1 else rows.reshape(-1, rows.shape[-1])
    require_finite_rows(rows, "held_out")
    return rows if data.domain is None else data.domain.checked(rows, "held_out")


def learn_bandwidth(
    samples: ArrayLike,
    held_out: ArrayLike | None = None,
    *,
    structure: str = "diagonal",
    adaptive: bool = False,
    groups: ArrayLike | None = None,
    robust: bool = True,
    progress: bool = True,
    kernel: str = "gaussian",
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    bounds: Any = None,
    periodic: Any = False,
    method: str = "auto",
    backend: str = "auto",
) -> BandwidthFit:
    """The bandwidth that maximises the held-out log-likelihood.

    Parameters
    ----------
    samples : array of shape (*batch, n, d) or (n,)
        Each problem of a batch gets a bandwidth of its own.
    held_out : array of shape (*batch, m, d), optional
        The rows to score. By default each sample is scored from the others.
    structure : {"scalar", "diagonal", "full", "covariance"}
        One length, one for each feature, any matrix, or a multiple of the data's covariance.
    adaptive : bool
        Widen each sample's window by Abramson's factor, the inverse root of the density.
    groups : integer array of shape (*batch, n), optional
        Score each sample from the samples outside its group.
    robust : bool
        Guard against rounded values, repeated rows and gross outliers. False gives the
        plain maximiser.
    progress : bool
        Show a progress bar once a fit has run for two seconds.
    kernel, weights, log_weights, bounds, periodic, method, backend
        As in `log_density`.

    Examples
    --------
    >>> tp.learn_bandwidth([0, 1, 3, 4.5, 7, 10]).bandwidth
    Bandwidth(scale=[3.623])
    """
    options = Options(kernel, weights, log_weights, bounds, periodic, method, backend)
    setup = read_setup(samples, options, held_out)
    return learn(setup, held_out, groups, structure, adaptive, robust, progress)
