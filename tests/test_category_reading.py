"""How labels come in, and what the rules make of them."""

import datetime
import math

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle

CODES = torch.tensor(
    [[0.3, 0, 0], [1.1, 1, 1], [-0.4, 0, 1], [2, 2, 0], [0.9, 1, 0], [1.6, 0, 1]],
    dtype=torch.float64,
)
KINDS = ["ant", "bee", "ant", "cat", "bee", "ant"]
FRAME = pd.DataFrame({"x": CODES[:, 0].numpy(), "kind": KINDS, "flag": CODES[:, 2].numpy() == 1})
H = [0.7, 0.5, 0.8]


def by_the_book(x, samples=CODES, categorical=(1, 2), h=H, **options):
    scale = torch.as_tensor(h, dtype=torch.float64)
    return oracle.mixed_log_density(x, samples, categorical, scale=scale, **options)


EXPECTED = by_the_book(CODES)


def test_the_values_of_statsmodels():
    """`KDEMultivariate(CODES, "cuu", bw)` of statsmodels, with its λ for the last two lengths."""
    x = [[0, "ant", True], [1.5, "cat", True], [-2, "bee", False], [1, "bee", True]]
    known = [0.0721937706548343, 0.0340592748301029, 0.0002754292708348059, 0.08281147402406043]
    assert tp.density(x, FRAME, H).tolist() == pytest.approx(known, rel=1e-12)


def with_kinds(dtype):
    return FRAME.astype({"kind": dtype})


BACKWARDS = with_kinds(pd.CategoricalDtype(["cat", "bee", "ant"]))
HALVES = [FRAME[:3].astype({"kind": "category"}), FRAME[3:].astype({"kind": "category"})]
TABLES = {
    "pandas": FRAME,
    "objects": FRAME.astype(object),
    "nullable": FRAME.convert_dtypes(),
    "category": BACKWARDS,
    "pandas on Arrow": pa.table(BACKWARDS).to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": pl.from_pandas(FRAME),
    "Polars categorical": pl.from_pandas(BACKWARDS),
    "Polars enum": pl.from_pandas(FRAME).cast({"kind": pl.Enum(["bee", "cat", "ant"])}),
    "Arrow": pa.table(FRAME),
    "Arrow dictionaries": pa.concat_tables(map(pa.table, HALVES)),
    "Arrow batch": pa.RecordBatch.from_pandas(BACKWARDS),
    "array": FRAME.to_numpy(),
    "lists": FRAME.to_numpy().tolist(),
    "dicts": FRAME.to_dict("records"),
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
@pytest.mark.filterwarnings("error")
def test_every_table_serves_as_samples_and_as_queries(table):
    assert_close(tp.log_density(FRAME, table, H), EXPECTED)
    assert_close(tp.log_density(table, BACKWARDS, H), EXPECTED)


def test_other_forms_of_queries():
    turned = FRAME.iloc[:, ::-1]
    for one in (turned.iloc[1], turned.iloc[1].to_dict(), (1.1, "bee", True), [1.1, 1, 1]):
        assert_close(tp.log_density(one, FRAME, H), EXPECTED[1])
    for many in (
        turned,
        turned.to_dict("list"),
        {"x": FRAME.x, "kind": FRAME.kind[::-1], "flag": FRAME.flag.to_numpy()},
        {"x": CODES[:, 0], "kind": CODES[:, 1], "flag": FRAME.flag},
        [row for _, row in turned.iterrows()],
        CODES,
        CODES.numpy(),
    ):
        assert_close(tp.log_density(many, FRAME, H), EXPECTED)
    assert_close(tp.log_density([turned, FRAME], FRAME, H), EXPECTED.expand(2, 6))
    found = tp.log_density({"x": [0.3, -0.4], "kind": "ant", "flag": [False, True]}, FRAME, H)
    assert_close(found, EXPECTED[[0, 2]], rtol=1e-12, atol=0)
    for none in ([], FRAME[:0], pl.from_pandas(FRAME)[:0], pa.table(FRAME)[:0]):
        assert tp.log_density(none, FRAME, H).shape == (0,)


@pytest.mark.parametrize("series", [pd.Series, pd.Categorical, pl.Series, pa.array, np.array, list])
def test_one_feature_of_labels(series):
    expected = by_the_book(CODES[:, 1:2], CODES[:, 1:2], [0], [0.5])
    assert_close(tp.log_density(series(KINDS), series(KINDS), 0.5), expected)
    assert_close(tp.log_density("bee", series(KINDS), 0.5), expected[1])
    assert tp.log_density([["ant"], ["dog"]], series(KINDS)).isfinite().tolist() == [[1], [0]]


@pytest.mark.parametrize(
    "listed",
    [
        [1, 2],
        (-1, -2),
        ["kind", 2],
        pytest.param({"flag", "kind"}, id="a set"),  # whose text differs between processes
        pd.Index(["kind", "flag"]),
        [False, True, True],
        np.array([False, True, True]),
        torch.tensor([1, 2]),
        torch.tensor([False, True, True]),
        {"kind": True, "flag": True},
        pd.Series({"flag": True, "kind": True, "x": False}),
    ],
    ids=str,
)
def test_ways_to_list_features(listed):
    numbers = pd.DataFrame(CODES.numpy(), columns=FRAME.columns)
    for frame in (numbers, pl.from_pandas(numbers)):
        assert_close(tp.log_density(CODES, frame, H, categorical=listed), EXPECTED)


def test_a_name_wins_over_a_position_and_one_needs_no_list():
    numbered = pd.DataFrame(CODES.numpy(), columns=[1, 0, 2])
    expected = by_the_book(CODES, categorical=[1])
    assert_close(tp.log_density(CODES, numbered, H, categorical=0), expected)
    assert_close(tp.log_density(CODES, CODES, H, categorical=1), expected)


@pytest.mark.parametrize(
    "labels",
    [
        [-5, 2**24 + 1, 2**24],
        [2**60, 2**60 + 1, 3],
        [datetime.date(2020, 1, day) for day in (3, 2, 1)],
        ["1", "2", "03"],
    ],
    ids=str,
)
@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_any_value_can_be_listed(labels, library):
    kinds = [labels[int(k)] for k in CODES[:, 1]]
    frame = library({"x": np.float32(FRAME.x), "kind": kinds, "flag": FRAME.flag.to_numpy()})
    found = tp.log_density(frame, frame, H, categorical="kind")
    assert_close(found.float(), EXPECTED.float())


def test_codes_do_not_widen_a_frame():
    single = FRAME.astype({"x": "f"})
    assert tp.log_density(single, single).dtype == torch.float32
    assert tp.log_density(single.iloc[0].to_dict(), single).dtype == torch.float32
    assert_close(tp.log_density(FRAME, single, H), EXPECTED, rtol=1e-6, atol=0)


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
@pytest.mark.parametrize("labels", [["S", "M", "XL", "L"], [30, 20, 5, 0]], ids=str)
def test_an_ordered_category_is_its_rank(convert, labels):
    sizes = [labels[int(k)] for k in CODES[:, 1]]
    frame = convert(FRAME.assign(kind=pd.Categorical(sizes, labels, ordered=True)))
    expected = by_the_book(CODES, categorical=[2])
    for x in (FRAME.assign(kind=sizes), FRAME.assign(kind=sizes).to_numpy().tolist(), CODES):
        assert_close(tp.log_density(x, frame, H), expected)
    assert tp.log_density([0, labels[0] * 2, True], frame, H) == -math.inf
    assert_close(tp.log_density(frame, frame, H, categorical="kind"), with_a_fourth_kind())


def with_a_fourth_kind(x=CODES):
    rows = torch.cat([CODES, CODES.new_tensor([[0, 3, 0]])])
    return by_the_book(x, rows, weights=rows.new_tensor([1] * 6 + [0]))


def test_a_declared_category_counts_and_a_weightless_one_does_not():
    kinds, dog = ["ant", "bee", "cat", "dog"], [[0, "dog", False]]
    declared = with_kinds(pd.CategoricalDtype(kinds))
    for table in (
        declared,
        pa.table(declared),
        pl.from_pandas(FRAME).cast({"kind": pl.Enum(kinds)}),
    ):
        assert_close(tp.log_density(FRAME, table, H), with_a_fourth_kind())
        assert_close(
            tp.log_density(dog, table, H), with_a_fourth_kind(CODES.new_tensor([[0, 3, 0]]))
        )
    assert tp.log_density(dog, FRAME, H) == -math.inf

    more, weights = [[0, "aardvark", True], *FRAME.to_numpy().tolist()], [0] + [1] * 6
    assert_close(tp.log_density(FRAME, more, H, weights=weights), EXPECTED)
    assert tp.log_density(more[0], more, H, weights=weights) == -math.inf
    rows, logs = torch.cat([CODES[:1] + 7 * torch.eye(3)[1], CODES]), torch.tensor(weights).log()
    assert_close(tp.log_density(CODES, rows, H, log_weights=logs, categorical=[1, 2]), EXPECTED)
    found = tp.select_bandwidth(more, weights=weights).scale
    assert_close(found, tp.select_bandwidth(FRAME).scale)


def test_a_batch_has_the_categories_of_all_its_problems():
    expected = by_the_book(CODES, CODES.view(2, 3, 3))
    assert_close(tp.log_density(FRAME, [FRAME[:3], FRAME.iloc[3:, ::-1]], H), expected)
    halves = torch.eye(2).double().repeat_interleave(3, 1)
    assert_close(tp.log_density(FRAME, FRAME, H, weights=halves), expected)


@pytest.mark.parametrize("column", ["kind", "flag"])
@pytest.mark.parametrize(
    "convert",
    [pd.DataFrame, pd.DataFrame.convert_dtypes, pl.from_pandas, pa.table, pd.DataFrame.to_numpy],
)
def test_a_missing_label_is_named(convert, column):
    gap = FRAME.astype({column: object})
    gap.loc[4, column] = None
    for frame in (gap, gap.astype({"kind": "category"})):
        for arguments in ((FRAME, convert(frame)), (convert(frame), FRAME)):
            with pytest.raises(ValueError, match=f"no label in row 4 of column ('{column}'|1|2)"):
                tp.log_density(*arguments)


TIED = tp.Bandwidth(scale_tril=[[1, 0, 0], [0.1, 1, 0], [0, 0, 1]])
REFUSED = {
    r"row 1 \(index 4\) of column 'kind'": {
        "samples": FRAME.assign(kind=[*"abcd", None, "e"])[::-1]
    },
    "holds 0.3 in row 0 of column 0": {"samples": CODES, "categorical": [0]},
    "column 'x', is listed as categorical, but holds": {"categorical": "x"},
    "smaller than 16,777,216": {"x": [0], "samples": torch.tensor([2.0**24]), "categorical": 0},
    "lists 3, but samples has 3 features": {"categorical": [3]},
    "lists 'kinds'.*the columns": {"categorical": "kinds"},
    "no column names": {"samples": CODES, "categorical": "kind"},
    "2 flags": {"categorical": [True, False]},
    "numbers as text": {"samples": np.array(FRAME.to_numpy().tolist())},
    "holds 0 in column 'kind'": {"x": FRAME.assign(kind=0)},
    "holds 'no' in column 'flag'": {"x": FRAME.assign(flag="no")},
    "lacks .'flag'.": {"x": {"x": 0, "kind": "ant"}},
    "2 values for each point": {"x": [0, "ant"]},
    "categories have no order": {"bounds": {"kind": (0, 2)}},
    "no order to be periodic": {"bounds": (-1, 3), "periodic": [False, True, False]},
    "cannot be correlated": {"bandwidth": TIED},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_has_no_meaning_is_refused(cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        tp.log_density(**{"x": CODES, "samples": FRAME} | REFUSED[cause])


def test_neighbours_refuse_categories():
    with pytest.raises(ValueError, match=r"ball.*column 'kind'"):
        tp.knn_log_density(FRAME, FRAME, 2)


@pytest.mark.parametrize("periodic", [False, True])
def test_one_pair_of_bounds_is_for_the_continuous_features(periodic):
    frame = FRAME.assign(x=FRAME.x / 4 + 0.2)
    found = tp.log_density(frame, frame, H, bounds=(0, 1), periodic=periodic)
    named = {"bounds": {"x": (0, 1)}, "periodic": {"x": periodic}}
    assert_close(found, tp.log_density(frame, frame, H, **named))
    assert not found.allclose(tp.log_density(frame, frame, H))


def test_under_vmap_members_must_have_the_same_categories():
    def scores(samples, weights=None):
        return tp.log_density(CODES, samples, H, weights=weights, categorical=[1, 2])

    batch, weights = torch.stack([CODES, CODES.flip(0)]), 1 + torch.rand(2, 6).double()
    expected = by_the_book(CODES, batch, weights=weights)
    assert_close(torch.vmap(scores)(batch, weights), expected)
    slopes = torch.func.grad(lambda x: scores(x).sum())(CODES)
    assert_close(slopes, torch.func.grad(lambda x: by_the_book(CODES, x).sum())(CODES))
    with pytest.raises(ValueError, match="Pass them as one batch"):
        torch.vmap(scores)(CODES.view(2, 3, 3))


def test_compiled_functions_find_the_categories_at_each_call():
    def scores(samples):
        return tp.log_density(CODES, samples, H, categorical=[1, 2])

    compiled, fewer = torch.compile(scores, backend="eager"), CODES.clamp_max(1)
    assert_close(compiled(CODES), EXPECTED)
    assert_close(compiled(fewer), by_the_book(CODES, fewer))
    torch.compiler.reset()
    remedy = r"Build a torchparzen\.nn\.ParzenDensity"
    with pytest.raises(RuntimeError, match=remedy):
        torch.compile(scores, backend="eager", fullgraph=True)(CODES)
    with pytest.raises(RuntimeError, match=remedy):
        tp.loo_log_density(CODES.to("meta"), 1, categorical=1)


@pytest.mark.parametrize("structure", ["scalar", "diagonal", "full", "covariance"])
@pytest.mark.parametrize("rule", ["scott", "silverman"])
def test_rules_measure_only_the_continuous_features(rule, structure):
    frame, weights = FRAME.assign(y=FRAME.x**2 * 10), torch.rand(2, 6).double()
    options = {"structure": structure, "weights": weights, "kernel": "biweight"}
    found = tp.select_bandwidth(frame, rule, **options)
    alone = tp.select_bandwidth(frame[["x", "y"]], rule, **options)
    assert_close(found.covariance[:, ::3, ::3], alone.covariance)
    # A categorical kernel spreads this share of its mass evenly over its three or two categories.
    share = 0.3 * (weights.sum(-1) ** 2 / weights.square().sum(-1)) ** (-1 / 3)
    others, counts = (-0.5 / found.scale[:, 1:3] ** 2).exp(), torch.tensor([3, 2])
    assert_close(counts * others / (1 + (counts - 1) * others), share[:, None].expand(2, 2))
    assert tp.log_density(frame, frame, found).isfinite().all()


def test_the_other_rules_and_tables_of_categories_alone():
    lengths = tp.select_bandwidth(FRAME).scale[1:]
    for rule, options in [("sheather-jones", {}), ("root-n", {"h0": 2})]:
        alone = tp.select_bandwidth(FRAME.x, rule, **options).scale
        assert_close(tp.select_bandwidth(FRAME, rule, **options).scale, torch.cat([alone, lengths]))
    labels = FRAME[["kind", "flag"]].assign(same="always")
    every = [[kind, flag, "always"] for kind in set(KINDS) for flag in (False, True)]
    bandwidth = tp.select_bandwidth(labels, structure="full")
    assert tp.density(every, labels, bandwidth).sum().item() == pytest.approx(1)


@pytest.mark.parametrize("seed", range(20))
def test_the_names_of_categories_change_nothing(seed):
    random = np.random.default_rng(seed)
    n, count = random.integers(2, 12), random.integers(1, 6)
    codes = np.c_[random.normal(size=2 * n), random.integers(count, size=2 * n)]
    weights = np.r_[1, random.integers(3, size=n - 1)] * 1.0
    labels = random.permutation(99)[:count] - 40
    labels = labels.astype(str) if seed % 2 else labels
    libraries = random.choice([pd.DataFrame, pl.DataFrame, pa.table], 2)
    samples, x = (
        library({"x": part[:, 0], "kind": labels[part[:, 1].astype(int)]})
        for library, part in zip(libraries, np.split(codes, 2), strict=True)
    )
    rows, kept = torch.from_numpy(codes), weights > 0
    expected = by_the_book(
        rows[n:], rows[:n][kept], [1], H[:2], weights=torch.tensor(weights[kept])
    )
    assert_close(tp.log_density(x, samples, H[:2], weights=weights, categorical=1), expected)
