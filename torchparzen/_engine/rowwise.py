"""Derivatives of every order in linear memory.

A `RowMap` is a dense function that can be applied to a few queries at a time. The
derivative of one is another, so `Rowwise` is closed under differentiation: nothing is
kept between chunks, and each order recomputes what it needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchparzen._engine.plain import tile_elements

Tensors = Sequence[Any]  # tensors with a leading batch axis; None where an operand is absent


@dataclass(frozen=True)
class RowMap:
    """The first two inputs are the queries and the samples.

    `inputs` and `outputs` mark the tensors that run along the queries on axis 1. The
    other outputs are sums over the queries.
    """

    function: Callable[[Tensors], Tensors]
    inputs: tuple[bool, ...]
    outputs: tuple[bool, ...]

    def chunks(self, tensors: Tensors) -> list[tuple[slice, Tensors]]:
        queries, samples = tensors[:2]
        step = max(1, tile_elements(samples.device) // samples.numel())
        flagged = list(zip(tensors, self.inputs, strict=True))
        spans = [slice(start, start + step) for start in range(0, queries.shape[1], step)]
        return [
            (span, [x[:, span] if by_row and x is not None else x for x, by_row in flagged])
            for span in spans
        ]

    def evaluate(self, tensors: Tensors) -> tuple[Tensor, ...]:
        m = tensors[0].shape[1]
        results: list[Tensor] = []
        for span, chunk in self.chunks([x if x is None else x.detach() for x in tensors]):
            parts = list(zip(self.function(chunk), self.outputs, strict=True))
            results = results or [
                x.new_zeros((len(x), m, *x.shape[2:]) if by_row else x.shape) for x, by_row in parts
            ]
            for result, (part, by_row) in zip(results, parts, strict=True):
                (result[:, span] if by_row else result).add_(part)
        return tuple(results)

    def pullback(self, wanted: Sequence[int]) -> "RowMap":
        """The map from inputs and output gradients to the gradients of the `wanted` inputs."""
        count = len(self.inputs)

        def function(tensors: Tensors) -> Tensors:
            nested = torch.is_grad_enabled()
            with torch.enable_grad():
                inputs = list(tensors[:count])
                for index in wanted:
                    # A node of its own, so that the derivative is a partial one.
                    x = inputs[index]
                    inputs[index] = x.clone() if x.requires_grad else x.clone().requires_grad_()
                leaves = [inputs[index] for index in wanted]
                paired = zip(self.function(inputs), tensors[count:], strict=True)
                inner = torch.stack(
                    [(output * gradient).sum() for output, gradient in paired]
                ).sum()
                if not inner.requires_grad:
                    return [torch.zeros_like(leaf) for leaf in leaves]
                return torch.autograd.grad(
                    inner, leaves, create_graph=nested, materialize_grads=True
                )

        return RowMap(function, self.inputs + self.outputs, tuple(self.inputs[i] for i in wanted))

    def pull(self, tensors: Tensors, gradients: Tensors, needed: Sequence[bool]) -> list[Any]:
        """One gradient or None for each input."""
        wanted = [index for index, flag in enumerate(needed) if flag]
        found = Rowwise.apply(self.pullback(wanted), *tensors, *gradients)
        return scatter(found, wanted, len(needed))

    def push(self, tensors: Tensors, outputs: Tensors, tangents: Tensors) -> tuple[Tensor, ...]:
        """The outputs' tangents: the pullback is linear, and this is its transpose."""
        moving = [index for index, tangent in enumerate(tangents) if tangent is not None]
        transpose = self.pullback(moving).pullback(range(len(tensors), len(tensors) + len(outputs)))
        zeros = [torch.zeros_like(output) for output in outputs]
        return Rowwise.apply(transpose, *tensors, *zeros, *(tangents[index] for index in moving))


def scatter(values: Tensors, places: Sequence[int], length: int) -> list[Any]:
    found = dict(zip(places, values, strict=True))
    return [found.get(index) for index in range(length)]


def apply_folded(function: Any, info: Any, dims: Tensors, task: Any, *tensors: Any) -> Any:
    """A vmap rule: fold the mapped axis into the batch axis that every tensor has."""

    def fold(x: Any, dim: int | None) -> Any:
        if x is None:
            return None
        x = x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
        return x.flatten(0, 1)

    outputs = function.apply(task, *map(fold, tensors, dims[1:]))
    unfolded = tuple(x if x is None else x.unflatten(0, (info.batch_size, -1)) for x in outputs)
    return unfolded, tuple(None if x is None else 0 for x in outputs)


class Rowwise(torch.autograd.Function):
    """Apply a `RowMap`. A subclass may evaluate it faster, from further tensors."""

    @staticmethod
    def forward(row_map: RowMap, *tensors: Any) -> tuple[Tensor, ...]:
        return row_map.evaluate(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.row_map, *tensors = inputs
        ctx.count = len(ctx.row_map.inputs)
        ctx.save_for_backward(*tensors[: ctx.count])
        ctx.save_for_forward(*tensors[: ctx.count], *output)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        needed = ctx.needs_input_grad[1:]
        found = ctx.row_map.pull(ctx.saved_tensors, gradients, needed[: ctx.count])
        return None, *found, *[None] * (len(needed) - ctx.count)

    @staticmethod
    def jvp(ctx: Any, _: Any, *tangents: Any) -> Any:
        saved, count = ctx.saved_tensors, ctx.count
        return ctx.row_map.push(saved[:count], saved[count:], tangents[:count])

    @classmethod
    def vmap(cls, info: Any, dims: Any, *arguments: Any) -> Any:  # type: ignore[override]
        return apply_folded(cls, info, dims, *arguments)
