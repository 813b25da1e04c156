"""Lay a sweep's tensors out for the kernels. Each keeps the batch of what it is derived from."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchparzen._engine.backends import product_form
from torchparzen._engine.backends.cuda.layout import uses_products
from torchparzen._engine.backends.cuda.offsets import PRESCALE
from torchparzen._engine.backends.cuda.products import PRODUCT_BLOCK
from torchparzen._engine.backends.cuda.records import (
    BATCHED,
    Boxes,
    Factors,
    Form,
    Halves,
    Inputs,
    Operand,
    Side,
)
from torchparzen._engine.sweep import BITS_PER_NAT, Sweep


def _operand(tensor: Tensor | None) -> Any:
    return None if tensor is None else Operand(tensor.contiguous(), BATCHED * (len(tensor) > 1))


def _fresh(tensor: Tensor) -> Tensor:
    """A copy, which is aligned: another alignment would compile another kernel."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _pad(tensor: Tensor, multiple: int, value: float | None = None) -> Tensor:
    """Pad axis 1 to a multiple, with `value` or else with copies of the last point."""
    shape = (len(tensor), -tensor.shape[1] % multiple, *tensor.shape[2:])
    padding = tensor[:, -1:].expand(shape) if value is None else tensor.new_full(shape, value)
    return torch.cat([tensor, padding], 1)


def _by_point(tensor: Tensor | None, tile: int, value: float | None = None) -> Any:
    """A field of a `Side`, from a tensor (batch, points) or (batch, points, rows)."""
    if tensor is None:
        return None
    padded = _pad(tensor, tile, value)
    return _operand(padded if tensor.ndim == 2 else padded.unfold(1, tile, tile))


def _columns(values: Tensor | None, tile: int, form: Form) -> Any:
    if values is not None and form.held_columns > values.shape[2]:
        values = functional.pad(values, (0, form.held_columns - values.shape[2]))
    return _by_point(values, tile, 0.0)


def _motion(motion: Tensor | None, tile: int, form: Form) -> Any:
    return _by_point(motion * PRESCALE if motion is not None and form.prescaled else motion, tile)


def _samples(sweep: Sweep, points: Tensor | None, form: Form) -> Side:
    pairs, drift = sweep.pairs, sweep.drift
    tile = form.own if sweep.owns_samples else form.others
    if pairs.log_weights is None:
        bias = pairs.samples.new_zeros(1, pairs.samples.shape[1])
    else:
        bias = pairs.log_weights * BITS_PER_NAT
    return Side(
        points=_by_point(points, tile),
        motion=drift and _motion(drift.samples, tile, form),
        columns=_columns(pairs.values, tile, form) if sweep.carried or form.replay else None,
        groups=_by_point(pairs.sample_groups, tile),
        bias=_by_point(bias, tile, -math.inf),
        stretch=_by_point(sweep.fused_stretch(pairs.stretch), tile),
        bias_rate=drift and _by_point(drift.log_weights, tile),
        stretch_rate=drift and _by_point(drift.stretch, tile),
    )


def _queries(sweep: Sweep, points: Tensor | None, form: Form) -> Side:
    upstream, drift = sweep.upstream, sweep.drift
    tile = form.others if sweep.owns_samples else form.own
    prunes = sweep.tree is not None and not sweep.owns_samples
    return Side(
        points=_by_point(points, tile),
        motion=drift and _motion(drift.queries, tile, form),
        columns=upstream and _columns(upstream.value_gain, tile, form),
        groups=_by_point(sweep.pairs.query_groups, tile),
        shift=upstream and _by_point(upstream.shift, tile),
        total=upstream and _by_point(upstream.total if prunes else None, tile),
        gain=upstream and _by_point(upstream.gain, tile, 0.0),
        centre=drift and _by_point(drift.centre, tile),
        gain_rate=drift and _by_point(drift.gain, tile, 0.0),
    )


def _prescale(sweep: Sweep, points: list[Tensor]) -> list[Tensor]:
    origin = product_form.centre(sweep.pairs).double()
    unit = PRESCALE / sweep.pairs.width[:, None].double()
    # Through float64, so that each coordinate is rounded once; a huge one stays finite.
    return [((x - origin) * unit).clamp_(-1e37, 1e37).float() for x in points]


def _in_place(**fields: Tensor | None) -> Side:
    return Side(**{name: _operand(x) for name, x in fields.items()})


def _inputs_in_place(sweep: Sweep) -> Inputs:
    pairs, upstream = sweep.pairs, sweep.upstream
    shift, gain = (None, None) if upstream is None else (upstream.shift, upstream.gain)
    queries = _in_place(points=pairs.queries, groups=pairs.query_groups, shift=shift, gain=gain)
    samples = _in_place(
        points=pairs.samples,
        groups=pairs.sample_groups,
        bias=None if pairs.log_weights is None else pairs.log_weights * BITS_PER_NAT,
        stretch=sweep.fused_stretch(pairs.stretch),
    )
    own, other = sweep.own_first(queries, samples)
    return Inputs(own, other, _operand(sweep.scale), None, _operand(pairs.pair_log_weights))


def inputs_and_boxes(sweep: Sweep, form: Form) -> tuple[Inputs, Boxes | None]:
    if form.in_place:
        return _inputs_in_place(sweep), None
    pairs, drift = sweep.pairs, sweep.drift
    tree = sweep.tree if form.held_features else None  # in high dimension no box can be skipped
    points: list[Any] = [pairs.queries, pairs.samples, *((tree.low, tree.high) if tree else ())]
    scale = None
    if form.prescaled:
        points = _prescale(sweep, points)
    elif uses_products(sweep) and drift is None:
        points = [None, None]  # no offset is taken feature by feature
    else:
        scale = sweep.scale
    queries, samples, *corners = points
    own, other = sweep.own_first(_queries(sweep, queries, form), _samples(sweep, samples, form))
    width_rate = None if drift is None or drift.width is None else _fresh(drift.width)
    inputs = Inputs(own, other, *map(_operand, (scale, width_rate, pairs.pair_log_weights)))
    if tree is None:
        return inputs, None
    low, high, home = (x.contiguous() for x in (*corners, tree.home))
    stretch = _fresh(sweep.fused_stretch(tree.stretch))
    return inputs, Boxes(low, high, _fresh(tree.peak), stretch, home, float(tree.tolerance))


def split_halves(points: Tensor) -> tuple[Tensor, Tensor]:
    high = points.half()
    return high, (points - high).half()


def _whole_blocks(tensor: Tensor) -> Tensor:
    return functional.pad(tensor, (0, -tensor.shape[-1] % PRODUCT_BLOCK))


def _halves(points: Tensor, standard: Tensor, tile: int) -> Halves:
    points, standard = (_pad(_whole_blocks(x), tile) for x in (points, standard))
    high, low = split_halves(standard)
    # A NaN norm makes every pair of a point that overflows float16 doubtful.
    norms = standard.square().sum(-1).masked_fill_(high.isinf().any(-1), math.nan)
    return Halves(*map(_operand, (points, high, low, norms)))


def factors(sweep: Sweep, form: Form) -> Factors:
    standard = sweep.own_first(*product_form.standardise(sweep.pairs))
    own, other = map(_halves, sweep.sides, standard, (form.own, form.others))
    return Factors(own, other, _operand(_whole_blocks(sweep.scale)))
