"""What may be done with a tensor under torch's compilers and transforms.

Every use of a private torch name is here.
"""

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad


def readable(*tensors: Tensor | None) -> bool:
    """Whether Python may branch on these values: not under compile, vmap or a CUDA graph."""
    if torch.compiler.is_compiling():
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
    return True


def native_library() -> str:
    """The file of torch's extension, through which the libraries that it links can be reached."""
    return str(torch._C.__file__)


def greatest_over_maps(tensor: Tensor) -> Tensor:
    """Under vmap, the greatest of each element among all mapped problems, which may be read."""
    if torch.compiler.is_compiling() or not transformed():
        return tensor
    mapped: list[int] = []
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            axis = _functorch.maybe_get_bdim(tensor)
            mapped = [axis, *(x + (x >= axis) for x in mapped)]
        tensor = _functorch.get_unwrapped(tensor)
    if not mapped:
        return tensor
    if not tensor.numel():
        return tensor.sum(mapped).to(tensor.dtype)
    return tensor.detach().amax(mapped)


def version(tensor: Tensor) -> int:
    """A count of its changes in place. It misses writes through ``.data`` and in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor inside the wrappers of `torch.func`."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def mapped_members(vector: Tensor) -> list[bytes]:
    """The bytes of a vector, for each member of the enclosing `vmap` calls."""
    axis = 0
    while _functorch.is_functorch_wrapped_tensor(vector):
        if _functorch.is_batchedtensor(vector):
            axis += _functorch.maybe_get_bdim(vector) <= axis
        vector = _functorch.get_unwrapped(vector)
    with torch._C._DisableFuncTorch():
        rows = vector.movedim(axis, -1)[None].flatten(0, -2).cpu().numpy()
    return [row.tobytes() for row in rows]


def transformed() -> bool:
    """Whether a `torch.func` transform encloses this call."""
    return torch._C._are_functorch_transforms_active()


def is_eager() -> bool:
    """Whether tensors have memory, and only reverse mode can differentiate them."""
    return not (
        torch.compiler.is_compiling()
        or transformed()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )


def is_unwatched() -> bool:
    """Whether no transform, mode or hook of this thread would miss an operation run on another."""
    return (
        is_eager()
        and not torch._C._len_torch_dispatch_stack()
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
    if transformed():
        if torch.compiler.is_compiling() or _count_transforms("Vmap") < _count_transforms():
            return True
        tensors = tuple(x if x is None else _unwrapped(x) for x in tensors)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        return True
    return forward_ad._current_level >= 0


def _unwrapped(tensor: Tensor) -> Tensor:
    """A mapped tensor does not show whether it requires a gradient."""
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def _count_transforms(kind: str | None = None) -> int:
    stack = _functorch.get_interpreter_stack() or ()
    return sum(kind in (None, level.key().name) for level in stack)


def forward_mode_depth() -> int:
    """How many `torch.func.jvp` calls enclose this one."""
    return _count_transforms("Jvp")
