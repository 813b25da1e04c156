import os
import sys

import pytest
import torch

import torchparzen

os.environ.setdefault("MPLBACKEND", "Agg")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)  # idle OpenMP threads spin, and would starve the other workers


@pytest.fixture(autouse=True)
def _seeded_with_names_for_doctests(doctest_namespace):
    torch.manual_seed(0)
    doctest_namespace.update(torch=torch, tp=torchparzen)


@pytest.fixture(scope="session", autouse=True)
def _a_faster_interpreter():
    """Triton's interpreter patches its language at every call, where once a launch will do."""
    if "triton" not in sys.modules:
        yield
        return
    from triton.runtime import interpreter

    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
        monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        yield
