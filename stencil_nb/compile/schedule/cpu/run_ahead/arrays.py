"""The arrays of an iteration that is run ahead: which become temporaries, and which have to be saved.

The user sees only what a plain iteration leaves, and one always follows. So an array that each iteration
fills before its first exit can be a new temporary here, which storage folding shrinks to a few planes. An
array that is made anew and carried round is updated in place instead:

    u is ..., then new                              allocate ahead
    allocate new; new = f(u)            ->          ahead = f(u); u[:] = ahead

Right because the loop has by then made the memory that `u` names, and no other name keeps that.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.lowering.boundary_copies import Edges
from stencil_nb.compile.passes.lowering.double_buffering import edge_copies, fills_most
from stencil_nb.compile.schedule.cpu.run_ahead.usual_path import Stretch
from stencil_nb.compile.schedule.obstacles import Obstacle

_RENAMED = "its arrays change names in a way that cannot be undone"


@dataclass(frozen=True)
class Arrays:
    block: ir.Block
    """The usual path, with no exits and no aliases."""
    swaps: tuple[ir.Carry, ...]
    """The carries that only exchange memories."""
    overwritten: set[ir.Buffer]
    """The arrays that the next plain iteration brings up to date, whatever the loop has put in them."""
    first: int
    """The plain iterations after which each array that is updated in place is the loop's own."""


def arrays_ahead(loop: ir.Loop, path: list[Stretch], visible: set[ir.Symbol]) -> Arrays:
    """`visible` is what may be read after the loop. Raises Obstacle."""
    block = tuple(statement for stretch in path for statement in stretch.block)
    # What a last iteration may leave as it was has to be kept up to date, under its own name.
    lasting = (_bound(walk.statements(block)) & visible) - always_bound(loop.body)
    names: dict[ir.Symbol, ir.Symbol] = {}
    for alias in block:
        if isinstance(alias, ir.Alias):
            names[alias.buffer] = names.get(alias.source, alias.source)
    if lasting & walk.moved_symbols((loop,)):
        raise Obstacle(_RENAMED)
    for buffer in walk.allocated(block) - lasting:
        ahead = replace(buffer)
        names = {name: ahead if held is buffer else held for name, held in names.items()} | {buffer: ahead}

    def resolved(statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.Alias):
            raise Obstacle(_RENAMED)
        is_dropped = isinstance(statement, ir.Allocate) and statement.buffer in lasting
        return () if is_dropped else (renamed(statement, names),)

    def resolve(statements: ir.Block) -> ir.Block:
        kept = tuple(statement for statement in statements if not isinstance(statement, ir.Alias))
        return walk.expand(ir.Program((), kept, ()), resolved).body

    early = resolve(path[0].block)
    late = resolve(block[len(path[0].block) :])
    moves = {c.symbol: names.get(c.following, c.following) for c in loop.carries}
    moves = {to: source for to, source in moves.items() if isinstance(to, ir.Buffer) and to is not source}
    moves |= {name: held for name, held in names.items() if name in lasting}
    copies: list[ir.Assign] = []
    sources = [statement.buffer for statement in early + late if isinstance(statement, ir.Allocate)]
    used = {*walk.mentions(early + late), *moves.values()}
    for source in sources:
        # All these name one memory, so a single copy serves them.
        targets = [to for to in moves if moves[to] is source and isinstance(to, ir.Buffer)]
        if len(targets := [to for to in targets if to in used] or targets[:1]) == 1:
            copies.insert(0, whole_copy(targets[0], source, loop))
            sources += targets
            moves = {to: held for to, held in moves.items() if held is not source}
    if moves.keys() != set(moves.values()):
        raise Obstacle(_RENAMED)
    late += tuple(copies)
    overwritten = dict(_overwritten(early, walk.written(late) | walk.allocated(early)))
    block, cycles = early + late, walk.alias_classes((loop,))
    written = Counter(cycles.get(buffer) for buffer in walk.written(block) & moves.keys())
    for buffer, first in list(overwritten.items()):
        if buffer not in moves:
            block = _as_temporary(block, buffer, first)
        elif written[cycles[buffer]] > 1:  # Its memory is also written under another name.
            del overwritten[buffer]
    swaps = tuple(ir.Carry(to, to, source) for to, source in moves.items())
    return Arrays(block, swaps, set(overwritten), len(copies))


def always_bound(block: ir.Block) -> set[ir.Symbol]:
    """The buffers that are given memory on every path."""
    both = (always_bound(s.then) & always_bound(s.otherwise) for s in block if isinstance(s, ir.If))
    return _bound(block).union(*both)


def _bound(statements: Iterable[ir.Statement]) -> set[ir.Symbol]:
    return {statement.buffer for statement in statements if isinstance(statement, ir.Allocate | ir.Alias)}


def _overwritten(early: ir.Block, others: set[ir.Symbol]) -> Iterator[tuple[ir.Buffer, ir.Assign]]:
    """Each with the store that comes before any other use, and that covers most of it."""
    seen, edges = set(others), Edges(early)
    for s in early:
        if isinstance(s, ir.Assign) and not (s.target.buffer.is_tape or s.target.buffer in seen):
            is_filled = s.target.buffer not in walk.reads(s) and fills_most(s) and edges.are_steady(s)
            yield from [(s.target.buffer, s)] * is_filled
        seen.update(walk.mentions((s,)))


def _as_temporary(block: ir.Block, buffer: ir.Buffer, first: ir.Assign) -> ir.Block:
    """Only its edges, which the loop leaves alone or sets anew, are still read from the array itself."""
    ahead = ir.Buffer(buffer.name, buffer.dtype, buffer.shape, buffer.packed_strides)
    start = next(k for k, statement in enumerate(block) if buffer in walk.writes(statement))
    rest = walk.expand(ir.Program((), block[start:], ()), lambda s: (renamed(s, {buffer: ahead}),)).body
    return *block[:start], ir.Allocate(ahead), *edge_copies(first, ahead), *rest


def whole_copy(target: ir.Buffer, source: ir.Buffer, loop: ir.Loop) -> ir.Assign:
    everywhere = ir.identity(len(target.shape))
    return ir.Assign(ir.Access(target, everywhere), ir.Access(source, everywhere), target.shape, (loop.span,))


def renamed(statement: ir.Statement, names: Mapping[ir.Symbol, ir.Symbol]) -> ir.Statement:
    """With other symbols in all that it does itself, leaving out its blocks."""
    if isinstance(statement, ir.Allocate):
        return ir.Allocate(walk.rename(ir.Access(statement.buffer, ()), names).buffer)
    parts = {key: vars(statement).get(key) for key in ("target", "result", "variable", "value", "condition")}
    return replace(statement, **{key: walk.rename(part, names) for key, part in parts.items() if part})
