"""A small problem's log density in one launch, and its gradients in one more.

On a GPU such a call takes as long as its Python does, so this route passes by the steps that the
others share. It serves the plainest operands, and leaves higher derivatives to the reduction.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchparzen._compat import has_memory, is_eager, savable
from torchparzen._engine import backends
from torchparzen._engine.pointers import Misfit
from torchparzen._engine.problem import Pairs
from torchparzen._engine.reduction import sum_pairs
from torchparzen._engine.settings import Settings
from torchparzen._engine.sweep import checked_batch
from torchparzen._kernels import Kernel
lazy from torchparzen._engine.backends.cuda import at_once as launches

DIFFERENTIABLE = 4  # the first operands of `Pairs`


class Request(NamedTuple):
    kernel: Kernel
    pairs: Pairs
    batch: tuple[int, ...]
    log_divisor: float
    settings: Settings
    backend: backends.TritonBackend


def log_density_at_once(
    kernel: Kernel, pairs: Pairs, log_divisor: float, settings: Settings
) -> Tensor | None:
    """The log sum less the log widths and `log_divisor`; None if this route does not serve.

    The operands may have weights and groups, and nothing further. A query gets NaN if it holds
    one and else -inf if it is not finite, with no gradient. Invalid samples, widths or weights
    make their problem NaN.
    """
    if kernel.flat or not is_eager():
        return None
    backend = backends.choose(settings.backend, pairs.samples, 0)
    if not isinstance(backend, backends.TritonBackend) or not has_memory(*pairs):
        return None
    try:
        batch = checked_batch(pairs)
    except Misfit:  # the other routes take more kinds of operand, or say what is wrong
        return None
    problems, m = batch[0] if batch else 1, pairs.queries.shape[-2]
    if not backends.is_small_on_gpu(problems, m, *pairs.samples.shape[-2:]):
        return None
    request = Request(kernel, pairs, batch, log_divisor, settings, backend)
    operands = pairs[:DIFFERENTIABLE]
    try:
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands):
            return _LogDensity.apply(request, *operands)
        return backend.attempt(_evaluate, request, ())[0]
    except backends.GaveWay:
        return None


def _evaluate(request: Request, needs: tuple[bool, ...]) -> tuple[Tensor, Any]:
    call, results, kept = launches.evaluating(*request[:4], needs)
    call.run(results)
    return results, kept


def _pull(request: Request, pairs: Pairs, kept: Any, gain: Tensor, needs: Any) -> list[Any]:
    call, found = launches.pulling(request.kernel, pairs, kept, gain, needs)
    call.run(gain)
    return found


def _pull_by_reduction(request: Request, pairs: Pairs, gain: Tensor, needs: Any) -> list[Any]:
    """Gradients that can be differentiated again."""
    nested = torch.is_grad_enabled()
    with torch.enable_grad():
        # Nodes of their own, so that the derivatives are partial.
        pairs = pairs.map(lambda x: x.view_as(x))
        finite = pairs.queries.isfinite().all(-1)
        queries = pairs.queries.where(finite[..., None], 0)
        log_sum = sum_pairs(
            request.kernel, pairs._replace(queries=queries), request.settings
        ).log_sum
        results = log_sum - pairs.width.log().sum(-1, keepdim=True)
        results = results.where(finite & log_sum.isfinite(), 0)
    wanted = [x for x, needed in zip(pairs, needs, strict=False) if needed]
    found = iter(torch.autograd.grad(results, wanted, gain, create_graph=nested))  # type: ignore[arg-type]
    return [next(found) if needed else None for needed in needs]


class _LogDensity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, *operands: Any) -> Tensor:
        results, kept = request.backend.attempt(_evaluate, request, ctx.needs_input_grad[1:])
        ctx.request = request._replace(pairs=None)  # type: ignore[arg-type]
        ctx.save_for_backward(*kept, *savable(request.pairs))
        return results

    @staticmethod
    def backward(ctx: Any, gain: Tensor) -> Any:
        request, saved, needs = ctx.request, ctx.saved_tensors, ctx.needs_input_grad[1:]
        kept, pairs = saved[: -len(Pairs._fields)], Pairs(*saved[-len(Pairs._fields) :])
        if not torch.is_grad_enabled() and is_eager() and has_memory(gain, *saved):
            try:
                return None, *request.backend.attempt(_pull, request, pairs, kept, gain, needs)
            except backends.GaveWay:
                pass
        return None, *_pull_by_reduction(request, pairs, gain, needs)
