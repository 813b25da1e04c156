"""The engine's only entrance. Plain tensors go in, and plain tensors come out.

A call goes down through these steps:

1. `reduction` arranges the batch so that nothing shared is copied (`weightings`, `batches`).
2. `autograd` turns the value and each derivative into sweeps (`derivatives`, `rowwise`).
3. `dispatch` gives each sweep to a method, which decides which pairs are summed,
4. and to a back end, which sums them.

A small problem on a GPU may pass them all by (`at_once`).
A tracer sees each call as one operator (`traced`, `operators`).
"""

from torchparzen._engine.at_once import log_density_at_once
from torchparzen._engine.backends import check_device
from torchparzen._engine.backends.product_form import typical_values
from torchparzen._engine.boxes import Boxes
from torchparzen._engine.dispatch import Plan
from torchparzen._engine.folds import Limits
from torchparzen._engine.operators import empty_totals, operator
from torchparzen._engine.ordering import OrderMemo
from torchparzen._engine.plans import PlanMemo
from torchparzen._engine.problem import PAIR_AXES, Pairs, Totals, lowest_shift, skipped_share
from torchparzen._engine.reduction import plan
from torchparzen._engine.rowwise import map_queries
from torchparzen._engine.settings import Settings
from torchparzen._engine.traced import call_operator, detached, kth_nearest, sum_masses, sum_pairs

__all__ = [
    "PAIR_AXES",
    "Boxes",
    "Limits",
    "OrderMemo",
    "Pairs",
    "Plan",
    "PlanMemo",
    "Settings",
    "Totals",
    "call_operator",
    "check_device",
    "detached",
    "empty_totals",
    "kth_nearest",
    "log_density_at_once",
    "lowest_shift",
    "map_queries",
    "operator",
    "plan",
    "skipped_share",
    "sum_masses",
    "sum_pairs",
    "typical_values",
]
