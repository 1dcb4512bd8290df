"""A program compiled for one grid: its machine code, and the tables of the tilings that it runs under."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from stencil_nb.compile.backends import KernelSummary
from stencil_nb.compile.backends.mirrors import Mirrors, Placement
from stencil_nb.compile.backends.numba import jit
from stencil_nb.compile.backends.numba.driver import Driver, Storage, code_of
from stencil_nb.compile.backends.numba.launch import Launch
from stencil_nb.compile.backends.numba.tables import Crew, Function, Tables, record_cells
from stencil_nb.compile.backends.numba.tuning import Tuner
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.cost import work
from stencil_nb.compile.schedule.describing import describe
from stencil_nb.compile.schedule.model import rank_tilings
from stencil_nb.compile.schedule.pairs import Leap
from stencil_nb.compile.schedule.waves import Wave
from stencil_nb.compile.schedule.wishes import Wishes
from stencil_nb.compile.schedule.zones import Tiling

WORK_PER_MEETING = 60_000
"""The least work, in additions, that pays for a thread between two barriers."""
WORK_PER_WAKING = 1_000_000
"""The same where the threads have to be woken for a single pass."""
_WORK_PER_CALL = 100_000_000
"""What the caller's own thread does before it looks for signals."""
_FEWEST_TRIPS_IN_CALLER = 16
_WORK_PER_TRIAL = 100_000_000
"""A shorter time says too little about a tiling."""

# Numba's own convention: where to put the result and an exception, then the arguments.
_DRIVER = ctypes.CFUNCTYPE(
    ctypes.c_int32, *[ctypes.c_void_p] * 4, ctypes.c_int64, ctypes.c_char_p, *[ctypes.c_void_p] * 2
)


def _cells(keys: Iterable[Hashable]) -> np.dtype:
    """A record with the layout that generated code reads and writes."""
    formats = [np.dtype(code_of(key)) for key in keys]
    *offsets, size = itertools.accumulate((max(kind.itemsize, 8) for kind in formats), initial=0)
    return np.dtype(
        {"names": [str(k) for k in offsets], "formats": formats, "offsets": offsets, "itemsize": size}
    )


class Executable:
    device = None

    def __init__(self, program: ir.Program, threads: int, fast_math: bool, wishes: Wishes) -> None:
        self.driver = driver = Driver(program, wishes)
        self.program = program = driver.program
        self.state, self.results = _cells(driver.state), _cells(driver.results)
        waves = driver.schedule.waves
        works = {wave: sum(work(stage.statement) for stage in wave.usual) for wave in waves}
        self._step = step = int(sum(amount * wave.repeats for wave, amount in works.items()))
        least = math.ceil(WORK_PER_MEETING * (driver.meetings or 1))
        threads = max(1, min(threads, step // (least if program.loop else max(least, WORK_PER_WAKING))))
        candidates = {
            wave: rank_tilings(
                wave, max(1, min(threads, amount * (4 if wave.obstacle else 12) // WORK_PER_MEETING)), wishes
            )
            for wave, amount in works.items()
        }
        self.threads = max((tiling.threads for each in candidates.values() for tiling in each), default=1)
        is_long = program.loop and (
            step * _FEWEST_TRIPS_IN_CALLER > _WORK_PER_CALL
            or any(isinstance(s, ir.Loop) for s in walk.statements(program.loop.body))
        )
        self._trips_in_caller = 0 if self.threads > 1 or is_long else max(1, _WORK_PER_CALL // (step + 200))

        sources = [*(kernel.source for kernel in driver.kernels), driver.source]
        compiled = [jit.compile_function(source, fast_math) for source in sources] + jit.compile_sweeping()
        self.compile_seconds = sum(seconds for _, seconds in compiled)
        self._machine_code = [code for code, _ in compiled]
        *addresses, drive, submit, sweep, copy = (code.address for code in self._machine_code)
        self.drive, self.routines = _DRIVER(drive), (submit, sweep, copy)
        self._functions = [
            Function(source, address, np.array(source.sizes, np.int64))
            for source, address in zip(driver.kernels, addresses, strict=True)
        ]
        self.crew = Crew(self.threads, max(map(record_cells, driver.kernels), default=0), program.outputs)
        self._tables: dict[tuple[Wave, Tiling], Tables] = {}
        self._tilings = {wave: each[0] for wave, each in candidates.items()}
        self._tuned = max(waves, key=lambda wave: works[wave] * wave.repeats, default=None)
        self.tuner = None
        """For the wave that does the most work. A step's time would say little about the others."""
        if self._tuned and program.loop and wishes.tune:
            sizes = [source.sizes for source in driver.kernels]
            self.tuner = Tuner(
                candidates[self._tuned], (jit.fingerprint(sources), sizes, candidates[self._tuned], fast_math)
            )
        trials = [None, *(self.tuner.untried if self.tuner else ())]
        self.scratch_bytes = max(
            (each.scratch_bytes for trial in trials for each in self.tables(trial)), default=0
        )

        self.fixed: dict[Hashable, Any] = dict.fromkeys(driver.state, 0) | driver.constants
        made = {s.buffer for s in walk.statements(program.body) if isinstance(s, ir.Allocate)}
        made.update(*(kernel.partials.values() for kernel in driver.kernels))
        made -= {key.buffer for key in driver.state if isinstance(key, Storage)}
        made -= {buffer for wave in waves for buffer in wave.folded if buffer not in program.outputs}
        self.storage = {
            key: _layout(key.buffer if isinstance(key, Storage) else key)
            for key in driver.state
            if isinstance(key, Storage) or (isinstance(key, ir.Buffer) and key in made)
        }

    @property
    def runs_in_caller(self) -> bool:
        return self._trips_in_caller > 0

    def portion(self, trips: int, is_first: bool) -> tuple[int, Tiling | None]:
        """How many of these trips to give to one call of the driver, and the tiling to time on them."""
        if self.tuner and (trial := self.tuner.on_trial):
            wanted = self._in_whole_sweeps(max(1, _WORK_PER_TRIAL // (self._step + 200)), trial)
            # A loop that is too short for a whole trial would otherwise never be tuned. The final trip does more.
            if trips > wanted or (is_first and trips > wanted // 4 + 1):
                return min(wanted, trips - 1), trial
        return self._in_whole_sweeps(self._trips_in_caller, None) if self._trips_in_caller else trips, None

    def _in_whole_sweeps(self, trips: int, trial: Tiling | None) -> int:
        wave = self._tuned
        if not wave or wave.trips is not None:
            return trips
        # Pairs of trips are followed by a single one.
        return trips + -trips % (self._tiling(wave, trial).depth * wave.span) + wave.span - 1

    def _tiling(self, wave: Wave, trial: Tiling | None) -> Tiling:
        return (trial or self.tuner.best) if self.tuner and wave is self._tuned else self._tilings[wave]

    def tables(self, trial: Tiling | None) -> list[Tables]:
        keys = [(wave, self._tiling(wave, trial)) for wave in self._tilings]
        for wave, tiling in keys:
            if (wave, tiling) not in self._tables:
                functions = [
                    f for kernel in wave.kernels for f in self._functions if f.source.kernel is kernel
                ]
                self._tables.setdefault((wave, tiling), Tables(wave, tiling, functions, self.crew))
        return [self._tables[key] for key in keys]

    @property
    def revision(self) -> Hashable:
        return self.tuner and (self.tuner.best, self.tuner.basis)

    @property
    def kernels(self) -> list[KernelSummary]:
        found, waves = [], {kernel: wave for wave in self._tilings for kernel in wave.kernels}
        leaps = {wave.loop.counter: wave for wave in self._tilings if isinstance(wave.loop, Leap)}
        for source in self.driver.kernels:
            kernel, wave = source.kernel, waves[source.kernel]
            if source.stages[0] is kernel.stages[0] and not isinstance(wave.loop, Leap):
                wave = leaps.get(wave.loop.counter, wave) if wave.loop else wave
                spans = tuple(span for stage in kernel.stages for span in stage.statement.spans)
                basis = self.tuner.basis if self.tuner and wave is self._tuned else "the model"
                schedule = describe(wave, self._tiling(wave, None), basis, list(self.driver.spares))
                found.append(KernelSummary(source.name, spans, kernel.reason, schedule=schedule))
        loose = tuple(span for statement in self.driver.element_statements for span in statement.spans)
        return [*found, KernelSummary("drive", loose, "")] if loose or not found else found

    def start(
        self, scalars: dict[ir.Var, Any], arrays: dict[ir.Buffer, Placement], mirrors: Mirrors
    ) -> Launch:
        return Launch(self, scalars, arrays)


def _layout(buffer: ir.Buffer) -> tuple[ir.Shape, np.dtype, None, int, list[int]]:
    """The arguments of `np.ndarray` for a buffer."""
    strides = [stride * buffer.dtype.itemsize * (buffer.size > 0) for stride in buffer.strides]
    return buffer.shape, buffer.dtype, None, 0, strides
