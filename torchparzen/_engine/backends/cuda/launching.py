"""A launch as a value, which the ahead-of-time checks can compile instead of running."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

_CONSTANTS: dict[int, Any] = {}  # the records that `as_constants` has made, by identity
_COMPILED: dict[tuple[Any, ...], Any] = {}


def is_nvidia() -> bool:
    """ROCm's tensors also call themselves CUDA tensors."""
    return torch.version.hip is None


def _kind(argument: Any) -> Any:
    """All that Triton may compile differently for."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    if isinstance(argument, tuple):
        if id(argument) in _CONSTANTS:
            return id(argument)
        return tuple([x if x is None else _kind(x) for x in argument])
    return float if isinstance(argument, float) else argument


@dataclass(slots=True)
class Call:
    kernel: Any
    programs: int
    arguments: dict[str, Any]  # a float among them is never a compile-time constant
    options: dict[str, int]

    def __post_init__(self) -> None:
        # The kernels were tuned and checked with it. Left unsaid, Triton warns that it will change.
        self.options = {"enable_fp_fusion": True, **self.options}

    def run(self, like: Tensor) -> dict[str, Any]:
        """Launch it on the device of a tensor, and return the arguments."""
        # Triton launches on the current device's current stream.
        with torch.cuda.device_of(like):
            if like.is_cuda:
                self._run_compiled(like.device)
            else:
                self.kernel[(self.programs,)](**self.arguments, **self.options)
        return self.arguments

    @property
    def key(self) -> tuple[Any, ...]:
        """Calls with equal keys take the same compiled kernel."""
        sizes = self.kernel.do_not_specialize  # of these, only the integer's width matters
        kinds = [
            x >> 31 if isinstance(x, int) and name in sizes else _kind(x)
            for name, x in self.arguments.items()
        ]
        return (id(self.kernel), *self.options.items(), *self.arguments, *kinds)

    def _run_compiled(self, device: torch.device) -> None:
        """Triton's own search for the compiled kernel takes longer than a small problem does."""
        given, key = [self.arguments[name] for name in self.kernel.arg_names], (device, self.key)
        if (compiled := _COMPILED.get(key)) is None:
            _COMPILED[key] = self.kernel[(self.programs,)](*given, **self.options)
        else:
            compiled[self.programs, 1, 1](*given)


@cache
def as_constants(record: Any, read: tuple[str, ...] | None = None) -> Any:
    """A kernel that is to `read` only some fields is not compiled again when the others change."""
    kept = (x if name in (read or record._fields) else None for name, x in record._asdict().items())
    constants = record._make(map(tl.constexpr, kept))
    return _CONSTANTS.setdefault(id(constants), constants)
