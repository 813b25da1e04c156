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
