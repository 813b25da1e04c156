"""Small calls, training steps, draws, the cdf, the estimator and neighbours, beside their peers."""

from functools import partial

import torch

import torchparzen as tp
from benchmarks import exact, job_peers, peers, steps
from benchmarks.comparing import compare, comparison, lazily
from torchparzen.sklearn import KernelDensity

EAGER = {
    "bare formula": peers.bare_formula,
    "matrix product": peers.product_formula,
    "cdist": peers.cdist_formula,
}
TO_COMPILE = {"torch.compile": peers.bare_formula, "compiled product": peers.product_formula}


def small_calls():
    x, samples = torch.randn(2, 100, 2)
    others = peers.formulas(samples, 0.5) | peers.gaussians(
        samples, 0.5, ("torch.compile", *peers.IN_TORCH, "SciPy")
    )
    ours = partial(tp.log_density, samples=samples, bandwidth=0.5)
    compare("100 × 100, d=2", x, exact.log_density(x, samples, 0.5), ours, others)

    def by_rule(x):
        lengths = samples.std(0) * len(samples) ** (-1 / 6)
        return peers.product_formula(x / lengths, samples / lengths, 1.0) - lengths.log().sum()

    expected = exact.log_density(x, samples, samples.double().std(0) * len(samples) ** (-1 / 6))
    ours = partial(tp.log_density, samples=samples)
    compare("the same by Scott's rule", x, expected, ours, {"matrix product": by_rule})


def training_steps():
    formulas = EAGER | {name: peers.compiled(x) for name, x in TO_COMPILE.items()}
    for case, shape in [
        ("training step, 256 × 256, d=16", (256, 16)),
        ("training step, 64 × 512 × 512, d=2", (64, 512, 2)),
    ]:
        tensors = (*torch.randn(2, *shape), torch.tensor(0.7))
        steps.compare_gradients(case, tensors, exact.formula, tp.log_density, formulas)
    losses = {name: partial(steps.squared_score, x) for name, x in EAGER.items()}
    for name, formula in TO_COMPILE.items():
        losses[name] = peers.compiled(partial(steps.traceable_squared_score, formula))
    steps.compare_gradients(
        "second derivatives, 2,000 × 2,000, d=3",
        (*torch.randn(2, 2000, 3), torch.tensor(0.7)),
        partial(steps.squared_score, exact.formula),
        partial(steps.squared_score, tp.log_density),
        losses,
    )


def moments(points):
    points = exact.double(points)
    return points.mean(0), points.T.cov(correction=0)


def draws(samples, h=0.5):
    """The error is in their mean and covariance, of which chance explains about 2e-3."""

    def by_torch(x):
        chosen = samples[torch.randint(len(samples), (len(x),))]
        return chosen.add_(torch.randn_like(chosen), alpha=h)

    others = {
        "torch": by_torch,
        "SciPy": lambda x: peers.fitted_scipy(samples, h).resample(len(x)).T,
    }
    mean, covariance = moments(samples)
    expected = mean, covariance + h**2 * torch.eye(samples.shape[1])
    compare(
        "10⁶ draws, d=2",
        range(10**6),
        expected,
        lambda x: tp.Parzen(samples, h).sample((len(x),)),
        others,
        moments,
    )


def cdf(x, samples, h=0.2):
    makers = {"erfc in torch": job_peers.cdf_by_torch, "SciPy": job_peers.cdf_by_scipy}
    compare(
        f"cdf, {len(x):,} × {len(samples):,}",
        x,
        exact.cdf(x, samples, h),
        lambda x: tp.Parzen(samples, h).cdf(x),
        {name: lazily(make, samples, h) for name, make in makers.items()},
    )


def estimator(x, samples, h=0.2):
    others = peers.gaussians(
        samples, h, (*peers.IN_TORCH, "scikit-learn", "scikit-learn with rtol")
    )
    others["KDEpy, 256 nodes"] = lazily(peers.fft_kde, samples, h, nodes=256)
    compare(
        f"KernelDensity's fit and score_samples, {len(x):,} × {len(samples):,}, d=2",
        x,
        exact.log_density(x, samples, h),
        lambda x: KernelDensity(bandwidth=h).fit(samples.numpy()).score_samples(x.numpy()),
        others,
    )


def compare_neighbours(m, n, d, k):
    x, samples = (torch.randn(size, d, dtype=torch.float64) for size in (m, n))
    compare(
        f"{k:,}th neighbour, {m:,} × {n:,}, d={d}",
        x,
        exact.knn_log_density(x, samples, k),
        partial(tp.knn_log_density, samples=samples, k=k),
        job_peers.neighbours(samples, k),
    )


def main():
    comparison("Small calls and training steps, in float32")
    small_calls()
    training_steps()
    comparison("Other features, in float64")
    x, samples = torch.randn(2, 20_000, 2, dtype=torch.float64)
    draws(samples)
    cdf(x[:1000, :1].clone(), samples[:, :1].clone())
    estimator(x, samples)
    for n, d in [(1000, 2), (20_000, 2), (200_000, 2), (20_000, 11), (20_000, 64)]:
        compare_neighbours(n, n, d, 10)
