"""The reduction's first and second derivatives, from sweeps.

Gradients and tangents are dictionaries by the name of a field of `Pairs`.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchparzen._engine.backends.product_form import centre
from torchparzen._engine.problem import Pairs
from torchparzen._engine.sweep import Drift, Runner, Sums, Sweep, Upstream
from torchparzen._kernels import Kernel

type ByName = dict[str, Tensor]

POSITIONS = frozenset({"queries", "samples", "width", "stretch"})
# Whose gradients the forward sweep can gather.
OF_QUERIES = frozenset({"queries", "width", "penalties"})
TIED_FROM = 10  # features from which the width's gradient may come from the points'
LARGEST_CANCELLATION = 500  # that the width's gradient may suffer in `_width_from_positions`


def _over(gradient: Tensor | float, total: Tensor) -> Tensor:
    """Something (batch, m) or (batch, m, c) over the total, or zero where that is zero."""
    total = total[..., None] if isinstance(gradient, Tensor) and gradient.ndim == 3 else total
    return (gradient / total).masked_fill_(total == 0, 0)


def _times(moments: Tensor, gradient: Tensor) -> Tensor:
    """Moments (batch, m, d) times a gradient (batch, m). A huge query's may have overflowed."""
    return (moments * gradient[..., None]).masked_fill_((gradient == 0)[..., None], 0)


@dataclass
class Forward:
    """A forward sweep that has run."""

    kernel: Kernel
    run: Runner
    pairs: Pairs
    sums: Sums
    may_read: bool
    regrouped: bool  # whether vmap has since laid the queries out in another way

    @cached_property
    def with_moments(self) -> Sums:
        pairs, slopes = self.pairs._replace(values=None), not self.kernel.flat
        unlike = pairs.penalties is not None
        return self.run(Sweep(self.kernel, pairs, first=slopes, second=slopes, unlike=unlike))

    def moment(self, name: str, gradient: Tensor | float = 1.0) -> Tensor:
        """The "first", "second" or "unlike" sums over the total, times a gradient (batch, m)."""
        sums = self.with_moments if getattr(self.sums, name) is None else self.sums
        return _times(getattr(sums, name), _over(gradient, sums.total))

    @cached_property
    def anchor(self) -> Sums:
        """Sums whose shift fits a replay's rounding, which depends on the problem's shape."""
        if not self.regrouped:
            return self.sums
        return self.run(Sweep(self.kernel, self.pairs))

    def replay(
        self, gain: Tensor | float, value_gain: Tensor | None = None, **request: Any
    ) -> Sums:
        """The gains are gradients, not yet over the total."""
        pairs, shift, total = self.pairs, self.anchor.shift, self.anchor.total
        if value_gain is not None:
            value_gain = _over(value_gain, total)
        elif pairs.values is not None:  # without them, a back end might round the terms otherwise
            value_gain = total.new_zeros(*total.shape, pairs.values.shape[2])
        upstream = Upstream(shift, total, _over(gain, total), value_gain)
        return self.run(Sweep(self.kernel, pairs, upstream, **request))


def _replay_for_samples(
    forward: Forward, wanted: Collection[str], *gains: Any, **more: Any
) -> ByName:
    """The gradients of what belongs to the samples, and of the width if it comes free."""
    pairs = forward.pairs
    sums = forward.replay(
        *gains,
        owns_samples=True,
        first="samples" in wanted,
        second="stretch" in wanted,
        carried="values" in wanted,
        terms="pair_log_weights" in wanted,
        **more,
    )
    found = {"log_weights": sums.total, "values": sums.carried, "pair_log_weights": sums.terms}
    if sums.first is not None:
        found["samples"] = sums.first.div_(-pairs.width[:, None])
    if sums.second is not None and pairs.stretch is not None:
        found["stretch"] = sums.second.sum(2) / pairs.stretch
        found["width"] = sums.second.sum(1) / pairs.width
    return {name: x for name, x in found.items() if x is not None}


def _width_from_positions(pairs: Pairs, found: ByName) -> Tensor | None:
    """Scaling the points and the width alike changes nothing, which ties their gradients.

    That saves the second moments, a whole matrix product. None if it would cancel too much.
    """
    origin = centre(pairs)
    parts = [(getattr(pairs, name) - origin) * found[name] for name in ("queries", "samples")]
    total = parts[0].sum(1) + parts[1].sum(1)
    size = parts[0].abs_().sum(1) + parts[1].abs_().sum(1)
    gradient, size = total / -pairs.width, size / pairs.width
    sound = size.double().norm(dim=1) <= LARGEST_CANCELLATION * gradient.double().norm(dim=1)
    return gradient if sound.all() else None


def gradient(
    forward: Forward, wanted: Collection[str], of_log_sum: Tensor | None, of_means: Tensor | None
) -> ByName:
    """The gradients that are not zero, from those of the results."""
    pairs, sums, width = forward.pairs, forward.sums, forward.pairs.width
    wanted = set(wanted) - (POSITIONS if forward.kernel.flat else set())
    of_total = torch.zeros_like(sums.total) if of_log_sum is None else of_log_sum
    if of_means is None or sums.carried is None:
        wanted, of_means = wanted - {"values"}, None
    else:
        of_total = of_total - (_over(sums.carried, sums.total) * of_means).sum(2)

    found: ByName = {}
    if wanted - OF_QUERIES:
        found = _replay_for_samples(forward, wanted, of_total, of_means)
    needs_width = "width" in wanted and "width" not in found
    first, unlike = "queries" in wanted, "penalties" in wanted
    if of_means is not None and (first or needs_width or unlike):
        own = forward.replay(of_total, of_means, first=first, second=needs_width, unlike=unlike)
        if own.unlike is not None:
            found["penalties"] = -own.unlike.sum(1)
        if own.first is not None:
            found["queries"] = own.first.div_(-width[:, None])
        if own.second is not None:
            found["width"] = own.second.sum(1) / width
        return found

    if unlike:
        found["penalties"] = -forward.moment("unlike", of_total).sum(1)
    from_positions = (
        needs_width
        and sums.second is None
        and sums.first is not None
        and forward.may_read
        and pairs.limits is None
        and width.shape[1] >= TIED_FROM
        and "samples" in found
    )
    if "queries" in wanted or from_positions:
        found["queries"] = forward.moment("first", of_total).div_(-width[:, None])
    if needs_width:
        tied = _width_from_positions(pairs, found) if from_positions else None
        found["width"] = forward.moment("second", of_total).sum(1) / width if tied is None else tied
    return found


def _drift(forward: Forward, tangents: ByName) -> Drift:
    pairs, zero = forward.pairs, torch.zeros_like(forward.sums.total)
    units = {"queries": pairs.width[:, None], "samples": pairs.width[:, None]}
    units |= {name: getattr(pairs, name) for name in ("width", "stretch")}
    rates = {name: x / units[name] if name in units else x for name, x in tangents.items()}
    return Drift(zero, zero, **rates)


def tangent(forward: Forward, tangents: ByName) -> Tensor:
    """The log sum's tangent. Unless only `OF_QUERIES` move, of a Gaussian."""
    drift = _drift(forward, {name: x for name, x in tangents.items() if name != "penalties"})
    if not tangents.keys() <= OF_QUERIES:
        return forward.replay(1.0, drift=drift).total
    found = drift.centre
    if "penalties" in tangents:
        found = found - (forward.moment("unlike") * tangents["penalties"][:, None]).sum(2)
    if drift.queries is not None and not forward.kernel.flat:
        found = found - (forward.moment("first") * drift.queries).sum(2)
    if drift.width is not None and not forward.kernel.flat:
        found = found + (forward.moment("second") * drift.width[:, None]).sum(2)
    return found


def tangent_of_gradient(
    forward: Forward,
    wanted: Collection[str],
    of_log_sum: Tensor,
    tangents: ByName,
    its_tangent: Tensor | None = None,
) -> tuple[ByName, Tensor]:
    """For a Gaussian, the tangents of `gradient` and of the log sum.

    `its_tangent` is that of the incoming gradient. The Hessian is symmetric, so without it
    this is also the pullback of `gradient`.
    """
    width, empty = forward.pairs.width[:, None], forward.sums.total == 0
    drift = _drift(forward, tangents)._replace(centre=tangent(forward, tangents))
    own = forward.replay(1.0, drift=drift, first="queries" in wanted, second="width" in wanted)
    # What rounding left of the centre is taken off with the very bits that the sums hold.
    residual, of_log_sum = own.total, torch.where(empty, 0, of_log_sum)
    rest = -of_log_sum * residual if its_tangent is None else its_tangent - of_log_sum * residual

    found: ByName = {}
    if set(wanted) - OF_QUERIES:
        moving = drift._replace(gain=_over(rest, forward.anchor.total))
        found = _replay_for_samples(forward, wanted, of_log_sum, drift=moving)
    if own.first is not None:
        first = _times(own.first, of_log_sum) + forward.moment("first", rest)
        found["queries"] = first / -width
    if own.second is not None:
        second = _times(own.second, of_log_sum) + forward.moment("second", rest)
        found["width"] = (second / width).sum(1)

    # Each of these gradients is a sum over a length, which moves too.
    by_feature = None if drift.width is None else drift.width[:, None]
    rates = {"queries": by_feature, "samples": by_feature, "width": drift.width}
    rates |= {"stretch": drift.stretch}
    if scaled := {name: x for name, x in rates.items() if name in wanted and x is not None}:
        plain = gradient(forward, scaled, of_log_sum, None)
        found |= {name: found[name] - plain[name] * rate for name, rate in scaled.items()}
    return found, drift.centre + residual
