"""The engine's calls as torch operators, which a recorded program can hold.

A recorder would keep the steps of one call's forward pass, for its sizes, and drop its backward
pass. An operator is one step, and running it makes the eager call, derivatives and all. The
operators are defined on import, so that a saved program finds them.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from torchparzen._compat import below_autograd, has_memory, with_transforms
from torchparzen._engine import masses, neighbours, reduction
from torchparzen._engine.boxes import Boxes
from torchparzen._engine.problem import PAIR_AXES, Pairs, batch_shape_of
from torchparzen._engine.settings import Settings
from torchparzen._kernels import get_kernel

type Job = Callable[..., list[Tensor]]  # takes its tensors and its plain options by name
JOBS: dict[str, Job] = {}


def record(name: str, options: dict[str, Any], tensors: dict[str, Tensor]) -> list[Tensor]:
    """Call an operator. Arguments go by name, so a saved program outlives their order."""
    call = json.dumps([options, list(tensors)])
    return getattr(torch.ops.torchparzen, name)(list(tensors.values()), call)


def _by_name(job: Job, tensors: list[Tensor], call: str) -> list[Tensor]:
    options, names = json.loads(call)
    return [x.contiguous() for x in job(**options, **dict(zip(names, tensors, strict=True)))]


class _Recorded(torch.autograd.Function):
    """Keeps an operator whole while a program that holds it is recorded again."""

    @staticmethod
    def forward(ctx: Any, name: str, call: str, *tensors: Tensor) -> Any:
        ctx.options = {"job": name, "call": call}
        ctx.save_for_backward(*tensors)
        with below_autograd():
            return tuple(getattr(torch.ops.torchparzen, name).default(list(tensors), call))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        needs = ctx.needs_input_grad[2:]
        options = ctx.options | {"wanted": [k for k, needed in enumerate(needs) if needed]}
        tensors = {str(k): x for k, x in enumerate((*ctx.saved_tensors, *gradients))}
        found = iter(record("pull_back", options, tensors))
        return None, None, *(next(found) if needed else None for needed in needs)


def operator(empty_results: Job) -> Callable[[Job], Job]:
    """Make a job an operator. `empty_results` takes the same arguments, and gives the shapes."""

    def define(job: Job) -> Job:
        name, run = f"torchparzen::{job.__name__}", partial(_by_name, job)
        torch.library.define(name, "(Tensor[] tensors, str call) -> Tensor[]")

        def differentiably(tensors: list[Tensor], call: str) -> list[Tensor]:
            if has_memory(*tensors) or any(unpack_dual(x).tangent is not None for x in tensors):
                return run(tensors, call)
            return list(_Recorded.apply(job.__name__, call, *tensors))

        torch.library.impl(name, "Autograd", differentiably)
        torch.library.impl(name, "CompositeExplicitAutograd", torch.no_grad()(run))
        # Ahead of every `torch.func` transform, for which the eager call has rules of its own.
        torch.library.impl(name, "FuncTorchDynamicLayerFrontMode", run)
        torch.library.register_fake(name, partial(_by_name, empty_results))
        JOBS[job.__name__] = job
        return job

    return define


def _empty_gradients(wanted: list[int], **given: Any) -> list[Tensor]:
    return [given[str(k)].new_empty(given[str(k)].shape) for k in wanted]


@operator(_empty_gradients)
def pull_back(job: str, call: str, wanted: list[int], **tensors: Tensor) -> list[Tensor]:
    """The gradients of some of a job's tensors, which come first, from those of its results."""
    count, given = len(json.loads(call)[1]), list(tensors.values())

    def run(*leaves: Tensor) -> list[Tensor]:
        chosen = dict(zip(wanted, leaves, strict=True))
        return _by_name(JOBS[job], [chosen.get(k, given[k]) for k in range(count)], call)

    # Plain autograd may be switched off inside an operator.
    with with_transforms():
        pull = torch.func.vjp(run, *(given[k] for k in wanted))[1]
        return [x.clone() for x in pull(given[count:])]


def empty_totals(shear: Tensor | None = None, **given: Any) -> list[Tensor]:
    pairs = Pairs._make(given.get(name) for name in Pairs._fields)
    shape = (*batch_shape_of((*pairs, shear), (*PAIR_AXES, "dd")), pairs.queries.shape[-2])
    columns = [()] if pairs.values is None else [(), pairs.values.shape[-1:]]
    return [pairs.samples.new_empty((*shape, *last)) for last in columns]


@operator(empty_totals)
def sum_pairs(kernel: str, settings: dict[str, Any], **operands: Tensor) -> list[Tensor]:
    totals = reduction.sum_pairs(get_kernel(kernel), Pairs(**operands), Settings(**settings))
    return [x for x in totals if x is not None]


def _empty_masses(ends: Tensor, **others: Any) -> list[Tensor]:
    tensors = [ends, *(others.get(name) for name in ("samples", "scales", "shares"))]
    return [ends.new_empty((*batch_shape_of(tensors, masses.AXES), ends.shape[-2]))]


@operator(_empty_masses)
def sum_masses(kernel: str, settings: dict[str, Any], counts: Any, **tensors: Any) -> list[Tensor]:
    tensors.setdefault("shares", None)
    boxes = Boxes(get_kernel(kernel), counts and tuple(counts), **tensors)
    return [masses.sum_masses(boxes, Settings(**settings))]


def _empty_indices(queries: Tensor, samples: Tensor, k: int) -> list[Tensor]:
    batch = batch_shape_of((queries, samples), ("md", "nd"))
    return [queries.new_empty((*batch, queries.shape[-2]), dtype=torch.int64)]


@operator(_empty_indices)
def kth_nearest(queries: Tensor, samples: Tensor, k: int) -> list[Tensor]:
    return [neighbours.kth_nearest(queries, samples, k)]


@operator(lambda tensor: [torch.empty_like(tensor)])
def detached(tensor: Tensor) -> list[Tensor]:
    return [tensor.detach().clone()]
