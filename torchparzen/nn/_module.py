"""What both modules do under torch's machinery: keep a record, move, replicate and load."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchparzen._compat import readable
from torchparzen.nn._layout import (
    LAYOUT,
    in_process_group,
    layout_buffer,
    layout_checksum,
    require_layout,
)
from torchparzen.nn._record import Record, RecordMemo, encode, starts_with
from torchparzen.nn._resizing import can_take, ready_parameter, restored_on_error, room_for
from torchparzen.nn._state import Entries, Update


class RecordedModule[R: Record](nn.Module):
    """A module whose `settings` buffer is the one source of all that is not a number."""

    settings: Tensor
    _memo: RecordMemo[R]
    _is_replica = False  # DataParallel makes a replica for each device at every call
    _layout_checksum = -1  # what this module wrote to its layout buffer

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a buffer, as in `torch.nn.Module`.

        The buffers are kept in one order, whatever the order in which they were added, because
        torch pairs them by position when it averages or broadcasts modules.

        Parameters
        ----------
        name : str
            The attribute that is to hold it.
        tensor : Tensor or None
            Its value.
        persistent : bool
            Whether it is a part of the module's state.
        """
        super().register_buffer(name, tensor, persistent)
        self._sort_buffers()
        if not self._is_replica:
            self._note_layout(is_forced=name == "settings")

    def _sort_buffers(self) -> None:
        buffers = self._buffers

        def place(name: str) -> tuple[bool, bool, bool, str]:
            # `torch.export` miscounts the buffers that come after a None.
            return buffers[name] is None, name != LAYOUT, name == "settings", name

        for name in sorted(buffers, key=place):
            buffers[name] = buffers.pop(name)

    def _note_layout(self, is_forced: bool) -> None:
        """Write the layout buffer afresh if a shape has changed, or in any case if forced."""
        settings, checksum = self._buffers.get("settings"), layout_checksum(self._buffers)
        if settings is not None and (is_forced or checksum != self._layout_checksum):
            super().register_buffer(LAYOUT, layout_buffer(checksum, settings), persistent=False)
            self._layout_checksum = checksum
            self._sort_buffers()

    def _check_layout(self) -> None:
        buffer = getattr(self, LAYOUT)
        if in_process_group() and readable(buffer):
            require_layout(buffer, self._layout_checksum)

    def _hold(self, record: R, like: Tensor) -> None:
        """Write the record to the `settings` buffer, on the device of `like`."""
        self.register_buffer("settings", encode(record, like))
        self._memo = RecordMemo(record, self.settings)

    def _record_for_call(self) -> tuple[R, Tensor | None]:
        """The record and None; or, where values cannot be read, the last record and a tensor that
        says whether it still holds."""
        memo = self._memo
        if self._is_replica:
            return memo.record, None
        settings: Any = self._buffers.get("settings")  # much faster than the attribute
        if (record := memo.read(settings, self._check_layout)) is not None:
            return record, None
        holds = memo.matches(settings)
        if in_process_group():
            holds = holds & starts_with(getattr(self, LAYOUT), self._layout_checksum)
        return memo.record, holds

    def _record(self) -> R:
        return self._memo.read(self.settings, self._check_layout) or self._memo.record

    def _last_record(self) -> R:
        """The record, or if the buffer is damaged the one before, so that a state can mend it."""
        with contextlib.suppress(ValueError):
            return self._record()
        return self._memo.record

    def _replicate_for_data_parallel(self) -> Self:
        record, replica = self._record(), super()._replicate_for_data_parallel()
        replica._memo, replica._is_replica = RecordMemo(record, self.settings), True
        return replica

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def in_float32_at_least(tensor: Tensor) -> Tensor:
            # Half precision would destroy the data, and is computed in float32 anyway.
            moved = fn(tensor)
            narrowed = moved.element_size() < min(4, tensor.element_size())
            return tensor.to(moved.device) if narrowed else moved

        before, record = self.settings, None
        with contextlib.suppress(ValueError):  # a damaged buffer stays so
            record = self._record()
        super()._apply(in_float32_at_least, recurse)
        if record is not None and self.settings is not before:
            self._hold(record, self.settings)  # `to_empty` keeps no values
        return self

    def _update_from(self, entries: Entries, assign: bool) -> Update:
        raise NotImplementedError

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load a state, which may hold another number of samples than the module does.

        Parameters
        ----------
        state_dict : mapping from str to Tensor
            What ``state_dict`` gave for a module with the same kernel and number of features.
        strict : bool
            Whether missing or unexpected keys are an error.
        assign : bool
            Whether to take the state's tensors, with their dtype and device, instead of copies.

        Returns
        -------
        NamedTuple
            Its ``missing_keys`` and ``unexpected_keys`` are lists of names.

        Raises
        ------
        RuntimeError
            If the state does not suit the module, which is then left as it was.
        """
        with restored_on_error(self):
            return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        # Being the last hook, it sees the state as the user's hooks leave it. Torch then copies.
        memo = self._memo
        with self.register_load_state_dict_pre_hook(type(self)._prepare_to_load):
            super()._load_from_state_dict(*arguments, **keywords)
        if self._memo is not memo:
            self._memo = RecordMemo(self._memo.record, self.settings)
            self._note_layout(is_forced=True)

    def _checked_update(self, state: Entries, prefix: str, assign: bool) -> Update:
        entries = {key[len(prefix) :]: x for key, x in state.items() if key.startswith(prefix)}
        try:
            with torch.inference_mode(False), torch.no_grad():
                return self._update_from(entries, assign)
        except (TypeError, ValueError) as error:
            name = repr(prefix[:-1]) if prefix else type(self).__name__
            raise RuntimeError(f"The state of {name} is refused: {error}") from None

    def _prepare_to_load(self, state: Entries, prefix: str, *arguments: Any) -> None:
        """Check a state, bring it to the present format, and give each tensor its new shape."""
        metadata, _, missing, *_ = arguments
        assign = metadata.get("assign_to_params_buffers", False)
        record, tensors, absent = self._checked_update(state, prefix, assign)
        for name, inner in self.named_modules(prefix=prefix[:-1]):
            # Refuse now what would be refused later, unless a hook may still mend it.
            is_hooked = bool(inner._load_state_dict_pre_hooks)
            if inner is not self and isinstance(inner, RecordedModule) and not is_hooked:
                inner._checked_update(state, f"{name}.", assign)

        missing += [prefix + name for name in absent if getattr(self, name) is None]
        if record is not None:
            state.pop(prefix + "_extra_state", None)  # where format 1 kept the classes
            like = next((x for x in tensors.values() if x is not None and assign), self.settings)
            tensors = tensors | {"settings": encode(record, like)}
        for name, tensor in tensors.items():
            if tensor is None:
                setattr(self, name, None)
            elif self._parameters.get(name) is not None:
                state[prefix + name] = ready_parameter(getattr(self, name), tensor, assign)
                if assign:
                    setattr(self, name, state[prefix + name])
            elif name in self._buffers or name in self._parameters:
                state[prefix + name] = tensor
                if not can_take(getattr(self, name), tensor):
                    setattr(self, name, room_for(tensor, name in self._parameters))
        if record is not None:
            self._memo = RecordMemo(record, self.settings)
