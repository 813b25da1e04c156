"""Weighted means, variances and covariances of points, which many weightings may share."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._compat import is_traced, readable
from torchparzen._estimate.shards import Shards
from torchparzen._tensors import take_rows, widest_float

RUN = 2**18  # values widened at a time on a CPU: few enough to stay in its cache
FEW = 2**12  # values up to which one slow pass, `Tensor.var`, beats several fast ones
ABREAST = 64  # narrow rows laid side by side, as torch is slow along a short last axis


class Scatter(NamedTuple):
    """Biased, and in the widest dtype. A constant column gives exactly zero."""

    variance: Tensor  # (*batch, d)
    covariance: Tensor | None  # (*batch, d, d)


def weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    """Of values (..., n, c) with weights (..., n). Unlike `matmul`, it expands neither."""
    return torch.einsum("...n,...nc->...c", weights, values)


def cancels(variance: Tensor, mean_square: Tensor, dtype: torch.dtype) -> Tensor:
    """Where E[v²] - E[v]², taken in the widest dtype, keeps too few digits for `dtype`."""
    least = 1e-9 if dtype != variance.dtype else torch.finfo(dtype).eps ** 0.2
    return ~(variance >= least * mean_square)


def scatter(points: Tensor, shares: Tensor | None, shards: Shards, correlated: bool) -> Scatter:
    """Of points (..., n, d), with `shares` (..., n) that sum to one over all shards."""
    wide = widest_float(points.device)
    # One centre serves all weightings. Measured from an actual value, a constant is exactly zero.
    centre = heaviest_row(points, None, shards).to(wide)
    suits_var = shares is None and not correlated and shards.size == 1
    if suits_var and (not _in_runs(points) or points.numel() <= FEW) and points.numel():
        return Scatter((points - centre).var(-2, correction=0), None)

    def about(centre: Tensor) -> tuple[Tensor, Scatter]:
        return _moments(points, shares, centre, shards, correlated)

    mean, found = about(centre)
    if shares is None and points.dtype != wide:
        return found  # no row lies over √n deviations out, and the wide dtype has digits for that
    if readable(mean):
        variance = found.variance.detach()
        if not cancels(variance, variance + mean.detach().square(), points.dtype).any():
            return found
    centre = heaviest_row(points, shares, shards).to(wide)
    return about(centre + about(centre)[0].detach()[..., None, :])[1]


def _in_runs(points: Tensor) -> bool:
    return points.is_cpu and not is_traced()


def heaviest_row(points: Tensor, shares: Tensor | None, shards: Shards) -> Tensor:
    """For each column, as (..., 1, d), a value that has weight. All processes get the same."""
    row = points.detach()[..., :1, :]
    if shares is not None and points.shape[-2]:
        top, place = shares.detach().max(-1, keepdim=True)
        row = take_rows(points.detach(), place).masked_fill(top[..., None] == 0, -math.inf)
    return row if shards.size == 1 else shards.largest(row.mT)[..., None, :]


def _moments(
    points: Tensor, shares: Tensor | None, centre: Tensor, shards: Shards, correlated: bool
) -> tuple[Tensor, Scatter]:
    """The mean, measured from `centre`, and the scatter."""
    n = points.shape[-2]
    if _in_runs(points) and n > ABREAST:
        length = max(RUN // (ABREAST * max(centre.numel(), 1)), 1) * ABREAST
        ends = [*range(length, n, length), n - n % ABREAST]
        runs = points.tensor_split(ends, -2)
        weights = [None] * len(runs) if shares is None else shares.tensor_split(ends, -1)
        sums = (_sums(*run, centre, correlated) for run in zip(runs, weights, strict=True))
        first, second = functools.reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), sums)
    else:
        first, second = _sums(points, shares, centre, correlated)
    first, second = shards.total(first), shards.total(second)
    if shares is None:
        count = shards.count(n, points.device)[1]
        first, second = first / count, second / count
    if not correlated:
        return first, Scatter(second.addcmul(first, -first), None)
    covariance = second - first[..., None] * first[..., None, :]
    return first, Scatter(covariance.diagonal(dim1=-2, dim2=-1), covariance)


def _sums(
    rows: Tensor, shares: Tensor | None, centre: Tensor, correlated: bool
) -> tuple[Tensor, Tensor]:
    """Σ w u, and Σ w u² or Σ w u uᵀ, for the offsets u of the rows from `centre`."""
    *batch, n, d = rows.shape
    if shares is None and not correlated:
        k = ABREAST if d < ABREAST and n % ABREAST == 0 else 1
        packed = rows.to(centre.dtype, memory_format=torch.contiguous_format, copy=True)
        packed = packed.view(*batch, n // k, k * d).sub_(centre.tile(k))
        sums = torch.stack([packed.sum(-2), packed.pow_(2).sum(-2)]).unflatten(-1, (k, d)).sum(-2)
        return sums[0], sums[1]
    offsets = rows.mT.contiguous() - centre.mT  # (..., d, n)
    if shares is not None and shares.numel() > offsets.numel() // (1 if correlated else d):
        # Many weightings: the products are shared, where the weighted offsets would not be.
        first = weighted_sum(offsets.mT, shares)
        if not correlated:
            return first, weighted_sum(offsets.square().mT, shares)
        products = (offsets[..., None, :] * offsets[..., None, :, :]).flatten(-3, -2)
        return first, weighted_sum(products.mT, shares).unflatten(-1, (d, d))
    weighted = offsets if shares is None else offsets * shares[..., None, :]
    return weighted.sum(-1), weighted @ offsets.mT if correlated else (weighted * offsets).sum(-1)
