"""The named tuples in which the kernels take their arguments and pass on their work.

Triton sets three rules. It specialises a kernel on the integers inside tuples, so sizes are
separate arguments. A jitted function cannot return None, so a loaded record holds a
neutral number for what is absent. And no field may be called ``values`` or ``type``.
"""

from typing import Any, NamedTuple

SIZES = ("own_count", "other_count", "splits", "d", "columns")  # of every kernel, at run time
# Triton compiles alike for zero and for sixteen, but not for one; 3.6 cannot interpret a bool.
BATCHED = 16


class Form(NamedTuple):
    """What a kernel is compiled for. Each field is a `tl.constexpr` when it is launched."""

    formula: Any
    compact: bool
    box: bool
    prescaled: bool  # the points are scaled so that a term is 2^-(squared distance)
    shifted: bool  # false if every log term is zero or -inf
    replay: bool
    owns_samples: bool
    drifting: bool
    rescaling: bool  # the width or the stretch drifts
    edge: float
    lowest: float
    own: int  # own points in a tile
    others: int
    axis: int  # the tile's axis along which the other points lie
    in_place: bool  # the points are read from the caller's tensors, which are not padded
    held_features: int  # how many stay in registers: all, or none if they are streamed from memory
    held_columns: int  # likewise of the values, padded with zeros
    precision: str  # of a float32 product that is as accurate as float32


class Operand(NamedTuple):
    """A contiguous array with a batch axis."""

    data: Any
    batched: int  # BATCHED, or zero if the batch shares it


class Side(NamedTuple):
    """What is known of the own or of the other points: each an `Operand`, or once loaded a tile.

    In memory a field is (batch, tiles, rows, points in a tile). The last tile is padded, so no load
    needs a mask. Read `in_place`, it is (batch, points, rows).
    A rate or a motion is the matching field of a `Drift`.
    """

    points: Any = None  # a row for each feature
    motion: Any = None
    columns: Any = None  # a row for each column of the values, or of the gain on them
    groups: Any = None
    # Of samples only
    bias: Any = None  # log2 weights, -inf in the padding
    stretch: Any = None  # one over its square; for a box, itself
    bias_rate: Any = None  # in nats
    stretch_rate: Any = None
    # Of queries only, in a replay
    shift: Any = None
    total: Any = None
    gain: Any = None  # zero in the padding
    centre: Any = None
    gain_rate: Any = None


class Inputs(NamedTuple):
    own: Side
    other: Side
    scale: Operand | None  # (batch, d): one over the width; for a box, half the width
    width_rate: Operand | None
    pair_log_weights: Operand | None  # (batch, m, n), not padded


class Boxes(NamedTuple):
    """A `Tree` in the units of the kernel's points."""

    low: Any
    high: Any
    peak: Any
    stretch: Any
    home: Any
    tolerance: float


class Halves(NamedTuple):
    """One side for tensor cores, row by row and padded to whole tiles and blocks of features."""

    points: Operand  # as given, to measure doubtful pairs
    high: Operand  # this and `low` are float16, and add up to the standardised points
    low: Operand
    norms: Operand


class Factors(NamedTuple):
    own: Halves
    other: Halves
    scale: Operand  # padded like the points


class Doubt(NamedTuple):
    """`product_form.is_doubtful` and its `Trust`, as compile-time constants."""

    test: Any
    error: Any
    margin: Any
    slack: Any


class Span(NamedTuple):
    """Some points of one side of one problem."""

    problem: Any
    size: Any  # how many points the side has
    padded: Any  # the same, in whole tiles
    start: Any
    lanes: Any  # their indices from the start, along the side's axis of a tile


class Place(NamedTuple):
    """One program's part of a sweep."""

    own: Span
    other_count: Any
    other_tiles: Any
    split: Any
    splits: Any
    part: Any  # which (split, problem) of the outputs it writes
    d: Any
    columns: Any


class Resident(NamedTuple):
    """What a program loads once."""

    own: Side
    scales: Any  # this and the next have one scalar for each held feature
    width_rates: Any


class Tile(NamedTuple):
    """The pairs of a program's own points with one run of the others."""

    span: Span  # of the others
    own: Side
    other: Side
    query: Side  # this and `sample` are the same two, by role
    sample: Side
    scales: Any
    width_rates: Any
    bias: Any  # each pair's log2 weight


class Running(NamedTuple):
    """The `Sums` so far. The last three are tuples over what is held in registers."""

    shift: Any
    total: Any
    lost: Any  # what rounding has dropped from the total
    first: Any
    second: Any
    carried: Any


class Pulls(NamedTuple):
    """What the moments need to know of a tile that has been weighed."""

    decay: Any  # the factor on earlier sums, since the shift rose
    pull: Any  # each pair's f c; under a drift, its ρ q̇
    still: Any  # under a drift, its ρ q
