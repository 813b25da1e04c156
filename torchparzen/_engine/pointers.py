"""What must hold of a tensor before Numba or Triton is given its address."""

import torch
from torch import Tensor

REALS = (torch.float32, torch.float64)


class Misfit(ValueError):
    """An operand that a kernel would misread. It is no failure of the kernel's compiler."""


def misfit(name: str, tensor: Tensor, wanted: str) -> Misfit:
    return Misfit(
        f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}, but a "
        f"kernel takes {wanted}."
    )


def require(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if tensor.shape != shape or tensor.dtype is not dtype or tensor.device != device:
        raise misfit(name, tensor, f"{dtype} of shape {shape} on {device}")


def require_points(name: str, points: Tensor, axes: int) -> None:
    """Points set the sizes and the dtype that the other operands are held to."""
    if points.ndim != axes or points.dtype not in REALS:
        raise misfit(name, points, f"float32 or float64 with {axes} axes")


def in_memory(tensor: Tensor) -> Tensor:
    """The same values, lying in order from the tensor's address.

    `contiguous` is not enough: torch may only mark a tensor as negated, and the gradient of
    `sgn` is zeros that have no memory at all.
    """
    tensor = tensor.contiguous()
    if tensor.data_ptr() and not tensor.is_neg():
        return tensor
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    if copy.numel() and not copy.is_meta and not copy.data_ptr():
        raise Misfit(f"A {type(tensor).__name__} has no memory to read; pass backend='torch'.")
    return copy
