"""Squared distances from a panel to a tile or to a box, and the matrix product behind some."""

from typing import Any

from torchparzen._engine.backends import product_form
from torchparzen._engine.backends.cpu.compiler import compiled
from torchparzen._engine.backends.cpu.lanes import any_lane, fill, maximum, where, widen
from torchparzen._engine.backends.cpu.memory import at, given
from torchparzen._engine.backends.cpu.panel import INF, PanelJob, load_points
from torchparzen._engine.backends.product_form import FEATURE_BLOCK

is_doubtful = compiled(product_form.is_doubtful)


@compiled
def offset(job: PanelJob, row: int, k: int) -> Any:
    """From another point to the own points along one feature, in bandwidths."""
    return (job.points[k] - job.other[row * job.d + k]) * job.scale[k]


@compiled
def distance(job: PanelJob, row: int) -> Any:
    """To one other point. Many features are summed in runs, which bounds the rounding error."""
    t = fill(job.tile, -0.0)  # adding to minus zero compiles to nothing
    if job.features:
        for k in range(job.features):
            u = offset(job, row, k)
            t += u * u
        return t
    for low in range(0, job.d, FEATURE_BLOCK):
        run = fill(job.tile, 0.0)
        for k in range(low, min(low + FEATURE_BLOCK, job.d)):
            u = offset(job, row, k)
            run += u * u
        t += run
    return t


@compiled
def stretch_of(job: PanelJob, row: int) -> Any:
    return job.own_stretch[0] if job.owns_samples else fill(job.tile, job.stretch[row])


@compiled
def _measure_directly(job: PanelJob, start: int, count: int) -> None:
    for j in range(count):
        job.tile[j] = distance(job, start + j)
    for j in range(count if given(job.stretch) else 0):
        job.tile[j] *= stretch_of(job, start + j)


@compiled
def _excess_over_box(job: PanelJob, row: int) -> Any:
    """Positive outside the box and zero on its face, as nothing is scaled."""
    excess = fill(job.tile, -INF)
    for k in range(job.features or job.d):
        gap, half = abs(job.points[k] - job.other[row * job.d + k]), fill(job.tile, job.scale[k])
        if given(job.stretch):
            # `maximum` rounds the product, which a fused subtraction would not.
            half = maximum(stretch_of(job, row) * half, 0.0)
        excess = maximum(gap - half, excess)
        if k % 16 == 15 and not any_lane(~(excess > 0.0)):
            break
    return excess


@compiled
def _measure_box(job: PanelJob, start: int, count: int) -> None:
    """In place of a distance, the excess over the box. A stretched box comes in float64."""
    on_face = fill(job.tile, 0.0) > 0.0
    for j in range(count):
        excess = job.tile[j] = _excess_over_box(job, start + j)
        on_face = on_face | (excess == 0.0)
    # A float32 difference may have been rounded onto the face.
    for j in range(count if any_lane(on_face) and not given(job.stretch) else 0):
        t = job.tile[j]
        for k in range(job.d if any_lane(t == 0.0) else 0):
            gap = abs(widen(job.points[k]) - job.other[(start + j) * job.d + k])
            t = where(gap > job.scale[k], INF, t)
        job.tile[j] = t


@compiled
def four_dots(rows: Any, length: int, source: Any, step: int, stride: int, last: int) -> Any:
    """Σ_i rows[i] · source[i·step + r·stride] for r = 0 … 3. Those after the `last` are junk."""
    one, three = min(1, last) * stride, min(3, last) * stride
    a = b = c = e = fill(rows, 0.0)
    for i in range(length):
        row, column = rows[i], at(source, i * step)
        a += row * column[0]
        b += row * column[one]
        if last > 1:  # the compiler makes two loops of this
            c += row * column[2 * stride]
            e += row * column[three]
    return a, b, c, e


@compiled
def dot_tile(own: Any, columns: int, other: Any, count: int, out: Any) -> None:
    """out[j] = Σ_k own[k] · other[j, k]. It may write up to three rows too many."""
    for low in range(0, columns, FEATURE_BLOCK):
        length = min(FEATURE_BLOCK, columns - low)
        for j in range(0, count, 4):
            source = at(other, j * columns + low)
            a, b, c, e = four_dots(at(own, low), length, source, 1, columns, count - 1 - j)
            if low > 0:
                a, b, c, e = a + out[j], b + out[j + 1], c + out[j + 2], e + out[j + 3]
            out[j], out[j + 1], out[j + 2], out[j + 3] = a, b, c, e


@compiled
def _measure_by_product(job: PanelJob, start: int, count: int) -> bool:
    """Returns whether any pair had to be measured again."""
    dot_tile(job.standard, job.d, at(job.other_standard, start * job.d), count, job.tile)
    repeated, (unit_error, margin, slack) = False, job.trust
    for j in range(count):
        row = start + j
        norms = job.norm[0] + job.other_norms[row]
        t, error = norms - 2.0 * job.tile[j], norms * unit_error
        if given(job.stretch):
            t, error = t * stretch_of(job, row), error * stretch_of(job, row)
        doubtful = is_doubtful(t, error, margin, slack, job.compact)
        if any_lane(doubtful):
            load_points(job)
            repeated, exact = True, distance(job, row)
            if given(job.stretch):
                exact *= stretch_of(job, row)
            # Chosen pair by pair, so that both directions of the sweep get the same bits.
            t = where(doubtful, exact, t)
        job.tile[j] = t
    return repeated


@compiled
def measure(job: PanelJob, start: int, count: int) -> bool:
    """Fill the tile with squared distances. Returns whether some pair may be close."""
    if job.product:
        return _measure_by_product(job, start, count)
    if job.box:
        _measure_box(job, start, count)
    else:
        _measure_directly(job, start, count)
    return True


@compiled
def distance_to_node(job: PanelJob, node: int) -> Any:
    """No more than `measure` gives for any point in the node's box, rounding included."""
    t, stretch = fill(job.tile, 0.0), fill(job.tile, 1.0)
    if given(job.stretch):
        stretch = job.own_stretch[0] if job.owns_samples else fill(job.tile, job.node_stretch[node])
    for k in range(job.d):
        own, corner = job.points[k], node * job.d + k
        gap = maximum(maximum(job.low[corner] - own, own - job.high[corner]), 0.0)
        if job.box:
            t = where(gap > stretch * job.scale[k], INF, t)
        else:
            u = gap * job.scale[k]
            t += u * u
    return t * stretch
