"""The bandwidth of a plot that was given none: learned, quickly and without a word."""

import math
import warnings
from dataclasses import replace

import numpy as np
from torch import Tensor

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._engine import kth_nearest
from torchparzen._estimate.categories import continuous_part
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._estimate.selection import NOISE, apply_rule
from torchparzen._learning.fit import learn

FEWEST_ROWS = 8  # below this there is nothing to learn from
MOST_ROWS = 8192  # that a plot learns from


def varies(data: Data) -> bool:
    """Whether any column does, by more than float noise."""
    offsets, size = data.samples - data.samples[:1], data.samples.abs().amax(0)
    return bool(((offsets / size).std(0, correction=0) > 2 * NOISE[size.dtype]).any())


def learn_quietly(
    setup: Setup, structure: str, held_out: Tensor | None = None, groups: object = None
) -> Bandwidth | None:
    """None if there are too few rows, or the likelihood has no maximum."""
    shares = setup.data.shares()
    if (setup.data.count if shares is None else 1 / shares.square().sum()) < FEWEST_ROWS:
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "learn_bandwidth did not converge")
        fit = learn(setup, held_out, groups, structure, adaptive=None, robust=True, progress=False)
    return fit.bandwidth if fit.converged else None


def _thinned(data: Data) -> Data:
    """Rows drawn by priority sampling, which keeps heavy rows and unbiased weights."""
    luck = data.samples.new_tensor(np.random.default_rng(0).exponential(size=data.count))
    priorities = luck if data.log_weights is None else luck + data.log_weights
    top, rows = priorities.topk(MOST_ROWS + 1)
    rows = rows[:-1].sort().values
    logs = None if data.log_weights is None else data.log_weights[rows].maximum(top[-1])
    return data.with_rows(data.samples[rows], logs)


def _for_all_rows(learned: Estimate, data: Data) -> Bandwidth:
    """Each row takes the factor of the nearest row that was learned from."""
    some, bandwidth = learned.data, learned.bandwidth
    if bandwidth.per_sample is None:
        return bandwidth
    # Smoothed first: with far more rows, the factors' noise would show as ripples.
    wide = Bandwidth.unchecked(2 * bandwidth.factor, bandwidth.is_matrix, bandwidth.per_sample)
    logs = replace(learned, bandwidth=wide).local_mean(
        bandwidth.per_sample.log()[:, None], some.samples
    )
    present = slice(None) if some.log_weights is None else some.log_weights > -math.inf
    numbers = some.continuous  # which alone the factors stretch
    rows, known = data.samples[:, numbers], some.samples[present][:, numbers]
    centre, inverse = known.median(0).values, continuous_part(some, bandwidth).scale_tril.inverse()
    rows, known = ((x - centre) @ inverse.T for x in (rows, known))
    size = known.abs().max()
    nearest = kth_nearest((rows / size).clamp(-1e3, 1e3), known / size, 1)
    return Bandwidth.unchecked(
        bandwidth.factor, bandwidth.is_matrix, logs[present][nearest, 0].exp()
    )


def learned_estimate(setup: Setup) -> Estimate:
    data = setup.data
    scott = apply_rule(data, setup.kernel, "scott")
    part = setup if data.count <= MOST_ROWS else replace(setup, data=_thinned(data))
    # A sample of a column that is nearly constant may hold none of its other values.
    found = learn_quietly(part, "auto") if varies(part.data) else None
    if found is None:
        return setup.estimate(scott)
    return setup.estimate(found if part is setup else _for_all_rows(part.estimate(found), data))
