"""Turn a sweep into a launch of one of the Triton kernels.

Nothing here reads a value from the device, and no size is a compile-time constant except a small
number of features and a block of columns.
"""

import torch
from torch import Tensor

from torchparzen._engine.backends import product_form
from torchparzen._engine.backends.cuda import differences, layout, operands, products
from torchparzen._engine.backends.cuda.formulas import for_triton
from torchparzen._engine.backends.cuda.launching import Call, as_constants, is_nvidia
from torchparzen._engine.backends.cuda.offsets import PRESCALE
from torchparzen._engine.backends.cuda.records import Doubt, Form
from torchparzen._engine.sweep import Sums, Sweep, merge


def tensor_core_trust(sweep: Sweep) -> product_form.Trust:
    """Twice the error of float32: the halves hold 22 bits, and tensor cores truncate."""
    trust = product_form.trust(sweep.kernel, torch.float32)
    return trust._replace(error=2 * trust.error)


def _has_moments_by_row(sweep: Sweep) -> bool:
    """Products give moments as (points, features). All other sums have the points last."""
    return layout.uses_products(sweep) and sweep.drift is None


def _outputs(sweep: Sweep, form: Form, splits: int, batch: int, padded: int) -> Sums:
    """Room for each split's sums, zeroed where a kernel adds to it or may skip some of it."""
    own = sweep.sides[0]
    d, m, n = own.shape[2], sweep.pairs.queries.shape[1], sweep.pairs.samples.shape[1]

    def room(shape: tuple[int, ...], held: int) -> Tensor:
        return (own.new_empty if held else own.new_zeros)(splits, batch, *shape)

    by_row = _has_moments_by_row(sweep)
    moments = (padded, d + -d % products.PRODUCT_BLOCK) if by_row else (d, padded)
    carried = (form.held_columns or sweep.columns, padded)
    new_terms = own.new_empty if sweep.tree is None else own.new_zeros
    shift, total = own.new_empty(2, splits, batch, padded).unbind()
    return Sums(
        shift,
        total,
        room(moments, form.held_features) if sweep.first else None,
        room(moments, form.held_features) if sweep.second else None,
        room(carried, form.held_columns) if sweep.carried else None,
        new_terms(batch, m, n) if sweep.terms else None,
    )


def _unpad(sweep: Sweep, out: Sums) -> Sums:
    _, count, d = sweep.sides[0].shape

    def moment(part: Tensor | None, power: int) -> Tensor | None:
        if part is None:
            return None
        part = (part[..., :d] if _has_moments_by_row(sweep) else part.mT)[:, :, :count]
        return part / PRESCALE**power if layout.is_prescaled(sweep) else part

    return Sums(
        out.shift[..., :count],
        out.total[..., :count],
        moment(out.first, 1),
        moment(out.second, 2),
        None if out.carried is None else out.carried[:, :, : sweep.columns, :count].mT,
        out.terms,
    )


def prepare(sweep: Sweep) -> Call:
    own, other = sweep.sides
    tiling, batch, by_product = layout.tiling_of(sweep), sweep.batch, layout.uses_products(sweep)
    form, own_tiles = layout.form_of(sweep, tiling), -(-own.shape[1] // tiling.own)
    splits = layout.count_splits(sweep, tiling, batch * own_tiles)
    inputs, boxes = operands.inputs_and_boxes(sweep, form)
    arguments = {
        "inputs": inputs,
        "out": _outputs(sweep, form, splits, batch, own_tiles * tiling.own),
        "own_count": own.shape[1],
        "other_count": other.shape[1],
        "splits": splits,
        "d": own.shape[2],
        "columns": sweep.columns,
        "form": as_constants(form),
    }
    if by_product:
        doubt = Doubt(for_triton(product_form.is_doubtful), *tensor_core_trust(sweep))
        arguments.update(factors=operands.factors(sweep, form), doubt=as_constants(doubt))
    else:
        arguments.update(tree=boxes, depth=sweep.tree.depth if sweep.tree else 0)

    options = {"num_warps": tiling.warps, "num_stages": 2 if by_product else 1}
    pairs = sweep.pairs
    extras = (pairs.stretch, pairs.values, pairs.pair_log_weights, sweep.upstream, sweep.tree)
    is_crowded = sweep.first or sweep.second or any(extra is not None for extra in extras)
    if is_crowded and is_nvidia():
        options["maxnreg"] = 255  # left to itself, the assembler spills a few to save a few
    kernel = (products if by_product else differences).sweep
    return Call(kernel, splits * batch * own_tiles, arguments, options)


def run(sweep: Sweep) -> Sums:
    sweep.check()
    found = prepare(sweep).run(sweep.pairs.samples)
    return merge(_unpad(sweep, found["out"]))
