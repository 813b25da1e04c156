"""Keep a few wild targets, such as typing errors or a code of -999, from deciding the bandwidth.

A target is extreme if it lies far outside the bulk and beyond a wide gap, which a long tail lacks.
It is stray if its neighbours' targets are not extreme too, as they are on a narrow peak.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.estimate import Setup
from torchparzen._learning.squared_error import Examples
from torchparzen._process import interruptibly

TAIL = 0.1  # of the rows at each end, which lie outside the bulk
REACH = 3.0  # widths of the bulk, beyond which a target is extreme
GAP = 3.0  # times as far from the bulk's middle as the target before it
COMPANY = 0.25  # of a row's neighbours, which bear it out by being extreme on the same side


def _bulk(column: Tensor) -> Tensor:
    """The bulk's two ends. If they are equal, as with rare events, each value counts once."""
    for values in (interruptibly(torch.sort, column).values, interruptibly(torch.unique, column)):
        skipped = int(TAIL * len(values))
        if values[skipped] < values[-1 - skipped]:
            break
    return values[[skipped, -1 - skipped]]


def _upper_fence(column: Tensor) -> Tensor:
    low, high = _bulk(column)
    middle, reach = low / 2 + high / 2, (REACH + 0.5) * (high - low)
    offsets = interruptibly(torch.sort, column - middle).values
    before, after = offsets[:-1], offsets[1:]
    gaps = before[(after > reach) & (after > GAP * before)]
    return middle + gaps[0].maximum(reach) if len(gaps) else middle + math.inf


class Fences(NamedTuple):
    low: Tensor  # (t,)
    high: Tensor

    @classmethod
    def around(cls, targets: Tensor) -> Fences:
        low, high = (torch.stack([_upper_fence(x) for x in side.T]) for side in (-targets, targets))
        return cls(-low, high)

    def sides(self, rows: Examples) -> Tensor:
        """1 above the fences, -1 below them and 0 between."""
        return (rows.targets - self.pulled_in(rows).targets).sign()

    def pulled_in(self, rows: Examples) -> Examples:
        return rows._replace(targets=rows.targets.clamp(self.low, self.high))

    def mended(
        self, rows: Examples, samples: Examples, template: Setup, pilot: Bandwidth
    ) -> Examples:
        """The rows with what their neighbours predict in place of each stray target."""
        sides = self.sides(rows)
        if not len(extreme := sides.any(1).nonzero()[:, 0]):
            return rows
        carried = torch.cat([self.pulled_in(samples).targets, self.sides(samples)], 1)
        queries, sides = rows.take(extreme), sides[extreme]
        found = samples._replace(targets=carried).means_at(queries, samples.setup(template), pilot)
        predicted, company = found.chunk(2, 1)
        is_stray = (sides != 0) & (company * sides < COMPANY)
        targets = rows.targets.index_put((extreme,), predicted.where(is_stray, queries.targets))
        return rows._replace(targets=targets)
