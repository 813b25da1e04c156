"""A launch as a value, which the ahead-of-time checks can compile instead of running."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Card(NamedTuple):
    """What kernels are chosen by. ROCm's tensors also call themselves CUDA tensors."""

    is_nvidia: bool
    shared_bytes: int  # that one program may have


NO_CARD = Card(True, 99 * 1024)  # what the interpreter and ahead-of-time compilation assume


@cache
def _card(index: int) -> Card:
    properties = triton.runtime.driver.active.utils.get_device_properties(index)
    return Card(torch.version.hip is None, properties["max_shared_mem"])


def card_of(tensor: Tensor) -> Card:
    return _card(tensor.device.index) if tensor.is_cuda else NO_CARD


class Call(NamedTuple):
    kernel: Any
    programs: int
    arguments: dict[str, Any]
    options: dict[str, int]

    def run(self, like: Tensor) -> dict[str, Any]:
        """Launch it on the device of a tensor, and return the arguments."""
        # Triton launches on the current device's current stream.
        with torch.cuda.device_of(like):
            self.kernel[(self.programs,)](**self.arguments, **self.options)
        return self.arguments


@cache
def as_constants(record: Any) -> Any:
    return record._make(map(tl.constexpr, record))


def require(
    tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        raise ValueError(
            f"A kernel takes {dtype} of shape {shape} on {device}, not {tensor.dtype} of shape "
            f"{tuple(tensor.shape)} on {tensor.device}."
        )
