"""Keeps Dynamo out of the engine. Importing this loads it, so only a call that it traces does."""

from typing import Any

import torch
from torch import Tensor

from torchparzen._engine.traced import trace


@torch.compiler.allow_in_graph
def trace_in_graph(name: str, options: dict[str, Any], tensors: dict[str, Tensor]) -> list[Tensor]:
    return trace(name, options, tensors)
