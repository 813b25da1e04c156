"""`Shards` over a `torch.distributed` process group."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchparzen._estimate.lockstep import CARRIED_BYTES, Lockstep
from torchparzen._estimate.shards import Operands, Shards


def _described(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"


class GroupShards(Shards):
    """Whatever may fail, such as taking memory, comes before the meeting that opens a step."""

    def __init__(self, steps: Lockstep) -> None:
        self.steps, self.rank, self.size = steps, steps.rank, steps.size

    def stacked(self, tensor: Tensor) -> Tensor:
        step, shape = f"gathering {_described(tensor)}", (self.size, *tensor.shape)
        if tensor.nbytes <= CARRIED_BYTES:
            parts = self.steps.meet(step, tensor)[:, : tensor.nbytes].view(tensor.dtype)
            return parts.reshape(shape).to(tensor.device, copy=True)
        parts, mine = tensor.new_empty(shape), tensor.detach().contiguous()
        self.steps.meet(step)
        self.steps.collective(dist.all_gather, list(parts), mine)
        return parts

    def each(self, tensor: Tensor) -> Iterator[Tensor]:
        return (shard for (shard,) in self.each_together([tensor]))

    def each_together(self, tensors: Operands) -> Iterator[list[Any]]:
        """`each`, for tensors of one length of which the first is given."""
        first: Any = tensors[0]
        lengths = self.stacked(torch.tensor(len(first), device="cpu")).tolist()
        for rank, length in enumerate(lengths):
            if rank == self.rank:
                shard = [x if x is None else x.detach().contiguous() for x in tensors]
            else:
                shard = [x if x is None else x.new_empty(length, *x.shape[1:]) for x in tensors]
            if length:
                self.from_or_to(dist.broadcast, [x for x in shard if x is not None], group_src=rank)
            yield shard

    def from_or_to(self, operation: Callable[..., Any], tensors: list[Tensor], **rank: int) -> None:
        """Broadcast or reduce contiguous tensors."""
        self.steps.meet(f"passing {', '.join(map(_described, tensors))} with {rank}")
        for tensor in tensors:
            self.steps.collective(operation, tensor, **rank)

    def summed(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes <= CARRIED_BYTES:  # in the ranks' order, so that all get the same bits
            return functools.reduce(torch.add, self.stacked(tensor))
        total = tensor.clone(memory_format=torch.contiguous_format)
        self.steps.meet(f"adding {_described(total)}")
        self.steps.collective(dist.all_reduce, total)
        return total

    def total(self, tensor: Tensor) -> Tensor:
        return _Total.apply(self, tensor)

    def spread(self, tensor: Tensor) -> Tensor:
        return _Spread.apply(self, tensor)

    def log_sum(
        self,
        function: Callable[..., Tensor],
        own: Operands,
        shard: Operands,
        sums: tuple[int, ...] = (),
        means: int = 0,
    ) -> Tensor:
        return _LogSumOverShards.apply(self, function, (len(own), sums, means), *own, *shard)


def as_one_node(steps: Lockstep, function: Callable[..., Tensor], *operands: Any) -> Tensor:
    """``function(*operands)``, whose whole backward pass the processes then take together."""
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands):
        return _OneNode.apply(steps, function, *operands)
    return function(*operands)


class _OneNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: Lockstep, function: Any, *operands: Any) -> Tensor:
        needs = zip(operands, ctx.needs_input_grad[2:], strict=True)
        leaves = [x.detach().requires_grad_() if needed else x for x, needed in needs]
        with torch.enable_grad():
            result = function(*leaves)
        ctx.steps = steps
        ctx.save_for_backward(result, *leaves)  # so that torch frees the inner graph when it is due
        return result.detach().clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        with ctx.steps.together():
            if torch.is_grad_enabled():
                raise NotImplementedError(
                    "torchparzen.distributed has first derivatives only; drop create_graph."
                )
            (result, *leaves), needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
            wanted = [x for x, needed in zip(leaves, needs, strict=True) if needed]
            found = iter(
                torch.autograd.grad(result, wanted, gradient, retain_graph=True, allow_unused=True)
                if result.requires_grad
                else ()
            )
        return None, None, *(next(found, None) if needed else None for needed in needs)


class _Total(torch.autograd.Function):
    """Every process then does the same with the sum, so each gets the whole gradient."""

    @staticmethod
    def forward(ctx: Any, shards: GroupShards, tensor: Tensor) -> Tensor:
        return shards.summed(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        return None, gradient


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shards: GroupShards, tensor: Tensor) -> Tensor:
        ctx.shards = shards
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        return None, ctx.shards.summed(gradient)


def _share(part: Tensor, total: Tensor) -> Tensor:
    return (part - total).exp().where(part > -math.inf, 0)


def _merged(total: Tensor, part: Tensor, has_means: bool) -> Tensor:
    if not has_means:
        return total.logaddexp(part)
    logs = total[:, :1].logaddexp(part[:, :1])
    # From the gap alone, so that the two shares sum to one however far down the logs are.
    share = (part[:, :1] - total[:, :1]).sigmoid().where(part[:, :1] > -math.inf, 0)
    return torch.cat([logs, total[:, 1:].lerp(part[:, 1:], share)], 1)


def _gradient_of_part(part: Tensor, total: Tensor, gradient: Tensor, has_means: bool) -> Tensor:
    if not has_means:
        return gradient * _share(part, total)
    pull = (gradient[:, 1:] * (part[:, 1:] - total[:, 1:])).sum(1, keepdim=True)
    gains = torch.cat([gradient[:, :1] + pull, gradient[:, 1:]], 1)
    return gains * _share(part[:, :1], total[:, :1])


class _LogSumOverShards(torch.autograd.Function):
    """Shards pass by one at a time, and again in the backward pass, so none is kept."""

    @staticmethod
    def forward(
        ctx: Any, shards: GroupShards, function: Any, layout: Any, *operands: Any
    ) -> Tensor:
        split, sums, ctx.means = layout
        own, shard = operands[:split], operands[split:]
        total = shard[0].new_full((len(own[0]), *sums), -math.inf)
        if ctx.means:
            total = torch.cat([total, total.new_zeros(len(total), ctx.means)], 1)
        for visitor in shards.each_together(shard):
            if len(total) and len(visitor[0]):
                total = _merged(total, function(*own, *visitor), bool(ctx.means))
        ctx.shards, ctx.function, ctx.split = shards, function, split
        ctx.save_for_backward(total, *operands)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        shards, split, (total, *operands) = ctx.shards, ctx.split, ctx.saved_tensors
        wanted = [index for index, flag in enumerate(ctx.needs_input_grad[3:]) if flag]
        found = {index: torch.zeros_like(operands[index]) for index in wanted}
        for rank, visitor in enumerate(shards.each_together(operands[split:])):
            inputs = operands[:split] + visitor
            leaves = [inputs[index].detach().requires_grad_() for index in wanted]
            for index, leaf in zip(wanted, leaves, strict=True):
                inputs[index] = leaf
            parts = [torch.zeros_like(leaf) for leaf in leaves]
            if len(total) and len(visitor[0]):
                with torch.enable_grad():
                    part = ctx.function(*inputs)
                gain = _gradient_of_part(part.detach(), total, gradient, bool(ctx.means))
                if part.requires_grad:
                    parts = list(torch.autograd.grad(part, leaves, gain, materialize_grads=True))
            parts = [part.contiguous() for part in parts]
            owed = [part for index, part in zip(wanted, parts, strict=True) if index >= split]
            if owed and len(visitor[0]):
                shards.from_or_to(dist.reduce, owed, group_dst=rank)
            for index, part in zip(wanted, parts, strict=True):
                if index < split or rank == shards.rank:
                    found[index] += part
        return None, None, None, *(found.get(index) for index in range(len(operands)))
