"""The reduction under `torch.compile`: a sweep is one opaque operator.

Importing this module loads Dynamo, so only a call that is being compiled does.
"""

import torch
from torch import Tensor

from torchparzen._engine import backends
from torchparzen._engine.autograd import differentiable_log_sum
from torchparzen._engine.problem import Pairs, Sums, Sweep, Upstream
from torchparzen._kernels import get_kernel


@torch.library.custom_op("torchparzen::sweep", mutates_args=())
def _sweep(
    operands: list[Tensor | None],
    upstream: list[Tensor],
    first: bool,
    second: bool,
    kernel: str,
    backend: str,
) -> list[Tensor]:
    sweep = _as_sweep(operands, upstream, first, second, kernel)
    sums = backends.run_directly(backend, sweep)
    return [x.clone(memory_format=torch.contiguous_format) for x in sums if x is not None]


@_sweep.register_fake
def _(
    operands: list[Tensor | None],
    upstream: list[Tensor],
    first: bool,
    second: bool,
    kernel: str,
    backend: str,
) -> list[Tensor]:
    sums = _as_sweep(operands, upstream, first, second, kernel).empty_sums()
    return [x for x in sums if x is not None]


def _as_sweep(
    operands: list[Tensor | None], upstream: list[Tensor], first: bool, second: bool, kernel: str
) -> Sweep:
    carried = Upstream(*upstream) if upstream else None
    return Sweep(get_kernel(kernel), Pairs._make(operands), first, second, carried)


@torch.compiler.allow_in_graph
def traced_log_sum(kernel: str, backend: str, *operands: Tensor | None) -> Tensor:
    def run(sweep: Sweep) -> Sums:
        upstream = list(sweep.upstream or ())
        shift, total, *rest = _sweep(
            list(sweep.pairs), upstream, sweep.first, sweep.second, kernel, backend
        )
        return Sums(
            shift, total, rest[0] if sweep.first else None, rest[-1] if sweep.second else None
        )

    return differentiable_log_sum(get_kernel(kernel), Pairs._make(operands), run)
