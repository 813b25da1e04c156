"""Choose a sweep's kernel, what it is compiled for, and its splits."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from torchparzen._engine.backends import is_small_on_gpu
from torchparzen._engine.backends.cuda import tilings
from torchparzen._engine.backends.cuda.formulas import for_triton
from torchparzen._engine.backends.cuda.places import LEAST_SHARE, MOST_SPLITS
from torchparzen._engine.backends.cuda.records import Form
from torchparzen._engine.backends.cuda.tilings import Tiling
from torchparzen._engine.problem import lowest_shift
from torchparzen._engine.sweep import Sweep
from torchparzen._kernels import GAUSSIAN, support_edge

PRODUCT_FROM = 16  # features from which tensor cores beat differences
NARROW_FROM = 7  # and from which they do if the data are narrow enough for few pairs to be doubted
NARROW_PAIRS = 2**30  # from which that is worth finding out
BLOCKS = (16, 32, 64)  # features in one product
HELD_COLUMNS = (1, 4, 16, 32)  # each is compiled apart; the last leaves registers for 8 features
HELD_IN_PLACE = 4  # features from which it streams them: every thread holds all its own points
SPLIT_ELEMENTS = 2**25  # the most memory that partial sums may take
TRITON_TYPES: dict[torch.dtype, Any] = {torch.float32: tl.float32, torch.float64: tl.float64}


class Layout(NamedTuple):
    form: Form
    tiling: Tiling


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
    return sweep.kernel is GAUSSIAN and sweep.pairs.stretch is None and sweep.pairs.limits is None


def needs_products(sweep: Sweep) -> bool:
    wide = sweep.pairs.samples.shape[2] >= PRODUCT_FROM and sweep.pairs.limits is None
    return wide and not (sweep.kernel.box or is_small(sweep))


def may_use_products(sweep: Sweep) -> bool:
    """Whether the choice rests on how many bandwidths the samples span."""
    samples = sweep.pairs.samples
    return (
        NARROW_FROM <= samples.shape[2] < PRODUCT_FROM
        and math.prod(_sizes(sweep)[:3]) >= NARROW_PAIRS
        and samples.dtype == torch.float32
        and _is_plain_gaussian(sweep)
        and not (sweep.tree or sweep.columns)
    )


def _blocks(sweep: Sweep) -> tuple[int, int]:
    """The `block` and `blocks` of a `Form`."""
    d, size = sweep.pairs.samples.shape[2], sweep.pairs.samples.element_size()
    # Beyond one block, the sums of squares would not fit the registers.
    is_crowded = sweep.second and d > BLOCKS[-1]
    if is_crowded or d * size > tilings.resident_bytes(sweep.pairs.samples.device):
        return BLOCKS[-1] * 4 // size, 0
    block = next((block for block in BLOCKS if block >= d), BLOCKS[-1])
    return block, -(-d // block)


def _held_columns(sweep: Sweep, by_product: bool) -> int:
    sizes = HELD_COLUMNS[: 2 if by_product else 4 if sweep.pairs.samples.shape[2] <= 8 else 3]
    return sweep.columns and next((size for size in sizes if size >= sweep.columns), 0)


def layout_of(sweep: Sweep, by_product: bool) -> Layout:
    kernel, pairs, drift, small = sweep.kernel, sweep.pairs, sweep.drift, is_small(sweep)
    d, dtype = pairs.samples.shape[2], pairs.samples.dtype
    in_place = small and not (by_product or sweep.columns or drift or sweep.tree)
    holds = d < (HELD_IN_PLACE if in_place else PRODUCT_FROM) and not (by_product and not drift)
    holds = holds and pairs.limits is None
    held_features, held_columns = d * holds, _held_columns(sweep, by_product)
    block, blocks = _blocks(sweep) if by_product else (0, 0)
    if by_product:
        tiling = tilings.for_products(sweep, block, blocks)
    elif in_place:
        tiling = tilings.IN_PLACE
    else:
        tiling = tilings.for_differences(sweep, held_features, held_columns)
    plain = _is_plain_gaussian(sweep) and not small
    centred = plain and not by_product and dtype == torch.float32
    across = by_product or in_place
    pair_weights = pairs.pair_log_weights is not None or pairs.limits is not None
    weighted = pair_weights or pairs.log_weights is not None or pairs.penalties is not None
    may_settle = dtype == torch.float32 and not (across or pair_weights or kernel.compact)
    form = Form(
        formula=for_triton(kernel.formula),
        compact=kernel.compact,
        box=kernel.box,
        prescaled=centred or (plain and by_product),
        centred=centred,
        shifted=weighted or not kernel.compact,
        settles=may_settle and not (sweep.upstream or sweep.tree),
        replay=sweep.upstream is not None,
        owns_samples=sweep.owns_samples,
        drifting=drift is not None,
        rescaling=drift is not None and (drift.width is not None or drift.stretch is not None),
        first=sweep.first,
        second=sweep.second,
        carried=sweep.carried,
        dtype=TRITON_TYPES[dtype],
        edge=support_edge(dtype),
        lowest=lowest_shift(dtype),
        own=tiling.own,
        others=tiling.others,
        padding=tiling.others,
        axis=int(across),
        in_place=in_place,
        held_features=held_features,
        held_columns=held_columns,
        block=block,
        blocks=blocks,
        group=block * max(blocks, 1),
        careful=False,
        by_point=by_product and drift is None and (sweep.first or sweep.second),
        codes=sweep.code_count,
        unlike=sweep.unlike,
    )
    return Layout(form, tiling)


def careful_layout(quick: Layout) -> Layout:
    tiling = tilings.careful(quick.tiling, quick.form.by_point)
    return Layout(quick.form._replace(others=tiling.others, careful=True), tiling)


def count_splits(sweep: Sweep, tiling: Tiling, tiles: int, rows: int) -> int:
    """Among how many programs to share the other points, given so many tiles of own ones."""
    others, room = sweep.sides[1].shape[1], SPLIT_ELEMENTS // (tiles * tiling.own * rows)
    most = min(others // LEAST_SHARE.value, room, MOST_SPLITS.value)
    return max(1, min(tiling.programs // tiles, most))
