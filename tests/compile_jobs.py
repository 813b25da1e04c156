"""The launches of the lattice and of the neighbour search, for `compile_ahead`."""

import torch

from torchparzen._engine.backends.cuda import nearest, transfer
from torchparzen._engine.grid import fit_grid


def spreading(d, dtype, n):
    points = torch.zeros(n, d, dtype=dtype)
    grid = fit_grid(points, points[0] + 1, 2**20)
    return transfer.spreading(grid, points, points[:, 0].double())


def gathering(d, dtype, n):
    points = torch.zeros(n, d, dtype=dtype)
    grid = fit_grid(points, points[0] + 1, 2**20)
    return transfer.gathering(grid, torch.zeros(grid.shape).double(), points, moments=True)


def _neighbours(d, dtype, n):
    points = torch.zeros(1 + n % 3, n, d + n % 5, dtype=dtype)
    return list(nearest.launches(points, points, 1 + n // 9, points[..., 0].long()))


def measuring_runs(d, dtype, n):
    return _neighbours(d, dtype, n)[0]


def searching_runs(d, dtype, n):
    return _neighbours(d, dtype, n)[1]


# Each makes a launch from a number of features, a dtype and a size.
JOBS = [
    *((make, d, torch.float32) for make in (spreading, gathering) for d in (1, 3)),
    (spreading, 2, torch.float64),
    (gathering, 2, torch.float64),
    (measuring_runs, 1, torch.float32),
    (searching_runs, 1, torch.float32),
]
