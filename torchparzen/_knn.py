"""The k-nearest-neighbour density: the Parzen estimate with the count fixed, not the volume."""

import math
import numbers

import torch
from torch import Tensor

from torchparzen._engine.neighbours import kth_nearest
from torchparzen._engine.problem import Pairs
from torchparzen._engine.product_form import typical_values
from torchparzen._estimate import flatten_batch, make_estimate
from torchparzen._inputs import ArrayLike, broadcast_batches
from torchparzen._kernels import log_ball_volume


def _log_radius(x: Tensor, samples: Tensor, k: int) -> Tensor:
    batch = broadcast_batches(samples=samples.shape[:-2], x=x.shape[:-2])
    queries, samples = flatten_batch(x, batch, 2), flatten_batch(samples, batch, 2)
    if queries.numel() == 0:
        return x.sum(-1).expand(*batch, -1)
    # Searched in a unit of about the data's size, so that squares neither overflow nor vanish.
    values = typical_values(samples.detach(), None)
    size = (values[:, values.shape[1] * 3 // 4] - values[:, values.shape[1] // 4]).amax(1)
    unit = size.where(size > 0, 1).log2().round().exp2()[:, None, None]
    pairs = Pairs(queries.detach() / unit, samples.detach() / unit, torch.ones_like(values[:, 0]))
    offsets = queries - samples.take_along_dim(kth_nearest(pairs, k)[..., None], 1)

    longest = offsets.detach().abs().amax(-1)
    coincident = longest == 0
    scaled = (offsets / longest.masked_fill(coincident, 1)[..., None]).masked_fill(
        coincident[..., None], 1
    )
    log_radius = scaled.square().sum(-1).log() / 2 + longest.log()
    return (log_radius + (samples.detach() * 0).sum((1, 2))[:, None]).reshape(*batch, x.shape[-2])


def knn_log_density(x: ArrayLike, samples: ArrayLike, k: int) -> Tensor:
    """The logarithm of ``k / (n V)``, where V is the least ball about x that holds k samples.

    It is differentiable in the queries and the samples, and does not integrate to one. Where
    k samples coincide with a query the ball has no volume, and the result is +inf with zero
    gradient.

    Parameters
    ----------
    x, samples
        As in `log_density`.
    k : int
        Between 1 and n. The root of n is a usual choice.

    Examples
    --------
    >>> tp.knn_log_density([2.0], [0.0, 1.0, 3.0, 7.0], k=2).exp()
    tensor([0.2500], dtype=torch.float64)
    """
    estimate = make_estimate(samples, 1.0, x=x)
    n, d = estimate.data.samples.shape[-2:]
    if isinstance(k, bool) or not isinstance(k, numbers.Integral) or not 1 <= k <= n:
        raise ValueError(f"k={k!r} must be an integer from 1 to the number of samples, {n}.")

    def log_density(queries: Tensor) -> Tensor:
        log_radius = _log_radius(queries, estimate.data.samples, int(k))
        return math.log(k / n) - log_ball_volume(d) - d * log_radius

    return estimate.evaluate(x, log_density)
