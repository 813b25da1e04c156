"""The sizes of tiles, as they were timed on an H100, and smaller ones for lesser cards."""

from functools import cache
from typing import NamedTuple

import torch

from torchparzen._engine.sweep import Sweep
from torchparzen._kernels import GAUSSIAN

ROOMY_BYTES = 200 * 1024  # of shared memory, on cards whose tensor cores read factors from there


class Tiling(NamedTuple):
    own: int
    others: int
    warps: int
    stages: int = 1  # tiles of other points that are in shared memory at once
    # Of a thread. Under 129 or 169, more programs run at once. The assembler's own limit is lower
    # than the last, and spills a few to save a few.
    registers: int = 255

    @property
    def programs(self) -> int:
        """Enough to keep the largest cards busy."""
        return 16384 if self.warps <= 2 else 8192


IN_PLACE = Tiling(8, 128, 4)  # few own points, and a thread for each other one


@cache
def shared_bytes(device: torch.device) -> int:
    """The shared memory that one program may have."""
    if device.type != "cuda":  # the interpreter
        return 2**20
    card = torch.cuda.get_device_properties(device)
    return getattr(card, "shared_memory_per_block_optin", card.shared_memory_per_block)


def resident_bytes(device: torch.device) -> int:
    """Of an own point's features, up to which they stay beside the tensor cores."""
    return 512 if shared_bytes(device) >= ROOMY_BYTES else 256


def _has_extras(sweep: Sweep) -> bool:
    pairs = sweep.pairs
    by_point = (pairs.stretch, pairs.query_groups, pairs.query_codes)
    return any(x is not None for x in by_point) or sweep.columns > 0


def for_differences(sweep: Sweep, held_features: int, held_columns: int) -> Tiling:
    """A thread holds own / (32 warps) points; the more registers each needs, the fewer."""
    moments, samples = sweep.first + sweep.second, sweep.pairs.samples
    held = samples.shape[2] * (2 if sweep.drift else 1) + held_columns
    held += sweep.code_count * (1 + sweep.unlike)
    load = held * samples.element_size() // 4
    if sweep.pairs.limits is not None:
        return Tiling(128, 4, 4)
    if sweep.pairs.pair_log_weights is not None or sweep.terms or not held_features:
        return Tiling(128, 4 if moments and held_features else 8, 4)
    is_plain = not (_has_extras(sweep) or sweep.tree or sweep.drift)
    if samples.dtype == torch.float64 and load <= 8:
        return Tiling(128, 8, 4)
    if not moments:
        if is_plain and not sweep.upstream and samples.dtype == torch.float32:
            registers = 128 if load <= 3 or 6 <= load <= 8 else 255
            return Tiling(128, 16 if load <= 5 else 8, 1, 1, registers)
        return Tiling(128, 16, 1 if load <= 4 else 2) if load <= 8 else Tiling(128, 8, 4)
    if load <= 4:
        return Tiling(128, 16, 2, 1, 168) if moments == 1 and is_plain else Tiling(128, 8, 2)
    is_light = load <= 8 and moments == 1 and not (sweep.columns or sweep.drift or sweep.tree)
    return Tiling(128, 8, 2) if is_light else Tiling(128, 4, 4)


def _roomy_tiling(sweep: Sweep, block: int, blocks: int) -> Tiling:
    is_plain = not _has_extras(sweep) and sweep.kernel is GAUSSIAN
    if sweep.code_count:
        return Tiling(64, 32, 4, 2)
    if not (sweep.first or sweep.second):
        if not is_plain or sweep.upstream or sweep.pairs.log_weights is not None:
            return Tiling(64, 64, 4, 3, 168) if blocks == 1 else Tiling(128, 64, 8, 3)
        if blocks == 1:
            return Tiling(64, 128, 4, 3, 128) if block <= 32 else Tiling(128, 128, 8, 2, 128)
        return Tiling(128, 128, 8, 2 if blocks else 3)
    if not blocks:
        return Tiling(128, 32 if sweep.second else 128 if is_plain else 64, 8, 3)
    if blocks == 1 and is_plain and not sweep.second:
        return Tiling(64, 128, 4, 3, 168) if block == 16 else Tiling(64, 64, 4, 2, 168)
    is_crowded = sweep.second and sweep.pairs.stretch is not None
    return Tiling(64, 32 if is_crowded else 64, 4, 2)


def for_products(sweep: Sweep, block: int, blocks: int) -> Tiling:
    """`blocks` of the own points' features are resident, or none."""
    pairs, samples = sweep.pairs, sweep.pairs.samples
    crowded = pairs.pair_log_weights is not None or sweep.terms or sweep.columns or sweep.drift
    room, moments = shared_bytes(samples.device), sweep.first or sweep.second
    if room >= ROOMY_BYTES:
        is_narrow = crowded or samples.dtype == torch.float64
        return Tiling(64, 16, 4, 2) if is_narrow else _roomy_tiling(sweep, block, blocks)
    # Here factors pass through registers, of which more warps have more.
    warps = 8 if crowded or sweep.second or blocks != 1 else 4
    if crowded or samples.dtype == torch.float64:
        return Tiling(64, 16, warps)
    return Tiling(64, 32 if moments else 64, warps, 2 if room >= 96 * 1024 else 1)


def careful(quick: Tiling, moments: bool) -> Tiling:
    """Fewer other points in a tile, which leaves registers for doubtful pairs."""
    others = max(16, min(quick.others // 2, 32)) if moments else min(quick.others, 64)
    return Tiling(quick.own, others, quick.warps, min(quick.stages, 2))
