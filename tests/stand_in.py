"""A second device, which like Apple's MPS has no float64. The CPU does its arithmetic.

torch cannot forget a device, so only a process that is about to end should import this. An error
in a backward pass on this device aborts the process.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torchparzen import _tensors

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("standin")
_tensors.WITHOUT_FLOAT64.add("standin")
DEVICE = torch.device("standin", 0)
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Placed(torch.Tensor):
    """A tensor on the stand-in."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("The stand-in has no float64.")
        layout = values.shape, values.stride(), values.storage_offset()
        placed = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        placed.held = values
        return placed

    def __repr__(self):
        return f"Placed({self.held})"

    def __format__(self, spec):
        return format(self.held, spec)

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, *args, **(kwargs or {}))


def _on_cpu(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    return x.held if isinstance(x, Placed) else x


def _refuse_strangers(operator, args, kwargs):
    """As on a GPU, the CPU may give only 0-d tensors, indices and the source of a copy."""
    if operator.overloadpacket in INDEXING:
        args = (args[0], *args[2:])
    for place, x in enumerate(tree_leaves((args, kwargs))):
        if isinstance(x, torch.Tensor) and not isinstance(x, Placed):
            is_written = place == 0 and operator._schema.is_mutable
            if x.ndim or is_written or not x.is_cpu or operator.overloadpacket is aten.stack:
                raise RuntimeError(f"{operator} got tensors on {DEVICE} and on {x.device}.")


def _run(operator, *args, **kwargs):
    if operator is aten.copy_.default:
        _copy(args[1], args[0])
        return args[0]
    _refuse_strangers(operator, args, kwargs)
    target = kwargs.get("device") or DEVICE
    found = operator(*tree_map(_on_cpu, args), **tree_map(_on_cpu, kwargs))
    if target.type != DEVICE.type:
        if operator is aten._to_copy.default and found.dtype == torch.float64:
            raise TypeError("The stand-in cannot convert to float64; move the tensor first.")
        return found.to(target)
    if operator._schema.is_mutable and operator._schema.returns:
        return kwargs.get("out", args[0])
    return tree_map(lambda x: Placed(x) if isinstance(x, torch.Tensor) else x, found)


def _copy(source, target, non_blocking=False):
    _on_cpu(target).copy_(_on_cpu(source))
    return target


def _factory(operator):
    return lambda *args, **kwargs: _run(operator, *args, **kwargs)


_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_copy_from", _copy, "PrivateUse1")
for _operator in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
    aten.eye.m,
    aten.tril_indices.default,
):
    _LIBRARY.impl(_operator, _factory(_operator), "PrivateUse1")


class Generator(torch.Generator):
    """A device that is written in Python can have no generator of its own."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)


torch.Generator = Generator
