"""What a back end is asked, and what it answers.

The one reduction of the library is, for each query ``i`` of each problem in a batch::

    log Σ_j exp(log_weights_j) · k(t_ij),    t_ij = ‖u_ij‖² / stretch_j²,
    u_ij = (query_i - sample_j) / width,

over the samples ``j`` whose group differs from the query's. A back end computes it,
and every first derivative, with one routine: a *sweep*. A sweep keeps one side of the
pairs (its *own* points) and sums over the *other*. It owns the queries in the forward
pass and the samples in the backward pass, so it never needs an atomic addition.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchparzen._kernels import Kernel

BITS_PER_NAT = 1 / math.log(2)


class Pairs(NamedTuple):
    """The operands of the reduction, all with the same leading batch axis."""

    queries: Tensor  # (batch, m, d)
    samples: Tensor  # (batch, n, d)
    width: Tensor  # (batch, d)
    log_weights: Tensor | None = None  # (batch, n), -inf allowed
    stretch: Tensor | None = None  # (batch, n)
    query_groups: Tensor | None = None  # (batch, m), int64
    sample_groups: Tensor | None = None  # (batch, n), int64

    def map(self, function: Callable[[Tensor], Tensor]) -> "Pairs":
        return Pairs._make(None if field is None else function(field) for field in self)

    def take_queries(self, index: Tensor | slice) -> "Pairs":
        return self._replace(**{name: take(getattr(self, name), index) for name in QUERY_FIELDS})

    def take_samples(self, index: Tensor | slice) -> "Pairs":
        return self._replace(**{name: take(getattr(self, name), index) for name in SAMPLE_FIELDS})


QUERY_FIELDS = ("queries", "query_groups")
SAMPLE_FIELDS = ("samples", "log_weights", "stretch", "sample_groups")


def take(tensor: Tensor | None, index: Tensor | slice) -> Any:
    """Select points along axis 1."""
    if tensor is None:
        return None
    if isinstance(index, slice):
        return tensor[:, index]
    return tensor[0].index_select(0, index)[None] if len(tensor) == 1 else tensor[:, index]


class Upstream(NamedTuple):
    """What the forward pass hands to the backward one, for each query."""

    shift: Tensor  # (batch, m), exactly as the forward sweep returned it
    gain: Tensor  # (batch, m), the incoming gradient over the forward total


class Sums(NamedTuple):
    """A sweep's sums for each own point.

    With ``p_ij`` the pair's term over ``2 ** shift_i``, times ``gain_i`` when going
    backward, ``c_ij = -2 ∂p_ij/∂‖u_ij‖²``, and ``u`` pointing from other to own:
    """

    shift: Tensor  # (batch, points), in bits; zero going backward
    total: Tensor  # (batch, points), Σ p
    first: Tensor | None  # (batch, points, d), Σ c u
    second: Tensor | None  # (batch, points, d), Σ c u²

    def fill(self, index: Any, part: "Sums") -> None:
        for whole, piece in zip(self, part, strict=True):
            if whole is not None and piece is not None:
                whole[index] = piece


class Tree(NamedTuple):
    """Boxes around runs of a sweep's other points, as a binary heap rooted at node 1."""

    low: Tensor  # (nodes, d)
    high: Tensor  # (nodes, d)
    peak: Tensor  # (nodes,), the largest log2 weight; going backward, minus the least shift
    stretch: Tensor  # (nodes,), the largest stretch
    home: Tensor  # int64, a leaf near each run of LEAF own points
    tolerance: float  # the largest share of a total that one skipped pair may hold

    @property
    def depth(self) -> int:
        return len(self.peak).bit_length() - 2


LEAF = 64  # points under one leaf of a tree


class Sweep(NamedTuple):
    """One request to a back end."""

    kernel: Kernel
    pairs: Pairs
    first: bool = False
    second: bool = False
    upstream: Upstream | None = None  # given when going backward
    tree: Tree | None = None  # given to skip negligible pairs; the batch is then one

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        """The own points and the other points."""
        queries, samples = self.pairs[:2]
        return (queries, samples) if self.upstream is None else (samples, queries)

    @property
    def groups(self) -> tuple[Tensor | None, Tensor | None]:
        """The own points' groups and the other points'."""
        queries, samples = self.pairs[-2:]
        return (queries, samples) if self.upstream is None else (samples, queries)

    @property
    def scale(self) -> Tensor:
        """The width as fused kernels take it: inverted, or for a box halved."""
        return self.pairs.width / 2 if self.kernel.box else self.pairs.width.reciprocal()

    def fused_stretch(self, stretch: Tensor | None) -> Any:
        """A stretch as fused kernels take it: a factor on squared distances, or on a box."""
        return stretch if stretch is None or self.kernel.box else stretch.pow(-2)

    def take_queries(self, index: Tensor | slice) -> "Sweep":
        upstream = self.upstream and Upstream._make(take(x, index) for x in self.upstream)
        return self._replace(pairs=self.pairs.take_queries(index), upstream=upstream)

    def take_samples(self, index: Tensor | slice) -> "Sweep":
        return self._replace(pairs=self.pairs.take_samples(index))

    def take_problem(self, index: int) -> "Sweep":
        one = slice(index, index + 1)
        upstream = self.upstream and Upstream._make(x[one] for x in self.upstream)
        return self._replace(pairs=self.pairs.map(lambda x: x[one]), upstream=upstream)

    def take_own(self, index: Tensor | slice) -> "Sweep":
        return self.take_queries(index) if self.upstream is None else self.take_samples(index)

    def take_other(self, index: Tensor | slice) -> "Sweep":
        return self.take_samples(index) if self.upstream is None else self.take_queries(index)

    def empty_sums(self, *leading: int) -> Sums:
        own = self.sides[0]
        shape = (*leading, *own.shape)
        return Sums(
            own.new_empty(shape[:-1]),
            own.new_empty(shape[:-1]),
            own.new_empty(shape) if self.first else None,
            own.new_empty(shape) if self.second else None,
        )


Runner = Callable[[Sweep], Sums]


def lowest_shift(dtype: torch.dtype) -> float:
    """The shift of an empty sum. It is finite, so that no -inf is subtracted from -inf."""
    return torch.finfo(dtype).min


def merge(parts: Sums) -> Sums:
    """Add partial sums along their leading axis, in a fixed order."""
    if len(parts.shift) == 1:
        return Sums._make(None if part is None else part[0] for part in parts)
    shift = parts.shift.amax(0)
    factor = (parts.shift - shift).exp2()
    first, second = (None if x is None else (x * factor[..., None]).sum(0) for x in parts[2:])
    return Sums(shift, (parts.total * factor).sum(0), first, second)
