"""From generated source to the address of machine code, through caches in memory and on disk."""

import ast
import functools
import hashlib
import inspect
import pickle
import re
import sys
import time
import types
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import compiler
from numba.core.registry import cpu_target

from stencil_nb.compile.backends.numba import support
from stencil_nb.compile.backends.numba.support import strided, table_layout
from stencil_nb.compile.errors import Decline
from stencil_nb.system.cache import cached
from stencil_nb.system.locks import COMPILER_LOCK, uninterrupted

_GENERATED = "generated"
"""The name under which every kernel and driver is compiled. A routine of `sweeping.py` keeps its own."""
_FAST_MATH = {"contract", "arcp", "reassoc"}
_SETTINGS = "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "USING_SVML", "DEBUGINFO_DEFAULT"
"""Those of Numba that change the machine code."""


@dataclass(frozen=True)
class Compiled:
    address: int
    library: Any
    """Keeps the machine code alive."""


_loaded: dict[tuple[str, bool, str], Compiled] = {}


class _NoAlias(compiler.Compiler):
    """Different buffers never overlap. LLVM does not vectorise wide kernels unless it is told."""

    def define_pipelines(self) -> Any:
        self.state.flags.noalias = True
        return super().define_pipelines()


def compile_function(source: str, fast_math: bool, function: str = _GENERATED) -> tuple[Compiled, float]:
    """The machine code for one function, and the seconds spent making or loading it."""
    text = _bare(source)
    key = text, fast_math, function
    if key in _loaded:
        return _loaded[key], 0.0
    start = time.perf_counter()
    with COMPILER_LOCK:
        if key not in _loaded:
            library, symbol = _from_disk_or_afresh(*key)
            _loaded[key] = Compiled(library.get_pointer_to_function(symbol), library)
    return _loaded[key], time.perf_counter() - start


def _from_disk_or_afresh(text: str, fast_math: bool, function: str) -> tuple[Any, str]:
    """Numba's own cache has no checksums and no limit, and moves to other folders when it cannot write."""
    name = "stencil_nb_" + fingerprint([text, function, str(fast_math)])[:32]
    fresh: list[tuple[Any, str]] = []

    def make() -> bytes:
        library, symbol = _compile(name, text, fast_math, function)
        assert not library.has_dynamic_globals, "an address of this process is in the code"
        fresh.append((library, symbol))
        with uninterrupted():
            return pickle.dumps((library.serialize_using_object_code(), symbol))

    state, symbol = pickle.loads(cached(name, "numba", make))
    if fresh:
        return fresh[0]
    with uninterrupted():
        cpu_target.target_context.refresh()  # It defines the symbols that the code may call.
        return cpu_target.target_context.codegen().unserialize_library(state), symbol


def compile_routine(name: str) -> tuple[Compiled, float]:
    """A function of `support/sweeping.py`."""
    return compile_function(_sweeping(), False, name)


@functools.cache
def _sweeping() -> str:
    return Path(support.__file__).with_name("sweeping.py").read_text(encoding="utf-8")


class _InlineCells(ast.NodeTransformer):
    """Numba cannot read a class's attributes, so `Job.LOW` and its like become the numbers that they name."""

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return ast.copy_location(ast.Constant(attrgetter(ast.unparse(node))(table_layout)), node)


def fingerprint(sources: list[str]) -> str:
    """It changes with the machine code that these would give here."""
    return hashlib.sha256(repr((_environment(), *map(_bare, sources))).encode()).hexdigest()


def _bare(source: str) -> str:
    """Neither the user's quoted lines nor a kernel's number make different code."""
    return re.sub(r"\Adef \w+", f"def {_GENERATED}", re.sub(r"^ *#.*\n", "", source, flags=re.MULTILINE))


@functools.lru_cache(maxsize=64)
def assembly(source: str) -> str:
    """It is compiled afresh, because the cache does not keep this."""
    with COMPILER_LOCK, uninterrupted():
        text = _compile("stencil_nb_assembly", _bare(source), False, _GENERATED)[0].get_asm_str()
    lines = (line for line in text.splitlines() if not re.match(r"\s+\.", line))
    return re.sub(r"_ZN\w+", source.split("(")[0].removeprefix("def "), "\n".join(lines)) + "\n"


@functools.cache
@uninterrupted()
def _environment() -> str:
    files = [Path(__file__), *sorted(Path(support.__file__).parent.rglob("*.py"))]
    versions = sys.version, np.__version__, numba.__version__, llvmlite.__version__
    settings = [getattr(numba.config, name, None) for name in _SETTINGS]
    processor = cpu_target.target_context.codegen().magic_tuple()
    return repr((versions, settings, processor, [path.read_text(encoding="utf-8") for path in files]))


@uninterrupted()
def _compile(name: str, text: str, fast_math: bool, function: str) -> tuple[Any, str]:
    """Numba's library and the function's symbol, which holds `name` and so is unlike any other."""
    if getattr(numba.config, "DISABLE_JIT", False):
        raise Decline("NUMBA_DISABLE_JIT has switched Numba's compiler off")
    module = types.ModuleType(name)
    vars(module).update(support.NAMES)
    code = text if function == _GENERATED else _InlineCells().visit(ast.parse(text))
    exec(compile(code, "<stencil_nb numba>", "exec", dont_inherit=True), vars(module))
    python = getattr(module, function)
    kinds = [parameter.annotation for parameter in inspect.signature(python).parameters.values()]
    takes_buffers = any(isinstance(kind, strided.Memory) for kind in kinds)
    sys.modules[name] = module
    try:
        dispatcher = numba.njit(
            numba.none(*kinds),
            pipeline_class=_NoAlias if takes_buffers else compiler.Compiler,
            error_model="numpy",
            fastmath=fast_math and _FAST_MATH,
            no_cpython_wrapper=True,
            no_cfunc_wrapper=True,
            _nrt=False,
        )(python)
    finally:
        del sys.modules[name]
    (result,) = dispatcher.overloads.values()
    return result.library, result.fndesc.llvm_func_name
