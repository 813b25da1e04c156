"""Estimates whose samples are divided among the processes of a `torch.distributed` group.

Each process passes its own shard of the samples, with that shard's weights and groups, and
its own queries. All processes make the same call, and all call ``backward`` if any does.
Gradients are those of the sum of all processes' losses: a shard's go to its owner, and a
bandwidth's is the same whole on every process.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth, BandwidthLike, given_bandwidth
from torchparzen._compat import may_differentiate
from torchparzen._engine import Settings, check_device
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._estimate.groups import row_labels
from torchparzen._estimate.process_group import GroupShards
from torchparzen._estimate.reading import Inputs, Options, read_inputs
from torchparzen._estimate.selection import apply_rule
from torchparzen._inputs import ArrayLike
from torchparzen._kernels import get_kernel
from torchparzen._learning.fit import BandwidthFit, learn, read_held_out

__all__ = ["learn_bandwidth", "log_density", "loo_log_density"]

_COLUMNS = "the columns and their order"  # on which a rank that has an array has no say


def _role(tensor: Tensor | None) -> str:
    if tensor is None:
        return "absent"
    return "differentiated" if tensor.requires_grad and torch.is_grad_enabled() else "given"


def _facts(inputs: Inputs, groups: ArrayLike | None, queries: Tensor | None) -> dict[str, Any]:
    """What the processes must agree on, after the checks that one can make alone."""
    (data, weights, bandwidth), samples = inputs, inputs.rows.samples
    values = None if weights is None else weights.checked()
    labels = None if groups is None else row_labels(data, groups)
    batched = [x.ndim > 1 for x in (values, labels) if x is not None]
    if data.batch_shape or any(batched) or (bandwidth is not None and bandwidth.batch_shape):
        raise ValueError(
            "torchparzen.distributed takes one problem, with samples of shape (n, d), not a batch."
        )
    window = None
    if bandwidth is not None:
        digest = hashlib.sha256(bandwidth.factor.detach().cpu().double().numpy().tobytes())
        window = (
            f"value {digest.hexdigest()[:8]}",
            _role(bandwidth.factor),
            _role(bandwidth.per_sample),
        )
    # Differentiated weights take other collective operations than their logarithms do.
    may_be_dormant = weights is not None and not weights.are_logs and may_differentiate(values)
    return {
        "the number of features": samples.shape[-1],
        _COLUMNS: data.columns,
        "the dtype": samples.dtype,
        "bounds": data.domain,
        "bandwidth": window,
        "samples": _role(samples),
        "weights": (_role(values), may_be_dormant),
        "groups": _role(labels),
        "the queries": _role(queries),
    }


@contextmanager
def _agreement(shards: GroupShards) -> Iterator[dict[str, Any]]:
    """Collect facts. If any process fails meanwhile, or their facts differ, every one raises."""
    facts: dict[str, Any] = {}
    try:
        yield facts
    except Exception as error:
        shards.gather_objects(f"{type(error).__name__}: {error}")
        raise
    reports = shards.gather_objects(facts)
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise ValueError(f"Rank {rank} has bad input. {report}")
    for name in reports[0]:
        values = [report.get(name) for report in reports]
        if len(set(values) - ({None} if name == _COLUMNS else set())) > 1:
            raise ValueError(f"All ranks must agree on {name}, but they have {values}.")


def _read_shard(
    samples: ArrayLike,
    bandwidth: BandwidthLike,
    options: Options,
    group: dist.ProcessGroup | None,
    rows: ArrayLike | None,
    groups: ArrayLike | None,
    choices: dict[str, Any] | None = None,
) -> tuple[Setup, Bandwidth | None]:
    """The setup over all shards, and the bandwidth unless it was a name.

    `rows` are queries, or held-out rows if the `choices` of a fit are given.
    """
    shards = GroupShards(group)
    with _agreement(shards) as facts:
        kernel, settings = get_kernel(options.kernel), Settings(options.method, options.backend)
        inputs = read_inputs(samples, options, rows, given_bandwidth(bandwidth))
        check_device(settings.backend, inputs.rows.samples.device)
        accept = read_held_out if choices else Data.accept
        facts |= _facts(inputs, groups, None if rows is None else accept(inputs.rows, rows))
        facts |= {"kernel": kernel.name, "bandwidth": facts["bandwidth"] or bandwidth} | (
            choices or {}
        )
    data = replace(inputs.rows, divided=shards).weighted(inputs.weights)
    return Setup(data, kernel, settings), inputs.bandwidth


def _estimate(
    samples: ArrayLike,
    bandwidth: BandwidthLike,
    options: Options,
    group: dist.ProcessGroup | None,
    x: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Estimate:
    setup, given = _read_shard(samples, bandwidth, options, group, x, groups)
    return setup.estimate(given or apply_rule(setup.data, setup.kernel, str(bandwidth)))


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
    method: str = "auto",
    backend: str = "auto",
) -> Tensor:
    """`torchparzen.log_density` at this process's queries, from every process's samples.

    `group` is the process group, by default the world.
    """
    options = Options(kernel, weights, log_weights, bounds, periodic, method, backend)
    return _estimate(samples, bandwidth, options, group, x).evaluate(x)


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
    method: str = "auto",
    backend: str = "auto",
) -> Tensor:
    """`torchparzen.loo_log_density` of this process's samples. Labels in `groups` are global."""
    options = Options(kernel, weights, log_weights, bounds, periodic, method, backend)
    return _estimate(samples, bandwidth, options, group, groups=groups).leave_out(groups)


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
    method: str = "auto",
    backend: str = "auto",
) -> BandwidthFit:
    """`torchparzen.learn_bandwidth` on all shards. Every process gets the same bandwidth.

    Any per-sample factors are those of this process's shard.
    """
    choices = {"structure": structure, "adaptive": adaptive, "robust": robust}
    options = Options(kernel, weights, log_weights, bounds, periodic, method, backend)
    with torch.no_grad():
        setup, _ = _read_shard(samples, "learn", options, group, held_out, groups, choices)
    show = progress and setup.data.shards.rank == 0
    return learn(setup, held_out, groups, structure, adaptive, robust, show)
