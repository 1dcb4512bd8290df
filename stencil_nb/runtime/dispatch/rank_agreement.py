"""Compiled code on distributed arrays starts only where every rank is about to start the same."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stencil_nb.compile.capture.region import Capture
from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import printing, walk
from stencil_nb.runtime.session.interrupts import Interrupts
from stencil_nb.runtime.session.session import Session

single_operation: contextvars.ContextVar[str | None] = contextvars.ContextVar("operation", default=None)
"""Its name, while one is compiled by itself. It has no parts to fall back on."""


class Outline:
    """What has to be equal in the ranks' programs. Checks that are rehearsed need not be."""

    def __init__(self, capture: Capture, program: ir.Program) -> None:
        used = {symbol for statement in walk.statements(program.body) for symbol in walk.reads(statement)}
        scalars = [s for s in program.inputs if isinstance(s, ir.Var) and s in used]
        self._scalars = [capture.parameters[s] for s in scalars if s in capture.parameters]
        self._arrays = [capture.arrays[buffer][0] for buffer in program.sharded]
        buffers = [symbol for symbol in program.inputs if isinstance(symbol, ir.Buffer)]
        outputs = tuple(symbol for symbol in program.outputs if isinstance(symbol, ir.Buffer))
        text = printing.listing(ir.Program((*buffers, *scalars), program.body, outputs))
        layouts = [(buffer.strides, program.sharded.get(buffer)) for buffer in buffers]
        # Work that the passes removed counts too: a rank that needs its result would do it alone.
        written = [len(walk.accesses(statement)) for statement in walk.statements(capture.program.body)]
        accesses = [count for count in written if count]
        self._text = f"{text}{layouts}{accesses}{program.has_final_iteration}"
        self._size = sum(accesses), bool(program.loop), capture.count, len(written)

    def is_agreed(
        self,
        session: Session,
        span: Span,
        guards: Sequence[Any],
        iterations: range,
        is_built: bool,
        build: Callable[[], object],
    ) -> bool:
        """If not, this rank has to offer the parts of its region instead."""
        from stencil_nb.compile.backends.mpi.spmd.agreement import Proposal, Verdict, propose

        values = [np.asarray(guards[entry]).tolist() for entry in self._scalars]
        births = [guards[entry]._birth for entry in self._arrays]
        key = f"{self._text}{values, births, iterations.start, iterations.step, session.options.settings}"
        operation, interrupts = single_operation.get(), session.interrupts
        place, size = (operation, ()) if operation else (f"line {span.line}", self._size)
        while (
            verdict := propose(Proposal(place, key, size, not is_built, interrupts.pending > 0))
        ) is Verdict.BUILD:
            build()
            is_built = True
        if verdict is not Verdict.GIVE_WAY and session.outermost:
            interrupts.awaits_ranks = verdict is Verdict.GO
        return verdict is not Verdict.GIVE_WAY


def fewest_iterations(iterations: range, is_last: bool, interrupts: Interrupts) -> tuple[range, bool]:
    """As many as every rank can run compiled, and whether some rank can then go no further."""
    from stencil_nb.compile.backends.mpi.spmd.agreement import least

    reach, all_interrupted = least([2 * len(iterations) + (not is_last), interrupts.pending > 0])
    interrupts.awaits_ranks = not all_interrupted
    count, goes_on = divmod(reach, 2)
    return iterations[: 0 if all_interrupted and not interrupts.mid_step else count], not goes_on
