"""What may be done with a tensor under torch's compilers and transforms.

Every use of a private torch name is here.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _detect_infra_mode, is_in_torch_dispatch_mode

count_dispatch_modes = torch._C._len_torch_dispatch_stack

_MODE, _SUBCLASS = torch._C._TorchDispatchModeKey, torch._C.DispatchKey.Python
# The marks of a tensor whose memory, if it has any, does not hold its values.
_INDIRECT = sum(
    torch._C.DispatchKeySet(torch._C._dispatch_key_parse(key)).raw_repr()
    for key in (
        "Python",
        "Negative",
        "ZeroTensor",
        "Functionalize",
        "Batched",
        "FuncTorchBatched",
        "FuncTorchGradWrapper",
    )
)


def is_traced() -> bool:
    """Whether a compiler or a tracer runs this call, to learn its steps or its shapes."""
    if torch.compiler.is_compiling():
        return True
    return is_in_torch_dispatch_mode() and (
        _detect_infra_mode(_MODE.PROXY) is not None
        or torch._C._get_dispatch_mode(_MODE.FAKE) is not None
    )


def uncompiled[**Arguments, Result](
    reason: str,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`torch.compiler.disable`, which is slow to import, once a compiler calls the function.

    Where the graph may not break, the error gives the `reason`.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            if not torch.compiler.is_dynamo_compiling():
                return function(*arguments, **keywords)
            torch._dynamo.graph_break(msg=reason)
            return torch.compiler.disable(function)(*arguments, **keywords)

        return call

    return decorate


def has_memory(*tensors: Tensor | None) -> bool:
    """Whether a kernel may read these through pointers, which no dispatch mode would see."""
    if count_dispatch_modes():
        return False
    for x in tensors:
        if x is not None and (x.is_meta or torch._C._dispatch_keys(x).raw_repr() & _INDIRECT):
            return False
    return True


def readable(*tensors: Tensor | None) -> bool:
    """Whether Python may branch on these values: not under a tracer, vmap or a CUDA graph."""
    if is_traced():
        return False
    for tensor in tensors:
        if tensor is None:
            continue
        while _functorch.is_functorch_wrapped_tensor(tensor):
            if _functorch.is_batchedtensor(tensor):
                return False
            tensor = _functorch.get_unwrapped(tensor)
        if tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        if type(tensor) is not Tensor and torch._C._dispatch_keys(tensor).has(_SUBCLASS):
            return False
    return True


def native_library() -> str:
    """The file of torch's extension, through which the libraries that it links can be reached."""
    return str(torch._C.__file__)


def version(tensor: Tensor) -> int:
    """A count of its changes in place. It misses writes through ``.data`` and in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor inside the wrappers of `torch.func`."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def mapped_members(vector: Tensor) -> Tensor:
    """A vector as it is for each member of the enclosing `vmap` calls: rows that may be read."""
    axis = 0
    while _functorch.is_functorch_wrapped_tensor(vector):
        if _functorch.is_batchedtensor(vector):
            axis += _functorch.maybe_get_bdim(vector) <= axis
        vector = _functorch.get_unwrapped(vector)
    with outside_transforms():
        return vector.movedim(axis, -1)[None].flatten(0, -2)


def members_as_array(tensor: Tensor) -> np.ndarray:
    """A tensor's values for each member of the enclosing `vmap` calls, along a new first axis."""
    rows = mapped_members(tensor.detach().flatten())
    with outside_transforms():
        return rows.cpu().numpy().reshape(len(rows), *tensor.shape)


def transformed() -> bool:
    """Whether a `torch.func` transform encloses this call."""
    return torch._C._are_functorch_transforms_active()


def outside_transforms() -> Any:
    """A context in which new tensors are plain ones, even inside `torch.func`."""
    return torch._C._DisableFuncTorch()


def is_eager() -> bool:
    """Whether nothing traces this call, and only reverse mode can differentiate it."""
    return not (is_traced() or transformed() or in_forward_mode())


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_unwatched() -> bool:
    """Whether no transform, mode or hook of this thread would miss an operation run on another."""
    return (
        is_eager()
        and not count_dispatch_modes()
        and not torch._C._len_torch_function_stack()
        and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    )


def is_mapped(*tensors: Tensor | None) -> bool:
    """Whether the innermost transform is a vmap, and over one of these."""
    level = _functorch.maybe_current_level()
    return any(
        x is not None and _functorch.is_batchedtensor(x) and _functorch.maybe_get_level(x) == level
        for x in tensors
    )


def may_differentiate(*tensors: Tensor | None) -> bool:
    """Whether a derivative by any of these might be asked for, in either mode."""
    if torch.compiler.is_exporting() and torch.is_grad_enabled():
        return True  # whatever the example inputs require
    if transformed():
        if torch.compiler.is_compiling() or _count_transforms("Vmap") < _count_transforms():
            return True
        tensors = tuple(x if x is None else _unwrapped(x) for x in tensors)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        return True
    return in_forward_mode()


def _unwrapped(tensor: Tensor) -> Tensor:
    """A mapped tensor does not show whether it requires a gradient."""
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def _count_transforms(kind: str | None = None) -> int:
    stack = _functorch.get_interpreter_stack() or ()
    return sum(kind in (None, level.key().name) for level in stack)


def allows_custom_functions() -> bool:
    """Whether an `autograd.Function` works here.

    `functionalize` refuses one, and a `jvp` around another loses its tangent in one.
    """
    return not transformed() or (
        _count_transforms("Jvp") < 2 and not _count_transforms("Functionalize")
    )


def below_autograd() -> AbstractContextManager[Any]:
    return torch._C._AutoDispatchBelowAutograd()


def with_transforms() -> AbstractContextManager[Any]:
    """Let `torch.func` work inside an operator. A dispatch mode's handler switches it off."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for name in (
        "FuncTorchDynamicLayerFrontMode",
        "FuncTorchDynamicLayerBackMode",
        "FuncTorchGradWrapper",
        "AutogradFunctionality",
        "ADInplaceOrView",
    ):
        excluded = excluded.remove(torch._C._dispatch_key_parse(name))
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def savable(tensors: Sequence[Any]) -> list[Any]:
    """With copies of those that were made in inference mode, which autograd refuses to keep."""
    return [x.clone() if x is not None and x.is_inference() else x for x in tensors]


def materialised(tensors: Sequence[Any]) -> list[Any]:
    """With real zeros for autograd's symbolic ones, whose products cannot be changed in place."""
    return [x.clone() if x is not None and x._is_zerotensor() else x for x in tensors]


def vectorised_by_autograd(*tensors: Tensor | None) -> bool:
    """Whether one is mapped by `is_grads_batched` or `vectorize`, which heed no vmap rule."""
    return any(x is not None and _functorch.is_legacy_batchedtensor(x) for x in tensors)


def unvectorised(tensors: Sequence[Any]) -> tuple[list[Any], list[int | None], Callable[..., Any]]:
    """The tensors with one such mapped axis laid bare, where each has it, and what hides it."""

    def has_level(x: Any, level: int) -> bool:
        # A tensor that lacks the level is expanded to whatever size is named.
        return vectorised_by_autograd(x) and (
            len({len(torch._remove_batch_dim(x, level, size, 0)) for size in (1, 2)}) == 1
        )

    level = next(level for level in count() if any(has_level(x, level) for x in tensors))
    dims = [0 if has_level(x, level) else None for x in tensors]
    bare = [
        x if dim is None else torch._remove_batch_dim(x, level, 1, 0)
        for x, dim in zip(tensors, dims, strict=True)
    ]
    return bare, dims, lambda x: torch._add_batch_dim(x, 0, level)
