"""Rules of thumb for the bandwidth."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchparzen._bandwidth.spread import Spread
from torchparzen._bandwidth.value import Bandwidth
from torchparzen._compat import uncompiled
from torchparzen._inputs import ArrayLike, as_tensor, require_positive
from torchparzen._kernels import Kernel
from torchparzen._process import out_of_signals_way, undisturbed
lazy from torchparzen._bandwidth import sheather_jones

RULES = ("scott", "silverman", "sheather-jones", "root-n")
NAMES = (*RULES, "learn")  # the last is served by a higher layer, in `_learning/named.py`
STRUCTURES = ("scalar", "diagonal", "full", "covariance")
EVEN_SHARE = 0.3  # of a categorical kernel's mass, that a single row spreads over all categories


def require_structure(structure: str, also: tuple[str, ...] = ()) -> None:
    if structure not in (known := also + STRUCTURES):
        raise ValueError(f"structure={structure!r} is unknown; choose one of {known}.")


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


def category_length(count: int, size: Tensor, d: int) -> Tensor:
    """The length for a feature of `count` categories, among `size` rows of d continuous features.

    The kernel is then a mixture of a row's own category and of all alike. The share of the latter
    falls with the rows as the square of a continuous length does, which balances their biases.
    """
    return length_at_share(count, EVEN_SHARE * size ** (-2 / (d + 4)))


def length_at_share(count: Tensor | int, share: Tensor) -> Tensor:
    """The length at which this share of a row's weight goes evenly to all `count` categories."""
    return (2 * (count * (1 - share) / share).log1p()).rsqrt()


def require_rule(rule: str, h0: ArrayLike | None) -> None:
    if rule not in NAMES:
        raise ValueError(f"The bandwidth rule {rule!r} is unknown; choose one of {NAMES}.")
    if (h0 is None) == (rule == "root-n"):
        raise ValueError(
            "h0 goes with the rule 'root-n': select_bandwidth(samples, 'root-n', h0=...)."
        )
    assert rule in RULES, "a bandwidth to be learned reached the rules"


def root_n_bandwidth(h0: ArrayLike, size: Tensor | float, samples: Tensor) -> Bandwidth:
    first = Bandwidth.unchecked(require_positive(as_tensor(h0, "h0"), "h0")).fitted_to(samples)
    return Bandwidth.unchecked((first.scale / size**0.5).to(samples.dtype))


@uncompiled("The rule 'sheather-jones' solves an equation with SciPy.")
def sheather_jones_bandwidth(
    values: Tensor,
    weights: Tensor | None,
    spread: Spread,
    kernel: Kernel,
    unround: Callable[[Tensor, Tensor], tuple[Tensor, float]],
) -> Bandwidth:
    """For one feature's values (*batch, n).

    `unround` spreads one problem's values over their rounding cells, and gives the cells' width.
    """
    if spread.deviation.requires_grad:
        raise ValueError(
            "The rule 'sheather-jones' has no gradient; pass "
            "select_bandwidth(samples.detach(), 'sheather-jones') as the bandwidth."
        )
    # The first use imports SciPy, which Ctrl-C must not leave half done.
    solve = undisturbed(lambda: sheather_jones.solve)

    def solve_one(values: Tensor, weights: Tensor, deviation: float) -> float:
        def solved(points: Tensor) -> float:
            standard = (points.double() - points[weights.argmax()]) / deviation
            arrays = standard.numpy(), weights.double().numpy()
            return deviation * out_of_signals_way(lambda: solve(*arrays))

        found, (moved, step) = solved(values), unround(values, weights)
        # Below the step, the rule has taken the grid for detail of the density. The step is
        # infinite if the values differ only by float noise.
        return solved(moved) if found <= step < math.inf else found

    if spread.constant is not None:  # their float noise is no detail
        values = values.masked_fill(spread.constant, 0)
    weights = torch.ones_like(values) if weights is None else weights
    values, weights = (
        x.cpu().reshape(-1, x.shape[-1]) for x in torch.broadcast_tensors(values, weights)
    )
    found = list(map(solve_one, values, weights, spread.deviation.flatten().tolist(), strict=True))
    scale = spread.deviation.new_tensor(found).view(spread.deviation.shape)
    return Bandwidth.unchecked(scale / math.sqrt(kernel.variance(1)))
