"""What can come of an offer: code that is `Ready`, statements to `Skip`, or capture's `Decline`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from stencil_nb.compile.capture.region import Capture, Region
from stencil_nb.compile.capture.state.guards import Guards
from stencil_nb.compile.errors import Decline
from stencil_nb.compile.float_errors import NO_ERROR, FloatError
from stencil_nb.compile.ir.nodes import Buffer
from stencil_nb.runtime.dispatch.lowering import Build, Lowered, lower
from stencil_nb.runtime.session.concurrency import ConcurrentCode
from stencil_nb.runtime.session.error_state import ErrorState


@dataclass(frozen=True)
class Skip:
    """Python should run this many leading statements as they are written. Unlike a decline, no fallback."""

    count: int


class NoArrayWork(Skip):
    """The statements touch no array."""


class NotProfitable(Skip):
    """`auto` does not expect the statements to repay compiling."""


@dataclass(frozen=True)
class ScalarReadsOnly(Skip):
    """The statements read a few elements. Compiling them pays only if the arrays then stay on a device."""

    capture: Capture

    @cached_property
    def lowered(self) -> Lowered | None:
        return lowered if isinstance(lowered := lower(self.capture), Lowered) else None


Analysis = Lowered | Skip | Decline
"""What capture and the passes make of a site, before there is any machine code."""


class Match(NamedTuple):
    """An analysis whose guards hold for the present variables."""

    analysis: Analysis
    guards: Guards
    values: list[Any]
    """What the guards have fetched and computed. The arguments of the compiled code are among them."""
    host_errors: FloatError = NO_ERROR
    """Those of the scalar arithmetic that the guards have done."""


@dataclass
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

    def arrays(self, buffer: Buffer) -> list[Any]:
        """The user's arrays that look at an input buffer."""
        return [self.match.values[entry] for entry in self.lowered.capture.members[buffer]]


Outcome = Ready | Skip | Decline
