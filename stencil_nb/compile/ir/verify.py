"""Check that a program keeps the rules of the IR. The tests do so after every pass.

A pass that breaks a rule is then named at once, and does not show as a wrong number in some kernel:

- Every node is of a declared kind, and a target-specific statement is one that the passes so far may make.
- A symbol is an input, or is set before it is read. Scalar outputs start at zero, and the host sets the
  bounds of the outermost loop.
- An element has one index for each axis of its buffer, and names only the axes of its statement's box.
- Nothing converts a type unasked: a value has the type of its destination, and a condition is a boolean.
- A buffer's name moves only between memories of one layout.
- A call's result is none of its arguments. Only a transform's buffers may have gaps.
"""

from collections.abc import Collection
from typing import assert_never, get_args

import numpy as np

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.routines import Transform, Transposition

_OTHER_OPERATIONS = ("where", "cast", "real", "imag", "complex")


class Malformed(Exception):
    """A fault in the compiler, never in the user's code."""


def verify(program: ir.Program, allowed: Collection[object] = ()) -> None:
    """`allowed` is what a target has added: kinds of statement, names of operations, and preset variables."""
    _require(not program.resumable or program.loop, "a resumable program is not a single loop")
    defined = {
        *program.inputs,
        *(symbol for symbol in (*program.outputs, *allowed) if isinstance(symbol, ir.Var)),
    }
    if loop := program.loop:
        defined.update(walk.symbols(*filter(None, [loop.start, loop.stop])))
    _block(program.body, defined, allowed)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise Malformed(fault)


def _block(block: ir.Block, defined: set[ir.Symbol], allowed: Collection[object]) -> None:
    """Adds to `defined` the symbols that the block may set."""
    for statement in block:
        kind = type(statement)
        _require(kind in get_args(ir.Statement), f"{kind.__name__} is not a statement of the IR")
        _require(
            kind in allowed or not issubclass(kind, ir.TargetSpecific), f"{kind.__name__} is out of place"
        )
        for expr in walk.subexpressions(*walk.operands(statement), *walk.accesses(statement)):
            _expression(expr, len(walk.shape_of(statement)), allowed)
        _types(statement)

        used = {*walk.reads(statement), *walk.symbols(*walk.accesses(statement))}
        used |= {statement.result} if isinstance(statement, ir.Call) else set()
        used_at_end: set[ir.Symbol] = set()
        if isinstance(statement, ir.AnyLoop):
            used = {*walk.symbols(*filter(None, [statement.start, statement.stop]))}
            used |= {carry.initial for carry in statement.carries}
            used_at_end = set(walk.reads(statement))
        if isinstance(statement, ir.UnrolledLoop) and statement.ahead:
            # The driver sets these, and a plain iteration has made any array that keeps its own name.
            inside = walk.mentions((statement,)).keys() - walk.allocated((statement,))
            defined |= walk.written(statement.ahead.prologue)
            defined |= {statement.ahead.slot, statement.ahead.thread, *walk.reads(statement)}
            defined |= {symbol for symbol in inside if isinstance(symbol, ir.Buffer)}
        if not isinstance(statement, ir.Refresh):
            _all_defined(used, defined)
            defined.update(walk.writes(statement))
        sides = [set(defined) for _ in walk.blocks(statement)]
        for inner, side in zip(walk.blocks(statement), sides, strict=True):
            _block(inner, side, allowed)
        defined.update(*sides)
        _all_defined(used_at_end, defined)


def _all_defined(used: set[ir.Symbol], defined: set[ir.Symbol]) -> None:
    missing = sorted(s.name for s in used - defined if isinstance(s, ir.Var) or not s.front)
    _require(not missing, f"{', '.join(missing)} is used before it is set")


def _expression(expr: ir.Expr, ndim: int, allowed: Collection[object]) -> None:
    _require(type(expr) in get_args(ir.Expr), f"{type(expr).__name__} is not an expression of the IR")
    if isinstance(expr, ir.Op):
        is_known = expr.name in (*_OTHER_OPERATIONS, *allowed) or isinstance(
            getattr(np, expr.name, None), np.ufunc
        )
        _require(is_known, f"{expr.name} is not an operation of the IR")
    if isinstance(expr, ir.Access):
        _require(
            len(expr.indices) == len(expr.buffer.shape), f"{expr.buffer.name} needs an index for each axis"
        )
    for atom in expr.atoms() if isinstance(expr, ir.Access | ir.Position) else ():
        _require(
            not isinstance(atom, ir.Axis) or atom.number < ndim, "an index names an axis outside the box"
        )
        _require(not isinstance(atom, ir.Var) or atom.dtype.kind in "iu", "an index is not an integer")


def _types(statement: ir.Statement) -> None:
    match statement:
        case ir.Assign(to, value) | ir.AtomicMax(to, value) | ir.AssignIf(to, value) | ir.Fetch(to, value):
            _require(to.dtype == value.dtype, f"{to.buffer.name} is {to.dtype}, and is given {value.dtype}")
        case ir.Let(variable, value):
            _require(variable.dtype == value.dtype, f"{variable.name} is given {value.dtype}")
        case ir.Reduce(result, kept=kept) | ir.PartialReduce(result, kept=kept):
            _require(isinstance(result, ir.Access) or not kept, "a reduction that keeps axes gives a scalar")
        case ir.Check(condition) | ir.If(condition):
            _require(condition.dtype == ir.BOOL, f"a condition is {condition.dtype}")
        case ir.Alias() | ir.Swap() | ir.Refresh() | ir.Loop() | ir.UnrolledLoop():
            for name, source in walk.moves(statement):
                _require(
                    _form(name) == _form(source), f"{name.name} and {source.name} differ in type or layout"
                )
        case ir.Call(filled, routine, arguments):
            _require(filled not in arguments, f"{routine.name} overwrites its argument")
            for buffer in statement.buffers:
                _require(
                    buffer.is_packed or isinstance(routine.meaning, Transform | Transposition),
                    f"{routine.name} is given {buffer.name}, which has gaps",
                )
        case ir.Allocate() | ir.AllReduce() | ir.Communicate():
            pass
        case _:
            assert_never(statement)


def _form(symbol: ir.Symbol) -> object:
    return symbol.layout if isinstance(symbol, ir.Buffer) else (symbol.dtype,)
