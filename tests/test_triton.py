"""What can be shown about the CUDA path without a GPU, beyond the interpreter's conformance."""

import math
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import torchparzen as tp
from tests import conformance, oracle
from tests.test_lean_calls import Work
from torchparzen._engine import backends
from torchparzen._engine.backends import product_form
from torchparzen._engine.problem import Pairs
from torchparzen._engine.sweep import Sweep
from torchparzen._kernels import KERNELS

pytest.importorskip("triton")
import triton
import triton.language as tl

from benchmarks import gpu
from benchmarks.assembly import Variant
from torchparzen._engine.backends.cuda import backend, layout
from torchparzen._engine.backends.cuda.formulas import for_triton
from torchparzen._engine.backends.cuda.launching import Call

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("card", ["80", "89", "90", "gfx942"])
def test_kernels_compile_for_real_cards_within_their_limits(card):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.compile_ahead", card, "--forms", "sample"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_gpu_command_runs_its_logic_on_the_cpu(monkeypatch, capsys):
    def by_torch(*arguments):
        """Numba, which a card never takes, would compile each job for each number of features."""
        with mock.patch.object(backends, "SMALL", math.inf):
            every_job(*arguments)

    every_job = gpu.every_job_agrees_at_scale
    monkeypatch.setattr(gpu, "every_job_agrees_at_scale", by_torch)
    monkeypatch.setattr(sys, "argv", ["gpu", "--rehearse"])
    with pytest.raises(SystemExit) as stop:
        gpu.main()
    output = capsys.readouterr().out
    assert not stop.value.code, output
    assert " 0 failed" in output and "| chunked torch |" in output and "cannot run" not in output


def truncated(values):
    """Round float64 toward zero to float32, as a tensor core's adder does."""
    nearest = values.astype(np.float32)
    return np.where(abs(nearest) > abs(values), np.nextafter(nearest, np.float32(0)), nearest)


def halves(points):
    high = points.half()
    return high.double().numpy(), (points - high).half().double().numpy()


def tensor_core_dots(own, other, width):
    """The kernel's products, truncated after every eight features; a card does so no more often."""
    (a_high, a_low), (b_high, b_low) = halves(own), halves(other)
    dots = np.zeros((len(own), len(other)), np.float32)
    for block in range(0, own.shape[1], width):
        part = np.zeros_like(dots)
        for a, b in ((a_low, b_high), (a_high, b_low), (a_high, b_high)):
            for low in range(block, block + width, 8):
                part = truncated(part + a[:, low : low + 8] @ b[:, low : low + 8].T)
        dots += part
    return torch.from_numpy(dots)


def two_clusters(d, spread, radius):
    """Close pairs with large norms cancel the most."""
    sides = torch.arange(60)[:, None] % 2 * 2.0 - 1
    noise = torch.randn(60, d, generator=torch.Generator().manual_seed(d))
    points = (sides + spread * noise) * radius / d**0.5
    return Pairs(points[None, :20], points[None, 20:], torch.ones(1, d))


@cache
def by_tensor_cores(clusters, width):
    """The squared distances, and the sums of squared norms that they came from."""
    own, other = (x[0] for x in product_form.standardise(two_clusters(*clusters)))
    a, b = (torch.tensor(sum(halves(x))).square().sum(1).float() for x in (own, other))
    norms = a[:, None] + b
    return norms - 2 * tensor_core_dots(own, other, width), norms


@pytest.mark.parametrize("kernel", ["gaussian", "exponential", "student", "triweight"])
@pytest.mark.parametrize("d", [16, 32, 64, 128, 784, 4096])
def test_pairs_that_tensor_cores_are_trusted_with_keep_the_promise(kernel, d):
    trusted = 0
    for spread in (0.01, 0.1, 0.4, 1, 10):
        for radius in (0.3, 1, 3, 30, 1000):
            pairs = two_clusters(d, spread, radius)
            form = layout.layout_of(Sweep(KERNELS[kernel], pairs), True).form
            t, norms = by_tensor_cores((d, spread, radius), form.block)
            error, margin, slack = backend.tensor_core_trust(KERNELS[kernel], torch.float32, form)
            sound = ~product_form.is_doubtful(
                t, (norms + 1) * error, margin, slack, KERNELS[kernel].compact
            )

            exact = oracle.log_kernels(
                pairs.queries[0].double(), pairs.samples[0].double(), kernel, torch.tensor(1.0)
            )
            exact -= oracle.log_peak(kernel, d)
            found = KERNELS[kernel].log_profile(t.double().clamp_min(0), d)
            assert (
                (found == exact)
                | ((found - exact).abs() <= oracle.allowance(exact, torch.float32, 0))
            )[sound].all()
            trusted += sound.sum()
    assert trusted > 5000


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
def test_thousands_of_features():
    conformance.Case("gaussian", "diagonal", torch.float32, d=4096, m=5, n=9).run("triton", DEVICE)


def tensors_in(record):
    if isinstance(record, torch.Tensor):
        yield record
    elif isinstance(record, tuple):
        for field in record:
            yield from tensors_in(field)


@pytest.mark.parametrize("d", [2, 20])
def test_what_a_batch_shares_is_laid_out_once(d):
    variant = Variant(d=d, replay="samples", columns=3, pair_weights=True)
    arguments = variant.launch(m=5, n=7, batch=3, shared=True).arguments
    inputs, factors = arguments["inputs"], arguments.get("factors")
    shared = list(tensors_in((inputs.own, inputs.pair_log_weights, factors and factors.own)))
    assert len(shared) >= 3 and all(len(x) == 1 for x in shared)
    assert inputs.pair_log_weights.data.shape == (1, 5, 7)
    assert len(arguments["out"].terms) == 3


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.parametrize("dtype", conformance.DTYPES, ids=str)
def test_the_lattice_serves_the_bulk_far_from_the_origin(dtype):
    samples = torch.cat([torch.randn(500, 1), torch.tensor([[9999.0]])]) + 1e5
    tensors = {"x": torch.randn(99, 1) + 1e5, "samples": samples, "scale": torch.tensor(0.2)}
    tensors["weights"] = 10 ** (-9 * torch.rand(501))
    with conformance.forcing("lattice"), conformance.watching("triton") as exact:
        conformance.check(tensors, "gaussian", dtype, DEVICE, centred=True, backend="triton")
    assert all(call.args[0].pairs.queries.shape[1] < 20 for call in exact.call_args_list)


@pytest.mark.parametrize("job", ["lattice", "neighbours"])
def test_auto_gives_way_to_torch_in_every_job(job, monkeypatch):
    x, samples = torch.randn(2, 300, 2)
    call = partial(tp.knn_log_density, k=3) if job == "neighbours" else tp.log_density
    expected = call(x, samples)
    automatic = backends.TritonOrTorchBackend()
    monkeypatch.setattr(backends, "choose", lambda *_: automatic)
    monkeypatch.setattr(Call, "run", mock.Mock(side_effect=RuntimeError("no compiler")))
    with conformance.forcing("lattice", job == "lattice"), pytest.warns(match="no compiler"):
        torch.testing.assert_close(call(x, samples), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.skipif(DEVICE == "cuda", reason="counts the branches that CPU tensors take")
@pytest.mark.parametrize(
    ("d", "bandwidth", "launches", "budget"),
    [(2, 0.3, 1, 12), (64, 1.0, 1, 20), (2, "scott", 1, 24), (2, None, 2, 45)],
    ids=["a number", "64 features", "a rule", "a training step"],
)
def test_the_host_work_of_a_small_call(d, bandwidth, launches, budget, monkeypatch):
    """On a card a small call takes as long as its torch operations and launches do."""
    x, samples = torch.randn(2, 20, d)
    layer = tp.nn.ParzenDensity(samples, learn_samples=True, backend="triton")
    work, launched, launch = Work(), [], Call.run

    def uncounted(call, like):
        before, found = len(work.names), launch(call, like)
        launched.append(call)
        del work.names[before:]  # the interpreter's own
        return found

    monkeypatch.setattr(Call, "run", uncounted)
    with work:
        if bandwidth is None:
            layer(x).mean().backward()
        else:
            tp.log_density(x, samples, bandwidth, backend="triton")
    assert len(launched) == launches
    assert len(work.names) + 2 * launches <= budget, work.names


@triton.jit
def _values_of(t, out, d, formula: tl.constexpr):
    value, _ = formula(tl.load(t + tl.arange(0, 256)), d)
    tl.store(out + tl.arange(0, 256), value)


def test_the_student_formula_keeps_the_bits_of_a_small_distance():
    """By itself, as the interpreter takes minutes for a sweep with so many features."""
    t = torch.logspace(-9, 3, 256, device=DEVICE)
    found = torch.empty_like(t)
    _values_of[(1,)](t, found, 4096, for_triton(KERNELS["student"].formula))
    expected = -4101 / 2 * torch.log1p(t.double() / 5)
    torch.testing.assert_close(found.double(), expected, rtol=5e-7, atol=0)
