"""torch's default device and dtype, a second device without float64, and raw pointers."""

import ast
import pathlib
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle, public_calls
from torchparzen._engine import backends
from torchparzen._engine.backends import dense
from torchparzen._engine.grid import fit_grid
from torchparzen._engine.methods.pruned import Pruned
from torchparzen._engine.pointers import Misfit
from torchparzen._engine.problem import Pairs
from torchparzen._engine.sweep import Sweep, Upstream
from torchparzen._kernels import GAUSSIAN

PACKAGE = pathlib.Path(tp.__file__).parent
FACTORIES = "tensor as_tensor asarray zeros ones empty full arange linspace logspace eye rand randn"
FACTORIES += " randint randperm scalar_tensor tril_indices triu_indices"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


@pytest.fixture(params=["numba", "triton"], scope="module")
def fused(request):
    """A back end that takes pointers, and its device. Triton's is the one that "auto" takes."""
    pytest.importorskip(request.param)
    if request.param == "numba":
        return backends.NUMBA, "cpu"
    return backends.TritonOrTorchBackend(), "cuda" if torch.cuda.is_available() else "cpu"


def test_every_tensor_is_made_on_a_named_device():
    """This reaches the routes that only large problems and GPUs take."""
    names = {f"torch.{name}" for name in FACTORIES.split()}
    calls = {
        f"{path.name}:{node.lineno}": {keyword.arg for keyword in node.keywords}
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in names
    }
    assert len(calls) > 20
    assert not [place for place, keywords in calls.items() if "device" not in keywords]


@pytest.mark.parametrize("call", public_calls.CALLS, ids=lambda call: call.__name__)
def test_torch_s_defaults_change_no_bit(call):
    expected = public_calls.results(call, torch.float32)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            found = public_calls.results(call, torch.float32)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card")
@pytest.mark.parametrize("call", public_calls.CALLS, ids=lambda call: call.__name__)
def test_a_card_agrees_with_the_cpu(call):
    public_calls.like_the_cpu(call, torch.device("cuda", 0))


def test_a_second_device_without_float64():
    command = [sys.executable, "-m", "tests.public_calls"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=PACKAGE.parent)
    assert done.returncode == 0, done.stderr


def test_values_that_do_not_lie_in_memory(fused):
    backend, device = fused
    x, samples = torch.randn(2, 5, 1, device=device).requires_grad_()
    width = torch.tensor([0.5 - 0.5j], device=device).conj().imag
    assert width.is_neg() and width.is_contiguous()
    found = tp.log_density(x, samples, width, backend=backend.name)
    assert_close(found.cpu(), oracle.log_density(x.cpu(), samples.cpu(), scale=width.cpu()))
    slopes = torch.autograd.grad(found.sgn().sum(), (x, samples))
    assert not any(slope.any() for slope in slopes)


SPOILERS = {
    "a shorter last axis": lambda x: x[..., 1:],
    "a longer first axis": lambda x: torch.cat([x, x, x]),
    "an axis less": lambda x: x[0],
    "an axis more": lambda x: x[None],
    "another dtype": lambda x: x.half(),
    "another device": lambda x: x.to("meta"),
    "nothing": lambda x: x[:, :0],
}


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(spoiler=st.sampled_from(list(SPOILERS)), place=st.integers(0, 12))
def test_a_spoilt_operand_is_refused_before_any_launch(fused, spoiler, place):
    (backend, device), m, n, d, c = fused, 4, 5, 6, 7
    shapes = [(m, d), (n, d), (d,), (n,), (n,), (n, c), (m, n), (m,), (n,), *[(m,)] * 3, (m, c)]
    tensors = [torch.ones(2, *shape, device=device) for shape in shapes]
    tensors[7:9] = [labels.long() for labels in tensors[7:9]]

    def sweep():
        return Sweep(GAUSSIAN, Pairs(*tensors[:9]), Upstream(*tensors[9:]))

    sweep().check()
    tensors[place] = SPOILERS[spoiler](tensors[place])
    with pytest.raises(Misfit):
        backend.run(sweep())


def test_indices_stay_in_range(fused):
    backend, device = fused
    sweep = Sweep(
        GAUSSIAN, Pairs(*torch.rand(2, 1, 130, 2), torch.ones(1, 2)).map(lambda x: x.to(device))
    )
    for k in (0, 131):
        with pytest.raises(Misfit, match="from 1 to"):
            backend.kth_nearest(sweep, k)

    def far_from_home(sweep):
        return backend.run(sweep._replace(tree=sweep.tree._replace(home=sweep.tree.home - 2**40)))

    found, expected = Pruned(far_from_home, sweep.pairs)(sweep), dense.run(sweep)
    assert_close(*(x.total.log2() + x.shift for x in (found, expected)))


def test_a_grid_must_suit_its_points_and_masses(fused):
    backend, device = fused
    points, transfer = torch.rand(9, 2, device=device), backend.transfer()
    grid = fit_grid(points, points.new_ones(2), 10**6)
    masses = grid.origin.new_zeros(grid.shape)
    for arguments in [
        (grid, masses[1:], points),
        (grid, masses.float(), points),
        (grid, masses, points[:, :1]),
        (grid, masses, points.double()),
        (grid._replace(shape=(8, 8)), masses[:8, :8], points),
    ]:
        with pytest.raises(Misfit):
            transfer.gather(*arguments, False)
    with pytest.raises(Misfit, match="weights"):
        transfer.spread(grid, points, masses[0, :8])
