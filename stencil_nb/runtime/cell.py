"""Run source text in a namespace: rewrite it once, and `exec` it with a new frame for each run."""

import ast
import functools
import hashlib
import io
import linecache
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stencil_nb.compile.errors import Span
from stencil_nb.runtime.dispatch.syntax import is_output
from stencil_nb.runtime.hooking import hook_functions
from stencil_nb.runtime.host.callees import Call
from stencil_nb.runtime.host.device_frame import frame_class
from stencil_nb.runtime.rewrite import device_syncs
from stencil_nb.runtime.rewrite.functions import compile_quietly
from stencil_nb.runtime.rewrite.site_table import Detail, SiteTable
from stencil_nb.runtime.rewrite.templates import with_placeholder_as
from stencil_nb.runtime.session.session import Session
from stencil_nb.runtime.session.targets import Options
from stencil_nb.runtime.session.tier_up import Budget
from stencil_nb.runtime.snapshots.restore_on_rank_loss import undone_if_lost
from stencil_nb.system.locks import COMPILER_LOCK

_VALUE = -1
"""The frame's temporary that gets the value of a trailing expression."""


@dataclass(frozen=True)
class _Cell:
    tree: ast.Module
    original: types.CodeType
    table: SiteTable
    forms: dict[Detail, types.CodeType] = field(default_factory=dict)
    budget: Budget = field(default_factory=Budget)


def run_cell(
    session: Session,
    source: str,
    namespace: dict[str, Any],
    filename: str | None = None,
    function_options: Callable[[], Options] | None = None,
    local_namespace: dict[str, Any] | None = None,
    future_flags: int = 0,
) -> Any:
    """Return a trailing expression's value. With `function_options`, later calls of its functions compile."""
    filename = filename or _register(source)
    cell = _prepare(source, filename, future_flags, session.needs_syncs)
    if (detail := cell.table.detail_for(session)) not in cell.forms:
        cell.forms[detail] = _rewrite(cell, detail, future_flags, session.needs_syncs)
    if session.tier_up:
        session.tier_up.budget = cell.budget
    frame = frame_class(session)(session, cell.table, namespace, local_namespace, Call())
    if cell.forms[detail] is cell.original:
        session.fall_back("the cell is nested too deeply", Span(filename, 1))
    try:
        with undone_if_lost(session.target, cell.original, namespace), session:
            exec(with_placeholder_as(frame, cell.forms[detail]), namespace, local_namespace)
    finally:
        # JAX keeps the code that was running when it compiled, and that code holds the frame.
        if session.observer is None:  # An observer may still look variables up.
            frame.roots = {}, None
        if function_options:
            hook_functions(namespace, filename, function_options)
    return frame.temporaries.pop(_VALUE, None)


class _Filename(str):
    """Code objects and reports hold this very object, so its text is needed for as long as it lives."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


_filenames: weakref.WeakValueDictionary[str, _Filename] = weakref.WeakValueDictionary()


def _register(source: str) -> str:
    """A name under which tracebacks, reports and the compiler find the text."""
    name = f"<stencil-{hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    if (filename := _filenames.get(name)) is None:
        with COMPILER_LOCK:
            filename = _filenames.setdefault(name, _Filename(name))
        weakref.finalize(filename, linecache.cache.pop, name, None).atexit = False
    linecache.cache[name] = len(source), None, io.StringIO(source, newline=None).readlines(), name
    return filename


@functools.lru_cache(maxsize=256)
def _prepare(source: str, filename: str, flags: int, syncs: bool) -> _Cell:
    with COMPILER_LOCK:
        tree = compile(source, filename, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        return _Cell(tree, compile(tree, filename, "exec", flags, dont_inherit=True), SiteTable(filename))


def _rewrite(cell: _Cell, detail: Detail, flags: int, syncs: bool) -> types.CodeType:
    rewriter, body = device_syncs.rewriter(cell.table, detail, syncs), list(cell.tree.body)
    try:
        with COMPILER_LOCK:
            last: list[ast.stmt] = []
            if body and isinstance(trailing := body[-1], ast.Expr):
                is_printing, value = is_output(body.pop()), trailing.value
                value = rewriter.as_written(value, "exempt_callee") if is_printing else rewriter.whole(value)
                last = rewriter.fill("F.sync_to_host()\nF.temporaries[N] = V", trailing, N=_VALUE, V=value)
            return compile_quietly(rewriter.block(body) + last, cell.table.filename, flags)
    except (SyntaxError, RecursionError):
        return cell.original
