"""A sweep's tensors as the kernels take them. Each keeps the batch of what it is derived from."""

from typing import Any

import torch
from torch import Tensor

from torchparzen._engine.backends.cuda import halves, packing
from torchparzen._engine.backends.cuda.launching import Call, as_constants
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
from torchparzen._engine.folds import rings_needed
from torchparzen._engine.sweep import BITS_PER_NAT, Sweep


def as_operand(tensor: Tensor | None, axes: int = 0) -> Any:
    """A tensor with no more than `axes` axes has no batch."""
    if tensor is None:
        return None
    return Operand(tensor.contiguous(), BATCHED * (tensor.ndim > axes and tensor.shape[0] > 1))


def _whole(count: int, tile: int) -> int:
    return -(-count // tile) * tile


def _sides(sweep: Sweep, form: Form) -> tuple[Side, Side]:
    """The caller's tensors, of the own side and of the other."""
    pairs, upstream, drift = sweep.pairs, sweep.upstream, sweep.drift
    prunes = sweep.tree is not None and not sweep.owns_samples
    queries = Side(
        points=pairs.queries,
        motion=drift and drift.queries,
        columns=upstream and upstream.value_gain,
        groups=pairs.query_groups,
        shift=upstream and upstream.shift,
        total=upstream.total if upstream and prunes else None,
        gain=upstream and upstream.gain,
        centre=drift and drift.centre,
        gain_rate=drift and drift.gain,
    )
    samples = Side(
        points=pairs.samples,
        motion=drift and drift.samples,
        columns=pairs.values if form.carried or form.replay else None,
        groups=pairs.sample_groups,
        bias=pairs.log_weights,
        stretch=sweep.fused_stretch(pairs.stretch),
        bias_rate=drift and drift.log_weights,
        stretch_rate=drift and drift.stretch,
    )
    return sweep.own_first(queries, samples)


def _streamed_by_row(own: Side, form: Form) -> Side:
    """So that neighbouring threads read neighbouring addresses."""
    held = (form.held_features, form.held_features, form.held_columns)
    rows = [x if x is None or count else x.mT for x, count in zip(own, held, strict=False)]
    return Side(*rows, *own[len(held) :])


def _codes(sweep: Sweep, form: Form) -> tuple[Tensor | None, ...]:
    (own, other), penalties = sweep.codes, sweep.pairs.penalties
    if own is None or other is None or penalties is None:
        return None, None, None
    padded = torch.nn.functional.pad(other.mT, (0, -other.shape[1] % form.padding))
    return own.mT, padded, penalties * BITS_PER_NAT


def inputs_of(sweep: Sweep, form: Form, origin: Tensor | None) -> Inputs:
    pairs, drift = sweep.pairs, sweep.drift
    own, other = _sides(sweep, form)
    own = own if form.axis else _streamed_by_row(own, form)
    logs = pairs.log_weights if form.settles else None
    shared = (
        sweep.scale,
        origin,
        drift and drift.width,
        pairs.pair_log_weights,
        None if logs is None else logs.amax(1),
        pairs.limits,
        None if pairs.limits is None else rings_needed(pairs).int(),
        *_codes(sweep, form),
    )
    own, other = (Side._make(map(as_operand, side)) for side in (own, other))
    return Inputs(own, other, *map(as_operand, shared), sweep.live)  # type: ignore[call-arg]


def _batch_of(*operands: Any) -> int:
    return max([x.data.shape[0] for x in operands if x is not None], default=1)


def packing_others(sweep: Sweep, inputs: Inputs, form: Form) -> tuple[Inputs, list[Call]]:
    """The inputs with the other side packed, and the launch that packs it."""
    points = sweep.sides[1]
    _, size, d = points.shape
    padded, rows = _whole(size, form.padding), (d, d, form.held_columns or sweep.columns)
    fields = [
        x and as_operand(x.data.new_empty(len(x.data), rows[field] if field < 3 else 1, padded))
        for field, x in enumerate(inputs.other)
    ]
    if form.centred:
        batch = _batch_of(inputs.other.points, inputs.origin, inputs.scale)
        if batch > len(points):
            fields[0] = as_operand(points.new_empty(batch, d, padded))
    elif form.block and not form.drifting:
        fields[0] = None  # no offset is taken feature by feature
    packed = Side._make(fields)
    # Padding samples are left out by their weight, or in a product by their norm.
    if packed.bias is None and not (form.owns_samples or form.block):
        packed = packed._replace(bias=as_operand(points.new_empty(1, 1, padded)))
    arguments = {"inputs": inputs, "packed": packed, "size": size, "d": d}
    arguments |= {"columns": sweep.columns, "form": as_constants(form, packing.READS)}
    programs = _batch_of(*packed) * -(-padded // packing.RUN.value)
    calls = [Call(packing.pack, programs, arguments, {"num_warps": 4})] if any(packed) else []
    return inputs._replace(other=packed), calls


def _splitting(points: Operand, inputs: Inputs, form: Form, is_own: bool) -> tuple[Halves, Call]:
    _, size, d = points.data.shape
    padded = _whole(size, tile := form.own if is_own else form.padding)
    batch, single = _batch_of(points, inputs.origin, inputs.scale), points.data.itemsize == 4
    dtype = torch.float16 if single else torch.float64
    squares = form.by_point and form.second and not is_own
    shape = (batch, padded, _whole(d, form.group))
    parts = [
        points.data.new_empty(shape, dtype=dtype) if wanted else None
        for wanted in (True, single, squares, squares and single)
    ]
    copy, norms = points.data.new_empty(shape), points.data.new_empty(batch, padded)
    found = Halves._make(map(as_operand, [copy, *parts, norms]))
    arguments: dict[str, Any] = {"points": points, "halves": found, "origin": inputs.origin}
    arguments |= {"scale": inputs.scale, "live": inputs.live}
    arguments |= {"size": size, "d": d, "form": as_constants(form, halves.READS)}
    arguments |= {"TILE": tile, "OF_QUERIES": is_own != form.owns_samples}
    return found, Call(
        halves.split, batch * padded // halves.RUN.value, arguments, {"num_warps": 4}
    )


def splitting(inputs: Inputs, form: Form) -> tuple[Factors, list[Call]]:
    """Both sides as the factors of products, and the launches that make them."""
    own, first = _splitting(inputs.own.points, inputs, form, True)
    other, second = _splitting(inputs.other.points, inputs, form, False)
    return Factors(own, other), [first, second]


def boxes_of(sweep: Sweep, form: Form) -> Boxes | None:
    tree = sweep.tree
    if tree is None or not form.held_features:  # in high dimension no box can be skipped
        return None
    columns = (tree.low, tree.high, tree.peak, sweep.fused_stretch(tree.stretch), tree.safe_home)
    return Boxes._make([*(x.contiguous() for x in columns), float(tree.tolerance)])
