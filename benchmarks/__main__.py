"""Run the CPU benchmarks: ``python -m benchmarks [section ...]``."""

import sys

import torch

from benchmarks import (
    assembly,
    classification,
    directions,
    engine,
    episodes,
    evaluation,
    information,
    interfaces,
    kinds,
    labels,
    learning,
    outliers,
    processes,
    real,
    regions,
    regression,
    tables,
)

SECTIONS = {
    "pairs": lambda: evaluation.chart(evaluation.every_pair()),
    "avx2": processes.held_to_avx2,
    "costs": evaluation.relative_costs,
    "fused": engine.fused_costs,
    "shared": engine.shared_samples,
    "million": evaluation.million_points,
    "factors": evaluation.per_sample_factors,
    "auto": evaluation.auto_against_direct,
    "categories": kinds.categories,
    "bounds": kinds.bounds,
    "learning": learning.learning_time,
    "real": real.main,
    "labels": labels.main,
    "tables": tables.main,
    "directions": directions.main,
    "regions": regions.main,
    "information": information.main,
    "classes": classification.accuracy,
    "classify": episodes.main,
    "outliers": outliers.ranking,
    "alarms": outliers.false_alarms,
    "regression": regression.accuracy,
    "regress": regression.speed,
    "regressor": regression.fitting,
    "features": interfaces.features,
    "interfaces": interfaces.interfaces,
    "start": processes.start_up_and_memory,
    "ranks": processes.ranks,
    "assembly": assembly.main,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SECTIONS):
        sys.exit(f"Unknown sections {sorted(unknown)}; choose from {list(SECTIONS)}.")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for name in sys.argv[1:] or SECTIONS:
        torch.manual_seed(0)
        SECTIONS[name]()
