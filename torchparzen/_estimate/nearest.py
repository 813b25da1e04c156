"""The radius of the least ball about a query that holds k samples."""

import math

import torch
from torch import Tensor

from torchparzen._compat import readable
from torchparzen._engine import kth_nearest, typical_values
from torchparzen._tensors import broadcast_batches, require_memory, take_rows


def _unit(samples: Tensor) -> Tensor:
    """A power of two near the data's size, in which squares neither overflow nor vanish."""
    values = typical_values(samples, None)
    count = values.shape[-2]
    spreads = values[..., count * 3 // 4, None, :] - values[..., count // 4, None, :]
    return spreads.amax(-1, keepdim=True).log2().nan_to_num(0, 0, 0).floor().exp2()


def log_radius(x: Tensor, samples: Tensor, k: int) -> Tensor:
    """For finite queries (*batch, m, d), the log distance to the k-th nearest sample."""
    batch = broadcast_batches(samples=samples.shape[:-2], x=x.shape[:-2])
    if 0 in batch or x.numel() == 0:
        return x.sum(-1).expand(*batch, -1)
    require_memory(
        4 * math.prod(batch) * x.shape[-2] * x.shape[-1], x, "Broadcasting these batches"
    )
    fixed = samples.detach()
    unit = _unit(fixed)
    offsets = x - take_rows(samples, kth_nearest(x.detach() / unit, fixed / unit, k))

    longest = offsets.detach().abs().amax(-1, keepdim=True)
    coincident = longest == 0
    scaled = (offsets / longest.masked_fill(coincident, 1)).masked_fill(coincident, 1)
    logs = longest[..., 0].log() + torch.linalg.vector_norm(scaled, dim=-1).log()
    # Samples that can be read were refused unless finite.
    return logs if readable(samples) else logs + (fixed * 0).sum((-2, -1))[..., None]
