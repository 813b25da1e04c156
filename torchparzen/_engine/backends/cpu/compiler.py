"""Compile a job's task, and all that it calls, into one native routine."""

import ctypes
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any

from numba import types
from numba.core import ir, ir_utils
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, DefaultPassBuilder, Flags, compile_extra
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.core.untyped_passes import IRProcessing
from numba.extending import lower_builtin

from torchparzen._engine.backends.cpu.disk_cache import DiskCache
from torchparzen._engine.backends.cpu.job import COUNTER, PAUSED, STARTED, JobType, claim, view
from torchparzen._process import undisturbed

_NATIVE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

# Numba's passes for arrays, closures and literals, which kernels do not use and which take time.
_UNUSED_PASSES = {
    "generic_rewrites",
    "inline_closure_likes",
    "LiteralPropagation",
    "nopython_rewrites",
}
# For each function that is being compiled, the constants that it or its callees depend on.
_constants_read: list[set[str]] = [set()]
_parts: dict[tuple[Any, ...], list[tuple[dict[str, Any], Any]]] = {}


@register_pass(mutates_CFG=False, analysis_only=False)
class _InsertConstants(FunctionPass):
    """Replace ``job.name`` by its value where that is constant, so that dead branches vanish."""

    _name = "torchparzen_insert_constants"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        arguments = zip(state.func_ir.arg_names, state.args, strict=True)
        jobs = {name: kind.constants for name, kind in arguments if isinstance(kind, JobType)}
        for block in state.func_ir.blocks.values():
            for statement in block.find_insts(ir.Assign):
                read = statement.value
                is_attribute = isinstance(read, ir.Expr) and read.op == "getattr"
                if is_attribute and read.attr in (constants := jobs.get(read.value.name, ())):
                    statement.value = ir.Global(read.attr, constants[read.attr], read.loc)
                    _constants_read[-1].add(read.attr)
        state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)
        return True


class _Compiler(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_InsertConstants, IRProcessing)
        passes.passes = [x for x in passes.passes if x[0].name() not in _UNUSED_PASSES]
        passes.finalize()
        return [passes]


class _Part(JITCodeLibrary):
    """A function that is only ever inlined. Optimising each by itself would double the wait."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _compile_part(function: Any, arguments: tuple[types.Type, ...]) -> Any:
    flags: Any = Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.no_rewrites, flags.nrt, flags.error_model = False, False, "numpy"
    typing, target = cpu_target.typing_context, cpu_target.target_context
    part = _Part(target.codegen(), function.__qualname__)
    return compile_extra(typing, target, function, arguments, None, flags, {}, part, _Compiler)


def _specialised(function: Any, arguments: tuple[types.Type, ...]) -> Any:
    """A function for these types. Routines share it if they agree on the constants it reads."""
    constants = next((x.constants for x in arguments if isinstance(x, JobType)), {})
    key = (function, *(x.job_class if isinstance(x, JobType) else x for x in arguments))
    known = _parts.setdefault(key, [])
    found = next((part for part in known if part[0].items() <= constants.items()), None)
    if found is None:
        _constants_read.append({"dtype", "lanes"} & constants.keys())
        try:
            result = _compile_part(function, arguments)
        finally:
            names = _constants_read.pop()
        known.append(found := ({name: constants[name] for name in names}, result))
    _constants_read[-1].update(found[0])
    return found[1]


@cache
def _register(function: Any) -> None:
    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            arguments = tuple(map(types.unliteral, arguments))
            return _specialised(function, arguments).signature.return_type(*arguments)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = _specialised(function, signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, values)

    infer_global(function, types.Function(Template))
    lower_builtin(function, types.VarArg(types.Any))(emit)


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Make a function callable from routines. Each inlines it."""
    _register(function)
    return function


def _work(shared: Any) -> None:
    worker = claim(shared, STARTED, 1)
    while worker < shared.workers:
        first = claim(shared, COUNTER, shared.run_length)
        for task in range(first, min(first + shared.run_length, shared.stop)):
            shared.task(view(shared, worker, task // shared.tasks), task % shared.tasks)
        if first + shared.run_length >= shared.stop or claim(shared, PAUSED, 0):
            return


@dataclass(frozen=True, eq=False)
class Routine:
    job_class: type
    constants: dict[str, Any]
    native: CFunc  # keeps the code alive
    address: int
    call: Any  # takes the address of a job's slots


@cache
def _compile(job_class: type, **constants: Any) -> Routine:
    for function in filter(callable, constants.values()):
        compiled(function)
    labels = {name: getattr(value, "__qualname__", value) for name, value in constants.items()}
    variant = repr((job_class.__qualname__, labels)).encode()
    name = f"job_{hashlib.sha256(variant).hexdigest()[:16]}"
    JobType.known[name] = job_class, constants

    work = FunctionType(_work.__code__, globals())
    work.__qualname__ = name  # so that each variant's symbols are its own
    options = {"_nrt": False, "error_model": "numpy"}
    native: Any = CFunc(work, ((JobType(name),), types.none), {}, options, _Compiler)  # type: ignore[arg-type]
    native._cache = DiskCache(name, cpu_target.target_context.codegen().magic_tuple())
    native.compile()
    return Routine(job_class, constants, native, native.address, _NATIVE(native.address))


@cache
def routine(job_class: type, **constants: Any) -> Routine:
    """The routine for a job with these values of its constant fields."""
    # The second cache serves those that waited for another thread, or were interrupted.
    return undisturbed(lambda: _compile(job_class, **constants))
