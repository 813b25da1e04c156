"""Order points along a Z curve, so that neighbours in the order are neighbours in space."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchparzen._process import interruptibly

_CHUNK_BITS = 11


def probe(points: Tensor, count: int) -> Tensor:
    """At most `count` rows of (n, d) points, spread evenly but in step with no pattern."""
    if len(points) <= count:
        return points
    rows = torch.arange(count, device=points.device) * (len(points) * 618034 // 10**6 | 1)
    return points[rows % len(points)]


class Frame(NamedTuple):
    """The grid that the curve runs through."""

    origin: Tensor  # (d,)
    cell: Tensor  # (d,)

    @staticmethod
    def bits(d: int) -> int:
        return min(2 * _CHUNK_BITS, 62 // d)

    @classmethod
    def around(cls, samples: Tensor, width: Tensor) -> Frame:
        """Cells about square in bandwidths, over many times the range of most samples."""
        ranked = probe(samples, 256).sort(0).values
        trim = len(ranked) // 20
        span = ((ranked[-1 - trim] - ranked[trim]) / width).amax().clamp_min(1e-3)
        bits = cls.bits(len(width))
        cell = width * span * 2.0 ** (bits // 4 - bits)
        # Powers of two stay the same while a bandwidth is being learned.
        return cls(ranked[len(ranked) // 2], cell.log2().round().exp2())


@cache
def _spread_bits(d: int, device: torch.device) -> Tensor:
    """For each small integer, its bits moved d places apart."""
    places = torch.arange(min(_CHUNK_BITS, Frame.bits(d)), device=device)
    values = torch.arange(2**_CHUNK_BITS, device=device)
    return ((values[:, None] >> places & 1) << places * d).sum(1)


class Order(NamedTuple):
    rows: Tensor  # the permutation
    keys: Tensor  # each point's place on the curve, ascending

    @classmethod
    def of(cls, points: Tensor, frame: Frame) -> Order:
        d = points.shape[1]
        bits, table = Frame.bits(d), _spread_bits(d, points.device)
        keys = torch.zeros(len(points), dtype=torch.int64, device=points.device)
        for axis in range(d):
            place = (points[:, axis] - frame.origin[axis]).div_(frame.cell[axis])
            cells = place.add_(2 ** (bits - 1)).nan_to_num_().clamp_(0, 2**bits - 1).int()
            for low in range(0, bits, _CHUNK_BITS):
                chunk = cells >> low & 2**_CHUNK_BITS - 1
                keys |= (table << low * d + axis).index_select(0, chunk)
        keys, rows = interruptibly(torch.sort, keys, stable=True)
        return cls(rows, keys)


class OrderMemo:
    """The last order of an owner's samples, handed out again only for equal samples.

    It compares values, as no counter sees a write through ``.data`` or NumPy. On a GPU
    that comparison would stall the stream for longer than sorting takes.
    """

    def __init__(self) -> None:
        self._entry: tuple[Tensor, Frame, Order] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderMemo, ()

    def order(self, samples: Tensor, frame: Frame) -> Order:
        if samples.device.type != "cpu":
            return Order.of(samples, frame)
        if (entry := self._entry) is not None:
            known = zip((*entry[1], entry[0]), (*frame, samples), strict=True)
            if all(old.dtype == new.dtype and torch.equal(old, new) for old, new in known):
                return entry[2]
        order = Order.of(samples, frame)
        self._entry = (samples.clone(), frame, order)
        return order
