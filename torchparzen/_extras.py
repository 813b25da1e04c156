"""The error for an optional dependency that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"torchparzen.{extra} needs {error.name}. In a clone of torchparzen, run: "
            f'pip install ".[{extra}]"',
            name=error.name,
        ) from error
