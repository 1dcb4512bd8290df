"""Source for the *control code*, which runs the loops, branches and scalars on one thread of the device.

The control code is the function `go_on`. It runs until it comes to array work, notes in `State` which *phase*
that is, and returns. A kernel does nothing unless its phase has the turn, and the last block of a phase's
last kernel calls `go_on` again. So the host can queue whatever it expects, far ahead: a wrong guess costs a
few empty launches, and a loop stops on its exact iteration without the host's looking.

The *control kernel* calls `go_on` from any phase. It serves those that have no kernels, such as the start.
On a small grid, the resident kernel takes the place of all launches: see `resident.py`.

`backends/control_flow.py` shows the form of a loop.
"""

import contextlib
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import assert_never

import numpy as np

from stencil_nb.compile.backends import control_flow
from stencil_nb.compile.backends.control_flow import FINAL_AT, Moves, PoolMemory, carry_moves, next_counter
from stencil_nb.compile.backends.cuda.codegen.expressions import Code, Indices, type_name
from stencil_nb.compile.backends.cuda.codegen.kernel import KernelSource
from stencil_nb.compile.backends.cuda.codegen.layout import FINAL_ITERATION, Layout
from stencil_nb.compile.backends.cuda.codegen.resident import ResidentFunction
from stencil_nb.compile.backends.cuda.codegen.small_phases import GO_ON_AS_A_BLOCK, SmallKernel, is_small
from stencil_nb.compile.backends.cuda.codegen.tiles.gathering import TiledPhase
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.names import Names
from stencil_nb.compile.passes.lowering.double_buffering import back_buffers
from stencil_nb.compile.schedule.gpu.fusion import GpuFuser, GpuKernel
from stencil_nb.compile.schedule.gpu.tiles.solver import TileableLoop

START, FINISHED, FAILED = 0, -1, -2
_ITERATIONS_PER_LAUNCH = 1 << 18
"""The most iterations of inner loops in one launch, so that the host can stop a loop that never ends."""
GO_ON = "__device__ void go_on(State* __restrict__ state, int finished)"
CONTROL_KERNEL = """\
extern "C" __global__ void __launch_bounds__(1) control(State* state, int finished)
{
    if (state->phase == finished) go_on(state, finished);
}
"""


@dataclass(frozen=True)
class Phase:
    """Kernels that are launched one after another, with no scalar work between them."""

    number: int
    kernels: Sequence[KernelSource]

    @property
    def is_launched(self) -> bool:
        return any(kernel.is_launched for kernel in self.kernels)


@dataclass(eq=False)
class PhaseLoop:
    """The phases of a loop's iteration, or of the whole program, in the order of the text."""

    loop: ir.Loop | None
    items: list["Phase | PhaseLoop"] = field(default_factory=list)


class _StateCode(Code):
    """Every symbol and every size is a member of `State`."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout = layout
        self._members: dict[Hashable, ir.Var] = {}

    def lift(self, key: Hashable, hint: str, value: int, kind: str = "Index") -> str:
        dtype = self._layout.index_type if kind == "Index" else np.dtype(np.int64)
        member = self._members.setdefault(key, ir.Var(hint, dtype))
        self._layout.constants[member] = value
        return self.name(member)

    def name(self, symbol: ir.Symbol) -> str:
        return self._layout.field(symbol)

    def array(self, buffer: ir.Buffer) -> str:
        strides = ", ".join(self._layout.stride_texts(self, buffer))
        kind = f"grid::Array<{type_name(buffer.dtype)}, {len(buffer.shape)}>"
        return f"{kind}{{{self.name(buffer)}, {{{strides}}}}}"


class Control:
    def __init__(
        self,
        layout: Layout,
        flows_to: dict[ir.Symbol, list[ir.Symbol]],
        tileable: Mapping[ir.Var, TileableLoop],
        is_resident: bool,
    ) -> None:
        self.is_resident = is_resident
        program = layout.program
        self._layout, self._flows_to, self._fuser = layout, flows_to, GpuFuser(program)
        sizes = (math.prod(walk.shape_of(statement)) for statement in walk.statements(program.body))
        self._largest_statement = max(sizes, default=0)
        self.code = code = _StateCode(layout)
        self._numbers, self._kernel_names = itertools.count(START + 1), Names()
        self.kernels: list[KernelSource] = []
        self.calls: dict[int, ir.Call] = {}
        """By the numbers of their phases, which have no kernels."""
        self.messages: dict[int, ir.Communicate] = {}
        """Likewise, in a rank's program."""
        self.laps: dict[int, int] = {}
        """For an exchange of deep halos: the iterations that follow, if the host has no part in them."""
        self._tileable = tileable
        self.tiled: list[TiledPhase] = []
        self.loops: dict[ir.Var, PhaseLoop] = {}
        """By their counters."""
        self.element_statements: list[ir.Assign] = []
        self.touches_arrays = False
        """Whether the control code reads or writes any element."""
        self.serial_loops: list[ir.Loop] = []
        """The innermost loops over elements, which run on the one thread."""
        self.storage: dict[ir.Buffer | PoolMemory, ir.Buffer] = {}
        """Each field that needs memory of our own, and the buffer whose layout that has."""
        self.whole = self._phase_loop = PhaseLoop(None)
        if any(isinstance(s, ir.Loop) and s is not program.loop for s in walk.statements(program.body)):
            code.add(f"int iterations_left = {_ITERATIONS_PER_LAUNCH};")
        with code.under("switch (finished)"):
            self._label(START)
            self._block(program.body)
        code.add("state->phase = FINISHED;")
        self.source = code.function(GO_ON)
        self.small_kernels = [kernel for kernel in self.kernels if isinstance(kernel, SmallKernel)]
        for kernel in self.kernels:
            kernel.close(self.touches_arrays, GO_ON_AS_A_BLOCK if self.small_kernels else "")
        self.storage |= {f: f for f in layout.fields if isinstance(f, ir.Buffer) and f.front}

    def _label(self, phase: int) -> None:
        self.code.lines.append(f"    case {phase}:;")

    def _element(self, part: ir.Access | ir.Position) -> str:
        indices = Indices(self.code, (), (), ())
        self.touches_arrays |= bool(walk.loads(part))
        return indices.position(part) if isinstance(part, ir.Position) else indices.element(part)

    def _with_value(self, value: ir.Expr, template: str) -> None:
        """`$` stands for the value. No label may jump past a definition, so any gets a scope of its own."""
        code, mark = self.code, len(self.code.lines)
        text = template.replace("$", code.expression(value, self._element))
        definitions, code.lines[mark:] = code.lines[mark:], []
        if not definitions:
            return code.add(text)
        with code.under(""):
            code.lines += [f"    {line}" for line in definitions]
            code.add(text)

    def _held(self, value: ir.Expr, name: str) -> str:
        if isinstance(value, ir.Var | ir.Const):
            return self.code.expression(value, self._element)
        held = self.code.name(ir.Var(name, value.dtype))
        self._with_value(value, f"{held} = $;")
        return held

    def _block(self, block: ir.Block) -> None:
        pending: list[GpuKernel] = []
        for step in self._fuser.fuse(block):
            if isinstance(step, GpuKernel):
                pending.append(step)
                continue
            if isinstance(step, ir.Allocate) and step.buffer not in self._flows_to:
                self.storage[step.buffer] = step.buffer
                continue
            self._hand_over(pending)
            self._statement(step)
            pending = []
        self._hand_over(pending)

    def _hand_over(self, pending: list[GpuKernel]) -> None:
        """Make these kernels a phase, or several if some are small: return to let them run, and resume."""
        for source_of, run in itertools.groupby(pending, self._kind_of):
            kernels = list(run)
            number = next(self._numbers)
            names = (f"kernel_at_line_{kernel.stages[0].statement.spans[-1].line}" for kernel in kernels)
            sources = [
                source_of(kernel, self._kernel_names.fresh(name), number, kernel is kernels[-1], self._layout)
                for kernel, name in zip(kernels, names, strict=True)
            ]
            self.kernels += sources
            self._phase_loop.items.append(Phase(number, sources))
            self.code.add(f"state->phase = {number};  // {', '.join(source.name for source in sources)}")
            self.code.add("return;")
            self._label(number)

    def _kind_of(self, kernel: GpuKernel) -> type[KernelSource]:
        if self.is_resident:
            return ResidentFunction
        return SmallKernel if is_small(kernel, self._largest_statement) else KernelSource

    def _call(self, call: ir.Call) -> None:
        """Return to let the host make it, and resume afterwards."""
        code, number = self.code, next(self._numbers)
        self.calls[number] = call
        for symbol in (*walk.reads(call), *walk.writes(call)):
            code.name(symbol)
        code.quote(call.spans)
        if call.succeeded:  # The host lowers it, so that a success needs no transfer.
            code.add(f"{code.name(call.succeeded)} = true;")
        code.add(f"state->phase = {number};  // {call.routine.name}")
        code.add("return;")
        self._label(number)

    def _message(self, message: ir.Communicate) -> None:
        code, number = self.code, next(self._numbers)
        self.messages[number] = message
        names = ", ".join(
            dict.fromkeys(self._layout.field(b).removeprefix("state->") for b in message.buffers)
        )
        code.add(f"state->phase = {number};  // {'wait for' if message.completes else 'exchange'} {names}")
        code.add("return;")
        self._label(number)

    def _statement(self, statement: ir.Statement) -> None:
        code = self.code
        match statement:
            case ir.Allocate(buffer):
                self._allocate(buffer)
            case ir.Swap() | ir.Alias():
                self._move(walk.moves(statement))
            case ir.Let(variable, value, spans):
                code.quote(spans)
                self._with_value(value, f"{code.name(variable)} = $;")
            case ir.Assign(target, value, _, spans):
                self.element_statements.append(statement)
                code.quote(spans)
                self._with_value(value, f"{self._element(target)} = $;")
            case ir.Call():
                self._call(statement)
            case ir.Communicate():
                self._message(statement)
            case ir.Check(condition):
                self._with_value(condition, "if (!($)) { state->phase = FAILED; return; }")
            case ir.If(condition, then, otherwise, span):
                code.quote([span])
                with code.under(f"if ({self._held(condition, 'condition')})"):
                    self._block(then)
                if otherwise:
                    with code.under("else"):
                        self._block(otherwise)
            case ir.Loop():
                self._loop(statement)
            case ir.Reduce() | ir.TargetSpecific():
                raise ir.Unexpected(statement)
            case _:
                assert_never(statement)

    def _allocate(self, buffer: ir.Buffer) -> None:
        """Take the first memory of the buffer's pool that no other name holds."""
        holders = [self.code.name(holder) for holder in self._flows_to[buffer]]
        pool = control_flow.pool_of(buffer, holders)
        self.storage |= dict.fromkeys(pool, buffer)
        *others, last = map(self._layout.field, pool)
        choices = (f"{' && '.join(f'{m} != {name}' for name in holders)} ? {m} : " for m in others)
        self.code.add(f"{self.code.name(buffer)} = ({type_name(buffer.dtype)}*)({''.join(choices)}{last});")

    def _move(self, moves: Moves) -> None:
        code, old = self.code, {}
        names = {symbol: code.name(symbol) for move in moves for symbol in move}
        is_crossed = {destination for destination, _ in moves} & {source for _, source in moves}
        with code.under("") if is_crossed else contextlib.nullcontext():
            for source in dict.fromkeys(source for _, source in moves) if is_crossed else ():
                old[source] = code.names.of(source, f"old_{self._layout.fields[source]}")
                code.add(f"const auto {old[source]} = {names[source]};")
            for destination, source in moves:
                code.add(f"{names[destination]} = {old.get(source, names[source])};")

    def _advance(self, loop: ir.Loop) -> None:
        counter = self.code.name(loop.counter)
        self._move(carry_moves(loop))
        self.code.add(f"{counter} = {next_counter(loop, counter)};")

    def _passes(self, loop: ir.Loop) -> None:
        """Several iterations at a time, in tiles, for as long as that is possible."""
        phase = TiledPhase(
            self._tileable[loop.counter], next(self._numbers), back_buffers(self._layout.program)
        )
        self.tiled.append(phase)

        def scalar(statement: ir.Statement) -> None:
            if not isinstance(statement, ir.Allocate) or statement.buffer in self._flows_to:
                self._statement(statement)

        with phase.gathering(self.code, scalar, lambda: self._advance(loop)):
            self.code.add(f"state->phase = {phase.number};  // {phase.name}")
            self.code.add("return;")
            self._label(phase.number)

    def _loop(self, loop: ir.Loop) -> None:
        code, program, counter = self.code, self._layout.program, self.code.name(loop.counter)
        if loop is not program.loop:  # The host does this for the outermost.
            self._move(carry_moves(loop, is_first=True))
            self._with_value(loop.start, f"{counter} = $;")
        code.quote([loop.span])
        outer, self._phase_loop = self._phase_loop, PhaseLoop(loop)
        outer.items.append(self._phase_loop)
        self.loops[loop.counter] = self._phase_loop
        counts, earlier = (len(self.kernels), len(self.calls), len(self.serial_loops)), len(self.messages)
        with code.under("while (true)"):
            if loop.counter in self._tileable:
                self._passes(loop)
            if loop is program.loop and program.has_final_iteration:
                code.add(f"{code.name(FINAL_ITERATION)} = {counter} == {code.name(FINAL_AT)};")
            self._block(loop.body)
            if loop.stop:
                is_last = control_flow.is_last_iteration(loop, counter, "$")
                self._with_value(loop.stop, f"if ({is_last}) break;")
            if loop.proceed:
                code.add(f"if (!{code.name(loop.proceed)}) break;")
            self._advance(loop)
            if loop is not program.loop and control_flow.is_one_row(loop):
                code.add("iterations_left--;")
            elif loop is not program.loop:
                number = next(self._numbers)
                code.add(f"if (--iterations_left < 0) {{ state->phase = {number}; return; }}")
                self._label(number)
        self._phase_loop = outer
        laps = {number: message.iterations for number, message in list(self.messages.items())[earlier:]}
        if 1 not in laps.values() and len(self.calls) == counts[1]:
            self.laps |= laps
        touches_arrays = any(map(walk.accesses, walk.statements(loop.body)))
        if touches_arrays and counts == (len(self.kernels), len(self.calls), len(self.serial_loops)):
            self.serial_loops.append(loop)
