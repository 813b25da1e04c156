"""The engine's calls, each of which becomes one operator while a program is traced."""

from typing import Any

import torch
from torch import Tensor

from torchparzen._compat import is_traced
from torchparzen._engine import masses, neighbours, operators, reduction
from torchparzen._engine.boxes import Boxes
from torchparzen._engine.problem import Pairs, Totals
from torchparzen._engine.settings import Settings
from torchparzen._kernels import Kernel


def sum_pairs(kernel: Kernel, pairs: Pairs, settings: Settings) -> Totals:
    """The reduction that `problem` describes, differentiable in every floating operand.

    Unless the kernel is compact, a query that is not finite gives a log sum that is not, in
    its own row alone.
    """
    if not is_traced():
        return reduction.sum_pairs(kernel, pairs, settings)
    options = {"kernel": kernel.name, "settings": settings.plain}
    return Totals(
        *call_operator("sum_pairs", options, dict(zip(Pairs._fields, pairs, strict=True)))
    )


def sum_masses(boxes: Boxes, settings: Settings) -> Tensor:
    """The mass (*batch, m) in each box. Here the tensors' batch axes are any that broadcast."""
    if not is_traced():
        return masses.sum_masses(boxes, settings)
    kernel, counts, *tensors = boxes
    options = {"kernel": kernel.name, "settings": settings.plain, "counts": counts}
    return call_operator("sum_masses", options, dict(zip(Boxes._fields[2:], tensors, strict=True)))[
        0
    ]


def kth_nearest(queries: Tensor, samples: Tensor, k: int) -> Tensor:
    """Indices (*batch, m) into the samples. The points are finite, and of a size near one."""
    if not is_traced():
        return neighbours.kth_nearest(queries, samples, k)
    return call_operator("kth_nearest", {"k": k}, {"queries": queries, "samples": samples})[0]


def detached(tensor: Tensor) -> Tensor:
    """`Tensor.detach` for where a gradient depends on it: export's decompositions drop that."""
    if not torch.compiler.is_exporting():
        return tensor.detach()
    return call_operator("detached", {}, {"tensor": tensor.detach()})[0]


def call_operator(name: str, options: dict[str, Any], tensors: dict[str, Any]) -> list[Tensor]:
    """Trace a call of an `operator`. Tensors that are None are left out."""
    given = {key: x for key, x in tensors.items() if x is not None}
    if not torch.compiler.is_dynamo_compiling():
        return trace(name, options, given)
    from torchparzen._engine.dynamo import trace_in_graph

    return trace_in_graph(name, options, given)


def trace(name: str, options: dict[str, Any], tensors: dict[str, Tensor]) -> list[Tensor]:
    # `torch.compile` keeps the backward pass. It gains from seeing each sweep, and small sums.
    compiled = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    if compiled and name == "sum_pairs":
        return operators.JOBS[name](**options, **tensors)
    return operators.record(name, options, tensors)
