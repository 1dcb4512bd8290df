"""For the CPU: run slices of changing length, and short rows, as loops in the driver.

    over [9000] if i0 < count:      ->      vector loop element from 0 to count:
        y[i0] = 0                               y[element] = 0

The work is then that of the slice, and no kernel is launched for it. Only what is long enough for threads
becomes kernels, in strips. An inner loop that goes from row to row of small arrays becomes such loops too,
since a launch would take longer than a row does. Floats are summed in blocks, with the rounding errors kept.
A statement stays whole if its iteration does about as much work anyway, because a loop would only split that
iteration's kernels.

Needs: the hints that `shorten.py` leaves, and `separate_self_overlap`. No hint remains afterwards.
Right because the elements of a statement are independent, a scatter keeps its order, and only elements that
the hints rule out are skipped.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import growth, slices, walk
from stencil_nb.compile.ir import nodes as ir

Selective = ir.Assign | ir.Reduce
Counts = tuple[ir.Expr | None, ...]
"""For each axis of a box: how many elements count, or None for all."""
Totals = tuple[ir.Var, ...]
"""A reduction so far: nothing for a store, the total, or a sum of floats and its rounding error."""
Piece = tuple[ir.Block, Totals]

_STRIP = 32768
"""Elements in a launch that threads can share."""
_SHORT = 2048
"""This many elements take about as long as a few launches."""
_FEW, _COMPONENTS = 32, 4
_SUM_BLOCK = 512
_ZERO = ir.Const(0, ir.INT)


def to_element_loops(program: ir.Program) -> ir.Program:
    outermost = program.loop and program.loop.counter

    def visit(block: ir.Block, around: int, is_small: bool) -> ir.Block:
        """`around` is the work that the rest of the iteration is sure to do."""
        sure = max(around, sum(growth.elements(s) for s in block if walk.shape_of(s) and not _hints(s)))
        result: list[ir.Statement] = []
        for each in block:
            if isinstance(each, Selective) and each.shape:
                is_dear = each.only and growth.elements(each) > growth.SLACK * sure
                result += _as_loops(each) if is_small or is_dear else (replace(each, only=()),)
            elif isinstance(each, ir.Loop):
                inside = each.counter is not outermost and _is_small(each)
                result.append(replace(each, body=visit(each.body, 0, inside)))
            else:
                result.append(walk.map_inner(each, partial(visit, around=sure, is_small=is_small)))
        return tuple(result)

    return replace(program, body=visit(walk.expand(program, _longest_version).body, 0, False))


def _hints(statement: ir.Statement) -> tuple[ir.Expr, ...]:
    return statement.only if isinstance(statement, Selective) else ()


def _longest_version(statement: ir.Statement) -> ir.Block:
    if isinstance(statement, ir.If) and statement.is_short_cut and any(map(_hints, statement.otherwise)):
        return statement.otherwise
    return (statement,)


def _is_small(loop: ir.Loop) -> bool:
    """A loop whose counter is no index is a time loop, which fusion and blocking serve better."""
    if walk.calls(loop.body):
        return False
    fixed = (s for s in walk.statements(loop.body) if walk.shape_of(s) and not _hints(s))
    return sum(map(growth.elements, fixed)) <= (
        _SHORT if loop.counter in walk.in_indices(loop.body) else _FEW
    )


def _as_loops(statement: Selective) -> ir.Block:
    hints, statement = statement.only, replace(statement, only=())
    counts = dict(filter(None, map(growth.slice_hint, hints)))
    if hints and len(counts) == len(hints):  # An axis of length one has lost its number, and keeps its test.
        statement = replace(statement, value=slices.where_selected(statement.value, hints))
        if isinstance(statement, ir.Assign):
            statement = replace(statement, target=slices.within(statement.target))
    if isinstance(statement, ir.Assign):
        statement = replace(statement, final_only=False)
    return _nest(statement, tuple(map(counts.get, range(len(statement.shape)))), ())[0]


def _nest(statement: Selective, counts: Counts, totals: Totals) -> Piece:
    """Loops over the leading axes, for as long as a changing axis is left or the rest is small."""
    shape, span = statement.shape, statement.spans[-1]
    if isinstance(statement, ir.Reduce) and not (statement.kept or totals):
        return _reduction(statement, counts), ()
    if not shape or (not any(counts) and math.prod(shape) > _SHORT):
        return _innermost(statement, totals)

    def row(at: ir.Var, totals: Totals) -> Piece:
        part = _moved(statement, (ir.Index.of(at), *ir.identity(len(shape) - 1)), shape[1:])
        return _nest(part, counts[1:], totals)

    def rows(start: ir.Expr, stop: ir.Expr, totals: Totals) -> Piece:
        if shape[1:] or shape[0] <= _COMPONENTS:
            return _loop(start, stop, 1, row, totals, span, None if counts[0] else range(shape[0]))
        return _vectorised(statement, start, stop, totals)

    if (count := counts[0]) is None:
        return rows(_ZERO, _number(shape[0]), totals)
    width = 1 << max(_STRIP // math.prod(shape[1:]), 1).bit_length() - 1
    is_indirect = any(access.is_indirect for access in walk.accesses(statement))
    if is_indirect or any(counts[1:]) or not 1 < width <= shape[0] // 4:
        return _unless_empty(_ZERO, count, rows, totals, span)

    def strip(at: ir.Var, totals: Totals) -> Piece:
        first, *others = ir.identity(len(shape))
        return _innermost(_moved(statement, (first + ir.Index.of(at), *others), (width, *shape[1:])), totals)

    def strips(start: ir.Expr, stop: ir.Expr, totals: Totals) -> Piece:
        return _loop(start, stop, width, strip, totals, span)

    whole = ir.Var("whole", ir.INT)
    first, totals = _unless_empty(_ZERO, whole, strips, totals, span)
    rest, totals = _unless_empty(whole, count, rows, totals, span)
    return (
        ir.Let(whole, ir.Op("bitwise_and", (count, ir.Const(-width, ir.INT)), ir.INT)),
        *first,
        *rest,
    ), totals


def _vectorised(statement: Selective, start: ir.Expr, stop: ir.Expr, totals: Totals) -> Piece:
    """For a statement with one axis."""
    span = statement.spans[-1]

    def element(at: ir.Var, totals: Totals) -> Piece:
        one = _moved(statement, (ir.Index.of(at),), ())
        if isinstance(one, ir.Assign):
            return (one,), ()
        (end,) = ends = _fresh(totals)
        return (ir.Let(end, ir.Op(one.op, (*totals, one.value), end.dtype), one.spans),), ends

    def run(start: ir.Expr, stop: ir.Expr, totals: Totals) -> Piece:
        (loop,), ends = _loop(start, stop, 1, element, totals, span)
        assert isinstance(loop, ir.Loop)
        return (
            replace(loop, is_vectorised=True, expected_iterations=min(*statement.shape, _SUM_BLOCK)),
        ), ends

    def block(at: ir.Var, totals: Totals) -> Piece:
        zero = ir.Var("part", totals[0].dtype)
        end = ir.Op("minimum", (ir.Op("add", (at, ir.Const(_SUM_BLOCK, ir.INT)), ir.INT), stop), ir.INT)
        summing, (part,) = run(at, end, (zero,))
        adding, ends = _combined("add", totals, part)
        return (ir.Let(zero, ir.Const(0.0, zero.dtype)), *summing, *adding), ends

    return _loop(start, stop, _SUM_BLOCK, block, totals, span) if totals[1:] else run(start, stop, totals)


def _moved(statement: Selective, axes: tuple[ir.Index, ...], shape: ir.Shape) -> Selective:
    statement = replace(statement, value=walk.reindex(statement.value, axes), shape=shape)
    if isinstance(statement, ir.Assign):
        return replace(statement, target=statement.target.substitute(axes))
    if isinstance(statement.result, ir.Access) and statement.kept:
        kept = statement.kept - (len(axes) - len(shape))
        return replace(statement, result=statement.result.substitute(axes), kept=kept)
    return statement


def _number(value: int) -> ir.Expr:
    """A number that depends on the grid's size. As a `Const`, it would be written into the generated code."""
    return ir.Position(ir.Index(value))


def _fresh(totals: Totals) -> Totals:
    return tuple(ir.Var(total.name, total.dtype) for total in totals)


def _loop(
    start: ir.Expr,
    stop: ir.Expr,
    step: int,
    body: Callable[[ir.Var, Totals], Piece],
    totals: Totals,
    span: Span,
    extent: range | None = None,
) -> Piece:
    counter, heads = ir.Var("element" if step == 1 else "block", ir.INT), _fresh(totals)
    block, ends = body(counter, heads)
    carries = tuple(map(ir.Carry, heads, totals, ends))
    return (
        ir.Loop(counter, start, stop, step, carries, block, None, span, len(extent or [0]), extent),
    ), ends


def _unless_empty(
    start: ir.Expr,
    stop: ir.Expr,
    loop_of: Callable[[ir.Expr, ir.Expr, Totals], Piece],
    totals: Totals,
    span: Span,
) -> Piece:
    (loop, ends), joined = loop_of(start, stop, totals), _fresh(totals)
    then, otherwise = (*loop, *map(ir.Let, joined, ends)), tuple(map(ir.Let, joined, totals))
    return (ir.If(ir.Op("less", (start, stop), ir.BOOL), then, otherwise, span),), joined


def _reduction(statement: ir.Reduce, counts: Counts) -> ir.Block:
    dtype, spans = statement.result.dtype, statement.spans
    names = ("total", "lost") if statement.op == "add" and dtype.kind == "f" else ("total",)
    totals = tuple(ir.Var(name, dtype) for name in names)
    if statement.op in ("maximum", "minimum"):  # A check has shown that there is a first element.
        first = walk.reindex(statement.value, (ir.Index(),) * len(counts))
    else:
        first = ir.Const(dtype.type(ir.neutral(statement.op, dtype)).item(), dtype)
    block, (total, *lost) = _nest(statement, counts, totals)
    value: ir.Expr = total
    if lost:  # The error of an infinite sum is NaN.
        is_known = ir.Op("equal", (lost[0], lost[0]), ir.BOOL)
        value = ir.Op("where", (is_known, ir.Op("add", (total, lost[0]), dtype), total), dtype)
    result = statement.result
    last = ir.Let(result, value, spans) if isinstance(result, ir.Var) else ir.Assign(result, value, (), spans)
    return *(ir.Let(each, first, spans) for each in totals), *block, last


def _innermost(statement: Selective, totals: Totals) -> Piece:
    """One element or one kernel. A reduction's result joins the totals."""
    if isinstance(statement, ir.Assign) or not totals:
        return (statement,), ()
    term = ir.Var("term", totals[0].dtype)
    first = (
        replace(statement, result=term) if statement.shape else ir.Let(term, statement.value, statement.spans)
    )
    joining, ends = _combined(statement.op, totals, term)
    return (first, *joining), ends


def _combined(name: str, totals: Totals, term: ir.Var) -> Piece:
    def op(name: str, *args: ir.Expr) -> ir.Expr:
        return ir.Op(name, args, term.dtype)

    ends, values = _fresh(totals), [op(name, totals[0], term)]
    if totals[1:]:  # Knuth's two-sum.
        taken = op("subtract", ends[0], totals[0])
        errors = op("subtract", totals[0], op("subtract", ends[0], taken)), op("subtract", term, taken)
        values.append(op("add", totals[1], op("add", *errors)))
    return tuple(map(ir.Let, ends, values)), ends
