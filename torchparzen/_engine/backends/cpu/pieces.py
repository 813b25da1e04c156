"""A lattice's transfer for many points in one dimension, with no exponential for any point.

The gap between two nodes is cut into pieces, within which each weight of a window is a
polynomial in the point's place. Spreading then only sums the powers of that place in each
piece, and gathering evaluates one polynomial.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchparzen._engine.backends.cpu.compiler import compiled
from torchparzen._engine.backends.cpu.job import rows
from torchparzen._engine.backends.cpu.lanes import fill, where
from torchparzen._engine.backends.cpu.memory import at, given, numbers, rows_like
from torchparzen._engine.backends.cpu.windows import TransferJob, points_of
from torchparzen._engine.grid import PRECISION

PIECES = 32
# Each weight then has a relative error under 3e-7 or 3e-15, even at the end of its window.
POWERS = {torch.float32: 4, torch.float64: 8}
RUN = 256  # points that are located at a time


class PieceJob(TransferJob):
    """The masses are (nodes, PIECES, columns, lanes), with a lane for each power.

    The very first piece is too near the edge for any window, and takes the points off the grid.
    """

    pieces: Any = rows(RUN, torch.int64)  # this and the next as single numbers
    places: Any = rows(RUN, torch.float64)


@cache
def coefficients(dtype: torch.dtype) -> Tensor:
    """As (window, PIECES, 3, powers): a node's weight, and the same times v and v²."""
    (spacing, window, _), powers = PRECISION[dtype], POWERS[dtype]
    places = np.polynomial.chebyshev.chebpts1(powers) / 2
    fractions = (np.arange(PIECES)[:, None] + 0.5 + places) / PIECES
    v = (fractions + (window // 2 - 1 - np.arange(window))[:, None, None]) * spacing
    values = np.exp(-v * v)[:, :, None] * v[:, :, None] ** np.arange(3)[:, None]
    vandermonde = np.polynomial.polynomial.polyvander(places, powers - 1)
    return torch.from_numpy(np.linalg.solve(vandermonde, values[..., None])[..., 0])


@compiled
def _locate(job: PieceJob, start: int, count: int) -> None:
    """Each point's piece, or zero off the grid, and its place from the middle of that."""
    origin, per_length = job.origin[0], job.per_length[0] * PIECES
    low, high = job.window // 2 * PIECES, (job.shape[0] - job.window // 2) * PIECES
    points, pieces, places = at(job.points, start), numbers(job.pieces), numbers(job.places)
    for i in range(count):  # apart from the sums, so that it is vectorised
        position = (points[i] - origin) * per_length
        position = position if (low <= position) & (position < high) else 0.0
        pieces[i] = piece = np.int32(position)
        places[i] = position - piece - 0.5


@compiled
def spread(job: PieceJob, task: int) -> None:
    masses, (start, stop) = at(job.masses, task * job.size), points_of(job, task)
    for first in range(start, stop, RUN):
        _locate(job, first, min(RUN, stop - first))
        for i in range(min(RUN, stop - first)):
            x, powers = numbers(job.places)[i], rows_like(job.places, job.ramp)[0]
            term = where(powers > 0.5, fill(job.places, x), 1.0)
            for power in range(1, job.lanes - 1):
                term *= where(powers > power + 0.5, fill(job.places, x), 1.0)
            if given(job.weights):
                term *= job.weights[first + i]
            rows_like(job.places, masses)[numbers(job.pieces)[i]] += term


@compiled
def gather(job: PieceJob, task: int) -> None:
    start, stop = points_of(job, task)
    for first in range(start, stop, RUN):
        _locate(job, first, min(RUN, stop - first))
        for i in range(min(RUN, stop - first)):
            piece, x = numbers(job.pieces)[i], numbers(job.places)[i]
            for column in range(job.columns):
                polynomial = at(job.masses, (piece * job.columns + column) * job.lanes)
                value = polynomial[job.lanes - 1]
                for power in range(job.lanes - 2, -1, -1):
                    value = value * x + polynomial[power]
                job.out[(first + i) * job.columns + column] = value
