"""Decide which rows and columns a fit uses, and find how the columns were rounded."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchparzen._estimate.categories import are_known
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.groups import group_weights
from torchparzen._estimate.rounding import Column, describe_column, without_noise
from torchparzen._estimate.selection import measure_spread
from torchparzen._estimate.shards import Shards
from torchparzen._learning.copies import MOSTLY_COPIES, Copies, are_true_copies, fingerprints
from torchparzen._tensors import widest_float

FEW_CELLS = 20  # of a table of categories, whose counts may share a divisor by chance or by design


class Rows(NamedTuple):
    """The samples followed by the held-out rows."""

    points: Data  # with no weights
    log_weights: Tensor | None  # relative, so that they hold for any choice of the rows
    is_held_out: Tensor
    places: Tensor  # each row's place before any was set aside
    labels: Tensor | None

    def where(self, keep: Tensor) -> Rows:
        points = replace(self.points, samples=self.points.samples[keep])
        rest: list[Any] = [None if field is None else field[keep] for field in self[1:]]
        return Rows(points, *rest)

    def total(self, flags: Tensor) -> int:
        return int(self.points.shards.total(flags.sum()))

    def weighted(self) -> Data:
        return self.points.with_rows(self.points.samples, self.log_weights)

    def bare(self, columns: list[int]) -> Data:
        """Some columns, with no weights and no domain."""
        data = self.weighted().select(columns)
        return replace(data, samples=data.unwrapped(), weights=None, domain=None)


class Screened(NamedTuple):
    rows: Rows
    varying: list[int]  # the continuous columns that there is something to learn from
    columns: list[Column] | None  # what they are like; None for the plain likelihood

    @property
    def used(self) -> list[int]:
        """The columns of the fit, in its order."""
        return self.varying + self.rows.points.categorical


def listed(columns: list[int]) -> str:
    return f"columns {columns}" if len(columns) <= 10 else f"{len(columns)} columns"


def varying_columns(data: Data) -> list[int]:
    greatest, minus_least = data.shards.largest(torch.stack([data.samples.T, -data.samples.T]))
    return (greatest > -minus_least).nonzero()[:, 0].tolist()


def _denoised(data: Data) -> Data:
    coded = data.categorical
    columns = [
        values if k in coded else without_noise(values, data.shards)
        for k, values in enumerate(data.samples.T.contiguous())
    ]
    return replace(data, samples=torch.stack(columns, 1))


def describe_columns(data: Data) -> list[Column]:
    """Each column's spread and rounding. All must be continuous, and vary."""
    return _described(_denoised(data)) if data.continuous else []


def _described(data: Data) -> list[Column]:
    if not data.continuous:
        return []
    deviations = measure_spread(data, correlated=False).deviation.tolist()
    columns = zip(data.samples.T.contiguous(), deviations, strict=True)
    return [describe_column(values, deviation, data.shards) for values, deviation in columns]


def _pool(data: Data, held_out: Tensor | None, labels: Tensor | None) -> Rows:
    n, logs, samples = len(data.samples), data.log_weights, data.samples
    if logs is not None:
        logs = logs - data.shards.largest(logs)  # a held-out row weighs as the heaviest sample
    if held_out is not None:
        logs = None if logs is None else torch.cat([logs, held_out.new_zeros(len(held_out))])
        samples = torch.cat([samples, held_out])
    places = torch.arange(len(samples), device=samples.device)
    points = replace(data, samples=samples, weights=None)
    rows = Rows(points, logs, places >= n, places, labels)
    return rows if logs is None else rows.where(logs > -math.inf)


def _with_shared_weights(rows: Rows) -> Rows:
    """Give equal samples their mean weight, so that it does not matter which is kept."""
    data, logs = rows.points, rows.log_weights
    if logs is None:
        return rows
    keys, counted = (
        fingerprints(data.samples),
        (~rows.is_held_out).to(widest_float(logs.device)),
    )
    weights = logs.to(counted).exp() * counted
    sums = torch.zeros_like(weights).repeat(2, 1)
    for shard, values in zip(
        data.shards.each(keys), data.shards.each(torch.stack([weights, counted], 1)), strict=True
    ):
        sums += group_weights(keys, values.T, shard.expand(2, -1))
    mean = (sums[0].maximum(weights) / sums[1]).log().to(logs)
    return rows._replace(log_weights=mean.where((sums[1] > 1) & (counted > 0), logs))


def _copies_in(rows: Rows, columns: list[int]) -> Copies:
    return Copies.of(rows.points.samples[:, columns], rows.is_held_out, rows.points.shards)


def _are_cells(rows: Rows, copies: Copies) -> bool:
    """Whether equal rows are the cells of a table, in which unseen rows will fall too.

    They are if they recur often, and the categories nearly decide the numbers.
    """
    data = rows.points
    if (
        not data.categorical
        or (redundant := copies.redundant(data.shards)) < MOSTLY_COPIES * data.count
    ):
        return False
    combinations = data.count - _copies_in(rows, data.categorical).redundant(data.shards)
    return data.count - redundant <= 2 * combinations


def _merge_copies(rows: Rows, varying: list[int], template: Setup) -> tuple[Rows, list[Column]]:
    shards = rows.points.shards
    copies = Copies.of(rows.points.samples, rows.is_held_out, shards)
    is_table = not varying or _are_cells(rows, copies)
    is_small_table = is_table and rows.total(copies.earlier == 0) <= FEW_CELLS
    if not is_small_table and (repetitions := copies.repetitions(shards)) > 1:
        keep = copies.earlier % repetitions == 0
        rows = _with_shared_weights(rows).where(keep)
        copies = Copies._make(x[keep] // repetitions for x in copies)
    columns = _described(rows.bare(varying))
    numbers = replace(template, data=rows.bare(varying))
    if varying and not _are_cells(rows, copies) and are_true_copies(numbers, columns, copies):
        rows = _with_shared_weights(rows).where(copies.earlier == 0)
        columns = _described(rows.bare(varying))
    return rows, columns


def _groups_of_copies(
    rows: Rows, varying: list[int], columns: list[Column], template: Setup
) -> Tensor | None:
    """Labels that join the rows whose numbers are copies, though their categories differ."""
    data = rows.points
    if (
        not (varying and data.categorical)
        or rows.labels is not None
        or rows.total(rows.is_held_out)
    ):
        return None
    copies, numbers = _copies_in(rows, varying), replace(template, data=rows.bare(varying))
    # Numbers that recur more often may belong to a category, which must not be left out whole.
    are_few = copies.redundant(data.shards) < MOSTLY_COPIES * data.count
    if are_few and are_true_copies(numbers, columns, copies):
        return fingerprints(data.samples[:, varying]) >> 2
    return None


def _is_one_group(labels: Tensor, shards: Shards) -> bool:
    return len({label for some in shards.each(labels.unique()[:2]) for label in some.tolist()}) < 2


def _guard(rows: Rows, varying: list[int], template: Setup, notes: list[str]) -> Screened:
    rows = rows._replace(points=_denoised(rows.points))
    before, held_before = rows.points.count, rows.total(rows.is_held_out)
    rows, columns = _merge_copies(rows, varying, template)
    if rows.points.count < before:
        notes.append(f"copies: {before - rows.points.count} repeated rows were counted once")
        if held_before and not rows.total(rows.is_held_out):
            raise ValueError(
                "Every row of held_out is a copy of a sample; pass other rows, or None to leave "
                "one out."
            )
        if rows.labels is not None and _is_one_group(rows.labels, rows.points.shards):
            notes.append("groups: only one was left, so rows were left out singly")
            rows = rows._replace(labels=None)
    if (labels := _groups_of_copies(rows, varying, columns, template)) is not None:
        notes.append("copies: rows with equal numbers were left out together")
        rows = rows._replace(labels=labels)
    return Screened(rows, varying, columns)


def _without_unseen(data: Data, held_out: Tensor, notes: list[str]) -> Tensor:
    """A row of a category that the samples lack has no density, whatever the bandwidth."""
    known = are_known(data, held_out)
    if unseen := int(data.shards.total((~known).sum())):
        if not data.shards.total(known.sum()):
            raise ValueError(
                "Every row of held_out has a category that samples lacks; declare the categories "
                "in the column's dtype, or pass other rows."
            )
        notes.append(f"unseen categories: {unseen} rows of held_out took no part in the fit")
    return held_out[known]


def varying_numbers(data: Data) -> list[int]:
    """The continuous columns that are not constant. Without categories there must be one."""
    numbers = data.continuous
    if data.categorical:
        # Beside a column that surely varies, the others may all be constant.
        first = data.shards.count(len(data.samples), data.samples.device)[0]
        ramp = torch.arange(first, first + len(data.samples), device=data.samples.device)
        samples = torch.cat([data.unwrapped()[:, numbers], ramp[:, None].to(data.samples)], 1)
        data = Data(samples, data.weights, divided=data.divided)
    constant = measure_spread(data, False).constant
    return (
        numbers
        if constant is None
        else [k for k, x in zip(numbers, constant.tolist(), strict=False) if not x]
    )


def screen(
    whole: Setup, held_out: Tensor | None, labels: Tensor | None, robust: bool, notes: list[str]
) -> Screened:
    """Set aside rows of no weight and constant columns; and, if `robust`, copies too."""
    if held_out is not None and whole.data.categorical:
        held_out = _without_unseen(whole.data, held_out, notes)
    rows = _pool(whole.data, held_out, labels)
    varying = varying_numbers(rows.weighted())
    found = _guard(rows, varying, whole, notes) if robust else Screened(rows, varying, None)
    if left_out := sorted(set(whole.data.continuous) - set(varying)):
        notes.append(f"constant: {listed(left_out)} took no part in the fit")
    return found
