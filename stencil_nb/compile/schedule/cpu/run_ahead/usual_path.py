"""The path through a loop's body that every iteration takes but the first and the last.

    if err < tol: broke = True                      exit unless not err < tol
    else: u[:] = v; broke = False         ->        u[:] = v; broke = False; go_on = not broke
    go_on = not broke                               exit unless go_on

Right because a side of a branch is left out only if the loop is sure to end after it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_Known = dict[ir.Expr, bool]
_NEGATIONS = "logical_not", "invert"
_DECIDED_BY = {"bitwise_and": False, "logical_and": False, "bitwise_or": True, "logical_or": True}
_ORDERINGS = "less", "less_equal", "greater", "greater_equal"


class Stretch(NamedTuple):
    """Statements, and the condition on which the path goes on after them."""

    block: ir.Block
    goes_on: ir.Expr | None
    span: Span


def usual_path(loop: ir.Loop) -> list[Stretch]:
    """The last stretch ends with the loop's own test, if it has one."""
    path: list[Stretch] = []
    block: list[ir.Statement] = []
    known: _Known = {}
    rest = loop.body[len(prologue_of(loop)) :]
    while rest:
        statement, rest = rest[0], rest[1:]
        if isinstance(statement, ir.If) and loop.proceed:
            sides = _sides(statement, known)
            usual = [
                side for side in sides if _truth(loop.proceed, _after(side[1] + rest, side[2])) is not False
            ]
            if len(usual) == 1:
                ((holds, taken, known),) = usual
                rest, condition = taken + rest, statement.condition
                if sides[1:]:
                    negated = ir.Op("logical_not", (condition,), ir.BOOL)
                    path.append(Stretch(tuple(block), condition if holds else negated, statement.span))
                    block = []
                continue
        block.append(statement)
        known = _after((statement,), known)
    return [*path, Stretch(tuple(block), loop.proceed, loop.span)]


def prologue_of(loop: ir.Loop) -> ir.Block:
    return tuple(first for first in loop.body[:1] if isinstance(first, ir.If) and first.is_prologue)


def _sides(branch: ir.If, known: _Known) -> list[tuple[bool, ir.Block, _Known]]:
    """Those that can be taken, each with the condition's value and with what is then known."""
    found = []
    for holds, block in zip((True, False), walk.blocks(branch), strict=True):
        if _truth(branch.condition, known) in (None, holds):
            fact, value = branch.condition, holds
            while isinstance(fact, ir.Op) and fact.name in _NEGATIONS:
                fact, value = fact.args[0], not value
            found.append((holds, block, known | {fact: value} if isinstance(fact, ir.Var) else known))
    return found


def _after(block: ir.Block, known: _Known) -> _Known:
    known = dict(known)
    for statement in block:
        if isinstance(statement, ir.If):
            first, *others = (_after(side, facts) for _, side, facts in _sides(statement, known))
            known = {key: value for key, value in first.items() if all(o.get(key) is value for o in others)}
        elif isinstance(statement, ir.Let) and (value := _truth(statement.value, known)) is not None:
            known[statement.variable] = value
    return known


def _truth(value: ir.Expr, known: _Known) -> bool | None:
    if value.dtype != ir.BOOL:
        return None
    if isinstance(value, ir.Const):
        return bool(value.value)
    if isinstance(value, ir.Op):
        parts = {_truth(argument, known) for argument in value.args}
        if value.name in _NEGATIONS and None not in parts:
            return False in parts
        if value.name in _DECIDED_BY:
            decisive = _DECIDED_BY[value.name]
            return decisive if decisive in parts else None if None in parts else not decisive
    return known.get(value)


def deciding(loop: ir.Loop) -> set[ir.Symbol]:
    """The symbols on which it depends whether the loop goes on."""
    found: set[ir.Symbol] = {loop.proceed} if loop.proceed else set()
    while True:
        more = {carry.following for carry in loop.carries if carry.symbol in found}
        for statement in walk.statements(loop.body):
            if _decides(statement, found):
                more.update(walk.reads(statement))
        if more <= found:
            return found
        found |= more


def _decides(statement: ir.Statement, symbols: set[ir.Symbol]) -> bool:
    return isinstance(statement, ir.Let | ir.If) and not symbols.isdisjoint(walk.written((statement,)))


def with_tests_noted(loop: ir.Loop) -> tuple[ir.Loop, list[tuple[ir.Var, ir.Var]]]:
    """Keep both sides of each comparison that helps to end the loop, such as `err > tol`, in variables."""
    symbols, tests = deciding(loop), []

    def noted(statement: ir.Statement) -> Iterator[ir.Statement]:
        for part in walk.subexpressions(*walk.operands(statement)) if _decides(statement, symbols) else ():
            if isinstance(part, ir.Op) and part.name in _ORDERINGS and part.args[0].dtype.kind in "iuf":
                dtype = ir.FLOAT if part.args[0].dtype.kind == "f" else ir.INT
                tests.append(sides := (ir.Var("tested", dtype), ir.Var("limit", dtype)))
                yield from (ir.Let(side, ir.cast(a, dtype)) for side, a in zip(sides, part.args, strict=True))
        yield statement

    return replace(loop, body=walk.expand(ir.Program((), loop.body, ()), noted).body), tests
