"""Which estimates each method of `Parzen` serves. The others raise `NotImplementedError`."""

from torchparzen._distribution.labels import feature_keys
from torchparzen._distribution.moments import Moment
from torchparzen._estimate.estimate import Estimate
from torchparzen._kernels import GAUSSIAN, Student


def _require_product(estimate: Estimate, what: str) -> None:
    """Raise unless the kernel is a product over the continuous features."""
    kernel = estimate.kernel
    if len(estimate.data.continuous) > 1 and (estimate.bandwidth.is_matrix or not kernel.separable):
        matrix = " and a full bandwidth matrix" if kernel.separable else ""
        raise NotImplementedError(
            f"{what} has no closed form with the {kernel.name} kernel{matrix} in several "
            "dimensions; use the gaussian or hypercube kernel with a bandwidth for each feature."
        )


def _refuse_directions(estimate: Estimate, what: str) -> None:
    if estimate.data.spherical:
        raise NotImplementedError(
            f"{what} is not defined for directions, whose features have no density of their "
            "own on the sphere; estimate it from the draws of sample."
        )


def _refuse_categories(estimate: Estimate, what: str) -> None:
    data = estimate.data
    if data.categorical:
        keys = feature_keys(data)
        numbers = [keys[k] if isinstance(keys[k], str) else k for k in data.continuous]
        advice = f"take marginal({numbers}) first, or " if numbers else ""
        raise NotImplementedError(
            f"{what} has no meaning for the categorical feature {keys[data.categorical[0]]!r}; "
            f"{advice}use category_probs."
        )


def require_one_number(estimate: Estimate, what: str) -> None:
    _refuse_directions(estimate, what)
    _refuse_categories(estimate, what)
    if (d := estimate.data.samples.shape[-1]) != 1:
        raise NotImplementedError(f"{what} needs one feature, not {d}; use marginal or box_prob.")


def require_moment(estimate: Estimate, which: Moment) -> None:
    _refuse_categories(estimate, f"The {which}")
    follows_from_marginals = estimate.kernel.keeps_marginals and which != "covariance"
    if estimate.data.domain is not None and not follows_from_marginals:
        _require_product(estimate, "A moment of a bounded estimate")


def require_boxes(estimate: Estimate) -> None:
    _refuse_directions(estimate, "box_prob")
    if estimate.kernel is not GAUSSIAN:
        _require_product(estimate, "box_prob")


def require_modes(estimate: Estimate, batch: tuple[int, ...]) -> None:
    if batch:
        raise NotImplementedError(
            f"The problems of a batch, here {tuple(batch)}, have different numbers of modes; make "
            "a Parzen for each."
        )
    if estimate.kernel.flat and estimate.data.continuous:
        raise NotImplementedError(
            f"The {estimate.kernel.name} kernel gives a density of flat steps, with no slope to "
            "climb; use another kernel, such as gaussian or epanechnikov."
        )


def require_marginal(estimate: Estimate, kept: list[int]) -> None:
    """Raise unless the kernel of the `kept` features is the same kernel."""
    _refuse_directions(estimate, "A marginal")
    kernel, numbers = estimate.kernel, estimate.data.continuous
    # Categories multiply the kernel of the numbers, which may so stay or go as a whole.
    is_whole = [k for k in kept if k in numbers] in ([], numbers)
    is_reordered = not kernel.box and set(numbers) <= set(kept)
    if not (kernel.keeps_marginals or is_whole or is_reordered):
        _require_product(estimate, "A marginal")


def require_conditional(estimate: Estimate, given: list[int]) -> None:
    """Raise unless the kernel of the other features, given these, is the same kernel."""
    _refuse_directions(estimate, "A conditional")
    kernel, numbers, domain = estimate.kernel, set(estimate.data.continuous), estimate.data.domain
    if numbers.isdisjoint(given) or numbers.issubset(given):
        return
    if isinstance(kernel, Student):
        raise NotImplementedError(
            "A conditional of the student kernel is another kernel, with more degrees of "
            "freedom. Its log density is log_prob less that of marginal(features); for the "
            "rest use the gaussian kernel."
        )
    if kernel is not GAUSSIAN or (domain and domain.select(given)):
        _require_product(estimate, "A conditional")
