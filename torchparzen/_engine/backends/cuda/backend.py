"""Turn a sweep into launches of the Triton kernels.

Nothing here reads a value from the device, and no size is a compile-time constant except a small
number of features and a block of columns.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchparzen._engine.backends import product_form
from torchparzen._engine.backends.cuda import differences, layout, merging, operands, products
from torchparzen._engine.backends.cuda.formulas import for_triton
from torchparzen._engine.backends.cuda.launching import Call, as_constants, is_nvidia
from torchparzen._engine.backends.cuda.product_moments import ASIDE_ROWS
from torchparzen._engine.backends.cuda.records import Doubt, Doubted, Form, Outputs, Rows
from torchparzen._engine.backends.cuda.sums import number_rows
from torchparzen._engine.backends.cuda.tiles import PRESCALE
from torchparzen._engine.backends.cuda.tilings import Tiling
from torchparzen._engine.sweep import Sums, Sweep
from torchparzen._kernels import Kernel

# The error of a squared distance from float16 halves, in ulps of the sum of the squared norms, by
# the features in one product. Tensor cores truncate as they add, most beside one large feature: an
# H100 then erred by up to 4.9, 7.9 and 13.0.
HALVES_ERROR = {16: 5.5, 32: 8.5, 64: 14.0}
# The mean squared norm, in bandwidths, up to which few points have a pair that may be doubtful.
NARROW = 72.0


class Launches(NamedTuple):
    """Nothing has run yet."""

    calls: list[Call]
    sums: Sums  # which the calls fill

    def run(self) -> Sums:
        for call in self.calls:
            call.run(self.sums.total)
        return self.sums


def tensor_core_trust(kernel: Kernel, dtype: torch.dtype, form: Form) -> product_form.Trust:
    trust = product_form.trust(kernel, dtype)
    if dtype == torch.float32:
        trust = trust._replace(error=HALVES_ERROR[form.block] * torch.finfo(dtype).eps)
    else:
        trust = trust._replace(error=2 * trust.error)
    return trust._replace(slack=trust.slack * PRESCALE.value**2) if form.prescaled else trust


@cache
def _doubt(kernel: Kernel, dtype: torch.dtype, form: Form, weighted: bool) -> Doubt:
    test, trust = for_triton(product_form.is_doubtful), tensor_core_trust(kernel, dtype, form)
    by_clearance = form.blocks != 1  # beside several products it costs little
    return as_constants(Doubt(test, *trust, by_clearance, not (weighted or form.replay)))


def _options(tiling: Tiling) -> dict[str, int]:
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    return options | {"maxnreg": tiling.registers} if is_nvidia() else options


def _room(like: Tensor, parts: int, rows: Rows, form: Form) -> Tensor:
    points = like.shape[1]
    return like.new_empty(
        (parts, points, rows.extent) if form.by_point else (parts, rows.extent, points)
    )


def _as_sums(found: Tensor, terms: Tensor | None, d: int, rows: Rows, form: Form) -> Sums:
    if rows.extent == 2:
        shift, total = found.unbind(1)
        return Sums(shift, total, terms=terms)
    found = found if form.by_point else found.mT
    return Sums(
        found.select(2, rows.shift),
        found.select(2, rows.shift + 1),
        found.narrow(2, 0, d) if form.first else None,
        found.narrow(2, rows.second, d) if form.second else None,
        found.narrow(2, rows.carried, rows.unlike - rows.carried) if form.carried else None,
        terms,
        found.narrow(2, rows.unlike, form.codes) if form.unlike else None,
    )


def _merging(parts: Tensor, merged: Tensor, live: Tensor | None, sizes: dict[str, Any]) -> Call:
    splits, run = (4, 256) if sizes["splits"] <= 32 and live is None else (32, 32)
    arguments = {"parts": parts, "out": merged, "live": live, **sizes, "SPLITS": splits, "RUN": run}
    batch = len(merged)
    return Call(
        merging.merge, batch * -(-merged.numel() // batch // run), arguments, {"num_warps": 4}
    )


def _multiplying(
    sweep: Sweep, chosen: layout.Layout, programs: int, arguments: dict[str, Any]
) -> list[Call]:
    """Nearly every pair inside a compact kernel is doubtful, so it has only the careful launch."""
    own, pairs, out = sweep.sides[0], sweep.pairs, arguments["out"]
    (form, tiling), careful = chosen, layout.careful_layout(chosen)
    weighted = any(
        x is not None for x in (pairs.log_weights, pairs.pair_log_weights, pairs.penalties)
    )
    arguments |= {"doubt": _doubt(sweep.kernel, own.dtype, form, weighted), "doubted": None}
    calls = []
    if not sweep.kernel.compact:
        # With few live points there are more splits, but never more than there are programs.
        counts = own.new_zeros(len(out.sums) if sweep.live is None else programs, dtype=torch.int32)
        arguments["doubted"] = Doubted(counts, counts.new_empty(programs * tiling.own))
        if form.by_point and not form.blocks:
            out = out._replace(aside=own.new_empty(programs * tiling.own * ASIDE_ROWS.value))
        calls.append(Call(products.sweep, programs, arguments | {"out": out}, _options(tiling)))
    arguments["form"] = as_constants(careful.form)
    return [*calls, Call(products.sweep, programs, arguments, _options(careful.tiling))]


def prepare(sweep: Sweep, by_product: bool, origin: Tensor | None = None) -> Launches:
    (own, other), batch = sweep.sides, sweep.batch
    form, tiling = chosen = layout.layout_of(sweep, by_product)
    _, count, d = own.shape
    if origin is None and (form.centred or by_product):
        origin = product_form.centre(sweep.pairs)
    inputs = operands.inputs_of(sweep, form, origin)
    calls: list[Call] = []
    if by_product:
        factors, calls = operands.splitting(inputs, form)
    if not form.in_place:
        inputs, packing = operands.packing_others(sweep, inputs, form)
        calls += packing

    rows = number_rows(d + -d % form.group if form.by_point else d, sweep.columns, form)
    tiles = batch * -(-count // tiling.own)
    splits = layout.count_splits(sweep, tiling, tiles, rows.extent)
    live = None if sweep.owns_samples else sweep.live
    merged = parts = _room(own, batch, rows, form)
    if splits > 1 or live is not None:
        parts = own.new_empty(splits * batch, tiles // batch * tiling.own * rows.extent)
    terms = None
    if sweep.terms:
        new = own.new_empty if sweep.tree is None and sweep.live is None else own.new_zeros
        terms = new(batch, other.shape[1], count)
    sizes = {"own_count": count, "other_count": other.shape[1], "splits": splits, "d": d}
    sizes |= {"columns": sweep.columns, "form": as_constants(form)}
    arguments = {"inputs": inputs, "out": Outputs(parts, terms), **sizes}
    if by_product:
        calls += _multiplying(sweep, chosen, splits * tiles, arguments | {"factors": factors})
    else:
        depth = sweep.tree.depth if sweep.tree else 0
        arguments |= {"tree": operands.boxes_of(sweep, form), "depth": depth}
        calls.append(Call(differences.sweep, splits * tiles, arguments, _options(tiling)))
    if parts is not merged:
        calls.append(
            _merging(parts, merged, live, sizes | {"form": as_constants(form, merging.READS)})
        )
    return Launches(calls, _as_sums(merged, terms, d, rows, form))


def _run_whichever_suits(sweep: Sweep) -> Sums:
    """Launch both kernels. The one that the samples' extent rules out has no live query."""
    pairs = sweep.pairs
    values = product_form.weighty_values(pairs)
    origin = product_form.trimmed_mean(values)
    squares = ((values - origin) / pairs.width[:, None]).square_().mean()
    narrow = squares <= NARROW / values.shape[2]
    queries = pairs.queries.shape[1] if sweep.live is None else sweep.live
    both = [
        prepare(sweep._replace(live=suits * queries), by_product, origin).run()
        for by_product, suits in ((True, narrow), (False, ~narrow))
    ]
    return Sums._make(a if a is None else a.where(narrow, b) for a, b in zip(*both, strict=True))


def run(sweep: Sweep) -> Sums:
    sweep.check()
    if layout.may_use_products(sweep):
        return _run_whichever_suits(sweep)
    return prepare(sweep, layout.needs_products(sweep)).run()
