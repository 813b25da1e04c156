"""A density as a layer."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

from torchparzen._bandwidth.parametrisation import is_matrix, zero_parameters
from torchparzen._bandwidth.rules import require_structure
from torchparzen._bandwidth.value import Bandwidth, BandwidthLike, as_bandwidth, labelled
from torchparzen._codings import categorical_features
from torchparzen._compat import is_traced, readable
from torchparzen._distribution.parzen import Parzen
from torchparzen._engine import OrderMemo, PlanMemo
from torchparzen._estimate.cataloguing import feature_mask
from torchparzen._estimate.estimate import Estimate
from torchparzen._estimate.reading import Options
from torchparzen._estimate.unseen import log_density_of_seen
from torchparzen._inputs import ArrayLike
from torchparzen._kernels import Kernel, get_kernel
from torchparzen._learning.named import asks_to_learn, read_or_learn
from torchparzen.nn._module import RecordedModule
from torchparzen.nn._parts import OPTIONAL, Parts, kept_logs
from torchparzen.nn._record import DensityRecord, listed
from torchparzen.nn._state import Entries, Update, density_update

LEARNABLE = {"raw_bandwidth": "bandwidth", "samples": "samples", "log_weight_offsets": "weights"}


def structure_of(bandwidth: BandwidthLike) -> str:
    """The structure that the form of a bandwidth implies."""
    if isinstance(bandwidth, str):
        return "diagonal"
    given = as_bandwidth(bandwidth)
    return "full" if given.is_matrix else "diagonal" if given.factor.ndim else "scalar"


def _require_gradient(kernel: Kernel, is_needed: bool) -> None:
    if kernel.flat and is_needed:
        raise ValueError(
            f"The {kernel.name} kernel counts samples, and a count has no gradient: "
            "descent would only shrink the window. Pass learn_bandwidth=False and "
            "learn_samples=False, with a bandwidth from torchparzen.learn_bandwidth, which "
            "searches instead."
        )


class ParzenDensity(RecordedModule[DensityRecord]):
    """A Parzen-window density as a layer, whose forward pass gives log densities.

    The module keeps a copy of the samples. The bandwidth is learned as logarithms relative to the
    starting bandwidth, so one learning rate suits data in any units.

    Parameters
    ----------
    samples : array of shape (*batch, n, d) or (n,)
        The data, with one point in each row.
    bandwidth : str, float, array of shape (d,) or Bandwidth
        The starting bandwidth: a length in the data's units, one for each feature, the name of a
        rule, or "learn" for the result of `torchparzen.learn_bandwidth`.
    structure : {"scalar", "diagonal", "full", "covariance"}, optional
        What is learned: one factor on all the lengths, each length, a whole matrix, or one factor
        on a matrix. The default is the form in which `bandwidth` was given, and "diagonal" for a
        rule. With "learn", the starting bandwidth is fitted with this structure too; by default
        that fit chooses the form.
    learn_bandwidth, learn_samples, learn_weights : bool
        Which parts are parameters. The others are buffers. Categories are never learned.
    kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
        As in `torchparzen.log_density`.

    Attributes
    ----------
    samples : Tensor of shape (*batch, n, d)
        The data. A category is held as its numeric code.
    log_weights : Tensor of shape (*batch, n) or None
        The logarithms of the relative weights that were given.
    log_weight_offsets : Tensor of shape (*batch, n) or None
        What `learn_weights` adds to them.
    per_sample : Tensor of shape (*batch, n) or None
        Each sample's factor on the bandwidth.
    start : Tensor of shape (*batch, d) or (*batch, d, d)
        The starting lengths, or a lower triangular matrix.
    raw_bandwidth : Tensor
        What has been learned on top of `start`. Zero leaves it as it is.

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
        categorical: Any = None,
        spherical: bool = False,
        method: str = "auto",
        backend: str = "auto",
    ) -> None:
        options = Options(
            kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
        )
        with torch.no_grad():
            structure = structure or ("scalar" if spherical else None)
            estimate = read_or_learn(samples, bandwidth, options, structure=structure)
        if asks_to_learn(bandwidth) and structure in (None, "auto"):
            structure = "scalar" if spherical else structure_of(estimate.bandwidth)
        structure = structure or structure_of(bandwidth)
        self._adopt(estimate, structure, learn_bandwidth, learn_samples, learn_weights)

    @classmethod
    def _of(cls, estimate: Estimate, structure: str, learn_bandwidth: bool) -> ParzenDensity:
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
        data, start = estimate.data, estimate.bandwidth
        if start.is_matrix and not is_matrix(structure):
            raise ValueError(
                f"structure={structure!r} cannot hold a bandwidth matrix; use 'full' or "
                "'covariance'."
            )
        if structure == "covariance" and not start.is_matrix and data.samples.shape[-1] > 1:
            raise ValueError(
                "structure='covariance' scales a matrix; give a rule's name or "
                "Bandwidth(scale_tril=...)."
            )
        _require_gradient(estimate.kernel, learn_bandwidth or learn_samples)

        self._settings = replace(
            estimate.settings, may_sync=False, memo=OrderMemo(), plans=PlanMemo()
        )
        factor = start.scale_tril if is_matrix(structure) else start.scale
        logs, rows = data.log_weights, (*data.batch_shape, data.samples.shape[-2])
        parts = Parts(
            samples=data.samples,
            start=factor,
            raw_bandwidth=zero_parameters(structure, factor),
            log_weights=None if logs is None else kept_logs(logs - logs.amax(-1, keepdim=True)),
            log_weight_offsets=data.samples.new_zeros(rows) if learn_weights else None,
            per_sample=start.per_sample,
        )
        learned = dict(zip(LEARNABLE, (learn_bandwidth, learn_samples, learn_weights), strict=True))
        for name, part in parts._asdict().items():
            if part is not None:
                part = part.detach().clone(memory_format=torch.contiguous_format)
            if learned.get(name):
                self.register_parameter(name, nn.Parameter(part))
            else:
                self.register_buffer(name, part)
        record = DensityRecord(
            kernel=estimate.kernel.name,
            structure=structure,
            optional=parts.optional,
            axes=None if data.domain is None else data.domain.axes,
            scalar=data.is_scalar,
            columns=data.columns,
            categories=listed(data.codings),
            spherical=data.spherical,
        )
        self._hold(record, like=self.samples)
        self._index = data.index
        self._keep_codes()

    def _keep_codes(self) -> None:
        """Copy learned samples that have categories, whose codes weight decay would change."""
        samples = self._parameters.get("samples")
        if samples is not None and categorical_features(self._last_record().codings):
            with torch.inference_mode(False):
                self.register_buffer("_given_samples", samples.detach().clone(), persistent=False)
        else:
            self._buffers.pop("_given_samples", None)

    def _with_kept_codes(self, parts: Parts, record: DensityRecord) -> Parts:
        kept, samples = self._buffers.get("_given_samples"), parts.samples
        if kept is None or not (coded := categorical_features(record.codings)):
            return parts
        if kept.shape != samples.shape:
            raise ValueError(
                f"samples has shape {tuple(samples.shape)}, but the module learns samples and has "
                f"the categories of {tuple(kept.shape)}; assign or load the new samples."
            )
        return parts._replace(samples=kept.to(samples).where(feature_mask(coded, kept), samples))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "samples":
            self._index = None  # it labelled other rows
            self._keep_codes()
        if name in OPTIONAL and (value is not None) != (name in self._memo.record.optional):
            record = replace(self._last_record(), optional=self._parts().optional)
            self._hold(record, self.settings)

    @property
    def kernel(self) -> str:
        """The kernel's name. You may assign another name, which leaves the bandwidth as it is."""
        return self._record().kernel

    @kernel.setter
    def kernel(self, name: str) -> None:
        moves = self.samples.requires_grad or self.raw_bandwidth.requires_grad
        _require_gradient(get_kernel(name), moves)
        self._hold(replace(self._record(), kernel=name), self.settings)

    @property
    def structure(self) -> str:
        """Which part of the bandwidth is learned: "scalar", "diagonal", "full" or "covariance"."""
        return self._record().structure

    @property
    def bandwidth(self) -> Bandwidth:
        """The present `Bandwidth`, through which gradients flow to the module's parameters."""
        self._refresh_pruned()
        record = self._record()
        found = self._parts().checked(record).bandwidth(record)
        return labelled(found, record.columns, self._index)

    def _refresh_pruned(self) -> None:
        """Torch applies a pruning mask only before `forward`. Other methods need it too."""
        for hook in self._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod):
                hook(self, ())

    def _parts(self) -> Parts:
        held = self._buffers | self._parameters  # much faster than attributes
        return Parts(*[held[x] if x in held else getattr(self, x) for x in Parts._fields])  # type: ignore[arg-type]

    def _estimate(self) -> Estimate:
        given, (record, matches) = self._parts(), self._record_for_call()
        if record is not self._memo.record and record.optional != given.optional:
            raise ValueError(
                f"settings are those of a module with {list(record.optional)}, but this one has "
                f"{list(given.optional)}. The members of an ensemble must have the same tensors."
            )
        parts = given.checked(record)
        if record.codings is not None:
            parts = self._with_kept_codes(parts, record)
        if not (self._is_replica or is_traced()):
            self._watch(given)
        # On a GPU, reading values would stall the stream.
        estimate = parts.estimate(record, self._settings, parts.samples.is_cpu, self._index)
        if matches is None:
            return estimate
        window = estimate.bandwidth
        factor = window.factor.where(matches, math.nan)
        return replace(
            estimate, bandwidth=Bandwidth.unchecked(factor, window.is_matrix, window.per_sample)
        )

    def _watch(self, parts: Parts) -> None:
        """Let the plans for a GPU be forgotten if the tensors have changed."""
        assert self._settings.plans is not None
        self._settings.plans.watch(parts[:4])

    def _replicate_for_data_parallel(self) -> ParzenDensity:
        self._watch(self._parts())  # the replicas share the plans, which are kept by device
        return super()._replicate_for_data_parallel()

    def forward(self, x: ArrayLike, *, ignore_unseen: bool = False) -> Tensor:
        """Give the log density at each query.

        Parameters
        ----------
        x : array of shape (*batch, m, d)
            The queries, in any of the shapes that `torchparzen.log_density` takes.
        ignore_unseen : bool
            What to give a query with a category that the samples lack. False gives -inf, and True
            the log density of its other features.

        Returns
        -------
        Tensor of shape (*batch, m)
        """
        estimate = self._estimate()
        return estimate.evaluate(x, log_density_of_seen) if ignore_unseen else estimate.evaluate(x)

    def loo_log_density(self, groups: ArrayLike | None = None) -> Tensor:
        """Give each sample's log density as estimated from the other samples.

        The negative of its mean is the loss with which to train the bandwidth. Scoring the samples
        by `forward` would shrink it to zero, as each would lie under its own window.

        Parameters
        ----------
        groups : integer array of shape (*batch, n), optional
            A label for each sample. Samples with the same label are left out together.

        Returns
        -------
        Tensor of shape (*batch, n)
        """
        self._refresh_pruned()
        return self._estimate().leave_out(groups)

    def distribution(self) -> Parzen:
        """Give the present estimate as a distribution, to draw from or to integrate.

        Returns
        -------
        torchparzen.Parzen
            Gradients flow through it to the module's parameters. Ask for a new one after each
            step of an optimiser.
        """
        self._refresh_pruned()
        # Its marginals and conditionals are other problems than those that were planned.
        return Parzen._of(replace(self._estimate(), settings=replace(self._settings, plans=None)))

    def extra_repr(self) -> str:
        """Describe the samples, the kernel and the bandwidth, for when the module is printed."""
        try:
            record, bandwidth = self._record(), self.bandwidth
        except ValueError as error:  # printing is how one looks for the fault
            return f"invalid: {error}"
        parts = [
            f"samples={tuple(self.samples.shape)}",
            f"kernel={record.kernel!r}",
            str(bandwidth),
        ]
        if record.axes is not None:
            parts.append(f"bounds={[axis[:2] for axis in record.axes]}")
        if record.spherical:
            parts.append("spherical=True")
        learns = [label for name, label in LEARNABLE.items() if name in self._parameters]
        return ", ".join([*parts, f"structure={record.structure!r}", f"learns={learns}"])

    def _prepare_to_load(self, state: Entries, prefix: str, *arguments: Any) -> None:
        super()._prepare_to_load(state, prefix, *arguments)
        if prefix + "samples" in state:
            self._index = None

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        state, prefix, *_ = arguments
        if prefix + "samples" in state:
            self._keep_codes()

    def _save_to_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        if "_given_samples" in self._buffers and readable(self.samples):
            parts = self._with_kept_codes(self._parts(), self._last_record())
            self.samples.data.copy_(parts.samples.detach())
        super()._save_to_state_dict(*arguments, **keywords)

    def _update_from(self, entries: Entries, assign: bool) -> Update:
        # A tensor that is parametrised or pruned is in neither table, and has other keys.
        slots = dict.fromkeys(self._buffers, False) | dict.fromkeys(self._parameters, True)
        slots = {name: slots[name] for name in Parts._fields if name in slots}
        record = self._last_record()
        own = self._with_kept_codes(self._parts(), record)
        return density_update(entries, own, record, slots, assign)
