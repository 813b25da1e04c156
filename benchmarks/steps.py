"""Steps of training. Each takes a formula and its tensors, and gives their gradients."""

from functools import partial

import torch

from benchmarks import exact
from benchmarks.comparing import compare


def gradients(formula, *tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    return torch.autograd.grad(formula(*leaves).sum(), leaves)


def squared_score(formula, x, *rest):
    """The loss of score matching, whose gradients are second derivatives. `x` must want one."""
    (score,) = torch.autograd.grad(formula(x, *rest).sum(), x, create_graph=True)
    return score.square()


def traceable_squared_score(formula, x, *rest):
    """The same for `torch.compile`, which can differentiate its own result only once."""
    return torch.func.grad(lambda q: formula(q, *rest).sum())(x).square()


def compare_gradients(case, tensors, oracle, ours, peers):
    """A row of a `comparison` for the gradients of formulas in all their tensors."""
    x, *rest = tensors

    def step(formula, x):
        return gradients(formula, x, *rest)

    expected = gradients(oracle, *map(exact.double, tensors))
    steps = {name: partial(step, formula) for name, formula in peers.items()}
    return compare(case, x, expected, partial(step, ours), steps)
