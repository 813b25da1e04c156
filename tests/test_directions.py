"""spherical=True and metric="haversine"."""

import math

import numpy as np
import pandas
import pytest
import torch
from matplotlib.figure import Figure
from scipy import special, stats
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import torchparzen as tp
from tests import conformance, oracle
from torchparzen._estimate.von_mises_fisher import log_mass
from torchparzen.sklearn import KernelDensity, KNeighborsDensity, ParzenClassifier

ON = {"spherical": True}
WIDE = {"dtype": torch.float64}


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), **WIDE)


def unit(rows):
    return rows / rows.norm(dim=-1, keepdim=True)


def cluster(n, spread, d=3, seed=0):
    return unit(torch.eye(d, **WIDE)[0] + spread * normal(n, d, seed=seed))


def length_of(*arguments, **keywords):
    fit = tp.learn_bandwidth(*arguments, **{"structure": "scalar"} | keywords, **ON)
    assert fit.converged
    return fit.bandwidth.scale[0].item(), " ".join(fit.notes)


@pytest.mark.parametrize("seed", range(12))
def test_random_mixtures_equal_scipy(seed):
    random = np.random.default_rng(seed)
    d, h = int(random.choice([2, 3, 5, 30, 80])), float(np.exp(random.uniform(-3, 1)))
    x, samples, weights = normal(4, d, seed=seed), normal(5, d, seed=99), random.uniform(size=5)
    factors = random.uniform(0.5, 2, 5) if seed % 2 else np.ones(5)
    each = [
        stats.vonmises_fisher(centre, (h * factor) ** -2).logpdf(unit(x).numpy())
        for centre, factor in zip(unit(samples).numpy(), factors, strict=True)
    ]
    expected = special.logsumexp(each, 0, weights[:, None] / weights.sum())
    window = tp.Bandwidth(scale=h, per_sample=factors) if seed % 2 else h
    found = tp.log_density(x, samples, window, weights=weights, **ON)
    assert_close(found.numpy(), expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("d", [2, 3, 51, 52, 4096])
@pytest.mark.parametrize("count", [30, 600])
def test_the_normaliser_and_two_derivatives_match_quadrature(d, count):
    def with_derivatives(function):
        logs = torch.linspace(-10, 6, count, **WIDE).requires_grad_()
        value = function(logs.exp())
        (first,) = torch.autograd.grad(value.sum(), logs, create_graph=True)
        return value, first, *torch.autograd.grad(first.sum(), logs)

    found = with_derivatives(lambda h: log_mass(h, d))
    expected = with_derivatives(lambda h: oracle._log_sphere_mass(h**-2, d))
    assert_close(found[0], expected[0], rtol=1e-14, atol=2e-11)
    assert_close(found[1:], expected[1:], rtol=1e-8, atol=1e-7)


@pytest.mark.parametrize("d", [2, 4096])
def test_the_normaliser_without_float64(d, monkeypatch):
    lengths = torch.logspace(-25, 25, 201).requires_grad_()
    expected = log_mass(lengths, d)
    monkeypatch.setattr("torchparzen._tensors.WITHOUT_FLOAT64", {"cpu"})
    found = log_mass(lengths, d)
    assert found.dtype == torch.float32
    assert_close(found.double(), expected, rtol=3e-7, atol=2e-5 + 5e-7 * d)
    slopes = [torch.autograd.grad(x.sum(), lengths)[0] * lengths for x in (found, expected)]
    assert_close(*slopes, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("size", [1e-42, 1e-25, 1e25, 1e38])
def test_a_rows_norm_makes_no_difference(size):
    rows = torch.tensor([[1.0, 2, 0], [0, -1, 2], [2, 2, 1]])
    expected = tp.log_density(rows, rows, 0.5, **ON)
    assert_close(tp.log_density(rows * size, rows * size, 0.5, **ON), expected, rtol=0, atol=5e-3)


def test_a_query_that_is_not_finite_spoils_only_its_row():
    x = torch.tensor([[1, 0], [math.nan, 1], [math.inf, 1]], **WIDE, requires_grad=True)
    samples = normal(5, 2).requires_grad_()
    found = tp.log_density(x, samples, 0.5, **ON)
    assert found.isnan().tolist() == [False, True, True]
    assert all(slope.isfinite().all() for slope in torch.autograd.grad(found[0], (x, samples)))


def test_derivatives_through_every_argument_and_the_rule():
    def scores(x, samples, length, factors):
        window = tp.Bandwidth(scale=length, per_sample=factors)
        return tp.log_density(x, samples, window, **ON) + tp.entropy(samples, **ON)

    given = (
        normal(2, 3),
        normal(3, 3, seed=1),
        *(torch.tensor(x, **WIDE) for x in (0.2, [0.5, 1, 2])),
    )
    given = [x.requires_grad_() for x in given]
    assert gradcheck(scores, given, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(scores, given, fast_mode=True)


def test_a_batch_of_lengths_vmap_and_compile_agree():
    x, samples, lengths = normal(4, 3), normal(6, 3, seed=1), torch.tensor([0.01, 0.5, 9], **WIDE)

    def scores(h):
        return tp.log_density(x, samples, h, **ON)

    expected = torch.stack([oracle.spherical_log_density(x, samples, h) for h in lengths])
    assert_close(scores(tp.Bandwidth(scale=lengths[:, None])), expected)
    assert_close(torch.vmap(scores)(lengths), expected)
    assert_close(torch.compile(scores, backend="eager", fullgraph=True)(lengths[1]), expected[1])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"kernel": "student"}, "von Mises-Fisher"),
        ({"bounds": (-9, 9)}, "Bounds and periodic"),
        ({"categorical": [0]}, "Categories"),
        ({"bandwidth": [0.1, 0.1, 0.2]}, "one length"),
        ({"bandwidth": tp.Bandwidth(scale_tril=np.eye(3))}, "matrix"),
        ({"bandwidth": "sheather-jones"}, "not for directions"),
        ({"samples": [1.0, 2.0]}, "at least two features"),
        ({"samples": [[1, 0, 0], [0, 0, 0]]}, "Row 1 of samples is zero"),
        ({"samples": [[1, 0, 0], [0, math.nan, 0]]}, "finite"),
        ({"samples": [[1, 2, 3], [0.3, 0.6, 0.9]]}, "no spread"),
        ({"x": [0, 0, 0]}, "Row 0 of x is zero"),
    ],
)
def test_what_has_no_meaning_raises(keywords, message):
    with pytest.raises(ValueError, match=message):
        tp.log_density(**{"x": normal(2, 3), "samples": normal(5, 3)} | keywords, **ON)


def test_other_names_refuse_what_has_no_meaning():
    rows, parzen = normal(9, 3), tp.Parzen(normal(9, 3), **ON)
    calls = {"marginal": [0], "condition": [0, 0.5], "cdf": [0], "icdf": [0], "box_prob": [0, 1]}
    for name, arguments in calls.items():
        with pytest.raises(NotImplementedError, match="directions"):
            getattr(parzen, name)(*arguments)
    for function in (tp.learn_bandwidth, tp.nn.ParzenDensity, tp.select_bandwidth):
        with pytest.raises(ValueError, match="one length"):
            function(rows, structure="full", **ON)
    with pytest.raises(ValueError, match="one direction"):
        tp.mutual_information(rows, rows, **ON)
    with pytest.raises(ValueError, match="von Mises-Fisher"):
        tp.nn.ParzenDensity(rows, **ON).kernel = "linear"


def test_the_rule_is_scotts_in_the_tangent_plane_and_sees_opposite_modes():
    def rule(rows):
        return tp.select_bandwidth(rows, **ON).scale[0].item()

    rows, signs = cluster(2000, 0.01), normal(2000, 1, seed=1).sign()
    assert rule(rows) == pytest.approx(0.01 * 2000 ** (-1 / 6), rel=0.03)
    assert rule(rows * signs) == pytest.approx(math.sqrt(2) * rule(rows), rel=0.01)
    assert rule(normal(2000, 3)) == pytest.approx(0.5**0.5 * 2000 ** (-1 / 6), rel=0.01)


def test_entropy_of_uniform_and_of_collapsed_directions():
    assert tp.entropy(normal(140, 3), 2.0, **ON) == pytest.approx(math.log(4 * math.pi), abs=0.01)
    collapsed = torch.ones(5, 3, requires_grad=True)
    (found := tp.entropy(collapsed, **ON)).backward()
    assert -40 < found < -25 and collapsed.grad.isfinite().all()


@pytest.mark.parametrize(("d", "h"), [(2, 0.7), (3, 1e-4), (3, 50.0), (10, 0.3), (200, 0.05)])
def test_draws_have_the_exact_distribution_and_moments(d, h):
    centre, count = unit(normal(1, d)), 4000
    parzen = tp.Parzen(centre, h, **ON)
    draws = parzen.sample((count,), generator=torch.Generator().manual_seed(0))
    assert parzen.support.check(draws).all()
    theirs = stats.vonmises_fisher(centre[0].numpy(), h**-2).rvs(count, random_state=0)
    chords = [np.linalg.norm(x - centre.numpy(), axis=1) for x in (draws.numpy(), theirs)]
    assert stats.ks_2samp(*chords).pvalue > 0.005
    assert ((draws.mean(0) - parzen.mean).abs() < 4.5 * parzen.stddev / count**0.5).all()
    assert_close(draws.var(0), parzen.variance, rtol=0.12, atol=0)


def test_moments_of_a_weighted_batch_match_quadrature():
    angles = torch.linspace(0, 2 * math.pi, 401, **WIDE)[:-1]
    grid = torch.stack([angles.cos(), angles.sin()], 1)
    window = tp.Bandwidth(scale=[[0.1], [2.0]], per_sample=[0.5, 1, 3])
    parzen = tp.Parzen(normal(3, 2), window, weights=[1, 2, 5], **ON)
    masses = parzen.log_prob(grid[:, None]).exp().T * 2 * math.pi / 400
    assert_close(parzen.mean, masses @ grid)
    expected = torch.stack([grid.T.cov(correction=0, aweights=x) for x in masses])
    assert_close(parzen.covariance_matrix, expected)
    assert_close(parzen.variance, expected.diagonal(dim1=1, dim2=2))
    assert parzen.sample((4,)).shape == (4, 2, 2)


@pytest.mark.parametrize(("d", "h"), [(2, 0.8), (3, 0.01), (20, 0.3)])
def test_rsample_has_the_derivatives_of_the_mean(d, h):
    def derivatives(mean_of):
        rows, length = normal(1, d).requires_grad_(), torch.tensor(h, **WIDE, requires_grad=True)
        mean = mean_of(tp.Parzen(rows, length, **ON))
        (first,) = torch.autograd.grad(mean @ unit(normal(d)), length, create_graph=True)
        (second,) = torch.autograd.grad(first, length, retain_graph=True)
        return first, second, torch.autograd.grad(mean[0], rows)[0].norm()

    generator = torch.Generator().manual_seed(0)
    found = derivatives(lambda x: x.rsample((6000,), generator=generator).mean(0))
    assert_close(found, derivatives(lambda x: x.mean), rtol=0.08, atol=0)


def test_the_fit_finds_the_best_length():
    rows, held_out = cluster(100, 0.2), cluster(50, 0.3, seed=1)
    groups, weights = torch.arange(100) % 4, torch.arange(100.0)
    scores = [
        ({}, lambda h: tp.loo_log_density(rows, h, **ON).mean()),
        ({"held_out": held_out}, lambda h: tp.log_density(held_out, rows, h, **ON).mean()),
        (
            {"groups": groups, "weights": weights},
            lambda h: (
                tp.loo_log_density(rows, h, groups=groups, weights=weights, **ON).float() @ weights
            ),
        ),
    ]
    for keywords, score in scores:
        h, _ = length_of(rows, **keywords)
        assert score(h) > max(score(h * 1.02), score(h / 1.02))


def test_copies_and_an_outlier_hardly_move_the_length():
    rows = cluster(100, 0.01)
    clean, _ = length_of(rows)
    for spoiled, keywords, note in [
        (torch.cat([rows, 3 * rows]), {}, "copies"),
        (torch.cat([rows, -rows[:1].expand(40, 3)]), {}, "outliers"),
        (torch.cat([rows, -rows[:1]]), {}, "outliers"),
        (rows, {"held_out": torch.cat([rows[:40], cluster(50, 0.01, seed=1)])}, "copies"),
    ]:
        h, notes = length_of(spoiled, **keywords)
        assert note in notes and h == pytest.approx(clean, rel=0.3)


def test_compass_points_and_uniform_directions():
    step = math.pi / 8
    bearings = (normal(120, 1) * 0.7 / step).round() * step
    h, notes = length_of(torch.cat([bearings.cos(), bearings.sin()], 1))
    assert "ties" in notes and step / 3 < h < 2 * step
    assert "uniform" in length_of(torch.cat([torch.eye(6), -torch.eye(6)]))[1]


def test_a_track_is_left_out_in_blocks():
    time = torch.arange(130, **WIDE) / 8
    track = torch.stack([time.sin(), (2.7 * time).sin(), torch.full_like(time, 5)], 1)
    track = torch.cat([track, track + 0.001 * normal(130, 3)], 1).view(-1, 3)
    h, notes = length_of(track)
    assert "series" in notes and h > 10 * length_of(track, robust=False)[0]


def test_one_launch_takes_a_small_problem():
    pytest.importorskip("triton")
    x, samples = normal(3, 3), normal(5, 3, seed=1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with conformance.launches() as names:
        found = tp.log_density(x.to(device), samples.to(device), 0.7, backend="triton", **ON)
    assert names == ["evaluate"]
    assert_close(found.cpu(), oracle.spherical_log_density(x, samples, torch.tensor(0.7, **WIDE)))


def test_factors_are_learned_where_they_gain():
    def mixed(seed):
        return torch.cat([cluster(60, 0.003, seed=seed), -cluster(60, 0.3, seed=seed + 1)])

    fits = [tp.learn_bandwidth(mixed(0), structure=x, **ON) for x in ("auto", "scalar")]
    rich, plain = (tp.log_density(mixed(2), mixed(0), fit, **ON).mean() for fit in fits)
    assert rich > plain + 1


@pytest.mark.parametrize("shared", [None, False])
def test_the_classifier_learns_and_ignores_norms(shared):
    labels = torch.arange(60) % 2
    rows = cluster(60, 0.3).where(labels[:, None] == 0, cluster(60, 0.3, seed=1).roll(1, 1))
    classifier = tp.nn.ParzenClassifier(rows, labels, shared=shared, **ON)
    assert classifier([[9.0, 1, 0], [0, 1e-3, 0]]).argmax(1).tolist() == [0, 1]
    assert tp.learn_bandwidth(rows, labels=labels, **ON).bandwidth.scale.unique().numel() == 1


def test_a_module_learns_its_samples_and_its_state_keeps_the_sphere():
    x, layer = cluster(20, 0.2), tp.nn.ParzenDensity(normal(5, 3), learn_samples=True, **ON)
    before = layer(x).mean()
    before.backward()
    torch.optim.SGD(layer.parameters(), lr=0.02, maximize=True).step()
    assert layer(x).mean() > before
    other = tp.nn.ParzenDensity(normal(2, 3))
    other.load_state_dict(layer.state_dict())
    assert_close(other(x), oracle.spherical_log_density(x, layer.samples, layer.bandwidth.scale))


def test_plots_show_angles():
    axes = Figure().subplots(1, 3)
    angles, heights = tp.plot.density(normal(9, 2), 0.3, ax=axes[0], **ON).lines[0].get_data()
    assert np.trapezoid(heights, angles) == pytest.approx(1, abs=2e-3)
    assert "latitude" in tp.plot.density(normal(2, 3), 0.3, ax=axes[1], **ON).get_ylabel()
    with pytest.raises(ValueError, match="2 or 3 features"):
        tp.plot.density(normal(9, 4), 0.3, ax=axes[2], **ON)


def test_haversine_across_the_date_line_and_at_a_pole():
    places = np.radians([[10, 179.5], [90, 30]])
    density = KernelDensity(bandwidth=0.01, metric="haversine").fit(places)
    across, beside, *poles = density.score_samples(
        np.radians([[10, -179.5], [10, 178.5], [90, 0], [90, -140]])
    )
    assert across == pytest.approx(beside)
    assert poles == pytest.approx([-math.log(4 * math.pi * 0.01**2)] * 2)
    draws = density.sample(200, random_state=0)
    assert density.score_samples(draws).min() > poles[0] - 12 and draws[:, 1].min() < -3.1
    eastward = KernelDensity(bandwidth=0.01, metric="haversine").fit([[0.1, 5.0]])
    assert eastward.sample(1, random_state=0)[0] == pytest.approx([0.1, 5], abs=0.05)


def test_haversine_in_the_other_estimators():
    places, query = np.radians([[0, 179], [0, 170], [0, -100]]), np.radians([[0, -179]])
    found = KNeighborsDensity(2, metric="haversine").fit(places).score_samples(query)
    assert np.exp(found) == pytest.approx(2 / 3 / (2 * np.pi * (1 - np.cos(np.radians(11)))))
    classifier = ParzenClassifier(0.1, metric="haversine").fit(places, list("aab"))
    assert classifier.predict(query).tolist() == ["a"]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([[48.9, 2.4]], "degrees"),
        ([[2.4, 0.6]], "swap"),
        (pandas.DataFrame({"lon": [0.1], "lat": [0.8]}), "swap"),
        ([[0.1, 0.2, 0.3]], "3 columns"),
    ],
)
def test_haversine_refuses_other_coordinates(X, message):
    with pytest.raises(ValueError, match=message):
        KernelDensity(metric="haversine").fit(X)
