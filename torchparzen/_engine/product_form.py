"""Squared distances as ‖a‖² + ‖b‖² - 2 a·b, and when not to trust them.

In high dimension a matrix product is several times faster than differences, but it
cancels: its error grows with the norms, not with the distance. The fused back ends
test every pair against `is_doubtful` and measure the doubtful ones again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchparzen._engine.problem import Pairs
from torchparzen._kernels import GAUSSIAN, Kernel

FEATURE_BLOCK = 64  # features summed in one run, which bounds the rounding error


class Trust(NamedTuple):
    """The constants of `is_doubtful` for one kernel and dtype."""

    error: float  # the error of a squared distance, over the sum of the two squared norms
    margin: float  # how many errors must lie between a distance and a sensitive spot
    slack: float  # squared distance by which a smooth kernel may fall short of the margin


def trust(kernel: Kernel, dtype: torch.dtype) -> Trust:
    error = 5 * torch.finfo(dtype).eps
    if dtype == torch.float64:
        return Trust(error, 1e11, 0.0)
    return Trust(error, 1e5, 10.0 if kernel is GAUSSIAN else 0.0)


def is_doubtful(t: Any, error: Any, margin: Any, slack: Any, compact: Any) -> Any:
    """Whether an error of this size in `t` could break the accuracy promise.

    An overflowed `t` is NaN, and doubtful.
    """
    # Nearly coincident points lose the direction between them, whatever the kernel.
    sound = t > 0.02 * margin * error
    if compact:
        sound = (t > 1.0 + error) | (sound & (t < 1.0 - margin * error))
    else:
        sound = sound & (t > margin * error - slack)
    return ~sound


def typical_values(samples: Tensor, log_weights: Tensor | None) -> Tensor:
    """Up to 64 values of each feature, ascending on axis -2, drawn where the weight is."""
    probes = 64
    if log_weights is None:
        return samples[..., :: -(-samples.shape[-2] // probes), :].sort(-2).values
    # Integers, because a GPU's floating cumulative sum differs from run to run.
    mass = (log_weights.softmax(-1) * 2**40).long().cumsum(-1)
    levels = torch.arange(1, 2 * probes, 2, device=mass.device) * mass[..., -1:] // (2 * probes)
    rows = torch.searchsorted(mass, levels).clamp_max(mass.shape[-1] - 1)
    return samples.take_along_dim(rows[..., None], -2).sort(-2).values


def centre(samples: Tensor, log_weights: Tensor | None) -> Tensor:
    """A trimmed mean (batch, 1, d) of the samples, which a few outliers cannot move."""
    values = typical_values(samples, log_weights)
    trim = (values.shape[1] + 5) // 8
    return values[:, trim : values.shape[1] - trim].mean(1, keepdim=True)


def standardise(pairs: Pairs) -> tuple[Tensor, Tensor]:
    """The queries and the samples, centred on the samples and in bandwidths."""
    origin, width = centre(pairs.samples, pairs.log_weights), pairs.width[:, None]
    return (pairs.queries - origin).div_(width), (pairs.samples - origin).div_(width)
