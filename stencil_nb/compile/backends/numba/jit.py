"""From generated source to the address of machine code, through caches in memory and on disk.

The unit is one function: a stage, a driver or a routine. Its key is its *canonical* text, without comments
and with its variables numbered. So equal stages compile once, and an edit compiles only what it changes.
"""

import ast
import ctypes
import functools
import hashlib
import keyword
import re
import time
from pathlib import Path

import llvmlite

from stencil_nb.compile.backends.numba.llvm import libraries, machine_code
from stencil_nb.compile.backends.numba.llvm.expressions import TYPES
from stencil_nb.compile.backends.numba.llvm.functions import lower, support_functions
from stencil_nb.compile.backends.numba.llvm.machine_code import Effort
from stencil_nb.compile.backends.numba.llvm.processor import Processor, host
from stencil_nb.system.cache import cache_get, cached
from stencil_nb.system.pacing import give_way

_COMMENT = re.compile(r"^ *#.*\n", re.MULTILINE)
_VARIABLE = re.compile(r'"[^"]*"|(?<![\w.])[^\W\d]\w*(?![\w(])')
_KEPT_WORDS = {word: word for word in (*keyword.kwlist, *TYPES, "np", "libm")}
_NUMPY_CALL = re.compile(r"\bnp\.(\w+)\(")

_loaded: dict[tuple[str, bool], int] = {}


def canonical(source: str) -> str:
    names = dict(_KEPT_WORDS)

    def renamed(found: re.Match[str]) -> str:
        word = found[0]
        return word if word[0] == '"' else names.setdefault(word, f"v{len(names)}")

    return _VARIABLE.sub(renamed, "def generated" + _COMMENT.sub("", source[source.index("(") :]))


def compile_function(source: str, fast_math: bool) -> tuple[int, float]:
    """The address of a stage's or a driver's machine code, and the seconds spent making or loading it."""
    return _address(canonical(source), fast_math)


def compile_routine(name: str) -> tuple[int, float]:
    """The same for a function of `support/sweeping.py`."""
    return _address(name, False)


def _address(text: str, fast_math: bool) -> tuple[int, float]:
    give_way()
    if (text, fast_math) in _loaded:
        return _loaded[text, fast_math], 0.0
    start, symbol = time.perf_counter(), f"stencil_nb_{fingerprint(text, fast_math)}"
    if (code := cache_get(symbol, "numba")) is None:
        function = _parsed(text)
        module = lower(function, symbol, host(), fast_math)  # It gives way, so the cache's lock comes after.
        code = cached(symbol, "numba", lambda: _compile(module, _effort(function)))
    names = set(_NUMPY_CALL.findall(text))
    externals = {libraries.symbol_of(name): ctypes.addressof(libraries.loops_of(name)) for name in names}
    _loaded[text, fast_math] = address = machine_code.load(code, symbol, externals)
    return address, time.perf_counter() - start


def _compile(module: str, effort: Effort) -> bytes:
    return machine_code.object_code(module, host(), effort)


def _parsed(text: str) -> ast.FunctionDef:
    function = support_functions()[text] if text.isidentifier() else ast.parse(text).body[0]
    assert isinstance(function, ast.FunctionDef)
    return function


def _effort(function: ast.FunctionDef) -> Effort:
    if function.args.kwonlyargs or function.name in support_functions():
        return Effort.REGISTERS
    loops = (node for node in ast.walk(function) if isinstance(node, ast.While))
    has_launch = ({getattr(part, "id", None) for part in ast.walk(loop)} >= {"launch"} for loop in loops)
    return Effort.LEAST if all(has_launch) else Effort.LOOPS


def fingerprint(*parts: object) -> str:
    """It changes with these, and with all else that shapes machine code here."""
    return hashlib.sha256(repr((_environment(), parts)).encode()).hexdigest()[:32]


@functools.cache
def _environment() -> str:
    folder = Path(__file__).parent
    files = [
        Path(__file__),
        *sorted(path for part in ("llvm", "support") for path in (folder / part).rglob("*.py")),
    ]
    sources = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    return repr((llvmlite.__version__, host(), sources))


def llvm_ir(source: str, processor: Processor | None = None) -> str:
    """For reading: a function as it is given to LLVM."""
    function = _parsed(source)
    return lower(function, function.name, processor or host(), False)


def assembly(source: str, processor: Processor | None = None) -> str:
    """For reading. It is compiled afresh, because the cache does not keep this."""
    text = machine_code.assembly(llvm_ir(source, processor), processor or host(), _effort(_parsed(source)))
    return "".join(f"{line}\n" for line in text.splitlines() if not re.match(r"\s+\.", line))
