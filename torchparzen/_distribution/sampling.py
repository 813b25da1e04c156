"""Draws from an estimate: pick a sample, add the kernel's noise, fold into the domain."""

import math

import torch
from torch import Tensor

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


def require_room(count: int, samples: Tensor) -> None:
    require_memory(count * (3 * samples.shape[-1] + 2), samples, f"Drawing {count:,} points")


def draw(
    estimate: Estimate, batch: tuple[int, ...], count: int, generator: torch.Generator | None
) -> Tensor:
    """`count` draws for each problem, as (count, *batch, d)."""
    samples, bandwidth = estimate.data.samples, estimate.bandwidth
    size, d = math.prod(batch) * count, samples.shape[-1]
    require_room(size, samples)
    rows = _pick_rows(estimate.data, (*batch, count), generator)
    noise = estimate.kernel.draw(samples.new_empty(size, d), generator).view(*batch, count, d)
    if bandwidth.per_sample is not None:
        noise = noise * take_rows(bandwidth.per_sample[..., None], rows)
    if bandwidth.is_matrix:
        draws = take_rows(samples, rows) + exact_matmul(noise, bandwidth.factor.mT)
    else:
        draws = take_rows(samples, rows).addcmul(noise, bandwidth.factor[..., None, :])
    if estimate.data.domain is not None:
        draws = estimate.data.domain.fold(draws)
    return draws.movedim(-2, 0).contiguous()
