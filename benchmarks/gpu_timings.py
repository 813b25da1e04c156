"""The jobs that `benchmarks.gpu` times, each beside its peers and its target on an H100."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import torchparzen as tp
from benchmarks import exact, job_peers, peers, steps
from benchmarks.comparing import Peer, Result, lazily, measure, speed_up
from benchmarks.evaluation import scott
from benchmarks.timing import duration, row, seconds, table


def ours(samples, h, method="direct"):
    return lambda x: tp.log_density(x, samples, h, method=method)


def whole(formula, is_compiled=False):
    """A peer that holds every pair at once."""

    def make(samples, h):
        return partial(peers.compiled(formula) if is_compiled else formula, samples=samples, h=h)

    return make


def as_module(samples, h):
    layer = tp.nn.ParzenDensity(samples, h, learn_samples=samples.requires_grad)
    return layer if samples.requires_grad else torch.no_grad()(layer)


def neighbour(samples, h):
    return lambda x: tp.knn_log_density(x, samples, 10)


def cdf(samples, h):
    return tp.Parzen(samples, h).cdf


def learner(samples, h):
    return lambda x: tp.learn_bandwidth(samples, structure="diagonal", progress=False)


def value(evaluate, x):
    return evaluate(x)


def gradients(evaluate, x):
    """All that want a gradient get one, and that of the queries is returned for the check."""
    x = x.detach().requires_grad_()
    evaluate(x).sum().backward()
    return x.grad


def second_derivative(evaluate, x):
    return gradients(partial(steps.squared_score, evaluate), x)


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


def tenth(make):
    return lambda samples, h: make(samples, 10)


DIFFERENTIABLE = {
    "PyKeOps": peers.keops,
    "torch.compile": peers.compiled_torch,
    "compiled product": peers.compiled_product,
    "chunked torch": peers.chunked_torch,
}
LARGE = DIFFERENTIABLE | {"attention": peers.flash_attention, "JAX": peers.jax_kde}
WHOLE = {
    "bare formula": whole(peers.bare_formula),
    "matrix product": whole(peers.product_formula),
    "cdist": whole(peers.cdist_formula),
}
BATCHED = WHOLE | {
    "torch.compile": whole(peers.bare_formula, is_compiled=True),
    "compiled product": whole(peers.product_formula, is_compiled=True),
}
SEARCHES = {
    "PyKeOps": tenth(job_peers.neighbour_by_keops),
    "chunked torch": tenth(job_peers.neighbour_by_product),
}
CDFS = {"PyKeOps": job_peers.cdf_by_keops, "chunked torch": job_peers.cdf_by_torch}
COMPILING = (*peers.COMPILED, "PyKeOps", "JAX")  # too slow to rehearse; the CPU benchmarks run them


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
        yield Job("with gradients", size, size, d, target, gradients, peers=DIFFERENTIABLE)
    twice = {name: LARGE[name] for name in ("PyKeOps", "chunked torch")}
    yield Job("second derivative", wide, wide, 3, 7, second_derivative, peers=twice)
    for d, target in [(3, 2), (64, 10)]:
        yield Job("tenth neighbour", wide, wide, d, target, make=neighbour, peers=SEARCHES)
    yield Job("cdf", n, n, 1, 11, make=cdf, peers=CDFS)
    yield Job("queries that are samples", n, n, 64, None, data=the_samples)
    yield Job("300 clusters", wide, wide, 64, None, data=clusters)
    yield Job(
        "300 clusters with gradients",
        wide,
        wide,
        64,
        None,
        gradients,
        ours,
        DIFFERENTIABLE,
        data=clusters,
    )
    yield Job("sparse samples", n, n, 3, None, data=sparse)
    yield Job("every pair", 20_000, 20_000, 3, None)
    yield Job("every pair", 10**7, 100, 3, 0.8)
    yield Job("every pair", 100, 10**7, 3, 1.2)
    for size, d, target in [(100, 2, 0.14), (1000, 2, 0.14), (1000, 64, 0.25)]:
        yield Job("small call", size, size, d, target, peers=LARGE | WHOLE)
    yield Job("training step", 256, 256, 2, 1.0, gradients, as_module, DIFFERENTIABLE | WHOLE)
    yield Job("64 problems with gradients", 512, 512, 2, 1.2, gradients, peers=BATCHED, batch=(64,))
    for d, target in [(1, 1.5), (2, 3), (3, 25)]:
        yield Job(
            'method="auto"', 10**6, 10**6, d, target, make=partial(ours, method="auto"), peers={}
        )
    yield Job("module", 10**6, 10**6, 2, 3, make=as_module, peers={})
    yield Job("learn_bandwidth", 10**6, 10**6, 2, 300, make=learner, peers={})


def exact_answer(job, x, samples, h):
    """For the first queries, or the whole of a batch."""
    if job.make is neighbour:
        return exact.knn_log_density(x, samples, 10)
    if job.make is cdf:
        return exact.cdf(x, samples, h)

    def formula(queries, rows):
        return job.step(partial(exact.formula, samples=rows, h=h), queries)

    if job.batch:
        return formula(exact.double(x), exact.double(samples))
    return exact.at_queries(formula, x, samples)


def report_job(job, x, samples, names):
    case, h = f"{job.name}, {job.m:,} × {job.n:,}, d={job.d}", scott(job.n, job.d)
    target, budget = duration(job.target / 1000) if job.target else "", 0.3 * x.is_cuda
    call = partial(job.step, job.make(samples, h), x)
    time = seconds(call, budget)
    if job.make is learner:
        row(case, "torchparzen", duration(time), target, "", "")
        return
    expected = exact_answer(job, x, samples, h)
    own = Result("torchparzen", time, exact.error(call(), expected))
    row(case, own.name, own.time_cell, target, "", own.error_cell)
    for name in names:
        # A peer that stores pairs is timed on some of the queries.
        rows = None if name in ("PyKeOps", "attention") else max(100, 10**9 // job.n)
        evaluate = partial(job.step, lazily(job.peers[name], samples, h))
        peer = Peer(evaluate, rows, has_set_up=name not in peers.COMPILED)
        other = measure(name, peer, x, expected, budget=budget)
        row(case, name, other.time_cell, "", speed_up(own, other), other.error_cell)


def report(device, rehearse):
    columns = ("Job", "Library", "Time", "Target", "Over ours", "Error")
    table("The Gaussian, in float32 unless stated", *columns)
    for job in jobs():
        names = [name for name in job.peers if not (rehearse and name in COMPILING)]
        report_job(job, *job.tensors(device, 20 if rehearse else math.inf), names)
