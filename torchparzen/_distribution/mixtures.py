"""What a `Parzen` stands for: an estimate, or an estimate given the values of some features."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchparzen._compat import is_traced, transformed
from torchparzen._distribution import categories, moments, sampling
from torchparzen._distribution.conditional import Conditional
from torchparzen._distribution.moments import Moment
from torchparzen._distribution.shapes import over_points
from torchparzen._estimate.estimate import Estimate


class Mixture:
    """An estimate as a mixture of kernels, one at each sample.

    `form` has the kernel, the bandwidth and the features, and is always at hand. `estimate` has the
    weights and the centres too, which a conditional must first work out.
    """

    def __init__(self, form: Estimate) -> None:
        self.form = form

    @property
    def estimate(self) -> Estimate:
        return self.form

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.form.batch_shape

    @property
    def centres(self) -> Tensor:
        return self.form.data.samples

    @property
    def weight_sources(self) -> Sequence[Tensor | None]:
        """The tensors on which the choice of a kernel depends."""
        return [self.form.data.log_weights]

    def log_density(self, points: Tensor) -> Tensor:
        """At points (*sample, *batch, d)."""
        estimate = self.estimate.to(points.dtype)
        return over_points(estimate.at, points, len(estimate.batch_shape))

    def draw(self, batch: tuple[int, ...], count: int, generator: torch.Generator | None) -> Tensor:
        return sampling.draw(self.estimate, batch, count, generator)

    def moment(self, which: Moment) -> Tensor:
        return moments.moment(self.form, which)

    def marginal(self, features: list[int], is_scalar: bool) -> Mixture:
        part = self.form.select(features)
        return Mixture(replace(part, data=replace(part.data, is_scalar=is_scalar)))

    def observed_shares(self, feature: int) -> Tensor:
        return categories.observed_shares(self.form.data, feature)

    def rank_probabilities(self) -> Tensor:
        return categories.rank_probabilities(self.form)


class ConditionalMixture(Mixture):
    """It writes out its weights, a table of values × samples, only for what needs them all."""

    def __init__(self, conditional: Conditional) -> None:
        super().__init__(conditional.rest)
        self.conditional = conditional
        self.written_out: Estimate | None = None

    @property
    def estimate(self) -> Estimate:
        if self.written_out is not None:
            return self.written_out
        conditional = self.conditional
        if is_traced() or transformed():  # their tensors must not outlive them
            return conditional.written_out(conditional.values)
        # Later uses may want the graph, whatever the mode of this one.
        with torch.inference_mode(False), torch.enable_grad():
            self.written_out = conditional.written_out(conditional.values)
        return self.written_out

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.conditional.batch_shape

    @property
    def centres(self) -> Tensor:
        return (self.form if self.conditional.slope is None else self.estimate).data.samples

    @property
    def weight_sources(self) -> Sequence[Tensor | None]:
        return [self.conditional.values, *self.conditional.given.tensors]

    def log_density(self, points: Tensor) -> Tensor:
        if self.conditional.follows_from_sums:
            return self.conditional.log_density(points)
        return super().log_density(points)

    def draw(self, batch: tuple[int, ...], count: int, generator: torch.Generator | None) -> Tensor:
        if self.conditional.is_small:
            return super().draw(batch, count, generator)
        return self.conditional.draw(batch, count, generator)

    def moment(self, which: Moment) -> Tensor:
        return self.conditional.moment(which)

    def marginal(self, features: list[int], is_scalar: bool) -> Mixture:
        return ConditionalMixture(self.conditional.marginal(features, is_scalar))

    def observed_shares(self, feature: int) -> Tensor:
        return self.conditional.observed_shares(feature)

    def rank_probabilities(self) -> Tensor:
        return self.conditional.for_each_value(categories.rank_probabilities)
