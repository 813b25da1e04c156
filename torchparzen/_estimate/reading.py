"""From what users pass to checked data, a setup or an estimate."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchparzen._bandwidth.value import (
    Bandwidth,
    BandwidthLike,
    given_bandwidth,
    matched,
    uniform_bandwidth,
)
from torchparzen._codings import Codings, categorical_features
from torchparzen._encoding import encoded, listed_features, read_table
from torchparzen._engine import Settings
from torchparzen._estimate.cataloguing import catalogued, require_exact_codes, uncorrelated
from torchparzen._estimate.data import Data
from torchparzen._estimate.directions import require_directions, unit_rows, with_one_length
from torchparzen._estimate.domain import as_domain
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._estimate.selection import apply_rule
from torchparzen._estimate.weights import GivenWeights
from torchparzen._inputs import (
    ArrayLike,
    as_rows,
    as_tensor,
    common_format,
    has_integers,
    is_plain,
    require_finite_rows,
    require_one_per_row,
)
from torchparzen._kernels import get_kernel
from torchparzen._matching import Table, by_column, by_row, domain_by_column
from torchparzen._tensors import converted


class Options(NamedTuple):
    """The keywords that all estimates share; `log_density` describes them."""

    kernel: str = "gaussian"
    weights: ArrayLike | None = None
    log_weights: ArrayLike | None = None
    bounds: Any = None
    periodic: Any = False
    categorical: Any = None
    spherical: bool = False
    method: str = "auto"
    backend: str = "auto"
    targets: ArrayLike | None = None  # of a regression; like the queries, they can widen the dtype


class Inputs(NamedTuple):
    """What one process can check alone, in one dtype and on one device."""

    rows: Data  # not yet weighted
    weights: GivenWeights | None
    bandwidth: Bandwidth | None  # if one was given, rather than a name


def _queries_with_a_say(x: ArrayLike, table: Table) -> ArrayLike | None:
    """Readable as an array; or None, to spare reading a frame that cannot change the format."""
    samples, columns, _, codings = table
    is_wide = isinstance(samples, np.ndarray) and samples.dtype == np.float64
    if codings is not None:
        if x is None or (is_wide and not isinstance(x, Tensor | Mapping)):
            return None
        return encoded(x, columns, codings, samples.ndim == 1, "x")
    if columns is None or isinstance(x, Tensor | Mapping | list | tuple):
        return by_column(x, columns, "x")
    return None if is_wide else x


def _are_directions(rows: Tensor, options: Options, codings: Codings | None) -> bool:
    if not isinstance(options.spherical, bool | np.bool_):
        raise TypeError(f"spherical={options.spherical!r} must be True or False, for whole rows.")
    if options.spherical:
        has_bounds = options.bounds is not None or options.periodic is not False
        has_labels = codings is not None or options.categorical is not None
        require_directions(rows, options.kernel, has_bounds, has_labels)
    return bool(options.spherical)


def read_inputs(
    samples: ArrayLike,
    options: Options,
    x: ArrayLike | None = None,
    window: Bandwidth | float | None = None,
    is_shard: bool = False,
) -> Inputs:
    """The queries `x` only have their say in the dtype and the device.

    A shard keeps the categories of its weightless rows, which may have weight in another.
    """
    if samples is None:
        raise TypeError("samples is None; give an array of shape (n,) or (*batch, n, d).")
    columns = index = codings = None
    is_read = isinstance(samples, Table)  # as is a joined pair, which may hold labels and codes
    if not isinstance(samples, Tensor):
        samples, columns, index, codings = table = read_table(
            samples, "samples", options.categorical
        )
        x = _queries_with_a_say(x, table)
    given, weights, are_logs = {"samples": samples}, options.weights, options.weights is None
    name = "log_weights" if are_logs else "weights"
    if options.log_weights is not None:
        if weights is not None:
            raise ValueError("Give weights or log_weights, not both.")
        weights = options.log_weights
    if weights is not None:
        given[name] = weights if index is None else by_row(weights, index, name)
    if isinstance(x, Tensor) or not (x is None or is_plain(x)):
        given["x"] = x
    if options.targets is not None:
        given["targets"] = options.targets
    if isinstance(window, Bandwidth) and not window.is_plain and window.factor.ndim:
        given["bandwidth"] = window.factor if window.is_placed else window.factor.detach().numpy()

    tensors = {key: as_tensor(value, key) for key, value in given.items()}
    values = tensors.get(name)
    if not are_logs and has_integers(weights):
        tensors[name] = tensors[name].float()  # weights are relative, so counts widen nothing
    points = converted(tensors["samples"], *common_format(given, tensors))

    rows = as_rows(points, "samples")
    if spherical := options.spherical is not False and _are_directions(rows, options, codings):
        rows = unit_rows(rows, "samples", must_be_finite=True)
    else:
        require_finite_rows(rows, "samples")
    listed: list[int] = []
    coded = listed
    if options.categorical is not None or codings is not None:
        if codings is None or is_read:
            listed = listed_features(options.categorical, columns, rows.shape[-1])
        coded = sorted({*listed, *categorical_features(codings)})
    bounds, periodic = options.bounds, options.periodic
    if bounds is not None or periodic is not False:
        bounds, periodic = domain_by_column(bounds, periodic, columns)
    if (domain := as_domain(bounds, periodic, rows.shape[-1], coded)) is not None:
        rows = domain.checked(rows)
    if values is not None:
        require_one_per_row(values, rows.shape[-2], name)
    if isinstance(window, Bandwidth):
        window = matched(window, columns, index, options.kernel)
        window = (with_one_length(window) if spherical else window).fitted_to(rows)
        window = uncorrelated(window, coded) if coded else window
    elif window is not None:
        window = uniform_bandwidth(window, rows)
    data = Data(rows, None, domain, points.ndim == 1, columns, None, index, codings, spherical)
    relative = None if values is None else GivenWeights(values, are_logs)
    if coded:
        require_exact_codes(data)
        data = catalogued(data, listed, None if is_shard else relative)
    return Inputs(data, relative, window)


def read_data(samples: ArrayLike, options: Options, x: ArrayLike | None = None) -> Data:
    rows, weights, _ = read_inputs(samples, options, x)
    return rows.weighted(weights)


def read_setup(samples: ArrayLike, options: Options, x: ArrayLike | None = None) -> Setup:
    kernel, settings = get_kernel(options.kernel), Settings(options.method, options.backend)
    return Setup(read_data(samples, options, x), kernel, settings)


def read_estimate(
    samples: ArrayLike,
    bandwidth: BandwidthLike,
    options: Options,
    x: ArrayLike | None = None,
    structure: str = "diagonal",
) -> Estimate:
    kernel, settings = get_kernel(options.kernel), Settings(options.method, options.backend)
    rows, weights, window = read_inputs(samples, options, x, given_bandwidth(bandwidth))
    data = rows.weighted(weights)
    return Estimate(
        data, window or apply_rule(data, kernel, str(bandwidth), structure), kernel, settings
    )
