"""Labels decide wherever there are labels, and the three kinds of frame read alike."""

import datetime
import inspect
import math
import pickle
from decimal import Decimal

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats
from torch.testing import assert_close

import torchparzen as tp
from torchparzen.sklearn import KernelDensity, KNeighborsDensity, ParzenClassifier

RNG = np.random.default_rng(0)
NAMES = ["a", "b", "c"]
ROWS = RNG.normal(size=(24, 3)) @ [[1, 4, 0], [0, 5, 0.1], [0, 0, 0.2]] + [0, 100, 3]
FRAME = pd.DataFrame(ROWS, columns=NAMES, index=[f"r{k}" for k in range(24)])
TURNED = FRAME[["c", "a", "b"]]
LENGTHS = pd.Series([0.5, 4.0, 0.1], NAMES)
WEIGHTS = pd.Series(RNG.random(24) + 0.1, FRAME.index)
CLASSES = pd.Series((ROWS[:, 0] > 0) * 1, FRAME.index)
GROUPS = pd.Series(np.arange(24) // 5, FRAME.index)


def chunked(columns):
    table = pa.table(columns)
    return pa.concat_tables([table.slice(0, 1), table.slice(1)])


LIBRARIES = {
    "pandas": pd.DataFrame,
    "pandas, nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas on Arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": pl.DataFrame,
    "Arrow table": chunked,
    "Arrow batch": pa.record_batch,
}
# From Arrow's types, which can all hold nulls.
FROM_ARROW = {
    "pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": pl.from_arrow,
    "Arrow table": chunked,
    "Arrow batch": lambda table: table.to_batches()[0],
}


def by_hand(x, rows, lengths, weights=None):
    terms = stats.norm.pdf(np.asarray(x)[..., None, :], rows, lengths).prod(-1)
    return np.log(np.average(terms, -1, weights))


def table_of(rows, order, library):
    return LIBRARIES[library]({NAMES[k]: rows[:, k] for k in order})


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 1000),
    libraries=st.tuples(*[st.sampled_from(list(LIBRARIES))] * 2),
    orders=st.tuples(*[st.permutations(range(3))] * 3),
    keyed=st.sampled_from([dict, pd.Series]),
)
def test_shuffled_columns_and_rows_give_the_answer_of_clean_arrays(seed, libraries, orders, keyed):
    rng = np.random.default_rng(seed)
    rows, x, lengths = rng.random((12, 3)), rng.random((5, 3)), 0.2 + rng.random(3)
    weights, factors, groups = rng.random(12), 1 + rng.random(12), rng.permutation(12) % 3
    shuffle = rng.permutation(12)
    samples = table_of(rows[shuffle], orders[0], libraries[0])
    queries = table_of(x, orders[1], libraries[1])
    if has_index := isinstance(samples, pd.DataFrame):
        samples.index = shuffle

    def per_row(values):
        if has_index:
            return pd.Series(values).iloc[rng.permutation(12)]
        return LIBRARIES[libraries[1]]({"w": values[shuffle]})["w"]

    def per_column(values):
        return keyed({NAMES[k]: values[k] for k in orders[2]})

    found = tp.log_density(queries, samples, per_column(lengths), weights=per_row(weights))
    assert_allclose(found, by_hand(x, rows, lengths, weights))

    lows, highs, flags = [0, -1, -math.inf], [2, 1, math.inf], [False, True, False]
    clean = {"log_weights": weights, "bounds": (lows, highs), "periodic": flags}
    labelled = {
        "log_weights": per_row(weights),
        "bounds": (per_column(lows), per_column(highs)),
        "periodic": per_column(flags),
    }
    plain = tp.Bandwidth(scale=lengths, per_sample=factors)
    window = tp.Bandwidth(scale=per_column(lengths), per_sample=per_row(factors))
    expected = tp.loo_log_density(rows, plain, groups=groups, **clean)[shuffle]
    assert_close(tp.loo_log_density(samples, window, groups=per_row(groups), **labelled), expected)
    layer = tp.nn.ParzenDensity(samples, window, **labelled)
    assert_close(layer.loo_log_density(per_row(groups)), expected)
    expected = tp.log_density(x, rows, plain, **clean)
    assert_close(layer(queries), expected)
    assert_close(tp.Parzen(samples, window, **labelled).log_prob(per_column(x[0])), expected[0])
    assert_close(tp.knn_log_density(queries, samples, 2), tp.knn_log_density(x, rows, 2))
    assert_close(
        tp.nn.ParzenClassifier(samples, per_row(groups), window)(queries),
        tp.nn.ParzenClassifier(rows, groups, plain)(x),
    )


def test_a_reversed_series_of_weights():
    weights = pd.Series([1, 9])[::-1]
    found = tp.density(0, pd.Series([0.0, 10]), 1, weights=weights)
    assert found.item() == pytest.approx(0.1 * stats.norm.pdf(0))


@pytest.mark.parametrize(
    "query",
    [
        TURNED.iloc[0],
        TURNED.iloc[0].astype(object),
        TURNED.iloc[0].to_dict(),
        [TURNED.iloc[0], FRAME.iloc[0]],
        TURNED[:1].to_dict("records"),
        {"c": [ROWS[0, 2]] * 2, "b": torch.tensor(ROWS[0, 1]), "a": np.full(2, ROWS[0, 0])},
        pd.Series(ROWS[0]),
        pl.Series(ROWS[0]),
        pa.array(ROWS[0]),
        pd.DataFrame(ROWS[:1]),
    ],
)
def test_forms_of_a_query(query):
    assert_allclose(tp.log_density(query, FRAME, LENGTHS), by_hand(ROWS[0], ROWS, LENGTHS))


def test_a_dict_keeps_gradients_and_dtypes_and_aligns_its_series():
    length = torch.tensor(0.5, requires_grad=True)
    tp.log_density(FRAME, FRAME, {"b": 4, "c": 0.1, "a": length}).sum().backward()
    whole = torch.tensor([0.5, 4, 0.1], requires_grad=True)
    tp.log_density(ROWS, ROWS, whole).sum().backward()
    assert_close(length.grad, whole.grad[0])
    single = tp.log_density(FRAME.iloc[0].to_dict(), FRAME.astype("float32"), LENGTHS.to_dict())
    assert single.dtype == torch.float32
    x = {"a": FRAME.a, "b": FRAME.b[::-1], "c": FRAME.c}
    assert_close(tp.log_density(x, FRAME), tp.log_density(ROWS, ROWS))


@pytest.mark.parametrize(
    "bounds",
    [
        {"c": (0, None), "a": (-9, 9)},
        pd.Series({"c": (0, None), "a": (-9, 9)}),
        ({"c": 0, "a": -9}, pd.Series({"a": 9})),
        (pl.DataFrame({"c": [0], "a": [-9]}), pl.Series([9, math.inf, math.inf], strict=False)),
        pd.DataFrame({"c": [0, math.inf], "b": [-math.inf, math.inf], "a": [-9, 9]}),
    ],
)
def test_forms_of_bounds(bounds):
    clean = ([-9, None, 0], [9, None, None])
    assert_close(
        tp.log_density(FRAME, FRAME, 5.0, bounds=bounds, periodic={"a": True}),
        tp.log_density(ROWS, ROWS, 5.0, bounds=clean, periodic=[True, False, False]),
    )


@pytest.mark.parametrize(
    "choose",
    [
        lambda rows: tp.select_bandwidth(rows),
        lambda rows: tp.select_bandwidth(rows, structure="full").to(torch.float64),
        lambda rows: tp.learn_bandwidth(rows, structure="covariance", adaptive=True),
        lambda rows: tp.Parzen(rows).bandwidth,
        lambda rows: tp.nn.ParzenDensity(rows, structure="full").bandwidth,
        lambda rows: KernelDensity(bandwidth="scott").fit(rows).density_.bandwidth,
    ],
)
def test_a_bandwidth_chosen_for_a_frame_follows_its_labels(choose):
    expected, bandwidth = tp.log_density(ROWS, ROWS, choose(ROWS)), choose(FRAME)
    assert_close(tp.log_density(FRAME, TURNED[::-1], bandwidth), expected)
    assert_close(tp.log_density(ROWS, ROWS, bandwidth), expected)
    estimator = KernelDensity(bandwidth=bandwidth).fit(TURNED[::-1])
    assert_allclose(estimator.score_samples(TURNED), expected.detach())
    with pytest.raises(ValueError, match=r"lacks \['z'\] and adds \['a'\]"):
        tp.entropy(FRAME.rename(columns={"a": "z"}), bandwidth)


def test_other_forms_of_a_bandwidth():
    shaped = tp.Bandwidth.from_covariance(TURNED.cov()[::-1])
    expected = stats.gaussian_kde(ROWS.T, 1.0).logpdf(ROWS.T)
    assert_allclose(tp.log_density(FRAME, FRAME, shaped), expected)
    assert "columns=['c', 'a', 'b']" in repr(pickle.loads(pickle.dumps(shaped)))
    summary = pl.DataFrame(TURNED.to_dict("list")).std()
    assert_allclose(tp.log_density(ROWS, FRAME, summary), by_hand(ROWS, ROWS, ROWS.std(0, ddof=1)))
    first = tp.select_bandwidth(FRAME, "root-n", h0=LENGTHS[::-1])
    assert_allclose(first.scale, LENGTHS / 24**0.5)


def test_methods_of_the_distribution():
    labelled, clean = tp.Parzen(TURNED, LENGTHS), tp.Parzen(ROWS, LENGTHS.to_numpy())
    assert_close(
        labelled.box_prob(FRAME.min().to_dict(), FRAME.mean()),
        clean.box_prob(ROWS.min(0), ROWS.mean(0)),
    )
    assert_close(
        labelled.condition(["a", "c"], pd.Series({"c": 3, "a": 0})).mean,
        clean.condition([0, 2], [0, 3]).mean,
    )
    for values in (FRAME.a, {"a": FRAME.a}):
        assert_close(labelled.marginal("a").cdf(values), clean.marginal(0).cdf(ROWS[:, 0]))


def test_learning_and_classes():
    def lengths(*arguments, **options):
        return tp.learn_bandwidth(*arguments, structure="diagonal", **options).bandwidth.scale

    y, groups, fit = CLASSES.to_numpy(), GROUPS.to_numpy(), slice(16)
    assert_close(
        lengths(FRAME, labels=CLASSES[::-1], groups=GROUPS[::-1]),
        lengths(ROWS, labels=y, groups=groups),
    )
    assert_close(
        lengths(FRAME[fit], TURNED[16:], labels=y[fit], held_out_labels=CLASSES[16:][::-1]),
        lengths(ROWS[fit], ROWS[16:], labels=y[fit], held_out_labels=y[16:]),
    )
    priors = pd.Series({1: 0.9, 0: 0.1})
    assert_close(
        tp.nn.ParzenClassifier(FRAME, CLASSES[::-1], groups=GROUPS[::-1], priors=priors)(TURNED),
        tp.nn.ParzenClassifier(ROWS, y, groups=groups, priors=[0.1, 0.9])(ROWS),
    )


def test_information():
    lengths, weights = LENGTHS.to_numpy(), WEIGHTS.to_numpy()
    assert_close(
        tp.mutual_information(FRAME.a, TURNED[["c", "b"]][::-1], LENGTHS, weights=WEIGHTS[::-1]),
        tp.mutual_information(ROWS[:, 0], ROWS[:, 1:], lengths, weights=weights),
    )
    assert_close(
        tp.entropy(TURNED, LENGTHS, weights=WEIGHTS[::-1]),
        tp.entropy(ROWS, lengths, weights=weights),
    )


def test_a_frame_of_weights_is_a_batch():
    both = pd.concat([WEIGHTS, 1 / WEIGHTS], axis=1)
    expected = tp.log_density(ROWS, ROWS, weights=both.to_numpy().T)
    assert_close(tp.log_density(FRAME, FRAME, weights=both[::-1].T), expected)
    assert_close(tp.log_density(FRAME, FRAME, weights=[WEIGHTS[::-1], 1 / WEIGHTS]), expected)


def test_a_series_of_vectors_is_a_matrix():
    for series in (pl.Series(ROWS), pa.array(ROWS.tolist())):
        assert_close(tp.Parzen(series).samples, torch.from_numpy(ROWS))


def test_a_list_of_frames_is_a_batch():
    assert_close(tp.log_density(TURNED, [FRAME, TURNED]), tp.log_density(ROWS, [ROWS, ROWS]))


def test_a_series_may_be_one_pair_of_bounds():
    limits = FRAME.a.agg(["min", "max"])
    assert_close(tp.entropy(FRAME.a, bounds=limits), tp.entropy(ROWS[:, 0], bounds=tuple(limits)))


def test_a_module_built_from_a_frame_compiles():
    layer = tp.nn.ParzenDensity(FRAME, tp.Bandwidth(scale=LENGTHS, per_sample=WEIGHTS))
    x = torch.from_numpy(ROWS)
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))


def test_plots():
    def drawn(plot, *arguments, **options):
        return plot(*arguments, ax=Figure().subplots(), **options).lines[0].get_ydata()

    assert_allclose(
        drawn(tp.plot.density, FRAME[["a"]], {"a": 0.3}, weights=WEIGHTS[::-1]),
        drawn(tp.plot.density, ROWS[:, :1], 0.3, weights=WEIGHTS.to_numpy()),
    )
    assert_allclose(
        drawn(tp.plot.bandwidth_curve, FRAME, bandwidths=[1, 2], groups=GROUPS[::-1]),
        drawn(tp.plot.bandwidth_curve, ROWS, bandwidths=[1, 2], groups=GROUPS.to_numpy()),
    )


def test_equal_indexes_may_repeat_labels():
    again = FRAME.iloc[[0, 0, 1, 2]]
    assert_allclose(
        tp.log_density(again, again, 1.0, weights=again.c),
        by_hand(again, again.to_numpy(), 1, again.c),
    )


FILTERED, REPEATED = FRAME.reset_index(drop=True)[1:], FRAME.set_axis([0, 1] * 12)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: tp.entropy(FILTERED, weights=pd.Series(np.ones(23))), "index of weights"),
        (lambda: tp.entropy(FRAME[1:], log_weights=WEIGHTS), "index of log_weights"),
        (lambda: tp.entropy(REPEATED, weights=REPEATED.c[::-1]), "repeated label"),
        (lambda: tp.loo_log_density(REPEATED, groups=GROUPS), "index of groups"),
        (lambda: tp.learn_bandwidth(REPEATED, labels=CLASSES), "index of labels"),
        (lambda: tp.entropy(REPEATED, tp.Bandwidth(per_sample=WEIGHTS)), "index of .* per_sample"),
        (lambda: tp.mutual_information(FRAME.a[1:], FRAME.a[:-1]), "index of b"),
        (lambda: tp.log_density({"a": 0, "b": 1}, FRAME), r"lacks \['c'\]"),
        (lambda: tp.log_density({}, FRAME), "lacks"),
        (lambda: tp.entropy(pl.DataFrame(ROWS).to_struct()), "Struct"),
        (lambda: tp.entropy(FRAME, weights=nw.from_native(WEIGHTS, series_only=True)), "index"),
        (lambda: tp.log_density(FRAME.assign(d=1), FRAME), r"adds \['d'\]"),
        (lambda: tp.log_density({0: 1, 1: 1, 2: 1}, FRAME), "x names"),
        (lambda: tp.log_density({"a": 0, "b": [1], "c": [1, 2]}, FRAME), "one shape"),
        (lambda: tp.log_density(LENGTHS.to_dict(), ROWS), "cannot be a dict"),
        (lambda: tp.entropy(ROWS, LENGTHS.to_dict()), "no such columns"),
        (lambda: tp.entropy(FRAME[["a", "a", "b"]], LENGTHS[["a", "b", "a"]]), "repeats a name"),
        (lambda: tp.entropy(FRAME, bounds={"z": (0, 1)}), r"bounds names \['z'\]"),
        (lambda: tp.entropy(FRAME, bounds=LENGTHS), r"\(low, high\) for each name"),
        (lambda: tp.entropy(FRAME, bounds=(FRAME, None)), "several rows"),
        (lambda: tp.entropy(FRAME, periodic={"z": True}), "periodic names"),
        (lambda: tp.entropy(pl.DataFrame(ROWS).lazy()), "collect"),
        (lambda: tp.entropy(pa.table({"a": [1.0, 2]}).to_reader()), "read_all"),
        (
            lambda: tp.entropy(
                FRAME, tp.select_bandwidth(TURNED, structure="full"), kernel="hypercube"
            ),
            "same hypercube",
        ),
        (
            lambda: tp.nn.ParzenClassifier(FRAME, CLASSES, priors=pd.Series({2: 1, 1: 3})),
            "priors has the labels",
        ),
    ],
)
def test_what_cannot_be_matched_is_refused(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


@pytest.mark.parametrize("convert", FROM_ARROW.values(), ids=FROM_ARROW)
@pytest.mark.filterwarnings("error")
def test_every_library_reads_a_dtype_alike(convert):
    def frame(values, kind):
        return convert(pa.table({"a": pa.array([0, 1, 2], pa.int8()), "b": pa.array(values, kind)}))

    for values, kind, dtype in [
        ([0.5, 1, 2], pa.float32(), torch.float32),
        ([0.1, 1, 2], pa.float64(), torch.float64),
        ([3, 1, 2], pa.uint16(), torch.float32),
        ([2**24 + 1, 1, 2], pa.int32(), torch.float64),
        ([2**60, 1, 2], pa.int64(), torch.float64),
        ([Decimal("0.25"), Decimal(1), Decimal(2)], pa.decimal128(9, 2), torch.float64),
    ]:
        expected = torch.tensor([[k, float(x)] for k, x in enumerate(values)], dtype=dtype)
        parzen, gap = tp.Parzen(frame(values, kind), 1.0), frame([values[0], None, values[2]], kind)
        assert_close(parzen.samples, expected, rtol=0, atol=0)
        expected[1] = math.nan
        assert_close(parzen.log_prob(gap), parzen.log_prob(expected), equal_nan=True)
        with pytest.raises(ValueError, match="row 1 holds nan in column 1"):
            tp.Parzen(gap)
    assert parzen.log_prob(frame([None] * 3, pa.null())).isnan().all()

    for values, kind, cause in [
        ([2**60 + 1, 1, None], pa.int64(), "offset"),
        ([2**64 - 1, 1, 2], pa.uint64(), "offset"),
        ([Decimal(2**60 + 1)] * 3, pa.decimal128(30, 0), "offset"),
        ([datetime.date(2020, 1, 1)] * 3, pa.date32(), "numbers"),
        ([[1.0]] * 3, pa.list_(pa.float64()), "numbers"),
    ]:
        for read in (tp.Parzen, parzen.log_prob):
            with pytest.raises((TypeError, ValueError), match=f"column 'b'.*{cause}"):
                read(frame(values, kind))
    for kind in (pa.string(), pa.dictionary(pa.int32(), pa.string())):
        with pytest.raises(TypeError, match=r"column 'b'.*numbers"):
            parzen.log_prob(frame(["1", "2", "3"], kind))


def test_what_only_pandas_has():
    def samples(**columns):
        return tp.Parzen(pd.DataFrame(columns), 1.0).samples

    single = np.float32([0.5, 2])
    assert_close(samples(a=single, b=[True, False]), torch.tensor([[0.5, 1], [2, 0]]))
    assert samples(a=pd.array(single), b=single).dtype == torch.float32
    assert samples(a=[Decimal("0.1"), 2], b=pd.arrays.SparseArray([0, 1])).tolist() == [
        [0.1, 0],
        [2, 1],
    ]
    for large in ([2**60 + 1, 0], [2**70 + 1, 0]):
        with pytest.raises(ValueError, match=r"column 'b'.*offset"):
            samples(a=single, b=large)
    with pytest.raises(TypeError, match="column 'b', holds both '1' and 0"):
        samples(a=single, b=[0, "1"])
    assert_close(tp.Parzen(pa.Table.from_pandas(FRAME)).samples, torch.from_numpy(ROWS))
    numbered = pd.DataFrame(ROWS)
    assert_close(tp.log_density(numbered[[2, 0, 1]], numbered), tp.log_density(ROWS, ROWS))


@pytest.mark.parametrize("series", [pl.Series, pa.array, pd.array, lambda x: pa.chunked_array([x])])
def test_whole_numbers_in_a_series_stay_whole(series):
    rows, counts = torch.from_numpy(ROWS).float(), GROUPS.to_numpy() + 1
    assert_close(
        tp.loo_log_density(rows, weights=series(counts), groups=series(counts + 2**60)),
        tp.loo_log_density(rows, weights=counts, groups=counts),
    )


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.filterwarnings("error")
def test_estimators_take_every_library(library):
    frame, turned = (table_of(ROWS, order, library) for order in ([0, 1, 2], [2, 0, 1]))
    y, weights = np.where(CLASSES, "u", "v").tolist(), WEIGHTS.to_numpy()
    per_row = LIBRARIES[library]({"y": y, "w": weights})
    for kind in (KernelDensity, ParzenClassifier):
        found = kind(bandwidth=LENGTHS[::-1].to_dict()).fit(frame, per_row["y"], per_row["w"])
        clean = kind(bandwidth=LENGTHS.to_numpy()).fit(ROWS, y, weights)
        assert_allclose(found.bandwidth_, clean.bandwidth_)
        score = found.score(frame, per_row["y"], per_row["w"])
        assert score == pytest.approx(clean.score(ROWS, y, weights))
        assert found.feature_names_in_.tolist() == NAMES
        assert b"pandas" not in pickle.dumps(found)
        with pytest.raises(ValueError, match="feature names"):
            found.score(turned, y)


def test_estimators_pair_rows_by_position_unless_the_index_contradicts_it():
    classifier, y = ParzenClassifier(1.0).fit(FRAME, CLASSES), CLASSES.to_numpy()
    for call in [
        lambda: KernelDensity().fit(FRAME, sample_weight=WEIGHTS[::-1]),
        lambda: KNeighborsDensity().fit(FRAME).score(FRAME, sample_weight=WEIGHTS[::-1]),
        lambda: ParzenClassifier().fit(FRAME, CLASSES[::-1]),
        lambda: ParzenClassifier().fit(FRAME, y, groups=GROUPS[::-1]),
        lambda: classifier.score(FRAME, CLASSES[::-1]),
    ]:
        with pytest.raises(ValueError, match=r"index of .* another order"):
            call()
    # As after a step of a pipeline that numbers its rows afresh.
    assert classifier.score(FRAME.reset_index(drop=True), CLASSES) == classifier.score(FRAME, y)
    numbered = pd.DataFrame(ROWS)
    scores = KernelDensity().fit(numbered).score_samples(numbered[[2, 0, 1]])
    assert_allclose(scores, by_hand(ROWS, ROWS, 1))


def public_callables():
    for module in (tp, tp.nn, tp.plot, tp.sklearn, tp.distributed):
        for item in (getattr(module, name) for name in module.__all__):
            if callable(item) and item is not tp.Plan:
                yield item
            for name, method in vars(item).items() if inspect.isclass(item) else ():
                is_own = inspect.isfunction(method) and method.__module__.startswith("torchparzen")
                if is_own and not name.startswith("_") and name != "to":
                    yield method


def test_a_misspelt_keyword_names_the_public_function():
    for function in public_callables():
        with pytest.raises(TypeError, match=rf"\b{function.__name__}\b.*'wieghts'"):
            function(wieghts=1)
