"""The default fit, and the kinds of real data that mislead a likelihood or a rule."""

import numpy as np
import pytest
import torch
from plotnine import data as real
from scipy import signal, spatial, stats
from sklearn import datasets
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle
from torchparzen._estimate.rounding import describe_column, without_noise
from torchparzen._estimate.shards import WHOLE
from torchparzen._learning import likelihood, single
from torchparzen.sklearn import KernelDensity


@pytest.fixture
def random():
    return np.random.default_rng(0)


def skewed(random, n, d=2):
    return np.exp(random.normal(size=(n, d)) @ (0.6 * np.eye(d) + 0.3))


def autoregression(random, n, d, coefficient):
    noise = random.normal(size=(n + 500, d)) * np.sqrt(1 - coefficient**2)
    return signal.lfilter([1], [1, -coefficient], noise, axis=0)[500:]


def score(fresh, samples, bandwidth, **options):
    return tp.log_density(fresh, samples, bandwidth, **options).mean().item()


def scipy_score(fresh, samples):
    return stats.gaussian_kde(samples.T).logpdf(fresh.T).mean()


def noted(fit, topic):
    return any(note.startswith(topic) for note in fit.notes)


@pytest.mark.parametrize("shape", [(300, 1), (500, 2), (2000, 2)])
def test_normal_data_keeps_the_diagonal_bandwidth(random, shape):
    samples = random.normal(size=shape)
    fit, diagonal = (tp.learn_bandwidth(samples, structure=x) for x in ("auto", "diagonal"))
    assert not fit.notes and fit.bandwidth.per_sample is None
    assert torch.equal(fit.bandwidth.factor, diagonal.bandwidth.factor)


def test_skewed_data_gets_correlations_and_capped_factors(random):
    samples, fresh = torch.tensor(skewed(random, 400)), skewed(random, 2000)
    fit = tp.learn_bandwidth(samples)
    found = fit.bandwidth
    assert fit.converged and noted(fit, "auto") and found.covariance[0, 1] > 0
    assert score(fresh, samples, fit) > scipy_score(fresh, samples.numpy()) + 0.4
    assert (found.scale * found.per_sample.max() <= 2 * samples.std(0)).all()
    window = {"scale_tril": found.scale_tril, "per_sample": found.per_sample}
    expected = oracle.log_density(samples, samples, groups=torch.arange(400), **window)
    assert_close(fit.log_likelihood, expected.mean())
    assert (fit.history.diff() >= 0).all()


def test_adaptive_forbids_or_forces_the_factors(random):
    thin = random.normal(size=(300, 2)) @ [[1, 1], [0, 0.1]]
    without = tp.learn_bandwidth(thin, adaptive=False).bandwidth
    assert without.is_matrix and without.per_sample is None
    for n in (5, 100):
        forced = tp.learn_bandwidth(random.normal(size=n), adaptive=True).bandwidth
        assert forced.per_sample.shape == (n,)
    plain = tp.learn_bandwidth(skewed(random, 200), robust=False).bandwidth
    assert not plain.is_matrix and plain.per_sample is None


@pytest.mark.parametrize("scoring", ["weights", "groups", "held_out", "bounds", "periodic"])
def test_every_way_of_scoring_gains_on_the_diagonal(random, scoring):
    samples, fresh = skewed(random, 250), skewed(random, 1000)
    shared = {
        "weights": {"weights": random.random(250) * (np.arange(250) % 7 > 0)},
        "bounds": {"bounds": (0, np.inf)},
        "periodic": {"bounds": (0, 30), "periodic": True},
    }.get(scoring, {})
    own = {"groups": np.arange(250) % 3, "held_out": skewed(random, 150)}
    options = shared | {name: x for name, x in own.items() if name == scoring}
    fit, diagonal = (
        tp.learn_bandwidth(samples, structure=x, **options) for x in ("auto", "diagonal")
    )
    assert fit.converged and fit.bandwidth.per_sample.shape == (250,)
    assert score(fresh, samples, fit, **shared) > score(fresh, samples, diagonal, **shared) + 0.1


@pytest.mark.parametrize("kernel", oracle.KERNELS)
def test_every_kernel_gains_on_the_diagonal(random, kernel):
    samples, fresh = skewed(random, 120), skewed(random, 500)
    fits = [tp.learn_bandwidth(samples, structure=x, kernel=kernel) for x in ("auto", "diagonal")]
    # A compact kernel gives some fresh rows no density at all.
    options = {"kernel": kernel, "backend": "torch"}
    rich, plain = (tp.log_density(fresh, samples, x, **options).clamp_min(-15) for x in fits)
    assert fits[0].converged and rich.mean() > plain.mean()


def test_a_batch_may_mix_rich_and_plain_problems(random):
    batch = np.stack([skewed(random, 200), random.normal(size=(200, 2))])
    fit = tp.learn_bandwidth(batch)
    alone = [tp.learn_bandwidth(rows) for rows in batch]
    assert [x.bandwidth.is_matrix for x in alone] == [True, False]
    expected = [tp.loo_log_density(rows, x) for rows, x in zip(batch, alone, strict=True)]
    assert_close(tp.loo_log_density(batch, fit), torch.stack(expected))


@pytest.mark.parametrize("seed", range(6))
def test_units_and_rows_of_no_weight_change_nothing(seed):
    random = np.random.default_rng(seed)
    n, d = random.integers(10, 150), random.integers(1, 5)
    samples, units = skewed(random, n, d).round(seed % 3 + 1), 10 ** random.uniform(-6, 6, d)
    padded = np.concatenate([samples, 50 * random.normal(size=(5, d))]) * units
    expected = tp.loo_log_density(samples, tp.learn_bandwidth(samples))
    weights = np.arange(n + 5) < n
    found = tp.loo_log_density(padded, tp.learn_bandwidth(padded, weights=weights), weights=weights)
    assert_close(found[:n] + np.log(units).sum(), expected, rtol=1e-3, atol=1e-3)


def test_a_fit_serves_as_a_bandwidth(random):
    samples = skewed(random, 100)
    fit = tp.learn_bandwidth(samples)
    expected = tp.log_density(samples, samples, fit.bandwidth)
    for found in (
        tp.log_density(samples, samples, fit),
        tp.Parzen(samples, fit).log_prob(torch.tensor(samples)),
        tp.nn.ParzenDensity(samples, fit)(torch.tensor(samples)),
        torch.tensor(KernelDensity(bandwidth=fit).fit(samples).score_samples(samples)),
    ):
        assert_close(found, expected)


@pytest.mark.parametrize(
    "load",
    [
        lambda: datasets.load_breast_cancer().data[:300],
        lambda: real.midwest[["area", "poptotal", "popdensity"]].to_numpy(),
        lambda: real.msleep[["brainwt", "bodywt"]].dropna().to_numpy(),
    ],
)
def test_real_data_scores_far_above_scipy(random, load):
    rows = random.permutation(load())
    fresh, samples = np.split(rows, [len(rows) // 4])
    assert score(fresh, samples, tp.learn_bandwidth(samples)) > scipy_score(fresh, samples) + 1


def test_more_columns_than_rows(random):
    """The rows span a subspace that fresh rows leave, so their correlations must not be trusted."""
    samples, fresh = random.normal(size=(15, 30)), random.normal(size=(500, 30))
    assert score(fresh, samples, tp.learn_bandwidth(samples)) > score(fresh, samples, "scott")


def test_a_real_minority_is_scored(random):
    def draw(n):
        return np.r_[random.normal(size=97 * n), random.normal(200, 50, 3 * n)]

    samples, fresh = draw(10), draw(100)
    assert score(fresh, samples, tp.learn_bandwidth(samples)) > -1.75  # the truth is -1.69
    diagonal = tp.learn_bandwidth(samples, structure="diagonal")
    assert score(fresh, samples, diagonal) > scipy_score(fresh, samples)


@pytest.mark.parametrize("seed", range(5))
def test_mostly_zeros_with_a_tail_of_recurring_values(seed):
    random = np.random.default_rng(seed)
    ratios = random.choice([1, 2, 3, 7, 12], 3000) / random.choice([0.5, 2.5, 6, 9, 13, 23], 3000)
    rows = ratios * random.choice([0, 1, 2.4], 3000, p=[0.7, 0.27, 0.03])
    samples, fresh = rows[:600], rows[600:] + random.uniform(-0.02, 0.02, 2400)
    assert score(fresh, samples, tp.learn_bandwidth(samples)) > scipy_score(fresh, samples)


def test_a_tail_that_ends_in_a_tie_still_counts(random):
    samples = np.r_[np.zeros(500), random.integers(1, 20, 100) / 10, [5, 5, 5, 12, 12, 12]]
    fit = tp.learn_bandwidth(samples, structure="diagonal")
    assert fit.bandwidth.scale > 5 / len(samples) ** 0.5  # what one row that far out asks for


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ties_up_to_float_noise(random, dtype):
    a = random.uniform(0, 100, 5000).round(1)
    noisy = (a + random.normal(5, 1, 5000)).round(1).astype(dtype) - a.astype(dtype)
    found, expected = (tp.learn_bandwidth(x) for x in (noisy, noisy.round(1)))
    assert len(np.unique(noisy)) > 3 * len(np.unique(noisy.round(1)))
    assert not noted(found, "copies") and 0.12 < found.bandwidth.scale < 0.3
    assert_close(found.bandwidth.scale, expected.bandwidth.scale, rtol=0.03, atol=0)


@pytest.mark.parametrize("clusters", [2, 20])
def test_tight_clusters_are_not_ties(random, clusters):
    values = torch.tensor(random.normal(size=1000) + 1e7 * random.integers(clusters, size=1000))
    assert torch.equal(without_noise(values, WHOLE), values)
    assert describe_column(values.round(), values.std().item(), WHOLE).step < 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("structure", ["diagonal", "full"])
def test_constant_up_to_float_noise(random, dtype, structure):
    a = random.normal(size=100).astype(dtype)
    noisy, exact = np.c_[a, np.sin(a) ** 2 + np.cos(a) ** 2], np.c_[a, np.ones_like(a)]
    assert (noisy != exact).any()
    for choose in (tp.select_bandwidth, tp.learn_bandwidth):
        found, expected = (
            tp.log_density([0, 1], x, choose(x, structure=structure)) for x in (noisy, exact)
        )
        assert_close(found, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("step", [1, 2, 0.3])
def test_the_plug_in_rule_sees_through_rounding(step):
    values = stats.norm.ppf((np.arange(5000) + 0.5) / 5000, 70, 4)
    rounded = (values / step).round() * step
    batch = np.stack([values, rounded, (rounded + values) - values])[..., None]
    found = tp.select_bandwidth(batch, "sheather-jones").scale
    assert found.flatten().tolist() == pytest.approx([0.8] * 3, rel=0.03)


@pytest.mark.parametrize("structure", ["auto", "diagonal"])
def test_rows_in_series_are_left_out_together(random, structure):
    samples, fresh = autoregression(random, 2000, 4, 0.98), random.normal(size=(2000, 4))
    fit = tp.learn_bandwidth(samples, structure=structure)
    blocks = tp.learn_bandwidth(samples, structure=structure, groups=np.arange(2000) // 400)
    assert noted(fit, "series") and not noted(blocks, "series")
    assert score(fresh, samples, fit) > score(fresh, samples, blocks) - 0.05
    assert score(fresh, samples, fit) > score(fresh, samples, "scott") + 0.2


@pytest.mark.parametrize("order", ["values", "column", "sum", "angle", "tree", "class", "both"])
def test_sorted_independent_rows_are_no_series(random, order):
    rows, classes = datasets.make_blobs(1500, centers=25, random_state=0)
    angles = random.uniform(0, 2 * np.pi, 1500)
    ring = np.c_[np.cos(angles), np.sin(angles)] + 0.003 * random.normal(size=(1500, 2))
    samples = {
        "values": np.sort(rows[:, 0]),
        "column": rows[rows[:, 1].argsort()],
        "sum": rows[rows.sum(1).argsort()],
        "angle": ring[angles.argsort()],
        "tree": rows[spatial.KDTree(rows, leafsize=2).indices],
        "class": rows[classes.argsort(kind="stable")],
        "both": rows[np.lexsort([rows[:, 0], classes])],
    }[order]
    assert not noted(tp.learn_bandwidth(samples, structure="diagonal"), "series")


def test_scoring_some_rows_finds_the_optimum_of_all(random, monkeypatch):
    samples, counts = skewed(random, 4000), []

    def counted(*arguments):
        counts.append((found := likelihood.thinned(*arguments)).count)
        return found

    monkeypatch.setattr(single, "thinned", counted)
    some = tp.learn_bandwidth(samples)
    monkeypatch.setattr(single, "thinned", lambda whole, most: whole)
    assert len(counts) == 1 and counts[0] <= 2048
    assert some.log_likelihood > tp.learn_bandwidth(samples).log_likelihood - 0.002


@pytest.mark.parametrize("options", [{"structure": "full"}, {"adaptive": True}])
def test_subtracting_own_terms_is_leaving_them_out(random, monkeypatch, options):
    samples, weights = skewed(random, 200).round(1), random.random(200) ** 3
    expected = tp.learn_bandwidth(samples, weights=weights, **options)
    calls, subtract = [], likelihood._less_own_terms
    monkeypatch.setattr(likelihood, "SUBTRACTED_FROM", 0)
    monkeypatch.setattr(likelihood, "_less_own_terms", lambda *x: calls.append(1) or subtract(*x))
    found = tp.learn_bandwidth(samples, weights=weights, **options)
    assert calls
    assert_close(found.log_likelihood, expected.log_likelihood)
    assert_close(found.bandwidth.factor, expected.bandwidth.factor, rtol=1e-4, atol=0)
