"""Renaming, as for SSA form: give each whole overwrite of a temporary a buffer of its own.

    t = u * v; t += w      ->      t_1 = u * v; t = t_1 + w

Each version is then written once, which `inline_temporaries.py` needs.

Needs: nothing. A temporary that a loop, a branch, a gather or an `Alias` touches is not renamed after that.
Right because nothing after a whole overwrite can see the contents before it. The last version keeps the
buffer, which the user may hold.
"""

from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.system.pacing import give_way


def rename_temporaries(program: ir.Program) -> ir.Program:
    if program.keeps_unused_work:  # A version that nothing reads would be removed, and its flags with it.
        return program
    return replace(program, body=walk.map_blocks(program.body, _rename))


def _rename(block: ir.Block) -> ir.Block:
    result: list[list[ir.Statement]] = []
    users: dict[ir.Buffer, list[int]] = {}  # The positions that mention a temporary's current version.
    for statement in block:
        give_way()
        if (
            isinstance(statement, ir.Assign)
            and len(users.get(statement.target.buffer, ())) > 1
            and _is_simple(statement)
            and statement.covers_target
        ):
            buffer = statement.target.buffer
            earlier = replace(buffer)
            for position in users[buffer]:
                result[position] = [_renamed(each, buffer, earlier) for each in result[position]]
            users[buffer] = [len(result)]
            result.append([ir.Allocate(buffer)])
            statement = replace(statement, value=walk.rename(statement.value, {buffer: earlier}))
        if isinstance(statement, ir.Allocate):
            users[statement.buffer] = []
        is_simple = _is_simple(statement)
        for inner in walk.statements((statement,)):
            for symbol in {*walk.reads(inner), *walk.writes(inner)}:
                if isinstance(symbol, ir.Buffer) and symbol in users:
                    if is_simple:
                        users[symbol].append(len(result))
                    else:
                        del users[symbol]
        result.append([statement])
    return tuple(statement for group in result for statement in group)


def _is_simple(statement: ir.Statement) -> bool:
    if isinstance(statement, (ir.Assign, ir.Reduce, ir.Let)):
        is_indirect = any(access.is_indirect for access in walk.accesses(statement))
        return not is_indirect and not (isinstance(statement, ir.Reduce) and statement.kept)
    return isinstance(statement, ir.Allocate)


def _renamed(statement: ir.Statement, old: ir.Buffer, new: ir.Buffer) -> ir.Statement:
    if isinstance(statement, ir.Allocate):
        return ir.Allocate(new)
    return walk.map_accesses(statement, lambda access: walk.rename(access, {old: new}))
