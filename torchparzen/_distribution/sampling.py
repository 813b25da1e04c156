"""Draws from an estimate: pick a sample, add the kernel's noise, fold into the domain."""

import math

import torch
from torch import Tensor

from torchparzen._estimate import Estimate, flatten_batch
from torchparzen._inputs import exact_matmul, require_memory


def _pick_rows(
    estimate: Estimate, batch: tuple[int, ...], count: int, generator: torch.Generator | None
) -> Tensor:
    samples, shape = estimate.data.samples, (math.prod(batch), count)
    if (weights := estimate.data.weights()) is None:
        return torch.randint(samples.shape[-2], shape, generator=generator, device=samples.device)
    # torch.multinomial stops at 2^24 rows.
    mass = flatten_batch(weights.detach().cumsum(-1), batch, 1).contiguous()
    levels = mass.new_empty(shape).uniform_(generator=generator)
    return torch.searchsorted(mass, (1 - levels) * mass[:, -1:]).clamp_max(mass.shape[1] - 1)


def draw(
    estimate: Estimate, batch: tuple[int, ...], count: int, generator: torch.Generator | None
) -> Tensor:
    """`count` draws for each problem, as (count, *batch, d)."""
    samples, bandwidth = estimate.data.samples, estimate.bandwidth
    size, d = math.prod(batch), samples.shape[-1]
    require_memory(count * size * (3 * d + 2), samples, f"Drawing {count * size:,} points")
    rows = _pick_rows(estimate, batch, count, generator)

    def picked(values: Tensor) -> Tensor:
        values = flatten_batch(values, batch, 2)
        if size == 1:
            return values[0].index_select(0, rows[0])[None]
        return values.take_along_dim(rows[..., None], 1)

    noise = estimate.kernel.draw(samples.new_empty(size * count, d), generator).view(size, count, d)
    if bandwidth.per_sample is not None:
        noise = noise * picked(bandwidth.per_sample[..., None])
    if bandwidth.is_matrix:
        draws = picked(samples) + exact_matmul(noise, flatten_batch(bandwidth.factor, batch, 2).mT)
    else:
        draws = picked(samples).addcmul(noise, flatten_batch(bandwidth.factor, batch, 1)[:, None])
    if estimate.data.domain is not None:
        draws = estimate.data.domain.fold(draws)
    return draws.transpose(0, 1).contiguous().view(count, *batch, d)
