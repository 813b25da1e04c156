"""The Bayes classifier with a Parzen density for each class."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from torchparzen._bandwidth import BandwidthLike
from torchparzen._estimate import Estimate, Options, make_estimate
from torchparzen._inputs import ArrayLike, as_tensor, require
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


def _log_priors(priors: ArrayLike | None, members: list[Estimate], like: Tensor) -> Tensor:
    if priors is None:
        rows = [member.data for member in members]
        logs = [
            like.new_zeros(len(x.samples)) if x.log_weights is None else x.log_weights for x in rows
        ]
        return torch.stack([x.logsumexp(0) for x in logs]).log_softmax(0)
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
    **options
        As in `log_density`.

    Attributes
    ----------
    classes : list
        The labels in ascending order, which is the order of the output's last axis.
    densities : ModuleList of ParzenDensity

    Examples
    --------
    >>> classifier = tp.nn.ParzenClassifier([0.0, 1.0], ["a", "b"], bandwidth=1.0)
    >>> classifier([60.0]).diff().item()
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
        **options: Unpack[Options],
    ) -> None:
        super().__init__()
        by_name = isinstance(bandwidth, str)
        with torch.no_grad():
            pooled = make_estimate(samples, 1.0 if by_name else bandwidth, **options)
        data = pooled.data
        if pooled.batch_shape:
            raise ValueError(
                f"A classifier takes samples of shape (n, d), not a batch {pooled.batch_shape}."
            )
        classes, places = _read_labels(labels, len(data.samples))
        present = True if data.log_weights is None else data.log_weights > -math.inf
        masks = [
            (places == place).to(data.samples.device) & present for place in range(len(classes))
        ]
        self.classes = [label for label, mask in zip(classes, masks, strict=True) if mask.any()]
        members = [_rows_of(pooled, mask) for mask in masks if mask.any()]
        self.register_buffer(
            "log_priors", _log_priors(in_class_order(priors, self.classes), members, data.samples)
        )

        if isinstance(bandwidth, str):
            starts = class_bandwidths(
                _rows_of(pooled, torch.stack(masks).any(0)),
                members,
                bandwidth,
                structure or "diagonal",
            )
        else:
            starts = [member.bandwidth for member in members]
        learns = not pooled.kernel.flat if learn_bandwidth is None else learn_bandwidth
        structure = structure or ("diagonal" if by_name else structure_of(bandwidth))
        self.densities = nn.ModuleList(
            ParzenDensity._of(
                replace(member, data=member.data.normalised(), bandwidth=start), structure, learns
            )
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


def _rows_of(estimate: Estimate, mask: Tensor) -> Estimate:
    data = estimate.data.map_rows(lambda x: x.detach()[mask])
    return replace(estimate, data=data, bandwidth=estimate.bandwidth.of_rows(mask))
