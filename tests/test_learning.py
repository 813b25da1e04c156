"""Learned bandwidths: the optimum on clean data, and sensible ones on real data."""

import numpy as np
import pytest
import torch
from plotnine import data as real
from scipy import optimize
from sklearn import datasets
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle
from torchparzen._learning import fit as fit_module

STRUCTURES = ["scalar", "diagonal", "full", "covariance"]


def cloud(n=200, d=2):
    return torch.randn(n, d, dtype=torch.float64) @ (torch.eye(d) + 0.5).double()


def scale_of(samples, *args, structure="diagonal", **options):
    fit = tp.learn_bandwidth(samples, *args, structure=structure, **options)
    assert fit.converged
    return fit.bandwidth.scale


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("scoring", ["loo", "weights", "groups", "held out"])
def test_clean_data_gets_the_plain_optimum(structure, scoring):
    samples, held_out = cloud(150), cloud(60) if scoring == "held out" else None
    weights = 0.5 + torch.rand(150).double() if scoring == "weights" else None
    groups = torch.arange(150) % 5 if scoring == "groups" else None
    factor = torch.linalg.cholesky(samples.T.cov(aweights=weights))
    trils = {
        "scalar": lambda p: p[0].exp() * torch.eye(2).double(),
        "diagonal": lambda p: p[:2].exp().diag(),
        "full": lambda p: torch.tensor([[p[0].exp(), 0], [p[2], p[1].exp()]]),
        "covariance": lambda p: p[0].exp() * factor,
    }

    def score(tril):
        if held_out is not None:
            return oracle.log_density(held_out, samples, scale_tril=tril).mean().item()
        labels = torch.arange(150) if groups is None else groups
        rows = oracle.log_density(samples, samples, weights=weights, groups=labels, scale_tril=tril)
        return np.average(rows, weights=weights)

    best = optimize.minimize(
        lambda p: -score(trils[structure](torch.tensor(p)).double()),
        [-0.7, -0.7, 0.1],
        method="BFGS",
    )
    fit = tp.learn_bandwidth(samples, held_out, structure=structure, weights=weights, groups=groups)
    assert fit.converged and not fit.notes
    assert fit.log_likelihood.item() == pytest.approx(score(fit.bandwidth.scale_tril), abs=1e-9)
    assert fit.log_likelihood.item() == pytest.approx(-best.fun, abs=1e-6)
    assert (fit.history.diff() >= 0).all()


def test_old_faithful():
    plain = scale_of(real.faithful, robust=False)
    assert plain.tolist() == pytest.approx([0.147, 2.926], rel=0.005)
    assert scale_of(real.faithful["waiting"], robust=False).item() == pytest.approx(2.255, abs=1e-3)
    assert_close(scale_of(real.faithful), plain, rtol=0.1, atol=0)


@pytest.mark.parametrize("structure", ["auto", *STRUCTURES])
@pytest.mark.parametrize("step", [0.5, 1, 3])
def test_rounding_makes_no_spike(structure, step):
    samples, fresh = ((cloud(n) / step).round() * step for n in (400, 2000))
    anywhere = fresh + step * (torch.rand_like(fresh) - 0.5)
    half_a_step = tp.log_density(anywhere, samples, max(step / 2, 0.5)).mean()
    for adaptive in (False, True):
        fit = tp.learn_bandwidth(samples, structure=structure, adaptive=adaptive)
        assert (fit.bandwidth.scale > step / 12**0.5).all()  # the deviation within one cell
        assert tp.log_density(anywhere, samples, fit).mean() > half_a_step - 0.05


def test_an_imputed_value_does_not_hide_the_grid():
    samples = (8 * torch.randn(3000).double()).round()
    imputed = torch.cat([samples, torch.full((5,), 0.003)])
    assert_close(scale_of(imputed), scale_of(samples), rtol=0.25, atol=0)


def test_copies_are_counted_once():
    samples = cloud(600)
    original = scale_of(samples)
    assert_close(scale_of(samples.repeat(3, 1)), original)
    bootstrap = samples[torch.randint(600, (600,))]
    fit = tp.learn_bandwidth(bootstrap, structure="diagonal")
    assert_close(fit.bandwidth.scale, original, rtol=0.25, atol=0)
    assert "copies" in repr(fit)
    assert (scale_of(bootstrap[:400], bootstrap[400:]) > original / 2).all()
    assert (scale_of(bootstrap, groups=torch.arange(600) % 5) > original / 2).all()


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
@pytest.mark.parametrize("outliers", [[[50, 0]], [[1e9, 0], [0, -300]]])
def test_gross_outliers_do_not_widen_the_bandwidth(kernel, outliers):
    samples = cloud()
    fit = tp.learn_bandwidth(
        torch.cat([samples, torch.tensor(outliers)]), structure="diagonal", kernel=kernel
    )
    clean = tp.learn_bandwidth(samples, structure="diagonal", kernel=kernel)
    found = tp.loo_log_density(samples, fit, kernel=kernel).mean()
    assert_close(found, clean.log_likelihood, rtol=0, atol=1e-3)
    if kernel == "gaussian":  # a compact kernel has several maxima of nearly one height
        assert_close(fit.bandwidth.scale, clean.bandwidth.scale, rtol=0.02, atol=0)
    assert f"outliers: {len(outliers)} " in repr(fit)


def test_the_plain_maximiser_reports_that_it_has_no_maximum():
    with pytest.warns(RuntimeWarning, match="did not converge"):
        fit = tp.learn_bandwidth(cloud(20).repeat(2, 1), robust=False)
    assert not fit.converged and "NOT converged" in repr(fit)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("shape", [(60, 3), (4, 9)])
def test_degenerate_columns_get_a_usable_bandwidth(structure, shape):
    rows = cloud(*shape)
    samples = torch.cat([rows, 2 * rows[:, :1], 0 * rows[:, :1] + 3], 1)
    fit = tp.learn_bandwidth(samples, structure=structure)
    assert fit.converged and "constant" in repr(fit)
    assert torch.linalg.cond(fit.bandwidth.scale_tril) < 1000
    assert_close(fit.log_likelihood, tp.loo_log_density(samples, fit.bandwidth).mean())


@pytest.mark.parametrize("structure", STRUCTURES[1:])
def test_the_bandwidth_rescales_with_the_columns(structure):
    samples, units = (
        torch.cat([cloud(), cloud(d=1).round()], 1),
        torch.tensor([1e-6, 1e6, 0.1], dtype=torch.float64),
    )
    assert_close(
        scale_of((samples + 1000) * units, structure=structure) / units,
        scale_of(samples, structure=structure),
        rtol=1e-3,
        atol=0,
    )


@pytest.mark.parametrize("kernel", oracle.KERNELS)
def test_every_kernel_beats_a_grid_search(kernel):
    samples = torch.rand(60, 1).double() + torch.rand(60, 1)
    fit = tp.learn_bandwidth(samples, kernel=kernel)
    sizes = torch.logspace(-2, 0.5, 60, dtype=torch.float64)[:, None]
    grid = oracle.log_density(samples, samples, kernel, groups=torch.arange(60), scale=sizes).mean(
        -1
    )
    assert fit.converged
    assert fit.log_likelihood >= grid.max() - (0.01 if kernel in oracle.FLAT else 1e-4)


def test_adaptive_factors_are_abramson_s():
    samples = cloud(d=1).exp()
    fixed, adaptive = (
        tp.learn_bandwidth(samples, adaptive=flag, robust=False) for flag in (False, True)
    )
    pilot = oracle.log_density(samples, samples, scale=fixed.bandwidth.scale)
    assert_close(adaptive.bandwidth.per_sample, ((pilot.mean() - pilot) / 2).exp())
    assert adaptive.log_likelihood > fixed.log_likelihood
    assert_close(adaptive.log_likelihood, tp.loo_log_density(samples, adaptive.bandwidth).mean())


def test_batches_and_zero_weights():
    samples, weights = torch.stack([cloud(50), 9 * cloud(50)]), torch.ones(2, 50)
    weights[1, 30:] = 0
    fit = tp.learn_bandwidth(samples, weights=weights, structure="diagonal", adaptive=True)
    assert fit.log_likelihood.shape == (2,) and fit.bandwidth.per_sample.shape == (2, 50)
    assert_close(fit.bandwidth.scale[0], scale_of(samples[0], adaptive=True))
    assert_close(fit.bandwidth.scale[1], scale_of(samples[1, :30], adaptive=True))


def test_bounds_and_periods():
    angles, circle = 0.4 * torch.randn(150).double(), {"bounds": (0, 6), "periodic": True}
    assert_close(scale_of(angles, **circle), scale_of(angles + 3, **circle), rtol=1e-4, atol=0)
    flat = (torch.arange(100).double() + 0.5) / 100
    assert tp.learn_bandwidth(flat, bounds=(0, 1)).log_likelihood > -1e-3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_learns_where_autograd_is_off(mode):
    samples, held_out = cloud(40).float(), cloud(30).float()
    with mode():
        inside = scale_of(samples.clone(), held_out, weights=torch.ones(40), structure="full")
        classifier = tp.nn.ParzenClassifier(samples.clone(), torch.arange(40) % 2)
    assert_close(inside, scale_of(samples, held_out, structure="full"), rtol=1e-2, atol=0)
    assert classifier.classes == [0, 1]


def test_only_a_long_fit_shows_progress(capsys, monkeypatch):
    tp.learn_bandwidth(cloud(20))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(fit_module, "QUIET_SECONDS", 0)
    monkeypatch.setattr(fit_module, "QUIET_WORK", 0)
    tp.learn_bandwidth(cloud(20))
    assert "Learning" in capsys.readouterr().err


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("load", [datasets.load_wine, datasets.load_breast_cancer])
def test_real_data_scores_above_scott_on_unseen_rows(structure, load):
    rows = load().data
    test, train = rows[::5], np.delete(rows, np.s_[::5], 0)
    fit, scott = (
        tp.learn_bandwidth(train, structure=structure),
        tp.select_bandwidth(train, structure=structure),
    )
    assert fit.converged
    lead = (tp.log_density(test, train, fit) - tp.log_density(test, train, scott)).mean()
    # With its one parameter near the best, "covariance" has only a draw to gain.
    assert lead > (-0.15 if structure == "covariance" else 0)


def test_an_outlier_in_a_nearly_constant_column():
    clean = torch.stack([torch.randn(400), torch.rand(400) < 0.07], 1).double()
    dirty = torch.cat([clean, torch.tensor([[0, 1e6]])])
    assert_close(scale_of(dirty), scale_of(clean), rtol=0.05, atol=0)


def test_an_outlier_among_a_few_rows():
    samples = [0, 1, 3, 4.5, 7, 10]
    assert scale_of([*samples, 1e4]).item() == pytest.approx(3.622846)


def test_one_bounded_feature_does_not_cap_a_shared_length():
    samples = torch.stack([torch.rand(100), 100 * torch.randn(100)], 1).double()
    found = scale_of(samples, structure="scalar", bounds=([0, -np.inf], [1, np.inf]))
    assert_close(found[1:], scale_of(samples[:, 1]), rtol=1e-3, atol=0)


def test_held_out_rows_are_never_silently_ignored():
    samples = cloud()
    fit = tp.learn_bandwidth(samples, [[90, 90]])
    assert_close(fit.log_likelihood, tp.log_density([90, 90], samples, fit.bandwidth))
    with pytest.raises(ValueError, match="copy of a sample"):
        tp.learn_bandwidth(samples, samples)


def test_weighted_copies_in_any_order():
    samples, weights = cloud().repeat(2, 1), torch.rand(400).double() ** 8
    expected = scale_of(samples[:200], weights=weights[:200] + weights[200:])
    assert_close(scale_of(samples, weights=weights), expected)
    assert_close(scale_of(samples.flip(0), weights=weights.flip(0)), expected)


def test_values_derived_from_rounded_ones_make_no_spike():
    levels = (20 * torch.randn(600).double()).round(decimals=2)
    samples = levels[torch.randint(600, (9000,))]
    assert scale_of(samples).item() > 2


def test_a_nearly_constant_column_does_not_set_a_shared_length():
    samples = torch.randn(300, 30).double()
    rare = torch.cat([samples, 8.0 * (torch.arange(300) % 30 == 0)[:, None]], 1)
    shared, clean = (scale_of(x, structure="scalar")[0] for x in (rare, samples))
    assert_close(shared, clean, rtol=0.1, atol=0)
