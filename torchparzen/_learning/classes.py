"""A bandwidth for each class, borrowing from the pooled data what a class cannot tell."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.selection import apply_rule
from torchparzen._learning.fit import learning
from torchparzen._learning.screening import describe_columns
from torchparzen._learning.single import Request, learn_one


def _constant_columns(data: Data) -> Tensor:
    return (data.samples == data.samples[0]).all(0)


def _with_lengths(bandwidth: Bandwidth, columns: Tensor, lengths: Tensor) -> Bandwidth:
    """Replace the lengths of constant columns, which are correlated with no other."""
    if not bandwidth.is_matrix:
        return Bandwidth.unchecked(lengths.where(columns, bandwidth.factor))
    return Bandwidth.unchecked(lengths.diag().where(columns.diag(), bandwidth.factor), True)


def class_bandwidths(
    pooled: Setup, members: list[Data], name: str, structure: str
) -> list[Bandwidth]:
    """By learning, or by the rule of this name."""
    kernel, constant = pooled.kernel, _constant_columns(pooled.data)
    fallback = apply_rule(pooled.data, kernel, "scott", structure)
    with learning(True, 1, max((member.samples for member in members), key=len)) as advance:
        # Rounding is judged from all rows: one class may show a single value of a column.
        varying, steps = (~constant).nonzero()[:, 0].tolist(), [0.0] * len(constant)
        for k, column in zip(varying, describe_columns(pooled.data.select(varying)), strict=True):
            steps[k] = column.step
        request = Request(structure, False, True, advance, steps)

        def choose(member: Data) -> Bandwidth:
            data = member.copied(lambda rows: rows)
            if name != "learn":
                return apply_rule(data, kernel, name, structure)
            return learn_one(replace(pooled, data=data), None, None, request).bandwidth

        found = [None if _constant_columns(member).all() else choose(member) for member in members]

    if informed := [bandwidth.scale for bandwidth in found if bandwidth is not None]:
        # A class of one point is taken to be as wide as the others.
        ratio = torch.stack(informed).log().mean(0).exp() / fallback.scale
        typical = fallback.factor * (ratio[:, None] if fallback.is_matrix else ratio)
    else:
        typical = fallback.factor
    bandwidths = [
        bandwidth or Bandwidth.unchecked(typical, fallback.is_matrix) for bandwidth in found
    ]
    if structure == "scalar":
        return bandwidths
    # A column that is constant in a class gets a length that all such classes share.
    floor = fallback.scale.new_tensor(steps) / (2 * math.sqrt(kernel.variance(len(steps))))
    shared = floor.where(floor > 0, fallback.scale)
    return [
        _with_lengths(bandwidth, _constant_columns(member) if own else constant, shared)
        for bandwidth, member, own in zip(bandwidths, members, found, strict=True)
    ]
