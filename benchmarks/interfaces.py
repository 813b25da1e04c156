"""Each interface at sizes and shapes that nothing was tuned to."""

from functools import partial

import numpy as np
import torch
from scipy.stats import gaussian_kde
from sklearn.neighbors import NearestNeighbors

import torchparzen as tp
from benchmarks import peers
from benchmarks.timing import (
    compare,
    comparison,
    duration,
    ratio,
    row,
    seconds,
    seconds_each,
    table,
)
from torchparzen.sklearn import KernelDensity


def interfaces():
    table(
        "Speed-up of each interface over the fastest peer",
        "Points",
        "d",
        "dtype",
        "Fastest peer",
        "Function",
        "Distribution",
        "Module",
        "Estimator",
    )
    for n, d in [
        (100, 2),
        (101, 11),
        (333, 5),
        (1001, 1),
        (1001, 40),
        (3001, 300),
        (9001, 5),
        (9001, 11),
    ]:
        for dtype in (torch.float32, torch.float64):
            x, samples = torch.randn(2, n, d, dtype=dtype)
            others = peers.time_peers(
                x, samples, 0.7, ["chunked torch", "flash attention", "SciPy"]
            )
            if n * n * d < 10**8:
                others["bare formula"] = seconds(partial(peers.bare_formula, x, samples, 0.7), 0.2)
            calls = [
                partial(tp.log_density, x, samples, 0.7),
                partial(tp.Parzen(samples, 0.7).log_prob, x),
                partial(torch.no_grad()(tp.nn.ParzenDensity(samples, 0.7)), x),
                partial(KernelDensity(bandwidth=0.7).fit(samples.numpy()).score_samples, x.numpy()),
            ]
            best = min(others, key=others.get)
            cells = [ratio(others[best] / seconds(call, 0.2)) for call in calls]
            # The estimator computes in float64 whatever it is given.
            row(
                f"{n:,}",
                d,
                str(dtype)[6:],
                f"{best}, {duration(others[best])}",
                *cells[:3],
                cells[3] if dtype == torch.float64 else "",
            )


def training_step(formula, *tensors):
    formula(*(x.detach().requires_grad_() for x in tensors)).sum().backward()


def score_matching(formula, x, samples, h):
    x, h = x.detach().requires_grad_(), h.detach().requires_grad_()
    (score,) = torch.autograd.grad(formula(x, samples, h).sum(), x, create_graph=True)
    score.square().sum().backward()


def features():
    comparison("Other features")
    x, samples = torch.randn(2, 100, 2)
    small = {
        "bare formula": partial(peers.bare_formula, x, samples, 0.5),
        "chunked torch": partial(peers.chunked_torch(samples, 0.5), x),
        "SciPy": partial(peers.scipy_kde(samples, 0.5), x),
    }
    for name, peer in small.items():
        ours, other = seconds_each(partial(tp.log_density, x, samples, 0.5), peer)
        compare("100 × 100, d=2", ours, {name: other})
    compare(
        "the same by Scott's rule",
        seconds(partial(tp.log_density, x, samples)),
        {"SciPy": seconds(small["SciPy"])},
    )

    for name, step, shape in [
        ("training step, 256 × 256, d=16", training_step, (256, 16)),
        ("training step, 64 × 512 × 512, d=2", training_step, (64, 512, 2)),
        ("second derivatives, 2,000 × 2,000, d=3", score_matching, (2000, 3)),
    ]:
        tensors = (*torch.randn(2, *shape), torch.tensor(0.7))
        compare(
            name,
            seconds(partial(step, tp.log_density, *tensors)),
            {"bare formula": seconds(partial(step, peers.bare_formula, *tensors))},
        )

    x, samples = np.random.default_rng(0).normal(size=(2, 20_000, 2))
    parzen, scipy = tp.Parzen(samples), gaussian_kde(samples.T)
    compare(
        "10⁶ draws, d=2",
        seconds(partial(parzen.sample, (10**6,))),
        {"SciPy": seconds(partial(scipy.resample, 10**6))},
    )
    line, scipy = tp.Parzen(samples[:, 0]), gaussian_kde(samples[:, 0])
    compare(
        "cdf, 1,000 × 20,000",
        seconds(partial(line.cdf, x[:1000, 0])),
        {"SciPy": seconds(lambda: [scipy.integrate_box_1d(-np.inf, v) for v in x[:1000, 0]])},
    )
    estimator = KernelDensity(bandwidth=0.2).fit(samples)
    others = peers.time_peers(torch.tensor(x), torch.tensor(samples), 0.2, ["scikit-learn"])
    compare(
        "KernelDensity.score_samples, 20,000 × 20,000, d=2",
        seconds(partial(estimator.score_samples, x)),
        others,
    )

    for n, d in [(1000, 2), (20_000, 2), (200_000, 2), (20_000, 5), (20_000, 11), (20_000, 64)]:
        x, samples = np.random.default_rng(0).normal(size=(2, n, d))
        search = partial(
            lambda x, samples: NearestNeighbors(n_neighbors=10).fit(samples).kneighbors(x),
            x,
            samples,
        )
        compare(
            f"10th neighbour, {n:,} points, d={d}",
            seconds(partial(tp.knn_log_density, x, samples, 10)),
            {"scikit-learn": seconds(search, warm=False)},
        )

    table(
        "The cost of bounds on both features, uniform data, Scott's bandwidth",
        "Points",
        "Method",
        "Time",
        "Over no bounds",
    )
    for n, method in [(2000, "auto"), (20_000, "direct"), (20_000, "auto"), (10**6, "auto")]:
        call = partial(tp.log_density, *torch.rand(2, n, 2), method=method)
        bounded = seconds(partial(call, bounds=(0, 1)))
        row(f"{n:,}", method, duration(bounded), ratio(bounded / seconds(call)))
