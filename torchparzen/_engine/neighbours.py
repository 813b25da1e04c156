"""Find each query's k-th nearest sample, in linear memory."""

import torch
from torch import Tensor

from torchparzen._engine import backends, plain, product_form
from torchparzen._engine.context import readable, transformed
from torchparzen._engine.ordering import Frame, Order
from torchparzen._engine.problem import Pairs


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


def _by_tree(queries: Tensor, samples: Tensor, k: int) -> Tensor:
    from scipy.spatial import KDTree

    tree = KDTree(samples.numpy(), balanced_tree=False, compact_nodes=False)
    # Neighbouring queries in turn find their part of the tree in the cache.
    order = Order.of(queries, Frame.around(samples, samples.new_ones(samples.shape[1]))).rows
    rows = torch.empty_like(order)
    for part in order.split(max(1, 2**22 // k)):  # Python sees Ctrl-C only between calls
        found = tree.query(queries[part].numpy(), [k], workers=torch.get_num_threads())[1]
        rows[part] = torch.from_numpy(found[:, 0]).clamp_max(len(samples) - 1)
    return rows


def _tree_wins(m: int, n: int, d: int, k: int) -> bool:
    """Compares nanoseconds, as measured on normal data."""
    return d <= 8 and 150 * n + m * (150 + 25 * k) * 2.0**d < m * n * 0.01 * (d + 2) + m * k * 150


def kth_nearest(pairs: Pairs, k: int) -> Tensor:
    """Indices (batch, m) into the samples. The queries are finite, the width is the same throughout."""
    queries, samples = pairs[:2]
    if not samples.is_cpu or backends.is_small(pairs) or not readable(*pairs) or transformed():
        return _by_tiles(pairs, k)
    if _tree_wins(queries.shape[1], samples.shape[1], samples.shape[2], k):
        return torch.stack([_by_tree(x, rows, k) for x, rows in zip(queries, samples, strict=True)])
    from torchparzen._engine.cpu import backend

    return backend.kth_nearest(pairs, k)
