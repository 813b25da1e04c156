"""How compiled routines are cached, shared among threads, forked and interrupted."""

import math
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest import mock

import pytest
import torch
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import torchparzen as tp
from tests import conformance, oracle
from torchparzen import _process
from torchparzen._engine import backends
from torchparzen._engine.backends.cpu import backend as cpu_backend
from torchparzen._engine.backends.cpu import compiler, disk_cache, threads
from torchparzen._engine.backends.cpu.job import Job, array, number
from torchparzen._engine.backends.cpu.launcher import launch

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="needs signals, limits and fork"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning"),
]


class CountingJob(Job):
    steps: int = number()
    gate: Any = array(1, dtype=torch.int64)  # anything but zero ends a task early
    counts: Any = array("tasks", dtype=torch.int64)


def count(job, task):
    for _ in range(job.steps):
        job.counts[task] += 1
        if job.gate[0]:
            return


CONSTANTS = {"task": count, "dtype": torch.float32, "lanes": 1}


def counting(tasks, steps):
    gate, counts = torch.zeros(1, dtype=torch.int64), torch.zeros(tasks, dtype=torch.int64)
    return {"steps": steps, "gate": gate, "counts": counts}


def is_right(routine, tasks=5, task_work=1):
    launch(routine, fields := counting(tasks, 3), tasks, task_work)
    return fields["counts"].tolist() == [3] * tasks


def afresh():
    """The routine as a new process would get it."""
    return _process.undisturbed(lambda: compiler._compile.__wrapped__(CountingJob, **CONSTANTS))


def comes_from_disk():
    routine = afresh()
    assert is_right(routine)
    return routine.native.cache_hits == 1


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The cache cannot tell that `count` was edited, so no test may use the real one."""
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "missing"))
    return tmp_path / "missing" / "torchparzen"


@pytest.fixture
def real_cache(monkeypatch):
    monkeypatch.undo()


@pytest.fixture
def routine():
    return compiler.routine(CountingJob, **CONSTANTS)


def test_a_damaged_cache_heals(folder):
    assert not comes_from_disk() and comes_from_disk()
    (file,), generator = folder.iterdir(), random.Random(0)
    whole = file.read_bytes()
    damaged = [b"", whole[:-1], bytes(len(whole)), generator.randbytes(len(whole))]
    for place in generator.sample(range(len(whole)), 2):
        damaged.append(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    for content in damaged:
        file.write_bytes(content)
        assert not comes_from_disk() and comes_from_disk()


def test_a_full_disk_is_left_clean(folder):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        routine = afresh()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert is_right(routine) and list(folder.iterdir()) == []


def test_folders_that_cannot_be_written(tmp_path, monkeypatch):
    (blocked := tmp_path / "file").touch()  # not even root can make a folder in a file
    folders = [blocked / "install", blocked / "home"]
    monkeypatch.setattr(disk_cache, "_folders", lambda: folders)
    assert not comes_from_disk() and not comes_from_disk()
    folders[1] = tmp_path / "home"
    assert not comes_from_disk() and comes_from_disk()


def in_a_fork(check):
    """Start it, and return a function that waits for its answer."""
    if (pid := os.fork()) == 0:
        try:
            signal.alarm(100)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return lambda: os.waitpid(pid, 0)[1] == 0


def test_processes_and_threads_that_compile_at_once(folder):
    children = [in_a_fork(lambda: is_right(afresh())) for _ in range(3)]
    assert [wait() for wait in children] == [True] * 3
    assert comes_from_disk() and len(list(folder.iterdir())) == 1
    with ThreadPoolExecutor(4) as pool:
        calls = [
            pool.submit(compiler.routine, CountingJob, **CONSTANTS | {"lanes": 2}) for _ in range(4)
        ]
    (routine,) = {call.result() for call in calls}
    assert is_right(routine)


@pytest.mark.parametrize("lock", [_process._compiling, global_compiler_lock], ids=["ours", "Numba"])
def test_a_fork_while_another_thread_compiles(lock):
    held = threading.Event()

    def hold():
        with lock:
            held.set()
            time.sleep(0.2)

    threading.Thread(target=hold).start()
    held.wait()
    assert in_a_fork(lambda: is_right(afresh()))() and is_right(afresh())


@contextmanager
def on_three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("has_team", [True, False])
def test_every_task_runs_once_however_often_the_workers_pause(routine, has_team, monkeypatch):
    monkeypatch.setattr(threads, "ROUND_SECONDS", 1e-4)
    monkeypatch.setattr(_process.OpenMP, "usable", has_team and _process.OpenMP.usable)
    generator = random.Random(0)
    with on_three_threads():
        for _ in range(30):
            tasks, steps = generator.randint(1, 300), generator.choice([1, 10_000])
            launch(routine, fields := counting(tasks, steps), tasks, 10 ** generator.randint(0, 11))
            assert fields["counts"].tolist() == [steps] * tasks


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch may have another runtime")
def test_workers_are_torchs_own_threads(routine):
    parallel = mock.Mock(wraps=threads._openmp_parallel())
    with on_three_threads(), mock.patch.object(threads, "_openmp_parallel", lambda: parallel):
        assert is_right(routine, 50, 10**6) and parallel.call_count == 1


@contextmanager
def interrupted_once(has_begun):
    def interrupt():
        while not has_begun():
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt, daemon=True).start()
            yield
    finally:
        signal.signal(signal.SIGINT, before)


def wait_for_abandoned_work():
    for thread in threading.enumerate():
        if thread.name == "torchparzen":
            thread.join()


def test_ctrl_c_lands_between_tasks_however_little_work_they_were_thought_to_be(routine):
    fields = counting(10**5, 10**6)
    with interrupted_once(lambda: fields["counts"][0] > 0):
        launch(routine, fields, 10**5, 10**6)
    assert fields["counts"][-1] == 0 and is_right(routine)


def test_ctrl_c_lands_within_a_long_task_and_no_other_begins(routine):
    fields = counting(1000, steps := 10**11)
    with interrupted_once(lambda: fields["counts"][0] > 0):
        launch(routine, fields, 1000, steps)
    fields["gate"][0] = 1
    wait_for_abandoned_work()
    assert fields["counts"][0] < steps and fields["counts"][-1] == 0 and is_right(routine)


def test_ctrl_c_leaves_a_compilation_to_finish(monkeypatch):
    begun, resumed, compile_now = threading.Event(), threading.Event(), compiler.CFunc.compile

    def held_up(native):
        begun.set()
        assert resumed.wait(60)
        compile_now(native)

    monkeypatch.setattr(compiler.CFunc, "compile", held_up)
    with interrupted_once(begun.is_set):
        compiler.routine(CountingJob, **CONSTANTS | {"lanes": 3})
    resumed.set()
    wait_for_abandoned_work()
    begun.clear()
    assert is_right(compiler.routine(CountingJob, **CONSTANTS | {"lanes": 3}))
    assert not begun.is_set()


def test_long_operations_leave_the_main_thread_unless_it_is_watched(monkeypatch):
    monkeypatch.setattr(_process, "LONG_OPERATION", 3)
    on_main = []

    def sort(x):
        on_main.append(threading.current_thread() is threading.main_thread())
        return x.sort().values

    def call(x):
        return _process.interruptibly(sort, x)

    x = torch.tensor([3.0, 1, 2], requires_grad=True)
    assert torch.autograd.grad(call(x)[0], x)[0].tolist() == [0, 1, 0]
    with torch.no_grad():
        assert not call(x).requires_grad
    assert on_main == [False, False]
    assert make_fx(call)(x)(-x).tolist() == torch.vmap(call)(-x[None])[0].tolist() == [-3, -2, -1]
    with torch.autograd.graph.save_on_cpu():
        call(x)
    assert on_main[2:] == [True] * 3
    with pytest.raises(IndexError, match="out of range"):
        _process.interruptibly(torch.sort, x, 5)


def test_a_call_in_which_everything_counts_as_long(real_cache, monkeypatch):
    monkeypatch.setattr(_process, "LONG_OPERATION", 0)
    monkeypatch.setattr(threads, "LONG_WORK", 0)
    conformance.Case("gaussian", "diagonal", torch.float32, n=700, method="pruned").run("numba")


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_large_k_on_samples_in_order(backend, real_cache, monkeypatch):
    """Their distances fall and then rise. A careless selection would take hours."""
    monkeypatch.setattr(backends, "choose", lambda *_: backends.BY_NAME[backend])
    n, x = 10**6, torch.tensor([[0.3, 0, 0], [700_000.3, 0, 0]], dtype=torch.float64)
    samples = torch.arange(n, dtype=x.dtype)[:, None] * x.new_tensor([1, 0, 0])
    x[0, 0] += n // 2
    distances = (x[:, :1] - samples[:, 0]).abs().numpy()
    distances.sort()
    with mock.patch.object(cpu_backend, "kth_nearest", wraps=cpu_backend.kth_nearest) as fused:
        for k in (n // 2, n - 7):
            radii = torch.from_numpy(distances[:, k - 1])
            expected = math.log(k / n) + oracle.log_peak("tophat", 3) - 3 * radii.log()
            assert_close(tp.knn_log_density(x, samples, k), expected, atol=1e-10, rtol=0)
    assert fused.called == (backend == "numba")
