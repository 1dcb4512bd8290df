"""Run the passes on a capture, and derive what the host has to know to launch the result.

`Lowered` is the same for every target. Its properties are computed on first use, since a launch is short and
reads them every time.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from stencil_nb.compile.backends import Executable
from stencil_nb.compile.capture.region import Capture
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.ir import printing, walk
from stencil_nb.compile.ir.cost import block_work, is_rounded_differently
from stencil_nb.compile.ir.footprint import Footprint
from stencil_nb.compile.ir.hazards import Hazards, overwrites_results
from stencil_nb.compile.ir.nodes import Block, Buffer, Loop, Op, Program, Symbol, Var
from stencil_nb.compile.passes import common_passes
from stencil_nb.compile.passes.instrument.error_signs import unused_work
from stencil_nb.compile.passes.instrument.hoist_checks import without_data
from stencil_nb.compile.passes.instrument.traffic import Traffic, count_traffic
from stencil_nb.compile.passes.pipeline import run_passes
from stencil_nb.compile.schedule_settings import ScheduleSettings
from stencil_nb.runtime.dispatch.estimates import Estimates
from stencil_nb.runtime.session.float_warnings import ReplayLedger
from stencil_nb.runtime.session.listings import listing
from stencil_nb.runtime.session.race import Race
from stencil_nb.runtime.session.report import Kernel, kernel_entry
from stencil_nb.system.background import Job

_LEAST_WORK = 200
_LONG_LOOP = 10**10
"""In additions: about a second. Other code may have to wait so long for a loop that is sure to end."""


@dataclass
class Build:
    """A lowered program's machine code for one target and set of options."""

    main: Executable
    inspector: Executable | None
    """It runs the checks that do not depend on array data, ahead of the main loop."""
    target: str = ""
    """Where `auto` has made it for another target than its usual one."""
    race: Race = field(default_factory=lambda: Race(has_hooks=False))
    _described: tuple[Hashable, list[Kernel]] | None = None

    def kernels(self) -> list[Kernel]:
        """The report's entries. Wording them takes longer than a short launch, so they are kept."""
        if not self._described or self._described[0] != self.main.revision:
            self._described = self.main.revision, list(map(kernel_entry, self.main.kernels))
        return self._described[1]


class Fingerprint:
    """What has to be equal in the programs of all ranks. The inspector's checks need not be."""

    def __init__(self, capture: Capture, program: Program) -> None:
        used = {symbol for statement in walk.statements(program.body) for symbol in walk.reads(statement)}
        scalars = [s for s in program.inputs if isinstance(s, Var) and s in used]
        calls = walk.calls(program.body)
        objects = [s for s in scalars if any(s in call.arguments for call in calls)]  # Each is an `id`.
        self.scalars = [
            capture.parameters[s] for s in scalars if s in capture.parameters and s not in objects
        ]
        self.arrays = [capture.arrays[buffer][0] for buffer in program.sharded]
        buffers = [symbol for symbol in program.inputs if isinstance(symbol, Buffer)]
        outputs = tuple(symbol for symbol in program.outputs if isinstance(symbol, Buffer))
        text = printing.listing(Program((*buffers, *scalars), program.body, outputs))
        layouts = [(buffer.strides, program.sharded.get(buffer)) for buffer in buffers]
        # Work that the passes removed counts too: a rank that needs its result would do it alone.
        written = [len(walk.accesses(statement)) for statement in walk.statements(capture.program.body)]
        accesses = [count for count in written if count]
        self.text = (
            f"{text}{layouts}{accesses}{program.has_final_iteration}{[c.routine.meaning for c in calls]}"
        )
        self.size = sum(accesses), bool(program.loop), capture.count, len(written)


def _step(program: Program) -> Block:
    return program.loop.body if program.loop else program.body


@dataclass(eq=False)
class Lowered:
    """A capture that holds array work, after the passes."""

    capture: Capture
    program: Program
    traffic: Traffic
    builds: dict[Hashable, Build] = field(default_factory=dict)
    jobs: dict[Hashable, Job[Lowered | Decline]] = field(default_factory=dict)
    """The builds that are being made in the background."""
    ledger: ReplayLedger = field(default_factory=ReplayLedger)
    """Shared by the calls of a compiled function. A cell's run has ledgers of its own."""

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint(self.program)

    @cached_property
    def written_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.footprint.stores)

    @cached_property
    def made_bytes(self) -> int:
        """Of the new arrays that outlast an iteration."""
        lasting = {*self.program.outputs, *walk.moved_symbols(self.program.body)}
        return sum(buffer.nbytes for buffer in walk.allocated(self.program.body) & lasting)

    @cached_property
    def at_risk(self) -> list[Buffer] | None:
        """The inputs that may have been written when a check fails, or None if the program has no checks."""
        body = self.program.body
        while body and not walk.has_checks(body[-1:]):
            body = body[:-1]
        written = walk.written(body) | walk.moved_symbols(body)
        return [buffer for buffer in self.footprint.stores if buffer in written] if body else None

    @cached_property
    def hazards(self) -> Hazards:
        capture = self.capture
        return Hazards(
            capture.program, self.program, capture.numpy_scalars, capture.has_masks, capture.silent
        )

    @cached_property
    def exhaustive(self) -> Lowered:
        """The form that also does the work whose results nothing uses."""
        lowered = lower(self.capture, keeps_unused_work=True)
        return lowered if isinstance(lowered, Lowered) else self

    @cached_property
    def may_hide_errors(self) -> bool:
        """Whether an iteration's results can be finite although an operation's was not."""
        made = walk.allocated(self.capture.program.body)
        has_unused = not made.isdisjoint(unused_work(self.capture.program))
        return self.hazards.absorbs or has_unused or overwrites_results(self.program)

    @cached_property
    def iteration_work(self) -> int:
        return _LEAST_WORK + block_work(_step(self.program))

    @cached_property
    def estimates(self) -> Estimates:
        return Estimates(self.capture.program, self.capture.channels)

    @cached_property
    def _inner_loops(self) -> list[Loop]:
        return [s for s in walk.statements(_step(self.program)) if isinstance(s, Loop)]

    @cached_property
    def has_open_ended_loop(self) -> bool:
        """Whether an iteration holds a loop whose length only the data tell."""
        return any(loop.proceed for loop in self._inner_loops)

    @cached_property
    def has_long_steps(self) -> bool:
        """Whether a loop inside an iteration may keep the host waiting."""
        return bool(self.program.loop) and any(
            loop.stop is None or block_work((loop,)) > _LONG_LOOP for loop in self._inner_loops
        )

    def inexact_types(self, has_exact_arithmetic: bool = True) -> frozenset[np.dtype]:
        """The dtypes of the sums, and of the operations that may be rounded otherwise than NumPy's."""
        operands = (e for statement in walk.statements(self.program.body) for e in walk.operands(statement))
        return self.capture.sums | {
            e.dtype
            for e in walk.subexpressions(*operands)
            if isinstance(e, Op) and (is_rounded_differently(e) or not has_exact_arithmetic)
        }

    @cached_property
    def is_exact(self) -> bool:
        return not self.inexact_types()

    @cached_property
    def from_cupy_arrays(self) -> set[Symbol]:
        """The scalars that are computed from CuPy's arrays. CuPy makes those arrays with no axes."""
        found: set[Symbol] = set()
        if self.program.on_device:
            without_data(self.capture.program.body, found)
        return found

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.capture, self.program)

    def lister(self, settings: ScheduleSettings) -> Callable[[str], str]:
        return lambda target: listing(self.capture, self.program, target, settings)


@dataclass(frozen=True)
class Prefix:
    """Only this many leading statements can be compiled together."""

    length: int


def lower(capture: Capture, keeps_unused_work: bool = False) -> Lowered | Decline | Prefix:
    try:
        program = run_passes(capture.program, common_passes(capture.numpy_scalars, keeps_unused_work))
    except Decline as decline:
        return Prefix(1) if capture.count > 1 else decline.with_traceback(None)
    program, traffic = count_traffic(program)
    for statement in walk.statements(program.body):
        if isinstance(statement, Loop) and statement.counter in capture.tried_loops:
            return Prefix(capture.tried_loops[statement.counter])
    return Lowered(capture, program, traffic)
