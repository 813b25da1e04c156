"""An estimate's support as a constraint. `biject_to` and `transform_to` understand its bounds."""

import math

from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to

from torchparzen._codings import Coding
from torchparzen._distribution.directions import SPHERE
from torchparzen._distribution.intervals import axes_of
from torchparzen._estimate.categories import is_category
from torchparzen._estimate.domain import Axis
from torchparzen._estimate.estimate import Estimate


class _LessThanEq(constraints.less_than):
    """torch has no such constraint, and the bound itself has a density."""

    def check(self, value: Tensor) -> Tensor:
        return value <= self.upper_bound


biject_to.register(_LessThanEq, lambda x: biject_to(constraints.less_than(x.upper_bound)))
transform_to.register(_LessThanEq, lambda x: transform_to(constraints.less_than(x.upper_bound)))


class _Codes(constraints.Constraint):
    """Categories that are whole numbers with gaps between them."""

    is_discrete = True

    def __init__(self, coding: Coding) -> None:
        self.coding = coding

    def check(self, value: Tensor) -> Tensor:
        return is_category(self.coding, value)


def _of_feature(axis: Axis, coding: Coding | None) -> constraints.Constraint:
    if coding is not None and not coding.is_ordered:
        last = len(coding.labels) - 1
        return constraints.integer_interval(0, last) if coding.are_places else _Codes(coding)
    if axis.low == -math.inf:
        return constraints.real if axis.is_open else _LessThanEq(axis.high)
    if axis.high == math.inf:
        return constraints.greater_than_eq(axis.low)
    return constraints.interval(axis.low, axis.high)


def support_of(estimate: Estimate) -> constraints.Constraint:
    if estimate.data.spherical:
        return SPHERE
    data, axes = estimate.data, axes_of(estimate)
    parts = list(map(_of_feature, axes, data.codings or [None] * len(axes), strict=True))
    if data.is_scalar:
        return parts[0]
    if all(part is constraints.real for part in parts):
        return constraints.real_vector
    return constraints.independent(constraints.stack(parts, -1), 1)
