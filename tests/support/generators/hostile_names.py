"""Names that a user may choose, and that our own code uses too."""

import ast
import builtins
import functools
import keyword
import re
import unicodedata
from pathlib import Path

import stencil_nb
from stencil_nb.compile.backends.numba.llvm import arithmetic, expressions, functions, primitives, vector_math

PACKAGE = Path(stencil_nb.__file__).parent
NORMALISED = [("ℓ", "l"), ("µ", "μ"), ("ﬁ", "fi"), ("ϕ", "φ"), ("Ｆ", "F"), ("𝐮", "u"), ("ª", "a")]  # noqa: RUF001
"""Python reads the first of each pair as the second. As keys and in `getattr`, they differ."""
NOT_ASCII = ["Δt", "u394t", "température", "温度", "l·l"]
MACROS = ["NULL", "errno", "linux", "unix", "M_PI", "M_PI_2", "NAN", "INFINITY", "HUGE_VAL", "EOF", "isnan"]
"""Of C compilers and their libraries."""
_WRITERS = ("runtime/rewrite", "runtime/launch", "compile/ir/printing.py")
_PRINTERS = ("printer.py", "numba", "xla", "cuda")
_WORD = re.compile(r"(?<!\w)[A-Za-z_]\w*", re.ASCII)


def _words_in(path: Path) -> set[str]:
    """Those of a header, or of a module's strings, from which all generated code is put together."""
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".py":
        return set(_WORD.findall(re.sub("//.*", "", text)))
    nodes = list(ast.walk(ast.parse(text)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    strings = (n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings)
    return {word for string in strings if isinstance(string, str) for word in _WORD.findall(string)}


@functools.cache
def _gathered() -> frozenset[str]:
    places = [PACKAGE / name for name in (*_WRITERS, *(f"compile/backends/{name}" for name in _PRINTERS))]
    files = [path for place in places for path in (place.rglob("*.*") if place.is_dir() else [place])]
    words = {word for path in files if path.suffix in (".py", ".h", ".cuh") for word in _words_in(path)}
    words |= {*arithmetic.OPERATIONS, *vector_math.FORMULAS, *primitives.PRIMITIVES, *expressions.TYPES}
    words |= {
        *functions.support_functions(),
        "libm",
        "vectors",
        "Memory",
        *MACROS,
        *NOT_ASCII,
        *(name for pair in NORMALISED for name in pair),
    }
    words |= {name for name in vars(builtins) if name.islower()}
    words |= {"i0", "i1", "ni", "nj", "operand_0", "operand_1", "u_2", "u_memory", "u_here", "u_stride"}
    return frozenset(words)


def hostile_names() -> list[str]:
    """Sorted identifiers that may be assigned. They include `np`, and builtins such as `range`.

    Two of them may be one variable: see `distinct_names`. Python's own, such as `__name__`, are left out.
    """
    return sorted(name for name in _gathered() if not (keyword.iskeyword(name) or name.startswith("__")))


def distinct_names() -> list[str]:
    """Those that are their own normal form, so that each is another variable."""
    return [name for name in hostile_names() if unicodedata.is_normalized("NFKC", name)]
