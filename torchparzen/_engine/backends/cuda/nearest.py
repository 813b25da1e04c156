"""The k-th nearest sample, in two launches.

The samples are cut into *runs* of consecutive rows. The first launch measures every pair, and
keeps only each run's least distance from each query. The k runs of least minimum hold k samples
that no other run can beat, so the second launch searches those runs alone. Both round a distance
in the same way, which makes the result exact.
"""

import math
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchparzen._engine.backends.cuda.launching import Call
from torchparzen._engine.backends.cuda.padding import feature_rows
from torchparzen._engine.backends.cuda.selection import as_key, list_least, place_of_kth
from torchparzen._engine.backends.cuda.tiles import INF
from torchparzen._engine.sweep import Sweep

STEP = 32  # samples that a thread measures at a time; a run is a whole number of steps
QUERY_BYTES, WARPS = 2048, 4  # one feature of a program's queries in the first launch
PROGRAMS = 8192  # of the first launch, if there are enough runs
SEARCH_BLOCK, SEARCH_WARPS = 256, 1  # of the second launch, which gives each query a program
RUN_COST = 3.0  # of ranking one run, over that of one feature of a sample that is searched
KEY_ELEMENTS = 2**25  # more queries than this has room for are taken in turns

# Lengths are counted in steps where the compiler must see that a row is aligned.
SIZES = ("m", "d", "steps", "run_steps", "width", "query_step", "feature_step", "sample_step")


@triton.jit(do_not_specialize=(*SIZES, "share"), do_not_specialize_on_alignment=["queries"])
def measure_runs(
    queries: tl.tensor,  # (batch, d, m)
    samples: tl.tensor,  # (batch, d, steps × STEP), padded with infinity
    keys: tl.tensor,  # (batch, m, width × STEP); a row receives its runs' least squared distances
    m: tl.tensor,
    d: tl.tensor,
    steps: tl.tensor,
    run_steps: tl.tensor,
    width: tl.tensor,
    query_step: tl.tensor,
    feature_step: tl.tensor,
    sample_step: tl.tensor,
    share: tl.tensor,  # runs in a program
    STEP: tl.constexpr,
    OWN: tl.constexpr,
) -> None:
    runs, tiles = (steps - 1) // run_steps + 1, (m - 1) // OWN + 1
    splits, tile = (runs - 1) // share + 1, tl.program_id(0) % tiles
    first = tl.program_id(0) // tiles % splits * share
    problem = (tl.program_id(0) // tiles // splits).to(tl.int64)
    # With its queries apart, a thread holds a whole step of samples and needs no shuffle.
    lanes = tl.max_contiguous(tl.arange(0, OWN)[None, :], [1, 1])
    # Lanes past the end repeat the last query, so no load needs a mask. Unsigned saves registers.
    rows = tl.minimum(tile * OWN + lanes, m - 1).to(tl.uint32)
    queries, keys = queries + problem * query_step, keys + problem * m * width * STEP
    dtype: tl.constexpr = samples.dtype.element_ty
    for run in range(first, tl.minimum(first + share, runs)):
        least = tl.full((1, OWN), INF, dtype)
        for step in range(run * run_steps, tl.minimum((run + 1) * run_steps, steps)):
            own, other = queries, samples + (problem * sample_step + step) * STEP
            t = tl.zeros((STEP, OWN), dtype)
            for _ in range(d):
                gap = tl.load(own + rows) - tl.load(other + tl.arange(0, STEP)[:, None])
                t = tl.fma(gap, gap, t)
                own, other = own + feature_step, other + steps.to(tl.int64) * STEP
            least = tl.minimum(least, tl.min(t, 0, keep_dims=True))
        tl.store(keys + run + rows * width * STEP, as_key(least, keys))


@triton.jit(do_not_specialize=(*SIZES, "n", "k"), do_not_specialize_on_alignment=["queries", "out"])
def search_runs(
    queries: tl.tensor,
    samples: tl.tensor,
    keys: tl.tensor,  # a row ends with room for the numbers of the chosen runs
    out: tl.tensor,  # (batch, m)
    m: tl.tensor,
    d: tl.tensor,
    steps: tl.tensor,
    run_steps: tl.tensor,
    width: tl.tensor,
    query_step: tl.tensor,
    feature_step: tl.tensor,
    sample_step: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    runs, length = (steps - 1) // run_steps + 1, run_steps * STEP
    problem, taken = (tl.program_id(0) // m).to(tl.int64), tl.minimum(k, runs)
    keys += tl.program_id(0).to(tl.int64) * width * STEP
    chosen, padded = keys + width * STEP - taken, tl.cdiv(runs, STEP) * STEP
    # Rows of whole steps are loaded several keys at a time.
    spare, endless = runs + tl.arange(0, STEP), tl.full((), INF, samples.dtype.element_ty)
    tl.store(keys + spare, as_key(endless, keys), mask=spare < padded)
    tl.debug_barrier()
    list_least(keys, padded, taken, chosen, BLOCK)
    tl.debug_barrier()

    # The distances to the chosen runs' samples take the place of the minima.
    for start in range(0, taken * run_steps, BLOCK // STEP):
        slots = start + tl.arange(0, BLOCK // STEP)[:, None]
        wanted, lanes = slots < taken * run_steps, tl.arange(0, STEP)[None, :]
        step = tl.load(chosen + slots // run_steps, mask=wanted, other=0) * run_steps
        step += slots % run_steps
        real = wanted & (step < steps)
        own = queries + problem * query_step + tl.program_id(0) % m
        other = samples + (problem * sample_step + step) * STEP + lanes
        t = tl.zeros(other.shape, samples.dtype.element_ty)
        for _ in tl.range(d, loop_unroll_factor=4):
            gap = tl.load(own) - tl.load(other, mask=real, other=INF)
            t = tl.fma(gap, gap, t)
            own, other = own + feature_step, other + steps.to(tl.int64) * STEP
        tl.store(keys + slots * STEP + lanes, as_key(t, keys), mask=wanted)
    tl.debug_barrier()

    place = place_of_kth(keys, taken * length, k, BLOCK)
    index = tl.load(chosen + place // length).to(tl.int64) * length + place % length
    tl.store(out + tl.program_id(0), tl.minimum(index, n - 1))  # padding can tie with an overflow


def serves(sweep: Sweep) -> bool:
    """Places within one query's row of keys are 32-bit integers."""
    return sweep.pairs.samples.shape[1] <= 2**30


def _steps_in_a_run(n: int, d: int, k: int) -> int:
    """Long runs are fewer to rank, and short ones leave fewer samples to search."""
    return max(1, round(math.sqrt(RUN_COST * n / (k * (d + 2))) / STEP))


def launches(queries: Tensor, samples: Tensor, k: int, out: Tensor) -> Iterator[Call]:
    """The launches, in order, that fill `out` (batch, m) with indices."""
    (batch, m), (_, n, d), size = out.shape, samples.shape, samples.element_size()
    queries, samples = queries.mT.contiguous(), feature_rows(samples, STEP, math.inf)
    steps, run_steps, own = samples.shape[2] // STEP, _steps_in_a_run(n, d, k), QUERY_BYTES // size
    runs = -(-steps // run_steps)
    taken = min(k, runs)
    width = max(-(-runs // STEP), taken * run_steps) + -(-taken // STEP)
    room = max(1, KEY_ELEMENTS // (width * STEP))
    rows = m if m <= room else room // own * own or room
    problems = min(batch, room // m or 1)
    bits = torch.int32 if size == 4 else torch.int64
    keys = out.new_empty(problems * rows * width * STEP, dtype=bits)
    strides = (d * m * (len(queries) > 1), m, d * steps * (len(samples) > 1))

    for problem in range(0, batch, problems):
        some = slice(problem, problem + problems)
        points, others = (x if len(x) in (1, problems) else x[some] for x in (queries, samples))
        for row in range(0, m, rows):
            part = out[some, row : row + rows]
            count, tiles = part.shape[1], len(part) * -(-part.shape[1] // own)
            shared = dict(zip(SIZES, (count, d, steps, run_steps, width, *strides), strict=True))
            arguments = {"queries": points[..., row:], "samples": others, "keys": keys, **shared}
            share = -(-runs * tiles // PROGRAMS)
            yield Call(
                measure_runs,
                tiles * -(-runs // share),
                arguments | {"share": share, "STEP": STEP, "OWN": own},
                {"num_warps": WARPS, "num_stages": 1},
            )
            yield Call(
                search_runs,
                part.numel(),
                arguments | {"out": part, "n": n, "k": k, "STEP": STEP, "BLOCK": SEARCH_BLOCK},
                {"num_warps": SEARCH_WARPS, "num_stages": 1},
            )


def kth_nearest(sweep: Sweep, k: int) -> Tensor:
    sweep.check_search(k)
    queries, samples = sweep.pairs.queries, sweep.pairs.samples
    out = queries.new_empty((sweep.batch, queries.shape[1]), dtype=torch.int64)
    for launch in launches(queries, samples, k, out):
        launch.run(samples)
    return out
