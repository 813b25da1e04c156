"""Give a function other globals, so that one source serves several compilers."""

from collections.abc import Callable
from types import FunctionType
from typing import Any


def rebind(function: Callable[..., Any], namespace: dict[str, Any]) -> FunctionType:
    """A copy of `function` that looks its global names up in `namespace`."""
    namespace.setdefault("__name__", function.__module__)
    return FunctionType(function.__code__, namespace, function.__name__)
