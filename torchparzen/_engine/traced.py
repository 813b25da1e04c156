"""The reduction under `torch.compile`: a sweep is one opaque operator.

Importing this module loads Dynamo, so only a call that is being compiled does.
"""

from typing import Any

import torch
from torch import Tensor

from torchparzen._engine.dispatch import Route
from torchparzen._engine.problem import Pairs
from torchparzen._engine.reduction import reduce_with
from torchparzen._engine.settings import Settings
from torchparzen._engine.sweep import Drift, Runner, Sums, Sweep, Upstream
from torchparzen._kernels import get_kernel

FLAGS = ("owns_samples", "first", "second", "carried", "terms")
PAIRS, UPSTREAM = len(Pairs._fields), len(Pairs._fields) + len(Upstream._fields)


def _as_sweep(kernel: str, tensors: list[Any], flags: list[bool]) -> Sweep:
    upstream, drift = tensors[PAIRS:UPSTREAM], tensors[UPSTREAM:]
    return Sweep(
        get_kernel(kernel),
        Pairs._make(tensors[:PAIRS]),
        Upstream._make(upstream) if upstream else None,
        Drift._make(drift) if drift else None,
        **dict[str, Any](zip(FLAGS, flags, strict=True)),
    )


@torch.library.custom_op("torchparzen::sweep", mutates_args=())
def _sweep(
    kernel: str,
    tensors: list[Tensor | None],
    flags: list[bool],
    method: str,
    backend: str,
    may_sync: bool,
) -> list[Tensor]:
    sums = Route(Settings(method, backend, may_sync))(_as_sweep(kernel, tensors, flags))
    return [x.clone(memory_format=torch.contiguous_format) for x in sums if x is not None]


@_sweep.register_fake
def _(kernel: str, tensors: list[Tensor | None], flags: list[bool], *_: Any) -> list[Tensor]:
    return [x for x in _as_sweep(kernel, tensors, flags).empty_sums() if x is not None]


def _through_operator(settings: Settings) -> Runner:
    def run(sweep: Sweep) -> Sums:
        tensors = [*sweep.pairs, *(sweep.upstream or ()), *(sweep.drift or ())]
        flags = [getattr(sweep, flag) for flag in FLAGS]
        options = (settings.method, settings.backend, settings.may_sync)
        found = iter(_sweep(sweep.kernel.name, tensors, flags, *options))
        return Sums._make(next(found) if wanted else None for wanted in (True, True, *flags[1:]))

    return run


@torch.compiler.allow_in_graph
def traced_totals(
    kernel: str, method: str, backend: str, may_sync: bool, *operands: Tensor | None
) -> list[Tensor]:
    settings = Settings(method, backend, may_sync)
    totals = reduce_with(_through_operator, get_kernel(kernel), Pairs._make(operands), settings)
    return [x for x in totals if x is not None]
