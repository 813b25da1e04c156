"""Give a module's tensors the shapes of a state that is being loaded, and undo a failed load."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def can_take(old: Tensor | None, new: Tensor) -> bool:
    """Whether `new` can be copied into `old` as it is."""
    if old is None or old.shape != new.shape or old.dtype != new.dtype:
        return False
    return not old.is_inference() and 0 not in old.stride()


def room_for(tensor: Tensor, is_learned: bool = False) -> Tensor:
    with torch.inference_mode(False):
        room = torch.zeros_like(tensor, memory_format=torch.contiguous_format)
        return nn.Parameter(room) if is_learned else room


def ready_parameter(parameter: Tensor, new: Tensor, assign: bool) -> Tensor:
    """Let a parameter take a new value, and give the entry from which torch is to load it."""
    if not assign:
        if not can_take(parameter, new):
            _rebind(parameter, room_for(new))
        return new
    if parameter.device == new.device and type(parameter.data) is type(new) is Tensor:
        _rebind(parameter, new)
        return parameter
    return nn.Parameter(new, parameter.requires_grad)


def _rebind(parameter: Tensor, data: Tensor) -> None:
    """Keep the object, so that an optimiser made earlier still holds it."""
    parameter.grad = None
    # Only a change of dtype makes autograd forget the shape that an earlier graph saw.
    parameter.data = data.new_empty(0, dtype=torch.float16)
    parameter.data = data


@contextlib.contextmanager
def restored_on_error(root: nn.Module) -> Iterator[None]:
    """Torch reports missing and unexpected keys only after it has loaded the others."""
    tables: list[Any] = [x for m in root.modules() for x in (vars(m), m._parameters, m._buffers)]
    contents = [dict(table) for table in tables]
    gradients = [(x, x.data, x.grad) for x in root.parameters()]
    values = [(x.data, x.detach().clone()) for x in (*root.parameters(), *root.buffers())]
    try:
        yield
    except BaseException:
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
        for parameter, data, gradient in gradients:
            if type(data) is Tensor and not data.is_meta and not parameter.is_set_to(data):
                _rebind(parameter, data)
                parameter.grad = gradient
        for data, value in values:
            if can_take(data, value):  # any other has not been written to
                data.copy_(value)
        raise
