"""The k-th nearest sample for small k, in two launches.

In the first, each query keeps its k least squared distances in registers, in order and with no
branch. The second finds a sample at the k-th of those, which is cheaper than ranking indices too.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchparzen._engine.backends.cuda.launching import Call
from torchparzen._engine.backends.cuda.tiles import INF
from torchparzen._engine.sweep import Sweep

RANKED_BYTES = 128  # of registers, for one query's distances
QUERIES, STEP = 256, 8  # queries in a program; samples that it measures at a time
PROGRAMS = 2048
SPLIT_ELEMENTS = 2**25  # the most memory that the splits' lists may take
SIZES = ("m", "n", "d", "splits", "query_step", "sample_step")
OWN, ROWS = tl.constexpr(QUERIES), tl.constexpr(STEP)


class Search(NamedTuple):
    """One program's part."""

    queries: Any  # each query's first feature; the next lies m further on
    samples: Any
    start: Any
    stop: Any
    lanes: Any
    problem: Any
    part: Any  # which (problem, split) of the output it writes


@triton.jit
def _locate(
    queries: tl.tensor,
    samples: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    splits: tl.tensor,
    query_step: tl.tensor,
    sample_step: tl.tensor,
) -> Search:
    tiles = (m - 1) // OWN + 1
    part = (tl.program_id(0) // tiles).to(tl.int64)
    # Lanes past the end repeat the last query, so that no load needs a mask.
    lanes = tl.minimum((tl.program_id(0) % tiles).to(tl.int64) * OWN + tl.arange(0, OWN), m - 1)
    problem, share = part // splits, (n - 1) // splits + 1
    start = part % splits * share
    queries, samples = queries + problem * query_step + lanes, samples + problem * sample_step
    return Search(queries, samples, start, tl.minimum(start + share, n), lanes, problem, part)


@triton.jit
def _distances(at: Search, start: tl.tensor, m: tl.tensor, d: tl.tensor) -> Any:
    """To each of the next samples; infinite past the split's end."""
    dtype: tl.constexpr = at.samples.dtype.element_ty
    sums: tl.tuple = ()
    rows: tl.tuple = ()
    for j in tl.static_range(ROWS):
        sums = sums + (tl.full((OWN,), 0.0, dtype) + tl.where(start + j < at.stop, 0.0, INF),)
        rows = rows + (at.samples + tl.minimum(start + j, at.stop - 1) * d,)
    feature = at.queries
    for k in range(d):
        x, feature = tl.load(feature), feature + m
        added: tl.tuple = ()
        for j in tl.static_range(ROWS):
            gap = x - tl.load(rows[j] + k)
            added = added + (tl.fma(gap, gap, sums[j]),)
        sums = added
    return sums


@triton.jit
def _insert(ranked: tl.tuple, t: tl.tensor) -> Any:
    kept: tl.tuple = ()
    for rank in tl.static_range(len(ranked)):
        kept, t = kept + (tl.minimum(ranked[rank], t),), tl.maximum(ranked[rank], t)
    return kept


@triton.jit(do_not_specialize=SIZES)
def search(
    queries: tl.tensor,  # (batch, d, m)
    samples: tl.tensor,  # (batch, n, d)
    radius: tl.tensor,  # (batch, m), the squared distance to look for; None to rank
    out: tl.tensor,  # (batch, splits, K, m) distances, or (batch, splits, m) indices
    m: tl.tensor,
    n: tl.tensor,
    d: tl.tensor,
    splits: tl.tensor,
    query_step: tl.tensor,
    sample_step: tl.tensor,
    K: tl.constexpr,
) -> None:
    at = _locate(queries, samples, m, n, splits, query_step, sample_step)
    if radius is None:
        ranked: tl.tuple = ()
        for _ in tl.static_range(K):
            ranked = ranked + (tl.full((OWN,), INF, out.dtype.element_ty),)
        for start in range(at.start, at.stop, ROWS):
            t = _distances(at, start, m, d)
            for j in tl.static_range(ROWS):
                ranked = _insert(ranked, t[j])
        for rank in tl.static_range(K):
            tl.store(out + (at.part * K + rank) * m + at.lanes, ranked[rank])
    else:
        wanted, found = tl.load(radius + at.problem * m + at.lanes), tl.zeros((OWN,), tl.int64)
        for start in range(at.start, at.stop, ROWS):
            t = _distances(at, start, m, d)
            for j in tl.static_range(ROWS):
                found = tl.where(t[j] == wanted, tl.minimum(start + j, at.stop - 1), found)
        tl.store(out + at.part * m + at.lanes, found)


def serves(sweep: Sweep, k: int) -> bool:
    return k * sweep.pairs.samples.element_size() <= RANKED_BYTES


def searching(sweep: Sweep, k: int, radius: Tensor | None = None) -> Call:
    queries, samples, batch = sweep.pairs.queries, sweep.pairs.samples, sweep.batch
    (_, m, d), n = queries.shape, samples.shape[1]
    tiles = batch * -(-m // QUERIES)
    splits = max(1, min(PROGRAMS // tiles, n // 256, SPLIT_ELEMENTS // (batch * m * k)))
    if radius is None:
        out = queries.new_empty(batch, splits * k, m)
    else:
        out = queries.new_empty((batch, splits, m), dtype=torch.int64)
    arguments: dict[str, Any] = {
        "queries": queries.mT.contiguous(),
        "samples": samples.contiguous(),
    }
    arguments |= {"radius": radius, "out": out, "K": k if radius is None else 0}
    sizes = (m, n, d, splits, m * d * (len(queries) > 1), n * d * (len(samples) > 1))
    arguments |= dict(zip(SIZES, sizes, strict=True))
    return Call(search, tiles * splits, arguments, {"num_warps": 4, "num_stages": 1})


def kth_nearest(sweep: Sweep, k: int) -> Tensor:
    sweep.check()
    ranked = searching(sweep, k).run(sweep.pairs.samples)["out"]
    radius = ranked.topk(k, 1, largest=False, sorted=False).values.amax(1)
    return searching(sweep, k, radius).run(radius)["out"].amax(1)
