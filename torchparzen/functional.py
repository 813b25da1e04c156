"""The estimate as functions of tensors."""

import math
from numbers import Integral
from typing import Any

from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth, BandwidthLike, labelled
from torchparzen._codings import feature_name
from torchparzen._engine import Plan
from torchparzen._estimate.nearest import log_radius
from torchparzen._estimate.queries import at_any_value, over_any_shape
from torchparzen._estimate.reading import Options, read_data, read_setup
from torchparzen._estimate.selection import apply_rule
from torchparzen._information.entropy import entropy_at, entropy_by_rule
from torchparzen._information.mutual import learned_information
from torchparzen._information.pairing import read_pair
from torchparzen._information.ratio import fixed_information
from torchparzen._inputs import ArrayLike
from torchparzen._kernels import get_kernel, log_ball_volume
from torchparzen._learning.named import asks_to_learn, learned, read_or_learn


def log_density(
    x: ArrayLike,
    samples: ArrayLike,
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
    """The logarithm of the Parzen-window estimate at `x`.

    The estimate is ``p(x) = Σ_i w_i K(L_i⁻¹ (x - x_i)) / det L_i``, where the weights sum
    to one and ``L_i`` is sample i's bandwidth. It is differentiable in the queries, the
    samples, the weights and the bandwidth, and takes memory linear in their sizes.

    If the samples are a frame, labelled arguments are matched with it: features by column
    name, and weights by index.

    Parameters
    ----------
    x : array of shape (*batch, m, d)
        The queries. With unbatched samples any shape (..., d) will do, and with samples
        of shape (n,) every element is a query.
    samples : array of shape (*batch, n, d) or (n,)
    bandwidth : str, float, array of shape (d,) or Bandwidth
        A length in the data's units, one for each feature, or the name of a rule. "learn" calls
        `learn_bandwidth` with its defaults, each time. Gradients flow through a rule, but take a
        learned bandwidth for a constant.
    kernel : str
        "gaussian", "student", "exponential", "hypercube", "tophat", "linear",
        "epanechnikov", "biweight", "triweight", "tricube" or "cosine".
    weights, log_weights : array of shape (*batch, n), optional
        Relative weights of the samples, or their logarithms.
    bounds : (low, high), optional
        Limits at which the estimate is reflected, each a number or one for each feature,
        infinite where open. For a frame, also ``{name: (low, high)}``.
    periodic : bool or sequence of d bools
        Features that wrap around at their bounds instead.
    categorical : sequence of indices or column names, optional
        Features whose values are only equal or unequal. Text, bool and category columns of a
        frame need no listing. Under a length h, each other category weighs ``exp(-1 / (2 h²))``
        times a sample's own. A category that the samples lack has zero density.
    spherical : bool
        Whether rows are directions. They are normalised, the kernel is von Mises-Fisher with
        ``κ = 1 / h²`` for one length h, and the density is per unit of the sphere's area.
    method : {"auto", "direct"}
        "auto" skips work within the accuracy promise; "direct" sums every pair.
    backend : {"auto", "torch", "numba", "triton"}

    Returns
    -------
    Tensor of shape (*batch, m)

    Examples
    --------
    >>> tp.log_density([0.0, 20.0], [0.0, 1.0], 1.0)
    tensor([  -1.1380, -182.1121], dtype=torch.float64)
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    return read_or_learn(samples, bandwidth, options, x).evaluate(x)


def density(
    x: ArrayLike,
    samples: ArrayLike,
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
    """The Parzen-window estimate at `x`: the exponential of `log_density`.

    Far from the samples it underflows to zero, where `log_density` stays accurate.

    Parameters
    ----------
    x, samples, bandwidth
        As in `log_density`.
    kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
        As in `log_density`.

    Returns
    -------
    Tensor of shape (*batch, m)

    Examples
    --------
    >>> tp.density([1.0], [0.0, 1.0, 2.0], 2.0, kernel="hypercube")
    tensor([0.5000], dtype=torch.float64)
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    return read_or_learn(samples, bandwidth, options, x).evaluate(x).exp()


def loo_log_density(
    samples: ArrayLike,
    bandwidth: BandwidthLike = "scott",
    *,
    groups: ArrayLike | None = None,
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
    """Each sample's log density under the estimate from the other samples.

    Parameters
    ----------
    groups : integer array of shape (*batch, n), optional
        A row is scored from the rows outside its group. By default each row is a group.
    samples, bandwidth
        As in `log_density`.
    kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
        As in `log_density`.

    Returns
    -------
    Tensor of shape (*batch, n)

    Examples
    --------
    >>> tp.loo_log_density([0.0, 1.0, 3.0], 1.0).mean()
    tensor(-2.5126, dtype=torch.float64)
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    return read_or_learn(samples, bandwidth, options, groups=groups).leave_out(groups)


def plan(
    x: ArrayLike | None,
    samples: ArrayLike,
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
) -> Plan:
    """The back end and the method that `log_density` takes for these arguments.

    Parameters
    ----------
    x : array or None
        The queries. With None, the answer is for `loo_log_density`.
    samples, bandwidth
        As in `log_density`.
    kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
        As in `log_density`.

    Returns
    -------
    Plan

    Examples
    --------
    >>> tp.plan(None, torch.randn(100_000, 2))
    Plan(backend='numba', method='lattice')
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    return read_or_learn(samples, bandwidth, options, x).plan(x)


def select_bandwidth(
    samples: ArrayLike,
    rule: str = "scott",
    *,
    structure: str | None = None,
    h0: ArrayLike | None = None,
    kernel: str = "gaussian",
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    bounds: Any = None,
    periodic: Any = False,
    categorical: Any = None,
    spherical: bool = False,
) -> Bandwidth:
    """A bandwidth by a rule of thumb.

    Parameters
    ----------
    rule : {"scott", "silverman", "sheather-jones", "root-n", "learn"}
        ``σ n^(-1/(d+4))``; ``σ (n(d+2)/4)^(-1/(d+4))``; the solve-the-equation plug-in,
        for one feature; or ``h0 / √n``. The first three are divided by the kernel's
        standard deviation, so that they smooth equally with every kernel. "learn" gives the
        bandwidth of `learn_bandwidth`, which has no gradient.
    structure : {"scalar", "diagonal", "full", "covariance"}, optional
        σ is the features' root mean variance, each feature's own deviation, or (for the
        last two) the Cholesky factor of the covariance. By default "diagonal", and for "learn"
        that function's "auto".
    h0 : float or array of shape (d,)
        The bandwidth of "root-n" for one sample.
    samples, kernel, weights, log_weights, bounds, periodic, categorical, spherical
        As in `log_density`. With weights, n is ``(Σw)² / Σw²``.

    Returns
    -------
    Bandwidth

    Examples
    --------
    >>> tp.select_bandwidth([0, 1, 2, 4, 7, 11, 16, 40])
    Bandwidth(scale=[8.734])
    """
    options = Options(kernel, weights, log_weights, bounds, periodic, categorical, spherical)
    if asks_to_learn(rule) and h0 is None:
        return learned(read_setup(samples, options), structure or "auto")
    data = read_data(samples, options)
    found = apply_rule(
        data, get_kernel(kernel), rule, "diagonal" if structure is None else structure, h0
    )
    return labelled(found, data.columns, data.index)


def entropy(
    samples: ArrayLike,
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
    """The differential entropy in nats: minus the mean of `loo_log_density`.

    With categorical features it is the entropy of the categories plus the differential entropy of
    the continuous features given them.

    An isolated row cannot dominate. With a compact kernel, none scores less than its own window
    would give it. Under a rule, none scores over 5 + d nats below a normal with heavy tails
    fitted to each column, or for directions below the uniform density. A rule's window is also
    narrowed where outliers or clusters inflate it, and tilted for strongly correlated columns.

    The entropy falls as a column shrinks. Under a rule, a constant column counts as the
    narrowest that the dtype can hold: it adds about -87 in float32 and -708 in float64, and
    has no gradient.

    Parameters
    ----------
    samples, bandwidth
        As in `log_density`.
    kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
        As in `log_density`.

    Returns
    -------
    Tensor of shape (*batch,)

    Examples
    --------
    >>> normal = torch.special.ndtri(torch.linspace(0.001, 0.999, 500))
    >>> round(tp.entropy(normal).item(), 1)
    1.4
    """
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    if isinstance(bandwidth, str) and not asks_to_learn(bandwidth):
        return entropy_by_rule(read_setup(samples, options), bandwidth)
    return entropy_at(read_or_learn(samples, bandwidth, options))


def mutual_information(
    a: ArrayLike,
    b: ArrayLike,
    bandwidth: BandwidthLike | None = None,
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
    """The mutual information of paired samples in nats.

    It is the mean over the rows of ``log p(a, b) / (p(a) p(b))``, by leave-one-out. Each
    column is first mapped to a normal by its ranks, so a monotone change of a column changes
    nothing, and the window is learned. Ties, categories and constant columns need no care.
    The result is never negative. It errs low, the more so with fine detail, many features
    or few rows.

    Ranks have no gradient. It comes from the same estimate on the plain values or, if those are
    too skewed, through a smoothed copy of the map. So it estimates the true information's
    gradient, but does not match finite differences of the result.

    Parameters
    ----------
    a, b : arrays of shape (*batch, n, d_a) and (*batch, n, d_b), or (n,)
        Either may hold labels, whose names and order make no difference.
    bandwidth : str, float, array of shape (d_a + d_b,) or Bandwidth, optional
        "learn" is the default. A rule's name fixes the window's size. Lengths are in the data's
        own units: no ranks are taken, the gradient is exact, and the result may be negative.
    kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
        As in `log_density`, for the features of `a` followed by those of `b`.

    Returns
    -------
    Tensor of shape (*batch,)

    Examples
    --------
    >>> coin = torch.arange(200) % 2
    >>> round(tp.mutual_information(coin, 5 - coin).item(), 1)  # log 2
    0.7
    """
    if spherical:
        raise ValueError(
            "mutual_information does not take spherical=True, which would make a and b together "
            "one direction. Pass unit vectors as plain features, or angles with periodic=True."
        )
    paired, split, categorical = read_pair(a, b, categorical)
    options = Options(
        kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
    )
    if bandwidth is None or isinstance(bandwidth, str):
        rule = None if asks_to_learn(bandwidth) else bandwidth
        return learned_information(read_setup(paired, options), split, rule)
    return fixed_information(read_or_learn(paired, bandwidth, options), split)


def knn_log_density(x: ArrayLike, samples: ArrayLike, k: int) -> Tensor:
    """The logarithm of ``k / (n V)``, where V is the least ball about x that holds k samples.

    It is differentiable in the queries and the samples, and does not integrate to one. Where
    k samples coincide with a query the ball has no volume, and the result is +inf with zero
    gradient.

    Parameters
    ----------
    x, samples
        As in `log_density`.
    k : int
        Between 1 and n. The root of n is a usual choice.

    Returns
    -------
    Tensor of shape (*batch, m)

    Examples
    --------
    >>> tp.knn_log_density([2.0], [0.0, 1.0, 3.0, 7.0], k=2).exp()
    tensor([0.2500], dtype=torch.float64)
    """
    data = read_data(samples, Options(), x)
    if data.categorical:
        raise ValueError(
            "knn_log_density measures the volume of a ball, which categories lack, but samples "
            f"has them in {feature_name(data.categorical[0], data.columns)}; use log_density."
        )
    n, d = data.samples.shape[-2:]
    if isinstance(k, bool) or not isinstance(k, Integral) or not 1 <= k <= n:
        raise ValueError(f"k={k!r} must be an integer from 1 to the number of samples, {n}.")

    def formula(queries: Tensor) -> Tensor:
        return math.log(k / n) - log_ball_volume(d) - d * log_radius(queries, data.samples, int(k))

    return over_any_shape(
        lambda queries: at_any_value(formula, queries, data.samples),
        data.accept(x),
        data.batch_shape != (),
    )
