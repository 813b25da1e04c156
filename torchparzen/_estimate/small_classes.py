"""The Gaussian's sum for each class from a matrix product, where classes have few samples.

Such a class is a poor problem for the engine: the queries, which it reads anew for each,
outweigh the pairs. Products cancel, so they are taken in float64, and only near the origin.
"""

import math

import torch
from torch import Tensor

from torchparzen._compat import is_eager, readable
from torchparzen._engine import Pairs, lowest_shift
from torchparzen._estimate.partition import Partition, sum_by_class
from torchparzen._tensors import broadcast_batches, widest_float

FEW_PAIRS = 2**14  # which take less time than sorting the samples does
LARGEST_CLASS = 100  # samples, on average, for which the product is faster than the engine
# A sample's squared norm, in bandwidths, up to which the products keep the accuracy promise.
LARGEST_NORM = {torch.float32: 1e8, torch.float64: 1e4}
NEGLIGIBLE = -80.0  # nats below a sum's largest term; an exponential that underflows is slow


def sum_small_classes(pairs: Pairs, partition: Partition) -> Tensor | None:
    """The log sums (classes, *batch, m), or None where this way would be slow or inexact."""
    queries, samples, width, logs = pairs[:4]
    (n, d), (places, classes) = samples.shape[-2:], partition
    is_plain = pairs.stretch is None and pairs.penalties is None
    if not is_plain or widest_float(samples.device) is not torch.float64 or not is_eager():
        return None
    batch = broadcast_batches(pairs=pairs.batch_shape, labels=places.shape[:-1])
    size = math.prod(batch) * queries.shape[-2] * n
    is_worth = size <= FEW_PAIRS or n <= classes * min(d, LARGEST_CLASS)
    if not (size and is_worth and readable(samples, width)):
        return None
    lengths = width.double()[..., None, :]
    samples = samples / lengths
    norms = _squared_norms(samples)
    if not norms.max().item() <= LARGEST_NORM[width.dtype]:
        return None
    queries, offsets = queries / lengths, norms / -2 if logs is None else logs - norms / 2

    def summer(blocks: Pairs) -> Tensor:
        assert blocks.log_weights is not None
        products = blocks.samples.flatten(-3, -2) @ queries.mT
        terms = products.unflatten(-2, blocks.samples.shape[-3:-1]) + blocks.log_weights[..., None]
        top = terms.detach().amax(-2, keepdim=True)
        terms = terms.sub_(top.clamp_min(lowest_shift(top.dtype))).to(width.dtype)
        return terms.clamp_min(NEGLIGIBLE).exp_().sum(-2).log() + top.squeeze(-2)

    if size <= FEW_PAIRS:
        terms = queries @ samples.mT + offsets[..., None, :]
        sums = Partition(places[..., None, :], classes).log_totals(terms).movedim(-1, 0)
    else:
        sums = sum_by_class(summer, Pairs(queries, samples, width, offsets), partition, per_pair=8)
    return sums.sub(_squared_norms(queries), alpha=0.5)


def _squared_norms(rows: Tensor) -> Tensor:
    return torch.linalg.vecdot(rows, rows)
