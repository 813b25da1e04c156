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
    prescaled: bool  # lengths are in units that make a term 2^-(squared distance)
    centred: bool  # the points themselves are put into those units as they are read
    shifted: bool  # false if every log term is zero or -inf
    settles: bool  # a row that is not faint takes a shift of zero
    replay: bool
    owns_samples: bool
    drifting: bool
    rescaling: bool  # the width or the stretch drifts
    first: bool  # this and the next two say which `Sums` are wanted
    second: bool
    carried: bool
    dtype: Any
    edge: float
    lowest: float
    own: int  # own points in a tile
    others: int
    padding: int  # the other points are padded to, and split at, multiples of this
    axis: int  # the tile's axis along which the other points lie
    in_place: bool  # the other points too are read from the caller's tensors
    held_features: int  # how many stay in registers: all, or none if they are streamed from memory
    held_columns: int  # likewise of the values, padded with zeros
    block: int  # features in one product, or zero for differences
    blocks: int  # how many of those are resident: all, or none
    group: int  # features to a multiple of which factors and their moments are padded
    careful: bool  # whether doubtful pairs are measured again
    by_point: bool  # a point's sums lie together in memory, as products find their moments
    codes: int
    unlike: bool  # whether those sums are wanted
    # The operands are as `_engine.at_once` has them: points may not be finite, the scale is the
    # width itself, and the gain is not yet over the total.
    at_once: bool = False


class Operand(NamedTuple):
    """A contiguous array with a batch axis."""

    data: Any
    batched: int  # BATCHED, or zero if the batch shares it


class Side(NamedTuple):
    """What is known of the own or of the other points: each an `Operand`, or once loaded a tile.

    As the caller has it, a field is (batch, points, rows). Packed, it is (batch, rows, points),
    in whole tiles, so that no load needs a mask.
    A rate or a motion is the matching field of a `Drift`.
    """

    points: Any = None  # a row for each feature
    motion: Any = None
    columns: Any = None  # a row for each column of the values, or of the gain on them
    groups: Any = None
    # Of samples only
    bias: Any = None  # log weights; once read they are in bits, and -inf in the padding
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
    scale: Operand  # (batch, d): one over the width; for a box, half the width
    origin: Operand | None = None  # (batch, d), on which points are centred
    width_rate: Operand | None = None
    pair_log_weights: Operand | None = None  # (batch, m, n), not padded
    heaviest: Operand | None = None  # (batch,), the largest log weight
    limits: Operand | None = None  # (batch, d, limits), as in `Pairs`
    rings: Operand | None = None  # (batch, d), int32
    own_codes: Operand | None = None  # (batch, codes, points)
    other_codes: Operand | None = None  # likewise, in whole tiles
    penalties: Operand | None = None  # (batch, codes), in bits
    live: Any = None  # as in `Sweep`


class Outputs(NamedTuple):
    sums: Any  # (splits, batch, rows, own points), or `by_point` with the last two axes swapped
    terms: Any
    aside: Any = None  # each program's room for pulls


class Boxes(NamedTuple):
    """A `Tree` as the kernels take it."""

    low: Any
    high: Any
    peak: Any
    stretch: Any
    home: Any
    tolerance: float


class Halves(NamedTuple):
    """One side's standardised points for tensor cores, in whole tiles and blocks of features."""

    points: Operand  # as the caller has them, to measure doubtful pairs
    high: Operand  # this and `low` are float16 and add up to them; float64 has no low part
    low: Operand | None
    high_squares: Operand | None  # likewise of their squares, for second moments
    low_squares: Operand | None
    norms: Operand  # squared; infinite in the padding, and NaN for a point that is out of range


class Factors(NamedTuple):
    own: Halves
    other: Halves


class Doubted(NamedTuple):
    """For each split of each problem, the own points that have a doubtful pair in it."""

    counts: Any  # (splits, batch), int32
    points: Any  # (splits, batch, own points), int32, in no fixed order


class Doubt(NamedTuple):
    """`product_form.is_doubtful`, its `Trust` and how to apply it, as compile-time constants."""

    test: Any
    error: Any
    margin: Any
    slack: Any
    by_clearance: Any  # whether a row's least distance alone would raise too many doubts
    by_shift: Any  # whether the shift shows that distance, as no pair has a weight


class Span(NamedTuple):
    """Some points of one side of one problem."""

    problem: Any
    size: Any  # how many points the side has
    extent: Any  # how many of them are live
    padded: Any  # the size, in whole tiles
    start: Any
    lanes: Any  # their indices from the start, along the side's axis of a tile


class Place(NamedTuple):
    """One program's part of a sweep."""

    own: Span
    other: Span  # its first tile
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
    faint: Any  # the shift above which a row settles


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
    """The `Sums` so far. The last four are tuples over what is held in registers."""

    shift: Any
    total: Any
    lost: Any  # what rounding has dropped from the total
    first: Any
    second: Any
    carried: Any
    unlike: Any


class Pulls(NamedTuple):
    """What the moments need to know of a tile that has been weighed."""

    decay: Any  # the factor on earlier sums, since the shift rose
    pull: Any  # each pair's f c; under a drift, its ρ q̇
    still: Any  # under a drift, its ρ q


class Rows(NamedTuple):
    """Where an own point's sums begin in `Outputs`. The first moments come first."""

    second: Any
    carried: Any
    unlike: Any
    shift: Any  # the total is next
    extent: Any  # how many rows there are
