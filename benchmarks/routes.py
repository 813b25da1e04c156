"""The routes that skip work: a million points, per-sample factors, and the planner's choice."""

from functools import partial

import numpy as np
import torch
from plotnine.data import diamonds

import torchparzen as tp
from benchmarks import exact, peers, steps
from benchmarks.comparing import compare, comparison, lazily
from benchmarks.evaluation import N, direct, scott
from benchmarks.timing import duration, ratio, row, seconds, seconds_each, seconds_scaled, table

NODES = {1: (1024,), 2: (256, 512, 1024), 3: (128,)}  # along each axis of KDEpy's grids


def million_peers(samples, h, kernel):
    found = {
        f"KDEpy, {nodes:,} nodes": lazily(peers.fft_kde, samples, h, kernel, nodes)
        for nodes in NODES[samples.shape[1]]
    }
    if kernel == "gaussian":
        return found | {
            "flash attention": peers.on_part(peers.flash_attention, samples, h, pairs=5e8)
        }
    trees = {
        "epanechnikov": {"scikit-learn": partial(peers.tuned_sklearn_kde, kernel=kernel)},
        "hypercube": {
            "SciPy's tree": peers.hypercube_by_scipy,
            "scikit-learn's tree": peers.hypercube_by_sklearn,
        },
    }[kernel]
    pairs = 1e9 if kernel == "epanechnikov" else 2e10
    return found | {name: peers.on_part(x, samples, h, pairs=pairs) for name, x in trees.items()}


def million_points():
    n, growth = 10**6, []
    comparison("A million samples and queries, one length by Scott's rule, set-up included")
    for kernel, d in [*(("gaussian", d) for d in NODES), ("epanechnikov", 2), ("hypercube", 2)]:
        x, samples = torch.randn(2, n, d)
        h = tp.select_bandwidth(samples, kernel=kernel).scale.mean().item()
        ours = partial(tp.log_density, samples=samples, bandwidth=h, kernel=kernel)
        expected = exact.log_density(x, samples, h, kernel)
        own, *_ = compare(f"{kernel}, d={d}", x, expected, ours, million_peers(samples, h, kernel))
        if kernel == "gaussian":
            double = seconds(partial(tp.log_density, x.double(), samples.double(), h))
            tenth = seconds(
                partial(tp.log_density, x[: n // 10], samples[: n // 10], scott(n // 10, d))
            )
            every_pair = seconds_scaled(partial(direct, samples=samples, h=h), x, 2000)
            ratios = double / own.seconds, own.seconds / tenth, every_pair / own.seconds
            growth.append((f"d={d}", *map(ratio, ratios)))
    columns = ("float64 over float32", "Time over 100,000 points", 'Speed-up over "direct"')
    table("Gaussian at a million points", "Case", *columns)
    for cells in growth:
        row(*cells)


def adaptive_loo(samples, scale, factors):
    return tp.loo_log_density(samples, tp.Bandwidth(scale=scale, per_sample=factors))


def per_sample_factors():
    columns = ("Route", "Leave-one-out", "Error", "With gradients", 'Speed-up over "direct"')
    table("Log-normal rows with factors that span 1:100", "Case", *columns)
    for n, d, at_random in [
        (300_000, 1, False),
        (300_000, 2, False),
        (300_000, 2, True),
        (100_000, 3, False),
    ]:
        samples, scale = torch.randn(n, d).exp(), torch.tensor(scott(n, d))
        by_place = samples.prod(1).pow(1 / d).clamp(0.1, 10)
        factors = 10 ** (2 * torch.rand(n) - 1) if at_random else by_place
        bandwidth = tp.Bandwidth(scale=scale, per_sample=factors)
        loo = partial(adaptive_loo, samples)
        expected = exact.loo_log_density(samples, scale=scale, per_sample=factors)
        error = exact.error(loo(scale, factors), expected)
        ours = seconds(partial(loo, scale, factors), warm=False)
        every_pair = seconds_scaled(partial(direct, samples=samples, h=bandwidth), samples, 2000)
        row(
            f"{n:,} × {d}, factors {'at random' if at_random else 'by place'}",
            tp.plan(samples, samples, bandwidth).method,
            duration(ours),
            f"{error:.0e}",
            duration(seconds(partial(steps.gradients, loo, scale, factors))),
            ratio(every_pair / ours),
        )


def auto_against_direct():
    table('The default method against "direct"', "Case", "Route", "Time", "Error", "Speed-up")
    gems = torch.tensor(diamonds[["carat", "price", "depth"]].to_numpy(np.float32))
    cases = {
        f"normal, {n:,} points, d={d}": (torch.randn(n, d), torch.randn(n, d))
        for n, d in [(100, 2), (3000, 1), (7000, 2), (N, 3), (N, 5), (N, 40)]
    }
    cases["10 queries on 10⁶, d=2"] = (torch.randn(10, 2), torch.randn(10**6, 2))
    cases["queries far outside, d=2"] = (torch.randn(N, 2) * 100, torch.randn(N, 2))
    cases["Cauchy, 50,000 points, d=2"] = tuple(torch.empty(2, 50_000, 2).cauchy_())
    cases |= {f"diamonds, d={d}": (gems[:, :d], gems[:, :d]) for d in (2, 3)}
    for name, (x, samples) in cases.items():
        auto = partial(tp.log_density, x, samples)
        ours, every_pair = seconds_each(auto, partial(auto, method="direct"), budget=0.4)
        error = exact.error(
            auto(), exact.log_density(x, samples, tp.select_bandwidth(samples).scale)
        )
        route = tp.plan(x, samples).method
        row(name, route, duration(ours), f"{error:.0e}", ratio(every_pair / ours))
