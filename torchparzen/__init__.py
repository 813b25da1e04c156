"""Parzen-window (kernel) density estimation on PyTorch."""

from torchparzen._bandwidth import Bandwidth
from torchparzen._engine.planner import Plan
from torchparzen.functional import (
    density,
    entropy,
    log_density,
    loo_log_density,
    mutual_information,
    plan,
    select_bandwidth,
)
from torchparzen import nn
from torchparzen._distribution.parzen import Parzen
from torchparzen._learning.fit import BandwidthFit, learn_bandwidth
