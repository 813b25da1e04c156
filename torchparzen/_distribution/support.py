"""An estimate's bounds as a constraint, which `biject_to` and `transform_to` understand."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to

from torchparzen._estimate.domain import Axis


class _LessThanEq(constraints.less_than):
    """torch has no such constraint, and the bound itself has a density."""

    def check(self, value: Tensor) -> Tensor:
        return value <= self.upper_bound


biject_to.register(_LessThanEq, lambda x: biject_to(constraints.less_than(x.upper_bound)))
transform_to.register(_LessThanEq, lambda x: transform_to(constraints.less_than(x.upper_bound)))


def of_feature(axis: Axis) -> constraints.Constraint:
    if axis.low == -math.inf:
        return constraints.real if axis.is_open else _LessThanEq(axis.high)
    if axis.high == math.inf:
        return constraints.greater_than_eq(axis.low)
    return constraints.interval(axis.low, axis.high)


def of_vectors(axes: Sequence[Axis]) -> constraints.Constraint:
    if all(axis.is_open for axis in axes):
        return constraints.real_vector
    return constraints.independent(constraints.stack([of_feature(x) for x in axes], -1), 1)
