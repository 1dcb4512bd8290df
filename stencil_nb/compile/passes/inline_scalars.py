"""Forward substitution of scalars: write a nameless scalar into the one statement that uses it.

    tmp = u[1]; tmp_2 = 2 * tmp; u[0] = tmp_2      ->      u[0] = 2 * u[1]

Generated code then reads like the source, and a boundary condition is one statement, which can join a kernel.
Nothing moves into an array statement, where it would be computed for each element, or into an index.

Needs: nothing.
Right because the scalar is set once and read once, in one block, and no statement between the two changes an
element that it loads.
"""

from collections import Counter
from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import Writes
from stencil_nb.system.pacing import give_way

_LARGEST_EXPRESSION = 40


def inline_scalars(program: ir.Program) -> ir.Program:
    everything = list(walk.statements(program.body))
    mentions = Counter(s for each in everything for s in (*walk.reads(each), *walk.writes(each)))
    mentions.update(program.outputs)
    for statement in everything:
        give_way()
        parts = [*walk.subexpressions(*walk.operands(statement)), walk.target_of(statement)]
        indexed = (part for part in parts if isinstance(part, ir.Access | ir.Position))
        mentions.update(walk.symbols(*(operand for part in indexed for operand in walk.index_operands(part))))

    def inline(block: ir.Block) -> ir.Block:
        result: list[ir.Statement | None] = list(block)
        writes = Writes(block)
        user = {symbol: position for position, each in enumerate(block) for symbol in walk.reads(each)}
        for position, let in enumerate(result):
            give_way()
            if isinstance(let, ir.Let) and let.variable.name == ir.UNNAMED and mentions[let.variable] == 2:
                later = user.get(let.variable, position)
                is_safe = later > position and not writes.change(let.value, (), position, later)
                if is_safe and (merged := _substituted(let, result[later])):
                    result[position], result[later] = None, merged
        return tuple(statement for statement in result if statement)

    return replace(program, body=walk.map_blocks(program.body, inline))


def _substituted(let: ir.Let, statement: ir.Statement | None) -> ir.Statement | None:
    if len(walk.subexpressions(let.value)) > _LARGEST_EXPRESSION:
        return None

    def put_in(leaf: ir.Expr) -> ir.Expr:
        return let.value if leaf is let.variable else leaf

    if isinstance(statement, ir.Let | ir.Assign) and not walk.shape_of(statement):
        return replace(statement, value=walk.rewrite(statement.value, put_in))
    if isinstance(statement, ir.If | ir.Check) and not walk.loads(let.value):
        return replace(statement, condition=walk.rewrite(statement.condition, put_in))
    return None
