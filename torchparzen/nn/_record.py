"""What a module knows besides its numbers, and the `settings` buffer that holds it.

Torch's tools copy, stack and average buffers, and see nothing else. So a record is JSON with one
entry for each *bit*, and any entry but zero is a one. A mean of zeros is exactly zero in every
dtype, so a mean of equal records reads the same, and a mean of others fails its checksum.
"""

import json
import zlib
from dataclasses import dataclass, field, fields
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchparzen._bandwidth.rules import require_structure
from torchparzen._compat import is_eager, is_traced, mapped_members, readable, unwrapped, version
from torchparzen._estimate.domain import Axis, Domain
from torchparzen._kernels import get_kernel

FORMAT = 2
CHECK_BYTES = 8  # a CRC-32 and its complement: a mean of two sets some bit in both
LEAST_BYTES = 256  # padding gives most records one shape, as stacking and broadcasting need


@dataclass(frozen=True)
class Record:
    """Its fields are JSON values, with tuples for lists. A new one needs a default."""

    def text(self) -> bytes:
        given = {x.name: getattr(self, x.name) for x in fields(self) if x.init}
        record = {"format": FORMAT} | given
        return json.dumps(record, separators=(",", ":"), default=_plain).encode()

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        try:
            return cls(**{name: _frozen(value) for name, value in given.items()})
        except TypeError as error:
            raise ValueError(f"settings are not those of this kind of module: {error}") from None


@dataclass(frozen=True)
class DensityRecord(Record):
    kernel: str
    structure: str
    optional: tuple[str, ...] = ()  # which of the tensors that may be None are not
    axes: tuple[tuple[float, float, bool], ...] | None = None
    scalar: bool = False  # the samples came as (n,)
    columns: tuple[Any, ...] | None = None
    domain: Domain | None = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        get_kernel(self.kernel)
        require_structure(self.structure)
        domain = Domain(tuple(Axis(*axis) for axis in self.axes)) if self.axes else None
        object.__setattr__(self, "domain", domain)


@dataclass(frozen=True)
class ClassifierRecord(Record):
    classes: tuple[Any, ...]


R = TypeVar("R", bound=Record)


def _plain(label: Any) -> Any:
    return label.item() if isinstance(label, np.number | np.bool_) else str(label)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _sealed(text: bytes) -> bytes:
    checksum = zlib.crc32(text)
    data = (checksum | (checksum ^ 0xFFFFFFFF) << 32).to_bytes(CHECK_BYTES, "little") + text
    return data.ljust(max(LEAST_BYTES, 1 << (len(data) - 1).bit_length()), b"\0")


def encode(record: Record, like: Tensor) -> Tensor:
    """In floats, since a moving average of integers is truncated."""
    bits = np.unpackbits(np.frombuffer(_sealed(record.text()), np.uint8), bitorder="little")
    with torch.inference_mode(False):  # which would not count writes to it
        return torch.from_numpy(bits).to(like.device, torch.promote_types(like.dtype, torch.float))


def decode(settings: Tensor, known: R) -> R:
    """The record in a buffer, which under `vmap` all members must share.

    What reads as in `known` is taken from it, so labels that JSON holds as text keep their type.
    """
    if settings.ndim != 1:
        raise ValueError(f"settings has shape {tuple(settings.shape)}; expected one axis.")
    members = dict.fromkeys(map(bytes, mapped_members(settings != 0).tolist()))
    distinct = [np.frombuffer(x, bool) for x in members]
    first, *others = (_opened(np.packbits(x, bitorder="little").tobytes(), known) for x in distinct)
    if others:
        ours, theirs = (json.loads(x.text()) for x in (first, others[0]))
        differences = [f"{k} {ours[k]} and {theirs[k]}" for k in ours if ours[k] != theirs[k]]
        raise ValueError(
            f"The members of an ensemble must share their settings, but have "
            f"{'; '.join(differences)}. Call such modules one by one."
        )
    return first


def _opened(data: bytes, known: R) -> R:
    text = data[CHECK_BYTES:].rstrip(b"\0")
    if data != _sealed(text):
        raise ValueError(
            "settings is damaged, or is an average of modules that differ in their kernel, "
            "structure, bounds, column names, classes or in which tensors they have. Average "
            "only modules that share these. Under DistributedDataParallel, give all ranks "
            "tensors of the same shapes."
        )
    if text == known.text():
        return known
    given = json.loads(text)
    if (found := given.pop("format")) != FORMAT:
        raise ValueError(f"settings has format {found}; upgrade torchparzen.")
    ours = json.loads(known.text())
    alike = {
        name: getattr(known, name) for name in given.keys() & ours if given[name] == ours[name]
    }
    return known.parse(given | alike)


def _stamp(settings: Tensor) -> tuple[int, list[float] | None]:
    """What changes with a buffer. Only its values show a write through ``.data``."""
    looks = settings.is_cpu and settings.ndim == 1 and is_eager()
    return version(settings), settings[: 8 * CHECK_BYTES].tolist() if looks else None


class RecordMemo(Generic[R]):
    """Spares a module from decoding its buffer, and so from waiting for a GPU, at every call."""

    def __init__(self, record: R, settings: Tensor, is_current: bool = True) -> None:
        self._own = settings
        # The last buffer that was read, which `functional_call` may have lent to the module.
        self._last = (settings, _stamp(settings) if is_current else None, record)
        self._keep(record)

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordMemo, (self.record, self._own, False)  # a copy counts its writes afresh

    def _keep(self, record: R) -> None:
        self.record, self._checksum = record, zlib.crc32(record.text())

    def read(self, settings: Tensor) -> R | None:
        """The record in the buffer, or None where values cannot be read."""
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
        record = decode(settings, self.record)
        self._last = (plain, stamp, record)
        if plain is self._own:
            self._keep(record)
        return record

    def matches(self, settings: Tensor) -> Tensor:
        """Whether the buffer holds `record`, found without reading it."""
        places = torch.arange(32, device=settings.device)
        return ((settings[:32] != 0).long() << places).sum() == self._checksum
