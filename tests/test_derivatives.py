"""Higher derivatives and torch's transforms, against the oracle."""

import math

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import torchparzen as tp
from tests import conformance, oracle
from torchparzen._engine import rowwise


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(rowwise, "tile_elements", lambda device: 40)


def problem(kernel="gaussian", form="per_sample", **sizes):
    case = conformance.Case(kernel, form, torch.float64, m=3, n=5, weighted=True, **sizes)
    tensors = {name: x.double() for name, x in case.tensors().items()}
    backend = "torch" if kernel in conformance.MORE_POLYNOMIALS else "numba"

    def named(values):
        given = dict(zip(tensors, values, strict=True))
        return given | ({"scale_tril": given["scale_tril"].tril()} if form == "full" else {})

    def ours(*values):
        return conformance.evaluate(named(values), kernel, backend=backend).nan_to_num(
            math.nan, neginf=0
        )

    def exact(*values):
        return conformance.reference(named(values), kernel).nan_to_num(math.nan, neginf=0)

    return ours, exact, tuple(tensors.values())


@pytest.mark.parametrize(
    ("kernel", "form", "scoring"),
    [(kernel, "per_sample", "queries") for kernel in oracle.KERNELS]
    + [("gaussian", "full", "loo")],
)
def test_gradcheck_and_gradgradcheck(kernel, form, scoring):
    ours, _, inputs = problem(kernel, form, scoring=scoring)
    inputs = [x.requires_grad_() for x in inputs]
    assert gradcheck(ours, inputs, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(ours, inputs, fast_mode=True, check_fwd_over_rev=True)


EVERY = (0, 1, 2, 3, 4)
TRANSFORMS = {
    "grad": lambda f: func.grad(lambda *a: f(*a).sum(), EVERY),
    "jacrev": lambda f: func.jacrev(f, EVERY),
    "jacfwd": lambda f: func.jacfwd(f, EVERY),
    "jvp": lambda f: lambda *a: func.jvp(f, a, tuple(x.cos() for x in a)),
    "hessian": lambda f: func.hessian(f, EVERY),
    "jacrev of jacrev": lambda f: func.jacrev(func.jacrev(f, 1), (0, 2)),
    "jacrev of jacfwd": lambda f: func.jacrev(func.jacfwd(f, 1), (0, 2)),
    "jacfwd of jacfwd": lambda f: func.jacfwd(func.jacfwd(f, 1), (0, 2)),
    "third order": lambda f: func.jacrev(func.hessian(f, 2), 2),
    "vmap": lambda f: lambda *a: func.vmap(f)(*(torch.stack([x, 1.1 * x]) for x in a)),
    "vmap of grad": lambda f: (
        lambda s, x, *a: func.vmap(func.grad(lambda q: f(s, q[None], *a).sum()))(x)
    ),
    "grad of vmap": lambda f: func.grad(
        lambda s, x, *a: func.vmap(lambda q: f(s, q[None], *a))(x).sum(), EVERY
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_match_the_oracle(transform):
    ours, exact, inputs = problem()
    assert_close(transform(ours)(*inputs), transform(exact)(*inputs))


def test_dual_numbers_through_a_zero_density():
    with forward_ad.dual_level():
        scale = forward_ad.make_dual(torch.tensor(1.0), torch.tensor(1.0))
        result = tp.log_density(torch.tensor([0.0, 9.0]), [0.0], scale, kernel="biweight")
        assert forward_ad.unpack_dual(result).tangent.tolist() == [-1, 0]


def test_rules_are_differentiated_too():
    samples, weights = (
        torch.randn(7, 2).double().requires_grad_(),
        torch.rand(7).double().requires_grad_(),
    )
    for structure in ("scalar", "diagonal", "full"):

        def score(samples, weights, structure=structure):
            bandwidth = tp.select_bandwidth(samples, structure=structure, weights=weights)
            return tp.loo_log_density(samples, bandwidth, weights=weights)

        assert gradcheck(score, (samples, weights))


@pytest.mark.parametrize(
    "groups", [None, torch.arange(5), torch.arange(5) % 3], ids=["queries", "loo", "groups"]
)
@pytest.mark.parametrize("least", [0, 1e-40, 0.5])
@pytest.mark.parametrize("name", ["jacrev", "jacfwd", "hessian", "jacrev of jacrev"])
def test_derivatives_by_weights_however_small(groups, least, name):
    samples, scale = torch.randn(5, 1).double(), torch.tensor(1.0).double()
    weights = torch.tensor([3, least, 1, least, 2], dtype=torch.float64)

    def ours(samples, weights):
        if groups is None:
            return tp.log_density(samples, samples, 1, weights=weights)
        return tp.loo_log_density(
            samples, 1, weights=weights, groups=None if groups[-1] == 4 else groups
        )

    def exact(samples, weights):
        shares = weights if groups is None else weights * (groups[:, None] != groups)
        terms = oracle.log_kernels(samples, samples, scale=scale).exp()
        return ((terms * shares).sum(-1) / shares.sum(-1)).log()

    def differentiate(function):
        for step in reversed(name.split(" of ")):
            function = getattr(func, step)(function, (0, 1))
        return function(samples, weights)

    found, expected = differentiate(ours), differentiate(exact)
    assert_close(found, expected)


def test_a_faint_weight_may_have_a_huge_gradient():
    weights = torch.tensor([1e20, 1e-20], requires_grad=True)
    (slope,) = torch.autograd.grad(tp.log_density(20, [0, 20], 1, weights=weights), weights)
    assert slope[1].item() == pytest.approx(1e20, rel=1e-4)


def test_vmap_over_queries_with_bounds():
    x, samples = torch.rand(5, 1), torch.rand(50, 1)
    mapped = func.vmap(lambda query: tp.log_density(query, samples, bounds=(0, 1)))(x)
    assert_close(mapped, tp.log_density(x, samples, bounds=(0, 1)))


def test_unreadable_bad_input_gives_nan():
    good = {
        "samples": torch.rand(5, 4),
        "bandwidth": torch.full((4,), 3.0),
        "weights": torch.ones(5),
    }
    for kernel in ("gaussian", "hypercube"):
        for name, value in [
            ("samples", math.inf),
            ("samples", math.nan),
            ("bandwidth", -1),
            ("weights", -1),
        ]:
            both = torch.stack([good[name]] * 2)
            both[1, 0] = value

            def score(argument, kernel=kernel, name=name):
                return tp.log_density(torch.zeros(4), **good | {name: argument}, kernel=kernel)

            assert func.vmap(score)(both).isnan().tolist() == [False, True]


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.parametrize(("form", "scoring"), [("per_sample", "queries"), ("full", "loo")])
def test_compile(form, scoring):
    ours, exact, inputs = problem(form=form, scoring=scoring)
    inputs = [x.requires_grad_() for x in inputs]
    found, expected = compiled(ours)(*inputs), exact(*inputs)
    assert_close(found, expected)
    assert_close(
        torch.autograd.grad(found.sum(), inputs), torch.autograd.grad(expected.sum(), inputs)
    )


@pytest.mark.parametrize("name", ["grad", "jvp"])
def test_compile_around_a_transform(name):
    ours, exact, inputs = problem()
    assert_close(compiled(TRANSFORMS[name](ours))(*inputs), TRANSFORMS[name](exact)(*inputs))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: tp.log_density(x, s),
        lambda x, s: tp.density(x, s, [0.5, 1, 1, 1], kernel="epanechnikov"),
        lambda x, s: tp.log_density(x[:, :2], s[:, :2], 0.2, bounds=(0, 1), periodic=[True, False]),
        lambda x, s: tp.entropy(s) + tp.mutual_information(s[:, 0], s[:, 1:]),
        lambda x, s: tp.knn_log_density(x, s, 2),
        lambda x, s: tp.Parzen(s, 0.5).log_prob(x),
    ],
)
def test_compile_with_changing_sizes(function):
    fast = compiled(function)
    for m, n in [(3, 9), (5, 12), (7, 20)]:
        x, samples = torch.rand(m, 4), torch.rand(n, 4)
        assert_close(fast(x, samples), function(x, samples))


def test_a_module_under_inductor():
    layer, x = tp.nn.ParzenDensity(torch.randn(300, 4), learn_samples=True), torch.randn(200, 4)
    found, expected = compiled(layer, "inductor")(x), layer(x)
    assert_close(found, expected)
    assert_close(
        *(torch.autograd.grad(y.mean(), list(layer.parameters())) for y in (found, expected))
    )


@pytest.mark.parametrize("size", [20, 300])
def test_autocast_changes_nothing(size):
    samples = torch.randn(size, 4)
    layer = tp.nn.ParzenDensity(samples, structure="full")
    with torch.autocast("cpu", torch.bfloat16):
        inside = layer(samples.bfloat16()), tp.loo_log_density(samples), layer.bandwidth.covariance
    outside = (
        layer(samples.bfloat16().float()),
        tp.loo_log_density(samples),
        layer.bandwidth.covariance,
    )
    assert_close(inside, outside, rtol=0, atol=0)
