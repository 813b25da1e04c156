"""Compile the Triton kernels for real cards, with no card. `test_triton` runs this script."""

import itertools
import sys

import torch

from benchmarks.assembly import Variant, compile_for, instructions_per_pair, specialise
from tests.oracle import FLAT, KERNELS

CONSUMER_SHARED_BYTES = 99 * 1024
PASSES = [
    {},
    {"first": True, "second": True, "extras": True},
    {"first": True, "second": True, "extras": True, "backward": True},
]


def variants(exhaustive):
    """Every kernel's formula, and every layout of each kernel source, in each direction."""
    single, double = torch.float32, torch.float64
    layouts = [(d, single, False) for d in (1, 4, 8, 15, 32, 4096)]
    layouts += [(3, single, True), (3, double, True), (15, double, False), (40, double, False)]
    if exhaustive:
        layouts = [
            (d, t, p)
            for d in (*range(1, 17), 64)
            for t in (single, double)
            for p in (False, True)
            if d <= 8 or not p
        ]
    shapes = [("gaussian", *layout) for layout in layouts]
    shapes += [(kernel, 3, single, False) for kernel in KERNELS] + [("cosine", 64, single, False)]
    shapes += [
        ("exponential", 2, single, True),
        ("hypercube", 2, single, True),
        ("hypercube", 40, single, False),
    ]
    for (kernel, d, dtype, pruned), options in itertools.product(shapes, PASSES):
        options = options | {"first": False, "second": False} if kernel in FLAT else options
        yield Variant(
            kernel, d, torch.float64 if kernel == "hypercube" else dtype, pruned=pruned, **options
        )
    for d, options in itertools.product(
        (3, 8, 15), [{"first": True, "second": True}, {"extras": True}]
    ):
        yield Variant(d=d, **options)


def faults(capability, exhaustive):
    for variant in variants(exhaustive):
        compiled = compile_for(variant.launch(), capability)
        if compiled.spilled_bytes and variant.dtype == torch.float32:
            yield f"{variant} spills {compiled.spilled_bytes} bytes"
        if compiled.shared_bytes > CONSUMER_SHARED_BYTES:
            yield f"{variant} takes {compiled.shared_bytes} bytes of shared memory"
    for variant in (Variant(extras=True, first=True), Variant(d=64), Variant(pruned=True)):
        sizes = [(1, 1, 1), (16, 4096, 1), (301, 777, 3), (70_000, 17, 1)]
        if len({specialise(variant.launch(*size), capability)[0].hash() for size in sizes}) > 1:
            yield f"{variant} compiles again when a size changes"
    launch = Variant().launch()
    if (
        capability == 90
        and (count := instructions_per_pair(launch, compile_for(launch, 90))) > 11.5
    ):
        yield f"the Gaussian at d=3 takes {count:.1f} instructions a pair"


if __name__ == "__main__":
    sys.exit("\n".join(faults(int(sys.argv[1]), "--exhaustive" in sys.argv)) or 0)
