"""Learning a bandwidth: time against other searches for the same one, and on many rows."""

from functools import partial

import numpy as np
import torch
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KernelDensity
from statsmodels.nonparametric.kernel_density import KDEMultivariate

import torchparzen as tp
from benchmarks import exact
from benchmarks.evaluation import scott
from benchmarks.timing import duration, ratio, row, seconds, table


def mixture(n):
    rng = np.random.default_rng(0)
    return rng.normal(size=(n, 2)) * [1, 0.6] + rng.integers(3, size=(n, 1)) * [3, 2]


def skewed(n):
    return np.exp(np.random.default_rng(0).normal(size=(n, 2)) @ [[1, 0.5], [0, 0.8]])


def grid_search(rows, **options):
    """Twenty lengths, on five folds."""
    grid = {"bandwidth": rows.std(0).mean() * np.geomspace(0.003, 1, 20)}
    search = GridSearchCV(
        KernelDensity(**options), grid, cv=5, n_jobs=torch.get_num_threads(), refit=False
    )
    return tp.Bandwidth(scale=float(search.fit(rows).best_params_["bandwidth"]))


def statsmodels(rows):
    return tp.Bandwidth(scale=np.abs(KDEMultivariate(rows, "c" * rows.shape[1], "cv_ml", rng=0).bw))


def by_autograd(rows, lengths):
    """L-BFGS on the leave-one-out likelihood, with the distances from a matrix product."""
    points, (n, d) = torch.from_numpy(rows), rows.shape
    logs = points.new_full((lengths,), np.log(rows.std(0).mean() * scott(n, d))).requires_grad_()
    optimiser = torch.optim.LBFGS([logs], tolerance_grad=1e-4, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        total = 0
        for part in torch.arange(n).split(max(1, 2**19 // n)):
            y = points / logs.exp()
            bias = -0.5 * y.square().sum(1)
            exponents = torch.addmm(bias, y[part], y.T).scatter_(1, part[:, None], -torch.inf)
            share = (d * logs.mean() - exponents.logsumexp(1) - bias[part]).sum() / n
            share.backward()
            total += share.item()
        return total

    optimiser.step(loss)
    return tp.Bandwidth(scale=logs.detach().exp().expand(d))


def ours(rows, structure):
    return tp.learn_bandwidth(rows, structure=structure, progress=False).bandwidth


def timed_fit(learn, rows):
    """The seconds and the bandwidth. A fit to fewer rows first compiles, or starts the workers."""
    found = []
    learn(rows[: len(rows) // 10])
    return seconds(lambda: found.append(learn(rows)), 0.5, warm=False), found[0]


def exact_loo(rows, bandwidth, count):
    sizes = (
        {"scale_tril": bandwidth.scale_tril} if bandwidth.is_matrix else {"scale": bandwidth.scale}
    )
    if bandwidth.per_sample is not None:
        sizes["per_sample"] = bandwidth.per_sample
    return exact.loo_log_density(rows, count, **sizes)


def searches(n):
    """The peers for each structure. statsmodels would take minutes on many rows."""
    scalar = {
        "GridSearchCV": grid_search,
        "GridSearchCV with rtol": partial(grid_search, rtol=1e-4, breadth_first=False),
        "autograd": partial(by_autograd, lengths=1),
    }
    diagonal = {"autograd": partial(by_autograd, lengths=2)}
    if n <= 1000:
        diagonal["statsmodels cv_ml"] = statsmodels
    return {"auto": {}, "scalar": scalar, "diagonal": diagonal}


def against_searches():
    """Every bandwidth is scored by the oracle, on all the rows."""
    columns = ("Over ours of that structure", "Over our default", "Leave-one-out log-likelihood")
    title = "Learning a bandwidth: a mixture in two features, float64"
    table(title, "Rows", "Structure", "Method", "Time", *columns)
    for n in (1000, 5000):
        rows, own_times = mixture(n), {}
        for structure, others in searches(n).items():
            learn_ours = partial(ours, structure=structure)
            learn_ours(rows)
            for name, learn in ({"torchparzen": learn_ours} | others).items():
                time, bandwidth = timed_fit(learn, rows)
                own_times.setdefault(structure, time)
                ratios = (ratio(time / own_times[x]) for x in (structure, "auto"))
                score = exact_loo(rows, bandwidth, n).mean()
                row(f"{n:,}", structure, name, duration(time), *ratios, f"{score:.5f}")


def many_rows():
    columns = ("Time", "Leave-one-out log-likelihood", "Its error on some rows")
    table("Learning a bandwidth on many rows: two features, float64", "Rows", "Structure", *columns)
    for structure, draw, n in [
        ("auto", skewed, 30_000),
        ("auto", skewed, 300_000),
        ("diagonal", mixture, 10**6),
    ]:
        rows = draw(n)
        time, bandwidth = timed_fit(partial(ours, structure=structure), rows)
        scores = tp.loo_log_density(rows, bandwidth)
        error = exact.error(scores, exact_loo(rows, bandwidth, exact.CHECKED))
        cells = duration(time), f"{scores.mean():.5f}", f"{error:.0e}"
        row(f"{n:,}, {draw.__name__}", structure, *cells)


def main():
    against_searches()
    many_rows()
