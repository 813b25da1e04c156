"""Turn a sweep into a job for the compiled CPU kernel."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchparzen._engine import product_form
from torchparzen._engine.cpu import sweep as source
from torchparzen._engine.cpu.compiler import compile_work, launch
from torchparzen._engine.cpu.lanes import register_file
from torchparzen._engine.problem import BITS_PER_NAT, Sums, Sweep, lowest_shift, merge
from torchparzen._kernels import Kernel, support_edge

UNROLLED_UP_TO = 3
PRODUCT_FROM = 10  # features from which matrix products beat differences
WORK_PER_THREAD = 500_000  # work is pairs times (features + 4)
WORK_PER_LAUNCH = 10**10  # Python sees Ctrl-C only between launches
LEAST_TASKS = 64  # fixed, so that results do not depend on the number of threads


@cache
def _routine(
    kernel: Kernel,
    dtype: torch.dtype,
    lanes: int,
    features: int,
    backward: bool,
    product: bool,
    pruned: bool,
) -> Any:
    error, margin, slack = product_form.trust(kernel, dtype)
    return compile_work(
        source,
        dtype,
        lanes,
        formula=kernel.formula,
        FEATURES=features,
        BACKWARD=backward,
        PRODUCT=product,
        PRUNED=pruned,
        COMPACT=kernel.compact,
        BOX=kernel.box,
        EDGE=support_edge(dtype),
        LOWEST=lowest_shift(dtype),
        ERROR=error,
        MARGIN=margin,
        SLACK=slack,
    )


def _in_safe_units(sweep: Sweep) -> Sweep:
    """Rescale by exact powers of two if squared differences could leave the dtype's range."""
    queries, samples, width = sweep.pairs[:3]
    least, greatest = width.aminmax()
    if 1e-9 < least.item() and greatest.item() < 1e9:
        return sweep
    unit = width.log2().round().exp2()[:, None]
    pairs = sweep.pairs._replace(queries=queries / unit, samples=samples / unit)
    return sweep._replace(pairs=pairs._replace(width=width / unit[:, 0]))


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
    sweep = _in_safe_units(sweep)
    kernel, pairs, upstream, tree = sweep.kernel, sweep.pairs, sweep.upstream, sweep.tree
    own, other = sweep.sides
    (batch, own_count, d), other_count = own.shape, other.shape[1]

    register_bytes, registers = register_file()
    lanes = register_bytes // own.element_size()
    if own_count > 2 * lanes or other_count < 10_000:
        lanes *= registers
    # The choice is the same in both directions, which must measure the same distances.
    product = d >= PRODUCT_FROM and min(own_count, other_count) > 64 and not kernel.box

    panels = batch * -(-own_count // lanes)
    splits = max(1, min(LEAST_TASKS // panels, other_count // 4096))
    task_work = lanes * -(-other_count // splits) * (d + 4)
    tasks = panels * splits
    workers = max(1, min(torch.get_num_threads(), tasks, tasks * task_work // WORK_PER_THREAD))

    parts = sweep.empty_sums(splits)
    fields: dict[str, Any] = dict.fromkeys(source.Job._fields) | parts._asdict()
    fields.update(
        own=own,
        other=other,
        scale=sweep.scale,
        log_weights=None if pairs.log_weights is None else pairs.log_weights * BITS_PER_NAT,
        stretch=sweep.fused_stretch(pairs.stretch),
        own_groups=sweep.groups[0],
        other_groups=sweep.groups[1],
        scratch=own.new_empty(workers, source.POINTS + 2 * d, lanes),
        sums=own.new_empty(workers, 1 + 2 * d, lanes, dtype=torch.float64),
        labels=own.new_empty(workers, lanes, dtype=torch.int64),
        counter=own.new_empty(1, dtype=torch.int64),
        batch=batch,
        own_count=own_count,
        other_count=other_count,
        d=d,
        splits=splits,
    )
    if upstream is not None:
        fields.update(query_shift=upstream.shift, query_gain=upstream.gain)
    if product:
        fields.update(_product_fields(sweep))
    if tree is not None:
        fields.update(low=tree.low, high=tree.high, peak=tree.peak, home=tree.home)
        fields.update(node_stretch=sweep.fused_stretch(tree.stretch), tolerance=tree.tolerance)
        fields.update(depth=tree.depth)
    job = source.Job._make(x.contiguous() if isinstance(x, Tensor) else x for x in fields.values())

    features = d if d <= UNROLLED_UP_TO else 0
    routine = _routine(
        kernel, own.dtype, lanes, features, upstream is not None, product, tree is not None
    )
    step = workers * max(1, WORK_PER_LAUNCH // task_work)
    for task in range(0, tasks, step):
        job.counter.fill_(task)
        launch(routine, job._replace(stop=min(task + step, tasks)), workers)
    return merge(parts)
