"""Ways up an objective. Each leaves the best parameters in it, and says if it converged."""

import math
from collections import deque
from itertools import count

import numpy as np
import torch

from torchparzen._learning.objective import LOG_RANGE, Objective

MAX_STEPS = 500
MAX_SEARCHED = 8  # parameters that are still worth searching one by one

type Memory = deque[tuple[np.ndarray, np.ndarray]]  # recent steps, and the gradient that each lost


def _dot(left: np.ndarray, right: np.ndarray) -> float:
    return (left * right).sum()


def _stayed_in_range(objective: Objective) -> bool:
    return math.isfinite(objective.best_value) and bool(
        np.abs(objective.best).max() < LOG_RANGE - 1
    )


def _direction(gradient: np.ndarray, memory: Memory, free: np.ndarray) -> np.ndarray:
    """L-BFGS's two-loop recursion, over the parameters that no limit holds."""
    masked = [(step * free, change * free) for step, change in memory]
    pairs = [(step, change, curve) for step, change in masked if (curve := _dot(step, change)) > 0]
    direction, shares = gradient * free, []
    for step, change, curve in reversed(pairs):
        shares.append(_dot(step, direction) / curve)
        direction = direction - shares[-1] * change
    if pairs:
        direction = direction * pairs[-1][2] / _dot(pairs[-1][1], pairs[-1][1])
    for step, change, curve in pairs:
        direction = direction + (shares.pop() - _dot(change, direction) / curve) * step
    return direction


def ascend(objective: Objective, enough: float = 0.0) -> bool:
    """L-BFGS within the family's limits, on the gradient from autograd.

    It stops early once two steps running have together gained less than `enough`.
    SciPy's wakes BLAS threads that halve the kernels' speed, and stumbles on -inf.
    """
    data, (low, high) = objective.likelihood.setup.data, objective.family.limits()
    single = data.samples.dtype == torch.float32
    # The more rows, the flatter the optimum, and the less its last digits are worth.
    small_step = min(1e-8 * data.count, 3e-3) + 1e-4 * single
    small_gain = 1e-6 * (len(low) > MAX_SEARCHED)
    features_each = max(len(data.continuous), 1) / max(objective.family.lengths().sum(), 1)

    point, stride = objective.best, 2 / features_each
    memory: Memory = deque(maxlen=20)
    (value, gradient), last_gain = objective.value_and_gradient(point), math.inf
    if not math.isfinite(value):
        return False
    for _ in range(MAX_STEPS):
        free = ~((point <= low) & (gradient < 0) | (point >= high) & (gradient > 0))
        slope = np.abs(gradient * free).max() / features_each
        direction = _direction(gradient, memory, free) * (1 if memory else stride)
        length = np.abs(direction).max()
        if slope < 1e-10 or (length < small_step and slope < 1e-3 and memory):
            return _stayed_in_range(objective)

        # One e-fold at most: a longer step could leap from the sensible maximum to a spike.
        direction /= max(1, length)
        for _ in range(12):
            trial = np.clip(point + direction, low, high)
            found, new_gradient = objective.value_and_gradient(trial)
            if found > value and np.isfinite(new_gradient).all():
                break
            if np.abs(direction).max() < small_step:
                break
            direction /= 3
        if not found > value:
            if memory and slope > 1e-3:
                memory.clear()  # start afresh along the gradient
                continue
            # No step gains more than rounding: a maximum, or a kink where two terms meet.
            return _stayed_in_range(objective)
        if _dot(trial - point, gradient - new_gradient) > 0:
            memory.append((trial - point, gradient - new_gradient))
        else:  # the way curves upward, so forget the curvature and take longer steps
            memory.clear()
            stride *= 4
        gain = found - value
        if (gain < small_gain and slope < 1e-2) or gain + last_gain < enough:
            return _stayed_in_range(objective)
        point, value, gradient, last_gain = trial, found, new_gradient, gain
    return False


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

    moves, free = [lengths], objective.family.searched()
    if each_parameter and free.sum() > 1 and lengths.sum() <= MAX_SEARCHED:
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


def maximise(objective: Objective, enough: float = 0.0) -> bool:
    """Climb by the gradient, or search first if the kernel is compact."""
    kernel = objective.likelihood.setup.kernel
    if not kernel.compact:
        return ascend(objective, enough)
    converged = search(objective, each_parameter=kernel.flat)
    if converged and not kernel.flat:
        ascend(objective, enough)
    return converged
