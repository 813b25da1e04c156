"""Notice that a module's buffers were overwritten by buffers of other shapes.

DistributedDataParallel joins rank 0's buffers end to end and copies them over those of the other
ranks. It does not compare their shapes, so a rank with more samples would keep a mixture of rows.
A module's first buffer is therefore a checksum of the shapes of the others. Being first, it
arrives whole whatever follows it.
"""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from torchparzen.nn._record import as_bits, starts_with

LAYOUT = "_layout"  # the buffer's name. A state does not hold it.


def layout_checksum(buffers: Mapping[str, Tensor | None]) -> int:
    shapes = [tuple(x.shape) for name, x in buffers.items() if x is not None and name != LAYOUT]
    return zlib.crc32(repr(shapes).encode())


def layout_buffer(checksum: int, like: Tensor) -> Tensor:
    return as_bits(checksum.to_bytes(4, "little"), like)


def require_layout(buffer: Tensor, checksum: int) -> None:
    if not starts_with(buffer, checksum):
        raise ValueError(
            "This module's buffers were overwritten by those of a module with other shapes. Under "
            "DistributedDataParallel every rank gets the samples of rank 0, so all need as many "
            "rows, in each class, and the same weights and factors. Load the state of rank 0 on "
            "every rank before wrapping, or use torchparzen.distributed to divide the samples."
        )


def in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
