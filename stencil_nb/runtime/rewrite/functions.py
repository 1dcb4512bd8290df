"""Instrument one of the user's functions: make a rewritten copy that shares its globals and its closure.

The frame has to read and write the function's local variables, which CPython allows only for closure cells.
So the copy starts with `F = enter(lambda: (u, v, n))`. That turns each variable into a cell, and the lambda's
`__closure__` hands the cells to the frame.
"""

import ast
import functools
import types
import warnings
from collections.abc import Callable
from typing import Any, cast

from stencil_nb.compile.capture.state import source
from stencil_nb.compile.errors import Decline
from stencil_nb.runtime.rewrite import device_syncs
from stencil_nb.runtime.rewrite.site_table import Detail, SiteTable
from stencil_nb.runtime.rewrite.templates import copy_tree, fill, loads, private
from stencil_nb.runtime.session.session import Session
from stencil_nb.system.locks import COMPILER_LOCK

_ENTER = private("enter")
_FUNCTION = """
def outer(enter, FREE):
    def inner():
        BODY
"""


def instrumented(
    function: types.FunctionType, session: Session, make_frame: Callable[..., object], only_loops: bool
) -> types.FunctionType | Decline:
    """With `only_loops`, a function that has no loop is not worth offering."""
    inner: Any = source.unwrap(function)
    # The loops of `fd`'s operators go over axes. Timing them would cost more than a small grid's work.
    if only_loops and source.is_operator_file(inner.__code__.co_filename):
        return plain_copy(inner)
    try:
        key = id(inner.__code__), id(inner.__globals__)
        if key not in session.sources:
            session.sources[key] = inner.__code__, source.definition(inner), source.plain_code(inner)
        _, definition, original = session.sources[key]
        has_loop, has_call = _contents(definition)
        if only_loops and not (has_loop or has_call):
            return plain_copy(inner)
        table, forms = _rewritten(definition, original, session.needs_syncs)
        detail = table.detail_for(session, only_loops and not (has_loop or session.is_interactive))
        if detail not in forms:
            with session.clock.analysing():
                forms[detail] = _rewrite(definition, original, table, detail, session.needs_syncs)
        code = forms[detail]
    except Decline as decline:
        return decline
    except (SyntaxError, RecursionError):
        return Decline(f"{inner.__name__} is nested too deeply")

    def enter(variables: types.FunctionType) -> object:
        return make_frame(table, inner.__globals__, variables.__closure__ or ())

    cells = dict(zip(inner.__code__.co_freevars, inner.__closure__ or (), strict=True))
    cells[_ENTER] = types.CellType(enter)
    return _with_code(inner, code, tuple(map(cells.__getitem__, code.co_freevars)))


def plain_copy(function: types.FunctionType) -> types.FunctionType:
    """The function itself, unless its code has a prologue that would start another session."""
    code = source.plain_code(function)
    return function if code is function.__code__ else _with_code(function, code, function.__closure__)


def _with_code(
    function: types.FunctionType, code: types.CodeType, closure: tuple[types.CellType, ...] | None
) -> types.FunctionType:
    result = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__, result.__qualname__ = function.__kwdefaults__, function.__qualname__
    return result


@functools.lru_cache(maxsize=512)
def _contents(definition: source.Definition) -> tuple[bool, bool]:
    kinds = set(map(type, source.nodes_of(definition)))
    return bool(kinds & {ast.For, ast.While}), ast.Call in kinds


def compile_quietly(body: list[ast.stmt], filename: str, flags: int) -> types.CodeType:
    """Python has already warned about the original."""
    # `catch_warnings` would make Python forget the warnings it has shown, and repeat them at each replay.
    quiet, filters = ("ignore", None, SyntaxWarning, None, 0), cast(list[object], warnings.filters)
    with COMPILER_LOCK:
        filters.insert(0, quiet)
        try:
            return compile(ast.Module(body, []), filename, "exec", flags, dont_inherit=True)
        finally:
            if quiet in filters:  # Another thread may have reset them.
                filters.remove(quiet)


def inner_code(code: types.CodeType) -> types.CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, types.CodeType))


@functools.lru_cache(maxsize=512)
def _rewritten(
    definition: source.Definition, original: types.CodeType, syncs: bool
) -> tuple[SiteTable, dict[Detail, types.CodeType]]:
    """A function's sites, and the forms of its code that have been written so far."""
    own = source.locals_of(definition, original)
    return SiteTable(original.co_filename, [], frozenset(own) - set(original.co_cellvars)), {}


def _rewrite(
    definition: source.Definition, original: types.CodeType, table: SiteTable, detail: Detail, syncs: bool
) -> types.CodeType:
    assert table.cell_names is not None
    with COMPILER_LOCK:
        body = device_syncs.rewriter(table, detail, syncs).function_body(source.body_of(definition))
        variables = loads(source.locals_of(definition, original) + original.co_freevars, definition)
        prologue = fill("F = enter(lambda: (NAMES,))", definition, NAMES=variables)
        code = compile_function(definition, original, prologue + body)
        table.cell_names[:] = inner_code(code).co_freevars
    return code


def compile_function(
    definition: source.Definition, original: types.CodeType, body: list[ast.stmt]
) -> types.CodeType:
    """Code with another body, and the original's name, parameters and free variables."""
    tree: Any = fill(_FUNCTION, definition, FREE=original.co_freevars, BODY=body)
    tree[0].body[0].args, tree[0].body[0].lineno = _bare(definition.args), original.co_firstlineno
    module = compile_quietly(tree, original.co_filename, original.co_flags & source.FUTURE_FLAGS)
    code = inner_code(inner_code(module))
    return _renamed(code, code.co_qualname, original.co_qualname).replace(co_name=original.co_name)


def _bare(arguments: ast.arguments) -> ast.arguments:
    """Without defaults and annotations, which the original function has already evaluated."""
    bare: ast.arguments = copy_tree(arguments)
    bare.defaults, bare.kw_defaults = [], [None] * len(bare.kwonlyargs)
    for node in ast.walk(bare):
        if isinstance(node, ast.arg):
            node.annotation = None
    return bare


def _renamed(code: types.CodeType, old: str, new: str) -> types.CodeType:
    constants = tuple(_renamed(c, old, new) if isinstance(c, types.CodeType) else c for c in code.co_consts)
    return code.replace(co_qualname=code.co_qualname.replace(old, new, 1), co_consts=constants)
