"""Select the k least of a row of keys in memory, for any k.

A key is the bits of a distance as an integer, so keys order as their distances do.
"""

from typing import Any

import triton
import triton.language as tl


@triton.jit
def as_key(t: tl.tensor, keys: tl.tensor) -> tl.tensor:
    # An overflow may have left a NaN, whose sign is arbitrary.
    return tl.abs(t).to(keys.dtype.element_ty, bitcast=True)


@triton.jit
def _find_cut(keys: tl.tensor, count: tl.tensor, k: tl.tensor, BLOCK: tl.constexpr) -> Any:
    """By bisection, a value that none of the k least exceeds, and how many of them may equal it.

    Every key under that value is among the k least.
    """
    dtype: tl.constexpr = keys.dtype.element_ty
    largest: tl.constexpr = 2 ** (dtype.primitive_bitwidth - 1) - 1
    low, high, spare = tl.full((), 0, dtype), tl.full((), largest, dtype), k.to(tl.int64)
    while low < high:
        middle = low + ((high - low) >> 1)
        counts = tl.zeros((BLOCK,), tl.int32)
        for start in range(0, count, BLOCK):
            lanes = tl.arange(0, BLOCK)
            key = tl.load(keys + start + lanes, mask=lanes < count - start, other=largest)
            counts += (key <= middle).to(tl.int32)
        within = tl.sum(counts)
        low = tl.where(within < k, middle + 1, tl.where(within == k, middle, low))
        high = tl.where(within < k, high, middle)
        spare = tl.where(within < k, k - within, spare)
    return high, spare


@triton.jit
def list_least(
    keys: tl.tensor, count: tl.tensor, k: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Store the places of the k least keys, ascending. Of equal keys the first are taken."""
    cut, spare = _find_cut(keys, count, k, BLOCK)
    for start in range(0, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        key = tl.load(keys + places, mask=places < count, other=-1)
        tied = (key == cut).to(tl.int32)
        taken = (places < count) & ((key < cut) | (key == cut) & (tl.cumsum(tied) <= spare))
        tl.store(out + tl.cumsum(taken.to(tl.int32)) - 1, places, mask=taken)
        out += tl.sum(taken.to(tl.int32))
        spare -= tl.sum(tied)


@triton.jit
def place_of_kth(keys: tl.tensor, count: tl.tensor, k: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The first place that holds the k-th least key."""
    cut, _ = _find_cut(keys, count, k, BLOCK)
    best, place = tl.full((), -1, cut.dtype), tl.full((), 0, tl.int64)
    for start in range(0, count, BLOCK):
        lanes = tl.arange(0, BLOCK)
        key = tl.load(keys + start + lanes, mask=lanes < count - start, other=-1)
        top = tl.max(tl.where(key <= cut, key, -1))
        place = tl.where(top > best, start + tl.min(tl.where(key == top, lanes, BLOCK)), place)
        best = tl.maximum(best, top)
    return place
