"""Forward substitution into an update: undo `separate_self_overlap`, for a target that can write elsewhere.

    new_u = u[1:] + u[:-1]; u[1:] = new_u      ->      u[1:] = u[1:] + u[:-1]

It takes any temporary that only the next statement reads, once for each element. Given a second memory, the
joined statement then goes through the array once, and not twice.

Needs: nothing. The result may read what it overwrites, so the target has to double-buffer it, separate it
again, or have value semantics, as JAX does.
Right because a statement reads all before it writes.
"""

import math
from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.inline_temporaries import substituted
from stencil_nb.system.pacing import give_way


def rejoin_updates(program: ir.Program) -> ir.Program:
    mentions = walk.mentions(program.body)
    mentions.update(program.outputs)

    def rejoin(block: ir.Block) -> ir.Block:
        result: list[ir.Statement] = []
        for statement in block:
            give_way()
            producer = result[-1] if len(result) > 1 else None
            if isinstance(producer, ir.Assign) and isinstance(statement, ir.Assign):
                buffer = producer.target.buffer
                is_private = mentions[buffer] == 3  # Allocated, written and read.
                if is_private and result[-2] == ir.Allocate(buffer) and _reads_once(statement, producer):
                    result[-2:], statement = [], substituted(producer, statement)
            result.append(statement)
        return tuple(result)

    return replace(program, body=walk.map_blocks(program.body, rejoin))


def _reads_once(consumer: ir.Assign, producer: ir.Assign) -> bool:
    buffer, accesses = producer.target.buffer, walk.accesses(consumer)
    has_one_load = sum(access.buffer is buffer for access in accesses[1:]) == 1
    is_direct = not any(access.is_indirect for access in accesses)
    return producer.covers_target and has_one_load and is_direct and buffer.size == math.prod(consumer.shape)
