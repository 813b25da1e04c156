"""Reduce a full-matrix bandwidth to the per-feature widths that the engine takes."""

import torch
from torch import Tensor

from torchparzen._compat import readable
from torchparzen._engine.planner import Settings
from torchparzen._engine.problem import Pairs
from torchparzen._engine.product_form import typical_values
from torchparzen._engine.reduction import log_sum
from torchparzen._inputs import widest_float
from torchparzen._kernels import Kernel

SINGLE_PRECISION_RANGE = 256  # bandwidths from the centre that float32 still resolves well


def split_tril(tril: Tensor) -> tuple[Tensor, Tensor]:
    """L = shear · diag(width), where the shear has a unit diagonal."""
    width = tril.diagonal(dim1=-2, dim2=-1)
    return tril / width[..., None, :], width


def median_sample(pairs: Pairs) -> Tensor:
    """A centre (batch, 1, d) made of the samples' own values, so subtracting it keeps a grid."""
    log_weights = None if pairs.log_weights is None else pairs.log_weights.detach()
    values = typical_values(pairs.samples.detach(), log_weights)
    return values[:, values.shape[1] // 2, None]


def whiten(kernel: Kernel, pairs: Pairs, shear: Tensor | None, may_sync: bool) -> Pairs:
    """Undo the shear about the samples' median. The result may be in a wider dtype."""
    if shear is None:
        return pairs
    dtype, wide = shear.dtype, widest_float(shear.device)
    origin = median_sample(pairs).to(wide)
    queries, samples = (
        torch.linalg.solve_triangular(
            shear.to(wide).mT, x - origin, upper=True, left=False
        ).contiguous()
        for x in pairs[:2]
    )
    if dtype != wide and (kernel.box or _is_wide(samples, pairs.width, may_sync)):
        dtype = wide
    whitened = pairs._replace(queries=queries, samples=samples)
    return whitened.map(lambda x: x.to(dtype) if x.is_floating_point() else x)


def _is_wide(samples: Tensor, width: Tensor, may_sync: bool) -> bool:
    if not (samples.is_cpu or may_sync) or not readable(samples, width):
        return False
    return bool((samples.detach().abs() > SINGLE_PRECISION_RANGE * width[:, None]).any())


def whitened_log_sum(
    kernel: Kernel, pairs: Pairs, shear: Tensor | None, settings: Settings
) -> Tensor:
    whitened = whiten(kernel, pairs, shear, settings.may_sync)
    return log_sum(kernel, whitened, settings).to(pairs.samples.dtype)
