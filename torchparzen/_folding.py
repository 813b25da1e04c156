"""Sum an unbounded estimate over the images of its queries; see `_domain`."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._compat import readable
from torchparzen._domain import Domain
from torchparzen._engine.planner import Settings
from torchparzen._engine.problem import Pairs, lowest_shift, take
from torchparzen._engine.pruned import skipped_share
from torchparzen._inputs import constants, require_memory, widest_float
from torchparzen._kernels import GAUSSIAN, Kernel
from torchparzen._whitening import median_sample, whitened_log_sum

FLAT_FROM = 3  # a Gaussian this many intervals wide folds to a constant, to within 1e-19


def flatten_wide(kernel: Kernel, domain: Domain, scale: Tensor) -> Tensor:
    """The narrowest per-feature scale that folds to the same density."""
    if kernel is not GAUSSIAN:
        return scale
    return scale.minimum(constants([FLAT_FROM * axis.length for axis in domain.axes], scale))


class _Images(NamedTuple):
    """Points (batch, k, d) that fold onto queries."""

    points: Tensor
    room: Tensor  # (batch, k), the squared reach that each has left, in units of the scale
    rows: Tensor  # (1, k), the query that each belongs to


def _find_images(
    domain: Domain,
    queries: _Images,
    origin: Tensor,
    scale: Tensor,
    rings: list[int],
    round_: bool,
    prune: bool,
) -> _Images:
    """The images, other than the queries themselves, that have the domain within their reach.

    Distance is Euclidean if `round_`, else the largest along any axis. Without `prune`, every
    image in the `rings` is returned.
    """

    def along(k: int, source: _Images) -> _Images:
        axis, x, centre = domain.axes[k], source.points, origin[..., k]
        copies, request = axis.copies(rings[k]), "Folding this bandwidth at these bounds"
        require_memory(4 * source.room.numel() * len(copies), x, request)
        moved = axis.images(x[..., k].contiguous(), copies, centre)  # (copies, batch, points)
        outside = moved.detach()
        nearest = outside.clamp((axis.low - centre).to(x), (axis.high - centre).to(x))
        used = (nearest.sub_(outside) / scale[:, k, None]).square()
        if prune:
            copy, index = (used <= source.room).any(1).nonzero().unbind(1)
        else:
            every = torch.arange(len(copies) * x.shape[1], device=x.device)
            copy, index = every // x.shape[1], every % x.shape[1]
        require_memory(8 * len(x) * len(copy) * x.shape[2], x, request)
        points, room, rows = (take(field, index) for field in source)
        room = room - used[copy, :, index].T if round_ else room
        return _Images(points.select_scatter(moved[copy, :, index].T, 2, k), room, rows)

    found = _Images._make(field[:, :0] for field in queries)
    for k, axis in enumerate(domain.axes):
        if not axis.is_open:
            parts = [found, along(k, queries)] + ([along(k, found)] if found.rows.numel() else [])
            found = _Images._make(torch.cat(fields, 1) for fields in zip(*parts, strict=True))
    return found


def _add_by_row(base: Tensor, logs: Tensor, rows: Tensor) -> Tensor:
    """Add each of logs (batch, k) into its row of base (batch, m), in log space."""
    index = rows.expand_as(logs)
    shift = base.detach().scatter_reduce(1, index, logs.detach(), "amax")
    shift = shift.clamp_min(lowest_shift(base.dtype))
    problems = torch.arange(len(base), device=base.device)[:, None]
    # Unlike index_add, an accumulating index_put is deterministic on a GPU.
    total = (
        (base - shift).exp().index_put((problems, index), (logs - take(shift, rows)).exp(), True)
    )
    return (total.masked_fill(total == 0, 1).log() + shift).masked_fill(total == 0, -math.inf)


def folded_log_sum(
    kernel: Kernel, pairs: Pairs, shear: Tensor | None, settings: Settings, domain: Domain
) -> Tensor:
    """The reduction summed over each query's images. The queries lie inside the domain."""
    base = whitened_log_sum(kernel, pairs, shear, settings)
    if base.numel() == 0:
        return base
    n, d = pairs.samples.shape[1:]
    scale = pairs.width.detach()
    if shear is not None:
        scale = torch.linalg.vector_norm(
            shear.detach() * scale[:, None], 1 if kernel.box else 2, -1
        )
    if pairs.stretch is not None:
        scale = scale * pairs.stretch.detach().amax(1, keepdim=True)
    scale = scale / 2 if kernel.box else scale
    in_lengths = scale / constants([axis.length for axis in domain.axes], scale)

    # An image is dropped if it would be negligible even with all the weight at the bound.
    crowding = (1 + in_lengths).log().sum(1, keepdim=True)
    depth = crowding - math.log(skipped_share(base.dtype))
    weight = (
        math.log(n) if pairs.log_weights is None else pairs.log_weights.detach().logsumexp(1, True)
    )
    reach = kernel.reach((depth + weight - base.detach()).where(base > -math.inf, depth))
    # A product kernel's images are also negligible beside the same sample's nearest one.
    span = kernel.reach(depth) if kernel.separable and shear is None else reach
    rings_needed = span.amax(1, keepdim=True) * in_lengths

    exact = readable(rings_needed, reach)
    if exact:
        rings = [int(count) + 1 for count in rings_needed.nan_to_num(0, 0).amax(0).tolist()]
    else:
        rings = [2 if sum(axis.length < math.inf for axis in domain.axes) <= 2 else 1] * d
    round_ = shear is None and not kernel.box
    # Centred first, as an image may need more digits than its query has.
    origin = median_sample(pairs)
    every_row = torch.arange(base.shape[1], device=base.device)[None]
    queries = _Images(pairs.queries - origin, reach.square(), every_row)
    wide_origin = origin.to(widest_float(base.device))
    points, _, (rows,) = _find_images(
        domain, queries, wide_origin, scale, rings, round_, prune=exact
    )
    images = pairs._replace(
        queries=points, samples=pairs.samples - origin, query_groups=take(pairs.query_groups, rows)
    )
    logs = whitened_log_sum(
        kernel, images, shear, replace(settings, memo=None, floor=take(base.detach(), rows))
    )
    total = _add_by_row(base, logs, rows)
    return (
        total
        if exact
        else total.where(span * in_lengths.amax(1, keepdim=True) <= rings[0], math.nan)
    )
