"""What each job should give at the first few queries, by brute force in float64 on the CPU."""

import math

import torch

from tests import oracle

CHECKED = 32  # queries
MOST_ELEMENTS = 2**23  # of the differences that are held at once


def double(values):
    if isinstance(values, torch.Tensor):
        return values.detach().to("cpu", torch.float64)
    return torch.tensor(values, dtype=torch.float64)


def error(found, expected):
    """The largest difference, relative where the expected value exceeds one.

    `expected` may cover only the first rows. Tuples are compared part by part.
    """
    if isinstance(expected, tuple):
        return max(map(error, found, expected, strict=True))
    found = double(found[: len(expected)] if expected.ndim else found)
    if found.shape != expected.shape:
        return math.inf
    gaps = ((found - expected).abs() / expected.abs().clamp_min(1)).where(found != expected, 0)
    return gaps.nan_to_num(math.inf, math.inf).max().item()


def at_queries(formula, x, samples, count=CHECKED):
    """`formula(queries, samples)` at the first `count` queries."""
    samples = double(samples)
    parts = double(x[:count]).split(max(1, MOST_ELEMENTS // samples.numel()))
    return torch.cat([formula(part, samples) for part in parts])


def formula(x, samples, h, kernel="gaussian"):
    """The whole log density, with its graph, from tensors that are in float64 already."""
    return oracle.log_density(x, samples, kernel, scale=torch.as_tensor(h, dtype=torch.float64))


def log_density(x, samples, h, kernel="gaussian"):
    return at_queries(lambda q, y: formula(q, y, double(h), kernel), x, samples)


def loo_log_density(samples, count=CHECKED, **bandwidth):
    """`bandwidth` holds the oracle's `scale`, `scale_tril` or `per_sample`."""
    samples, sizes = double(samples), {name: double(x) for name, x in bandwidth.items()}
    places, results = torch.arange(len(samples)), []
    for part in places[:count].split(max(1, MOST_ELEMENTS // samples.numel())):
        logs = oracle.log_kernels(samples[part], samples, **sizes)
        results.append(logs.masked_fill(part[:, None] == places, -math.inf).logsumexp(1))
    return torch.cat(results) - math.log(len(samples) - 1)


def regress(x, samples, targets, h):
    targets, scale = double(targets), double(h)
    return at_queries(
        lambda q, y: oracle.log_kernels(q, y, scale=scale).softmax(1) @ targets, x, samples
    )


def knn_log_density(x, samples, k):
    n, d = samples.shape
    radii = at_queries(lambda q, y: (q[:, None] - y).norm(dim=2).sort()[0][:, k - 1], x, samples)
    return math.log(k / n) + oracle.log_peak("tophat", d) - d * radii.log()


def cdf(x, samples, h):
    """Of one feature, given as a column."""
    return at_queries(lambda q, y: torch.erfc((y.T - q) / (h * 2**0.5)).mean(1) / 2, x, samples)
