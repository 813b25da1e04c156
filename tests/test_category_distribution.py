"""`Parzen` with categorical and ordered features, against the oracle."""

import itertools
import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle
from torchparzen._distribution import categories, conditional

INF = math.inf
CODED, CODES = [0, 2], ([0.0, 1.0, 2.0], [-3.0, 7.0])
TRIL = [[0.6, 0, 0, 0], [0, 0.5, 0, 0], [0, 0, 0.9, 0], [0, 0.3, 0, 0.4]]
PETS = pd.DataFrame(
    {
        "kind": ["dog", "cat", "dog", "fish", "dog", "cat"],
        "kg": [20.0, 4, 9, 0.5, 30, 5],
        "size": pd.Categorical(list("LSMSLM"), list("SML"), ordered=True),
        "tame": [True, False, True, False, True, True],
    }
)
LENGTHS = {"kind": 0.5, "kg": 3.0, "size": 0.3, "tame": 0.6}


def double(values):
    return torch.as_tensor(values, dtype=torch.float64)


def problem(kernel="gaussian", is_matrix=True, seed=0, **options):
    """A distribution of (category, number, category, number), and its log density by the book."""
    rng, n = np.random.default_rng(seed), 12
    first, second = np.arange(n) % 3, np.where(rng.permutation(n) < 4, -3, 7)
    rows = double(np.c_[first, rng.random(n) + first / 3, second, rng.random(n)])
    size = {"scale_tril": double(TRIL)} if is_matrix else {"scale": double(TRIL).diagonal()}
    size["per_sample"], weights = double(rng.uniform(0.7, 1.4, n)), double(rng.random(n))
    shared = {"kernel": kernel, "weights": weights}
    parzen = tp.Parzen(rows, tp.Bandwidth(**size), categorical=CODED, **shared, **options)
    return parzen, lambda x: oracle.mixed_log_density(x, rows, CODED, **shared, **size)


def every_category(numbers):
    """Points (3, 2, 4) that have these two numbers."""
    points = [[a, numbers[0], b, numbers[1]] for a, b in itertools.product(*CODES)]
    return double(points).view(3, 2, 4)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.sampled_from(oracle.KERNELS), st.booleans(), st.integers(0, 99))
def test_numbers_and_categories_part_under_any_kernel(kernel, is_matrix, seed):
    parzen, expected = problem(kernel, is_matrix, seed)
    numbers = parzen.samples[0, [1, 3]] + 0.01
    points = every_category(numbers)
    joint = expected(points).exp()
    assert_close(parzen.marginal([1, 3]).log_prob(numbers).exp(), joint.sum())
    assert_close(parzen.marginal([1, 2, 3]).log_prob(points[0, :, 1:]).exp(), joint.sum(0))

    posterior, given_numbers = joint / joint.sum(), parzen.condition([3, 1], numbers.flip(0))
    assert_close(given_numbers.log_prob(points[..., CODED]).exp(), posterior)
    assert_close(given_numbers.category_probs(0), posterior.sum(1))
    assert_close(given_numbers.marginal(1).log_prob(CODES[1]).exp(), posterior.sum(0))
    assert_close(given_numbers.box_prob([1, -INF], [1, INF]), posterior[1].sum())

    prior = parzen.marginal(CODED).log_prob(points[..., CODED]).exp()
    assert_close(parzen.category_probs(2), prior.sum(0))
    assert_close(prior.sum(), double(1))
    given_codes = parzen.condition(CODED, points[..., CODED])
    assert_close(given_codes.log_prob(numbers).exp(), joint / prior)
    assert_close((given_codes.mean * prior[..., None]).sum((0, 1)), parzen.marginal([1, 3]).mean)


@pytest.mark.parametrize("bounds", [None, ([None, None, None, 0], [None, None, None, 1])])
def test_a_matrix_moves_no_code_in_a_conditional(bounds):
    parzen, _ = problem(bounds=bounds)
    points = every_category([0.4, 0.6])
    joint, rest = parzen.log_prob(points).exp(), parzen.condition([1, 2], [0.4, 7])
    expected = joint[:, 1] / parzen.marginal([1, 2]).log_prob([0.4, 7]).exp()
    assert_close(rest.log_prob(points[:, 1, [0, 3]]).exp(), expected)
    assert rest.support.check(rest.sample((50,))).all()
    assert_close(rest.category_probs(), rest.marginal(0).log_prob(CODES[0]).exp())
    assert_close(rest.marginal(1).log_prob(0.6).exp(), expected.sum())
    assert_close(rest.condition(0, 2).log_prob([0.6]).exp(), expected[2] / rest.category_probs()[2])


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_draws_follow_the_estimate(kernel):
    parzen, count = problem(kernel)[0], 40_000
    draws = parzen.sample((count,), generator=torch.Generator().manual_seed(0))
    assert parzen.support.check(draws).all()
    assert not parzen.support.check(double([[0, 0, 0, 0], [0.5, 0, 7, 0], [3, 0, 7, 0]])).any()
    cells, counts = draws[:, CODED].unique(dim=0, return_counts=True)
    expected = parzen.marginal(CODED).log_prob(cells).exp() * count
    assert stats.chisquare(counts, expected).pvalue > 1e-3
    numbers, exact = draws[draws[:, 0] == 2][:, [1, 3]], parzen.condition(0, 2).marginal([0, 2])
    assert_close(numbers.mean(0), exact.mean, atol=0.02, rtol=0)
    assert_close(numbers.T.cov(), exact.covariance_matrix, atol=0.02, rtol=0)


def test_rsample_is_refused_where_its_gradient_would_miss_the_choice_of_a_category():
    rows, lengths = double([[0, 1], [1, 2]]).requires_grad_(), double([0.5, 1])
    tp.Parzen(rows, lengths, categorical=[0]).rsample((9,)).sum().backward()
    assert rows.grad.sum(0).tolist() == [0, 9]
    with pytest.raises(NotImplementedError, match="of a category"):
        tp.Parzen(rows, lengths.requires_grad_(), categorical=[0]).rsample()


@pytest.mark.parametrize("most_carried", [0, 32])
def test_category_probs_are_batched_and_differentiable(most_carried, monkeypatch):
    monkeypatch.setattr(conditional, "MOST_CARRIED", most_carried)
    monkeypatch.setattr(conditional, "PART", 100)
    rows = problem()[0].samples[:5, :2].clone()

    def probabilities(numbers, lengths, weights, values):
        samples, bandwidth = torch.stack([rows[:, 0], numbers], 1), tp.Bandwidth(scale=lengths)
        parzen = tp.Parzen(samples, bandwidth, weights=weights, categorical=[0])
        given_values = parzen.condition(1, values)
        by_density = given_values.log_prob(double(CODES[0]).view(3, 1, 1, 1)).exp().movedim(0, -1)
        assert_close(given_values.category_probs(), by_density)
        return parzen.category_probs(), given_values.category_probs()

    lengths, values = double([[0.5, 0.3], [0.8, 0.6]]), double(range(7))[:, None] / 5
    leaves = [x.clone().requires_grad_() for x in (rows[:, 1], lengths, 1 + rows[:, 1], values)]
    assert [x.shape for x in probabilities(*leaves)] == [(2, 3), (7, 2, 3)]
    assert torch.autograd.gradcheck(probabilities, leaves, fast_mode=True)


def test_many_categories_need_no_table():
    count = 100_000  # whose square would take 80 GB
    codes = torch.arange(count).double()
    parzen = tp.Parzen(torch.stack([codes, codes], 1), [0.2, 1], categorical=[0], backend="torch")
    assert_close(parzen.category_probs(), torch.full_like(codes, 1 / count))
    assert parzen.support.check(parzen.sample((count,))).all()
    assert parzen.condition(1, 77.0).category_probs().argmax() == 77


@pytest.mark.parametrize("kernel", ["gaussian", "student"])
def test_boxes_hold_one_category_or_all(kernel, monkeypatch):
    monkeypatch.setattr(categories, "PART", 12)
    bounds = {"kg": (0, 31)}
    parzen = tp.Parzen(PETS, LENGTHS, bounds=bounds, kernel=kernel, backend="torch").marginal(
        ["kind", "kg", "tame"]
    )
    kinds, kg = ["cat", "dog", "fish", "cow"], np.linspace(3, 10, 17)
    found = parzen.box_prob({"kind": kinds, "kg": 3}, {"kind": kinds, "kg": 10})
    both = parzen.marginal(["kind", "kg"])
    expected = [integrate.romb(both.log_prob({"kind": x, "kg": kg}).exp(), 7 / 16) for x in kinds]
    assert_close(found, double(expected), atol=1e-6, rtol=0)
    assert_close(parzen.box_prob({"kg": 3}, {"kg": 10}), found.sum())
    assert parzen.box_prob(-INF, INF).item() == pytest.approx(1)
    with pytest.raises(ValueError, match="categories have no order"):
        parzen.box_prob({"kind": "cat"}, {"kind": "dog"})


@pytest.mark.parametrize("library", [pd, pl])
def test_labels_go_in_and_come_out(library):
    parzen = tp.Parzen(PETS, LENGTHS)
    assert parzen.categories == {
        "kind": ("cat", "dog", "fish"),
        "size": ("S", "M", "L"),
        "tame": (False, True),
    }
    assert pd.DataFrame(parzen.decode(parzen.samples)).to_dict() == PETS.to_dict()
    draws = parzen.sample((20,))
    frame = library.DataFrame(parzen.decode(draws))
    draws[:, 2] = draws[:, 2].round().clamp(0, 2)
    assert_close(parzen.log_prob(frame), parzen.log_prob(draws))
    kind = parzen.marginal("kind")
    assert kind.decode(kind.sample())["kind"].item() in kind.categories["kind"]
    assert_close(kind.log_prob(["cat", "dog", "fish"]).exp(), parzen.category_probs("kind"))

    other = math.exp(-0.5 / LENGTHS["kind"] ** 2)
    means = [
        np.average(PETS.kg, weights=np.where(PETS.kind == x, 1, other)) for x in ("cat", "dog")
    ]
    assert_close(parzen.condition("kind", ["cat", "dog"]).marginal("kg").mean, double(means))
    assert_close(parzen.condition("kind", "cat").marginal("kg").mean, double(means[0]))


@pytest.mark.parametrize("labels", [["S", "M", "L"], [10, 20, 30]])
def test_an_ordered_feature_is_its_rank(labels):
    pets = PETS.assign(size=PETS["size"].cat.rename_categories(labels))
    parzen, ranks = tp.Parzen(pets, LENGTHS), tp.Parzen(pets["size"].cat.codes * 1.0, 0.3)
    size = parzen.marginal("size")
    assert_close((size.mean, size.icdf(0.3)), (ranks.mean, ranks.icdf(0.3)))
    assert_close(size.cdf(labels), ranks.cdf([0, 1, 2]))
    assert size.cdf([-INF, INF]).tolist() == [0, 1]
    assert_close(parzen.category_probs("size"), ranks.cdf([-INF, 0.5, 1.5, INF]).diff())
    light, heavy = parzen.condition("kg", [1.0, 30.0]).category_probs("size")
    assert (light.argmax(), heavy.argmax(), heavy.sum()) == (0, 2, pytest.approx(1))
    with pytest.raises(ValueError, match="none of the ordered labels"):
        size.cdf(labels[0] * 5)


def test_what_has_no_meaning_is_refused():
    parzen = tp.Parzen(PETS, LENGTHS)
    for name in ("mean", "variance", "covariance_matrix"):
        with pytest.raises(NotImplementedError, match=r"'kind'; take marginal\(\['kg', 'size'\]\)"):
            getattr(parzen, name)
    for name in ("cdf", "icdf"):
        with pytest.raises(NotImplementedError, match="category_probs"):
            getattr(parzen.marginal("kind"), name)(0.5)
    for feature in (None, "kg"):
        with pytest.raises(ValueError, match="one of the categorical or ordered features"):
            parzen.category_probs(feature)
    with pytest.raises(ValueError, match="unknown category"):
        parzen.condition("kind", "cow")
    with pytest.raises(ValueError, match="no label's code"):
        parzen.decode(double([9, 1, 1, 1]))
    ball = tp.Parzen(PETS, LENGTHS, kernel="epanechnikov")
    for call in (lambda: ball.marginal(["kind", "kg"]), lambda: ball.condition("kg", 4)):
        with pytest.raises(NotImplementedError, match="no closed form"):
            call()


def test_25_bounded_features_are_taken_one_at_a_time():
    row, scale = double(np.linspace(0.02, 0.98, 25)), double(0.2)
    parzen = tp.Parzen(row[None], scale, bounds=(0, 1))
    alone = tp.Parzen(row[:, None, None], scale, bounds=(0, 1))  # one sample: they are independent
    assert parzen.support.check(parzen.sample((9,))).all()
    assert_close(parzen.covariance_matrix, alone.variance[:, 0].diag())
    assert_close(parzen.box_prob(0.1, 0.9).log(), alone.box_prob(0.1, 0.9).log().sum())
    last = parzen.condition(range(24), row[:24])
    assert_close(last.mean, alone.mean[24])
    assert_close(last.cdf([0.7]), alone.cdf([0.7])[24])
    assert_close(
        parzen.marginal(range(24)).log_prob(row[:24]), alone.log_prob(row[:, None])[:24].sum()
    )
