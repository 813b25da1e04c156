"""How pairs are summed. Numba and Triton are imported only when they run."""

import importlib.util
import os
import warnings
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchparzen._engine.backends import dense
from torchparzen._engine.boxes import Boxes
from torchparzen._engine.grid import Transfer
from torchparzen._engine.pointers import Misfit
from torchparzen._engine.sweep import Sums, Sweep
from torchparzen._process import undisturbed
lazy from torchparzen._engine.backends.cpu import backend as on_cpu
lazy from torchparzen._engine.backends.cpu import lanes
lazy from torchparzen._engine.backends.cpu import masses as masses_on_cpu
lazy from torchparzen._engine.backends.cpu.transfer import WindowTransfer
lazy from torchparzen._engine.backends.cuda import backend as on_cuda
lazy from torchparzen._engine.backends.cuda import masses, nearest
lazy from torchparzen._engine.backends.cuda.transfer import AtomicTransfer

SMALL = 2**16  # pairs times features that torch sums faster than a kernel is launched
SMALL_ON_GPU = 2**28  # and that a GPU sums faster than it prepares their points
SMALL_SIDE = 2**18  # points times features, all of which one of its programs then goes through


def is_small_on_gpu(problems: int, m: int, n: int, d: int) -> bool:
    return problems * m * n * d <= SMALL_ON_GPU and max(m, n) * max(d, 16) <= SMALL_SIDE


class Costs(NamedTuple):
    """Nanoseconds in float32. Only their ratios matter, so threads do not enter."""

    pair: float  # the kernel, for one pair
    feature: float  # one feature of one pair
    column: float  # one carried value of one pair
    ordering: float  # ordering and permuting one point
    window: float  # spreading or gathering one point, before the nodes of its window
    window_node: float
    node: float  # keeping one node of a lattice
    pruning_setup: float  # the fixed cost of pruning, beyond that of the direct sum
    lattice_setup: float
    least: float  # the cost of every pair under which no other method is considered


class Backend(Protocol):
    name: str
    costs: Costs | None  # None if it can only sum every pair
    prunes_neighbours: bool  # whether `kth_nearest` walks a sweep's tree

    def run(self, sweep: Sweep) -> Sums: ...

    def kth_nearest(self, sweep: Sweep, k: int) -> Tensor:
        """The index (batch, m) of each query's k-th nearest sample."""

    def sum_masses(self, boxes: Boxes) -> Tensor | None:
        """The mass (batch, m) in each box, or None if it has no fused way to find that."""

    def transfer(self) -> Transfer:
        """Its way to and from a lattice. Only a back end with `costs` is asked."""


class TorchBackend:
    """The other back ends derive from this one, and leave to it what they do not fuse."""

    name = "torch"
    costs: Costs | None = None
    prunes_neighbours = False

    def run(self, sweep: Sweep) -> Sums:
        return dense.run(sweep)

    def kth_nearest(self, sweep: Sweep, k: int) -> Tensor:
        return dense.kth_nearest(sweep, k)

    def sum_masses(self, boxes: Boxes) -> Tensor | None:
        return None

    def transfer(self) -> Transfer:
        raise NotImplementedError


class _NumbaParts(NamedTuple):
    backend: Any
    masses: Any
    transfer: Callable[[], Transfer]


def _load_numba() -> _NumbaParts:
    lanes.register_file()  # starts LLVM
    return _NumbaParts(on_cpu, masses_on_cpu, WindowTransfer)


class NumbaBackend(TorchBackend):
    name = "numba"
    costs: Costs | None = Costs(0.045, 0.008, 0.004, 45.0, 8.0, 0.04, 5.0, 5e5, 5e5, 2.5e6)
    prunes_neighbours = True

    @cached_property
    def _loaded(self) -> _NumbaParts:
        return undisturbed(_load_numba)

    def run(self, sweep: Sweep) -> Sums:
        return self._loaded.backend.run(sweep)

    def kth_nearest(self, sweep: Sweep, k: int) -> Tensor:
        return self._loaded.backend.kth_nearest(sweep, k)

    def sum_masses(self, boxes: Boxes) -> Tensor | None:
        return self._loaded.masses.sum_masses(boxes)

    def transfer(self) -> Transfer:
        return self._loaded.transfer()


class TritonBackend(TorchBackend):
    name = "triton"
    # Fitted to an H100's rates for earlier kernels of the same designs. Set-up is host work.
    costs: Costs | None = Costs(2.2e-4, 5e-5, 4e-5, 1.0, 0.06, 2e-3, 0.03, 2e6, 7e5, 1e6)

    def attempt(self, job: Callable[..., Any], *arguments: Any) -> Any:
        return job(*arguments)

    def run(self, sweep: Sweep) -> Sums:
        return on_cuda.run(sweep)

    def kth_nearest(self, sweep: Sweep, k: int) -> Tensor:
        return (nearest if nearest.serves(sweep) else dense).kth_nearest(sweep, k)

    def sum_masses(self, boxes: Boxes) -> Tensor | None:
        return masses.sum_masses(boxes)

    def transfer(self) -> Transfer:
        return AtomicTransfer()


class GaveWay(Exception):
    """Triton failed where it was not asked for by name, and torch must do the job again."""


class TritonOrTorchBackend(TritonBackend):
    """What "auto" takes on CUDA. If Triton fails, it warns once and raises `GaveWay`."""

    failed = False

    def give_up(self, reason: object) -> None:
        self.failed = True
        message = f"torchparzen is using its slower torch back end, because Triton failed: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def attempt(self, job: Callable[..., Any], *arguments: Any) -> Any:
        if not self.failed:
            try:
                return job(*arguments)
            except torch.OutOfMemoryError, Misfit:
                raise
            except Exception as error:  # Triton's compilers and loaders share no error class
                self.give_up(error)
        raise GaveWay

    def run(self, sweep: Sweep) -> Sums:
        return self.attempt(super().run, sweep)

    def kth_nearest(self, sweep: Sweep, k: int) -> Tensor:
        return self.attempt(super().kth_nearest, sweep, k)

    def sum_masses(self, boxes: Boxes) -> Tensor | None:
        return self.attempt(super().sum_masses, boxes)

    def transfer(self) -> Transfer:
        transfer = self.attempt(super().transfer)
        transfer.spread = partial(self.attempt, transfer.spread)
        transfer.gather = partial(self.attempt, transfer.gather)
        return transfer


TORCH, NUMBA, AUTOMATIC_TRITON = TorchBackend(), NumbaBackend(), TritonOrTorchBackend()
BY_NAME: dict[str, Backend] = {"torch": TORCH, "numba": NUMBA, "triton": TritonBackend()}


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


def choose(requested: str, like: Tensor, work: int) -> Backend:
    """The back end for tensors `like` this one, and for this many pairs times features."""
    if requested != "auto":
        check_device(requested, like.device)
        return BY_NAME[requested]
    if like.is_cpu:
        return TORCH if work <= SMALL else NUMBA
    if like.is_cuda and not AUTOMATIC_TRITON.failed and not _has_triton():
        AUTOMATIC_TRITON.give_up("it is not installed")
    return AUTOMATIC_TRITON if like.is_cuda and not AUTOMATIC_TRITON.failed else TORCH
