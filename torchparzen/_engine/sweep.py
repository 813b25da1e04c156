"""What a back end is asked, and what it answers.

A back end computes the reduction and its derivatives with one routine, the *sweep*. A sweep
keeps one side of the pairs, its *own* points, and sums over the *other* side, so it never
needs an atomic addition. Write ``p_ij = K_ij / 2^shift_i`` for a pair's shifted term.

- The *forward* sweep owns the queries, and finds a shift for each that keeps its terms in range.
- A *replay* is given those shifts and may own either side. It multiplies each pair by the
  gradient that arrives from upstream, ``f_ij = gain_i + value_gain_i · values_j``.
- A replay with a `Drift` gives the derivative of its sums along a direction instead.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from torchparzen._engine.folds import LIMITS
from torchparzen._engine.pointers import REALS, Misfit, misfit, require, require_points
from torchparzen._engine.problem import PAIR_AXES, Pairs, declared_axes, select
from torchparzen._kernels import Kernel

BITS_PER_NAT = 1 / math.log(2)
FAR = 2.0**-25  # of the largest float: an offset beyond it has no term, and may overflow
LEAF = 64  # points under one leaf of a tree


class Upstream(NamedTuple):
    """What a replay knows about each query."""

    shift: Annotated[Tensor, "m"]  # exactly as the forward sweep returned it
    total: Annotated[Tensor, "m"]  # likewise; it tells which pairs are negligible
    gain: Annotated[Tensor, "m"]
    value_gain: Annotated[Tensor | None, "mc"] = None  # given if and only if there are values


class Drift(NamedTuple):
    """How fast each operand of a Gaussian replay changes; None where it does not.

    There are no values, pair weights, limits or codes. With ``ρ = 1 / stretch²``, a pair's offset
    and log term change by::

        w = own − other − u · (width + stretch),    s = log_weights − ρ Σ_k u_k w_k,

    so ``q = p · gain`` changes by ``q̇ = p · (gain · (s − centre) + drift.gain)``. The sums are
    ``total = Σ q̇``, ``first = Σ ρ (q̇ u + q (w − stretch · u))`` and
    ``second = Σ ρ (q̇ u² + 2 q u w)``.
    """

    centre: Annotated[Tensor, "m"]  # near the mean of s, so that the sums do not cancel
    gain: Annotated[Tensor, "m"]
    queries: Annotated[Tensor | None, "md"] = None  # over the width
    samples: Annotated[Tensor | None, "nd"] = None  # over the width
    width: Annotated[Tensor | None, "d"] = None  # over itself
    log_weights: Annotated[Tensor | None, "n"] = None
    stretch: Annotated[Tensor | None, "n"] = None  # over itself


UPSTREAM_AXES, DRIFT_AXES = declared_axes(Upstream), declared_axes(Drift)


class Sums(NamedTuple):
    """A sweep's results, for the whole batch.

    Here ``c_ij = -2 ∂p_ij/∂‖u_ij‖²``, ``u`` points from other to own, and going forward f is one.
    """

    shift: Tensor  # (batch, own), in bits; zero in a replay
    total: Tensor  # (batch, own), Σ f p
    first: Tensor | None = None  # (batch, own, d), Σ f c u
    second: Tensor | None = None  # (batch, own, d), Σ f c u²
    carried: Tensor | None = None  # (batch, own, c), Σ p v for the other side's `Sweep.values` v
    terms: Tensor | None = None  # (batch, m, n), every f p
    unlike: Tensor | None = None  # (batch, own, codes), Σ f p over the pairs whose code differs

    def fill(self, index: Any, part: Sums) -> None:
        for whole, piece in zip(self, part, strict=True):
            if whole is not None and piece is not None:
                whole[index] = piece


class Tree(NamedTuple):
    """Boxes around runs of a sweep's other points, as a binary heap rooted at node 1."""

    low: Tensor  # (nodes, d)
    high: Tensor  # (nodes, d)
    # (nodes,). Of samples, the largest log2 weight; of queries, minus the least log2 sum.
    peak: Tensor
    stretch: Tensor  # (nodes,), the largest stretch
    home: Tensor  # int64, a leaf near each run of LEAF own points
    tolerance: float  # the largest share of a query's total that one skipped pair may hold

    @property
    def depth(self) -> int:
        return len(self.peak).bit_length() - 2

    @property
    def safe_home(self) -> Tensor:
        """Held to the leaves without a look at the values. Any leaf gives the right sums."""
        return self.home.clamp(0, (1 << self.depth) - 1)


class Sweep(NamedTuple):
    """One request to a back end. Each tensor's batch axis is the whole batch's, or one."""

    kernel: Kernel
    pairs: Pairs
    upstream: Upstream | None = None  # given for a replay
    drift: Drift | None = None
    owns_samples: bool = False  # only a replay does
    first: bool = False  # this and the next four say which `Sums` are wanted
    second: bool = False
    carried: bool = False  # not from a replay that owns the queries
    terms: bool = False  # only from a replay that owns the samples
    unlike: bool = False
    tree: Tree | None = None  # given to skip pairs of one problem, which has no pair weights
    # A count (0-d, int64) that the host need not read, for one problem with no tree or pair
    # weights. Queries past it may be skipped: their own sums mean nothing, and their gain is zero.
    live: Tensor | None = None

    def own_first(self, of_queries: Any, of_samples: Any) -> tuple[Any, Any]:
        return (of_samples, of_queries) if self.owns_samples else (of_queries, of_samples)

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        """The own points and the other points; `groups` and `values` are in the same order."""
        return self.own_first(self.pairs.queries, self.pairs.samples)

    @property
    def groups(self) -> tuple[Tensor | None, Tensor | None]:
        return self.own_first(self.pairs.query_groups, self.pairs.sample_groups)

    @property
    def values(self) -> tuple[Tensor | None, Tensor | None]:
        return self.own_first(self.upstream and self.upstream.value_gain, self.pairs.values)

    @property
    def codes(self) -> tuple[Tensor | None, Tensor | None]:
        return self.own_first(self.pairs.query_codes, self.pairs.sample_codes)

    @property
    def code_count(self) -> int:
        return 0 if self.pairs.penalties is None else self.pairs.penalties.shape[1]

    @property
    def batch(self) -> int:
        tensors = (*self.pairs, *(self.upstream or ()), *(self.drift or ()))
        return max([x.shape[0] for x in tensors if x is not None])

    @property
    def columns(self) -> int:
        return 0 if self.pairs.values is None else self.pairs.values.shape[2]

    @property
    def scale(self) -> Tensor:
        """The width as fused kernels take it: inverted, or for a box halved."""
        return self.pairs.width / 2 if self.kernel.box else self.pairs.width.reciprocal()

    def fused_stretch(self, stretch: Tensor | None) -> Any:
        """A stretch as fused kernels take it: a factor on squared distances, or on a box."""
        return stretch if stretch is None or self.kernel.box else stretch.pow(-2)

    def select(self, axis: str, index: Tensor | slice) -> Sweep:
        """Some queries ("m"), samples ("n") or problems ("b")."""
        upstream, drift = self.upstream, self.drift
        return self._replace(
            pairs=Pairs(*select(self.pairs, PAIR_AXES, axis, index)),
            upstream=upstream and Upstream(*select(upstream, UPSTREAM_AXES, axis, index)),
            drift=drift and Drift(*select(drift, DRIFT_AXES, axis, index)),
        )

    def select_own(self, index: Tensor | slice) -> Sweep:
        return self.select("n" if self.owns_samples else "m", index)

    def select_other(self, index: Tensor | slice) -> Sweep:
        return self.select("m" if self.owns_samples else "n", index)

    def empty_sums(self, *parts: int) -> Sums:
        """Room for the results, or for several `parts` to `merge`, which share their terms."""
        own, batch = self.sides[0], self.batch
        _, count, d = own.shape
        shape, pairs = (*parts, batch, count), (batch, self.pairs.queries.shape[1], count)
        return Sums(
            own.new_empty(shape),
            own.new_empty(shape),
            own.new_empty((*shape, d)) if self.first else None,
            own.new_empty((*shape, d)) if self.second else None,
            own.new_empty((*shape, self.columns)) if self.carried else None,
            own.new_empty(pairs) if self.terms else None,
            own.new_empty((*shape, self.code_count)) if self.unlike else None,
        )

    def check(self) -> None:
        """Raise `Misfit` unless every tensor is what a kernel will assume."""
        pairs, upstream, drift = self.pairs, self.upstream, self.drift
        require_points("samples", pairs.samples, 3)
        checked_batch(pairs, upstream, drift, needs_batch=True)
        if upstream is None:
            if self.owns_samples or drift is not None:
                raise Misfit("Only a replay can own the samples or have a drift.")
        elif (upstream.value_gain is None) != (pairs.values is None):
            raise Misfit("A replay's values must be given for both sides.")
        if self.terms and not self.owns_samples:
            raise Misfit("Only a replay that owns the samples gives terms.")
        if self.live is not None:
            require("live", self.live, (), torch.int64, pairs.samples.device)
        if self.tree is not None:
            _check_tree(self, self.tree)

    def check_search(self, k: int) -> None:
        """`check`, for a search of each query's k-th nearest sample."""
        self.check()
        n = self.pairs.samples.shape[1]
        if not 1 <= k <= n:
            raise Misfit(f"k={k} must be from 1 to the number of samples, {n}.")


@lru_cache(maxsize=256)
def _expected(m: int, n: int, d: int, c: int, f: int, real: torch.dtype) -> list[Any]:
    """The last sizes, the dtype and the name of each field of the three records in turn."""
    sizes = {"m": m, "n": n, "d": d, "c": c, "f": f, "l": LIMITS}
    return [
        (tuple(sizes[axis] for axis in last), torch.int64 if "groups" in name else real, name)
        for record, axes in ((Pairs, PAIR_AXES), (Upstream, UPSTREAM_AXES), (Drift, DRIFT_AXES))
        for name, last in zip(record._fields, axes, strict=True)
    ]


def checked_batch(
    pairs: Pairs,
    upstream: Upstream | None = None,
    drift: Drift | None = None,
    needs_batch: bool = False,
) -> tuple[int, ...]:
    """The batch shape of operands that agree in device, dtype and sizes; else raise `Misfit`.

    Each has one batch axis or, unless it `needs_batch`, none. Every microsecond here shows.
    """
    samples, values = pairs.samples, pairs.values
    shape, m, real, device = samples.shape, pairs.queries.shape[-2], samples.dtype, samples.device
    n, d = shape[-2], shape[-1]
    if real not in REALS or not n * d:
        raise misfit("samples", samples, "some rows of float32 or float64")
    if (pairs.query_groups is None) != (pairs.sample_groups is None):
        raise Misfit("Groups must be given for both sides.")
    f = 0 if pairs.penalties is None else pairs.penalties.shape[-1]
    if not (pairs.query_codes is None) == (pairs.sample_codes is None) == (f == 0):
        raise Misfit("Codes must be given for both sides, with their penalties.")
    batch: tuple[int, ...] = ()
    expected = _expected(m, n, d, 0 if values is None else values.shape[-1], f, real)
    operands = pairs if upstream is None else (*pairs, *upstream, *(drift or ()))
    for place, x in enumerate(operands):
        if x is None:
            continue
        (last, dtype, name), shape = expected[place], x.shape
        if shape == last:
            fits = not needs_batch
        else:
            if shape and (not batch or batch[0] == 1):
                batch = (shape[0],)
            fits = shape == batch + last or shape == (1, *last)
        if not fits or x.dtype is not dtype or x.device != device:
            raise misfit(name, x, f"{dtype} of shape {batch + last} on {device}")
    if not m or 0 in batch:
        raise misfit("queries", pairs.queries, "at least one query and one problem")
    return batch


def _check_tree(sweep: Sweep, tree: Tree) -> None:
    """Raise unless a walk stays inside the tree's tensors and can reach every point."""
    own, other = sweep.sides
    if max(len(own), len(other), len(sweep.pairs.width)) > 1:
        raise Misfit("A tree serves one problem, but the points or the width are a batch.")
    if sweep.pairs.pair_log_weights is not None:
        raise Misfit("A tree cannot bound pairs that have weights of their own.")
    nodes = 2 << max(tree.depth, ((other.shape[1] - 1) // LEAF).bit_length())
    box, runs = (nodes, own.shape[2]), -(-own.shape[1] // LEAF)
    shapes = {"low": box, "high": box, "peak": (nodes,), "stretch": (nodes,), "home": (runs,)}
    for name, shape in shapes.items():
        dtype = torch.int64 if name == "home" else own.dtype
        require(f"The tree's {name}", getattr(tree, name), shape, dtype, own.device)


type Runner = Callable[[Sweep], Sums]


def merge(parts: Sums) -> Sums:
    """Add partial sums along their leading axis, in a fixed order."""
    single = len(parts.shift) == 1
    shift = parts.shift[0] if single else parts.shift.amax(0)
    factor = None if single else (parts.shift - shift).exp2_()

    def add(part: Tensor | None) -> Any:
        if part is None or factor is None:
            return part if part is None else part[0]
        return (part * (factor if part.ndim == factor.ndim else factor[..., None])).sum(0)

    return Sums(
        shift,
        add(parts.total),
        add(parts.first),
        add(parts.second),
        add(parts.carried),
        parts.terms,
        add(parts.unlike),
    )
