"""`Parzen.modes` against dense grids of the oracle's density."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle

RANDOM = np.random.default_rng(0)
ROWS = np.r_[RANDOM.normal(size=(10, 2)), 3 + 0.5 * RANDOM.normal(size=(6, 2))]
WEIGHTS, FACTORS = RANDOM.uniform(0.3, 1, 16), np.exp(0.4 * RANDOM.normal(size=16))
TRIL = np.array([[0.5, 0], [0.3, 0.3]])


def modes(*arguments, **options):
    return tp.Parzen(*arguments, backend="torch", **options).modes()


def grid_peaks(log_density, low, high):
    """A grid's local maxima, polished, since a ridge that runs askew has false ones."""
    grid = np.stack(np.meshgrid(*np.linspace(low, high, 100).T, indexing="ij"), -1)
    logs = log_density(grid.reshape(-1, 2)).reshape(100, 100)
    peaks = grid[(logs == ndimage.maximum_filter(logs, 3, mode="nearest")) & (logs > -20)]
    around = np.mgrid[-3:4, -3:4].reshape(2, -1).T
    for step in [0.01] * 12 + [0.002] * 5 + [0.0004] * 5:
        near = (peaks[:, None] + step * around).clip(low, high)
        best = log_density(near.reshape(-1, 2)).reshape(len(peaks), -1).argmax(1)
        peaks = near[range(len(peaks)), best]
    return peaks


def distances(found, expected):
    return np.linalg.norm(np.asarray(found)[:, None] - expected, axis=-1)


@pytest.mark.parametrize("kernel", ["gaussian", "student", "exponential", "triweight"])
def test_modes_are_the_peaks_of_a_dense_grid(kernel):
    window = {"scale_tril": TRIL * (3 if kernel == "triweight" else 1), "per_sample": FACTORS}

    def log_density(x):
        return oracle.on_arrays(oracle.log_density, x, ROWS, kernel, WEIGHTS, **window)

    found = modes(ROWS, tp.Bandwidth(**window), kernel=kernel, weights=WEIGHTS).numpy()
    expected = grid_peaks(log_density, ROWS.min(0) - 1, ROWS.max(0) + 1)
    assert len(expected) > 2 and distances(found, expected).min(0).max() < 2e-3
    assert np.sort(distances(found, found), 1)[:, 1].min() > 0.05
    heights, turns = log_density(found), np.linspace(0, 2 * np.pi, 60)
    assert (np.diff(heights) <= 0).all()
    for step in 1e-4 * np.c_[np.cos(turns), np.sin(turns)]:
        assert (log_density(found + step) < heights).all()


def test_a_matrix_within_bounds_has_peaks_on_them():
    low, high = ROWS.min(0), ROWS.max(0)

    def log_density(x):
        return oracle.on_arrays(
            oracle.folded_log_density,
            x,
            ROWS,
            low.tolist(),
            high.tolist(),
            [False] * 2,
            1,
            scale_tril=TRIL,
        )

    found = modes(ROWS, tp.Bandwidth(scale_tril=TRIL), bounds=(low, high))
    apart = distances(found, grid_peaks(log_density, low, high))
    assert max(apart.min(0).max(), apart.min(1).max()) < 2e-3
    assert (np.minimum(found.numpy() - low, high - found.numpy()) < 1e-5).any()


def test_a_thin_ridge_and_its_mirror_image_are_climbed_to_the_top():
    window = tp.Bandwidth(scale_tril=[[0.2, 0], [0.2, 0.001]])
    found = modes([[0.3, 0.3], [0.4, 0.4]], window, bounds=([0, None], [1, None]))
    assert found[0].tolist() == pytest.approx([0.35, 0.35], abs=1e-6)
    assert (found[1:, 0].minimum(1 - found[1:, 0]) < 1e-6).all()  # where the two cross


def test_a_peak_across_the_cut_is_one():
    found = modes([355.0, 5.0, 180.0], 10.0, bounds=(0, 360), periodic=True)
    assert (found + 90) % 360 == pytest.approx([90, 270], abs=1e-4)


def test_a_sample_on_a_saddle_is_no_mode():
    rows = [[-1.5, 0], [0, 0], [1.5, 0]]
    found = modes(rows, 1.0, weights=[1, 0.01, 1])
    assert found.shape == (2, 2) and (found[:, 0].abs() > 1.4).all()


def test_a_peak_that_no_sample_climbs_to_is_found():
    assert sorted(modes([0.0, 1.5], 1.0, kernel="epanechnikov")) == pytest.approx(
        [0, 0.75, 1.5], abs=1e-6
    )


def test_a_flat_top_and_a_plateau_are_one_mode_each():
    assert modes([-1.0, 1.0], 1.0).tolist() == pytest.approx([0], abs=0.01)
    assert modes(np.arange(60.0), 2.0).shape == (1,)


def test_weightless_rows_are_no_peaks_and_light_ones_are():
    assert modes([0.0, 50, 99], 1.0, weights=[1, 0, 1e-9]).tolist() == pytest.approx([0, 99])


def test_directions():
    rows = np.array([[1, 0.1, 0], [1, -0.1, 0], [0, 0, -3]])
    expected = torch.tensor([[1.0, 0, 0], [0, 0, -1]]).double()
    assert_close(modes(rows, 0.2, spherical=True), expected, rtol=0, atol=1e-6)


def test_categories_lend_no_peaks_to_each_other():
    pets = pd.DataFrame({"kind": ["cat", "cat", "dog", "eel"], "kg": [3.5, 4.5, 20, 40]})
    parzen = tp.Parzen(pets, {"kind": 0.7, "kg": 1.0}, weights=[1, 1, 1, 0.5], backend="torch")
    found = parzen.decode(parzen.modes())
    assert found["kind"].tolist() == ["cat", "dog", "eel"]
    assert found["kg"] == pytest.approx([4, 20, 40])
    assert parzen.marginal("kind").mode == 0
    assert parzen.condition("kind", "dog").modes()[:, 0].tolist() == pytest.approx([20, 4, 40])


@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.floats(-9, 9), st.floats(-9, 9), st.floats(-1e7, 1e7))
def test_modes_follow_units_and_offsets(first, second, offset):
    units = 10 ** np.array([first, second])
    window = tp.Bandwidth(scale_tril=units[:, None] * TRIL, per_sample=FACTORS)
    expected = modes(ROWS, tp.Bandwidth(scale_tril=TRIL, per_sample=FACTORS))
    found = modes((ROWS + offset) * units, window).numpy() / units - offset
    assert found == pytest.approx(expected.numpy(), abs=1e-4)


def test_modes_leave_no_trace_in_any_mode_of_autograd():
    samples, state = torch.tensor([0.0, 1.0], requires_grad=True), torch.get_rng_state()
    found = modes(samples, 1.0)
    assert found.dtype == torch.float32 and not found.requires_grad and samples.grad is None
    with torch.inference_mode():
        assert torch.equal(modes(samples.clone(), 1.0), found)
    assert torch.equal(torch.get_rng_state(), state)


def test_batches_and_flat_kernels_are_refused():
    with pytest.raises(NotImplementedError, match="different numbers of modes"):
        modes(torch.randn(2, 5, 1), 1.0)
    with pytest.raises(NotImplementedError, match="flat steps"):
        modes(ROWS, 1.0, kernel="tophat")
