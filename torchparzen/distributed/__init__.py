"""Estimates whose samples are divided among the processes of a `torch.distributed` group.

Each process passes its own shard of the samples, with that shard's weights and groups, and
its own queries. All processes make the same call, and all call ``backward`` if any does.
Gradients are those of the sum of all processes' losses: a shard's go to its owner, and a
bandwidth's is the same whole on every process.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth, BandwidthLike
from torchparzen._compat import uncompiled
from torchparzen._estimate.bayes import log_posteriors
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._estimate.lockstep import Lockstep
from torchparzen._estimate.reading import Options
from torchparzen._estimate.regression import regress_at_points
from torchparzen._estimate.targets import read_targets
from torchparzen._frames import column_names
from torchparzen._inputs import ArrayLike
from torchparzen._learning.episodes import read_classes
from torchparzen._learning.fit import BandwidthFit, learn, read_held_out
from torchparzen._learning.gathering import learned_from_all
from torchparzen._learning.named import (
    learned_for_classes,
    learned_for_targets,
)
from torchparzen.distributed._agreement import (
    COLUMNS,
    agree,
    fingerprint,
    require_one_problem,
    role,
)
from torchparzen.distributed._calls import (
    all_classes,
    on_all_shards,
    read_shard,
    require_queries,
    setup_of,
    sharded_scores,
)

__all__ = ["classify", "learn_bandwidth", "log_density", "loo_log_density", "regress"]

_WHY_EAGER = "torchparzen.distributed waits for other processes; call it outside the graph."


@uncompiled(_WHY_EAGER)
def log_density(
    x: ArrayLike,
    samples: ArrayLike,
    bandwidth: BandwidthLike = "scott",
    *,
    group: dist.ProcessGroup | None = None,
    kernel: str = "gaussian",
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    bounds: Any = None,
    periodic: Any = False,
    categorical: Any = None,
    spherical: bool = False,
    method: str = "auto",
    backend: str = "auto",
) -> Tensor:
    """Give the log density at this process's queries, from every process's samples.

    This is `torchparzen.log_density` for samples that are divided among processes.

    Parameters
    ----------
    x : array of shape (m, d)
        This process's queries, of which there may be none.
    samples : array of shape (n, d) or (n,)
        This process's shard. Shards may be uneven or empty.
    bandwidth : str, float, array of shape (d,) or Bandwidth
        The same on every process, apart from per-sample factors. A rule or "learn" sees all shards.
    group : torch.distributed.ProcessGroup, optional
        The processes that hold the shards. The default is all of them.
    weights, log_weights : array of shape (n,), optional
        The weights of this shard's rows, on the same scale in all shards, or their logarithms.
    kernel, bounds, periodic, categorical, spherical, method, backend
        As in `torchparzen.log_density`, and the same on every process.

    Returns
    -------
    Tensor of shape (m,)
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    return sharded_scores(samples, bandwidth, options, group, leaves_out=False, x=x)


@uncompiled(_WHY_EAGER)
def loo_log_density(
    samples: ArrayLike,
    bandwidth: BandwidthLike = "scott",
    *,
    groups: ArrayLike | None = None,
    group: dist.ProcessGroup | None = None,
    kernel: str = "gaussian",
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    bounds: Any = None,
    periodic: Any = False,
    categorical: Any = None,
    spherical: bool = False,
    method: str = "auto",
    backend: str = "auto",
) -> Tensor:
    """Give the log density of each of this process's samples, from all the other samples.

    This is `torchparzen.loo_log_density` for samples that are divided among processes.

    Parameters
    ----------
    samples : array of shape (n, d) or (n,)
        This process's shard. Shards may be uneven or empty.
    bandwidth : str, float, array of shape (d,) or Bandwidth
        The same on every process, apart from per-sample factors. A rule or "learn" sees all shards.
    groups : integer array of shape (n,), optional
        A label for each row. Rows with the same label are left out together, in whichever shard.
    group : torch.distributed.ProcessGroup, optional
        The processes that hold the shards. The default is all of them.
    weights, log_weights : array of shape (n,), optional
        The weights of this shard's rows, on the same scale in all shards, or their logarithms.
    kernel, bounds, periodic, categorical, spherical, method, backend
        As in `torchparzen.log_density`, and the same on every process.

    Returns
    -------
    Tensor of shape (n,)
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    return sharded_scores(samples, bandwidth, options, group, leaves_out=True, groups=groups)


@uncompiled(_WHY_EAGER)
def classify(
    x: ArrayLike,
    samples: ArrayLike,
    labels: ArrayLike,
    bandwidth: BandwidthLike = "scott",
    *,
    priors: ArrayLike | None = None,
    group: dist.ProcessGroup | None = None,
    kernel: str = "gaussian",
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    bounds: Any = None,
    periodic: Any = False,
    categorical: Any = None,
    spherical: bool = False,
    method: str = "auto",
    backend: str = "auto",
) -> Tensor:
    """Give the log probability of each class at this process's queries.

    This is `torchparzen.classify` for samples that are divided among processes.

    Parameters
    ----------
    x : array of shape (m, d)
        This process's queries, of which there may be none.
    samples : array of shape (n, d) or (n,)
        This process's shard. Shards may be uneven or empty.
    labels : array of shape (n,)
        The class of each of this shard's rows, as integers or strings.
    bandwidth : str, float, array of shape (d,) or Bandwidth
        The same on every process, apart from per-sample factors. A rule or "learn" sees all shards.
    priors : array of shape (classes,) or dict, optional
        The classes' relative probabilities, the same on every process. The default is each
        class's share of the weight.
    group : torch.distributed.ProcessGroup, optional
        The processes that hold the shards. The default is all of them.
    weights, log_weights : array of shape (n,), optional
        The weights of this shard's rows, on the same scale in all shards, or their logarithms.
    kernel, bounds, periodic, categorical, spherical, method, backend
        As in `torchparzen.log_density`, and the same on every process.

    Returns
    -------
    Tensor of shape (m, classes)
        The columns are the classes of all shards together, in ascending order.
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    steps = Lockstep(group)
    with steps.together():
        require_queries(x)
        call = {"the function": "classify"}
        inputs, queries = read_shard(steps, call, samples, bandwidth, options, None, x)
        partition, log_priors = read_classes(
            labels, priors, inputs.rows, partial(all_classes, steps)
        )
        require_one_problem(
            partition.places.ndim > 1 or (log_priors is not None and log_priors.ndim > 1)
        )
        agree(steps, {"priors": fingerprint(log_priors)})

        def fit(setup: Setup) -> Bandwidth:
            to_classes = partial(learned_for_classes, log_priors=log_priors)
            return learned_from_all(setup, partition.places, to_classes, partition.classes)

        def job(estimate: Estimate, queries: Tensor, logs: Tensor | None) -> Tensor:
            logs = None if logs is None else estimate.data.shards.spread(logs)
            return log_posteriors(estimate, partition, logs, queries)

        return on_all_shards(steps, inputs, bandwidth, options, fit, job, queries, log_priors)


@uncompiled(_WHY_EAGER)
def regress(
    x: ArrayLike,
    samples: ArrayLike,
    targets: ArrayLike,
    bandwidth: BandwidthLike = "scott",
    *,
    group: dist.ProcessGroup | None = None,
    kernel: str = "gaussian",
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    bounds: Any = None,
    periodic: Any = False,
    categorical: Any = None,
    spherical: bool = False,
    method: str = "auto",
    backend: str = "auto",
) -> Tensor:
    """Predict the targets at this process's queries, from every process's samples.

    This is `torchparzen.regress` for samples that are divided among processes.

    Parameters
    ----------
    x : array of shape (m, d)
        This process's queries, of which there may be none.
    samples : array of shape (n, d) or (n,)
        This process's shard. Shards may be uneven or empty.
    targets : array of shape (n,) or (n, t)
        The targets of this shard's rows.
    bandwidth : str, float, array of shape (d,) or Bandwidth
        The same on every process, apart from per-sample factors. A rule or "learn" sees all shards.
    group : torch.distributed.ProcessGroup, optional
        The processes that hold the shards. The default is all of them.
    weights, log_weights : array of shape (n,), optional
        The weights of this shard's rows, on the same scale in all shards, or their logarithms.
    kernel, bounds, periodic, categorical, spherical, method, backend
        As in `torchparzen.log_density`, and the same on every process.

    Returns
    -------
    Tensor of shape (m,) or (m, t)
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    steps = Lockstep(group)
    with steps.together():
        require_queries(x)
        call, options = {"the function": "regress"}, options._replace(targets=targets)
        inputs, queries = read_shard(steps, call, samples, bandwidth, options, None, x)
        given = read_targets(targets, inputs.rows.samples, inputs.rows.index)
        require_one_problem(given.values.ndim > 2)
        form = ("one" if given.is_single else given.values.shape[-1], role(given.values))
        agree(steps, {"targets": form, COLUMNS: column_names(targets, "targets")})

        def fit(setup: Setup) -> Bandwidth:
            return learned_from_all(setup, given.values, learned_for_targets)

        def job(estimate: Estimate, queries: Tensor, values: Tensor) -> Tensor:
            return regress_at_points(estimate, given._replace(values=values), queries)

        return on_all_shards(steps, inputs, bandwidth, options, fit, job, queries, given.values)


@uncompiled(_WHY_EAGER)
def learn_bandwidth(
    samples: ArrayLike,
    held_out: ArrayLike | None = None,
    *,
    structure: str = "auto",
    adaptive: bool | None = None,
    groups: ArrayLike | None = None,
    robust: bool = True,
    progress: bool = True,
    group: dist.ProcessGroup | None = None,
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
    """Find the bandwidth that maximises the held-out log-likelihood of all the shards.

    This is `torchparzen.learn_bandwidth` for samples that are divided among processes.

    Parameters
    ----------
    samples : array of shape (n, d) or (n,)
        This process's shard. Shards may be uneven or empty.
    held_out : array of shape (m, d), optional
        This process's rows to score. By default each sample is scored from the others.
    structure, adaptive, robust
        As in `torchparzen.learn_bandwidth`, and the same on every process.
    groups : integer array of shape (n,), optional
        A label for each row. Rows with the same label are left out together, in whichever shard.
    progress : bool
        Whether the group's first process shows a progress bar during a long fit.
    group : torch.distributed.ProcessGroup, optional
        The processes that hold the shards. The default is all of them.
    weights, log_weights : array of shape (n,), optional
        The weights of this shard's rows, on the same scale in all shards, or their logarithms.
    kernel, bounds, periodic, categorical, spherical, method, backend
        As in `torchparzen.log_density`, and the same on every process.

    Returns
    -------
    BandwidthFit
        The same on every process, except that any per-sample factors are those of its own shard.
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    choices = {"structure": structure, "adaptive": adaptive, "robust": robust}
    call = {"the function": "learn_bandwidth", **choices}
    steps = Lockstep(group)
    with steps.together():
        with torch.no_grad():
            inputs, _ = read_shard(
                steps, call, samples, "learn", options, groups, held_out, read_held_out
            )
            setup = setup_of(inputs, options)
        show = progress and steps.rank == 0
        return learn(setup, held_out, groups, structure, adaptive, robust, show)
