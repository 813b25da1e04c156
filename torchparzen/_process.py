"""Living in somebody else's process, with its signals, threads and forks."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import torch
from torch import Tensor

from torchparzen._compat import is_traced, is_unwatched

LONG_OPERATION = 2**20  # elements that take a tenth of a second to sort
WAKE_SECONDS = 0.1  # a signal may go to another thread, and on Windows it ends no wait
FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


def on_threads[Result](jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Run each job on a new thread, and give the results in the order that they finish.

    Ctrl-C ends the wait but not the jobs, so each must hold on to all the memory that it uses.
    """
    outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def run(job: Callable[[], Result]) -> None:
        try:
            outcomes.put((job(), None))
        except BaseException as error:
            outcomes.put((None, error))

    for job in jobs:
        try:
            # No daemon, as Python must not exit and free the code or the memory under it.
            threading.Thread(target=run, args=(job,), name="torchparzen", daemon=False).start()
        except RuntimeError:  # no thread is left, or Python is exiting
            outcomes.put((job(), None))
    results: list[Result] = []
    while len(results) < len(jobs):
        try:
            result, error = outcomes.get(timeout=WAKE_SECONDS)
        except Empty:
            continue
        if error is not None:
            raise error
        results.append(result)
    return results


def out_of_signals_way[Result](job: Callable[[], Result]) -> Result:
    """Run a job so that it neither delays Ctrl-C nor is left half done by it."""
    is_main = threading.current_thread() is threading.main_thread()
    return on_threads([job])[0] if is_main else job()


def interruptibly(operation: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """One slow torch operation, such as a sort, that Ctrl-C need not wait for."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if (
        not is_traced()
        and any(x.numel() >= LONG_OPERATION for x in tensors)
        and all(type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu for x in tensors)
        and is_unwatched()
    ):
        with_grad = torch.is_grad_enabled()

        def job() -> Any:
            with torch.set_grad_enabled(with_grad):
                return operation(*arguments, **options)

        return out_of_signals_way(job)
    return operation(*arguments, **options)


def search_sorted(ordered: Tensor, values: Tensor, right: bool = False) -> Tensor:
    return interruptibly(torch.searchsorted, ordered, values, right=right)


_compiling = threading.RLock()
_held_over_fork: list[Any] = []


def undisturbed[Result](job: Callable[[], Result]) -> Result:
    """Import or compile. Numba would not recover from a Ctrl-C or a fork in the middle."""

    def locked() -> Result:
        with _compiling:
            return job()

    return out_of_signals_way(locked)


def _wait_for_compilers() -> None:
    """A lock that another thread holds during a fork stays locked in the child for ever."""
    _compiling.acquire()
    _held_over_fork.append(_compiling)
    # The user's own functions are compiled under this one.
    numbas = getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)
    if numbas is not None:
        numbas.acquire()
        _held_over_fork.append(numbas)


def _release_compilers() -> None:
    while _held_over_fork:
        _held_over_fork.pop().release()


class OpenMP:
    """The team of threads that torch shares with our kernels and with Numba's parallel code.

    A forked child inherits the team without its threads, and would wait for them for ever.
    """

    usable = True
    has_run = False  # for our kernels

    @classmethod
    def abandon(cls) -> None:
        cls.usable = False
        numbas = getattr(sys.modules.get("numba.np.ufunc.parallel"), "_threading_layer", None)
        if cls.has_run or numbas == "omp":
            torch.set_num_threads(1)  # as a DataLoader does; torch's own operations would hang


def _was_forked() -> bool:
    """Whether a fork made this process, before there was a hook to see it."""
    with suppress(OSError, IndexError, ValueError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if flags:  # some sandboxes give none
            return bool(flags & FORKED_WITHOUT_EXEC)
    is_child = multiprocessing.parent_process() is not None
    return is_child and multiprocessing.get_start_method(allow_none=True) != "spawn"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_compilers,
        after_in_parent=_release_compilers,
        after_in_child=_release_compilers,
    )
    os.register_at_fork(after_in_child=OpenMP.abandon)
    if _was_forked():
        OpenMP.abandon()
