"""Rules of thumb for the bandwidth."""

import math

import numpy as np
import torch
from torch import Tensor

from torchparzen._bandwidth.spread import Spread
from torchparzen._bandwidth.value import Bandwidth
from torchparzen._inputs import ArrayLike, as_tensor, require_positive
from torchparzen._kernels import Kernel

RULES = ("scott", "silverman", "sheather-jones", "root-n")
STRUCTURES = ("scalar", "diagonal", "full", "covariance")


def require_structure(structure: str) -> None:
    if structure not in STRUCTURES:
        raise ValueError(f"structure={structure!r} is unknown; choose one of {STRUCTURES}.")


def reference_bandwidth(
    spread: Spread, kernel: Kernel, structure: str, rule: str = "scott"
) -> Bandwidth:
    """The bandwidth that would be about right were the data normal."""
    d = spread.deviation.shape[-1]
    size = spread.size if rule == "scott" else spread.size * (d + 2) / 4
    scale = spread.deviation * (size ** (-1 / (d + 4)) / math.sqrt(kernel.variance(d)))
    if spread.correlation_tril is not None:
        return Bandwidth.unchecked(scale[..., None] * spread.correlation_tril, is_matrix=True)
    if structure == "scalar":
        scale = scale.square().mean(-1, keepdim=True).sqrt().expand_as(scale)
    return Bandwidth.unchecked(scale)


def require_rule(rule: str, h0: ArrayLike | None) -> None:
    if rule not in RULES:
        raise ValueError(
            f"The bandwidth rule {rule!r} is unknown; choose one of {RULES}, or call "
            "learn_bandwidth."
        )
    if (h0 is None) == (rule == "root-n"):
        raise ValueError(
            "h0 goes with the rule 'root-n': select_bandwidth(samples, 'root-n', h0=...)."
        )


def root_n_bandwidth(h0: ArrayLike, size: Tensor | float, samples: Tensor) -> Bandwidth:
    first = Bandwidth.unchecked(require_positive(as_tensor(h0, "h0"), "h0")).fitted_to(samples)
    return Bandwidth.unchecked((first.scale / size**0.5).to(samples.dtype))


def sheather_jones_bandwidth(
    offsets: Tensor, weights: Tensor | None, spread: Spread, kernel: Kernel
) -> Bandwidth:
    """For one feature's values (*batch, n), measured from any one of them."""
    if spread.deviation.requires_grad:
        raise ValueError(
            "The rule 'sheather-jones' has no gradient; pass "
            "select_bandwidth(samples.detach(), 'sheather-jones') as the bandwidth."
        )
    from torchparzen._bandwidth.sheather_jones import solve  # SciPy is slow to import

    points = offsets / spread.deviation
    operands = (points, torch.ones_like(points) if weights is None else weights)
    found = np.vectorize(solve, signature="(n),(n)->()")(*(x.cpu().numpy() for x in operands))
    scale = spread.deviation * torch.as_tensor(found)[..., None].to(spread.deviation)
    return Bandwidth.unchecked(scale / math.sqrt(kernel.variance(1)))
