"""Run a region's own statements in Python, apart from the code around them.

The statements become the body of a function on the user's globals and cells. A `for` over one item stands in
for the user's loop, so that `break` and `continue` work and can be told apart.
"""

import ast
import functools
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from stencil_nb.compile.capture.region import Region
from stencil_nb.compile.capture.state.environment import MISSING, fetch
from stencil_nb.compile.capture.state.scopes import BROKE, CONTINUED, RETURNED
from stencil_nb.compile.capture.syntax.rows import item_of
from stencil_nb.runtime.rewrite.functions import compile_quietly, inner_code
from stencil_nb.runtime.rewrite.templates import copy_tree, fill, private

_TEMPLATE = """
def outer(CELLS):
    def replay(item, end):
        DECLARATIONS
        jump = CONTINUED
        for TARGET in (item,):
            BODY
            jump = None
        else:
            return end(jump, True if TEST else False)
        return end(BROKE, False)
"""
_UNUSED = private("unused")


class Ending(NamedTuple):
    """How a region, or the last iteration that ran of a loop, has ended."""

    jump: str | None
    """The flag of the `break`, `continue` or `return` that left the region, if one did."""
    goes_on: bool
    """The test of a `while` loop for the next iteration."""
    value: Any = None
    """What was returned."""


class _WithoutAnnotations(ast.NodeTransformer):
    """An annotated name cannot be declared `nonlocal`."""

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        return ast.copy_location(ast.Assign([node.target], node.value) if node.value else ast.Pass(), node)


class _Parts:
    """A region's statements, ready to fill the template."""

    def __init__(self, statements: Sequence[ast.stmt], is_loop: bool, filename: str) -> None:
        self._first = first = statements[0]
        self._filename = filename
        loop = first if is_loop and isinstance(first, ast.For | ast.While) else None
        body = loop.body if loop else list(statements)
        self._body = [_WithoutAnnotations().visit(statement) for statement in copy_tree(body)]
        unused = ast.copy_location(ast.Name(_UNUSED, ast.Store()), first)
        self._target = loop.target if isinstance(loop, ast.For) else unused
        self._test = (
            loop.test if isinstance(loop, ast.While) else ast.copy_location(ast.Constant(True), first)
        )
        nodes = (node for part in (*self._body, self._target, self._test) for node in ast.walk(part))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        self.mentioned = dict.fromkeys(name.id for name in names)
        self.stored = {name.id for name in names if isinstance(name.ctx, ast.Store)} - {_UNUSED}
        self.code = functools.cache(self._compile)

    def _compile(self, cells: tuple[str, ...]) -> types.CodeType:
        declared = {ast.Nonlocal: self.stored.intersection(cells), ast.Global: self.stored.difference(cells)}
        tree = fill(
            _TEMPLATE,
            self._first,
            CELLS=list(cells),
            DECLARATIONS=[
                ast.copy_location(kind(list(own)), self._first) for kind, own in declared.items() if own
            ],
            TARGET=self._target,
            BODY=self._body,
            TEST=self._test,
            CONTINUED=CONTINUED,
            BROKE=BROKE,
        )
        return inner_code(inner_code(compile_quietly(tree, self._filename, 0)))


_parts_of = functools.lru_cache(maxsize=256)(_Parts)
"""Compiling them takes milliseconds, which is longer than most replays."""


def replay(region: Region, count: int, roots: Sequence[Any], item: int) -> Ending:
    """The first `count` statements or, of a loop, the iteration for `item` and then its test."""
    namespace, local = roots[:2]
    parts = _parts_of(tuple(region.statements[:count]), region.is_loop, region.filename)
    stored = parts.stored
    if region.cell_names is not None:
        cells = dict(zip(region.cell_names, local, strict=True))
    else:
        cells = {} if local is None else {name: types.CellType() for name in stored}
        cells |= {name: types.CellType(local[name]) for name in parts.mentioned if name in (local or ())}
    code = parts.code(tuple(cells))
    closure = tuple(cells[name] for name in code.co_freevars)
    taken = item_of(roots[2], item) if region.is_loop else item
    result = types.FunctionType(code, namespace, closure=closure)(taken, Ending)
    if region.cell_names is None and local is not None:
        local.update({name: value for name in stored if (value := fetch(cells[name], None)) is not MISSING})
    if not isinstance(result, Ending):
        return Ending(RETURNED, False, result)
    return Ending(None, result.goes_on) if region.is_loop and result.jump == CONTINUED else result
