"""From the entrance to a differentiable sum of operands with one batch axis."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchparzen._compat import (
    allows_custom_functions,
    is_mapped,
    may_differentiate,
    readable,
    savable,
    transformed,
)
from torchparzen._engine import backends, dispatch
from torchparzen._engine.autograd import Reduction
from torchparzen._engine.backends import dense
from torchparzen._engine.batches import Tensors, over_batch
from torchparzen._engine.dispatch import Plan
from torchparzen._engine.folds import with_flat_excess
from torchparzen._engine.matches import sum_by_matches
from torchparzen._engine.problem import PAIR_AXES, Pairs, Totals
from torchparzen._engine.settings import Settings
from torchparzen._engine.sweep import Runner, Sums, Sweep
from torchparzen._engine.sweep_operator import route
from torchparzen._engine.weightings import sum_weightings
from torchparzen._kernels import Kernel
from torchparzen._tensors import widest_float

type Router = Callable[[Settings], Runner]  # makes what runs the sweeps of one call


def sum_pairs(kernel: Kernel, pairs: Pairs, settings: Settings) -> Totals:
    if may_differentiate(*pairs):
        pairs = Pairs(*savable(pairs))
    if pairs.limits is not None and not kernel.box:
        pairs = with_flat_excess(pairs)
    return reduce_with(route, kernel, pairs, settings)


def reduce_with(router: Router, kernel: Kernel, pairs: Pairs, settings: Settings) -> Totals:
    if transformed():
        if is_mapped(*pairs) and allows_custom_functions():
            return Totals(*_Unmapped.apply((router, kernel, settings), *pairs))
        # An outer vmap may make the sweeps far larger than they look here.
        is_dense = dispatch.work_of(pairs, math.prod(pairs.batch_shape)) == 0
    else:
        is_dense = _is_dense(pairs, settings)
    if is_dense:
        return _exactly(partial(dense.totals, kernel), kernel, pairs, backends.TORCH)
    summer = partial(_sum_arranged, router, kernel)
    if pairs.penalties is not None and (found := sum_by_matches(summer, kernel, pairs, settings)):
        return found
    return sum_weightings(summer, kernel, pairs, settings)


def _is_dense(pairs: Pairs, settings: Settings) -> bool:
    """Whether the formula, with all pairs at once, takes the place of sweeps."""
    work = dispatch.work_of(pairs, math.prod(pairs.batch_shape))
    # The formula's number of images would have to be fixed without a look at the bandwidth.
    if not work <= (backends.SMALL if pairs.limits is None else 0):
        return False
    return work == 0 or backends.choose(settings.backend, pairs.samples, work) is backends.TORCH


def _sum_arranged(router: Router, kernel: Kernel, pairs: Pairs, settings: Settings) -> Totals:
    def function(operands: Tensors) -> Tensors:
        pairs = Pairs(*operands)
        # Only the CPU's values can be read with no wait. Sweeps see them even under vmap.
        may_read = pairs.samples.is_cpu and readable(None if transformed() else pairs.samples)
        reduction = Reduction(kernel, router(settings), may_read)
        reduction.bulk = dense.bulk_of(pairs)
        if not kernel.box:
            return reduction(pairs)
        return _exactly(
            reduction, kernel, pairs, dispatch.choose_backend(Sweep(kernel, pairs), settings)
        )

    return Totals(*over_batch(function, pairs, PAIR_AXES))


def _exactly(
    function: Callable[[Pairs], Totals], kernel: Kernel, pairs: Pairs, backend: backends.Backend
) -> Totals:
    """A box's counts are exact only in float64, or where the back end settles ties itself."""
    if not kernel.box:
        return function(pairs)
    if backend is backends.NUMBA and pairs.stretch is None and pairs.limits is None:
        return function(pairs)
    widest = widest_float(pairs.samples.device)
    wide = function(pairs.map(lambda x: x.to(widest) if x.is_floating_point() else x))
    return Totals._make(x if x is None else x.to(pairs.samples.dtype) for x in wide)


class _Unmapped(torch.autograd.Function):
    """Under vmap, makes the mapped axis a batch axis and starts again."""

    @staticmethod
    def forward(*_: Any) -> Any:
        raise AssertionError("An operand is mapped, so only the vmap rule runs.")

    @staticmethod
    def setup_context(*_: Any) -> None:  # type: ignore[override]
        pass

    @staticmethod
    def vmap(info: Any, dims: Any, call: Any, *operands: Any) -> Any:
        router, kernel, settings = call
        moved = [
            x if dim is None else x.movedim(dim, 0)
            for x, dim in zip(operands, dims[1:], strict=True)
        ]
        described = list(zip(moved, dims[1:], PAIR_AXES, strict=True))
        rank = max(
            x.ndim - (dim is not None) - len(last) for x, dim, last in described if x is not None
        )
        pairs = Pairs._make(
            x if dim is None else x[(slice(None), *[None] * (rank + len(last) + 1 - x.ndim))]
            for x, dim, last in described
        )
        totals = reduce_with(router, kernel, pairs, settings)
        return tuple(totals), tuple(None if x is None else 0 for x in totals)


def plan(kernel: Kernel, pairs: Pairs, settings: Settings) -> Plan:
    """How `sum_pairs` would sum its first problem."""
    if _is_dense(pairs, settings):
        return Plan(backends.TORCH.name, dispatch.DIRECT.name)
    plans = []

    def router(settings: Settings) -> Runner:
        def note(sweep: Sweep) -> Sums:
            backend = dispatch.choose_backend(sweep, settings)
            plans.append(
                Plan(backend.name, dispatch.first_offer(sweep, backend, settings).method.name)
            )
            return Sums._make(x if x is None else x.fill_(1) for x in sweep.empty_sums())

        return note

    reduce_with(router, kernel, pairs.map(torch.Tensor.detach), settings)
    return plans[0]
