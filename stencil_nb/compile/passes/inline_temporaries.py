"""Recompute a temporary where it is used, if that is cheaper than storing it. This also removes copies.

Right because the temporary is written once and whole, and nothing that it was computed from changes
before its last use. Each element goes through the same operations in the same order.
"""

from collections import Counter
from dataclasses import replace

from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import cost
from stencil_nb.compile.ir.nodes import (
    Access,
    Allocate,
    Assign,
    Axis,
    Block,
    Expr,
    Let,
    Program,
    Reduce,
    Statement,
    Symbol,
)
from stencil_nb.compile.ir.overlap import Writes, reads_what_it_overwrites

_RECOMPUTE = 8
"""The extra cost per element that is worth paying to avoid a store and its loads."""
_LARGEST_EXPRESSION = 160

Consumer = Assign | Reduce | Let


def inline_temporaries(program: Program) -> Program:
    readers = walk.readers(program.body)
    writers = Counter(
        target.buffer for target in map(walk.target_of, walk.statements(program.body)) if target
    )
    # Recomputing gains nothing where the temporary has to be stored anyway.
    pinned = walk.moved_symbols(program.body) | set(() if program.has_final_iteration else program.outputs)

    def forward(block: Block) -> Block:
        result = list(block)
        writes = Writes(block)
        temporaries = {s.buffer for s in block if isinstance(s, Allocate) and writers[s.buffer] == 1} - pinned
        uses: dict[Symbol, list[int]] = {}
        for position, statement in enumerate(block):
            if isinstance(statement, Consumer):
                for symbol in walk.reads(statement):
                    uses.setdefault(symbol, []).append(position)
        for position, producer in enumerate(result):
            if not (
                isinstance(producer, Assign)
                and producer.target.buffer in temporaries
                and producer.covers_target
            ):
                continue
            users = uses.get(producer.target.buffer, [])
            if not users or users[0] <= position or len(users) < readers[producer.target.buffer]:
                continue
            if not writes.change(producer.value, producer.shape, position, users[-1]):
                for user, consumer in zip(
                    users, _forwarded(producer, [result[k] for k in users]), strict=False
                ):
                    result[user] = consumer
        return tuple(result)

    return replace(program, body=walk.map_blocks(program.body, forward))


def _forwarded(producer: Assign, statements: list[Statement]) -> list[Consumer]:
    """The consumers with the producer's value put in, or nothing if that does not pay."""
    buffer = producer.target.buffer
    consumers = [statement for statement in statements if isinstance(statement, Consumer)]
    sites = [
        (load, consumer)
        for consumer in consumers
        for load in walk.loads(consumer.value)
        if load.buffer is buffer
    ]
    # Recomputing an edge or a single element costs next to nothing.
    sites = [site for site in sites if len(getattr(site[1], "shape", ())) >= len(producer.shape)]
    extra = cost(producer.value) - 1
    if extra > 0 and (extra * (len(sites) - 1) > _RECOMPUTE or any(_is_broadcast(*site) for site in sites)):
        return []

    indices = [
        operand
        for consumer in consumers
        for access in walk.accesses(consumer)
        for operand in walk.index_operands(access)
    ]
    if buffer in walk.symbols(*indices):
        return []

    def value_at(leaf: Expr) -> Expr:
        if not isinstance(leaf, Access) or leaf.buffer is not buffer:
            return leaf
        return producer.value if leaf == producer.target else walk.reindex(producer.value, leaf.indices)

    rewritten = [
        replace(
            c, value=walk.rewrite(c.value, value_at), spans=tuple(dict.fromkeys(producer.spans + c.spans))
        )
        for c in consumers
    ]
    for consumer in rewritten:
        # An update in place needs one temporary anyway, and this is it. A shortened one needs less.
        needs_it = isinstance(consumer, Assign) and not consumer.only and reads_what_it_overwrites(consumer)
        if needs_it or len(walk.subexpressions(consumer.value)) > _LARGEST_EXPRESSION:
            return []
    return rewritten


def _is_broadcast(load: Access, consumer: Consumer) -> bool:
    used = set(load.atoms())
    shape = () if isinstance(consumer, Let) else consumer.shape
    return any(length > 1 and Axis(axis) not in used for axis, length in enumerate(shape))
