"""The reduction as a differentiable function of operands with one batch axis.

Every derivative is a `RowMap` of the dense formula. Those that `derivatives` can compute from
sweeps take that shortcut, and the rest run in chunks.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchparzen._compat import allows_custom_functions, may_differentiate, transformed
from torchparzen._engine import derivatives
from torchparzen._engine.backends import dense
from torchparzen._engine.batches import Tensors, over_mapped_batch
from torchparzen._engine.derivatives import OF_QUERIES, TIED_FROM, ByName, Forward
from torchparzen._engine.problem import PAIR_AXES, TOTAL_AXES, Pairs, Totals
from torchparzen._engine.rowwise import Pull, Push, RowMap, Steps
from torchparzen._engine.sweep import Runner, Sums, Sweep
from torchparzen._kernels import GAUSSIAN, Kernel

NAMES = Pairs._fields
SUM_AXES = ("m", "m", "md", "md", "mc", "mn", "mf")
# A derivative's inputs are the operands, the forward sweep's sums, then what each step appends.
APPENDED = len(NAMES) + len(SUM_AXES)
TIED_WORK = 2**24  # pairs times features from which the width's gradient comes from the points'


@dataclass(eq=False)
class Reduction:
    """One call, from its forward sweep to its last derivative."""

    kernel: Kernel
    run: Runner
    may_read: bool  # whether values can be read without waiting for a device
    swept: tuple[int, int] = (0, 0)  # the forward sweep's `_layout`, which vmap may change later
    bulk: int = 1  # as in `RowMap`

    def __call__(self, operands: Tensors) -> Totals:
        pairs = Pairs(*operands)
        if not (transformed() or may_differentiate(*pairs)):
            sums = self.run(Sweep(self.kernel, pairs, carried=pairs.values is not None))
            return _totals(sums, in_place=True)  # fresh memory costs more than a logarithm
        if not allows_custom_functions():
            return Totals(*self.row_map((*pairs, *[None] * len(SUM_AXES))))
        return Totals(*self.apply(pairs)[: len(TOTAL_AXES)])

    def apply(self, operands: Tensors) -> Tensors:
        """The totals, then the sums. These include the moments that the gradients will need."""
        pairs = Pairs(*operands)
        gathers = torch.is_grad_enabled() and not self.kernel.flat and pairs.values is None
        first, second = (gathers and x.requires_grad for x in (pairs.queries, pairs.width))
        if pairs.stretch is not None and pairs.stretch.requires_grad:
            second = False  # the replay for the stretch gives the width's gradient too
        if second and self.may_read and pairs.samples.requires_grad:
            (_, m, d), n = pairs.queries.shape, pairs.samples.shape[1]
            if d >= TIED_FROM and m * n * d >= TIED_WORK and pairs.limits is None:
                first, second = True, False
        learns = pairs.penalties is not None and pairs.penalties.requires_grad
        unlike = learns and torch.is_grad_enabled() and pairs.values is None
        return _Sums.apply(self, (first, second, unlike), *pairs)

    @property
    def row_map(self) -> RowMap:
        def function(tensors: Tensors) -> Tensors:
            return dense.totals(self.kernel, Pairs(*tensors[: len(NAMES)]))

        inputs = PAIR_AXES + SUM_AXES
        return RowMap(function, inputs, TOTAL_AXES, shortcut=self._fused, bulk=self.bulk)

    def _fused(self, steps: Steps, tensors: Tensors) -> Tensors | None:
        pairs, sums = Pairs(*tensors[: len(NAMES)]), Sums(*tensors[len(NAMES) : APPENDED])
        regrouped = _layout(pairs) != self.swept
        forward = Forward(self.kernel, self.run, pairs, sums, self.may_read, regrouped)
        extras = (pairs.values, pairs.pair_log_weights, pairs.limits, pairs.penalties)
        drifts = self.kernel is GAUSSIAN and all(x is None for x in extras)
        batch = max([x.shape[0] for x in tensors if x is not None])

        def named(indices: tuple[int, ...], values: Tensors) -> ByName:
            paired = zip(indices, values, strict=True)
            return {NAMES[i]: x for i, x in paired if i < len(NAMES) and x is not None}

        def names(indices: tuple[int, ...]) -> list[str]:
            return [NAMES[index] for index in indices if index < len(NAMES)]

        def whole(x: Tensor) -> Tensor:
            return x if x.shape[0] == batch else x.expand(batch, *x.shape[1:]).contiguous()

        def listed(found: ByName, wanted: list[str]) -> list[Tensor]:
            """With zeros for the gradients that were left out."""
            return [
                whole(found[name] if name in found else torch.zeros_like(getattr(pairs, name)))
                for name in wanted
            ]

        match steps, tensors[APPENDED:]:
            case [Pull(wanted)], [of_log_sum, of_means]:
                found = derivatives.gradient(forward, names(wanted), of_log_sum, of_means)
                return listed(found, names(wanted))
            case [Push(moving)], tangents if drifts or (
                pairs.values is None and set(names(moving)) <= OF_QUERIES
            ):
                return whole(derivatives.tangent(forward, named(moving, tangents))), None
            case [Pull(wanted), Push(moving)], [of_log_sum, _, *tangents] if drifts:
                its_tangent = tangents[-1] if moving[-1] == APPENDED else None
                found, _ = derivatives.tangent_of_gradient(
                    forward, names(wanted), of_log_sum, named(moving, tangents), its_tangent
                )
                return listed(found, names(wanted))
            case [Pull(moving), Pull(wanted)], [of_log_sum, _, *tangents] if drifts:
                found, tangent = derivatives.tangent_of_gradient(
                    forward, names(wanted), of_log_sum, named(moving, tangents)
                )
                return listed(found, names(wanted)) + [whole(tangent)] * (APPENDED in wanted)
            case [Push(moving), Pull(wanted)], [*tangents, of_tangent, _] if drifts:
                found, _ = derivatives.tangent_of_gradient(
                    forward, names(wanted), of_tangent, named(moving, tangents)
                )
                linear = [NAMES[moving[index - APPENDED]] for index in wanted if index >= APPENDED]
                plain = derivatives.gradient(forward, linear, of_tangent, None)
                return listed(found, names(wanted)) + listed(plain, linear)
        return None


def _layout(pairs: Pairs) -> tuple[int, int]:
    """The number of problems, and of queries in each."""
    return pairs.batch_shape[0], pairs.queries.shape[1]


def _totals(sums: Sums, in_place: bool) -> Totals:
    means = None
    if sums.carried is not None:
        means = sums.carried / sums.total.masked_fill(sums.total == 0, 1)[..., None]
    log, add = (Tensor.log_, Tensor.add_) if in_place else (Tensor.log, Tensor.add)
    return Totals(add(log(sums.total.contiguous()), sums.shift, alpha=math.log(2)), means)


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(reduction: Reduction, moments: tuple[bool, ...], *operands: Any) -> Any:
        pairs, (first, second, unlike) = Pairs(*operands), moments
        carried, reduction.swept = pairs.values is not None, _layout(pairs)
        sums = reduction.run(
            Sweep(
                reduction.kernel, pairs, first=first, second=second, carried=carried, unlike=unlike
            )
        )
        return *_totals(sums, in_place=False), *sums

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        (ctx.reduction, _, *operands), sums = inputs, output[len(TOTAL_AXES) :]
        ctx.mark_non_differentiable(*(x for x in sums if x is not None))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands, *sums)
        ctx.save_for_forward(*operands, *sums)

    @staticmethod
    def backward(ctx: Any, of_log_sum: Any, of_means: Any, *_: Any) -> Any:
        row_map, needed = ctx.reduction.row_map, ctx.needs_input_grad[2:]
        return None, None, *row_map.pull(ctx.saved_tensors, (of_log_sum, of_means), needed)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return *ctx.reduction.row_map.push(ctx.saved_tensors, tangents[2:]), *[None] * len(SUM_AXES)

    @staticmethod
    def vmap(info: Any, dims: Any, reduction: Reduction, moments: Any, *operands: Any) -> Any:
        def function(folded: Tensors) -> Tensors:
            return _Sums.apply(reduction, moments, *folded)

        return over_mapped_batch(function, operands, dims[2:], PAIR_AXES, TOTAL_AXES + SUM_AXES)
