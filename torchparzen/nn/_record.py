"""What a module knows besides its numbers, and the `settings` buffer that holds it.

Torch's tools copy, stack and average buffers, and see nothing else. So a record is JSON with one
entry for each *bit*, and any entry but zero is a one. A mean of zeros is exactly zero in every
dtype, so a mean of equal records reads the same, and a mean of others fails its checksum.
"""

import contextlib
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchparzen._bandwidth.rules import require_structure
from torchparzen._codings import Coding, Codings
from torchparzen._compat import is_eager, is_traced, members_as_array, readable, unwrapped, version
from torchparzen._estimate.directions import require_kernel, require_one_length
from torchparzen._estimate.domain import Axis, Domain
from torchparzen._kernels import get_kernel

FORMAT = 2
CHECK_BYTES = 8  # a CRC-32 and its complement: a mean of two sets some bit in both
LEAST_BYTES = 256  # padding gives most records one shape, as stacking and broadcasting need
MOST_PLAIN_BYTES = 4096  # a longer text is compressed, which builds of zlib may do differently
COMPRESSED = b"z"  # what compressed text starts with, in place of JSON's brace


@dataclass(frozen=True)
class Record:
    """Its fields are JSON values, with tuples for lists. A new one needs a default."""

    @cached_property
    def text(self) -> bytes:
        given = {x.name: getattr(self, x.name) for x in fields(self) if x.init}
        record = {"format": FORMAT} | given
        return json.dumps(record, separators=(",", ":"), default=_plain).encode()

    @cached_property
    def sealed(self) -> bytes:
        """The checksum, the text and the padding."""
        text = self.text
        body = text if len(text) <= MOST_PLAIN_BYTES else COMPRESSED + zlib.compress(text)
        data = _check_bytes(text) + body
        return data.ljust(max(LEAST_BYTES, 1 << (len(data) - 1).bit_length()), b"\0")

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        try:
            return cls(**{name: _frozen(value) for name, value in given.items()})
        except TypeError as error:
            raise ValueError(f"settings are not those of this kind of module: {error}") from None


@dataclass(frozen=True, kw_only=True)
class TableRecord(Record):
    """What it takes to read a table of queries."""

    scalar: bool = False  # the samples came as (n,)
    columns: tuple[Any, ...] | None = None
    categories: tuple[Any, ...] | None = None  # for each feature None, or what `listed` gives
    codings: Codings | None = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        codings = self.categories and tuple(x and _coding(*x) for x in self.categories)
        object.__setattr__(self, "codings", codings)


def listed(codings: Codings | None) -> tuple[Any, ...] | None:
    """For each coding, its labels and whether they are ordered. Labels 0, 1, ... become a count."""
    return codings and tuple(x and (_shortened(x), x.is_ordered) for x in codings)


def _shortened(coding: Coding) -> tuple[Any, ...] | int:
    is_range = all(type(x) is int and x == k for k, x in enumerate(coding.labels))
    return len(coding.labels) if is_range else coding.labels


def _coding(labels: tuple[Any, ...] | int, is_ordered: bool) -> Coding:
    return Coding(tuple(range(labels)) if isinstance(labels, int) else labels, is_ordered, True)


@dataclass(frozen=True)
class DensityRecord(TableRecord):
    kernel: str
    structure: str
    optional: tuple[str, ...] = ()  # which of the tensors that may be None are not
    axes: tuple[tuple[float, float, bool], ...] | None = None
    spherical: bool = False
    domain: Domain | None = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        get_kernel(self.kernel)
        require_structure(self.structure)
        if self.spherical:
            require_kernel(self.kernel)
            require_one_length(self.structure)
        domain = Domain(tuple(Axis(*axis) for axis in self.axes)) if self.axes else None
        object.__setattr__(self, "domain", domain)


@dataclass(frozen=True)
class ClassifierRecord(TableRecord):
    """It describes the features only if some have labels."""

    classes: tuple[Any, ...]


def _plain(label: Any) -> Any:
    return label.item() if isinstance(label, np.number | np.bool_) else str(label)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _check_bytes(text: bytes) -> bytes:
    checksum = zlib.crc32(text)
    return (checksum | (checksum ^ 0xFFFFFFFF) << 32).to_bytes(CHECK_BYTES, "little")


def _text_in(body: bytes) -> bytes:
    if body.startswith(COMPRESSED):
        with contextlib.suppress(zlib.error):  # the checksum then fails
            return zlib.decompress(body[len(COMPRESSED) :])
    return body.rstrip(b"\0")


def as_bits(data: bytes, like: Tensor) -> Tensor:
    """One float for each bit. A moving average of integers would be truncated."""
    bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
    with torch.inference_mode(False):  # which would not count writes to it
        return torch.from_numpy(bits).to(like.device, torch.promote_types(like.dtype, torch.float))


def starts_with(bits: Tensor, checksum: int) -> Tensor:
    """Whether the first 32 bits are the checksum. The answer is a tensor, so it can be traced."""
    places = torch.arange(32, device=bits.device)
    return ((bits[:32] != 0).long() << places).sum() == checksum


def encode(record: Record, like: Tensor) -> Tensor:
    return as_bits(record.sealed, like)


def decode[R: Record](settings: Tensor, known: R) -> R:
    """The record in a buffer, which under `vmap` all members must share.

    What reads as in `known` is taken from it, so labels that JSON holds as text keep their type.
    """
    if settings.ndim != 1:
        raise ValueError(f"settings has shape {tuple(settings.shape)}; expected one axis.")
    members = np.packbits(members_as_array(settings != 0), axis=-1, bitorder="little")
    distinct = dict.fromkeys(member.tobytes() for member in members)
    first, *others = {x.text: x for x in (_opened(data, known) for data in distinct)}.values()
    if others:
        ours, theirs = (json.loads(x.text) for x in (first, others[0]))
        differences = [
            f"{k} {ours[k]!s:.200} and {theirs[k]!s:.200}" for k in ours if ours[k] != theirs[k]
        ]
        raise ValueError(
            f"The members of an ensemble must share their settings, but have "
            f"{'; '.join(differences)}. Call such modules one by one."
        )
    return first


def _opened[R: Record](data: bytes, known: R) -> R:
    if data == known.sealed:
        return known
    text = _text_in(data[CHECK_BYTES:])
    if data[:CHECK_BYTES] != _check_bytes(text):
        raise ValueError(
            "settings is damaged, or is an average of modules that differ in their kernel, "
            "structure, bounds, column names, categories, classes or in which tensors they have. "
            "Average only modules that share these."
        )
    if text == known.text:
        return known
    given = json.loads(text)
    if (found := given.pop("format")) != FORMAT:
        raise ValueError(f"settings has format {found}; upgrade torchparzen.")
    ours = json.loads(known.text)
    alike = {
        name: getattr(known, name) for name in given.keys() & ours if given[name] == ours[name]
    }
    return known.parse(given | alike)


def _stamp(settings: Tensor) -> tuple[int, list[float] | None]:
    """What changes with a buffer. Only its values show a write through ``.data``."""
    may_read = settings.is_cpu and settings.ndim == 1 and is_eager()
    return version(settings), settings[: 8 * CHECK_BYTES].tolist() if may_read else None


class RecordMemo[R: Record]:
    """Spares a module from decoding its buffer, and so from waiting for a GPU, at every call."""

    def __init__(self, record: R, settings: Tensor, is_current: bool = True) -> None:
        self._own = settings
        # The last buffer that was read, which `functional_call` may have lent to the module.
        self._last = (settings, _stamp(settings) if is_current else None, record)
        self._keep(record)

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordMemo, (self.record, self._own, False)  # a copy counts its writes afresh

    def _keep(self, record: R) -> None:
        self.record, self._checksum = record, zlib.crc32(record.text)

    def read(self, settings: Tensor, on_rewrite: Callable[[], None]) -> R | None:
        """The record in the buffer, or None where values cannot be read.

        If the module's own buffer has been written to, `on_rewrite` is called first.
        """
        if is_traced():
            return None
        if not isinstance(settings, Tensor):
            raise ValueError(f"settings is {settings!r}; it must stay the module's own buffer.")
        plain = unwrapped(settings)
        stamp, (last, its_stamp, record) = _stamp(plain), self._last
        if plain is last and stamp == its_stamp:
            return record
        if not readable(plain):
            return None
        if plain is self._own:
            on_rewrite()
        record = decode(settings, self.record)
        self._last = (plain, stamp, record)
        if plain is self._own:
            self._keep(record)
        return record

    def matches(self, settings: Tensor) -> Tensor:
        """Whether the buffer holds `record`, found without reading it."""
        return starts_with(settings, self._checksum)
