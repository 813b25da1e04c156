"""The mass in boxes and half-lines: fused where a back end can, and otherwise in chunks."""

import torch
from torch import Tensor

from torchparzen._compat import has_memory, transformed
from torchparzen._engine import backends
from torchparzen._engine.batches import Tensors, over_batch
from torchparzen._engine.boxes import Boxes
from torchparzen._engine.rowwise import RowMap, Steps
from torchparzen._engine.settings import Settings
from torchparzen._kernels import Kernel

AXES = ("md", "nd", "nc", "nc")
# Bandwidths beyond which every tail underflows. It stands for infinity, whose gradients are NaN.
FAR = {torch.float32: 2e9, torch.float64: 1e66}


def _in_bandwidths(limit: Tensor, samples: Tensor, scale: Tensor) -> Tensor:
    endless = limit.isinf()
    far = scale.detach() * FAR[scale.dtype]
    u = (limit.masked_fill(endless, 0)[..., None] - samples).clamp(-far, far) / scale
    return u.where(~endless[..., None], limit.sign()[..., None] * FAR[u.dtype])


def _interval_mass(kernel: Kernel, ends: Tensor, samples: Tensor, scale: Tensor) -> Tensor:
    a, b = (_in_bandwidths(end, samples, scale) for end in ends.unbind(-1))
    # Mirrored onto the upper side, where two small tails do not cancel against one.
    upper = a + b > 0
    return kernel.survival(a.where(upper, -b)) - kernel.survival(b.where(upper, -a))


def _terms(boxes: Boxes) -> Tensor:
    kernel, counts, ends, samples, scales, _ = boxes
    if counts is None:
        return kernel.survival((samples.mT - ends[..., :1]) * (ends[..., 1:] / scales.mT))
    product = None
    for k, columns in enumerate(ends.split([2 * count for count in counts], -1)):
        centres, scale = samples[:, None, :, k], scales[:, None, :, k]
        first, *others = columns.split(2, -1)
        mass = _interval_mass(kernel, first, centres, scale)
        for interval in others:
            mass = mass + _interval_mass(kernel, interval, centres, scale)
        product = mass if product is None else product * mass
    assert product is not None
    return product


def _dense(boxes: Boxes) -> Tensor:
    terms = _terms(boxes)
    return terms.mean(-1) if boxes.shares is None else (terms * boxes.shares.mT).sum(-1)


def _fused(boxes: Boxes, settings: Settings) -> Tensor | None:
    if transformed() or not has_memory(*boxes.tensors.values()):
        return None
    # The dense formula spends about twice as much on an interval's end as a sum does on a feature.
    work = 2 * boxes.batch * boxes.ends[0].numel() * boxes.samples.shape[1]
    try:
        return backends.choose(settings.backend, boxes.samples, work).sum_masses(boxes)
    except backends.GaveWay:
        return None


def sum_masses(boxes: Boxes, settings: Settings) -> Tensor:
    kernel, counts, *operands = boxes

    def function(tensors: Tensors) -> Tensors:
        return [_dense(Boxes(kernel, counts, *tensors))]

    def shortcut(steps: Steps, tensors: Tensors) -> Tensors | None:
        mass = None if steps else _fused(Boxes(kernel, counts, *tensors), settings)
        return None if mass is None else [mass]

    return over_batch(RowMap(function, AXES, ("m",), shortcut=shortcut), operands, AXES)[0]
