"""The steps of a sharded call: read this process's shard, then run a job on all shards."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth, BandwidthLike, given_bandwidth
from torchparzen._codings import united
from torchparzen._compat import is_eager, may_differentiate
from torchparzen._engine import Settings, check_device
from torchparzen._estimate.cataloguing import recoded, weighed_codings
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._estimate.lockstep import Lockstep
from torchparzen._estimate.process_group import GroupShards, as_one_node
from torchparzen._estimate.queries import over_any_shape
from torchparzen._estimate.reading import Inputs, Options, read_inputs
from torchparzen._estimate.selection import apply_rule
from torchparzen._estimate.weights import GivenWeights
from torchparzen._inputs import ArrayLike
from torchparzen._kernels import get_kernel
from torchparzen._learning.named import (
    asks_to_learn,
    learned,
)
from torchparzen._tensors import widest_float
from torchparzen.distributed._agreement import COLUMNS, agree, facts_of, require_equal


def _with_all_categories(steps: Lockstep, data: Data, weights: GivenWeights | None) -> Data:
    """The shard, encoded by the union of every process's categories."""
    codings = weighed_codings(data, weights)
    has_labels = torch.tensor([codings is not None], device="cpu")
    if not steps.meet("the start of a call", has_labels)[:, 0].any():
        return data
    n, d = data.samples.shape[-2:]
    reports = steps.gather_objects((data.columns, d, n, codings))
    require_equal([{COLUMNS: x[0], "the number of features": x[1]} for x in reports])
    # The columns of an empty frame may have any dtype.
    parts = [part for *_, rows, part in reports if rows]
    columns = next((x[0] for x in reports if x[0] is not None), None)
    return recoded(data, united(parts, columns, "ranks"))


def read_shard(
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
    facts = facts_of(inputs, groups, queries)
    facts |= {"kernel": kernel.name, "bandwidth": facts["bandwidth"] or bandwidth}
    agree(steps, call | facts)
    return inputs, queries


def setup_of(inputs: Inputs, options: Options) -> Setup:
    settings = Settings(options.method, options.backend)
    return Setup(inputs.rows.weighted(inputs.weights), get_kernel(options.kernel), settings)


def require_queries(x: ArrayLike | None) -> None:
    if x is None:
        raise TypeError("x is None; a rank with no queries passes an array of no rows.")


def on_all_shards(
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
            window = fit(setup_of(inputs, options))

    def run(points: Tensor, values: Any, factor: Any, per_sample: Any, *rest: Any) -> Tensor:
        given = weights and weights._replace(values=values)
        setup = setup_of(Inputs(replace(data, samples=points), given, None), options)
        estimate = setup.estimate(
            apply_rule(setup.data, setup.kernel, str(bandwidth))
            if window is None
            else Bandwidth.unchecked(factor, window.is_matrix, per_sample)
        )
        return job(estimate, *rest)

    lengths = (None, None) if window is None else (window.factor, window.per_sample)
    return as_one_node(steps, run, data.samples, weights and weights.values, *lengths, *operands)


def sharded_scores(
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
            require_queries(x)
        call = {"the function": "loo_log_density" if leaves_out else "log_density"}
        inputs, queries = read_shard(steps, call, samples, bandwidth, options, groups, x)
        fit = partial(learned, groups=groups)
        return on_all_shards(steps, inputs, bandwidth, options, fit, score, queries)


def all_classes(steps: Lockstep, own: list[Any]) -> list[Any]:
    steps.meet("the classes")
    classes = set().union(*steps.gather_objects(own))
    if len({isinstance(label, str) for label in classes}) > 1:
        raise ValueError("labels must be all integers or all strings, but the ranks have both.")
    return sorted(classes)
