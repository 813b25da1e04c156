"""`Shards` over a `torch.distributed` process group."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchparzen._estimate.shards import Operands, Shards


class GroupShards(Shards):
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise RuntimeError(
                "torchparzen.distributed needs a process group; start the script with torchrun and "
                "call torch.distributed.init_process_group first."
            )
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    def gather_objects(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def stacked(self, tensor: Tensor) -> Tensor:
        parts = [
            torch.empty_like(tensor, memory_format=torch.contiguous_format)
            for _ in range(self.size)
        ]
        dist.all_gather(parts, tensor.detach().contiguous(), self.group)
        return torch.stack(parts)

    def each(self, tensor: Tensor) -> Iterator[Tensor]:
        lengths = self.stacked(torch.tensor(len(tensor), device=tensor.device)).tolist()
        for rank, length in enumerate(lengths):
            mine = rank == self.rank
            shard = (
                tensor.detach().contiguous()
                if mine
                else tensor.new_empty(length, *tensor.shape[1:])
            )
            if length:
                dist.broadcast(shard, group=self.group, group_src=rank)
            yield shard

    def summed(self, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def total(self, tensor: Tensor) -> Tensor:
        return _Total.apply(self, tensor)

    def spread(self, tensor: Tensor) -> Tensor:
        return _Spread.apply(self, tensor)

    def log_sum(self, function: Callable[..., Tensor], own: Operands, shard: Operands) -> Tensor:
        return _LogSumOverShards.apply(self, function, len(own), *own, *shard)

    def each_together(self, tensors: Operands) -> Iterator[list[Any]]:
        streams = [iter([None] * self.size) if x is None else self.each(x) for x in tensors]
        return map(list, zip(*streams, strict=True))


def _refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "torchparzen.distributed has first derivatives only; drop create_graph."
        )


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
        _refuse_second_derivatives()
        return None, ctx.shards.summed(gradient)


class _LogSumOverShards(torch.autograd.Function):
    """Shards pass by one at a time, and again in the backward pass, so none is kept."""

    @staticmethod
    def forward(ctx: Any, shards: GroupShards, function: Any, split: int, *operands: Any) -> Tensor:
        own, shard = operands[:split], operands[split:]
        total = shard[0].new_full((len(own[0]),), -math.inf)
        for visitor in shards.each_together(shard):
            if len(total) and len(visitor[0]):
                total = total.logaddexp(function(*own, *visitor))
        ctx.shards, ctx.function, ctx.split = shards, function, split
        ctx.save_for_backward(total, *operands)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        _refuse_second_derivatives()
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
                    logs = ctx.function(*inputs)
                share = (logs - total).exp().where(logs > -math.inf, 0)
                parts = list(
                    torch.autograd.grad(logs, leaves, gradient * share, materialize_grads=True)
                )
            for index, part in zip(wanted, parts, strict=True):
                if index >= split and len(part):
                    part = part.contiguous()
                    dist.reduce(part, group=shards.group, group_dst=rank)
                if index < split or rank == shards.rank:
                    found[index] += part
        return None, None, None, *(found.get(index) for index in range(len(operands)))
