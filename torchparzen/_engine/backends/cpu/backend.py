"""Turn a sweep into a job for the compiled CPU kernel."""

import math
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchparzen._engine.backends import product_form
from torchparzen._engine.backends.cpu import distances, nearest, panel
from torchparzen._engine.backends.cpu import sweep as source
from torchparzen._engine.backends.cpu.compiler import compile_work, launch
from torchparzen._engine.backends.cpu.lanes import register_file
from torchparzen._engine.problem import BITS_PER_NAT, Sums, Sweep, lowest_shift, merge
from torchparzen._kernels import GAUSSIAN, Kernel, support_edge

SWEEP = (panel, distances, source)  # the modules of its routine
UNROLLED_UP_TO = 9  # features
PRODUCT_FROM = 10  # features from which matrix products beat differences
CACHED_BYTES = 2**22  # of other points, which every panel in turn then finds in the cache
WORK_PER_THREAD = 500_000  # work is pairs times (features + 4)
WORK_PER_LAUNCH = 10**10  # Python sees Ctrl-C only between launches
LEAST_TASKS = 64  # fixed, so that results do not depend on the number of threads


class Variant(NamedTuple):
    """What a compiled routine is specialised for."""

    kernel: Kernel
    dtype: torch.dtype
    lanes: int
    features: int
    backward: bool
    moments: bool
    product: bool
    pruned: bool


@cache
def _routine(modules: tuple[ModuleType, ...], variant: Variant) -> Any:
    kernel, dtype = variant[:2]
    error, margin, slack = product_form.trust(kernel, dtype)
    return compile_work(
        modules,
        dtype,
        variant.lanes,
        formula=kernel.formula,
        FEATURES=variant.features,
        BACKWARD=variant.backward,
        MOMENTS=variant.moments,
        PRODUCT=variant.product,
        PRUNED=variant.pruned,
        COMPACT=kernel.compact,
        GAUSSIAN=kernel is GAUSSIAN,
        BOX=kernel.box,
        EDGE=torch.finfo(dtype).tiny if kernel.box else support_edge(dtype),
        LOWEST=lowest_shift(dtype),
        ERROR=error,
        MARGIN=margin,
        SLACK=slack,
    )


def _variant(sweep: Sweep) -> Variant:
    own, other = sweep.sides
    (_, own_count, d), other_count = own.shape, other.shape[1]
    register_bytes, registers = register_file()
    lanes = register_bytes // own.element_size()
    if own_count > 2 * lanes or other_count < 10_000:
        lanes *= registers
    # The choice is the same in both directions, which must measure the same distances.
    product = d >= PRODUCT_FROM and min(own_count, other_count) > 64 and not sweep.kernel.box
    features, backward = d if d <= UNROLLED_UP_TO else 0, sweep.upstream is not None
    return Variant(
        sweep.kernel,
        own.dtype,
        lanes,
        features,
        backward,
        sweep.first or sweep.second,
        product,
        sweep.tree is not None,
    )


def _in_safe_units(sweep: Sweep) -> Sweep:
    """Rescale by exact powers of two if squared differences could leave the dtype's range."""
    queries, samples, width = sweep.pairs[:3]
    least, greatest = width.aminmax()
    if least.item() > 1e-9 and greatest.item() < 1e9:
        return sweep
    unit = width.log2().round().exp2()[:, None]
    pairs = sweep.pairs._replace(queries=queries / unit, samples=samples / unit)
    tree = sweep.tree and sweep.tree._replace(
        low=sweep.tree.low / unit[0], high=sweep.tree.high / unit[0]
    )
    return sweep._replace(pairs=pairs._replace(width=width / unit[:, 0]), tree=tree)


def _product_fields(sweep: Sweep) -> dict[str, Tensor | None]:
    own, other = product_form.standardise(sweep.pairs)[:: 1 if sweep.upstream is None else -1]
    return {
        "own_standard": own,
        "other_standard": other,
        "other_squares": other.square() if sweep.second else None,
        "own_norms": torch.linalg.vector_norm(own, dim=-1).square_(),
        "other_norms": torch.linalg.vector_norm(other, dim=-1).square_(),
    }


def run(sweep: Sweep) -> Sums:
    (own, other), variant = sweep.sides, _variant(sweep)
    panels = own.shape[0] * -(-own.shape[1] // variant.lanes)
    splits = max(1, min(LEAST_TASKS // panels, other.shape[1] // 4096))
    if variant.product and not variant.moments:  # the moments of many splits would not fit
        splits = max(splits, min(other[0].nbytes // CACHED_BYTES, own.shape[2]))
    parts = sweep.empty_sums() if splits == 1 else sweep.empty_sums(splits)
    _execute(sweep, variant, SWEEP, splits, parts._asdict())
    return parts if splits == 1 else merge(parts)


def kth_nearest(sweep: Sweep, k: int) -> Tensor:
    """The index of each query's k-th nearest sample."""
    own = sweep.pairs.queries
    rows = own.new_empty(own.shape[:2], dtype=torch.int64)
    variant = _variant(sweep)
    shape = (torch.get_num_threads(), k, variant.lanes)
    ranked = {"ranked": own.new_full(shape, math.inf), "ranked_rows": rows.new_zeros(shape)}
    _execute(sweep, variant, (*SWEEP, nearest), 1, ranked | {"kth_rows": rows, "k": k})
    return rows


def _execute(
    sweep: Sweep,
    variant: Variant,
    modules: tuple[ModuleType, ...],
    splits: int,
    fields: dict[str, Any],
) -> None:
    sweep = _in_safe_units(sweep)
    pairs, upstream, tree, lanes = sweep.pairs, sweep.upstream, sweep.tree, variant.lanes
    own, other = sweep.sides
    (batch, own_count, d), other_count = own.shape, other.shape[1]
    task_work = lanes * -(-other_count // splits) * (d + 4)
    tasks = batch * -(-own_count // lanes) * splits
    workers = max(1, min(torch.get_num_threads(), tasks, tasks * task_work // WORK_PER_THREAD))

    fields.update(
        own=own.contiguous(),
        other=other.contiguous(),
        scale=sweep.scale,
        log_weights=None if pairs.log_weights is None else pairs.log_weights * BITS_PER_NAT,
        stretch=sweep.fused_stretch(pairs.stretch),
        own_groups=sweep.groups[0],
        other_groups=sweep.groups[1],
        scratch=own.new_empty(workers, panel.POINTS + 2 * d, lanes),
        sums=own.new_empty(workers, 1 + 2 * d, lanes, dtype=torch.float64),
        labels=None if pairs.query_groups is None else pairs.query_groups.new_empty(workers, lanes),
        batch=batch,
        own_count=own_count,
        other_count=other_count,
        d=d,
        splits=splits,
    )
    if upstream is not None:
        fields.update(query_shift=upstream.shift, query_gain=upstream.gain)
    if variant.product:
        fields.update(_product_fields(sweep))
    if tree is not None:
        fields.update(low=tree.low, high=tree.high, peak=tree.peak, home=tree.home)
        fields.update(node_stretch=sweep.fused_stretch(tree.stretch), tolerance=tree.tolerance)
        fields.update(depth=tree.depth)
    routine = _routine(modules, variant)
    step = workers * max(1, WORK_PER_LAUNCH // task_work)
    for task in range(0, tasks, step):
        fields.update(
            counter=own.new_full((1,), task, dtype=torch.int64), stop=min(task + step, tasks)
        )
        launch(routine, panel.Job, fields, workers)
