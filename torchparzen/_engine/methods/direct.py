"""Sum every pair."""

from torchparzen._engine.methods import Offer, Task
from torchparzen._engine.sweep import Sweep

CERTAINTY = 0.8  # the other methods' costs are rougher, so they must win by a margin


class DirectMethod:
    name = "direct"

    def serves(self, sweep: Sweep) -> bool:
        return True

    def offer(self, task: Task, limit: float) -> Offer | None:
        cost = CERTAINTY * task.every_pair_cost
        return Offer(self, cost, lambda: task.backend.run) if cost < limit else None
