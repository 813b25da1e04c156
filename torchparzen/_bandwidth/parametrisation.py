"""Unconstrained, unit-free parameters of a bandwidth: zero gives the starting one."""

import torch
from torch import Tensor

from torchparzen._tensors import exact_matmul


def is_matrix(structure: str) -> bool:
    return structure in ("full", "covariance")


def zero_parameters(structure: str, start: Tensor) -> Tensor:
    """The parameters for a starting scale (*batch, d) or matrix (*batch, d, d)."""
    if structure in ("diagonal", "full"):
        return start.new_zeros(start.shape)
    event_dims = 1 + is_matrix(structure)
    return start.new_zeros(start.shape[:-event_dims] + (1,) * event_dims)


def bandwidth_factor(structure: str, start: Tensor, parameters: Tensor) -> Tensor:
    if structure != "full":
        return start * parameters.exp()
    identity = torch.eye(start.shape[-1], dtype=start.dtype, device=start.device)
    lengths = parameters.diagonal(dim1=-2, dim2=-1).exp()
    return exact_matmul(start, (identity + parameters.tril(-1)) * lengths[..., None, :])
