"""The mass of boxes under Gaussian windows with a full matrix.

All windows share one correlation matrix R, so a pair of a box and a sample is a box in standard
units under R. Up to three features, Plackett's identity makes that an integral along one line.
With more, Genz's separation of variables makes it an integral over a cube, taken at Sobol's points.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy from scipy.stats import qmc

from torchparzen._compat import readable, uncompiled
from torchparzen._engine import detached, map_queries
from torchparzen._estimate.estimate import Estimate
from torchparzen._kernels import GAUSSIAN
from torchparzen._process import search_sorted
from torchparzen._tensors import broadcast_batches, require_memory, take_rows, widest_float

FAR = 40.0  # deviations that stand for infinity, whose gradients are NaN
REACH = 7.0  # deviations from every sample, beyond which an image of a box is left out
MOST_IMAGES = 4096  # of one box
CUBE_POINTS = 2**17  # that the samples share by their weights, besides one each
BLOCK = 2**17  # numbers in a table for one box and some of the samples
AXES = ("mc", "nd", "nd", "nc")  # of the corners, the samples, their deviations and their shares

below = torch.special.ndtr


def _standardised(corners: Tensor, samples: Tensor, deviations: Tensor) -> Tensor:
    """The limits for each pair, as (batch, m, n, 2, d)."""
    ends = corners.unflatten(-1, (2, -1))[:, :, None]
    endless, scale = ends.isinf(), deviations[:, None, :, None]
    offsets, far = ends.masked_fill(endless, 0) - samples[:, None, :, None], FAR * scale.detach()
    return (offsets.clamp(-far, far) / scale).where(~endless, FAR * ends.detach().sign())


def _orders(d: int) -> list[list[int]]:
    """Each pair of features, followed by the other one."""
    return [[0, 1]] if d == 2 else [[0, 1, 2], [0, 2, 1], [1, 2, 0]]


def _path(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes on the line from no correlation to R = rows rowsᵀ, for each of the `_orders`.

    Gives the Cholesky factors (*batch, orders, nodes, d, d) and the weights of the nodes. The
    integrand is singular just past the end, by R's least eigenvalue, so nodes crowd towards it.
    """
    d = rows.shape[-1]
    eye, fixed = torch.eye(d, dtype=rows.dtype, device=rows.device), detached(rows)
    gap = torch.linalg.solve_triangular(fixed, eye, upper=False).square().sum((-2, -1)) ** -1
    gap = gap.clamp_min(torch.finfo(gap.dtype).eps ** 1.25)[..., None]
    span = gap.reciprocal().log1p()
    count = 8 + 3 * math.ceil(span.nan_to_num().max().item()) if readable(span) else 96
    nodes, weights = (rows.new_tensor(x) for x in np.polynomial.legendre.leggauss(count))
    left = gap * (span * (1 + nodes) / 2).expm1()  # of the way to R
    weights, left = weights * (left + gap) * span / 2, left[..., None, None]
    # A root of (1 - left) R + left I, since forming R would lose its least eigenvalue.
    root = torch.cat([(1 - left).sqrt() * rows[..., None, :, :], left.sqrt() * eye], -1)
    upper = torch.linalg.qr(torch.stack([root[..., order, :] for order in _orders(d)], -4).mT).R
    factors = upper.mT * upper.diagonal(dim1=-2, dim2=-1).sign()[..., None, :]
    slopes = torch.stack(
        [(rows[..., i, :] * rows[..., j, :]).sum(-1) for i, j, *_ in _orders(d)], -1
    )
    return factors, slopes[..., None] * weights[..., None, :] / (2 * math.pi * factors[..., 1, 1])


def _along_path(
    corners: Tensor,
    samples: Tensor,
    deviations: Tensor,
    shares: Tensor,
    factors: Tensor,
    weights: Tensor,
) -> Tensor:
    """The mass without correlation, plus the integral of its derivative along the `_path`.

    The derivative by one correlation is those two features' density at the box's four corners,
    with signs, times the chance that the third is then within its limits.
    """
    ends = _standardised(corners, samples, deviations)
    mass = (below(ends[..., 1, :]) - below(ends[..., 0, :])).prod(-1)
    for place, (i, j, *others) in enumerate(_orders(samples.shape[-1])):
        tril = factors[:, place, None, None]
        for side_i, side_j in itertools.product((0, 1), repeat=2):
            first = ends[..., side_i, i, None]
            second = (ends[..., side_j, j, None] - tril[..., 1, 0] * first) / tril[..., 1, 1]
            # Clamped, as an exponential that underflows is many times slower.
            term = ((first.square() + second.square()).clamp_max(150) / -2).exp()
            for k in others:
                mean = tril[..., 2, 0] * first + tril[..., 2, 1] * second
                low, high = ((ends[..., side, k, None] - mean) / tril[..., 2, 2] for side in (0, 1))
                term = term * (below(high) - below(low))
            term = (term * weights[:, place, None, None]).sum(-1)
            mass = mass + term if side_i == side_j else mass - term
    return (mass * shares.mT).sum(-1)


def _over_cube(
    corners: Tensor, samples: Tensor, deviations: Tensor, shares: Tensor, cube: Tensor, rows: Tensor
) -> Tensor:
    """The product of each feature's chance, given the earlier ones at a point of the `cube`."""
    ends, eps = _standardised(corners, samples, deviations), torch.finfo(samples.dtype).eps
    mass, tril, means = shares.mT, rows[:, None, None], torch.zeros_like(ends[..., 0, :])
    for k in range(samples.shape[-1]):
        limits = (ends[..., k] - means[..., :1]) / tril[..., k, k, None]
        low, high = GAUSSIAN.survival(-limits).unbind(-1)
        mass = mass * (high - low)
        if k < cube.shape[-1]:
            noise = torch.special.ndtri(low.lerp(high, cube[:, None, :, k]).clamp(eps, 1 - eps))
            means = means[..., 1:] + tril[..., k + 1 :, k] * noise[..., None]
    return mass.sum(-1)


@functools.lru_cache(1)
def _sobol(count: int, d: int) -> np.ndarray:
    return qmc.Sobol(d, seed=0).random_base2(math.ceil(math.log2(count)))[:count]


def _repeated(samples: Tensor, deviations: Tensor, shares: Tensor) -> list[Tensor]:
    """Each sample once for each of its points in the cube, and those points."""
    n, d = samples.shape[-2:]
    batch = broadcast_batches(x=samples.shape[:-2], h=deviations.shape[:-2], w=shares.shape[:-2])
    require_memory(3 * d * math.prod(batch) * (CUBE_POINTS + n), samples, "box_prob for this batch")
    mass = shares.detach()[..., 0].cumsum(-1)
    slots = torch.arange(CUBE_POINTS + n, device=samples.device)
    stops = (CUBE_POINTS * (mass / mass[..., -1:]).nan_to_num(1)).long() + slots[1 : n + 1]
    counts = stops.diff(prepend=torch.zeros_like(stops[..., :1]))[..., None]
    rows = search_sorted(stops, slots.expand(*stops.shape[:-1], -1).contiguous(), right=True)
    parts = [
        take_rows(x, rows.expand(*broadcast_batches(x=x.shape[:-2], w=rows.shape[:-1]), -1))
        for x in (samples, deviations, shares / counts)
    ]
    return [*parts, samples.new_tensor(_sobol(len(slots), d - 1))]


def _images(intervals: list[Tensor], samples: Tensor, deviations: Tensor) -> Iterator[Tensor]:
    """The corners (*batch, m, 2 d) of the boxes that fold onto the given ones, and matter."""
    choices = []
    for k, ends in enumerate(intervals):
        first, *others = ends.unbind(-2)
        if others and readable(ends, samples, deviations):
            centres, reach = samples.detach()[..., k], REACH * deviations.detach()[..., k]
            low, high = (centres - reach).min(), (centres + reach).max()
            others = [x for x in others if ((x[..., 0] < high) & (x[..., 1] > low)).any()]
        choices.append([first, *others])
    if math.prod(map(len, choices)) > MOST_IMAGES:
        raise ValueError(
            f"With a bandwidth matrix, these bounds give each box over {MOST_IMAGES} images. Use "
            "one length for each feature, which takes any number of bounds."
        )
    return (torch.stack(sides, -1).flatten(-2) for sides in itertools.product(*choices))


@uncompiled("box_prob integrates a full bandwidth matrix by a rule that it fits to the values.")
def tilted_mass(estimate: Estimate, shares: Tensor | None, intervals: list[Tensor]) -> Tensor:
    """Each feature has `intervals` (*batch, m, count, 2): that of a box, then its images."""
    like = intervals[0][..., 0, 0]
    batch = broadcast_batches(samples=estimate.batch_shape, x=like.shape[:-1])
    if 0 in batch or like.numel() == 0:
        return like.new_zeros(*batch, like.shape[-1])
    wide = widest_float(like.device)
    samples, window = estimate.data.samples.to(wide), estimate.bandwidth.to(wide)
    n, d = samples.shape[-2:]
    factors = samples.new_ones(n) if window.per_sample is None else window.per_sample
    deviations = window.scale[..., None, :] * factors[..., None]
    shares = samples.new_full((n, 1), 1 / n) if shares is None else shares[..., None]
    missing = torch.cat(intervals, -2).isnan().flatten(-2).any(-1)
    intervals = [x.to(wide).masked_fill(missing[..., None, None], 0) for x in intervals]
    boxes, rows = _images(intervals, samples, deviations), window.factor / window.scale[..., None]

    formula: Callable[..., Tensor]
    shared: Any
    if d <= 3:
        formula, own, shared = _along_path, [samples, deviations, shares], _path(rows)
        axes, bulk = (*AXES, "okdd", "ok"), shared[1].shape[-1]
    else:
        formula, own, shared = _over_cube, _repeated(samples, deviations, shares), [rows]
        axes, bulk = (*AXES, "nc", "dd"), 2
    blocks = list(zip(*(x.split(max(1, BLOCK // (bulk * d)), -2) for x in own), strict=True))
    mass: Any = sum(
        map_queries(formula, [corners, *block, *shared], axes, bulk)
        for corners in boxes
        for block in blocks
    )
    return mass.to(like.dtype).clamp(0, 1).masked_fill(missing, math.nan)
