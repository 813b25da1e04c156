"""`classify`, against Bayes' rule on the oracle's density of each class."""

import math
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle
from torchparzen._estimate import partition, small_classes, summing

WIDTH = torch.tensor(0.7, dtype=torch.float64)


@pytest.fixture(params=["one product", "products of blocks", "the engine"])
def backend(request, monkeypatch):
    """That which, with small classes, takes each of the ways to their sums."""
    if request.param == "products of blocks":
        monkeypatch.setattr(small_classes, "FEW_PAIRS", 0)
    return "torch" if request.param == "the engine" else "auto"


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def by_the_book(x, samples, labels, weights=None, priors=None, density=oracle.log_density, **more):
    def under(shares):
        return density(x, samples, weights=shares, **more)

    return oracle.log_posteriors(under, labels, weights, priors)


def assert_same(found, expected, leaves):
    assert_close(found, expected)
    upstream = torch.randn_like(expected).masked_fill(expected == -math.inf, 0)
    assert_close(*(torch.autograd.grad(y, leaves, upstream) for y in (found, expected)))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([1, 2, 5, 60, 130]), min_size=1, max_size=5),
    st.sampled_from(["gaussian", "student"]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([(), (2,)]),
    st.sampled_from([(4, 2), (1, 40)]),
)
def test_classes_of_any_sizes(sizes, kernel, weighted, has_priors, batch, shape):
    (m, d) = shape if kernel == "gaussian" else (4, 2)
    torch.manual_seed(n := sum(sizes))
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    labels = 3 * labels[torch.rand(*batch, n).argsort()] - 4
    leaves = x, samples, scale, weights, priors = [
        normal(*shape) for shape in [(m, d), (n, d), (d,), (*batch, n), (len(sizes),)]
    ]

    def options():
        shares = {"weights": weights.exp() if weighted else None}
        return shares | {"priors": priors.exp() if has_priors else None, "kernel": kernel}

    with mock.patch.object(small_classes, "FEW_PAIRS", 200):  # so that every way is taken
        found = tp.classify(x, samples, labels, scale.exp(), **options())
    expected = by_the_book(x, samples, labels, scale=scale.exp(), **options())
    assert_same(found, expected, leaves[:3] + [weights] * weighted + [priors] * has_priors)


def test_a_class_that_an_episode_lacks(backend):
    x, samples = normal(2, 4, 3), normal(2, 6, 3)
    labels = torch.tensor([[0, 0, 1, 1, 2, 2], [5, 0, 0, 0, 0, 2]])
    for priors in (None, torch.tensor([1.0, 2, 3, 4]).double()):
        found = tp.classify(x, samples, labels, WIDTH, priors=priors, backend=backend)
        assert (found[0, :, 3] == -math.inf).all() and (found[1, :, 1] == -math.inf).all()
        slopes = torch.autograd.grad(found, [x, samples], torch.ones_like(found), retain_graph=True)
        assert all(slope.isfinite().all() for slope in slopes)
        expected = by_the_book(x, samples, labels, priors=priors, scale=WIDTH)
        assert_same(found, expected, [x, samples])


@pytest.mark.parametrize("offset", [0, 1e5])
def test_a_badly_wrong_query_keeps_its_gradient(backend, offset):
    labels = torch.arange(12) % 3
    samples = (torch.randn(12, 8) + 9 * labels[:, None] + offset).requires_grad_()
    x, wide = samples.detach()[:3] + 0.25, samples.detach().double().requires_grad_()
    with mock.patch.object(summing, "sum_by_class", wraps=summing.sum_by_class) as blocks:
        found = tp.classify(x, samples, labels, 0.7, backend=backend)
    assert blocks.called == (backend == "torch" or offset > 0)
    expected = by_the_book(x.double(), wide, labels, scale=WIDTH)
    assert expected[0, 2] < -2000
    assert_close(found.double(), expected, rtol=1e-5, atol=1e-4)
    (found[0, 2] + expected[0, 2]).backward()
    assert (samples.grad - wide.grad).norm() < 1e-3 * wide.grad.norm()


def test_every_kind_of_feature_and_bandwidth():
    x, samples = (torch.rand(rows, 2).double().requires_grad_() for rows in (2, 150))
    labels, factors = (torch.arange(150) // 8).clamp_max(2), 1 + torch.rand(150).double()
    trils = torch.tensor([[[0.3, 0], [0.1, 0.2]], [[0.2, 0], [-0.1, 0.2]]]).double()
    box = {"density": oracle.folded_log_density, "low": [0, 0], "high": [1, 1], "rings": 2}
    for shape, options, reference in [
        ({"scale_tril": trils, "per_sample": factors}, {}, {}),
        ({"scale_tril": trils}, {"bounds": (0, 1)}, box | {"periodic": [False] * 2}),
        (
            {"scale": WIDTH / 3},
            {"bounds": (0, 1), "periodic": True},
            box | {"periodic": [True] * 2},
        ),
        ({"scale": WIDTH}, {"kernel": "epanechnikov"}, {"kernel": "epanechnikov"}),
        (
            {"scale": WIDTH, "per_sample": factors},
            {"spherical": True},
            {"density": oracle.spherical_log_density},
        ),
    ]:
        found = tp.classify(x, samples, labels, tp.Bandwidth(**shape), backend="torch", **options)
        assert_same(found, by_the_book(x, samples, labels, **shape, **reference), [x, samples])


def test_a_zero_weight_has_its_gradient(backend):
    x, samples, labels = normal(3, 3), normal(6, 3), torch.arange(6) % 2
    weights = torch.tensor([0.0, 1, 2, 3, 4, 5]).double()

    def loss(weights):
        return tp.classify(x, samples, labels, 1, weights=weights, priors=[1, 3], backend=backend)

    step = (loss(weights + 1e-7 * (weights == 0)) - loss(weights)).sum() / 1e-7
    (slope,) = torch.autograd.grad(loss(weights.requires_grad_()).sum(), weights)
    assert_close(slope[0], step, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_many_classes_keep_nothing_for_each_pair(backend, monkeypatch):
    x, samples, labels = normal(20, 16), normal(80, 16), torch.arange(80) % 40
    monkeypatch.setattr(partition, "MOST_HELD", x.numel())
    monkeypatch.setattr(small_classes, "FEW_PAIRS", 0)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        found = tp.classify(x, samples, labels, WIDTH, backend=backend)
    assert sum(t.numel() for t in kept) < 40 * x.numel()
    assert_same(found, by_the_book(x, samples, labels, scale=WIDTH), [x, samples])


def test_a_table_is_classified_as_the_module_does():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"kg": rng.normal(size=30), "fur": rng.choice(["long", "short"], 30)})
    labels = pd.Series(np.where(frame.kg + rng.normal(size=30) > 0, "dog", "cat"))
    x = pd.DataFrame({"fur": ["long", "none", "short", "long"], "kg": [0, 1, math.inf, math.nan]})
    for priors in (None, {"dog": 3, "cat": 1}):
        options = {"priors": priors, "weights": 1 + frame.kg.abs()}
        for bandwidth in ("scott", "learn", {"kg": 0.5, "fur": 0.4}):
            module = tp.nn.ParzenClassifier(frame, labels, bandwidth, shared=True, **options)
            found = tp.classify(x, frame, labels[::-1], bandwidth, **options)
            assert_close(found, module(x), equal_nan=True)
    assert_close(found[1], tp.classify(1, frame.kg, labels, 0.5, **options))
    assert_close(found[2].exp(), torch.tensor([0.25, 0.75]).double())
    assert found[3].isnan().all()


def test_labels_in_any_form():
    x, samples, codes = normal(2, 3), normal(4), torch.tensor([1, 0, 1, 1])
    expected, words = tp.classify(x, samples, codes, 1), ["b", "a", "b", "b"]
    assert expected.shape == (2, 3, 2)
    forms = [codes.bool(), codes.float(), codes.numpy(), codes.tolist(), list(codes), words]
    for labels in [*forms, pl.Series(words), pd.Series(words, dtype="category"), np.array(words)]:
        assert torch.equal(tp.classify(x, samples, labels, 1), expected)
    assert_close(tp.classify(x[0], samples, [words, words], 1), expected[0].expand(2, 3, 2))
    assert tp.classify(x[:0, 0], samples, codes, 1).shape == (0, 2)


def test_priors_may_add_classes():
    expected = torch.tensor([0.25, 0, 0.75]).double().log()
    assert_close(tp.classify(0, [-1, 1], [0, 2], 1, priors=[1, 5, 3]), expected)
    assert_close(tp.classify(0, [-1, 1], ["a", "c"], 1, priors={"c": 3, "b": 5, "a": 1}), expected)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"labels": [0, 1]}, "labels has shape"),
        ({"labels": torch.tensor([0, 1, 0.5])}, r"labels\[2\] is 0.5"),
        ({"labels": ["a", None, "b"]}, r"labels\[1\] is None"),
        ({"labels": ["a", 1, "b"]}, r"labels\[1\] is 1"),
        ({"labels": [[0, 1, 0]] * 3, "weights": torch.ones(2, 3)}, "do not broadcast"),
        ({"priors": [1]}, "there are 2 classes"),
        ({"priors": [1, -1]}, "not negative"),
        ({"priors": [0, 0, 1]}, "some class that has samples"),
        ({"priors": {0: 1, 2: 1}}, "priors has the labels"),
    ],
)
def test_bad_input(changed, cause):
    with pytest.raises(ValueError, match=cause):
        tp.classify([0.5], [0, 1, 2], **{"labels": [0, 1, 0]} | changed)


def test_vmap_has_the_classes_of_a_batch():
    x, samples = normal(2, 4, 3), normal(2, 6, 3)
    labels = torch.tensor([[0, 0, 1, 1, 2, 2], [5, 0, 0, 0, 0, 2]])
    expected = tp.classify(x, samples, labels)
    assert_close(torch.vmap(tp.classify)(x, samples, labels), expected)
    slope = torch.func.grad(lambda *episode: tp.classify(*episode)[:, 0].sum(), 1)
    (wanted,) = torch.autograd.grad(expected[..., 0].sum(), samples)
    assert_close(torch.vmap(slope)(x, samples, labels), wanted)


def test_second_derivatives():
    def posteriors(x, samples):
        return tp.classify(x, samples, [0, 1, 1, 2], 1)

    assert torch.autograd.gradgradcheck(posteriors, (normal(2, 2), normal(4, 2)))


def test_priors_count_the_classes_in_a_graph():
    def posteriors(x, samples, labels, priors=(1, 2, 3)):
        return tp.classify(x, samples, labels, WIDTH, priors=priors)

    x, samples, rows = normal(3, 2), normal(100, 2), torch.arange(100)
    compiled = torch.compile(posteriors, fullgraph=True, backend="eager")
    for labels in (rows % 3, 2 * (rows > 4), 10 * (rows // 9).clamp_max(2) - 3):
        assert_same(compiled(x, samples, labels), posteriors(x, samples, labels), [x, samples])
    assert compiled(x, samples, rows % 4).isnan().all()


def test_without_priors_the_graph_breaks_to_count_them():
    x, samples, labels = normal(3, 2), normal(6, 2), torch.arange(6) % 3
    found = torch.compile(tp.classify, backend="eager")(x, samples, labels, WIDTH)
    assert_close(found, by_the_book(x, samples, labels, scale=WIDTH))


@pytest.mark.parametrize("is_ordered", [False, True])
def test_an_unseen_label_leaves_the_other_features_to_decide(is_ordered):
    sizes = pd.Categorical(["S", "M", "M", "S"], ["S", "M"], ordered=is_ordered)
    table, labels = pd.DataFrame({"x": [0.0, 0.4, 1.0, 1.5], "size": sizes}), [0, 0, 1, 1]
    queries = pd.DataFrame({"x": [0.1, 1.2], "size": ["XL", "XL"]})
    terms = torch.tensor(-((queries.x.to_numpy()[:, None] - table.x.to_numpy()) ** 2) / 2 / 0.49)
    expected = terms.view(2, 2, 2).logsumexp(-1).log_softmax(-1)
    assert_close(tp.classify(queries, table, labels, 0.7), expected)
    assert_close(tp.nn.ParzenClassifier(table, labels, 0.7)(queries), expected)
    alone = tp.nn.ParzenDensity(table[["size"]], 0.7)(queries[["size"]], ignore_unseen=True)
    assert_close(alone, torch.zeros_like(alone))
