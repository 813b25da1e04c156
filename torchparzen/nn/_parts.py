"""The tensors of a `ParzenDensity`, and the estimate that they make.

Anyone may assign, load or lend a module other tensors, so they are checked at every call.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchparzen._bandwidth.parametrisation import bandwidth_factor, is_matrix
from torchparzen._bandwidth.value import Bandwidth
from torchparzen._codings import categorical_features
from torchparzen._compat import readable
from torchparzen._engine import Settings
from torchparzen._estimate.cataloguing import (
    feature_mask,
    in_any_problem,
    require_exact_codes,
    ties_of,
)
from torchparzen._estimate.categories import is_category
from torchparzen._estimate.data import Data
from torchparzen._estimate.directions import unit_rows, with_one_length
from torchparzen._estimate.estimate import Estimate
from torchparzen._estimate.weights import Weights
from torchparzen._inputs import (
    align,
    require,
    require_finite_rows,
    require_one_per_row,
    require_positive,
)
from torchparzen._kernels import get_kernel
from torchparzen._tensors import broadcast_batches
from torchparzen.nn._record import DensityRecord

OPTIONAL = ("log_weights", "log_weight_offsets", "per_sample")  # each has a value for every row
LOG_OF_ZERO = -1e30  # stands for -inf, whose moving average would be NaN


def kept_logs(logs: Tensor) -> Tensor:
    """Log weights as a module keeps them, with no -inf."""
    return logs.clamp_min(LOG_OF_ZERO)


def true_logs(kept: Tensor) -> Tensor:
    """Undo `kept_logs`, even after an average has rounded or diluted its stand-in for -inf."""
    return torch.threshold(kept, LOG_OF_ZERO * 1e-10, -math.inf)


class Parts(NamedTuple):
    samples: Tensor  # (*batch, n, d)
    start: Tensor  # (*batch, d), or (*batch, d, d)
    raw_bandwidth: Tensor
    log_weights: Tensor | None
    log_weight_offsets: Tensor | None
    per_sample: Tensor | None

    @property
    def optional(self) -> tuple[str, ...]:
        return tuple([name for name in OPTIONAL if getattr(self, name) is not None])

    def checked(self, record: DensityRecord) -> Parts:
        """With shapes that agree, in one dtype and on one device. No value is read."""
        self.check_shapes(record)
        dtype, device = self.samples.dtype, self.samples.device
        alike = dtype in (torch.float32, torch.float64)
        for x in self[1:]:
            alike = alike and (x is None or (x.dtype is dtype and x.device == device))
        if alike:
            return self
        given = {name: x for name, x in zip(self._fields, self, strict=True) if x is not None}
        aligned = dict(zip(given, align(**given), strict=True))
        return Parts(*[aligned.get(name) for name in self._fields])  # type: ignore[arg-type]

    def check_shapes(self, record: DensityRecord) -> None:
        samples, start, raw = self[:3]
        if samples is None or start is None or raw is None:
            raise ValueError("samples, start and raw_bandwidth must be tensors, not None.")
        shape = samples.shape
        if len(shape) < 2 or shape[-2] == 0 or shape[-1] == 0:
            raise ValueError(
                f"samples has shape {tuple(shape)}; a module keeps (*batch, n, d), with at least "
                "one row and one feature."
            )
        n, d, structure = shape[-2], shape[-1], record.structure
        axes = 2 if is_matrix(structure) else 1
        learned = d if structure in ("diagonal", "full") else 1
        for name, tensor, size in (("start", start, d), ("raw_bandwidth", raw, learned)):
            if tensor.ndim < axes or tensor.shape[-1] != size or tensor.shape[-axes] != size:
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}, but samples has {d} features, for "
                    f"which structure={structure!r} needs the last axes {(size,) * axes}."
                )
        alone = (0,) if record.scalar else None
        for described in (record.axes, record.columns, record.codings, alone):
            if described is not None and len(described) != d:
                raise ValueError(f"samples has {d} features, but settings has {len(described)}.")
        batches: Any = {}
        for name, values in zip(OPTIONAL, self[3:], strict=True):
            if values is not None:
                require_one_per_row(values, n, name)
                if values.ndim > 1:
                    batches[name] = values.shape[:-1]
        if batches or start.ndim > axes or raw.ndim > axes:
            bandwidth = {"start": start.shape[:-axes], "raw_bandwidth": raw.shape[:-axes]}
            broadcast_batches(samples=shape[:-2], **bandwidth, **batches)

    def bandwidth(self, record: DensityRecord) -> Bandwidth:
        structure = record.structure
        factor = bandwidth_factor(structure, self.start, self.raw_bandwidth)
        if structure == "full" and (coded := categorical_features(record.codings)):
            factor = factor.masked_fill(ties_of(coded, factor), 0)
        return Bandwidth.unchecked(factor, is_matrix(structure), self.per_sample)

    def estimate(
        self, record: DensityRecord, settings: Settings, may_read: bool, index: Any = None
    ) -> Estimate:
        """Bad values raise if it `may_read` them, and otherwise give NaN."""
        samples, bandwidth = self.samples, self.bandwidth(record)
        if may_read:
            require_finite_rows(samples, "samples")
            _require_valid(bandwidth)
        if record.spherical:  # learning carries samples off the sphere
            samples = unit_rows(samples, "samples", may_read)
            bandwidth = with_one_length(bandwidth) if may_read else bandwidth
        if record.domain is not None:
            samples = record.domain.fold(samples)  # learning may have carried one outside
        logs = None if self.log_weights is None else true_logs(self.log_weights)
        if (offsets := self.log_weight_offsets) is not None:
            logs = offsets if logs is None else logs + offsets
        weights = None if logs is None else Weights.from_logs(logs)
        columns, codings = record.columns, record.codings
        data = Data(
            samples,
            weights,
            record.domain,
            record.scalar,
            columns,
            None,
            index,
            codings,
            record.spherical,
        )
        if codings is not None and data.categorical:
            data = _with_exact_codes(data, may_read)
        if (
            may_read
            and weights
            and readable(weights.logs)
            and math.isnan(weights.logs.detach().sum())
        ):
            data.with_rows(samples, logs)  # which says what is wrong with them
        return Estimate(data, bandwidth, get_kernel(record.kernel), settings)


def _with_exact_codes(data: Data, may_read: bool) -> Data:
    """An average of equal codes may be a rounding error off, and would then equal no query's."""
    require_exact_codes(data)
    samples = data.samples
    codings: Any = data.codings
    codes = (2 * samples.detach()).round() / 2  # a half, as between two codes, stays no code
    coded = feature_mask(data.categorical, samples)
    known = {k: is_category(codings[k], codes[..., k]) for k in data.categorical}
    numbers = torch.ones_like(codes[..., 0], dtype=torch.bool)
    valid = torch.stack([known.get(k, numbers) for k in range(len(codings))], -1)
    if (logs := data.log_weights) is not None:  # a row of no weight may hold no category
        valid = valid | ~in_any_problem(logs != -math.inf, samples)[..., None]
    rule = (
        "that feature is categorical, and has no such code. Modules with categories can be "
        "averaged only if they hold the same rows"
    )
    codes = require(codes, valid, "samples", rule) if may_read else codes.where(valid, math.nan)
    return replace(data, samples=codes.where(coded, samples))


def _require_valid(bandwidth: Bandwidth) -> None:
    factor = bandwidth.factor
    if not readable(factor):
        return
    require_positive(bandwidth.scale, "bandwidth")
    if bandwidth.is_matrix:
        require_positive(factor.diagonal(dim1=-2, dim2=-1), "The diagonal of bandwidth")
        require(factor, factor.triu(1) == 0, "bandwidth", "its matrix must be lower triangular")
    if bandwidth.per_sample is not None:
        require_positive(bandwidth.per_sample, "per_sample")
