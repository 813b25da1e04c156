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
from torchparzen._engine.backends.cpu.job import constant
from torchparzen._engine.backends.cpu.memory import at, given
from torchparzen._engine.backends.cpu.windows import TransferJob, is_inside, place, points_of
from torchparzen._engine.methods.grid import PRECISION

PIECES = 32
# Each weight then has a relative error under 3e-7 or 3e-13, even at the end of its window.
POWERS = {torch.float32: 4, torch.float64: 7}


class PieceJob(TransferJob):
    """The masses are (nodes, PIECES, columns, powers)."""

    powers: int = constant()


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
def _locate(job: PieceJob, point: int) -> tuple[int, float]:
    """The point's piece, or -1 off the grid, and its place from the middle of that."""
    position = place(job, point, 0)
    if not is_inside(job, position, 0):
        return -1, 0.0
    piece = int(position * PIECES)
    return piece, position * PIECES - piece - 0.5


@compiled
def spread(job: PieceJob, task: int) -> None:
    for point in points_of(job, task):
        piece, x = _locate(job, point)
        if piece >= 0:
            sums = at(job.masses, task * job.size + piece * job.powers)
            term: Any = job.weights[point] if given(job.weights) else 1.0
            for power in range(job.powers):
                sums[power] += term
                term *= x


@compiled
def gather(job: PieceJob, task: int) -> None:
    for point in points_of(job, task):
        piece, x = _locate(job, point)
        for column in range(job.columns):
            value = 0.0
            if piece >= 0:
                polynomial = at(job.masses, (piece * job.columns + column) * job.powers)
                value = polynomial[job.powers - 1]
                for power in range(job.powers - 2, -1, -1):
                    value = value * x + polynomial[power]
            job.out[point * job.columns + column] = value
