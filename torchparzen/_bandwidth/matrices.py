"""Reading and checking the matrices from which users build a bandwidth."""

import math

import torch
from torch import Tensor

from torchparzen._frames import column_names, row_index
from torchparzen._inputs import ArrayLike, as_tensor, require
from torchparzen._matching import column_order


def rows_as_columns(matrix: ArrayLike, name: str) -> ArrayLike:
    """A frame that is a matrix of the features, with its rows in the order of its columns."""
    if (index := row_index(matrix)) is None or matrix.ndim == 1:
        return matrix
    order = column_order(tuple(index.tolist()), column_names(matrix, name), f"{name}.T")
    return matrix if order is None else matrix.take(order)


def _require_square(matrix: Tensor, name: str) -> None:
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"{name} has shape {tuple(matrix.shape)}; expected (*batch, d, d).")


def checked_tril(matrix: Tensor) -> Tensor:
    _require_square(matrix, "scale_tril")
    diagonal = torch.eye(matrix.shape[-1], dtype=torch.bool, device=matrix.device)
    valid = matrix.isfinite() & (matrix.triu(1) == 0) & ((matrix > 0) | ~diagonal)
    rule = (
        "a bandwidth's scale_tril must be finite and lower triangular with a positive diagonal; "
        "for a covariance matrix use Bandwidth.from_covariance"
    )
    return require(matrix, valid, "scale_tril", rule).tril()


def cholesky_factor(covariance: ArrayLike) -> Tensor:
    """Of a covariance as users give it. Where a bad one cannot raise, it gives NaN."""
    matrix = as_tensor(rows_as_columns(covariance, "covariance"), "covariance")
    _require_square(matrix, "covariance")
    lengths = matrix.detach().diagonal(dim1=-2, dim2=-1).abs().sqrt()
    slack = 1e-4 * lengths[..., None] * lengths[..., None, :]
    rule = "a bandwidth's covariance must be finite and symmetric"
    matrix = require(matrix, (matrix - matrix.mT).abs() <= slack, "covariance", rule)
    tril, failure = torch.linalg.cholesky_ex(matrix)
    rule = "it must be zero: give a positive definite matrix"
    require(failure.to(tril.dtype), failure == 0, "The order of covariance's failing minor", rule)
    return tril.where(failure[..., None, None] == 0, math.nan)
