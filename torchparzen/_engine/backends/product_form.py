"""Squared distances as ‖a‖² + ‖b‖² - 2 a·b, and when not to trust them.

In high dimension a matrix product is several times faster than differences, but it
cancels: its error grows with the norms, not with the distance. The fused back ends
test every pair against `is_doubtful` and measure the doubtful ones again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchparzen._engine.problem import Pairs, batch_shape_of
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
    """Up to 64 values of each feature, ascending on axis -2, drawn where the weight is.

    The result has the samples' batch shape: weightings that share samples share it too.
    """
    probes = 64
    if log_weights is None:
        return samples[..., :: -(-samples.shape[-2] // probes), :].sort(-2).values
    shares, rows_shape = log_weights.softmax(-1), samples.shape[:-1]
    shares = shares.expand(batch_shape_of((shares, samples), ("n", "nd")) + rows_shape[-1:])
    shares = shares.sum_to_size(rows_shape)
    # Integers, because a GPU's floating cumulative sum differs from run to run.
    mass = (shares * 2**32).long().cumsum(-1)
    levels = torch.arange(1, 2 * probes, 2, device=mass.device) * mass[..., -1:] // (2 * probes)
    rows = torch.searchsorted(mass, levels).clamp_max(mass.shape[-1] - 1)
    return samples.take_along_dim(rows[..., None], -2).sort(-2).values


def weighty_values(pairs: Pairs) -> Tensor:
    """The `typical_values` of the samples, under the weights of samples and of pairs."""
    logs = pairs.log_weights
    if pairs.pair_log_weights is not None:
        # A few queries' weights show well enough which samples are padding.
        some = pairs.pair_log_weights[:, :: -(-pairs.queries.shape[1] // 4)].amax(1)
        logs = some if logs is None else some + logs
    return typical_values(pairs.samples, logs)


def trimmed_mean(values: Tensor) -> Tensor:
    trim = (values.shape[1] + 5) // 8
    return values[:, trim : values.shape[1] - trim].mean(1, keepdim=True)


def centre(pairs: Pairs) -> Tensor:
    """A point (batch or 1, 1, d) amid the samples, which a few outliers cannot move."""
    return trimmed_mean(weighty_values(pairs))


def standardise(pairs: Pairs) -> tuple[Tensor, Tensor]:
    """The queries and the samples, centred on the samples and in bandwidths."""
    origin, width = centre(pairs), pairs.width[:, None]
    return (pairs.queries - origin) / width, (pairs.samples - origin) / width
