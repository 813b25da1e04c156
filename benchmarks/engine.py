"""What the engine shares and fuses: batches, weightings, second derivatives and large k."""

from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

import torchparzen as tp
from benchmarks import peers, steps
from benchmarks.comparing import comparison
from benchmarks.evaluation import FEWER, N, direct, scott
from benchmarks.features import compare_neighbours
from benchmarks.timing import ratios_by_features
from tests import oracle


def fused_calls(d):
    x, samples, weights = torch.randn(FEWER, d), torch.randn(FEWER, d), torch.rand(32, FEWER)
    scale = torch.full((d,), scott(FEWER, d))
    given = (x, samples, scale)
    forward, one = partial(direct, *given), partial(direct, *given, weights=weights[0])
    loss = partial(steps.squared_score, direct)
    return {
        "second derivative, by queries and bandwidth": (
            partial(steps.gradients, lambda q, h: loss(q, samples, h), x, scale),
            forward,
        ),
        "and by the samples too": (partial(steps.gradients, loss, *given), forward),
        "forward mode, in everything": (partial(torch.func.jvp, direct, given, given), forward),
        "vmap(grad) over the queries": (
            partial(torch.func.vmap(torch.func.grad(direct), (0, None, None)), *given),
            forward,
        ),
        "32 weightings, over one": (partial(direct, *given, weights=weights), one),
        "the same with their gradient": [
            partial(steps.gradients, lambda w: direct(*given, weights=w), chosen)
            for chosen in (weights, weights[0])
        ],
    }


def fused_costs():
    title = f"Time over a forward pass, every pair of {FEWER:,} points"
    ratios_by_features(title, (2, 4, 16, 64), fused_calls)


def mixture_head(x, samples, h, logits):
    return tp.log_density(x[:, None], samples, h, log_weights=logits)


def head_by_product(x, samples, h, logits):
    q, y = x / h, samples / h
    logs = torch.addmm(logits.log_softmax(1) - 0.5 * y.square().sum(1), q, y.T).logsumexp(1)
    return logs - 0.5 * q.square().sum(1) - x.shape[1] * (h * (2 * torch.pi) ** 0.5).log()


def exact_head(x, samples, h, logits):
    def part(q, samples, h, logits):
        return (oracle.log_kernels(q, samples, scale=h) + logits.log_softmax(1)).logsumexp(1)

    pieces = zip(x.split(16), logits.split(16), strict=True)
    return torch.cat([checkpoint(part, q, samples, h, w, use_reentrant=False) for q, w in pieces])


def shared_samples():
    comparison("A mixture head with all gradients, and many neighbours")
    heads = {"matrix product": head_by_product, "compiled product": peers.compiled(head_by_product)}
    for m, n, d in [(256, 5000, 64), (1000, 777, 5)]:
        tensors = (torch.randn(m, d), torch.randn(n, d), torch.tensor(1.0), torch.randn(m, n))
        case = f"mixture head, {m:,} × {n:,}, d={d}"
        steps.compare_gradients(case, tensors, exact_head, mixture_head, heads)
    for k in (10, 100, 1000, 4000):
        compare_neighbours(2000, N, 3, k)
