"""What is asked of the fit of one problem, and what the fit gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torchparzen._bandwidth.value import Bandwidth


@dataclass(frozen=True)
class Request:
    structure: str
    adaptive: bool | None
    robust: bool
    on_evaluation: Callable[[], object]  # advances the progress bar
    least_steps: list[float] | None = None  # rounding steps known from data beyond these rows


class Outcome(NamedTuple):
    bandwidth: Bandwidth
    history: list[float]  # the mean score after each improvement
    converged: bool
    notes: list[str]
