"""Make each error that NumPy would warn of leave a sign in compiled code, for the host to read afterwards.

Floats do that themselves, in the processor's flags. Integers do not, so `check_integers` puts a `Check` ahead
of each operation that could fail. The optimisations carry that along like any check. Then
`tally_integer_errors` turns it into a count. For two int8 scalars:

    c = a + b      ->      errors += not (-128 <= float(a) + float(b) < 128); c = a + b

Work that nothing uses leaves no sign, because dead code elimination removes it. Where a warning would end the
program, `keep_unused_work` makes the results of such work outputs.

Needs: `check_integers` and `keep_unused_work` take a program with one operation in each statement, as it was
captured. They follow `hoist_checks.py`, so that a check which only counts is never hoisted.
Right because no value that the program uses changes.
"""

import math
from collections.abc import Container, Iterator
from dataclasses import replace

import numpy as np

from stencil_nb.compile.float_errors import FloatError
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.hazards import INTEGER_DIVISIONS, may_wrap
from stencil_nb.compile.ir.overlap import reach


def _check(kind: FloatError, condition: ir.Expr, statement: ir.Let | ir.Assign) -> ir.Check:
    return ir.Check(condition, "NumPy warns", statement.spans[-1], warns_of=kind)


def check_integers(program: ir.Program, numpy_scalars: Container[ir.Var]) -> ir.Program:
    """For a program as it was captured, with one operation in each statement."""

    def checks(statement: ir.Statement) -> Iterator[ir.Statement]:
        if not (isinstance(statement, (ir.Assign, ir.Let)) and isinstance(op := statement.value, ir.Op)):
            return
        if isinstance(statement, ir.Let) and statement.variable not in numpy_scalars:
            return
        if op.name in INTEGER_DIVISIONS and op.dtype.kind in "iu":
            yield from _divisor_is_nonzero(statement, op.args[1])
        elif isinstance(statement, ir.Let) and may_wrap(op):
            yield _check(FloatError.OVERFLOW, _fits(op), statement)

    return walk.expand(program, lambda statement: (*checks(statement), statement))


def _divisor_is_nonzero(statement: ir.Let | ir.Assign, divisor: ir.Expr) -> Iterator[ir.Statement]:
    if isinstance(divisor, ir.Const) and divisor.value:
        return
    condition = ir.cast(divisor, ir.BOOL)
    if isinstance(statement, ir.Assign) and statement.shape and walk.loads(divisor):
        verdict = ir.Var("nonzero", ir.BOOL)
        yield ir.Reduce(verdict, "bitwise_and", condition, statement.shape, statement.spans)
        condition = verdict
    yield _check(FloatError.DIVIDE, condition, statement)


def _fits(op: ir.Op) -> ir.Expr:
    exact, limits = ir.Op(op.name, tuple(ir.cast(a, ir.FLOAT) for a in op.args), ir.FLOAT), np.iinfo(op.dtype)
    above = ir.Op("greater_equal", (exact, ir.Const(float(limits.min), ir.FLOAT)), ir.BOOL)
    below = ir.Op("less", (exact, ir.Const(float(limits.max + 1), ir.FLOAT)), ir.BOOL)
    return ir.Op("bitwise_and", (above, below), ir.BOOL)


def tally_integer_errors(program: ir.Program) -> ir.Program:
    tallies: dict[FloatError, ir.Var] = {}

    def tallied(statement: ir.Statement) -> ir.Block:
        if not isinstance(statement, ir.Check) or statement.warns_of is None:
            return (statement,)
        tally = tallies.setdefault(statement.warns_of, ir.Var("integer_errors", ir.INT))
        failed = ir.cast(ir.Op("logical_not", (statement.condition,), ir.BOOL), ir.INT)
        return (ir.Let(tally, ir.Op("add", (tally, failed), ir.INT)),)

    program = walk.expand(program, tallied)
    return replace(program, outputs=(*program.outputs, *tallies.values()), tallies=tallies)


def unused_work(program: ir.Program) -> list[ir.Symbol]:
    """The results of a captured program of which some element may never be needed."""
    everything = list(walk.statements(program.body))
    used: set[ir.Symbol] = walk.moved_symbols(program.body)
    for statement in everything:
        shape, operands = walk.shape_of(statement), walk.operands(statement)
        used.update(statement.arguments if isinstance(statement, ir.Call) else ())
        if operands and isinstance(operands[0], ir.Op) and operands[0].name == "where":
            operands = operands[0].args[:1]  # Either side may go unused.
        for part in walk.subexpressions(*operands):
            if isinstance(part, ir.Var):
                used.add(part)
            elif isinstance(part, ir.Access) and part.buffer not in used and _reads_all(part, shape):
                used.add(part.buffer)
    made = [s.buffer for s in everything if isinstance(s, ir.Allocate)]
    scalars = [s.variable for s in everything if isinstance(s, ir.Let) and s.value.dtype.kind in "fc"]
    sums = [s.result for s in everything if isinstance(s, ir.Reduce) and isinstance(s.result, ir.Var)]
    results: list[ir.Symbol] = [*made, *scalars, *sums]
    return [symbol for symbol in results if symbol not in used]


def _reads_all(load: ir.Access, shape: ir.Shape) -> bool:
    sides = [reach(index, shape) for index in load.indices]
    is_whole = sides == list(map(range, load.buffer.shape))
    return is_whole and not load.is_indirect and math.prod(shape) >= load.buffer.size


def keep_unused_work(program: ir.Program) -> ir.Program:
    outputs = tuple(dict.fromkeys([*program.outputs, *unused_work(program)]))
    return replace(program, outputs=outputs, has_final_iteration=False, keeps_unused_work=True)
