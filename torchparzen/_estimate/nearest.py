"""The radius of the least ball about a query that holds k samples."""

import math

from torch import Tensor

from torchparzen._engine import kth_nearest, typical_values
from torchparzen._tensors import broadcast_batches, require_memory, take_rows


def log_radius(x: Tensor, samples: Tensor, k: int) -> Tensor:
    """For finite queries (*batch, m, d), the log distance to the k-th nearest sample."""
    batch = broadcast_batches(samples=samples.shape[:-2], x=x.shape[:-2])
    if 0 in batch or x.numel() == 0:
        return x.sum(-1).expand(*batch, -1)
    require_memory(
        4 * math.prod(batch) * x.shape[-2] * x.shape[-1], x, "Broadcasting these batches"
    )
    # Searched in a unit of about the data's size, so that squares neither overflow nor vanish.
    values = typical_values(samples.detach(), None)
    count = values.shape[-2]
    size = (values[..., count * 3 // 4, :] - values[..., count // 4, :]).amax(-1)
    unit = size.where(size > 0, 1).log2().round().exp2()[..., None, None]
    offsets = x - take_rows(samples, kth_nearest(x.detach() / unit, samples.detach() / unit, k))

    longest = offsets.detach().abs().amax(-1)
    coincident = longest == 0
    scaled = (offsets / longest.masked_fill(coincident, 1)[..., None]).masked_fill(
        coincident[..., None], 1
    )
    nan_if_invalid = (samples.detach() * 0).sum((-2, -1))[..., None]
    return scaled.square().sum(-1).log() / 2 + longest.log() + nan_if_invalid
