"""Move columns that lie so far from zero that their dtype rounds them coarsely.

Timestamps in float32 are such a column. A fit scores tied values at other places in their rounding
cells, and at the old origin the dtype has no such places. No bandwidth depends on the origin.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torchparzen._estimate.data import Data
from torchparzen._estimate.domain import Domain
from torchparzen._estimate.selection import NOISE

COARSE = 2**10  # values of its dtype that the bulk of such a column spans, at most
ROWS_SEEN = 1024


def _offset(data: Data, k: int) -> float:
    if k in data.categorical:
        return 0.0
    values = data.samples[:: 1 + len(data.samples) // ROWS_SEEN, k]
    low, middle, high = data.shards.quantiles(values, [0.05, 0.5, 0.95])
    noise = 3.3 * NOISE[values.dtype]  # the range of a constant, which must stay one
    coarse = COARSE * torch.finfo(values.dtype).eps
    return middle if noise * abs(middle) < high - low < coarse * abs(middle) else 0.0


def near_the_origin(data: Data, held_out: Tensor | None = None) -> tuple[Data, Tensor | None]:
    """One problem's data, and its held-out rows. The subtraction is exact for all but outliers."""
    if data.spherical:
        return data, held_out
    offsets = [_offset(data, k) for k in range(data.samples.shape[1])]
    if not any(offsets):
        return data, held_out
    domain, origin = data.domain, data.samples.new_tensor(offsets)
    if domain is not None:
        pairs = zip(domain.axes, offsets, strict=True)
        domain = Domain(tuple(x._replace(low=x.low - by, high=x.high - by) for x, by in pairs))

    def moved(rows: Tensor) -> Tensor:
        # A value that rounding had put on a bound may now show that it lies beyond.
        return rows - origin if domain is None else domain.enter(rows - origin)[0]

    data = replace(data, samples=moved(data.samples), domain=domain)
    return data, None if held_out is None else moved(held_out)
