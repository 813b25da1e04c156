"""Evaluating a density on the CPU by summing every pair."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import torch

import torchparzen as tp
from benchmarks import exact, peers
from benchmarks.comparing import compare, comparison
from benchmarks.timing import ratios_by_features
from tests.oracle import KERNELS

N = 20_000
FEWER = 8000  # points, for the many ratios of our own calls
CHART = Path(__file__).parents[1] / "docs" / "speed.png"


def scott(n, d):
    return n ** (-1 / (d + 4))


def direct(x, samples, h, **options):
    return tp.log_density(x, samples, h, method="direct", **options)


def against_peers(case, x, samples, h, names):
    expected, ours = exact.log_density(x, samples, h), partial(direct, samples=samples, h=h)
    return compare(case, x, expected, ours, peers.gaussians(samples, h, names))


def contenders(d):
    """Those that are far behind with fewer features would take minutes with more."""
    most = {"torch.compile": 16, "scikit-learn with rtol": 8}
    most |= dict.fromkeys(("compiled product", *peers.IN_TORCH), math.inf)
    return [name for name in peers.CPU if d <= most.get(name, 64)]


def every_pair():
    comparison(f"Every pair: Gaussian, float32, {N:,} samples and queries")
    rates = {}
    for d in (1, 2, 3, 8, 16, 64, 784):
        results = against_peers(f"d={d}", *torch.randn(2, N, d), scott(N, d), contenders(d))
        rates[d] = {result.name: N * N / result.seconds for result in results if result.is_right}
    for m, n in ((10, 10**6), (10**6, 10)):
        for d in (3, 64):
            case, names = f"{m:,} queries on {n:,}, d={d}", (*peers.COMPILED, *peers.IN_TORCH)
            against_peers(case, torch.randn(m, d), torch.randn(n, d), 0.5, names)
    x, samples = torch.randn(2, N, 2, dtype=torch.float64)
    names = (*peers.COMPILED, *peers.IN_TORCH, "SciPy", "scikit-learn")
    against_peers("float64, d=2", x, samples, scott(N, 2), names)
    chart(rates)


def untuned_sizes(title):
    m, n = 9001, 23_017
    comparison(f"{title}: every pair of {m:,} queries and {n:,} samples")
    for d in (2, 7, 50):
        names = ("torch.compile" if d < 8 else "compiled product", *peers.IN_TORCH)
        against_peers(f"d={d}", torch.randn(m, d), torch.randn(n, d), scott(n, d), names)


def chart(rates):
    """A peer has no point where it was left out, failed or was wrong."""
    from matplotlib import pyplot

    figure, ax = pyplot.subplots(figsize=(7.5, 4), layout="constrained")
    for name in ("torchparzen", *peers.CPU):
        style = (
            {"lw": 3, "ms": 6, "color": "black"} if name == "torchparzen" else {"lw": 1, "ms": 3}
        )
        ax.loglog(
            list(rates), [rates[d].get(name, np.nan) for d in rates], "o-", label=name, **style
        )
    ax.set(xlabel="features", ylabel="pairs a second", title="Every pair on the CPU")
    ax.set_xticks(list(rates), map(str, rates))
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(CHART, dpi=110)


def relative_costs():
    def cases(d):
        x, samples, weights = torch.randn(FEWER, d), torch.randn(FEWER, d), torch.rand(FEWER)
        scale = torch.full((d,), scott(FEWER, d))

        def differentiate(*chosen):
            tensors = (x, samples, scale, weights)
            inputs = [t.detach().requires_grad_(k in chosen) for k, t in enumerate(tensors)]
            direct(*inputs[:3], weights=inputs[3] if 3 in chosen else None).sum().backward()

        calls = {
            "forward and backward, all gradients": partial(differentiate, 0, 1, 2, 3),
            "value and the bandwidth's gradient": partial(differentiate, 2),
        }
        for kernel in KERNELS[1:]:
            bandwidth = tp.select_bandwidth(samples, kernel=kernel)
            calls[kernel] = partial(direct, x, samples, bandwidth, kernel=kernel)
        return {name: (call, partial(direct, x, samples, scale)) for name, call in calls.items()}

    title = f"Time over our own Gaussian forward pass, every pair of {FEWER:,} points"
    ratios_by_features(title, (1, 3, 16, 64), cases)
