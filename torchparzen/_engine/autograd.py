"""The reduction as a differentiable function: sweeps for its value and its gradient."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchparzen._compat import forward_mode_depth, may_differentiate
from torchparzen._engine import plain
from torchparzen._engine.problem import QUERY_FIELDS, Pairs, Runner, Sums, Sweep, Upstream
from torchparzen._engine.rowwise import RowMap, Rowwise, apply_folded, scatter
from torchparzen._kernels import Kernel

QUERIES, SAMPLES, WIDTH, LOG_WEIGHTS, STRETCH = range(5)
OPERANDS = len(Pairs._fields)


def _dense(kernel: Kernel) -> RowMap:
    by_row = tuple(name in QUERY_FIELDS for name in Pairs._fields)
    return RowMap(lambda tensors: [plain.dense_log_sum(kernel, Pairs(*tensors))], by_row, (True,))


def _log_of(sums: Sums) -> Tensor:
    return sums.total.log().add_(sums.shift, alpha=math.log(2))


@dataclass(frozen=True)
class _Call:
    kernel: Kernel
    run: Runner
    first: bool  # the forward sweep also gathers what the queries' gradient needs
    second: bool  # and what the width's needs


@dataclass(frozen=True)
class _GradientMap(RowMap):
    call: _Call
    wanted: tuple[int, ...]


class _Gradient(Rowwise):
    """The fused gradient. Its own derivatives come from the dense formula."""

    @staticmethod
    def forward(task: _GradientMap, *tensors: Any) -> tuple[Tensor, ...]:  # type: ignore[override]
        first: Any
        second: Any
        pairs = Pairs(*tensors[:OPERANDS])
        gradient, shift, total, first, second = tensors[OPERANDS:]
        kernel, run = task.call.kernel, task.call.run
        wanted = set(task.wanted) & {LOG_WEIGHTS} if kernel.flat else set(task.wanted)
        gain = (gradient / total).masked_fill_(total == 0, 0)
        width = pairs.width[:, None]
        found: dict[int, Tensor] = {}

        if (QUERIES in wanted and first is None) or (WIDTH in wanted and second is None):
            _, _, first, second = run(Sweep(kernel, pairs, True, True))
        if QUERIES in wanted:
            found[QUERIES] = (first * -gain[..., None]).div_(width)
        if WIDTH in wanted:
            found[WIDTH] = (second * gain[..., None]).sum(1) / pairs.width

        if wanted - {QUERIES, WIDTH}:
            sweep = Sweep(
                kernel, pairs, SAMPLES in wanted, STRETCH in wanted, Upstream(shift, gain)
            )
            _, found[LOG_WEIGHTS], first, second = run(sweep)
            if SAMPLES in wanted:
                found[SAMPLES] = first / -width
            if STRETCH in wanted:
                found[STRETCH] = second.sum(-1) / pairs.stretch
        return tuple(found[i] if i in found else torch.zeros_like(tensors[i]) for i in task.wanted)


class _LogSum(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *operands: Any) -> Any:
        sums = call.run(Sweep(call.kernel, Pairs(*operands), call.first, call.second))
        return _log_of(sums), *sums

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, *operands = inputs
        ctx.mark_non_differentiable(*(x for x in output[1:] if x is not None))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands, *output[1:])
        ctx.save_for_forward(*operands, *output[1:])

    @staticmethod
    def backward(ctx: Any, gradient: Any, *_: Any) -> Any:
        if gradient is None:
            return (None,) * (1 + OPERANDS)
        wanted = tuple(index for index, flag in enumerate(ctx.needs_input_grad[1:]) if flag)
        dense, saved = _dense(ctx.call.kernel).pullback(wanted), ctx.saved_tensors
        task = _GradientMap(dense.function, dense.inputs, dense.outputs, ctx.call, wanted)
        found = _Gradient.apply(task, *saved[:OPERANDS], gradient, *saved[OPERANDS:])
        return None, *scatter(found, wanted, OPERANDS)

    @staticmethod
    def jvp(ctx: Any, _: Any, *tangents: Any) -> Any:
        saved = ctx.saved_tensors
        (tangent,) = _dense(ctx.call.kernel).push(saved[:OPERANDS], [saved[OPERANDS]], tangents)
        return tangent, None, None, None, None

    @staticmethod
    def vmap(info: Any, dims: Any, *arguments: Any) -> Any:
        return apply_folded(_LogSum, info, dims, *arguments)


def differentiable_log_sum(kernel: Kernel, pairs: Pairs, run: Runner) -> Tensor:
    if forward_mode_depth() > 1:
        # torch drops the outer tangent inside a custom jvp. Forward mode keeps no chunk.
        dense = _dense(kernel)
        return torch.cat([dense.function(chunk)[0] for _, chunk in dense.chunks(pairs)], 1)
    if not may_differentiate(*pairs):
        return _log_of(run(Sweep(kernel, pairs)))
    recording = torch.is_grad_enabled() and not kernel.flat
    first, second = (recording and x.requires_grad for x in (pairs.queries, pairs.width))
    return _LogSum.apply(_Call(kernel, run, first, second), *pairs)[0]
