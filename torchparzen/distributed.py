"""Estimates whose samples are divided among the processes of a `torch.distributed` group.

Each process passes its own shard of the samples, with that shard's weights and groups, and
its own queries. All processes make the same call, and all call ``backward`` if any does.
Gradients are those of the sum of all processes' losses: a shard's go to its owner, and a
bandwidth's is the same whole on every process.
"""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth, BandwidthLike, given_bandwidth
from torchparzen._codings import united
from torchparzen._compat import is_eager, may_differentiate, uncompiled
from torchparzen._engine import Settings, check_device
from torchparzen._estimate.cataloguing import recoded, weighed_codings
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.groups import row_labels
from torchparzen._estimate.lockstep import Lockstep
from torchparzen._estimate.process_group import GroupShards, as_one_node
from torchparzen._estimate.queries import over_any_shape
from torchparzen._estimate.reading import Inputs, Options, read_inputs
from torchparzen._estimate.selection import apply_rule
from torchparzen._estimate.weights import GivenWeights
from torchparzen._inputs import ArrayLike
from torchparzen._kernels import get_kernel
from torchparzen._learning.fit import BandwidthFit, learn, read_held_out
from torchparzen._tensors import widest_float

__all__ = ["learn_bandwidth", "log_density", "loo_log_density"]

_CALLS = itertools.count()
_COLUMNS = "the columns and their order"  # on which a rank that has an array has no say
_WHY_EAGER = "torchparzen.distributed waits for other processes; call it outside the graph."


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
        "the type of device": samples.device.type,
        "bounds": data.domain,
        "spherical": data.spherical,
        "bandwidth": window,
        "samples": _role(samples),
        "weights": (_role(values), may_be_dormant),
        "groups": _role(labels),
        "the queries": _role(queries),
    }


def _agree(steps: Lockstep, facts: dict[str, Any]) -> None:
    """Raise on every process unless their facts are the same."""
    steps.meet("the check of a call")
    numbers, reports = zip(*steps.gather_objects((next(_CALLS), facts)), strict=True)
    steps.call = numbers[0]
    _require_equal(reports)


def _require_equal(reports: Sequence[dict[str, Any]]) -> None:
    for name in reports[0]:
        values = [report.get(name) for report in reports]
        stated = [x for x in values if x is not None or name != _COLUMNS]
        if any(value != stated[0] for value in stated):
            raise ValueError(f"All ranks must agree on {name}, but they have {values}.")


def _with_all_categories(steps: Lockstep, data: Data, weights: GivenWeights | None) -> Data:
    """The shard, encoded by the union of every process's categories."""
    codings = weighed_codings(data, weights)
    has_labels = torch.tensor([codings is not None], device="cpu")
    if not steps.meet("the start of a call", has_labels)[:, 0].any():
        return data
    n, d = data.samples.shape[-2:]
    reports = steps.gather_objects((data.columns, d, n, codings))
    _require_equal([{_COLUMNS: x[0], "the number of features": x[1]} for x in reports])
    # The columns of an empty frame may have any dtype.
    parts = [part for *_, rows, part in reports if rows]
    columns = next((x[0] for x in reports if x[0] is not None), None)
    return recoded(data, united(parts, columns, "ranks"))


def _read_shard(
    steps: Lockstep,
    call: dict[str, Any],
    samples: ArrayLike,
    bandwidth: BandwidthLike,
    options: Options,
    groups: ArrayLike | None,
    rows: ArrayLike | None = None,
    accept: Callable[[Data, ArrayLike], Tensor] = Data.accept,
) -> tuple[Inputs, Tensor | None]:
    """This process's checked inputs and accepted `rows`, once all agree on them and the `call`."""
    if not is_eager():
        raise NotImplementedError(
            "torchparzen.distributed cannot run under torch.func, forward mode or a tracer; call "
            "it plainly, and use backward for gradients."
        )
    kernel, settings = get_kernel(options.kernel), Settings(options.method, options.backend)
    given = given_bandwidth(bandwidth)
    data, weights, window = read_inputs(samples, options, rows, given, is_shard=True)
    check_device(settings.backend, device := data.samples.device)
    if weights is not None:
        # One format on every process. Lists and counts may need more range than the samples have.
        dtype = data.samples.dtype if may_differentiate(weights.values) else widest_float(device)
        weights = weights._replace(values=weights.values.to(device, dtype))
    data = _with_all_categories(steps, data, weights)
    inputs = Inputs(replace(data, divided=GroupShards(steps)), weights, window)
    queries = None if rows is None else accept(data, rows)
    facts = _facts(inputs, groups, queries)
    facts |= {"kernel": kernel.name, "bandwidth": facts["bandwidth"] or bandwidth}
    _agree(steps, call | facts)
    return inputs, queries


def _setup(inputs: Inputs, options: Options) -> Setup:
    settings = Settings(options.method, options.backend)
    return Setup(inputs.rows.weighted(inputs.weights), get_kernel(options.kernel), settings)


def _scores(
    samples: ArrayLike,
    bandwidth: BandwidthLike,
    options: Options,
    group: dist.ProcessGroup | None,
    leaves_out: bool,
    x: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Tensor:
    """The log density at `x`, or that of each sample from the other groups."""
    steps = Lockstep(group)
    with steps.together():
        if x is None and not leaves_out:
            raise TypeError("x is None; a rank with no queries passes an array of no rows.")
        call = {"the function": "loo_log_density" if leaves_out else "log_density"}
        inputs, queries = _read_shard(steps, call, samples, bandwidth, options, groups, x)
        data, weights, window = inputs

        def score(
            points: Tensor, queries: Any, values: Any, factor: Any, per_sample: Any
        ) -> Tensor:
            given = weights and weights._replace(values=values)
            setup = _setup(Inputs(replace(data, samples=points), given, None), options)
            estimate = setup.estimate(
                apply_rule(setup.data, setup.kernel, str(bandwidth))
                if window is None
                else Bandwidth.unchecked(factor, window.is_matrix, per_sample)
            )
            if queries is None:
                return estimate.leave_out(groups)
            return over_any_shape(estimate.at, queries, is_batched=False)

        lengths = (None, None) if window is None else (window.factor, window.per_sample)
        return as_one_node(
            steps, score, data.samples, queries, weights and weights.values, *lengths
        )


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
    """`torchparzen.log_density` at this process's queries, from every process's samples.

    `group` is the process group, by default the world.
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    return _scores(samples, bandwidth, options, group, leaves_out=False, x=x)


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
    """`torchparzen.loo_log_density` of this process's samples. Labels in `groups` are global."""
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    return _scores(samples, bandwidth, options, group, leaves_out=True, groups=groups)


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
    """`torchparzen.learn_bandwidth` on all shards. Every process gets the same bandwidth.

    Any per-sample factors are those of this process's shard.
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    choices = {"structure": structure, "adaptive": adaptive, "robust": robust}
    call = {"the function": "learn_bandwidth", **choices}
    steps = Lockstep(group)
    with steps.together():
        with torch.no_grad():
            inputs, _ = _read_shard(
                steps, call, samples, "learn", options, groups, held_out, read_held_out
            )
            setup = _setup(inputs, options)
        show = progress and steps.rank == 0
        return learn(setup, held_out, groups, structure, adaptive, robust, show)
