"""Forward substitution of arrays: recompute a temporary where it is read, if that is cheaper than storing it.

    t = u * v; d = t[1:] - t[:-1]      ->      d = u[1:] * v[1:] - u[:-1] * v[:-1]

The statement that writes the temporary is its *producer*, and those that read it are *consumers*. This pass
rewrites the consumers, and dead code elimination then removes the producer. A copy is free to recompute, so
this is copy propagation too. A temporary stays if it is dear and is read at several shifts or is broadcast,
or if its consumer would come to read what it overwrites.

Needs: nothing. It finds more after `rename_temporaries.py`.
Right because the temporary is written once and whole, and nothing that it was computed from changes before
its last use. Each element goes through the same operations in the same order.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import TypeVar

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import cost
from stencil_nb.compile.ir.overlap import Writes, reads_what_it_overwrites
from stencil_nb.system.pacing import give_way

_RECOMPUTE = 8
"""The extra cost per element that is worth paying to avoid a store and its loads."""
_LARGEST_EXPRESSION = 160

Consumer = ir.Assign | ir.Reduce | ir.Let
_Consumer = TypeVar("_Consumer", bound=Consumer)


def inline_temporaries(program: ir.Program, kept: Collection[ir.Buffer] = ()) -> ir.Program:
    """The `kept` temporaries stay, whatever they cost."""
    readers = walk.readers(program.body)
    writers = Counter(
        target.buffer for target in map(walk.target_of, walk.statements(program.body)) if target
    )
    # Recomputing gains nothing where the temporary has to be stored anyway.
    pinned = walk.moved_symbols(program.body) | set(() if program.has_final_iteration else program.outputs)
    pinned.update(kept)

    def inline(block: ir.Block) -> ir.Block:
        result = list(block)
        writes = Writes(block)
        temporaries = {
            s.buffer for s in block if isinstance(s, ir.Allocate) and writers[s.buffer] == 1
        } - pinned
        uses: dict[ir.Symbol, list[int]] = {}
        for position, statement in enumerate(block):
            give_way()
            if isinstance(statement, Consumer):
                for symbol in walk.reads(statement):
                    uses.setdefault(symbol, []).append(position)
        for position, producer in enumerate(result):
            if not isinstance(producer, ir.Assign) or producer.target.buffer not in temporaries:
                continue
            users = uses.get(producer.target.buffer, [])
            if not users or users[0] <= position or len(users) < readers[producer.target.buffer]:
                continue
            if writes.change(producer.value, producer.shape, position, users[-1]):
                continue
            give_way()
            for user, consumer in zip(users, _inlined(producer, [result[k] for k in users]), strict=False):
                result[user] = consumer
        return tuple(result)

    return replace(program, body=walk.map_blocks(program.body, inline))


def substituted(producer: ir.Assign, consumer: _Consumer) -> _Consumer:
    """The consumer with the producer's value in place of its loads. The producer must cover its target."""

    def value_at(leaf: ir.Expr) -> ir.Expr:
        if not isinstance(leaf, ir.Access) or leaf.buffer is not producer.target.buffer:
            return leaf
        return producer.value if leaf == producer.target else walk.reindex(producer.value, leaf.indices)

    spans = tuple(dict.fromkeys(producer.spans + consumer.spans))
    return replace(consumer, value=walk.rewrite(consumer.value, value_at), spans=spans)


def _inlined(producer: ir.Assign, statements: list[ir.Statement]) -> list[Consumer]:
    """The consumers with the producer's value put in, or nothing if that does not pay."""
    if not producer.covers_target:
        return []
    buffer = producer.target.buffer
    consumers = [statement for statement in statements if isinstance(statement, Consumer)]
    # Recomputing an edge, a single element or for the final iteration costs next to nothing.
    sites = [
        (load, walk.shape_of(consumer))
        for consumer in consumers
        if not (isinstance(consumer, ir.Assign) and consumer.final_only)
        for load in walk.loads(consumer.value)
        if load.buffer is buffer and len(walk.shape_of(consumer)) >= len(producer.shape)
    ]
    extra = cost(producer.value) - 1
    if extra > 0 and (extra * (len(sites) - 1) > _RECOMPUTE or any(_is_broadcast(*site) for site in sites)):
        return []
    if buffer in walk.in_indices(tuple(consumers)):
        return []
    if any(_tangles_a_wrap(producer, load) for load, _ in sites):
        return []
    rewritten = [substituted(producer, consumer) for consumer in consumers]
    for consumer in rewritten:
        # An update in place needs one temporary anyway, and this is it. A shortened one needs less.
        needs_it = (
            isinstance(consumer, ir.Assign) and not consumer.only and reads_what_it_overwrites(consumer)
        )
        if needs_it or len(walk.subexpressions(consumer.value)) > _LARGEST_EXPRESSION:
            return []
    return rewritten


def _tangles_a_wrap(producer: ir.Assign, load: ir.Access) -> bool:
    """Whether the load reshapes an axis along which the producer wraps. A row could then wrap anywhere."""
    merged = {
        ir.Axis(axis)
        for axis, index in enumerate(load.indices)
        if sum(isinstance(atom, ir.Axis) for atom in index.atoms()) > 1
    }
    atoms = (atom for source in walk.loads(producer.value) for atom in source.atoms()) if merged else ()
    return any(isinstance(atom, ir.Wrap) and not merged.isdisjoint(atom.index.atoms()) for atom in atoms)


def _is_broadcast(load: ir.Access, shape: ir.Shape) -> bool:
    used = set(load.atoms())
    return any(length > 1 and ir.Axis(axis) not in used for axis, length in enumerate(shape))
