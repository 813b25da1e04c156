"""A density as a layer."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchparzen._bandwidth.parametrisation import bandwidth_factor, is_matrix, zero_parameters
from torchparzen._bandwidth.rules import require_structure
from torchparzen._bandwidth.value import Bandwidth, BandwidthLike, as_bandwidth, labelled
from torchparzen._distribution.parzen import Parzen
from torchparzen._engine import OrderMemo, PlanMemo
from torchparzen._estimate.data import Data
from torchparzen._estimate.domain import Axis, Domain
from torchparzen._estimate.estimate import Estimate
from torchparzen._estimate.reading import Options, read_estimate
from torchparzen._estimate.weights import Weights
from torchparzen._inputs import ArrayLike, as_tensor, require_finite_rows, require_positive

FORMAT = 1  # of the state_dict
# The tensors with a value for each sample. Those that are not learned are plain attributes:
# DistributedDataParallel would send buffers again at every step.
_ROW_TENSORS = ("samples", "log_weights", "per_sample", "log_weight_offsets")
_TENSORS = (*_ROW_TENSORS, "start", "raw_bandwidth")


def encode(record: Any) -> Tensor:
    """JSON as bytes, which both ``weights_only=True`` and safetensors accept."""
    return torch.tensor(list(json.dumps(record).encode()), dtype=torch.uint8, device="cpu")


def decode(tensor: Tensor) -> Any:
    return json.loads(bytes(tensor.to(torch.uint8).tolist()))


def structure_of(bandwidth: BandwidthLike) -> str:
    """The structure that the form of a bandwidth implies."""
    if isinstance(bandwidth, str):
        return "diagonal"
    given = as_bandwidth(bandwidth)
    return "full" if given.is_matrix else "diagonal" if given.factor.ndim else "scalar"


class ParzenDensity(nn.Module):
    """A Parzen-window estimate whose forward pass gives log densities.

    It keeps a copy of the samples. The bandwidth's parameters are logarithms relative to the
    starting bandwidth, so one learning rate suits data in any units.

    Parameters
    ----------
    samples, bandwidth, kernel, weights, log_weights, bounds, periodic, method, backend
        As in `log_density`.
    structure : {"scalar", "diagonal", "full", "covariance"}, optional
        What is learned: one factor on the lengths, each length, a whole matrix, or one
        factor on a matrix. By default, the form in which `bandwidth` was given; for a rule,
        "diagonal".
    learn_bandwidth, learn_samples, learn_weights : bool
        Which parts are parameters.

    Examples
    --------
    >>> layer = tp.nn.ParzenDensity(torch.randn(100, 2))
    >>> optimiser = torch.optim.Adam(layer.parameters(), lr=0.1)
    >>> (-layer.loo_log_density().mean()).backward()
    >>> optimiser.step()
    >>> layer(torch.zeros(5, 2)).shape
    torch.Size([5])
    """

    samples: Tensor
    log_weights: Tensor | None
    per_sample: Tensor | None
    log_weight_offsets: Tensor | None
    start: Tensor
    raw_bandwidth: Tensor
    _index: Any = None  # the labels of the rows, which a state does not hold

    def __init__(
        self,
        samples: ArrayLike,
        bandwidth: BandwidthLike = "scott",
        *,
        structure: str | None = None,
        learn_bandwidth: bool = True,
        learn_samples: bool = False,
        learn_weights: bool = False,
        kernel: str = "gaussian",
        weights: ArrayLike | None = None,
        log_weights: ArrayLike | None = None,
        bounds: Any = None,
        periodic: Any = False,
        method: str = "auto",
        backend: str = "auto",
    ) -> None:
        options = Options(kernel, weights, log_weights, bounds, periodic, method, backend)
        with torch.no_grad():
            structure = structure or structure_of(bandwidth)
            estimate = read_estimate(samples, bandwidth, options, structure=structure)
        self._adopt(estimate, structure, learn_bandwidth, learn_samples, learn_weights)

    @classmethod
    def _of(cls, estimate: Estimate, structure: str, learn_bandwidth: bool) -> "ParzenDensity":
        module = cls.__new__(cls)
        module._adopt(estimate, structure, learn_bandwidth, False, False)
        return module

    def _adopt(
        self,
        estimate: Estimate,
        structure: str,
        learn_bandwidth: bool,
        learn_samples: bool,
        learn_weights: bool,
    ) -> None:
        super().__init__()
        require_structure(structure)
        self.structure = structure
        data, start = estimate.data, estimate.bandwidth
        if start.is_matrix and not is_matrix(self.structure):
            raise ValueError(
                f"structure={structure!r} cannot hold a bandwidth matrix; use 'full' or "
                "'covariance'."
            )
        if self.structure == "covariance" and not start.is_matrix and data.samples.shape[-1] > 1:
            raise ValueError(
                "structure='covariance' scales a matrix; give a rule's name or "
                "Bandwidth(scale_tril=...)."
            )
        if estimate.kernel.flat and (learn_bandwidth or learn_samples):
            raise ValueError(
                f"The {estimate.kernel.name} kernel counts samples, and a count has no gradient: "
                "descent would only shrink the window. Pass learn_bandwidth=False and "
                "learn_samples=False, with a bandwidth from torchparzen.learn_bandwidth, which "
                "searches instead."
            )

        self.kernel, self._domain = estimate.kernel.name, data.domain
        self._kernel, self._is_scalar, self._columns = estimate.kernel, data.is_scalar, data.columns
        self._plans, self._index = PlanMemo(), data.index
        self._settings = replace(
            estimate.settings, may_sync=False, memo=OrderMemo(), plans=self._plans
        )
        factor = start.scale_tril if is_matrix(self.structure) else start.scale
        offsets = (
            data.samples.new_zeros(*data.batch_shape, data.samples.shape[-2])
            if learn_weights
            else None
        )
        self._keep("samples", data.samples, learn_samples)
        logs = data.log_weights  # kept with the largest at zero
        self._keep("log_weights", None if logs is None else logs - logs.amax(-1, keepdim=True))
        self._keep("log_weight_offsets", offsets, learn_weights)
        self._keep("per_sample", start.per_sample)
        self._keep("start", factor)
        self._keep("raw_bandwidth", zero_parameters(self.structure, factor), learn_bandwidth)

    def _keep(self, name: str, tensor: Tensor | None, learned: bool = False) -> None:
        tensor = (
            None if tensor is None else tensor.detach().clone(memory_format=torch.contiguous_format)
        )
        setattr(self, name, nn.Parameter(tensor) if learned and tensor is not None else tensor)

    def _fixed_tensors(self) -> dict[str, Tensor]:
        fixed = {name: getattr(self, name) for name in _TENSORS if name not in self._parameters}
        return {name: tensor for name, tensor in fixed.items() if tensor is not None}

    def _single(self, name: str) -> Any:
        tensor = getattr(self, name)
        return None if tensor is None else as_tensor(tensor, name)

    @property
    def bandwidth(self) -> Bandwidth:
        """The present bandwidth, differentiable in the module's parameters."""
        factor = bandwidth_factor(
            self.structure, self._single("start"), self._single("raw_bandwidth")
        )
        found = Bandwidth.unchecked(factor, is_matrix(self.structure), self._single("per_sample"))
        return labelled(found, self._columns, self._index)

    def _estimate(self) -> Estimate:
        if not torch.compiler.is_compiling():
            self._plans.watch((self.samples, self.log_weights, self.start, self.raw_bandwidth))
        samples, logs, bandwidth = (
            self._single("samples"),
            self._single("log_weights"),
            self.bandwidth,
        )
        if samples.is_cpu:  # on a GPU, reading values would stall the stream; the result is NaN
            require_finite_rows(samples, "samples")
            require_positive(bandwidth.scale, "bandwidth")
        if self._domain is not None:
            samples = self._domain.fold(samples)  # learning may have carried one outside
        if (offsets := self._single("log_weight_offsets")) is not None:
            logs = offsets if logs is None else logs + offsets
        weights = None if logs is None else Weights.from_logs(logs)
        data = Data(
            samples, weights, self._domain, self._is_scalar, self._columns, None, self._index
        )
        return Estimate(data, bandwidth, self._kernel, self._settings)

    def forward(self, x: ArrayLike) -> Tensor:
        """The log density at `x`, with the shapes of `log_density`."""
        return self._estimate().evaluate(x)

    def loo_log_density(self, groups: ArrayLike | None = None) -> Tensor:
        """Each sample's log density from the samples outside its group."""
        return self._estimate().leave_out(groups)

    def distribution(self) -> Parzen:
        """The present estimate as a distribution. Ask again after each optimiser step."""
        # Its marginals and conditionals are other problems than those that were planned.
        return Parzen._of(replace(self._estimate(), settings=replace(self._settings, plans=None)))

    def extra_repr(self) -> str:
        learned = {
            "raw_bandwidth": "bandwidth",
            "samples": "samples",
            "log_weight_offsets": "weights",
        }
        parts = [
            f"samples={tuple(self.samples.shape)}",
            f"kernel={self.kernel!r}",
            str(self.bandwidth),
        ]
        if self._domain is not None:
            parts.append(f"bounds={[axis[:2] for axis in self._domain.axes]}")
        learns = [label for name, label in learned.items() if name in self._parameters]
        return ", ".join([*parts, f"structure={self.structure!r}", f"learns={learns}"])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ParzenDensity":
        for name, tensor in self._fixed_tensors().items():
            moved = fn(tensor)
            # Half precision would destroy the data, and is computed in float32 anyway.
            setattr(self, name, moved if moved.element_size() >= 4 else tensor.to(moved.device))
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(
            {prefix + name: tensor for name, tensor in self._fixed_tensors().items()}
        )
        axes = None if self._domain is None else self._domain.axes
        columns = self._columns if all(isinstance(x, str) for x in self._columns or ()) else None
        record = {"format": FORMAT, "kernel": self.kernel, "structure": self.structure}
        destination[prefix + "settings"] = encode(
            record | {"axes": axes, "scalar": self._is_scalar, "columns": columns}
        )

    def _refusal(self, record: dict[str, Any], samples: Tensor) -> str | None:
        if record["format"] > FORMAT:
            return f"it has format {record['format']}; upgrade torchparzen"
        if record["kernel"] != self.kernel:
            return f"it has the {record['kernel']} kernel and this module the {self.kernel}"
        if samples.shape[-1] != self.samples.shape[-1]:
            return f"it has {samples.shape[-1]} features and this module {self.samples.shape[-1]}"
        return None

    def _load_from_state_dict(
        self,
        state: Any,
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: Any,
        unexpected: Any,
        errors: Any,
    ) -> None:
        """Take over the saved estimate whole, whatever its n, structure, weights and bounds."""
        known = {prefix + name for name in (*_TENSORS, "settings")}
        unexpected += [key for key in state if key.startswith(prefix) and key not in known]
        required = [prefix + name for name in ("settings", "samples", "start", "raw_bandwidth")]
        if absent := [key for key in required if key not in state]:
            missing += absent
            return
        record = decode(state[prefix + "settings"])
        if reason := self._refusal(record, state[prefix + "samples"]):
            errors.append(f"The state of {prefix or 'ParzenDensity'!r} is refused: {reason}.")
            return

        self.structure, self._is_scalar = record["structure"], record["scalar"]
        self._domain = record["axes"] and Domain(tuple(Axis(*axis) for axis in record["axes"]))
        self._columns = record["columns"] and tuple(record["columns"])
        self._index = None  # it labelled other rows
        assign = metadata.get("assign_to_params_buffers")
        like = state[prefix + "samples"] if assign else self.samples.detach()
        for name in _TENSORS:
            saved = state.get(prefix + name)
            if name not in self._parameters:
                self._keep(name, None if saved is None else saved.to(like))
                continue
            saved = (
                like.new_zeros(self.samples.shape[:-1])
                if saved is None
                else saved.detach().to(like, copy=True)
            )
            parameter = getattr(self, name)
            if parameter.device != saved.device:
                self._keep(name, saved, learned=True)
            elif parameter.shape == saved.shape and parameter.dtype == saved.dtype:
                parameter.detach().copy_(saved)
            else:
                # The same object, so that an optimiser made earlier still holds it.
                torch.utils.swap_tensors(parameter, nn.Parameter(saved, parameter.requires_grad))
