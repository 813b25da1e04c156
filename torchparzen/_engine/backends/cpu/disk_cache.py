"""Keep compiled routines on disk. Whatever is wrong there costs only a compilation.

Numba's own cache raises on a full disk or a truncated file, runs damaged machine code, and does
not read a folder that it cannot write. This one takes its place in a `CFunc`.
"""

import hashlib
import os
import pickle
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import config, serialize
from numba.core.compiler import CompileResult
from numba.misc.appdirs import user_cache_dir

HERE = Path(__file__).parent


@cache
def _source_digest() -> bytes:
    engine = HERE.parents[1]
    files = [*engine.glob("*.py"), *engine.glob("backends/*.py"), *HERE.glob("*.py")]
    files.append(engine.parent / "_kernels.py")
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).digest()


def _folders() -> list[Path]:
    if chosen := config.CACHE_DIR:  # type: ignore[attr-defined]
        return [Path(chosen, "torchparzen")]
    return [HERE / "__pycache__", Path(user_cache_dir("torchparzen", appauthor=False))]


def _checksum(file: Path, content: bytes) -> bytes:
    return hashlib.sha256(file.name.encode() + content).digest()


def _write(file: Path, content: bytes) -> None:
    """Other processes see all of the file or none."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(_checksum(file, content) + content)
        os.replace(draft, file)
    finally:
        draft.unlink(missing_ok=True)


class DiskCache:
    """One routine's file: a checksum and the code, named after all that the code depends on."""

    def __init__(self, name: str, processor: Any) -> None:
        versions = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__)
        self._files: list[Path] = []
        with suppress(OSError):  # without its source, nothing tells this release from another
            key = repr((name, processor, versions, _source_digest())).encode()
            file = f"{hashlib.sha256(key).hexdigest()[:24]}.routine"
            self._files = [folder / file for folder in _folders()]

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        for file in self._files:
            try:
                stored = file.read_bytes()
            except OSError:
                continue
            if stored[:32] == _checksum(file, stored[32:]):
                return CompileResult._rebuild(context, *pickle.loads(stored[32:]))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # addresses, which another process cannot use
            return
        content = serialize.dumps(result._reduce())
        for file in self._files:
            with suppress(OSError):
                return _write(file, content)
