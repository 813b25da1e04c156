"""The kernels, each stated once: profile, mass, variance, sampler and tail.

A kernel's *formula* maps the squared distance ``t``, in bandwidths, and the number of features
``d`` to a value and its slope ``-2 ∂value/∂t``. The value is the profile of a compact kernel and
the log profile of an unbounded one. Numba and Triton compile these same functions, with ``d``
known only at run time, so they may use only arithmetic, `root`, `inverse_root` and `log1p`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from numpy.polynomial import Polynomial
from torch import Tensor

type Formula = Callable[[Any, Any], tuple[Any, Any]]


def root(t: Tensor) -> Tensor:
    """Square root whose derivative at zero is zero instead of infinite."""
    return t.where(t != 0, 1).sqrt().where(t != 0, 0)


def inverse_root(t: Tensor) -> Tensor:
    """One over the square root, and zero at zero."""
    return t.rsqrt().where(t != 0, 0)


def log1p(t: Tensor) -> Tensor:
    """log(1 + t), with small relative error: a formula may multiply it by thousands."""
    return t.log1p()


def _gaussian(t: Any, d: Any) -> tuple[Any, Any]:
    return -0.5 * t, 1.0


def _exponential(t: Any, d: Any) -> tuple[Any, Any]:
    return -root(t), inverse_root(t)


def _student(t: Any, d: Any) -> tuple[Any, Any]:
    power = 5.0 + d
    return log1p(0.2 * t) * (-0.5 * power), power / (5.0 + t)


def _flat(t: Any, d: Any) -> tuple[Any, Any]:
    return 1.0, 0.0


def _linear(t: Any, d: Any) -> tuple[Any, Any]:
    return 1.0 - root(t), inverse_root(t)


def _epanechnikov(t: Any, d: Any) -> tuple[Any, Any]:
    return 1.0 - t, 2.0


def _biweight(t: Any, d: Any) -> tuple[Any, Any]:
    gap = 1.0 - t
    return gap * gap, 4.0 * gap


def _triweight(t: Any, d: Any) -> tuple[Any, Any]:
    gap = 1.0 - t
    return gap * gap * gap, 6.0 * gap * gap


def _tricube(t: Any, d: Any) -> tuple[Any, Any]:
    r = root(t)
    gap = 1.0 - r * t
    return gap * gap * gap, 9.0 * r * gap * gap


def _cosine(t: Any, d: Any) -> tuple[Any, Any]:
    # Taylor series of cos(πr/2) / (1 - t), good to 1e-12: no root, and smooth at zero.
    series = 6.321469473201112e-09 - 6.513361059074086e-11 * t
    series = 2.473727636465199e-05 + t * (-4.64766008408616e-07 + t * series)
    series = 0.019968957764878188 + t * (-0.0008945229984747746 + t * series)
    series = 1.0 + t * (-0.23370055013616983 + t * series)
    slope = 8.941244317308593e-08 - 1.0505540983967156e-09 * t
    slope = 0.00025202042373060604 + t * (-5.653049734581806e-06 + t * slope)
    slope = 0.12518088458011775 + t * (-0.007354082198715413 + t * slope)
    slope = 2.4674011002723395 + t * (-1.0146780316041921 + t * slope)
    return (1.0 - t) * series, slope


def support_edge(dtype: torch.dtype) -> float:
    """Squared radius below which a pair is inside a compact kernel's open ball.

    It is a hair under one, so that a pair exactly on the sphere, as on a grid, is
    outside whichever way its distance was rounded.
    """
    return 1 - 3 * torch.finfo(dtype).eps


def log_ball_volume(d: int) -> float:
    return d / 2 * math.log(math.pi) - math.lgamma(d / 2 + 1)


class Kernel(ABC):
    """A kernel at unit bandwidth."""

    compact = False  # zero outside a bounded support
    flat = False  # constant on its support, so positions have no gradient
    box = False  # the support is the unit cube, not the unit ball
    separable = False  # a product of one-dimensional kernels
    keeps_marginals = False  # under any bandwidth matrix, a marginal has the same kernel

    def __init__(self, name: str, formula: Formula) -> None:
        self.name = name
        self.formula = formula

    def __reduce__(self) -> tuple[Callable[[str], Kernel], tuple[str]]:
        return get_kernel, (self.name,)

    @abstractmethod
    def log_mass(self, d: int) -> float:
        """Log of the profile's integral over d dimensions."""

    @abstractmethod
    def variance(self, d: int) -> float:
        """Variance of one coordinate."""

    @abstractmethod
    def draw(self, out: Tensor, generator: torch.Generator | None) -> Tensor:
        """Draws with the shape (count, d), dtype and device of `out`, which is scratch."""

    @abstractmethod
    def tail(self, u: Tensor, integrated: bool = False) -> Tensor:
        """One-dimensional mass above ``u >= 0``, or that mass integrated from `u` upward."""

    def survival(self, u: Tensor) -> Tensor:
        """One-dimensional mass above any `u`, with small relative error."""
        upper = u >= 0
        tail = self.tail(u.where(upper, -u))
        return tail.where(upper, 1 - tail)

    def reach(self, depth: Tensor) -> Tensor:
        """Distance beyond which the profile, and the one-dimensional mass, are under e^-depth."""
        return torch.ones_like(depth)

    def log_profile(self, t: Tensor, d: int) -> Tensor:
        """Log of the profile at squared distance `t`, with finite gradients."""
        if not self.compact:
            return self.formula(t, d)[0]
        inside = t < support_edge(t.dtype)
        if self.flat:
            return torch.where(inside, t.nan_to_num() * 0, -math.inf)
        return self.formula(t.where(inside, 0), d)[0].log().where(inside, -math.inf)


def _at_radius(radius: Tensor, out: Tensor, generator: torch.Generator | None) -> Tensor:
    direction = out.normal_(generator=generator)
    return direction * (radius / direction.norm(dim=-1).clamp_min(1e-30)).unsqueeze(-1)


def _polynomial(x: Tensor, ascending: tuple[float, ...]) -> Tensor:
    value = torch.zeros_like(x)
    for coefficient in reversed(ascending):
        value = value * x + coefficient
    return value


class Gaussian(Kernel):
    separable = keeps_marginals = True

    def log_mass(self, d: int) -> float:
        return d / 2 * math.log(2 * math.pi)

    def variance(self, d: int) -> float:
        return 1.0

    def draw(self, out: Tensor, generator: torch.Generator | None) -> Tensor:
        return out.normal_(generator=generator)

    def tail(self, u: Tensor, integrated: bool = False) -> Tensor:
        mass = self.survival(u)
        return torch.exp(-u * u / 2) / math.sqrt(2 * math.pi) - u * mass if integrated else mass

    def survival(self, u: Tensor) -> Tensor:
        return torch.erfc(u * math.sqrt(0.5)) * 0.5

    def reach(self, depth: Tensor) -> Tensor:
        return (2 * depth).sqrt()


class Exponential(Kernel):
    def log_mass(self, d: int) -> float:
        return log_ball_volume(d) + math.lgamma(d + 1)

    def variance(self, d: int) -> float:
        return d + 1.0

    def draw(self, out: Tensor, generator: torch.Generator | None) -> Tensor:
        return _at_radius(out.exponential_(generator=generator).sum(-1), out, generator)

    def tail(self, u: Tensor, integrated: bool = False) -> Tensor:
        return torch.exp(-u) / 2

    def reach(self, depth: Tensor) -> Tensor:
        return depth


class Student(Kernel):
    """Student's t. Its profile is below (r / √degrees)^-(degrees + d), and tends to that."""

    keeps_marginals = True
    degrees = 5  # of freedom; the formula, the tail and the transform hold for this number alone
    highest_frequency = 20.0  # beyond which the Fourier transform is under 1e-16
    # Of the tail's closed form in powers of θ², without the θ⁵ in front. Lower powers cancel.
    _series = tuple(
        (-1) ** (k // 2) * (4**k - 8 * 2**k) / (12 * math.factorial(k)) for k in range(5, 35, 2)
    )

    def log_mass(self, d: int) -> float:
        half = self.degrees / 2
        return (
            d / 2 * math.log(self.degrees * math.pi) + math.lgamma(half) - math.lgamma(half + d / 2)
        )

    def variance(self, d: int) -> float:
        return self.degrees / (self.degrees - 2)

    def draw(self, out: Tensor, generator: torch.Generator | None) -> Tensor:
        normal = out.new_empty(len(out), self.degrees).normal_(generator=generator)
        return out.normal_(generator=generator) * normal.square_().mean(1, keepdim=True).rsqrt_()

    def tail(self, u: Tensor, integrated: bool = False) -> Tensor:
        angle = torch.atan2(u.new_full((), math.sqrt(self.degrees)), u)
        square = angle * angle
        closed = angle - torch.sin(2 * angle) * (2 / 3) + torch.sin(4 * angle) / 12
        series = _polynomial(square, self._series) * (square * square * angle)
        mass = closed.where(angle > 1, series) / math.pi
        if not integrated:
            return mass
        return angle.sin() ** 4 * (1.25 * math.exp(-self.log_mass(1))) - u * mass

    def reach(self, depth: Tensor) -> Tensor:
        return (depth / self.degrees).exp() * math.sqrt(self.degrees)

    def fourier_transform(self, frequency: Tensor) -> Tensor:
        """In one dimension, at frequencies that are not negative."""
        z = frequency.clamp_max(2 * self.highest_frequency) * math.sqrt(self.degrees)
        return (1 + z * (1 + z / 3)) * torch.exp(-z)


class Compact(Kernel):
    """A kernel whose tail is a polynomial in the distance from the edge of its support."""

    compact = True
    edge = 1.0

    @abstractmethod
    def tail_coefficients(self, integrated: bool = False) -> tuple[float, ...]:
        """Of that polynomial, by ascending power."""

    def tail(self, u: Tensor, integrated: bool = False) -> Tensor:
        return _polynomial((self.edge - u).clamp_min(0), self.tail_coefficients(integrated))


class Hypercube(Compact):
    flat = box = separable = True
    edge = 0.5

    def log_mass(self, d: int) -> float:
        return 0.0

    def variance(self, d: int) -> float:
        return 1 / 12

    def draw(self, out: Tensor, generator: torch.Generator | None) -> Tensor:
        return out.uniform_(-0.5, 0.5, generator=generator)

    def tail_coefficients(self, integrated: bool = False) -> tuple[float, ...]:
        return (0.0, 0.0, 0.5) if integrated else (0.0, 1.0)


class Ball(Compact):
    """The profile (1 - r^power)^exponent on the unit ball."""

    def __init__(self, name: str, formula: Formula, power: int, exponent: int) -> None:
        super().__init__(name, formula)
        self.power, self.exponent = power, exponent
        self.flat = exponent == 0

    def _moment(self, k: int) -> float:
        """The integral of r^(k-1) times the profile from 0 to 1."""
        moment = 1 / k
        for i in range(1, self.exponent + 1):
            moment *= i / (k / self.power + i)
        return moment

    def log_mass(self, d: int) -> float:
        return log_ball_volume(d) + math.log(d * self._moment(d))

    def variance(self, d: int) -> float:
        return self._moment(d + 2) / self._moment(d) / d

    def _radius(self, out: Tensor, generator: torch.Generator | None) -> Tensor:
        # r^power is a beta variable, which is a product of powers of uniform ones.
        count, d = out.shape
        uniform = out.new_empty(self.exponent + 1, count).uniform_(generator=generator)
        steps = torch.arange(self.exponent + 1, dtype=out.dtype, device=out.device)
        return uniform.pow_(1 / (d + self.power * steps[:, None])).prod(0)

    def draw(self, out: Tensor, generator: torch.Generator | None) -> Tensor:
        return _at_radius(self._radius(out, generator), out, generator)

    def _from_edge(self) -> Polynomial:
        """The profile in powers of 1 - r, which do not cancel near the edge."""
        return (1 - Polynomial([1, -1]) ** self.power) ** self.exponent

    def tail_coefficients(self, integrated: bool = False) -> tuple[float, ...]:
        area = self._from_edge().integ(1 + integrated)
        return tuple(map(float, (area / (2 * self._moment(1))).coef))


class Cosine(Ball):
    """cos(πr/2): the Epanechnikov profile times a factor between π/4 and 1."""

    def _moment(self, k: int) -> float:
        moment, term, coefficient = 0.0, 1.0, 0.0
        for i in range(12):
            coefficient += term
            moment += coefficient * 2 / ((k + 2 * i) * (k + 2 * i + 2))
            term *= -((math.pi / 2) ** 2) / ((2 * i + 1) * (2 * i + 2))
        return moment

    def _radius(self, out: Tensor, generator: torch.Generator | None) -> Tensor:
        radius = super()._radius(out, generator)
        level = torch.empty_like(radius).uniform_(generator=generator) * (1 - radius**2)
        rejected = (level > self.formula(radius**2, out.shape[1])[0]).nonzero()[:, 0]
        if len(rejected):
            radius[rejected] = self._radius(out[: len(rejected)], generator)
        return radius

    def _from_edge(self) -> Polynomial:
        signs = (0, 1, 0, -1)
        return Polynomial(
            [signs[k % 4] * (math.pi / 2) ** k / math.factorial(k) for k in range(20)]
        )


KERNELS: dict[str, Kernel] = {
    kernel.name: kernel
    for kernel in (
        Gaussian("gaussian", _gaussian),
        Exponential("exponential", _exponential),
        Student("student", _student),
        Hypercube("hypercube", _flat),
        Ball("tophat", _flat, power=1, exponent=0),
        Ball("linear", _linear, power=1, exponent=1),
        Ball("epanechnikov", _epanechnikov, power=2, exponent=1),
        Ball("biweight", _biweight, power=2, exponent=2),
        Ball("triweight", _triweight, power=2, exponent=3),
        Ball("tricube", _tricube, power=3, exponent=3),
        Cosine("cosine", _cosine, power=2, exponent=1),
    )
}
GAUSSIAN = KERNELS["gaussian"]


def get_kernel(name: str) -> Kernel:
    if not isinstance(name, str) or name not in KERNELS:
        raise ValueError(f"kernel={name!r} is unknown; choose one of {', '.join(KERNELS)}.")
    return KERNELS[name]
