"""Rows as directions: their unit vectors, and the options that go with them."""

import math

import torch
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._compat import readable
from torchparzen._inputs import require, require_finite_rows

PLAIN_NORM = 1e8  # within this factor of one, neither a norm nor its derivatives overflow
ONE_LENGTH = "the sphere has no axes of its own, so its window has one length"


def unit_rows(
    rows: Tensor, name: str, may_sync: bool = True, must_be_finite: bool = False
) -> Tensor:
    """Rows (..., d) over their norms. One that is not finite has no direction, and becomes NaN.

    A row of zeros raises, or where values cannot be read becomes NaN too.
    """
    looks = (may_sync or rows.is_cpu) and readable(rows) and rows.numel() > 0
    if looks:
        norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        least, greatest = norms.detach().aminmax()
        if least.item() > 1 / PLAIN_NORM and greatest.item() < PLAIN_NORM:
            return rows / norms
    if looks and must_be_finite:
        require_finite_rows(rows, name)
    size = rows.detach().abs().amax(-1, keepdim=True)
    if looks and (size == 0).any():
        *batch, row, _ = (torch.atleast_2d(size) == 0).nonzero()[0].tolist()
        problem = f" of problem {batch}" if batch else ""
        raise ValueError(
            f"Row {row}{problem} of {name} is zero, so it has no direction; drop such rows."
        )
    valid = (size > 0) & (size < math.inf)
    scaled = rows.where(valid, 1) / size.where(valid, 1)
    return (scaled / torch.linalg.vector_norm(scaled, dim=-1, keepdim=True)).where(valid, math.nan)


def require_kernel(kernel: str) -> None:
    if kernel != "gaussian":
        raise ValueError(
            f"kernel={kernel!r} does not go with directions. On the sphere the kernel is von "
            "Mises-Fisher, the Gaussian of the chord; leave kernel out."
        )


def require_directions(rows: Tensor, kernel: str, has_bounds: bool, has_labels: bool) -> None:
    if rows.shape[-1] < 2:
        raise ValueError(
            "spherical=True takes rows of at least two features. Give an angle as its cosine and "
            "sine, or keep it and pass bounds with periodic=True."
        )
    require_kernel(kernel)
    if has_bounds or has_labels:
        raise ValueError(
            f"{'Bounds and periodic features' if has_bounds else 'Categories'} do not go with "
            "directions: a row's features are one direction, and none means anything alone."
        )


def require_one_length(structure: str | None, also: tuple[str, ...] = ()) -> None:
    if structure not in (None, "auto", "scalar", *also):
        raise ValueError(
            f"structure={structure!r} does not go with directions: {ONE_LENGTH}. Leave it out."
        )


def with_one_length(bandwidth: Bandwidth) -> Bandwidth:
    """The same bandwidth, once its lengths are known to be equal. They get equal gradients."""
    lengths = bandwidth.factor
    if bandwidth.is_matrix:
        raise ValueError(f"A bandwidth matrix does not go with directions: {ONE_LENGTH}.")
    if lengths.ndim == 0 or lengths.shape[-1] == 1:
        return bandwidth
    first = lengths.detach()[..., :1]
    # Vectorised and scalar code may round the same step of equal lengths differently.
    alike = (lengths - first).abs() <= 16 * torch.finfo(lengths.dtype).eps * first
    rule = f"it must equal the first: {ONE_LENGTH}; give one number"
    shared = first + (require(lengths, alike, "bandwidth", rule) - first).mean(-1, keepdim=True)
    return Bandwidth.unchecked(shared.expand_as(lengths), False, bandwidth.per_sample)


def from_angles(angles: Tensor) -> Tensor:
    """Unit vectors from bearings (..., 1), or from longitudes and latitudes (..., 2)."""
    around = torch.cat([angles[..., :1].cos(), angles[..., :1].sin()], -1)
    if angles.shape[-1] == 1:
        return around
    return torch.cat([around * angles[..., 1:].cos(), angles[..., 1:].sin()], -1)


def to_angles(directions: Tensor) -> Tensor:
    """The inverse of `from_angles`, with the first angle between -π and π."""
    x, y, *height = directions.unbind(-1)
    return torch.stack([y.atan2(x), *(z.atan2(x.hypot(y)) for z in height)], -1)
