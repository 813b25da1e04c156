"""Choose a sweep's kernel, its tiles and its splits."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl

from torchparzen._engine.backends import is_small_on_gpu
from torchparzen._engine.backends.cuda.formulas import for_triton
from torchparzen._engine.backends.cuda.places import LEAST_SHARE, MOST_SPLITS
from torchparzen._engine.backends.cuda.records import Form
from torchparzen._engine.problem import lowest_shift
from torchparzen._engine.sweep import Sweep
from torchparzen._kernels import GAUSSIAN, support_edge

PRODUCT_FROM = 16  # features from which tensor cores beat differences
NARROW_FROM = 7  # and from which they do if the data are narrow enough for few pairs to be doubted
NARROW_PAIRS = 2**30  # from which that is worth finding out
BLOCKS = (16, 32, 64, 128)  # features in one product; more than the last go in `WIDE_BLOCK`s
WIDE_BLOCK = 64
HELD_COLUMNS = (1, 4, 16, 32)  # each is compiled apart; the last leaves registers for 8 features
HELD_IN_PLACE = 4  # features from which it streams them: every thread holds all its own points
SPLIT_ELEMENTS = 2**25  # the most memory that partial sums may take


class Tiling(NamedTuple):
    own: int
    others: int
    warps: int
    programs: int  # enough to keep the largest cards busy
    stages: int = 1  # tiles of other points that are in shared memory at once


IN_PLACE = Tiling(8, 128, 4, 0)  # few own points, and a thread for each other one


class Layout(NamedTuple):
    form: Form
    tiling: Tiling


@cache
def shared_bytes(device: torch.device) -> int:
    """The shared memory that one program may have."""
    if device.type != "cuda":  # the interpreter
        return 2**20
    card = torch.cuda.get_device_properties(device)
    return getattr(card, "shared_memory_per_block_optin", card.shared_memory_per_block)


# These decide how log terms are rounded, so they read only what a replay shares with its
# forward sweep.
def is_small(sweep: Sweep) -> bool:
    """Whether preparing its points would take longer than summing them as they are."""
    return is_small_on_gpu(*_sizes(sweep))


def _sizes(sweep: Sweep) -> tuple[int, int, int, int]:
    """The problems, the queries, the samples and the features."""
    queries, samples, width = (x.shape for x in sweep.pairs[:3])
    return max(queries[0], samples[0], width[0]), queries[1], samples[1], samples[2]


def _is_plain_gaussian(sweep: Sweep) -> bool:
    return sweep.kernel is GAUSSIAN and sweep.pairs.stretch is None


def needs_products(sweep: Sweep) -> bool:
    wide = sweep.pairs.samples.shape[2] >= PRODUCT_FROM
    return wide and not (sweep.kernel.box or is_small(sweep))


def may_use_products(sweep: Sweep) -> bool:
    """Whether the choice rests on how many bandwidths the samples span."""
    samples = sweep.pairs.samples
    return (
        NARROW_FROM <= samples.shape[2] < PRODUCT_FROM
        and math.prod(_sizes(sweep)[:3]) >= NARROW_PAIRS
        and samples.dtype == torch.float32
        and _is_plain_gaussian(sweep)
        and sweep.tree is None
    )


def _block(d: int, dtype: torch.dtype) -> int:
    blocks = BLOCKS if dtype == torch.float32 else BLOCKS[:-1]
    return next((size for size in blocks if size >= d), WIDE_BLOCK * 4 // dtype.itemsize)


def _held_columns(sweep: Sweep) -> int:
    sizes = HELD_COLUMNS if sweep.pairs.samples.shape[2] <= 8 else HELD_COLUMNS[:-1]
    return sweep.columns and next((size for size in sizes if size >= sweep.columns), 0)


def _difference_tiling(sweep: Sweep) -> Tiling:
    moments, samples = sweep.first or sweep.second, sweep.pairs.samples
    every_pair = sweep.pairs.pair_log_weights is not None or sweep.terms
    # A thread holds own / (32 warps) points; the more registers each needs, the fewer.
    held = samples.shape[2] * (2 if sweep.drift else 1) + _held_columns(sweep)
    load = held * samples.element_size() // 4
    if not every_pair:
        if load <= 4 and not moments:
            return Tiling(128, 16, 1, 16384)
        if load <= 4 or (load <= 8 and not moments):
            return Tiling(128, 16 if not moments else 8, 2, 16384)
    return Tiling(128, 4 if moments and samples.shape[2] < PRODUCT_FROM else 8, 4, 8192)


def _product_tilings(sweep: Sweep, block: int) -> list[tuple[int, int, int, int]]:
    """Own points, other points, warps and stages, the fastest first."""
    pairs, d = sweep.pairs, sweep.pairs.samples.shape[2]
    if pairs.pair_log_weights is not None or sweep.terms or sweep.columns or sweep.drift:
        return [(64, 16, 4, 2)]
    if pairs.samples.dtype == torch.float64:
        return [(64, 32, 4, 2)]
    if sweep.first or sweep.second or pairs.query_groups is not None:
        return [(128, 64, 8, 2), (64, 64, 4, 2), (64, 32, 4, 2)]
    if block <= 32:
        return [(64, 128, 4, 3)]
    return [(128, 128, 8, 2 if d <= block else 3), (128, 64, 8, 2), (64, 64, 4, 2)]


def _product_tiling(sweep: Sweep, block: int) -> Tiling:
    """The fastest whose factors fit the device's shared memory."""
    samples = sweep.pairs.samples
    room = (shared_bytes(samples.device) - 4096) // (block * samples.element_size())
    for own, others, warps, stages in _product_tilings(sweep, block):
        own_copies = 1 if samples.shape[2] <= block else stages
        if own * own_copies + others * stages * (1 + sweep.second) <= room:
            return Tiling(own, others, warps, 8192, stages)
    return Tiling(64, 16, 4, 8192)


def careful_layout(quick: Layout) -> Layout:
    """Fewer other points in a tile, which leaves registers for doubtful pairs."""
    form, tiling = quick
    others = min(tiling.others, 32 if form.by_point and form.block > 32 else 64)
    return Layout(form._replace(others=others), tiling._replace(others=others, stages=2))


def count_splits(sweep: Sweep, tiling: Tiling, tiles: int, rows: int) -> int:
    """Among how many programs to share the other points, given so many tiles of own ones."""
    others, room = sweep.sides[1].shape[1], SPLIT_ELEMENTS // (tiles * tiling.own * rows)
    return max(
        1, min(tiling.programs // tiles, others // LEAST_SHARE.value, room, MOST_SPLITS.value)
    )


_TRITON_TYPES: dict[torch.dtype, Any] = {torch.float32: tl.float32, torch.float64: tl.float64}


def layout_of(sweep: Sweep, by_product: bool) -> Layout:
    samples, extras = sweep.pairs.samples, (sweep.pairs.values, sweep.drift, sweep.tree)
    in_place = is_small(sweep) and all(extra is None for extra in extras) and not by_product
    block = _block(samples.shape[2], samples.dtype) if by_product else 0
    if by_product:
        tiling = _product_tiling(sweep, block)
    else:
        tiling = IN_PLACE if in_place else _difference_tiling(sweep)
    return Layout(form_of(sweep, tiling, block, in_place), tiling)


def form_of(sweep: Sweep, tiling: Tiling, block: int, in_place: bool) -> Form:
    kernel, pairs, drift, by_product = sweep.kernel, sweep.pairs, sweep.drift, block > 0
    d, dtype = pairs.samples.shape[2], pairs.samples.dtype
    plain = _is_plain_gaussian(sweep) and not (in_place or is_small(sweep))
    centred = plain and not by_product and dtype == torch.float32
    weighted = pairs.log_weights is not None or pairs.pair_log_weights is not None
    across = by_product or in_place
    return Form(
        formula=for_triton(kernel.formula),
        compact=kernel.compact,
        box=kernel.box,
        prescaled=centred or (plain and by_product),
        centred=centred,
        shifted=weighted or not kernel.compact,
        settles=not (across or kernel.compact or sweep.upstream or sweep.tree)
        and pairs.pair_log_weights is None,
        replay=sweep.upstream is not None,
        owns_samples=sweep.owns_samples,
        drifting=drift is not None,
        rescaling=drift is not None and (drift.width is not None or drift.stretch is not None),
        first=sweep.first,
        second=sweep.second,
        carried=sweep.carried,
        dtype=_TRITON_TYPES[dtype],
        edge=support_edge(dtype),
        lowest=lowest_shift(dtype),
        own=tiling.own,
        others=tiling.others,
        padding=tiling.others,
        axis=int(across),
        in_place=in_place,
        held_features=d
        if not by_product and d < (HELD_IN_PLACE if in_place else PRODUCT_FROM)
        else 0,
        held_columns=0 if by_product else _held_columns(sweep),
        block=block,
        one_block=d <= block,
        by_point=by_product and drift is None and (sweep.first or sweep.second),
    )
