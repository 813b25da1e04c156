import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy import stats

import torchparzen as tp
from torchparzen import plot

AWKWARD = ["$\\price in $", "_hidden"]  # not mathematics, and not to be left out of a legend


@pytest.fixture
def ax():
    figure, ax = pyplot.subplots()
    yield ax
    figure.canvas.draw()
    pyplot.close(figure)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def notes(ax):
    return [text.get_text() for text in ax.texts]


def mass(ax, low=-np.inf, high=np.inf):
    x, y = ax.lines[0].get_data()
    return np.trapezoid(y, x.clip(low, high))


def outer_area(ax):
    rings = [ring.T for ring in ax.collections[1].get_paths()[0].to_polygons()]
    return abs(sum(x[:-1] @ y[1:] - y[:-1] @ x[1:] for x, y in rings)) / 2


def test_a_curve_has_unit_mass_and_is_not_flattened_by_an_outlier(ax):
    values = pd.Series([*torch.randn(300).tolist(), 1e6], name=AWKWARD[0])
    assert plot.density(values, 0.3, ax=ax) is ax
    x, y = ax.lines[0].get_data()
    assert np.trapezoid(y, x) == pytest.approx(1, abs=0.01)
    assert ax.get_xlabel() == AWKWARD[0]
    assert notes(ax) == ["0.33% of the mass lies further out"]


def test_contours_enclose_their_probability(ax):
    plot.density(tp.Parzen([[0.0, 0.0]], 1), ax=ax, levels=[0.5, 0.9], show_samples=False)
    radii = [np.median(np.hypot(*path.vertices.T)) for path in ax.collections[1].get_paths()]
    assert 1 - np.exp(-np.square(radii) / 2) == pytest.approx([0.9, 0.5], abs=0.01)


def test_the_likelihood_curve_peaks_at_the_learned_bandwidth(ax):
    samples = torch.randn(100).double()
    fit = tp.learn_bandwidth(samples)
    sizes, values = plot.bandwidth_curve(samples, ax=ax).lines[0].get_data()
    assert sizes[values.argmax()] == pytest.approx(fit.bandwidth.scale.item(), rel=0.1)
    ax.clear()
    assert plot.history(fit, ax=ax).lines[0].get_ydata().tolist() == fit.history.tolist()


def test_decision_regions(ax):
    frame = pd.DataFrame([[0, 0], [1, 1], [8, 0], [9, 1]], columns=AWKWARD)
    classifier = tp.sklearn.ParzenClassifier(1.0).fit(frame, np.repeat(AWKWARD, 2))
    image = plot.decision_regions(classifier, ax=ax).images[0].get_array()
    assert np.array_equal(image[150, 0], ax.collections[0].get_facecolor()[0])
    assert np.array_equal(image[150, -1], ax.collections[1].get_facecolor()[0])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == AWKWARD


def test_three_features_are_refused():
    with pytest.raises(ValueError, match="marginal"):
        plot.density(torch.randn(9, 3))


def test_heavy_rows_and_narrow_peaks_are_shown(ax):
    values, weights = torch.cat([torch.randn(990), torch.full((10,), 1e4)]), [1] * 990 + [99] * 10
    x, y = plot.density(values, 0.3, weights=weights, ax=ax).lines[0].get_data()
    assert x[y.argmax()] == pytest.approx(1e4, abs=0.3)
    assert y.max() == pytest.approx(0.5 / 0.3 / np.sqrt(2 * np.pi), rel=0.15)


@pytest.mark.parametrize("features", [1, 2])
def test_a_far_group_is_shown(ax, features):
    rows = 2 * normal(2000, features) + np.where(np.arange(2000) % 100, 50, 120)[:, None]
    plot.density(rows, ax=ax)
    assert ax.get_xlim()[1] > rows[:, 0].max() and not notes(ax)
    if features == 1:
        assert mass(ax, 110, 130) == pytest.approx(0.01, rel=0.1)
    else:
        assert (ax.collections[-1].get_offsets()[:, 1] > 110).sum() == 20


@pytest.mark.parametrize("n", [1000, 20_000])
def test_a_peaked_and_skewed_curve_has_its_mass_in_place(ax, n):
    plot.density(stats.lognorm(2).ppf((np.arange(n) + 0.5) / n), ax=ax)
    assert mass(ax, 0, 1) == pytest.approx(0.5, abs=0.03)
    assert mass(ax, high=0) < 0.02
    heights, edges, _ = ax.patches[0].get_data()
    assert heights.max() > 0.5 and heights @ np.diff(edges) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("thickness", [0.1, 0.001])
def test_a_thin_cloud_has_a_thin_contour(ax, thickness):
    a, noise = normal(2, 2000)
    plot.density(np.stack([a, -a + thickness * noise], 1), ax=ax)
    assert outer_area(ax) == pytest.approx(np.pi * stats.chi2(2).ppf(0.95) * thickness, rel=0.2)


def test_narrow_peaks_far_apart_keep_their_contours(ax):
    plot.density([[0, 0], [1e3, 2e3]], 0.01, levels=[0.9], ax=ax)
    assert outer_area(ax) == pytest.approx(2 * np.pi * stats.chi2(2).ppf(0.9) * 1e-4, rel=0.05)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    n=st.integers(2, 120),
    tails=st.sampled_from([0.5, 1, 30]),
    bandwidth=st.sampled_from([None, 0.001, 1]),
    kernel=st.sampled_from(["gaussian", "exponential", "biweight"]),
)
def test_the_curve_and_its_note_account_for_all_the_mass(n, tails, bandwidth, kernel):
    values, ax = np.random.default_rng(n).standard_t(tails, n), Figure().subplots()
    plot.density(values, bandwidth, kernel=kernel, backend="torch", ax=ax)
    noted = sum(float(note.split("%")[0]) for note in notes(ax)) / 100
    assert mass(ax) + noted == pytest.approx(1, abs=0.015)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("features", [1, 2])
@pytest.mark.parametrize("values", [[1, 2], [1, 2, 5], [0] * 20 + [1], [0, 1] * 6, [*range(9)]])
def test_tiny_data_is_drawn_without_a_word(ax, capfd, values, features):
    plot.density(np.stack([values] * features, 1), ax=ax)
    assert ax.get_xlim()[0] < min(values) and max(values) < ax.get_xlim()[1]
    assert capfd.readouterr() == ("", "")


def test_many_rows_are_thinned_by_weight_for_learning(ax):
    values = np.append(normal(30_000), 50 + 0.01 * normal(200))
    plot.density(values, weights=np.where(values > 40, 150, 1), ax=ax)
    assert mass(ax, 49.95, 50.05) == pytest.approx(0.5, abs=0.02)


def test_whole_numbers_leave_no_gaps_in_the_histogram(ax):
    heights, edges, _ = plot.density([0, 1, 1, 2] * 50, ax=ax).patches[0].get_data()
    assert heights[np.searchsorted(edges, [0.4, 0.6, 1.4, 1.6]) - 1] == pytest.approx(
        [0.25, 0.5, 0.5, 0.25]
    )


@pytest.mark.parametrize("features", [1, 2])
def test_a_second_plot_keeps_the_first_in_view_and_labels_stay_text(ax, features):
    for shift, label in enumerate([*AWKWARD, 0]):
        plot.density(normal(30, features) + 100 * shift, 1, label=label, ax=ax)
    assert ax.get_xlim()[0] < 0 and ax.get_xlim()[1] > 200
    shown = [text.get_text().replace("\\$", "$").strip("\u200b") for text in ax.legend().texts]
    assert shown == [*AWKWARD, "0"]


def test_decision_regions_resolve_a_narrow_class_and_own_up_to_an_outlier(ax):
    rows = np.concatenate([1000 * normal(299, 2), [[1e9, 0]], 77 + 0.01 * normal(100, 2)])
    labels = np.repeat([0, 1], [300, 100])
    classifier = tp.nn.ParzenClassifier(rows, labels, 0.1)
    image = plot.decision_regions(classifier, ax=ax).images[0]
    colour = image.get_cursor_data(type("Event", (), {"xdata": 77, "ydata": 77}))
    assert np.array_equal(colour, [*ax.collections[1].get_facecolor()[0, :3], 0.25])
    assert notes(ax) == ["0.25% of the data lies further out"]


def test_the_likelihood_curve_reaches_a_maximum_far_below_scotts_rule(ax):
    sizes, values = plot.bandwidth_curve(normal(200) + [0, 1e4] * 100, ax=ax).lines[0].get_data()
    assert 0.2 < sizes[values.argmax()] < 0.8
