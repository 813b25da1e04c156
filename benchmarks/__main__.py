"""Run the CPU benchmarks: ``python -m benchmarks [section ...]``.

With no section it runs all that measure time. The word ``accuracy`` runs all that measure
statistical accuracy. A section that is in both groups runs both parts when it is named.
"""

import os
import platform
import sys
import time
import warnings
from pkgutil import resolve_name

lazy import numba
lazy import torch

TIME = {
    "pairs": "evaluation:every_pair",
    "avx2": "processes:held_to_avx2",
    "costs": "evaluation:relative_costs",
    "fused": "engine:fused_costs",
    "shared": "engine:shared_samples",
    "million": "routes:million_points",
    "factors": "routes:per_sample_factors",
    "auto": "routes:auto_against_direct",
    "categories": "kinds:categories",
    "bounds": "kinds:bounds",
    "learning": "learning:main",
    "labels": "labels:reading",
    "directions": "directions:costs",
    "regions": "regions:main",
    "information": "information:step_cost",
    "classify": "episodes:main",
    "regress": "regression:speed",
    "regressor": "regression:fitting",
    "features": "features:main",
    "interfaces": "interfaces:main",
    "start": "processes:start_up_and_memory",
    "ranks": "processes:ranks",
}
ACCURACY = {
    "real": "real:main",
    "labels": "labels:smoothing",
    "tables": "tables:main",
    "directions": "directions:accuracy",
    "information": "information:accuracy",
    "classes": "classification:accuracy",
    "outliers": "outliers:ranking",
    "alarms": "outliers:false_alarms",
    "regression": "regression:accuracy",
}
ONLY_BY_NAME = {"names": "names:main", "assembly": "assembly:main"}
GROUPS = (TIME, ACCURACY, ONLY_BY_NAME)


def parts_of(word):
    if word == "accuracy":
        return list(ACCURACY.values())
    if parts := [group[word] for group in GROUPS if word in group]:
        return parts
    sys.exit(
        f"There is no section {word!r}.\nTime: {' '.join(TIME | ONLY_BY_NAME)}\n"
        f"Accuracy: {' '.join(ACCURACY)}, or accuracy for all of these"
    )


def header():
    processor = torch.cpu.get_capabilities()
    widths = {"avx512_f": "AVX-512", "avx2": "AVX2", "sve": "SVE", "neon": "NEON", "sse2": "SSE2"}
    widest = next((name for flag, name in widths.items() if processor.get(flag)), "no vectors")
    return (
        f"{processor['cpu_name']} ({widest}), {torch.get_num_threads()} threads; "
        f"Python {platform.python_version()}, torch {torch.__version__}, Numba {numba.__version__}"
    )


def main(words):
    parts = [part for word in words for part in parts_of(word)] or TIME.values()
    # tqdm reads this when torch imports it, and new processes inherit both.
    os.environ |= {"TQDM_DISABLE": "1", "PYTHONWARNINGS": "ignore"}
    print(header(), flush=True)
    start = time.perf_counter()
    for part in parts:
        with warnings.catch_warnings(action="ignore"):
            run = resolve_name(f"benchmarks.{part}")
            torch.manual_seed(0)
            run()
    print(f"\nThis took {(time.perf_counter() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    main(sys.argv[1:])
