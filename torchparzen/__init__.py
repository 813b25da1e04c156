"""Parzen-window (kernel) density estimation on PyTorch."""

import importlib
from types import ModuleType

from torchparzen import nn
from torchparzen._bandwidth.value import Bandwidth
from torchparzen._classify import classify
from torchparzen._distribution.parzen import Parzen
from torchparzen._engine import Plan
from torchparzen._learning.fit import BandwidthFit, learn_bandwidth
from torchparzen._regress import regress
from torchparzen.functional import (
    density,
    entropy,
    knn_log_density,
    log_density,
    loo_log_density,
    mutual_information,
    plan,
    select_bandwidth,
)

__all__ = [
    "Bandwidth",
    "BandwidthFit",
    "Parzen",
    "Plan",
    "classify",
    "density",
    "entropy",
    "knn_log_density",
    "learn_bandwidth",
    "log_density",
    "loo_log_density",
    "mutual_information",
    "nn",
    "plan",
    "regress",
    "select_bandwidth",
]


def __getattr__(name: str) -> ModuleType:
    """The adapters are imported on first use, as two of them need an extra."""
    if name in ("distributed", "plot", "sklearn"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
