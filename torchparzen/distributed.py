"""Estimates whose samples are divided among the processes of a `torch.distributed` group.

Each process passes its own shard of the samples, with that shard's weights and groups, and
its own queries. All processes make the same call, and all call ``backward`` if any does.
Gradients are those of the sum of all processes' losses: a shard's go to its owner, and a
bandwidth's is the same whole on every process.
"""

import hashlib
from dataclasses import replace
from typing import Any, Unpack

import torch
import torch.distributed as dist
from torch import Tensor

from torchparzen._bandwidth import BandwidthLike
from torchparzen._engine import backends
from torchparzen._engine.planner import Settings
from torchparzen._estimate import Estimate, Options, read_operands
from torchparzen._inputs import ArrayLike, as_labels
from torchparzen._kernels import get_kernel
from torchparzen._learning.fit import BandwidthFit, learn, read_held_out
from torchparzen._process_group import GroupShards
from torchparzen._rules import apply_rule

__all__ = ["learn_bandwidth", "log_density", "loo_log_density"]


def _read_shard(
    samples: ArrayLike, bandwidth: BandwidthLike, rows: Any, groups: Any, scored: bool, options: Any
) -> tuple[Estimate, dict[str, Any]]:
    """Everything that can be checked alone, and what the processes must agree on."""
    options = dict(options)
    kernel = get_kernel(options.pop("kernel", "gaussian"))
    settings = Settings(options.pop("method", "auto"), options.pop("backend", "auto"))
    rule = bandwidth if isinstance(bandwidth, str) else None
    data, given = read_operands(samples, 1.0 if rule else bandwidth, rows, **options)
    assert not isinstance(given, str)
    estimate = Estimate(data, given, kernel, settings)
    backends.check_device(settings.backend, data.samples.device)
    labels = (
        None if groups is None else as_labels(groups, data.samples.shape[-2], data.samples.device)
    )
    if estimate.batch_shape or (labels is not None and labels.ndim > 1):
        raise ValueError(
            "torchparzen.distributed takes one problem, with samples of shape (n, d), not a batch."
        )
    queries = (
        None
        if rows is None
        else read_held_out(estimate, rows)
        if scored
        else estimate.accept(rows)[1]
    )

    def role(tensor: Tensor | None) -> str:
        return (
            "absent"
            if tensor is None
            else "differentiated"
            if tensor.requires_grad and torch.is_grad_enabled()
            else "given"
        )

    digest = hashlib.sha256(given.factor.detach().cpu().double().numpy().tobytes()).hexdigest()[:8]
    return estimate, {
        "the number of features": data.samples.shape[-1],
        "the dtype": data.samples.dtype,
        "kernel": kernel.name,
        "bounds": data.domain,
        "bandwidth": (rule or f"value {digest}", role(given.factor), role(given.per_sample)),
        "samples": role(data.samples),
        "weights": (role(data.log_weights), role(data.dormant)),
        "groups": role(labels),
        "the queries": role(queries),
    }


def _estimate(
    samples: ArrayLike,
    bandwidth: BandwidthLike,
    group: dist.ProcessGroup | None,
    options: Any,
    rows: Any = None,
    groups: Any = None,
    **choices: Any,
) -> Estimate:
    """The estimate over all shards. If any process's input is bad, every process raises."""
    shards = GroupShards(group)
    try:
        local, facts = _read_shard(samples, bandwidth, rows, groups, bool(choices), options)
    except Exception as error:
        shards.gather_objects(f"{type(error).__name__}: {error}")
        raise
    reports = shards.gather_objects(facts | choices)
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise ValueError(f"Rank {rank} has bad input. {report}")
    for name in reports[0]:
        if len(set(values := [report.get(name) for report in reports])) > 1:
            raise ValueError(f"All ranks must agree on {name}, but they have {values}.")

    data = replace(local.data, divided=shards).normalised()
    chosen = (
        apply_rule(data, local.kernel, bandwidth) if isinstance(bandwidth, str) else local.bandwidth
    )
    return replace(local, data=data, bandwidth=chosen)


def log_density(
    x: ArrayLike,
    samples: ArrayLike,
    bandwidth: BandwidthLike = "scott",
    *,
    group: dist.ProcessGroup | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`torchparzen.log_density` at this process's queries, from every process's samples.

    `group` is the process group, by default the world.
    """
    return _estimate(samples, bandwidth, group, options, rows=x).evaluate(x)


def loo_log_density(
    samples: ArrayLike,
    bandwidth: BandwidthLike = "scott",
    *,
    groups: ArrayLike | None = None,
    group: dist.ProcessGroup | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`torchparzen.loo_log_density` of this process's samples. Labels in `groups` are global."""
    return _estimate(samples, bandwidth, group, options, groups=groups).leave_out(groups)


def learn_bandwidth(
    samples: ArrayLike,
    held_out: ArrayLike | None = None,
    *,
    structure: str = "diagonal",
    adaptive: bool = False,
    groups: ArrayLike | None = None,
    robust: bool = True,
    progress: bool = True,
    group: dist.ProcessGroup | None = None,
    **options: Unpack[Options],
) -> BandwidthFit:
    """`torchparzen.learn_bandwidth` on all shards. Every process gets the same bandwidth.

    With ``adaptive=True`` the per-sample factors are those of this process's shard.
    """
    choices = {"structure": structure, "adaptive": adaptive, "robust": robust}
    with torch.no_grad():
        estimate = _estimate(samples, 1.0, group, options, held_out, groups, **choices)
    show = progress and estimate.data.shards.rank == 0
    return learn(estimate, held_out, groups, structure, adaptive, robust, show)
