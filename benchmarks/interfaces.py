"""Each interface at sizes and shapes that nothing was tuned to."""

import itertools
from functools import partial

import torch

import torchparzen as tp
from benchmarks import exact, peers
from benchmarks.comparing import race, speed_up
from benchmarks.timing import row, table
from torchparzen.sklearn import KernelDensity

SIZES = [(100, 2), (101, 11), (333, 5), (1001, 1), (1001, 40), (3001, 300), (9001, 11)]
H = 0.7


def function_and_peers(samples):
    others = peers.gaussians(samples, H, peers.IN_TORCH)
    if len(samples) * samples.numel() < 10**7:
        others |= peers.formulas(samples, H)
    return {"Function": partial(tp.log_density, samples=samples, bandwidth=H)}, others


def objects_and_peers(samples):
    """An object is built beforehand, so the peers' samples are prepared beforehand too."""
    ours = {
        "Distribution": tp.Parzen(samples, H).log_prob,
        "Module": torch.no_grad()(tp.nn.ParzenDensity(samples, H)),
    }
    if samples.dtype == torch.float64:  # the estimator computes in it, whatever it is given
        fitted = KernelDensity(bandwidth=H).fit(samples.numpy())
        ours["Estimator"] = lambda x: fitted.score_samples(x.numpy())
    makers = {"chunked torch": peers.fitted_product, "flash attention": peers.fitted_attention}
    return ours, {name: make(samples, H) for name, make in makers.items()}


def speed_ups(title, columns, sides):
    table(title, "Points", "d", "dtype", *columns, "Our error", "Peers (error), fastest first")
    for (n, d), dtype in itertools.product(SIZES, (torch.float32, torch.float64)):
        x, samples = torch.randn(2, n, d, dtype=dtype)
        ours, others = race(x, exact.log_density(x, samples, H), *sides(samples))
        cells = {own.name: speed_up(own, others[0]) for own in ours}
        row(
            f"{n:,}",
            d,
            str(dtype).removeprefix("torch."),
            *(cells.get(name, "") for name in columns),
            max(ours, key=lambda own: own.error).error_cell,
            "; ".join(map(str, others)),
        )


def main():
    speed_ups("Speed-up over the fastest peer, set-up included", ["Function"], function_and_peers)
    speed_ups(
        "Speed-up over the fastest peer, both built beforehand",
        ["Distribution", "Module", "Estimator"],
        objects_and_peers,
    )
