"""The held-out log-likelihood as a function of unconstrained parameters."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from torchparzen._bandwidth.parametrisation import bandwidth_factor, is_matrix, zero_parameters
from torchparzen._bandwidth.value import Bandwidth
from torchparzen._learning.likelihood import Likelihood

LOG_RANGE = 25.0  # a bandwidth that moves this many e-folds from its start has no optimum


class Family(Protocol):
    """The bandwidths that a fit may choose from, by a flat vector of parameters."""

    def lengths(self) -> np.ndarray:
        """One for each parameter that is the log of a length, and zero for the others."""

    def searched(self) -> np.ndarray:
        """One for each parameter that is worth searching on its own where there is no gradient."""

    def limits(self) -> tuple[np.ndarray, np.ndarray]: ...

    def bandwidth(self, parameters: Tensor) -> Bandwidth: ...

    def scores(self, likelihood: Likelihood, parameters: Tensor) -> Tensor:
        """The log density of each scored row."""

    def penalty(self, parameters: Tensor) -> Tensor | float: ...


@dataclass(frozen=True)
class Structured:
    """The family of a named structure. Tensors are in the widest dtype."""

    structure: str
    start: Tensor  # the scale or the matrix at parameters of zero
    ceiling: Tensor  # (d,), the greatest length along each feature; finite between two bounds
    stiffness: float = 0.0  # how strongly it is held to the shape of the start
    padding: Tensor | None = None  # (d,), lengths that keep a full matrix from collapsing
    per_sample: Tensor | None = None

    def _shaped(self, parameters: Tensor) -> Tensor:
        return parameters.view(zero_parameters(self.structure, self.start).shape)

    def lengths(self) -> np.ndarray:
        d = len(self.start)
        if self.structure == "full":
            return np.eye(d).ravel()
        return np.ones(d if self.structure == "diagonal" else 1)

    def searched(self) -> np.ndarray:
        return np.tri(len(self.start)).ravel() if self.structure == "full" else self.lengths()

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        scale = Bandwidth.unchecked(self.start, is_matrix(self.structure)).scale
        room = (self.ceiling / scale).log().cpu().numpy().clip(-LOG_RANGE, LOG_RANGE)
        is_length = self.lengths() > 0
        low, high = np.where(is_length, -LOG_RANGE, -np.inf), np.full(len(is_length), np.inf)
        high[is_length] = room.max() if is_length.sum() == 1 else room
        return low, high

    def bandwidth(self, parameters: Tensor) -> Bandwidth:
        factor = bandwidth_factor(self.structure, self.start, self._shaped(parameters))
        if self.padding is not None:
            added = self.padding.square()
            unit = (factor.detach().square().sum(1) + added).sqrt()[:, None]
            padded = (factor / unit) @ (factor / unit).T + (added / unit[:, 0] ** 2 + 1e-13).diag()
            factor = unit * torch.linalg.cholesky(padded)
        return Bandwidth.unchecked(factor, is_matrix(self.structure), self.per_sample)

    def scores(self, likelihood: Likelihood, parameters: Tensor) -> Tensor:
        return likelihood.scores(self.bandwidth(parameters))

    def penalty(self, parameters: Tensor) -> Tensor | float:
        if not self.stiffness:
            return 0.0
        lengths, shear = parameters, parameters[:0]
        if self.structure == "full":
            lengths, shear = self._shaped(parameters).diagonal(), self._shaped(parameters).tril(-1)
        return self.stiffness * (shear.square().sum() + (lengths - lengths.mean()).square().sum())


class Objective:
    """Evaluates parameters, and remembers the best of them."""

    def __init__(
        self, likelihood: Likelihood, family: Family, start: np.ndarray | None = None
    ) -> None:
        self.likelihood, self.family = likelihood, family
        self.best = np.clip(0 * family.lengths() if start is None else start, *family.limits())
        self.best_value = -math.inf
        self.history: list[float] = []  # the log-likelihood of each new best

    def _tensor(self, flat: np.ndarray) -> Tensor:
        return self.likelihood.scored.shares.new_tensor(flat)

    def _evaluate(self, flat: np.ndarray, parameters: Tensor) -> Tensor:
        likelihood = self.likelihood.mean(self.family.scores(self.likelihood, parameters))
        value = likelihood - self.family.penalty(parameters)
        if value.item() > self.best_value:
            self.best, self.best_value = flat.copy(), value.item()
            self.history.append(likelihood.item())
        return value

    def value(self, flat: np.ndarray) -> float:
        return self._evaluate(flat, self._tensor(flat)).item()

    def value_and_gradient(self, flat: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = self._tensor(flat).requires_grad_()
        value = self._evaluate(flat, parameters)
        (gradient,) = torch.autograd.grad(value, parameters)
        return value.item(), gradient.cpu().numpy().astype(float)

    def best_parameters(self) -> Tensor:
        return self._tensor(self.best)

    def result(self) -> Bandwidth:
        return self.family.bandwidth(self.best_parameters())
