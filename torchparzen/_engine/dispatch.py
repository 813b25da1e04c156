"""Choose a back end and load it. Numba and Triton are imported only when they run."""

import importlib
import importlib.util
import os
import warnings
from functools import cache

import torch

from torchparzen._engine import plain
from torchparzen._engine.problem import Pairs, Runner, Sums, Sweep

BACKENDS = ("auto", "torch", "numba", "triton")
SMALL = 2**16  # pairs times features that torch sums faster than a kernel is launched

_triton_failed = False


def is_small(pairs: Pairs) -> bool:
    return pairs.queries.numel() * pairs.samples.shape[1] <= SMALL


def _give_up_on_triton(reason: object) -> None:
    global _triton_failed
    _triton_failed = True
    message = f"torchparzen is using its slower torch back end, because Triton failed: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def check_device(backend: str, device: torch.device) -> None:
    interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    needed = "cpu" if backend == "numba" else "cuda" if backend == "triton" else device.type
    if device.type != needed and not interpreted:
        raise ValueError(
            f"backend={backend!r} needs {needed} tensors, but these are on {device}; "
            "move them, or use backend='auto'."
        )


def choose(backend: str, pairs: Pairs) -> str:
    """The back end that serves this call. It depends on no value in the tensors."""
    device = pairs.samples.device
    if backend != "auto":
        check_device(backend, device)
        return backend
    if device.type == "cpu":
        return "torch" if is_small(pairs) else "numba"
    if device.type != "cuda" or _triton_failed:
        return "torch"
    if not _has_triton():
        _give_up_on_triton("it is not installed")
        return "torch"
    return "triton"


def _run_triton(sweep: Sweep) -> Sums:
    return importlib.import_module("torchparzen._engine.backends.cuda.backend").run(sweep)


def _run_triton_or_torch(sweep: Sweep) -> Sums:
    if not _triton_failed:
        try:
            return _run_triton(sweep)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compilers and loaders share no error class
            _give_up_on_triton(error)
    return plain.run(sweep)


def runner(chosen: str, requested: str) -> Runner:
    """The sweep of a chosen back end. Only one that was not asked for by name may give way."""
    if chosen == "torch":
        return plain.run
    if chosen == "triton":
        return _run_triton_or_torch if requested == "auto" else _run_triton
    from torchparzen._engine.backends.cpu import backend

    return backend.run


def run_directly(requested: str, sweep: Sweep) -> Sums:
    return runner(choose(requested, sweep.pairs), requested)(sweep)
