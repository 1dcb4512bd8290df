"""One run's part in its loops' tiles: give a batch its kernels and their memory, and queue the passes."""

import time
from collections.abc import Sequence
from typing import Any

from stencil_nb.compile.backends.cuda.codegen.tiles.gathering import TiledPhase
from stencil_nb.compile.backends.cuda.codegen.tiles.kernel import TileKernel
from stencil_nb.compile.backends.cuda.devices.protocol import Hardware, Memory
from stencil_nb.compile.backends.cuda.run.graphs import Replay
from stencil_nb.compile.backends.cuda.run.tile_choice import TileChoice
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk

_PASSES_IN_A_TRIAL, _SHORTEST_TRIAL, _TRIAL_WITH_BRANCHES = 6, 17, 100
_LEAST_TRIAL = 8
"""Fewer iterations tell nothing, since the last of a batch runs without tiles."""
_SECONDS_BETWEEN_LOOKS = 0.05


class Passes:
    def __init__(self, choices: Sequence[TileChoice], hardware: Hardware, outermost: ir.Loop | None) -> None:
        self._choices = {choice.phase.number: choice for choice in choices}
        self._hardware, self._outermost = hardware, outermost
        self._memories: dict[ir.Buffer, Memory] = {}
        self.kernels: dict[int, TileKernel] = {}
        """For the present batch, by the numbers of their phases."""
        self._on_trial: TileChoice | None = None
        self._around_a_trial = 1
        """The outermost loop's iterations for a trial of an inner one."""
        for choice in choices:
            choice.is_short_of_memory = False
        self._last_looks: dict[int, tuple[int, float]] = {}
        """For each phase: its loop's iterations when the host last queued it, and the time."""
        self.looks_since_a_pass = 1
        """At none, an iteration without tiles has yet to set what the pass has not stored."""
        self._began = 0.0

    def begin_batch(self, values: dict[Any, Any], iterations: int, usual: int) -> int:
        """Set each loop's depth. Returns the most iterations that the batch should have, in place of `usual`.

        Between passes the host can be asked to stop, so a batch of them need not be short.
        """
        self.kernels, self._last_looks, self.looks_since_a_pass = {}, {}, 1
        for choice in self._choices.values():
            choice.expect(iterations)
        waiting = (c for c in self._choices.values() if c.is_on_trial and not c.is_short_of_memory)
        self._on_trial = next(waiting, None)  # One at a time, since the clock times the whole batch.
        for number, choice in self._choices.items():
            values[choice.phase.depth] = values[choice.phase.iterations] = 0
            kernel = choice.candidate if choice is self._on_trial else choice.best
            if kernel and self._provide_memory(choice, values):
                choice.function(kernel)  # Loading it is no part of a trial.
                self.kernels[number], values[choice.phase.depth] = kernel, kernel.solution.plan.depth
            elif not choice.is_on_trial:
                for buffer in choice.phase.own_memories:
                    self._memories.pop(buffer, None)
        self._began = time.perf_counter()
        if self._on_trial:
            return self._trial_length(self._on_trial.phase, values, usual)
        is_waiting = any(choice.is_compiling for choice in self._choices.values())
        return iterations if self.kernels and not is_waiting else usual

    def _trial_length(self, phase: TiledPhase, values: dict[Any, Any], usual: int) -> int:
        step = phase.loop.step
        if not (self._outermost and step.loop.counter is self._outermost.counter):
            return min(self._around_a_trial, usual)
        if walk.has_checks(step.scalars):  # All rivals should meet a seldom branch alike.
            return _TRIAL_WITH_BRANCHES
        return max(_PASSES_IN_A_TRIAL * values[phase.depth] + 1, _SHORTEST_TRIAL)

    def _provide_memory(self, choice: TileChoice, values: dict[Any, Any]) -> bool:
        wanted = [buffer for buffer in choice.phase.own_memories if buffer not in self._memories]
        try:
            self._memories |= {buffer: self._hardware.allocate(buffer.nbytes) for buffer in wanted}
        except MemoryError:
            choice.is_short_of_memory = True
            return False
        values.update({buffer: self._memories[buffer].address for buffer in choice.phase.own_memories})
        return True

    def release(self) -> bool:
        """Give the spare memories up for something that needs them more. False if there are none."""
        had_some, self._memories = bool(self._memories), {}
        return had_some

    def end_batch(self, values: dict[Any, Any]) -> None:
        """A trial goes by the host's clock, since its looks between passes are part of their cost."""
        seconds = time.perf_counter() - self._began
        for number, choice in self._choices.items():
            is_trial = choice is self._on_trial and not choice.is_short_of_memory
            iterations = values[choice.phase.iterations]
            if is_trial and iterations < _LEAST_TRIAL:
                self._around_a_trial, is_trial = min(2 * self._around_a_trial, 1 << 30), False
            choice.record(self.kernels.get(number), iterations, seconds, is_trial)

    def queue(self, number: int, values: dict[Any, Any], replay: Replay) -> None:
        """Twice the passes that got through since the last look, as time allows. Any too many do nothing."""
        kernel, choice, now = self.kernels[number], self._choices[number], time.perf_counter()
        loop, done = choice.phase.loop.step.loop, values[choice.phase.iterations]
        before, then = self._last_looks.get(number, (0, now))
        steps = (done - before) * min(2, _SECONDS_BETWEEN_LOOKS / max(now - then, 1e-9))
        if isinstance(loop.stop, ir.Var):
            steps = min(steps, (values[loop.stop] - values[loop.counter]) // loop.step)
        self._last_looks[number] = done, now
        replay.queue_passes(
            number, kernel, choice.function(kernel), int(steps) // kernel.solution.plan.depth + 2
        )

    def stop(self, values: dict[Any, Any]) -> None:
        """No further step joins a pass."""
        values.update({choice.phase.depth: 0 for choice in self._choices.values()})
