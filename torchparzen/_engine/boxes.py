"""A request for the weighted mean, over the samples, of each one's mass in some boxes."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._kernels import Kernel


class Boxes(NamedTuple):
    """A sample's mass is the product, over the features, of its mass in some intervals.

    A row of `ends` lists the (low, high) of each interval, feature after feature, and `counts`
    says how many intervals each feature has. With no `counts` there is one feature, and a row is a
    half-line: a finite point, then 1 for the mass below it or -1 for the mass above.
    """

    kernel: Kernel
    counts: tuple[int, ...] | None
    ends: Tensor  # (batch, m, columns)
    samples: Tensor  # (batch, n, d)
    scales: Tensor  # (batch, n or 1, d)
    shares: Tensor | None  # (batch, n, 1), summing to one; None if they are equal

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in self._asdict().items() if isinstance(x, Tensor)}

    @property
    def batch(self) -> int:
        return max(len(x) for x in self.tensors.values())

    def check(self) -> None:
        """Raise unless every tensor has the device, dtype and shape that a kernel will assume."""
        samples, counts = self.samples, self.counts or (1,)
        if samples.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"samples is {samples.dtype}, but the kernels take float32 or float64.")
        batch, n, d = self.batch, samples.shape[1], len(counts)
        shapes = {
            "ends": [(self.ends.shape[1], 2 * sum(counts))],
            "samples": [(n, d)],
            "scales": [(n, d), (1, d)],
            "shares": [(n, 1)],
        }
        for name, x in self.tensors.items():
            fits = len(x) in (1, batch) and x.shape[1:] in shapes[name]
            if not fits or x.dtype != samples.dtype or x.device != samples.device:
                raise ValueError(
                    f"{name} is {x.dtype} of shape {tuple(x.shape)} on {x.device}, but a kernel "
                    f"takes {samples.dtype} of shape {(batch, *shapes[name][0])} on "
                    f"{samples.device}."
                )
