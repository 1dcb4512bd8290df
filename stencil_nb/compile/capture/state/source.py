"""The syntax tree of a live function.

A file can change while its old code runs, so text is trusted only if it compiles to the function's
own code object.
"""

import __future__

import ast
import functools
import linecache
import os
import sys
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from stencil_nb.compile.capture.state.installation import this_installation
from stencil_nb.compile.errors import Decline
from stencil_nb.system.locks import COMPILER_LOCK

Definition = ast.FunctionDef | ast.Lambda

FUTURE_FLAGS = __future__.annotations.compiler_flag
KERNEL_OF = "_stencil_kernel_of"
"""The attribute under which a `@stencil` wrapper holds itself and the function that it wraps."""

_APPS, _OPERATORS = (f"{Path(__file__).parents[3] / name}{os.sep}" for name in ("apps", "fd"))
_FRAME_BUILTINS = {"locals", "vars", "dir", "eval", "exec", "super", "breakpoint", "currentframe"}
_FRAME_ATTRIBUTES = {"_getframe", "currentframe", "f_locals", "set_trace"}


@functools.lru_cache(maxsize=2048)
def nodes_of(tree: ast.AST) -> tuple[ast.AST, ...]:
    """As `ast.walk`, in another order. A cell waits for many walks over its statements, so each is kept."""
    found = [tree]
    for node in (pending := [tree]):
        for name in node._fields:
            value = getattr(node, name, None)
            for child in value if type(value) is list else (value,):
                if isinstance(child, ast.stmt):
                    found += nodes_of(child)
                elif isinstance(child, ast.AST) and name != "ctx":
                    found.append(child)
                    pending.append(child)
    return tuple(found)


def unwrap(function: object) -> object:
    """The function under `@stencil`. `functools.wraps` copies the attribute, hence the identity test."""
    if type(function) is not types.FunctionType:
        return function
    wrapper, wrapped = vars(function).get(KERNEL_OF, (None, None))
    return wrapped if wrapper is function else function


def is_installed(function: types.FunctionType) -> bool:
    """Whether the function belongs to Python or to an installed package."""
    return is_installed_file(function.__code__.co_filename) or _is_lazy(function)


def _is_lazy(function: types.FunctionType) -> bool:
    """Lazy arrays compile for themselves, under their own options."""
    return str(function.__module__).startswith("stencil_nb.lazy.")


@functools.lru_cache(maxsize=4096)
def _is_installed_file(filename: str) -> bool:
    return not is_own_library_file(filename) and this_installation().holds(filename)


def is_installed_file(filename: str) -> bool:
    """Whether it is Python's or an installed package's. An editable project is the user's."""
    # A cell's name may be an object whose life keeps the cell's text, so the cache gets a copy.
    return _is_installed_file(str(filename))


def is_own_library_file(filename: str) -> bool:
    """Whether it is NumPy code that we ship to be compiled. That counts as the user's, wherever it lies."""
    return filename.startswith(_APPS) or is_operator_file(filename)


def is_operator_file(filename: str) -> bool:
    """Whether it is the part of that code whose loops go through axes, never through time."""
    return filename.startswith(_OPERATORS)


def is_infrastructure(function: types.FunctionType) -> bool:
    """Whether reading the function's source is pointless."""
    package = str(function.__module__).partition(".")[0]
    is_known = package in sys.stdlib_module_names or package in ("numpy", "scipy") or _is_lazy(function)
    return is_known and is_installed(function)


class Prologue:
    """A constant of code that is its source's, with statements of ours in front. See `runtime/hooking.py`."""

    plain_code: types.CodeType


def plain_code(function: types.FunctionType) -> types.CodeType:
    """The code that the function's source compiles to."""
    for constant in function.__code__.co_consts:
        if isinstance(constant, Prologue):
            return constant.plain_code
    return function.__code__


def syntax_of(function: types.FunctionType) -> ast.AST | None:
    code = plain_code(function)
    linecache.lazycache(code.co_filename, function.__globals__)
    return _syntax_of(code, code.co_filename)


@functools.lru_cache(maxsize=1024)
def _syntax_of(code: types.CodeType, filename: str) -> ast.AST | None:
    with COMPILER_LOCK:
        node = _find(code, filename)
        if node is None:
            linecache.checkcache(filename)
            node = _find(code, filename)
    return node


def definition(function: types.FunctionType) -> Definition:
    """The tree of a function that can be rewritten or inlined."""
    if reason := why_not_instrumented(function):
        raise Decline(reason)
    return cast(Definition, syntax_of(function))


def why_not_instrumented(function: types.FunctionType) -> str | None:
    node, code, scope = syntax_of(function), plain_code(function), function.__globals__
    if node is None:
        changed = bool(linecache.getlines(code.co_filename))
        cause = "has changed on disk since it was loaded" if changed else "has no source to read"
        return f"{function.__name__} {cause}"
    # A variable may hide such a builtin, as `dir` for a direction does.
    hidden = tuple(name for name in scope.keys() & _FRAME_BUILTINS if not callable(scope.get(name)))
    reason = obstacle(node, code, hidden)
    return reason and f"{function.__name__} {reason}"


@functools.lru_cache(maxsize=1024)
def obstacle(node: ast.AST, code: types.CodeType | None, hidden: tuple[str, ...] = ()) -> str | None:
    """Why a function can run only as it is."""
    builtins = _FRAME_BUILTINS.difference(hidden)
    for inner in nodes_of(node):
        if isinstance(inner, ast.Yield | ast.YieldFrom | ast.AsyncFunctionDef):
            return "is a generator or a coroutine"
        if not isinstance(inner, ast.Name | ast.Attribute):
            continue
        name = inner.id if isinstance(inner, ast.Name) else inner.attr
        private = (
            name.startswith("__") and not name.endswith("__") and (code is None or "." in code.co_qualname)
        )
        if private:
            return f"uses {name}, a name that Python mangles"
        needs_frame = name in (builtins if isinstance(inner, ast.Name) else _FRAME_ATTRIBUTES)
        if needs_frame and (code is None or name in code.co_names):
            return f"uses {name}, which needs the function's own frame"
    return None


def own_names(definition: Definition) -> tuple[set[str], set[str]]:
    """A function's locals, and the names that it declares global."""
    bound = {node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)}
    declared: dict[type, set[str]] = {ast.Global: set(), ast.Nonlocal: set()}
    pending: list[ast.AST] = list(body_of(definition))
    has_walrus = ast.NamedExpr in map(type, nodes_of(definition))
    for node in pending:
        if isinstance(node, ast.expr) and not (
            has_walrus or type(getattr(node, "ctx", None)) in (ast.Store, ast.Del)
        ):
            continue
        if isinstance(node, ast.Global | ast.Nonlocal):
            declared[type(node)].update(node.names)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            bound.add(node.name)
        elif isinstance(node, ast.alias):
            bound.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.comprehension):
            pending += node.ifs
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            bound.add(node.id)
        elif not isinstance(node, ast.Lambda):
            # `except` and `case` hold the names that they bind as strings.
            bound.update(name for field in ("name", "rest") if type(name := getattr(node, field, 0)) is str)
            pending += ast.iter_child_nodes(node)
    return bound - declared[ast.Global] - declared[ast.Nonlocal], declared[ast.Global]


@functools.lru_cache(maxsize=1024)
def locals_of(definition: Definition, code: types.CodeType) -> tuple[str, ...]:
    """From Python 3.12 on, the code object lists the variables of its comprehensions too."""
    own, _ = own_names(definition)
    return tuple(name for name in dict.fromkeys(code.co_varnames + code.co_cellvars) if name in own)


def _find(code: types.CodeType, filename: str) -> ast.AST | None:
    module = _parse("".join(linecache.getlines(filename)))
    line = code.co_firstlineno
    statements = [s for s in module.body if _first_line(s) <= line <= (s.end_lineno or 0)]
    # A notebook compiles each statement alone, and bytecode depends on the imports in sight.
    for body in (statements, module.body):
        if statements and code in _compiled(body, code.co_flags & FUTURE_FLAGS):
            nodes = [n for s in statements for n in nodes_of(s) if _defines(n, code)]
            return nodes[-1] if nodes else None  # Of nested lambdas, the innermost that fits.
    return None


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _compiled(body: list[ast.stmt], flags: int) -> Iterator[types.CodeType]:
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        with warnings.catch_warnings(action="ignore"):
            pending = [compile(ast.Module(body, []), "", "exec", flags, dont_inherit=True)]
    except SyntaxError:
        return
    while pending:
        code = pending.pop()
        yield code
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _defines(node: ast.AST, code: types.CodeType) -> bool:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return node.name == code.co_name and _first_line(node) == code.co_firstlineno
    if not isinstance(node, ast.Lambda) or code.co_name != "<lambda>" or node.lineno != code.co_firstlineno:
        return False
    first, last = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    return all(
        first <= (line, column) and (end_line, end_column) <= last
        for line, end_line, column, end_column in code.co_positions()
        if end_column
    )


@functools.lru_cache(maxsize=1024)
def body_of(definition: Definition) -> list[ast.stmt]:
    """The statements of a function, ending in a `return`."""
    if isinstance(definition, ast.Lambda):
        return [ast.copy_location(ast.Return(definition.body), definition.body)]
    return [*definition.body, ast.copy_location(ast.Return(None), definition.body[-1])]
