"""Two ways up an objective. Each leaves the best parameters in it, and says if it converged."""

import math
from itertools import count

import numpy as np
import torch
from scipy import optimize

from torchparzen._learning.objective import LOG_RANGE, Objective

MAX_EVALUATIONS = 400
MAX_SEARCHED = 8  # parameters that are still worth searching one by one


def _stayed_in_range(objective: Objective) -> bool:
    return math.isfinite(objective.best_value) and bool(
        np.abs(objective.best).max() < LOG_RANGE - 1
    )


def ascend(objective: Objective) -> bool:
    """L-BFGS on the gradient from autograd."""
    data, family = objective.likelihood.estimate.data, objective.family
    single = data.samples.dtype == torch.float32
    # The more rows, the flatter the optimum, and the less its last digits are worth.
    small_step = min(1e-7 * data.count, 3e-3) + 1e-4 * single
    # Per feature and from the first value, the loss has no units and a curvature near one.
    unit = data.samples.shape[-1] / family.lengths().sum()
    low, high = family.limits()
    origin, previous, slope = math.nan, objective.best, math.inf

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal origin, slope
        value, gradient = objective.value_and_gradient(flat)
        origin = value if math.isnan(origin) else origin
        if not math.isfinite(value) or not np.isfinite(gradient).all():
            return 1.0, np.zeros_like(flat)  # worse than the start, so the line search backs off
        if value >= objective.best_value:
            slope = np.abs(np.clip(flat + gradient / unit, low, high) - flat).max()
        return (origin - value) / unit, -gradient / unit

    def stop_when_still(flat: np.ndarray) -> None:
        nonlocal previous
        if np.abs(flat - previous).max() < small_step and slope < small_step:
            raise StopIteration
        previous = flat.copy()

    least_gain = 1e-13 if len(low) <= MAX_SEARCHED else 1e-7
    options = {
        "maxfun": MAX_EVALUATIONS,
        "gtol": 1e-5 if single else 1e-8,
        "ftol": least_gain,
        "maxcor": 20,
        "maxls": 12,
    }
    # With an open upper end, L-BFGS-B's first step is at most one e-fold.
    bounds = optimize.Bounds(low, np.where(high < LOG_RANGE, high, np.inf))
    result = optimize.minimize(
        loss,
        objective.best,
        jac=True,
        method="L-BFGS-B",
        bounds=bounds,
        callback=stop_when_still,
        options=options,
    )
    return _stayed_in_range(objective) and bool(result.success or slope < 1e-2)


def search(objective: Objective, each_parameter: bool) -> bool:
    """Compare values alone: scan the overall size, then refine by ever smaller steps."""
    lengths, limits = objective.family.lengths(), objective.family.limits()
    start = objective.best

    def improves(origin: np.ndarray, move: np.ndarray) -> bool:
        best, trial = objective.best_value, np.clip(origin + move, *limits)
        if math.isfinite(best) and np.array_equal(trial, objective.best):
            return False
        return objective.value(trial) > best

    # A row with no neighbour inside the window makes every smaller bandwidth score -inf.
    for doublings in count():
        if improves(start, doublings * math.log(2) * lengths):
            break
        if doublings * math.log(2) > LOG_RANGE:
            return False
    start = objective.best
    for sign in (-1, 1):
        for eighth in range(1, 9):
            value = objective.value(np.clip(start + sign * eighth / 8 * lengths, *limits))
            if value < objective.best_value - 0.2:
                break

    moves = [lengths]
    if each_parameter and 1 < lengths.sum() <= MAX_SEARCHED:
        free = (
            np.tril(np.ones_like(objective.family.start.cpu())).ravel()
            if objective.family.structure == "full"
            else lengths
        )
        moves += list(np.diag(free)[free > 0])
    for step in (1 / 8, 1 / 16, 1 / 32, 1 / 128, 1 / 512):
        for _ in range(int(LOG_RANGE * 8)):
            if not [
                move
                for move in moves
                for sign in (1, -1)
                if improves(objective.best, sign * step * move)
            ]:
                break
    return _stayed_in_range(objective)
