"""Compile a job's task, and all that it calls, into one native routine."""

import ctypes
import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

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

from torchparzen._engine.backends.cpu.job import JobType, claim_tasks, view

_NATIVE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
Function = TypeVar("Function", bound=Callable[..., Any])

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


def compiled(function: Function) -> Function:
    """Make a function callable from routines. Each inlines it."""
    _register(function)
    return function


def _work(shared: Any, worker: int) -> None:
    while True:
        first = claim_tasks(shared)
        if first >= shared.stop:
            return
        for task in range(first, min(first + shared.run_length, shared.stop)):
            shared.task(view(shared, worker, task // shared.tasks), task % shared.tasks)


@cache
def _source_digest() -> bytes:
    """Numba's cache watches one file; a routine is built from several."""
    engine = Path(__file__).parents[2]
    files = [*engine.glob("*.py"), *engine.glob("backends/*.py"), *engine.glob("backends/cpu/*.py")]
    files.append(engine.parent / "_kernels.py")
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).digest()


def with_cache(compiler: Any) -> Any:
    with suppress(RuntimeError):  # no folder is writable: compile in every process
        compiler.enable_caching()
    return compiler


@dataclass(frozen=True, eq=False)
class Routine:
    job_class: type
    constants: dict[str, Any]
    native: CFunc  # keeps the code alive
    call: Any  # takes the address of a job's slots, and a worker's number


@cache
def routine(job_class: type, **constants: Any) -> Routine:
    """The routine for a job with these values of its constant fields."""
    labels = {name: getattr(value, "__qualname__", value) for name, value in constants.items()}
    variant = repr((job_class.__qualname__, labels)).encode()
    name = f"job_{hashlib.sha256(_source_digest() + variant).hexdigest()[:16]}"
    JobType.known[name] = job_class, constants

    # Under a name of its own each variant gets its own cache file, so processes cannot collide.
    work = FunctionType(_work.__code__, globals())
    work.__qualname__ = name
    signature = ((JobType(name), types.int64), types.none)
    options = {"_nrt": False, "error_model": "numpy"}
    native = with_cache(CFunc(work, signature, {}, options, _Compiler))  # type: ignore[arg-type]
    native.compile()
    return Routine(job_class, constants, native, _NATIVE(native.address or 0))
