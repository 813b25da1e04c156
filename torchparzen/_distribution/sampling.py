"""Draws from an estimate: pick a sample, add the kernel's noise, fold into the domain."""

import math

import torch
from torch import Tensor

from torchparzen._distribution.categories import redrawn
from torchparzen._distribution.directions import draw_about
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Estimate
from torchparzen._process import search_sorted
from torchparzen._tensors import exact_matmul, require_memory, take_rows


def _search(mass: Tensor, levels: Tensor) -> Tensor:
    """`searchsorted` in mass (..., n) for levels (*batch, count), without expanding the mass."""
    axes = levels.ndim - 1
    sizes = (1,) * (levels.ndim - mass.ndim) + tuple(mass.shape[:-1])
    shared = [axis for axis in range(axes) if sizes[axis] == 1]
    own = axes - len(shared)
    levels = levels.movedim(shared, list(range(own, axes)))
    mass = mass.reshape(*levels.shape[:own], mass.shape[-1])
    found = search_sorted(mass.contiguous(), levels.flatten(own).contiguous())
    return found.view(levels.shape).movedim(list(range(own, axes)), shared)


def _pick_rows(data: Data, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
    n = data.samples.shape[-2]
    if (shares := data.shares()) is None:
        return torch.randint(n, shape, generator=generator, device=data.samples.device)
    # torch.multinomial stops at 2^24 rows.
    mass = shares.detach().cumsum(-1)
    levels = mass.new_empty(shape).uniform_(generator=generator)
    return _search(mass, (1 - levels) * mass[..., -1:]).clamp_max(n - 1)


def own_generator(like: Tensor) -> torch.Generator:
    """For draws that are the same at each call, and leave torch's random state alone."""
    # Not a seed that users pick, or the draws would repeat the noise in their samples.
    return torch.Generator(like.device).manual_seed(0x5EED_1E7E1)


def require_room(count: int, samples: Tensor) -> None:
    require_memory(count * (3 * samples.shape[-1] + 2), samples, f"Drawing {count:,} points")


def draw(
    estimate: Estimate, batch: tuple[int, ...], count: int, generator: torch.Generator | None
) -> Tensor:
    """`count` draws for each problem, as (count, *batch, d)."""
    data = estimate.data
    require_room(math.prod(batch) * count, data.samples)
    rows = _pick_rows(data, (*batch, count), generator)
    centres = take_rows(data.samples, rows)
    if not data.categorical:
        return _moved(estimate, centres, rows, generator).movedim(-2, 0).contiguous()
    columns = dict(zip(data.categorical, redrawn(estimate, centres, generator), strict=True))
    if numbers := data.continuous:
        moved = _moved(estimate.select(numbers), centres[..., numbers], rows, generator)
        columns.update(zip(numbers, moved.unbind(-1), strict=True))
    return torch.stack([columns[k].movedim(-1, 0) for k in sorted(columns)], -1)


def _moved(
    estimate: Estimate, centres: Tensor, rows: Tensor, generator: torch.Generator | None
) -> Tensor:
    """The samples `rows`, which are `centres` (*batch, count, d), with their kernels' noise."""
    if estimate.data.spherical:
        return draw_about(estimate, centres, rows, generator)
    bandwidth, domain = estimate.bandwidth, estimate.data.domain
    scratch = centres.new_empty(rows.numel(), centres.shape[-1])
    noise = estimate.kernel.draw(scratch, generator).view(centres.shape)
    if bandwidth.per_sample is not None:
        noise = noise * take_rows(bandwidth.per_sample[..., None], rows)
    if bandwidth.is_matrix:
        draws = centres + exact_matmul(noise, bandwidth.factor.mT)
    else:
        draws = centres.addcmul(noise, bandwidth.factor[..., None, :])
    return draws if domain is None else domain.fold(draws)
