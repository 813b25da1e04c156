"""Evaluating densities on the CPU: every pair, then the routes that skip work."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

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
from tests.oracle import KERNELS

N = 20_000
CHART = Path(__file__).parents[1] / "docs" / "speed.png"


def scott(n, d):
    return n ** (-1 / (d + 4))


def direct(x, samples, h, **options):
    return tp.log_density(x, samples, h, method="direct", **options)


def against_peers(call, x, samples, h, names):
    """Our time and the peers'. The fastest of those is timed again, in turns with ours."""
    others = peers.time_peers(x, samples, h, names)
    best = min(others, key=others.get)
    peer, share = peers.prepared(best, x, samples, h)
    ours, again = seconds_each(call, peer)
    return ours, others | {best: min(others[best], again / share)}


def every_pair():
    comparison("Every pair: Gaussian, float32, 20,000 samples and queries")
    rates = {}
    for d in (1, 2, 3, 8, 16, 64, 784):
        x, samples, h = torch.randn(N, d), torch.randn(N, d), scott(N, d)
        ours, others = against_peers(partial(direct, x, samples, h), x, samples, h, peers.CPU)
        compare(f"d={d}", ours, others)
        rates[d] = {name: N * N / time for name, time in {"torchparzen": ours, **others}.items()}
    for m, n in ((10, 10**6), (10**6, 10)):
        for d in (3, 64):
            x, samples = torch.randn(m, d), torch.randn(n, d)
            names = list(peers.CPU)[: 4 if d > 3 else None]
            times = against_peers(partial(direct, x, samples, 0.5), x, samples, 0.5, names)
            compare(f"{m:,} queries on {n:,}, d={d}", *times)
    for d in (1, 2, 8):
        x, samples, h = torch.randn(N, d).double(), torch.randn(N, d).double(), scott(N, d)
        others = peers.time_peers(x, samples, h, ["SciPy", "scikit-learn"])
        compare(
            f"float64 NumPy, d={d}", seconds(partial(direct, x.numpy(), samples.numpy(), h)), others
        )
    return rates


def untuned_sizes(title):
    comparison(f"{title}: every pair of 9,001 queries and 23,017 samples")
    for d in (2, 7, 50):
        x, samples, h = torch.randn(9001, d), torch.randn(23_017, d), scott(23_017, d)
        names = ["flash attention", "chunked torch", "torch.compile"]
        calls = [partial(peers.CPU[name][0](samples, h), x) for name in names]
        ours, *others = seconds_each(partial(direct, x, samples, h), *calls, budget=0.6)
        compare(f"d={d}", ours, dict(zip(names, others, strict=True)))


def chart(rates):
    from matplotlib import pyplot

    figure, ax = pyplot.subplots(figsize=(7.5, 4), layout="constrained")
    for name in rates[1]:
        ours = name == "torchparzen"
        ax.loglog(
            list(rates),
            [rates[d].get(name, np.nan) for d in rates],
            "o-",
            label=name,
            lw=3 if ours else 1,
            ms=6 if ours else 3,
        )
    ax.set(xlabel="features", ylabel="pairs a second", title="Every pair on the CPU")
    ax.set_xticks(list(rates), map(str, rates))
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(CHART, dpi=110)


def relative_costs():
    dimensions = (1, 3, 8, 16, 32, 64)
    table(
        "Time over our own Gaussian forward pass, every pair",
        "Case",
        *(f"d={d}" for d in dimensions),
    )
    cells = {}
    for d in dimensions:
        x, samples, weights = torch.randn(N, d), torch.randn(N, d), torch.rand(N)
        scale = torch.full((d,), scott(N, d))

        def differentiate(*chosen, tensors=(x, samples, scale, weights)):
            inputs = [t.detach().requires_grad_(k in chosen) for k, t in enumerate(tensors)]
            direct(*inputs[:3], weights=inputs[3] if 3 in chosen else None).sum().backward()

        calls = {
            "forward and backward, all gradients": partial(differentiate, 0, 1, 2, 3),
            "value and the bandwidth's gradient": partial(differentiate, 2),
            **{
                kernel: partial(direct, x, samples, "scott", kernel=kernel)
                for kernel in KERNELS[1:]
            },
        }
        for name, call in calls.items():
            time, base = seconds_each(call, partial(direct, x, samples, scale), budget=0.1)
            cells.setdefault(name, []).append(ratio(time / base))
    for name, values in cells.items():
        row(name, *values)


def fft_kde(x, samples, h):
    from KDEpy import FFTKDE
    from scipy.ndimage import map_coordinates

    d = x.shape[1]
    grid, values = FFTKDE(bw=h).fit(samples).evaluate((1024,) * d if d > 1 else 1024)
    low, high = grid.min(0), grid.max(0)
    return map_coordinates(
        values.reshape((1024,) * d), ((x - low) / (high - low) * 1023).T, order=1
    )


def million_points():
    n = 10**6
    comparison("A million samples and queries, Scott's bandwidth, set-up included")
    growth = []
    for d in (1, 2, 3):
        x, samples = torch.randn(n, d), torch.randn(n, d)
        name, peer, scale = (
            ("KDEpy FFTKDE", partial(fft_kde, x.numpy(), samples.numpy(), scott(n, d)), 1)
            if d < 3
            else ('method="direct"', partial(direct, x[:10_000], samples, "scott"), 100)
        )
        ours, other = seconds_each(partial(tp.log_density, x, samples), peer)
        compare(f"Gaussian, d={d}", ours, {name: other * scale})
        double = seconds(partial(tp.log_density, x.double(), samples.double()))
        tenth = seconds(partial(tp.log_density, x[: n // 10], samples[: n // 10]))
        growth.append((f"d={d}", ratio(double / ours), ratio(ours / tenth)))
    x, samples = torch.randn(n, 2), torch.randn(n, 2)
    tree = peers.sklearn_kde(samples, scott(n, 2) * 6**0.5, "epanechnikov")
    others = {"scikit-learn, Epanechnikov": seconds(lambda: tree(x[:2000]), warm=False) * n / 2000}
    for kernel in ("epanechnikov", "hypercube"):
        compare(
            f"{kernel}, d=2", seconds(partial(tp.log_density, x, samples, kernel=kernel)), others
        )
    table(
        "Gaussian at a million points", "Case", "float64 over float32", "Time over 100,000 points"
    )
    for cells in growth:
        row(*cells)


def _adaptive_step(samples, scale, factors):
    scale, factors = (x.detach().requires_grad_() for x in (scale, factors))
    bandwidth = tp.Bandwidth(scale=scale, per_sample=factors)
    tp.loo_log_density(samples, bandwidth).sum().backward()


def per_sample_factors():
    columns = ("Route", "Leave-one-out", "With gradients", 'Speed-up over "direct"')
    table("Log-normal rows with factors that span 1:100", "Case", *columns)
    for n, d, at_random in [
        (300_000, 1, False),
        (300_000, 2, False),
        (300_000, 2, True),
        (10**6, 2, False),
        (300_000, 3, False),
    ]:
        samples, scale = torch.randn(n, d).exp(), torch.tensor(scott(n, d))
        by_place = samples.prod(1).pow(1 / d).clamp(0.1, 10)
        factors = 10 ** (2 * torch.rand(n) - 1) if at_random else by_place
        bandwidth = tp.Bandwidth(scale=scale, per_sample=factors)
        ours = seconds(partial(tp.loo_log_density, samples, bandwidth))
        every_pair = seconds(partial(direct, samples[:2000], samples, bandwidth)) * n / 2000
        row(
            f"{n:,} × {d}, factors {'at random' if at_random else 'by place'}",
            tp.plan(samples, samples, bandwidth).method,
            duration(ours),
            duration(seconds(partial(_adaptive_step, samples, scale, factors))),
            ratio(every_pair / ours),
        )


def auto_against_direct():
    from plotnine.data import diamonds

    table('The default method against "direct"', "Case", "Route", "Time", "Speed-up")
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
        ours = seconds(partial(tp.log_density, x, samples), 0.5)
        row(
            name,
            tp.plan(x, samples).method,
            duration(ours),
            ratio(seconds(partial(direct, x, samples, "scott"), 0.5) / ours),
        )
