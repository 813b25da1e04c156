"""An estimate's log density as a landscape to climb, measured in its own windows."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._distribution.intervals import axes_of
from torchparzen._estimate.categories import of_features
from torchparzen._estimate.estimate import Estimate
from torchparzen._estimate.whitening import median_row
from torchparzen._tensors import widest_float

# Where these kernels end they have a crease, which can part two peaks however near they are.
CREASED = ("cosine", "epanechnikov", "linear")
FINE = 0.25  # times the usual steps and cells, on a landscape with creases


def _plain_copy(estimate: Estimate) -> Estimate:
    """Of the rows that have weight, in the widest dtype, and free of graphs."""
    data, window = estimate.data, estimate.bandwidth
    wide = widest_float(data.samples.device)
    rows = slice(None) if data.log_weights is None else data.log_weights > -math.inf
    factors = None if window.per_sample is None else window.per_sample.detach()[rows].clone()
    window = Bandwidth.unchecked(window.factor.detach().clone(), window.is_matrix, factors)
    return replace(estimate, data=data.copied(lambda x: x[rows]), bandwidth=window).to(wide)


class Landscape:
    """Points are in the data's units. Steps and slopes are in deviations of the shared window.

    A point may stray over a bound, where the landscape goes on as its mirror image.
    """

    def __init__(self, estimate: Estimate) -> None:
        self.estimate = estimate = _plain_copy(estimate)
        self.data = data = estimate.data
        d, numbers = data.samples.shape[-1], max(len(data.continuous), 1)
        tril = (
            of_features(data, estimate.bandwidth, list(range(d))).scale_tril
            if data.categorical
            else estimate.bandwidth.scale_tril
        )
        self.tril = tril * estimate.kernel.variance(numbers) ** 0.5
        if data.spherical:  # however wide the window, a step of a radian is a long one
            self.tril = self.tril.clamp_max(1)
        self.is_free = data.samples.new_tensor([k in data.continuous for k in range(d)])
        self.origin = median_row(data.samples, data.log_weights)
        factors = estimate.bandwidth.per_sample
        self.sample_widths = torch.ones_like(data.samples[:, 0]) if factors is None else factors
        self.root_d = numbers**0.5
        self.fineness = FINE if estimate.kernel.name in CREASED else 1.0
        self.noise = torch.finfo(tril.dtype).eps ** 0.55  # in a height, by the accuracy promise
        bits = np.random.default_rng(0).integers(2**62, size=d + 1) | 1
        self._hash = torch.tensor(bits, device=tril.device)

    def folded(self, x: Tensor) -> Tensor:
        if self.data.spherical:
            return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        return x if self.data.domain is None else self.data.domain.fold(x)

    def moved(self, x: Tensor, steps: Tensor) -> Tensor:
        x = x + (steps * self.is_free) @ self.tril.mT
        return self.folded(x) if self.data.spherical else x

    def height(self, x: Tensor) -> Tensor:
        return self.estimate.log_density(self.folded(x))

    def height_and_slope(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            height = self.height(x := x.detach().requires_grad_())
            (slope,) = torch.autograd.grad(height.sum(), x)
        return height.detach(), (slope * self.is_free) @ self.tril

    def widths(self, x: Tensor) -> Tensor:
        """The per-sample factor that prevails at each point."""
        if (factors := self.estimate.bandwidth.per_sample) is None:
            return torch.ones_like(x[:, 0])
        logs = self.estimate.local_mean(factors.log()[:, None], self.folded(x))
        return logs[:, 0].nan_to_num().exp()

    def whitened(self, offsets: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.tril.mT, offsets, upper=True, left=False)

    def offsets(self, start: Tensor, stop: Tensor) -> Tensor:
        """The shortest way between points, which may cross the cut of a periodic feature."""
        offsets = stop - start
        for k, axis in enumerate(axes_of(self.estimate)):
            if axis.periodic:
                offsets[..., k] -= axis.length * (offsets[..., k] / axis.length).round()
        return offsets

    def chart(self, x: Tensor) -> Tensor:
        """Coordinates in which points are near each other if they are in the landscape."""
        x = self.folded(x)
        plain, circles = (x - self.origin) * self.is_free, []
        for k, axis in enumerate(axes_of(self.estimate)):
            if axis.periodic:
                angle = plain[:, k] * (2 * math.pi / axis.length)
                radius = axis.length / (2 * math.pi * self.tril[k].norm())
                circles += [radius * angle.cos(), radius * angle.sin()]
                plain[:, k] = 0
        return torch.column_stack(
            [self.whitened(plain), *circles, 100 * x[:, self.data.categorical]]
        )

    def one_for_each_cell(self, x: Tensor, widths: Tensor, merit: Tensor, size: float) -> Tensor:
        """Cut space into cells, and give the index of the row of highest `merit` in each.

        A cell's diagonal is at most `size` times its rows' widths.
        """
        octaves = widths.log2().floor()[:, None]
        cells = self.whitened(x - self.origin) * (self.root_d / size) / octaves.exp2()
        cells = cells.round().clamp(-(2.0**62), 2.0**62).where(self.is_free > 0, x)
        keys = (torch.cat([cells, octaves], 1).long() * self._hash).sum(1)
        order = merit.argsort(descending=True, stable=True)
        keys, places = keys[order].sort(stable=True)
        return order[places[keys.diff(prepend=keys[:1] - 1) != 0]]
