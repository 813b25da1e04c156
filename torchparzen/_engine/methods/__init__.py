"""Which pairs are summed. Each method states what it serves and what it would cost."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torchparzen._engine.backends import Backend, Costs
from torchparzen._engine.ordering import probe
from torchparzen._engine.settings import Settings
from torchparzen._engine.sweep import Runner, Sweep


def every_pair_cost(sweep: Sweep, costs: Costs) -> float:
    """The nanoseconds that summing every pair of one problem takes."""
    pairs = sweep.pairs
    (_, m, d), n = pairs.queries.shape, pairs.samples.shape[1]
    light = sweep.kernel.compact and pairs.log_weights is None
    d += sweep.code_count
    each = costs.pair / (3 if light else 1) + d * costs.feature + sweep.columns * costs.column
    return m * n * each * (2.5 if pairs.samples.dtype == torch.float64 else 1.0)


@dataclass
class Task:
    """A sweep of one problem, for the methods to make offers on."""

    sweep: Sweep
    backend: Backend
    costs: Costs
    settings: Settings
    # Plans a sweep without the lattice, for the queries that a lattice cannot serve.
    plan_exactly: Callable[[Sweep], Runner]

    @property
    def on_gpu(self) -> bool:
        """Whether operations cost more than passes over the points, and a read waits for them.

        It goes by the back end, so that Triton's interpreter takes the same way as a card.
        """
        return self.backend.name == "triton"

    @property
    def may_read(self) -> bool:
        return self.settings.may_sync or not self.on_gpu

    @cached_property
    def every_pair_cost(self) -> float:
        return every_pair_cost(self.sweep, self.costs)

    @cached_property
    def probes(self) -> tuple[Tensor, Tensor]:
        """A few of the queries and of the samples, to estimate from."""
        return probe(self.sweep.pairs.queries[0], 32), probe(self.sweep.pairs.samples[0], 256)


class Offer(NamedTuple):
    method: Method
    cost: float  # in nanoseconds
    start: Callable[[], Runner]  # prepares what the problem's sweeps share


class Method(Protocol):
    name: str

    def serves(self, sweep: Sweep) -> bool:
        """Whether it can run a sweep of this kind. No value is read."""

    def offer(self, task: Task, limit: float) -> Offer | None:
        """None unless it expects to cost less than the `limit`."""
