"""Bandwidths that are learned to tell classes apart."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal
from sklearn import datasets
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle
from torchparzen._kernels import KERNELS
from torchparzen._learning import classes, posterior, thinning
from torchparzen.sklearn import ParzenClassifier


def telling_column(n, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.random(n) < 0.23
    return np.c_[labels ^ (rng.random(n) < 0.02), rng.normal(size=(n, 3))], labels


def overlapping(n, seed=0, d=2):
    """Two unit normals that lie two apart, whose Bayes accuracy is 0.841."""
    labels = np.arange(n) % 2
    rows = np.random.default_rng(seed).normal(size=(n, d))
    rows[:, 0] += 2 * labels
    return rows, labels


def two_widths(n, seed=0):
    labels = np.arange(n) % 2
    return np.random.default_rng(seed).normal(size=(n, 8)) * (1 + labels[:, None]), labels


def accuracy(classifier, rows, labels):
    return (np.array(classifier.classes)[classifier(rows).argmax(1)] == labels).mean()


def log_loss(classifier, rows, labels):
    return -classifier(rows)[torch.arange(len(rows)), labels].mean().item()


def mean_log_posterior(terms, labels, weights, scored_labels, scored_weights):
    """From kernel terms (m, n), over the rows that their own class could score."""
    same = scored_labels[:, None] == labels
    joint = terms.nan_to_num(0) * weights
    priors = (same * weights).sum(1) / weights.sum()
    own = ((joint * same).sum(1) / joint.sum(1)).where(joint.sum(1) > 0, priors)
    scored = (same & ~terms.isnan() & (weights > 0)).any(1) & (scored_weights > 0)
    doubt = 1 / (scored.sum().item() + 1)
    scores = ((1 - doubt) * own + doubt / len(labels[weights > 0].unique())).log()
    return (scores * scored_weights)[scored].sum() / scored_weights[scored].sum()


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 1000),
    d=st.integers(1, 3),
    count=st.integers(2, 9),
    kernel=st.sampled_from(sorted(KERNELS)),
    structure=st.sampled_from(["auto", "scalar", "diagonal", "full", "covariance"]),
    scoring=st.sampled_from(["each", "groups", "held out"]),
)
def test_the_reported_posterior_is_the_oracles(seed, d, count, kernel, structure, scoring):
    torch.manual_seed(seed)
    labels = torch.cat([torch.arange(6) % 2, (count * torch.rand(24) ** 2).long()])
    rows, weights = torch.randn(30, d).double() + labels[:, None], torch.rand(30).double()
    weights[-3:] = 0
    groups = torch.arange(30) % 5 - 2 if scoring == "groups" else torch.arange(30)
    x, x_labels, x_weights = rows, labels, weights
    options = {"groups": groups} if scoring == "groups" else {}
    if scoring == "held out":
        x, x_labels, x_weights = rows[:9] + torch.randn(9, d), labels[:9], torch.ones(9)
        options = {"held_out": x, "held_out_labels": x_labels}
    fit = tp.learn_bandwidth(
        rows, labels=labels, weights=weights, kernel=kernel, structure=structure, **options
    )
    terms = oracle.log_kernels(x, rows, kernel=kernel, scale_tril=fit.bandwidth.scale_tril).exp()
    if scoring != "held out":
        terms[groups[:, None] == groups] = math.nan
    assert_close(
        fit.log_likelihood, mean_log_posterior(terms, labels, weights, x_labels, x_weights)
    )
    assert fit.converged


def test_one_length_is_near_the_best_of_a_grid():
    rows, labels = map(torch.tensor, overlapping(200))
    ones = torch.ones(200).double()

    def score(length):
        terms = oracle.log_kernels(rows, rows, scale=ones[:2] * length).exp()
        return mean_log_posterior(terms.fill_diagonal_(math.nan), labels, ones, labels, ones)

    fit = tp.learn_bandwidth(rows, labels=labels, structure="scalar")
    assert fit.log_likelihood > max(map(score, np.geomspace(0.05, 5, 60))) - 1e-3


@pytest.mark.parametrize("kernel", sorted(KERNELS))
def test_a_telling_0_1_column(kernel):
    classifier = tp.nn.ParzenClassifier(*telling_column(200), kernel=kernel, backend="torch")
    assert accuracy(classifier, *telling_column(1000, 1)) > 0.965


@pytest.mark.parametrize("binarised", [False, True])
def test_digits_match_the_best_neighbours(binarised):
    rows, labels = datasets.load_digits(return_X_y=True)
    a, b, y, z = train_test_split(1.0 * (rows > 7) if binarised else rows, labels, random_state=0)
    best = max(KNeighborsClassifier(k).fit(a, y).score(b, z) for k in (1, 3, 5, 9))
    classifier = ParzenClassifier().fit(a, y)
    assert classifier.shared_
    assert classifier.score(b, z) > best - 0.01


def test_classes_of_different_widths_get_their_own_bandwidths():
    default, shared = (tp.nn.ParzenClassifier(*two_widths(300), shared=x) for x in (None, True))
    assert shared.shared
    assert not default.shared
    fresh = two_widths(1000, 1)
    assert accuracy(default, *fresh) > max(accuracy(shared, *fresh) + 0.05, 0.85)


def test_a_classifier_shares_the_bandwidth_that_labels_give():
    rows, labels = telling_column(200)
    options = {"groups": np.arange(200) // 4, "weights": np.linspace(1, 2, 200)}
    fit = tp.learn_bandwidth(rows, labels=labels, **options)
    for density in tp.nn.ParzenClassifier(rows, labels, **options).densities:
        assert_close(density.bandwidth.covariance, fit.bandwidth.covariance)


def test_shared_false_gives_each_class_the_bandwidth_of_its_density():
    rows, labels = overlapping(100)
    classifier = tp.nn.ParzenClassifier(rows, labels, shared=False)
    for label, density in enumerate(classifier.densities):
        alone = tp.learn_bandwidth(rows[labels == label]).bandwidth
        assert_close(density(rows), tp.log_density(rows, rows[labels == label], alone))


def test_a_shared_rule_is_applied_to_all_rows():
    rows, labels = overlapping(50)
    classifier = tp.nn.ParzenClassifier(rows, labels, "scott", shared=True)
    assert_close(classifier.densities[1].bandwidth.scale, tp.select_bandwidth(rows).scale)


def test_priors_act_as_weights_and_rows_of_no_weight_as_none():
    rows, labels = overlapping(80)
    by_priors = tp.nn.ParzenClassifier(rows, labels, priors=[1, 9], shared=True)
    by_weights = tp.nn.ParzenClassifier(
        np.r_[rows, rows[:5] * 1e3],
        np.r_[labels, [0, 1, 2, 2, 2]],
        weights=np.r_[1 + 8 * labels, np.zeros(5)],
        shared=True,
    )
    assert_close(by_priors(rows), by_weights(rows), atol=1e-5, rtol=1e-5)


def test_a_class_with_a_prior_of_zero():
    rows, labels = two_widths(200)
    labels[:20] = 2
    classifier = tp.nn.ParzenClassifier(rows, labels, priors=[1, 1, 0])
    assert accuracy(classifier, *two_widths(500, 1)) > 0.8


@pytest.mark.parametrize(
    "convert",
    [
        lambda labels: labels == 1,
        lambda labels: torch.tensor(labels * 7 - 3),
        lambda labels: labels + 2**60,
        lambda labels: 1.0 * labels,
        lambda labels: ["ab"[k] for k in labels],
        lambda labels: pd.Series(["ab"[k] for k in labels], dtype="category"),
    ],
)
def test_the_type_of_the_labels_does_not_matter(convert):
    rows, labels = overlapping(30)
    found, expected = (tp.learn_bandwidth(rows, labels=x) for x in (convert(labels), labels))
    assert_close(found.bandwidth.covariance, expected.bandwidth.covariance)


def test_units_noise_columns_and_a_wild_value_do_not_matter():
    (rows, labels), (fresh, truth) = overlapping(300, d=12), overlapping(2000, 1, d=12)
    rows[0, 0], units = 1e5, np.geomspace(1e-6, 1e6, 12)
    assert accuracy(tp.nn.ParzenClassifier(rows * units, labels), fresh * units, truth) > 0.82


def test_constant_columns_and_more_columns_than_rows():
    rng, labels = np.random.default_rng(0), np.arange(240) % 2
    rows = rng.normal(size=(240, 300)) + 0.6 * labels[:, None]
    rows[:, :20], rows[:, 20] = 7, np.sin(rows[:, 21]) ** 2 + np.cos(rows[:, 21]) ** 2
    assert accuracy(tp.nn.ParzenClassifier(rows[:40], labels[:40]), rows[40:], labels[40:]) > 0.95


def test_copies_and_groups_do_not_give_the_class_away():
    (rows, labels), fresh = overlapping(150), overlapping(1000, 1)
    rng = np.random.default_rng(0)
    drawn = rng.integers(150, size=900)
    assert "copies" in tp.learn_bandwidth(rows[drawn], labels=labels[drawn]).notes[0]
    assert log_loss(tp.nn.ParzenClassifier(rows[drawn], labels[drawn]), *fresh) < 0.45
    noisy = rows[drawn] + 0.003 * rng.normal(size=(900, 2))
    assert log_loss(tp.nn.ParzenClassifier(noisy, labels[drawn], groups=drawn), *fresh) < 0.45


def test_the_cells_of_a_table_are_not_copies():
    rows = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (25, 1))
    labels = rows[:, 0] ^ rows[:, 1]
    assert log_loss(tp.nn.ParzenClassifier(rows, labels), rows, labels) < 0.05


def test_one_hot_categories_whose_combination_decides():
    rng = np.random.default_rng(0)
    codes, table = rng.integers(6, size=(600, 2)), rng.integers(2, size=(6, 6))
    rows, labels = np.eye(6)[codes].reshape(600, 12), table[tuple(codes.T)]
    assert accuracy(tp.nn.ParzenClassifier(rows[:400], labels[:400]), rows[400:], labels[400:]) == 1


def test_a_wrong_label_far_from_its_class_does_not_widen_the_bandwidth():
    rows, labels = overlapping(200)
    rows[:, 0] += 30 * (np.arange(200) >= 180) * labels
    clean = tp.learn_bandwidth(rows, labels=labels, structure="scalar").bandwidth.scale
    labels[-1] = 0
    assert_close(
        tp.learn_bandwidth(rows, labels=labels, structure="scalar").bandwidth.scale,
        clean,
        rtol=0.1,
        atol=0,
    )


@pytest.mark.parametrize("sizes", [[5], [1, 1], [1, 1, 1], [2, 1], [2, 2], [30, 1, 2], [3] * 100])
def test_tiny_classes_and_many(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    rng = np.random.default_rng(0)
    centres = 30 * rng.normal(size=(len(sizes), 4))
    rows, fresh = centres[labels] + rng.normal(size=(2, len(labels), 4))
    assert accuracy(tp.nn.ParzenClassifier(rows, labels), fresh, labels) == 1


def test_a_matrix_between_bounds_stays_narrow_enough_to_list_its_images():
    rows, labels = np.random.default_rng(0).random((20, 4)), np.arange(20) % 2
    fit = tp.learn_bandwidth(rows, labels=labels, bounds=(0, 1), structure="full")
    assert fit.bandwidth.scale.max() < 0.25


def test_a_periodic_feature():
    angles = np.random.default_rng(0).random(300)
    labels = np.cos(6 * np.pi * angles) > 0
    classifier = tp.nn.ParzenClassifier(angles[:150], labels[:150], bounds=(0, 1), periodic=True)
    assert accuracy(classifier, angles[150:] + 1, labels[150:]) > 0.95


@pytest.mark.parametrize(("make", "least"), [(overlapping, 0.82), (two_widths, 0.85)])
def test_many_rows_are_thinned(make, least, monkeypatch):
    for name, most in ("MOST_SAMPLES", 400), ("MOST_CLASS_ROWS", 150):
        monkeypatch.setattr(classes, name, most)
    monkeypatch.setattr(thinning, "MOST_SCORED", 250)
    seen, call = set(), posterior.Posterior.scores

    def spy(self, *arguments):
        seen.add((len(self.scored.points), len(self.samples.points)))
        return call(self, *arguments)

    monkeypatch.setattr(posterior.Posterior, "scores", spy)
    classifier = tp.nn.ParzenClassifier(*make(3000))
    assert seen == {(250, 400)}
    assert classifier.shared == (make is overlapping)
    assert accuracy(classifier, *make(1000, 1)) > least


def test_thinning_keeps_a_rare_class_and_the_priors():
    places, weights = (torch.arange(50_000) < 20).long(), torch.rand(50_000).double()
    rows = posterior.Labelled(torch.zeros(50_000, 1), weights.log(), places, places).thinned(2000)
    assert rows.sizes().tolist() == [1980, 20]
    assert rows.class_shares()[1].item() == pytest.approx(
        float(weights[:20].sum() / weights.sum()), 0.1
    )


def test_each_problem_of_a_batch_is_fitted_alone():
    (first, labels), (second, _) = overlapping(40), overlapping(40, 1)
    both = tp.learn_bandwidth(np.stack([first, second @ [[1, 1], [1, 1.01]]]), labels=labels)
    assert_close(
        both.bandwidth.covariance[0], tp.learn_bandwidth(first, labels=labels).bandwidth.covariance
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"labels": [0, 1]}, r"labels has shape \(2,\)"),
        ({"labels": [0, 1, 0.5, 1]}, r"labels\[2\]"),
        ({"labels": np.ma.masked_equal([0, 1, 2, 1], 2)}, r"labels\[2\]"),
        ({"labels": [0, 0, 0, 0]}, "two classes"),
        ({"labels": [0, 1, 2, 3]}, "two rows"),
        ({"labels": [0, 0, 1, 1], "groups": [0, 0, 1, 1]}, "two groups"),
        ({"labels": [0, 0, 1, 1], "held_out": [1.0]}, "held_out_labels"),
        ({"held_out": [1.0], "held_out_labels": [1]}, "held_out_labels"),
        ({"labels": [0, 0, 1, 1], "held_out": [1.0], "held_out_labels": [2]}, "no sample has"),
        ({"labels": [0, 0, 1, 1], "adaptive": True}, "adaptive"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(ValueError, match=cause):
        tp.learn_bandwidth([0.0, 1, 3, 7], **options)


def test_rows_in_series_do_not_give_the_class_away():
    rng, labels = np.random.default_rng(0), np.arange(1000) // 500
    rows = signal.lfilter([math.sqrt(1 - 0.98**2)], [1, -0.98], rng.normal(size=(1200, 4)), 0)[200:]
    rows[:, 0] += 2 * labels
    assert "series" in tp.learn_bandwidth(rows, labels=labels).notes[0]
    found, row_by_row = (
        log_loss(tp.nn.ParzenClassifier(rows, labels, groups=groups), *overlapping(1000, 1, d=4))
        for groups in (None, np.arange(1000))
    )
    assert found < row_by_row / 4
