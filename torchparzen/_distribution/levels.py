"""The level above which a share of the mass lies: a quantile of the log density at draws."""

import math
from collections.abc import Callable
from numbers import Integral

import torch
from torch import Tensor

from torchparzen._distribution.sampling import own_generator
from torchparzen._estimate.estimate import Estimate
from torchparzen._inputs import require
from torchparzen._process import interruptibly
from torchparzen._tensors import broadcast_batches, require_memory, widest_float

DRAWS = 2**16
PART = 2**22  # coordinates that are drawn at a time


@torch.no_grad()
def log_level(
    form: Estimate,
    batch: tuple[int, ...],
    draw: Callable[[int, torch.Generator], Tensor],
    log_prob: Callable[[Tensor], Tensor],
    mass: Tensor,
    count: int,
) -> Tensor:
    """For `mass` (*sample, *batch), from `count` draws for each problem."""
    if not isinstance(count, Integral) or isinstance(count, bool) or count < 1:
        raise ValueError(f"draws={count!r} must be a positive whole number.")
    mass = require(mass, (mass > 0) & (mass <= 1), "mass", "it must be above 0 and at most 1")
    shape = broadcast_batches(distribution=batch, mass=mass.shape)
    samples, problems = form.data.samples, math.prod(batch)
    if 0 in shape:
        return samples.new_empty(shape)
    require_memory(4 * problems * count, samples, f"Scoring {count:,} draws for each problem")
    generator, step = own_generator(samples), max(1, PART // (problems * samples.shape[-1]))
    sizes = [min(step, count - start) for start in range(0, count, step)]
    logs = torch.cat([log_prob(draw(size, generator)) for size in sizes])
    ordered = interruptibly(torch.sort, logs, dim=0, descending=True).values
    ranks = ((mass.to(widest_float(mass.device)) * count).ceil().long() - 1).clamp(0, count - 1)
    problem = torch.arange(problems, device=logs.device).view(batch)
    level = ordered.flatten()[ranks * problems + problem]
    if form.kernel.flat or not form.data.continuous:
        # A step of the density must stay in the region however a later call rounds it.
        level = level - torch.finfo(level.dtype).eps ** 0.5
    return level.masked_fill(mass == 1, -math.inf).masked_fill(mass.isnan(), math.nan)
