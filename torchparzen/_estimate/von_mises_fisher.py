"""The kernel of directions: exp(κ (x·y - 1)) on unit vectors, with κ = 1 / h².

That is the Gaussian of the chord between x and y, so the engine sums it as it is. Only its
integral over the sphere differs::

    M = (2π)^(d/2) e^(-κ) I_ν(κ) / κ^ν,    ν = d/2 - 1

The Bessel function comes from its power series while ν and κ are both small, and otherwise from
Debye's expansion. Each is one polynomial, in a variable between zero and one.
"""

import functools
import math
import operator

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth, known_length
from torchparzen._compat import has_memory, is_eager, may_differentiate, readable
from torchparzen._tensors import constants, widest_float

SWITCH = 25.0  # from this √(ν² + κ²), Debye's expansion errs by under 1e-11
SERIES_TERMS, DEBYE_ORDERS = 36, 8
FLAT = 40.0  # the log of a κ beyond which the sphere is flat under the window
FEW = 512  # values, up to which a table of their powers beats Horner's many steps
LOG_TURN = math.log(2 * math.pi)


def _debye_polynomials() -> list[list[float]]:
    """The coefficients of each u_k(p), by the recurrence that defines them."""
    found = [[1.0]]
    for _ in range(DEBYE_ORDERS):
        following = [0.0] * (len(found[-1]) + 3)
        for power, c in enumerate(found[-1]):
            following[power + 1] += c * (power / 2 + 1 / (8 * (power + 1)))
            following[power + 3] -= c * (power / 2 + 5 / (8 * (power + 3)))
        found.append(following)
    return found


DEBYE = _debye_polynomials()


def _coefficients(order: float, is_series: bool) -> list[float]:
    """Of the series in (κ / SWITCH)², or of Debye's sum in max(ν, SWITCH) / √(ν² + κ²)."""
    if is_series:
        terms = [1.0]
        for k in range(1, SERIES_TERMS):
            terms.append(terms[-1] * SWITCH**2 / (4 * k * (order + k)))
        return terms
    unit, terms = max(order, SWITCH), [0.0] * len(DEBYE[-1])
    for k, polynomial in enumerate(DEBYE):
        for power in range(k, len(polynomial), 2):
            terms[power] += polynomial[power] * (order / unit) ** (power - k) / unit**k
    return terms


def _may_cache() -> bool:
    """Whether a tensor that is made now is a plain one, which no tracer or mode must see again."""
    return is_eager() and has_memory()


@functools.lru_cache(64)
def _table(
    order: float, is_series: bool, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    terms = _coefficients(order, is_series)
    with torch.inference_mode(False):
        like = torch.empty(0, dtype=dtype, device=device)
        return torch.arange(len(terms), dtype=dtype, device=device), constants(terms, like)


def _log_polynomial(order: float, is_series: bool, log_x: Tensor) -> Tensor:
    if _may_cache() and readable(log_x) and log_x.numel() <= FEW:
        powers, terms = _table(order, is_series, log_x.dtype, log_x.device)
        return ((log_x[..., None] * powers).exp() * terms).sum(-1).log()
    *lower, highest = _coefficients(order, is_series)
    x, total = log_x.exp(), torch.full_like(log_x, highest)
    for term in reversed(lower):
        total = (total * x).add_(term)
    return total.log()


def _by_series(log_kappa: Tensor, order: float) -> Tensor:
    log_area = math.log(2) + (order + 1) * math.log(math.pi) - math.lgamma(order + 1)
    log_sum = _log_polynomial(order, True, 2 * log_kappa - 2 * math.log(SWITCH))
    return log_sum - log_kappa.exp() + log_area


def _by_debye(log_kappa: Tensor, order: float) -> Tensor:
    kappa = log_kappa.exp()
    root = (kappa.square() + order**2).sqrt()
    log_root = root.log()
    found = _log_polynomial(order, False, math.log(max(order, SWITCH)) - log_root)
    found = found + (LOG_TURN - log_root) / 2
    return found + order * (order / (root + kappa) - ((root + order) / (2 * math.pi)).log())


def log_mass(length: Tensor, d: int) -> Tensor:
    """log M for windows of these lengths among d features, in the widest dtype."""
    order = operator.index(d) / 2 - 1  # which makes a compiler fix d
    log_kappa = -2 * length.to(widest_float(length.device)).log()
    edge = math.log(SWITCH) if order < SWITCH else -math.inf
    if length.is_cpu and readable(length) and length.numel():
        least, greatest = (x.item() for x in log_kappa.detach().aminmax())
        if d == 3 and least > 0 and greatest < FLAT:  # a closed form, which cancels at a small κ
            return (-2 * log_kappa.exp()).expm1().mul(-2 * math.pi).log() - log_kappa
        if greatest < edge:
            return _by_series(log_kappa, order)
        if edge <= least and greatest < FLAT:
            return _by_debye(log_kappa, order)
    is_wide, is_flat = log_kappa < edge, log_kappa > FLAT
    curved = log_kappa.masked_fill(is_flat, FLAT)
    found = _by_debye(curved.masked_fill(is_wide, FLAT / 2), order)
    found = found - (order + 0.5) * (log_kappa - FLAT).where(is_flat, 0)
    if order >= SWITCH:
        return found
    return _by_series(log_kappa.where(is_wide, 0), order).where(is_wide, found)


@functools.lru_cache(256)
def _log_mass_of_number(length: float, d: int) -> float:
    return log_mass(torch.tensor(length, dtype=torch.float64, device="cpu"), d).item()


def log_window_mass(bandwidth: Bandwidth) -> Tensor | float:
    """log M without per-sample factors, as (*batch, 1) or a number."""
    lengths, length = bandwidth.factor, known_length(bandwidth)
    d = lengths.shape[-1]
    if _may_cache():
        is_one = lengths.ndim == 1 and lengths.is_cpu
        if length is None and is_one and readable(lengths) and not may_differentiate(lengths):
            length = lengths[0].item()
        if length is not None:
            return _log_mass_of_number(length, d)
    return log_mass(lengths[..., :1], d).to(lengths.dtype)


def sample_lengths(bandwidth: Bandwidth) -> Tensor:
    """Each sample's h, as (*batch, n or 1) in the widest dtype."""
    length = bandwidth.factor[..., :1].to(widest_float(bandwidth.factor.device))
    return length if bandwidth.per_sample is None else length * bandwidth.per_sample


def log_shrinkage(bandwidth: Bandwidth) -> Tensor:
    """By how much (*batch, n) each sample's factor lowers its window's peak."""
    lengths = bandwidth.factor
    own = log_mass(sample_lengths(bandwidth), lengths.shape[-1])
    return (log_window_mass(bandwidth) - own).to(lengths.dtype)
