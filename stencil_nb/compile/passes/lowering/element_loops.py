"""Strip-mining for the CPU: run a slice of changing length as loops with run-time bounds.

    over [9000] if i0 < count:      ->      for block in range(0, whole, 256): over [256]: y[block + i0] = 0
        y[i0] = 0                           for element in range(whole, count): y[element] = 0

The work is then that of the slice, and a short slice launches no kernel. An inner loop on a few elements, as
over the three components of a position, also becomes single elements, since a launch would take longer than
they do. Floats are summed with their rounding errors kept. A statement stays whole if its iteration does
about as much work anyway, because a loop would only split that iteration's kernels.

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

_STRIPS = (4096, 256)
"""Elements in a launch. The second repays a kernel, and beside the first a launch costs nothing."""
_FEW = 32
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
                inside = each.counter is not outermost and _fixed_elements(each.body) <= _FEW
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


def _fixed_elements(block: ir.Block) -> int:
    return sum(growth.elements(s) for s in walk.statements(block) if walk.shape_of(s) and not _hints(s))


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
    if not shape or (not any(counts) and math.prod(shape) > _FEW):
        return _innermost(statement, totals)

    def row(at: ir.Var, totals: Totals) -> Piece:
        part = _moved(statement, (ir.Index.of(at), *ir.identity(len(shape) - 1)), shape[1:])
        return _nest(part, counts[1:], totals)

    if counts[0] is None:
        return _loop(_ZERO, _number(shape[0]), 1, row, totals, span, range(shape[0]))
    block: ir.Block = ()
    start: ir.Expr = _ZERO
    count, is_indirect = counts[0], any(access.is_indirect for access in walk.accesses(statement))

    def strip(width: int, at: ir.Var, totals: Totals) -> Piece:
        first, *others = ir.identity(len(shape))
        return _innermost(_moved(statement, (first + ir.Index.of(at), *others), (width, *shape[1:])), totals)

    for width in () if is_indirect or any(counts[1:]) else _widths(shape):
        whole = ir.Var("whole", ir.INT)
        strips, totals = _unless_empty(start, whole, width, partial(strip, width), totals, span)
        block += ir.Let(whole, ir.Op("bitwise_and", (count, ir.Const(-width, ir.INT)), ir.INT)), *strips
        start = whole
    rest, totals = _unless_empty(start, count, 1, row, totals, span)
    return block + rest, totals


def _widths(shape: ir.Shape) -> list[int]:
    """The rows in each kind of strip that this box can hold several of, as powers of two."""
    rows = (elements // math.prod(shape[1:]) for elements in _STRIPS)
    return [1 << (count.bit_length() - 1) for count in rows if 1 < count <= shape[0] // 4]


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
    step: int,
    body: Callable[[ir.Var, Totals], Piece],
    totals: Totals,
    span: Span,
) -> Piece:
    (loop, ends), joined = _loop(start, stop, step, body, totals, span), _fresh(totals)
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
    term, ends = ir.Var("term", totals[0].dtype), _fresh(totals)

    def op(name: str, *args: ir.Expr) -> ir.Expr:
        return ir.Op(name, args, term.dtype)

    first = (
        replace(statement, result=term) if statement.shape else ir.Let(term, statement.value, statement.spans)
    )
    values = [op(statement.op, totals[0], term)]
    if totals[1:]:  # Knuth's two-sum.
        taken = op("subtract", ends[0], totals[0])
        errors = op("subtract", totals[0], op("subtract", ends[0], taken)), op("subtract", term, taken)
        values.append(op("add", totals[1], op("add", *errors)))
    return (first, *map(ir.Let, ends, values)), ends
