"""A program as a pure JAX function.

A block that runs once is `run(state, given)`, and a loop that can stop is `advance(start, stop, state,
given, final)`. Both return the next `state`, whose memory XLA may reuse, and the other results.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from stencil_nb.compile.backends import KernelSummary
from stencil_nb.compile.backends.writing import as_tuple
from stencil_nb.compile.backends.xla import liveness, stopping, unrolling
from stencil_nb.compile.backends.xla.aliasing import Refresh, refresh_aliases, tracked_buffers
from stencil_nb.compile.backends.xla.code import SUPPORT, Code, type_name
from stencil_nb.compile.backends.xla.liveness import Live
from stencil_nb.compile.backends.xla.patterns import Patterns
from stencil_nb.compile.backends.xla.slab_reads import SlabCode
from stencil_nb.compile.backends.xla.slab_stores import SlabStores
from stencil_nb.compile.backends.xla.slabs import slabs_for
from stencil_nb.compile.backends.xla.stores import Stores, is_bulk, replaces_all
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.rejoin import rejoin_updates

SERIAL = ir.Var("serial", ir.INT)
"""The identity of the memory that was allocated last."""


@dataclass(frozen=True)
class Slot:
    """A place in a loop's state."""

    first: ir.Symbol | None
    """Its value before the first trip. Without one, no trip reads it."""
    head: ir.Symbol | None
    tail: ir.Symbol
    """Its names at the head of a trip, and at the end."""


class Function:
    def __init__(
        self,
        program: ir.Program,
        patterns: Patterns,
        fast_math: bool = False,
        lengths: dict[ir.Var, int] | None = None,
        devices: int = 1,
    ) -> None:
        """With the `lengths` of its fixed loops, it is for JAX's transformations, and only returns values."""
        self.patterns, self._lengths, pure = patterns, lengths, lengths is not None
        self.tracked = tracked_buffers(program.body)
        self.program = program = self._prepared(program, pure)
        self.slabs = slabs_for(program, devices)
        if self.slabs.devices == 1:
            code = Code(fast_math)
            self._stores = Stores(code, self.tracked, patterns)
        else:
            code = SlabCode(fast_math, self.slabs, self.tracked, patterns)
            self._stores = SlabStores(code, patterns)
        self._code = code
        self._order = {symbol: k for k, symbol in enumerate(_in_order_of_appearance(program))}
        self._read = {a.buffer for s in walk.statements(program.body) for a in walk.loads(*walk.operands(s))}
        self._unallocated: set[ir.Buffer] = set()
        for symbol in sorted(self._order, key=lambda symbol: symbol not in _carried(program)):
            code.name(symbol)
        updated = [] if pure else [s for s in program.inputs if s in walk.written(program.body)]
        after = frozenset((*program.outputs, *updated))
        self.slots: list[Slot]
        self.shown: list[ir.Symbol]
        """The results that are not part of the state."""
        self.given: list[ir.Symbol]
        self.unroll = 1
        if program.loop:
            head = "def advance(start, stop, state, given, final=False):"
            self._outermost(program.loop, after)
        else:
            head = "def run(state, given):"
            self._once(updated, after)
        body = "\n".join(code.lines)
        called = set(re.findall(r"(?<![.\w])(\w+)\(", re.sub(r"#.*", "", body)))
        imports = ["import jax.numpy as jnp", "from jax import lax"]
        for module, names in SUPPORT.items():
            if used := [name for name in names.split() if name in called]:
                imports.append(f"from {__package__}.support.{module} import {', '.join(used)}")
        self._remarks = [*self.slabs.describe(program), *self._stores.remarks()]
        notes = [f"# {remark}" for remark in self._remarks]
        if self.slabs.devices > 1:
            imports.append(f"from {__package__}.support import slabs")
            notes.insert(0, f"# Each of {devices} devices runs this on its own slabs, under jax.shard_map.")
        self.source = "\n".join([*imports, "", "", *notes, head, body, ""])

    def _prepared(self, program: ir.Program, pure: bool) -> ir.Program:
        def numbered(block: ir.Block) -> ir.Block:
            count = ir.Let(SERIAL, ir.Op("add", (SERIAL, ir.Const(1, ir.INT)), ir.INT))
            result: list[ir.Statement] = []
            for statement in block:
                is_tracked = isinstance(statement, ir.Allocate) and statement.buffer in self.tracked
                result += [count, statement] if is_tracked else [statement]
            return tuple(result)

        program = rejoin_updates(program)
        program = stopping.flag_checks(program) if pure else stopping.make_stoppable(program)
        program = replace(program, body=walk.map_blocks(program.body, numbered))
        read = (load.buffer for s in walk.statements(program.body) for load in walk.loads(*walk.operands(s)))
        program = refresh_aliases(program, {*program.outputs, *(read if pure else program.inputs)})
        if pure:
            return replace(program, outputs=tuple(s for s in program.outputs if s not in self.tracked))
        if loop := program.loop:  # The host needs to know how far the loop has come.
            return replace(program, outputs=(*program.outputs, loop.counter))
        return program

    @property
    def kernels(self) -> list[KernelSummary]:
        """XLA decides what to fuse, so the whole function counts as one."""
        working = (s for s in walk.statements(self.program.body) if isinstance(s, ir.Assign | ir.Reduce))
        spans = tuple(span for statement in working for span in statement.spans)
        name = "advance" if self.program.loop else "run"
        return [KernelSummary(name, spans, "", schedule="; ".join(self._remarks))]

    def _sorted(self, symbols: Iterable[ir.Symbol]) -> list[ir.Symbol]:
        return sorted(symbols, key=self._order.__getitem__)

    def _names(self, symbols: Iterable[ir.Symbol | None]) -> list[str]:
        return [self._code.name(symbol) if symbol else "_" for symbol in symbols]

    def _unpack(self, symbols: Sequence[ir.Symbol | None], value: str) -> None:
        if symbols:
            self._code.add(f"{', '.join(self._names(symbols))}{',' * (len(symbols) == 1)} = {value}")

    def _unset(self, symbol: ir.Symbol) -> str:
        if isinstance(symbol, ir.Var):
            return f"{type_name(symbol.dtype)}({int(symbol is stopping.INTACT)})"
        zeros = f"jnp.zeros({self.slabs.shape(symbol)}, {type_name(symbol.dtype)})"
        return f"Tracked({zeros})" if symbol in self.tracked else zeros

    def _once(self, updated: list[ir.Symbol], after: Live) -> None:
        program, code = self.program, self._code
        needed = liveness.live_into(program.body, after)
        self.slots = [Slot(symbol, symbol, symbol) for symbol in updated]
        self.given = [symbol for symbol in program.inputs if symbol in needed and symbol not in updated]
        self.shown = self._sorted(after.difference(updated))
        self._unpack(updated, "state")
        self._unpack(self.given, "given")
        for symbol in self._sorted(needed.difference(program.inputs)):
            code.add(f"{code.name(symbol)} = {self._unset(symbol)}")
        self._block(program.body, after)
        code.add(f"return {as_tuple(self._names(updated))}, {as_tuple(self._names(self.shown))}")

    def _outermost(self, loop: ir.Loop, after: Live) -> None:
        code, across = self._code, liveness.live_across_trips(loop, after)
        slots = self._slots(loop, after)
        is_shown = [
            self.program.has_final_trip and isinstance(slot.tail, ir.Buffer) and slot.first is None
            for slot in slots
        ]
        self.slots = [slot for slot, shown in zip(slots, is_shown, strict=True) if not shown]
        self.shown = [slot.tail for slot, shown in zip(slots, is_shown, strict=True) if shown]
        self.given = self._sorted(across - walk.written(loop.body))
        self._unpack(self.given, "given")
        trip = self._trip(loop, self.slots, after, self.shown)
        if self.shown:
            with code.under("if final"):
                code.add(f"return {trip}(start, *state)")
            trip = f"lambda *state: {trip}(*state)[0]"
        self.unroll = self._period(loop)
        code.add(f"return {self._repeat(loop, trip, 'start', 'stop', 'state')}, ()")

    def _slots(self, loop: ir.Loop, after: Live) -> list[Slot]:
        across, written = liveness.live_across_trips(loop, after), walk.written((loop,))
        slots = [Slot(None, None, loop.proceed)] if loop.proceed else []
        slots += [Slot(carry.initial, carry.symbol, carry.following) for carry in loop.carries]
        slots += [Slot(symbol, symbol, symbol) for symbol in self._sorted(across & written)]
        left = (after & written).difference(slot.tail for slot in slots)
        return slots + [Slot(None, None, symbol) for symbol in self._sorted(left)]

    def _trip(self, loop: ir.Loop, slots: list[Slot], after: Live, shown: Sequence[ir.Symbol] = ()) -> str:
        code = self._code
        name = code.names.fresh("one_trip")
        heads = [code.name(slot.head) if slot.head else f"_{code.name(slot.tail)}" for slot in slots]
        code.lines.append("")
        code.quote([loop.span])
        with code.under(f"def {name}({', '.join([code.name(loop.counter), *heads])})"):
            self._block(
                loop.body, liveness.live_across_trips(loop, after).union(after, liveness.handed_on(loop))
            )
            tails = as_tuple(self._names(slot.tail for slot in slots))
            code.add(f"return {tails}, {as_tuple(self._names(shown))}" if shown else f"return {tails}")
        code.lines.append("")
        return name

    def _period(self, loop: ir.Loop) -> int:
        return unrolling.period(loop, self._stores.renews) if self.patterns.unroll == "on" else 1

    def _repeat(self, loop: ir.Loop, trip: str, start: str, stop: str, state: str) -> str:
        unroll = f", unroll={period}" if (period := self._period(loop)) > 1 else ""
        kind = "while_loop" if loop.proceed else "for_loop"
        return f"{kind}({trip}, {start}, {stop}, {loop.step}, {state}{unroll})"

    def _inner(self, loop: ir.Loop, after: Live) -> None:
        slots, written = self._slots(loop, after), walk.written((loop,))
        trip = self._trip(loop, slots, after)
        firsts = [self._code.name(slot.first) if slot.first else self._unset(slot.tail) for slot in slots]
        start, stop = (self._stores.scalar(end) if end else "None" for end in (loop.start, loop.stop))
        results = [slot.tail if slot.tail in written and slot.tail in after else None for slot in slots]
        if self._lengths and loop.counter in self._lengths:
            repeated = (
                f"fixed_loop({trip}, {start}, {self._lengths[loop.counter]}, {loop.step}, {as_tuple(firsts)})"
            )
        else:
            repeated = self._repeat(loop, trip, start, stop, as_tuple(firsts))
            repeated = (
                repeated if self._lengths is None else f"forward_only({repeated}, line={loop.span.line})"
            )
        self._unpack(results, repeated)

    def _branch(self, branch: ir.If, after: Live) -> None:
        code, written = self._code, walk.written((branch,))
        taken = self._names(self._sorted(liveness.live_before(branch, after) & written))
        results = self._sorted(after & written)
        sides = code.names.fresh("then"), code.names.fresh("otherwise")
        code.lines.append("")
        code.quote([branch.span])
        for name, block in zip(sides, (branch.then, branch.otherwise), strict=True):
            with code.under(f"def {name}({', '.join(taken)})"):
                self._block(block, after)
                code.add(f"return {as_tuple(self._names(results))}")
            code.lines.append("")
        self._unpack(
            results, f"lax.cond({', '.join([self._stores.scalar(branch.condition), *sides, *taken])})"
        )

    def _block(self, block: ir.Block, after: Live) -> None:
        code = self._code
        for position, (statement, live) in enumerate(
            zip(block, liveness.live_after_each(block, after), strict=True)
        ):
            match statement:
                case ir.Allocate(buffer):
                    self._allocate(buffer, block[position + 1 : position + 2])
                case ir.Assign() | ir.Reduce(result=ir.Access()):
                    self._write(statement, block[:position], block[position + 1 :])
                case ir.Reduce(ir.Var() as result, spans=spans):
                    code.quote(spans)
                    code.add(f"{code.name(result)} = {self._stores.total(statement)}")
                case ir.Let(variable, value, spans):
                    code.quote(spans)
                    code.add(f"{code.name(variable)} = {self._stores.scalar(value)}")
                case Refresh(stale, holder):
                    code.add(f"{code.name(stale)} = newest({code.name(stale)}, {code.name(holder)})")
                case ir.Point(buffer, source):
                    code.add(f"{code.name(buffer)} = {code.name(source)}")
                case ir.If():
                    self._branch(statement, live)
                case ir.Loop():
                    self._inner(statement, live)

    def _allocate(self, buffer: ir.Buffer, following: ir.Block) -> None:
        match following:
            case (ir.Assign(target, _, shape),) if target.buffer is buffer and replaces_all(target, shape):
                self._unallocated.add(buffer)
            case (ir.Reduce(ir.Access() as target, shape=shape, kept=kept),) if (
                target.buffer is buffer and replaces_all(target, shape[:kept])
            ):
                self._unallocated.add(buffer)
            case _:
                self._bind_fresh(buffer, f"jnp.zeros({self.slabs.shape(buffer)}, {type_name(buffer.dtype)})")

    def _bind_fresh(self, buffer: ir.Buffer, value: str) -> None:
        value = f"Tracked({value}, {self._code.name(SERIAL)})" if buffer in self.tracked else value
        self._code.add(f"{self._code.name(buffer)} = {value}")

    def _write(self, statement: ir.Assign | ir.Reduce, earlier: ir.Block, later: ir.Block) -> None:
        code, target = self._code, walk.target_of(statement)
        assert target is not None
        buffer = target.buffer
        code.quote(statement.spans)
        is_fresh = buffer in self._unallocated
        value = self._stores.write(statement, self._merges(statement, reversed(earlier)), is_fresh)
        if is_fresh:
            self._unallocated.remove(buffer)
            self._bind_fresh(buffer, value)
        else:
            code.add(f"{code.name(buffer)} = {value}")
        is_continued = bool(later) and self._merges(later[0], (statement, *reversed(earlier)))
        is_needed = buffer in self._read or buffer in self.tracked
        if self.patterns.barriers == "on" and statement.shape and is_needed and not is_continued:
            code.add(f"{code.name(buffer)} = lax.optimization_barrier({code.name(buffer)})")

    def _merges(self, statement: ir.Statement, earlier: Iterable[ir.Statement]) -> bool:
        """Whether it is a boundary write in an unbroken run that starts with the array's interior."""
        if self.patterns.boundaries != "merged" or not (
            isinstance(statement, ir.Assign) and not is_bulk(statement.target, statement.shape)
        ):
            return False
        for other in earlier:
            if not isinstance(other, ir.Assign) or other.target.buffer is not statement.target.buffer:
                break
            if is_bulk(other.target, other.shape):
                return True
        return False


def _carried(program: ir.Program) -> set[ir.Symbol]:
    return {carry.symbol for carry in program.loop.carries} if program.loop else set()


def _in_order_of_appearance(program: ir.Program) -> list[ir.Symbol]:
    found = [*program.inputs]
    for statement in walk.statements(program.body):
        found += [*walk.writes(statement), *walk.reads(statement), *walk.symbols(*walk.accesses(statement))]
    return list(dict.fromkeys([*found, *program.outputs]))
