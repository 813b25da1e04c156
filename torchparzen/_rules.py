"""Rules of thumb for the bandwidth."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchparzen._bandwidth import Bandwidth
from torchparzen._data import Data
from torchparzen._inputs import ArrayLike, as_tensor, require, require_positive, widest_float
from torchparzen._kernels import Kernel

RULES = ("scott", "silverman", "sheather-jones", "root-n")
STRUCTURES = ("scalar", "diagonal", "full", "covariance")


def require_structure(structure: str) -> None:
    if structure not in STRUCTURES:
        raise ValueError(f"structure={structure!r} is unknown; choose one of {STRUCTURES}.")


class Spread(NamedTuple):
    """The scatter of the samples, in the widest dtype, repaired so as to be usable."""

    size: Tensor  # (*batch, 1), the effective number of rows
    deviation: Tensor  # (*batch, d); a constant column takes the others' geometric mean
    constant: Tensor  # (*batch, d), bool
    correlation_tril: Tensor | None  # (*batch, d, d)
    shrinkage: Tensor | None  # (*batch, 1), how far singular correlations were drawn to zero


def _effective_size(data: Data, weights: Tensor | None) -> Tensor:
    if weights is None:
        return data.samples.new_full((1,), data.count, dtype=widest_float(data.samples.device))
    return 1 / data.shards.total(weights.square().sum(-1, keepdim=True))


def measure_spread(data: Data, correlated: bool) -> Spread:
    shards, weights, points = data.shards, data.weights(), data.unwrapped()
    size = _effective_size(data, weights)
    # Features first: torch is slow along a short last axis.
    columns = points.mT.to(size.dtype, memory_format=torch.contiguous_format, copy=True)
    # Fresh memory costs more than the arithmetic; weights may broadcast, and then need it.
    subtract = Tensor.sub_ if weights is None else Tensor.sub
    weights = None if weights is None else weights[..., None, :]

    def mean(values: Tensor) -> Tensor:
        if weights is None:
            return shards.total(values.sum(-1)) / size
        return shards.total((values * weights).sum(-1))

    # Measured from an actual value, a constant column is exactly zero.
    counted = columns if weights is None else columns.where(weights > 0, -math.inf)
    centred = subtract(columns, shards.largest(counted)[..., None])
    centred = subtract(centred, shards.spread(mean(centred))[..., None])
    weighted = centred if weights is None else centred * weights
    variance = shards.total((weighted[..., None, :] @ centred[..., None])[..., 0, 0])
    variance = variance / size if weights is None else variance
    constant = variance == 0
    varying = (~constant).sum(-1, keepdim=True)
    rule = "a bandwidth cannot be chosen from samples with no spread; give it as a number"
    varying = require(varying.to(size), varying > 0, "The number of columns that vary", rule)

    deviation = variance.masked_fill(constant, 1).sqrt()
    tril = shrinkage = None
    if correlated:
        standard = centred / shards.spread(deviation)[..., None]
        weighted = standard / size if weights is None else standard * weights
        tril, shrinkage = _factor_correlation(shards.total(weighted @ standard.mT), constant, size)
    deviation = deviation.where(~constant, (deviation.log().sum(-1, keepdim=True) / varying).exp())
    unbiased = (1 - 1 / size).clamp_min(torch.finfo(size.dtype).eps).rsqrt()
    return Spread(size, deviation * unbiased, constant, tril, shrinkage)


def _factor_correlation(
    correlation: Tensor, constant: Tensor, size: Tensor
) -> tuple[Tensor, Tensor]:
    d = correlation.shape[-1]
    correlation = correlation + constant.diag_embed()
    trial, failure = torch.linalg.cholesky_ex(correlation.detach())
    pivot = trial.diagonal(dim1=-2, dim2=-1).amin(-1, keepdim=True)
    singular = (failure[..., None] != 0) | ~(pivot > 1e-5)
    shrinkage = singular * (d / (size + d))
    identity = torch.eye(d, dtype=size.dtype, device=size.device)
    shrunk = correlation + shrinkage[..., None] * (identity - correlation)
    return torch.linalg.cholesky_ex(shrunk)[0], shrinkage


def reference_bandwidth(
    spread: Spread, kernel: Kernel, structure: str, rule: str = "scott"
) -> Bandwidth:
    """The bandwidth that would be about right were the data normal."""
    d = spread.deviation.shape[-1]
    size = spread.size if rule == "scott" else spread.size * (d + 2) / 4
    scale = spread.deviation * (size ** (-1 / (d + 4)) / math.sqrt(kernel.variance(d)))
    if spread.correlation_tril is not None:
        return Bandwidth.unchecked(scale[..., None] * spread.correlation_tril, is_matrix=True)
    if structure == "scalar":
        scale = scale.square().mean(-1, keepdim=True).sqrt().expand_as(scale)
    return Bandwidth.unchecked(scale)


def apply_rule(
    data: Data, kernel: Kernel, rule: str, structure: str = "diagonal", h0: ArrayLike | None = None
) -> Bandwidth:
    if rule not in RULES:
        raise ValueError(
            f"The bandwidth rule {rule!r} is unknown; choose one of {RULES}, or call "
            "learn_bandwidth."
        )
    require_structure(structure)
    if (h0 is None) == (rule == "root-n"):
        raise ValueError(
            "h0 goes with the rule 'root-n': select_bandwidth(samples, 'root-n', h0=...)."
        )
    if rule == "root-n":
        size = _effective_size(data, data.weights()).to(data.samples)
        first = Bandwidth.unchecked(require_positive(as_tensor(h0, "h0"), "h0")).fitted_to(
            data.samples
        )
        return Bandwidth.unchecked(first.scale / size.sqrt())
    if rule == "sheather-jones":
        scale = _sheather_jones(data) / math.sqrt(kernel.variance(1))
        return Bandwidth.unchecked(scale.to(data.samples))
    spread = measure_spread(data, correlated=structure in ("full", "covariance"))
    bandwidth = reference_bandwidth(spread, kernel, structure, rule).to(data.samples.dtype)
    require_positive(bandwidth.scale.detach(), f"The {rule} bandwidth")
    return bandwidth


def _sheather_jones(data: Data) -> Tensor:
    if data.samples.shape[-1] != 1 or data.shards.size > 1:
        raise ValueError(
            "The rule 'sheather-jones' needs one feature in one process, but samples has shape "
            f"{tuple(data.samples.shape)}; use 'scott' or learn_bandwidth."
        )
    spread = measure_spread(data, correlated=False)
    if spread.deviation.requires_grad:
        raise ValueError(
            "The rule 'sheather-jones' has no gradient; pass "
            "select_bandwidth(samples.detach(), 'sheather-jones') as the bandwidth."
        )
    from torchparzen._sheather_jones import solve

    weights = data.weights()
    points = (data.unwrapped()[..., 0] - data.samples[..., :1, 0]) / spread.deviation
    operands = (points, torch.ones_like(points) if weights is None else weights)
    found = np.vectorize(solve, signature="(n),(n)->()")(*(x.cpu().numpy() for x in operands))
    return spread.deviation * torch.as_tensor(found)[..., None].to(spread.deviation)
