import pytest
import torch

from tests import conformance

BACKENDS = ["torch", "numba", "triton"]
pytestmark = pytest.mark.filterwarnings(  # NumPy's, in the interpreter
    "ignore::RuntimeWarning:triton", "ignore:overflow encountered in reduce"
)


def device_for(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    ("backend", "case"),
    [(b, case) for b in BACKENDS for case in conformance.cases(b, brief=True)],
    ids=str,
)
def test_values_and_gradients_match_the_oracle(backend, case):
    case.run(backend, device_for(backend))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", conformance.DTYPES, ids=str)
@pytest.mark.parametrize(
    ("kernel", "tensors"),
    [pytest.param(*rest, id=name) for name, *rest in conformance.hard_inputs()],
)
def test_hard_inputs(kernel, tensors, dtype, backend):
    conformance.run_hard_input(kernel, tensors, dtype, backend, device_for(backend))
