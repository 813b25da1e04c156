"""The engine's entrance."""

from functools import partial

import torch
from torch import Tensor

from torchparzen._compat import readable, transformed
from torchparzen._engine import backends, plain
from torchparzen._engine.autograd import differentiable_log_sum
from torchparzen._engine.planner import Plan, Route, Settings, describe
from torchparzen._engine.problem import Pairs, Sweep
from torchparzen._kernels import Kernel


def _exact_for(kernel: Kernel, pairs: Pairs, settings: Settings) -> Pairs:
    """A box's counts are exact only in float64, or where the back end settles ties itself."""
    if not kernel.box or pairs.samples.device.type == "mps":
        return pairs
    if (
        pairs.stretch is None
        and pairs.samples.is_cpu
        and backends.choose(settings.backend, pairs) == "numba"
    ):
        return pairs
    return pairs.map(lambda x: x.double() if x.is_floating_point() else x)


def log_sum(kernel: Kernel, pairs: Pairs, settings: Settings) -> Tensor:
    """The reduction that `problem` describes, of shape (batch, m). The queries are finite."""
    dtype, pairs = pairs.samples.dtype, _exact_for(kernel, pairs, settings)
    if pairs.queries.numel() == 0:
        return plain.dense_log_sum(kernel, pairs).to(dtype)
    if torch.compiler.is_compiling():
        from torchparzen._engine.traced import traced_log_sum

        return traced_log_sum(kernel.name, settings.backend, *pairs).to(dtype)

    if transformed() or not readable(pairs.samples):
        # Under vmap the true sizes show only when a sweep runs.
        run = partial(backends.run_directly, settings.backend)
        return differentiable_log_sum(kernel, pairs, run).to(dtype)
    backend = backends.choose(settings.backend, pairs)
    if backend == "torch" and backends.is_small(pairs):
        return plain.dense_log_sum(kernel, pairs).to(dtype)
    return differentiable_log_sum(kernel, pairs, Route(backend, settings)).to(dtype)


def plan(kernel: Kernel, pairs: Pairs, settings: Settings) -> Plan:
    return describe(Sweep(kernel, _exact_for(kernel, pairs, settings).map(Tensor.detach)), settings)
