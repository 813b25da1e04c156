"""Find each query's k-th nearest sample, in linear memory."""

from functools import partial

import torch
from torch import Tensor

from torchparzen._compat import readable, transformed
from torchparzen._engine import backends, plain, product_form, pruned
from torchparzen._engine.problem import Pairs, Sweep
from torchparzen._kernels import KERNELS


def _by_tiles(pairs: Pairs, k: int) -> Tensor:
    queries, samples = pairs[:2]
    batch, n, d = samples.shape
    # In float64, products keep all the bits that float32 differences would.
    by_product = samples.is_cuda and samples.dtype == torch.float32 and d > 8
    if by_product:
        queries, samples = product_form.standardise(pairs.map(Tensor.double))
    mode = "use_mm_for_euclid_dist" if by_product else "donot_use_mm_for_euclid_dist"
    step = max(1, plain.tile_elements(samples.device) // (batch * n))
    tiles = (torch.cdist(part, samples, compute_mode=mode) for part in queries.split(step, 1))
    return torch.cat([tile.topk(k, largest=False).indices[..., -1].clone() for tile in tiles], 1)


def kth_nearest(pairs: Pairs, k: int) -> Tensor:
    """Indices (batch, m) into the samples, for finite queries and widths of one."""
    (batch, m, d), n = pairs.queries.shape, pairs.samples.shape[1]
    if (
        not pairs.samples.is_cpu
        or not readable(*pairs)
        or transformed()
        or backends.is_small(pairs)
    ):
        return _by_tiles(pairs, k)
    from torchparzen._engine.backends.cpu import backend

    # The exponential kernel's distances are trusted only to a small relative error.
    sweep, find = Sweep(KERNELS["exponential"], pairs), partial(backend.kth_nearest, k=k)
    if d > pruned.MAX_FEATURES or m < 512 or n < 2048:
        return find(sweep)
    problems = (sweep.take_problem(index) for index in range(batch))
    return torch.cat(
        [pruned.PrunedRoute(backend.run, one.pairs).search(one, find) for one in problems]
    )
