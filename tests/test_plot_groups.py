import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure

import torchparzen as tp
from tests import oracle
from torchparzen import plot

NAMES = ["$\\price in $", "_hidden", "plain"]
KINDS = np.tile(NAMES, 7)[::-1]
COLUMNS = {"x": np.random.default_rng(0).normal(size=21) + np.arange(21) % 3, "$kind$": KINDS}
FRAME = pd.DataFrame(COLUMNS)


def drawn(*arguments, **options):
    return plot.density(*arguments, ax=Figure().subplots(), backend="torch", **options)


def legend(ax):
    return [text.get_text().replace("\\$", "$").strip("\u200b") for text in ax.get_legend().texts]


@pytest.mark.parametrize(
    ("samples", "groups"),
    [
        (FRAME, "$kind$"),
        (pl.DataFrame(COLUMNS), "$kind$"),
        (pa.table(COLUMNS), "$kind$"),
        (FRAME.x, FRAME["$kind$"][::-1]),
        (COLUMNS["x"], KINDS.tolist()),
    ],
)
def test_each_group_has_the_curve_of_its_rows(samples, groups):
    weights = 1.0 + np.arange(21)
    ax = drawn(samples, 0.5, groups=groups, weights=weights)
    assert legend(ax) == NAMES and len({line.get_color() for line in ax.lines}) == 3
    for line, name in zip(ax.lines, NAMES, strict=True):
        (x, y), own = line.get_data(), name == KINDS
        logs = oracle.on_arrays(
            oracle.log_density, x[:, None], COLUMNS["x"][own, None], weights=weights[own], scale=0.5
        )
        assert y == pytest.approx(np.exp(logs))


def test_groups_of_contours_share_one_plain_legend():
    frame = FRAME.assign(y=FRAME.x[::-1].to_numpy())
    ax = drawn(frame, 0.5, groups="$kind$", color=dict(zip(NAMES, "rgb", strict=True)))
    assert legend(ax) == [*NAMES, "encloses 50%", "encloses 95%"]
    assert [line.get_color() for line in ax.lines] == list("rgb")
    title = ax.get_legend().get_title()
    assert title.get_text() == "$kind$" and not title.get_parse_math()
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x", "y")
    ax.get_legend().get_window_extent()  # which would parse any mathematics


def test_each_group_has_its_own_rule_and_a_lone_row_that_of_all():
    rows, kinds = np.array([0, 1, 2, 10, 30, 50, 7.0]), list("aaabbbc")
    ax = drawn(rows, "scott", groups=pd.Categorical(kinds, list("cbad")))
    assert legend(ax) == list("cba")
    for line, own, source in zip(
        ax.lines, [rows[6:], rows[3:6], rows[:3]], [rows, None, None], strict=True
    ):
        window = tp.select_bandwidth(own if source is None else source)
        x, y = line.get_data()
        assert y == pytest.approx(tp.density(x, own, window).numpy())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"groups": "sort"}, "column names"),
        ({"groups": [0, 1]}, "one label for each"),
        ({"groups": [None] + ["a"] * 20}, "no label for row 0"),
        ({"groups": KINDS, "color": "red"}, "a colour for each"),
    ],
)
def test_bad_groups_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        drawn(FRAME[["x"]], 0.5, **options)
