"""Rearrange a sparse matrix into *slots*, each of which holds at most one entry of every row.

    y = A @ x       ->      y[i] = 0 + values[0, i] * x[column(0, i)] + values[1, i] * x[column(1, i)] + ...

In a banded matrix a slot is a diagonal, so `column(k, i)` is `i + offsets[k]`, and the product is a stencil.
Otherwise slot `k` holds each row's `k`th entry, and the columns are stored: the ELLPACK format. Either way a
row's entries keep SciPy's order. A slot whose entries are all equal is one number, and a bit for each row
says whether the row has an entry there. So a product with a Laplacian reads one byte of the matrix a row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stencil_nb.compile.capture.library.sparse.by_rows import Rows
from stencil_nb.system.pacing import give_way

MOST_SLOTS = 32
_ROOM_IN_BANDS, _ROOM_IN_ROWS = 3, 2
"""The places in the slots for each entry of the matrix, beyond which the empty ones cost too much."""
_ENTRIES_AT_ONCE = 1 << 15
"""The analysis goes through this many at a time, so that its temporaries stay in cache."""


class Form(NamedTuple):
    """All that the generated code depends on."""

    offsets: tuple[int, ...] | None
    """Of the diagonals, if the slots are that."""
    is_uniform: tuple[bool, ...]
    """For each slot: whether its entries are all equal."""
    is_full: tuple[bool, ...]
    """For each slot: whether every row has an entry in it."""


@dataclass(frozen=True, eq=False)
class Slots:
    form: Form
    numbers: tuple[Any, ...]
    """An entry of each slot."""
    values: np.ndarray
    """A row for each slot that is not uniform."""
    present: np.ndarray
    """For each row of the matrix, bit `k` says that it has an entry in slot `k`."""
    columns: np.ndarray | None


def slots_for(matrix: Any) -> Slots | None:
    """None if the rows are too long or too uneven."""
    if not matrix.nnz or matrix.nnz > MOST_SLOTS * matrix.shape[0]:
        return None
    if matrix.format == "dia":
        return _of_diagonals(matrix)
    rows = Rows.of(matrix)
    lengths = np.diff(rows.pointers)
    longest, room = int(lengths.max()), rows.pointers[-1] / len(lengths)
    if longest > MOST_SLOTS or not 0 <= rows.columns.min() <= rows.columns.max() < matrix.shape[1]:
        return None
    offsets = _offsets(rows, matrix.shape)
    if offsets is not None and len(offsets) <= _ROOM_IN_BANDS * room:
        return _filled(rows, matrix.shape, len(offsets), offsets)
    return _filled(rows, matrix.shape, longest, None) if longest <= _ROOM_IN_ROWS * room else None


def _blocks(rows: Rows) -> Iterator[tuple[np.ndarray, slice]]:
    """Runs of entries: the row of each, and where they lie."""
    count = len(rows.pointers) - 1
    step = max(_ENTRIES_AT_ONCE * count // len(rows.values), 1)
    for first in range(0, count, step):
        give_way()
        bounds = rows.pointers[first : first + step + 1]
        yield np.arange(first, first + len(bounds) - 1).repeat(np.diff(bounds)), slice(bounds[0], bounds[-1])


def _offsets(rows: Rows, shape: tuple[int, int]) -> np.ndarray | None:
    """Those of the diagonals, if there are few and every row takes them from left to right."""
    is_used = np.zeros(sum(shape), bool)
    for row, run in _blocks(rows):
        columns = rows.columns[run]
        if ((columns[1:] <= columns[:-1]) & (row[1:] == row[:-1])).any():
            return None
        is_used[columns - row + shape[0]] = True
    offsets = np.flatnonzero(is_used) - shape[0]
    return offsets if len(offsets) <= MOST_SLOTS else None


def _filled(rows: Rows, shape: tuple[int, int], count: int, offsets: np.ndarray | None) -> Slots:
    box = count, shape[0]
    values, present = np.zeros(box, rows.values.dtype), np.zeros(box, bool)
    columns = np.zeros(box, rows.columns.dtype) if offsets is None else None
    if offsets is not None:
        slot_of = np.zeros(sum(shape), np.int8)  # A negative offset counts from the end.
        slot_of[offsets] = range(count)
    for row, run in _blocks(rows):
        if columns is None:
            places = slot_of[rows.columns[run] - row].astype(np.intp) * shape[0] + row
        else:
            places = (np.arange(run.start, run.stop) - rows.pointers[row]) * shape[0] + row
            columns.ravel()[places] = rows.columns[run]
        values.ravel()[places], present.ravel()[places] = rows.values[run], True
    return _compressed(values, present, offsets, columns)


def _of_diagonals(matrix: Any) -> Slots | None:
    """The DIA format holds each entry under its column."""
    (height, width), count = matrix.shape, len(matrix.offsets)
    if count > MOST_SLOTS or count * height > _ROOM_IN_BANDS * matrix.nnz:
        return None
    values, present = np.zeros((count, height), matrix.dtype), np.zeros((count, height), bool)
    for slot, offset in enumerate(matrix.offsets.tolist()):
        first, stop = max(-offset, 0), min(min(width, matrix.data.shape[1]) - offset, height)
        if first < stop:
            values[slot, first:stop] = matrix.data[slot, first + offset : stop + offset]
            present[slot, first:stop] = True
    return _compressed(values, present, matrix.offsets, None)


def _compressed(
    values: np.ndarray, present: np.ndarray, offsets: np.ndarray | None, columns: np.ndarray | None
) -> Slots:
    bits = np.zeros(present.shape[1], np.min_scalar_type((1 << len(present)) - 1))
    numbers, is_uniform = [], []
    for slot, (entries, has_entry) in enumerate(zip(values, present, strict=True)):
        give_way()
        bits |= has_entry.astype(bits.dtype) << slot
        numbers.append(entries[has_entry.argmax()])
        # Zeros of both signs count as equal, since a sum that starts at 0.0 cannot tell them apart.
        is_uniform.append(not ((entries != numbers[-1]) & has_entry).any())
    diagonals = None if offsets is None else tuple(offsets.tolist())
    form = Form(diagonals, tuple(is_uniform), tuple(bool(row.all()) for row in present))
    varied = values[np.logical_not(is_uniform)] if any(is_uniform) else values
    return Slots(form, tuple(numbers), varied, bits, columns)
