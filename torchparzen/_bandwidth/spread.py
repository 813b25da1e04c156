"""The spread of the samples, as the rules use it."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._compat import readable
from torchparzen._inputs import require


class Spread(NamedTuple):
    """The scatter of the samples, in the widest dtype, repaired so as to be usable."""

    size: Tensor | float  # (*batch, 1), the effective number of rows
    deviation: Tensor  # (*batch, d); a constant column takes the others' geometric mean
    constant: Tensor | None  # (*batch, d), bool; None if every column is known to vary
    correlation_tril: Tensor | None  # (*batch, d, d)
    shrinkage: Tensor | None  # (*batch, 1), how far singular correlations were drawn to zero


def spread_of(
    variance: Tensor, covariance: Tensor | None, size: Tensor | float, must_vary: bool = True
) -> Spread:
    """From the biased moments of `size` rows, in which a constant column is exactly zero.

    If all are constant, that is an error where they `must_vary`, and else their deviation is one.
    """
    constant = None if readable(variance) and variance.all() else variance == 0
    deviation = (variance if constant is None else variance.masked_fill(constant, 1)).sqrt()
    tril = shrinkage = None
    if covariance is not None:
        correlation = covariance / deviation[..., None] / deviation[..., None, :]
        if constant is not None:
            correlation = correlation + constant.diag_embed()
        tril, shrinkage = _factor_correlation(correlation, size)
    if constant is not None:
        varying = (~constant).sum(-1, keepdim=True).to(variance)
        rule = "a bandwidth cannot be chosen from samples with no spread; give it as a number"
        varying = varying if must_vary else varying.clamp_min(1)
        varying = require(varying, varying > 0, "The number of columns that vary", rule)
        typical = (deviation.log().sum(-1, keepdim=True) / varying).exp()
        deviation = deviation.where(~constant, typical)
    bias, least = 1 - 1 / size, torch.finfo(variance.dtype).eps
    bias = bias.clamp_min(least) if isinstance(bias, Tensor) else max(bias, least)
    return Spread(size, deviation * bias**-0.5, constant, tril, shrinkage)


def _factor_correlation(correlation: Tensor, size: Tensor | float) -> tuple[Tensor, Tensor]:
    d = correlation.shape[-1]
    trial, failure = torch.linalg.cholesky_ex(correlation.detach())
    pivot = trial.diagonal(dim1=-2, dim2=-1).amin(-1, keepdim=True)
    singular = (failure[..., None] != 0) | ~(pivot > 1e-5)
    shrinkage = singular.to(correlation) * (d / (size + d))
    identity = torch.eye(d, dtype=correlation.dtype, device=correlation.device)
    shrunk = correlation + shrinkage[..., None] * (identity - correlation)
    return torch.linalg.cholesky_ex(shrunk)[0], shrinkage
