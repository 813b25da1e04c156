"""Tracers, unusual tensors and the rest of autograd, on either side of the dense size."""

import math
from functools import partial

import pytest
import torch
from torch import distributions, func
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint

import torchparzen as tp
from tests import oracle
from torchparzen._engine import backends

ours = tp.log_density


def exact(x, samples, width):
    return oracle.log_density(x, samples, scale=width)


def draw(m, n):
    x, samples = torch.randn(m + n, 2, dtype=torch.float64).split([m, n])
    return x, samples, x.new_tensor([0.4, 0.6])


@pytest.fixture(params=[(5, 20), (150, 250)], ids=["dense", "swept"])
def inputs(request):
    found = draw(*request.param)
    assert tp.plan(*found).backend == ("torch" if len(found[0]) == 5 else "numba")
    return found


def leaves(tensors):
    return [x.clone().requires_grad_() for x in tensors]


def with_gradients(function, *tensors):
    result = function(*(tensors := leaves(tensors)))
    return result, *torch.autograd.grad(result.square().sum(), tensors)


def negated_views(*tensors):
    return ours(*(torch.complex(x, -x).conj().imag for x in tensors))


def checkpointed_selectively(*tensors):
    saved = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.sum.default])
    return checkpoint.checkpoint(ours, *tensors, use_reentrant=False, context_fn=saved)


def with_saved_copies(*tensors):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        return ours(*tensors)


def traced_on_other_values(*tensors):
    return make_fx(lambda *x: ours(*x))(*(x.detach() * 2 for x in tensors))(*tensors)


@pytest.mark.parametrize(
    "function",
    [
        negated_views,
        partial(checkpoint.checkpoint, ours, use_reentrant=False),
        checkpointed_selectively,
        with_saved_copies,
        traced_on_other_values,
        func.functionalize(ours),
    ],
)
def test_a_wrapped_call_has_the_same_gradients(function, inputs):
    assert_close(with_gradients(function, *inputs), with_gradients(exact, *inputs))


def test_a_traced_backward_pass():
    inputs = draw(150, 250)
    graph = make_fx(lambda *x: with_gradients(ours, *x))(*(x * 2 for x in inputs))
    assert_close(graph(*inputs), with_gradients(exact, *inputs))


@pytest.mark.filterwarnings("ignore:Attempted to insert")
def test_linearize_can_be_used_twice(inputs):
    x, samples, width = inputs
    _, push = func.linearize(lambda x: ours(x, samples, width), x)
    for tangent in torch.randn(2, *x.shape, dtype=x.dtype):
        assert_close(push(tangent), func.jvp(lambda x: exact(x, *inputs[1:]), (x,), (tangent,))[1])


def test_a_subclass_with_no_memory_of_its_own(inputs):
    inputs, others = ([x * factor for x in inputs] for factor in (1, 1.5))
    found = with_gradients(ours, *map(TwoTensor, inputs, others, strict=True))
    assert_close([x.a for x in found], list(with_gradients(exact, *inputs)))
    assert_close([x.b for x in found], list(with_gradients(exact, *others)))


def test_fake_and_meta_tensors_give_shapes(inputs):
    shapes = [x.shape for x in with_gradients(exact, *inputs)]
    assert [x.shape for x in with_gradients(ours, *(x.to("meta") for x in inputs))] == shapes
    with FakeTensorMode() as mode:
        assert [x.shape for x in with_gradients(ours, *map(mode.from_tensor, inputs))] == shapes


def test_symbolic_zeros_as_tangents_and_gradients(inputs):
    def zeros_like(x):
        return torch._efficientzerotensor(x.shape, dtype=x.dtype)

    tangents = [torch.randn_like(inputs[0]), *map(zeros_like, inputs[1:])]
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(
            ours(*map(forward_ad.make_dual, inputs, tangents, strict=True))
        ).tangent
    assert_close(found, func.jvp(exact, inputs, tuple(x.clone() for x in tangents))[1])
    result = ours(*(tensors := leaves(inputs)))
    assert not any(x.any() for x in torch.autograd.grad(result, tensors, zeros_like(result)))


@pytest.mark.parametrize(
    "derivative",
    [
        functional.jacobian,
        partial(functional.jacobian, strategy="forward-mode"),
        lambda f, x, **options: functional.hessian(lambda x: f(x).sum(), x, **options),
    ],
)
def test_vectorised_autograd(derivative, inputs):
    x, samples, width = inputs
    found, expected = (
        derivative(lambda h, f=f: f(x * h, samples + h, h)[:3], width, vectorize=True)
        for f in (ours, exact)
    )
    assert_close(found, expected)


def test_batched_gradients_do_not_make_auto_give_triton_up(monkeypatch):
    pytest.importorskip("triton")
    automatic = backends.TritonOrTorchBackend()
    monkeypatch.setattr(backends, "choose", lambda *_: automatic)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs, gradients = leaves(draw(3, 4)), torch.randn(2, 3, dtype=torch.float64)
    found, expected = (
        torch.autograd.grad(result, inputs, gradients, is_grads_batched=True)
        for result in (
            ours(*(x.to(device) for x in inputs), backend="triton").cpu(),
            exact(*inputs),
        )
    )
    assert_close(found, expected)
    assert not automatic.failed


def test_samples_made_in_inference_mode(inputs):
    with torch.inference_mode():
        fixed = [x.clone() for x in inputs[1:]]
    assert_close(
        with_gradients(lambda x: ours(x, *fixed), inputs[0]),
        with_gradients(lambda x: exact(x, *inputs[1:]), inputs[0]),
    )


@pytest.mark.parametrize("mapped", range(3))
def test_gradients_mapped_over_nothing(mapped, inputs):
    tensors = [x.expand(0, *x.shape) if k == mapped else x for k, x in enumerate(inputs)]
    dims = tuple(0 if k == mapped else None for k in range(3))
    found = func.vmap(func.grad(lambda *x: ours(*x).sum(), (0, 1, 2)), dims)(*tensors)
    assert [x.shape for x in found] == [(0, *x.shape) for x in inputs]


@pytest.mark.parametrize("registry", [distributions.biject_to, distributions.transform_to])
def test_every_mix_of_bounds_has_a_transform_onto_its_support(registry):
    low, high = [-math.inf, -math.inf, -1.0, -1.0, 0.0], [math.inf, 2.0, math.inf, 2.0, 1.0]
    samples, free = torch.rand(30, 5).double(), torch.randn(50, 5).double() * 3
    joint = tp.Parzen(samples, 0.2, bounds=(low, high), validate_args=True)
    for parzen, x in [(joint, free), *((joint.marginal(k), free[:, k]) for k in range(5))]:
        transform = registry(parzen.support)
        assert parzen.log_prob(transform(x)).isfinite().all()
        assert_close(transform.inv(transform(x)), x)
        assert transform.log_abs_det_jacobian(x, transform(x)).shape == (50,)
    at_bound = joint.marginal(1).support.check(torch.tensor([-9.0, 2.0, 2.1, math.nan]))
    assert at_bound.tolist() == [True, True, False, False]
    assert distributions.constraints.is_dependent(tp.Parzen.support)


def test_an_estimate_below_a_bound_keeps_its_mass_when_made_unconstrained():
    parzen = tp.Parzen(-torch.rand(30).double(), 0.2, bounds=(-math.inf, 0))
    free = distributions.TransformedDistribution(
        parzen, distributions.biject_to(parzen.support).inv
    )
    grid = torch.linspace(-20, 3, 2000, dtype=torch.float64)
    assert torch.trapezoid(free.log_prob(grid).exp(), grid).item() == pytest.approx(1)
