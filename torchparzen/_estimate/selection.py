"""Measure the data for a rule of thumb, and apply the rule."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchparzen._bandwidth.parametrisation import is_matrix
from torchparzen._bandwidth.rules import (
    category_length,
    reference_bandwidth,
    require_rule,
    require_structure,
    root_n_bandwidth,
    sheather_jones_bandwidth,
)
from torchparzen._bandwidth.spread import Spread, spread_of
from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.categories import in_feature_order
from torchparzen._estimate.data import Data
from torchparzen._estimate.directions import require_one_length, with_one_length
from torchparzen._estimate.dispersion import rule_on_sphere
from torchparzen._estimate.rounding import describe_column, spread_over_cells, without_noise
from torchparzen._estimate.scatter import heaviest_row, scatter
from torchparzen._estimate.shards import WHOLE
from torchparzen._inputs import ArrayLike, as_tensor, require_positive
from torchparzen._kernels import Kernel
from torchparzen._matching import by_column
from torchparzen._tensors import widest_float

# A column whose deviation is within this share of its size is a constant with float noise.
NOISE = {torch.float32: 1.5 * 2.0**-23, torch.float64: 4 * 2.0**-52}


def _effective_size(data: Data, shares: Tensor | None) -> Tensor | float:
    if shares is None:
        return data.count
    return 1 / data.shards.total(shares.square().sum(-1, keepdim=True))


def measure_spread(data: Data, correlated: bool, must_vary: bool = True) -> Spread:
    points, shares = data.unwrapped(), data.shares()
    variance, covariance = scatter(points, shares, data.shards, correlated)
    size = heaviest_row(points, shares, data.shards)[..., 0, :]
    is_noise = variance.addcmul(size, size, value=-(NOISE[points.dtype] ** 2)) <= 0
    variance = variance.masked_fill(is_noise, 0)
    if covariance is not None:
        covariance = covariance.masked_fill(is_noise[..., None] | is_noise[..., None, :], 0)
    return spread_of(variance, covariance, _effective_size(data, shares), must_vary)


def _unrounded(values: Tensor, weights: Tensor) -> tuple[Tensor, float]:
    """One feature's values (n,) spread over their rounding cells, and the cells' width."""
    present = without_noise(values[weights > 0], WHOLE)
    step = describe_column(present, present.std().item(), WHOLE).step
    moved = spread_over_cells(present[:, None], [step], WHOLE)[:, 0]
    return values.masked_scatter(weights > 0, moved), step


def apply_rule(
    data: Data, kernel: Kernel, rule: str, structure: str = "diagonal", h0: ArrayLike | None = None
) -> Bandwidth:
    require_rule(rule, h0)
    require_structure(structure)
    if rule == "root-n":
        h0 = by_column(h0, data.columns, "h0")
    if data.spherical:
        return rule_for_directions(data, rule, structure, h0)
    if not data.categorical or (h0 is not None and as_tensor(h0, "h0").ndim):
        return _continuous_rule(data, kernel, rule, structure, h0)
    found = None
    if data.continuous:
        numbers = data.select(data.continuous)
        found = _continuous_rule(numbers, kernel, rule, structure, h0, must_vary=False)
    return with_category_lengths(data, found, category_lengths(data), is_matrix(structure))


def rule_for_directions(
    data: Data,
    rule: str,
    structure: str = "scalar",
    h0: ArrayLike | None = None,
    allows_one_place: bool = False,
) -> Bandwidth:
    require_rule(rule, h0)
    require_one_length(structure, also=("diagonal",))  # which is the rules' default
    size = _effective_size(data, data.shares())
    if rule == "root-n":
        return with_one_length(root_n_bandwidth(h0, size, data.samples))
    if rule == "sheather-jones":
        raise ValueError(
            "The rule 'sheather-jones' is for one feature on a line, not for directions; use "
            "'scott' or learn_bandwidth."
        )
    return rule_on_sphere(data, size, rule, allows_one_place)


def category_lengths(data: Data) -> Tensor:
    """The lengths (*batch, f) that every rule gives the categorical features."""
    samples, d, codings = data.samples, len(data.continuous), data.codings or ()
    size = _effective_size(data, data.shares())
    if not isinstance(size, Tensor):
        size = samples.new_full((1,), size, dtype=widest_float(samples.device))
    counts = [len(x.labels) for x in codings if x is not None and not x.is_ordered]
    return torch.cat([category_length(count, size, d) for count in counts], -1).to(samples.dtype)


def with_category_lengths(
    data: Data, continuous: Bandwidth | None, lengths: Tensor, as_matrix: bool = False
) -> Bandwidth:
    """The bandwidth of all features, from that of any continuous ones and the others' lengths."""
    if continuous is None:
        return Bandwidth.unchecked(lengths.diag_embed() if as_matrix else lengths, as_matrix)
    order = in_feature_order(data)
    factor, c, f = continuous.factor, len(data.continuous), lengths.shape[-1]
    if continuous.is_matrix:
        joined = pad(factor, (0, f, 0, f)) + pad(lengths, (c, 0)).diag_embed()
        return Bandwidth.unchecked(joined[..., order, :][..., order], True, continuous.per_sample)
    joined = pad(factor, (0, f)) + pad(lengths, (c, 0))
    return Bandwidth.unchecked(joined[..., order], False, continuous.per_sample)


def _continuous_rule(
    data: Data,
    kernel: Kernel,
    rule: str,
    structure: str,
    h0: ArrayLike | None,
    must_vary: bool = True,
) -> Bandwidth:
    samples = data.samples
    if rule == "root-n":
        return root_n_bandwidth(h0, _effective_size(data, data.shares()), samples)
    if rule == "sheather-jones":
        if samples.shape[-1] != 1 or data.shards.size > 1:
            raise ValueError(
                "The rule 'sheather-jones' needs one feature in one process, besides any "
                f"categorical ones, but has shape {tuple(samples.shape)}; use 'scott' or "
                "learn_bandwidth."
            )
        values, spread = data.unwrapped()[..., 0], measure_spread(data, False, must_vary)
        found = sheather_jones_bandwidth(values, data.shares(), spread, kernel, _unrounded)
        return found.to(samples.dtype)
    spread = measure_spread(data, is_matrix(structure), must_vary)
    bandwidth = reference_bandwidth(spread, kernel, structure, rule).to(samples.dtype)
    require_positive(bandwidth.scale, f"The {rule} bandwidth")
    return bandwidth
