"""The table of each `Call`, which `support/calling.py` follows."""

from collections.abc import Hashable, Iterable

import numpy as np

from stencil_nb.compile.backends.numba.llvm.libraries import inner_loop
from stencil_nb.compile.backends.numba.support.table_layout import Batch, Site
from stencil_nb.compile.capture.state.aliasing import address_of
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.schedule.cpu.transforms import ROWS_AT_ONCE, RowTransform, as_rows, most_threads


class Sites:
    def __init__(self, calls: Iterable[ir.Call], threads: int, routine: int) -> None:
        """`routine` is the address of `make_call`."""
        self.in_python: list[ir.Call] = []
        """By the numbers in their tables."""
        self.addresses: dict[Hashable, int] = {}
        self._tables = []
        for call in calls:
            table = np.zeros(Site.BATCHES + threads * Batch.CELLS, np.int64)
            table[Site.ROUTINE], table[Site.NUMBER] = routine, len(self.in_python)
            if rows := as_rows(call):
                _describe(table, rows, min(threads, most_threads(call)))
            else:
                self.in_python.append(call)
            self._tables.append(table)
            self.addresses[call] = address_of(table)


def _describe(table: np.ndarray, transform: RowTransform, threads: int) -> None:
    """In the terms of a generalised ufunc's inner loop, whose signature is `(n),()->(m)`."""
    planes, rows = transform.planes, transform.rows
    table[Site.LOOP], table[Site.DATA] = inner_loop(transform.ufunc, transform.types)
    table.view(np.float64)[Site.FACTOR] = transform.factor
    table[Site.SOURCE_STEP], table[Site.TARGET_STEP] = planes.source, planes.target
    table[Site.STEPS : Site.BATCHES] = rows.source, 0, rows.target, *transform.steps
    by_planes = planes.count * ROWS_AT_ONCE > rows.count
    divided, unit = (planes, 1) if by_planes else (rows, ROWS_AT_ONCE)
    units = -(-divided.count // unit)
    for thread, batch in enumerate(table[Site.BATCHES :].reshape(-1, Batch.CELLS)[:threads]):
        first, end = (min(units * k // threads * unit, divided.count) for k in (thread, thread + 1))
        repeats, count = (end - first, rows.count) if by_planes else (planes.count, end - first)
        batch[:] = (
            repeats * bool(count),
            first * divided.source,
            first * divided.target,
            count,
            *transform.lengths,
        )
