"""What a module remembers from looking at its data, so that later calls need not wait for a GPU."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torch import Tensor

from torchparzen._compat import version

STEPS_PER_PLAN = 32  # an optimiser moves its parameters a little at a time


class PlanMemo:
    """Plans by the kind of call. One that is out of date may cost time, but never accuracy.

    They are forgotten only when the owner's tensors change, so a repeated call repeats its bits.
    """

    def __init__(self) -> None:
        self._plans: dict[Hashable, Any] = {}
        self._fixed: list[tuple[int, int]] = []
        self._learned: list[tuple[int, int]] = []
        self._steps = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanMemo, ()

    def watch(self, tensors: Iterable[Tensor | None]) -> None:
        """Forget the plans if a fixed tensor has changed, or the learned ones often have."""
        given = [x for x in tensors if x is not None]
        fixed = [(id(x), version(x)) for x in given if not x.requires_grad]
        learned = [(id(x), version(x)) for x in given if x.requires_grad]
        self._steps += learned != self._learned
        if fixed != self._fixed or self._steps >= STEPS_PER_PLAN:
            self._plans, self._steps = {}, 0
        self._fixed, self._learned = fixed, learned

    def recall[Planned](self, kind: Hashable, plan: Callable[[], Planned]) -> Planned:
        plans = self._plans
        if kind not in plans:
            plans[kind] = plan()
        return plans[kind]
