"""Answer a query that holds a label which the samples lack, from its other features.

The sums pass over an unseen category by themselves. An ordered feature is a number to them, and
its unseen label has an infinite rank, so such a query takes an estimate without that feature.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torchparzen._compat import readable
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Estimate

type Formula = Callable[[Estimate, Tensor], Tensor]  # from queries (*batch, m, d) to (*batch, m, c)


def _unranked(data: Data, x: Tensor) -> Tensor | None:
    """Which values of the queries are labels that an ordered feature lacks; None if none are."""
    is_ordered = [coding is not None and coding.is_ordered for coding in data.codings or ()]
    if not any(is_ordered) or not readable(x):
        return None
    unranked = (x == math.inf) & torch.tensor(is_ordered, device=x.device)
    return unranked if data.shards.total(unranked.sum()) else None


def from_seen_features(
    formula: Formula, estimate: Estimate, x: Tensor, of_none: float | None = None
) -> Tensor:
    """A query with no other feature gets `of_none`, or else what one out of reach does."""
    if estimate.data.codings is None:
        return formula(estimate, x)
    estimate = replace(estimate, ignores_unseen=True)
    whole = formula(estimate, x)
    if (unranked := _unranked(estimate.data, x)) is None:
        return whole
    # All shards take part in every sum, so each goes through the patterns of all.
    patterns = unranked.flatten(0, -2).cpu().unique(dim=0).to(x.device)
    for lacking in torch.cat(list(estimate.data.shards.each(patterns))).cpu().unique(dim=0):
        if lacking.any() and (kept := (~lacking).nonzero()[:, 0].tolist()):
            is_alike = (unranked == lacking.to(x.device)).all(-1, keepdim=True)
            rows = is_alike[None, ..., 0].flatten(0, -2).any(0).nonzero()[:, 0]
            found = formula(estimate.select(kept), x[..., rows, :][..., kept])
            found = found.where(is_alike[..., rows, :], whole[..., rows, :])
            whole = whole.index_copy(-2, rows, found)
    return whole if of_none is None else whole.masked_fill(unranked.all(-1, keepdim=True), of_none)


def log_density_of_seen(estimate: Estimate, x: Tensor) -> Tensor:
    """At any queries (*batch, m, d)."""
    return from_seen_features(lambda part, x: part.at(x)[..., None], estimate, x, 0.0)[..., 0]
