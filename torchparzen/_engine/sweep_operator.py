"""A sweep as a torch operator, for tensors whose values a kernel cannot read from memory.

torch's dispatcher unwraps, materialises or records them, and hands plain ones to the back end.
"""

from typing import Any

import torch
from torch import Tensor

from torchparzen._compat import has_memory
from torchparzen._engine.dispatch import Route
from torchparzen._engine.problem import Pairs
from torchparzen._engine.settings import Settings
from torchparzen._engine.sweep import Drift, Runner, Sums, Sweep, Upstream
from torchparzen._kernels import get_kernel

FLAGS = ("owns_samples", "first", "second", "carried", "terms", "unlike")
RECORDS = {"pairs": Pairs, "upstream": Upstream, "drift": Drift}


def _as_sweep(kernel: str, names: str, tensors: list[Tensor], flags: list[bool]) -> Sweep:
    fields: dict[str, Any] = {}
    for name, tensor in zip(names.split(), tensors, strict=True):
        record, field = name.split(".")
        fields.setdefault(record, {})[field] = tensor
    records: dict[str, Any] = {name: RECORDS[name](**given) for name, given in fields.items()}
    records.update(zip(FLAGS, flags, strict=True))
    return Sweep(get_kernel(kernel), **records)


@torch.library.custom_op("torchparzen::sweep", mutates_args=())
def _sweep(
    kernel: str,
    names: str,
    tensors: list[Tensor],
    flags: list[bool],
    method: str,
    backend: str,
    may_sync: bool,
) -> list[Tensor]:
    sums = Route(Settings(method, backend, may_sync))(_as_sweep(kernel, names, tensors, flags))
    return [x.clone(memory_format=torch.contiguous_format) for x in sums if x is not None]


@_sweep.register_fake
def _(kernel: str, names: str, tensors: list[Tensor], flags: list[bool], *_: Any) -> list[Tensor]:
    return [x for x in _as_sweep(kernel, names, tensors, flags).empty_sums() if x is not None]


def _through_operator(sweep: Sweep, settings: Settings) -> Sums:
    tensors = {
        f"{name}.{field}": x
        for name in RECORDS
        if (record := getattr(sweep, name)) is not None
        for field, x in record._asdict().items()
        if x is not None
    }
    flags = [getattr(sweep, flag) for flag in FLAGS]
    options = (settings.method, settings.backend, settings.may_sync)
    found = iter(_sweep(sweep.kernel.name, " ".join(tensors), [*tensors.values()], flags, *options))
    return Sums._make(next(found) if wanted else None for wanted in (True, True, *flags[1:]))


def route(settings: Settings) -> Runner:
    """A `Route` for any tensors. Each sweep is looked at, as a gradient may be of another kind."""
    plain = Route(settings)

    def run(sweep: Sweep) -> Sums:
        if has_memory(*sweep.pairs, *(sweep.upstream or ()), *(sweep.drift or ())):
            return plain(sweep)
        return _through_operator(sweep, settings)

    return run
