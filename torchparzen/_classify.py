"""Class posteriors as a function of the samples, which may change at every call."""

from typing import Any

from torch import Tensor

from torchparzen._bandwidth.value import BandwidthLike
from torchparzen._estimate.bayes import log_posteriors
from torchparzen._estimate.reading import Options, read_estimate, read_setup
from torchparzen._inputs import ArrayLike
from torchparzen._learning.episodes import read_classes
from torchparzen._learning.named import asks_to_learn, learned_for_classes


def classify(
    x: ArrayLike,
    samples: ArrayLike,
    labels: ArrayLike,
    bandwidth: BandwidthLike = "scott",
    *,
    priors: ArrayLike | None = None,
    kernel: str = "gaussian",
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    bounds: Any = None,
    periodic: Any = False,
    categorical: Any = None,
    spherical: bool = False,
    method: str = "auto",
    backend: str = "auto",
) -> Tensor:
    """The log posterior of each class at `x`, by Bayes' rule on a Parzen estimate for each.

    All classes share the bandwidth. The result is differentiable in the queries, the samples, the
    weights, the bandwidth and the priors, and stays accurate for a class that is very far away.
    Where no window reaches, it is the priors. A query with a category that the samples lack is
    classified by its other features.

    Parameters
    ----------
    x, samples
        As in `log_density`.
    labels : array of shape (*batch, n)
        Integers or strings. The classes are the distinct labels of the whole batch, in ascending
        order. A class that has no weight in a problem gets -inf there.
    bandwidth : str, float, array of shape (d,) or Bandwidth
        As in `log_density`. A rule is applied to all of a problem's samples. "learn" fits the
        bandwidth that tells its classes apart, which is a constant to autograd.
    priors : array of shape (*batch, classes), or dict, optional
        Relative, by label or in the classes' order. By default, shares of the weight. They may
        add classes that no sample has: by label, or if the labels are indices into them. Under
        ``torch.compile(fullgraph=True)`` and `torch.export` they must be given, to count the
        classes.
    kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
        As in `log_density`.

    Returns
    -------
    Tensor of shape (*batch, m, classes)

    Examples
    --------
    >>> tp.classify([0.5, 60.0], [0.0, 1.0], ["a", "b"], 1.0).round(decimals=2) + 0
    tensor([[ -0.6900,  -0.6900],
            [-59.5000,   0.0000]], dtype=torch.float64)
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    if asks_to_learn(bandwidth):
        setup = read_setup(samples, options, x)
        partition, log_priors = read_classes(labels, priors, setup.data)
        points = setup.data.accept(x)
        estimate = setup.estimate(learned_for_classes(setup, partition.places, log_priors))
    else:
        estimate = read_estimate(samples, bandwidth, options, x)
        partition, log_priors = read_classes(labels, priors, estimate.data)
        points = estimate.data.accept(x)
    return log_posteriors(estimate, partition, log_priors, points)
