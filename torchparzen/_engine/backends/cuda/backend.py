"""Turn a sweep into a launch of one of the Triton kernels.

Nothing here reads a value from the device, and no size is a compile-time constant except
a small number of features.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchparzen._engine.backends import product_form
from torchparzen._engine.backends.cuda import differences, products
from torchparzen._engine.backends.cuda.terms import for_triton
from torchparzen._engine.problem import BITS_PER_NAT, Sums, Sweep, lowest_shift, merge
from torchparzen._kernels import GAUSSIAN, support_edge

PRODUCT_FROM = 16  # features from which tensor cores beat differences
PRODUCT_BLOCK = 32  # features in one product; more would not fit the registers of sm_80
SPLIT_ELEMENTS = 2**25  # the most memory that partial sums may take
PRESCALE = math.sqrt(BITS_PER_NAT / 2)  # in these units a Gaussian is 2^-(squared distance)


class Tiling(NamedTuple):
    own: int
    others: int
    warps: int
    programs: int  # enough to keep the largest cards busy


class Launch(NamedTuple):
    """Everything that a launch needs; the ahead-of-time checks compile the same record."""

    kernel: Any
    programs: int
    arguments: dict[str, Any]
    options: dict[str, int]


def _uses_products(sweep: Sweep) -> bool:
    samples = sweep.pairs.samples
    return (
        samples.shape[2] >= PRODUCT_FROM and samples.dtype == torch.float32 and not sweep.kernel.box
    )


def _is_prescaled(sweep: Sweep) -> bool:
    samples = sweep.pairs.samples
    plain = sweep.kernel is GAUSSIAN and sweep.pairs.stretch is None
    return plain and samples.dtype == torch.float32 and samples.shape[2] < PRODUCT_FROM


def _tiling(sweep: Sweep) -> Tiling:
    moments, samples = sweep.first or sweep.second, sweep.pairs.samples
    if _uses_products(sweep):
        return Tiling(64, 16, 4, 1024) if moments else Tiling(128, 64, 8, 1024)
    # A thread holds own / (32 warps) points; the more registers each needs, the fewer.
    load = samples.shape[2] * samples.element_size() // 4
    if load <= 4 and not moments:
        return Tiling(128, 16, 1, 8192)
    if load <= 4 or (load <= 8 and not moments):
        return Tiling(128, 16 if not moments else 8, 2, 8192)
    return Tiling(128, 4 if moments and samples.shape[2] < PRODUCT_FROM else 8, 4, 4096)


def _pad(tensor: Tensor | None, multiple: int, value: float | None = None) -> Any:
    """Pad axis 1 to a multiple, with `value` or else with copies of the last point."""
    if tensor is None:
        return None
    shape = (len(tensor), -tensor.shape[1] % multiple, *tensor.shape[2:])
    padding = tensor[:, -1:].expand(shape) if value is None else tensor.new_full(shape, value)
    return torch.cat([tensor, padding], 1).contiguous()


def _fresh(tensor: Tensor) -> Tensor:
    """A copy, which is aligned: another alignment would compile another kernel."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _difference_arguments(sweep: Sweep, tiling: Tiling) -> dict[str, Any]:
    kernel, pairs, tree = sweep.kernel, sweep.pairs, sweep.tree
    d, prescaled = pairs.samples.shape[2], _is_prescaled(sweep)
    scale = sweep.scale
    points = [*sweep.sides] if tree is None else [*sweep.sides, tree.low[None], tree.high[None]]
    if prescaled:
        origin = product_form.centre(pairs.samples, pairs.log_weights).double()
        unit, scale = PRESCALE / pairs.width[:, None].double(), torch.ones_like(scale)
        # Through float64, so that each coordinate is rounded once; a huge one stays finite.
        points = [(x - origin).mul_(unit).clamp_(-1e37, 1e37).float() for x in points]
    own, other = _pad(points[0], tiling.own), _pad(points[1], tiling.others)
    arguments: dict[str, Any] = dict.fromkeys(["low", "high", "peak", "node_stretch", "home"])
    arguments.update(own=own.mT.contiguous(), other=other.mT.contiguous(), scale=_fresh(scale), d=d)
    arguments.update(
        D=d if d < PRODUCT_FROM else 0, PRESCALED=prescaled, BOX=kernel.box, depth=0, tolerance=0.0
    )
    if tree is not None:
        arguments.update(low=points[2], high=points[3], peak=_fresh(tree.peak), home=tree.home)
        arguments.update(node_stretch=_fresh(sweep.fused_stretch(tree.stretch)))
        arguments.update(depth=tree.depth, tolerance=tree.tolerance)
    return arguments


def split_halves(points: Tensor) -> tuple[Tensor, Tensor]:
    high = points.half()
    return high, (points - high).half()


def tensor_core_trust(sweep: Sweep) -> product_form.Trust:
    """Twice the error of float32: the halves hold 22 bits, and tensor cores truncate."""
    trust = product_form.trust(sweep.kernel, torch.float32)
    return trust._replace(error=2 * trust.error)


def _product_arguments(sweep: Sweep, tiling: Tiling) -> dict[str, Any]:
    pairs, d = sweep.pairs, sweep.pairs.samples.shape[2]

    def widen(x: Tensor) -> Tensor:
        return functional.pad(x, (0, -d % PRODUCT_BLOCK))

    arguments: dict[str, Any] = {"scale": _fresh(widen(sweep.scale))}
    standard = product_form.standardise(pairs)[:: 1 if sweep.upstream is None else -1]
    for side, raw, points, size in zip(
        ("own", "other"), sweep.sides, standard, tiling, strict=False
    ):
        points = _pad(widen(points), size)
        high, low = split_halves(points)
        # A NaN norm makes every pair of a point that overflows float16 doubtful.
        norms = points.square().sum(-1).masked_fill_(high.isinf().any(-1), math.nan)
        arguments[side] = _pad(widen(raw), size)
        arguments.update({f"{side}_high": high, f"{side}_low": low, f"{side}_norms": norms})
    error, margin, slack = tensor_core_trust(sweep)
    arguments.update(
        is_doubtful=for_triton(product_form.is_doubtful), ERROR=error, MARGIN=margin, SLACK=slack
    )
    return arguments | {"blocks": -(-d // PRODUCT_BLOCK), "BLOCK": PRODUCT_BLOCK}


def prepare(sweep: Sweep) -> Launch:
    kernel, pairs, upstream = sweep.kernel, sweep.pairs, sweep.upstream
    tiling, by_product = _tiling(sweep), _uses_products(sweep)
    arguments = (_product_arguments if by_product else _difference_arguments)(sweep, tiling)
    own, other = sweep.sides
    batch, d = len(own), arguments["scale"].shape[1]
    own_tiles, other_tiles = -(-own.shape[1] // tiling.own), -(-other.shape[1] // tiling.others)
    m = own_tiles * tiling.own

    split_size = batch * m * (2 + d * (sweep.first + sweep.second))
    most = min(other.shape[1] // 256, SPLIT_ELEMENTS // split_size)
    splits = max(1, min(tiling.programs // (batch * own_tiles), most))
    moments = (batch, splits, m, d) if by_product else (batch, splits, d, m)
    sample_tile = tiling.others if upstream is None else tiling.own
    bias = (
        own.new_zeros(pairs.samples.shape[:2]) if pairs.log_weights is None else pairs.log_weights
    )
    arguments.update(
        bias=_pad(bias * BITS_PER_NAT, sample_tile, -math.inf),
        stretch=_pad(sweep.fused_stretch(pairs.stretch), sample_tile),
        own_groups=_pad(sweep.groups[0], tiling.own),
        other_groups=_pad(sweep.groups[1], tiling.others),
        query_shift=upstream and _pad(upstream.shift, tiling.others),
        query_gain=upstream and _pad(upstream.gain, tiling.others, 0.0),
        out_shift=own.new_empty(batch, splits, m),
        out_total=own.new_empty(batch, splits, m),
        out_first=own.new_zeros(moments) if sweep.first else None,
        out_second=own.new_zeros(moments) if sweep.second else None,
        own_tiles=own_tiles,
        other_tiles=other_tiles,
        splits=splits,
        formula=for_triton(kernel.formula),
        COMPACT=kernel.compact,
        SHIFTED=not kernel.compact or pairs.log_weights is not None,
        BACKWARD=upstream is not None,
        EDGE=support_edge(own.dtype),
        LOWEST=lowest_shift(own.dtype),
        OWN=tiling.own,
        OTHERS=tiling.others,
    )
    options = {"num_warps": tiling.warps, "num_stages": 2 if by_product else 1}
    if sweep.first or sweep.second or pairs.stretch is not None or sweep.tree is not None:
        options["maxnreg"] = 255  # left to itself, the assembler spills a few to save a few
    source = products if by_product else differences
    return Launch(source.sweep, batch * splits * own_tiles, arguments, options)


def run(sweep: Sweep) -> Sums:
    own = sweep.sides[0]
    _, count, d = own.shape
    # Triton launches on the current device's current stream.
    with torch.cuda.device_of(own):
        launch = prepare(sweep)
        launch.kernel[(launch.programs,)](**launch.arguments, **launch.options)

    def unpack(name: str, power: int = 0) -> Any:
        if (out := launch.arguments[name]) is None:
            return None
        if power:
            out = out[..., :d] if _uses_products(sweep) else out.mT
            out = out / PRESCALE**power if _is_prescaled(sweep) else out
        return out[:, :, :count].transpose(0, 1)

    return merge(
        Sums(
            unpack("out_shift"),
            unpack("out_total"),
            unpack("out_first", 1),
            unpack("out_second", 2),
        )
    )
