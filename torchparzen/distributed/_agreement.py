"""Check that all the processes make the same call, on shards of one problem."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchparzen._compat import may_differentiate
from torchparzen._estimate.groups import row_labels
from torchparzen._estimate.lockstep import Lockstep
from torchparzen._estimate.reading import Inputs
from torchparzen._inputs import ArrayLike

_CALLS = itertools.count()
COLUMNS = "the columns and their order"  # on which a rank that has an array has no say


def role(tensor: Tensor | None) -> str:
    """What autograd does with a tensor, which decides the steps of the backward pass."""
    if tensor is None:
        return "absent"
    return "differentiated" if tensor.requires_grad and torch.is_grad_enabled() else "given"


def fingerprint(tensor: Tensor | None) -> str:
    """A short text by which to compare a tensor that every process must hold alike."""
    if tensor is None:
        return role(tensor)
    digest = hashlib.sha256(tensor.detach().cpu().double().numpy().tobytes())
    return f"value {digest.hexdigest()[:8]}, {role(tensor)}"


def require_one_problem(is_batched: bool) -> None:
    if is_batched:
        raise ValueError(
            "torchparzen.distributed takes one problem, with samples of shape (n, d), not a batch."
        )


def facts_of(inputs: Inputs, groups: ArrayLike | None, queries: Tensor | None) -> dict[str, Any]:
    """What the processes must agree on, after the checks that one can make alone."""
    (data, weights, bandwidth), samples = inputs, inputs.rows.samples
    values = None if weights is None else weights.checked()
    labels = None if groups is None else row_labels(data, groups)
    batched = [x.ndim > 1 for x in (values, labels) if x is not None]
    require_one_problem(
        bool(data.batch_shape or any(batched) or (bandwidth and bandwidth.batch_shape))
    )
    window = bandwidth and (fingerprint(bandwidth.factor), role(bandwidth.per_sample))
    # Differentiated weights take other collective operations than their logarithms do.
    may_be_dormant = weights is not None and not weights.are_logs and may_differentiate(values)
    return {
        "the number of features": samples.shape[-1],
        COLUMNS: data.columns,
        "the dtype": samples.dtype,
        "the type of device": samples.device.type,
        "bounds": data.domain,
        "spherical": data.spherical,
        "bandwidth": window,
        "samples": role(samples),
        "weights": (role(values), may_be_dormant),
        "groups": role(labels),
        "the queries": role(queries),
    }


def agree(steps: Lockstep, facts: dict[str, Any]) -> None:
    """Raise on every process unless their facts are the same."""
    steps.meet("the check of a call")
    numbers, reports = zip(*steps.gather_objects((next(_CALLS), facts)), strict=True)
    steps.call = numbers[0]
    require_equal(reports)


def require_equal(reports: Sequence[dict[str, Any]]) -> None:
    for name in reports[0]:
        values = [report.get(name) for report in reports]
        stated = [x for x in values if x is not None or name != COLUMNS]
        if any(value != stated[0] for value in stated):
            raise ValueError(f"All ranks must agree on {name}, but they have {values}.")
