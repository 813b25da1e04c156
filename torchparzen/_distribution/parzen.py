"""The public distribution: shapes and refusals. The mathematics is in its neighbours."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.distributions import Distribution, constraints

from torchparzen._bandwidth.value import Bandwidth, BandwidthLike, handed_out, labelled
from torchparzen._compat import is_traced, transformed
from torchparzen._distribution import (
    categories,
    grids,
    intervals,
    labels,
    levels,
    peaks,
    sampling,
    support,
)
from torchparzen._distribution.conditional import Conditional
from torchparzen._distribution.moments import Moment, moment
from torchparzen._distribution.shapes import over_points
from torchparzen._estimate.estimate import Estimate
from torchparzen._estimate.reading import Options
from torchparzen._inputs import ArrayLike, align, require
from torchparzen._kernels import GAUSSIAN, Student
from torchparzen._learning.named import read_or_learn
from torchparzen._tensors import broadcast_batches

type Features = int | str | Sequence[int | str]


class Parzen(Distribution):
    """A Parzen-window estimate as a distribution.

    Values follow the `torch.distributions` rule, (*sample, *batch, d); samples of shape (n,)
    give an empty event shape. A method that does not serve a kernel raises
    `NotImplementedError`.

    In a tensor, a categorical feature holds codes and an ordered one ranks. Every method takes
    labels too, and `decode` gives them back.

    Parameters
    ----------
    samples, bandwidth
        As in `log_density`.
    kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
        As in `log_density`.
    validate_args : bool, optional
        Whether `log_prob` raises for a value outside the support. By default it gives
        -inf there, and NaN for NaN.

    Examples
    --------
    >>> parzen = tp.Parzen([0.0, 4.0], 1.0)
    >>> parzen.mean.item(), parzen.variance.item(), parzen.cdf(2.0).item()
    (2.0, 5.0, 0.5)
    >>> parzen.sample((3,)).shape
    torch.Size([3])
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    # Has this distribution's kernel, bandwidth and features. In a conditional, it lacks the
    # weights and the centres that `_estimate` has.
    _form: Estimate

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
        self._adopt(read_or_learn(samples, bandwidth, options), (), bool(validate_args))

    def _adopt(self, estimate: Estimate, batch: Sequence[int], validate: bool) -> None:
        self._form, data = estimate, estimate.data
        batch = broadcast_batches(samples=estimate.batch_shape, requested=batch)
        event = () if data.is_scalar else data.samples.shape[-1:]
        super().__init__(torch.Size(batch), torch.Size(event), validate)

    @property
    def _estimate(self) -> Estimate:
        return self._form

    @property
    def _features(self) -> int:
        return self._form.data.samples.shape[-1]

    @classmethod
    def _of(cls, estimate: Estimate, batch: Sequence[int] = (), validate: bool = False) -> Parzen:
        parzen = cls.__new__(cls)
        parzen._adopt(estimate, batch, validate)
        return parzen

    @property
    def samples(self) -> Tensor:
        """The centres of the kernels, (*batch, n, d)."""
        return self._estimate.data.samples

    @property
    def bandwidth(self) -> Bandwidth:
        data = self._form.data
        return labelled(handed_out(self._form.bandwidth), data.columns, data.index)

    @property
    def categories(self) -> dict[Any, tuple[Any, ...]]:
        """The labels of each categorical or ordered feature, by its name or else its index.

        A label's code is its place here. Unordered whole numbers and bools are their own codes.
        """
        data = self._form.data
        codings = zip(labels.feature_keys(data), data.codings or (), strict=False)
        return {key: coding.labels for key, coding in codings if coding is not None}

    def decode(self, value: ArrayLike) -> dict[Any, np.ndarray]:
        """Values, such as draws, as an array for each feature, with labels in place of codes.

        pandas, Polars and Arrow make a frame of the result. An ordered feature gets the label
        of the nearest rank.

        Examples
        --------
        >>> import pandas as pd
        >>> pets = tp.Parzen(pd.DataFrame({"kind": ["cat", "dog"], "kg": [4.0, 20.0]}), 0.1)
        >>> pets.decode(torch.tensor([[1.0, 18.5]]))
        {'kind': array(['dog'], dtype=object), 'kg': array([18.5])}
        """
        return labels.decoded(self._form.data, self._form.data.accept(value, "value"))

    def __repr__(self) -> str:
        kernel, shape = self._form.kernel.name, tuple(self._form.data.samples.shape)
        return f"Parzen(samples={shape}, {self.bandwidth}, kernel={kernel!r})"

    def _with_batch(self, batch: Sequence[int]) -> Parzen:
        return Parzen._of(self._form, batch, self._validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Parzen:
        expanded = self._with_batch(batch_shape)
        if expanded.batch_shape != tuple(batch_shape):
            raise ValueError(
                f"The batch shape {tuple(self.batch_shape)} cannot expand to {tuple(batch_shape)}."
            )
        return expanded

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return support.support_of(self._form)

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
        points = self._form.data.accept(value, "value")
        if self._validate_args:
            self._validate_sample(points if self.event_shape else points[..., 0])
        return self._log_prob(points)

    def _log_prob(self, points: Tensor) -> Tensor:
        return self._over_points(self._estimate.to(points.dtype).at, points)

    def sample(
        self, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draws of shape (*sample_shape, *batch, d), from `generator` or torch's own."""
        with torch.no_grad():
            return self._draw(sample_shape, generator)

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        data = self._form.data
        # What decides a discrete choice gets no gradient from a draw.
        choosing = [
            *self._weight_sources(),
            self._form.bandwidth.factor if data.categorical else None,
        ]
        is_learned = any(
            x is not None and (x.requires_grad or unpack_dual(x).tangent is not None)
            for x in choosing
        )
        return not is_learned and not (data.domain is not None and data.domain.is_periodic)

    def _weight_sources(self) -> Sequence[Tensor | None]:
        return [self._form.data.log_weights]

    def rsample(
        self, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draws that are differentiable in the samples and the bandwidth."""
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
        draws = self._draws(math.prod(sample_shape), generator)
        return draws.reshape((*sample_shape, *self.batch_shape, *self.event_shape))

    def _draws(self, count: int, generator: torch.Generator | None) -> Tensor:
        return sampling.draw(self._estimate, self.batch_shape, count, generator)

    def _require_product(self, what: str, unless: bool = False) -> None:
        """Raise unless each kernel is a product over features, or there is another closed form."""
        kernel = self._form.kernel
        if len(self._form.data.continuous) <= 1 or unless:
            return
        if not kernel.separable or self._form.bandwidth.is_matrix:
            form = " and a full bandwidth matrix" if kernel.separable else ""
            raise NotImplementedError(
                f"{what} has no closed form with the {kernel.name} kernel{form} in several "
                "dimensions; use the gaussian or hypercube kernel with a bandwidth for each "
                "feature."
            )

    def _require_flat(self, what: str) -> None:
        if self._form.data.spherical:
            raise NotImplementedError(
                f"{what} is not defined for directions, whose features have no density of their "
                "own on the sphere; estimate it from the draws of sample."
            )

    def _require_numbers(self, what: str) -> None:
        data = self._form.data
        if data.categorical:
            keys = labels.feature_keys(data)
            numbers = [keys[k] for k in data.continuous]
            raise NotImplementedError(
                f"{what} has no meaning for the categorical feature {keys[data.categorical[0]]!r}; "
                + f"take marginal({numbers}) first, or " * bool(numbers)
                + "use category_probs."
            )

    def _moment(self, which: Moment, event: Sequence[int]) -> Tensor:
        self._require_numbers(f"The {which}")
        if self._form.data.domain is not None:
            by_marginals = self._form.kernel.keeps_marginals and which != "covariance"
            self._require_product("A moment of a bounded estimate", unless=by_marginals)
        value = self._wide_moment(which).to(self._form.data.samples.dtype)
        return (value if event else value[..., 0]).expand((*self.batch_shape, *event))

    def _wide_moment(self, which: Moment) -> Tensor:
        return moment(self._estimate, which)

    @property
    def mean(self) -> Tensor:
        """For a periodic feature, the ordinary mean of values between its bounds. For directions,
        the mean of the unit vectors, which lies inside the sphere."""
        return self._moment("mean", self.event_shape)

    @property
    def variance(self) -> Tensor:
        return self._moment("variance", self.event_shape)

    @property
    def covariance_matrix(self) -> Tensor:
        """Of shape (*batch, d, d)."""
        return self._moment("covariance", (self._features,) * 2)

    def category_probs(self, feature: int | str | None = None) -> Tensor:
        """The probability of each of a feature's `categories`, as (*batch, categories).

        The `feature` may be left out if only one has categories. For an ordered one, each gets
        the mass that lies nearest to its rank.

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
        data = self._form.data
        coded = [k for k, coding in enumerate(data.codings or ()) if coding is not None]
        chosen = coded if feature is None else self._indices(feature)
        if len(chosen) != 1 or chosen[0] not in coded:
            raise ValueError(
                f"feature={feature!r} must be one of the categorical or ordered features, which "
                f"are {list(self.categories)}."
            )
        if (k := chosen[0]) in data.categorical:
            found = categories.smoothed(self._form, k, self._observed_shares(k))
        else:
            found = self.marginal(k)._rank_probabilities()
        return found.to(data.samples.dtype).expand((*self.batch_shape, -1))

    def _observed_shares(self, feature: int) -> Tensor:
        return categories.observed_shares(self._form.data, feature)

    def _rank_probabilities(self) -> Tensor:
        return categories.rank_probabilities(self._form)

    def _require_one_feature(self, what: str) -> None:
        self._require_flat(what)
        self._require_numbers(what)
        if (d := self._features) != 1:
            raise NotImplementedError(
                f"{what} needs one feature, not {d}; use marginal or box_prob."
            )

    def cdf(self, value: ArrayLike) -> Tensor:
        """The probability of a draw at most `value`, in one dimension."""
        self._require_one_feature("cdf")
        points = labels.for_limits(self._form.data).accept(value, "value")
        estimate = self._estimate.to(points.dtype)
        below = points.new_ones(1, dtype=torch.bool)
        return self._over_points(lambda x: intervals.side_probability(estimate, x, below), points)

    def icdf(self, value: ArrayLike) -> Tensor:
        """The differentiable inverse of `cdf`. It is NaN for a level outside [0, 1].

        Levels have the shape that `cdf` returns, (*sample, *batch), with no event axis.
        """
        self._require_one_feature("icdf")
        shares = self._accept_shares(value, "value")
        estimate = self._estimate.to(shares.dtype)
        found = self._over_points(lambda p: intervals.quantile(estimate, p)[..., 0], shares)
        return found[..., None] if self.event_shape else found

    def _accept_shares(self, value: ArrayLike, name: str) -> Tensor:
        """Probabilities of any shape, as (..., 1)."""
        return replace(self._form.data, is_scalar=True, codings=None).accept(value, name)

    def box_prob(self, low: ArrayLike, high: ArrayLike) -> Tensor:
        """The probability that a draw lies between `low` and `high` in every feature.

        Limits may be infinite. Along a periodic feature, a box that runs across the cut
        has a limit beyond the bounds, such as (-10, 10) in degrees. A categorical feature has
        one category as both limits, or -inf and inf for all of them. A dict may leave out the
        features that have no limit.

        A Gaussian with a full matrix is integrated numerically. The absolute error is under 1e-8
        while the boxes limit up to three features. With more it is usually under 1e-4, and about
        1e-3 for a nearly singular matrix.
        """
        self._require_flat("box_prob")
        self._require_product("box_prob", unless=self._form.kernel is GAUSSIAN)
        d = self._features
        if self.event_shape:
            low, high = self._corner(low, -math.inf), self._corner(high, math.inf)
        low = labels.for_limits(self._form.data).accept(low, "low")
        estimate = self._estimate.to(low.dtype)
        high = labels.for_limits(estimate.data).accept(high, "high")
        estimate = estimate.to(high.dtype)
        broadcast_batches(low=low.shape[:-1], high=high.shape[:-1])
        low, high = torch.broadcast_tensors(*align(low=low, high=high))
        is_mixed = bool(estimate.data.categorical)
        mass = categories.mixed_box_probability if is_mixed else intervals.box_probability
        low = require(low, ~(low > high), "low", "it must not be above high")
        return self._over_points(
            lambda corners: mass(estimate, *corners.split(d, -1)), torch.cat([low, high], -1)
        )

    def _corner(self, limit: ArrayLike, open_end: float) -> ArrayLike:
        """With a limit for each feature."""
        columns = self._form.data.columns
        if isinstance(limit, Mapping) and columns is not None:
            data = self._form.data
            # A tensor holds codes, so that it is not taken for a label.
            unnamed = {
                key: data.samples.new_tensor(open_end) for key in columns if key not in limit
            }
            return {**limit, **unnamed}
        is_one = isinstance(limit, Number | str) or getattr(limit, "ndim", None) == 0
        return [limit] * self._features if is_one else limit

    def log_level(self, mass: ArrayLike, *, draws: int = levels.DRAWS) -> Tensor:
        """The log density above which the share `mass` of the probability lies.

        The points with ``log_prob(x) >= log_level(mass)`` are the smallest region that holds that
        share. The level is found from draws with a seed of their own, so it is repeatable and
        leaves torch's random state alone. It has no gradient.

        Parameters
        ----------
        mass : float or array
            Above 0 and at most 1. It broadcasts with the batch, as (*sample, *batch).
        draws : int
            The region's true mass has the standard error ``sqrt(mass * (1 - mass) / draws)``,
            which by default is at most 0.002. Where the density has steps, the region holds
            the whole of its lowest step.

        Examples
        --------
        >>> parzen = tp.Parzen([0.0, 10.0], 1.0)
        >>> (parzen.log_prob([1.9, 2.1, 5.0, 9.0]) >= parzen.log_level(0.95)).tolist()
        [True, False, False, True]
        """
        shares = self._accept_shares(mass, "mass")[..., 0]
        return levels.log_level(
            self._form, self.batch_shape, self._draws, self._log_prob, shares, draws
        )

    def modes(self) -> Tensor:
        """The local maxima of the density, the highest first, as (k, *event_shape).

        They are found by mean shift, from the samples and from repeatable draws. A lone sample
        is a maximum too; `log_level` tells such peaks from those in the bulk. Maxima within half
        a standard deviation of the kernel may count as one, and so does a plateau. At a mode, no
        change of one categorical feature raises the density. There is no gradient.

        Examples
        --------
        >>> tp.Parzen([1.0, 8.5, 9.5], 1.0).modes().round(decimals=3).tolist()
        [9.0, 1.0]
        """
        if self.batch_shape:
            raise NotImplementedError(
                f"The problems of a batch, here {tuple(self.batch_shape)}, have different numbers "
                "of modes; make a Parzen for each."
            )
        if self._form.kernel.flat and self._form.data.continuous:
            raise NotImplementedError(
                f"The {self._form.kernel.name} kernel gives a density of flat steps, with no slope "
                "to climb; use another kernel, such as gaussian or epanechnikov."
            )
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
        logs = grids.log_density_on(self._form.data, self.batch_shape, self._log_prob, axes)
        return grids.Grid(axes, logs.exp())

    def _indices(self, features: Any) -> list[int]:
        d, names = self._features, self._form.data.columns or ()
        given = features.tolist() if hasattr(features, "tolist") else features
        chosen = [
            names.index(k) if isinstance(k, str) and k in names else k
            for k in (given if _is_several(given) else [given])
        ]
        valid = all(
            isinstance(k, Integral) and not isinstance(k, bool) and -d <= int(k) < d for k in chosen
        )
        if not chosen or not valid or len({k % d for k in chosen}) < len(chosen):
            raise ValueError(
                f"features={features!r} must be distinct indices below {d}, or column names."
            )
        return [int(k) % d for k in chosen]

    def marginal(self, features: Features) -> Parzen:
        """The distribution of some features. A single index gives an empty event shape."""
        self._require_flat("A marginal")
        kept, form = self._indices(features), self._form
        numbers = form.data.continuous
        # Categories multiply the kernel of the numbers, which may so stay or go as a whole.
        is_whole = [k for k in kept if k in numbers] in ([], numbers)
        is_reordered = not form.kernel.box and set(numbers) <= set(kept)
        self._require_product(
            "A marginal", unless=form.kernel.keeps_marginals or is_whole or is_reordered
        )
        return self._marginal(kept, not _is_several(features))

    def _marginal(self, features: list[int], is_scalar: bool) -> Parzen:
        estimate = self._form.select(features)
        data = replace(estimate.data, is_scalar=is_scalar)
        return Parzen._of(replace(estimate, data=data), self.batch_shape, self._validate_args)

    def condition(self, features: Features, values: ArrayLike) -> Parzen:
        """The distribution of the other features, given the `values` of these.

        `values` has shape (..., len(features)), or (...) for a single index; its leading axes
        become batch axes. The result's `mean` is the Nadaraya-Watson regression. A category is
        given by its label.
        """
        self._require_flat("A conditional")
        given = self._indices(features)
        rest = [k for k in range(self._features) if k not in given]
        if not rest:
            raise ValueError(f"features={features!r} leaves no feature to describe; use log_prob.")
        numbers = set(self._form.data.continuous)
        if numbers & set(given) and numbers & set(rest):
            self._require_conditional(given)
        marginal = replace(self._form.data.select(given), is_scalar=not _is_several(features))
        values = marginal.accept(values, "values")
        if given != (in_order := sorted(given)):  # a tilted hypercube depends on their order
            given, values = in_order, values[..., [given.index(k) for k in in_order]]
        conditional = Conditional.of(self._estimate.to(values.dtype), given, rest, values)
        return _ConditionalParzen(conditional, self.batch_shape, self._validate_args)

    def _require_conditional(self, given: list[int]) -> None:
        """Raise unless the kernel of some numbers, given others, is the same kernel."""
        if isinstance(kernel := self._form.kernel, Student):
            raise NotImplementedError(
                "A conditional of the student kernel is another kernel, with more degrees of "
                "freedom. Its log density is log_prob less that of marginal(features); for the "
                "rest use the gaussian kernel."
            )
        domain = self._form.data.domain
        is_open = not (domain and domain.select(given))
        self._require_product("A conditional", unless=kernel is GAUSSIAN and is_open)


class _ConditionalParzen(Parzen):
    """What `Parzen.condition` gives. It writes out its weights only for what needs them all."""

    def __init__(self, conditional: Conditional, batch: Sequence[int], validate: bool) -> None:
        self._conditional = conditional
        self._written_out: Estimate | None = None
        batch = broadcast_batches(distribution=batch, values=conditional.batch_shape)
        self._adopt(conditional.rest, batch, validate)

    @property
    def _estimate(self) -> Estimate:
        if self._written_out is not None:
            return self._written_out
        conditional = self._conditional
        if is_traced() or transformed():  # their tensors must not outlive them
            return conditional.written_out(conditional.values)
        # Later uses may want the graph, whatever the mode of this one.
        with torch.inference_mode(False), torch.enable_grad():
            self._written_out = conditional.written_out(conditional.values)
        return self._written_out

    @property
    def samples(self) -> Tensor:
        return (self._form if self._conditional.slope is None else self._estimate).data.samples

    def _with_batch(self, batch: Sequence[int]) -> Parzen:
        return _ConditionalParzen(self._conditional, batch, self._validate_args)

    def _log_prob(self, points: Tensor) -> Tensor:
        if not self._conditional.follows_from_sums:
            return super()._log_prob(points)
        return self._for_whole_batch(self._conditional.log_density, points)

    def _weight_sources(self) -> Sequence[Tensor | None]:
        return [self._conditional.values, *self._conditional.given.tensors]

    def _draws(self, count: int, generator: torch.Generator | None) -> Tensor:
        if self._written_out is not None or self._conditional.is_small:
            return super()._draws(count, generator)
        return self._conditional.draw(self.batch_shape, count, generator)

    def _wide_moment(self, which: Moment) -> Tensor:
        return self._conditional.moment(which)

    def _marginal(self, features: list[int], is_scalar: bool) -> Parzen:
        marginal = self._conditional.marginal(features, is_scalar)
        return _ConditionalParzen(marginal, self.batch_shape, self._validate_args)

    def _observed_shares(self, feature: int) -> Tensor:
        return self._conditional.observed_shares(feature)

    def _rank_probabilities(self) -> Tensor:
        return self._conditional.for_each_value(categories.rank_probabilities)


def _is_several(features: Any) -> bool:
    return isinstance(features, list | tuple | range) or getattr(features, "ndim", 0) > 0
