"""Every method of `Parzen` agrees with its density."""

import math

import pandas as pd
import pytest
import torch
from scipy import stats
from torch import distributions
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle

INF = math.inf
DOMAINS = {
    "open": {},
    "half": {"bounds": (0, INF)},
    "interval": {"bounds": (0, 1)},
    "circle": {"bounds": (0, 1), "periodic": True},
}


def uniform(*shape):
    return torch.rand(*shape, dtype=torch.float64)


def midpoints(low, high, count):
    return low + (high - low) * (torch.arange(count, dtype=torch.float64) + 0.5) / count


def line(kernel, domain, width):
    bandwidth = tp.Bandwidth(scale=width, per_sample=0.5 + uniform(5))
    return tp.Parzen(
        uniform(5) ** 2,
        bandwidth,
        kernel=kernel,
        weights=uniform(5),
        backend="torch",
        **DOMAINS[domain],
    )


@pytest.mark.parametrize("kernel", oracle.KERNELS)
@pytest.mark.parametrize(
    ("domain", "width"), [*((name, 0.2) for name in DOMAINS), ("interval", 1.0), ("circle", 1.0)]
)
def test_one_dimension_is_consistent(kernel, domain, width):
    parzen = line(kernel, domain, width)
    far = 40 if kernel == "student" else 7
    low, high = DOMAINS[domain].get("bounds", (1 - far, far))
    x = midpoints(low, min(high, far), 40_000 if high > 1 else 5000)
    mass = parzen.log_prob(x).exp() * (x[1] - x[0])
    mean = mass @ x
    close = {"atol": 2e-3 if kernel in oracle.FLAT else 2e-5, "rtol": 0}
    assert_close(mass.sum().item(), 1.0, **close)
    assert_close((parzen.mean, parzen.variance), (mean, mass @ (x - mean) ** 2), **close)
    assert_close(parzen.cdf(x[::50] + (x[1] - x[0]) / 2), mass.cumsum(0)[::50], **close)
    levels = midpoints(0, 1, 9)
    assert_close(parzen.cdf(parzen.icdf(levels)), levels, atol=1e-12, rtol=0)
    assert (
        stats.kstest(parzen.sample((3000,)).numpy(), lambda v: parzen.cdf(v).numpy()).pvalue > 1e-4
    )


@pytest.mark.parametrize("kernel", ["gaussian", "exponential", "hypercube", "epanechnikov"])
@pytest.mark.parametrize("matrix", [False, True])
@pytest.mark.parametrize(
    ("high", "periodic"), [([1, 1], [False, True]), ([INF, 1], [False, False])]
)
def test_bounded_densities_match_the_oracle(kernel, matrix, high, periodic):
    x, samples = uniform(9, 2).requires_grad_(), uniform(7, 2).requires_grad_()
    tril = torch.tensor([[0.4, 0], [0.1, 0.3]], dtype=torch.float64)
    name, size = ("scale_tril", tril) if matrix else ("scale", tril.diagonal())
    size = (size / (2 if kernel == "exponential" else 1)).requires_grad_()
    options = {"kernel": kernel, "bounds": (0, high), "periodic": periodic}
    exact = {"low": [0, 0], "high": high, "periodic": periodic, "kernel": kernel, name: size}
    bandwidth = tp.Bandwidth(**{name: size})
    found = torch.cat(
        [
            tp.log_density(x, samples, bandwidth, **options),
            tp.loo_log_density(samples, bandwidth, **options),
        ]
    )
    expected = torch.cat(
        [
            oracle.folded_log_density(x, samples, **exact),
            oracle.folded_log_density(samples, samples, **exact, groups=torch.arange(7)),
        ]
    )
    assert_close(found, expected, atol=1e-10, rtol=1e-10)
    assert_close(
        *(torch.autograd.grad(y, (x, samples, size), torch.ones(16)) for y in (found, expected))
    )


@pytest.mark.parametrize(
    ("low", "high"), [(1000.1, 1001.1), (1023, 1024), (1e5, 1e5 + 2 * math.pi)]
)
@pytest.mark.parametrize("periodic", [False, True])
def test_bounds_far_from_the_origin(low, high, periodic):
    x, samples = (
        (low + (high - low) * (0.002 + 0.996 * uniform(400, 1))).float() for _ in range(2)
    )
    scale = torch.tensor((high - low) / 100)
    found = tp.log_density(
        x, samples, scale, bounds=(low, high), periodic=periodic, backend="torch"
    )
    expected = oracle.folded_log_density(
        x.double(), samples.double(), [low], [high], [periodic], 1, scale=scale.double()
    )
    assert_close(found.double(), expected, atol=1e-4, rtol=0)


def test_periodic_values_wrap_and_the_rule_ignores_the_cut():
    angles, options = (
        20 * torch.randn(50, dtype=torch.float64),
        {"bounds": (0, 360), "periodic": True},
    )
    across, away = tp.Parzen(angles, **options), tp.Parzen(angles + 180, **options)
    assert_close(across.log_prob([-5, 355, 715]), away.log_prob([175] * 3))
    assert_close(across.box_prob(-10, 10), away.box_prob(170, 190))


def test_a_gaussian_far_wider_than_its_bounds_is_uniform():
    assert tp.density([[0.1, 0.9]], [[0.5, 0.2]], 1e6, bounds=(0, 1)).item() == pytest.approx(1)


@pytest.mark.parametrize("kernel", oracle.KERNELS)
@pytest.mark.parametrize("d", [2, 5])
def test_draws_have_the_kernel_s_radius_and_the_estimate_s_moments(kernel, d):
    if kernel != "hypercube":
        radius = midpoints(0, 1 if kernel in oracle.PROFILES else 40, 20_000)
        ray = torch.nn.functional.pad(radius[:, None], (0, d - 1))
        cumulative = (
            oracle.log_density(ray, ray[:1] * 0, kernel, scale=torch.tensor(1.0)).exp()
            * radius ** (d - 1)
        ).cumsum(0)
        drawn = (
            tp.Parzen(torch.zeros(1, d).double(), 1, kernel=kernel).sample((30_000,)).norm(dim=1)
        )
        assert (
            stats.kstest(
                (cumulative / cumulative[-1])[torch.searchsorted(radius, drawn).clamp_max(19_999)],
                "uniform",
            ).pvalue
            > 1e-4
        )
    bandwidth = tp.Bandwidth(
        scale_tril=(uniform(2, d, d) + torch.eye(d)).tril(), per_sample=0.5 + uniform(4)
    )
    parzen = tp.Parzen(uniform(2, 4, d), bandwidth, kernel=kernel, weights=uniform(2, 4))
    draws, size = parzen.sample((100_000,)), parzen.variance.max().item()
    assert_close(draws.mean(0), parzen.mean, atol=0.02 * size**0.5, rtol=0)
    assert_close(draws[:, 1].T.cov(), parzen.covariance_matrix[1], atol=0.03 * size, rtol=0)


def test_draws_are_reproducible_and_reach_every_row():
    parzen = tp.Parzen(uniform(9, 2))
    state = torch.get_rng_state()
    first, second = (
        parzen.sample((5,), generator=torch.Generator().manual_seed(1)) for _ in range(2)
    )
    assert torch.equal(first, second) and torch.equal(state, torch.get_rng_state())
    last = torch.zeros(2**24 + 5).index_fill(0, torch.tensor(2**24 + 4), 1)
    assert (tp.Parzen(last, 1e-3, weights=last).sample((9,)) > 0.9).all()


def test_rsample_is_right_or_refused():
    scale = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    parzen = tp.Parzen([0.1, 0.4], scale, bounds=(0, INF))
    slopes = [
        torch.autograd.grad(y, scale)[0] for y in (parzen.rsample((200_000,)).mean(), parzen.mean)
    ]
    assert_close(*slopes, rtol=0.02, atol=0)
    for options in ({"weights": uniform(2).requires_grad_()}, DOMAINS["circle"]):
        refusing = tp.Parzen([0.1, 0.4], scale, **options)
        assert not refusing.has_rsample
        with pytest.raises(NotImplementedError, match="gradient"):
            refusing.rsample()


def test_tails_keep_their_relative_accuracy():
    parzen = tp.Parzen([0.0], 1)
    assert parzen.cdf(-30).item() == pytest.approx(stats.norm.cdf(-30), rel=1e-10, abs=0)
    assert parzen.box_prob(30, INF).item() == pytest.approx(stats.norm.sf(30), rel=1e-10, abs=0)
    levels = [0, 1e-200, 1e-9, 1 - 2**-40, 1, 2]
    assert_close(parzen.icdf(levels).numpy(), stats.norm.ppf(levels), equal_nan=True)
    assert_close(parzen.cdf([-INF, INF, math.nan]).tolist(), [0.0, 1.0, math.nan], equal_nan=True)
    compact = tp.Parzen([0.0], 1, kernel="epanechnikov")
    assert compact.cdf(2**-30 - 1).item() == pytest.approx(0.75 * 2**-60, rel=1e-8, abs=0)
    assert compact.icdf([0, 1]).tolist() == [-1, 1]


@pytest.mark.parametrize("domain", DOMAINS)
@pytest.mark.parametrize("method", ["cdf", "icdf"])
def test_cdf_and_icdf_are_differentiable(domain, method):
    def function(value, samples, scale, weights):
        return getattr(tp.Parzen(samples, scale, weights=weights, **DOMAINS[domain]), method)(value)

    inputs = [(0.1 + 0.5 * uniform(size)).requires_grad_() for size in (3, 4, 1, 4)]
    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("kernel", "form", "options"),
    [
        ("gaussian", "scale_tril", {}),
        ("gaussian", "scale", {"bounds": (0, 1), "periodic": [True, False, False]}),
        ("hypercube", "scale", {"bounds": (0, 1)}),
    ],
)
def test_a_joint_is_its_marginal_times_its_conditional(kernel, form, options):
    size = 1.5 + uniform(3) if form == "scale" else (uniform(3, 3) + torch.eye(3)).tril()
    bandwidth = tp.Bandwidth(**{form: size}, per_sample=1 + uniform(2, 6))
    joint, x = (
        tp.Parzen(uniform(2, 6, 3), bandwidth, kernel=kernel, weights=uniform(6), **options),
        uniform(4, 2, 3),
    )
    for given, rest in [([2, 0], [1]), (1, [0, 2])]:
        conditional = joint.condition(given, x[..., given])
        assert conditional.batch_shape == (4, 2)
        assert_close(
            joint.marginal(given).log_prob(x[..., given]) + conditional.log_prob(x[..., rest]),
            joint.log_prob(x),
        )


def test_the_conditional_mean_is_kernel_regression():
    samples, at = uniform(30, 2), uniform(5)
    shares = (-0.5 * ((at[:, None] - samples[:, 0]) / 0.1) ** 2).softmax(1)
    assert_close(tp.Parzen(samples, 0.1).condition(0, at).mean[:, 0], shares @ samples[:, 1])


@pytest.mark.parametrize("kernel", ["gaussian", "hypercube"])
@pytest.mark.parametrize("domain", DOMAINS)
def test_boxes_and_covariances_match_draws(kernel, domain):
    parzen = tp.Parzen(uniform(2, 5, 2), [0.3, 0.9], kernel=kernel, **DOMAINS[domain])
    draws, low, high = (
        parzen.sample((200_000,)),
        torch.tensor([0.2, -INF]),
        torch.tensor([0.7, 0.5]),
    )
    assert_close(
        parzen.box_prob(low, high),
        ((draws >= low) & (draws <= high)).all(-1).double().mean(0),
        atol=0.005,
        rtol=0,
    )
    assert_close(parzen.covariance_matrix[0], draws[:, 0].T.cov(), atol=0.002, rtol=0.02)
    assert_close(parzen.box_prob(-INF, INF), torch.ones(2).double())


def test_what_has_no_exact_answer_is_refused():
    radial, tilted = (
        tp.Parzen(uniform(5, 2), kernel="tricube"),
        tp.Parzen(uniform(5, 2), tp.Bandwidth(scale_tril=[[1, 0], [1, 1]])),
    )
    for call in (
        lambda: radial.marginal(0),
        lambda: radial.condition(0, 0.5),
        lambda: tp.Parzen(tilted.samples, tilted.bandwidth, kernel="hypercube").box_prob(0, 1),
    ):
        with pytest.raises(NotImplementedError, match="no closed form"):
            call()
    with pytest.raises(NotImplementedError, match="one feature"):
        tilted.cdf([0, 0])
    with pytest.raises(ValueError, match="zero density"):
        tp.Parzen(uniform(5, 2), 0.1, kernel="hypercube").condition(0, 9.0)


@pytest.mark.parametrize(
    ("samples", "event"), [((7,), ()), ((7, 1), (1,)), ((3, 7, 3), (3,)), ((1, 7, 2), (2,))]
)
def test_the_shapes_of_torch_distributions(samples, event):
    base = tp.Parzen(uniform(samples))
    parzen = base.expand((2, 3))
    draws = parzen.sample((4,))
    assert (draws.shape, parzen.mean.shape, parzen.variance.shape) == (
        (4, 2, 3, *event),
        *[(2, 3, *event)] * 2,
    )
    assert parzen.sample((0,)).shape == (0, 2, 3, *event)
    assert parzen.log_prob(draws[0, 0, 0]).shape == (2, 3)
    expected = oracle.log_density(draws.view(8, 3, 1, -1), base.samples, scale=base.bandwidth.scale)
    assert_close(parzen.log_prob(draws), expected.view(4, 2, 3))
    assert parzen.support.check(draws).all()


def test_inside_a_transformed_distribution():
    base = tp.Parzen(uniform(9))
    logs = distributions.TransformedDistribution(base, distributions.ExpTransform())
    y = logs.rsample((5,))
    assert_close(logs.log_prob(y), base.log_prob(y.log()) - y.log())
    assert_close(logs.icdf(logs.cdf(y)), y)


def test_validation_on_request():
    with pytest.raises(ValueError, match="support"):
        tp.Parzen([[0.5, 0.5]], 1, bounds=(0, 1), validate_args=True).log_prob([2, 0.5])


def test_forward_mode_is_right_or_refused():
    half, weights = torch.tensor(0.5).double(), uniform(2)
    slope = torch.func.jacfwd(tp.Parzen([0.0], 1).icdf)(half)
    assert slope.item() == pytest.approx(math.sqrt(2 * math.pi))
    assert torch.func.vmap(tp.Parzen([3.0], 1).icdf)(half[None]).item() == pytest.approx(3)
    with pytest.raises(NotImplementedError, match="gradient"):
        torch.func.jvp(lambda w: tp.Parzen([0, 1], 1, weights=w).rsample(), (weights,), (weights,))


def test_a_conditional_has_a_gradient_at_a_zero_weight():
    samples, weights = uniform(3, 2), torch.tensor([1.0, 0, 2]).double().requires_grad_()
    shares = weights * (-0.5 * (samples[:, 0] - 1) ** 2).exp()
    means = (
        tp.Parzen(samples, 1, weights=weights).condition(0, 1.0).mean,
        shares @ samples[:, 1] / shares.sum(),
    )
    assert_close(*(torch.autograd.grad(mean.sum(), weights) for mean in means))


def test_a_nan_stays_in_its_row_of_the_cdf():
    scale = torch.tensor(1.0, requires_grad=True)
    found = tp.Parzen(torch.zeros(1), scale).cdf([math.nan, 1])
    assert found[0].isnan()
    assert torch.autograd.grad(found[1], scale)[0].item() == pytest.approx(-stats.norm.pdf(1))


def test_the_ends_of_a_compact_support():
    bandwidth = tp.Bandwidth(per_sample=[1, 10, 1, 1])
    parzen = tp.Parzen([0, 1, 5, 100], bandwidth, weights=[1, 1, 1, 0], kernel="tophat")
    assert parzen.icdf([0, 1]).tolist() == [-9, 11]


def test_features_by_name():
    frame = pd.DataFrame(uniform(9, 3).numpy(), columns=list("abc"))
    parzen = tp.Parzen(frame)
    expected = parzen.marginal([1, 2]).log_prob(frame.to_numpy()[:, 1:])
    assert_close(parzen.marginal(["b", "c"]).log_prob(frame[["c", "b"]]), expected)
    with pytest.raises(ValueError, match="indices"):
        parzen.marginal([True, False])
