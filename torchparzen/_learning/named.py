"""A bandwidth given by name: "learn", or one of the rules, which the layers below know."""

from dataclasses import replace

from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth, BandwidthLike
from torchparzen._compat import is_traced, readable, transformed, uncompiled
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._estimate.reading import Options, read_estimate, read_setup
from torchparzen._inputs import ArrayLike
from torchparzen._learning.classes import Classes, class_bandwidths
from torchparzen._learning.fit import learn
from torchparzen._learning.regression import learn_regression
from torchparzen._learning.request import Outcome, Request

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
    carried = {"places": places[..., None]}
    if log_priors is not None:
        carried["log_priors"] = log_priors[..., None]
    return learn(setup, None, None, "auto", None, True, True, _for_classes, **carried).bandwidth


def _for_classes(
    setup: Setup,
    _: None,
    __: None,
    request: Request,
    places: Tensor,
    log_priors: Tensor | None = None,
) -> Outcome:
    logs = setup.data.log_weights
    present = slice(None) if logs is None else logs.isfinite()
    kept, own = places[present, 0].unique(return_inverse=True)
    setup = replace(setup, data=setup.data.copied(lambda rows: rows[present]))
    task = Classes(setup, own, None, None if log_priors is None else log_priors[kept, 0])
    found = class_bandwidths(task, "learn", "auto", True, request.on_evaluation)[0]
    return Outcome(found, [0.0], True, [])


@uncompiled(_WHY_EAGER)
def learned_for_targets(setup: Setup, targets: Tensor) -> Bandwidth:
    """What `learn_bandwidth` gives by default for targets (*batch, n, t)."""
    _require_readable(setup)
    fit = learn(setup, None, None, "auto", None, True, True, learn_regression, targets=targets)
    return fit.bandwidth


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
