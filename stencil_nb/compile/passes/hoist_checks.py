"""Split the checks that need no data off into a program that runs ahead of the loop.

Compiled code is cheap to leave only between iterations, so the host should know beforehand on which iteration
a check fails. The rehearsal is the loop without anything that depends on an array's contents. It also tells
when a `while` on counters will end, so that the final iteration can be marked. A check that depends on data
stays where it is, and the host rolls the iteration back if it fails.
"""

from dataclasses import replace

from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.nodes import (
    BOOL,
    Block,
    Check,
    Expr,
    If,
    Let,
    Loop,
    Op,
    Program,
    Statement,
    Symbol,
    Var,
)
from stencil_nb.compile.passes.dead_code import eliminate_dead_code
from stencil_nb.compile.passes.inline_scalars import inline_scalars


def hoist_checks(program: Program) -> Program:
    loop = program.loop
    if loop is None:
        return program
    ahead = _loop(loop, set())
    if ahead.proceed is not loop.proceed:
        # Iterations past the end may be ever longer, so where data ends the loop, inner ones check for
        # themselves.
        counters = {s.counter for s in walk.statements(loop.body) if isinstance(s, Loop) and not s.extent}
        ahead = _loop(loop, set(counters))
    rehearsed = {id(statement) for statement in walk.statements(ahead.body) if isinstance(statement, Check)}
    body = walk.map_blocks(program.body, lambda block: tuple(s for s in block if id(s) not in rehearsed))
    shows_temporaries = not walk.allocated(body).isdisjoint(program.outputs)
    has_final_iteration = shows_temporaries and ahead.proceed is loop.proceed and not walk.has_checks(body)
    main = replace(program, body=body, has_final_iteration=has_final_iteration)
    if not (rehearsed or (has_final_iteration and ahead.proceed)):
        return main
    inspector = eliminate_dead_code(Program(program.inputs, (ahead,), (), resumable=True))
    inspector = replace(inspector, body=walk.map_blocks(inspector.body, _skip_repeats))
    return replace(main, inspector=inline_scalars(inspector))


def _depends(value: Expr | None, data: set[Symbol]) -> bool:
    return value is not None and any(not isinstance(s, Var) or s in data for s in walk.symbols(value))


def without_data(block: Block, data: set[Symbol]) -> Block:
    """The statements that need no data. Adds to `data` the symbols that do."""
    kept: list[Statement] = []
    for statement in block:
        match statement:
            case Check(value) | Let(_, value) if not _depends(value, data):
                kept.append(statement)
                continue
            case If(condition, then, otherwise) if not _depends(condition, data):
                kept.append(
                    replace(statement, then=without_data(then, data), otherwise=without_data(otherwise, data))
                )
                continue
            case Loop(counter, start, stop) if not any(
                _depends(each, data) for each in (counter, start, stop)
            ):
                ahead = _loop(statement, data)
                if ahead.proceed is statement.proceed:
                    kept.append(ahead)
                    continue
        data |= walk.written((statement,))
    return tuple(kept)


def _loop(loop: Loop, data: set[Symbol]) -> Loop:
    carried_data = {c.symbol for c in loop.carries if not isinstance(c.symbol, Var) or c.initial in data}
    while True:
        found = data | carried_data
        body = without_data(loop.body, found)
        more = {carry.symbol for carry in loop.carries if carry.following in found} - carried_data
        if not more:
            break
        carried_data |= more
    data |= found
    carries = tuple(carry for carry in loop.carries if carry.symbol not in data)
    return replace(loop, carries=carries, body=body, proceed=None if loop.proceed in data else loop.proceed)


def _skip_repeats(block: Block) -> Block:
    return tuple(replace(s, body=_first_iteration_only(s)) if isinstance(s, Loop) else s for s in block)


def _first_iteration_only(loop: Loop) -> Block:
    """An inner loop that checks the same on every iteration of this one runs only on the first."""
    changing = set(walk.writes(loop))
    result: list[Statement] = []
    for statement in loop.body:
        inner = walk.statements((statement,))
        if any(symbol in changing for each in inner for symbol in walk.reads(each)):
            changing |= walk.written((statement,))
        elif isinstance(statement, Loop) and _stands_alone(statement, loop):
            statement = If(Op("equal", (loop.counter, loop.start), BOOL), (statement,), (), statement.span)
        result.append(statement)
    return tuple(result)


def _stands_alone(inner: Loop, outer: Loop) -> bool:
    others = walk.statements(tuple(statement for statement in outer.body if statement is not inner))
    return walk.written((inner,)).isdisjoint(
        symbol for each in (outer, *others) for symbol in walk.reads(each)
    )
