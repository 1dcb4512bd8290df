"""Compiled code on distributed arrays starts only where every rank is about to start the same."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stencil_nb.compile.errors import Span
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import printing, walk

single_operation: contextvars.ContextVar[str | None] = contextvars.ContextVar("operation", default=None)
"""Its name, while one is compiled by itself. It has no parts to fall back on."""


class Outline:
    """What has to be equal in the ranks' programs. Checks that are rehearsed need not be."""

    def __init__(self, program: ir.Program) -> None:
        statements = list(walk.statements(program.body))
        used = {symbol for statement in statements for symbol in walk.reads(statement)}
        self._scalars = [s for s in program.inputs if isinstance(s, ir.Var) and s in used]
        buffers = [symbol for symbol in program.inputs if isinstance(symbol, ir.Buffer)]
        outputs = tuple(symbol for symbol in program.outputs if isinstance(symbol, ir.Buffer))
        text = printing.listing(ir.Program((*buffers, *self._scalars), program.body, outputs))
        layouts = [(buffer.strides, program.spread.get(buffer)) for buffer in buffers]
        self._text = f"{text}{layouts}{program.has_final_trip}"
        parts = walk.subexpressions(*(e for statement in statements for e in walk.operands(statement)))
        self._size = 1 + len(statements) + len(list(parts))

    def is_agreed(
        self,
        span: Span,
        scalars: Mapping[ir.Var, Any],
        settings: object,
        is_built: bool,
        build: Callable[[], object],
    ) -> bool:
        """If not, this rank has to offer the parts of its region instead."""
        from stencil_nb.compile.backends.mpi.agreement import Proposal, Verdict, propose

        values = [np.asarray(scalars[variable]).tolist() for variable in self._scalars]
        key, operation = f"{self._text}{values}{settings}", single_operation.get()
        place, size = (operation, 0) if operation else (f"line {span.line}", self._size)
        while (verdict := propose(Proposal(place, key, size, not is_built))) is Verdict.BUILD:
            build()
            is_built = True
        return verdict is Verdict.GO


def fewest_trips(trips: range, is_last: bool) -> tuple[range, bool]:
    """As many as every rank can run compiled, and whether some rank can then go no further."""
    from stencil_nb.compile.backends.mpi.agreement import least

    count, goes_on = divmod(least(2 * len(trips) + (not is_last)), 2)
    return trips[:count], not goes_on
