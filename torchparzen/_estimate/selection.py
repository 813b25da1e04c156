"""Measure the data for a rule of thumb, and apply the rule."""

from torch import Tensor

from torchparzen._bandwidth.parametrisation import is_matrix
from torchparzen._bandwidth.rules import (
    reference_bandwidth,
    require_rule,
    require_structure,
    root_n_bandwidth,
    sheather_jones_bandwidth,
)
from torchparzen._bandwidth.spread import Spread, spread_of
from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.data import Data
from torchparzen._estimate.scatter import scatter
from torchparzen._inputs import ArrayLike, require_positive
from torchparzen._kernels import Kernel


def _effective_size(data: Data, shares: Tensor | None) -> Tensor | float:
    if shares is None:
        return data.count
    return 1 / data.shards.total(shares.square().sum(-1, keepdim=True))


def measure_spread(data: Data, correlated: bool) -> Spread:
    shares = data.shares()
    variance, covariance = scatter(data.unwrapped(), shares, data.shards, correlated)
    return spread_of(variance, covariance, _effective_size(data, shares))


def apply_rule(
    data: Data, kernel: Kernel, rule: str, structure: str = "diagonal", h0: ArrayLike | None = None
) -> Bandwidth:
    require_rule(rule, h0)
    require_structure(structure)
    samples = data.samples
    if rule == "root-n":
        return root_n_bandwidth(h0, _effective_size(data, data.shares()), samples)
    if rule == "sheather-jones":
        if samples.shape[-1] != 1 or data.shards.size > 1:
            raise ValueError(
                "The rule 'sheather-jones' needs one feature in one process, but samples has "
                f"shape {tuple(samples.shape)}; use 'scott' or learn_bandwidth."
            )
        offsets, spread = (
            data.unwrapped()[..., 0] - samples[..., :1, 0],
            measure_spread(data, False),
        )
        return sheather_jones_bandwidth(offsets, data.shares(), spread, kernel).to(samples.dtype)
    spread = measure_spread(data, correlated=is_matrix(structure))
    bandwidth = reference_bandwidth(spread, kernel, structure, rule).to(samples.dtype)
    require_positive(bandwidth.scale, f"The {rule} bandwidth")
    return bandwidth
