"""The jobs that `benchmarks.gpu` times, each beside its peers and its target on an H100."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import torchparzen as tp
from benchmarks import peers
from benchmarks.timing import duration, ratio, row, seconds, table


def ours(samples, h, method="direct", backend="auto"):
    return lambda x: tp.log_density(x, samples, h, method=method, backend=backend)


def bare_formula(samples, h):
    return lambda x: peers.bare_formula(x, samples, h)


def as_module(samples, h):
    layer = tp.nn.ParzenDensity(samples, h, learn_samples=samples.requires_grad)
    return layer if samples.requires_grad else torch.no_grad()(layer)


def neighbour(samples, h):
    return lambda x: tp.knn_log_density(x, samples, 10)


def neighbour_by_keops(samples, h):
    from pykeops.torch import LazyTensor

    return lambda x: LazyTensor(x[:, None]).sqdist(LazyTensor(samples[None])).Kmin(10, dim=1)


def neighbour_by_cdist(samples, h):
    return peers.in_chunks(
        lambda x: torch.cdist(x, samples).topk(10, largest=False)[0], samples, 2**28
    )


def cdf(samples, h, backend="auto"):
    return tp.Parzen(samples, h, backend=backend).cdf


def cdf_by_keops(samples, h):
    """It has no erf, so this is Abramowitz and Stegun's 26.2.17, which loses the far tails."""
    from pykeops.torch import LazyTensor

    def evaluate(x):
        u = LazyTensor(x[:, None] / h) - LazyTensor(samples[None] / h)
        t, series = 1 / (1 + 0.2316419 * u.abs()), 1.330274429
        for coefficient in (-1.821255978, 1.781477937, -0.356563782, 0.319381530):
            series = t * series + coefficient
        tail = t * series * (-0.5 * u.square()).exp() * 0.3989422804
        return u.ifelse(1 - tail, tail).sum(1)[:, 0] / len(samples)

    return evaluate


def cdf_by_ndtr(samples, h):
    return peers.in_chunks(
        lambda x: torch.special.ndtr((x - samples.T) / h).mean(1), samples, 2**28
    )


def learner(samples, h):
    return lambda x: tp.learn_bandwidth(samples, structure="diagonal", progress=False)


def value(evaluate, x):
    evaluate(x)


def gradients(evaluate, x):
    evaluate(x).sum().backward()


def second_derivative(evaluate, x):
    (score,) = torch.autograd.grad(evaluate(x).sum(), x, create_graph=True)
    score.square().sum().backward()


def normal(x, samples):
    return x, samples


def the_samples(x, samples):
    return samples, samples


def clusters(x, samples):
    """Near pairs far from the centre, which tensor cores cannot be trusted with."""
    centres = 4 * torch.randn(300, x.shape[1], device=x.device)
    return [rows + centres[torch.randint(300, (len(rows),))] for rows in (x, samples)]


def sparse(x, samples):
    """Nearly every query is many bandwidths from all samples."""
    return 100 * x, 100 * samples


LARGE = {
    "PyKeOps": peers.keops,
    "torch.compile": peers.compiled_torch,
    "chunked torch": peers.chunked_torch,
    "JAX": peers.jax_kde,
}
COMPILING = ("PyKeOps", "torch.compile", "JAX")  # too slow to rehearse; the CPU benchmarks run them
SMALL = LARGE | {"bare formula": bare_formula}
SEARCHES = {"PyKeOps": neighbour_by_keops, "chunked torch": neighbour_by_cdist}
CDFS = {"PyKeOps": cdf_by_keops, "chunked torch": cdf_by_ndtr}


class Job(NamedTuple):
    name: str
    m: int
    n: int
    d: int
    target: float | None  # milliseconds on an H100
    step: Callable = value
    make: Callable = ours  # from the samples and a bandwidth to a function of the queries
    peers: dict = LARGE
    dtype: torch.dtype = torch.float32
    batch: tuple = ()
    data: Callable = normal  # from standard normal queries and samples

    def tensors(self, device, most=math.inf):
        like = {"device": device, "dtype": self.dtype}
        drawn = (torch.randn(*self.batch, min(k, most), self.d, **like) for k in (self.m, self.n))
        return [x.clone().requires_grad_(self.step is not value) for x in self.data(*drawn)]


def jobs():
    n, wide = 10**5, 30_000
    targets = {1: 3.4, 2: 4, 3: 4.4, 5: 5.5, 8: 5.5, 15: 5.5, 16: 5.5, 32: 6.5, 64: 10, 128: 20}
    yield from (Job("every pair", n, n, d, target) for d, target in targets.items())
    yield Job("every pair", wide, wide, 784, 13)
    yield Job("every pair in float64", wide, wide, 64, 12, dtype=torch.float64)
    for size, d, target in [(n, 3, 12), (n, 16, 16), (n, 64, 32), (10**4, 784, 7)]:
        yield Job("with gradients", size, size, d, target, gradients)
    yield Job("second derivative", wide, wide, 3, 7, second_derivative)
    for d, target in [(3, 2), (64, 10)]:
        yield Job("tenth neighbour", wide, wide, d, target, make=neighbour, peers=SEARCHES)
    yield Job("cdf", n, n, 1, 11, make=cdf, peers=CDFS)
    yield Job("queries that are samples", n, n, 64, None, data=the_samples)
    yield Job("300 clusters", wide, wide, 64, None, data=clusters)
    yield Job("300 clusters with gradients", wide, wide, 64, None, gradients, data=clusters)
    yield Job("sparse samples", n, n, 3, None, data=sparse)
    yield Job("every pair", 20_000, 20_000, 3, None)
    yield Job("every pair", 10**7, 100, 3, 0.8)
    yield Job("every pair", 100, 10**7, 3, 1.2)
    for size, d, target in [(100, 2, 0.14), (1000, 2, 0.14), (1000, 64, 0.25)]:
        yield Job("small call", size, size, d, target, peers=SMALL)
    yield Job("training step", 256, 256, 2, 1.0, gradients, as_module, SMALL)
    batched = {"bare formula": bare_formula}
    yield Job("64 problems with gradients", 512, 512, 2, 1.2, gradients, peers=batched, batch=(64,))
    for d, target in [(1, 1.5), (2, 3), (3, 25)]:
        yield Job(
            'method="auto"', 10**6, 10**6, d, target, make=partial(ours, method="auto"), peers={}
        )
    yield Job("module", 10**6, 10**6, 2, 3, make=as_module, peers={})
    yield Job("learn_bandwidth", 10**6, 10**6, 2, 300, make=learner, peers={})


def measure(job, make, x, samples):
    """Seconds, and for a density or a cdf the largest error on a few queries."""
    h = job.n ** (-1 / (job.d + 4))
    evaluate, error = make(samples, h), ""
    if job.make not in (neighbour, learner):
        some, rows = x.detach()[..., :64, :].double(), samples.detach().double()
        reference = cdf if job.make is cdf else ours
        exact = reference(rows, h, backend="torch")(some)
        error = f"{(evaluate(x).detach()[..., :64] - exact).abs().max().item():.0e}"
    return seconds(partial(job.step, evaluate, x), 0.3 if x.is_cuda else 0), error


def measure_peer(job, name, x, samples):
    """A peer that stores pairs is timed on some of the queries, and scaled."""
    m = x.shape[-2]
    rows = m if name == "PyKeOps" else min(m, max(100, 10**9 // job.n))
    time, error = measure(job, job.peers[name], x[..., :rows, :], samples)
    return time * m / rows, error


def report(device, rehearse):
    columns = ("Job", "Library", "Time", "Target", "Over ours", "Error")
    table("The Gaussian, in float32 unless stated", *columns)
    for job in jobs():
        x, samples = job.tensors(device, 20 if rehearse else math.inf)
        case = f"{job.name}, {job.m:,} × {job.n:,}, d={job.d}"
        time, error = measure(job, job.make, x, samples)
        row(
            case,
            "torchparzen",
            duration(time),
            duration(job.target / 1000) if job.target else "",
            "",
            error,
        )
        for name in job.peers:
            if rehearse and name in COMPILING:
                continue
            try:
                other, error = measure_peer(job, name, x, samples)
            except Exception as failure:
                row(case, name, f"cannot run: {type(failure).__name__}", "", "", "")
            else:
                row(case, name, duration(other), "", ratio(other / time), error)
