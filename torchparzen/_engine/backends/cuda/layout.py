"""Choose a sweep's kernel, its tiles and its splits."""

from typing import NamedTuple

import torch

from torchparzen._engine.backends.cuda.formulas import for_triton
from torchparzen._engine.backends.cuda.launching import is_nvidia
from torchparzen._engine.backends.cuda.records import Form
from torchparzen._engine.problem import lowest_shift
from torchparzen._engine.sweep import Sweep
from torchparzen._kernels import GAUSSIAN, support_edge

PRODUCT_FROM = 16  # features from which tensor cores beat differences
HELD_COLUMNS = (1, 4, 16, 32)  # each is compiled apart; the last leaves registers for 8 features
SMALL_WORK = 2**26  # pairs times features
SMALL_SIDE = 2**16  # points times features, all of which one program goes through
HELD_IN_PLACE = 4  # features from which it streams them: every thread holds all its own points
SPLIT_ELEMENTS = 2**25  # the most memory that partial sums may take


class Tiling(NamedTuple):
    own: int
    others: int
    warps: int
    programs: int  # enough to keep the largest cards busy


# These three decide how log terms are rounded, so they read only what a replay shares with its
# forward sweep.
def is_small(sweep: Sweep) -> bool:
    """Whether preparing its points would take longer than summing them as they are."""
    pairs = sweep.pairs
    (_, m, d), n = pairs.queries.shape, pairs.samples.shape[1]
    problems = max(pairs.queries.shape[0], pairs.samples.shape[0], pairs.width.shape[0])
    return problems * m * n * d <= SMALL_WORK and max(m, n) * max(d, 16) <= SMALL_SIDE


def uses_products(sweep: Sweep) -> bool:
    samples = sweep.pairs.samples
    wide = samples.shape[2] >= PRODUCT_FROM
    return wide and samples.dtype == torch.float32 and not (sweep.kernel.box or is_small(sweep))


def is_prescaled(sweep: Sweep) -> bool:
    samples = sweep.pairs.samples
    plain = sweep.kernel is GAUSSIAN and sweep.pairs.stretch is None and not is_small(sweep)
    return plain and samples.dtype == torch.float32 and samples.shape[2] < PRODUCT_FROM


def reads_in_place(sweep: Sweep) -> bool:
    """Whether the kernel reads the caller's tensors, with no split, rather than padded copies."""
    extras = (sweep.pairs.values, sweep.drift, sweep.tree)
    return all(extra is None for extra in extras) and is_small(sweep)


def _held_columns(sweep: Sweep) -> int:
    if sweep.columns == 0 or uses_products(sweep):
        return 0
    sizes = HELD_COLUMNS if sweep.pairs.samples.shape[2] <= 8 else HELD_COLUMNS[:-1]
    return next((size for size in sizes if size >= sweep.columns), 0)


def tiling_of(sweep: Sweep) -> Tiling:
    moments, samples = sweep.first or sweep.second, sweep.pairs.samples
    every_pair = sweep.pairs.pair_log_weights is not None or sweep.terms
    if reads_in_place(sweep):  # few own points, and a thread for each other one
        return Tiling(8, 128, 4, 0)
    if uses_products(sweep):
        crowded = moments or every_pair or sweep.columns or sweep.drift
        return Tiling(64, 16, 4, 1024) if crowded else Tiling(128, 64, 8, 1024)
    # A thread holds own / (32 warps) points; the more registers each needs, the fewer.
    held = samples.shape[2] * (2 if sweep.drift else 1) + _held_columns(sweep)
    load = held * samples.element_size() // 4
    if not every_pair:
        if load <= 4 and not moments:
            return Tiling(128, 16, 1, 8192)
        if load <= 4 or (load <= 8 and not moments):
            return Tiling(128, 16 if not moments else 8, 2, 8192)
    return Tiling(128, 4 if moments and samples.shape[2] < PRODUCT_FROM else 8, 4, 4096)


def count_splits(sweep: Sweep, tiling: Tiling, tiles: int) -> int:
    """Among how many programs to share the other points, given so many tiles of own ones."""
    _, others, d = sweep.sides[1].shape
    rows = 2 + d * (sweep.first + sweep.second) + sweep.columns * sweep.carried
    most = min(others // 256, SPLIT_ELEMENTS // (tiles * tiling.own * rows))
    return max(1, min(tiling.programs // tiles, most))


def form_of(sweep: Sweep, tiling: Tiling) -> Form:
    kernel, pairs, drift = sweep.kernel, sweep.pairs, sweep.drift
    d, dtype = pairs.samples.shape[2], pairs.samples.dtype
    weighted = pairs.log_weights is not None or pairs.pair_log_weights is not None
    return Form(
        formula=for_triton(kernel.formula),
        compact=kernel.compact,
        box=kernel.box,
        prescaled=is_prescaled(sweep),
        shifted=weighted or not kernel.compact,
        replay=sweep.upstream is not None,
        owns_samples=sweep.owns_samples,
        drifting=drift is not None,
        rescaling=drift is not None and (drift.width is not None or drift.stretch is not None),
        edge=support_edge(dtype),
        lowest=lowest_shift(dtype),
        own=tiling.own,
        others=tiling.others,
        axis=1 if uses_products(sweep) or reads_in_place(sweep) else 0,
        in_place=reads_in_place(sweep),
        held_features=d if d < (HELD_IN_PLACE if reads_in_place(sweep) else PRODUCT_FROM) else 0,
        held_columns=_held_columns(sweep),
        precision="tf32x3" if is_nvidia() else "ieee",
    )
