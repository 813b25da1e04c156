"""The fused CPU sweep.

Each SIMD lane holds one own point. Each tile of other points goes through steps that share a
buffer in the first level cache: measure the squared distances, weigh them by the kernel, add
the moments and the carried values.
"""

from typing import Any

from torchparzen._engine.backends.cpu import codes, drift, folds, moments, sparse, terms
from torchparzen._engine.backends.cpu.compiler import compiled
from torchparzen._engine.backends.cpu.distances import distance_to_node, measure
from torchparzen._engine.backends.cpu.exponential import exp2
from torchparzen._engine.backends.cpu.lanes import any_lane, fill, maximum, minimum, where, widen
from torchparzen._engine.backends.cpu.memory import at, given, numbers, rows_like
from torchparzen._engine.backends.cpu.panel import open_panel, pack, pack_one, unpack, visit_tiles
from torchparzen._engine.backends.cpu.sums import clear_sums, move_shift, widen_recent
from torchparzen._engine.backends.cpu.sweep_job import SweepJob

RECENT_TILES = 16  # that are added up in the job's own precision
LARGE_TOTAL = 24.0  # bits; a gradient over a much larger total could underflow


@compiled
def _open(job: SweepJob) -> None:
    clear_sums(job)
    unshifted = job.replay or (job.compact and not job.by_pair and not given(job.log_weights))
    job.settled = unshifted
    job.shift[0] = fill(job.shift, 0.0 if unshifted else job.lowest)
    if job.owns_samples:
        job.bias[0] = fill(job.bias, 0.0)
        if given(job.log_weights):
            pack_one(job, job.log_weights, job.bias)
    elif job.replay:
        pack_one(job, job.query_shift, job.shift)
        pack_one(job, job.query_gain, job.gain)
        pack_one(job, job.query_total, job.known_total)
    if job.has_values and job.replay:
        pack(job, job.own_values, job.columns, job.columns, job.values)
    if job.coded:
        pack(job, job.own_codes, job.code_count, job.code_count, job.codes)
    if job.streams:
        terms.prepare_stream(job)
    if job.drifts:
        drift.load_drift(job)
    if given(job.own_groups):
        pack_one(job, job.own_groups, job.labels)
        job.least_label = job.greatest_label = job.own_groups[job.start]
        for lane in range(job.count):
            job.least_label = min(job.least_label, numbers(job.labels)[lane])
            job.greatest_label = max(job.greatest_label, numbers(job.labels)[lane])


@compiled
def _write_terms(job: SweepJob, start: int, count: int) -> None:
    for j in range(count if given(job.terms_out) else 0):
        target = at(job.terms_out, (start + j) * job.own_count)
        if job.count == job.lanes:
            rows_like(job.tile, at(target, job.start))[0] = job.factors[j]
        else:
            unpack(job, at(job.factors, j), 1, target, job.start)


@compiled
def _weigh(job: SweepJob, start: int, count: int) -> Any:
    if not job.replay and not job.settled:
        terms.raise_shift(job, start, count)
    if job.drifts:
        return drift.weigh_drifting(job, start, count)
    if job.moments or job.has_values or job.streams or given(job.log_weights):
        return terms.weigh(job, start, count, given(job.log_weights))
    return terms.weigh(job, start, count, False)


@compiled
def _add_tile(job: SweepJob, start: int, count: int) -> None:
    excludes, close = terms.shares_a_group(job, start, count), True
    if job.streams and job.settled and not excludes:
        total = terms.stream(job, start, count)
    else:
        if job.by_pair:
            terms.load_pair_bias(job, start, count)
        if job.folded:
            folds.measure(job, start, count)
        else:
            close = measure(job, start, count)
        if job.coded and job.gaussian:  # whose log term is minus half the squared distance
            codes.charge(job, start, count, job.tile, 2.0)
        elif job.coded:
            codes.charge(job, start, count, job.pair_bias, -1.0)
        if excludes:
            terms.exclude_own_group(job, start, count)
        total = _weigh(job, start, count)
    job.total[0] += widen(total)

    if job.moments:
        if job.drifts:
            drift.add_drifting_moments(job, start, count)
        elif job.folded:
            folds.add_moments(job, start, count)
        elif job.sifts and sparse.is_faster(job, count, close):
            sparse.add_moments(job, start, count)
        elif job.product and not close:
            moments.add_moments_by_product(job, start, count)
        else:
            moments.add_moments_directly(job, start, count)
    if job.unlike:
        codes.add_unlike(job, start, count)
    if job.has_values and given(job.carried_out):
        moments.carry_values(job, start, count)
    if job.by_pair and job.owns_samples:
        _write_terms(job, start, count)
    if job.moments or job.has_values or job.unlike:
        job.recent_tiles += 1
        if job.recent_tiles == RECENT_TILES:
            widen_recent(job)


@compiled
def _matters(job: SweepJob, node: int) -> bool:
    """Whether a point in the node's box could add more than the tolerance to any lane."""
    t = distance_to_node(job, node)
    if job.compact:
        return any_lane(t < job.edge)
    if job.owns_samples:
        # A small weight does not make the derivative by that weight small.
        bound = terms.log_term(job, t, maximum(job.bias[0], 0.0)) + job.peak[node]
        return any_lane(exp2(minimum(bound, 0.0)) > job.tolerance)
    bound = terms.log_term(job, t, fill(job.tile, job.peak[node])) - job.shift[0]
    total = widen(job.known_total[0]) if job.replay else job.total[0]
    return any_lane(widen(exp2(minimum(bound, 90.0))) > total * job.tolerance)


@compiled
def _close(job: SweepJob, split: int) -> None:
    widen_recent(job)
    if job.replay:
        job.shift[0] = fill(job.shift, 0.0)
    elif not job.compact and job.settled:
        large = job.total[0] > 2.0**LARGE_TOTAL
        move_shift(job, where(large, job.shift[0] + LARGE_TOTAL, job.shift[0]))
    start = (split * job.batch + job.problem) * job.own_count + job.start
    for lane in range(job.count):
        job.shift_out[start + lane] = numbers(job.shift)[lane]
        job.total_out[start + lane] = numbers(job.total)[lane]
    if job.moments:
        unpack(job, job.sums, job.d, job.first_out, start)
        unpack(job, at(job.sums, job.d), job.d, job.second_out, start)
    if job.unlike:
        unpack(job, at(job.sums, job.unlike_row), job.code_count, job.unlike_out, start)
    if job.has_values:
        unpack(job, at(job.sums, job.sum_count - job.columns), job.columns, job.carried_out, start)


@compiled
def sum_panel(job: SweepJob, task: int) -> None:
    split = open_panel(job, task)
    _open(job)
    visit_tiles(job, split, _matters, _add_tile)
    _close(job, split)
