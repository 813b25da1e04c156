"""Reduce a full-matrix bandwidth to the per-feature widths that the engine takes."""

import math

import torch
from torch import Tensor

from torchparzen._compat import may_differentiate, readable
from torchparzen._engine import Pairs, Settings, Totals, sum_pairs, typical_values
from torchparzen._kernels import Kernel
from torchparzen._process import interruptibly
from torchparzen._tensors import broadcast_batches, require_memory, widest_float

SINGLE_PRECISION_RANGE = 256  # bandwidths from the centre that float32 still resolves well
ROOM = 2.0**16  # by which undoing a shear may lengthen an offset


def split_tril(tril: Tensor) -> tuple[Tensor, Tensor]:
    """L = shear · diag(width), where the shear has a unit diagonal."""
    width = tril.diagonal(dim1=-2, dim2=-1)
    return tril / width[..., None, :], width


def median_row(rows: Tensor, log_weights: Tensor | None) -> Tensor:
    """A centre (..., 1, d) made of the rows' own values, so subtracting it keeps a grid."""
    values = typical_values(rows.detach(), None if log_weights is None else log_weights.detach())
    return values[..., values.shape[-2] // 2, None, :]


def _drawn_in(offsets: Tensor, width: Tensor) -> Tensor:
    """Make room for the shear in offsets that are near overflow, which would give NaN gradients.

    Only those are moved whose distance from any other value is too great to square.
    """
    largest = torch.finfo(width.dtype).max
    if offsets.is_cpu and readable(offsets) and offsets.detach().abs().sum() < largest / ROOM:
        return offsets
    limit = (width.detach().amax(-1, keepdim=True)[..., None] * largest**0.85).clamp_min(
        largest / ROOM
    )
    return offsets.where(offsets.abs() <= limit, offsets / ROOM)


def _unsheared(points: Tensor, origin: Tensor, shear: Tensor, width: Tensor) -> Tensor:
    batch = broadcast_batches(
        x=points.shape[:-2], samples=origin.shape[:-2], bandwidth=shear.shape[:-2]
    )
    rows, d = points.shape[-2:]
    require_memory(2 * math.prod(batch) * rows * d, origin, "A bandwidth matrix for these batches")
    offsets = points - origin
    if may_differentiate(points, shear):
        offsets = _drawn_in(offsets, width)
    # Given a batch, the solver would copy one shared matrix for each problem.
    flat = offsets.flatten(0, -2) if shear.ndim == 2 else offsets
    solved = interruptibly(torch.linalg.solve_triangular, shear.mT, flat, upper=True, left=False)
    return solved.contiguous().view(*batch, rows, d)


def whiten(kernel: Kernel, pairs: Pairs, shear: Tensor | None, may_sync: bool) -> Pairs:
    """Undo the shear about the samples' median. The result may be in a wider dtype."""
    if shear is None:
        return pairs
    dtype, wide = shear.dtype, widest_float(shear.device)
    origin, shear = median_row(pairs.samples, pairs.log_weights).to(wide), shear.to(wide)
    queries, samples = (
        _unsheared(x, origin, shear, pairs.width) for x in (pairs.queries, pairs.samples)
    )
    if dtype != wide and (kernel.box or _is_wide(samples, pairs.width, may_sync)):
        dtype = wide
    whitened = pairs._replace(queries=queries, samples=samples)
    return whitened.map(lambda x: x.to(dtype) if x.is_floating_point() else x)


def _is_wide(samples: Tensor, width: Tensor, may_sync: bool) -> bool:
    if not (samples.is_cpu or may_sync) or not readable(samples, width):
        return False
    return bool((samples.detach().abs() > SINGLE_PRECISION_RANGE * width[..., None, :]).any())


def whitened_sum(kernel: Kernel, pairs: Pairs, shear: Tensor | None, settings: Settings) -> Totals:
    if shear is None:
        return sum_pairs(kernel, pairs, settings)
    log_sum, means = sum_pairs(kernel, whiten(kernel, pairs, shear, settings.may_sync), settings)
    return Totals(log_sum.to(shear.dtype), None if means is None else means.to(shear.dtype))
