"""Directions: their cost beside plain points, and their bandwidths beside a grid search."""

import math

import numpy as np
import torch
from sklearn.datasets import load_digits

import torchparzen as tp
from benchmarks.timing import duration, ratio, row, seconds_each, table


def costs():
    table("Directions against as many plain features", "Case", "Plain", "Directions", "Ratio")

    def compare(case, n, d, bandwidth, backward=False):
        x, samples = torch.nn.functional.normalize(torch.randn(2, n, d), dim=-1)

        def call(spherical):
            result = tp.log_density(x, samples, bandwidth, spherical=spherical)
            return result.sum().backward() if backward else result

        plain, ours = seconds_each(lambda: call(False), lambda: call(True), budget=0.4)
        row(f"{n:,} × {n:,} × {d}{case}", duration(plain), duration(ours), ratio(ours / plain))

    for n, d in [(100, 3), (5000, 3), (100_000, 3), (2000, 512)]:
        compare("", n, d, 0.3)
    for n in (100, 5000):
        compare(", Scott's rule", n, 3, "scott")
        compare(", the length's gradient", n, 3, torch.tensor(0.3, requires_grad=True), True)
        factors = tp.Bandwidth(scale=0.3, per_sample=torch.rand(n) + 0.5)
        compare(", per-sample factors", n, 3, factors)


def data_sets(random):
    def about(centres, spreads, n=1600):
        centres = np.array(centres, float) / np.linalg.norm(centres, axis=1, keepdims=True)
        which = random.integers(len(centres), size=n)
        noise = random.normal(size=(n, centres.shape[1]))
        return centres[which] + np.broadcast_to(spreads, len(centres))[which, None] * noise

    digits = random.permutation(load_digits().data)
    yield "one mode", about([[1, 2, 3]], 0.2)
    yield "two opposite modes", about([[0, 0, 1], [0, 0, -1]], 0.1)
    yield "three modes on the circle", about([[2, 0], [-1, math.sqrt(3)], [-1, -math.sqrt(3)]], 0.2)
    yield "uniform", random.normal(size=(1600, 3))
    yield "uniform, 128 features", random.normal(size=(1600, 128))
    yield (
        "30 clusters of many sizes",
        about(random.normal(size=(30, 3)), np.geomspace(2e-3, 0.2, 30)),
    )
    yield "20 clusters, 256 features", about(random.normal(size=(20, 256)), 0.04)
    yield "digits", digits
    yield "digits, centred", digits - digits.mean(0)


def compare_bandwidths(name, train, test):
    def score(bandwidth):
        return f"{tp.log_density(test, train, bandwidth, spherical=True).mean():.3f}"

    best = max(
        np.geomspace(1e-3, 10, 60).tolist(),
        key=lambda h: tp.loo_log_density(train, h, spherical=True).mean(),
    )
    one, auto = (tp.learn_bandwidth(train, structure=x, spherical=True) for x in ("scalar", "auto"))
    row(name, score("scott"), score(best), score(one), score(auto))


def accuracy():
    table("Mean test log density", "Data", "Scott's rule", "Grid search", "One length", "Default")
    for name, rows in data_sets(np.random.default_rng(0)):
        compare_bandwidths(name, rows[:800], rows[800:])
