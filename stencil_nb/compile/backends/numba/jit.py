"""From generated source to the address of machine code, through caches in memory and on disk."""

import functools
import hashlib
import inspect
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
from llvmlite import binding
from numba.core import compiler

from stencil_nb.compile.backends.numba import support
from stencil_nb.compile.backends.numba.support import layout
from stencil_nb.compile.cache import cache_folder, save

_FAST_MATH = {"contract", "arcp", "reassoc"}


@dataclass(frozen=True)
class Compiled:
    address: int
    dispatcher: Any
    """Keeps the machine code alive."""


_loaded: dict[tuple[str, bool, str], Compiled] = {}


class _NoAlias(compiler.Compiler):
    """Different buffers never overlap. LLVM does not vectorise wide kernels unless it is told."""

    def define_pipelines(self) -> Any:
        self.state.flags.noalias = True
        return super().define_pipelines()


def compile_function(source: str, fast_math: bool, function: str = "generated") -> tuple[Compiled, float]:
    """The machine code for one function, and the seconds spent making or loading it."""
    text = _bare(source)
    key = text, fast_math, function
    if key in _loaded:
        return _loaded[key], 0.0
    start = time.perf_counter()
    name = "stencil_nb_" + fingerprint([text, function, str(fast_math)])[:32]
    path = cache_folder() / f"{name}.py"
    try:
        if not path.exists():  # Numba caches only functions from a file, and only while that stays untouched.
            save(path, text.encode())
        compiled = _compile(name, path, *key, cache=True)
    except numba.core.errors.NumbaError:
        raise
    except Exception:  # A cache that is read-only, full or damaged costs only a compile.
        compiled = _compile(name, path, *key, cache=False)
    return _loaded.setdefault(key, compiled), time.perf_counter() - start


def compile_routine(name: str) -> tuple[Compiled, float]:
    """A function of `support/sweeping.py`."""
    return compile_function(_sweeping(), False, name)


@functools.cache
def _sweeping() -> str:
    """Numba cannot read a class's attributes, so the positions of the cells are written in."""
    source = Path(support.__file__).with_name("sweeping.py").read_text(encoding="utf-8")
    return re.sub(r"\b([A-Z][a-z]+)\.([A-Z_]+)\b", lambda cell: str(attrgetter(cell[0])(layout)), source)


def fingerprint(sources: list[str]) -> str:
    """It changes with the machine code that these would give here."""
    return hashlib.sha256(repr((_environment(), *map(_bare, sources))).encode()).hexdigest()


def _bare(source: str) -> str:
    """Neither the user's quoted lines nor a kernel's number make different code."""
    return re.sub(r"\Adef \w+", "def generated", re.sub(r"^ *#.*\n", "", source, flags=re.MULTILINE))


@functools.lru_cache(maxsize=64)
def assembly(source: str) -> str:
    """It is compiled afresh, because Numba's cache does not keep this."""
    dispatcher = _compile(
        "stencil_nb_assembly", Path("<assembly>"), _bare(source), False, "generated", cache=False
    ).dispatcher
    (text,) = dispatcher.inspect_asm().values()
    lines = (line for line in text.splitlines() if not re.match(r"\s+\.", line))
    return re.sub(r"_ZN\w+", source.split("(")[0].removeprefix("def "), "\n".join(lines)) + "\n"


@functools.cache
def _environment() -> str:
    sources = [
        path.read_text(encoding="utf-8") for path in sorted(Path(support.__file__).parent.glob("*.py"))
    ]
    processor = (
        binding.get_process_triple(),
        binding.get_host_cpu_name(),
        binding.get_host_cpu_features().flatten(),
    )
    return repr((sys.version, numba.__version__, llvmlite.__version__, processor, sources))


def _compile(name: str, path: Path, text: str, fast_math: bool, function: str, cache: bool) -> Compiled:
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(support.NAMES)
    exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    python = getattr(module, function)
    signature = numba.none(
        *(parameter.annotation for parameter in inspect.signature(python).parameters.values())
    )
    dispatcher = numba.njit(
        signature,
        cache=cache,
        pipeline_class=_NoAlias if "Memory(" in text else compiler.Compiler,
        error_model="numpy",
        fastmath=fast_math and _FAST_MATH,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        _nrt=False,
    )(python)
    (result,) = dispatcher.overloads.values()
    return Compiled(result.library.get_pointer_to_function(result.fndesc.llvm_func_name), dispatcher)
