"""A conditional that is never written out agrees with one that is, by the book."""

import math

import pytest
import torch
from torch import func
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle
from tests.test_process import linux_only, run
from torchparzen._distribution import conditional


def uniform(*shape):
    return torch.rand(*shape, dtype=torch.float64)


@pytest.fixture
def never_written_out(monkeypatch):
    monkeypatch.delattr(conditional.Conditional, "written_out")


def by_the_book(values, samples, weights, tril, factors):
    """The mean and the covariance of the last two features given the first."""
    window = tril @ tril.mT
    logs = oracle.log_kernels(
        values[:, None], samples[:, :1], scale=window[0, :1].sqrt(), per_sample=factors
    )
    shares = weights * logs.exp()
    shares = shares / shares.sum(1, keepdim=True)
    slope = window[1:, 0] / window[0, 0]
    centres = samples[:, 1:] + (values[:, None] - samples[:, 0])[..., None] * slope
    mean = (shares[..., None] * centres).sum(1)
    offsets = centres - mean[:, None]
    within = (shares @ factors**2)[:, None, None] * (window[1:, 1:] - slope.outer(window[0, 1:]))
    return mean, (shares[..., None] * offsets).mT @ offsets + within


@pytest.mark.parametrize("matrix", [False, True])
@pytest.mark.parametrize("least", [0, 1e-40, 0.5])
def test_moments_and_their_gradients(matrix, least, never_written_out):
    weights = torch.cat([uniform(6), torch.tensor([least], dtype=torch.float64)])
    inputs = [uniform(4), uniform(7, 3), weights, 0.3 + uniform(3, 3), 0.5 + uniform(7)]
    values, samples, weights, raw, factors = (x.requires_grad_() for x in inputs)
    tril = raw.tril() if matrix else raw.diagonal().diag()
    size = {"scale_tril": tril} if matrix else {"scale": raw.diagonal()}
    given = tp.Parzen(samples, tp.Bandwidth(**size, per_sample=factors), weights=weights).condition(
        0, values
    )
    mean, covariance = by_the_book(values, samples, weights, tril, factors)
    found = (given.mean, given.variance, given.covariance_matrix)
    expected = (mean, covariance.diagonal(dim1=1, dim2=2), covariance)
    assert_close(found, expected)
    upstream = [torch.randn_like(x) for x in expected]
    assert_close(*(torch.autograd.grad(y, inputs, upstream, True) for y in (found, expected)))


@pytest.mark.parametrize("kernel", ["gaussian", "hypercube"])
@pytest.mark.parametrize("periodic", [False, True])
def test_bounds_on_both_features(kernel, periodic, never_written_out):
    values, samples, scale = inputs = [uniform(5), uniform(30, 2), 0.4 + 0.2 * uniform(2)]
    for x in inputs:
        x.requires_grad_()
    options = {"kernel": kernel, "bounds": (0, 1), "periodic": periodic}
    given = tp.Parzen(samples, scale, **options).condition(0, values)
    logs = oracle.folded_log_density(
        values[:, None], samples[:, None, :1], [0], [1], [periodic], kernel=kernel, scale=scale[:1]
    )
    dense, y = tp.Parzen(samples[:, 1:], scale[1:], log_weights=logs.T, **options), uniform(3, 5, 1)
    found, expected = (
        torch.stack([p.mean, p.variance, p.log_prob(y).T[:, :1]]) for p in (given, dense)
    )
    assert_close(found, expected)
    upstream = torch.randn_like(found)
    assert_close(
        *(
            torch.autograd.grad(z, inputs, upstream, materialize_grads=True)
            for z in (found, expected)
        )
    )


def test_a_variance_that_second_moments_would_lose():
    samples = torch.tensor([[0, 0], [0, 1], [0, 2], [50, 1e9], [50, 1e9 + 2]], dtype=torch.float64)
    given = tp.Parzen(samples, 1.0).condition(0, [0, 50])
    assert given.variance[:, 0].tolist() == pytest.approx([1 + 2 / 3, 2], rel=1e-12)
    assert_close(given.covariance_matrix[..., 0], given.variance)


def test_a_density_far_from_the_samples_in_single_precision(never_written_out):
    given = tp.Parzen(torch.tensor([[0.0, 0], [1, 5]]), 1.0).condition(0, 3000.0)
    assert_close(given.log_prob([6.0]), torch.tensor(-0.5 - math.log(2 * math.pi) / 2))


def test_a_value_on_a_bound_that_single_precision_rounds_outward():
    given = tp.Parzen(0.1 * torch.rand(9, 2), 0.05, bounds=(0, 0.1)).condition(0, 0.1)
    assert 0 < given.mean < 0.1 and given.log_prob([0.1]).isfinite()


@pytest.mark.parametrize("bounded", [False, True])
def test_a_few_values_at_a_time(bounded, monkeypatch):
    monkeypatch.setattr(conditional, "PART", 50)
    bandwidth = tp.Bandwidth(scale_tril=[[0.2, 0], [0.1, 0.1]])
    bounds = ([-math.inf, 0], [math.inf, 1]) if bounded else None
    given = tp.Parzen(uniform(2, 6, 2), bandwidth, bounds=bounds).condition(0, uniform(5, 1))
    draws = given.expand((3, 5, 2)).sample((20_000,))[:, 1]
    assert_close((draws.mean(0), draws.var(0)), (given.mean, given.variance), atol=0.01, rtol=0)
    assert given._mixture.written_out is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_graph_follows_the_mode_of_conditioning_not_of_first_use(mode):
    values = uniform(3).requires_grad_()
    joint = tp.Parzen(uniform(9, 2), 0.3)
    early, late = joint.condition(0, values), joint.condition(0, values)
    with mode():
        early.cdf([0.5])
        detached = joint.condition(0, values)
    assert_close(*(torch.autograd.grad(p.cdf([0.5]).sum(), values) for p in (early, late)))
    assert not detached.cdf([0.5]).requires_grad and not detached.mean.requires_grad
    assert detached.has_rsample and not early.has_rsample


def test_later_changes_to_the_values_do_not_reach_it():
    values, joint = uniform(3), tp.Parzen(uniform(9, 2), 0.3)
    given, expected = joint.condition(0, values), joint.condition(0, values).mean
    values += 1
    assert_close(given.mean, expected)


def test_under_transforms_and_compiled():
    samples, values = uniform(9, 2), uniform(4)

    def summary(values):
        given = tp.Parzen(samples, 0.3).condition(0, values)
        return given.mean + given.variance + given.log_prob(samples[0, 1:])[..., None]

    assert_close(func.vmap(summary)(values), summary(values))
    assert func.vmap(summary)(torch.tensor([math.nan, 0.5]).double()).isnan().tolist() == [
        [True],
        [False],
    ]
    assert_close(func.vmap(func.jacrev(summary))(values), func.jacrev(summary)(values).sum(-1))
    torch.compiler.reset()
    assert_close(
        torch.compile(summary, fullgraph=True, backend="aot_eager")(values), summary(values)
    )


@linux_only
def test_memory_is_linear():
    script = """
        import resource

        def use(n):
            joint, values = tp.Parzen(torch.randn(n, 2), 0.3), torch.randn(n)
            given, draws = joint.condition(0, values), joint.condition(0, values[::10]).sample()
            return given.mean, given.variance, given.log_prob(torch.randn(n, 1)), draws

        use(3000)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        use(20_000)  # the weights alone would take 1.6 GB
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(run(script)) < 100_000
