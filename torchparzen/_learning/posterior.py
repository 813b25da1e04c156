"""How well a bandwidth tells classes apart: the log posterior of rows that it has not seen."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchparzen._bandwidth.value import Bandwidth
from torchparzen._estimate.data import Data
from torchparzen._estimate.estimate import Setup
from torchparzen._estimate.groups import group_weights
from torchparzen._learning.labels import rows_by_class
from torchparzen._learning.likelihood import Likelihood, Scored
from torchparzen._learning.thinning import affordable_rows, priority_sample
from torchparzen._process import interruptibly
from torchparzen._tensors import widest_float


class Labelled(NamedTuple):
    """Rows of positive weight."""

    points: Tensor  # (n, d)
    log_weights: Tensor  # (n,), relative, in the widest dtype
    classes: Tensor  # (n,), counted from zero
    groups: Tensor  # (n,); a row is scored from the samples of other groups

    @classmethod
    def of(cls, data: Data, classes: Tensor, groups: Tensor | None) -> Labelled:
        points, logs = data.samples, data.log_weights
        logs = points.new_zeros(len(points)) if logs is None else logs
        if groups is None:
            groups = torch.arange(len(points), device=points.device)
        rows = cls(points, logs.to(widest_float(points.device)), classes, groups)
        return rows.take(logs > -math.inf)

    def take(self, rows: Tensor) -> Labelled:
        return Labelled._make(field[rows] for field in self)

    def sizes(self, count: int = 0) -> Tensor:
        return self.classes.bincount(minlength=count)

    def class_shares(self, count: int = 0) -> Tensor:
        totals = self.log_weights.new_zeros(len(self.sizes(count)))
        return totals.index_add(0, self.classes, self.log_weights.softmax(0))

    def effective_size(self) -> float:
        return 1 / float(self.log_weights.softmax(0).square().sum())

    def as_data(self, like: Data) -> Data:
        equal = bool((self.log_weights == self.log_weights[0]).all())
        return like.with_rows(self.points, None if equal else self.log_weights)

    def thinned(self, most: int) -> Labelled:
        """At most so many rows, of which every class has about as many.

        This is priority sampling: the new weights keep every weighted sum unbiased.
        """
        if len(self.points) <= most:
            return self
        shares = self.class_shares().clamp_min(torch.finfo(self.log_weights.dtype).tiny)
        importance = self.log_weights - shares.log()[self.classes]
        rows, log_chance = priority_sample(importance, most)
        return self._replace(log_weights=self.log_weights - log_chance).take(rows)


class _Block(NamedTuple):
    """Classes of about one size, padded to a batch so that one call sums them all."""

    samples: Data  # (classes, n, d)
    groups: Tensor  # (classes, n)
    log_shares: Tensor  # (classes, 1)
    scored: Tensor  # (classes, m), indices of scored rows, padded with -1


def _blocks(samples: Labelled, scored: Labelled, like: Data) -> list[_Block]:
    sizes, shares = samples.sizes().tolist(), samples.class_shares()
    members, queries = (rows_by_class(x.classes, len(sizes)) for x in (samples, scored))
    alike: dict[int, list[int]] = {}
    for place in scored.classes.unique().tolist():
        alike.setdefault(round(2 * math.log(sizes[place])), []).append(place)
    blocks = []
    for places in alike.values():
        rows, own = (
            pad_sequence([indices[place] for place in places], True, -1)
            for indices in (members, queries)
        )
        logs = samples.log_weights[rows].masked_fill(rows < 0, -math.inf)
        data = like.with_rows(samples.points[rows], logs)
        blocks.append(_Block(data, samples.groups[rows], shares[places, None].log(), own))
    return blocks


def _has_classmate(scored: Labelled, samples: Labelled) -> Tensor:
    """Whether some sample of a row's class lies outside the row's group."""
    labels = torch.cat([scored.groups, samples.groups])
    both = interruptibly(torch.unique, labels, return_inverse=True)[1]
    count = int(max(scored.classes.max(), samples.classes.max())) + 1
    cells = both * count + torch.cat([scored.classes, samples.classes])
    wanted, present = cells.split([len(scored.groups), len(samples.groups)])
    inside = group_weights(wanted, torch.ones_like(present), present)
    return inside < samples.sizes(count)[scored.classes]


@dataclass(frozen=True)
class Posterior(Likelihood):
    """The likelihood of the labels: a row's score is the log posterior of its own class.

    The sum over a row's own class is taken apart from the sum over all classes, so it cannot
    underflow, and the cost does not grow with the number of classes.
    """

    samples: Labelled
    queries: Labelled  # the scored rows
    blocks: list[_Block]

    @classmethod
    def among(
        cls,
        template: Setup,
        samples: Labelled,
        held_out: Labelled | None,
        on_evaluation: Callable[[], object],
    ) -> Posterior | None:
        """None if there is nothing to tell apart, or no row can be scored from its own class."""
        scored = samples if held_out is None else held_out
        scored = scored.take(_has_classmate(scored, samples))
        if not len(scored.points) or (samples.sizes() > 0).sum() < 2:
            return None
        scored = scored.thinned(affordable_rows(samples.points))
        setup = replace(template, data=samples.as_data(template.data))
        means = Scored(scored.points, scored.log_weights.softmax(0), None)
        blocks = _blocks(samples, scored, template.data)
        return cls(setup, means, samples.groups, on_evaluation, samples, scored, blocks)

    def scores(self, bandwidth: Bandwidth) -> Tensor:
        """The rows' scores with one bandwidth for all classes."""
        points, groups = self.queries.points, self.queries.groups
        everyone = self.setup.estimate(bandwidth.to(points.dtype))
        total = everyone.outside(points, (groups, self.samples.groups))
        own = torch.zeros_like(total)
        for block in self.blocks:
            estimate, rows = replace(everyone, data=block.samples), block.scored
            joint = estimate.outside(points[rows], (groups[rows], block.groups)) + block.log_shares
            own = own.index_put((rows[rows >= 0],), joint[rows >= 0].to(own))
        return self._score(own, total)

    def of_classes(self, bandwidths: list[Bandwidth], optimism: list[float]) -> Tensor:
        """The rows' scores with a bandwidth for each class.

        Each was fitted to its own class, so its log density there is too high by its `optimism`.
        """
        scored, shares = self.queries, self.samples.class_shares(len(bandwidths))
        own = total = torch.full_like(scored.log_weights, -math.inf)
        for place, rows in enumerate(rows_by_class(self.samples.classes, len(bandwidths))):
            if not len(rows):
                continue
            members, is_own = self.samples.take(rows), scored.classes == place
            setup = replace(self.setup, data=members.as_data(self.setup.data))
            estimate = setup.estimate(bandwidths[place])
            joint = estimate.outside(scored.points, (scored.groups, members.groups))
            joint = joint + shares[place].log() - optimism[place] * is_own.to(joint)
            own, total = joint.where(is_own, own), total.logaddexp(joint)
        return self._score(own, total)

    def _score(self, own: Tensor, total: Tensor) -> Tensor:
        shares, reached = self.samples.class_shares(), total > -math.inf
        log_posterior = (own - total.where(reached, 0)).to(shares)
        # Where no window reaches, a classifier answers with the priors.
        posterior = log_posterior.exp().where(reached, shares[self.queries.classes])
        # Any one label may be wrong. Without this floor a single such row, deep in another
        # class, would widen the bandwidth for all.
        doubt = 1 / (len(posterior) + 1)
        return ((1 - doubt) * posterior + doubt / (shares > 0).sum(dtype=shares.dtype)).log()
