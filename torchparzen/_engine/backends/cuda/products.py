"""The sweep on tensor cores, in two launches of one kernel. A tile is [own, others].

The first launch trusts every product, and reports the rows of each split in which it should not
have. The second, the *careful* one, sums those rows of those splits again, and measures their
doubtful pairs by differences. Its branches would slow the first one down severalfold.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda import doubts, product_moments
from torchparzen._engine.backends.cuda.halves import dots_of, load_blocks, other_rows
from torchparzen._engine.backends.cuda.offsets import add_moments
from torchparzen._engine.backends.cuda.places import (
    is_idle,
    locate,
    locate_others,
    point_indices,
    share_of_tiles,
)
from torchparzen._engine.backends.cuda.product_moments import ASIDE, Gathered
from torchparzen._engine.backends.cuda.records import (
    SIZES,
    Doubt,
    Doubted,
    Factors,
    Form,
    Inputs,
    Outputs,
    Place,
    Resident,
    Running,
    Span,
)
from torchparzen._engine.backends.cuda.sums import start_sums, store_sums
from torchparzen._engine.backends.cuda.terms import add_terms, without_own_group
from torchparzen._engine.backends.cuda.tiles import INF, load_resident, load_tile, packed_row


class Own(NamedTuple):
    """What a program loads once of its own points' `Halves`."""

    span: Span  # in which no lane is past the padding
    norms: Any
    blocks: Any


class Progress(NamedTuple):
    sums: Running
    gathered: Any  # for each resident block of features
    signs: Any  # of doubt


@triton.jit
def _add_tiles(
    progress: Progress,
    start: tl.tensor,
    stop: tl.tensor,
    own: Own,
    kept: Resident,
    inputs: Inputs,
    factors: Factors,
    out: Outputs,
    at: Place,
    form: Form,
    doubt: Doubt,
) -> Progress:
    sums, gathered, signs = progress
    for index in range(start, stop):
        span, rows = (
            locate_others(at, index, form),
            other_rows(at, index * form.others, form.others),
        )
        others = load_blocks(factors.other, rows, at.d, form)
        dots = dots_of(own.blocks, others, own.span, rows, factors, at.d, form)
        tile = load_tile(inputs, kept, at, span, form)
        other_norms = tl.load(packed_row(factors.other.norms, span, 0, 1))
        norms = own.norms + other_norms
        t = without_own_group(tl.fma(dots, -2.0, norms) * tile.sample.stretch, tile, inputs)

        if form.careful:
            doubtful = doubts.find(t, own.norms, other_norms, tile, inputs, doubt, form)
            rounds, t = doubts.count_rounds(doubtful), tl.where(other_norms == INF, INF, t)
            t = doubts.measure_again(t, doubtful, rounds, own.span, tile, inputs, factors, at, form)
        else:
            signs = doubts.watch(signs, t, own.norms, other_norms, tile, inputs, doubt, form)

        if form.prescaled:
            t -= tile.bias
        sums, pulls = add_terms(sums, t, tile, kept, inputs, out, at, form, False)
        if form.by_point:
            sound = tl.where(doubtful, 0.0, pulls.pull) if form.careful else pulls.pull
            pulled = product_moments.as_factor(sound, pulls.decay, form)
            if form.careful:
                product_moments.add_in_memory(pulled, own.span, rows, factors, out, at, form)
                doubts.add_doubtful_moments(
                    pulls.pull, doubtful, rounds, own.span, tile, inputs, factors, out, at, form
                )
            elif form.blocks == 0:
                product_moments.set_aside(pulled, index - start, out, form)
            else:
                added: tl.tuple = ()
                for k in tl.static_range(form.blocks):
                    features = k * form.block + tl.arange(0, form.block)[None, :]
                    block = product_moments.gather(
                        Gathered(*gathered[k]), pulled, others[k], rows, features, factors, at, form
                    )
                    added = added + (block,)
                gathered = added
        elif form.first or form.second:  # of a drift: by differences, with these terms
            sums = add_moments(sums, pulls, tile, inputs, out, at, form)
    return Progress(sums, gathered, signs)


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
) -> None:
    at = locate(inputs.live, own_count, other_count, splits, d, columns, form)
    if is_idle(at):
        return
    span = at.own
    if form.careful and doubted is not None:
        if at.own.start >= tl.load(doubted.counts + at.part):
            return
        at = doubts.with_doubted_points(at, doubted)
        span = Span(
            span.problem, span.size, span.extent, span.padded, at.own.start, point_indices(at.own)
        )
    norms = tl.load(packed_row(factors.own.norms, span, 0, 1))
    own, kept = (
        Own(span, norms, load_blocks(factors.own, span, d, form)),
        load_resident(inputs, at, form),
    )

    gathered: tl.tuple = ()
    if form.by_point and (form.careful or form.blocks == 0):
        product_moments.start_in_memory(out, at, form)
    elif form.by_point:
        for _ in tl.static_range(form.blocks):
            gathered = gathered + (product_moments.start_gathering(form.block, form),)
    progress = Progress(start_sums(out, at, form), gathered, doubts.no_signs(form))

    start, stop = share_of_tiles(at, form)
    if form.by_point and (form.blocks == 0 and not form.careful):
        for run in range(start, stop, ASIDE // form.others):
            end = tl.minimum(run + ASIDE // form.others, stop)
            progress = _add_tiles(
                progress, run, end, own, kept, inputs, factors, out, at, form, doubt
            )
            product_moments.add_what_was_set_aside(run, end, factors, out, at, form)
    else:
        progress = _add_tiles(
            progress, start, stop, own, kept, inputs, factors, out, at, form, doubt
        )

    store_sums(progress.sums, out, at, form)
    for k in tl.static_range(len(gathered)):
        features = k * form.block + tl.arange(0, form.block)[None, :]
        product_moments.put(
            Gathered(*progress.gathered[k]), features, span, factors, out, at, form, False
        )
    if not form.careful:
        doubts.report(
            doubts.is_suspect(progress.signs, progress.sums, norms, doubt, form), doubted, at
        )
