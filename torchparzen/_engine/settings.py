"""The caller's say in how a reduction runs."""

from dataclasses import dataclass

from torchparzen._engine.ordering import OrderMemo
from torchparzen._engine.plans import PlanMemo

METHODS = ("auto", "direct")
BACKENDS = ("auto", "torch", "numba", "triton")


@dataclass(frozen=True)
class Settings:
    method: str = "auto"
    backend: str = "auto"
    may_sync: bool = True  # whether the host may wait for a GPU in order to read values
    memo: OrderMemo | None = None
    # A mean that is this share of the largest value is as accurate as a sum is.
    least_mean: float = 2**-7
    plans: PlanMemo | None = None  # lets a caller that may not wait use the lattice
    distinct_groups: bool = False  # a promise that no two samples are in one group

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method={self.method!r} is unknown; choose one of {METHODS}.")
        if self.backend not in BACKENDS:
            raise ValueError(f"backend={self.backend!r} is unknown; choose one of {BACKENDS}.")

    @property
    def plain(self) -> dict[str, object]:
        """All but the memos, which a recorded program cannot hold."""
        names = ("method", "backend", "may_sync", "distinct_groups")
        return {name: getattr(self, name) for name in names}
