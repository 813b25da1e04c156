"""Sums with codes as sums without them, which a lattice can serve.

A code's factor is λ + (1 − λ)·[the codes match], for λ = exp(−penalty). A match is a Gaussian of
the codes that is too narrow to reach another. So f codes give 2^f sums, each with some of the
codes as further features.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from torchparzen._compat import readable
from torchparzen._engine import dispatch
from torchparzen._engine.methods import Offer
from torchparzen._engine.methods.lattice import MAX_FEATURES, fits_a_lattice
from torchparzen._engine.problem import Pairs, Totals, skipped_share
from torchparzen._engine.settings import Settings
from torchparzen._engine.sweep import Sweep
from torchparzen._kernels import Kernel

type Summer = Callable[[Pairs, Settings], Totals]

MOST_CODES = 3
LEAST_PAIRS = 2**24  # under which planning the parts takes longer than they could save
SURE_PAIRS = 2**31  # from which a lattice for the first part is reason enough


def _part(pairs: Pairs, matched: tuple[bool, ...]) -> Pairs:
    """The pairs whose `matched` codes are equal. Codes are whole numbers."""
    assert pairs.penalties is not None
    plain = pairs._replace(query_codes=None, sample_codes=None, penalties=None)
    if not (chosen := [k for k, flag in enumerate(matched) if flag]):
        return plain

    # A table of categories alone comes with one feature that is zero.
    is_blank = len(plain.width) == 1 and not (pairs.samples.any() or pairs.queries.any())
    kept = slice(int(is_blank), None)

    def joined(points: Tensor, codes: Tensor | None) -> Tensor:
        assert codes is not None
        return torch.cat([points[:, kept], codes[:, chosen]], 1)

    depth = pairs.penalties.detach()[chosen] - math.log(skipped_share(pairs.samples.dtype) / 4)
    samples = joined(pairs.samples, pairs.sample_codes)
    is_same = pairs.queries is pairs.samples and pairs.query_codes is pairs.sample_codes
    return plain._replace(
        queries=samples if is_same else joined(pairs.queries, pairs.query_codes),
        samples=samples,
        width=torch.cat([pairs.width[kept], (2 * depth).rsqrt()]),
    )


def _as_sweep(kernel: Kernel, pairs: Pairs) -> Sweep:
    return Sweep(kernel, pairs.map(lambda x: x.detach()[None]))


def _pays(kernel: Kernel, pairs: Pairs, parts: list[Pairs], settings: Settings) -> bool:
    def offer(pairs: Pairs) -> Offer:
        sweep = _as_sweep(kernel, pairs)
        return dispatch.first_offer(sweep, dispatch.choose_backend(sweep, settings), settings)

    if (first := offer(parts[0])).method is not dispatch.LATTICE:
        return False
    if (
        len(pairs.queries) * len(pairs.samples) >= SURE_PAIRS
        and len(parts[-1].width) <= MAX_FEATURES
    ):
        return True
    return first.cost + sum(offer(part).cost for part in parts[1:]) < offer(pairs).cost


def sum_by_matches(
    summer: Summer, kernel: Kernel, pairs: Pairs, settings: Settings
) -> Totals | None:
    """What `summer` gives for these pairs, or None if it would be as fast by itself."""
    penalties, size = pairs.penalties, pairs.queries.shape[-2] * pairs.samples.shape[-2]
    if penalties is None or penalties.shape[-1] > MOST_CODES or settings.method != "auto":
        return None
    may_read = (settings.may_sync or pairs.samples.is_cpu) and readable(*pairs)
    if not may_read or size < LEAST_PAIRS or pairs.batch_shape or pairs.stretch is not None:
        return None
    if pairs.query_codes is None or pairs.query_codes.isnan().any():
        return None
    choices = list(product((False, True), repeat=len(penalties)))
    if not fits_a_lattice(_as_sweep(kernel, _part(pairs, choices[0]))):
        return None
    parts, settings = [_part(pairs, matched) for matched in choices], replace(settings, memo=None)
    if not _pays(kernel, pairs, parts, settings):
        return None

    penalties = penalties.clamp_min(1e-30)
    factors = (-penalties, (-(-penalties).expm1()).log())
    terms, means, floor = [], [], pairs.floor
    for matched, part in zip(choices, parts, strict=True):
        share = sum(factors[flag][k] for k, flag in enumerate(matched))
        assert isinstance(share, Tensor)
        part = part if floor is None else part._replace(floor=floor - share.detach())
        found = summer(part, settings)
        terms.append(term := found.log_sum + share)
        means += [] if found.means is None else [found.means]
        floor = term.detach() if floor is None else floor.maximum(term.detach())
    logs = torch.stack(terms)
    empty = (logs == -math.inf).all(0)
    logs = logs.masked_fill(empty, 0)
    mean = (logs.softmax(0)[..., None] * torch.stack(means)).sum(0) if means else None
    return Totals(logs.logsumexp(0).masked_fill(empty, -math.inf), mean)
