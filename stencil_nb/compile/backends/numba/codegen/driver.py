"""Source for the *driver*: the function that holds the loops, branches and scalars, and launches the kernels.

Every thread runs the driver, each with its own copy of the scalars. The copies agree, because all threads
read the same memory between the same barriers. The driver has three ways to reach the other threads:

    launch(me, kernel, ...)     queue a kernel. It is deferred until a sweep's worth has been queued
    flush(me)                   run what is queued, before the driver itself touches an array
    wait(me)                    the same, and pass a barrier even if nothing is queued

`backends/control_flow.py` shows the form of a loop.
"""

import contextlib
from collections.abc import Iterator
from typing import assert_never

from stencil_nb.compile.backends import Request, control_flow
from stencil_nb.compile.backends.control_flow import FINAL_AT, Moves, carry_moves, next_counter
from stencil_nb.compile.backends.numba.codegen.driver_state import DriverCode
from stencil_nb.compile.backends.numba.codegen.expressions import code_of, type_name
from stencil_nb.compile.backends.numba.codegen.kernel import KernelSource
from stencil_nb.compile.backends.numba.codegen.module import ABANDONED, SCRATCH, Module
from stencil_nb.compile.backends.numba.codegen.reductions import Accumulator
from stencil_nb.compile.backends.numba.codegen.running_ahead import RunningAhead
from stencil_nb.compile.backends.numba.support.table_layout import Outcome, Team
from stencil_nb.compile.backends.printer import as_tuple
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.names import unmarked
from stencil_nb.compile.passes.lowering.double_buffering import back_buffers
from stencil_nb.compile.passes.pipeline import run_passes
from stencil_nb.compile.schedule.cpu.fusion import CpuKernel
from stencil_nb.compile.schedule.cpu.pipeline import pipeline
from stencil_nb.compile.schedule.cpu.temporal_blocking import Compound, Schedule, Step, unroll_factor_of
from stencil_nb.compile.schedule.cpu.transforms import is_native
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.system.pacing import give_way

_ONE_WRITER = f"if thread == 0 and not team[{Team.TORN}]"
"""After a kernel has been cut short, its results must not spread."""
_PART = ir.Var("part", ir.INT)
_BARRIERS_IF_BLOCKED = 0.3
"""For each launch of a temporally blocked kernel: two or three phases, shared among a sweep's iterations."""


def generate(program: ir.Program, settings: ScheduleSettings) -> Module:
    """Run the CPU's passes, schedule the result, and print it."""
    lowered = run_passes(program, pipeline(settings))
    return _DriverPrinter(lowered, Schedule(lowered, settings), settings).module()


class _DriverPrinter:
    def __init__(self, program: ir.Program, schedule: Schedule, settings: ScheduleSettings) -> None:
        self._program, self._schedule, self._settings = program, schedule, settings
        self._code, self._back_buffers = DriverCode(), back_buffers(program)
        self._readers, self._flows_to = walk.readers(program.body), walk.flows_to(program.body)
        self._row_loops = {kernel: loops for g in schedule.groups for kernel, loops in g.row_loops.items()}
        self._blocked = {
            kernel for group in schedule.groups if not group.obstacle for kernel in group.kernels
        }
        loops = [s for s in walk.statements(program.body) if isinstance(s, ir.AnyLoop)]
        self._running_ahead = {
            loop.counter: RunningAhead(self._code, loop, first)
            for loop in loops
            for first in loop.body[:1]
            if isinstance(loop, ir.Loop) and isinstance(first, ir.UnrolledLoop) and first.ahead
        }
        self._reviewing: RunningAhead | None = None
        self._fresh_for = {loop.refresh: ir.Var("fresh_for", ir.INT) for loop in loops if loop.refresh}
        """The iterations that a loop's halos will still last."""
        self._results = self._result_symbols()
        self._kernels: list[KernelSource] = []
        self._element_statements: list[ir.Assign] = []
        self._calls: dict[ir.Call, float] = {}
        self._barriers, self._most_shared = 0.0, 0
        self._may_abandon = False
        self._repeats = 1
        """About how often the code that is being printed runs in one iteration of the outermost loop."""
        self._sharing: list[ir.Symbol] | None = None
        """While one thread works alone: the scalars that it will pass to the others."""

    def _result_symbols(self) -> dict[ir.Symbol, None]:
        """The outputs, and all that the next call needs to resume the outermost loop."""
        results = [ABANDONED, *self._program.outputs, *self._back_buffers, *self._back_buffers.values()]
        if loop := self._program.loop:
            results += [loop.counter, *(symbol for move in carry_moves(loop) for symbol in move)]
            results += [loop.proceed] if loop.proceed else []
            results += ahead.remembered if (ahead := self._running_ahead.get(loop.counter)) else []
            results += [self._fresh_for[loop.refresh]] if loop.refresh else []
        return dict.fromkeys(results)

    def module(self) -> Module:
        code, program, loop = self._code, self._program, self._program.loop
        used = walk.mentions(loop.body if loop else program.body)
        code.take(*self._results)
        if loop:
            assert isinstance(loop.stop, ir.Var)
            code.take(loop.stop, *(symbol for symbol in used if symbol is loop.start))
            if loop.refresh:
                code.constants[self._fresh_for[loop.refresh]] = loop.refresh.iterations
        self._block(self._schedule.steps)
        for variable, cell in program.spilled.items():
            code.add("flush(me)")
            code.add(f"{code.name(variable)} = {code.element(cell)}")
        if self._may_abandon:
            code.lines[:] = ["    try:", *(f"    {line}" for line in code.lines)]
        with code.under("finally") if self._may_abandon else contextlib.nullcontext():
            self._write_results()
        code.take(*(symbol for symbol in program.inputs if symbol in used))
        return Module(
            program,
            self._schedule.groups,
            self._back_buffers,
            self._kernels,
            code.source(),
            dict.fromkeys(code.state, 0) | code.constants,
            list(self._results),
            self._element_statements,
            self._calls,
            self._barriers,
            self._most_shared,
        )

    def _write_results(self) -> None:
        self._code.add("flush(me)")
        with self._code.under("if thread == 0"):
            self._code.add(f"write(results, {self._code.tuple_of(self._results)})")
            self._code.add(f"team[{Team.WRITTEN}] = 1")

    def _abandon_if(self, condition: str) -> None:
        code, self._may_abandon = self._code, True
        with code.under(f"if {condition}"):
            code.add(f"{code.name(ABANDONED)} = True")
            if self._sharing:  # The other threads are at the two barriers of `_alone`.
                code.add(f"write(shared, {code.tuple_of(self._sharing)})")
                code.add("wait(me)")
                code.add("wait(me)")
            code.add("return")

    def _barrier(self) -> None:
        if not self._sharing:
            self._barriers += self._repeats
            self._code.add("wait(me)")

    @contextlib.contextmanager
    def _touching(self, is_changing: object) -> Iterator[None]:
        """Around code that touches memory which kernels or other threads may also touch."""
        if is_changing and not self._sharing:
            self._code.add("flush(me)")
        yield
        if is_changing:
            self._barrier()

    def _block(self, steps: list[Step], loop: ir.AnyLoop | None = None) -> None:
        """`loop` is the one whose body the steps are. Its unrolled form, if any, comes before its refresh."""
        mark, first = len(self._code.lines), next(iter(steps), None)
        if isinstance(first, Compound) and isinstance(first.statement, ir.UnrolledLoop):
            self._unrolled(first.statement, first)
            steps = steps[1:]
        if loop:
            self._refresh(loop)
        for step in steps:
            self._step(step)
        if len(self._code.lines) == mark:
            self._code.add("pass")

    def _step(self, step: Step) -> None:
        code = self._code
        give_way()
        match step:
            case CpuKernel():
                self._kernel(step)
            case Compound(ir.If(condition, span=span, is_prologue=is_once), then, otherwise):
                code.quote([span])
                repeats, self._repeats = self._repeats, 0 if is_once else self._repeats
                test = code.value(condition)
                with code.under(f"if once({test})" if is_once else f"if {test}"):
                    self._block(then)
                self._repeats = repeats
                if otherwise:
                    with code.under("else"):
                        self._block(otherwise)
            case Compound(loop, body):
                assert isinstance(loop, ir.Loop)
                is_serial = loop is not self._program.loop and not self._sharing and _is_elementwise(loop)
                outer, code.spells_integers = code.spells_integers, _is_elementwise(loop)
                (self._alone if is_serial else self._loop)(loop, body)
                code.spells_integers = outer
            case ir.Allocate(buffer):
                self._allocate(buffer)
            case ir.Swap() | ir.Alias():
                self._move(walk.moves(step))
            case ir.Let(variable, value, spans):
                code.quote(spans)
                with self._touching(self._schedule.changing_loads(step)):
                    code.add(f"{code.name(variable)} = {code.value(value)}")
            case ir.Assign(target, value, _, spans):
                self._element_statements.append(step)
                code.quote(spans)
                one_writer = contextlib.nullcontext() if self._sharing else code.under(_ONE_WRITER)
                is_seen = not target.buffer.is_tape or self._schedule.changing_loads(step)
                with self._touching(is_seen), one_writer:
                    code.add(f"{code.element(target)} = {code.value(value)}")
            case ir.Check(condition):
                with self._touching(self._schedule.changing_loads(step)):
                    self._abandon_if(f"not ({code.value(condition)})")
            case ir.Call():
                self._call(step)
            case ir.Communicate():
                code.quote(step.spans)
                self._exchange(step)
            case ir.Reduce(ir.Var() as result) if self._reviewing:
                code.quote(step.spans)
                self._combine(*self._reviewing.parts_of(step, _PART), result)
            case ir.Reduce() | ir.TargetSpecific():
                raise ir.Unexpected(step)
            case ir.If() | ir.Loop():
                raise TypeError("the schedule gives a branch or a loop as a Compound")
            case _:
                assert_never(step)

    def _call(self, call: ir.Call) -> None:
        code, operands = self._code, (call.result, *call.arguments)
        self._calls[call] = self._repeats
        self._barriers += self._repeats
        code.quote(call.spans)
        site = code.given(call, call.routine.name.rpartition(".")[2])
        code.add(f"call_library(me, {site}, {code.tuple_of(operands)})")
        if not is_native(call):
            self._abandon_if(f"team[{Team.OUTCOME}] == {Outcome.STOPPED}")
        if call.succeeded:
            code.add(f"{code.name(call.succeeded)} = team[{Team.OUTCOME}] == {Outcome.DONE}")

    def _exchange(self, message: ir.Communicate) -> None:
        """A back buffer gets the halos too, since its edges may never be copied."""
        code, backs = self._code, [self._back_buffers.get(buffer) for buffer in message.buffers]
        buffers = [*message.buffers, *(backs if self._back_buffers else ())]
        code.take(*filter(None, buffers))
        names = as_tuple(code.name(buffer) if buffer else "0" for buffer in buffers)
        self._barriers += 2 * self._repeats / message.iterations
        code.add(f"exchange(me, {code.given(message, 'channel')}, {names})")

    def _refresh(self, loop: ir.AnyLoop) -> None:
        """On a rank: exchange the halos if they have worn off."""
        if loop.refresh:
            code, fresh_for = self._code, self._code.name(self._fresh_for[loop.refresh])
            with code.under(f"if {fresh_for} == 0"):
                self._exchange(loop.refresh)
                depth = code.lift((loop.refresh, "depth"), "halo_depth", loop.refresh.iterations)
                code.add(f"{fresh_for} = {depth}")
            code.add(f"{fresh_for} -= {unroll_factor_of(loop)}")

    def _alone(self, loop: ir.Loop, body: list[Step]) -> None:
        """A loop over single elements runs on one thread, which then shares the scalars that it has set."""
        code, inside = self._code, walk.readers((loop,))
        scalar = (statement for statement in walk.statements((loop,)) if not walk.target_of(statement))
        changed = (symbol for statement in scalar for symbol in walk.writes(statement))
        wanted = (s for s in changed if self._readers[s] > inside[s] or s in self._results)
        sharing = [ABANDONED, *dict.fromkeys(wanted)]
        code.take(*sharing)
        self._most_shared = max(self._most_shared, len(sharing))
        code.add("flush(me)")
        self._sharing = sharing
        with code.under(_ONE_WRITER):
            self._loop(loop, body)
            code.add(f"write(shared, {code.tuple_of(sharing)})")
        self._sharing = None
        self._barrier()
        code.add(f'{code.tuple_of(sharing)} = read(shared, 0, "{"".join(map(code_of, sharing))}")')
        self._barrier()
        with code.under(f"if {code.name(ABANDONED)}"):
            code.add("return")

    def _allocate(self, buffer: ir.Buffer) -> None:
        """Take the first memory of the buffer's pool that no other name holds."""
        code, holders = self._code, self._flows_to.get(buffer)
        if not holders:
            return code.take(buffer)
        name = code.name(buffer)
        code.take(*holders)
        *others, last = (code.given(m, f"{name}_memory") for m in control_flow.pool_of(buffer, holders))
        choices = (f"{m} if {' and '.join(f'{m} != {code.name(h)}' for h in holders)} else " for m in others)
        code.add(f"{name} = {''.join(choices)}{last}")

    def _kernel(self, kernel: CpuKernel) -> None:
        code, loop, outputs = self._code, self._program.loop, self._program.outputs
        final = "True"
        if loop and (any(s.is_final_only for s in kernel.stages) or set(kernel.folded) & set(outputs)):
            code.take(FINAL_AT)
            final = f"{code.name(loop.counter)} == {code.name(FINAL_AT)}"
        self._barriers += self._repeats * (_BARRIERS_IF_BLOCKED if kernel in self._blocked else 1)
        name = code.names.fresh(f"kernel_at_line_{kernel.stages[0].statement.spans[-1].line}")
        is_single_pass = bool(loop) and (kernel not in self._blocked or self._settings.depth == 1)
        source = KernelSource(
            kernel, self._row_loops[kernel], unmarked(name), outputs, self._settings, is_single_pass
        )
        self._kernels.append(source)
        arguments = [SCRATCH if symbol in kernel.folded else symbol for symbol in source.arguments]
        partials = source.partials
        code.take(*partials.values(), *{SCRATCH}.intersection(arguments))
        code.state[source] = name
        code.add(f"launch(me, {name}, {final}, {code.tuple_of(arguments)}, {code.tuple_of(source.shown)})")
        with self._touching(partials):
            for statement in kernel.statements:
                if isinstance(statement, ir.Reduce) and isinstance(statement.result, ir.Var):
                    result, kept = statement.result, partials[statement.result]
                    value = f"grid({type_name(kept.dtype)}, {code.name(kept)}, (1,))[{code.name(_PART)}]"
                    self._combine(
                        Accumulator(statement.op, result.dtype, statement.value),
                        value,
                        code.lift((kept, "count"), "parts", kept.size),
                        result,
                    )

    def _combine(self, accumulator: Accumulator, value: str, parts: str, result: ir.Var) -> None:
        """Every thread adds up the partial results for itself, in the same order."""
        code, total = self._code, self._code.names.fresh("total")
        code.add(f"{total} = {accumulator.start()}")
        with code.under(f"for {code.name(_PART)} in range({parts})"):
            code.add(f"{total} = {accumulator.gather(total, value)}")
        code.add(f"{code.name(result)} = {accumulator.finish(total)}")

    def _move(self, moves: Moves) -> None:
        if moves:
            sides = (", ".join(map(self._code.name, side)) for side in zip(*moves, strict=True))
            self._code.add(" = ".join(sides))

    def _unrolled(self, loop: ir.UnrolledLoop, steps: Compound) -> None:
        code, counter = self._code, self._code.name(loop.counter)
        is_outermost = self._program.loop and loop.counter is self._program.loop.counter
        goes_on = "not request(me)" if is_outermost else f"request(me) != {Request.ABANDON.value}"
        if loop.refresh:
            goes_on += f" and {code.name(self._fresh_for[loop.refresh])} != 1"

        def write_loop() -> None:
            assert loop.stop
            if loop.factor > 1:
                code.add("# Unrolled by two. The field between the two iterations is folded to a few planes.")
            following, before = next_counter(loop, counter), "<" if loop.step > 0 else ">"
            with code.under(f"while {following} {before} {code.value(loop.stop)} and {goes_on}"):
                self._block(steps.body, loop)
                self._move(carry_moves(loop))
                code.add(f"{counter} = {following}")

        if ahead := self._running_ahead.get(loop.counter):
            self._reviewing = ahead
            ahead.write(goes_on, write_loop, lambda part: self._block(steps.around[part]))
            self._reviewing = None
        else:
            write_loop()

    def _vector_loop(self, loop: ir.Loop) -> None:
        assert loop.stop
        code, (statement,) = self._code, loop.body
        assert isinstance(statement, ir.Assign | ir.Let)
        self._move(carry_moves(loop, is_first=True))
        code.quote(statement.spans)
        with code.in_vectors(loop.counter, loop.start, loop.stop):
            if isinstance(statement, ir.Assign):
                self._element_statements.append(statement)
                code.store(statement, code.element, self._settings.has_other_writers)
            else:
                assert isinstance(statement.value, ir.Op)
                total, term = map(code.value, statement.value.args)
                accumulator = Accumulator(statement.value.name, statement.value.dtype)
                code.add(f"{total} = {accumulator.combine(total, f'({term})')}")
        self._move([(carry.following, carry.symbol) for carry in loop.carries])

    def _loop(self, loop: ir.Loop, body: list[Step]) -> None:
        if loop.is_vectorised:
            return self._vector_loop(loop)
        code, is_outermost, repeats = self._code, loop is self._program.loop, self._repeats
        if not is_outermost:
            self._move(carry_moves(loop, is_first=True))
            code.add(f"{code.name(loop.counter)} = {code.value(loop.start)}")
            if loop.refresh:
                code.add(f"{code.name(self._fresh_for[loop.refresh])} = 0")
            if ahead := self._running_ahead.get(loop.counter):
                ahead.begin()
            self._repeats *= loop.expected_iterations
        code.quote([loop.span])
        with code.under("while True"):
            self._block(body, loop)
            counter = code.name(loop.counter)
            ends = [control_flow.is_last_iteration(loop, counter, code.value(loop.stop))] if loop.stop else []
            ends += [f"not {code.name(loop.proceed)}"] if loop.proceed else []
            ends += ["request(me)"] if is_outermost else []
            if ends:
                with code.under(f"if {' or '.join(ends)}"):
                    code.add("break")
            if not is_outermost and not (self._sharing and control_flow.is_one_row(loop)):
                asked = "request_now(me)" if self._sharing else "request(me)"
                self._abandon_if(f"{asked} == {Request.ABANDON.value}")
            self._move(carry_moves(loop))
            code.add(f"{counter} = {next_counter(loop, counter)}")
        self._repeats = repeats


def _is_elementwise(loop: ir.Loop) -> bool:
    has_arrays = any(map(walk.shape_of, walk.statements(loop.body))) or walk.calls(loop.body)
    return not (has_arrays or walk.communicates((loop,)))
