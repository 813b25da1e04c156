"""Compile the Triton kernels for real cards, with no card: ``python -m tests.compile_ahead``.

That takes the usual forms of every kernel for every card. `test_triton` takes only a sample.
"""

import argparse
import copy
import itertools
import sys
from unittest import mock

import torch
import triton

from benchmarks.assembly import (
    SHARED_BYTES,
    Variant,
    compile_for,
    instructions_per_pair,
    specialise,
)
from tests.compile_jobs import JOBS, SAMPLE_JOBS
from tests.oracle import FLAT, KERNELS
from torchparzen._engine.backends.cuda.layout import PRODUCT_FROM

# On an H100, tiles of products that spill a few registers beat smaller ones that spill none.
PRODUCT_SPILL_BYTES = 192
SINGLE, DOUBLE = torch.float32, torch.float64
MOMENTS = {"first": True, "second": True}
FULL = MOMENTS | {"extras": True}
EVERY_RATE = ("queries", "samples", "width", "log_weights", "stretch")
PASSES = [{}, FULL, FULL | {"replay": "samples"}]
FURTHER_PASSES = [
    *({"columns": c} for c in (1, 4, 16, 32, 33)),
    *(
        FULL | {"columns": c, "replay": side}
        for c in (4, 32, 33)
        for side in ("queries", "samples")
    ),
    {"pair_weights": True},
    FULL | {"pair_weights": True, "columns": 32, "replay": "samples"},
    {"first": True, "replay": "queries", "drift": ("queries",)},
    *(FULL | {"replay": side, "drift": EVERY_RATE} for side in ("queries", "samples")),
]

# Between them the cards take every kernel, and each takes the tensor cores.
SAMPLE_VARIANTS = {
    80: [
        Variant(d=64, first=True),
        Variant(d=3, small=True, replay="samples", **FULL),
        Variant("hypercube", 2, DOUBLE, pruned=True),
        Variant(d=25, bounded=True, live=True),
    ],
    89: [
        Variant(d=784),
        *(Variant(kernel, 1, first=True) for kernel in ("exponential", "epanechnikov", "cosine")),
    ],
    90: [
        Variant(d=64),
        Variant(d=32, replay="samples", **FULL),
        Variant("student", 2, codes=1, second=True),
        Variant(d=1, pruned=True, replay="queries", drift=EVERY_RATE, **FULL),
        Variant(d=2, columns=3, pair_weights=True, replay="samples", first=True),
    ],
    "gfx942": [Variant(pruned=True), Variant(d=64)],
}


def usual_variants():
    """Every kernel's formula, and the tile layouts where registers are shortest."""
    for d, options in itertools.product((1, 4, 8, 15, 32), PASSES):
        yield Variant(d=d, **options)
    for d, options in itertools.product((3, 8, 15), [MOMENTS, {"extras": True}]):
        yield Variant(d=d, **options)
    for options in PASSES:
        yield Variant(pruned=True, **options)
    for kernel in KERNELS:
        dtype = DOUBLE if kernel == "hypercube" else SINGLE
        yield Variant(kernel, dtype=dtype, **({"extras": True} if kernel in FLAT else FULL))
    yield from [
        Variant("epanechnikov"),
        Variant(d=3, small=True, replay="samples", **FULL),
        Variant(d=64, small=True, **MOMENTS),
        Variant(d=2, live=True, first=True),
        *(Variant(d=d, **options) for d in (16, 64, 128, 784) for options in ({}, {"first": True})),
        Variant(d=128, replay="samples", **FULL),
        Variant("student", 64, first=True),
        Variant("student", 2, pruned=True),
        Variant("cosine", 64, replay="samples", **FULL),
        Variant("exponential", 2, pruned=True, replay="samples", **FULL),
        Variant("hypercube", 2, DOUBLE, pruned=True),
        Variant("hypercube", 40, DOUBLE, extras=True, replay="samples"),
        Variant(d=3, dtype=DOUBLE, pruned=True, replay="samples", **FULL),
        Variant(d=15, dtype=DOUBLE),
        Variant(d=40, dtype=DOUBLE, **FULL),
        Variant(d=25, bounded=True),
        Variant(d=25, bounded=True, columns=3, replay="samples", **FULL),
        Variant(d=25, bounded=True, small=True, **MOMENTS),
        Variant("hypercube", 25, DOUBLE, bounded=True, extras=True),
        Variant(d=2, codes=1),
        Variant("student", 7, codes=3, **FULL),
        Variant(d=32, codes=2, **FULL),
        Variant(d=3, columns=1),
        Variant(d=4, columns=4, pruned=True, extras=True),
        Variant(d=15, columns=32, **FULL),
        Variant(d=15, columns=32, pair_weights=True, replay="samples", **FULL),
        Variant(d=3, columns=33, replay="samples", **FULL),
        Variant(d=32, columns=2, pair_weights=True, replay="samples", **FULL),
        Variant(d=2, pruned=True, replay="queries", drift=EVERY_RATE, **FULL),
        Variant(d=15, replay="samples", drift=EVERY_RATE, **FULL),
        Variant(d=32, replay="queries", drift=EVERY_RATE, **FULL),
        Variant(d=40, dtype=DOUBLE, replay="samples", drift=EVERY_RATE, **FULL),
    ]


def all_variants():
    yield from usual_variants()
    for kernel, options in itertools.product(KERNELS, PASSES):
        if kernel not in FLAT:
            yield from (Variant(kernel, d, **options) for d in (3, 64))
    layouts = itertools.product((*range(1, 17), 64), (SINGLE, DOUBLE), (False, True))
    for (d, dtype, pruned), options in itertools.product(layouts, PASSES + FURTHER_PASSES):
        if not pruned or (d <= 8 and "pair_weights" not in options):
            yield Variant(d=d, dtype=dtype, pruned=pruned, **options)


def recompilations(capability):
    sizes = [(1, 1, 1), (16, 4096, 1), (301, 777, 3), (301, 777, 3, True), (70_000, 17, 1)]
    groups = {
        f"a size of {variant}": [variant.launch(*size) for size in sizes]
        for variant in (
            Variant(extras=True, first=True),
            Variant(d=64),
            Variant(pruned=True),
            Variant(columns=3, pair_weights=True, replay="samples"),
            Variant(replay="queries", drift=EVERY_RATE, **FULL),
        )
    }
    groups["a small size"] = [Variant(small=True).launch(*size) for size in sizes[:4]]
    groups["the features"] = [Variant(d=d).launch() for d in (129, 784, 4096)]
    groups["the student's features"] = [Variant("student", d).launch() for d in (129, 784)]
    for d, counts in [(3, (5, 16)), (3, (33, 64, 100)), (64, (5, 16, 100))]:
        groups[f"the columns, {counts}"] = [Variant(d=d, columns=c).launch() for c in counts]
    for make, *given in JOBS:
        groups[f"a size of {make.__name__}"] = [make(*given, n) for n in (1, 16, 7001)]
    for change, launches in groups.items():
        if len({specialise(launch, capability)[0].hash() for launch in launches}) > 1:
            yield f"changing {change} compiles again"


def confusions(launches, capability):
    """Launches that would be given one another's compiled kernel."""
    hashes = {}
    for launch in launches:
        unaligned = {
            name: x.new_empty(x.numel() + 1)[1:] if isinstance(x, torch.Tensor) else x
            for name, x in launch.arguments.items()
        }
        for call in (launch, copy.replace(launch, arguments=unaligned)):
            found = specialise(call, capability)[0].hash()
            if hashes.setdefault(call.key, found) != found:
                yield f"two forms of {call.kernel.__name__} have one key"


def variants_for(card, forms):
    if forms == "sample":
        return SAMPLE_VARIANTS[card]
    if isinstance(card, str):
        return [
            Variant(pruned=True, **FULL),
            Variant(d=64),
            Variant(d=64, replay="samples", **FULL),
        ]
    if forms == "all":
        return all_variants()
    # Only the tiles of products depend on the card.
    usual = enumerate(usual_variants())
    return [x for k, x in usual if card == 90 or x.d >= PRODUCT_FROM or k % 8 == 0]


def launches_for(card, forms):
    """Each with a description and its dtype."""
    for x in variants_for(card, forms):
        for launch in x.launches(card=card):
            yield f"{launch.kernel.__name__} {launch.options} of {x}", x.dtype, launch
    for job in SAMPLE_JOBS[card] if forms == "sample" else JOBS:
        yield job, job[2], job[0](*job[1:], 700)


def faults_on_nvidia(capability, forms):
    for variant, dtype, launch in launches_for(capability, forms):
        compiled = compile_for(launch, capability)
        allowed = PRODUCT_SPILL_BYTES if "factors" in launch.arguments else 0
        if compiled.spilled_bytes > allowed and dtype == torch.float32:
            yield f"{variant} spills {compiled.spilled_bytes} bytes"
        if compiled.shared_bytes > SHARED_BYTES[capability]:
            yield f"{variant} takes {compiled.shared_bytes} bytes of shared memory"
    if forms == "sample" and capability != 90:
        return
    yield from recompilations(capability)
    every = launches_for(capability, "usual" if forms == "sample" else forms)  # nothing compiles
    yield from confusions([launch for *_, launch in every], capability)
    launch = Variant().launch()
    if capability == 90 and (count := instructions_per_pair(launch, compile_for(launch, 90))) > 9.6:
        yield f"the Gaussian at d=3 takes {count:.1f} instructions a pair"


def faults_on_amd(name, forms):
    """Beside shared memory, options that only NVIDIA's compiler knows."""
    with mock.patch.object(torch.version, "hip", "6.0"):  # as a ROCm build of torch has it
        for variant, _, launch in launches_for(name, "usual" if forms == "sample" else forms):
            if not set(launch.options) <= set(vars(specialise(launch, name)[2])):
                yield f"{variant} is given {launch.options}"
        for variant, _, launch in launches_for(name, forms):
            source, target, options = specialise(launch, name)
            shared = triton.compile(source, target=target, options=vars(options)).metadata.shared
            if shared > SHARED_BYTES[name]:
                yield f"{variant} takes {shared} bytes of shared memory"


def main():
    cards = {str(card): card for card in SHARED_BYTES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="*", choices=cards, help="by default, all of them")
    parser.add_argument("--forms", choices=["sample", "usual", "all"], default="usual")
    options, found = parser.parse_args(), []
    for name in options.cards or cards:
        faults = faults_on_nvidia if name.isdigit() else faults_on_amd
        found += [f"{name}: {fault}" for fault in faults(cards[name], options.forms)]
    sys.exit("\n".join(found) or 0)


if __name__ == "__main__":
    main()
