"""Slices of changing length in the IR.

The array `x[a:b]` has a box as long as `x`. Its index wraps round, so that the surplus elements stay within
`x`, and each statement on it has the hint `i0 < count`. Code that touches only the first `count` elements
needs neither the wrap nor the test:

    where(i0 < count, x[(start + i0) % 9], 0.0)      ->      x[start + i0]
"""

from collections.abc import Collection
from dataclasses import replace
from functools import cache

from stencil_nb.compile.ir import nodes as ir

START = "slice start"
"""The name of the variable that holds a slice's first index. No variable of the user's can have it."""


def unwrapped(index: ir.Index) -> ir.Index:
    """The index of an element that lies within its slices. The wraps of `np.roll` and of `%` stay."""
    total = ir.Index(index.offset)
    for atom, coefficient in index.terms:
        part = ir.Index.of(atom)
        if isinstance(atom, ir.Lookup):
            part = ir.Index.of(replace(atom, source=within(atom.source)))
        elif isinstance(atom, ir.Wrap):
            part = unwrapped(atom.index)
            if not any(isinstance(term, ir.Var) and term.name == START for term, _ in atom.index.terms):
                part = ir.Index.of(ir.Wrap(part, atom.period))
        total += part * coefficient
    return total


def within(access: ir.Access) -> ir.Access:
    return ir.Access(access.buffer, tuple(map(unwrapped, access.indices)))


def where_selected(value: ir.Expr, hints: Collection[ir.Expr]) -> ir.Expr:
    """The value for elements of which all the hints hold."""

    def holds(condition: ir.Expr) -> bool:
        if isinstance(condition, ir.Op) and condition.name == "bitwise_and":
            return all(map(holds, condition.args))
        return condition in hints

    @cache
    def visit(expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Op):
            if expr.name == "where" and holds(expr.args[0]):
                return visit(expr.args[1])
            return ir.Op(expr.name, tuple(map(visit, expr.args)), expr.dtype)
        if isinstance(expr, ir.Position):
            return ir.Position(unwrapped(expr.index))
        return within(expr) if isinstance(expr, ir.Access) else expr

    return visit(value)
