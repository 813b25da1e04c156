"""What the engine shares and fuses: batches, weightings, second derivatives and large k."""

from functools import partial

import numpy as np
import torch
from sklearn.neighbors import NearestNeighbors

import torchparzen as tp
from benchmarks.evaluation import N, direct, scott
from benchmarks.timing import compare, comparison, ratio, row, seconds, seconds_each, table


def second_derivative(x, samples, scale, learned):
    """A step of score matching, which differentiates the queries' gradient."""
    x, *rest = (t.detach().requires_grad_(k < learned) for k, t in enumerate((x, scale, samples)))
    (score,) = torch.autograd.grad(direct(x, rest[1], rest[0]).sum(), x, create_graph=True)
    score.square().sum().backward()


def weighted_step(x, samples, scale, weights):
    direct(x, samples, scale, weights=weights.detach().requires_grad_()).sum().backward()


def fused_costs():
    dimensions = (2, 4, 16, 64)
    table("Time over a forward pass, every pair", "Case", *(f"d={d}" for d in dimensions))
    cells = {}
    for d in dimensions:
        x, samples, weights = torch.randn(N, d), torch.randn(N, d), torch.rand(32, N)
        given = (x, samples, torch.full((d,), scott(N, d)))
        forward, one = partial(direct, *given), partial(direct, *given, weights=weights[0])
        calls = {
            "second derivative, by queries and bandwidth": (
                partial(second_derivative, *given, 2),
                forward,
            ),
            "and by the samples too": (partial(second_derivative, *given, 3), forward),
            "forward mode, in everything": (partial(torch.func.jvp, direct, given, given), forward),
            "vmap(grad) over the queries": (
                partial(torch.func.vmap(torch.func.grad(direct), (0, None, None)), *given),
                forward,
            ),
            "32 weightings, over one": (partial(direct, *given, weights=weights), one),
            "the same with their gradient": tuple(
                partial(weighted_step, *given, w) for w in (weights, weights[0])
            ),
        }
        for name, (call, base) in calls.items():
            time, unit = seconds_each(call, base, budget=0.1)
            cells.setdefault(name, []).append(ratio(time / unit))
    for name, values in cells.items():
        row(name, *values)


def mixture_head(x, samples, h, logits):
    return tp.log_density(x[:, None], samples, h, log_weights=logits)


def mixture_head_by_cdist(x, samples, h, logits):
    exponents = logits.log_softmax(1) - 0.5 * (torch.cdist(x, samples) / h).square()
    return exponents.logsumexp(1) - samples.shape[1] * (h * (2 * torch.pi) ** 0.5).log()


def step(formula, *tensors):
    formula(*(x.detach().requires_grad_() for x in tensors)).sum().backward()


def shared_samples():
    comparison("A mixture head with all gradients, and many neighbours")
    for m, n, d in [(256, 5000, 64), (1000, 777, 5)]:
        tensors = (torch.randn(m, d), torch.randn(n, d), torch.tensor(1.0), torch.randn(m, n))
        heads = (partial(step, head, *tensors) for head in (mixture_head, mixture_head_by_cdist))
        ours, other = seconds_each(*heads)
        compare(f"mixture head, {m:,} × {n:,}, d={d}", ours, {"cdist and logsumexp": other})
    random = np.random.default_rng(0)
    x, samples = random.normal(size=(2000, 3)), random.normal(size=(N, 3))
    for k in (10, 100, 1000, 4000):
        search = NearestNeighbors(n_neighbors=k)
        others = {
            "scikit-learn": seconds(lambda s=search: s.fit(samples).kneighbors(x), warm=False),
            "cdist and kthvalue": seconds(
                lambda k=k: torch.cdist(torch.from_numpy(x), torch.from_numpy(samples)).kthvalue(k)
            ),
        }
        ours = seconds(partial(tp.knn_log_density, x, samples, k))
        compare(f"{k:,}th neighbour, 2,000 × 20,000, d=3", ours, others)
