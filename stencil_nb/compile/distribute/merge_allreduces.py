"""Merge allreduces: put each off until its result is needed, so that those which coincide share a message.

    partial[b] = u.max();  allreduce partial                  partial[b] = u.max()
    high = partial.max()                              ->      partial_2[b] = u.min()
    partial_2[b] = u.min();  allreduce partial_2              allreduce partial, partial_2
    low = partial_2.min()                                     high = partial.max();  low = partial_2.min()

Needs: a program from `insert_collectives`.
Right because a statement passes only those whose variables and memory it does not touch, and none passes a
branch, a loop or a check.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_Memories = Callable[[Iterable[ir.Symbol]], set[ir.Symbol]]


def merge_allreduces(program: ir.Program) -> ir.Program:
    classes = walk.alias_classes(program.body)

    def memories(symbols: Iterable[ir.Symbol]) -> set[ir.Symbol]:
        return {classes.get(symbol, symbol) for symbol in symbols}

    return replace(program, body=walk.map_blocks(program.body, lambda block: tuple(_merged(block, memories))))


def _merged(block: ir.Block, memories: _Memories) -> Iterator[ir.Statement]:
    """What depends on a waiting allreduce waits with it, up to the first part of another that does."""
    messages: list[ir.AllReduce] = []
    waiting: list[ir.Statement] = []
    read, written = set[ir.Symbol](), set[ir.Symbol]()

    def release() -> Iterator[ir.Statement]:
        if messages:
            buffers = tuple(buffer for message in messages for buffer in message.buffers)
            yield ir.AllReduce(
                buffers, tuple(dict.fromkeys(span for each in messages for span in each.spans))
            )
        yield from waiting
        for each in (messages, waiting, read, written):
            each.clear()

    for position, statement in enumerate(block):
        reads = memories([*walk.reads(statement), *walk.in_indices((statement,))])
        writes = memories(walk.writes(statement))
        depends = bool(written & (reads | writes) or read & writes)
        if isinstance(statement, ir.AllReduce):
            messages.append(statement)
            written |= writes
        elif isinstance(statement, ir.Let | ir.Assign | ir.Reduce | ir.Allocate) and depends:
            waiting.append(statement)
            read |= reads
            written |= writes
        else:
            is_straight = isinstance(statement, ir.Let | ir.ArrayStatement | ir.Allocate)
            if depends or not is_straight or not _has_allreduce_ahead(block[position:]):
                yield from release()
            yield statement
    yield from release()


def _has_allreduce_ahead(block: ir.Block) -> bool:
    """Without one there is nothing to wait for, and the statements keep their order."""
    return any(isinstance(statement, ir.AllReduce) for statement in block)
