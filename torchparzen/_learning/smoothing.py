"""The smoothing of categorical features, learned beside any family of the continuous lengths.

A category's kernel keeps a share 1 - ε of a sample's weight at its own category, and spreads ε
evenly over all of them. The parameter is the log odds of ε. Unlike the length's logarithm, it means
the same for two categories as for ten thousand, and the likelihood's slope in it fades only as ε
or 1 - ε does, where a prior takes over.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.categories import category_counts
from torchparzen._estimate.data import Data
from torchparzen._estimate.selection import with_category_lengths
from torchparzen._learning.likelihood import Likelihood
from torchparzen._learning.objective import Family

START, LARGEST = -1.5, 20.0  # log odds
PACE = 3.0  # log odds for a unit of the parameter, which then curves about as a log length does
# The prior counts as so many rows that need ε, and so many that need 1 - ε. The first keeps an
# unseen combination about as likely as one that was seen once.
STRAYING, STAYING = 0.5, 0.1


class Smoothing(NamedTuple):
    """The smoothing of a problem's categorical features, of which there may be none."""

    data: Data
    prior: float  # one over the effective number of rows; zero for the plain likelihood

    def beside(self, family: Family) -> Family:
        """The family of all the features. Its parameters start with those of `family`."""
        return _Mixed(family, self) if self.data.categorical else family

    def split(self, flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The parameters of the continuous features, and those of the categorical ones."""
        place = len(flat) - len(self.data.categorical)
        return flat[:place], flat[place:]


@dataclass(frozen=True)
class _Mixed:
    numbers: Family
    smoothing: Smoothing

    @property
    def _count(self) -> int:
        return len(self.smoothing.data.categorical)

    def _log_odds(self, parameters: Tensor) -> Tensor:
        return START + PACE * parameters[-self._count :]

    def _category_lengths(self, parameters: Tensor) -> Tensor:
        odds = self._log_odds(parameters)
        nats = -logsigmoid(odds - odds.new_tensor(category_counts(self.smoothing.data)).log())
        return torch.rsqrt(2 * nats)

    def lengths(self) -> np.ndarray:
        return np.r_[self.numbers.lengths(), np.zeros(self._count)]

    def searched(self) -> np.ndarray:
        return np.r_[self.numbers.searched(), np.ones(self._count)]

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = self.numbers.limits()
        least, most = (np.full(self._count, (x - START) / PACE) for x in (-LARGEST, LARGEST))
        return np.r_[low, least], np.r_[high, most]

    def bandwidth(self, parameters: Tensor) -> Bandwidth:
        numbers = self.numbers.bandwidth(parameters[: -self._count])
        return with_category_lengths(
            self.smoothing.data, numbers, self._category_lengths(parameters)
        )

    def scores(self, likelihood: Likelihood, parameters: Tensor) -> Tensor:
        smoothed = replace(likelihood, category_lengths=self._category_lengths(parameters))
        return self.numbers.scores(smoothed, parameters[: -self._count])

    def penalty(self, parameters: Tensor) -> Tensor:
        odds = self._log_odds(parameters)
        log_prior = (STRAYING * logsigmoid(odds) + STAYING * logsigmoid(-odds)).sum()
        return self.numbers.penalty(parameters[: -self._count]) - self.smoothing.prior * log_prior
