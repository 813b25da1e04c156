"""Sum an unbounded estimate over the images of its queries; see `domain`.

While the images are few, they are listed and summed as further queries, which every method of the
engine can serve. Their number grows exponentially with the bounded features, so beyond that a
product kernel leaves them to the engine, which sums each feature's images inside a pair's term.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._compat import is_traced, mapped_members, readable
from torchparzen._engine import (
    Limits,
    Pairs,
    Settings,
    Totals,
    call_operator,
    empty_totals,
    lowest_shift,
    operator,
    skipped_share,
    sum_pairs,
)
from torchparzen._estimate.domain import Axis, Domain
from torchparzen._estimate.whitening import median_row, whitened_sum
from torchparzen._kernels import GAUSSIAN, Kernel, Student, get_kernel
from torchparzen._tensors import constants, require_memory, widest_float

WIDEST_LISTED = 3  # intervals; a Gaussian so wide folds to a constant, to within 1e-19
# Listing is refused past both of these: the coordinates of all images, and images for each query.
MOST_COORDINATES, MOST_IMAGES = 2**24, 4096
MOST_LISTED = 12  # bounded features, beyond which a product kernel does not try to list


def narrowest(kernel: Kernel, domain: Domain, bandwidth: Bandwidth) -> Bandwidth:
    """The narrowest bandwidth that folds to the same density, so that few images are listed."""
    if kernel is not GAUSSIAN or bandwidth.is_matrix or bandwidth.per_sample is not None:
        return bandwidth
    limits = constants([WIDEST_LISTED * axis.length for axis in domain.axes], bandwidth.factor)
    return Bandwidth.unchecked(bandwidth.factor.minimum(limits))


class _Images(NamedTuple):
    """Points (..., k, d) that fold onto queries."""

    points: Tensor
    room: Tensor  # (*batch, k), the squared reach that each has left, in units of the scale
    rows: Tensor  # (k,), the query that each belongs to


def _find_images(
    domain: Domain,
    origin: Tensor,
    scale: Tensor,
    rings: list[int],
    round_: bool,
    prune: bool,
    queries: _Images,
    most: float,
) -> _Images | None:
    """The images, other than the queries themselves, that have the domain within their reach.

    Distance is Euclidean if `round_`, else the largest along any axis. Without `prune`, every
    image in the `rings` is returned. With it, None says that there are more than `most`.
    """

    def along(k: int, source: _Images) -> _Images | None:
        axis, x, centre = domain.axes[k], source.points, origin[..., k]
        if prune and axis.length < math.inf and x.shape[-2] * rings[k] > 4 * most:
            return None
        copies = axis.copies(rings[k])
        moved = axis.images(x[..., k].contiguous(), copies, centre).movedim(0, -2)
        outside, count = moved.detach(), x.shape[-2]  # (..., copies, count)
        low, high = ((edge - centre[..., None]).to(x) for edge in (axis.low, axis.high))
        used = (outside.clamp(low, high).sub_(outside) / scale[..., k, None, None]).square()
        if prune:
            reached = used <= source.room[..., None, :]
            chosen = mapped_members(reached.reshape(-1, len(copies) * count).any(0))
            chosen = chosen.any(0).nonzero()[:, 0]
        else:
            chosen = torch.arange(len(copies) * count, device=x.device)
        if prune and len(chosen) > most:
            return None
        index = chosen % count
        each = math.prod(x.shape[:-2]) * x.shape[-1] + math.prod(source.room.shape[:-1])
        require_memory(8 * each * chosen.shape[0], x, "Listing the images at these bounds")
        room = source.room.index_select(-1, index)
        room = room - used.flatten(-2).index_select(-1, chosen) if round_ else room
        coordinate = moved.flatten(-2).index_select(-1, chosen)
        points = x.index_select(-2, index).select_scatter(coordinate, x.ndim - 1, k)
        return _Images(points, room, source.rows.index_select(0, index))

    found = _Images(queries.points[..., :0, :], queries.room[..., :0], queries.rows[:0])
    for k, axis in enumerate(domain.axes):
        if not axis.is_open:
            parts = [found, along(k, queries)] + ([along(k, found)] if found.rows.numel() else [])
            if any(x is None for x in parts) or (
                prune and sum(len(x.rows) for x in parts if x) > most
            ):
                return None
            points, room, rows = zip(*parts, strict=True)
            found = _Images(torch.cat(points, -2), torch.cat(room, -1), torch.cat(rows))
    return found


def _add_by_row(base: Totals, images: Totals, rows: Tensor) -> Totals:
    """Add the sum at each image into its row of the sums at the queries."""
    own, logs, axis = base.log_sum, images.log_sum, base.log_sum.ndim - 1

    def added(whole: Tensor, parts: Tensor) -> Tensor:
        # Unlike index_add, an accumulating index_put is deterministic on a GPU.
        return (
            whole.movedim(axis, 0).index_put((rows,), parts.movedim(axis, 0), True).movedim(0, axis)
        )

    shift = own.detach().scatter_reduce(-1, rows.expand_as(logs), logs.detach(), "amax")
    shift = shift.clamp_min(lowest_shift(own.dtype))
    own_terms, terms = (own - shift).exp(), (logs - shift.index_select(-1, rows)).exp()
    total = added(own_terms, terms)
    empty = total == 0
    total, means = total.masked_fill(empty, 1), None
    if base.means is not None and images.means is not None:
        sums = added(own_terms[..., None] * base.means, terms[..., None] * images.means)
        means = sums / total[..., None]
    return Totals((total.log() + shift).masked_fill(empty, -math.inf), means)


def _extent(kernel: Kernel, pairs: Pairs, shear: Tensor | None) -> Tensor:
    """How far the widest window's unit of distance stretches along each feature, as (..., d)."""
    scale = pairs.width.detach()
    if shear is not None:
        tril = shear.detach() * scale[..., None, :]
        scale = torch.linalg.vector_norm(tril, 1 if kernel.box else 2, -1)
    if pairs.stretch is not None:
        scale = scale * pairs.stretch.detach().amax(-1, keepdim=True)
    return scale / 2 if kernel.box else scale


def _reach_of_light_tails(
    kernel: Kernel, pairs: Pairs, base: Tensor, in_lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """How far each query's images matter beside its own log sum, and beside a sample's nearest.

    An image is dropped if it would be negligible even with all the weight at the bound.
    """
    crowding = (1 + in_lengths).log().sum(-1, keepdim=True)
    depth = crowding - math.log(skipped_share(base.dtype))
    weight = _log_total(pairs.log_weights, pairs.samples.shape[-2])
    reach = kernel.reach((depth + weight - base).where(base > -math.inf, depth))
    return reach, kernel.reach(depth)


def _reach_of_power_law(
    kernel: Student, pairs: Pairs, base: Tensor, in_lengths: Tensor, domain: Domain
) -> Tensor:
    """The distance beyond which all of a query's images together are negligible.

    The terms at a distance r add up to under c r^-p. With b features between two bounds, the
    number N(r) of images within r grows no faster than r^b. So those beyond r add up to under
    c r^-p N(r) p / (p - b).
    """
    (n, d), logs = pairs.samples.shape[-2:], pairs.log_weights
    power, closed = kernel.degrees + d, domain.closed_count
    if pairs.stretch is not None and logs is not None:
        logs = logs + power * (pairs.stretch / pairs.stretch.amax(-1, keepdim=True)).log()
    depth = (_log_total(logs, n) - base).where(base > -math.inf, 0)
    alone = ((depth - math.log(skipped_share(base.dtype))) / power).exp() * kernel.degrees**0.5
    nearest = constants([1.0 + len(axis.copies(1)) for axis in domain.axes], base)
    log_count = (nearest + 2 * alone[..., None] * in_lengths[..., None, :]).log().sum(-1)
    return alone * ((log_count + math.log(power / (power - closed))) / (power - closed)).exp()


def _log_total(log_weights: Tensor | None, count: int) -> Tensor | float:
    return math.log(count) if log_weights is None else log_weights.detach().logsumexp(-1, True)


def folded_sum(
    kernel: Kernel, pairs: Pairs, shear: Tensor | None, settings: Settings, domain: Domain
) -> Totals:
    """The sums over each query's images. The queries lie inside the domain."""
    if kernel.separable and shear is None:
        if _may_list(pairs, settings, domain):
            most = pairs.queries.shape[-2] * _images_worth_listing(pairs, settings, domain)
            if (found := _listed_sum(kernel, pairs, None, settings, domain, most)) is not None:
                return found
        return sum_pairs(kernel, with_limits(pairs, domain), settings)
    if not is_traced():
        return _listed_or_refused(kernel, pairs, shear, settings, domain)
    options = {"kernel": kernel.name, "settings": settings.plain}
    axes = [[axis.low, axis.high, axis.periodic] for axis in domain.axes]
    tensors = dict(zip(Pairs._fields, pairs, strict=True)) | {"shear": shear}
    return Totals(*call_operator("sum_images", options | {"axes": axes}, tensors))


@operator(empty_totals)
def sum_images(
    kernel: str, settings: Any, axes: Any, shear: Tensor | None = None, **operands: Tensor
) -> list[Tensor]:
    """One step of a traced program, as the number of images depends on the data."""
    pairs, domain = Pairs(**operands), Domain(tuple(Axis(*axis) for axis in axes))
    totals = _listed_or_refused(get_kernel(kernel), pairs, shear, Settings(**settings), domain)
    return [x for x in totals if x is not None]


def _listed_or_refused(
    kernel: Kernel, pairs: Pairs, shear: Tensor | None, settings: Settings, domain: Domain
) -> Totals:
    m = pairs.queries.shape[-2]
    most: Any = torch.sym_max(MOST_COORDINATES // len(domain.axes), m * MOST_IMAGES)
    if (found := _listed_sum(kernel, pairs, shear, settings, domain, most)) is None:
        window = "a bandwidth matrix" if kernel.separable else f"the {kernel.name} kernel"
        raise ValueError(
            f"With {window}, these bounds give each query over {MOST_IMAGES} images. Use "
            "kernel='gaussian' with one length for each feature, which takes any number of "
            "bounds; or bound fewer features, or narrow the bandwidth."
        )
    return found


def with_limits(pairs: Pairs, domain: Domain) -> Pairs:
    dtype = pairs.samples.dtype
    numbers = [x for axis in domain.axes for x in Limits.of(*axis, dtype)]
    return pairs._replace(limits=constants(numbers, pairs.samples).view(len(domain.axes), -1))


def _may_list(pairs: Pairs, settings: Settings, domain: Domain) -> bool:
    """Listing reads values. A GPU that must not wait does so only where a lattice may repay it."""
    (n, d), m = pairs.samples.shape[-2:], pairs.queries.shape[-2]
    may_wait = settings.may_sync or pairs.samples.is_cpu or (d <= 3 and m * n >= 2**30)
    return may_wait and domain.bounded_count <= MOST_LISTED and readable(*pairs)


def _images_worth_listing(pairs: Pairs, settings: Settings, domain: Domain) -> float:
    """For each query, the number of images that cost as much as summing them inside the pairs."""
    n, d = pairs.samples.shape[-2:]
    on_lattice = n / 500 if d <= 3 and settings.method == "auto" else 0
    return max(40 * domain.bounded_count / (6 + d), on_lattice)


def _listed_sum(
    kernel: Kernel,
    pairs: Pairs,
    shear: Tensor | None,
    settings: Settings,
    domain: Domain,
    most: float,
) -> Totals | None:
    """None if there are more than `most` images."""
    at_queries = whitened_sum(kernel, pairs, shear, settings)
    base = at_queries.log_sum.detach()
    if base.numel() == 0:
        return at_queries
    d, scale = pairs.samples.shape[-1], _extent(kernel, pairs, shear)
    in_lengths = scale / constants([axis.length for axis in domain.axes], scale)

    if isinstance(kernel, Student):
        span = reach = _reach_of_power_law(kernel, pairs, base, in_lengths, domain)
    else:
        reach, beside_nearest = _reach_of_light_tails(kernel, pairs, base, in_lengths)
        # A product kernel's images are also negligible beside the same sample's nearest one.
        span = beside_nearest if kernel.separable and shear is None else reach
    rings_needed = span.amax(-1, keepdim=True) * in_lengths

    counts = mapped_members(rings_needed.nan_to_num(0, 0).reshape(-1, d).amax(0))
    if exact := readable(counts):
        rings = [int(max(each, default=0)) + 1 for each in counts.T.tolist()]
    elif isinstance(kernel, Student) and domain.closed_count:
        raise NotImplementedError(
            "Between two bounds the student kernel's tails need a number of images that depends "
            "on the data, which cannot be read here; call it eagerly, or use another kernel."
        )
    else:
        rings = [2 if domain.closed_count <= 2 else 1] * d
        # Counted for one query, so that a traced program can take any number of them.
        if math.prod([1 + len(axis.copies(rings[0])) for axis in domain.axes]) - 1 > MOST_IMAGES:
            return None
    round_ = shear is None and not kernel.box
    # Centred first, as an image may need more digits than its query has.
    origin = median_row(pairs.samples, pairs.log_weights)
    every_row = torch.arange(base.shape[-1], device=base.device)
    queries = _Images(pairs.queries - origin, reach.square(), every_row)
    wide_origin = origin.to(widest_float(base.device))
    find = partial(_find_images, domain, wide_origin, scale, rings, round_, exact)
    # A few queries show at little cost that there are far too many.
    step, worst = base.shape[-1] // 16, math.prod(1 + 2 * count for count in rings)
    if exact and step > 16 and worst * len(every_row) > 16 * most:
        few = _Images(queries.points[..., ::step, :], queries.room[..., ::step], every_row[::step])
        if find(few, 2 * most / step) is None:
            return None
    if (listed := find(queries, most)) is None:
        return None
    points, _, rows = listed
    groups, codes = pairs.query_groups, pairs.query_codes
    images = pairs._replace(
        queries=points,
        samples=pairs.samples - origin,
        query_groups=None if groups is None else groups.index_select(-1, rows),
        query_codes=None if codes is None else codes.index_select(-2, rows),
        floor=base.index_select(-1, rows),
    )
    at_images = whitened_sum(kernel, images, shear, replace(settings, memo=None))
    total = _add_by_row(at_queries, at_images, rows)
    if exact:
        return total
    covered = span * in_lengths.amax(-1, keepdim=True) <= rings[0]
    return Totals(total.log_sum.where(covered, math.nan), total.means)
