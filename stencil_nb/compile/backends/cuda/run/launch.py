"""One run of a program on a GPU or its emulator."""

import contextlib
import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stencil_nb.compile import boxes
from stencil_nb.compile.backends import Request
from stencil_nb.compile.backends.batch_size import BatchSize
from stencil_nb.compile.backends.control_flow import ResumableLaunch
from stencil_nb.compile.backends.cuda.codegen.control import FAILED, FINISHED, START, PhaseLoop
from stencil_nb.compile.backends.cuda.codegen.layout import PHASE, Field
from stencil_nb.compile.backends.cuda.codegen.module import Module
from stencil_nb.compile.backends.cuda.devices.protocol import Hardware, Memory
from stencil_nb.compile.backends.cuda.run.calls import make_call
from stencil_nb.compile.backends.cuda.run.graphs import Replay
from stencil_nb.compile.backends.cuda.run.passes import Passes
from stencil_nb.compile.backends.cuda.run.resident import TURN_WORK, Pace, Residence
from stencil_nb.compile.backends.cuda.run.tile_choice import TileChoice
from stencil_nb.compile.backends.cuda.run.transfers import Transfers
from stencil_nb.compile.backends.mirrors import Mirrors, Placement, device_shape
from stencil_nb.compile.capture.state.aliasing import Descriptor
from stencil_nb.compile.errors import OutOfDeviceMemory
from stencil_nb.compile.float_errors import NO_ERROR, Census, FinitenessWatch, FloatError, census_of
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import block_work

_LAUNCH_WORK = 100_000
"""What a launch costs, in additions."""
_FIRST_BATCH = 16
_LOOKS_AFTER_A_PASS = 4
"""If no other pass has come by then, the host goes back to queueing whole iterations."""


@dataclass
class Shared:
    """What the runs of one program have in common."""

    module: Module
    hardware: Hardware
    functions: dict[str, Any]
    sizes: dict[Field, int]
    """The bytes of our own memory that each field needs."""
    tiles: list[TileChoice]
    pace: Pace | None
    """Of a resident kernel."""
    idle: list[Replay] = field(default_factory=list)
    """Graphs are slow to make, and are bound to one `State`, so a run takes over that of an earlier one."""
    batch_sizes: dict[ir.Var | None, BatchSize] = field(default_factory=dict)

    def batch_size(self, loop: ir.Loop | None) -> BatchSize:
        key = loop.counter if loop else None
        if key not in self.batch_sizes:
            overhead = TURN_WORK * self.module.resident_plan.turns if self.pace else _LAUNCH_WORK
            self.batch_sizes[key] = BatchSize(block_work(loop.body if loop else ()) + overhead)
        return self.batch_sizes[key]

    def replay(self) -> Replay:
        if self.idle:
            return self.idle.pop()
        arguments = self.module, self.hardware, self.functions
        return Residence(*arguments, self.pace) if self.pace else Replay(*arguments)


class Launch(ResumableLaunch):
    def __init__(
        self, shared: Shared, scalars: dict[ir.Var, Any], arrays: dict[ir.Buffer, Placement], mirrors: Mirrors
    ) -> None:
        self._shared, self._mirrors = shared, mirrors
        self._module, self._hardware = shared.module, shared.hardware
        layout = self._module.layout
        super().__init__(
            self._module.program, {**dict.fromkeys(layout.fields, 0), **layout.constants, **scalars}
        )
        self._arrays: dict[int, Any] = {}
        """By its address on the device, the array that the user has or will have for each memory."""
        self._own: dict[int, Memory] = {}
        self._changing: list[Memory] = []
        """The inputs that may be written."""
        self._transfers = Transfers(mirrors, self._hardware, self._module.usages)
        self._finiteness = FinitenessWatch()
        self._garbage: dict[int, Census] | None = None
        self._copies: dict[ir.Buffer, Memory] = {}
        on_device = self._program.on_device
        self._hardware.receive([m for placement in arrays.values() for m in placement.members if on_device])
        # The copies of other arrays may be in the way of a first try.
        if not (self._try_to_gather(arrays) or self._try_to_gather(arrays)):
            copies = [] if on_device else [buffer for buffer in arrays if buffer in self._program.inputs]
            needed = sum(shared.sizes.values()) + sum(buffer.nbytes for buffer in copies)
            raise OutOfDeviceMemory(self._hardware.name, needed, self._hardware.free_bytes())
        weakref.finalize(self, shared.idle.append, self._replay)
        self._passes = Passes(shared.tiles, self._hardware, self._loop)
        self._homes = {buffer: self._values[buffer] for buffer in self._module.back_buffers}

    def _gather(self, arrays: dict[ir.Buffer, Placement]) -> None:
        shared = self._shared
        for buffer, placement in arrays.items():
            (self._use_in_place if self._program.on_device else self._use_a_copy)(buffer, placement)
        for name, size in shared.sizes.items():
            # A rank never writes some of its halos, and garbage there would pass for an error.
            memory = (self._hardware.blank if self._program.owned else self._hardware.allocate)(size)
            self._values[name], self._own[memory.address] = memory.address, memory
        self._replay = shared.replay()

    def _try_to_gather(self, arrays: dict[ir.Buffer, Placement]) -> bool:
        """If memory runs out, all of it is given back."""
        with contextlib.suppress(MemoryError):
            self._gather(arrays)
            return True
        self._own, self._arrays, self._changing, self._copies = {}, {}, [], {}
        self._transfers = Transfers(self._mirrors, self._hardware, self._module.usages)
        self._mirrors.release()
        return False

    def _use_in_place(self, buffer: ir.Buffer, placement: Placement) -> None:
        descriptors = [Descriptor.of(member) for member in placement.members]
        self._values[buffer] = address = descriptors[0].address + placement.distance
        self._arrays[address] = placement.members[0]
        if buffer in self._module.changed:
            low, high = min(d.bounds[0] for d in descriptors), max(d.bounds[1] for d in descriptors)
            self._changing.append(Memory(low, high - low, placement.members))

    def _use_a_copy(self, buffer: ir.Buffer, placement: Placement) -> None:
        if buffer in self._program.inputs:
            mirror = self._transfers.of_input(buffer, placement)
            self._copies[buffer] = mirror.data
            self._values[buffer] = mirror.data.address
            self._arrays[mirror.data.address] = placement.members[0]
            if buffer in self._module.changed and any(member.flags.writeable for member in placement.members):
                self._changing.append(mirror.data)

    def advance(self, counters: range, final: bool, request: Callable[[], Request]) -> int:
        values, loop = self._values, self._loop
        usual = self._shared.batch_size(loop).iterations() if loop else 1
        most = self._passes.begin_batch(values, len(counters) if loop else 1, usual)
        if loop:
            self._resume(loop, counters, most, final)
        before = self.device_seconds
        control = self._module.control
        (self._run_between_calls if control.calls or control.messages else self._run)(request)
        self._finish_the_passes()
        self.failed, self.abandoned = values[PHASE] == FAILED, values[PHASE] != FINISHED
        if not self.abandoned:
            self._passes.end_batch(values)
        self._bring_home()
        if loop is None:
            self.stored = not self.abandoned
            iterations = int(self.stored)
        else:
            iterations = self._suspend(loop, counters, self._program.has_final_iteration)
            self._shared.batch_size(loop).record(iterations, self.device_seconds - before)
        is_cut_short = self.abandoned and not self.failed  # After a failed check, the host goes back.
        self._transfers.note(counters[:iterations], counters[iterations:][:is_cut_short])
        return iterations

    def _run(self, request: Callable[[], Request]) -> None:
        """Queue launches, look at how far they got, and so on until the program has returned."""
        values, replay, loop = self._values, self._replay, self._program.loop
        values[PHASE] = START
        self._write_state()
        queued: Counter[PhaseLoop | None] = Counter()
        while (phase := values[PHASE]) not in (FINISHED, FAILED):
            phase_loop, asked = replay.home(phase), request() if queued else Request.CONTINUE
            if phase_loop is replay.outermost:
                queued = Counter({phase_loop: queued[phase_loop]})
            elif asked is Request.ABANDON:
                break
            if loop and asked and values[loop.stop] != values[loop.counter] + loop.step:
                values[loop.stop] = values[loop.counter] + loop.step
                self._write_state()
            if self._passes.kernels and self._is_near_a_pass(phase):
                queued[phase_loop] += 1
                if not self._wait_for(functools.partial(self._queue_one_stretch, phase)):
                    return
                continue
            count = self._batch(phase_loop, queued[phase_loop])
            if self._passes.kernels:  # A pass may come at any step, and the rest would then do nothing.
                count = min(count, 1 << min(self._passes.looks_since_a_pass - _LOOKS_AFTER_A_PASS, 8))
                self._passes.looks_since_a_pass += 1
            queued[phase_loop] += count
            before = self.device_seconds
            if not self._wait_for(functools.partial(replay.queue, phase, count)):
                return
            if phase_loop and phase_loop is not replay.outermost:
                self._shared.batch_size(phase_loop.loop).record(count, self.device_seconds - before)

    def _is_near_a_pass(self, phase: int) -> bool:
        return phase in self._passes.kernels or self._passes.looks_since_a_pass < _LOOKS_AFTER_A_PASS

    def _queue_one_stretch(self, phase: int, laps: int = 1) -> None:
        """A loop's passes, or else the kernels up to the next call or pass in the text."""
        if phase in self._passes.kernels:
            self._passes.looks_since_a_pass = 0
            self._passes.queue(phase, self._values, self._replay)
        else:
            self._passes.looks_since_a_pass += 1
            self._replay.queue_until_a_call(phase, laps)

    def _run_between_calls(self, request: Callable[[], Request]) -> None:
        """The host has to know where a call's buffers are, so nothing is queued past one."""
        values, loop = self._values, self._program.loop
        values[PHASE] = START
        self._write_state()
        while (phase := values[PHASE]) not in (FINISHED, FAILED):
            asked = request() if phase != START else Request.CONTINUE
            if asked is Request.ABANDON:
                break
            if loop and asked and values[loop.stop] != values[loop.counter] + loop.step:
                values[loop.stop] = values[loop.counter] + loop.step
                self._write_state()
            if not self._wait_for(functools.partial(self._go_on, phase)):
                return

    def _go_on(self, phase: int) -> None:
        """Do the host's part of a phase, if it has one, and queue what follows."""
        values = self._values
        if (call := self._module.control.calls.get(phase)) and not make_call(call, values, self._hardware):
            values[call.succeeded] = False
            self._write_state()
        self._queue_one_stretch(phase)

    def _finish_the_passes(self) -> None:
        """A run that is given up between passes has fields in their spares, and others that are stale."""
        values, passes, calls = self._values, self._passes, self._module.control.calls
        while (phase := values[PHASE]) in passes.kernels or (
            passes.looks_since_a_pass == 0 and phase > START and phase not in calls
        ):
            passes.stop(values)
            self._write_state()
            self._wait_for(functools.partial(self._queue_one_stretch, phase))

    def _wait_for(self, launches: Callable[[], None]) -> bool:
        """Run them, and read the state that they leave. False if they were interrupted."""
        before, seconds = dict(self._values), 0.0
        try:
            seconds = self._hardware.timed(launches)
        except (RuntimeError, MemoryError):
            raise
        except BaseException as error:  # From a signal handler, perhaps between two kernels of one phase.
            self.interruption = error
        self.device_seconds += seconds
        self._read_state()
        self._replay.note(before, self._values, seconds)
        return self.interruption is None

    def _write_state(self) -> None:
        layout = self._module.layout
        state = np.array(tuple(map(self._values.__getitem__, layout.fields)), layout.record)
        self._hardware.copy(self._replay.state.address, state.ctypes.data, state.nbytes)

    def _read_state(self) -> None:
        layout = self._module.layout
        state = np.empty((), layout.record)
        self._hardware.copy(state.ctypes.data, self._replay.state.address, state.nbytes)
        self._values.update(zip(layout.fields, state.item(), strict=True))

    def _batch(self, phase_loop: PhaseLoop | None, so_far: int) -> int:
        """How many iterations to queue. Those after a loop's end do nothing, but are not free."""
        loop = phase_loop.loop if phase_loop else None
        if loop is None:
            return 1
        growing = max(_FIRST_BATCH, so_far // 2)
        if loop is self._program.loop:
            left = max((self._values[loop.stop] - self._values[loop.counter]) // loop.step, 1)
            return min(left, growing) if loop.proceed else left
        wanted = growing if loop.proceed or so_far else loop.expected_iterations
        return max(min(wanted, self._shared.batch_size(loop).iterations()), 1)

    def _bring_home(self) -> None:
        """An array that has ended in its back buffer goes back to the memory by which it is known."""
        for buffer, back in self._module.back_buffers.items():
            home, values = self._homes[buffer], self._values
            if values[buffer] != home:
                self._hardware.copy(home, values[buffer], buffer.nbytes)
                values[buffer], values[back] = home, values[buffer]

    def checkpoint(self) -> Callable[[], None]:
        hardware, lasting = self._hardware, [*self._program.outputs, *itertools.chain(*self._moves)]
        held = {self._values.get(symbol) for symbol in lasting if isinstance(symbol, ir.Buffer)}
        # Before the first iteration, no memory of ours holds anything.
        memories = self._changing + [m for address, m in self._own.items() if address in held and self.stored]
        try:
            saved = [(memory, hardware.allocate(memory.size)) for memory in memories]
        except MemoryError:
            if self._passes.release():
                return self.checkpoint()
            needed = sum(memory.size for memory in memories)
            raise OutOfDeviceMemory(hardware.name, needed, hardware.free_bytes()) from None
        for memory, copy in saved:
            hardware.copy(copy.address, memory.address, memory.size)

        restore_transfers = self._transfers.checkpoint()

        def restore_memory() -> None:
            restore_transfers()
            for memory, copy in saved:
                hardware.copy(memory.address, copy.address, memory.size)

        return self._checkpoint_with(restore_memory)

    def float_errors(self) -> FloatError:
        values, program = self._values, self._program
        if program.on_device:  # CuPy does not warn.
            return NO_ERROR
        if self._garbage is None:  # The first call comes before any kernel has run.
            self._garbage = self._count_garbage()
        scalars = (s for s in (*program.inputs, *program.outputs) if isinstance(s, ir.Var))
        counts: dict[Hashable, Census] = {scalar: census_of(values.get(scalar, 0)) for scalar in scalars}
        held = {memory.address: (buffer, memory) for buffer, memory in self._copies.items()}
        if values[PHASE] == FINISHED:  # Our own memory holds garbage until an iteration has stored to it.
            for buffer in (*(source for _, source in self._moves), *(program.outputs if self.stored else ())):
                if isinstance(buffer, ir.Buffer) and values.get(buffer) in self._own:
                    held[values[buffer]] = buffer, self._own[values[buffer]]
        for buffer, memory in held.values():
            if buffer.dtype.kind in "fc" and buffer.size:
                now, garbage = self._census(buffer, memory), self._garbage.get(memory.address, Census())
                counts[memory.address] = Census(*(max(a - b, 0) for a, b in zip(now, garbage, strict=True)))
        return self._finiteness.errors(counts)

    def _census(self, buffer: ir.Buffer, memory: Memory) -> Census:
        """On a rank, without the halos, whose outer planes may have been computed from stale ones."""
        inspect = self._hardware.inspect
        if (box := next((each.box for each in self._program.owned if each.buffer is buffer), None)) is None:
            return inspect(memory, (buffer.size,), buffer.dtype, census_of)
        block = boxes.key(tuple(box[axis] for axis in ir.memory_order(buffer)))
        return inspect(memory, device_shape(buffer), buffer.dtype, lambda data: census_of(data[block]))

    def _count_garbage(self) -> dict[int, Census]:
        """What was in the memory of results that may be written only in part, as one of `np.empty` is."""
        program, values, storage = self._program, self._values, self._module.control.storage
        lasting = {*program.outputs, *walk.moved_symbols(program.body)}
        unfilled = _allocated_without_fill(self._module.before_passes.body)  # A pass may split a fill.
        partial = {b for b in unfilled & lasting if b.dtype.kind in "fc" and b.size}
        return {
            values[name]: self._census(buffer, self._own[values[name]])
            for name, buffer in storage.items()
            if buffer in partial and name in self._shared.sizes
        }

    def scalar(self, variable: ir.Var) -> Any:
        return self._values.get(variable, 0)

    def array(self, buffer: ir.Buffer) -> Any:
        address = self._values[buffer]
        if address not in self._arrays and self._program.on_device:
            strides = tuple(stride * buffer.dtype.itemsize for stride in buffer.strides)
            memory = self._own[address]
            self._arrays[address] = self._hardware.array(memory, buffer.shape, buffer.dtype, strides)
        elif address not in self._arrays:
            memory = self._own[address]
            self._arrays[address], mirror = self._mirrors.for_result(self._hardware, buffer)
            mirror.data, mirror.dirty = memory, True
            self._transfers.add_result(mirror)
        return self._arrays[address]


def _allocated_without_fill(block: ir.Block) -> set[ir.Buffer]:
    made = {statement.buffer for statement in block if isinstance(statement, ir.Allocate)}
    filled = {s.target.buffer for s in block if isinstance(s, ir.Assign) and s.covers_target}
    filled |= {statement.result for statement in block if isinstance(statement, ir.Call)}
    inner = (_allocated_without_fill(each) for statement in block for each in walk.blocks(statement))
    return (made - filled).union(*inner)
