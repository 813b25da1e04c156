"""Modes beside other mean shifts, and the cost of levels, grids and tilted boxes."""

from functools import partial

import numpy as np
import torch
from sklearn.cluster import MeanShift

import torchparzen as tp
from benchmarks import exact
from benchmarks.comparing import Peer, compare, comparison
from benchmarks.timing import duration, row, seconds, table

ROWS = 20_000
CENTRES = [[0, 0], [6, 0], [0, 7], [8, 8]]


def clusters(d):
    random = np.random.default_rng(0)
    centres = np.zeros((4, d))
    centres[:, :2] = CENTRES
    return centres[random.integers(4, size=ROWS)] + random.normal(size=(ROWS, d))


def climb(seeds, rows, h, kernel, tolerance):
    """Mean shift. A flat window climbs the Epanechnikov estimate."""
    points, y = seeds / h, rows / h
    moving, bias = torch.arange(len(points)), -0.5 * y.square().sum(1)
    while len(moving):
        q = points[moving]
        exponents = torch.addmm(bias, q, y.T)
        if kernel == "gaussian":
            means = exponents.softmax(1) @ y
        else:
            inside = exponents.gt_(0.5 * q.square().sum(1, keepdim=True) - 0.5)
            means = inside @ y / inside.sum(1, keepdim=True)
        points[moving] = means
        moving = moving[(means - q).norm(dim=1) > tolerance]
    return points * h


def binned_mean_shift(rows, h, kernel):
    """From one seed in each occupied cell, with MeanShift's cells and tolerance."""
    rows, cell = torch.from_numpy(rows), 2 * h if kernel == "gaussian" else h
    return climb((rows / cell).round().unique(dim=0) * cell, rows, h, kernel, 1e-3)


def by_sklearn(rows, h, jobs):
    return MeanShift(bandwidth=h, bin_seeding=True, n_jobs=jobs).fit(rows).cluster_centers_


def heights(modes, rows, h, kernel):
    """The oracle's log density at the highest of the modes about each centre."""
    modes = exact.double(modes)
    logs = exact.at_queries(partial(exact.formula, h=h, kernel=kernel), modes, rows, len(modes))
    is_near = torch.cdist(exact.double(CENTRES), modes) < 3
    return logs.where(is_near, -torch.inf).amax(1)


def compare_modes(rows, h, kernel):
    def ours(rows):
        return tp.Parzen(rows, h, kernel=kernel).modes()

    others = {"binned mean shift in torch": partial(binned_mean_shift, h=h, kernel=kernel)}
    if kernel == "epanechnikov":
        for jobs in {1, torch.get_num_threads()}:
            name = f"MeanShift(bin_seeding=True, n_jobs={jobs})"
            others[name] = partial(by_sklearn, h=h, jobs=jobs)
        # By default every row is a seed.
        others["MeanShift"] = Peer(
            lambda x: MeanShift(bandwidth=h, seeds=x).fit(rows).cluster_centers_, 100
        )
    read = partial(heights, rows=rows, h=h, kernel=kernel)
    expected = read(climb(exact.double(CENTRES), exact.double(rows), h, kernel, 1e-9))
    compare(f"{kernel}, bandwidth {h}: {len(ours(rows))} modes", rows, expected, ours, others, read)


def modes():
    comparison(f"Modes of {ROWS:,} × 2; the error is in the log density at the four main peaks")
    rows = clusters(2)
    for kernel, lengths in {"gaussian": (0.5, 1.0), "epanechnikov": (1.0, 2.0)}.items():
        for h in lengths:
            compare_modes(rows, h, kernel)


def costs():
    table(f"Regions of {ROWS:,} rows, with a full matrix", "Call", "Features", "Time")
    for d in (2, 3, 5):
        parzen = tp.Parzen(rows := clusters(d), tp.select_bandwidth(rows, structure="full"))
        calls = {"box_prob, one box": lambda x=parzen: x.box_prob(0, 4)}
        if d == 2:
            calls |= {"log_level": lambda x=parzen: x.log_level(0.9), "grid": parzen.grid}
        for name, call in calls.items():
            row(name, d, duration(seconds(call, 0.3)))


def main():
    modes()
    costs()
