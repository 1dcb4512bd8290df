"""Source for the function that holds the loops, branches and scalars, and launches the kernels.

Every thread runs it, each with its own copy of the scalars. They agree because all read the same memory
between the same barriers. A buffer is an address here, so a swap moves no data. A launch may be put off, so
whatever touches the arrays itself lets the launches settle first.
"""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import assert_never

from stencil_nb.compile.backends import Request
from stencil_nb.compile.backends.numba.codegen.expressions import Code, struct_code, type_name
from stencil_nb.compile.backends.numba.codegen.kernel import STAGES_PER_FUNCTION, KernelSource
from stencil_nb.compile.backends.numba.codegen.reductions import Fold
from stencil_nb.compile.backends.numba.support.table_layout import Team
from stencil_nb.compile.backends.printer import as_tuple
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.names import unmarked
from stencil_nb.compile.ir.printing import signed_sum
from stencil_nb.compile.passes.lowering.double_buffering import back_buffers
from stencil_nb.compile.schedule.cpu.fusion import Kernel
from stencil_nb.compile.schedule.cpu.skewing import MAX_DISTANCE
from stencil_nb.compile.schedule.cpu.temporal_blocking import Schedule
from stencil_nb.compile.schedule_settings import ScheduleSettings

ABANDONED = ir.Var("abandoned", ir.BOOL)
FINAL_AT = ir.Var("final_at", ir.INT)
SCRATCH = ir.Var("scratch", ir.INT)
_ONE_WRITER = f"if thread == 0 and not team[{Team.TORN}]"
"""After a kernel has been cut short, its results must not spread."""
_MEETINGS_IN_A_WAVE = 0.3
"""For each launch: two or three phases, shared among the iterations of a sweep."""


@dataclass(frozen=True)
class Storage:
    """The address of one of the memories from which a buffer is allocated."""

    buffer: ir.Buffer
    number: int


def code_of(key: Hashable) -> str:
    return struct_code(key.dtype) if isinstance(key, ir.Var) else "q"


def cells_of(keys: Iterable[Hashable]) -> int:
    return sum(1 + (code_of(key) == "D") for key in keys)


def _is_elementwise(loop: ir.Loop) -> bool:
    has_arrays = any(isinstance(s, ir.Assign | ir.Reduce) and s.shape for s in walk.statements(loop.body))
    return not (has_arrays or walk.communicates((loop,)))


class Driver:
    def __init__(self, program: ir.Program, settings: ScheduleSettings) -> None:
        """`program` has been through the CPU's passes."""
        self.program, self._settings = program, settings
        self.schedule, self.spares = Schedule(program, settings), back_buffers(program)
        self._in_waves = {
            kernel for wave in self.schedule.waves if not wave.obstacle for kernel in wave.kernels
        }
        self._code = code = Code()
        self.kernels: list[KernelSource] = []
        self.element_statements: list[ir.Assign] = []
        self.state: dict[Hashable, str] = {}
        """What the driver reads at its start, with the name of each."""
        self.constants: dict[Hashable, int] = {}
        self.meetings = 0.0
        """About how often the threads meet in a step."""
        self._repeats = 1
        self._sharing: list[ir.Symbol] | None = None
        """While one thread works alone: the scalars that it will pass to the others."""
        self.most_shared = 0
        self._readers = Counter(
            s for statement in walk.statements(program.body) for s in walk.reads(statement)
        )
        self._flows_to = walk.flows_to(program.body)
        loops = (s for s in walk.statements(program.body) if isinstance(s, ir.AnyLoop))
        self._fresh_for = {loop.refresh: ir.Var("fresh_for", ir.INT) for loop in loops if loop.refresh}
        """The iterations that a loop's halos will still last."""

        loop = program.loop
        results = [ABANDONED, *program.outputs, *self.spares, *self.spares.values()]
        if loop:
            results += [loop.counter, *(symbol for c in loop.carries for symbol in (c.symbol, c.following))]
            results += [loop.proceed] if loop.proceed else []
            if loop.refresh:
                results.append(self._fresh_for[loop.refresh])
                self.constants[results[-1]] = loop.refresh.iterations
        self.results: list[ir.Symbol] = list(dict.fromkeys(results))
        self._take(*self.results)
        if loop:
            self._outermost(loop)
        else:
            self._block(program.body)
        for variable, cell in program.spilled.items():
            code.add("settle(me)")
            code.add(f"{code.name(variable)} = {self._element(cell)}")
        self._leave()
        self._take(*(symbol for symbol in program.inputs if symbol in self._used))
        layout = "".join(map(code_of, self.state))
        head = [
            "def drive(me: Table, team: Table, thread: int64, state: Table, results: Table, shared: Table):"
        ]
        head.append(f'    {as_tuple(self.state.values())} = read(state, 0, "{layout}")')
        self.source = code.names.resolve("\n".join([*head, *code.lines, ""]))

    @property
    def _used(self) -> set[ir.Symbol]:
        body = self.program.loop.body if self.program.loop else self.program.body
        return {
            s
            for statement in walk.statements(body)
            for s in (*walk.reads(statement), *walk.writes(statement))
        }

    def _take(self, *symbols: ir.Symbol) -> None:
        self.state |= {symbol: self._code.name(symbol) for symbol in symbols}

    def _given(self, key: Hashable, hint: str) -> str:
        return self.state.setdefault(key, self._code.names.of(key, hint))

    def _lift(self, key: Hashable, hint: str, value: int) -> str:
        self.constants[key] = value
        return self._given(key, hint)

    def _names(self, symbols: Iterable[ir.Symbol]) -> list[str]:
        return [self._code.name(symbol) for symbol in symbols]

    def _leave(self) -> None:
        self._code.add("settle(me)")
        with self._code.under("if thread == 0"):
            self._code.add(f"write(results, {as_tuple(self._names(self.results))})")
            self._code.add(f"team[{Team.WRITTEN}] = 1")

    def _abandon_if(self, condition: str) -> None:
        with self._code.under(f"if {condition}"):
            self._code.add(f"{self._code.name(ABANDONED)} = True")
            if self._sharing:
                self._code.add(f"write(shared, {as_tuple(self._names(self._sharing))})")
                self._code.add("wait(me)")
                self._code.add("wait(me)")
            self._leave()
            self._code.add("return")

    def _meet(self) -> None:
        if not self._sharing:
            self.meetings += self._repeats
            self._code.add("wait(me)")

    def _element(self, access: ir.Access | ir.Position) -> str:
        if isinstance(access, ir.Position):
            return f"({self._index(access.index)})"
        buffer, name = access.buffer, self._code.name(access.buffer)
        strides = as_tuple(
            "1" if s == 1 else self._lift((buffer, axis), f"{name}_stride", s)
            for axis, s in enumerate(buffer.strides)
        )
        indices = ", ".join(map(self._index, access.indices)) or "()"
        return f"grid({type_name(buffer.dtype)}, {name}, {strides})[{indices}]"

    def _index(self, index: ir.Index) -> str:
        terms = []
        for atom, coefficient in index.terms:
            assert not isinstance(atom, ir.Axis)
            if isinstance(atom, ir.Wrap):
                text = f"remainder({self._index(atom.index)}, {self._lift(object(), 'period', atom.period)})"
            elif isinstance(atom, ir.Lookup):
                length = self._lift(object(), "length", atom.period)
                text = f"lookup(int64({self._element(atom.source)}), {length})"
            else:
                text = self._code.name(atom)
            terms.append(
                (text, coefficient)
                if abs(coefficient) <= 2
                else (f"{self._lift(object(), 'pitch', coefficient)} * {text}", 1)
            )
        if terms and abs(index.offset) <= MAX_DISTANCE:
            return signed_sum(terms, index.offset)
        return signed_sum([*terms, (self._lift(object(), "at", index.offset), 1)], 0)

    def _value(self, value: ir.Expr) -> str:
        return self._code.expression(value, self._element)

    def _block(self, block: ir.Block, loop: ir.AnyLoop | None = None) -> None:
        """`loop` is the one whose body it is."""
        mark, steps = len(self._code.lines), self.schedule.steps(block)
        leaps = sum(isinstance(step, ir.UnrolledLoop) for step in steps[:1])
        for step in steps[:leaps]:
            self._step(step)
        if loop:
            self._refresh(loop, 2 if isinstance(loop, ir.UnrolledLoop) else 1)
        for step in steps[leaps:]:
            self._step(step)
        if len(self._code.lines) == mark:
            self._code.add("pass")

    @contextlib.contextmanager
    def _touching(self, is_changing: object) -> Iterator[None]:
        """Around code that touches memory which kernels or other threads may also touch."""
        if is_changing and not self._sharing:
            self._code.add("settle(me)")
        yield
        if is_changing:
            self._meet()

    def _step(self, step: Kernel | ir.Statement) -> None:
        code = self._code
        match step:
            case Kernel():
                self._kernel(step)
            case ir.Allocate(buffer):
                self._allocate(buffer)
            case ir.Swap(buffer, spare):
                self._move([(buffer, spare), (spare, buffer)])
            case ir.Alias(buffer, source):
                code.add(f"{code.name(buffer)} = {code.name(source)}")
            case ir.Let(variable, value, spans):
                code.quote(spans)
                with self._touching(self.schedule.changing_loads(step)):
                    code.add(f"{code.name(variable)} = {self._value(value)}")
            case ir.Assign(target, value, _, spans):
                self.element_statements.append(step)
                code.quote(spans)
                with (
                    self._touching(True),
                    contextlib.nullcontext() if self._sharing else code.under(_ONE_WRITER),
                ):
                    code.add(f"{self._element(target)} = {self._value(value)}")
            case ir.Check(condition):
                with self._touching(self.schedule.changing_loads(step)):
                    self._abandon_if(f"not ({self._value(condition)})")
            case ir.If(condition, then, otherwise, span):
                code.quote([span])
                with code.under(f"if {self._value(condition)}"):
                    self._block(then)
                if otherwise:
                    with code.under("else"):
                        self._block(otherwise)
            case ir.Communicate():
                code.quote(step.spans)
                self._exchange(step)
            case ir.UnrolledLoop():
                self._leap(step)
            case ir.Loop() if not self._sharing and _is_elementwise(step):
                self._alone(step)
            case ir.Loop():
                self._inner(step)
            case ir.Reduce() | ir.TargetSpecific():
                raise ir.Unexpected(step)
            case _:
                assert_never(step)

    def _exchange(self, message: ir.Communicate) -> None:
        """A spare gets the halos too, since its edges may never be copied."""
        buffers = [*message.buffers, *(self.spares.get(buffer) for buffer in message.buffers)]
        self._take(*filter(None, buffers))
        names = as_tuple(
            self._code.name(buffer) if buffer else "0"
            for buffer in buffers[: None if self.spares else len(message.buffers)]
        )
        self.meetings += 2 * self._repeats / message.iterations
        self._code.add(f"exchange(me, {self._given(message, 'channel')}, {names})")

    def _refresh(self, loop: ir.AnyLoop, iterations: int) -> None:
        if loop.refresh:
            code, fresh_for = self._code, self._code.name(self._fresh_for[loop.refresh])
            with code.under(f"if {fresh_for} == 0"):
                self._exchange(loop.refresh)
                depth = self._lift((loop.refresh, "depth"), "halo_depth", loop.refresh.iterations)
                code.add(f"{fresh_for} = {depth}")
            code.add(f"{fresh_for} -= {iterations}")

    def _alone(self, loop: ir.Loop) -> None:
        """A loop over single elements runs on one thread, with no barrier inside."""
        code = self._code
        inner = list(walk.statements((loop,)))
        outside = self._readers - Counter(symbol for statement in inner for symbol in walk.reads(statement))
        changed = (s for statement in inner if not walk.target_of(statement) for s in walk.writes(statement))
        sharing = [ABANDONED, *dict.fromkeys(s for s in changed if s in outside or s in self.results)]
        self._take(*sharing)
        self.most_shared = max(self.most_shared, len(sharing))
        code.add("settle(me)")
        self._sharing = sharing
        with code.under(_ONE_WRITER):
            self._inner(loop)
            code.add(f"write(shared, {as_tuple(self._names(sharing))})")
        self._sharing = None
        self._meet()
        code.add(f'{as_tuple(self._names(sharing))} = read(shared, 0, "{"".join(map(code_of, sharing))}")')
        self._meet()
        with code.under(f"if {code.name(ABANDONED)}"):
            code.add("return")

    def _allocate(self, buffer: ir.Buffer) -> None:
        """Take a memory that no other name can still hold from an earlier iteration."""
        holders = [buffer, *self._flows_to.get(buffer, ())]
        name = self._code.name(buffer)
        if holders == [buffer]:
            self.state[buffer] = name
            return
        self._take(*holders[1:])
        pool = [self._given(Storage(buffer, number), f"{name}_memory") for number in range(len(holders))]
        choices = [
            f"{memory} if {' and '.join(f'{memory} != {h}' for h in self._names(holders[1:]))} else "
            for memory in pool[:-1]
        ]
        self._code.add(f"{name} = {''.join(choices)}{pool[-1]}")

    def _kernel(self, kernel: Kernel) -> None:
        code, loop, outputs = self._code, self.program.loop, self.program.outputs
        final = "True"
        if loop and (
            any(stage.is_final_only for stage in kernel.stages) or set(kernel.folded) & set(outputs)
        ):
            self._take(FINAL_AT)
            final = f"{code.name(loop.counter)} == {code.name(FINAL_AT)}"
        self.meetings += self._repeats * (_MEETINGS_IN_A_WAVE if kernel in self._in_waves else 1)
        sources = []
        for first in range(0, len(kernel.stages), STAGES_PER_FUNCTION):
            stages = kernel.stages[first:][:STAGES_PER_FUNCTION]
            name = code.names.fresh(f"kernel_at_line_{stages[0].statement.spans[-1].line}")
            source = KernelSource(kernel, stages, unmarked(name), outputs, self._settings)
            sources.append(source)
            arguments = [SCRATCH if symbol in kernel.folded else symbol for symbol in source.arguments]
            self._take(*source.partials.values(), *{SCRATCH}.intersection(arguments))
            self.state[source] = name
            given = ", ".join(as_tuple(self._names(symbols)) for symbols in (arguments, source.shown))
            code.add(f"launch(me, {name}, {final}, {given})")
        self.kernels += sources
        partials = {result: buffer for source in sources for result, buffer in source.partials.items()}
        with self._touching(partials):
            for stage in kernel.stages:
                if isinstance(stage.statement, ir.Reduce) and isinstance(
                    result := stage.statement.result, ir.Var
                ):
                    self._combine(Fold(stage.statement), partials[result], result)

    def _combine(self, fold: Fold, partials: ir.Buffer, result: ir.Var) -> None:
        code = self._code
        total, part = code.names.fresh("total"), code.names.of("part", "part")
        code.add(f"{total} = {fold.start()}")
        with code.under(f"for {part} in range({self._lift((partials, 'count'), 'parts', partials.size)})"):
            value = f"grid({type_name(partials.dtype)}, {code.name(partials)}, (1,))[{part}]"
            code.add(f"{total} = {fold.gather(total, value)}")
        code.add(f"{code.name(result)} = {fold.finish(total)}")

    def _move(self, pairs: list[tuple[ir.Symbol, ir.Symbol]]) -> None:
        if pairs:
            destinations, sources = (", ".join(self._names(side)) for side in zip(*pairs, strict=True))
            self._code.add(f"{destinations} = {sources}")

    def _outermost(self, loop: ir.Loop) -> None:
        assert isinstance(loop.stop, ir.Var)
        self._take(loop.stop, *(s for s in self._used if s is loop.start))
        self._iterations(loop, outermost=True)

    def _inner(self, loop: ir.Loop) -> None:
        self._move([(carry.symbol, carry.initial) for carry in loop.carries])
        self._code.add(f"{self._code.name(loop.counter)} = {self._value(loop.start)}")
        if loop.refresh:
            self._code.add(f"{self._code.name(self._fresh_for[loop.refresh])} = 0")
        outer, self._repeats = self._repeats, self._repeats * loop.expected_iterations
        self._iterations(loop, outermost=False)
        self._repeats = outer

    def _leap(self, unrolled: ir.UnrolledLoop) -> None:
        assert unrolled.stop
        code, counter = self._code, self._code.name(unrolled.counter)
        following = signed_sum([(counter, 1)], unrolled.step)
        is_outermost = self.program.loop and unrolled.counter is self.program.loop.counter
        goes_on = "not request(me)" if is_outermost else f"request(me) != {Request.ABANDON.value}"
        if unrolled.refresh:
            goes_on += f" and {code.name(self._fresh_for[unrolled.refresh])} != 1"
        code.add("# Two iterations at a time, with the field between them in a window.")
        before = "<" if unrolled.step > 0 else ">"
        with code.under(f"while {following} {before} {self._value(unrolled.stop)} and {goes_on}"):
            self._block(unrolled.body, unrolled)
            self._move([(carry.symbol, carry.following) for carry in unrolled.carries])
            code.add(f"{counter} = {following}")

    def _iterations(self, loop: ir.Loop, outermost: bool) -> None:
        code, counter = self._code, self._code.name(loop.counter)
        following = signed_sum([(counter, 1)], loop.step)
        code.quote([loop.span])
        with code.under("while True"):
            self._block(loop.body, loop)
            ends = (
                [f"{following} {'>=' if loop.step > 0 else '<='} {self._value(loop.stop)}"]
                if loop.stop
                else []
            )
            ends += [f"not {code.name(loop.proceed)}"] if loop.proceed else []
            if outermost:
                ends.append("request(me)")
            if ends:
                with code.under(f"if {' or '.join(ends)}"):
                    code.add("break")
            is_one_row = loop.extent and not any(
                isinstance(s, ir.AnyLoop) for s in walk.statements(loop.body)
            )
            if not outermost and not (self._sharing and is_one_row):
                asked = "request_now(me)" if self._sharing else "request(me)"
                self._abandon_if(f"{asked} == {Request.ABANDON.value}")
            self._move([(carry.symbol, carry.following) for carry in loop.carries])
            code.add(f"{counter} = {following}")
