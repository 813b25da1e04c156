"""Spare Triton's interpreter the bookkeeping that it repeats. Its arithmetic is left alone."""

import dataclasses

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def speed_up(monkeypatch):
    _patch_the_language_once(monkeypatch)
    _remember_types(monkeypatch)
    _leave_equal_operands_alone(monkeypatch)
    # Triton repeats each integer operation in 64 bits, for an assertion that only `debug` makes.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)


def _patch_the_language_once(monkeypatch):
    """Triton patches it at every call of a function, and restores it after every launch."""
    patched, patch = set(), interpreter._patch_lang

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)


def _remember_types(monkeypatch):
    dtypes, find_dtype = {}, interpreter._get_np_dtype
    blocks, build_block = {}, tl.block_type.__init__
    tensors, build_tensor = {}, tl.tensor.__init__

    def numpy_dtype(kind):
        if kind.name not in dtypes:
            dtypes[kind.name] = find_dtype(kind)
        return dtypes[kind.name]

    def block(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in blocks or not all(type(size) is int for size in key[1:]):
            build_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            build_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    monkeypatch.setattr(interpreter, "_get_np_dtype", numpy_dtype)
    monkeypatch.setattr(tl.block_type, "__init__", block)
    monkeypatch.setattr(tl.tensor, "__init__", tensor)


def _leave_equal_operands_alone(monkeypatch):
    broadcast, cast = TritonSemantic.broadcast_impl_value, TritonSemantic._cast_to_computation_type

    def broadcast_if_unequal(self, lhs, rhs):
        if lhs.type.name == rhs.type.name:
            return lhs, rhs
        return broadcast(self, lhs, rhs)

    def cast_if_unequal(self, value, dtype):
        if type(value) is tl.tensor and value.dtype is dtype:
            return value
        return cast(self, value, dtype)

    monkeypatch.setattr(TritonSemantic, "broadcast_impl_value", broadcast_if_unequal)
    monkeypatch.setattr(TritonSemantic, "_cast_to_computation_type", cast_if_unequal)
