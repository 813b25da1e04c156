"""Modules and estimators in worker processes, which get them by pickle."""

from functools import partial

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed
from numpy.testing import assert_allclose
from torch.testing import assert_close
from torch.utils.data import DataLoader

import torchparzen as tp
from torchparzen import sklearn as estimators

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame({"size": RANDOM.normal(size=40), "kind": RANDOM.choice(list("abc"), 40)})
LABELS = np.arange(40) % 2


def scores_of(modules, _):
    with torch.no_grad():
        return [module(FRAME) for module in modules]


def test_trained_modules_work_in_a_data_loader():
    modules = [
        tp.nn.ParzenDensity(FRAME, learn_samples=True, learn_weights=True),
        tp.nn.ParzenDensity(FRAME, "learn"),
        tp.nn.ParzenClassifier(FRAME, LABELS),
    ]
    for module in modules:
        module(FRAME).sum().backward()
        torch.optim.SGD(module.parameters(), lr=1e-3).step()
    collate = partial(scores_of, modules)
    (found,) = DataLoader(
        [0], collate_fn=collate, num_workers=1, multiprocessing_context="forkserver"
    )
    assert_close(found, collate(None))


def answer(estimator, rows):
    return getattr(estimator, "predict", getattr(estimator, "score_samples", None))(rows)


def test_estimators_work_in_joblib_on_arrays_that_are_read_only():
    numbers = np.random.default_rng(1).normal(size=(40, 2))
    jobs = [(estimators.KNeighborsDensity().fit(numbers), numbers)]
    for name in ("KernelDensity", "ParzenClassifier", "ParzenOutlierDetector", "ParzenRegressor"):
        kind = getattr(estimators, name)
        jobs += [(kind().fit(FRAME, LABELS), FRAME), (kind().partial_fit(numbers, LABELS), numbers)]
    # With no least size, joblib maps every array from a file.
    found = Parallel(n_jobs=2, max_nbytes=0)(delayed(answer)(*job) for job in jobs)
    for result, job in zip(found, jobs, strict=True):
        assert_allclose(result, answer(*job))
