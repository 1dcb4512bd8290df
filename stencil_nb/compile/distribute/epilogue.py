"""Move logs into an epilogue, so that the ranks meet once in many iterations and not in each.

    loop n:                                 loop n:
        partial[b] = u.max()                    ring[n % 509, b] = u.max()
        allreduce partial           ->      the caller: allreduce ring
        top = partial.max()                 loop n:                             the epilogue
        log[n] = 2 * top                        top = ring[n % 509].max();  log[n] = 2 * top

The caller clears the rings, runs at most as many iterations as they have slots, combines them, and runs the
epilogue for the same iterations. Other scalars of the loop that the epilogue reads get rings too.

Needs: a program from `insert_collectives`.
Right because nothing that stays in the loop reads what the epilogue writes, or writes to the same array.
"""

import math
from dataclasses import dataclass, replace

from stencil_nb.compile.distribute.partition import Partition
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_RING_BYTES = 1 << 20
_SLOTS = 509, 127, 31
"""Primes, so that a loop with any usual step visits each slot."""


@dataclass(frozen=True)
class Epilogue:
    program: ir.Program
    """It touches only replicated arrays."""
    rings: tuple[ir.Buffer, ...]
    """New inputs of both programs."""
    slots: int


def split_off_epilogue(program: ir.Program, partition: Partition) -> tuple[ir.Program, Epilogue | None]:
    loop = program.loop
    if not loop or walk.has_checks(loop.body):  # An iteration that is given up would leave half a slot.
        return program, None
    late, results = _postponed(program, loop, partition)
    size = sum(buffer.nbytes for buffer in results)
    slots = next((n for n in _SLOTS if n * size <= _RING_BYTES and math.gcd(n, loop.step) == 1), None)
    if not (results and slots):
        return program, None
    moved = tuple(loop.body[position] for position in sorted(late))
    given = {*program.inputs, loop.counter, *walk.written(moved)}
    scalars = [s for each in moved for s in _mentioned(each) if isinstance(s, ir.Var) and s not in given]
    rings = {s: ir.dense_buffer(f"{s.name}_ring", s.dtype, (slots,)) for s in scalars}
    rings_of_results = {b: ir.dense_buffer(f"{b.name}_ring", b.dtype, (slots, *b.shape)) for b in results}
    slot = ir.Index.of(ir.Wrap(ir.Index.of(loop.counter), slots))

    def in_ring(access: ir.Access) -> ir.Access:
        ring = rings_of_results.get(access.buffer)
        return ir.Access(ring, (slot, *access.indices)) if ring else access

    body: list[ir.Statement] = []
    for statement in (each for position, each in enumerate(loop.body) if position not in late):
        if isinstance(statement, ir.AllReduce):
            if others := tuple(buffer for buffer in statement.buffers if buffer not in results):
                body.append(replace(statement, buffers=others))
        elif not (isinstance(statement, ir.Allocate) and statement.buffer in results):
            body.append(walk.map_accesses(statement, in_ring))
    body += [ir.Assign(ir.Access(ring, (slot,)), s, (), (loop.span,)) for s, ring in rings.items()]
    after: list[ir.Statement] = [ir.Let(s, ir.Access(ring, (slot,))) for s, ring in rings.items()]
    after += [walk.map_accesses(statement, in_ring) for statement in moved]

    every_ring, outputs = (*rings_of_results.values(), *rings.values()), walk.written(moved)
    inputs, used = (*program.inputs, *every_ring), {s for statement in after for s in _mentioned(statement)}
    epilogue = ir.Program(
        tuple(symbol for symbol in inputs if symbol in used),
        (replace(loop, carries=(), body=tuple(after), proceed=None),),
        tuple(symbol for symbol in program.outputs if isinstance(symbol, ir.Var) and symbol in outputs),
        resumable=True,
    )
    own_outputs = tuple(symbol for symbol in program.outputs if symbol not in epilogue.outputs)
    rest = replace(program, inputs=inputs, body=(replace(loop, body=tuple(body)),), outputs=own_outputs)
    return rest, Epilogue(epilogue, every_ring, slots)


def _postponed(program: ir.Program, loop: ir.Loop, partition: Partition) -> tuple[set[int], list[ir.Buffer]]:
    """The positions of the statements that can wait, and the buffers whose allreduce can wait with them."""
    results = [b for statement in loop.body if isinstance(statement, ir.AllReduce) for b in statement.buffers]
    read, written = walk.readers(program.body), walk.written(program.body)
    alone = set(program.inputs) - set(walk.alias_classes(program.body)) - program.shared
    replicated = {b for b in alone if isinstance(b, ir.Buffer) and not partition.is_split(b)}
    records, tables = replicated - read.keys(), replicated - written

    def can_wait(statement: ir.Statement, needed: set[ir.Symbol]) -> bool:
        if not isinstance(statement, ir.Let | ir.Assign | ir.Reduce) or getattr(
            statement, "final_only", False
        ):
            return False
        (made,), sources = walk.writes(statement), walk.loads(*walk.operands(statement))
        is_unseen = made not in needed and (isinstance(made, ir.Var) or made in records)
        return is_unseen and all(load.buffer in tables or load.buffer in results for load in sources)

    late = set(range(len(loop.body)))
    while True:
        staying = walk.statements(tuple(s for position, s in enumerate(loop.body) if position not in late))
        needed = {*walk.reads(loop)}
        for statement in (s for s in staying if not isinstance(s, ir.AllReduce)):
            needed |= {*walk.reads(statement), *walk.in_indices((statement,))}
            needed |= records.intersection(walk.writes(statement))
        before = len(late), len(results)
        results = [buffer for buffer in results if buffer not in needed]
        late = {position for position in late if can_wait(loop.body[position], needed)}
        if (len(late), len(results)) == before:
            return late, results


def _mentioned(statement: ir.Statement) -> list[ir.Symbol]:
    return walk.symbols(*walk.operands(statement), *walk.accesses(statement))
