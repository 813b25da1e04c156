"""The launches of the lattice, of neighbours and of masses, for `compile_ahead`."""

import torch

from torchparzen._engine import Boxes
from torchparzen._engine.backends.cuda import at_once, masses, nearest, transfer
from torchparzen._engine.grid import fit_grid
from torchparzen._engine.problem import Pairs
from torchparzen._kernels import GAUSSIAN, KERNELS


def spreading(d, dtype, n):
    points = torch.zeros(n, d, dtype=dtype)
    grid = fit_grid(points, points[0] + 1, 2**20)
    return transfer.spreading(grid, points, points[:, 0].double())


def gathering(d, dtype, n):
    points = torch.zeros(n, d, dtype=dtype)
    grid = fit_grid(points, points[0] + 1, 2**20)
    return transfer.gathering(grid, torch.zeros(grid.shape).double(), points, moments=True)


def spreading_level(d, dtype, n):
    points = torch.zeros(n, d, dtype=dtype)
    grid, ones = fit_grid(points, points[0] + 1, 2**20), torch.ones(n).double()
    return transfer.spreading(grid, points, ones, sharpness=ones)


def gathering_level(d, dtype, n):
    points = torch.zeros(n, d, dtype=dtype)
    grid, ones = fit_grid(points, points[0] + 1, 2**20), torch.ones(n).double()
    return transfer.gathering(grid, torch.zeros(grid.shape).double(), points, True, ones)


def _neighbours(d, dtype, n):
    points = torch.zeros(1 + n % 3, n, d + n % 5, dtype=dtype)
    return list(nearest.launches(points, points, 1 + n // 9, points[..., 0].long()))


def measuring_runs(d, dtype, n):
    return _neighbours(d, dtype, n)[0]


def searching_runs(d, dtype, n):
    return _neighbours(d, dtype, n)[1]


def _masses(kernel, counts, dtype, m, n, per_sample=False):
    batch, each = 1 + n % 3, counts or (1,)
    ends = torch.zeros(batch, m, 2 * sum(each), dtype=dtype)
    samples = torch.ones(batch, n + 1, len(each), dtype=dtype)
    scales = samples if per_sample else samples[:, :1]
    return masses.prepare(Boxes(KERNELS[kernel], counts, ends, samples, scales, None))


def half_lines(kernel, dtype, n):
    return _masses(kernel, None, dtype, 512 + n, n)


def few_half_lines(kernel, dtype, n):
    return _masses(kernel, None, dtype, 1 + n % 16, 1000 + n, per_sample=True)


def boxes(kernel, dtype, n):
    return _masses(kernel, (1, 1 + n % 7, 3)[: 1 + n % 3], dtype, 512 + n, n, per_sample=True)


def evaluating(d, dtype, n, needs=(True,) * 4):
    points = torch.zeros(n % 1000, d, dtype=dtype)
    pairs = Pairs(points, points, points[0], points[:, 0])
    return pairs, at_once.evaluating(GAUSSIAN, pairs, (), 0.5 * n, needs)


def small_value(d, dtype, n):
    return evaluating(d, dtype, n, ())[1][0]


def small_forward(d, dtype, n):
    return evaluating(d, dtype, n)[1][0]


def small_backward(d, dtype, n):
    pairs, (_, results, kept) = evaluating(d, dtype, n)
    return at_once.pulling(GAUSSIAN, pairs, kept, results, (True,) * 4)[0]


# Each makes a launch from a number of features or a kernel, a dtype and a size.
JOBS = [
    (small_value, 64, torch.float32),
    (small_forward, 3, torch.float32),
    (small_backward, 3, torch.float32),
    (small_backward, 9, torch.float64),
    *((make, d, torch.float32) for make in (spreading, gathering) for d in (1, 2, 3)),
    *((make, d, torch.float32) for make in (spreading_level, gathering_level) for d in (1, 3)),
    (spreading, 2, torch.float64),
    (gathering, 2, torch.float64),
    *((half_lines, kernel, torch.float32) for kernel in ("gaussian", "exponential", "cosine")),
    (half_lines, "student", torch.float32),
    (few_half_lines, "gaussian", torch.float32),
    (boxes, "gaussian", torch.float64),
    (boxes, "gaussian", torch.float32),
    (measuring_runs, 1, torch.float32),
    (searching_runs, 1, torch.float32),
]
# Each kind of job, for one card or another.
SAMPLE_JOBS = {
    80: [(small_forward, 3, torch.float32), (boxes, "gaussian", torch.float32)],
    89: [(spreading_level, 1, torch.float32), (gathering_level, 1, torch.float32)],
    90: [
        (small_backward, 3, torch.float32),
        (spreading, 3, torch.float32),
        (gathering, 3, torch.float32),
        (half_lines, "student", torch.float32),
        (measuring_runs, 1, torch.float32),
        (searching_runs, 1, torch.float32),
    ],
    "gfx942": [(spreading, 2, torch.float32), (few_half_lines, "gaussian", torch.float32)],
}
