"""`regress`, the fit to targets, and `ParzenRegressor`."""

import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import datasets
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle
from torchparzen._kernels import KERNELS
from torchparzen._learning import regression, thinning
from torchparzen.sklearn import ParzenRegressor

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-2, 2, (120, 2))
Y = np.sin(2 * X[:, 0]) + 0.2 * RANDOM.normal(size=120)  # the second feature is useless
KINDS = RANDOM.integers(3, size=120)
TABLE = pd.DataFrame({"a": X[:, 0], "kind": np.array(list("uvw"))[KINDS]})


def expected(x, samples, targets, weights=None, skipped=None, **window):
    """For targets (..., n, t)."""
    logs = oracle.log_kernels(x, samples, **window)
    weights = torch.ones_like(targets[..., 0]) if weights is None else weights
    logs = logs + weights.log()[..., None, :]
    logs = logs if skipped is None else logs.masked_fill(skipped, -math.inf)
    reached = (logs > -math.inf).any(-1, keepdim=True)
    return logs.where(reached, weights.log()[..., None, :]).softmax(-1) @ targets


def lengths(*arguments, **keywords):
    return tp.learn_bandwidth(*arguments, **keywords).bandwidth.scale.numpy()


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 1000),
    kernel=st.sampled_from(list(KERNELS)),
    sizes=st.tuples(*[st.integers(1, 4)] * 5),
    batched=st.tuples(*[st.booleans()] * 3),
    is_matrix=st.booleans(),
)
def test_values_and_gradients_are_the_formula_s(seed, kernel, sizes, batched, is_matrix):
    torch.manual_seed(seed)
    b, m, n, d, t = sizes
    of_x, of_samples, of_weights = ((b,) * flag for flag in batched)
    shapes = [(*of_x, m, d), (*of_samples, n, d), (*of_samples, n, t), (*of_weights, n), (d, d), n]
    leaves = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    x, samples, targets, weights, size, factors = leaves
    window = (
        {"scale_tril": size.tril() + torch.eye(d) / 3} if is_matrix else {"scale": size[0] + 0.3}
    )
    window["per_sample"] = factors + 0.5
    found = tp.regress(x, samples, targets, tp.Bandwidth(**window), kernel=kernel, weights=weights)
    wanted = expected(x, samples, targets, weights, kernel=kernel, **window)
    assert_close(found, wanted)
    upstream = torch.randn_like(wanted)
    assert_close(
        *(
            torch.autograd.grad(y, leaves, upstream, True, materialize_grads=True)
            for y in (found, wanted)
        )
    )


def test_values_from_statsmodels():
    """KernelReg(targets, samples, kinds, "lc", bw), from statsmodels."""
    samples, targets = [[0, 1], [1, 0], [2, 2], [3.5, 1], [4, 0], [6, 2]], [1, 3, 2, 5, 4, 9]
    x = [[0.5, 1], [3, 0], [7, 2]]
    theirs = [1.6017339451243373, 4.14073791322146, 8.993222195828748]  # "cc", [1, 0.7]
    assert_allclose(tp.regress(x, samples, targets, [1, 0.7]), theirs, rtol=1e-12)
    theirs = [1.4282144623288862, 3.811008061626351, 8.977348267933404]  # "cu", [1, 0.3]
    h = (-2 * math.log(0.3 / 0.7 / 2)) ** -0.5
    assert_allclose(tp.regress(x, samples, targets, [1, h], categorical=[1]), theirs, rtol=1e-12)
    k = np.arange(20.0)
    found = lengths(k / 3, targets=np.sin(k / 3) + 0.3 * np.cos(7 * k**2), robust=False)
    assert_allclose(found, 0.33092559, rtol=1e-3)  # bw="cv_ls"


def test_the_number_of_axes_says_whether_there_are_several_targets():
    x, samples, targets = torch.randn(3, 3, 3, 3, dtype=torch.float64)
    one = torch.ones(1, dtype=torch.float64)
    several = expected(x, samples, targets, scale=one)
    assert_close(tp.regress(x, samples, targets, 1.0), several)
    assert_close(tp.regress(x, samples, targets[..., 0], 1.0), several[..., 0])
    assert_close(tp.regress(x[0], samples[0], targets[0], 1.0), several[0])
    assert_close(tp.regress(x[0, 1], samples[0], targets[0], 1.0), several[0, 1])
    assert_close(
        tp.regress(x, samples[0], targets, 1.0), expected(x, samples[0], targets, scale=one)
    )
    assert tp.regress(x[0, :0], samples[0], targets[0]).shape == (0, 3)
    assert tp.regress(x.float(), samples.float(), targets).dtype == torch.float64


def test_far_from_the_data():
    x, samples, targets = [1e6, -1e6, 1e200, math.inf, math.nan], [0.0, 1.0], [10.0, 20.0]
    found = tp.regress(x, samples, targets, 0.1, weights=[3, 1])
    assert_allclose(found, [20, 10, 12.5, 12.5, math.nan])
    for options in ({"kernel": "epanechnikov"}, {"bounds": (0, 1)}):
        assert_allclose(tp.regress([5.0], samples, targets, 0.1, **options), [15])


def test_targets_far_from_zero_or_of_any_scale_keep_their_digits():
    rows, y = torch.tensor(X).float(), (torch.tensor(Y).float() * 8).round()
    plain = tp.regress(rows, rows, y, 0.3)
    found = tp.regress(rows, rows, torch.stack([y + 2**23, y * 1e25, y * 1e-25], 1), 0.3)
    assert (found[:, 0].double() - 2**23 - plain).abs().max() <= 0.501  # its last rounding
    assert_close([found[:, 1] / 1e25, found[:, 2] * 1e25], [plain, plain])


@pytest.mark.parametrize("is_ordered", [False, True])
def test_an_unseen_label_is_answered_from_the_other_features(is_ordered):
    table = TABLE.astype({"kind": pd.CategoricalDtype(list("uvw"), is_ordered)})
    x = pd.DataFrame({"kind": ["new", "u", "new"], "a": [0.1, 0.2, 0.3]})
    wanted = tp.regress(x.a, table.a, Y + KINDS, 0.4)
    wanted[1] = tp.regress(x[1:2], table, Y + KINDS, 0.4)[0]
    assert_close(tp.regress(x, table, Y + KINDS, 0.4), wanted)
    assert_allclose(ParzenRegressor(0.4).fit(table, Y + KINDS).predict(x[["a", "kind"]]), wanted)


def test_targets_are_matched_by_index():
    both = pd.DataFrame({"y": Y, "kind": KINDS})
    wanted = tp.regress(TABLE[:5], TABLE, both.to_numpy())
    assert_close(tp.regress(TABLE[:5], TABLE, both[::-1]), wanted)
    assert_close(tp.regress(TABLE[:5], TABLE, both.y[::-1]), wanted[:, 0])
    assert_close(tp.regress(TABLE[:5], TABLE, pl.from_pandas(both)), wanted)
    fits = [
        lengths(TABLE[:80], TABLE[80:], targets=both[:80], held_out_targets=given)
        for given in (both[80:].to_numpy(), both[80:].iloc[::-1, ::-1])
    ]
    assert_allclose(*fits)


def test_compile_and_vmap():
    x, samples, targets = torch.randn(3, 2, 6, 2, dtype=torch.float64, requires_grad=True)
    wanted = tp.regress(x, samples, targets)
    assert_close(torch.vmap(tp.regress)(x, samples, targets), wanted)
    compiled = torch.compile(tp.regress, fullgraph=True, backend="aot_eager")
    found = compiled(x, samples, targets)
    assert_close(found, wanted)
    assert_close(*(torch.autograd.grad(y.sum(), (x, samples, targets)) for y in (found, wanted)))
    spoiled = samples.detach().index_fill(1, torch.tensor([0]), math.nan)
    assert torch.vmap(lambda s: tp.regress(x[0], s, targets[0], 1.0))(spoiled).isnan().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tp.regress(X, X, Y[:5]), r"\(5,\), but samples has 120 rows"),
        (lambda: tp.regress(X, X, X.T), r"t of them as \(120, t\)"),
        (lambda: tp.regress(X, X, np.r_[Y[1:], np.nan]), "targets must be finite, but row 119"),
        (lambda: tp.regress(X, X, TABLE.kind), "targets has a column 'kind'"),
        (lambda: tp.regress(X, np.stack([X, X]), np.stack([Y, Y, Y])), "do not broadcast"),
        (lambda: lengths(X, targets=Y, labels=KINDS), "labels or targets"),
        (lambda: lengths(X, X, targets=Y), "held_out_targets"),
        (lambda: lengths(X, X, targets=Y, held_out_targets=X), "2 columns, but targets has 1"),
        (lambda: lengths(X, targets=Y, adaptive=True), "adaptive"),
        (lambda: lengths(X, targets=Y, groups=0 * KINDS), "two groups"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("scheme", ["rows", "groups", "held_out"])
@pytest.mark.parametrize("structure", ["scalar", "diagonal", "covariance"])
def test_the_plain_fit_has_the_least_squared_error(scheme, structure):
    rows, y = torch.tensor(X), torch.tensor(Y + X[:, 1])[:, None]
    weights, groups = torch.rand(120, dtype=torch.float64), torch.arange(120)
    x, wanted, shares, options = rows, y, weights / weights.sum(), {}
    if scheme == "groups":
        groups = options["groups"] = groups % 7
    skipped = groups[:, None] == groups
    if scheme == "held_out":
        x, wanted, rows, y, weights = rows[80:], y[80:], rows[:80], y[:80], weights[:80]
        shares, skipped = torch.full((40,), 1 / 40).double(), None
        options = {"held_out": x, "held_out_targets": wanted}
    fit = tp.learn_bandwidth(
        rows, targets=y, weights=weights, structure=structure, robust=False, **options
    )
    logs = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    tril = fit.bandwidth.scale_tril * logs.exp()[:, None]
    error = shares @ (expected(x, rows, y, weights, skipped, scale_tril=tril) - wanted).square()
    assert_close(fit.log_likelihood, -(2 * math.pi * math.e * error[0]).log() / 2)
    (slope,) = torch.autograd.grad(error.log(), logs)
    assert (slope if structure == "diagonal" else slope.sum()).abs().max() < 1e-3


def test_units_and_constant_targets_change_no_fit():
    wanted = lengths(X, targets=np.c_[Y, X[:, 1]])
    odd = np.c_[Y * 1e200, X[:, 1] * 1e-200, np.ones(120)]
    assert_allclose(lengths(X * [1e3, 1e-3], targets=odd), wanted * [1e3, 1e-3], rtol=1e-5)
    assert "constant" in tp.learn_bandwidth(X, targets=np.ones(120)).notes[0]


def test_each_problem_of_a_batch_learns_from_its_own_targets():
    targets = np.stack([Y, Y[::-1] + np.cos(3 * X[:, 1])])[..., None]
    wanted = [tp.regress(X[:5], X, y, tp.learn_bandwidth(X, targets=y)) for y in targets]
    assert_close(tp.regress(X[:5], X, targets, "learn"), torch.stack(wanted))


def test_copies_and_stray_targets_do_not_mislead_the_fit():
    clean, drawn = lengths(X, targets=Y), np.random.default_rng(1).integers(120, size=200)
    spoiled = Y.copy()
    spoiled[[3, 50, 70]] = 1e6, -999, -999
    for fit, note in [
        (tp.learn_bandwidth(X[drawn], targets=Y[drawn]), "copies"),
        (tp.learn_bandwidth(X, X[:80], targets=Y, held_out_targets=Y[:80]), "copies"),
        (tp.learn_bandwidth(X, targets=spoiled), "outliers: 3"),
    ]:
        assert fit.notes[0].startswith(note)
        assert fit.bandwidth.scale[0].item() == pytest.approx(clean[0], rel=0.4)
        assert fit.bandwidth.scale[1] > 1
    assert lengths(X[drawn], targets=Y[drawn], robust=False)[0] < clean[0] / 10


def test_a_narrow_peak_is_no_outlier_and_the_cells_of_a_table_are_no_copies():
    t = np.linspace(0, 1, 120)
    peak = Y / 20 + 50 * (abs(t - 0.5) < 0.03)
    assert_allclose(tp.regress([0.5, 0.4], t, peak, "learn"), [50, 0], atol=0.5)
    assert_allclose(tp.regress(TABLE.kind, TABLE.kind, KINDS**2, "learn"), KINDS**2, atol=1e-3)


def test_rows_in_series_are_left_out_in_blocks():
    t = np.arange(180) / 7
    path, unrelated = np.c_[np.sin(t), np.sin(t * 1.618), np.cos(t * 0.77)], np.sin(t * 0.43)
    notes = tp.learn_bandwidth(path, targets=unrelated).notes
    assert notes[0].startswith("series")


def test_few_rows_find_one_wave_among_useless_features_and_nothing_in_noise():
    random = np.random.default_rng(0)
    for _ in range(3):
        rows = random.uniform(-2, 2, (200, 6))
        y = np.sin(2 * rows[:, 0]) + 0.2 * random.normal(size=200)
        assert ParzenRegressor().fit(rows[:60], y[:60]).score(rows[60:], y[60:]) > 0.8
    rows, noise = random.normal(size=(100, 15)), random.normal(size=100)
    assert ParzenRegressor().fit(rows[:60], noise[:60]).predict(rows[60:]).std() < 0.3


def test_many_rows_are_thinned(monkeypatch):
    whole = lengths(X[:, 0], targets=Y)
    monkeypatch.setattr(regression, "MOST_SAMPLES", 90)
    monkeypatch.setattr(thinning, "MOST_SCORED", 70)
    fit = tp.learn_bandwidth(X[:, 0], targets=Y)
    assert fit.notes[0].startswith("many rows: 90")
    assert_allclose(fit.bandwidth.scale, whole, rtol=0.4)


def test_categories_directions_and_other_kernels_are_learned():
    table = TABLE.assign(noise=np.arange(120) % 2 == 0)
    _, telling, useless = lengths(table, targets=Y + 2 * KINDS)
    assert telling < 0.35 < 0.5 < useless
    for options, rows in [
        ({"metric": "haversine"}, X * [0.5, 0.05]),
        ({"kernel": "epanechnikov"}, X),
        ({"structure": "full"}, X @ [[1, 1], [1, -1]]),
        ({"bounds": (-2, 2), "periodic": [False, True]}, X),
    ]:
        assert ParzenRegressor(**options).fit(rows[:80], Y[:80]).score(rows[80:], Y[80:]) > 0.8


def test_the_regressor_beats_ten_neighbours_on_diabetes():
    rows, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    rival = make_pipeline(StandardScaler(), KNeighborsRegressor(10))
    ours, theirs = (cross_val_score(x, rows, y, cv=2).mean() for x in (ParzenRegressor(), rival))
    assert ours > theirs


def test_the_regressor_in_searches_in_parts_and_in_a_pickle():
    pipeline = make_pipeline(StandardScaler(), ParzenRegressor())
    search = GridSearchCV(pipeline, {"parzenregressor__bandwidth": [0.3, "scott", "learn"]}, cv=2)
    assert search.fit(X, Y).best_params_ == {"parzenregressor__bandwidth": "learn"}
    both, parts = np.c_[Y, KINDS], ParzenRegressor()
    for rows in (slice(50), slice(50, None)):
        parts.partial_fit(pl.from_pandas(TABLE[rows]), pl.DataFrame(both[rows]))
    wanted = tp.regress(TABLE[:5], TABLE, both, "learn")
    assert_allclose(pickle.loads(pickle.dumps(parts)).predict(TABLE[:5]), wanted)
