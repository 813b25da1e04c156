"""How the labels of a categorical or an ordered feature stand for numbers in a tensor."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

UNSEEN = -0.5  # the code of a label that is no category. As every code is whole, it equals none
EXACT_IN_SINGLE, EXACT_IN_DOUBLE = 2**24, 2**53  # these floats hold every integer below


def plain_label(label: Any) -> Any:
    """As Python's own type. A whole number is an int, whichever type a library gave it."""
    label = label.item() if isinstance(label, np.number | np.bool_ | np.str_) else label
    return int(label) if isinstance(label, float) and label.is_integer() else label


def _are_own_codes(labels: Iterable[Any]) -> bool:
    return all(isinstance(x, Integral) and abs(int(x)) < EXACT_IN_DOUBLE for x in labels)


def _in_order(labels: Iterable[Any]) -> list[Any]:
    labels = list(labels)
    try:
        return sorted(labels)
    except TypeError:  # they are of several kinds
        return sorted(labels, key=repr)


@dataclass(frozen=True)
class Coding:
    """One feature's labels, by ascending code.

    If all are whole numbers or bools, each is its own code. Otherwise a code is a label's place.
    An ordered feature is a number, its place, whatever its labels are.
    """

    labels: tuple[Any, ...]
    is_ordered: bool = False
    is_declared: bool = field(default=False, compare=False)  # by a dtype, and not by the rows
    codes: np.ndarray = field(init=False, compare=False, repr=False)
    are_places: bool = field(init=False, compare=False, repr=False)  # the codes are 0, 1, 2, ...
    needs_double: bool = field(init=False, compare=False, repr=False)  # float32 confuses them

    def __post_init__(self) -> None:
        places = np.arange(len(self.labels))
        is_whole = not self.is_ordered and _are_own_codes(self.labels)
        codes = np.array(self.labels, np.int64) if is_whole else places
        object.__setattr__(self, "codes", codes)
        object.__setattr__(self, "are_places", np.array_equal(codes, places))
        object.__setattr__(self, "needs_double", bool(abs(codes).max(initial=0) >= EXACT_IN_SINGLE))

    @classmethod
    def of(
        cls, labels: Sequence[Any], is_ordered: bool = False, is_declared: bool = False
    ) -> Coding:
        """For distinct labels in any order. Only a dtype's order means something."""
        keeps_order = is_ordered or (is_declared and not _are_own_codes(labels))
        return cls(tuple(labels if keeps_order else _in_order(labels)), is_ordered, is_declared)

    @cached_property
    def _code_of(self) -> dict[Any, int]:
        return dict(zip(self.labels, self.codes.tolist(), strict=True))

    @cached_property
    def has_text(self) -> bool:
        return any(isinstance(x, str) for x in self.labels)

    @cached_property
    def has_numbers(self) -> bool:
        return any(isinstance(x, int | float) for x in self.labels)

    def encode(self, labels: Iterable[Any]) -> np.ndarray:
        """The labels' codes, in float64. At that of an unknown one the density is zero."""
        code_of, unseen = self._code_of, math.inf if self.is_ordered else UNSEEN
        # A saved state holds as text the labels that JSON has no type for, such as dates.
        return np.array(
            [code_of[x] if x in code_of else _as_text(code_of, x, unseen) for x in labels], float
        )

    def places(self, codes: np.ndarray) -> np.ndarray:
        """Where in `labels` each code is; -1 for a number that is no code."""
        if not self.labels:
            return np.full(np.shape(codes), -1)
        places = np.searchsorted(self.codes, codes).clip(max=len(self.labels) - 1)
        return np.where(self.codes[places] == codes, places, -1)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """The labels, as objects; None for no category. A rank is rounded to the nearest label."""
        if self.is_ordered:
            codes = np.round(codes).clip(0, len(self.labels) - 1)
        return np.fromiter((*self.labels, None), object)[self.places(codes)]


def _as_text(code_of: dict[Any, int], label: Any, unseen: float) -> float:
    return unseen if isinstance(label, int | float) else code_of.get(str(label), unseen)


type Codings = tuple[Coding | None, ...]  # None for a feature of plain numbers


def categorical_features(codings: Codings | None) -> list[int]:
    """The features whose values are only compared for equality."""
    return [k for k, x in enumerate(codings or ()) if x is not None and not x.is_ordered]


def feature_name(feature: int, columns: tuple[Any, ...] | None) -> str:
    return f"column {feature if columns is None else columns[feature]!r}"


def decoded(points: np.ndarray, codings: Codings | None) -> np.ndarray:
    """Points (..., d) with labels in place of codes. They are objects if any feature has labels."""
    if codings is None:
        return points
    result = points.astype(object)
    for k, coding in enumerate(codings):
        if coding is not None:
            result[..., k] = coding.decode(points[..., k])
    return result


def united(
    parts: Sequence[Codings | None], columns: tuple[Any, ...] | None, owners: str
) -> Codings | None:
    """The codings that have every category of several tables with the same features."""
    if all(part is None for part in parts):
        return None
    d = max(len(part or ()) for part in parts)
    features = zip(*(part or (None,) * d for part in parts), strict=True)
    return tuple(_union(x, feature_name(k, columns), owners) for k, x in enumerate(features))


def _union(codings: Sequence[Any], feature: str, owners: str) -> Coding | None:
    if all(x == codings[0] for x in codings):
        return codings[0]
    kinds = ["numbers" if x is None else "ordered" if x.is_ordered else "labels" for x in codings]
    if set(kinds) != {"labels"}:
        raise ValueError(
            f"All {owners} must agree on what {feature} holds, and on the order of its categories "
            f"if it has one, but they have {kinds}. Give it one dtype in all."
        )
    if any(x.has_text for x in codings) and any(x.has_numbers > x.has_text for x in codings):
        raise ValueError(
            f"Some {owners} have text in {feature} and others numbers. Give it one dtype in all."
        )
    labels = dict.fromkeys(label for x in codings for label in x.labels)
    return Coding.of(_in_order(labels), is_declared=all(x.is_declared for x in codings))
