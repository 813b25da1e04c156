"""The sweep on tensor cores, in two launches of one kernel. A tile is [own, others].

The first launch trusts every product, and reports the rows of each split in which it should not
have. The second, the *careful* one, sums those rows of those splits again, and measures their
doubtful pairs by differences. Its branches would slow the first one down severalfold.
"""

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda import doubts, product_moments
from torchparzen._engine.backends.cuda.halves import load_block, multiply
from torchparzen._engine.backends.cuda.offsets import add_moments
from torchparzen._engine.backends.cuda.places import (
    is_idle,
    locate,
    locate_others,
    point_indices,
    share_of_tiles,
)
from torchparzen._engine.backends.cuda.records import (
    SIZES,
    Doubt,
    Doubted,
    Factors,
    Form,
    Inputs,
    Outputs,
    Place,
    Span,
)
from torchparzen._engine.backends.cuda.sums import start_sums, store_sums
from torchparzen._engine.backends.cuda.terms import add_terms, without_own_group
from torchparzen._engine.backends.cuda.tiles import INF, load_resident, load_tile, packed_row

FAR = tl.constexpr(1e30)  # a squared distance that stands for no pair at all


@triton.jit
def _with_lanes(span: Span, start: tl.tensor, lanes: tl.tensor) -> Span:
    return Span(span.problem, span.size, span.extent, span.padded, start, lanes)


@triton.jit
def _dots(own: tl.tuple, others: tl.tuple, form: Form) -> tl.tensor:
    """The parts are added in the same order whichever side is owned, so the bits are the same."""
    transposed: tl.tuple = ()
    for part in tl.static_range(len(others)):
        transposed = transposed + (tl.trans(others[part]),)
    return multiply(own, transposed, 1, form.owns_samples)


@triton.jit
def _dots_in_blocks(own: Span, other: Span, factors: Factors, at: Place, form: Form) -> tl.tensor:
    dots = tl.full((form.own, form.others), 0.0, form.dtype)
    for low in range(0, at.d, form.block):
        features = low + tl.arange(0, form.block)[None, :]
        a = load_block(factors.own.high, factors.own.low, own, features, at.d, form)
        b = load_block(factors.other.high, factors.other.low, other, features, at.d, form)
        dots += _dots(a, b, form)
    return dots


@triton.jit(do_not_specialize=SIZES)
def sweep(
    inputs: Inputs,
    out: Outputs,
    factors: Factors,
    doubted: Doubted,  # None if a careful launch is the only one
    own_count: tl.tensor,
    other_count: tl.tensor,
    splits: tl.tensor,
    d: tl.tensor,
    columns: tl.tensor,
    form: Form,
    doubt: Doubt,
    CAREFUL: tl.constexpr,
) -> None:
    at = locate(inputs.live, own_count, other_count, splits, d, columns, form)
    if is_idle(at):
        return
    own_span = at.own
    if CAREFUL and doubted is not None:
        if at.own.start >= tl.load(doubted.counts + at.part):
            return
        at = doubts.with_doubted_points(at, doubted)
        own_span = _with_lanes(at.own, at.own.start, point_indices(at.own))

    gathers: tl.constexpr = form.by_point and (form.one_block and not CAREFUL)
    # Of a Gaussian's unweighted terms, the largest shows the least distance.
    shift_tells: tl.constexpr = not form.replay and (
        inputs.other.bias is None and inputs.pair_log_weights is None
    )
    kept, sums = load_resident(inputs, at, form), start_sums(out, at, form)
    features = tl.arange(0, form.block)[None, :]
    own_norms = tl.load(packed_row(factors.own.norms, own_span, 0, 1))
    if form.one_block:
        own = load_block(factors.own.high, factors.own.low, own_span, features, d, form)
    gathered = product_moments.start_gathering(form)
    if form.by_point and not gathers:
        product_moments.start_in_memory(out, at, form)
    nearest = tl.full((form.own, 1), FAR, form.dtype)
    any_doubtful = tl.full((form.own, 1), 0, tl.int32)

    start, stop = share_of_tiles(at, form)
    for index in range(start, stop):
        span = locate_others(at, index, form)
        rows = _with_lanes(span, span.start, tl.arange(0, form.others)[:, None])
        if form.one_block:
            others = load_block(factors.other.high, factors.other.low, rows, features, d, form)
            dots = _dots(own, others, form)
        else:
            dots = _dots_in_blocks(own_span, rows, factors, at, form)
        tile = load_tile(inputs, kept, at, span, form)
        other_norms = tl.load(packed_row(factors.other.norms, span, 0, 1))
        norms = own_norms + other_norms
        t = without_own_group(tl.fma(dots, -2.0, norms) * tile.sample.stretch, tile, inputs)

        if CAREFUL or not form.prescaled:
            doubtful = doubts.is_doubtful(t, norms, tile.sample.stretch, doubt, form)
            doubtful &= (other_norms != INF) & (own_norms != INF)
            if inputs.own.groups is not None:
                doubtful &= tile.own.groups != tile.other.groups
            if CAREFUL:
                rounds = doubts.count_rounds(doubtful)
                t = tl.where(other_norms == INF, INF, t)
                t = doubts.measure_again(t, doubtful, rounds, tile, inputs, factors, at, form)
            else:
                any_doubtful |= tl.max(doubtful.to(tl.int32), 1, keep_dims=True)
        elif not shift_tells:
            nearest = tl.minimum(nearest, tl.min(t, 1, keep_dims=True))

        if form.prescaled:
            t -= tile.bias
        sums, pulls = add_terms(sums, t, tile, kept, inputs, out, at, form, False)
        if gathers:
            pulled = product_moments.as_factor(pulls.pull, form)
            gathered = product_moments.gather(
                gathered, pulls.decay, pulled, others, rows, features, factors, at, form
            )
        elif form.by_point:
            sound = tl.where(doubtful, 0.0, pulls.pull) if CAREFUL else pulls.pull
            pulled = product_moments.as_factor(sound, form)
            product_moments.add_in_memory(
                pulls.decay, pulled, own_span, rows, factors, out, at, form
            )
            if CAREFUL:
                doubts.add_doubtful_moments(
                    pulls.pull, doubtful, rounds, tile, inputs, factors, out, at, form
                )
        elif form.first or form.second:  # of a drift: by differences, with these terms
            sums = add_moments(sums, pulls, tile, inputs, out, at, form)

    store_sums(sums, out, at, form)
    if gathers:
        product_moments.store_gathered(gathered, own, out, at, form)
    if not CAREFUL:
        if form.prescaled:
            nearest = tl.minimum(-sums.shift, FAR) if shift_tells else nearest
            # A minimum passes over the NaN of a point that is out of range, and a sum does not.
            suspect = doubts.may_be_doubtful(nearest, own_norms, doubt, form)
            doubts.report(suspect | (sums.total != sums.total), doubted, at)
        else:
            doubts.report(any_doubtful != 0, doubted, at)
