"""The Parzen estimate by the book, in dense float64. It imports nothing from the package."""

import functools
import itertools
import math

import numpy as np
import torch
from scipy import special

PROFILES = {
    "tophat": lambda r: 1 + 0 * r,
    "linear": lambda r: 1 - r,
    "epanechnikov": lambda r: 1 - r**2,
    "biweight": lambda r: (1 - r**2) ** 2,
    "triweight": lambda r: (1 - r**2) ** 3,
    "tricube": lambda r: (1 - r**3) ** 3,
    "cosine": lambda r: torch.cos(math.pi / 2 * r),
}
KERNELS = ["gaussian", "exponential", "student", "hypercube", *PROFILES]
FLAT = ["hypercube", "tophat"]
SMOOTH = [kernel for kernel in KERNELS if kernel not in FLAT]


@functools.cache
def log_peak(kernel, d):
    """The log of the unit kernel's value at its centre."""
    log_sphere = math.log(2) + d / 2 * math.log(math.pi) - math.lgamma(d / 2)
    if kernel in ("gaussian", "hypercube"):
        return -d / 2 * math.log(2 * math.pi) * (kernel == "gaussian")
    if kernel == "exponential":
        return -log_sphere - math.lgamma(d)
    if kernel == "student":  # its radial integral is a beta function
        return -log_sphere - math.log(5) * d / 2 + math.log(2) - special.betaln(d / 2, 2.5)
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(min(d + 30, 600)))
    r = (nodes + 1) / 2
    return -log_sphere - (weights / 2 * r ** (d - 1) * PROFILES[kernel](r)).sum().log().item()


def log_kernels(x, samples, kernel="gaussian", scale=None, scale_tril=None, per_sample=None):
    """Each sample's kernel at each query, as (*batch, m, n)."""
    d = samples.shape[-1]
    differences = x[..., :, None, :] - samples[..., None, :, :]
    factors = torch.ones(samples.shape[-2], dtype=x.dtype) if per_sample is None else per_sample
    if scale_tril is None:
        lengths = scale.expand(*scale.shape[:-1], d)
        u = differences / lengths[..., None, None, :]
    else:
        lengths = scale_tril.diagonal(dim1=-2, dim2=-1)
        u = differences @ torch.linalg.inv(scale_tril.tril()).mT[..., None, :, :]
    u = u / factors[..., None, :, None]
    t = u.square().sum(-1)
    r = t.where(t > 0, 1).sqrt().where(t > 0, 0)
    if kernel == "gaussian":
        logs = -t / 2
    elif kernel == "exponential":
        logs = -r
    elif kernel == "student":
        logs = -(5 + d) / 2 * torch.log1p(t / 5)
    elif kernel == "hypercube":
        logs = (0 * t).where(u.abs().amax(-1) <= 0.5, -math.inf)
    else:
        logs = PROFILES[kernel](r.where(r < 1, 0)).log().where(r < 1, -math.inf)
    log_volume = lengths.log().sum(-1)[..., None] + d * factors.log()
    return logs + log_peak(kernel, d) - log_volume[..., None, :]


def log_density(x, samples, kernel="gaussian", weights=None, groups=None, **bandwidth):
    return _mixture(log_kernels(x, samples, kernel, **bandwidth), weights, groups)


def mixed_log_density(
    x, samples, categorical, weights=None, groups=None, per_sample=None, kernel="gaussian", **size
):
    """Aitchison and Aitken's kernel on the `categorical` features, times a kernel on the rest."""
    d = samples.shape[-1]
    rest, logs = [k for k in range(d) if k not in categorical], 0 * samples[..., None, :, 0]
    if "scale" in size:
        lengths = size["scale"].expand(*size["scale"].shape[:-1], d)
        size = {"scale": lengths[..., rest]}
    else:
        lengths = size["scale_tril"].diagonal(dim1=-2, dim2=-1)
        size = {"scale_tril": size["scale_tril"][..., rest, :][..., rest]}
    if rest:
        logs = log_kernels(x[..., rest], samples[..., rest], kernel, per_sample=per_sample, **size)
    for k in categorical:
        seen, other = samples[..., k].detach().unique(), -0.5 / lengths[..., k, None, None] ** 2
        own = -torch.log1p((len(seen) - 1) * other.exp())
        factor = torch.where(x[..., :, None, k] == samples[..., None, :, k], own, own + other)
        logs = logs + factor.where(torch.isin(x[..., k, None].detach(), seen), -math.inf)
    return _mixture(logs, weights, groups)


def _log_sphere_mass(kappa, d):
    """log ∫ exp(κ (cos θ - 1)) over the sphere, by quadrature in the angle about its mode."""
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(200))
    fixed, half = kappa.detach()[..., None], (d - 2) / 2
    mode = torch.asin((2 * half / (half + (half**2 + fixed**2).sqrt())).sqrt().clamp_max(1))
    reach = 16 / (fixed + d - 2).sqrt()
    low, high = (mode - reach).clamp_min(0), (mode + reach).clamp_max(math.pi)
    angles = low + (high - low) * (nodes + 1) / 2
    logs = -2 * kappa[..., None] * (angles / 2).sin() ** 2 + (d - 2) * angles.sin().log()
    ring = math.log(2) + (d - 1) / 2 * math.log(math.pi) - math.lgamma((d - 1) / 2)
    top = logs.detach().amax(-1, keepdim=True)  # logsumexp's second derivative would lose digits
    return ring + top[..., 0] + ((logs - top).exp() * (high - low) / 2 * weights).sum(-1).log()


def spherical_log_density(x, samples, scale, per_sample=None, weights=None, groups=None, **_):
    """The mixture of von Mises-Fisher distributions about the samples' directions."""
    x, samples = (rows / rows.norm(dim=-1, keepdim=True) for rows in (x, samples))
    lengths = torch.atleast_1d(scale).mean(-1, keepdim=True)
    kappa = (lengths if per_sample is None else lengths * per_sample)[..., None, :] ** -2
    gaps = (x[..., :, None, :] - samples[..., None, :, :]).square().sum(-1) / 2  # 1 - cos θ
    return _mixture(-kappa * gaps - _log_sphere_mass(kappa, x.shape[-1]), weights, groups)


def _mixture(logs, weights, groups):
    shares = torch.ones(logs.shape[-1], dtype=logs.dtype) if weights is None else weights
    shares = shares[..., None, :]
    if groups is not None:
        shares = shares * (groups[..., :, None] != groups[..., None, :])
    shares = shares / shares.sum(-1, keepdim=True)
    logs = logs + shares.where(shares > 0, 1).log().where(shares > 0, -math.inf)
    return _log_sum(logs, -1)


def log_posteriors(log_density_under, labels, weights=None, priors=None):
    """Bayes' rule on each class's own estimate. `log_density_under` takes weights (*batch, n)."""
    weights = torch.ones(labels.shape[-1], dtype=torch.float64) if weights is None else weights
    columns = []
    for place, label in enumerate(labels.unique()):
        own = weights * (labels == label)
        share = own.sum(-1, keepdim=True)
        absent = share == 0
        prior = share.masked_fill(absent, 1) if priors is None else priors[..., place, None]
        joint = log_density_under(own.masked_fill(absent, 1)) + prior.log()
        columns.append(joint.masked_fill(absent, -math.inf))
    return torch.stack(columns, -1).log_softmax(-1)


def _log_sum(logs, axis):
    empty = (logs == -math.inf).all(axis, keepdim=True)
    total = logs.masked_fill(empty, 0).logsumexp(axis, keepdim=True)
    return total.masked_fill(empty, -math.inf).squeeze(axis)


def _images(column, low, high, periodic, rings):
    if math.isinf(high - low):
        return [column] + [2 * edge - column for edge in (low, high) if math.isfinite(edge)]
    period = (high - low) * (1 if periodic else 2)
    bases = [column] if periodic else [column, 2 * low - column]
    return [y + k * period for y in bases for k in range(-rings, rings + 1)]


def folded_log_density(x, samples, low, high, periodic, rings=6, **options):
    """The sum over every image of x within `rings` copies of the domain."""
    axes = zip(x.unbind(-1), low, high, periodic, strict=True)
    choices = [_images(*axis, rings) for axis in axes]
    images = (torch.stack(image, -1) for image in itertools.product(*choices))
    return _log_sum(torch.stack([log_density(image, samples, **options) for image in images]), 0)


def product_log_density(x, samples, axes, scale, rings=6, weights=None, groups=None, **options):
    """The same for a product kernel, a feature at a time. Each axis is (low, high, periodic)."""
    logs, scale = 0, scale.expand(*scale.shape[:-1], len(axes))
    for k, axis in enumerate(axes):
        images = _images(x[..., k, None], *axis, rings)
        column = {"samples": samples[..., k, None], "scale": scale[..., k, None]} | options
        logs = logs + _log_sum(torch.stack([log_kernels(y, **column) for y in images]), 0)
    return _mixture(logs, weights, groups)


def allowance(expected, dtype, peak):
    """The accuracy promise, with the rounding of the result."""
    depth = (peak - expected).clamp_min(0)
    promise = 1e-4 + 1e-5 * depth if dtype == torch.float32 else 1e-10 * (1 + depth)
    return promise + torch.finfo(dtype).eps * expected.abs()


def on_arrays(function, *arguments, **options):
    """One of these functions, from and to NumPy."""

    def put(x):
        return torch.tensor(np.array(x)) if isinstance(x, np.ndarray | float) else x

    return function(*map(put, arguments), **{k: put(x) for k, x in options.items()}).numpy()
