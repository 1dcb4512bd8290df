"""Source for one kernel, and the arguments that launch it."""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import assert_never

from stencil_nb.compile.backends.cuda.codegen.expressions import Code, Indices, ascii_name, type_name
from stencil_nb.compile.backends.cuda.codegen.launch_shape import LaunchShape, launch_shape
from stencil_nb.compile.backends.cuda.codegen.layout import FINAL_ITERATION, FINISHED_BLOCKS, Layout, Scratch
from stencil_nb.compile.backends.cuda.codegen.register_queue import RegisterQueue, register_queues
from stencil_nb.compile.backends.cuda.devices.protocol import THREADS, Properties
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.schedule.gpu.fusion import GpuKernel, GpuStage, Part
from stencil_nb.compile.schedule.obstacles import MAX_DISTANCE

_KINDS = {
    "add": "Sum",
    "multiply": "Product",
    "maximum": "Greatest",
    "bitwise_or": "Greatest",
    "minimum": "Least",
    "bitwise_and": "Least",
}
_WORTH_A_BLOCK = 128
"""A reduction along an axis gives each result a whole block from this many terms."""
_MANY_LOADS = 4
"""From this many, unrolling takes registers that would hide more latency if they went to further warps."""
_TERMS_FOR_A_THREAD = 4
"""At least, since a block takes longer to combine its threads' totals than a thread takes for a term."""
TOTAL_BYTES = 32
"""The most that one block's share of a reduction takes."""


class KernelSource:
    block, thread = "blockIdx.x", "threadIdx.x"
    is_launched = may_unroll = True
    read_only = "const "
    """Marks an array whose loads may take the read-only path."""

    def __init__(self, kernel: GpuKernel, name: str, phase: int, ends_phase: bool, layout: Layout) -> None:
        self.kernel, self.name, self._layout = kernel, name, layout
        self.phase, self.ends_phase = phase, ends_phase
        self.code = Code()
        self.scratch: list[Scratch] = []
        """For each reduction, the memory for the blocks' totals."""
        self._boxes: list[ir.Shape] = []
        self._totals: dict[ir.Var | ir.Access, str] = {}
        self._registers: dict[ir.Buffer, str] = {}
        self._has_a_block_for_each = False
        self._open()
        self._fetch()
        with self._in_each_block():
            if kernel.reductions and kernel.reductions[0].kept:
                self._along_an_axis(kernel.reductions[0])
            else:
                self._parts()

    def _open(self) -> None:
        self.code.add(f"if (state->phase != {self.phase}) return;")

    def _in_each_block(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def close(self, control_touches_arrays: bool, go_on_as_a_block: str) -> None:
        """Write what the last block to finish does: it completes the reductions, and ends the phase.

        If given, `go_on_as_a_block` is the function that all its threads call for the latter.
        """
        code, has_epilogue = self.code, bool(self.scratch) or self.ends_phase
        finished = self._layout.field(FINISHED_BLOCKS) if has_epilogue else ""
        go_on = f"{go_on_as_a_block or 'go_on'}(state, {self.phase});"
        if self.scratch or (self.ends_phase and go_on_as_a_block):
            with code.under(f"if (grid::is_last_block({finished}))"):
                for reduction, scratch in zip(self.kernel.reductions, self.scratch, strict=False):
                    code.add(self._combination(reduction, [scratch], "gridDim.x"))
                if self.ends_phase:
                    code.add(go_on if go_on_as_a_block else f"if (threadIdx.x == 0) {go_on}")
        elif self.ends_phase:
            fence = "FENCE" if control_touches_arrays else "NO_FENCE"
            code.add(f"if (grid::is_last_thread<grid::{fence}>({finished})) {go_on}")
        state = "State* state" if has_epilogue else "const State* __restrict__ state"
        self.source = code.source(self.name, THREADS, [state])

    def _combination(self, reduction: ir.Reduce, memories: Sequence[Scratch], blocks: str) -> str:
        assert isinstance(reduction.result, ir.Var)
        field = self._layout.field
        arguments = field(reduction.result), self._neutral(reduction), *map(field, memories), blocks
        return f"grid::combine<grid::{_KINDS[reduction.op]}>({', '.join(arguments)});"

    def geometry(self, device: Properties) -> tuple[int, dict[Hashable, int]]:
        """The number of blocks, and the value of each parameter."""
        return self._geometry(lambda box: launch_shape(box, device))

    def _geometry(self, shape_of: Callable[[ir.Shape], LaunchShape]) -> tuple[int, dict[Hashable, int]]:
        if self._has_a_block_for_each:
            return math.prod(self._boxes[0]), self.code.sizes
        blocks, values = 0, dict(self.code.sizes)
        for number, box in enumerate(self._boxes):
            # The order of a sum follows the tiles, and has to be the same on every device.
            launch = launch_shape(box, Properties(), _TERMS_FOR_A_THREAD) if self.scratch else shape_of(box)
            blocks += launch.blocks
            values |= {(number, name): value for name, value in vars(launch).items()}
            values[number, "end"] = blocks
        return blocks, values

    def _fetch(self) -> None:
        code, layout, statements = self.code, self._layout, self.kernel.statements
        written = {symbol for statement in statements for symbol in walk.writes(statement)}
        local = {buffer for part in self.kernel.parts for buffer in part.local}
        used: list[ir.Symbol] = walk.symbols(*(e for s in statements for e in (*walk.accesses(s), s.value)))
        if loop := self.kernel.loop:
            used = list(dict.fromkeys([*used, *walk.symbols(*walk.operands(loop))]))
            used = [symbol for symbol in used if symbol is not loop.counter]
        is_final_only = any(isinstance(s, ir.Assign) and s.final_only for s in statements)
        shows_local = layout.program.has_final_iteration and local.intersection(layout.program.outputs)
        if is_final_only or shows_local:
            used.append(FINAL_ITERATION)
        for symbol in used:
            kind, name = type_name(symbol.dtype), code.name(symbol)
            if isinstance(symbol, ir.Var):
                code.add(f"const {kind} {name} = {layout.field(symbol)};")
            elif symbol not in local or symbol in layout.program.outputs:
                array = (
                    f"grid::Array<{'' if symbol in written else self.read_only}{kind}, {len(symbol.shape)}>"
                )
                strides = ", ".join(layout.stride_texts(code, symbol))
                code.add(f"const {array} {name} = {{{layout.field(symbol)}, {{{strides}}}}};")

    def _no_unrolling(self) -> None:
        self.code.add("#pragma unroll 1")

    def _axes(self, ndim: int) -> list[str]:
        return list("ijk"[:ndim]) if ndim <= 3 else [self.code.names.of(n, f"i{n}") for n in range(ndim)]

    def _neutral(self, reduction: ir.Reduce) -> str:
        """As a `grid::Total`."""
        dtype = reduction.result.dtype
        return f"{{{self.code.constant(ir.Const(ir.neutral(reduction.op, dtype), dtype))[0]}, {{}}}}"

    def _start_total(self, reduction: ir.Reduce) -> str:
        self._totals[reduction.result] = name = self.code.names.fresh("total")
        kind = type_name(reduction.result.dtype)
        self.code.add(f"grid::Total<{kind}> {name} = {self._neutral(reduction)};")
        return name

    def _parts(self) -> None:
        code, parts = self.code, self.kernel.parts
        totals = list(map(self._start_total, self.kernel.reductions))
        block = self.block
        for number, part in enumerate(parts):
            self._boxes.append(part.shape)
            is_last = number == len(parts) - 1
            end = "" if is_last else code.parameter((number, "end"), "blocks_so_far", "unsigned")
            head = f"{'else ' * bool(number)}{'' if is_last else f'if ({self.block} < {end})'}".strip()
            with code.under(head) if head else contextlib.nullcontext():
                self._part(part, number, block)
            block = f"{self.block} - {end}"
        for reduction, total in zip(self.kernel.reductions, totals, strict=True):
            self.scratch.append(Scratch("block_totals", reduction.result))
            memory = self._layout.field(self.scratch[-1])
            code.add(f"grid::hand_in<grid::{_KINDS[reduction.op]}>({total}, {memory}, {self.block});")

    def _extents(self, number: int, shape: ir.Shape, axes: Sequence[str]) -> list[str]:
        lengths = zip(axes, shape, strict=True)
        return [self.code.lift((number, "extent", axis), f"n{axis}", length) for axis, length in lengths]

    def _unflatten(self, flat: str, axes: Sequence[str], extents: Sequence[str]) -> str:
        """Define the axes from a number that counts them in C order, and return what is left of it."""
        for axis, extent in zip(reversed(axes), reversed(extents), strict=True):
            self.code.add(f"const Index {axis} = {flat} % {extent};")
            flat = f"{flat} / {extent}"
        return flat

    @contextlib.contextmanager
    def _along_a_line(self, number: int, block: str, axis: str, extent: str) -> Iterator[None]:
        code, coarsening = self.code, self.code.parameter((number, "coarsening"), "coarsening")
        code.add(f"const Index first = Index({block}) * {coarsening} * grid::THREADS;")
        code.add(f"const Index last = np::minimum<Index>(first + {coarsening} * grid::THREADS, {extent});")
        if not self.may_unroll:
            self._no_unrolling()
        with code.under(
            f"for (Index {axis} = first + {self.thread}; {axis} < last; {axis} += grid::THREADS)"
        ):
            yield

    def _part(self, part: Part, number: int, block: str) -> None:
        code, axes = self.code, self._axes(len(part.shape))
        extents = self._extents(number, part.shape, axes)
        queues: list[list[RegisterQueue]] = [[] for _ in part.stages]
        if len(axes) < 2:
            one_thread = code.under(f"if ({block} == 0 && {self.thread} == 0)")
            with self._along_a_line(number, block, *axes, *extents) if axes else one_thread:
                self._stages(part, axes, queues)
            return
        blocks_per_row, log_width, coarsening = (
            code.parameter((number, name), name, kind)
            for name, kind in (("blocks_per_row", "unsigned"), ("log_width", "int"), ("coarsening", "Index"))
        )
        code.add(f"const grid::Tile tile({block}, {blocks_per_row}, {log_width});")
        code.add(f"const Index {axes[-1]} = tile.lane;")
        outermost = self._unflatten("tile.row", axes[1:-1], extents[1:-1])
        code.add(f"const Index first = {outermost} * {coarsening};")
        code.add(f"const Index last = np::minimum<Index>(first + {coarsening}, {extents[0]});")
        with code.under(f"if ({axes[-1]} < {extents[-1]})"):
            queues = queues if self.kernel.loop else register_queues(self.kernel, part, code)
            for stage, own in zip(part.stages, queues, strict=True):
                self._fill(part, stage, axes, own)
            if (
                not self.may_unroll
                or len(walk.loads(*(s.statement.value for s in part.stages))) >= _MANY_LOADS
            ):
                self._no_unrolling()
            with code.under(f"for (Index {axes[0]} = first; {axes[0]} < last; {axes[0]}++)"):
                self._stages(part, axes, queues)

    def _guard(self, part: Part, stage: GpuStage, axes: Sequence[str], has_begun: bool = False) -> list[str]:
        """The tests that keep a stage to its own box, within that of the part which is being written.

        Those for a single place come first. With `has_begun`, the first axis has reached the stage's box.
        """
        tests, extents = [], self._extents(len(self._boxes) - 1, part.shape, axes)

        def text(k: int, place: int) -> str:
            if place <= MAX_DISTANCE and 2 * place < part.shape[k]:
                return str(place)
            if part.shape[k] - place <= MAX_DISTANCE:
                return f"{extents[k]} - {part.shape[k] - place}"
            return self.code.lift((len(self._boxes), "place", k, place), "at", place)

        tests += [f"{axes[k]} == {text(k, place)}" for k, place in stage.pins.items()]
        for k, axis in enumerate(axes):
            if k not in stage.pins and stage.shift[k] > 0 and not (has_begun and k == 0):
                tests.append(f"{axis} >= {text(k, stage.shift[k])}")
            if k not in stage.pins and stage.ends[k] < part.shape[k]:
                tests.append(f"{axis} < {text(k, stage.ends[k])}")
        return tests

    def _fill(self, part: Part, stage: GpuStage, axes: list[str], queues: list[RegisterQueue]) -> None:
        """Load all but the newest of each register queue, for the first plane at which the stage runs."""
        code = self.code
        for queue in queues:
            older = ", ".join(f"{name} = {{}}" for name in queue.names[:-1])
            code.add(f"{type_name(queue.newest.dtype)} {older};")
        if queues:
            start = f"np::maximum<Index>(first, {stage.shift[0]})" if stage.shift[0] else "first"
            tests = [f"{axes[0]} < last", *self._guard(part, stage, axes, has_begun=True)]
            with code.under(f"if (const Index {axes[0]} = {start}; {' && '.join(tests)})"):
                indices = Indices(code, axes, stage.shift, stage.statement.shape)
                for queue in queues:
                    for name, access in zip(queue.names[:-1], queue.accesses, strict=False):
                        code.add(f"{name} = {indices.element(access)};")

    def _stages(self, part: Part, axes: list[str], queues: list[list[RegisterQueue]]) -> None:
        code, loop = self.code, self.kernel.loop
        if loop is None or loop.stop is None:
            return self._each_stage(part, axes, queues)
        counter, scalars = code.name(loop.counter), Indices(code, (), (), ())
        start, stop = self._value(loop.start, scalars), self._value(loop.stop, scalars)
        code.quote([loop.span])
        test = f"{counter} {'<' if loop.step > 0 else '>'} {stop}"
        with code.under(f"for (long long {counter} = {start}; {test}; {counter} += {loop.step})"):
            self._each_stage(part, axes, queues)

    def _each_stage(self, part: Part, axes: list[str], queues: list[list[RegisterQueue]]) -> None:
        code = self.code
        for buffer in (a.buffer for stage in part.stages for a in walk.accesses(stage.statement)):
            if buffer in part.local and buffer not in self._registers:
                self._registers[buffer] = code.names.fresh(ascii_name(f"{buffer.name}_value"))
                code.add(f"{type_name(buffer.dtype)} {self._registers[buffer]} = {{}};")
        kept, held = self._keep_for_patches(part)
        for is_pinned, run in itertools.groupby(enumerate(part.stages), lambda each: bool(each[1].pins)):
            guards = {position: self._guard(part, stage, axes) for position, stage in run}
            # Most threads pass a boundary's many pieces with one test.
            planes = dict.fromkeys(tests[0] for tests in guards.values()) if is_pinned else {}
            with self._under_if(" || ".join(planes) if len(planes) < len(guards) else ""):
                for position, tests in guards.items():
                    stage = part.stages[position]
                    if isinstance(stage.statement, ir.Assign) and stage.statement.final_only:
                        tests.append(code.name(FINAL_ITERATION))
                    code.quote(stage.statement.spans)
                    with self._under_if(" && ".join(tests)):
                        self._stage(stage, axes, queues[position], held[position], kept.get(position))

    def _under_if(self, condition: str) -> contextlib.AbstractContextManager[None]:
        return self.code.under(f"if ({condition})") if condition else contextlib.nullcontext()

    def _keep_for_patches(self, part: Part) -> tuple[dict[int, str], list[dict[ir.Access, str]]]:
        """Registers that spare a patch the wait for what its thread has just stored.

        By the stages' positions: the register that each fills, and those that stand for its loads.
        """
        kept: dict[int, str] = {}
        held: list[dict[ir.Access, str]] = [{} for _ in part.stages]
        for position, stage in enumerate(part.stages):
            for load in walk.loads(stage.statement.value) if stage.is_patch else ():
                if load.buffer in part.local or (producer := part.producer(position, load)) is None:
                    continue
                if producer not in kept:
                    kept[producer] = self.code.names.fresh(ascii_name(f"{load.buffer.name}_value"))
                    self.code.add(f"{type_name(load.dtype)} {kept[producer]} = {{}};")
                held[position][load] = kept[producer]
        return kept, held

    def _value(self, value: ir.Expr, indices: Indices, held: Mapping[ir.Access, str] = {}) -> str:
        def element(part: ir.Access | ir.Position) -> str:
            if isinstance(part, ir.Position):
                return indices.position(part)
            return held.get(part) or self._registers.get(part.buffer) or indices.element(part)

        return self.code.expression(value, element)

    def _stage(
        self,
        stage: GpuStage,
        axes: list[str],
        queues: list[RegisterQueue],
        held: dict[ir.Access, str],
        kept: str | None,
    ) -> None:
        code, statement, program = self.code, stage.statement, self._layout.program
        held = held | {access: name for q in queues for access, name in zip(q.accesses, q.names, strict=True)}
        indices = Indices(code, axes, stage.shift, statement.shape)
        for queue in queues:
            code.define(queue.names[-1], queue.newest, indices.element(queue.newest))
        match statement:
            case ir.Reduce(op=op, value=value):
                term = self._value(value, indices, held)
                code.add(f"grid::{_KINDS[op]}::take({self._totals[statement.result]}, {term});")
            case ir.AtomicMax(target, turn):
                code.add(f"grid::claim({indices.element(target)}, {self._value(turn, indices)});")
            case ir.AssignIf(target, value, condition=wins):
                with code.under(f"if ({self._value(wins, indices, held)})"):
                    code.add(f"{indices.element(target)} = {self._value(value, indices, held)};")
            case ir.Assign(target, value) if register := self._registers.get(target.buffer):
                code.add(f"{register} = {self._value(value, indices, held)};")
                if target.buffer in program.outputs:
                    when = f"if ({code.name(FINAL_ITERATION)}) " if program.has_final_iteration else ""
                    code.add(f"{when}{indices.element(target)} = {register};")
            case ir.Assign(target, value):
                destinations = " = ".join(filter(None, (indices.element(target), kept)))
                code.add(f"{destinations} = {self._value(value, indices, held)};")
            case _:
                assert_never(statement)
        for queue in queues:
            code.add(" ".join(f"{old} = {new};" for old, new in itertools.pairwise(queue.names)))

    def _result_number(self, results: str) -> str:
        """Which of them a block has, where each has one."""
        return f"Index({self.block})"

    def _along_an_axis(self, reduction: ir.Reduce) -> None:
        assert isinstance(reduction.result, ir.Access)
        code, kept, shape = self.code, reduction.kept, reduction.shape
        axes, kind = self._axes(len(shape)), f"grid::{_KINDS[reduction.op]}"
        extents, indices = self._extents(0, shape, axes), Indices(code, axes, (0,) * len(shape), shape)
        self._boxes.append((math.prod(shape[:kept]),))
        self._has_a_block_for_each = shares = math.prod(shape[kept:]) >= _WORTH_A_BLOCK
        first, step = (self.thread, "grid::THREADS") if shares else ("0", "1")
        code.quote(reduction.spans)
        results = " * ".join(extents[:kept])
        each = self._along_a_line(0, self.block, "number", results)
        with contextlib.nullcontext() if shares else each:
            self._unflatten(self._result_number(results) if shares else "number", axes[:kept], extents[:kept])
            total, count = self._start_total(reduction), " * ".join(extents[kept:])
            with code.under(f"for (Index nth = {first}; nth < {count}; nth += {step})"):
                self._unflatten("nth", axes[kept:], extents[kept:])
                code.add(f"{kind}::take({total}, {self._value(reduction.value, indices)});")
            when = f"if (grid::over_block<{kind}>({total})) " if shares else ""
            code.add(f"{when}{indices.element(reduction.result)} = grid::result({total});")
