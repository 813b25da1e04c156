"""How the library lives in a process: imports, threads, forks, memory and signals."""

import os
import platform
import subprocess
import sys
import textwrap
import warnings

import pytest
import torch

import torchparzen as tp
from torchparzen._engine import Pairs, Settings, backends, dispatch
from torchparzen._engine.backends import dense
from torchparzen._engine.sweep import Sweep
from torchparzen._kernels import GAUSSIAN

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and Linux's rusage")


def run(script, imports="sys, torch, torchparzen as tp", **environment):
    source = f"import {imports}\n" + textwrap.dedent(script)
    done = subprocess.run(
        [sys.executable, "-c", source],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_importing_and_a_small_call_load_no_compiler():
    script = """
        x = torch.randn(100, 2, requires_grad=True)
        tp.log_density(x, x).sum().backward()
        heavy = {"narwhals", "numba", "triton", "sklearn", "matplotlib", "scipy", "torch._dynamo"}
        print(heavy & set(sys.modules))
    """
    assert run(script) == "set()"


def test_a_missing_extra_names_the_command():
    script = """
        sys.modules["sklearn"] = sys.modules["matplotlib"] = None
        for name in ("sklearn", "plot"):
            try:
                getattr(tp, name)
            except ImportError as error:
                print(error)
    """
    assert [line.split("run: ")[1] for line in run(script).splitlines()] == [
        'pip install ".[sklearn]"',
        'pip install ".[plot]"',
    ]


@linux_only
@pytest.mark.parametrize("layer", ["omp", "workqueue"])
def test_forks_and_threads_beside_the_users_own_numba_code(layer):
    script = """
        import multiprocessing, signal, threading
        from concurrent.futures import ThreadPoolExecutor

        @numba.njit(parallel=True, nogil=True)
        def users(count):
            total = 0
            for i in numba.prange(count):
                total += i % 7
            return total

        def is_right(_=None):
            import torchparzen as tp

            # Enough samples for torch's own operations to take threads too.
            found = tp.log_density(torch.ones(200, 4), torch.zeros(40_000, 4), 1.0, method="direct")
            return abs(found.numpy() + 2 + 2 * math.log(2 * math.pi)).max() < 1e-5

        def in_a_fork():
            def child():
                signal.alarm(200)
                sys.exit(0 if is_right() else 1)

            process = multiprocessing.get_context("fork").Process(target=child)
            process.start(), process.join()
            return process.exitcode == 0

        torch.set_num_threads(3)
        users(100)
        assert in_a_fork(), "before the import"
        import torchparzen
        assert in_a_fork(), "before any call"
        state = torch.get_rng_state()
        assert is_right() and torch.equal(state, torch.get_rng_state())
        assert in_a_fork(), "after a call"
        loader = torch.utils.data.DataLoader(
            range(2), num_workers=2, collate_fn=is_right, multiprocessing_context="fork", timeout=99
        )
        assert all(loader)
        with ThreadPoolExecutor(4) as pool:
            # Numba's workqueue aborts the process if two threads enter it.
            beside = pool.submit(lambda: [users(10**6) for _ in range(20)])
            assert all(pool.map(is_right, range(12))) and beside.result()
        print(torch.get_num_threads())
    """
    threads = {"NUMBA_NUM_THREADS": "3", "OMP_WAIT_POLICY": "passive"}
    assert run(script, "math, sys, torch, numba", NUMBA_THREADING_LAYER=layer, **threads) == "3"


@linux_only
def test_memory_is_linear_in_both_derivatives_and_flat_over_steps():
    script = """
        import gc, resource

        def step(n, backend, order):
            x = torch.randn(n, 4, requires_grad=True)
            total = tp.log_density(x, x.detach() + 1, 0.5, backend=backend).sum()
            (slope,) = torch.autograd.grad(total, x, create_graph=order == 2)
            if order == 2:
                slope.square().sum().backward()

        def live_tensors():
            return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

        step(300, "numba", 2)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        step(10_000, "numba", 2), step(10_000, "torch", 1)  # the pairs alone would take 400 MB
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) < 100_000)
        gc.disable()
        before = live_tensors()
        for _ in range(50):
            step(300, "numba", 1)
        print(live_tensors() == before)
    """
    assert run(script).split() == ["True", "True"]


@linux_only
def test_shared_samples_are_not_copied():
    script = """
        import resource

        def head(m, n):
            shapes = [(m, 64), (n, 64), (m, n)]
            x, samples, logits = (torch.randn(shape, requires_grad=True) for shape in shapes)
            tp.log_density(x[:, None], samples, 1.0, log_weights=logits).sum().backward()

        def scores(n):
            x = torch.randn(n, 4)
            torch.vmap(torch.func.grad(lambda query: tp.log_density(query, x, 0.3)))(x)

        def bandwidths(count):
            samples, scale = torch.randn(20_000, 4, requires_grad=True), 1 + torch.rand(count, 1)
            tp.log_density(samples[:40], samples, tp.Bandwidth(scale=scale)).sum().backward()

        head(256, 200), scores(300), bandwidths(2)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        head(256, 5000), scores(20_000), bandwidths(1000)  # copies would take over 300 MB each
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(run(script)) < 100_000


@linux_only
def test_ctrl_c_stops_a_call_that_would_take_hours():
    script = """
        import multiprocessing, os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        x = torch.randn(8_000_000, 4)
        expected = tp.log_density(x[:3000], x[:3000], 1.0)
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            tp.log_density(x, x, 1.0, method="direct")
        except KeyboardInterrupt:
            assert torch.equal(tp.log_density(x[:3000], x[:3000], 1.0), expected)
            print(multiprocessing.get_start_method(allow_none=True))  # still the user's to choose
    """
    assert run(script) == "None"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 instruction sets")
def test_a_processor_with_narrower_registers():
    script = """
        from tests import conformance
        from torchparzen._engine.backends.cpu.lanes import register_file

        conformance.Case("gaussian", "diagonal", torch.float32, n=700).run("numba")
        x, samples = torch.randn(2, 700, 27)
        with conformance.watching("numba"):
            tensors = {"x": x, "samples": samples, "scale": torch.tensor(0.4)}
            conformance.check(tensors, "gaussian", torch.float32)
        print(register_file()[0])
    """
    assert run(script, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="+sse2") == "16"


def test_auto_gives_way_to_torch_once_but_a_named_back_end_raises(monkeypatch):
    def broken(self, sweep):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(backends.TritonBackend, "run", broken)
    automatic = backends.TritonOrTorchBackend()
    monkeypatch.setattr(dispatch, "choose_backend", lambda *_: automatic)
    sweep = Sweep(GAUSSIAN, Pairs(torch.rand(1, 3, 2), torch.rand(1, 4, 2), torch.ones(1, 2)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert torch.equal(dispatch.Route(Settings())(sweep).total, dense.run(sweep).total)
    assert ["no compiler" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(RuntimeError, match="no compiler"):
        backends.BY_NAME["triton"].run(sweep)
    monkeypatch.undo()
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="needs cuda tensors"):
        tp.log_density([0], [0], 1, backend="triton")
