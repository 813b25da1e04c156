"""The bandwidths of a classifier: one that all classes share, or one for each."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from torchparzen._bandwidth.rules import require_structure
from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.rounding import spread_over_cells
from torchparzen._estimate.selection import apply_rule
from torchparzen._inputs import ArrayLike
from torchparzen._learning.copies import FEW_LEVELS
from torchparzen._learning.each_class import bandwidth_of_each
from torchparzen._learning.labels import read_held_out_labels, read_labels, rows_by_class
from torchparzen._learning.origin import near_the_origin
from torchparzen._learning.posterior import Labelled, Posterior
from torchparzen._learning.request import Outcome, Request
from torchparzen._learning.screening import screen, varying_numbers
from torchparzen._learning.series import BLOCKS, series_blocks
from torchparzen._learning.supervised import (
    dependence,
    fit_shared,
    gains_clearly,
    rescaled,
    residual_shape,
)
from torchparzen._learning.thinning import MOST_SAMPLES
from torchparzen._process import interruptibly

LEAST_CLASS_ROWS = 20  # in the typical row's class, for a bandwidth for each class to be tried
MOST_CLASS_ROWS = 2000  # of one class, from which its own bandwidth is learned
HOPELESS = 2.0  # times the shared loss: if Scott's rule loses more, learning will not catch up


class Classes(NamedTuple):
    """One problem, with no batch."""

    setup: Setup
    places: Tensor  # each sample's class, counted from zero
    groups: Tensor | None = None
    log_priors: Tensor | None = None  # by default, each class's share of the weight

    def rows(self) -> Labelled:
        """The rows, weighted so that each class's share is its prior."""
        rows = Labelled.of(self.setup.data, self.places, self.groups)
        if self.log_priors is None:
            return rows
        shares = rows.class_shares().clamp_min(torch.finfo(rows.log_weights.dtype).tiny)
        logs = rows.log_weights + (self.log_priors - shares.log())[rows.classes]
        return rows._replace(log_weights=logs).take(logs > -math.inf)


def _less_class_means(points: Tensor, rows: Labelled) -> Tensor:
    """Each of the rows' `points` less the mean of its class, in the widest dtype."""
    weights = rows.log_weights.softmax(0)
    totals = rows.class_shares().clamp_min(torch.finfo(weights.dtype).tiny)[:, None]
    points = points.to(weights) - points[0]
    sums = points.new_zeros(len(totals), points.shape[1])
    means = sums.index_add(0, rows.classes, points * weights[:, None]) / totals
    return points - means[rows.classes]


def _with_groups_found(rows: Labelled, template: Setup, notes: list[str]) -> Labelled:
    """Group copies, or rows in series, which would otherwise give each other's class away."""
    plain = replace(rows.as_data(template.data), spherical=False)
    kept, varying, columns = screen(replace(template, data=plain), None, None, True, [])
    assert columns is not None
    if not varying:
        return rows
    data = kept.bare(varying)
    if len(kept.places) < len(rows.points) or kept.labels is not None:
        if all(len(interruptibly(torch.unique, values)) <= FEW_LEVELS for values in data.samples.T):
            return rows  # unseen rows will fall in the same cells
        notes.append("copies: equal rows were left out together")
        numbers = rows.points[:, template.data.continuous]
        return rows._replace(
            groups=interruptibly(torch.unique, numbers, dim=0, return_inverse=True)[1]
        )

    points = spread_over_cells(data.samples, [column.step for column in columns], data.shards)
    # Less the class means, or classes that follow one another would look like sorted rows.
    points = _less_class_means(points, rows)
    points = points / points.new_tensor([column.spread for column in columns])
    if series_blocks(data.samples, points, data.shards) is None:
        return rows
    notes.append(f"series: rows resemble those beside them, so each class was cut in {BLOCKS}")
    # Blocks of all rows could hold a whole class, if the classes follow one another.
    blocks = torch.empty_like(rows.classes)
    for indices in rows_by_class(rows.classes, 0):
        places = torch.arange(len(indices), device=blocks.device)
        blocks[indices] = places * BLOCKS // max(len(indices), 1)
    return rows._replace(groups=blocks)


def _posterior(
    task: Classes, held_out: Labelled | None, request: Request, notes: list[str]
) -> Posterior | None:
    everyone = task.rows()
    rows = everyone.thinned(MOST_SAMPLES)
    if len(rows.points) < len(everyone.points):
        notes.append(f"many rows: {len(rows.points)} were drawn, and the result scaled to all")
    if request.robust and task.groups is None and held_out is None:
        rows = _with_groups_found(rows, task.setup, notes)
    return Posterior.among(task.setup, rows, held_out, request.on_evaluation)


def _fit_shared(posterior: Posterior, structure: str) -> Outcome:
    structure = "scalar" if posterior.setup.data.spherical else structure
    data = posterior.setup.data.select(posterior.setup.data.continuous)
    offsets = _less_class_means(data.unwrapped(), posterior.samples)
    residuals = replace(data, samples=offsets, domain=None)
    matrix_of = partial(residual_shape, residuals)
    return fit_shared(posterior, structure, matrix_of, posterior.queries.groups)


def _rescaled(bandwidth: Bandwidth, fitted: Labelled, wanted: Labelled, data: Data) -> Bandwidth:
    """The bandwidth for another number of rows, changed at the rate of Scott's rule."""
    return rescaled(bandwidth, len(fitted.points) / max(len(wanted.points), 1), data)


def learn_shared(
    labels: ArrayLike | None,
    held_out_labels: ArrayLike | None,
    setup: Setup,
    held_out: Tensor | None,
    groups: Tensor | None,
    request: Request,
) -> Outcome:
    """What `learn_bandwidth` does with labels, for one problem."""
    if labels is None or (held_out is None) != (held_out_labels is None):
        raise ValueError("Give labels alone, or with both held_out and held_out_labels.")
    if request.adaptive:
        raise ValueError("adaptive=True does not go with labels, which give no per-sample factors.")
    classes, places = read_labels(labels, setup.data.samples)
    task, scored = Classes(setup, places, groups), None
    notes: list[str] = []
    if held_out is not None:
        places = read_held_out_labels(held_out_labels, held_out, classes)
        apart = torch.full_like(places, len(task.places))  # a group that no sample is in
        scored = Labelled.of(Data(held_out), places, apart)
    if (posterior := _posterior(task, scored, request, notes)) is None:
        raise ValueError(
            "labels leave nothing to learn from: there must be two classes of positive weight, "
            "and a class with rows in two groups, or with two rows if there are no groups."
        )
    found = _fit_shared(posterior, request.structure)
    bandwidth = _rescaled(found.bandwidth, posterior.samples, task.rows(), setup.data)
    return found._replace(bandwidth=bandwidth, notes=notes)


def _members(rows: Labelled, count: int) -> list[Labelled]:
    return [rows.take(indices) for indices in rows_by_class(rows.classes, count)]


def _optimism(bandwidth: Bandwidth, members: Labelled, data: Data) -> float:
    """Akaike's estimate of what a fit adds to the mean log density of its own rows."""
    if data.spherical:
        return 1 / members.effective_size()
    shears = math.comb(len(data.continuous), 2) * bandwidth.is_matrix
    return (len(bandwidth.factor) + shears) / members.effective_size()


def _better_own(
    task: Classes, posterior: Posterior, shared: Outcome, request: Request
) -> list[Bandwidth] | None:
    """A bandwidth for each class, if that gives a clearly higher posterior than the shared one."""
    count, data = int(task.places.max()) + 1, task.setup.data
    sizes = task.places.bincount()
    if sizes[task.places].median() < LEAST_CLASS_ROWS:
        return None
    if data.continuous and not varying_numbers(data):  # no rule has a length for them
        return None
    if data.count > MOST_SAMPLES or sizes.max() > MOST_CLASS_ROWS:
        request = replace(request, adaptive=False)  # rows that are not drawn would get no factors
    everyone = _members(Labelled.of(data, task.places, task.groups), count)
    fitted = [members.thinned(MOST_CLASS_ROWS) for members in everyone]
    drawn = _members(posterior.samples, count)

    groups, to_beat = posterior.queries.groups, posterior.scores(shared.bandwidth)
    alike = dependence(to_beat, posterior.scored.shares, groups)
    best, winner = shared.history[-1], None
    # Scott's rule is a rival too: in many dimensions, lengths that are learned are noisier.
    for name in ("scott", "learn"):
        found = bandwidth_of_each(posterior.setup, fitted, task.groups is not None, name, request)
        optimism = [alike * x for x in map(_optimism, found, fitted, repeat(data))]
        scores = posterior.of_classes(
            list(map(_rescaled, found, fitted, drawn, repeat(data))), optimism
        )
        score = float(posterior.mean(scores))
        if score > best and gains_clearly(scores - to_beat, posterior.scored.shares, groups):
            best, winner = score, list(map(_rescaled, found, fitted, everyone, repeat(data)))
        elif score < HOPELESS * best - 0.05:
            break
    return winner


def class_bandwidths(
    task: Classes,
    name: str,
    structure: str,
    shared: bool | None,
    on_evaluation: Callable[[], object],
    adaptive: bool | None = None,
) -> list[Bandwidth]:
    """Each class's bandwidth. The `name` is "learn" or a rule's. Every sample has weight."""
    require_structure(structure, also=("auto",))
    setup = replace(task.setup, data=near_the_origin(task.setup.data)[0])
    count, task = int(task.places.max()) + 1, task._replace(setup=setup)
    request = Request(structure, adaptive, True, on_evaluation)
    shared = False if adaptive else shared  # a shared bandwidth has no factors
    learns = name == "learn"
    posterior = _posterior(task, None, request, []) if learns and shared is not False else None
    if posterior is not None:
        found = _fit_shared(posterior, structure)
        own = None if shared else _better_own(task, posterior, found, request)
        return (
            own or [_rescaled(found.bandwidth, posterior.samples, task.rows(), setup.data)] * count
        )
    if shared:
        named = "diagonal" if structure == "auto" else structure
        return [apply_rule(setup.data, setup.kernel, "scott" if learns else name, named)] * count
    members = _members(Labelled.of(setup.data, task.places, task.groups), count)
    return bandwidth_of_each(setup, members, task.groups is not None, name, request)
