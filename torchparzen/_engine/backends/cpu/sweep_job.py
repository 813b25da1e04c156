"""A `Sweep` as a job."""

from typing import Any

import torch

from torchparzen._engine.backends.cpu.job import array, constant, number, rows
from torchparzen._engine.backends.cpu.panel import TILE, PanelJob
from torchparzen._engine.folds import LIMITS

DOUBLE, INTEGER = torch.float64, torch.int64


class SweepJob(PanelJob):
    formula: Any = constant()
    gaussian: bool = constant()
    edge: float = constant()  # the squared distance at which a compact kernel ends
    lowest: float = constant()  # the shift of an empty sum
    replay: bool = constant()
    moments: bool = constant()
    has_values: bool = constant()
    by_pair: bool = constant()  # whether each pair has a weight: given, or from images or codes
    folded: bool = constant()  # whether there are limits
    coded: bool = constant()  # whether there are codes
    unlike: bool = constant()  # whether those sums are wanted
    drifts: bool = constant()
    rescales: bool = constant()  # whether the width or the stretch drifts
    streams: bool = constant()  # whether a tile may go through `terms.stream`
    sifts: bool = constant()  # whether `sparse` may add a tile's moments pair by pair
    sparse_registers: int = constant()  # that a point fills, if so few as to unroll; else zero

    query_count: int = number()
    columns: int = number()
    code_count: int = number()
    tolerance: float = number(DOUBLE)  # the share of a sum that one skipped pair may hold
    log_weights: Any = array("sample_count")  # in bits
    ceiling: Any = array(1)  # the largest of those
    pair_log_weights: Any = array("query_count", "sample_count")  # in nats
    limits: Any = array("d", LIMITS)
    rings: Any = array("d", dtype=INTEGER)
    own_groups: Any = array("own_count", dtype=INTEGER)
    other_groups: Any = array("other_count", dtype=INTEGER)
    own_codes: Any = array("own_count", "code_count")
    other_codes: Any = array("other_count", "code_count")
    penalties: Any = array("code_count")
    own_values: Any = array("own_count", "columns")
    other_values: Any = array("other_count", "columns")
    other_squares: Any = array("other_count", "d")  # of the standard form
    query_shift: Any = array("query_count")  # these are the `Upstream`
    query_total: Any = array("query_count")
    query_gain: Any = array("query_count")
    own_drift: Any = array("own_count", "d")  # these are the `Drift`
    other_drift: Any = array("other_count", "d")
    width_drift: Any = array("d")
    weight_drift: Any = array("sample_count")
    stretch_drift: Any = array("sample_count")
    centre: Any = array("query_count")
    gain_drift: Any = array("query_count")

    shift_out: Any = array("splits", "batch", "own_count")  # these are the `Sums`, whole
    total_out: Any = array("splits", "batch", "own_count")
    first_out: Any = array("splits", "batch", "own_count", "d")
    second_out: Any = array("splits", "batch", "own_count", "d")
    carried_out: Any = array("splits", "batch", "own_count", "columns")
    terms_out: Any = array("other_count", "own_count")
    unlike_out: Any = array("splits", "batch", "own_count", "code_count")

    # The panel's own part of the arrays above.
    shift: Any = rows()
    bias: Any = rows()
    gain: Any = rows()
    known_total: Any = rows()
    labels: Any = rows(dtype=INTEGER)
    least_label: int = number()
    greatest_label: int = number()
    values: Any = rows("columns")
    codes: Any = rows("code_count")
    drift: Any = rows("d")
    own_rates: Any = rows(2)
    steepness: Any = rows(8)  # as single numbers: a Gaussian's bits for a squared unit of a feature
    is_round: int = number()  # whether those are all equal

    # More about the present tile, with a row for each other point.
    pair_bias: Any = rows(TILE)
    factors: Any = rows(TILE)
    weights: Any = rows(TILE)
    notable: Any = rows(
        TILE, INTEGER
    )  # as single numbers: the lanes whose pairs are not negligible
    notable_count: int = number()
    largest_pull: Any = rows()  # each lane's largest part of a moment so far

    # The sums have d rows of first moments, d of second ones, then unlike and carried ones.
    unlike_row: int = number()
    sum_count: int = number()
    total: Any = rows(1, DOUBLE)
    sums: Any = rows("sum_count", DOUBLE)
    recent: Any = rows("sum_count")  # what the last few tiles added, not yet widened
    sparse_length: int = number()
    sparse_sums: Any = rows("sparse_length")  # likewise, as a run of numbers for each lane
    recent_tiles: int = number()
    settled: int = number()  # whether the shift is so high that no term can overflow
