"""A bandwidth for each class, borrowing from the pooled data what a class cannot tell."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.selection import NOISE, apply_rule
from torchparzen._learning.posterior import Labelled
from torchparzen._learning.request import Request
from torchparzen._learning.screening import describe_columns
from torchparzen._learning.single import learn_one


def _constant_columns(data: Data) -> Tensor:
    """A mask of the constant numbers. Even a single category tells how to smooth."""
    low, high = data.samples.aminmax(dim=0)
    constant = high - low <= 8 * NOISE[high.dtype] * high.abs()
    constant[data.categorical] = False
    return constant


def _with_lengths(bandwidth: Bandwidth, columns: Tensor, lengths: Tensor) -> Bandwidth:
    """Replace the lengths of constant columns, which are correlated with no other."""
    if bandwidth.is_matrix:
        columns, lengths = columns.diag(), lengths.diag()
    factor = lengths.where(columns, bandwidth.factor)
    return Bandwidth.unchecked(factor, bandwidth.is_matrix, bandwidth.per_sample)


def bandwidth_of_each(
    pooled: Setup, classes: list[Labelled], grouped: bool, name: str, request: Request
) -> list[Bandwidth]:
    """A separate bandwidth for each class. The `name` is "learn" or a rule's."""
    kernel, constant = pooled.kernel, _constant_columns(pooled.data)
    structure = "diagonal" if request.structure == "auto" else request.structure
    structure = "scalar" if pooled.data.spherical else structure
    fallback = apply_rule(pooled.data, kernel, "scott", structure)
    # Rounding is judged from all rows: one class may show a single value of a column.
    varying, steps = [k for k in pooled.data.continuous if not constant[k]], [0.0] * len(constant)
    for k, column in zip(varying, describe_columns(pooled.data.select(varying)), strict=True):
        steps[k] = column.step
    request = replace(request, least_steps=steps)

    def choose(data: Data, groups: Tensor) -> Bandwidth | None:
        # Without numbers that vary, a class has no scale of its own for them.
        is_flat = bool(varying) and _constant_columns(data)[data.continuous].all()
        if is_flat or data.count < 2:
            return None
        if name != "learn":
            return apply_rule(data, kernel, name, structure)
        labels = groups if grouped and (groups != groups[0]).any() else None
        return learn_one(replace(pooled, data=data), None, labels, request).bandwidth

    members = [rows.as_data(pooled.data) for rows in classes]
    found = [choose(data, rows.groups) for data, rows in zip(members, classes, strict=True)]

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
    floor = fallback.scale.new_tensor(steps) / (
        2 * math.sqrt(kernel.variance(len(pooled.data.continuous) or 1))
    )
    shared = floor.where(floor > 0, fallback.scale)
    return [
        _with_lengths(bandwidth, _constant_columns(member) if own else constant, shared)
        for bandwidth, member, own in zip(bandwidths, members, found, strict=True)
    ]
