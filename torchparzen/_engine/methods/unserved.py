"""The queries that a lattice cannot serve, and two ways to give them to an exact sum."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torchparzen._engine.grid import Grid
from torchparzen._engine.methods import Task
from torchparzen._engine.sweep import Runner, Sums, Sweep

MANY_ROWS = 2**17  # from which a pass over the results costs more than a few small operations


def _rows_at_most(values: Tensor, limit: float) -> Tensor:
    """Of many values few are, and a minimum is far faster than a comparison."""
    if len(values) < MANY_ROWS:
        return (values <= limit).nonzero()[:, 0]
    step = len(values) // 32
    found = (values[: 32 * step].view(32, step).amin(0) <= limit).nonzero()[:, 0]
    rows = (found + step * torch.arange(32, device=values.device)[:, None]).flatten()
    rows = torch.cat([rows, torch.arange(32 * step, len(values), device=values.device)])
    return rows[values[rows] <= limit]


class Sieve(NamedTuple):
    """A query is unserved unless its size exceeds the least that its cell serves."""

    grid: Grid
    least: Tensor  # of each cell
    queries: Tensor
    size: Tensor  # of each query

    def marks(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.size[rows] <= self.least[self.grid.cells(self.queries[rows])]

    def rows(self, lowest: Tensor) -> Tensor:
        """On a complete grid the largest bound clears most rows at once, by a size no larger."""
        rows = _rows_at_most(lowest, self.least.nan_to_num(posinf=0).amax().item())
        return rows[self.marks(rows)]


class Unserved(Protocol):
    def mend(self, sweep: Sweep, sums: Sums) -> Sums:
        """The queries' sums from the lattice, with exact ones in these rows."""

    def without(self, gain: Tensor) -> Tensor:
        """A copy of the gain (m,) that is zero in these rows."""

    def replay(self, sweep: Sweep) -> Sums | None:
        """What these rows give to a replay that owns the samples."""


def _with_own_shifts(sums: Sums) -> Sums:
    """The lattice's shifts are all one zero."""
    return sums._replace(shift=torch.zeros_like(sums.total))


class Listed:
    """Rows that the host has counted, so that any exact method can be planned for them."""

    def __init__(self, rows: Tensor, task: Task) -> None:
        self._rows, self._task = rows, task
        self._exact: Runner | None = None

    def _sum(self, sweep: Sweep) -> Sums:
        rest = sweep.select("m", self._rows)
        self._exact = self._exact or self._task.plan_exactly(rest)
        return self._exact(rest)

    def mend(self, sweep: Sweep, sums: Sums) -> Sums:
        if not len(self._rows):
            return sums
        exact, is_long = self._sum(sweep), sums.total.shape[1] >= MANY_ROWS
        if is_long and not self._task.on_gpu and exact.shift.abs().amax() < 50:
            scale = exact.shift.exp2()
            rest = [x if x is None else x * scale[..., None] for x in exact[2:]]
            exact = Sums._make([None, exact.total * scale, *rest])
        else:
            sums = _with_own_shifts(sums)
        sums.fill((slice(None), self._rows), exact)
        return sums

    def overwrite(self, sweep: Sweep, sums: Sums) -> Sums:
        """As `mend`, for sums that have a shift for each query."""
        if len(self._rows):
            sums.fill((slice(None), self._rows), self._sum(sweep))
        return sums

    def without(self, gain: Tensor) -> Tensor:
        return gain.index_fill(0, self._rows, 0)

    def replay(self, sweep: Sweep) -> Sums | None:
        return self._sum(sweep) if len(self._rows) else None


class Marked:
    """Rows that only the device knows. They go to the front of a direct sweep, in their order."""

    def __init__(self, marks: Tensor, task: Task) -> None:
        self._marks, self._run, self._count = marks, task.backend.run, marks.sum()
        self._rows = torch.nonzero_static(marks, size=len(marks), fill_value=0)[:, 0]

    def _in_front(self, sweep: Sweep) -> Sweep:
        return sweep.select("m", self._rows)._replace(live=self._count)

    def mend(self, sweep: Sweep, sums: Sums) -> Sums:
        sums = _with_own_shifts(sums)
        for whole, exact in zip(sums, self._run(self._in_front(sweep)), strict=True):
            if whole is not None and exact is not None:
                marks = self._marks if whole.ndim == 2 else self._marks[:, None]
                whole.masked_scatter_(marks, exact)
        return sums

    def without(self, gain: Tensor) -> Tensor:
        return gain.masked_fill(self._marks, 0)

    def replay(self, sweep: Sweep) -> Sums | None:
        rest = self._in_front(sweep)
        assert rest.upstream is not None
        places = torch.arange(len(self._rows), device=self._rows.device)
        rest.upstream.gain.masked_fill_(is_spare := places >= self._count, 0)
        if rest.upstream.value_gain is not None:
            rest.upstream.value_gain.masked_fill_(is_spare[:, None], 0)
        return self._run(rest)
