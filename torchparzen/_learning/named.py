"""A bandwidth given by name: "learn", or one of the rules, which the layers below know."""

import itertools
from dataclasses import replace
from typing import Any

from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth, BandwidthLike
from torchparzen._compat import is_traced, readable, transformed, uncompiled
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._estimate.reading import Options, read_estimate, read_setup
from torchparzen._inputs import ArrayLike
from torchparzen._learning.classes import Classes, class_bandwidths
from torchparzen._learning.fit import learn
from torchparzen._learning.single import Outcome, Request
from torchparzen._tensors import broadcast_batches

_WHY_EAGER = (
    "bandwidth='learn' reads the samples, which a tracer or torch.func cannot allow; call "
    "learn_bandwidth outside, and pass its result."
)


def asks_to_learn(bandwidth: BandwidthLike) -> bool:
    return isinstance(bandwidth, str) and bandwidth == "learn"


def _require_readable(setup: Setup) -> None:
    if is_traced() or transformed() or not readable(setup.data.samples):
        raise ValueError(_WHY_EAGER)


@uncompiled(_WHY_EAGER)
def learned(setup: Setup, structure: str = "auto", groups: ArrayLike | None = None) -> Bandwidth:
    """What `learn_bandwidth` gives by default. It is a constant to autograd."""
    _require_readable(setup)
    return learn(setup, None, groups, structure, None, True, setup.data.shards.rank == 0).bandwidth


@uncompiled(_WHY_EAGER)
def learned_for_classes(setup: Setup, places: Tensor, log_priors: Tensor | None) -> Bandwidth:
    """For each problem, the bandwidth that a classifier's classes would share."""
    _require_readable(setup)
    data, of_priors = setup.data, () if log_priors is None else log_priors.shape[:-1]
    batch = broadcast_batches(samples=data.batch_shape, labels=places.shape[:-1], priors=of_priors)
    indices = itertools.product(*map(range, batch))  # the order in which problems are fitted

    def fit_one(one: Setup, _: Any, __: Any, request: Request) -> Outcome:
        index, logs = next(indices), one.data.log_weights
        present = slice(None) if logs is None else logs.isfinite()
        kept, own = places.expand(*batch, -1)[index][present].unique(return_inverse=True)
        priors = None if log_priors is None else log_priors.detach().expand(*batch, -1)[index][kept]
        task = Classes(replace(one, data=one.data.copied(lambda x: x[present])), own, None, priors)
        found = class_bandwidths(task, "learn", "auto", True, request.on_evaluation)[0]
        return Outcome(found, [0.0], True, [])

    data = replace(data, samples=data.samples.expand(*batch, -1, -1))
    return learn(replace(setup, data=data), None, None, "auto", None, True, True, fit_one).bandwidth


def read_or_learn(
    samples: ArrayLike,
    bandwidth: BandwidthLike,
    options: Options,
    x: ArrayLike | None = None,
    structure: str | None = None,
    groups: ArrayLike | None = None,
) -> Estimate:
    """The estimate at any bandwidth that users may pass. Only a fit heeds the `groups`."""
    if not asks_to_learn(bandwidth):
        return read_estimate(samples, bandwidth, options, x, structure or "diagonal")
    setup = read_setup(samples, options, x)
    return setup.estimate(learned(setup, structure or "auto", groups))
