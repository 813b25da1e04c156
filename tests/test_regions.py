"""`log_level`, `grid`, and `box_prob` with a full matrix, against closed forms and SciPy."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle

INF = np.inf
RANDOM = np.random.default_rng(0)
ROWS, WEIGHTS, FACTORS = RANDOM.uniform(size=(3, 5)), np.array([0.6, 0.3, 0.1]), [1, 0.4, 2]
TRIL = np.array([[0.3, 0], [0.25, 0.1]])


def parzen(*arguments, **options):
    return tp.Parzen(*arguments, backend="torch", **options)


def total(grid):
    axes, density = grid
    for axis in axes[::-1]:
        density = torch.trapezoid(density, axis)
    return density


@pytest.mark.parametrize("d", [1, 6])
def test_levels_of_a_batch_of_gaussians_hold_their_mass(d):
    masses, lengths = np.array([[0.1], [0.5], [0.99]]), np.array([1e-3, 20])
    window, state = tp.Bandwidth(scale=lengths[:, None]), torch.get_rng_state()
    levels = parzen(np.ones((1, d)), window).log_level(masses)
    peaks = -d * np.log(lengths * np.sqrt(2 * np.pi))
    held = stats.chi2(d).cdf(2 * (peaks - levels.numpy()))
    assert (np.abs(held - masses) < 4 * np.sqrt(masses * (1 - masses) / 2**16)).all()
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(parzen(np.ones((1, d)), window).log_level(masses), levels)


def test_a_level_holds_its_mass_on_a_bounded_grid():
    window = tp.Bandwidth(scale_tril=TRIL / 2, per_sample=FACTORS)
    bounded = parzen(ROWS[:, :2], window, weights=WEIGHTS, bounds=(0, None))
    axes, density = bounded.grid()
    assert total((axes, density * (density.log() >= bounded.log_level(0.8)))) == pytest.approx(
        0.8, abs=0.007
    )


def test_levels_of_steps_conditionals_and_all_the_mass():
    kinds = parzen(pd.Series(list("aaaaaabbbc")), 0.1)
    inside = kinds.log_prob(["a", "b", "c"]) >= kinds.log_level([[0.5], [0.8], [1]])
    assert inside.sum(1).tolist() == [1, 2, 3]
    given = parzen(np.zeros((1, 2)), 1.0).condition(0, [0.0, 5.0])
    assert given.log_level(0.95).tolist() == pytest.approx([stats.norm.logpdf(1.96)] * 2, abs=0.06)


@pytest.mark.parametrize("mass", [0, 95, np.nan])
def test_a_mass_that_is_no_share_is_refused(mass):
    with pytest.raises(ValueError, match="mass"):
        parzen([0.0], 1.0).log_level(mass)


@pytest.mark.parametrize("d", [1, 2, 3])
def test_a_grid_is_even_and_holds_the_density(d):
    counts = [40, 36, 32][:d]
    axes, density = grid = parzen(ROWS[:, :d], 0.4, weights=WEIGHTS).grid(counts)
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, d)
    expected = oracle.on_arrays(oracle.log_density, points, ROWS[:, :d], weights=WEIGHTS, scale=0.4)
    assert_close(density.log(), torch.tensor(expected).view(counts))
    assert all(axis.diff().std() < 1e-12 for axis in axes) and 0.999 < total(grid) < 1.001


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    far=st.sampled_from([0, 30, 1e3, 1e7]),
    kernel=st.sampled_from(["gaussian", "student", "exponential", "biweight"]),
    low=st.sampled_from([None, 0]),
    unit=st.sampled_from([1e-9, 1, 1e9]),
)
def test_a_grid_covers_the_mass_however_far_it_lies(far, kernel, low, unit):
    rows = unit * np.append(ROWS, far + ROWS[0])
    estimate = parzen(rows, 0.2 * unit, kernel=kernel, bounds=(low, None))
    (x,), _ = grid = estimate.grid()
    assert len(x) == 256 and (x.diff() > 0).all() and (low is None or x[0] == low)
    assert estimate.box_prob(x[0], x[-1]) > 0.999 and total(grid) == pytest.approx(1, abs=0.02)


def test_grids_of_batches_categories_and_directions():
    batch = parzen(np.stack([ROWS[:, :2], 3 + ROWS[:, 2:4]]), 0.3).expand((3, 2)).grid(40)
    assert_close(total(batch), torch.ones(3, 2).double(), atol=0.01, rtol=0)
    (codes, x), density = parzen([[7, 0.0], [2, 1], [2, 3]], [0.1, 0.5], categorical=[0]).grid()
    assert codes.tolist() == [2, 7]
    assert torch.trapezoid(density, x).tolist() == pytest.approx([2 / 3, 1 / 3], abs=1e-3)
    axes, density = parzen(ROWS[:, :3] - 0.5, 0.4, spherical=True).grid(64)
    assert total((axes, density * axes[1].cos())) == pytest.approx(1, abs=0.005)


def test_grids_that_cannot_be_made_are_refused():
    with pytest.raises(NotImplementedError, match="marginal"):
        parzen(ROWS, 1.0).grid()
    for points in (1, 2.5, [8] * 3):
        with pytest.raises(ValueError, match="points"):
            parzen(ROWS[:, :2], 1.0).grid(points)
    with pytest.raises(MemoryError):
        parzen(ROWS[:, :3], 1.0).grid(10**6)


def one_factor_mass(loadings, low, high):
    """Given their common factor the features are independent, which leaves one integral."""
    rest = np.sqrt(1 - loadings**2)

    def at(z):
        ends = stats.norm._cdf((np.stack([low, high]) - loadings * z) / rest)
        return np.prod(ends[1] - ends[0]) * stats.norm._pdf(z)

    edges = (np.stack([low, high]) + np.array([-8, 0, 8])[:, None, None] * rest) / loadings
    return integrate.quad(at, -9, 9, points=edges[abs(edges) < 9], limit=500, epsabs=1e-11)[0]


@settings(max_examples=15, derandomize=True, deadline=None)
@given(d=st.sampled_from([2, 3, 3, 5]), digits=st.floats(0.3, 10), seed=st.integers(0, 99))
def test_tilted_boxes_keep_their_tolerance_at_any_correlation(d, digits, seed):
    random = np.random.default_rng(seed)
    loadings = random.choice([-1, 1], d) * (1 - 10 ** -(digits * random.uniform(0.5, 1, d)))
    low = np.where(random.uniform(size=d) < 0.3, -INF, -random.uniform(0, 2, d))
    high = 0.2 + 10 ** (-digits / 2) * random.uniform(size=d)  # nearly tied, which is the hardest
    matrix = np.outer(loadings, loadings) + np.diag(1 - loadings**2)
    found = parzen(np.zeros((1, d)), tp.Bandwidth.from_covariance(matrix)).box_prob(low, high)
    expected = one_factor_mass(loadings, low, high)
    assert found.item() == pytest.approx(expected, abs=1e-8 if d <= 3 else 1e-3)


def scipy_mass(rows, matrix, low, high):
    masses = [
        stats.multivariate_normal(row, matrix * factor**2, seed=0).cdf(high, lower_limit=low)
        for row, factor in zip(rows, FACTORS, strict=True)
    ]
    return WEIGHTS @ masses


@pytest.mark.parametrize("d", [2, 3, 4])
def test_a_batch_of_tilted_boxes_agrees_with_scipy(d):
    rows, root = ROWS[:, :d], 0.2 * np.random.default_rng(d).normal(size=(2, d, d))
    matrices, low = root @ root.mT + 0.01 * np.eye(d), np.array([-INF, 0.1, 0, 0.2][:d])
    window = tp.Bandwidth(scale_tril=np.linalg.cholesky(matrices), per_sample=FACTORS)
    estimate = parzen(rows, window, weights=WEIGHTS)
    found = estimate.box_prob(low, np.array([0.8, np.nan])[:, None, None].repeat(d, 2))
    expected = [scipy_mass(rows, matrix, low, np.full(d, 0.8)) for matrix in matrices]
    assert found[0].tolist() == pytest.approx(expected, abs=1e-4) and found[1].isnan().all()
    assert estimate.box_prob(-INF, INF).tolist() == pytest.approx([1, 1])


def test_features_without_limits_cost_no_accuracy():
    matrix = 0.1 * (np.eye(5) + 1)
    window = tp.Bandwidth(scale_tril=np.linalg.cholesky(matrix), per_sample=FACTORS)
    found = parzen(ROWS, window, weights=WEIGHTS).box_prob(-INF, [INF, 0.5, INF, 0.4, INF])
    expected = scipy_mass(ROWS[:, [1, 3]], matrix[:2, :2], [-INF] * 2, [0.5, 0.4])
    assert found.item() == pytest.approx(expected, abs=1e-10)


def test_tilted_boxes_within_bounds_and_with_categories():
    rows, window = ROWS[:, :2], tp.Bandwidth(scale_tril=TRIL)
    bounded = parzen(rows, window, bounds=(0, 1), periodic=[True, False])
    nodes, weights = np.polynomial.legendre.leggauss(24)
    points = np.array(list(itertools.product((0.25 * nodes + 1.05) % 1, 0.2 * nodes + 0.2)))
    logs = oracle.on_arrays(
        oracle.folded_log_density, points, rows, [0, 0], [1, 1], [True, False], 3, scale_tril=TRIL
    )
    expected = np.exp(logs) @ np.outer(weights, weights).ravel() * 0.25 * 0.2
    assert bounded.box_prob([0.8, -1], [1.3, 0.4]).item() == pytest.approx(expected, abs=1e-8)
    with_kind = tp.Bandwidth(scale_tril=torch.block_diag(torch.tensor(TRIL), torch.tensor(0.1)))
    mixed = parzen(np.c_[rows, [0, 1, 1]], with_kind, categorical=[2])
    expected = parzen(rows[1:], window).box_prob(0, 0.7) * 2 / 3
    assert_close(mixed.box_prob([0, 0, 1], [0.7, 0.7, 1]), expected)


@pytest.mark.parametrize("d", [2, 3, 4])
def test_tilted_boxes_have_gradients_in_everything(d):
    def mass(rows, tril, factors, weights, high):
        window = tp.Bandwidth(scale_tril=tril.tril(), per_sample=factors)
        return parzen(rows, window, weights=weights).box_prob([-INF, *[0.1] * (d - 1)], high)

    given = (ROWS[:, :d], 0.2 * (np.eye(d) + 1), FACTORS, WEIGHTS + 0.01, np.full(d, 0.9))
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in given]
    ways = [torch.randn_like(x) for x in leaves]
    slope = sum(
        (g * way).sum()
        for g, way in zip(torch.autograd.grad(mass(*leaves), leaves), ways, strict=True)
    )
    ahead, behind = (
        mass(*(x.detach() + h * way for x, way in zip(leaves, ways, strict=True)))
        for h in (1e-3, -1e-3)
    )
    assert slope.item() == pytest.approx((ahead - behind).item() / 2e-3, rel=0.005)
    if d == 2:
        assert torch.autograd.gradcheck(mass, leaves, fast_mode=True)
        assert torch.autograd.gradgradcheck(mass, leaves, fast_mode=True)
