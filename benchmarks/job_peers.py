"""Other ways to the k-th neighbour's density, the cdf and regression, as in `peers`."""

import math
from functools import partial

import numpy as np
import torch
from scipy.spatial import KDTree
from sklearn.neighbors import NearestNeighbors

from benchmarks import peers
from benchmarks.peers import chunk_size, in_chunks, on_part


def from_radii(radii, samples, k):
    n, d = samples.shape
    log_ball = d / 2 * math.log(math.pi) - math.lgamma(d / 2 + 1)
    return math.log(k / n) - log_ball - d * torch.as_tensor(radii).log()


def neighbour_by_scipy(samples, k):
    def evaluate(x):
        tree = KDTree(samples.numpy(), balanced_tree=False)
        radii, _ = tree.query(x.numpy(), [k], workers=torch.get_num_threads())
        return from_radii(radii[:, 0], samples, k)

    return evaluate


def neighbour_by_sklearn(samples, k, algorithm="kd_tree"):
    search = NearestNeighbors(n_neighbors=k, algorithm=algorithm, n_jobs=torch.get_num_threads())
    return lambda x: from_radii(
        search.fit(samples.numpy()).kneighbors(x.numpy())[0][:, -1], samples, k
    )


def neighbour_by_product(samples, k):
    def evaluate(x):
        squares = samples.square().sum(1)

        def part(q):
            gaps = torch.addmm(squares, q, samples.T, alpha=-2)
            return gaps.topk(k, largest=False, sorted=False)[0].amax(1) + q.square().sum(1)

        return from_radii(in_chunks(part, samples, chunk_size(samples))(x).sqrt(), samples, k)

    return evaluate


def neighbour_by_keops(samples, k):
    LazyTensor = peers.lazy_tensor(samples)

    def evaluate(x):
        squares = LazyTensor(x[:, None]).sqdist(LazyTensor(samples[None])).Kmin(k, dim=1)
        return from_radii(squares[:, -1].sqrt(), samples, k)

    return evaluate


def neighbours(samples, k):
    makers = {
        "SciPy's tree": neighbour_by_scipy,
        "scikit-learn's tree": neighbour_by_sklearn,
        "scikit-learn's brute force": partial(neighbour_by_sklearn, algorithm="brute"),
        "matrix product and topk": neighbour_by_product,
    }
    return {name: on_part(make, samples, k, pairs=2e7) for name, make in makers.items()}


def cdf_by_torch(samples, h):
    def evaluate(x):
        y, q = (points / (h * 2**0.5) for points in (samples, x))
        return in_chunks(lambda part: (y.T - part).erfc_().mean(1), y, chunk_size(y))(q) / 2

    return evaluate


def cdf_by_scipy(samples, h):
    def evaluate(x):
        kde = peers.fitted_scipy(samples, h)
        return np.array([kde.integrate_box_1d(-np.inf, end) for end in x[:, 0].tolist()])

    return evaluate


def cdf_by_keops(samples, h):
    """It has no erf, so this is Abramowitz and Stegun's 26.2.17, which loses the far tails."""
    LazyTensor = peers.lazy_tensor(samples)

    def evaluate(x):
        u = LazyTensor(x[:, None] / h) - LazyTensor(samples[None] / h)
        t, series = 1 / (1 + 0.2316419 * u.abs()), 1.330274429
        for coefficient in (-1.821255978, 1.781477937, -0.356563782, 0.319381530):
            series = t * series + coefficient
        tail = t * series * (-0.5 * u.square()).exp() * 0.3989422804
        return u.ifelse(1 - tail, tail).sum(1)[:, 0] / len(samples)

    return evaluate


def regress_by_product(samples, targets, h):
    def evaluate(x):
        y = samples / h
        bias = -0.5 * y.square().sum(1)
        return in_chunks(
            lambda q: torch.addmm(bias, q, y.T).softmax(1) @ targets, y, chunk_size(y)
        )(x / h)

    return evaluate


def regress_by_attention(samples, targets, h):
    """The fused routine wants queries, keys and values of one width."""
    width = max(samples.shape[1] + 1, targets.shape[1])

    def evaluate(x):
        q, y = x / h, samples / h
        parts = (
            peers.as_heads(q, q.new_ones(len(q), 1)),
            peers.as_heads(y, -0.5 * y.square().sum(1, keepdim=True)),
            targets[None, None],
        )
        heads = (torch.nn.functional.pad(part, (0, width - part.shape[-1])) for part in parts)
        means = torch.nn.functional.scaled_dot_product_attention(*heads, scale=1)
        return means[0, 0, :, : targets.shape[1]]

    return evaluate


def regress_by_statsmodels(samples, targets, h):
    """Of one target. It also finds the marginal effects, which cannot be turned off."""
    from statsmodels.nonparametric.kernel_regression import KernelReg

    d = samples.shape[1]
    return lambda x: (
        KernelReg(targets.numpy(), samples.numpy(), "c" * d, "lc", [h] * d, rng=0)
        .fit(x.numpy())[0]
        .reshape(-1, 1)
    )


def regressions(samples, targets, h):
    """Nadaraya and Watson's estimate in torch, for a matrix of targets."""
    makers = {"matrix product": regress_by_product, "flash attention": regress_by_attention}
    return {name: on_part(make, samples, targets, h) for name, make in makers.items()}
