"""The solve-the-equation bandwidth of Sheather and Jones (1991), with R's constants."""

import math

import numpy as np
from numpy.polynomial.hermite_e import HermiteE
from scipy import optimize, signal

BINS_PER_BANDWIDTH = 500
MAX_BINS = 2**22


def _interquartile_range(points: np.ndarray, weights: np.ndarray) -> float:
    middles = weights.cumsum() - weights / 2
    low, high = np.interp([0.25, 0.75], (middles - middles[0]) / (middles[-1] - middles[0]), points)
    return high - low


def _pair_histogram(
    points: np.ndarray, weights: np.ndarray, step: float, reach: float
) -> tuple[np.ndarray, np.ndarray]:
    """Distances up to `reach`, and the weight of the ordered pairs at each."""
    # Closing gaps that no pair reaches across keeps an outlier from coarsening the bins.
    points = np.diff(points, prepend=points[0]).clip(max=1.1 * reach).cumsum()
    step = max(step, points[-1] / MAX_BINS)
    share, index = np.modf(points / step)
    index, size = index.astype(int), int(index[-1]) + 2
    counts = np.bincount(index, weights * (1 - share), size) + np.bincount(
        index + 1, weights * share, size
    )
    pairs = signal.correlate(counts, counts, method="fft")[size - 1 :][: int(reach / step) + 1]
    pairs[1:] *= 2
    return np.arange(len(pairs)) * step, pairs


def solve(points: np.ndarray, weights: np.ndarray) -> float:
    """The Gaussian bandwidth for points of unit standard deviation."""
    order = np.argsort(points)
    order = order[weights[order] > 0]
    points, weights = points[order], weights[order] / weights.sum()
    n = 1 / np.square(weights).sum()
    scale = min(1.0, _interquartile_range(points, weights) / 1.349) or 1.0
    oversmoothed = 1.144 * scale * n**-0.2
    distances, pairs = _pair_histogram(
        points, weights, oversmoothed / BINS_PER_BANDWIDTH, 16 * scale
    )

    def functional(order: int, h: float) -> float:
        """The estimate of ∫ f⁽ᵒʳᵈᵉʳ⁾ f."""
        u = distances[distances < 12 * h] / h
        total = pairs[: len(u)] @ (HermiteE.basis(order)(u) * np.exp(-u * u / 2))
        return total * n / (n - 1) / (h ** (order + 1) * math.sqrt(2 * math.pi))

    fourth, sixth = (
        functional(4, 1.24 * scale * n ** (-1 / 7)),
        functional(6, 1.23 * scale * n ** (-1 / 9)),
    )
    pilot = 1.357 * (fourth / -sixth) ** (1 / 7)

    def excess(h: float) -> float:
        return (2 * math.sqrt(math.pi) * n * functional(4, pilot * h ** (5 / 7))) ** -0.2 - h

    low, high = 0.1 * oversmoothed, oversmoothed
    while excess(high) > 0:
        high *= 1.2
    while excess(low) < 0:
        low /= 1.2
    return optimize.brentq(excess, low, high, xtol=1e-9 * low)
