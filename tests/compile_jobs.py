"""The launches of the lattice and of the neighbour search, for `compile_ahead`."""

import torch

from torchparzen._engine import Pairs
from torchparzen._engine.backends.cuda import nearest, transfer
from torchparzen._engine.grid import fit_grid
from torchparzen._engine.sweep import Sweep
from torchparzen._kernels import GAUSSIAN


def spreading(d, dtype, n):
    points = torch.zeros(n, d, dtype=dtype)
    grid = fit_grid(points, points[0] + 1, 2**20)
    return transfer.spreading(grid, points, points[:, 0].double())


def gathering(d, dtype, n):
    points = torch.zeros(n, d, dtype=dtype)
    grid = fit_grid(points, points[0] + 1, 2**20)
    return transfer.gathering(grid, torch.zeros(grid.shape).double(), points, moments=True)


def searching(k, dtype, n):
    points = torch.zeros(1 + n % 3, n, 1 + n % 5, dtype=dtype)
    sweep = Sweep(GAUSSIAN, Pairs(points, points, points[:, 0] + 1))
    return nearest.searching(sweep, k or 1, None if k else points[..., 0].contiguous())


# Each makes a launch from a number, a dtype and a size. With k = 0 it is the search's second.
JOBS = [
    *((make, d, torch.float32) for make in (spreading, gathering) for d in (1, 2, 3)),
    (spreading, 2, torch.float64),
    (gathering, 2, torch.float64),
    (searching, 32, torch.float32),
    (searching, 0, torch.float32),
]
