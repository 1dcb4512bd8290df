"""Generators and `map`, where all their items are used up at once: by `sum`, `reduce` or an unpacking."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from stencil_nb.compile.capture.state.guards import HostValue
from stencil_nb.compile.capture.state.values import Items, Value
from stencil_nb.compile.capture.syntax import iterators
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.nodes import Assign

if TYPE_CHECKING:
    from stencil_nb.compile.capture.syntax.expressions import Expressions

POSITIONS: dict[object, int] = dict.fromkeys((sum, min, max, tuple, list, dict), 0) | {functools.reduce: 1}
"""For each function that uses up an argument: which one."""


def evaluate(code: Expressions, node: ast.expr) -> Value:
    """The value of an expression, with a list in the place of an iterator."""
    match node:
        case ast.GeneratorExp():
            return made_ahead(code, lambda: code.comprehension(node))
        case ast.Call(ast.Name(name), [function, *sequences], []) if sequences and _is_map(code, name):
            callee, lists = code.evaluate(function), [Items(list, tuple(code.iterate(s))) for s in sequences]
            rows = [
                row.parts for row in iterators.items(code.b, zip, [*lists], None) if isinstance(row, Items)
            ]
            with code.b.going_through_items(), code.b.unrolling():
                return made_ahead(code, lambda: [code.invoke(node, callee, *row) for row in rows])
    return Items(list, tuple(code.iterate(node))) if code.iterator(node) else code.evaluate(node)


def _is_map(code: Expressions, name: str) -> bool:
    return isinstance(function := code.scope.load(code.b, name), HostValue) and function.value is map


def made_ahead(code: Expressions, make: Callable[[], list[Value]]) -> Items:
    """All the items, before any is used. That is right only while making one changes no other."""
    start = len(code.b.path.block)
    items = make()
    made = tuple(code.b.path.block[start:])
    fresh = walk.allocated(made)
    if any(isinstance(s, Assign) and s.target.buffer not in fresh for s in walk.statements(made)):
        raise Decline("a generator that changes arrays has no compiled form")
    return Items(list, tuple(items))
