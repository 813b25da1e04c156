"""A second device, which like Apple's MPS has no float64. The CPU does its arithmetic.

torch cannot forget a device, so only a process that is about to end should import this. An error
in a backward pass on this device aborts the process.
"""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torchparzen import _compat, _tensors

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("standin")
_tensors.WITHOUT_FLOAT64.add("standin")
# The package must take these tensors for plain ones, as a real device's are.
_compat._INDIRECT &= ~torch._C.DispatchKeySet(_compat._SUBCLASS).raw_repr()
_compat._SUBCLASS = torch._C.DispatchKey.Conjugate
DEVICE, CPU = torch.device("standin", 0), torch.device("cpu")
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

    @property
    def data(self):
        return Placed(self.held)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held = other.held

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, *args, **(kwargs or {}))


def _on_cpu(x):
    if isinstance(x, list | tuple):
        return [_on_cpu(each) for each in x]
    return x.held if type(x) is Placed else CPU if type(x) is torch.device else x


def _placed(x):
    if isinstance(x, list | tuple):
        return type(x)(map(_placed, x))
    return Placed(x) if isinstance(x, torch.Tensor) else x


def _refuse_strangers(operator, arguments):
    """As on a GPU, the CPU may give only 0-d tensors, indices and the source of a copy."""
    for place, argument in enumerate(arguments):
        if place == 1 and operator.overloadpacket in INDEXING:
            continue
        is_list = isinstance(argument, list | tuple)
        for x in argument if is_list else (argument,):
            if isinstance(x, torch.Tensor) and type(x) is not Placed:
                is_written = place == 0 and operator._schema.is_mutable
                if x.ndim or is_written or is_list or not x.is_cpu:
                    raise RuntimeError(f"{operator} got tensors on {DEVICE} and on {x.device}.")


def _run(operator, *args, **kwargs):
    if operator is aten.copy_.default:
        return _copy(args[1], args[0])
    _refuse_strangers(operator, (*args, *kwargs.values()))
    found = operator(*_on_cpu(args), **{name: _on_cpu(x) for name, x in kwargs.items()})
    if (target := kwargs.get("device")) is not None and target.type != DEVICE.type:
        if operator is aten._to_copy.default and found.dtype == torch.float64:
            raise TypeError("The stand-in cannot convert to float64; move the tensor first.")
        return found.to(target)
    if operator._schema.is_mutable and operator._schema.returns:
        return kwargs.get("out", args[0])
    return _placed(found)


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
