"""From a tile's squared distances to its terms and their sums, however they were measured."""

from typing import Any

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.codes import add_unlike
from torchparzen._engine.backends.cuda.offsets import log_rates
from torchparzen._engine.backends.cuda.places import pair_offsets
from torchparzen._engine.backends.cuda.records import (
    Form,
    Inputs,
    Outputs,
    Place,
    Pulls,
    Resident,
    Running,
    Tile,
)
from torchparzen._engine.backends.cuda.sums import add_compensated
from torchparzen._engine.backends.cuda.tiles import BITS, INF
from torchparzen._engine.backends.cuda.values import carry, pair_gains


@triton.jit
def without_own_group(t: tl.tensor, tile: Tile, inputs: Inputs) -> tl.tensor:
    if inputs.own.groups is not None:
        t = tl.where(tile.own.groups == tile.other.groups, INF, t)
    return t


@triton.jit
def log_terms(t: tl.tensor, bias: tl.tensor, d: tl.tensor, form: Form) -> tl.tensor:
    """The part of each pair's term that is kept as a logarithm, in bits.

    A replay reuses the forward sweep's shift, so it must round these in exactly the same way.
    """
    # tl.full, because a bare Python number would be rounded to float32 here.
    if form.prescaled:
        logs = t * -1.0  # the bias is in t already
    elif form.compact:
        logs = tl.where(t < tl.full((), form.edge, t.dtype), bias, -INF)
    else:
        value, _ = form.formula(t, d)
        logs = tl.fma(value, tl.full((), BITS, t.dtype), bias)
    return logs


@triton.jit
def weigh(t: tl.tensor, logs: tl.tensor, shift: tl.tensor, d: tl.tensor, form: Form) -> Any:
    """Each pair's p, and its c but for the stretch."""
    if form.shifted:
        weight = tl.exp2(logs - shift)
    else:
        weight = tl.where(logs > -INF, 1.0, 0.0).to(t.dtype)
    if form.compact:
        value, slope = form.formula(tl.minimum(t, 1.0), d)
        terms = weight * value
    else:
        _, slope = form.formula(t, d)
        terms = weight
    return terms, weight * slope


@triton.jit
def _store_terms(terms: tl.tensor, tile: Tile, output: tl.tensor, at: Place, form: Form) -> None:
    offsets, real = pair_offsets(at.own, tile.span, form)
    tl.store(output + at.own.problem * at.own.size * tile.span.size + offsets, terms, mask=real)


@triton.jit
def add_terms(
    sums: Running,
    t: tl.tensor,
    tile: Tile,
    kept: Resident,
    inputs: Inputs,
    out: Outputs,
    at: Place,
    form: Form,
    SETTLED: tl.constexpr,
) -> Any:
    """Add a tile to every sum but the moments, and return the sums and the `Pulls` for those."""
    logs = log_terms(t, tile.bias, at.d, form)
    shift, decay, carried = sums.shift, tl.full((), 1.0, t.dtype), sums.carried
    if form.shifted and not (form.replay or SETTLED):
        shift = tl.maximum(shift, tl.max(logs, form.axis, keep_dims=True))
        if form.settles:
            shift = tl.where(shift > kept.faint, 0.0, shift)
        decay = tl.exp2(sums.shift - shift)
    terms, pull = weigh(
        t, logs, 0.0 if SETTLED else tile.query.shift if form.replay else shift, at.d, form
    )
    if form.carried:
        carried = carry(carried, decay, terms, tile, inputs, out, at, form)

    still = pull * tile.query.gain * tile.sample.stretch
    if form.replay:
        gains = pair_gains(terms, tile, inputs, at, form)
        if form.drifting:
            rates = log_rates(t, tile, inputs, at, form) - tile.query.centre
            # A far pair's rate may have overflowed.
            gains = tl.where(terms > 0.0, gains * rates + tile.query.gain_rate, 0.0)
        terms, pull = terms * gains, pull * gains
    if out.terms is not None:
        _store_terms(terms, tile, out.terms, at, form)

    unlike = sums.unlike
    if form.unlike:
        unlike = add_unlike(unlike, decay, terms, tile.span, inputs, at, form)

    part = tl.sum(terms, form.axis, keep_dims=True)
    total, lost = add_compensated(sums.total, sums.lost, decay, part)
    sums = Running(shift, total, lost, sums.first, sums.second, carried, unlike)
    return sums, Pulls(decay, pull * tile.sample.stretch, still)
