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
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import llvmlite

from stencil_nb.compile.backends.numba.llvm import libraries, machine_code
from stencil_nb.compile.backends.numba.llvm.expressions import TYPES
from stencil_nb.compile.backends.numba.llvm.functions import lower, statements_in, support_functions
from stencil_nb.compile.backends.numba.llvm.machine_code import Effort
from stencil_nb.compile.backends.numba.llvm.processor import Processor, host
from stencil_nb.system.cache import cache_get, made_once
from stencil_nb.system.pacing import give_way

_COMMENT = re.compile(r"^ *#.*\n", re.MULTILINE)
_VARIABLE = re.compile(r'("[^"]*"|(?<![\w.])[^\W\d]\w*+(?!\())')
_KEPT_WORDS = {*keyword.kwlist, *TYPES, "np", "libm"}
_NUMPY_CALL = re.compile(r"\bnp\.(\w+)\(")


class _Unit(NamedTuple):
    text: str
    fast_math: bool


_loaded: dict[_Unit, int] = {}


def canonical(source: str) -> str:
    give_way()
    parts = _VARIABLE.split(_COMMENT.sub("", source[source.index("(") :]))
    words = parts[1::2]
    variables = (word for word in dict.fromkeys(words) if word not in _KEPT_WORDS and word[0] != '"')
    parts[1::2] = map({word: f"v{number}" for number, word in enumerate(variables)}.get, words, words)
    return "".join(["def generated", *parts])


def compile_functions(sources: Sequence[str], fast_math: bool = False) -> tuple[list[int], float]:
    """The address of each one's machine code, and the seconds spent making or loading them.

    The name of a routine of `support/` stands for its source.
    """
    units = [_Unit(s, False) if s.isidentifier() else _Unit(canonical(s), fast_math) for s in sources]
    if not (missing := [unit for unit in dict.fromkeys(units) if unit not in _loaded]):
        return [_loaded[unit] for unit in units], 0.0
    start, symbols = time.perf_counter(), {f"stencil_nb_{fingerprint(*unit)}": unit for unit in missing}
    names = {name for unit in missing for name in _NUMPY_CALL.findall(unit.text)}
    names.add("exp")  # The formula for complex numbers falls back on it.
    externals = {libraries.symbol_of(name): ctypes.addressof(libraries.loops_of(name)) for name in names}
    _loaded.update(zip(missing, machine_code.load(_object_files(symbols), externals), strict=True))
    return [_loaded[unit] for unit in units], time.perf_counter() - start


def _object_files(units: dict[str, _Unit]) -> dict[str, bytes]:
    """By their symbols. Each step is taken for all in turn, which keeps its code in the CPU's caches."""
    files, modules = {}, {}
    for symbol in units:
        give_way()
        files[symbol] = cache_get(symbol, "numba") or b""
    for symbol, unit in units.items():
        if not files[symbol]:
            function = _parsed(unit.text)
            modules[symbol] = lower(function, symbol, host(), unit.fast_math), _effort(function)
    for symbol, module in modules.items():
        give_way()  # Never under the cache's lock.
        files[symbol] = made_once(symbol, "numba", functools.partial(_compile, *module))
    return files


def _compile(module: str, effort: Effort) -> bytes:
    return machine_code.object_code(module, host(), effort)


def _parsed(text: str) -> ast.FunctionDef:
    give_way()
    function = support_functions()[text] if text.isidentifier() else ast.parse(text).body[0]
    assert isinstance(function, ast.FunctionDef)
    return function


def _effort(function: ast.FunctionDef) -> Effort:
    if function.args.kwonlyargs or function.name in support_functions():
        return Effort.REGISTERS
    statements = statements_in(function)
    prologues = {inner for node in statements if _is_prologue(node) for inner in statements_in(node)}
    # The program's own loops are `while True`.
    loops = (n for n in statements if isinstance(n, ast.While) and isinstance(n.test, ast.Constant))
    only_launches = all(loop in prologues or any(map(_is_launch, statements_in(loop))) for loop in loops)
    return Effort.LEAST if only_launches else Effort.LOOPS


def _is_prologue(node: ast.stmt) -> bool:
    match node:
        case ast.If(ast.Call(ast.Name("once"))):
            return True
    return False


def _is_launch(node: ast.stmt) -> bool:
    match node:
        case ast.Expr(ast.Call(ast.Name("launch" | "call_library"))):
            return True
    return False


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
