"""The spread of directions, and the rules of thumb that follow from it.

The usual rule fits one von Mises-Fisher distribution, and so gives a flat estimate for any data
whose mean is zero, such as two opposite modes. The variance of the unit vectors is never over
one, and for a tight cluster it is the variance in the tangent plane.
"""

import torch
from torch import Tensor

from torchparzen._bandwidth.rules import reference_bandwidth
from torchparzen._bandwidth.spread import Spread
from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.data import Data
from torchparzen._estimate.scatter import scatter
from torchparzen._inputs import require
from torchparzen._kernels import GAUSSIAN

MOST_AXIAL = 32  # features, beyond which a matrix of second moments costs more than the sum


def _about_an_axis(
    data: Data, shares: Tensor | None, size: Tensor | float, dtype: torch.dtype
) -> Tensor:
    """The variance along one tangent, were x and -x the same; huge if there is no such axis.

    A Brownian walk of variance v leaves the share exp(-2 d v) of the second harmonics' power.
    """
    points, d = data.samples.to(dtype), data.samples.shape[-1]
    weighted = points if shares is None else points * shares[..., None]
    moments = data.shards.total(weighted.mT @ points)
    trace = moments.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True)
    lost = 1 - moments.square().sum((-2, -1))[..., None] / trace.square()
    # Unbiased, as each row agrees with itself. Rows that all lie on the axis tell no width.
    lost = lost * (d / (d - 1) / (1 - 1 / size + 1e-30))
    usable = (lost > 100 * torch.finfo(dtype).eps) & (lost < 1)
    return (lost.where(usable, 0).neg().log1p() / (-2 * d)).where(usable, 1e30)


def tangent_variance(data: Data, shares: Tensor | None, size: Tensor | float) -> Tensor:
    """Along each of the sphere's d - 1 dimensions, as (*batch, 1) in the widest dtype."""
    d = data.samples.shape[-1]
    total = scatter(data.samples, shares, data.shards, False).variance.sum(-1, keepdim=True)
    variance = total / ((d - 1) * (1 - 1 / size + 1e-30))
    if d > MOST_AXIAL:
        return variance
    # Doubled, so that it decides only for modes that face each other.
    return variance.minimum(2 * _about_an_axis(data, shares, size, total.dtype))


def least_variance(samples: Tensor) -> float:
    """That of equal directions, which normalising has rounded differently."""
    return torch.finfo(samples.dtype).eps ** 2 / (samples.shape[-1] - 1)


def rule_on_sphere(
    data: Data, size: Tensor | float, rule: str, allows_one_place: bool = False
) -> Bandwidth:
    """Scott's or Silverman's rule in d - 1 dimensions, for `size` effective rows."""
    samples, variance = data.samples, tangent_variance(data, data.shares(), size)
    d, least = samples.shape[-1], least_variance(samples)
    if allows_one_place:
        variance = variance.clamp_min(least)
    else:
        why = "a bandwidth cannot be chosen from samples with no spread; give it as a number"
        variance = require(variance, variance > least, "The directions' variance", why)
    deviation = variance.sqrt().expand(*variance.shape[:-1], d - 1)
    flat = reference_bandwidth(
        Spread(size, deviation, None, None, None), GAUSSIAN, "diagonal", rule
    )
    length = flat.factor[..., :1].to(samples.dtype)
    return Bandwidth.unchecked(length.expand(*length.shape[:-1], d))
