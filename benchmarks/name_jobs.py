"""A job for each public name, with the ways that one would do it without this library.

Each way takes a `Problem`, prepares what a user would keep between calls, and gives a function of
the queries.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from KDEpy import FFTKDE
from matplotlib.figure import Figure
from scipy.optimize import elementwise
from scipy.stats import gaussian_kde
from sklearn import cluster, feature_selection, model_selection, neighbors
from torch.special import ndtr

import torchparzen as tp
from benchmarks import job_peers, peers

K = 5  # neighbours


class Problem(NamedTuple):
    x: torch.Tensor
    samples: torch.Tensor
    y: torch.Tensor
    labels: torch.Tensor
    h: float

    @classmethod
    def of(cls, n, d):
        x, samples = torch.randn(2, n, d, dtype=torch.float64)
        y = samples[:, 0].sin() + 0.3 * torch.randn(n)
        return cls(x, samples, y, y.argsort().argsort() * 3 // n, n ** (-1 / (d + 4)))

    @property
    def parzen(self):
        return tp.Parzen(self.samples, self.h)

    @property
    def line(self):
        return self.samples[:, 0].contiguous()

    def in_chunks(self, function):
        return peers.in_chunks(function, self.samples, peers.chunk_size(self.samples))


class Job(NamedTuple):
    name: str
    ours: Callable
    peers: dict[str, Callable]
    queries: float = math.inf  # at most; with none, a peer's time cannot be scaled from a few
    most_for_peers: float = math.inf  # rows
    is_same: bool = True  # whether the peers compute the same numbers
    d: int = 2


def _by_torch(make):
    return lambda p: make(p.samples, p.h)


def _logits(samples, h):
    """The Gaussian's exponents at queries, but for a term that all of a query's share."""
    keys = samples / h
    bias = -0.5 * keys.square().sum(1)
    return lambda x: torch.addmm(bias, x / h, keys.T)


def _loo_by_torch(p):
    def evaluate(x):
        logits, parts, start = _logits(p.samples, p.h), [], 0
        for rows in p.samples[: len(x)].split(max(1, 2**21 // len(p.samples))):
            (terms := logits(rows)).diagonal(start).fill_(-math.inf)
            parts.append(terms.logsumexp(1) - 0.5 * (rows / p.h).square().sum(1))
            start += len(rows)
        return torch.cat(parts) - peers.normaliser(p.samples[1:], p.h)

    return evaluate


def _neighbour_by_sklearn(p):
    search = neighbors.NearestNeighbors(n_neighbors=K).fit(p.samples.numpy())
    return lambda x: job_peers.from_radii(search.kneighbors(x.numpy())[0][:, -1], p.samples, K)


def _mean_by_torch(p):
    return job_peers.regress_by_product(p.samples, p.y, p.h)


def _conditional_mean_by_torch(p):
    mean = job_peers.regress_by_product(p.samples[:, :1], p.samples[:, 1], p.h)
    return lambda x: mean(x[:, :1])


def _posteriors_by_torch(p):
    one_hot = torch.nn.functional.one_hot(p.labels).double()
    shares = job_peers.regress_by_product(p.samples, one_hot, p.h)
    return lambda x: shares(x).log()


def _posteriors_by_sklearn(p):
    groups = [p.samples[p.labels == k].numpy() for k in range(3)]
    fits = [(neighbors.KernelDensity(bandwidth=p.h).fit(rows), len(rows)) for rows in groups]

    def evaluate(x):
        joint = [fit.score_samples(x.numpy()) + math.log(size) for fit, size in fits]
        return torch.from_numpy(np.stack(joint, 1)).log_softmax(1)

    return evaluate


def _mean_by_statsmodels(p):
    mean = job_peers.regress_by_statsmodels(p.samples, p.y, p.h)
    return lambda x: mean(x)[:, 0]


def _cdf_by_torch(p):
    cdf = job_peers.cdf_by_torch(p.line[:, None], p.h)
    return lambda x: cdf(x[:, :1])


def _icdf_by_scipy(p):
    cdf = _cdf_by_torch(p)

    def gap(at, level):
        return cdf(torch.from_numpy(at).reshape(-1, 1)).numpy().reshape(at.shape) - level

    return lambda x: elementwise.find_root(gap, (-9.0, 9.0), args=(ndtr(x[:, 0]).numpy(),)).x


def _boxes_by_torch(p):
    def evaluate(x):
        u = (x[:, :, None] - p.samples.T) / p.h
        return (ndtr(u + 1 / p.h) - ndtr(u)).prod(1).mean(1)

    return p.in_chunks(evaluate)


def _draws_by_torch(p):
    def draw(x):
        return p.samples[torch.randint(len(p.samples), (len(x),))] + p.h * torch.randn_like(x)

    return draw


def _level_by_fft(p):
    def level(_):
        values = np.sort(FFTKDE(bw=p.h).fit(p.samples.numpy()).evaluate(512)[1])
        return values[np.searchsorted(values.cumsum(), 0.1 * values.sum())]

    return level


def _step_of_module(p):
    layer = tp.nn.ParzenDensity(p.samples, p.h, learn_samples=True)
    return lambda x: torch.autograd.grad(layer(x).sum(), list(layer.parameters()))


def _step_by_torch(p):
    samples, h = p.samples.clone().requires_grad_(), p.x.new_full((2,), p.h).requires_grad_()

    def step(x):
        # Each chunk has its own backward pass, or memory would be quadratic.
        for rows in x.split(max(16, 2**21 // len(samples))):
            scores = _logits(samples, h)(rows).logsumexp(1) - 0.5 * (rows / h).square().sum(1)
            torch.autograd.grad((scores - h.log().sum()).sum(), [samples, h])

    return step


def _search(p):
    candidates = {"bandwidth": p.h * np.geomspace(0.25, 4, 10)}
    return model_selection.GridSearchCV(neighbors.KernelDensity(), candidates).fit(
        p.samples.numpy()
    )


def _plot_by_scipy(p):
    ax, grid = Figure().subplots(), np.linspace(-4, 4, 200)
    ax.hist(p.line, 50, density=True)
    ax.plot(grid, gaussian_kde(p.line)(grid))


def _whole(function):
    """A job without queries."""
    return lambda p: lambda _: function(p)


def _fitted(estimator, method, *columns):
    def prepare(p):
        model = estimator(p).fit(p.samples.numpy(), *(getattr(p, x).numpy() for x in columns))
        return lambda x: getattr(model, method)(x.numpy())

    return prepare


def _of_parzen(function):
    return lambda p: partial(function, p.parzen)


def _of_line(function):
    return lambda p: partial(function, tp.Parzen(p.line, p.h))


def _without_gradient(make):
    return lambda p: torch.no_grad()(make(p))


BY_TORCH = {
    "torch, products": _by_torch(peers.chunked_torch),
    "torch, attention": _by_torch(peers.flash_attention),
}
MEANS, POSTERIORS = {"torch": _mean_by_torch}, {"torch": _posteriors_by_torch}
WHOLE = {"queries": 0, "is_same": False}

FUNCTIONS = [
    Job("log_density", lambda p: lambda x: tp.log_density(x, p.samples, p.h), BY_TORCH),
    Job(
        "log_density, d=13",
        lambda p: lambda x: tp.log_density(x, p.samples, p.h),
        BY_TORCH,
        queries=2000,
        d=13,
    ),
    Job("density", lambda p: lambda x: tp.density(x, p.samples, p.h).log(), BY_TORCH),
    Job(
        "loo_log_density",
        _whole(lambda p: tp.loo_log_density(p.samples, p.h)),
        {"torch": _loo_by_torch},
    ),
    Job(
        "knn_log_density",
        lambda p: lambda x: tp.knn_log_density(x, p.samples, K),
        {"SciPy": lambda p: job_peers.neighbour_by_scipy(p.samples, K)},
        queries=0,
    ),
    Job("regress", lambda p: lambda x: tp.regress(x, p.samples, p.y, p.h), MEANS),
    Job("classify", lambda p: lambda x: tp.classify(x, p.samples, p.labels, p.h), POSTERIORS),
    Job(
        "entropy",
        _whole(lambda p: tp.entropy(p.samples, p.h)),
        {"torch": _loo_by_torch},
        is_same=False,
    ),
    Job(
        "mutual_information",
        _whole(lambda p: tp.mutual_information(p.line, p.y)),
        {
            "scikit-learn": _whole(
                lambda p: feature_selection.mutual_info_regression(p.line[:, None], p.y)
            )
        },
        **WHOLE,
    ),
    Job(
        "select_bandwidth",
        _whole(lambda p: tp.select_bandwidth(p.samples)),
        {"SciPy": _whole(lambda p: gaussian_kde(p.samples.numpy().T))},
        **WHOLE,
    ),
    Job(
        "learn_bandwidth",
        _whole(lambda p: tp.learn_bandwidth(p.samples, structure="diagonal", progress=False)),
        {"GridSearchCV": _whole(_search)},
        most_for_peers=2000,
        **WHOLE,
    ),
]

DISTRIBUTION = [
    Job("Parzen.log_prob", _of_parzen(tp.Parzen.log_prob), BY_TORCH),
    Job(
        "Parzen.sample",
        _of_parzen(lambda parzen, x: parzen.sample((len(x),))),
        {"torch": _draws_by_torch},
        **WHOLE,
    ),
    Job("Parzen.cdf", _of_line(lambda line, x: line.cdf(x[:, 0])), {"torch": _cdf_by_torch}, 200),
    Job(
        "Parzen.icdf",
        _of_line(lambda line, x: line.icdf(ndtr(x[:, 0]))),
        {"SciPy and torch": _icdf_by_scipy},
        20,
    ),
    Job(
        "Parzen.box_prob",
        _of_parzen(lambda parzen, x: parzen.box_prob(x, x + 1)),
        {"torch": _boxes_by_torch},
        50,
    ),
    Job(
        "Parzen.variance",
        _of_parzen(lambda parzen, _: parzen.variance),
        {"torch": _whole(lambda p: p.samples.var(0, correction=0) + p.h**2)},
        queries=0,
    ),
    Job(
        "Parzen.condition",
        _of_parzen(lambda parzen, x: parzen.condition(0, x[:, 0]).mean[:, 0]),
        {"torch": _conditional_mean_by_torch},
    ),
    Job(
        "Parzen.modes",
        _of_parzen(lambda parzen, _: parzen.modes()),
        {
            "MeanShift": _whole(
                lambda p: cluster.mean_shift(p.samples, bandwidth=2 * p.h, bin_seeding=True)
            )
        },
        most_for_peers=25_000,
        **WHOLE,
    ),
    Job(
        "Parzen.grid",
        _of_parzen(lambda parzen, _: parzen.grid(256)),
        {"KDEpy": _whole(lambda p: FFTKDE(bw=p.h).fit(p.samples.numpy()).evaluate(256))},
        **WHOLE,
    ),
    Job(
        "Parzen.log_level",
        _of_parzen(lambda parzen, _: parzen.log_level(0.9)),
        {"KDEpy": _level_by_fft},
        **WHOLE,
    ),
]

MODULES = [
    Job(
        "nn.ParzenDensity",
        _without_gradient(lambda p: tp.nn.ParzenDensity(p.samples, p.h)),
        BY_TORCH,
    ),
    Job(
        "nn.ParzenDensity, with gradients",
        _step_of_module,
        {"torch": _step_by_torch},
        is_same=False,
    ),
    Job(
        "nn.ParzenClassifier",
        _without_gradient(lambda p: tp.nn.ParzenClassifier(p.samples, p.labels, p.h)),
        POSTERIORS,
    ),
]

ADAPTERS = [
    Job(
        "sklearn.KernelDensity",
        _fitted(lambda p: tp.sklearn.KernelDensity(bandwidth=p.h), "score_samples"),
        {
            "scikit-learn": _fitted(
                lambda p: neighbors.KernelDensity(bandwidth=p.h), "score_samples"
            )
        },
    ),
    Job(
        "sklearn.KNeighborsDensity",
        _fitted(lambda p: tp.sklearn.KNeighborsDensity(n_neighbors=K), "score_samples"),
        {"scikit-learn": _neighbour_by_sklearn},
        queries=0,
    ),
    Job(
        "sklearn.ParzenClassifier",
        _fitted(lambda p: tp.sklearn.ParzenClassifier(p.h), "predict_log_proba", "labels"),
        {"scikit-learn": _posteriors_by_sklearn},
    ),
    Job(
        "sklearn.ParzenRegressor",
        _fitted(lambda p: tp.sklearn.ParzenRegressor(bandwidth=p.h), "predict", "y"),
        {"statsmodels": _mean_by_statsmodels},
    ),
    Job(
        "sklearn.ParzenOutlierDetector",
        _whole(lambda p: tp.sklearn.ParzenOutlierDetector().fit_predict(p.samples.numpy())),
        {
            "LocalOutlierFactor": _whole(
                lambda p: neighbors.LocalOutlierFactor().fit_predict(p.samples.numpy())
            )
        },
        **WHOLE,
    ),
    Job(
        "plot.density",
        _whole(lambda p: tp.plot.density(p.line, "scott", ax=Figure().subplots())),
        {"SciPy": _whole(_plot_by_scipy)},
        **WHOLE,
    ),
]

JOBS = [*FUNCTIONS, *DISTRIBUTION, *MODULES, *ADAPTERS]
