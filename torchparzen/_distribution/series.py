"""The student kernel between two bounds, as a Fourier series.

Its tails reach hundreds of images unless it is narrow, but its Fourier transform falls
exponentially. On an interval of length one, a kernel at x folds to the density::

    1 + 2 Σ_k φ(ω_k h) (cos ω_k x cos ω_k y + sin ω_k x sin ω_k y)

with ω_k = 2πk if the feature is periodic, and otherwise with ω_k = πk and no sines.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._estimate.domain import Axis
from torchparzen._kernels import Student
from torchparzen._tensors import widest_float

TERMS_PER_RING = 200  # that cost about as much as one ring of images
PART = 2**18  # terms × points that are taken at a time


class Series(NamedTuple):
    kernel: Student
    axis: Axis
    centres: Tensor  # (..., n); this and the scales are in lengths of the interval
    scales: Tensor  # (..., n or 1)
    frequencies: Tensor

    @classmethod
    def if_cheaper(
        cls, kernel: Student, axis: Axis, centres: Tensor, scales: Tensor, rings: int
    ) -> Series | None:
        """None for kernels so narrow that their `rings` of images cost less."""
        wide, lowest = widest_float(centres.device), math.pi * (1 + axis.periodic)
        centres, scales = (centres.to(wide) - axis.low) / axis.length, scales.to(wide) / axis.length
        count = kernel.highest_frequency / (lowest * scales.detach().min())
        if not count <= TERMS_PER_RING * rings:
            return None
        steps = torch.arange(1, int(count) + 2, dtype=wide, device=centres.device)
        return cls(kernel, axis, centres, scales, lowest * steps)

    def _terms(self, points: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Some frequencies, and each kernel's coefficients (..., n, k) of cos ωy and sin ωy."""
        points += math.prod(torch.broadcast_shapes(self.centres.shape, self.scales.shape))
        for omega in self.frequencies.split(max(1, PART // points)):
            size = 2 * self.kernel.fourier_transform(self.scales[..., None] * omega)
            phase = self.centres[..., None] * omega
            yield omega, size * phase.cos(), size * phase.sin()

    def mass(self, start: Tensor, stop: Tensor, shares: Tensor | None) -> Tensor:
        """Of the kernels' mixture with `shares` (..., n), in intervals (..., m)."""

        def mixed(coefficients: Tensor) -> Tensor:
            if shares is None:
                return coefficients.mean(-2, keepdim=True)
            return (coefficients * shares[..., None]).sum(-2, keepdim=True)

        start, stop = start.to(self.centres), stop.to(self.centres)
        half = (stop - start) / (2 * self.axis.length)
        middle, mass = (start - self.axis.low) / self.axis.length + half, 2 * half
        mass = mass if shares is None else mass * shares.sum(-1, keepdim=True)
        for omega, cosines, sines in self._terms(half.numel()):
            wave = mixed(cosines) * (middle[..., None] * omega).cos()
            if self.axis.periodic:
                wave = wave + mixed(sines) * (middle[..., None] * omega).sin()
            mass = mass + (wave * (half[..., None] * omega).sin() * (2 / omega)).sum(-1)
        return mass

    def moments(self) -> tuple[Tensor, Tensor]:
        """Each kernel's mean and variance."""
        first, second = self.centres.new_tensor(1 / 2), self.centres.new_tensor(1 / 3)
        for omega, cosines, sines in self._terms(0):
            # The integrals of y and y² times the waves, at whose ends the sines vanish.
            at_end = omega.cos()
            first = first + (cosines * ((at_end - 1) / omega**2)).sum(-1)
            second = second + (cosines * (2 * at_end / omega**2)).sum(-1)
            if self.axis.periodic:
                odd = (sines / omega).sum(-1)
                first, second = first - odd, second - odd
        return self.axis.low + self.axis.length * first, self.axis.length**2 * (second - first**2)
