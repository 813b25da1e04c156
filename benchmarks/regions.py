"""Modes beside scikit-learn's MeanShift, and the cost of levels, grids and tilted boxes."""

import numpy as np
from sklearn.cluster import MeanShift

import torchparzen as tp
from benchmarks.timing import compare, comparison, duration, row, seconds, table

ROWS = 20_000
SOME_SEEDS = 100  # of the default's one for each row, which would take minutes


def clusters(d):
    random = np.random.default_rng(0)
    centres = np.zeros((4, d))
    centres[:, :2] = [[0, 0], [6, 0], [0, 7], [8, 8]]
    return centres[random.integers(4, size=ROWS)] + random.normal(size=(ROWS, d))


def modes():
    comparison(f"Modes of {ROWS:,} × 2")
    rows = clusters(2)
    # MeanShift's flat window of radius r has the deviation r / 2. It climbs the Epanechnikov
    # estimate of bandwidth r.
    for radius in (1.0, 2.0):
        some = MeanShift(bandwidth=radius, seeds=rows[:SOME_SEEDS])
        binned = MeanShift(bandwidth=radius, bin_seeding=True)
        once, twice = (
            seconds(lambda k=k, x=some: x.set_params(seeds=rows[:k]).fit(rows), 0, False)
            for k in (1, SOME_SEEDS + 1)
        )
        peers = {
            f"MeanShift, scaled up from {SOME_SEEDS} seeds": (twice - once) * ROWS / SOME_SEEDS,
            "MeanShift(bin_seeding=True)": seconds(lambda x=binned: x.fit(rows), 0, False),
        }
        for kernel, length in [("gaussian", radius / 2), ("epanechnikov", radius)]:
            parzen = tp.Parzen(rows, length, kernel=kernel)
            ours, count = seconds(parzen.modes, 0.5), len(parzen.modes())
            for name, theirs in peers.items():
                compare(f"{kernel}, bandwidth {length}: {count} modes", ours, {name: theirs})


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
