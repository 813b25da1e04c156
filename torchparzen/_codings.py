"""How the labels of a categorical or an ordered feature stand for numbers in a tensor."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Coding:
    """One feature's labels, by ascending code.

    If all are whole numbers or bools, each is its own code. Otherwise a code is a label's place.
    An ordered feature is a number, its place, whatever its labels are.
    """

    labels: tuple[Any, ...]
    is_ordered: bool = False
    codes: np.ndarray = field(init=False, compare=False, repr=False)
    are_places: bool = field(init=False, compare=False, repr=False)  # the codes are 0, 1, 2, ...

    def __post_init__(self) -> None:
        places = np.arange(len(self.labels))
        is_whole = not self.is_ordered and all(isinstance(x, Integral) for x in self.labels)
        codes = np.array(self.labels, np.int64) if is_whole else places
        object.__setattr__(self, "codes", codes)
        object.__setattr__(self, "are_places", np.array_equal(codes, places))


Codings = tuple[Coding | None, ...]  # None for a feature of plain numbers
