"""A launch as a value, which the ahead-of-time checks can compile instead of running."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor


def is_nvidia() -> bool:
    """ROCm's tensors also call themselves CUDA tensors."""
    return torch.version.hip is None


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
def as_constants(record: Any, read: tuple[str, ...] | None = None) -> Any:
    """A kernel that is to `read` only some fields is not compiled again when the others change."""
    kept = (x if name in (read or record._fields) else None for name, x in record._asdict().items())
    return record._make(map(tl.constexpr, kept))


def require(
    tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        raise ValueError(
            f"A kernel takes {dtype} of shape {shape} on {device}, not {tensor.dtype} of shape "
            f"{tuple(tensor.shape)} on {tensor.device}."
        )
