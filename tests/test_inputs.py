"""Untidy input gives the result of clean input; bad input names its cause."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torchparzen as tp
from tests import conformance, oracle

TABLE = np.array([[0.0, 1], [1, 3], [2, 2], [4, 7], [5, 4], [7, 9]])
FRAME = pd.DataFrame(TABLE, columns=["a", "b"])
LABELS = [0, 0, 0, 1, 1, 1]

ENTRIES = {
    "log_density": lambda rows: tp.log_density(rows, rows),
    "loo_log_density": tp.loo_log_density,
    "entropy": tp.entropy,
    "mutual_information": lambda rows: tp.mutual_information(rows, [3, 1, 4, 1, 5, 9]),
    "knn_log_density": lambda rows: tp.knn_log_density(rows, rows, 2),
    "select_bandwidth": lambda rows: tp.select_bandwidth(rows).scale,
    "learn_bandwidth": lambda rows: tp.learn_bandwidth(rows).bandwidth.scale,
    "Parzen": lambda rows: tp.Parzen(rows).log_prob(rows),
    "ParzenDensity": lambda rows: tp.nn.ParzenDensity(rows)(rows),
    "ParzenClassifier": lambda rows: tp.nn.ParzenClassifier(rows, LABELS)(rows),
}


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


UNTIDY = {
    "list": TABLE.tolist(),
    "list of tensors": list(torch.from_numpy(TABLE)),
    "reversed": TABLE[::-1].copy()[::-1],
    "strided": np.repeat(TABLE, 2, 1)[:, ::2],
    "column-major": np.asfortranarray(TABLE),
    "read-only": read_only(TABLE),
    "big-endian": TABLE.astype(">f8"),
    "long double": TABLE.astype(np.longdouble),
    "integers": TABLE.astype(np.int64),
    "objects": TABLE.astype(object),
    "nothing masked": np.ma.masked_invalid(TABLE),
    "frame": FRAME.set_axis(range(5, 11)),
    "nullable": FRAME.astype({"a": "Int64", "b": "Float64"}),
    "transposed tensor": torch.from_numpy(TABLE.T.copy()).T,
}
UNUSABLE = {
    "text among numbers": (FRAME.assign(b=["u", 1, 2, 3, 4, 5]), "'b'|'u'"),
    "digits as text": (TABLE.astype(str), "numbers"),
    "dates": (FRAME.assign(b=pd.date_range("2020", periods=6)), "column 'b'"),
    "missing": (FRAME.astype("Int64").mask(FRAME == 3), "row 1"),
    "masked": (np.ma.masked_equal(TABLE, 3), "row 1"),
    "infinite": (np.where(TABLE == 3, np.inf, TABLE), "row 1"),
    "complex": (TABLE * 1j, "complex"),
    "ragged": ([[0, 1], [2]] * 3, "rectangular"),
    "sparse": (torch.eye(6).to_sparse(), "sparse"),
    "huge integers": (TABLE.astype(np.int64) + 2**60, "offset"),
    "none": (None, "None"),
}


@pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
@pytest.mark.filterwarnings("error")
def test_untidy_input_gives_the_same_result(entry):
    expected = entry(TABLE)
    for name, rows in UNTIDY.items():
        assert_close(entry(rows), expected, msg=name)
        assert np.array_equal(np.asarray(rows, float), TABLE), f"{name} was modified"


@pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
@pytest.mark.parametrize(("rows", "cause"), UNUSABLE.values(), ids=UNUSABLE)
def test_unusable_samples_name_the_cause(entry, rows, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        entry(rows)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"samples": np.zeros((0, 2))}, "samples is empty"),
        ({"samples": 3.0}, "samples has shape"),
        ({"samples": TABLE.T, "x": TABLE[:3].T}, "transpose"),
        ({"x": FRAME.rename(columns={"a": "c"}), "samples": FRAME}, "x has columns"),
        ({"x": torch.zeros(1, 2, device="meta"), "samples": torch.zeros(3, 2)}, "one device"),
        ({"x": np.zeros((3, 1, 2)), "samples": np.ones((2, 4, 2))}, "do not broadcast"),
        ({"bandwidth": 0}, "bandwidth is 0"),
        ({"bandwidth": math.inf}, "bandwidth is inf"),
        ({"bandwidth": [1, math.nan]}, r"bandwidth\[1\] is nan"),
        ({"bandwidth": [1.0]}, "2 features"),
        ({"bandwidth": np.ones(6)}, "per_sample"),
        ({"bandwidth": np.eye(2)}, "scale_tril"),
        ({"bandwidth": "best"}, "'best' is unknown"),
        ({"bandwidth": "root-n"}, "h0"),
        ({"bandwidth": "sheather-jones"}, "one feature"),
        ({"bandwidth": None}, "bandwidth cannot be"),
        ({"bandwidth": 1e-60, "x": torch.zeros(2), "samples": torch.ones(3, 2)}, "bandwidth"),
        ({"bandwidth": tp.Bandwidth(per_sample=[1, 2])}, "6 samples"),
        ({"weights": [1, 1, -1, 1, 1, 1]}, r"weights\[2\] is -1"),
        ({"weights": [0] * 6}, "all be zero"),
        ({"weights": [1] * 5}, "6 samples"),
        ({"log_weights": [math.nan] * 6}, "log_weights"),
        ({"weights": [1] * 6, "log_weights": [0] * 6}, "not both"),
        ({"kernel": "normal"}, "gaussian"),
        ({"method": "fft"}, "direct"),
        ({"backend": "keops"}, "numba"),
        ({"bounds": (0, 5)}, r"samples\[3, 1\] is 7"),
        ({"bounds": (9, 0)}, "below high"),
        ({"bounds": 3}, r"\(low, high\)"),
        ({"bounds": ([0, 0, 0], 9)}, "2 features"),
        ({"periodic": True}, "finite bounds"),
        ({"periodic": [0, 1], "bounds": (0, 9)}, "True or False"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        tp.log_density(**{"x": TABLE, "samples": TABLE, "bandwidth": 1.0} | arguments)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: tp.Bandwidth(scale_tril=[[1, 1], [1, 1]]), "from_covariance"),
        (lambda: tp.Bandwidth.from_covariance([[1, 2], [2, 1]]), "positive definite"),
        (lambda: tp.Bandwidth.from_covariance([[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: tp.loo_log_density([1.0], 1), "at least two"),
        (lambda: tp.loo_log_density(TABLE, groups=[1] * 6), "two groups"),
        (lambda: tp.loo_log_density(TABLE, groups=[0.5, 1, 1, 2, 2, 2]), "integer"),
        (lambda: tp.knn_log_density(TABLE, TABLE, 7), "k=7"),
        (lambda: tp.mutual_information([1, 2], [1, 2, 3]), "paired"),
        (lambda: tp.learn_bandwidth(TABLE, TABLE, groups=LABELS), "not both"),
        (lambda: tp.learn_bandwidth(TABLE, [[0, math.nan]]), "held_out"),
        (lambda: tp.learn_bandwidth(TABLE, structure="band"), "'band'"),
        (lambda: tp.nn.ParzenClassifier(TABLE, [0, 1, None, 0, 1, 1]), r"labels\[2\]"),
        (lambda: tp.nn.ParzenClassifier(TABLE, LABELS, priors=[1]), "2 classes"),
    ],
)
def test_other_mistakes_name_the_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_a_request_too_large_for_memory_is_refused():
    with pytest.raises(MemoryError, match="GiB"):
        tp.Parzen(TABLE).sample((10**13,))
    with pytest.raises(MemoryError, match="GiB"):
        tp.log_density(torch.zeros(10**5, 1, 1, 2), torch.zeros(10**5, 9, 2), 1)


def test_columns_are_matched_by_name():
    expected = tp.log_density(FRAME, FRAME)
    assert_close(tp.log_density(FRAME[["b", "a"]], FRAME), expected)
    assert_close(tp.nn.ParzenDensity(FRAME)(FRAME[["b", "a"]]), expected)


@pytest.mark.parametrize(
    ("x", "samples", "options", "expected"),
    [
        (torch.zeros(1), torch.ones(2).double(), {}, torch.float64),
        (torch.zeros(1).half(), torch.ones(2).bfloat16(), {}, torch.float32),
        ([0], torch.ones(2), {"weights": np.array([1, 2])}, torch.float32),
        (torch.zeros(1), [1, 2], {"bandwidth": [0.1]}, torch.float32),
        (torch.zeros(1), [1, 2], {"bandwidth": torch.ones(1).double()}, torch.float64),
        ([0], [1, 2], {}, torch.float64),
        (torch.zeros(1), torch.tensor([1, 2**24 + 1]), {}, torch.float64),
        (np.zeros(1, np.uint8), np.ones(2, np.int16), {}, torch.float32),
    ],
)
def test_dtypes_promote(x, samples, options, expected):
    assert tp.log_density(x, samples, **{"bandwidth": 1} | options).dtype == expected


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 1000),
    kernel=st.sampled_from(["gaussian", "exponential", "hypercube", "epanechnikov"]),
    dtype=st.sampled_from(conformance.DTYPES),
    backend=st.sampled_from(["torch", "numba"]),
    sizes=st.tuples(st.integers(1, 70), st.integers(1, 140), st.sampled_from([4, 10])),
    batch=st.sampled_from([(), (1,), (3,)]),
    unit=st.integers(-25, 25),
    offset=st.sampled_from([0, 1e4]),
    width=st.sampled_from([1e-3, 0.3, 3.1, 1e4]),
    weight_range=st.sampled_from([0, 3, 30]),
)
def test_any_shape_and_scale_keeps_the_promise(
    seed, kernel, dtype, backend, sizes, batch, unit, offset, width, weight_range
):
    torch.manual_seed(seed)
    m, n, d = sizes
    tensors = {
        "x": (torch.randn(d, m).double().T * 2 + offset) * 10.0**unit,
        "samples": (torch.randn(*batch, n, d).double() + offset) * 10.0**unit,
        "scale": (0.5 + torch.rand(d).double()) * width * 10.0**unit,
        "weights": 10 ** (-weight_range * torch.rand(n).double()),
    }
    conformance.check(tensors, kernel, dtype, gradients=False, backend=backend)


def test_the_oracle_knows_every_kernel():
    with pytest.raises(ValueError, match="choose one of") as error:
        tp.density(0, [0], 1, kernel="")
    assert sorted(str(error.value).split("one of ")[1].rstrip(".").split(", ")) == sorted(
        oracle.KERNELS
    )
