"""The public distribution. It reads arguments and shapes results; its neighbours do the rest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.distributions import Distribution, constraints

from torchparzen._bandwidth.value import Bandwidth, BandwidthLike, handed_out, labelled
from torchparzen._distribution import (
    categories,
    grids,
    intervals,
    labels,
    levels,
    peaks,
    refusals,
    support,
)
from torchparzen._distribution.conditional import Conditional
from torchparzen._distribution.mixtures import ConditionalMixture, Mixture
from torchparzen._distribution.moments import Moment
from torchparzen._distribution.shapes import over_points
from torchparzen._estimate.estimate import Estimate
from torchparzen._estimate.reading import Options
from torchparzen._inputs import ArrayLike, align, require
from torchparzen._learning.named import read_or_learn
from torchparzen._tensors import broadcast_batches

type Features = int | str | Sequence[int | str]


class Parzen(Distribution):
    """A Parzen-window estimate as a `torch.distributions.Distribution`.

    It reads and checks the samples once, so it suits many calls on the same data. Values have the
    shape ``(*sample, *batch, d)``, as in `torch.distributions`. Samples of shape ``(n,)`` give an
    empty event shape, so their values have no axis of features.

    Some methods need a *product kernel*: the Gaussian or the hypercube, without a full bandwidth
    matrix. A method that cannot serve an estimate raises `NotImplementedError`.

    Every method takes the labels of categorical features. A tensor holds their codes instead, and
    `decode` turns codes back into labels.

    Parameters
    ----------
    samples : array of shape (*batch, n, d) or (n,)
        The data. A data frame may hold categorical columns.
    bandwidth : str, float, array of shape (d,) or Bandwidth, default "scott"
        The size of the window, or the name of a way to choose it, as in `log_density`.
    validate_args : bool, optional
        Whether `log_prob` raises for a value outside the support. By default it gives
        -inf there, and NaN for NaN.
    kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
        As in `log_density`.

    Examples
    --------
    >>> parzen = tp.Parzen([0.0, 4.0], 1.0)
    >>> parzen.mean.item(), parzen.variance.item(), parzen.cdf(2.0).item()
    (2.0, 5.0, 0.5)
    >>> parzen.sample((3,)).shape
    torch.Size([3])
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(
        self,
        samples: ArrayLike,
        bandwidth: BandwidthLike = "scott",
        *,
        validate_args: bool | None = None,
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
        self._adopt(Mixture(read_or_learn(samples, bandwidth, options)), (), bool(validate_args))

    def _adopt(self, mixture: Mixture, batch: Sequence[int], validate: bool) -> Parzen:
        self._mixture, self._form, self._data = mixture, mixture.form, mixture.form.data
        batch = broadcast_batches(samples=mixture.batch_shape, requested=batch)
        event = () if self._data.is_scalar else self._data.samples.shape[-1:]
        super().__init__(torch.Size(batch), torch.Size(event), validate)
        return self

    @classmethod
    def _of(cls, estimate: Estimate) -> Parzen:
        return cls.__new__(cls)._adopt(Mixture(estimate), (), False)

    def _derived(self, mixture: Mixture, batch: Sequence[int]) -> Parzen:
        return Parzen.__new__(Parzen)._adopt(mixture, batch, self._validate_args)

    @property
    def _estimate(self) -> Estimate:
        return self._mixture.estimate

    @property
    def _features(self) -> int:
        return self._data.samples.shape[-1]

    def __repr__(self) -> str:
        kernel, shape = self._form.kernel.name, tuple(self._data.samples.shape)
        return f"Parzen(samples={shape}, {self.bandwidth}, kernel={kernel!r})"

    @property
    def samples(self) -> Tensor:
        """The centres of the kernels, of shape ``(*batch, n, d)``."""
        return self._mixture.centres

    @property
    def bandwidth(self) -> Bandwidth:
        """The `Bandwidth` in use, also if a rule chose it or it was learned."""
        return labelled(handed_out(self._form.bandwidth), self._data.columns, self._data.index)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        """The values that the bounds and the categories allow, as a torch constraint."""
        return support.support_of(self._form)

    @property
    def categories(self) -> dict[Any, tuple[Any, ...]]:
        """The labels of each categorical or ordered feature, by its name or else its index.

        A label's code is its place here. Unordered whole numbers and bools are their own codes.
        """
        codings = zip(labels.feature_keys(self._data), self._data.codings or (), strict=False)
        return {key: coding.labels for key, coding in codings if coding is not None}

    def decode(self, value: ArrayLike) -> dict[Any, np.ndarray]:
        """Turn values, such as draws, into columns with labels in place of codes.

        Parameters
        ----------
        value : array of shape (..., d)
            An ordered feature gets the label of the nearest rank.

        Returns
        -------
        dict
            An array for each feature, by its name or else its index. pandas, Polars and Arrow
            make a frame of it.

        Examples
        --------
        >>> import pandas as pd
        >>> pets = tp.Parzen(pd.DataFrame({"kind": ["cat", "dog"], "kg": [4.0, 20.0]}), 0.1)
        >>> pets.decode(torch.tensor([[1.0, 18.5]]))
        {'kind': array(['dog'], dtype=object), 'kg': array([18.5])}
        """
        return labels.decoded(self._data, self._data.accept(value, "value"))

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Parzen:
        """The same distribution with a larger batch shape. No data is copied.

        Parameters
        ----------
        batch_shape : sequence of int
            A shape to which the present batch shape broadcasts.
        """
        expanded = self._derived(self._mixture, batch_shape)
        if expanded.batch_shape != tuple(batch_shape):
            raise ValueError(
                f"The batch shape {tuple(self.batch_shape)} cannot expand to {tuple(batch_shape)}."
            )
        return expanded

    def _over_points(self, function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        """Apply a function of (*batch, m, columns) to points (*sample, *batch, columns)."""
        axes = len(self._estimate.batch_shape)
        return self._for_whole_batch(lambda x: over_points(function, x, axes), points)

    def _for_whole_batch(self, function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        """A function's results at points (..., columns), repeated where `expand` added axes."""
        if not self.batch_shape:
            return function(points)
        shape = broadcast_batches(distribution=self.batch_shape, value=points.shape[:-1])
        return function(points).expand(shape).contiguous()

    def log_prob(self, value: ArrayLike) -> Tensor:
        """The log density, differentiable in the values, samples, weights and bandwidth.

        Parameters
        ----------
        value : array of shape (*sample, *batch, d)
            The points to score.

        Returns
        -------
        Tensor of shape (*sample, *batch)
        """
        points = self._data.accept(value, "value")
        if self._validate_args:
            self._validate_sample(points if self.event_shape else points[..., 0])
        return self._log_prob(points)

    def _log_prob(self, points: Tensor) -> Tensor:
        return self._for_whole_batch(self._mixture.log_density, points)

    def sample(
        self, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draw from the estimate, with no gradient.

        Parameters
        ----------
        sample_shape : sequence of int
            How many draws, such as ``(100,)``.
        generator : torch.Generator, optional
            The source of random numbers. By default it is torch's own.

        Returns
        -------
        Tensor of shape (*sample_shape, *batch, d)
        """
        with torch.no_grad():
            return self._draw(sample_shape, generator)

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        """Whether `rsample` can give every gradient that may be asked of it.

        It cannot with a periodic feature, or if something that requires a gradient decides a
        discrete choice: the weights, or the bandwidth of an estimate with categories.
        """
        data = self._data
        choosing = [
            *self._mixture.weight_sources,
            self._form.bandwidth.factor if data.categorical else None,
        ]
        is_learned = any(
            x is not None and (x.requires_grad or unpack_dual(x).tangent is not None)
            for x in choosing
        )
        return not is_learned and not (data.domain is not None and data.domain.is_periodic)

    def rsample(
        self, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draw from the estimate, with gradients for the samples and the bandwidth.

        It raises unless `has_rsample` is true.

        Parameters
        ----------
        sample_shape, generator
            As in `sample`.

        Returns
        -------
        Tensor of shape (*sample_shape, *batch, d)
        """
        if not self.has_rsample:
            raise NotImplementedError(
                "rsample's gradient would miss the choice of a weighted sample or of a category, "
                "or the jump where a periodic feature wraps. Use sample with log_prob, or in one "
                "dimension icdf."
            )
        return self._draw(sample_shape, generator)

    def _draw(self, sample_shape: Sequence[int], generator: torch.Generator | None) -> Tensor:
        if not isinstance(sample_shape, Sequence) or any(size < 0 for size in sample_shape):
            raise ValueError(
                f"sample_shape={sample_shape!r} must be a tuple of sizes, such as (100,)."
            )
        draws = self._mixture.draw(self.batch_shape, math.prod(sample_shape), generator)
        return draws.reshape((*sample_shape, *self.batch_shape, *self.event_shape))

    def _moment(self, which: Moment, event: Sequence[int]) -> Tensor:
        refusals.require_moment(self._form, which)
        value = self._mixture.moment(which).to(self._data.samples.dtype)
        return (value if event else value[..., 0]).expand((*self.batch_shape, *event))

    @property
    def mean(self) -> Tensor:
        """The mean, of shape ``(*batch, d)``.

        For a periodic feature it is the ordinary mean of values between its bounds. For directions
        it is the mean of the unit vectors, which lies inside the sphere.
        """
        return self._moment("mean", self.event_shape)

    @property
    def variance(self) -> Tensor:
        """Each feature's variance, with that of the kernels, of shape ``(*batch, d)``."""
        return self._moment("variance", self.event_shape)

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance of the features, with that of the kernels, of shape ``(*batch, d, d)``."""
        return self._moment("covariance", (self._features,) * 2)

    def category_probs(self, feature: int | str | None = None) -> Tensor:
        """The probability of each category of a feature.

        Each category of an ordered feature gets the mass that lies nearest to its rank.

        Parameters
        ----------
        feature : int or str, optional
            A key of `categories`, or an index. It may be left out if there is only one key.

        Returns
        -------
        Tensor of shape (*batch, categories)
            In the order of `categories`.

        Examples
        --------
        >>> import pandas as pd
        >>> pets = pd.DataFrame({"kind": ["cat", "dog", "dog", "dog"], "kg": [4.0, 6, 20, 30]})
        >>> parzen = tp.Parzen(pets, {"kind": 0.1, "kg": 2.0})
        >>> parzen.category_probs().tolist()
        [0.25, 0.75]
        >>> parzen.condition("kg", 5.0).category_probs().round(decimals=3).tolist()
        [0.5, 0.5]
        """
        data = self._data
        coded = [k for k, coding in enumerate(data.codings or ()) if coding is not None]
        named = [k for k in coded if labels.feature_keys(data)[k] == feature]
        chosen = coded if feature is None else named or labels.feature_indices(data, feature)
        if len(chosen) != 1 or chosen[0] not in coded:
            raise ValueError(
                f"feature={feature!r} must be one of the categorical or ordered features, which "
                f"are {list(self.categories)}."
            )
        if (k := chosen[0]) in data.categorical:
            found = categories.smoothed(self._form, k, self._mixture.observed_shares(k))
        else:
            refusals.require_marginal(self._form, chosen)
            found = self._mixture.marginal(chosen, is_scalar=True).rank_probabilities()
        return found.to(data.samples.dtype).expand((*self.batch_shape, -1))

    def cdf(self, value: ArrayLike) -> Tensor:
        """The probability that a draw of one feature is at most `value`.

        Parameters
        ----------
        value : array of shape (*sample, *batch, *event_shape)
            The upper limits. For several features, see `box_prob` and `marginal`.

        Returns
        -------
        Tensor of shape (*sample, *batch)
        """
        refusals.require_one_number(self._form, "cdf")
        points = labels.for_limits(self._data).accept(value, "value")
        estimate = self._estimate.to(points.dtype)
        below = points.new_ones(1, dtype=torch.bool)
        return self._over_points(lambda x: intervals.side_probability(estimate, x, below), points)

    def icdf(self, value: ArrayLike) -> Tensor:
        """The quantiles of one feature: the inverse of `cdf`, with gradients.

        Parameters
        ----------
        value : array of shape (*sample, *batch)
            Probabilities. One outside [0, 1] gives NaN.

        Returns
        -------
        Tensor of shape (*sample, *batch, *event_shape)
        """
        refusals.require_one_number(self._form, "icdf")
        shares = self._accept_shares(value, "value")
        estimate = self._estimate.to(shares.dtype)
        found = self._over_points(lambda p: intervals.quantile(estimate, p)[..., 0], shares)
        return found[..., None] if self.event_shape else found

    def _accept_shares(self, value: ArrayLike, name: str) -> Tensor:
        """Probabilities of any shape, as (..., 1)."""
        return replace(self._data, is_scalar=True, codings=None).accept(value, name)

    def box_prob(self, low: ArrayLike, high: ArrayLike) -> Tensor:
        """The probability that a draw lies between `low` and `high` in every feature.

        It serves any Gaussian, a product kernel, or any kernel on one continuous feature.

        Parameters
        ----------
        low, high : float, dict or array of shape (*sample, *batch, d)
            The corners of the boxes, which may be infinite. One number stands for all features,
            and a dict may leave out the features that have no limit. A categorical feature has one
            category as both limits, or -inf and inf for all of them. Along a periodic feature, a
            box that runs across the ends has a limit beyond them, such as -10 to 10 in degrees.

        Returns
        -------
        Tensor of shape (*sample, *batch)

        Notes
        -----
        A Gaussian with a full matrix is integrated numerically. The absolute error is under 1e-8
        while the boxes limit up to three features. With more it is usually under 1e-4, and about
        1e-3 for a nearly singular matrix.

        Examples
        --------
        >>> tp.Parzen([[0.0, 0.0]], 1.0).box_prob(0, torch.inf).item()
        0.25
        """
        refusals.require_boxes(self._form)
        d, data = self._features, self._data
        if self.event_shape:
            low, high = labels.corner(data, low, -math.inf), labels.corner(data, high, math.inf)
        low = labels.for_limits(data).accept(low, "low")
        estimate = self._estimate.to(low.dtype)
        high = labels.for_limits(estimate.data).accept(high, "high")
        estimate = estimate.to(high.dtype)
        broadcast_batches(low=low.shape[:-1], high=high.shape[:-1])
        low, high = torch.broadcast_tensors(*align(low=low, high=high))
        mass = categories.mixed_box_probability if data.categorical else intervals.box_probability
        low = require(low, ~(low > high), "low", "it must not be above high")
        return self._over_points(
            lambda corners: mass(estimate, *corners.split(d, -1)), torch.cat([low, high], -1)
        )

    def log_level(self, mass: ArrayLike, *, draws: int = levels.DRAWS) -> Tensor:
        """The log density above which the share `mass` of the probability lies.

        The points with ``log_prob(x) >= log_level(mass)`` are the smallest region that holds that
        share. The level is found from draws with a seed of their own, so it is repeatable and
        leaves torch's random state alone. It has no gradient.

        Parameters
        ----------
        mass : float or array of shape (*sample, *batch)
            Above 0 and at most 1.
        draws : int
            The region's true mass has the standard error ``sqrt(mass * (1 - mass) / draws)``,
            which by default is at most 0.002. Where the density has steps, the region holds
            the whole of its lowest step.

        Returns
        -------
        Tensor of shape (*sample, *batch)

        Examples
        --------
        >>> parzen = tp.Parzen([0.0, 10.0], 1.0)
        >>> (parzen.log_prob([1.9, 2.1, 5.0, 9.0]) >= parzen.log_level(0.95)).tolist()
        [True, False, False, True]
        """
        shares = self._accept_shares(mass, "mass")[..., 0]
        draw = partial(self._mixture.draw, self.batch_shape)
        return levels.log_level(self._form, self.batch_shape, draw, self._log_prob, shares, draws)

    def modes(self) -> Tensor:
        """The local maxima of the density, the highest first. They have no gradient.

        They are found by mean shift, from the samples and from repeatable draws. A lone sample
        is a maximum too; `log_level` tells such peaks from those in the bulk. Maxima within half
        a standard deviation of the kernel may count as one, and so does a plateau. At a mode, no
        change of one categorical feature raises the density. A slight peak between the samples, to
        which under 0.5% of the mass would climb, may be missed.

        A batch raises, and so do the hypercube and tophat kernels, which have no slope.

        Returns
        -------
        Tensor of shape (k, *event_shape)

        Examples
        --------
        >>> tp.Parzen([1.0, 8.5, 9.5], 1.0).modes().round(decimals=3).tolist()
        [9.0, 1.0]
        """
        refusals.require_modes(self._form, self.batch_shape)
        return peaks.modes(self._estimate).reshape(-1, *self.event_shape)

    @property
    def mode(self) -> Tensor:
        """The highest of the `modes`."""
        return self.modes()[0]

    def grid(self, points: int | Sequence[int] = 256) -> grids.Grid:
        """Axes that cover the mass, and the density on them, for one to three features.

        The axes lie within the bounds and span at least 99.9% of the mass. They are evenly
        spaced unless that would miss narrow peaks, which then get more of the points. A
        categorical feature's axis holds all its codes. Directions of two features are given
        by their angle, and of three by longitude and latitude, in radians.

        Parameters
        ----------
        points : int or sequence of int
            How many lie along every axis, or along each.

        Returns
        -------
        axes : tuple of Tensor
            An ascending vector for each feature. A batch shares them.
        density : Tensor of shape (*batch, *points)
            ``density[i, j]`` is at ``(axes[0][i], axes[1][j])``. It is differentiable.

        Examples
        --------
        >>> (x, y), density = tp.Parzen(torch.randn(100, 2)).grid(64)
        >>> round(torch.trapezoid(torch.trapezoid(density, y), x).item(), 2)
        1.0
        """
        axes = grids.covering_axes(self._estimate, points)
        logs = grids.log_density_on(self._data, self.batch_shape, self._log_prob, axes)
        return grids.Grid(axes, logs.exp())

    def marginal(self, features: Features) -> Parzen:
        """The distribution of some features, with the others integrated out.

        Continuous features can be parted under any Gaussian or student kernel, or a product kernel.

        Parameters
        ----------
        features : int, str or a sequence of those
            Indices or column names, in the order wanted. A single one that is not in a list gives
            an empty event shape.

        Returns
        -------
        Parzen

        Examples
        --------
        >>> tp.Parzen([[0.0, 10.0], [2.0, 30.0]], 1.0).marginal(1).mean.item()
        20.0
        """
        kept = labels.feature_indices(self._data, features)
        refusals.require_marginal(self._form, kept)
        mixture = self._mixture.marginal(kept, not labels.is_several(features))
        return self._derived(mixture, self.batch_shape)

    def condition(self, features: Features, values: ArrayLike) -> Parzen:
        """The distribution of the other features, given the values of these.

        Its `mean` is the Nadaraya-Watson regression. Continuous features can be parted under a
        product kernel, or under any Gaussian if the given ones have no bounds.

        Parameters
        ----------
        features : int, str or a sequence of those
            The indices or column names of the given features.
        values : array of shape (..., len(features)), or (...) for a single feature
            Their values, each with a positive density. A category is given by its label.

        Returns
        -------
        Parzen
            The leading axes of `values` become its batch axes.

        Examples
        --------
        >>> joint = tp.Parzen([[0.0, 10.0], [2.0, 30.0]], 0.25)
        >>> joint.condition(0, [0.0, 1.0, 2.0]).mean.round().tolist()
        [[10.0], [20.0], [30.0]]
        """
        given = labels.feature_indices(self._data, features)
        refusals.require_conditional(self._form, given)
        rest = [k for k in range(self._features) if k not in given]
        if not rest:
            raise ValueError(f"features={features!r} leaves no feature to describe; use log_prob.")
        marginal = replace(self._data.select(given), is_scalar=not labels.is_several(features))
        values = marginal.accept(values, "values")
        if given != (in_order := sorted(given)):  # a tilted hypercube depends on their order
            given, values = in_order, values[..., [given.index(k) for k in in_order]]
        conditional = Conditional.of(self._estimate.to(values.dtype), given, rest, values)
        return self._derived(ConditionalMixture(conditional), self.batch_shape)
