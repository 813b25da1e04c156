"""The benchmarks' peers compute our estimate, and a comparison is fair to both sides."""

import math
from functools import partial
from pkgutil import resolve_name

import pytest
import torch

from benchmarks import comparing, exact, job_peers, peers, steps, timing
from benchmarks.__main__ import TIME, parts_of

H = 0.8


@pytest.fixture(params=[1, 3], ids="d={}".format)
def points(request):
    """Correlated and far from unit variance, where a factor of the covariance is no length."""
    d, generator = request.param, torch.Generator().manual_seed(0)
    rows = torch.randn(240, d, dtype=torch.float64, generator=generator)
    rows = rows @ (2 * torch.ones(d, d, dtype=torch.float64).triu())
    return rows[:40], rows[40:]


@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        (peers.chunked_torch, "gaussian"),
        (peers.flash_attention, "gaussian"),
        (peers.scipy_kde, "gaussian"),
        (peers.sklearn_kde, "gaussian"),
        (partial(peers.sklearn_kde, kernel="epanechnikov"), "epanechnikov"),
        (peers.hypercube_by_scipy, "hypercube"),
        (peers.hypercube_by_sklearn, "hypercube"),
    ],
)
def test_a_peer_gives_the_density(points, make, kernel):
    (x, samples), h = points, H if kernel == "gaussian" else 12.0
    assert exact.error(make(samples, h)(x), exact.log_density(x, samples, h, kernel)) < 1e-9


@pytest.mark.parametrize(
    "formula", [peers.bare_formula, peers.product_formula, peers.cdist_formula]
)
def test_a_formula_gives_the_gradients(points, formula):
    tensors = (*points, exact.double(H))
    found, expected = (steps.gradients(f, *tensors) for f in (formula, exact.formula))
    assert exact.error(found, expected) < 1e-8


def test_the_peers_of_other_jobs_agree(points):
    x, samples = points
    for peer in job_peers.neighbours(samples, 7).values():
        assert exact.error(peer.evaluate(x), exact.knn_log_density(x, samples, 7)) < 1e-9
    targets = samples.sin().repeat(1, 3)
    for peer in job_peers.regressions(samples, targets, H).values():
        assert exact.error(peer.evaluate(x), exact.regress(x, samples, targets, H)) < 1e-9
    x, samples = x[:, :1], samples[:, :1]
    for make in (job_peers.cdf_by_torch, job_peers.cdf_by_scipy):
        assert exact.error(make(samples, H)(x), exact.cdf(x, samples, H)) < 1e-9


def test_nan_and_a_wrong_shape_are_errors_and_equal_infinities_are_none():
    expected = exact.double([1.0, -math.inf])
    assert exact.error([1.0, -math.inf, 7.0], expected) == 0
    for found in ([math.nan, -math.inf], [1.0, 0.0], [[1.0], [-math.inf]]):
        assert exact.error(found, expected) == math.inf


@pytest.fixture
def spend(monkeypatch):
    """Advances a clock that nothing else does."""
    spent = []
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(spent))
    return spent.append


def test_set_up_is_not_scaled_with_the_queries(spend):
    found = timing.seconds_scaled(lambda x: spend(5 + len(x) / 100), range(100_000), 50)
    assert found == pytest.approx(5 + 1000)


def test_a_wrong_or_failing_peer_is_shown_and_does_not_win(spend, capsys):
    def side(time, shift):
        return lambda x: spend(time) or x + shift

    x = torch.zeros(4, dtype=torch.float64)
    others = {"hasty": side(1, 0.5), "broken": lambda x: 1 / 0, "sound": side(6, 1e-5)}
    comparing.compare("case", x, x, side(2, 0), others)
    assert capsys.readouterr().out == (
        "| case | 2 s | 0e+00 | sound | 6 s | 1e-05 | 3× "
        "| broken cannot run: ZeroDivisionError; hasty 1 s (5e-01 WRONG) |\n"
    )


def test_every_section_names_a_function():
    for word in ("accuracy", *TIME):
        assert all(callable(resolve_name(f"benchmarks.{part}")) for part in parts_of(word))
    with pytest.raises(SystemExit, match="no section 'speed'"):
        parts_of("speed")
