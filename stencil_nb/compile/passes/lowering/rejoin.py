"""Put a temporary back into the one statement that reads it, where that is the next and reads it once.

Right because a statement reads all before it writes. The result may read what it overwrites, so it is for a
back end that can write elsewhere, and so do in one pass over memory what takes two in place.
"""

import math
from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk


def rejoin_updates(program: ir.Program) -> ir.Program:
    mentions = walk.mentions(program.body)
    mentions.update(program.outputs)

    def rejoin(block: ir.Block) -> ir.Block:
        result: list[ir.Statement] = []
        for statement in block:
            match result[-2:], statement:
                case [ir.Allocate(buffer), ir.Assign() as first], ir.Assign() if (
                    first.target.buffer is buffer and mentions[buffer] == 3  # Made, written and read.
                ):
                    if joined := _joined(first, statement):
                        result[-2:], statement = [], joined
            result.append(statement)
        return tuple(result)

    return replace(program, body=walk.map_blocks(program.body, rejoin))


def _joined(first: ir.Assign, second: ir.Assign) -> ir.Assign | None:
    buffer, accesses = first.target.buffer, walk.accesses(second)
    is_read_once = sum(access.buffer is buffer for access in accesses[1:]) == 1
    if not (first.covers_target and is_read_once and buffer.size == math.prod(second.shape)):
        return None
    if any(access.is_indirect for access in accesses):
        return None

    def put_in(leaf: ir.Expr) -> ir.Expr:
        if isinstance(leaf, ir.Access) and leaf.buffer is buffer:
            return walk.reindex(first.value, leaf.indices)
        return leaf

    spans = tuple(dict.fromkeys(first.spans + second.spans))
    return replace(second, value=walk.rewrite(second.value, put_in), spans=spans)
