"""The launches for `_engine.at_once`. Every microsecond here shows in a small call."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchparzen._engine.backends.cuda import ends, layout
from torchparzen._engine.backends.cuda.launching import Call, as_constants
from torchparzen._engine.backends.cuda.operands import as_operand
from torchparzen._engine.backends.cuda.records import Form, Inputs, Outputs, Side
from torchparzen._engine.backends.cuda.tilings import IN_PLACE
from torchparzen._engine.problem import Pairs
from torchparzen._engine.sweep import Sweep, Upstream
from torchparzen._kernels import Kernel

OPTIONS = {"num_warps": IN_PLACE.warps, "num_stages": 1}
NO_OUTPUTS = Outputs(None, None)
type Kept = tuple[
    Tensor, Tensor, Tensor
]  # for the backward pass: the sums, the shifts and the totals


@cache
def _form(
    kernel: Kernel, d: int, dtype: torch.dtype, weighted: bool, replay: bool, *moments: bool
) -> Form:
    """That of the least sweep of its kind."""
    one = torch.ones(1, 1, d, dtype=dtype, device="meta")
    row, (first, second) = one[..., 0], moments
    pairs = Pairs(one, one, one[0], row if weighted else None)
    upstream = Upstream(row, row, row) if replay else None
    sweep = Sweep(kernel, pairs, upstream, None, replay, first, second)
    return as_constants(layout.layout_of(sweep, False).form._replace(at_once=True))


def _samples(pairs: Pairs) -> Side:
    groups, bias = as_operand(pairs.sample_groups, 1), as_operand(pairs.log_weights, 1)
    return Side(as_operand(pairs.samples, 2), groups=groups, bias=bias)


def _call(kernel: Any, batch: tuple[int, ...], arguments: dict[str, Any]) -> Call:
    tiles = -(-arguments["own_count"] // IN_PLACE.own)
    return Call(kernel, tiles * batch[0] if batch else tiles, arguments, OPTIONS)


def evaluating(
    kernel: Kernel,
    pairs: Pairs,
    batch: tuple[int, ...],
    log_divisor: float,
    needs: tuple[bool, ...],
) -> tuple[Call, Tensor, Kept | None]:
    """The launch, its results, and what it keeps for the operands that `needs` gradients."""
    queries, weighted = pairs.queries, pairs.log_weights is not None
    m, d = queries.shape[-2:]
    results, kept = queries.new_empty((*batch, m)), None
    first, second = (needs[0], needs[2]) if needs else (False, False)
    if needs:
        sums = queries.new_empty((*batch, d * (first + second) + 2, m))
        kept = sums, torch.empty_like(results), torch.empty_like(results)
    own = Side(as_operand(queries, 2), groups=as_operand(pairs.query_groups, 1))
    arguments = {
        "inputs": Inputs(own, _samples(pairs), as_operand(pairs.width, 1)),
        "out": Outputs(kept[0], None) if kept else NO_OUTPUTS,
        "shifts": kept and kept[1],
        "totals": kept and kept[2],
        "results": results,
        "log_divisor": log_divisor,
        "own_count": m,
        "other_count": pairs.samples.shape[-2],
        "splits": 1,
        "d": d,
        "columns": 0,
        "form": _form(kernel, d, queries.dtype, weighted, False, first, second),
    }
    return _call(ends.evaluate, batch, arguments), results, kept


def pulling(
    kernel: Kernel, pairs: Pairs, kept: Kept, gain: Tensor, needs: tuple[bool, ...]
) -> tuple[Call, list[Any]]:
    """The launch, and each problem's gradients of the first four operands."""
    (swept, shifts, totals), samples = kept, pairs.samples
    (*batch, m), (n, d) = totals.shape, samples.shape[-2:]
    shapes = ((m, d), (n, d), (d,), (n,))
    found = [
        samples.new_empty((*batch, *shape)) if needed else None
        for shape, needed in zip(shapes, needs, strict=True)
    ]
    sums = samples.new_empty((*batch, d + 2, n)) if needs[1] or needs[3] else None
    other = Side(
        as_operand(pairs.queries, 2),
        groups=as_operand(pairs.query_groups, 1),
        shift=as_operand(shifts, 1),
        total=as_operand(totals, 1),
        gain=as_operand(gain, 1),
    )
    kind = (kernel, d, samples.dtype, pairs.log_weights is not None)
    arguments = {
        "inputs": Inputs(_samples(pairs), other, as_operand(pairs.width, 1)),
        "out": Outputs(sums, None),
        "swept": swept,
        "of_queries": found[0],
        "of_samples": found[1],
        "of_width": found[2],
        "of_log_weights": found[3],
        "own_count": n,
        "other_count": m,
        "splits": 1,
        "d": d,
        "columns": 0,
        "form": _form(*kind, True, needs[1], False),
        "forward": _form(*kind, False, needs[0], needs[2]),
    }
    return _call(ends.pull, tuple(batch), arguments), found
