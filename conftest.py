import gc
import os
from importlib.util import find_spec

import pytest
import torch

import torchparzen

gc.set_threshold(50_000)  # compilers make many objects, and a collection walks all of torch's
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
    with pytest.MonkeyPatch.context() as monkeypatch:
        if find_spec("triton") and not torch.cuda.is_available():
            from tests.fast_interpreter import speed_up

            speed_up(monkeypatch)
        yield
