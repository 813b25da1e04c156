"""Give operands with any batch axes the one axis that sweeps take, copying nothing shared.

An axis along which only the queries vary becomes more queries. The other axes become one,
along which an operand that they all share has length one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchparzen._engine.backends.dense import tile_elements
from torchparzen._engine.problem import batch_shape_of

type Tensors = Sequence[Any]  # None where an operand is absent
type Axes = tuple[str, ...]  # the last axes of each tensor, named as in `Pairs`


def aligned(tensors: Tensors, axes: Axes, rank: int) -> list[Any]:
    """The tensors with `rank` batch axes each."""
    return [
        x if x is None or x.ndim == rank + len(last) else x[(None,) * (rank + len(last) - x.ndim)]
        for x, last in zip(tensors, axes, strict=True)
    ]


def _is_row_axis(tensors: Tensors, axes: Axes, axis: int) -> bool:
    """Whether folding an axis into the queries leaves every tensor along the samples as it is."""
    for x, last in zip(tensors, axes, strict=True):
        if x is None:
            continue
        if ("m" not in last and x.shape[axis] != 1) or (last == "mn" and x.shape[axis] == 1):
            return False
    return True


def _folded(
    x: Tensor, last: str, batch: tuple[int, ...], rest: list[int], rows: list[int]
) -> Tensor:
    event = x.shape[len(batch) :]
    shared = all(x.shape[axis] == 1 for axis in rest)
    problems = [1 if shared else batch[axis] for axis in rest]
    repeats = [batch[axis] if "m" in last else 1 for axis in rows]
    if rest + rows != sorted(rest + rows):
        x = x.permute(*rest, *rows, *range(len(batch), x.ndim))
    if x.shape[: len(batch)] != (*problems, *repeats):
        x = x.expand(*problems, *repeats, *event)
    shape = (math.prod(problems), math.prod(repeats) * event[0], *event[1:])
    return x if x.shape == shape else x.reshape(shape)


def _unfolded(x: Tensor, batch: tuple[int, ...], order: list[int]) -> Tensor:
    shape = (*(batch[axis] for axis in order), -1, *x.shape[2:])
    x = x if len(order) == 1 and len(x) == shape[0] else x.reshape(shape)
    return (
        x
        if order == sorted(order)
        else x.movedim(tuple(range(len(order))), tuple(order)).contiguous()
    )


def _pieces(tensors: Tensors, axes: Axes, batch: tuple[int, ...], rest: list[int]) -> Any:
    """An axis to cut and the length of a piece, if the whole would take too much memory.

    A shared operand is not copied, but its gradient is first found for each problem.
    """
    problems = math.prod([batch[axis] for axis in rest])
    for x, last in zip(tensors, axes, strict=True):
        held = problems if x is None else math.prod([x.shape[axis] for axis in rest])
        if held < problems and "n" in last:
            size, budget = x.numel() // held * problems, 4 * tile_elements(x.device)
            if size > budget:
                axis = min((axis for axis in rest if batch[axis] > 1), key=batch.__getitem__)
                # What only some axes share would be copied, so those are taken one by one.
                return axis, 1 if held > 1 else max(1, batch[axis] * budget // size)
    return None


def over_batch(
    function: Callable[[Tensors], Tensors], tensors: Tensors, axes: Axes, once: bool = False
) -> Tensors:
    """Apply a function of tensors with one batch axis, whose results run along the queries.

    Unless it must be called `once`, a large batch is given to it in pieces.
    """
    batch = batch_shape_of(tensors, axes)
    if not batch:
        results = function([x if x is None else x.unsqueeze(0) for x in tensors])
        return [x if x is None else x.squeeze(0) for x in results]
    tensors = aligned(tensors, axes, len(batch))
    rows = [axis for axis in range(len(batch)) if _is_row_axis(tensors, axes, axis)]
    rest = [axis for axis in range(len(batch)) if axis not in rows]

    if not once and (cut := _pieces(tensors, axes, batch, rest)):
        axis, length = cut
        count = -(-batch[axis] // length)
        pieces = [
            [x] * count if x is None or x.shape[axis] == 1 else x.split(length, axis)
            for x in tensors
        ]
        parts = [over_batch(function, piece, axes) for piece in zip(*pieces, strict=True)]
        return [None if x[0] is None else torch.cat(x, axis) for x in zip(*parts, strict=True)]

    folded = [
        x if x is None else _folded(x, last, batch, rest, rows)
        for x, last in zip(tensors, axes, strict=True)
    ]
    return [x if x is None else _unfolded(x, batch, rest + rows) for x in function(folded)]


def over_mapped_batch(
    function: Callable[[Tensors], Tensors],
    tensors: Tensors,
    dims: Sequence[int | None],
    inputs: Axes,
    outputs: Axes,
) -> tuple[tuple[Any, ...], tuple[int | None, ...]]:
    """The vmap rule of a function of tensors with one batch axis."""
    tensors = [
        x if x is None else x.unsqueeze(0) if dim is None else x.movedim(dim, 0)
        for x, dim in zip(tensors, dims, strict=True)
    ]
    # No sweep takes an empty batch. A problem of ones gives the results their shapes and graph.
    if is_empty := any(x is not None and x.shape[0] == 0 for x in tensors):
        tensors = [x if x is None or x.shape[0] else x.sum(0, True) + 1 for x in tensors]
    if all("m" in last for last in outputs):
        # The function's route remembers a plan for each problem, which pieces would confuse.
        results = over_batch(function, tensors, inputs, once=True)
    else:  # sums over the queries must stay apart for each mapped problem
        batch = batch_shape_of(tensors, inputs)
        folded = [
            x if x is None else _folded(x, last, batch, [0, 1], [])
            for x, last in zip(tensors, inputs, strict=True)
        ]
        results = [x if x is None else x.unflatten(0, batch) for x in function(folded)]
    if is_empty:
        results = [x if x is None else x[:0] for x in results]
    return tuple(results), tuple(None if x is None else 0 for x in results)
