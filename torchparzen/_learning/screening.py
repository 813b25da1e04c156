"""Apply the safeguards: decide which rows and columns a fit uses, and which rows it scores."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._data import Data
from torchparzen._estimate import Estimate
from torchparzen._groups import group_weights
from torchparzen._inputs import widest_float
from torchparzen._learning import safeguards
from torchparzen._learning.safeguards import Column, Copies
from torchparzen._rules import measure_spread


class Rows(NamedTuple):
    """The samples followed by the held-out rows."""

    data: Data
    is_held_out: Tensor
    is_outlier: Tensor
    places: Tensor  # each row's place before any was set aside
    labels: Tensor | None

    def where(self, keep: Tensor) -> "Rows":
        labels = None if self.labels is None else self.labels[keep]
        data = self.data.map_rows(lambda x: x[keep])
        return Rows(data, self.is_held_out[keep], self.is_outlier[keep], self.places[keep], labels)

    def total(self, flags: Tensor) -> int:
        return int(self.data.shards.total(flags.sum()))

    def bare(self, columns: list[int]) -> Data:
        """Some columns, with no weights and no domain."""
        data = self.data.select(columns)
        return replace(data, samples=data.unwrapped(), log_weights=None, domain=None)


class Screened(NamedTuple):
    rows: Rows
    varying: list[int]  # the columns that there is something to learn from
    steps: list[float]  # their rounding steps


def listed(columns: list[int]) -> str:
    return f"columns {columns}" if len(columns) <= 10 else f"{len(columns)} columns"


def varying_columns(data: Data) -> list[int]:
    greatest, minus_least = data.shards.largest(torch.stack([data.samples.T, -data.samples.T]))
    return (greatest > -minus_least).nonzero()[:, 0].tolist()


def describe_columns(data: Data) -> list[Column]:
    deviations = measure_spread(data, correlated=False).deviation.tolist()
    columns = zip(data.samples.T.contiguous(), deviations, strict=True)
    return [
        safeguards.describe_column(values, deviation, data.shards) for values, deviation in columns
    ]


def _pool(data: Data, held_out: Tensor | None, labels: Tensor | None) -> Rows:
    n, logs = len(data.samples), data.log_weights
    if held_out is not None:
        logs = None if logs is None else torch.cat([logs, held_out.new_zeros(len(held_out))])
        data = replace(data, samples=torch.cat([data.samples, held_out]), log_weights=logs)
    places = torch.arange(len(data.samples), device=data.samples.device)
    rows = Rows(data, places >= n, places < 0, places, labels)
    return rows if logs is None else rows.where(logs > -math.inf)


def _with_shared_weights(rows: Rows) -> Rows:
    """Give equal samples their mean weight, so that it does not matter which is kept."""
    data, logs = rows.data, rows.data.log_weights
    if logs is None:
        return rows
    keys, counted = (
        safeguards.fingerprints(data.samples),
        (~rows.is_held_out).to(widest_float(logs.device)),
    )
    weights = logs.to(counted).exp() * counted
    sums = torch.zeros_like(weights).repeat(2, 1)
    for shard, values in zip(
        data.shards.each(keys), data.shards.each(torch.stack([weights, counted], 1)), strict=True
    ):
        sums += group_weights(keys, values.T, shard.expand(2, -1))
    mean = (sums[0].maximum(weights) / sums[1]).log().to(logs)
    return rows._replace(
        data=replace(data, log_weights=mean.where((sums[1] > 1) & (counted > 0), logs))
    )


def _merge_copies(rows: Rows, varying: list[int], template: Estimate) -> tuple[Rows, list[Column]]:
    shards = rows.data.shards
    copies = Copies.of(rows.data.samples, rows.is_held_out, shards)
    if (repetitions := copies.repetitions(shards)) > 1:
        keep = copies.earlier % repetitions == 0
        rows = _with_shared_weights(rows).where(keep)
        copies = Copies._make(x[keep] // repetitions for x in copies)
    columns = describe_columns(rows.bare(varying))
    if safeguards.are_true_copies(replace(template, data=rows.bare(varying)), columns, copies):
        rows = _with_shared_weights(rows).where(copies.earlier == 0)
        columns = describe_columns(rows.bare(varying))
    return rows, columns


def _guard(rows: Rows, varying: list[int], template: Estimate, notes: list[str]) -> Screened:
    before, held_before = rows.data.count, rows.total(rows.is_held_out)
    rows, columns = _merge_copies(rows, varying, template)
    if rows.data.count < before:
        notes.append(f"copies: {before - rows.data.count} repeated rows were counted once")
        if held_before and not rows.total(rows.is_held_out):
            raise ValueError(
                "Every row of held_out is a copy of a sample; pass other rows, or None to leave "
                "one out."
            )
        if rows.labels is not None and not varying_columns(
            replace(rows.data, samples=rows.labels[:, None].double())
        ):
            notes.append("groups: only one was left, so rows were left out singly")
            rows = rows._replace(labels=None)

    outliers = safeguards.find_outliers(replace(template, data=rows.bare(varying)), columns)
    if held_before and not rows.total(rows.is_held_out & ~outliers):
        outliers &= ~rows.is_held_out  # if all are far from the samples, that is what was asked
    # An outlier may be all that makes a column vary, or may have inflated its step.
    if rows.total(outliers) and (
        informative := varying_columns((inliers := rows.where(~outliers)).data)
    ):
        notes.append(
            f"outliers: {rows.total(outliers)} of the rows were not scored; no sample leaves the "
            "density"
        )
        rows, varying = rows._replace(is_outlier=outliers), informative
        if any(column.step for column in columns):
            columns = describe_columns(inliers.bare(varying))
    return Screened(rows, varying, [column.step for column in columns][: len(varying)])


def screen(
    whole: Estimate, held_out: Tensor | None, labels: Tensor | None, robust: bool, notes: list[str]
) -> Screened:
    rows = _pool(whole.data, held_out, labels)
    constant = measure_spread(rows.data, correlated=False).constant.tolist()
    varying = [k for k, flag in enumerate(constant) if not flag]
    found = (
        _guard(rows, varying, whole, notes)
        if robust
        else Screened(rows, varying, [0.0] * len(varying))
    )
    if left_out := sorted(set(range(len(constant))) - set(found.varying)):
        notes.append(f"constant: {listed(left_out)} took no part in the fit")
    return found
