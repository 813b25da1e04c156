"""The Bayes classifier with a Parzen density for each class."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchparzen._bandwidth.value import BandwidthLike, given_bandwidth
from torchparzen._codings import Coding
from torchparzen._compat import readable
from torchparzen._encoding import encoded
from torchparzen._engine import Settings
from torchparzen._estimate.bayes import log_class_weights, normalised, read_log_priors
from torchparzen._estimate.data import Data
from torchparzen._estimate.directions import require_one_length
from torchparzen._estimate.estimate import Estimate, Setup
from torchparzen._estimate.groups import row_labels
from torchparzen._estimate.partition import Partition
from torchparzen._estimate.reading import Options, read_inputs
from torchparzen._inputs import ArrayLike, as_tensor, is_plain
from torchparzen._kernels import get_kernel
from torchparzen._learning.classes import Classes, class_bandwidths
from torchparzen._learning.fit import learning
from torchparzen._learning.labels import in_class_order, read_labels, rows_by_class
from torchparzen._matching import by_row
from torchparzen._tensors import converted
from torchparzen.nn._module import RecordedModule
from torchparzen.nn._parts import kept_logs, true_logs
from torchparzen.nn._record import ClassifierRecord, listed
from torchparzen.nn._state import Entries, Update, checked_priors, classifier_update
from torchparzen.nn.density import ParzenDensity, structure_of

MOST_REPEATED_TEXT = 2**14  # characters of one feature's labels, in all the densities together


def _log_priors(priors: ArrayLike | None, partition: Partition, data: Data) -> Tensor:
    if priors is None:
        return log_class_weights(data, partition).detach().log_softmax(0)
    logs = read_log_priors(priors, partition.classes, data.samples).detach()
    if logs.ndim > 1:
        raise ValueError(f"priors has shape {tuple(logs.shape)}, but a classifier takes no batch.")
    return logs


class ParzenClassifier(RecordedModule[ClassifierRecord]):
    """A Bayes classifier as a layer, with a Parzen-window density for each class.

    Its forward pass gives the log probability of each class.

    Parameters
    ----------
    samples : array of shape (n, d) or (n,)
        The training rows, of which the module keeps a copy.
    labels : array of shape (n,)
        Each row's class, as integers or strings.
    bandwidth : str, float, array of shape (d,) or Bandwidth
        "learn", the name of a rule, or a bandwidth at which all classes start.
    shared : bool, optional
        True learns one bandwidth that tells the classes apart, as `torchparzen.learn_bandwidth`
        does with `labels`. False learns for each class the one that suits its density. The default
        tries both, and keeps the one that better predicts each row's class from the other rows.
        A rule is applied to each class, unless this is True.
    groups : integer array of shape (n,), optional
        A label for each row. While learning, rows with the same label are left out together.
    priors : array of shape (classes,) or dict, optional
        The classes' relative probabilities, in the order of `classes` or by label. The default is
        each class's share of the weight.
    structure : {"auto", "scalar", "diagonal", "full", "covariance"}, optional
        The form of the bandwidth: as in `torchparzen.learn_bandwidth` for "learn", and otherwise
        as in `ParzenDensity`.
    adaptive : bool, optional
        Whether "learn" widens the windows where samples are sparse. True gives each class a
        bandwidth of its own.
    learn_bandwidth : bool, optional
        Whether the bandwidths are parameters. By default they are, if the kernel has a gradient.
    kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
        As in `torchparzen.log_density`.

    Attributes
    ----------
    densities : ModuleList of ParzenDensity
        The density of each class, in the order of `classes`.
    log_priors : Tensor of shape (classes,)
        The logarithms of the priors.

    Examples
    --------
    >>> classifier = tp.nn.ParzenClassifier([0.0, 1.0], ["a", "b"], bandwidth=1.0)
    >>> round(classifier([60.0]).diff().item(), 6)
    59.5
    """

    log_priors: Tensor

    def __init__(
        self,
        samples: ArrayLike,
        labels: ArrayLike,
        bandwidth: BandwidthLike = "learn",
        *,
        shared: bool | None = None,
        groups: ArrayLike | None = None,
        priors: ArrayLike | None = None,
        structure: str | None = None,
        adaptive: bool | None = None,
        learn_bandwidth: bool | None = None,
        kernel: str = "gaussian",
        weights: ArrayLike | None = None,
        log_weights: ArrayLike | None = None,
        bounds: Any = None,
        periodic: Any = False,
        categorical: Any = None,
        spherical: bool = False,
        method: str = "auto",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        options = Options(
            kernel, weights, log_weights, bounds, periodic, categorical, spherical, method, backend
        )
        settings, profile = Settings(method, backend), get_kernel(kernel)
        with torch.no_grad():
            rows, relative, given = read_inputs(samples, options, None, given_bandwidth(bandwidth))
            data = rows.weighted(relative)
        chosen = structure or "auto"
        if data.spherical:
            require_one_length(structure)
            structure = "scalar"
        if shared not in (None, True, False):
            raise ValueError(f"shared={shared!r} is unknown; give True, False or None.")
        if adaptive and (shared or given is not None or str(bandwidth) != "learn"):
            raise ValueError("adaptive=True needs bandwidth='learn', and excludes shared=True.")
        if batch := data.batch_shape or (given and given.batch_shape):
            raise ValueError(f"A classifier takes samples of shape (n, d), not a batch {batch}.")
        classes, places = read_labels(by_row(labels, data.index, "labels"), data.samples)
        if groups is not None:
            groups = row_labels(data, groups)
            if groups.ndim > 1:
                raise ValueError(f"groups has shape {tuple(groups.shape)}; expected (n,).")
        if data.log_weights is not None:  # a row of no weight is no row
            present = data.log_weights > -math.inf
            kept, places = places[present].unique(return_inverse=True)
            classes, data = [classes[k] for k in kept.tolist()], _rows_of(data, present)
            given = given and given.of_rows(present)
            groups = None if groups is None else groups[present]
        members = rows_by_class(places, len(classes))
        log_priors = _log_priors(
            in_class_order(priors, classes), Partition(places, len(classes)), data
        )
        self.register_buffer("log_priors", kept_logs(log_priors))
        record = ClassifierRecord(tuple(classes))
        if data.codings is not None:
            categories = listed(data.codings)
            record = replace(
                record, scalar=data.is_scalar, columns=data.columns, categories=categories
            )
        self._hold(record, like=log_priors)

        if given is not None:
            starts = [given.of_rows(rows) for rows in members]
        else:
            with learning(True, 1, data.samples) as advance:
                task = Classes(
                    # Copies, which are free of inference mode.
                    Setup(data.copied(lambda rows: rows), profile, settings),
                    places.clone(),
                    groups,
                    None if priors is None else log_priors,
                )
                starts = class_bandwidths(task, str(bandwidth), chosen, shared, advance, adaptive)
        learns = not profile.flat if learn_bandwidth is None else learn_bandwidth
        codings = data.codings and tuple(_for_each_class(x, len(classes)) for x in data.codings)
        data = replace(data, codings=codings)
        self.densities = nn.ModuleList(
            ParzenDensity._of(
                Estimate(_rows_of(data, rows), start, profile, settings),
                structure_of(start if given is None else bandwidth)
                if structure in (None, "auto")
                else structure,
                learns,
            )
            for rows, start in zip(members, starts, strict=True)
        )

    @property
    def classes(self) -> list[Any]:
        """The labels, in the order of the output's last axis.

        They start in ascending order. Assign as many other labels to rename the classes.
        """
        return list(self._record().classes)

    @classes.setter
    def classes(self, labels: Any) -> None:
        labels = tuple(labels.tolist() if hasattr(labels, "tolist") else labels)
        if len(labels) != len(self.densities):
            raise ValueError(f"classes has {len(labels)} labels for {len(self.densities)} classes.")
        self._hold(replace(self._last_record(), classes=labels), self.settings)

    @property
    def shared(self) -> bool:
        """Whether all classes now have the same bandwidth."""
        densities: Any = self.densities
        first, *others = (density.bandwidth for density in densities)
        return all(x.per_sample is None and torch.equal(x.factor, first.factor) for x in others)

    def forward(self, x: ArrayLike) -> Tensor:
        """Give the log probability of each class at each query.

        Parameters
        ----------
        x : array of shape (..., d)
            The queries. One with a category that the samples lack is classified by its other
            features.

        Returns
        -------
        Tensor of shape (..., classes)
            Log posteriors. Where every class has zero density, they are the log priors.
        """
        record, matches = self._record_for_call()
        densities, kept = self.densities, self.log_priors
        if len(densities) != len(record.classes):
            raise ValueError(f"There are {len(densities)} densities for {self.classes}.")
        may_read = kept is not None and kept.is_cpu and readable(kept)
        log_priors = true_logs(checked_priors(kept, len(densities), may_read))
        if matches is not None:
            log_priors = log_priors.where(matches, math.nan)
        if record.codings is not None:
            x = encoded(x, record.columns, record.codings, record.scalar, "x")
            if is_plain(x):  # in a list, the densities would take the codes for labels
                x = converted(as_tensor(x, "x"), log_priors.dtype, log_priors.device)
        scores = [density(x, ignore_unseen=True) for density in densities]
        if any(score.shape != scores[0].shape for score in scores):
            shapes = [tuple(score.shape) for score in scores]
            raise ValueError(f"The classes give scores of shapes {shapes}; none may hold a batch.")
        return normalised(torch.stack(scores, -1) + log_priors, log_priors)

    def _update_from(self, entries: Entries, assign: bool) -> Update:
        return classifier_update(entries, self.log_priors, self._last_record(), assign)

    def extra_repr(self) -> str:
        """List the classes, for when the module is printed."""
        return f"classes={list(self._last_record().classes)}"


def _for_each_class(coding: Coding | None, classes: int) -> Coding | None:
    """The coding that each density keeps. Long lists of labels stay with the classifier alone."""
    if (
        coding is None
        or coding.has_numbers
        or classes * len(str(coding.labels)) <= MOST_REPEATED_TEXT
    ):
        return coding
    return Coding(tuple(range(len(coding.labels))), coding.is_ordered)


def _rows_of(data: Data, chosen: Tensor) -> Data:
    return data.copied(lambda rows: rows[chosen])
