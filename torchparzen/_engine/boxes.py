"""A request for the weighted mean, over the samples, of each one's mass in some boxes."""

from typing import NamedTuple

from torch import Tensor

from torchparzen._engine.pointers import Misfit, require, require_points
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
        """Raise `Misfit` unless every tensor is what a kernel will assume."""
        samples, counts = self.samples, self.counts or (1,)
        require_points("samples", samples, 3)
        require_points("ends", self.ends, 3)
        batch, m, n, d = self.batch, self.ends.shape[1], samples.shape[1], len(counts)
        if min(counts) < 1 or not n:
            raise Misfit(f"A kernel takes samples and intervals, but there are {n} and {counts}.")
        shapes = {
            "ends": (m, 2 * sum(counts)),
            "samples": (n, d),
            "scales": (1 if self.scales.shape[1:2] == (1,) else n, d),
            "shares": (n, 1),
        }
        for name, x in self.tensors.items():
            shape = (1 if len(x) == 1 else batch, *shapes[name])
            require(name, x, shape, samples.dtype, samples.device)
