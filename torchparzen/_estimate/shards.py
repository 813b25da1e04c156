"""Access to data whose rows may be divided among processes."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from torchparzen._process import interruptibly, search_sorted

type Operands = Sequence[Tensor | None]


class Shards:
    """The collective operations that rules and learning need, here for a single process.

    `torchparzen.distributed` overrides the first five; the rest follow from them.
    """

    rank = 0
    size = 1

    def each(self, tensor: Tensor) -> Iterator[Tensor]:
        """Every process's tensor in turn. Their first axes may differ in length."""
        yield tensor

    def total(self, tensor: Tensor) -> Tensor:
        """The differentiable sum over processes, with the same bits on each."""
        return tensor

    def spread(self, tensor: Tensor) -> Tensor:
        """Mark a tensor that all processes hold alike as about to be used differently by each."""
        return tensor

    def log_sum(
        self,
        function: Callable[..., Tensor],
        own: Operands,
        shard: Operands,
        sums: tuple[int, ...] = (),
        means: int = 0,
    ) -> Tensor:
        """``log Σ exp(function(*own, *shard))`` over every process's `shard`, differentiably.

        The tensors of `shard` run along their first axis, and so does the result along the
        first tensor of `own`. Each of its rows has the shape `sums`. One sum may be followed by
        so many `means` of values under its terms, which are merged by the shards' shares of it.
        """
        return function(*own, *shard)

    def stacked(self, tensor: Tensor) -> Tensor:
        """Every process's small tensor, along a new first axis."""
        return tensor[None]

    def largest(self, values: Tensor) -> Tensor:
        """The maximum over the last axis and over processes; -inf if there is no value."""
        if values.shape[-1] == 0:
            values = values.new_full((*values.shape[:-1], 1), -torch.inf)
        local = values.detach().amax(-1)
        return local if self.size == 1 else self.stacked(local).amax(0)

    def count(self, rows: int, device: torch.device) -> tuple[int, int]:
        """How many rows earlier processes hold, and how many all of them hold."""
        if self.size == 1:
            return 0, rows
        counts = self.stacked(torch.tensor(rows, device=device)).tolist()
        return sum(counts[: self.rank]), sum(counts)

    def ranks(self, ordered: Tensor, values: Tensor, right: bool = False) -> Tensor:
        """How many of all processes' `ordered` values lie below each value, or not above it."""
        found = torch.zeros_like(values, dtype=torch.int64)
        for shard in self.each(ordered):
            found += search_sorted(shard, values, right=right)
        return found

    def quantiles(
        self, values: Tensor, levels: list[float], is_sorted: bool = False
    ) -> list[float]:
        """Order statistics of all processes' one-dimensional values."""
        ordered = values if is_sorted else interruptibly(torch.sort, values).values
        count = self.count(len(values), values.device)[1]
        places = [round(level * (count - 1)) for level in levels]
        if self.size == 1:
            return ordered[places].tolist()
        below = self.ranks(ordered, ordered)
        return [self.largest(ordered[below <= place]).item() for place in places]


WHOLE = Shards()
