"""Guess the order of a program's launches, and queue them as CUDA graphs. Phases make any guess safe."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from stencil_nb.compile.backends.cuda.codegen.control import START, Phase, PhaseLoop
from stencil_nb.compile.backends.cuda.codegen.expressions import Code
from stencil_nb.compile.backends.cuda.codegen.kernel import KernelSource
from stencil_nb.compile.backends.cuda.codegen.module import Module
from stencil_nb.compile.backends.cuda.codegen.tiles.kernel import TileKernel
from stencil_nb.compile.backends.cuda.devices.protocol import THREADS, Call, Hardware

_PHASES_PER_GRAPH = 16
_MOST_PHASES = 512
"""A fixed inner loop is written out in its outer loop's graph only up to this."""
_ARGUMENT_TYPES = {"int": np.int32, "unsigned": np.uint32, "long long": np.int64}


def _written_out(phase_loop: PhaseLoop) -> tuple[list[Phase], bool]:
    """The phases that one iteration is expected to take, and whether every loop in it has a known length."""
    phases: list[Phase] = []
    is_whole = True
    for item in phase_loop.items:
        if isinstance(item, Phase):
            phases += [item] * item.is_launched
        else:
            phases += _written_out(item)[0] * (_count(item) or 1)
            is_whole &= _count(item) is not None
    return phases, is_whole


@functools.lru_cache(maxsize=1024)
def _count(inner: PhaseLoop) -> int | None:
    """How often to write an inner loop out, or None if it needs a graph of its own."""
    assert inner.loop is not None
    (phases, is_whole), count = _written_out(inner), inner.loop.expected_iterations
    is_fixed = is_whole and inner.loop.proceed is None and len(phases) * count <= _MOST_PHASES
    return max(count, 1) if is_fixed or not phases else None


def _all_phases(phase_loop: PhaseLoop) -> Iterator[Phase]:
    for item in phase_loop.items:
        yield from (item,) if isinstance(item, Phase) else _all_phases(item)


class Replay:
    """One `State` on the device, and the launches that work on it."""

    def __init__(self, module: Module, hardware: Hardware, functions: dict[str, Any]) -> None:
        self._module, self._hardware, self._functions = module, hardware, functions
        self.state = hardware.allocate(module.layout.record.itemsize)
        self._graphs: dict[PhaseLoop | int, Callable[[], None]] = {}
        self._calls: dict[int, list[Call]] = {}
        whole = module.control.whole
        outermost = whole.items[0] if module.program.loop else whole
        assert isinstance(outermost, PhaseLoop)
        self.outermost: PhaseLoop = outermost
        self._with_kernels = {phase.number: phase for phase in _all_phases(whole)}
        self._homes = dict(self._homes_in(self.outermost, self.outermost))

    def _homes_in(self, phase_loop: PhaseLoop, home: PhaseLoop) -> Iterator[tuple[int, PhaseLoop]]:
        """For each phase, the loop whose graph goes on from it."""
        for item in phase_loop.items:
            if isinstance(item, Phase):
                yield from [(item.number, home)] * item.is_launched
            else:
                yield from self._homes_in(item, home if _count(item) else item)

    def home(self, phase: int) -> PhaseLoop | None:
        return self.outermost if phase == START else self._homes.get(phase)

    def _arguments(self, code: Code, values: dict[Hashable, int]) -> list[Any]:
        types = _ARGUMENT_TYPES | {"Index": self._module.layout.index_type.type}
        return [types[kind](values[key]) for key, (kind, _) in code.parameters.items()]

    def _kernel(self, source: KernelSource) -> Call:
        blocks, values = source.geometry(self._hardware.properties)
        arguments = np.uint64(self.state.address), *self._arguments(source.code, values)
        return Call(self._functions[source.name], blocks, THREADS, arguments)

    def _control(self, finished: int) -> Call:
        """Go on from a phase, if it has the turn."""
        threads = THREADS if self._module.control.small_kernels else 1
        return Call(
            self._functions["control"], 1, threads, (np.uint64(self.state.address), np.int32(finished))
        )

    def _of(self, phase: Phase) -> list[Call]:
        """A phase's kernels, of which the last goes on to the next phase, or else the control kernel."""
        if phase.number not in self._calls:
            launched = [self._kernel(source) for source in phase.kernels if source.is_launched]
            self._calls[phase.number] = launched or [self._control(phase.number)]
        return self._calls[phase.number]

    def note(self, before: Mapping[Any, Any], after: Mapping[Any, Any], seconds: float) -> None:
        """Hear how long the launches took that led from one state to another."""

    def queue_until_a_call(self, phase: int, laps: int = 1) -> None:
        """Go on from a phase, as far in the text as the next call, for which the host has to look.

        Each further lap is a guess that a loop comes round to the same kernels.
        """
        phases = self._with_kernels
        following = itertools.takewhile(phases.__contains__, itertools.count(phase + 1))
        first = phases.get(phase, Phase(phase, ()))
        lap = [
            call for number in following if phases[number].is_launched for call in self._of(phases[number])
        ]
        if laps == 1:
            return self._hardware.launch([*self._of(first), *lap])
        if phase not in self._graphs:
            self._graphs[phase] = self._hardware.record([*self._of(first), *lap * laps])
        self._graphs[phase]()

    def queue_past_a_wait(self, phase: int, laps: int) -> None:
        """The same before the host has seen that phase, which may therefore not have the turn."""
        self.queue_until_a_call(phase, laps)

    def queue_passes(self, phase: int, kernel: TileKernel, function: Any, count: int) -> None:
        """Each lasts long enough to need no graph."""
        arguments = np.uint64(self.state.address), *self._arguments(kernel.code, kernel.code.sizes)
        solution = kernel.solution
        call = Call(function, kernel.blocks, solution.plan.threads, arguments, solution.shared_bytes)
        self._hardware.launch([call, self._control(phase)] * count)

    def queue(self, phase: int, iterations: int) -> None:
        """Go on from a phase for this many iterations of its loop, or for one if the host has to look."""
        if phase not in self._homes:
            self._hardware.launch(self._of(Phase(phase, ())))
        phase_loop = self.home(phase)
        phases, is_whole = _written_out(phase_loop) if phase_loop else ([], False)
        if phase_loop is None or not phases:
            return
        calls = [call for each in phases for call in self._of(each)]
        per_graph = max(_PHASES_PER_GRAPH // len(phases), 1)
        graphs, rest = divmod(iterations if is_whole else 1, per_graph) if phase_loop.loop else (0, 1)
        if graphs and phase_loop not in self._graphs:
            self._graphs[phase_loop] = self._hardware.record(calls * per_graph)
        for _ in range(graphs):
            self._graphs[phase_loop]()
        self._hardware.launch(calls * rest)
