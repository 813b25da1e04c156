"""Categories in the scikit-learn estimators and in the plots."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import torchparzen as tp
from tests import oracle
from torchparzen import plot
from torchparzen.sklearn import KernelDensity, KNeighborsDensity, ParzenClassifier

RANDOM, KINDS = np.random.default_rng(0), ["$\\cat $", "_dog", "fish"]  # not mathematics, or hidden
CODES = RANDOM.integers(0, 3, 60)
ROWS = np.c_[CODES, RANDOM.normal(3 * CODES), RANDOM.random(60) < 0.3]
FRAME = pd.DataFrame({"kind": np.array(KINDS)[CODES], "kg": ROWS[:, 1], "tame": ROWS[:, 2] > 0})
SIZES = pd.Categorical.from_codes(CODES, ["S", "M", "L"], ordered=True)
CLASSES = ROWS[:, 1] + RANDOM.normal(0, 0.3, 60) > 3
WITH_A_COW = FRAME.assign(kind=["cow", *FRAME.kind[1:]])
FORMS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "objects": lambda frame: frame.to_numpy(),
}


@pytest.fixture
def ax():
    ax = Figure(figsize=(4, 3), dpi=30).subplots()
    yield ax
    ax.figure.draw_without_rendering()


def expected_scores(features, length, x=ROWS):
    x, rows = (torch.tensor(a[:, features]) for a in (x, ROWS))
    coded = [place for place, k in enumerate(features) if k != 1]
    return oracle.mixed_log_density(x, rows, coded, scale=rows.new_tensor(length)).numpy()


@pytest.mark.parametrize("form", FORMS)
def test_a_mixed_table_is_scored_and_drawn(form):
    table = FORMS[form](FRAME)
    fitted = pickle.loads(pickle.dumps(clone(KernelDensity(bandwidth=0.4)).fit(table)))
    assert_allclose(fitted.score_samples(table), expected_scores([0, 1, 2], 0.4))
    draws = fitted.sample(200, random_state=0)
    assert type(draws) is type(table)
    assert set(np.asarray(draws[:, 0] if form == "objects" else draws["kind"])) == set(KINDS)
    assert np.isfinite(fitted.score_samples(draws)).all()


def test_draws_keep_the_category_dtypes():
    frame = FRAME.assign(size=SIZES, kind=FRAME.kind.astype("category"))
    assert KernelDensity().fit(frame).sample(1).dtypes.equals(frame.dtypes)
    enum = pl.from_pandas(FRAME).cast({"kind": pl.Enum(KINDS[::-1])})
    assert KernelDensity().fit(enum).sample(1).schema == enum.schema
    arrow = KernelDensity().fit(pa.Table.from_pandas(frame)).sample(1)
    assert arrow.to_pandas().dtypes.equals(frame.dtypes)


def test_numbers_can_be_listed_as_categories():
    named = pd.DataFrame(ROWS, columns=FRAME.columns)
    for rows, listed in ((ROWS, [0, 2]), (named, ["kind", "tame"])):
        fitted = KernelDensity(bandwidth=0.4, categorical=listed).fit(rows)
        assert_allclose(fitted.score_samples(rows), expected_scores([0, 1, 2], 0.4))
        assert set(np.asarray(fitted.sample(99, 0))[:, 0]) == {0, 1, 2}
        classifier = ParzenClassifier(0.4, categorical=listed).fit(rows, CLASSES)
        expected = ParzenClassifier(0.4).fit(FRAME, CLASSES).predict_proba(FRAME)
        assert_allclose(classifier.predict_proba(rows), expected)


def test_a_new_category_has_no_density_but_spoils_no_search():
    fitted = KernelDensity(bandwidth=0.4).fit(FRAME)
    assert fitted.score_samples(WITH_A_COW)[0] == -np.inf
    with pytest.warns(UserWarning, match="1 of 60 rows .* row 0 does in column 'kind'"):
        total = fitted.score(WITH_A_COW)
    assert_allclose(total, expected_scores([1, 2], 0.4)[0] + fitted.score(FRAME[1:]))
    search = GridSearchCV(KernelDensity(), {"bandwidth": [0.01, 0.5, 9]}, cv=2)
    with pytest.warns(UserWarning, match="did not see"):
        assert search.fit(WITH_A_COW).best_params_ == {"bandwidth": 0.5}
    declared = WITH_A_COW.astype({"kind": "category"})
    assert np.isfinite(cross_val_score(fitted, declared, cv=2)).all()  # and with no warning


@pytest.mark.parametrize("column", [FRAME.kind, SIZES])
def test_a_row_with_a_new_category_is_classified_by_its_other_features(column):
    fitted = ParzenClassifier(0.4, priors=[1, 3]).fit(FRAME.assign(kind=column), CLASSES)
    blind = clone(fitted).fit(FRAME[["kg", "tame"]], CLASSES)
    queries = FRAME.assign(kind=["cow"] * 30 + list(column[30:]))
    found = fitted.predict_proba(queries)
    assert_allclose(found[:30], blind.predict_proba(FRAME[["kg", "tame"]])[:30])
    assert_allclose(found[30:], fitted.predict_proba(queries[30:]))
    alone = clone(fitted).fit(pd.DataFrame({"kind": column}), CLASSES)
    assert_allclose(alone.predict_proba(queries[["kind"]][:1]), [[0.25, 0.75]])


def test_a_category_without_weight_is_not_seen():
    weights = np.arange(60) > 0
    for estimator in (KernelDensity(bandwidth=0.4), ParzenClassifier(0.4)):
        weighted = clone(estimator).fit(WITH_A_COW, CLASSES, sample_weight=weights)
        expected = estimator.fit(FRAME[1:], CLASSES[1:]).score(FRAME, CLASSES)
        assert_allclose(weighted.score(FRAME, CLASSES), expected)


def test_learning_in_a_pipeline():
    scale = make_column_transformer((StandardScaler(), ["kg"]), remainder="passthrough")
    pipeline = make_pipeline(scale, ParzenClassifier()).fit(WITH_A_COW[20:], CLASSES[20:])
    assert pipeline.score(WITH_A_COW[:20], CLASSES[:20]) >= 0.85
    assert KernelDensity(bandwidth="learn").fit(FRAME).bandwidth_[0] < 0.5  # the kind tells much


def test_the_estimators_say_what_is_wrong():
    with pytest.raises(ValueError, match="column 'kind', but the neighbours"):
        KNeighborsDensity().fit(FRAME)
    ranked = FRAME[["kg"]].assign(size=SIZES)
    assert_allclose(
        KNeighborsDensity().fit(ranked).score_samples(ranked),
        tp.knn_log_density(ROWS[:, 1::-1], ROWS[:, 1::-1], 8),
    )
    fitted = KernelDensity().fit(FRAME)
    for bad, cause in [
        (FRAME.assign(kind=FRAME.kind.where(FRAME.index != 5)), "row 5 of column 'kind'"),
        (FRAME.assign(kg=np.nan), "NaN"),
    ]:
        for call in (fitted.score_samples, KernelDensity().fit):
            with pytest.raises(ValueError, match=cause):
                call(bad)
    with pytest.raises(ValueError, match="same order"):
        fitted.score_samples(FRAME[["kg", "kind", "tame"]])


def tick_texts(axis):
    assert not any(text.get_parse_math() for text in axis.get_ticklabels())
    return [text.get_text() for text in axis.get_ticklabels()]


def test_bars_stand_beside_the_observed_shares(ax):
    plot.density(FRAME.kind, 0.8, ax=ax)
    smooth, observed = (bars.datavalues for bars in ax.containers)
    assert_allclose(smooth, np.exp(expected_scores([0], 0.8, np.arange(3.0)[:, None])))
    assert_allclose(observed, np.bincount(CODES) / 60)
    assert (tick_texts(ax.xaxis), ax.get_xlabel()) == (KINDS, "kind")
    plot.density(["fish", "ant"], 0.1, ax=ax, show_samples=False)
    assert tick_texts(ax.xaxis) == [*KINDS, "ant"]
    assert [round(bar.get_center()[0]) for bar in ax.containers[-1]] == [3, 2]
    edges = sorted((bar.get_x(), bar.get_x() + bar.get_width()) for bar in ax.patches)
    assert (np.diff(np.ravel(edges)) > -1e-9).all()


def test_each_category_has_a_curve_whose_area_is_its_probability(ax):
    parzen = tp.Parzen(FRAME[["kind", "kg"]], 0.5, backend="torch")
    plot.density(parzen, ax=ax)
    areas = [np.trapezoid(*line.get_data()[::-1]) for line in ax.lines]
    assert_allclose(areas, parzen.category_probs(), atol=1e-3)
    texts = [text.get_text() for text in ax.get_legend().get_texts()]
    assert texts == ["\\$\\cat \\$", "\N{ZERO WIDTH SPACE}_dog", "fish"]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("kg", "density")


def test_two_categorical_features_make_a_table(ax):
    plot.density(FRAME[["kind", "tame"]], 0.5, ax=ax)
    cells = np.array([[kind, 0.0, tame] for tame in (0, 1) for kind in range(3)])
    assert_allclose(ax.images[0].get_array().ravel(), np.exp(expected_scores([0, 2], 0.5, cells)))
    assert (tick_texts(ax.xaxis), tick_texts(ax.yaxis)) == (KINDS, ["False", "True"])


def test_ordered_labels_are_ticks(ax):
    plot.density(pd.Series(SIZES), 0.2, ax=ax, backend="torch")
    assert (tick_texts(ax.xaxis), ax.get_xticks().tolist()) == (["S", "M", "L"], [0, 1, 2])


def test_of_many_categories_the_commonest_are_shown(ax):
    rows = np.c_[np.r_[[70] * 20, :80], np.arange(100)]
    plot.density(rows[:, 0], 0.1, categorical=[0], ax=ax)
    assert tick_texts(ax.xaxis)[:2] == ["70", "0"]
    assert [text.get_text() for text in ax.texts] == ["56% of the mass lies in 56 other categories"]
    ax.clear()
    plot.density(rows, [0.1, 9], categorical=[0], ax=ax, backend="torch", show_samples=False)
    assert [line.get_label() for line in ax.lines][::10] == ["70", "mean of 70 others"]


def test_decision_regions_give_each_category_a_strip(ax):
    classifier = ParzenClassifier(0.4).fit(FRAME[["kg", "kind"]], CLASSES)
    plot.decision_regions(classifier, ax=ax)
    assert (tick_texts(ax.yaxis), ax.get_ylim()) == (KINDS, (-0.5, 2.5))
    assert_allclose(ax.collections[1].get_offsets()[:, 1].round(), CODES[CLASSES])
    colours = ax.images[0].get_array()
    assert len(colours) == 3
    assert (colours[:, 0] != colours[:, -1]).any(-1).all()


def test_a_new_category_does_not_sink_the_bandwidth_curve(ax):
    plot.bandwidth_curve(FRAME, WITH_A_COW, bandwidths=[0.4], ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), expected_scores([0, 1, 2], 0.4)[1:].mean())
