"""Entropy and mutual information with categorical features."""

import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import mutual_info_score

import torchparzen as tp

NORMAL_ENTROPY = math.log(2 * math.pi * math.e) / 2


def mixture(n, gap=1.5):
    """Three equally likely labels, a normal about a place for each, and their information."""
    labels = np.arange(n) % 3
    numbers = gap * labels + stats.norm.ppf((np.arange(n) // 3 + 0.5) / (n // 3))
    grid = np.linspace(-10, 20, 3001)
    density = stats.norm.pdf(grid[:, None], gap * np.arange(3)).mean(1)
    return labels, numbers, -(density * np.log(density)).sum() * 0.01 - NORMAL_ENTROPY


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_entropy_is_that_of_the_labels_plus_that_of_the_numbers_given_them(kernel):
    labels, numbers, _ = mixture(150)
    frame = pd.DataFrame({"x": numbers, "kind": np.array(["b", "c", "a"])[labels]})
    assert tp.entropy(frame, kernel=kernel) == pytest.approx(math.log(3) + NORMAL_ENTROPY, abs=0.1)
    assert tp.entropy(frame.kind, kernel=kernel) == pytest.approx(math.log(3), abs=0.02)


def test_a_single_category_adds_no_entropy_and_no_information():
    numbers = mixture(90)[1]
    both = tp.entropy(np.c_[numbers, np.full(90, 7)], categorical=[1])
    assert both == pytest.approx(tp.entropy(numbers).item(), abs=1e-9)
    assert tp.mutual_information(["a"] * 90, numbers) < 1e-9


def test_an_identifier_adds_the_log_of_its_count():
    numbers, weights = mixture(90)[1], np.stack([np.ones(90), 1 + np.arange(90) % 2])
    both = tp.entropy(np.c_[np.arange(90), numbers], categorical=[0], weights=weights)
    assert (both - tp.entropy(numbers, weights=weights) - math.log(90)).abs().max() < 0.01


@pytest.mark.parametrize("kernel", ["gaussian", "student", "epanechnikov"])
@pytest.mark.parametrize("bandwidth", [None, "scott", "given"])
def test_information_between_labels_and_numbers(kernel, bandwidth):
    labels, numbers, truth = mixture(120)
    if bandwidth == "given":
        bandwidth = [0.2, 1.1 if kernel == "epanechnikov" else 0.5]  # about as wide
    found = tp.mutual_information(
        labels, numbers, bandwidth, categorical=[0], kernel=kernel, backend="torch"
    )
    assert truth - 0.1 < found < truth + 0.05


@pytest.mark.parametrize("bandwidth", [None, "scott", 0.2])
def test_information_between_labels_is_near_that_of_their_table(bandwidth):
    a = np.arange(120) % 3
    b = np.where(np.arange(120) % 4 == 0, (a + 1) % 3, a)
    found = tp.mutual_information(pl.Series(a.astype(str)), [f"b{x}" for x in b], bandwidth)
    assert found == pytest.approx(mutual_info_score(a, b), abs=0.03)


def test_many_labels_are_no_copies_and_an_identifier_tells_nothing():
    labels = np.arange(120) % 20
    found = tp.mutual_information(labels, 7 * labels % 20, categorical=True)
    assert found == pytest.approx(math.log(20), abs=0.2)
    assert tp.mutual_information(np.arange(120), labels, categorical=True) < 1e-3


@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 999), st.permutations([-5, 0, 1, 2, 1000]))
def test_information_does_not_depend_on_the_names_of_labels(seed, names):
    random = np.random.default_rng(seed)
    labels = random.integers(5, size=50)
    x, y = labels + random.normal(size=(2, 50))
    first, second = (
        [
            tp.entropy(np.c_[x, codes], categorical=[1]),
            tp.mutual_information(np.c_[x, codes], y, categorical=[1]),
            tp.mutual_information(x, codes, categorical=[1]),
        ]
        for codes in (labels, np.array(names)[labels])
    )
    torch.testing.assert_close(first, second)


def test_every_way_to_name_the_labels_agrees():
    labels, numbers, _ = mixture(60)
    other, text = labels // 2, np.array(["z", "x", "y"])[labels]
    expected = tp.mutual_information(np.c_[numbers, other], labels, categorical=[1, 2])
    frame = pd.DataFrame({"x": numbers, "other": other, "text": text, "code": labels})
    for a, b, categorical in (
        (frame[["x", "other"]], frame.text[::-1], ["other"]),
        (frame[["x", "other"]], frame.code, ["other", "code"]),
        (torch.tensor(np.c_[numbers, other]), text, [1]),
        (frame[["x", "other"]].astype({"other": bool}), labels, [-1]),
    ):
        torch.testing.assert_close(tp.mutual_information(a, b, categorical=categorical), expected)


def test_a_batch_of_embeddings_gets_gradients_toward_their_labels():
    labels, numbers, _ = mixture(30, gap=1.5)
    x = torch.tensor(np.stack([numbers, -numbers]), dtype=torch.float32)[..., None].requires_grad_()
    text = np.array(["a", "b", "c"])[labels]
    before = tp.mutual_information(x, text)
    before.sum().backward()
    assert before.shape == (2,) and before.dtype == torch.float32
    assert (tp.mutual_information(x + 5 * x.grad, text) > before + 0.02).all()


def test_weights_of_labels_have_a_gradient():
    a = np.arange(60) % 2
    b = np.where(np.arange(60) < 10, 1 - a, a)
    weights = torch.ones(60, dtype=torch.float64, requires_grad=True)
    tp.mutual_information(a, b, categorical=True, weights=weights).backward()
    assert weights.grad[:10].max() < 0 < weights.grad[10:].min()
