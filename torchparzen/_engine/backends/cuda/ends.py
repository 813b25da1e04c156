"""Kernels that take a small problem from the caller's tensors to the results, either way.

Each is a sweep by differences, with what the layers above would do before and after it.
"""

import triton
import triton.language as tl

from torchparzen._engine.backends.cuda.differences import sum_share
from torchparzen._engine.backends.cuda.places import is_real, locate, start_of
from torchparzen._engine.backends.cuda.records import SIZES, Form, Inputs, Operand, Outputs, Place
from torchparzen._engine.backends.cuda.sums import find_row, offset_of, rows_of, store_sums
from torchparzen._engine.backends.cuda.tiles import BITS, INF

RUN = tl.constexpr(512)  # values that a program looks through at a time


@triton.jit
def _nan_unless_finite(operand: Operand, count: tl.tensor, at: Place) -> tl.tensor:
    values, marks = start_of(operand, at.own, count), tl.full((RUN,), 0.0, tl.float32)
    for start in range(0, count, RUN):
        index = start + tl.arange(0, RUN)
        marks += (tl.load(values + index, index < count, 0.0) * 0.0).to(tl.float32)
    return tl.sum(marks, 0)


@triton.jit
def _log_volume(width: Operand, at: Place) -> tl.tensor:
    logs = tl.full((32,), 0.0, tl.float64)
    for start in range(0, at.d, 32):
        k = start + tl.arange(0, 32)
        logs += tl.log(tl.load(start_of(width, at.own, at.d) + k, k < at.d, 1.0).to(tl.float64))
    return tl.sum(logs, 0)


@triton.jit
def _flaws(points: Operand, at: Place, form: Form) -> tl.tensor:
    """For each own point zero; or NaN if it holds one, and else infinity if it holds that."""
    flaws = tl.full((form.own, 16), 0.0, form.dtype)
    rows = start_of(points, at.own, at.own.size * at.d) + (at.own.lanes + at.own.start) * at.d
    for start in range(0, at.d, 16):
        k = start + tl.arange(0, 16)[None, :]
        size = tl.abs(tl.load(rows + k, tl.where(k < at.d, is_real(at.own), False), 0.0))
        flaws += tl.where(size < INF, 0.0, size)
    return tl.sum(flaws, 1, keep_dims=True)


@triton.jit(do_not_specialize=SIZES)
def evaluate(
    inputs: Inputs,
    out: Outputs,  # this and the next two are None unless there will be a backward pass
    shifts: tl.tensor,
    totals: tl.tensor,
    results: tl.tensor,
    log_divisor: tl.float64,
    own_count: tl.tensor,
    other_count: tl.tensor,
    splits: tl.tensor,
    d: tl.tensor,
    columns: tl.tensor,
    form: Form,
) -> None:
    at = locate(None, own_count, other_count, splits, d, columns, form)
    sums = sum_share(inputs, out, at, form)
    log_volume = _log_volume(inputs.scale, at)
    invalid = log_volume * 0.0 + _nan_unless_finite(inputs.other.points, other_count * d, at)
    if inputs.other.bias is not None:  # whatever is wrong with the weights shows in the first
        invalid += tl.exp(tl.load(start_of(inputs.other.bias, at.own, other_count))) * 0.0
    shift = sums.shift.to(tl.float64) / tl.full((), BITS, tl.float64)
    logs = tl.log(sums.total.to(tl.float64)) + shift - (log_volume + invalid)
    logs -= tl.full((), log_divisor, tl.float64)

    flaws, real = _flaws(inputs.own.points, at, form), is_real(at.own)
    place = at.own.problem * own_count + at.own.start + at.own.lanes
    tl.store(results + place, tl.where(flaws == 0.0, logs.to(form.dtype), -flaws), real)
    if totals is not None:
        store_sums(sums, out, at, form)
        tl.store(shifts + place, sums.shift, real)
        tl.store(totals + place, tl.where(flaws == 0.0, sums.total, 0.0), real)


@triton.jit
def _pull_queries(
    k: tl.tensor,
    inputs: Inputs,
    swept: tl.tensor,
    of_queries: tl.tensor,
    of_width: tl.tensor,
    at: Place,
    form: Form,
    forward: Form,
) -> None:
    """One feature's gradients, from the moments that the forward sweep gathered."""
    problem, m, rows = at.own.problem, at.other.size, rows_of(at.d, at.columns, forward)
    width = tl.load(start_of(inputs.scale, at.own, at.d) + k)
    widening = tl.full((RUN,), 0.0, form.dtype)
    for start in range(0, m, RUN):
        query = start + tl.arange(0, RUN)
        total = tl.load(start_of(inputs.other.total, at.own, m) + query, query < m, 0.0)
        counts = total != 0.0
        gain = tl.load(start_of(inputs.other.gain, at.own, m) + query, counts, 0.0)
        share = gain / tl.where(counts, total, 1.0)
        if of_queries is not None:
            first = tl.load(swept + offset_of(problem, query, k, m, rows, forward), counts, 0.0)
            tl.store(
                of_queries + (problem * m + query) * at.d + k, share * first / -width, query < m
            )
        if of_width is not None:
            place = offset_of(problem, query, rows.second + k, m, rows, forward)
            widening += share * tl.load(swept + place, counts, 0.0) - gain
    if of_width is not None:
        tl.store(of_width + problem * at.d + k, tl.sum(widening, 0) / width)


@triton.jit(do_not_specialize=SIZES)
def pull(
    inputs: Inputs,
    out: Outputs,  # None unless the samples or their weights want a gradient
    swept: tl.tensor,  # the forward sweep's sums
    of_queries: tl.tensor,  # each gradient is None if it is not wanted
    of_samples: tl.tensor,
    of_width: tl.tensor,
    of_log_weights: tl.tensor,
    own_count: tl.tensor,
    other_count: tl.tensor,
    splits: tl.tensor,
    d: tl.tensor,
    columns: tl.tensor,
    form: Form,
    forward: Form,
) -> None:
    """A program owns some samples, and takes its turn at the features of the queries."""
    at = locate(None, own_count, other_count, splits, d, columns, form)
    if out.sums is not None:
        sums = sum_share(inputs, out, at, form)
        place, real = at.own.problem * own_count + at.own.start + at.own.lanes, is_real(at.own)
        if of_log_weights is not None:
            tl.store(of_log_weights + place, sums.total, real)
        if of_samples is not None:
            store_sums(sums, out, at, form)
            tl.debug_barrier()
            for start in range(0, d, 16):
                k = start + tl.arange(0, 16)[None, :]
                wanted = tl.where(k < d, real, False)
                width = tl.load(start_of(inputs.scale, at.own, d) + k, k < d, 1.0)
                first = tl.load(find_row(out, k, at, form), wanted, 0.0)
                tl.store(of_samples + place * d + k, first / -width, wanted)
    if of_queries is not None or of_width is not None:
        for feature in range(at.own.start // form.own, d, at.own.padded // form.own):
            _pull_queries(feature, inputs, swept, of_queries, of_width, at, form, forward)
