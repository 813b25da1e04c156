"""Entropy and mutual information against closed forms, counting and their invariances."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import mutual_info_score
from torch.nn import functional
from torch.testing import assert_close

import torchparzen as tp
from torchparzen._kernels import KERNELS


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def correlated(correlation, *shape):
    a, noise = normal(2, *shape)
    return a, correlation * a + math.sqrt(1 - correlation**2) * noise


def sine(n):
    a, noise = normal(2, n)
    return a, (2 * a).sin() + 0.2 * noise


def information(*arguments, **options):
    return tp.mutual_information(*arguments, **options).item()


@pytest.mark.parametrize(
    ("correlation", "features", "margin"),
    [
        (0.99, 1, torch.clone),
        (0.8, 1, torch.exp),
        (0.6, 1, lambda x: (2 * x).exp()),
        (0.6, 4, torch.clone),
    ],
)
def test_information_of_correlated_normals(correlation, features, margin):
    a, b = map(margin, correlated(correlation, 2000, features))
    truth = -features / 2 * math.log(1 - correlation**2)
    assert information(a, b) == pytest.approx(truth, abs=0.05)


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_the_window_is_learned_for_a_noisy_sine(kernel):
    assert 1.0 < information(*sine(2000), kernel=kernel) < 1.15  # the truth, by integration
    assert 0.3 < information(*sine(2000), "scott", kernel=kernel) < 0.8


@pytest.mark.parametrize("kernel", KERNELS)
def test_independent_data_has_no_information(kernel):
    a, b = normal(2, 250, 8)
    assert 0 <= information(a, b, kernel=kernel, backend="torch") < 0.06
    wide = 1.5 / math.sqrt(KERNELS[kernel].variance(16))
    assert information(a, b, wide, kernel=kernel, backend="torch") == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize(("n", "d"), [(1000, 16), (64, 128), (30, 20), (2, 1)])
def test_many_features_do_not_make_information(n, d):
    assert 0 <= information(*normal(2, n, d)) < 0.05


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 1000),
    n=st.integers(5, 60),
    step=st.sampled_from([1e-6, 0.3, 2.0]),
    margin=st.sampled_from([torch.neg, torch.sinh, lambda x: (-9 * x).exp(), lambda x: x + 1e6]),
)
def test_information_depends_on_the_ranks_alone(seed, n, step, margin):
    a, noise = normal(2, n, 2, seed=seed)
    a, b = ((x / step).round() * step for x in (a, a[:, :1].abs() + 0.3 * noise[:, :1]))
    state, expected = torch.get_rng_state(), tp.mutual_information(a, b)
    assert torch.equal(torch.get_rng_state(), state)
    order = torch.from_numpy(np.random.default_rng(seed).permutation(n))
    constant = torch.cat([a, torch.full_like(b, 7)], 1)
    for pair in [(margin(a), b), (a, margin(b)), (b, a), (a[order], b[order]), (constant, b)]:
        assert_close(tp.mutual_information(*pair), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("agreement", [0, 0.6, 1])
def test_categories_give_the_information_of_their_counts(classes, agreement):
    rng = np.random.default_rng(0)
    a, other = rng.integers(classes, size=(2, 2000))
    b = np.where(rng.random(2000) < agreement, 7 * a % classes, other)
    assert information(a, b) == pytest.approx(mutual_info_score(a, b), abs=0.05)


def test_features_that_give_away_a_label():
    labels = torch.arange(600) % 6
    features = 10 * normal(6, 8, seed=1)[labels] + normal(600, 8)
    assert information(features, labels) == pytest.approx(math.log(6), abs=0.03)


def test_rounding_loses_little_and_float_noise_nothing():
    a, b = (x.round(decimals=1) for x in correlated(0.9, 1000))
    assert information(a, b) == pytest.approx(-math.log(0.19) / 2, abs=0.06)
    coin, offset = (a > 0) + 1.0, normal(1000, seed=1)
    assert information((coin + offset) - offset, b) == pytest.approx(information(coin, b))
    assert information(a, a.sin() ** 2 + a.cos() ** 2) == pytest.approx(0, abs=1e-9)
    assert information(0 * a, 0 * a) == pytest.approx(0, abs=1e-9)


def test_close_values_on_a_large_offset_are_not_one_tie():
    a, b = (x.float() for x in correlated(0.9, 1000))
    assert information(a + 1e6, b) == pytest.approx(information(a, b), abs=0.03)


def test_copies_of_rows_are_not_dependence():
    a, b = normal(2, 400).repeat(1, 3)
    assert information(a, b) < 0.02


def test_weights_change_the_distribution():
    a, b = normal(2, 3000)
    log_weights = -((a - b) ** 2) / 2  # to a correlation of one half
    assert information(a, b, log_weights=log_weights) == pytest.approx(0.144, abs=0.03)


@pytest.mark.parametrize("kernel", ["gaussian", "biweight"])
def test_batches_and_rows_of_no_weight(kernel):
    a, b = sine(90)
    b = torch.stack([b, b.round(), 0 * b])
    weights = normal(2, 1, 90).exp() * (normal(2, 1, 90, seed=1) > -0.5)
    found = tp.mutual_information(a, b[..., None], weights=weights, kernel=kernel)
    expected = [
        [information(a[w > 0], x[w > 0], weights=w[w > 0], kernel=kernel) for x in b]
        for w in weights[:, 0]
    ]
    assert_close(found, found.new_tensor(expected), atol=1e-6, rtol=0)


def test_a_periodic_feature_has_no_special_origin():
    a, b = sine(200)
    options = {"bounds": ([0, None], [8, None]), "periodic": [True, False]}
    assert information(a, b, **options) == pytest.approx(information(a + 4, b, **options))


def test_a_given_bandwidth_gives_the_textbook_ratio():
    a, b = correlated(0.7, 200)
    first, second = ((-((x[:, None] - x) ** 2) / 8).exp().fill_diagonal_(0) for x in (a, b))
    ratio = 199 * (first * second).sum(1) / first.sum(1) / second.sum(1)
    assert information(a, b, 2.0) == pytest.approx(ratio.log().mean().item(), abs=1e-4)


@pytest.mark.parametrize("margin", [torch.clone, torch.exp])
def test_the_gradient_is_that_of_the_true_information(margin):
    a, noise = normal(2, 2000)
    gain = torch.tensor(1.0, requires_grad=True)
    (slope,) = torch.autograd.grad(tp.mutual_information(a, margin(gain * a + noise)), gain)
    assert slope.item() == pytest.approx(0.5, rel=0.15)  # of log(1 + gain²) / 2


def test_a_mask_of_two_shades_is_pulled_into_place():
    def disc(shift):
        x, y = torch.meshgrid(*[torch.arange(24.0)] * 2, indexing="ij")
        return ((x - 12) ** 2 + (y - 12 - shift) ** 2 < 40).float()

    blend = torch.zeros((), requires_grad=True)
    moving = torch.lerp(disc(2), disc(1), blend)
    tp.mutual_information(disc(0).flatten(), moving.flatten()).backward()
    assert blend.grad > 0.01


def test_gradients_are_finite_on_awkward_columns():
    a = normal(80, 4).float().requires_grad_()
    weights = functional.relu(normal(80, seed=1)).float().requires_grad_()
    columns = torch.stack([a[:, 0].relu(), 0 * a[:, 1], a[:, 2].round(), a[:, 3]], 1)
    loss = tp.mutual_information(columns, a[:, 3].abs(), weights=weights)
    loss = loss + tp.entropy(columns, weights=weights)
    assert all(x.isfinite().all() and x.any() for x in torch.autograd.grad(loss, (a, weights)))


def test_vmap_gives_the_eager_values_and_gradients():
    a, b = sine(60)
    rows = torch.stack([b, b.round(), 0 * b]).requires_grad_()

    def loss(b):
        return tp.mutual_information(a, b) + tp.entropy(torch.stack([a, b], 1))

    expected = torch.stack([loss(x) for x in rows])
    (gradient,) = torch.autograd.grad(expected.sum(), rows)
    assert_close(torch.vmap(torch.func.grad_and_value(loss))(rows), (gradient, expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
@pytest.mark.parametrize("centre", [0, 3])
@pytest.mark.parametrize("features", [1, 2])
def test_entropy_never_rises_as_a_column_shrinks(dtype, kernel, centre, features):
    rows = normal(300, features).to(dtype)
    factors = [1, 1e-3, 1e-6, 1e-9, 1e-15, 1e-20, 1e-29, 1e-33, 1e-44, 1e-200, 1e-300, 0]
    shrunk = [torch.cat([rows[:, :-1], centre + x * rows[:, -1:]], 1) for x in factors]
    found = tp.entropy(torch.stack(shrunk), kernel=kernel, backend="torch")
    assert found.isfinite().all() and (found.diff() <= 0).all()
    assert (found[1] - found[0]).item() == pytest.approx(math.log(1e-3), abs=0.01)


def test_entropy_falls_as_a_rectified_unit_dies():
    rows = (normal(300, 1) - torch.linspace(0, 4, 12)[:, None, None]).relu()
    assert (tp.entropy(rows).diff() <= 0).all()


def test_entropy_of_ordinary_data_is_the_mean_leave_one_out_score():
    rows, weights = normal(3, 200, 4), normal(2, 1, 200).exp()
    expected = -(tp.loo_log_density(rows, weights=weights) * weights).sum(-1) / weights.sum(-1)
    assert_close(tp.entropy(rows, weights=weights), expected)


def test_a_dead_unit_leaves_the_gradient_of_the_others():
    rows = (normal(300, 2) * torch.tensor([1, 0])).requires_grad_()
    (gradient,) = torch.autograd.grad(tp.entropy(rows), rows)
    assert (gradient * rows).sum().item() == pytest.approx(1)  # H(c x) = H(x) + log c
    assert not gradient[:, 1].any()


def test_an_image_with_a_noisy_background_is_registered():
    x, y = torch.meshgrid(*[torch.linspace(-1, 1, 32).double()] * 2, indexing="ij")
    scene = (4 + (3 * x).sin() + y) * (x**2 / 0.3 + y**2 / 0.55 < 1)

    def moved(image, shift):
        grid = (torch.stack([y, x], -1) + shift)[None]
        return functional.grid_sample(image[None, None], grid, align_corners=True).flatten()

    truth, shift = torch.tensor([0.15, -0.1]), torch.zeros(2, requires_grad=True)
    fixed = moved(scene, truth).mul(1.5).cos() + 0.05 * normal(1024)
    noisy, optimiser = scene + 0.02 * normal(32, 32, seed=1), torch.optim.Adam([shift], lr=0.01)
    for _ in range(45):
        optimiser.zero_grad()
        (-tp.mutual_information(fixed, moved(noisy, shift))).backward()
        optimiser.step()
    assert_close(shift.detach(), truth, atol=0.015, rtol=0)
