"""A sum for each class of the samples, from one pass over the pairs.

The samples are sorted by class and cut into *blocks* of one length, which the engine takes as a
batch. Each block is then a sum of its own, as accurate as any other however far its class is.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchparzen._compat import is_eager, may_differentiate, readable
from torchparzen._engine import PAIR_AXES, Pairs, detached
from torchparzen._process import interruptibly
from torchparzen._tensors import broadcast_batches, take_rows

BLOCK_OVERHEAD = 48  # samples that cost as much as starting another block does
MOST_HELD = 2**22  # numbers that one piece of the work may hold
MOST_PIECES_KEPT = 16  # for the backward pass


class Partition(NamedTuple):
    places: Tensor  # (*batch, n), each sample's class, counted from zero
    classes: int

    def totals(self, values: Tensor) -> Tensor:
        """Each class's sum (*batch, classes) of values that have the shape of `places`."""
        empty = values.new_zeros(*values.shape[:-1], self.classes)
        return empty.scatter_add(-1, self.places, values)

    def log_totals(self, logs: Tensor) -> Tensor:
        """The same for logarithms (*batch, n). An empty sum is -inf, with no gradient."""
        places, logs = torch.broadcast_tensors(self.places, logs)
        top = logs.new_full((*logs.shape[:-1], self.classes), -math.inf)
        top = top.scatter_reduce(-1, places, detached(logs), "amax")
        empty = top == -math.inf
        shares = (logs - top.masked_fill(empty, 0).gather(-1, places)).exp()
        return Partition(places, self.classes).totals(shares).masked_fill(empty, 1).log() + top


class _Blocks(NamedTuple):
    rows: Tensor  # (*batch, blocks, length), indices of the samples
    is_padding: Tensor | None = None  # of the same shape
    owners: Tensor | None = None  # (*batch, blocks), their classes; None if each has one block


def _layout(sizes: Tensor, n: int) -> tuple[int, int | None]:
    """The blocks' length, and their number unless each class is one."""
    classes = sizes.shape[-1]
    length = min(n, max(BLOCK_OVERHEAD, -(-n // (2 * classes))))
    if not readable(sizes) or not sizes.numel():  # enough for classes of any sizes
        return length, None if length == n else classes + (n - 1) // length
    longest = int(sizes.max())
    whole = classes * (longest + BLOCK_OVERHEAD)
    if whole <= 1.25 * (n + classes * BLOCK_OVERHEAD):
        return longest, None
    count = int(_blocks_needed(sizes, length).sum(-1).max())
    return (longest, None) if whole <= count * (length + BLOCK_OVERHEAD) else (length, count)


def _blocks_needed(sizes: Tensor, length: int) -> Tensor:
    return (sizes + (length - 1)) // length


def _blocks(partition: Partition) -> _Blocks:
    places, classes = partition
    n, device = places.shape[-1], places.device
    order = interruptibly(torch.argsort, places, stable=True, dim=-1)
    sizes = partition.totals(torch.ones_like(places))
    length, count = _layout(sizes, n)
    if count is None and length * classes == n:
        return _Blocks(order.unflatten(-1, (classes, length)))
    ends, owners = sizes.cumsum(-1), None
    starts = ends - sizes
    if count is not None:
        needed, numbers = _blocks_needed(sizes, length), torch.arange(count, device=device)
        after = needed.cumsum(-1)
        # Spare blocks go to the last class, beyond whose end they are all padding.
        owners = after.new_zeros(*after.shape[:-1], count + 1)
        owners = owners.scatter_add(-1, after, torch.ones_like(after))[..., :-1]
        owners = owners.cumsum(-1).clamp_max(classes - 1)
        starts = (starts - (after - needed) * length).gather(-1, owners) + numbers * length
        ends = ends.gather(-1, owners)
    slots, last = starts[..., None] + torch.arange(length, device=device), ends[..., None] - 1
    # Padding repeats a row of the class, and so leaves the block's extent as it is.
    rows = order.gather(-1, slots.minimum(last.clamp_min(0)).flatten(-2)).view_as(slots)
    return _Blocks(rows, slots > last, owners)


def _in_blocks(pairs: Pairs, rows: Tensor, is_padding: Tensor | None) -> Pairs:
    """With the blocks as a last batch axis."""

    def arranged(operand: Tensor, axes: str) -> Tensor:
        if axes[0] != "n":
            return operand if operand.ndim == len(axes) else operand.unsqueeze(-1 - len(axes))
        table = operand[..., None] if axes == "n" else operand
        taken = take_rows(table, rows.flatten(-2)).unflatten(-2, rows.shape[-2:])
        return taken[..., 0] if axes == "n" else taken

    pairs = Pairs._make(
        x if x is None else arranged(x, y) for x, y in zip(pairs, PAIR_AXES, strict=True)
    )
    if is_padding is None:
        return pairs
    logs = pairs.samples.new_zeros(()) if pairs.log_weights is None else pairs.log_weights
    return pairs._replace(log_weights=torch.where(is_padding, -math.inf, logs))


def _in_pieces(summed: Callable[[slice], Tensor], count: int, step: int, pairs: Pairs) -> Tensor:
    """Join pieces along axis -2. If they are many, the backward pass sums each again."""
    step = max(step, 1)
    if count <= step or not is_eager():
        return summed(slice(None))
    if count > MOST_PIECES_KEPT * step and may_differentiate(*pairs):
        summed = partial(checkpoint, summed, use_reentrant=False)
    return torch.cat([summed(slice(start, start + step)) for start in range(0, count, step)], -2)


def sum_by_class(
    summer: Callable[[Pairs], Tensor], pairs: Pairs, partition: Partition, per_pair: int = 0
) -> Tensor:
    """The log sums (classes, *batch, m), from a `summer` that gives those of any batch.

    It holds `per_pair` numbers for each pair, or else a gradient of the queries for each block.
    """
    rows, is_padding, owners = _blocks(partition)

    def summed(part: slice) -> Tensor:
        padding = None if is_padding is None else is_padding[..., part, :]
        return summer(_in_blocks(pairs, rows[..., part, :], padding))

    batch = broadcast_batches(pairs=pairs.batch_shape, labels=rows.shape[:-2])
    (m, d), (count, length) = pairs.queries.shape[-2:], rows.shape[-2:]
    held = math.prod(batch) * m * (per_pair * length or d)
    sums = _in_pieces(summed, count, MOST_HELD // max(1, held), pairs)
    if owners is None:
        return sums.movedim(-2, 0)
    return Partition(owners[..., None, :], partition.classes).log_totals(sums.mT).movedim(-1, 0)
