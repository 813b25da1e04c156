"""Keep the processes of a group in step, so that an error on one is raised on all.

A collective operation waits for ever for a process that has raised instead of joining it. So the
processes first *meet*: each sends a record of one fixed size, which names the step that it is at.
One that has failed can always send such a record, without knowing what the others are about to do.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchparzen._compat import outside_transforms

CARRIED_BYTES = 504  # a tensor this small travels in the record, and needs no second operation
FAILED = -1  # no step's checksum


def _control_device(group: dist.ProcessGroup | None) -> torch.device:
    """One that the group serves. It cannot be the samples', as reading them may be what fails."""
    kinds = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return torch.device("cpu" if "cpu" in kinds else kinds[0])


class Lockstep:
    """One call's way to the other processes."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "torchparzen.distributed needs a process group; start the script with torchrun and "
                "call torch.distributed.init_process_group first."
            )
        if group is dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(
                f"Rank {dist.get_rank()} is not in this group; only its members may make the call."
            )
        if not isinstance(group, dist.ProcessGroup | None):
            raise TypeError(
                f"group is a {type(group).__name__}, but must be a process group, such as a "
                "mesh's get_group(). Labels of rows go in groups."
            )
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        self.call: int | None = None  # a number for the call, once the processes have agreed on one
        self._device, self._may_tell = _control_device(group), False

    @contextmanager
    def together(self) -> Iterator[None]:
        """Every process leaves this block normally, or every one raises."""
        self._may_tell = True
        try:
            yield
            self.meet("the end of a pass")
        except Exception as error:
            if self._may_tell:
                is_input = isinstance(error, ValueError | TypeError)
                with outside_transforms():
                    self._exchange(FAILED, None)
                    self.gather_objects((is_input, f"{type(error).__name__}: {error}"))
            raise

    def meet(self, step: str, carried: Tensor | None = None) -> Tensor:
        """Raise unless all are at this step. Gives the bytes that each `carried`, as rows."""
        step = step if self.call is None else f"{step} in call {self.call}"
        records = self._exchange(code := zlib.crc32(step.encode()), carried)
        codes = records[:, :8].view(torch.int64)[:, 0].tolist()
        if codes == [code] * self.size:
            return records[:, 8:]
        reports = self.gather_objects(step)
        self._may_tell = False
        ranks = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        if FAILED in codes:
            rank, (is_input, cause) = ranks[first := codes.index(FAILED)], reports[first]
            if is_input:
                raise ValueError(f"Rank {rank} has bad input. {cause}")
            raise RuntimeError(f"Rank {rank} failed. {cause}")
        other = next(index for index, found in enumerate(codes) if found != codes[0])
        raise RuntimeError(
            f"Rank {ranks[0]} is at {reports[0]}, but rank {ranks[other]} is at {reports[other]}. "
            "All ranks must make the same calls in the same order, and call backward on the same."
        )

    def collective(self, operation: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        """Only straight after a meeting. If this itself fails, there is no way to tell anyone."""
        self._may_tell = False
        operation(*arguments, group=self.group, **keywords)
        self._may_tell = True

    def gather_objects(self, value: Any) -> list[Any]:
        values = [None] * self.size
        self.collective(dist.all_gather_object, values, value)
        return values

    def _exchange(self, code: int, carried: Tensor | None) -> Tensor:
        record = torch.zeros(8 + CARRIED_BYTES, dtype=torch.uint8, device="cpu")
        record[:8].view(torch.int64).fill_(code)
        if carried is not None:
            record[8 : 8 + carried.nbytes].view(carried.dtype).copy_(carried.detach().flatten())
        records = record.new_empty((self.size, len(record)), device=self._device)
        self.collective(dist.all_gather, list(records), record.to(self._device))
        return records.cpu()
