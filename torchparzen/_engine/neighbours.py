"""Find each query's k-th nearest sample, in linear memory."""

from functools import partial

import torch
from torch import Tensor

from torchparzen._compat import readable, transformed
from torchparzen._engine import backends, dispatch
from torchparzen._engine.backends import dense, product_form
from torchparzen._engine.batches import Tensors, over_batch
from torchparzen._engine.methods import pruned
from torchparzen._engine.problem import Pairs
from torchparzen._engine.sweep import Sweep
from torchparzen._kernels import KERNELS


def _by_tiles(pairs: Pairs, batch: int, k: int) -> Tensor:
    queries, samples = pairs.queries, pairs.samples
    _, n, d = samples.shape
    # In float64, products keep all the bits that float32 differences would.
    by_product = samples.is_cuda and samples.dtype == torch.float32 and d > 8
    if by_product:
        queries, samples = product_form.standardise(pairs.map(Tensor.double))
    mode = "use_mm_for_euclid_dist" if by_product else "donot_use_mm_for_euclid_dist"
    step = max(1, dense.tile_elements(samples.device) // (batch * n))
    tiles = (torch.cdist(part, samples, compute_mode=mode) for part in queries.split(step, 1))
    return torch.cat([tile.topk(k, largest=False).indices[..., -1].clone() for tile in tiles], 1)


def _search(k: int, points: Tensors) -> Tensors:
    (queries, samples), batch = points, max(x.shape[0] for x in points)
    (_, m, d), n = queries.shape, samples.shape[1]
    pairs = Pairs(queries, samples, samples.new_ones(1, d))
    is_fused = samples.is_cpu and readable(queries, samples) and not transformed()
    if not is_fused or dispatch.work_of(pairs, batch) <= backends.SMALL:
        return [_by_tiles(pairs, batch, k)]
    from torchparzen._engine.backends.cpu import backend

    # The exponential kernel's distances are trusted only to a small relative error.
    sweep, find = Sweep(KERNELS["exponential"], pairs), partial(backend.kth_nearest, k=k)
    if d > pruned.MAX_FEATURES or m < 512 or n < 2048:
        return [find(sweep)]
    problems = (sweep.select("b", slice(index, index + 1)) for index in range(batch))
    return [
        torch.cat([pruned.Pruned(backend.run, one.pairs).search(one, find) for one in problems])
    ]


def kth_nearest(queries: Tensor, samples: Tensor, k: int) -> Tensor:
    """Indices (*batch, m) into the samples. The points are finite, and of a size near one."""
    return over_batch(partial(_search, k), (queries, samples), ("md", "nd"))[0]
