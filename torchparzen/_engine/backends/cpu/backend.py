"""Turn a sweep into a job for a compiled routine."""

from typing import Any

import torch
from torch import Tensor

from torchparzen._engine.backends import product_form
from torchparzen._engine.backends.cpu.compiler import routine
from torchparzen._engine.backends.cpu.lanes import register_file
from torchparzen._engine.backends.cpu.launcher import launch
from torchparzen._engine.backends.cpu.nearest import NearestJob, search_panel
from torchparzen._engine.backends.cpu.panel import TILE, StandardJob, write_standard
from torchparzen._engine.backends.cpu.sweep import sum_panel
from torchparzen._engine.backends.cpu.sweep_job import SweepJob
from torchparzen._engine.folds import rings_needed
from torchparzen._engine.problem import lowest_shift, skipped_share
from torchparzen._engine.sweep import BITS_PER_NAT, Drift, Sums, Sweep, merge
from torchparzen._kernels import GAUSSIAN, support_edge

UNROLLED_UP_TO = 9  # features
PRODUCT_FROM = 10  # features from which matrix products beat differences
PRODUCT_WORK = 2**21  # pairs times features under which they do not repay their set-up
SIFTED_FROM = 20  # features from which most pairs tend to be negligible
CACHED_BYTES = 2**22  # of other points, which every panel in turn then finds in the cache
LEAST_TASKS = 64  # fixed, so that results do not depend on the number of threads
INSERTED_UP_TO = 32  # nearest neighbours; more are collected

type Fields = dict[str, Any]


def _lanes(own: Tensor, few: bool = False) -> int:
    """One register's worth for `few` own points, and else several."""
    register_bytes, registers = register_file()
    return register_bytes // own.element_size() * (1 if few else registers)


def _panel_constants(sweep: Sweep) -> Fields:
    (own, other), kernel, pairs = sweep.sides, sweep.kernel, sweep.pairs
    (_, m, d), n = pairs.queries.shape, pairs.samples.shape[1]
    # The choice is the same in both directions, which must measure the same distances.
    product = d >= PRODUCT_FROM and m > 64 and n > 4 and m * n * d >= PRODUCT_WORK
    folded = pairs.limits is not None
    product = product and not folded
    lanes, register = _lanes(own), _lanes(own, few=True)
    if folded:  # its four images fill the registers
        lanes = 2 * register
    elif own.shape[1] <= 2 * register and other.shape[1] >= 10_000:
        lanes = register
    elif product and other.shape[1] <= 16:  # loading is then most of the work, and must stay cached
        lanes = 2 * register
    return {
        "dtype": own.dtype,
        "lanes": lanes,
        "register": register,
        "features": d if d <= UNROLLED_UP_TO and not folded else 0,
        "owns_samples": sweep.owns_samples,
        "compact": kernel.compact,
        "box": kernel.box,
        "product": product and not kernel.box,
        "trust": tuple(product_form.trust(kernel, own.dtype)),
        "pruned": sweep.tree is not None,
    }


def _sweep_constants(sweep: Sweep) -> Fields:
    constants, kernel, pairs = _panel_constants(sweep), sweep.kernel, sweep.pairs
    drift = sweep.drift
    dtype, moments = constants["dtype"], sweep.first or sweep.second
    d, register = pairs.samples.shape[2], constants["register"]
    coded, folded = pairs.penalties is not None, pairs.limits is not None
    sifts = constants["product"] and moments and d >= SIFTED_FROM and not (drift or coded)
    has_bias = folded or (coded and kernel is not GAUSSIAN)
    filled = -(-d // register)
    extras = {
        "replay": sweep.upstream is not None,
        "by_pair": pairs.pair_log_weights is not None or has_bias,
        "folded": folded,
        "drifts": sweep.drift is not None,
    }
    return {
        **constants,
        **extras,
        "task": sum_panel,
        "moments": moments,
        "coded": coded,
        "unlike": sweep.unlike,
        "has_values": pairs.values is not None,
        "rescales": drift is not None and not (drift.width is None and drift.stretch is None),
        "sparse_registers": filled if sifts and filled <= 4 else 0,
        "formula": kernel.formula,
        "gaussian": kernel is GAUSSIAN,
        "edge": torch.finfo(dtype).tiny if kernel.box else support_edge(dtype),
        "lowest": lowest_shift(dtype),
        "streams": kernel is GAUSSIAN and constants["features"] > 0 and not any(extras.values()),
        "sifts": sifts,
    }


def _in_safe_units(sweep: Sweep) -> Sweep:
    """Rescale by exact powers of two if squared differences could leave the dtype's range."""
    pairs = sweep.pairs
    least, greatest = pairs.width.aminmax()
    if (least.item() > 1e-9 and greatest.item() < 1e9) or pairs.limits is not None:
        return sweep
    unit = pairs.width.log2().round().exp2()[:, None]
    pairs = pairs._replace(
        queries=pairs.queries / unit, samples=pairs.samples / unit, width=pairs.width / unit[:, 0]
    )
    tree = sweep.tree and sweep.tree._replace(
        low=sweep.tree.low / unit[0], high=sweep.tree.high / unit[0]
    )
    return sweep._replace(pairs=pairs, tree=tree)


def _standard_form(points: Tensor, origin: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The points centred and in bandwidths, and their squared norms."""
    batch, (_, count, d) = max(len(points), len(origin), len(scale)), points.shape
    standard, norms = points.new_empty(batch, count, d), points.new_empty(batch, count)
    fields = {"batch": batch, "d": d, "own_count": count, "own": points, "scale": scale}
    fields |= {"origin": origin, "out": standard, "out_norms": norms}
    lanes, register = _lanes(points), _lanes(points, few=True)
    job = routine(
        StandardJob, task=write_standard, dtype=points.dtype, lanes=lanes, register=register
    )
    launch(job, fields, -(-count // lanes), 16 * lanes * d)
    return standard, norms


def _panel_fields(sweep: Sweep, product: bool) -> Fields:
    (own, other), pairs, tree = sweep.sides, sweep.pairs, sweep.tree
    fields = {
        "batch": sweep.batch,
        "d": own.shape[2],
        "own_count": own.shape[1],
        "other_count": other.shape[1],
        "sample_count": pairs.samples.shape[1],
        "splits": 1,
        "own": own,
        "other": other,
        "scale": sweep.scale,
        "stretch": sweep.fused_stretch(pairs.stretch),
    }
    if product:
        origin = fields["origin"] = product_form.centre(pairs)
        fields["other_standard"], fields["other_norms"] = _standard_form(
            other, origin, fields["scale"]
        )
    if tree is not None:
        fields |= {"nodes": 2 << tree.depth, "depth": tree.depth, "homes": -(-own.shape[1] // TILE)}
        fields |= {"low": tree.low, "high": tree.high, "peak": tree.peak, "home": tree.safe_home}
        fields["node_stretch"] = sweep.fused_stretch(tree.stretch)
    return fields


def _drift_fields(sweep: Sweep, drift: Drift) -> Fields:
    pairs = sweep.pairs

    def or_zeros(rate: Tensor | None, like: Tensor) -> Tensor:
        return like.new_zeros(like.shape[1:]) if rate is None else rate

    own, other = sweep.own_first(
        or_zeros(drift.queries, pairs.queries), or_zeros(drift.samples, pairs.samples)
    )
    return {
        "own_drift": own,
        "other_drift": other,
        "width_drift": or_zeros(drift.width, pairs.width),
        "weight_drift": or_zeros(drift.log_weights, pairs.samples[..., 0]),
        "stretch_drift": or_zeros(drift.stretch, pairs.samples[..., 0]),
        "centre": drift.centre,
        "gain_drift": drift.gain,
    }


def _ceiling(bits: Tensor | None, values: Tensor | None) -> Tensor | None:
    """The largest log weight, and more if values are so large that sums could overflow."""
    top = None if bits is None else bits.amax(1)
    if values is None:
        return top
    excess = values.abs().amax((1, 2)).log2_().sub_(50).clamp_min_(0)
    return excess if top is None else top + excess


def _sweep_fields(sweep: Sweep, constants: Fields) -> Fields:
    fields, pairs, upstream = (
        _panel_fields(sweep, constants["product"]),
        sweep.pairs,
        sweep.upstream,
    )
    d, share = fields["d"], skipped_share(constants["dtype"])
    fields["own_groups"], fields["other_groups"] = sweep.groups
    fields["own_values"], fields["other_values"] = sweep.values
    fields["own_codes"], fields["other_codes"] = sweep.codes
    moment_rows, codes = 2 * d if sweep.second else d * sweep.first, sweep.code_count
    fields |= {
        "query_count": pairs.queries.shape[1],
        "columns": sweep.columns,
        "code_count": codes,
        "penalties": pairs.penalties,
        "unlike_row": moment_rows,
        "sum_count": moment_rows + codes * sweep.unlike + sweep.columns * sweep.carried,
        # Without a tree only the moments skip pairs, and they have ten times the room.
        "tolerance": 10 * share / fields["other_count"]
        if sweep.tree is None
        else sweep.tree.tolerance,
        "pair_log_weights": pairs.pair_log_weights,
    }
    padded = d + -d % constants["register"]
    fields["sparse_length"] = padded * (1 + sweep.second) * constants["sifts"]
    if pairs.limits is not None:
        fields |= {"limits": pairs.limits, "rings": rings_needed(pairs)}
    if pairs.log_weights is not None:
        fields["log_weights"] = pairs.log_weights * BITS_PER_NAT
    if upstream is None:
        fields["ceiling"] = _ceiling(fields.get("log_weights"), pairs.values)
    if upstream is not None:
        fields.update(
            query_shift=upstream.shift, query_total=upstream.total, query_gain=upstream.gain
        )
    if sweep.drift is not None:
        fields |= _drift_fields(sweep, sweep.drift)
    elif constants["product"] and sweep.second:
        fields["other_squares"] = fields["other_standard"].square()
    return fields


def run(sweep: Sweep) -> Sums:
    sweep.check()
    sweep, constants = _in_safe_units(sweep), _sweep_constants(sweep)
    fields, lanes = _sweep_fields(sweep, constants), constants["lanes"]
    batch, own_count, other_count, d = (
        fields[x] for x in ("batch", "own_count", "other_count", "d")
    )
    panels = -(-own_count // lanes)
    splits = max(1, min(LEAST_TASKS // (batch * panels), other_count // 4096))
    if constants["product"] and not fields["sum_count"]:  # the sums of many splits would not fit
        splits = max(splits, min(fields["other"][0].nbytes // CACHED_BYTES, d))

    parts = sweep.empty_sums() if splits == 1 else sweep.empty_sums(splits)
    fields |= {f"{name}_out": part for name, part in zip(Sums._fields, parts, strict=True)}
    fields["splits"] = splits
    # Loading and storing a panel costs as much as a few other points.
    work = lanes * (-(-other_count // splits) + 4) * (d + 4 + sweep.columns + sweep.code_count)
    work *= 4 if sweep.drift else 32 * int(fields["rings"].max() + 1) if constants["folded"] else 1
    launch(routine(SweepJob, **constants), fields, panels * splits, work)
    return parts if splits == 1 else merge(parts)


def kth_nearest(sweep: Sweep, k: int) -> Tensor:
    """The index of each query's k-th nearest sample."""
    sweep.check_search(k)
    constants: Fields = _panel_constants(sweep)
    constants |= {"task": search_panel, "collects": k > INSERTED_UP_TO}
    fields = _panel_fields(sweep, constants["product"])
    (_, m, d), n = sweep.pairs.queries.shape, fields["other_count"]
    if k > 1024:  # so that the candidates stay in the cache
        constants["lanes"] = _lanes(sweep.pairs.queries, few=True)
    rows = sweep.pairs.queries.new_empty((fields["batch"], m), dtype=torch.int64)
    capacity = min(2 * k, n) + TILE if constants["collects"] else k
    fields |= {"k": k, "capacity": capacity, "out": rows}
    # At worst, every sample is nearer than those before it.
    work = constants["lanes"] * (n * (d + 4 + min(k, INSERTED_UP_TO)) + 2000 * k)
    launch(routine(NearestJob, **constants), fields, -(-m // constants["lanes"]), work)
    return rows
