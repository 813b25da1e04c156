"""Small operations on tensors: precision, constants, batches and memory."""

import functools
import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from torchparzen._compat import is_traced
from torchparzen._process import interruptibly

WITHOUT_FLOAT64 = {"mps"}  # types of device


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in WITHOUT_FLOAT64 else torch.float64


def exact_matmul(left: Tensor, right: Tensor) -> Tensor:
    """A small matrix product that neither autocast nor TF32 can coarsen."""
    wide = widest_float(left.device)
    return interruptibly(torch.matmul, left.to(wide), right.to(wide)).to(left.dtype)


def constants(values: Sequence[float], like: Tensor) -> Tensor:
    """A few numbers as a tensor. A GPU fills them in, as a copy would break a CUDA graph."""
    if like.is_cuda:
        filled = {value: like.new_full((), value) for value in values}
        return torch.stack([filled[value] for value in values])
    return torch.tensor(values, dtype=like.dtype, device=like.device)


def broadcast_batches(**shapes: Sequence[int]) -> tuple[int, ...]:
    if not any(shapes.values()):
        return ()
    size = max(len(shape) for shape in shapes.values())
    batch = [1] * size
    for shape in shapes.values():
        for axis, length in enumerate(shape, size - len(shape)):
            if length != 1 and batch[axis] not in (1, length):
                listed = ", ".join(f"{name} {tuple(s)}" for name, s in shapes.items() if s)
                raise ValueError(f"These batch shapes do not broadcast: {listed}.")
            batch[axis] = batch[axis] if length == 1 else length
    return tuple(batch)


@functools.cache
def _memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return (
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else math.inf
    )


def require_memory(elements: float, like: Tensor, request: str) -> None:
    """Refuse at once what would otherwise end with the process being killed."""
    needed = elements * like.element_size()
    if not is_traced() and needed > 2**30 and needed > _memory(like.device):
        raise MemoryError(
            f"{request} needs about {needed / 2**30:,.0f} GiB, more than {like.device} has; "
            "ask for less at a time."
        )


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Rows (*batch, k) of values (..., n, c). Values that problems share are not expanded."""
    *own, n, c = values.shape
    if own:
        rows = rows + n * torch.arange(math.prod(own), device=rows.device).view(*own, 1)
    return values.flatten(0, -2).index_select(0, rows.flatten()).view(*rows.shape, c)


def converted(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`Tensor.to`, without its microsecond when there is nothing to do."""
    if tensor.device == device:
        return tensor if tensor.dtype is dtype else tensor.to(dtype)
    # In two steps, so that float64 stays off a device that lacks it, in the backward pass too.
    return tensor.to(dtype).to(device) if tensor.is_cpu else tensor.to(device).to(dtype)
