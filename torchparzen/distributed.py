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
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth, BandwidthLike, given_bandwidth
from torchparzen._codings import united
from torchparzen._compat import is_eager, may_differentiate, uncompiled
from torchparzen._engine import Settings, check_device
from torchparzen._estimate.bayes import log_posteriors
from torchparzen._estimate.cataloguing import recoded, weighed_codings
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._estimate.groups import row_labels
from torchparzen._estimate.lockstep import Lockstep
from torchparzen._estimate.process_group import GroupShards, as_one_node
from torchparzen._estimate.queries import over_any_shape
from torchparzen._estimate.reading import Inputs, Options, read_inputs
from torchparzen._estimate.regression import regress_at_points
from torchparzen._estimate.selection import apply_rule
from torchparzen._estimate.targets import read_targets
from torchparzen._estimate.weights import GivenWeights
from torchparzen._frames import column_names
from torchparzen._inputs import ArrayLike
from torchparzen._kernels import get_kernel
from torchparzen._learning.episodes import read_classes
from torchparzen._learning.fit import BandwidthFit, learn, read_held_out
from torchparzen._learning.gathering import learned_from_all
from torchparzen._learning.named import (
    asks_to_learn,
    learned,
    learned_for_classes,
    learned_for_targets,
)
from torchparzen._tensors import widest_float

__all__ = ["classify", "learn_bandwidth", "log_density", "loo_log_density", "regress"]

_CALLS = itertools.count()
_COLUMNS = "the columns and their order"  # on which a rank that has an array has no say
_WHY_EAGER = "torchparzen.distributed waits for other processes; call it outside the graph."


def _role(tensor: Tensor | None) -> str:
    if tensor is None:
        return "absent"
    return "differentiated" if tensor.requires_grad and torch.is_grad_enabled() else "given"


def _fingerprint(tensor: Tensor | None) -> str:
    """Of a tensor that every process must hold alike."""
    if tensor is None:
        return _role(tensor)
    digest = hashlib.sha256(tensor.detach().cpu().double().numpy().tobytes())
    return f"value {digest.hexdigest()[:8]}, {_role(tensor)}"


def _require_one_problem(is_batched: bool) -> None:
    if is_batched:
        raise ValueError(
            "torchparzen.distributed takes one problem, with samples of shape (n, d), not a batch."
        )


def _facts(inputs: Inputs, groups: ArrayLike | None, queries: Tensor | None) -> dict[str, Any]:
    """What the processes must agree on, after the checks that one can make alone."""
    (data, weights, bandwidth), samples = inputs, inputs.rows.samples
    values = None if weights is None else weights.checked()
    labels = None if groups is None else row_labels(data, groups)
    batched = [x.ndim > 1 for x in (values, labels) if x is not None]
    _require_one_problem(
        bool(data.batch_shape or any(batched) or (bandwidth and bandwidth.batch_shape))
    )
    window = bandwidth and (_fingerprint(bandwidth.factor), _role(bandwidth.per_sample))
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


def _require_queries(x: ArrayLike | None) -> None:
    if x is None:
        raise TypeError("x is None; a rank with no queries passes an array of no rows.")


def _answer(
    steps: Lockstep,
    inputs: Inputs,
    bandwidth: BandwidthLike,
    options: Options,
    fit: Callable[[Setup], Bandwidth],
    job: Callable[..., Tensor],
    *operands: Tensor | None,
) -> Tensor:
    """``job(estimate, *operands)`` on all shards. `fit` gives a bandwidth that is to be learned."""
    data, weights, window = inputs
    if asks_to_learn(bandwidth):
        with torch.no_grad():
            window = fit(_setup(inputs, options))

    def run(points: Tensor, values: Any, factor: Any, per_sample: Any, *rest: Any) -> Tensor:
        given = weights and weights._replace(values=values)
        setup = _setup(Inputs(replace(data, samples=points), given, None), options)
        estimate = setup.estimate(
            apply_rule(setup.data, setup.kernel, str(bandwidth))
            if window is None
            else Bandwidth.unchecked(factor, window.is_matrix, per_sample)
        )
        return job(estimate, *rest)

    lengths = (None, None) if window is None else (window.factor, window.per_sample)
    return as_one_node(steps, run, data.samples, weights and weights.values, *lengths, *operands)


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

    def score(estimate: Estimate, queries: Tensor | None) -> Tensor:
        if queries is None:
            return estimate.leave_out(groups)
        return over_any_shape(estimate.at, queries, is_batched=False)

    steps = Lockstep(group)
    with steps.together():
        if not leaves_out:
            _require_queries(x)
        call = {"the function": "loo_log_density" if leaves_out else "log_density"}
        inputs, queries = _read_shard(steps, call, samples, bandwidth, options, groups, x)
        fit = partial(learned, groups=groups)
        return _answer(steps, inputs, bandwidth, options, fit, score, queries)


def _all_classes(steps: Lockstep, own: list[Any]) -> list[Any]:
    steps.meet("the classes")
    classes = set().union(*steps.gather_objects(own))
    if len({isinstance(label, str) for label in classes}) > 1:
        raise ValueError("labels must be all integers or all strings, but the ranks have both.")
    return sorted(classes)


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
    """`torchparzen.classify` at this process's queries, from every process's samples.

    The classes are those of all shards together. Every process gives the same `priors`.
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    steps = Lockstep(group)
    with steps.together():
        _require_queries(x)
        call = {"the function": "classify"}
        inputs, queries = _read_shard(steps, call, samples, bandwidth, options, None, x)
        partition, log_priors = read_classes(
            labels, priors, inputs.rows, partial(_all_classes, steps)
        )
        _require_one_problem(
            partition.places.ndim > 1 or (log_priors is not None and log_priors.ndim > 1)
        )
        _agree(steps, {"priors": _fingerprint(log_priors)})

        def fit(setup: Setup) -> Bandwidth:
            to_classes = partial(learned_for_classes, log_priors=log_priors)
            return learned_from_all(setup, partition.places, to_classes)

        def job(estimate: Estimate, queries: Tensor, logs: Tensor | None) -> Tensor:
            logs = None if logs is None else estimate.data.shards.spread(logs)
            return log_posteriors(estimate, partition, logs, queries)

        return _answer(steps, inputs, bandwidth, options, fit, job, queries, log_priors)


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
    """`torchparzen.regress` at this process's queries, from every process's samples and targets."""
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    steps = Lockstep(group)
    with steps.together():
        _require_queries(x)
        call, options = {"the function": "regress"}, options._replace(targets=targets)
        inputs, queries = _read_shard(steps, call, samples, bandwidth, options, None, x)
        given = read_targets(targets, inputs.rows.samples, inputs.rows.index)
        _require_one_problem(given.values.ndim > 2)
        form = ("one" if given.is_single else given.values.shape[-1], _role(given.values))
        _agree(steps, {"targets": form, _COLUMNS: column_names(targets, "targets")})

        def fit(setup: Setup) -> Bandwidth:
            return learned_from_all(setup, given.values, learned_for_targets)

        def job(estimate: Estimate, queries: Tensor, values: Tensor) -> Tensor:
            return regress_at_points(estimate, given._replace(values=values), queries)

        return _answer(steps, inputs, bandwidth, options, fit, job, queries, given.values)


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
