"""Functionalise aliases: make a write through one name visible through the others, where arrays are values.

    b is a                        b is a
    b[0] = 1              ->      b[0] = 1
    x = a[0]                      refresh a, b          # a = newest(a, b)
                                  x = a[0]

A buffer that moves between names is *tracked*: its value travels with the identity of its memory and a count
of the writes to it. A forward may-alias analysis finds the names that each write may leave *stale*. A stale
name is refreshed before it is used, or before the name with the newer value is rebound. Otherwise the host
picks the newest value of each memory after the call, so a swap copies nothing.

Needs: `number_memories`, which gives each allocation its identity.
Right because the analysis finds every pair that may be aliased, and a refresh compares the identities as it
runs, so a refresh of two different memories changes nothing.
"""

from dataclasses import dataclass, field, replace
from typing import assert_never

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

Pairs = dict[tuple[ir.Symbol, ir.Symbol], None]
"""An ordered set, so that generated code is the same on every run."""


def tracked_buffers(block: ir.Block) -> set[ir.Buffer]:
    pairs = (pair for statement in walk.statements(block) for pair in walk.moves(statement))
    return {symbol for pair in pairs for symbol in pair if isinstance(symbol, ir.Buffer)}


@dataclass
class _State:
    aliases: Pairs = field(default_factory=dict)
    """Names that may be of one memory, both ways round."""
    newer: Pairs = field(default_factory=dict)
    """The first name may hold writes that the second lacks, and that somebody will want."""

    def __or__(self, other: "_State") -> "_State":
        return _State(self.aliases | other.aliases, self.newer | other.newer)


def refresh_aliases(program: ir.Program, pure: bool) -> ir.Program:
    """Afterwards, the newest value of each memory that anybody can see is its own buffer's or an output's."""
    read = (load.buffer for s in walk.statements(program.body) for load in walk.loads(*walk.operands(s)))
    passed = (buffer for call in walk.calls(program.body) for buffer in call.buffers)
    analysis = _Analysis(program, {*program.outputs, *([*read, *passed] if pure else program.inputs)})
    body = analysis.block(program.body)
    holders = (holder for holder, _ in analysis.state.newer)
    return replace(program, body=body, outputs=tuple(dict.fromkeys((*program.outputs, *holders))))


class _Analysis:
    def __init__(self, program: ir.Program, watched: set[ir.Symbol]) -> None:
        everything = list(walk.statements(program.body))
        self._used = {symbol for s in everything for symbol in walk.reads(s)}
        self._watched = set(watched)
        for statement in reversed(everything):
            if isinstance(statement, ir.Alias) and statement.buffer in self._watched:
                self._watched.add(statement.source)
        self.state = _State()

    def block(self, block: ir.Block) -> ir.Block:
        return tuple(part for statement in block for part in self._statement(statement))

    def _statement(self, statement: ir.Statement) -> ir.Block:
        touched = {access.buffer for access in walk.accesses(statement)}
        touched.update(statement.buffers if isinstance(statement, ir.Call) else ())
        before = self._refresh([pair for pair in self.state.newer if pair[1] in touched])
        match statement:
            case ir.Allocate(buffer):
                before += self._move({buffer: None})
            case ir.Alias(buffer, source):
                before += self._move({buffer: source})
            case ir.If(then=then, otherwise=otherwise):
                entry = self.state | _State()
                then, after_then = self.block(then), self.state
                self.state = entry
                statement = replace(statement, then=then, otherwise=self.block(otherwise))
                self.state |= after_then
            case ir.Loop(carries=carries):
                before += self._move({carry.symbol: carry.initial for carry in carries})
                statement = self._loop(statement)
            case ir.Assign() | ir.Reduce() | ir.Let() | ir.Call() | ir.Check():
                pass
            case ir.TargetSpecific():
                raise ir.Unexpected(statement)
            case _:
                assert_never(statement)
        if target := walk.target_of(statement):
            stale = (pair for pair in self.state.aliases if pair[0] is target.buffer)
            self.state.newer |= {pair: None for pair in stale if pair[1] in self._watched}
        return *before, statement

    def _loop(self, loop: ir.Loop) -> ir.Loop:
        head = self.state
        while True:
            self.state = head | _State()
            body = self.block(loop.body)
            leaving = self.state | _State()
            body += self._move({carry.symbol: carry.following for carry in loop.carries})
            if (head | self.state) == head:
                self.state = leaving
                return replace(loop, body=body)
            head |= self.state

    def _refresh(self, pairs: list[tuple[ir.Symbol, ir.Symbol]]) -> ir.Block:
        refreshes = []
        for holder, stale in pairs:
            assert isinstance(holder, ir.Buffer) and isinstance(stale, ir.Buffer)
            del self.state.newer[holder, stale]
            refreshes.append(ir.Refresh(stale, holder))
        return tuple(refreshes)

    def _move(self, moves: dict[ir.Symbol, ir.Symbol | None]) -> ir.Block:
        """Rebind names all at once, each to another's memory or to a fresh one."""
        moves = {name: source for name, source in moves.items() if isinstance(name, ir.Buffer)}
        # A name that only records a value for the user does not take over the care of its writes.
        successors = {s: name for name, s in moves.items() if name in self._used or s in moves}
        refreshes = self._refresh([p for p in self.state.newer if p[0] in moves and p[0] not in successors])

        def names(old: ir.Symbol) -> list[ir.Symbol]:
            return [old] * (old not in moves) + [name for name, source in moves.items() if source is old]

        same = [*self.state.aliases, *((source, source) for source in moves.values() if source)]
        self.state = _State(
            {(x, y): None for one, other in same for x in names(one) for y in names(other) if x is not y},
            {
                (successors.get(holder, holder), name): None
                for holder, stale in self.state.newer
                for name in names(stale)
                if name in self._watched
            },
        )
        return refreshes
