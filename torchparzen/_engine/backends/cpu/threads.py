"""Run a routine's tasks on threads, in a way that Ctrl-C can stop."""

import ctypes
import threading
from array import array
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from torchparzen._compat import native_library
from torchparzen._engine.backends.cpu.compiler import Routine
from torchparzen._engine.backends.cpu.job import COUNTER, PAUSED, STARTED
from torchparzen._process import OpenMP, on_threads

# Python sees Ctrl-C only when the workers pause, which they can between tasks.
ROUND_SECONDS = 0.3
LONG_WORK = 10**9  # for one worker. It takes from a hundredth to a third of a second
WORK_PER_NEW_THREAD = 10**7


@cache
def _openmp_parallel() -> Any:
    """The entrance to torch's own threads. Any others would compete with them as they spin."""
    for library in (None, native_library()) if torch.backends.openmp.is_available() else ():
        with suppress(OSError, AttributeError, TypeError):
            parallel = ctypes.CDLL(library).GOMP_parallel  # LLVM's runtime has it too
            parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
            parallel.restype = None
            return parallel
    return None


def _has_team() -> bool:
    return OpenMP.usable and _openmp_parallel() is not None


@dataclass
class Crew:
    """The workers of one job. Each takes tasks until none is left, so any number will do."""

    routine: Routine
    slots: array[int]
    tensors: list[torch.Tensor]  # that the slots point into, and a worker must keep alive
    workers: int

    def _work(self) -> None:
        self.routine.call(self.slots.buffer_info()[0])

    def _pause(self) -> None:
        self.slots[PAUSED] = True

    def _work_on_new_threads(self, count: int) -> None:
        try:
            on_threads([self._work] * count)
        finally:  # after Ctrl-C, each worker ends with its present task
            self._pause()

    def _work_with_team(self) -> None:
        """This thread is one of the workers."""
        if self.workers == 1 or not _has_team():
            return self._work()
        OpenMP.has_run = True
        # The whole team, because OpenMP ends the threads that a smaller one leaves out.
        job, threads = self.slots.buffer_info()[0], torch.get_num_threads()
        _openmp_parallel()(self.routine.address, job, threads, 0)

    def _work_for_a_round(self) -> None:
        self.slots[STARTED] = self.slots[PAUSED] = 0
        timer = threading.Timer(ROUND_SECONDS, self._pause)
        with suppress(RuntimeError):  # no thread is left, or Python is exiting
            timer.start()
        self._work_with_team()
        timer.cancel()

    def run(self, tasks: int, task_work: int) -> None:
        work = tasks * task_work
        if task_work > LONG_WORK:
            self._work_on_new_threads(self.workers)
        elif self.workers > 1 and work >= 2 * WORK_PER_NEW_THREAD and not _has_team():
            self._work_on_new_threads(min(self.workers, work // WORK_PER_NEW_THREAD))
        elif work <= LONG_WORK * self.workers:
            self._work_with_team()
        else:
            while self.slots[COUNTER] < tasks:
                self._work_for_a_round()
