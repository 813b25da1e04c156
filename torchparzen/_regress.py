"""`regress`, the kernel-weighted mean of targets."""

from typing import Any

from torch import Tensor

from torchparzen._bandwidth.value import BandwidthLike
from torchparzen._estimate.reading import Options, read_estimate, read_setup
from torchparzen._estimate.regression import regress_at
from torchparzen._estimate.targets import read_targets
from torchparzen._inputs import ArrayLike
from torchparzen._learning.named import asks_to_learn, learned_for_targets


def regress(
    x: ArrayLike,
    samples: ArrayLike,
    targets: ArrayLike,
    bandwidth: BandwidthLike = "scott",
    *,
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
    """The Nadaraya-Watson regression at `x`: ``Σ_i w_i K_i(x) y_i / Σ_i w_i K_i(x)``.

    It is differentiable in the queries, the samples, the targets, the weights and the bandwidth,
    and takes memory linear in their sizes.

    Far from the data a Gaussian gives the target of the nearest sample. Where no sample is in
    reach, as with a compact kernel or outside the bounds, the result is the weighted mean of all
    the targets. A query with a category that the samples lack is answered from its other features.

    Parameters
    ----------
    x, samples
        As in `log_density`.
    targets : array of shape (*batch, n) or (*batch, n, t)
        With fewer axes than (*batch, n, d) samples there is one target, and otherwise the last
        axis holds t of them. A Series or a frame is matched with a frame of samples by index.
    bandwidth : str, float, array of shape (d,) or Bandwidth
        As in `log_density`. A rule looks at the samples alone, while "learn" fits the bandwidth
        to the targets, as `learn_bandwidth` does. Gradients take it for a constant.
    kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
        As in `log_density`.

    Returns
    -------
    Tensor of shape (*batch, m) or (*batch, m, t)

    Examples
    --------
    >>> tp.regress([0.5, 100.0], [0.0, 1.0], [10.0, 20.0], 1.0)
    tensor([15., 20.], dtype=torch.float64)
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    options = options._replace(targets=targets)
    if asks_to_learn(bandwidth):
        setup = read_setup(samples, options, x)
        given = read_targets(targets, setup.data.samples, setup.data.index)
        return regress_at(setup.estimate(learned_for_targets(setup, given.values)), given, x)
    estimate = read_estimate(samples, bandwidth, options, x)
    data = estimate.data
    return regress_at(estimate, read_targets(targets, data.samples, data.index), x)
