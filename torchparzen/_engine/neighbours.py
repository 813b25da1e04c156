"""Find each query's k-th nearest sample, in linear memory."""

from functools import partial

import torch
from torch import Tensor

from torchparzen._compat import readable, transformed
from torchparzen._engine import backends, dispatch
from torchparzen._engine.batches import Tensors, over_batch
from torchparzen._engine.methods import pruned
from torchparzen._engine.problem import Pairs
from torchparzen._engine.settings import Settings
from torchparzen._engine.sweep import Sweep
from torchparzen._kernels import KERNELS


def _search(k: int, points: Tensors) -> Tensors:
    (queries, samples), d = points, points[0].shape[2]
    # The exponential kernel's distances are trusted only to a small relative error.
    sweep = Sweep(KERNELS["exponential"], Pairs(queries, samples, samples.new_ones(1, d)))
    is_plain = readable(queries, samples) and not transformed()
    backend = dispatch.choose_backend(sweep, Settings()) if is_plain else backends.TORCH
    try:
        return [_search_on(backend, sweep, k)]
    except backends.GaveWay:
        return [_search_on(backends.TORCH, sweep, k)]


def _search_on(backend: backends.Backend, sweep: Sweep, k: int) -> Tensor:
    (_, m, d), samples = sweep.pairs.queries.shape, sweep.pairs.samples
    find = partial(backend.kth_nearest, k=k)
    if (
        not backend.prunes_neighbours
        or d > pruned.MAX_FEATURES
        or m < 512
        or samples.shape[1] < 2048
    ):
        return find(sweep)
    problems = (sweep.select("b", slice(index, index + 1)) for index in range(sweep.batch))
    return torch.cat([pruned.Pruned(backend.run, x.pairs).search(x, find) for x in problems])


def kth_nearest(queries: Tensor, samples: Tensor, k: int) -> Tensor:
    """Indices (*batch, m) into the samples. The points are finite, and of a size near one."""
    return over_batch(partial(_search, k), (queries, samples), ("md", "nd"))[0]
