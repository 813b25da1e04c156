"""Learning on tables with categories, and with many bounds."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import torchparzen as tp

KERNELS = ["student", "exponential", "hypercube", "tophat", "epanechnikov"]


def table(n, seed=0):
    """A group that moves two numbers, and a label that tells nothing."""
    random = np.random.default_rng(seed)
    group, noise = random.integers(3, size=n), random.integers(4, size=n)
    x, y = random.normal(size=(2, n))
    return np.column_stack([group, x + 3 * group, noise, x + y / 2 - 2 * group])


def learn(rows, categorical=(0, 2), **options):
    fit = tp.learn_bandwidth(rows, categorical=list(categorical), **options)
    assert fit.converged
    return fit


def score(test, rows, fit, categorical=(0, 2)):
    return tp.log_density(test, rows, fit, categorical=list(categorical)).mean().item()


def even_share(length, count):
    """The share of a sample's weight that is spread evenly over the categories."""
    other = math.exp(-0.5 / float(length) ** 2)
    return count * other / (1 + (count - 1) * other)


def leave_one_out(rows, lengths, categorical):
    logs = np.diag(np.full(len(rows), -np.inf))
    for k, (column, h) in enumerate(zip(rows.T, lengths, strict=True)):
        if k in categorical:
            mass = 1 + (len(set(column)) - 1) * math.exp(-0.5 / h**2)
            logs += (column[:, None] != column) * -0.5 / h**2 - math.log(mass)
        else:
            logs += stats.norm.logpdf(column[:, None], column, h)
    return (special.logsumexp(logs, 1) - math.log(len(rows) - 1)).mean()


def test_the_plain_fit_finds_the_maximum_of_the_textbook_likelihood():
    rows = table(50)
    fit = learn(rows, robust=False)
    found = leave_one_out(rows, fit.bandwidth.scale.tolist(), (0, 2))
    best = optimize.minimize(lambda t: -leave_one_out(rows, np.exp(t), (0, 2)), np.full(4, -0.7))
    assert fit.log_likelihood.item() == pytest.approx(found, abs=1e-9)
    assert found > -best.fun - 1e-5


@pytest.mark.parametrize("structure", ["auto", "scalar", "diagonal", "full", "covariance"])
@pytest.mark.parametrize("adaptive", [None, True])
def test_every_structure_smooths_each_category_on_its_own(structure, adaptive):
    rows = table(80)
    fit = learn(rows, structure=structure, adaptive=adaptive)
    telling, _, useless, _ = fit.bandwidth.scale
    assert even_share(telling, 3) < 0.05 and even_share(useless, 4) > 0.5
    scores = tp.loo_log_density(rows, fit, categorical=[0, 2])
    assert fit.log_likelihood.item() == pytest.approx(scores.mean().item(), abs=1e-9)


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_kernel_learns_categories(kernel):
    rows = table(50)[:, :3]
    fit = learn(rows, kernel=kernel, structure="diagonal")
    assert even_share(fit.bandwidth.scale[0], 3) < 0.1 < even_share(fit.bandwidth.scale[2], 4)
    scores = tp.loo_log_density(rows, fit, categorical=[0, 2], kernel=kernel)
    assert fit.log_likelihood.item() == pytest.approx(scores.mean().item(), abs=1e-9)


@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 999), st.permutations([-7, 0, 1, 10**6]), st.booleans())
def test_a_fit_does_not_depend_on_the_names_of_categories(seed, names, has_labels):
    rows = table(60, seed).round(1)[np.arange(70) % 60]
    renamed = rows.copy()
    renamed[:, [0, 2]] = np.array(names)[rows[:, [0, 2]].astype(int)]
    options = {"labels": rows[:, 1] > 3} if has_labels else {}
    first, second = (learn(x, **options) for x in (rows, renamed))
    torch.testing.assert_close(first.bandwidth.scale_tril, second.bandwidth.scale_tril)
    assert first.notes == second.notes


def test_a_batch_with_weights_groups_and_bounds_is_its_problems_one_by_one():
    rows = np.abs(np.stack([table(40), table(40, 1)]))
    options = {"weights": 1 + np.arange(40) % 3, "groups": np.arange(40) // 4, "bounds": (0, None)}
    both = learn(rows, structure="diagonal", **options)
    second = learn(rows[1], structure="diagonal", **options)
    torch.testing.assert_close(both.bandwidth.scale[1], second.bandwidth.scale)
    del options["groups"]
    scores = tp.loo_log_density(
        rows[1], second, groups=np.arange(40) // 4, categorical=[0, 2], **options
    )
    expected = np.average(scores, weights=options["weights"])
    assert second.log_likelihood.item() == pytest.approx(expected, abs=1e-9)


def test_held_out_rows_of_an_unseen_category_are_set_aside():
    rows, held_out = table(50), table(30, 1)
    held_out[:3, 0] = 9
    fit, without = (learn(rows, held_out=x) for x in (held_out, held_out[3:]))
    torch.testing.assert_close(fit.bandwidth.scale, without.bandwidth.scale)
    assert fit.notes[0].startswith("unseen categories: 3 rows")
    with pytest.raises(ValueError, match="category that samples lacks"):
        learn(rows, held_out=held_out[:3])


@pytest.mark.parametrize("kernel", ["gaussian", "tophat"])
def test_an_unseen_combination_is_about_as_likely_as_one_row(kernel):
    frame = pd.DataFrame({"a": ["x", "y"] * 50, "b": ["p", "q"] * 50})
    fit = tp.learn_bandwidth(frame, kernel=kernel)
    seen, unseen = tp.density([["x", "p"], ["x", "q"]], frame, fit, kernel=kernel)
    assert 0.49 < seen < 0.5 and 0.1 < 100 * unseen < 1
    with pytest.raises(ValueError, match="needs a continuous feature"):
        tp.learn_bandwidth(frame, adaptive=True)


def test_one_category_and_an_identifier_leave_the_numbers_alone():
    numbers = table(80)[:, 1]
    alone = learn(numbers, (), structure="diagonal")
    for column, entropy in ((np.zeros(80), 0), (np.arange(80), math.log(80))):
        fit = learn(np.c_[column, numbers], [0], structure="diagonal")
        assert abs(fit.bandwidth.scale[1] / alone.bandwidth.scale[0] - 1) < 0.01
        assert abs(alone.log_likelihood - fit.log_likelihood - entropy) < 0.01


def test_ten_thousand_declared_categories_get_the_share_of_rows_seen_once():
    labels = np.r_[np.arange(140) % 10, 100 + np.arange(60)]
    frame = pd.DataFrame({"word": pd.Categorical(labels, range(10_000))})
    length = tp.learn_bandwidth(frame).bandwidth.scale[0]
    assert even_share(length, 10_000) == pytest.approx(60 / 200, abs=0.01)


def test_a_constant_number_beside_categories_takes_no_part():
    rows = table(60)
    fit, without = (
        learn(np.c_[rows[:, [0, 2]], np.ones(60)], [0, 1]),
        learn(rows[:, [0, 2]], [0, 1]),
    )
    torch.testing.assert_close(fit.bandwidth.scale[:2], without.bandwidth.scale)
    assert fit.notes == ("constant: columns [2] took no part in the fit",)


def test_copies_do_not_narrow_the_window_even_under_fresh_identifiers():
    rows, drawn = table(80), np.random.default_rng(0).integers(80, size=80)
    clean = learn(rows[np.unique(drawn)], structure="diagonal").bandwidth.scale
    numbered = np.c_[rows[drawn], np.arange(80)]
    for fit in (learn(rows[drawn]), learn(numbered, (0, 2, 4))):
        assert fit.notes[0].startswith("copies")
        assert (fit.bandwidth.scale[[1, 3]] > 0.6 * clean[[1, 3]]).all()


def test_a_price_that_belongs_to_a_product_is_not_taken_for_copies():
    random = np.random.default_rng(0)
    product = random.integers(12, size=120)
    fit = learn(np.c_[product, random.random(12)[product]], [0])
    assert even_share(fit.bandwidth.scale[0], 12) < 0.05


def test_series_that_come_category_by_category_keep_their_categories():
    time = np.arange(240.0)
    wave = np.c_[np.sin(0.31 * time), np.sin(0.17 * time), np.sin(0.23 * time)]
    firm = time // 20
    fit = learn(np.c_[firm, wave], [0], structure="diagonal", backend="torch")
    assert fit.notes[0].startswith("series")
    assert even_share(fit.bandwidth.scale[0], 12) < 0.9


def test_an_outlier_does_not_widen_a_mixed_window():
    rows = table(100)
    clean, rows[0, 1] = learn(rows, structure="diagonal"), 1e5
    fit = learn(rows, structure="diagonal")
    torch.testing.assert_close(fit.bandwidth.scale, clean.bandwidth.scale, rtol=0.25, atol=0)


def test_an_ordered_category_is_learned_as_a_rounded_number():
    rows = table(80)[:, :2]
    grade = pd.Categorical.from_codes(rows[:, 0].astype(int), ["low", "mid", "high"], ordered=True)
    fit = tp.learn_bandwidth(pd.DataFrame({"grade": grade, "x": rows[:, 1]}))
    torch.testing.assert_close(fit.bandwidth.scale, tp.learn_bandwidth(rows).bandwidth.scale)
    assert fit.bandwidth.scale[0] > 0.1 and fit.notes[-1].startswith("ties: columns [0]")


@pytest.mark.parametrize("structure", ["auto", "scalar", "full", "covariance"])
@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_labels_keep_a_telling_category_and_weaken_a_useless_one(structure, kernel):
    random = np.random.default_rng(0)
    telling, useless = random.integers(6, size=(2, 80))
    rows = np.c_[telling, random.normal(size=80), useless, random.normal(size=80)]
    fit = learn(rows, labels=telling % 2, structure=structure, kernel=kernel)
    assert fit.bandwidth.scale[0] < 0.35 < fit.bandwidth.scale[2] and fit.log_likelihood > -0.05
    assert tp.log_density(rows, rows, fit, categorical=[0, 2], kernel=kernel).isfinite().all()


def test_labels_are_learned_from_categories_alone():
    codes = np.random.default_rng(0).integers(3, size=(90, 3))
    fit = learn(codes, range(3), labels=(codes[:, 0] + codes[:, 1]) % 3)
    assert fit.log_likelihood > -0.05 and fit.bandwidth.scale.argmax() == 2


@pytest.mark.parametrize("shared", [None, False])
def test_a_classifier_of_categories_takes_classes_of_one_row_and_of_equal_rows(shared):
    kinds = ["a"] * 30 + ["b"] * 30 + ["c", "d", "d"]
    frame = pd.DataFrame({"kind": kinds, "flag": np.arange(63) // 3 % 2 == 0})
    frame = frame if shared is False else frame.assign(constant=1.0)
    classifier = tp.nn.ParzenClassifier(frame, kinds, shared=shared)
    assert [classifier.classes[k] for k in classifier(frame).argmax(-1)][:60] == kinds[:60]


def proportions(n, seed):
    """Five that share a heavy-tailed spread, and one that is uniform."""
    random = np.random.default_rng(seed)
    logits = random.normal(size=(n, 5)) * np.exp(random.normal(size=(n, 1))) / 4
    return np.c_[special.expit(logits), random.random(n)]


def test_many_bounds_get_factors_but_no_matrix():
    rows, test = proportions(100, 0), proportions(100, 1)
    fit, plain = (tp.learn_bandwidth(rows, bounds=(0, 1), adaptive=x) for x in (None, False))
    assert fit.bandwidth.per_sample is not None and fit.bandwidth.per_sample.max() > 1.5
    assert not fit.bandwidth.is_matrix and not plain.bandwidth.is_matrix
    rich, simple = (tp.log_density(test, rows, x, bounds=(0, 1)).mean() for x in (fit, plain))
    assert rich > simple + 0.5


def test_labels_switch_off_useless_bounded_features():
    rows = np.random.default_rng(0).random((100, 6))
    labels = (rows[:, 0] > 0.5) ^ (rows[:, 1] > 0.5)
    scale = tp.learn_bandwidth(rows, labels=labels, bounds=(0, 1)).bandwidth.scale
    assert scale[:2].max() < 0.1 and scale[2:].min() > 0.15
