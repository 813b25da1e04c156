"""The held-out log-likelihood of one problem, as a function of unconstrained parameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchparzen._bandwidth.parametrisation import bandwidth_factor, is_matrix, zero_parameters
from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.shards import WHOLE, Shards
from torchparzen._tensors import widest_float

LOG_RANGE = 25.0  # a bandwidth that moves this many e-folds from its start has no optimum


@dataclass(frozen=True)
class Likelihood:
    """The weighted mean log density of held-out rows, or of each sample from other groups."""

    setup: Setup
    held_out: Tensor | None
    labels: Tensor | None
    shares: Tensor  # of each scored row in the mean; zero for an outlier
    on_evaluation: Callable[[], object]

    def __call__(self, bandwidth: Bandwidth) -> Tensor:
        self.on_evaluation()
        data = self.setup.data
        estimate = self.setup.estimate(bandwidth.to(data.samples.dtype))
        scores = (
            estimate.leave_out(self.labels)
            if self.held_out is None
            else estimate.log_density(self.held_out)
        )
        return data.shards.total((scores.where(self.shares > 0, 0) * self.shares).sum())


@dataclass(frozen=True)
class Family:
    """The bandwidths that a fit may choose from. Tensors are in the widest dtype."""

    structure: str
    start: Tensor  # the scale or the matrix at parameters of zero
    floor: Tensor  # (d,), the least length along each feature
    ceiling: Tensor  # (d,), the greatest; finite only between two bounds
    stiffness: float = 0.0  # how strongly a full matrix is held to the shape of the start
    per_sample: Tensor | None = None
    shards: Shards = WHOLE  # where the per-sample factors are

    def zero(self) -> np.ndarray:
        return zero_parameters(self.structure, self.start).cpu().numpy().astype(float).ravel()

    def shaped(self, flat: np.ndarray) -> Tensor:
        zero = zero_parameters(self.structure, self.start)
        return zero.new_tensor(flat).view(zero.shape)

    def lengths(self) -> np.ndarray:
        """One for the parameters that scale the bandwidth, zero for those that shear it."""
        return np.eye(len(self.start)).ravel() if self.structure == "full" else self.zero() + 1

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        scale = Bandwidth.unchecked(self.start, is_matrix(self.structure)).scale
        low, high = ((limit / scale).log().cpu().numpy() for limit in (self.floor, self.ceiling))
        if is_matrix(self.structure):
            low = np.full_like(low, -np.inf)  # a matrix meets its floor in `bandwidth`
        if self.structure in ("scalar", "covariance"):
            # Among many columns, a few that are nearly constant show steps far too coarse.
            low, high = np.sort(low)[[-1 - len(low) // 11]], high.max(keepdims=True)
        low = low.clip(min=-LOG_RANGE)
        high = high.clip(low, LOG_RANGE)
        if self.structure != "full":
            return low, high
        lengths = np.eye(len(low), dtype=bool)
        return np.where(lengths, low, -np.inf).ravel(), np.where(lengths, high, np.inf).ravel()

    def bandwidth(self, parameters: Tensor) -> Bandwidth:
        factor, per_sample = (
            bandwidth_factor(self.structure, self.start, parameters),
            self.per_sample,
        )
        if is_matrix(self.structure) and self.floor.any():
            # Any direction of a full matrix could collapse; a fixed shape needs only topping up.
            added = self.floor.square()
            if self.structure == "covariance":
                added = (added - factor.square().sum(1)).clamp_min(0)
            unit = (factor.detach().square().sum(1) + added.detach()).sqrt()[:, None]
            padded = (factor / unit) @ (factor / unit).T + (added / unit[:, 0] ** 2 + 1e-13).diag()
            factor = unit * torch.linalg.cholesky(padded)
        bandwidth = Bandwidth.unchecked(factor, is_matrix(self.structure))
        if per_sample is not None:
            bandwidth.per_sample = per_sample.maximum(
                self.shards.spread((self.floor / bandwidth.scale).max())
            )
        return bandwidth

    def penalty(self, parameters: Tensor) -> Tensor | float:
        if not self.stiffness:
            return 0.0
        lengths = parameters.diagonal()
        return self.stiffness * (
            parameters.tril(-1).square().sum() + (lengths - lengths.mean()).square().sum()
        )


class Objective:
    """Evaluates parameters, and remembers the best of them."""

    def __init__(self, likelihood: Likelihood, family: Family) -> None:
        self.likelihood, self.family = likelihood, family
        self.best, self.best_value = np.clip(family.zero(), *family.limits()), -math.inf
        self.history: list[float] = []  # the log-likelihood of each new best

    def _evaluate(self, flat: np.ndarray, parameters: Tensor) -> Tensor:
        likelihood = self.likelihood(self.family.bandwidth(parameters))
        value = likelihood - self.family.penalty(parameters)
        if value.item() > self.best_value:
            self.best, self.best_value = flat.copy(), value.item()
            self.history.append(likelihood.item())
        return value

    def value(self, flat: np.ndarray) -> float:
        return self._evaluate(flat, self.family.shaped(flat)).item()

    def value_and_gradient(self, flat: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = self.family.shaped(flat).requires_grad_()
        value = self._evaluate(flat, parameters)
        (gradient,) = torch.autograd.grad(value, parameters)
        return value.item(), gradient.cpu().numpy().astype(float).ravel()

    def result(self) -> Bandwidth:
        return self.family.bandwidth(self.family.shaped(self.best))


def shares_of(log_weights: Tensor | None, scored: Tensor, shards: Shards) -> Tensor:
    shares = scored.to(widest_float(scored.device))
    if log_weights is not None:
        shares = shares * log_weights.to(shares).exp()
    return shares / shards.total(shares.sum())
