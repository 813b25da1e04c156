"""What both modules do under torch's machinery: keep a record, move, replicate and load."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchparzen.nn._record import Record, RecordMemo, encode
from torchparzen.nn._state import Entries, Update


class RecordedModule[R: Record](nn.Module):
    """A module whose `settings` buffer is the one source of all that is not a number."""

    settings: Tensor
    _memo: RecordMemo[R]
    _is_copy_for_one_call = False  # as DataParallel makes them

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """As in any module, but the buffers keep one order, whatever the module's history.

        Averaging and broadcasting pair them by position, and `torch.export` miscounts those
        that come after a None. Last of the rest, `settings` shows if any before it was too short.
        """
        super().register_buffer(name, tensor, persistent)
        buffers = self._buffers
        for key in sorted(buffers, key=lambda x: (buffers[x] is None, x == "settings", x)):
            buffers[key] = buffers.pop(key)

    def _hold(self, record: R, like: Tensor) -> None:
        self.register_buffer("settings", encode(record, like))
        self._memo = RecordMemo(record, self.settings)

    def _record_for_call(self) -> tuple[R, Tensor | None]:
        """The record; and, if the buffer could not be read, whether that is the one it holds."""
        memo = self._memo
        if self._is_copy_for_one_call:
            return memo.record, None
        record = memo.read(self.settings)
        return (memo.record, memo.matches(self.settings)) if record is None else (record, None)

    def _record(self) -> R:
        return self._memo.read(self.settings) or self._memo.record

    def _last_record(self) -> R:
        """The record, or if the buffer is damaged the one before, so that a state can mend it."""
        with contextlib.suppress(ValueError):
            return self._record()
        return self._memo.record

    def _replicate_for_data_parallel(self) -> Self:
        record, replica = self._record(), super()._replicate_for_data_parallel()
        replica._memo, replica._is_copy_for_one_call = RecordMemo(record, self.settings), True
        return replica

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def in_single_at_least(tensor: Tensor) -> Tensor:
            # Half precision would destroy the data, and is computed in float32 anyway.
            moved = fn(tensor)
            narrowed = moved.element_size() < min(4, tensor.element_size())
            return tensor.to(moved.device) if narrowed else moved

        before, record = self.settings, None
        with contextlib.suppress(ValueError):  # a damaged buffer stays so
            record = self._record()
        super()._apply(in_single_at_least, recurse)
        if record is not None and self.settings is not before:
            self._hold(record, self.settings)  # `to_empty` keeps no values
        return self

    def _update_from(self, entries: Entries, assign: bool) -> Update:
        raise NotImplementedError

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As in any module, but sizes follow the state, and an error leaves all as it was."""
        with _restored_on_error(self):
            return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        # As the last hook it sees the state as the user's hooks leave it. Torch then copies.
        memo = self._memo
        with self.register_load_state_dict_pre_hook(type(self)._prepare):
            super()._load_from_state_dict(*arguments, **keywords)
        if self._memo is not memo:
            self._memo = RecordMemo(self._memo.record, self.settings)

    def _checked_update(self, state: Entries, prefix: str, assign: bool) -> Update:
        entries = {key[len(prefix) :]: x for key, x in state.items() if key.startswith(prefix)}
        try:
            with torch.inference_mode(False), torch.no_grad():
                return self._update_from(entries, assign)
        except (TypeError, ValueError) as error:
            name = repr(prefix[:-1]) if prefix else type(self).__name__
            raise RuntimeError(f"The state of {name} is refused: {error}") from None

    def _prepare(self, state: Entries, prefix: str, *arguments: Any) -> None:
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
                state[prefix + name] = _ready_parameter(getattr(self, name), tensor, assign)
                if assign:
                    setattr(self, name, state[prefix + name])
            elif name in self._buffers or name in self._parameters:
                state[prefix + name] = tensor
                if not _can_take(getattr(self, name), tensor):
                    setattr(self, name, _room_for(tensor, name in self._parameters))
        if record is not None:
            self._memo = RecordMemo(record, self.settings)


def _can_take(old: Tensor | None, new: Tensor) -> bool:
    if old is None or old.shape != new.shape or old.dtype != new.dtype:
        return False
    return not old.is_inference() and 0 not in old.stride()


def _room_for(tensor: Tensor, is_learned: bool = False) -> Tensor:
    with torch.inference_mode(False):
        room = torch.zeros_like(tensor, memory_format=torch.contiguous_format)
        return nn.Parameter(room) if is_learned else room


def _ready_parameter(parameter: Tensor, new: Tensor, assign: bool) -> Tensor:
    """Let a parameter take a new value, and give the entry from which torch is to load it."""
    if not assign:
        if not _can_take(parameter, new):
            _rebind(parameter, _room_for(new))
        return new
    if parameter.device == new.device and type(parameter.data) is type(new) is Tensor:
        _rebind(parameter, new)
        return parameter
    return nn.Parameter(new, parameter.requires_grad)


def _rebind(parameter: Tensor, data: Tensor) -> None:
    """Keep the object, so that an optimiser made earlier still holds it."""
    parameter.grad = None
    # Only a change of dtype makes autograd forget the shape that an earlier graph saw.
    parameter.data = data.new_empty(0, dtype=torch.float16)
    parameter.data = data


@contextlib.contextmanager
def _restored_on_error(root: nn.Module) -> Iterator[None]:
    """Torch reports missing and unexpected keys only after it has loaded the others."""
    tables: list[Any] = [x for m in root.modules() for x in (vars(m), m._parameters, m._buffers)]
    contents = [dict(table) for table in tables]
    gradients = [(x, x.data, x.grad) for x in root.parameters()]
    values = [(x.data, x.detach().clone()) for x in (*root.parameters(), *root.buffers())]
    try:
        yield
    except BaseException:
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
        for parameter, data, gradient in gradients:
            if type(data) is Tensor and not data.is_meta and not parameter.is_set_to(data):
                _rebind(parameter, data)
                parameter.grad = gradient
        for data, value in values:
            if _can_take(data, value):  # any other has not been written to
                data.copy_(value)
        raise
