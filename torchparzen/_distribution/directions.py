"""Draws, moments and support of an estimate on the sphere."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Transform, constraints, transform_to
from torch.nn.functional import normalize

from torchparzen._compat import may_differentiate, readable
from torchparzen._estimate.directions import unit_rows
from torchparzen._estimate.estimate import Estimate
from torchparzen._estimate.scatter import scatter, weighted_sum
from torchparzen._estimate.shards import WHOLE
from torchparzen._estimate.von_mises_fisher import sample_lengths
from torchparzen._tensors import constants, take_rows

ROUNDS = 32  # of proposals, if values cannot be read; about two in three are accepted
FRACTION_DEPTH = 60
REACH = 10  # deviations of the angle, over which its density is integrated
NODES, NODE_WEIGHTS = (x.tolist() for x in np.polynomial.legendre.leggauss(32))


class _Sphere(constraints.Constraint):
    """Unit vectors."""

    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return (torch.linalg.vector_norm(value, dim=-1) - 1).abs() < 1e-5


SPHERE = _Sphere()


class _Normalise(Transform):
    domain, codomain = constraints.real_vector, SPHERE

    def _call(self, x: Tensor) -> Tensor:
        return unit_rows(x, "x")

    def _inverse(self, y: Tensor) -> Tensor:
        return y


transform_to.register(_Sphere, lambda _: _Normalise())


def _tangent_variance_and_gap(kappa: Tensor, d: int) -> tuple[Tensor, Tensor]:
    """A window's variance along one tangent, and the mean of 1 - cos θ.

    They come from Perron's continued fraction for a ratio of Bessel functions, in which nothing
    cancels at any κ.
    """
    tail = torch.zeros_like(kappa)
    for k in range(FRACTION_DEPTH, 0, -1):
        tail = (d + 2 * k - 1) * kappa / (2 * kappa + (d + k) - tail)
    variance = 1 / (d + kappa - tail)
    return variance, (d - tail) * variance


def _proposed(kappa: Tensor, d: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """Wood's proposal for the angle to the centre, and whether it is accepted.

    It is written in half angles, since at a large κ the cosine rounds to one.
    """
    normal = kappa.new_empty(*kappa.shape, d).normal_(generator=generator)
    half = torch.linalg.vector_norm(normal[..., 1:], dim=-1).atan2(normal[..., 0]) / 2
    b = (d - 1) / (2 * kappa + (2 * kappa).hypot(torch.full_like(kappa, d - 1)))
    half = (b.sqrt() * half.sin()).atan2(half.cos().abs())
    touching = 2 * b / (1 + b)  # the value of 1 - cos θ at which all are accepted
    excess = 2 * half.sin().square() - touching
    log_chance = (d - 1) * (excess / touching * (1 - touching) / (2 - touching)).log1p()
    luck = torch.empty_like(kappa).uniform_(generator=generator).log()
    return 2 * half, ~(luck > log_chance - kappa * excess)


def _angles(kappa: Tensor, d: int, generator: torch.Generator | None) -> Tensor:
    """For each κ (count,), a draw of the angle to the centre."""
    angles, accepted = _proposed(kappa, d, generator)
    if not readable(accepted):
        for _ in range(ROUNDS):
            again, now = _proposed(kappa, d, generator)
            angles, accepted = angles.where(accepted, again), accepted | now
        return angles
    rest = (~accepted).nonzero()[:, 0]
    while len(rest):
        angles[rest], accepted = _proposed(kappa[rest], d, generator)
        rest = rest[~accepted]
    return angles


def _drift(angles: Tensor, log_kappa: Tensor, d: int) -> Tensor:
    """How fast each angle moves with log κ while it stays at the same quantile.

    That is minus the derivative of the angle's cdf over its density. It is integrated over the
    tail in which the integrand keeps one sign.
    """
    kappa, angles = log_kappa.exp()[:, None], angles[:, None]
    gap = _tangent_variance_and_gap(kappa, d)[1]
    own, reach = 2 * (angles / 2).sin().square(), REACH * (kappa.detach() + (d - 2)).rsqrt()
    end = torch.where(own < gap, angles - reach, angles + reach).clamp(0, math.pi)
    half = (end - angles) / 2
    nodes = angles + half * (1 + constants(NODES, angles))
    gaps = 2 * (nodes / 2).sin().square()
    log_ratio = kappa * (own - gaps)
    if d > 2:
        log_ratio = log_ratio + (d - 2) * (nodes.sin() / angles.sin()).abs().log()
    terms = kappa * (gap - gaps) * log_ratio.exp() * constants(NODE_WEIGHTS, angles)
    return (half * terms).sum(-1)


def draw_about(
    estimate: Estimate, centres: Tensor, rows: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Draws from the windows of the samples `rows`, which are `centres` (*batch, count, d)."""
    d, lengths = centres.shape[-1], sample_lengths(estimate.bandwidth)
    if estimate.bandwidth.per_sample is not None:
        lengths = take_rows(lengths[..., None], rows)[..., 0]
    # Beyond this range no draw would change, and κ² would overflow.
    log_range = math.log(torch.finfo(lengths.dtype).max) / 2 - 4
    log_kappa = (-2 * lengths.log()).clamp(-log_range, log_range).expand(rows.shape).flatten()
    fixed = log_kappa.detach()
    angles = _angles(fixed.exp(), d, generator)
    if may_differentiate(log_kappa):
        # A midpoint step of no length, which has the right first and second derivatives.
        step = log_kappa - fixed
        middle = angles + step / 2 * _drift(angles, fixed, d)
        angles = angles + step * _drift(middle, fixed + step / 2, d)

    axes = normalize(centres.to(lengths.dtype), dim=-1)
    aside = torch.empty_like(axes).normal_(generator=generator)
    for _ in range(2):  # a draw that is nearly along the axis keeps some of it after one pass
        aside = normalize(aside - axes * (aside * axes).sum(-1, keepdim=True), dim=-1)
    angles = angles.view(*rows.shape, 1)
    return (axes * angles.cos() + aside * angles.sin()).to(centres.dtype)


def moment(estimate: Estimate, which: str) -> Tensor:
    """The "mean", "variance" or "covariance" of the unit vectors, in the widest dtype."""
    lengths, shares = sample_lengths(estimate.bandwidth), estimate.data.shares()
    axes, kappa = estimate.data.samples.to(lengths.dtype), lengths.clamp_min(1e-17) ** -2
    n, d = axes.shape[-2:]
    shares = axes.new_full((n,), 1 / n) if shares is None else shares
    across, gap = _tangent_variance_and_gap(kappa, d)
    means = (kappa * across)[..., None] * axes
    if which == "mean":
        return weighted_sum(means, shares)
    # A window's covariance is `across` in all directions, with less along its axis.
    less = shares * (d * across - gap * (2 - gap))
    everywhere = (shares * across).sum(-1, keepdim=True)
    between = scatter(means, shares, WHOLE, which == "covariance")
    if between.covariance is None:
        return between.variance + everywhere - weighted_sum(axes.square(), less)
    within = everywhere.expand(*everywhere.shape[:-1], d).diag_embed()
    return between.covariance + within - (axes.mT * less[..., None, :]) @ axes
