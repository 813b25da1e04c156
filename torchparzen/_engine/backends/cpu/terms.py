"""From a tile's squared distances to its terms."""

from typing import Any

from torchparzen._engine.backends.cpu.codes import charge
from torchparzen._engine.backends.cpu.compiler import compiled
from torchparzen._engine.backends.cpu.distances import dot_tile, stretch_of
from torchparzen._engine.backends.cpu.exponential import exp2, floored_exp2
from torchparzen._engine.backends.cpu.lanes import (
    any_lane,
    count_lanes,
    fill,
    lane_bits,
    maximum,
    minimum,
    where,
)
from torchparzen._engine.backends.cpu.memory import at, given, numbers, rows_like
from torchparzen._engine.backends.cpu.panel import INF, pack, pack_one
from torchparzen._engine.backends.cpu.sums import move_shift
from torchparzen._engine.backends.cpu.sweep_job import SweepJob
from torchparzen._engine.sweep import BITS_PER_NAT

LAG = 12.0  # bits by which the shift may trail the largest term, which saves most rescaling
HEADROOM = 40.0  # bits; a shift this near the largest possible term is never raised again
BY_FEATURE, AT_ONCE, STRETCHED = range(3)  # how `stream` scales squared gaps


@compiled
def shares_a_group(job: SweepJob, start: int, count: int) -> bool:
    """Whether a tile may hold a point of one of the panel's groups."""
    found = False
    for row in range(start, start + count if given(job.own_groups) else 0):
        found |= (job.least_label <= job.other_groups[row]) & (
            job.other_groups[row] <= job.greatest_label
        )
    return found


@compiled
def exclude_own_group(job: SweepJob, start: int, count: int) -> None:
    for j in range(count):
        job.tile[j] = where(job.labels[0] == job.other_groups[start + j], INF, job.tile[j])


@compiled
def load_pair_bias(job: SweepJob, start: int, count: int) -> None:
    step = job.sample_count
    if not given(job.pair_log_weights):
        for j in range(count):
            job.pair_bias[j] = fill(job.tile, 0.0)
        return
    if not job.owns_samples:
        pack(job, at(job.pair_log_weights, start), step, count, job.pair_bias)
        return
    for j in range(count):
        source = at(job.pair_log_weights, (start + j) * step)
        if job.count == job.lanes:
            job.pair_bias[j] = rows_like(job.tile, at(source, job.start))[0]
        else:
            pack_one(job, source, at(job.pair_bias, j))


@compiled
def _bias(job: SweepJob, start: int, j: int, weighted: bool) -> Any:
    """The log weights of a tile's row, in bits."""
    bias = fill(job.tile, 0.0)
    if weighted:
        bias = job.bias[0] if job.owns_samples else fill(job.tile, job.log_weights[start + j])
    return job.pair_bias[j] * BITS_PER_NAT + bias if job.by_pair else bias


@compiled
def log_term(job: SweepJob, t: Any, bias: Any) -> Any:
    """The part of a pair's term that is kept as a logarithm, in bits."""
    if job.compact:
        return where(t < job.edge, bias, -INF)
    if job.gaussian:  # its formula is linear, so the change of base can go into the constant
        return t * job.formula(BITS_PER_NAT, job.d)[0] + bias
    return job.formula(t, job.d)[0] * BITS_PER_NAT + bias


@compiled
def raise_shift(job: SweepJob, start: int, count: int) -> None:
    """Keep each lane's shift near its largest term."""
    top = job.shift[0]
    if job.by_pair or given(job.log_weights):
        for j in range(count):
            bias = _bias(job, start, j, given(job.log_weights))
            top = maximum(log_term(job, job.tile[j], bias), top)
    else:
        nearest = fill(job.tile, INF)
        for j in range(count):
            nearest = minimum(job.tile[j], nearest)
        top = maximum(log_term(job, nearest, fill(job.tile, 0.0)), top)
    if any_lane(top - job.shift[0] > LAG):
        move_shift(job, top)
        if not job.by_pair:
            # Far from zero, `stream` would round a term otherwise than a replay does.
            ceiling = max(job.ceiling[0], -HEADROOM) if given(job.ceiling) else 0.0
            job.settled = not any_lane(~(top > ceiling - HEADROOM))


@compiled
def weight_of(job: SweepJob, start: int, j: int, weighted: bool) -> Any:
    """A row's shifted terms, but for the profile of a compact kernel."""
    t = job.tile[j]
    if job.compact and not job.by_pair and not weighted:
        return where(t < job.edge, fill(job.tile, 1.0), 0.0)
    shift = fill(job.tile, job.query_shift[start + j]) if job.owns_samples else job.shift[0]
    return exp2(log_term(job, t, _bias(job, start, j, weighted)) - shift)


@compiled
def gain_of(job: SweepJob, row: int) -> Any:
    return fill(job.tile, job.query_gain[row]) if job.owns_samples else job.gain[0]


@compiled
def weigh(job: SweepJob, start: int, count: int, weighted: bool) -> Any:
    """Sum a tile's terms. For the moments, leave each pair's coefficient in the tile."""
    if job.has_values and job.replay:
        source = at(job.other_values, start * job.columns)
        dot_tile(job.values, job.columns, source, count, job.factors)
    total, largest, notable = fill(job.tile, 0.0), job.largest_pull[0], 0
    negligible = largest * job.tolerance
    for j in range(count):
        row, t = start + j, job.tile[j]
        weight = weight_of(job, start, j, weighted)
        value, slope = job.formula(minimum(t, 1.0) if job.compact else t, job.d)
        if job.has_values:
            job.weights[j] = weight * value if job.compact else weight
        if job.replay:
            weight *= gain_of(job, row) + job.factors[j] if job.has_values else gain_of(job, row)
        term = weight * value if job.compact else weight
        total += term
        if job.unlike or (job.by_pair and job.owns_samples):
            job.factors[j] = term
        if job.moments:
            pull = weight * slope
            size = abs(pull) * t
            if given(job.stretch):
                pull *= stretch_of(job, row)
            job.tile[j] = pull
            if job.sifts:
                largest = maximum(size, largest)
                lanes = numbers(job.notable)[j] = lane_bits(~(size <= negligible))
                notable += count_lanes(lanes)
    job.largest_pull[0], job.notable_count = largest, notable
    return total


@compiled
def prepare_stream(job: SweepJob) -> None:
    steepness, job.is_round = numbers(job.steepness), True
    for k in range(job.features):
        steepness[k] = job.scale[k] * job.scale[k] * job.formula(BITS_PER_NAT, job.d)[0]
        job.is_round &= steepness[k] == steepness[0]


@compiled
def _exponents(job: SweepJob, start: int, count: int, weighted: bool, scaling: int) -> None:
    floor, steepness = -job.shift[0], numbers(job.steepness)
    for row in range(start, start + count):
        base = floor + job.log_weights[row] if weighted else floor
        exponent = base if scaling == BY_FEATURE else fill(job.tile, -0.0)
        for k in range(job.features):
            gap = job.points[k] - job.other[row * job.features + k]
            exponent += gap * (gap if scaling == AT_ONCE else gap * steepness[k])
        if scaling != BY_FEATURE:
            exponent = exponent * (steepness[0] if scaling == AT_ONCE else job.stretch[row]) + base
        job.tile[row - start] = exponent


@compiled
def stream(job: SweepJob, start: int, count: int) -> Any:
    """What `measure` and `weigh` do, in fewer steps, for a Gaussian whose shift has settled.

    Two short loops are faster than one, whose chain of operations outruns the processor's window.
    """
    # Constant arguments give each common case a loop of its own, with no test in it.
    weighted = given(job.log_weights)
    if given(job.stretch):
        _exponents(job, start, count, weighted, STRETCHED)
    elif job.features > 1 and job.is_round:
        _exponents(job, start, count, weighted, AT_ONCE)
    else:
        _exponents(job, start, count, weighted, BY_FEATURE)
    if job.coded:
        charge(job, start, count, job.tile, -BITS_PER_NAT)
    total = fill(job.tile, 0.0)
    for j in range(count):
        term = exp2(job.tile[j]) if job.moments or job.has_values else floored_exp2(job.tile[j])
        total += term
        if job.has_values:
            job.weights[j] = term
        if job.unlike:
            job.factors[j] = term
        if job.moments:
            job.tile[j] = term * job.stretch[start + j] if given(job.stretch) else term
    return total
