"""Notice rows in series: each is so like the rows beside it that they would give it away."""

import math

import torch
from torch import Tensor

from torchparzen._engine import kth_nearest
from torchparzen._estimate.shards import Shards

BLOCKS = 10
LEAST_ROWS = 60
PROBES = 300  # rows whose neighbours are looked at
BESIDE = 0.15  # the share of rows in a series, at least, whose nearest is one or two places away
REVISITED = 2.0  # how much farther than a row's √n nearest the other blocks may stay


def _nearest(
    probes: Tensor, points: Tensor, places: Tensor, shards: Shards, k: int = 1
) -> tuple[Tensor, Tensor]:
    """The distance and the place of each probe's k-th nearest point. All ranks give like probes."""
    found = probes.new_full((2, len(probes), k), math.inf, dtype=torch.float64, device="cpu")
    for rank in range(1, min(k, len(points)) + 1):
        index = kth_nearest(probes, points, rank)
        found[0, :, rank - 1] = torch.linalg.vector_norm(points[index] - probes, dim=1).cpu()
        found[1, :, rank - 1] = places[index].cpu()
    distances, where = shards.stacked(found.to(probes.device)).permute(1, 2, 0, 3).flatten(2)
    distance, choice = distances.kthvalue(k, keepdim=True)
    return distance[:, 0], where.gather(1, choice)[:, 0].long()


def _has_a_sorted_column(samples: Tensor, n: int, shards: Shards) -> bool:
    """Sorted as a whole, or within each of several runs."""
    changes = samples.diff(dim=0)
    up, down = (shards.total(x.sum(0)) for x in (changes > 0, changes < 0))
    return bool(((up.maximum(down) > 9 * up.minimum(down)) & (up + down > 0.3 * n)).any())


def series_blocks(samples: Tensor, points: Tensor, shards: Shards) -> Tensor | None:
    """Labels of consecutive blocks if the rows are a series, else None.

    `points` are the samples without ties, in units of their spread. Sorting independent rows
    also puts neighbours side by side, but then each stretch of rows has a region to itself,
    whereas a series comes back to where it has been.
    """
    first, n = shards.count(len(points), points.device)
    if n < LEAST_ROWS or _has_a_sorted_column(samples, n, shards):
        return None
    places = torch.arange(first, first + len(points), device=points.device)
    is_probe = (places * PROBES) % n < PROBES
    probes, at = (torch.cat(list(shards.each(x[is_probe]))) for x in (points, places))
    beside = (_nearest(probes, points, places, shards, 2)[1] - at).abs() <= 2
    if beside.float().mean() < BESIDE + 12 / n:
        return None

    blocks, own = places * BLOCKS // n, at * BLOCKS // n
    gap, reached = probes.new_zeros(len(probes)), own.clone()
    for block in range(BLOCKS):
        inside, outside = own == block, blocks != block
        distance, place = _nearest(probes[inside], points[outside], places[outside], shards)
        gap[inside], reached[inside] = distance.to(gap), place * BLOCKS // n
    if ((reached - own) % BLOCKS).clamp(1).remainder(BLOCKS - 2).eq(1).float().mean() > 0.9:
        return None  # the blocks lie in a row or a ring, as along a hidden key
    # Among every √n-th row, the nearest is about as far as the √n-th nearest of all.
    is_sparse = (places % math.isqrt(n) == 0) & ~is_probe
    local = _nearest(probes, points[is_sparse], places[is_sparse], shards)[0]
    print(
        "SERIES",
        beside.float().mean(),
        (gap / local).median(),
        ((reached - own) % BLOCKS).remainder(BLOCKS - 2).eq(1).float().mean(),
    ) if DEBUG else 0
    return blocks if (gap / local).median() < REVISITED else None


DEBUG = False
