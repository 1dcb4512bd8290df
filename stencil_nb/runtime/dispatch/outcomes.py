"""What can come of an offer: code that is `Ready`, statements to `Skip`, or capture's `Decline`."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType
from typing import Any

from stencil_nb.compile.capture.region import Capture, Region
from stencil_nb.compile.capture.state.builder import Products
from stencil_nb.compile.capture.state.guards import Guards
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.float_errors import NO_ERROR, FloatError
from stencil_nb.compile.ir.nodes import Buffer
from stencil_nb.runtime.dispatch.estimates import Estimates
from stencil_nb.runtime.dispatch.guard_code import Miss, Replay
from stencil_nb.runtime.dispatch.lowering import Build, Lowered, lower
from stencil_nb.runtime.session.concurrency import ConcurrentCode
from stencil_nb.runtime.session.error_state import ErrorState
from stencil_nb.runtime.session.targets import Options
from stencil_nb.system.background import Job


@dataclass(frozen=True)
class Skip:
    """Python should run this many leading statements as they are written. Unlike a decline, no fallback."""

    count: int


class NoArrayWork(Skip):
    """The statements touch no array."""


class Deferred(Skip):
    """`auto` has no code for the statements, as yet."""


@dataclass(frozen=True)
class Captured(Deferred):
    """`auto` has left the passes to the background."""

    capture: Capture
    estimates: Estimates
    jobs: dict[Hashable, Job[Lowered | Decline]] = field(default_factory=dict)


@dataclass(frozen=True)
class ScalarReadsOnly(Skip):
    """The statements read a few elements. Compiling them pays only if the arrays then stay on a device."""

    capture: Capture

    @cached_property
    def lowered(self) -> Lowered | None:
        return lowered if isinstance(lowered := lower(self.capture), Lowered) else None


Analysis = Lowered | Skip | Decline
"""What capture and the passes make of a site, before there is any machine code."""


@dataclass(slots=True, eq=False)
class Clearance:
    """A variant's machine code, and the circumstances under which nothing stood in its way.

    Its next offers need only see that those are as they were. Other threads and signal handlers take long to
    look for, so it also lapses after a moment.
    """

    lowered: Lowered
    build: Build
    concurrent: ConcurrentCode
    series: object
    options: Options
    threads: int
    error_state: ErrorState
    running_threads: int
    lapses_at: float
    arrays: list[int]
    """The entries of the inputs, all of which were in the process's own memory."""
    routine: Any = None
    """What `runtime/launch/` has prepared for these circumstances."""


@dataclass(slots=True, eq=False)
class Variant:
    """An analysis, and the guards under which it holds."""

    analysis: Analysis
    guards: Guards
    products: Products | None = None
    """If the capture met a large product: the kind of target that it was for."""
    kept_apart: frozenset[CodeType] | None = None
    """Where it serves `auto` alone: the helpers whose calls it declines."""
    compile_guards: Callable[[], Replay] | None = None
    replay: Replay | None = None
    debt: float = 0.0
    looks_at_threads: bool = False
    """Whether it is worth finding out, at each offer, if the user's threads can reach its arrays."""
    clearance: Clearance | None = None

    def first_replay(self, roots: Sequence[object]) -> list[Any] | Miss:
        assert self.compile_guards
        self.replay = self.compile_guards()
        return self.replay(roots)


@dataclass(slots=True)
class Match:
    """A variant whose guards hold for the present variables."""

    variant: Variant
    values: list[Any]
    """What the guards have fetched and computed. The arguments of the compiled code are among them."""
    host_errors: FloatError = NO_ERROR
    """Those of the scalar arithmetic that the guards have done."""

    @property
    def analysis(self) -> Analysis:
        return self.variant.analysis

    @property
    def guards(self) -> Guards:
        return self.variant.guards


@dataclass(slots=True)
class Ready:
    """Machine code with its arguments, and the circumstances that the launch has to allow for."""

    region: Region
    lowered: Lowered
    build: Build
    match: Match
    error_state: ErrorState
    concurrent: ConcurrentCode
    is_contended: bool
    """Another thread or process may write to the arrays meanwhile."""
    clearance: Clearance | None = None

    def arrays(self, buffer: Buffer) -> list[Any]:
        """The user's arrays that look at an input buffer."""
        return [self.match.values[entry] for entry in self.lowered.capture.members[buffer]]


Outcome = Ready | Skip | Decline
