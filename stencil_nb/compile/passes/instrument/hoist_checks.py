"""Move the checks that need no data into an inspector loop, which the host runs ahead of the real loop.

    for n: check n < 8; u[n] = 0      ->      inspector:  for n: check n < 8
                                              program:    for n: u[n] = 0

*Data* is the contents of any array, and every scalar that depends on them. The inspector is the loop without
its data, so it is cheap. It tells the host on which iteration a check will first fail, and compiled code
stops short of that one. A check on data stays, and the host has to be ready to roll an iteration back.

The inspector also finds where a `while` on scalars ends. If no check stays, the host then knows beforehand
which iteration is the final one, and `has_final_iteration` is set for `defer_stores.py`.

Needs: a program as it was captured. One that is not a resumable loop is left alone.
Right because the inspector computes the same scalars in the same order, and the real loop runs only the
iterations that the inspector has passed.
"""

from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.dead_code import eliminate_dead_code
from stencil_nb.compile.passes.inline_scalars import inline_scalars
from stencil_nb.system.pacing import give_way


def hoist_checks(program: ir.Program) -> ir.Program:
    loop = program.loop
    if loop is None:
        return program
    ahead, rest = _split_loop(loop, set())
    if ahead.proceed is not loop.proceed:
        # Where data ends the loop, the inspector runs past the end. Inner loops of no fixed length may grow
        # without bound there, so those keep their checks.
        inner = (s for s in walk.statements(loop.body) if isinstance(s, ir.Loop) and not s.extent)
        ahead, rest = _split_loop(loop, {each.counter for each in inner})
    shows_temporaries = not walk.allocated(rest.body).isdisjoint(program.outputs)
    is_end_known = ahead.proceed is loop.proceed and not walk.has_checks(rest.body)
    has_final_iteration = shows_temporaries and is_end_known
    main = replace(program, body=(rest,), has_final_iteration=has_final_iteration)
    if not (walk.has_checks(ahead.body) or (has_final_iteration and ahead.proceed)):
        return main
    inspector = eliminate_dead_code(ir.Program(program.inputs, (ahead,), (), resumable=True))
    inspector = replace(inspector, body=walk.map_loops(inspector.body, _skip_repeats))
    return replace(main, inspector=inline_scalars(inspector))


def without_data(block: ir.Block, data: set[ir.Symbol]) -> ir.Block:
    """The statements that need no data. Adds to `data` the symbols that do."""
    return _split(block, data)[0]


def _needs_data(data: set[ir.Symbol], *values: ir.Expr | None) -> bool:
    return any(not isinstance(s, ir.Var) or s in data for s in walk.symbols(*filter(None, values)))


def _split(block: ir.Block, data: set[ir.Symbol]) -> tuple[ir.Block, ir.Block]:
    """The inspector's part of a block, and the block without the checks that are in that part."""
    parts = [_split_statement(statement, data) for statement in block]
    return tuple(ahead for ahead, _ in parts if ahead), tuple(rest for _, rest in parts if rest)


def _split_statement(
    statement: ir.Statement, data: set[ir.Symbol]
) -> tuple[ir.Statement | None, ir.Statement | None]:
    give_way()
    if isinstance(statement, ir.Check | ir.Let) and not _needs_data(data, *walk.operands(statement)):
        return statement, None if isinstance(statement, ir.Check) else statement
    if isinstance(statement, ir.If) and not _needs_data(data, statement.condition):
        sides = zip(_split(statement.then, data), _split(statement.otherwise, data), strict=True)
        inspected, remaining = (replace(statement, then=one, otherwise=other) for one, other in sides)
        return inspected, remaining
    if isinstance(loop := statement, ir.Loop) and not _needs_data(data, loop.counter, loop.start, loop.stop):
        ahead, rest = _split_loop(loop, data)
        if ahead.proceed is loop.proceed:
            return ahead, rest
    # Every other statement stays as it is, and whatever it writes counts as data.
    data |= walk.written((statement,))
    return None, statement


def _split_loop(loop: ir.Loop, data: set[ir.Symbol]) -> tuple[ir.Loop, ir.Loop]:
    """Data reaches later iterations through the carries, so the body is split to a fixed point."""
    carried_data = {c.symbol for c in loop.carries if not isinstance(c.symbol, ir.Var) or c.initial in data}
    while True:
        found = data | carried_data
        ahead, rest = _split(loop.body, found)
        more = {carry.symbol for carry in loop.carries if carry.following in found} - carried_data
        if not more:
            break
        carried_data |= more
    data |= found
    carries = tuple(carry for carry in loop.carries if carry.symbol not in data)
    proceed = None if loop.proceed in data else loop.proceed
    return replace(loop, carries=carries, body=ahead, proceed=proceed), replace(loop, body=rest)


def _skip_repeats(loop: ir.Loop) -> ir.Loop:
    """An inner loop that checks the same on every iteration of this one runs only on the first."""
    changing = set(walk.writes(loop))
    result: list[ir.Statement] = []
    for statement in loop.body:
        inner = walk.statements((statement,))
        if any(symbol in changing for each in inner for symbol in walk.reads(each)):
            changing |= walk.written((statement,))
        elif isinstance(statement, ir.Loop) and _stands_alone(statement, loop):
            is_first = ir.Op("equal", (loop.counter, loop.start), ir.BOOL)
            statement = ir.If(is_first, (statement,), (), statement.span)
        result.append(statement)
    return replace(loop, body=tuple(result))


def _stands_alone(inner: ir.Loop, outer: ir.Loop) -> bool:
    others = walk.statements(tuple(statement for statement in outer.body if statement is not inner))
    return walk.written((inner,)).isdisjoint(
        symbol for each in (outer, *others) for symbol in walk.reads(each)
    )
