"""Source for blocks of statements.

A loop's iteration and a branch's sides are functions of what they change.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import assert_never

from stencil_nb.compile.backends.printer import as_tuple
from stencil_nb.compile.backends.xla.codegen.calls import result_of
from stencil_nb.compile.backends.xla.codegen.expressions import Code, type_name
from stencil_nb.compile.backends.xla.codegen.stores import Stores, is_bulk, replaces_all, target_shape
from stencil_nb.compile.backends.xla.passes import abort_flag, liveness, unrolling
from stencil_nb.compile.backends.xla.passes.copies import may_be_a_copy
from stencil_nb.compile.backends.xla.passes.liveness import Live
from stencil_nb.compile.backends.xla.passes.pipeline import SERIAL
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk


@dataclass(frozen=True)
class Slot:
    """A place in a loop's state."""

    first: ir.Symbol | None
    """The value before the first iteration. Without one, no iteration reads the slot."""
    head: ir.Symbol | None
    tail: ir.Symbol
    """The slot's names at the head of an iteration, and at the end."""


class Blocks:
    def __init__(
        self, program: ir.Program, code: Code, stores: Stores, trip_counts: dict[ir.Var, int] | None
    ) -> None:
        self._code, self._stores, self._trip_counts = code, stores, trip_counts
        self._order = {symbol: k for k, symbol in enumerate(_in_order_of_appearance(program))}
        self._read = {a.buffer for s in walk.statements(program.body) for a in walk.loads(*walk.operands(s))}
        self._read.update(buffer for call in walk.calls(program.body) for buffer in call.buffers)
        self._unallocated: set[ir.Buffer] = set()
        for symbol in sorted(self._order, key=lambda symbol: symbol not in _carried(program)):
            code.name(symbol)

    def in_order(self, symbols: Iterable[ir.Symbol]) -> list[ir.Symbol]:
        return sorted(symbols, key=self._order.__getitem__)

    def names(self, symbols: Iterable[ir.Symbol | None]) -> list[str]:
        return [self._code.name(symbol) if symbol else "_" for symbol in symbols]

    def unpack(self, symbols: Sequence[ir.Symbol | None], value: str) -> None:
        if symbols:
            self._code.add(f"{', '.join(self.names(symbols))}{',' * (len(symbols) == 1)} = {value}")

    def unset(self, symbol: ir.Symbol) -> str:
        if isinstance(symbol, ir.Var):
            return f"{type_name(symbol.dtype)}({int(symbol is abort_flag.INTACT)})"
        zeros = self._zeros(symbol)
        return f"Tracked({zeros})" if symbol in self._code.tracked else zeros

    def _zeros(self, buffer: ir.Buffer) -> str:
        return f"jnp.zeros({self._code.shape(buffer)}, {type_name(buffer.dtype)})"

    def slots(self, loop: ir.Loop, after: Live) -> list[Slot]:
        across, written = liveness.live_across_iterations(loop, after), walk.written((loop,))
        slots = [Slot(None, None, loop.proceed)] if loop.proceed else []
        slots += [Slot(carry.initial, carry.symbol, carry.following) for carry in loop.carries]
        slots += [Slot(symbol, symbol, symbol) for symbol in self.in_order(across & written)]
        left = (after & written).difference(slot.tail for slot in slots)
        return slots + [Slot(None, None, symbol) for symbol in self.in_order(left)]

    def iteration(
        self, loop: ir.Loop, slots: list[Slot], after: Live, shown: Sequence[ir.Symbol] = ()
    ) -> str:
        code = self._code
        name = code.names.fresh("one_iteration")
        heads = [code.name(slot.head) if slot.head else f"_{code.name(slot.tail)}" for slot in slots]
        code.lines.append("")
        code.quote([loop.span])
        with code.under(f"def {name}({', '.join([code.name(loop.counter), *heads])})"):
            across = liveness.live_across_iterations(loop, after)
            self.add(loop.body, across.union(after, liveness.handed_on(loop)))
            tails = as_tuple(self.names(slot.tail for slot in slots))
            code.add(f"return {tails}, {as_tuple(self.names(shown))}" if shown else f"return {tails}")
        code.lines.append("")
        return name

    def period(self, loop: ir.Loop) -> int:
        return unrolling.period(loop, self._stores.renews) if self._code.patterns.unroll == "on" else 1

    def repeat(self, loop: ir.Loop, iteration: str, start: str, stop: str, state: str) -> str:
        unroll = f", unroll={period}" if (period := self.period(loop)) > 1 else ""
        kind = "while_loop" if loop.proceed else "for_loop"
        return f"{kind}({iteration}, {start}, {stop}, {loop.step}, {state}{unroll})"

    def _inner(self, loop: ir.Loop, after: Live) -> None:
        slots, written = self.slots(loop, after), walk.written((loop,))
        iteration = self.iteration(loop, slots, after)
        firsts = [self._code.name(slot.first) if slot.first else self.unset(slot.tail) for slot in slots]
        start, stop = (self._stores.scalar(end) if end else "None" for end in (loop.start, loop.stop))
        results = [slot.tail if slot.tail in written and slot.tail in after else None for slot in slots]
        if self._trip_counts and loop.counter in self._trip_counts:
            count = self._trip_counts[loop.counter]
            repeated = f"fixed_loop({iteration}, {start}, {count}, {loop.step}, {as_tuple(firsts)})"
        else:
            repeated = self.repeat(loop, iteration, start, stop, as_tuple(firsts))
            if self._trip_counts is not None:
                repeated = f"forward_only({repeated}, line={loop.span.line})"
        self.unpack(results, repeated)

    def _short_cut(self, branch: ir.If, state: list[ir.Symbol], after: Live) -> None:
        """Each side is a loop of one iteration or none, since XLA copies the arrays that a `cond` writes."""
        code, names, condition = self._code, self.names(state), self._stores.scalar(branch.condition)
        for block, iterations in ((branch.then, "1, 0"), (branch.otherwise, "0, 1")):
            name = code.names.fresh("one_length")
            code.lines.append("")
            with code.under(f"def {name}({', '.join(['_', *names])})"):
                self.add(block, after.union(state))
                code.add(f"return {as_tuple(names)}")
            code.lines.append("")
            count = f"jnp.where({condition}, {iterations})"
            self.unpack(state, f"for_loop({name}, 0, {count}, 1, {as_tuple(names)})")

    def _branch(self, branch: ir.If, after: Live) -> None:
        code, written = self._code, walk.written((branch,))
        state = liveness.live_before(branch, after) & written
        if branch.is_short_cut and self._trip_counts is None and after & written <= state:
            self._short_cut(branch, self.in_order(state), after)
            return
        taken = self.names(self.in_order(state))
        results = self.in_order(after & written)
        sides = code.names.fresh("then"), code.names.fresh("otherwise")
        code.lines.append("")
        code.quote([branch.span])
        for name, block in zip(sides, (branch.then, branch.otherwise), strict=True):
            with code.under(f"def {name}({', '.join(taken)})"):
                self.add(block, after)
                code.add(f"return {as_tuple(self.names(results))}")
            code.lines.append("")
        condition = self._stores.scalar(branch.condition)
        self.unpack(results, f"lax.cond({', '.join([condition, *sides, *taken])})")

    def add(self, block: ir.Block, after: Live) -> None:
        code, live = self._code, liveness.live_after_each(block, after)
        for position, statement in enumerate(block):
            match statement:
                case ir.Allocate(buffer):
                    self._allocate(buffer, next(iter(block[position + 1 :]), None))
                case ir.Assign() | ir.Reduce(result=ir.Access()):
                    self._write(statement, block[:position], block[position + 1 :])
                case ir.Reduce(result, spans=spans):
                    assert isinstance(result, ir.Var)
                    code.quote(spans)
                    code.add(f"{code.name(result)} = {self._stores.total(statement)}")
                case ir.Let(variable, value, spans):
                    code.quote(spans)
                    code.add(f"{code.name(variable)} = {self._stores.scalar(value)}")
                case ir.Call(filled, spans=spans):
                    code.quote(spans)
                    self._unallocated.discard(filled)
                    self._bind_fresh(filled, result_of(statement, code))
                case ir.Refresh(stale, holder):
                    code.add(f"{code.name(stale)} = newest({code.name(stale)}, {code.name(holder)})")
                case ir.Alias(buffer, source):
                    code.add(f"{code.name(buffer)} = {code.name(source)}")
                case ir.If():
                    self._branch(statement, live[position])
                case ir.Loop():
                    self._inner(statement, live[position])
                case ir.Check() | ir.TargetSpecific():
                    raise ir.Unexpected(statement)
                case _:
                    assert_never(statement)

    def _allocate(self, buffer: ir.Buffer, following: ir.Statement | None) -> None:
        """A buffer that the next statement fills needs no zeros first."""
        target = walk.target_of(following) if following else None
        is_filled = isinstance(following, ir.Call) and following.result is buffer
        if is_filled or (
            following and target and target.buffer is buffer and replaces_all(target, target_shape(following))
        ):
            self._unallocated.add(buffer)
        else:
            self._bind_fresh(buffer, self._zeros(buffer))

    def _bind_fresh(self, buffer: ir.Buffer, value: str) -> None:
        value = f"Tracked({value}, {self._code.name(SERIAL)})" if buffer in self._code.tracked else value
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
        is_needed = buffer in self._read or buffer in self._code.tracked
        is_wanted = code.patterns.barriers == "on" and statement.shape and is_needed and not is_continued
        if is_wanted and not (isinstance(statement, ir.Assign) and may_be_a_copy(statement)):
            code.add(f"{code.name(buffer)} = lax.optimization_barrier({code.name(buffer)})")

    def _merges(self, statement: ir.Statement, earlier: Iterable[ir.Statement]) -> bool:
        """Whether a statement is a boundary write, in a series that starts with the array's interior."""
        is_wanted = self._code.patterns.boundaries == "merged"
        if not (is_wanted and isinstance(statement, ir.Assign)) or is_bulk(statement.target, statement.shape):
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
