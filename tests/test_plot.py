import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot

import torchparzen as tp
from torchparzen import plot

AWKWARD = ["$\\price in $", "_hidden"]  # not mathematics, and not to be left out of a legend


@pytest.fixture
def ax():
    figure, ax = pyplot.subplots()
    yield ax
    figure.canvas.draw()
    pyplot.close(figure)


def test_a_curve_has_unit_mass_and_is_not_flattened_by_an_outlier(ax):
    values = pd.Series([*torch.randn(300).tolist(), 1e6], name=AWKWARD[0])
    assert plot.density(values, 0.3, ax=ax) is ax
    x, y = ax.lines[0].get_data()
    assert np.trapezoid(y, x) == pytest.approx(1, abs=0.01)
    assert ax.get_xlabel() == AWKWARD[0]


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
