"""Lay samples out so that a kernel loads several at a time, with no mask."""

from torch import Tensor


def feature_rows(points: Tensor, step: int, fill: float) -> Tensor:
    """Points (batch, n, d) as (batch, d, n), with n filled up to a multiple of `step`."""
    batch, n, d = points.shape
    rows = points.new_full((batch, d, n + -n % step), fill)
    rows[..., :n].copy_(points.mT)
    return rows
