"""Derivatives of every order in linear memory.

A `RowMap` is a dense function that can be applied to a few queries at a time. The
derivative of one is another, so `Rowwise` is closed under differentiation: nothing is
kept between chunks, and each order recomputes what it needs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchparzen._compat import (
    allows_custom_functions,
    is_traced,
    materialised,
    may_differentiate,
    savable,
    transformed,
    unvectorised,
    vectorised_by_autograd,
)
from torchparzen._engine.backends.dense import tile_elements
from torchparzen._engine.batches import Axes, Tensors, over_batch, over_mapped_batch
from torchparzen._engine.problem import batch_shape_of, select


class Pull(NamedTuple):
    """Reverse mode: append the outputs' gradients, and give those of these inputs."""

    wanted: tuple[int, ...]


class Push(NamedTuple):
    """Forward mode: append the tangents of these inputs, and give the outputs'."""

    moving: tuple[int, ...]


type Steps = tuple[Pull | Push, ...]


@dataclass(frozen=True)
class RowMap:
    """The first two inputs are the queries and the samples. All have one batch axis.

    Inputs may share it, and outputs have the whole batch. An output that does not run along
    the queries is a sum over them.
    """

    function: Callable[[Tensors], Tensors]
    inputs: Axes
    outputs: Axes
    steps: Steps = ()  # how this map was derived from the first
    # A faster way to evaluate the map after some steps. It returns None where it knows none.
    shortcut: Callable[[Steps, Tensors], Tensors | None] | None = None
    bulk: int = 1  # how many times the usual memory a pair takes

    def __call__(self, tensors: Tensors) -> Tensors:
        if vectorised_by_autograd(*tensors):
            bare, dims, hide = unvectorised(tensors)
            results, _ = over_mapped_batch(self, bare, dims, self.inputs, self.outputs)
            return tuple(x if x is None else hide(x) for x in results)
        if not (transformed() or may_differentiate(*tensors)):
            return self.evaluate(tensors)
        if self.steps or allows_custom_functions():
            return Rowwise.apply(self, *savable(tensors))
        return self._in_plain_chunks(tensors)

    def _in_plain_chunks(self, tensors: Tensors) -> Tensors:
        """With nothing changed in place. Forward mode keeps no chunk, but reverse mode all."""
        groups: dict[int, list[Tensors]] = {}
        for some, _, chunk in self.chunks(tensors):
            groups.setdefault(some.start, []).append(self.function(chunk))

        def joined(parts: Tensors, last: str) -> Tensor | None:
            if parts[0][0] is None:
                return None
            return torch.cat([torch.cat(x, 1) if "m" in last else sum(x[1:], x[0]) for x in parts])

        return [
            joined([[chunk[index] for chunk in group] for group in groups.values()], last)
            for index, last in enumerate(self.outputs)
        ]

    def chunks(self, tensors: Tensors) -> Iterator[tuple[slice, slice, Tensors]]:
        """Some problems, some of their queries, and the inputs for those with the whole batch."""
        (batch,), m = batch_shape_of(tensors, self.inputs), tensors[0].shape[1]
        budget = max(1, tile_elements(tensors[1].device) // (self.bulk * tensors[1][0].numel()))
        problems = min(batch, budget)
        rows = budget // problems
        whole = [x if x is None else x.expand(batch, *x.shape[1:]) for x in tensors]
        for problem in range(0, batch, problems):
            group = select(whole, self.inputs, "b", some := slice(problem, problem + problems))
            for row in range(0, m, rows):
                yield some, (span := slice(row, row + rows)), select(group, self.inputs, "m", span)

    def evaluate(self, tensors: Tensors) -> tuple[Tensor, ...]:
        tensors = materialised(tensors)
        if self.shortcut and (found := self.shortcut(self.steps, tensors)) is not None:
            return tuple(found)
        tensors = [x if x is None else x.detach() for x in tensors]
        if is_traced():  # `linearize` would take the zeros below for constants
            return tuple(self._in_plain_chunks(tensors))
        (batch,), m = batch_shape_of(tensors, self.inputs), tensors[0].shape[1]
        results: list[Any] = []
        for some, span, chunk in self.chunks(tensors):
            parts = list(zip(self.function(chunk), self.outputs, strict=True))
            results = results or [
                x
                if x is None
                else x.new_zeros(batch, m if "m" in last else x.shape[1], *x.shape[2:])
                for x, last in parts
            ]
            for result, (part, last) in zip(results, parts, strict=True):
                if part is not None:
                    (result[some, span] if "m" in last else result[some]).add_(part)
        return tuple(results)

    def _traced(self, tensors: Tensors, chosen: Sequence[int]) -> tuple[list[Tensor], Tensors]:
        """Nodes of their own for some inputs, so that derivatives are partial, and the outputs."""
        inputs = list(tensors[: len(self.inputs)])
        for index in chosen:
            x = inputs[index].clone()
            inputs[index] = x if x.requires_grad else x.requires_grad_()
        return [inputs[index] for index in chosen], self.function(inputs)

    def pullback(self, wanted: tuple[int, ...]) -> RowMap:
        def function(tensors: Tensors) -> Tensors:
            nested = torch.is_grad_enabled()
            with torch.enable_grad():
                leaves, outputs = self._traced(tensors, wanted)
                return _gradients(outputs, tensors[len(self.inputs) :], leaves, nested)

        return replace(
            self,
            function=function,
            inputs=self.inputs + self.outputs,
            outputs=tuple(self.inputs[index] for index in wanted),
            steps=(*self.steps, Pull(wanted)),
        )

    def pushforward(self, moving: tuple[int, ...]) -> RowMap:
        def function(tensors: Tensors) -> Tensors:
            # The pullback is linear in the outputs' gradients, and this is its transpose.
            nested = torch.is_grad_enabled()
            with torch.enable_grad():
                leaves, outputs = self._traced(tensors, moving)
                zeros = [x if x is None else torch.zeros_like(x).requires_grad_() for x in outputs]
                pulled = _gradients(outputs, zeros, leaves, True)
                return _gradients(pulled, tensors[len(self.inputs) :], zeros, nested)

        return replace(
            self,
            function=function,
            inputs=self.inputs + tuple(self.inputs[index] for index in moving),
            steps=(*self.steps, Push(moving)),
        )

    def pull(self, tensors: Tensors, gradients: Tensors, needed: Sequence[bool]) -> list[Any]:
        """One gradient or None for each input."""
        wanted = tuple(index for index, flag in enumerate(needed) if flag)
        if all(gradient is None for gradient in gradients):
            return [None] * len(needed)
        found = dict(zip(wanted, self.pullback(wanted)((*tensors, *gradients)), strict=True))
        return [
            _summed_like(found[index], tensors[index]) if flag else None
            for index, flag in enumerate(needed)
        ]

    def push(self, tensors: Tensors, tangents: Tensors) -> Tensors:
        """The outputs' tangents."""
        moving = tuple(index for index, tangent in enumerate(tangents) if tangent is not None)
        return self.pushforward(moving)((*tensors, *(tangents[index] for index in moving)))


def map_queries(
    function: Callable[..., Tensor], operands: Tensors, axes: Axes, bulk: int
) -> Tensor:
    """A dense formula for a number at each query, (*batch, m), as a `RowMap` of any batch."""
    row_map = RowMap(lambda tensors: [function(*tensors)], axes, ("m",), bulk=bulk)
    return over_batch(row_map, operands, axes)[0]


def _summed_like(gradient: Tensor, tensor: Tensor) -> Tensor:
    return gradient if gradient.shape[0] == tensor.shape[0] else gradient.sum(0, keepdim=True)


def _gradients(outputs: Tensors, gradients: Tensors, leaves: Tensors, nested: bool) -> Tensors:
    """`torch.autograd.grad`, for any of whose tensors there may be None or no connection."""
    paired = zip(outputs, gradients, strict=True)
    inner = sum(
        (x * gradient).sum() for x, gradient in paired if x is not None and gradient is not None
    )
    present = [leaf for leaf in leaves if leaf is not None]
    if isinstance(inner, Tensor) and inner.requires_grad:
        found = iter(
            torch.autograd.grad(inner, present, create_graph=nested, materialize_grads=True)
        )
    else:
        found = map(torch.zeros_like, present)
    return [leaf if leaf is None else next(found) for leaf in leaves]


class Rowwise(torch.autograd.Function):
    @staticmethod
    def forward(row_map: RowMap, *tensors: Any) -> tuple[Tensor, ...]:
        return row_map.evaluate(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.row_map, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, *ctx.row_map.pull(ctx.saved_tensors, gradients, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _: Any, *tangents: Any) -> Any:
        return ctx.row_map.push(ctx.saved_tensors, tangents)

    @staticmethod
    def vmap(info: Any, dims: Any, row_map: RowMap, *tensors: Any) -> Any:
        return over_mapped_batch(row_map, tensors, dims[1:], row_map.inputs, row_map.outputs)
