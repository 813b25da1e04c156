"""What a tile's pairs pay for codes that differ, and the sums of the terms of such pairs."""

from typing import Any

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.places import point_indices, start_of
from torchparzen._engine.backends.cuda.records import Form, Inputs, Operand, Place, Span


@triton.jit
def _row(codes: Operand, span: Span, size: tl.tensor, k: tl.constexpr, form: Form) -> tl.tensor:
    return start_of(codes, span, size * form.codes) + size * k


@triton.jit
def _differ(span: Span, inputs: Inputs, at: Place, k: tl.constexpr, form: Form) -> tl.tensor:
    own = _row(inputs.own_codes, span, at.own.size.to(tl.int64), k, form) + point_indices(at.own)
    other = _row(inputs.other_codes, span, span.padded, k, form) + span.start + span.lanes
    ours, theirs = tl.load(own), tl.load(other)
    return (ours < theirs) | (ours > theirs)  # unlike !=, false for NaN


@triton.jit
def charged(bias: tl.tensor, span: Span, inputs: Inputs, at: Place, form: Form) -> tl.tensor:
    for k in tl.static_range(form.codes):
        penalty = tl.load(start_of(inputs.penalties, span, form.codes) + k)
        bias = tl.where(_differ(span, inputs, at, k, form), bias - penalty, bias)
    return bias


@triton.jit
def add_unlike(
    sums: tl.tuple,
    decay: tl.tensor,
    terms: tl.tensor,
    span: Span,
    inputs: Inputs,
    at: Place,
    form: Form,
) -> Any:
    added: tl.tuple = ()
    for k in tl.static_range(form.codes):
        part = tl.where(_differ(span, inputs, at, k, form), terms, 0.0)
        added = added + (tl.fma(sums[k], decay, tl.sum(part, form.axis, keep_dims=True)),)
    return added
