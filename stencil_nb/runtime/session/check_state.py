"""What `--check` has found so far in a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from stencil_nb.compile.errors import Span

if TYPE_CHECKING:
    from stencil_nb.runtime.session.session import Session


class Findings:
    def __init__(self) -> None:
        self.is_narrowing = False
        """A step differs, and is being run again in smaller pieces."""

    def note(self, session: Session, difference: str, spans: Sequence[Span]) -> None:
        lines = sorted({span.line for span in spans})
        where = (
            f"line {lines[0]} differs"
            if len(lines) == 1
            else f"lines {lines[0]} to {lines[-1]}, fused, differ"
        )
        when = f" in step {session.report.steps + 1}" if session.outermost else ""
        session.report.difference = f"{where} from NumPy{when}: {difference}.\n{spans[0].excerpt()}"
        self.is_narrowing = True
        session.idle = len(lines) == 1

    def end_step(self, session: Session) -> None:
        session.idle |= self.is_narrowing
