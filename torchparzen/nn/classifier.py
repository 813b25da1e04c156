"""The Bayes classifier with a Parzen density for each class."""

import math
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchparzen._bandwidth.value import BandwidthLike, given_bandwidth
from torchparzen._engine import Settings
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._estimate.reading import Options, read_inputs
from torchparzen._inputs import ArrayLike, as_tensor, require
from torchparzen._kernels import get_kernel
from torchparzen._learning.classes import class_bandwidths
from torchparzen.nn.density import ParzenDensity, decode, encode, structure_of


def _read_labels(labels: ArrayLike, n: int) -> tuple[list[Any], Tensor]:
    """The distinct labels in ascending order, and each row's place among them."""
    values = np.array(labels.tolist() if hasattr(labels, "tolist") else labels, dtype=object)
    if values.shape != (n,):
        raise ValueError(
            f"labels has shape {values.shape}, but there are {n} samples; give one for each."
        )
    for row, value in enumerate(values):
        is_integer = isinstance(value, Real | np.bool_) and float(value).is_integer()
        if not (isinstance(value, str) if isinstance(values[0], str) else is_integer):
            raise ValueError(
                f"labels[{row}] is {value!r}, but labels must be all integers or all strings."
            )
    classes, places = np.unique(values.tolist(), return_inverse=True)
    return classes.tolist(), torch.from_numpy(places)


def in_class_order(priors: Any, classes: list[Any]) -> Any:
    """Priors given by label, in a dict or a pandas Series, as a list."""
    by_label = hasattr(priors, "keys") and set(priors.keys()) == set(classes)
    return [priors[label] for label in classes] if by_label else priors


def _log_priors(priors: ArrayLike | None, members: list[Tensor], data: Data) -> Tensor:
    """For the classes whose rows the masks `members` mark."""
    like = data.samples
    if priors is None:
        logs = like.new_zeros(len(like)) if data.log_weights is None else data.log_weights.detach()
        return torch.stack([logs[mask].logsumexp(0) for mask in members]).log_softmax(0)
    shares = as_tensor(priors, "priors").detach().to(like)
    if shares.shape != (len(members),):
        raise ValueError(
            f"priors has shape {tuple(shares.shape)}, but there are {len(members)} classes."
        )
    valid = (shares >= 0) & (shares < math.inf) & (shares.sum() > 0)
    return (
        require(shares, valid, "priors", "priors must be finite, not negative and not all zero")
        .log()
        .log_softmax(0)
    )


class ParzenClassifier(nn.Module):
    """Log posteriors from class priors and a Parzen density for each class.

    Parameters
    ----------
    samples : array of shape (n, d) or (n,)
    labels : array of shape (n,)
        Integers or strings.
    bandwidth : str, float, array of shape (d,) or Bandwidth
        "learn" fits each class by `learn_bandwidth`, and a rule is applied to each class.
        Any other bandwidth is where all classes start.
    priors : array of shape (classes,), optional
        Relative, by label or in the order of `classes`. By default, shares of the weight.
    structure, learn_bandwidth
        As in `ParzenDensity`. By default, bandwidths are parameters if the kernel has a gradient.
    kernel, weights, log_weights, bounds, periodic, method, backend
        As in `log_density`.

    Attributes
    ----------
    classes : list
        The labels in ascending order, which is the order of the output's last axis.
    densities : ModuleList of ParzenDensity

    Examples
    --------
    >>> classifier = tp.nn.ParzenClassifier([0.0, 1.0], ["a", "b"], bandwidth=1.0)
    >>> round(classifier([60.0]).diff().item(), 6)
    59.5
    """

    log_priors: Tensor

    def __init__(
        self,
        samples: ArrayLike,
        labels: ArrayLike,
        bandwidth: BandwidthLike = "learn",
        *,
        priors: ArrayLike | None = None,
        structure: str | None = None,
        learn_bandwidth: bool | None = None,
        kernel: str = "gaussian",
        weights: ArrayLike | None = None,
        log_weights: ArrayLike | None = None,
        bounds: Any = None,
        periodic: Any = False,
        method: str = "auto",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        options = Options(kernel, weights, log_weights, bounds, periodic, method, backend)
        settings, profile = Settings(method, backend), get_kernel(kernel)
        with torch.no_grad():
            rows, relative, given = read_inputs(samples, options, None, given_bandwidth(bandwidth))
            data = rows.weighted(relative)
        if batch := data.batch_shape or (given and given.batch_shape):
            raise ValueError(f"A classifier takes samples of shape (n, d), not a batch {batch}.")
        classes, places = _read_labels(labels, len(data.samples))
        present = True if data.log_weights is None else data.log_weights > -math.inf
        masks = [
            (places == place).to(data.samples.device) & present for place in range(len(classes))
        ]
        self.classes = [label for label, mask in zip(classes, masks, strict=True) if mask.any()]
        masks = [mask for mask in masks if mask.any()]
        self.register_buffer(
            "log_priors", _log_priors(in_class_order(priors, self.classes), masks, data)
        )

        members = [_rows_of(data, mask) for mask in masks]
        structure = structure or structure_of(bandwidth)
        if given is None:
            pooled = Setup(_rows_of(data, torch.stack(masks).any(0)), profile, settings)
            starts = class_bandwidths(pooled, members, str(bandwidth), structure)
        else:
            starts = [given.of_rows(mask) for mask in masks]
        learns = not profile.flat if learn_bandwidth is None else learn_bandwidth
        self.densities = nn.ModuleList(
            ParzenDensity._of(Estimate(member, start, profile, settings), structure, learns)
            for member, start in zip(members, starts, strict=True)
        )

    def forward(self, x: ArrayLike) -> Tensor:
        """Log posteriors (..., classes). Where every class has zero density they are the priors."""
        joint = torch.stack([density(x) for density in self.densities], -1) + self.log_priors
        unreached = (joint == -math.inf).all(-1, keepdim=True)
        return joint.where(~unreached, self.log_priors).log_softmax(-1)

    def get_extra_state(self) -> Tensor:
        return encode(self.classes)

    def set_extra_state(self, state: Tensor) -> None:
        if len(classes := decode(state)) != len(self.classes):
            raise RuntimeError(
                f"The state has {len(classes)} classes and this module {len(self.classes)}."
            )
        self.classes = classes

    def extra_repr(self) -> str:
        return f"classes={self.classes}"


def _rows_of(data: Data, mask: Tensor) -> Data:
    return data.copied(lambda rows: rows[mask])
