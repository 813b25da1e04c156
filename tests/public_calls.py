"""A small call to every public name, for tests that change the device or torch's defaults.

Each takes `put`, which makes a tensor of an array, and yields results. Run as a module, this holds
the stand-in device to the CPU's float64.
"""

import warnings

import numpy as np
import pandas
import pytest
import torch
from torch.testing import assert_close

import torchparzen as tp
from torchparzen._kernels import KERNELS

RANDOM = np.random.default_rng(0)
X, CLEAN = RANDOM.uniform(0.1, 0.9, (5, 2)), RANDOM.beta(2, 3, (48, 2))
CORRELATED = CLEAN @ [[1, 1], [0, 0.1]]
WEIGHTS, GROUPS = RANDOM.uniform(0, 1, 48) * (np.arange(48) > 1), np.arange(48) % 3
CLASSES = (CLEAN[:, 0] + RANDOM.normal(0, 0.1, 48) > 0.4).astype(int)
MANY = RANDOM.normal(size=(300, 2))
MIXED = np.c_[CLEAN[:, 0], GROUPS]
TABLE = pandas.DataFrame({"a": CLEAN[:, 0], "kind": ["rare", *np.array(list("uvw"))[GROUPS[1:]]]})
TRIL = [[0.3, 0], [0.1, 0.2]]


def with_gradients(result, *leaves):
    return result, *torch.autograd.grad(result.sum(), leaves)


def densities(put):
    x, samples, weights, many = (put(a).requires_grad_() for a in (X, CLEAN, WEIGHTS, MANY))
    shaped = tp.Bandwidth(scale_tril=TRIL, per_sample=put(1 + WEIGHTS))
    yield from with_gradients(tp.log_density(x, samples, weights=weights), x, samples, weights)
    yield tp.density(X, samples, np.array([0.2, 0.3]), weights=WEIGHTS, kernel="epanechnikov")
    frame = pandas.DataFrame(CLEAN, columns=["a", "b"])
    yield tp.density(x, frame, frame.std()[::-1], weights=frame.a[::-1])
    yield tp.density(
        x, frame, tp.Bandwidth(scale={"b": 0.2, "a": 0.3}, per_sample=1 + frame.a[::-1])
    )
    yield tp.density(X.tolist(), samples, [0.2, 0.3], weights=(GROUPS + 1).tolist())
    yield tp.density(x, CLEAN, 0.3, log_weights=WEIGHTS, kernel="hypercube")
    yield tp.log_density(x, samples, shaped, bounds=(0, 1), periodic=[True, False])
    yield tp.log_density(x, samples, tp.Bandwidth.from_covariance(np.cov(CLEAN.T)))
    yield tp.log_density(x[:, None], samples, 0.2, log_weights=put(X @ CLEAN.T))
    yield tp.log_density(put(GROUPS).long(), put(CLASSES).long(), 1, weights=put(GROUPS).long())
    mixed = put(MIXED).requires_grad_()
    yield from with_gradients(tp.density(mixed, mixed, weights=WEIGHTS, categorical=[1]), mixed)
    yield tp.density(mixed, TABLE, weights=WEIGHTS)
    yield tp.loo_log_density(samples, weights=GROUPS + 1, groups=GROUPS * 1.0, bounds=(0, 1))
    yield from with_gradients(tp.loo_log_density(many, 0.5), many)
    yield from with_gradients(tp.knn_log_density(x, samples, 3), x)
    assert tp.plan(x, samples) == ("torch", "direct")


def posteriors(put):
    x, samples, weights = (put(a).requires_grad_() for a in (X, CLEAN, WEIGHTS))
    found = tp.classify(x, samples, CLASSES, weights=weights, priors=[1, 2])
    yield from with_gradients(found[:, 0], x, samples, weights)
    yield tp.classify(x, put(MANY), put(np.arange(300) // 140).long(), 0.5, kernel="student")
    yield tp.classify(put(MIXED), TABLE, np.array(["no", "yes"])[CLASSES])
    yield tp.density(x, samples, 2 * tp.Bandwidth(scale_tril=TRIL) / put([1, 2]))


def rules(put):
    samples = put(CLEAN)
    yield tp.select_bandwidth(samples, "silverman", structure="full", weights=WEIGHTS).covariance
    yield tp.select_bandwidth(samples, "root-n", h0=2, weights=WEIGHTS).scale
    yield tp.select_bandwidth(put(MANY[:, 0].round(1)), "sheather-jones").scale
    yield tp.select_bandwidth(put(MIXED), structure="full", categorical=[1]).covariance


def information(put):
    samples = put(CORRELATED).requires_grad_()
    yield from with_gradients(tp.entropy(samples, weights=WEIGHTS), samples)
    yield tp.entropy(samples, 0.1, kernel="epanechnikov")
    yield tp.mutual_information(*samples.T)
    yield tp.mutual_information(samples[:, 0], CLASSES.astype("f"))
    yield tp.mutual_information(samples[:, 0], CLEAN[:, 1], 0.3, weights=WEIGHTS)
    mixed = put(np.c_[CLASSES, CORRELATED])
    yield tp.entropy(mixed, categorical=[0])
    yield tp.mutual_information(mixed[:, :2], mixed[:, 2:], categorical=[0])


def distribution(put):
    x, samples = put(X), put(CLEAN)
    plain, bounded = tp.Parzen(samples, weights=WEIGHTS), tp.Parzen(samples, 0.2, bounds=(0, 1))
    for parzen in (plain, bounded):
        given, one = parzen.condition(0, [0.25, 0.5]), parzen.marginal(1)
        yield from (parzen.log_prob(x), parzen.mean, parzen.covariance_matrix)
        yield from (parzen.box_prob([0, 0], x), one.cdf(0.5), one.icdf([0.3]))
        yield from (given.mean, given.variance, given.log_prob([[0.4]]))
        for drawn in (parzen.expand([2]), given):
            yield drawn.support.check(drawn.sample((3,)))
    yield torch.distributions.biject_to(bounded.support)(x)
    heavy = tp.Parzen(samples[:, 0], 0.2, kernel="student", bounds=(0, 1))
    yield from (heavy.cdf(x), heavy.variance)
    yield tp.Parzen(samples, tp.Bandwidth(scale_tril=TRIL)).condition(0, 0.5).variance
    mixed = tp.Parzen(put(np.c_[CLEAN, 2 * GROUPS]), 0.4, categorical=[2], weights=WEIGHTS)
    yield from (mixed.category_probs(), mixed.condition(0, [0.25, 0.5]).category_probs())
    yield from (mixed.condition(2, 4).mean, mixed.box_prob([0, 0, 2], [1, 1, 2]))
    yield mixed.support.check(mixed.sample((3,)))
    yield put(mixed.decode(mixed.samples)[2])
    for kernel in KERNELS:
        yield tp.Parzen(samples, 0.2, kernel=kernel).rsample((2,)).isfinite()
        yield tp.Parzen(samples[:, 0], 0.2, kernel=kernel).cdf(0.4)


def regions(put):
    samples, tilted = put(CLEAN).requires_grad_(), tp.Bandwidth(scale_tril=TRIL)
    parzen = tp.Parzen(samples, tilted, weights=WEIGHTS)
    yield from with_gradients(parzen.box_prob(-np.inf, X), samples)
    (x, y), density = parzen.grid(8)
    yield from (x, y, density, parzen.log_level(0.5, draws=2000).round())
    wide = tp.Bandwidth.from_covariance(np.eye(4) + 1)
    yield tp.Parzen(put(np.c_[CLEAN, CORRELATED]), wide).box_prob(0, 1)
    yield tp.Parzen(samples, 0.15, weights=WEIGHTS, bounds=(0, 1), periodic=[True, False]).modes()
    yield tp.Parzen(put(np.c_[CLEAN[:, 0], CLASSES]), 0.3, categorical=[1]).modes()


def _fit(*arguments, **keywords):
    fit = tp.learn_bandwidth(*arguments, **keywords)
    assert fit.converged
    return fit.bandwidth.scale, fit.log_likelihood


def learning(put):
    yield from _fit(put(CORRELATED))
    mixed = put(np.c_[CLASSES, CORRELATED])
    yield from _fit(mixed, categorical=[0])
    yield from _fit(
        mixed,
        categorical=[0],
        labels=CORRELATED[:, 0] > np.median(CORRELATED[:, 0]),
        structure="full",
    )
    copies = np.c_[CLEAN.round(1), np.ones(48)][np.arange(48) // 2]
    yield from _fit(put(copies), structure="full", weights=WEIGHTS, groups=GROUPS + 2**30)
    yield from _fit(put(CLEAN), X, structure="scalar", adaptive=True, bounds=(0, 1))
    yield tp.nn.ParzenClassifier(put(CLEAN), CLASSES)(X).exp()
    yield from _fit(put(np.c_[CLEAN, np.ones(48)]), adaptive=True, spherical=True)


def regression(put):
    x, samples, targets = (put(a).requires_grad_() for a in (X, CLEAN, CORRELATED))
    yield from with_gradients(tp.regress(x, samples, targets, weights=WEIGHTS), x, samples, targets)
    yield tp.regress(X, CLEAN, put(WEIGHTS), 0.05, kernel="epanechnikov")
    yield tp.regress(put(MIXED), TABLE, WEIGHTS)
    stray, twice = np.r_[99, CORRELATED[1:, 1] + WEIGHTS[1:] / 5], np.arange(60) % 48
    yield _fit(put(CLEAN[twice]), targets=stray[twice])[1]
    yield _fit(put(CLEAN), X, targets=CORRELATED, held_out_targets=X, structure="scalar")[1]


def modules(put):
    x, samples = put(X), put(CLEAN)
    layer = tp.nn.ParzenDensity(samples, learn_samples=True, learn_weights=True, bounds=(0, 1))
    yield from with_gradients(layer(x), *layer.parameters())
    moved = tp.nn.ParzenDensity(CLEAN[:5].astype("f"), structure="full").to(x)
    yield moved.loo_log_density()
    moved.load_state_dict(layer.state_dict())
    yield from (moved(X), moved.distribution().mean)
    yield tp.nn.ParzenClassifier(samples, CLASSES, "scott", priors=[0.4, 0.6])(x)
    mixed = tp.nn.ParzenDensity(put(MIXED), structure="full", learn_samples=True, categorical=[1])
    yield from with_gradients(mixed(MIXED), *mixed.parameters())


def estimators(put):
    like, width = put(X), tp.Bandwidth(scale=np.array([0.2, 0.3]))
    density = tp.sklearn.KernelDensity(bandwidth=width, device=like.device)
    density.fit(CLEAN, sample_weight=WEIGHTS)
    assert density.sample(3, random_state=0).shape == (3, 2)
    yield put(density.score_samples(X))
    yield put(tp.sklearn.KNeighborsDensity(device=like.device).fit(CLEAN).score_samples(X))
    classifier = tp.sklearn.ParzenClassifier("scott", device=like.device).fit(CLEAN, CLASSES)
    yield put(classifier.predict_proba(X))
    classifier.set_params(categorical=[2]).fit(np.c_[CLEAN, GROUPS], CLASSES)
    yield put(classifier.predict_proba(np.c_[X, range(5)]))
    detector = tp.sklearn.ParzenOutlierDetector(bandwidth=0.3, categorical=[2], device=like.device)
    detector.partial_fit(np.c_[CLEAN, GROUPS], sample_weight=WEIGHTS)
    yield put(detector.decision_function(np.r_[np.c_[X, range(5)], np.c_[CLEAN, GROUPS]]))


def directions(put):
    x, samples = put(X - 0.5).requires_grad_(), put(np.c_[CLEAN - 0.4, WEIGHTS + 0.1])
    flat, length = samples[:, :2], put(0.2).requires_grad_()
    window = tp.Bandwidth(scale=length, per_sample=put(0.5 + WEIGHTS))
    yield from with_gradients(tp.log_density(x, flat, window, spherical=True), x, length)
    yield tp.loo_log_density(samples, weights=WEIGHTS, spherical=True)
    yield tp.entropy(samples, spherical=True)
    parzen = tp.Parzen(samples, window, spherical=True)
    yield from (parzen.mean, parzen.covariance_matrix, parzen.support.check(parzen.rsample((3,))))
    yield tp.nn.ParzenDensity(flat, 0.3, learn_samples=True, spherical=True)(x)
    yield tp.nn.ParzenClassifier(flat, CLASSES, "scott", spherical=True)(x)
    places = tp.sklearn.KernelDensity(bandwidth=0.2, metric="haversine", device=x.device)
    yield put(places.fit(CLEAN).score_samples(X))


def plots(put):
    from matplotlib.figure import Figure

    samples, axes = put(CLEAN[:12]), Figure().subplots(1, 6)
    fit = tp.learn_bandwidth(samples[:, 0], structure="scalar", robust=False)
    curve = tp.plot.density(samples[:, 0], fit, ax=axes[0]).lines[0].get_xydata()
    yield put(np.interp(0.4, *curve.T))
    yield put(tp.plot.history(fit, ax=axes[1]).lines[0].get_ydata()[-1])
    yield put(tp.plot.bandwidth_curve(samples, ax=axes[2]).lines[0].get_ydata().max())
    assert tp.plot.density(samples, 0.2, groups=put(GROUPS[:12] > 0), ax=axes[3]).collections
    yield put(tp.plot.density(put(GROUPS), ax=axes[5], categorical=[0]).containers[0].datavalues)
    classifier = tp.nn.ParzenClassifier(samples, np.arange(12) % 2, 0.2)
    assert tp.plot.decision_regions(classifier, ax=axes[4]).collections


CALLS = [
    directions,
    densities,
    posteriors,
    rules,
    information,
    distribution,
    regions,
    learning,
    regression,
    modules,
    estimators,
    plots,
]


def results(call, dtype, device="cpu"):
    return list(call(lambda array: torch.tensor(array, dtype=dtype, device=device)))


def stray_lengths(device):
    """A 0-d bandwidth on one device, with the data on the other."""

    def scores(length, x, samples):
        yield tp.log_density(x, samples, length)
        yield tp.loo_log_density(samples, tp.Bandwidth(scale=length, per_sample=1 + samples[:, 0]))
        yield tp.entropy(samples, length)
        yield tp.mutual_information(*samples.T, length)
        yield tp.Parzen(samples[:, 0], length).cdf(x)
        yield tp.select_bandwidth(samples, "root-n", h0=length).scale
        yield tp.nn.ParzenDensity(samples, length)(x) + length.float().to(x.device)

    def found(own, of_data, dtype=torch.float32):
        length = torch.tensor(0.3, dtype=dtype, device=own, requires_grad=True)
        x, samples = (torch.tensor(a, dtype=torch.float32, device=of_data) for a in (X, MANY**2))
        for score in scores(length, x, samples):
            _, slope = with_gradients(score, length)
            assert (score.device, score.dtype, slope.device) == (x.device, x.dtype, length.device)
            yield score.cpu(), slope.cpu().float()

    expected = list(found("cpu", "cpu"))
    for case in [(device, "cpu"), ("cpu", device), ("cpu", device, torch.float64)]:
        assert_close(list(found(*case)), expected, rtol=1e-3, atol=1e-4)


def like_the_cpu(call, device):
    """With defaults that would spoil any tensor made without a device or a dtype."""
    expected = results(call, torch.float64)
    torch.set_default_dtype(torch.float64)
    with torch.device("meta"):
        found = results(call, torch.float32, device)
    torch.set_default_dtype(torch.float32)
    assert {x.device for x in found} == {device}
    tolerance = 5e-3 if call in (learning, plots) else 2e-4  # a fit stops sooner in float32
    found = [x.cpu().to(y) for x, y in zip(found, expected, strict=True)]
    assert_close(found, expected, rtol=tolerance, atol=tolerance)


if __name__ == "__main__":
    from tests.stand_in import DEVICE

    warnings.simplefilter("error", RuntimeWarning)
    with pytest.raises(TypeError, match="no float64"):
        torch.ones(2, device=DEVICE).double()
    with pytest.raises(RuntimeError, match="and on cpu"):
        torch.ones(2, device=DEVICE) + torch.ones(2)
    stray_lengths(DEVICE)
    for each in CALLS:
        like_the_cpu(each, DEVICE)
