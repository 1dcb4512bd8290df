"""Copy an array that a statement reads transposed, by a collective call. No halo could serve such a read.

    v[i0, i1] = u[i0, i1] + u[i1, i0]      ->      t = np.transpose(u, (1, 0))
                                                   v[i0, i1] = u[i0, i1] + t[i0, i1]

Afterwards the large arrays of a statement have their axes in one order, so they can lie in the same blocks.
It is a last resort, since a partition can often cut the arrays so that they match as they are.

Right because a statement reads what its arrays held before it, and so what the copy holds.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from stencil_nb.compile.distribute.intervals import dominant_axis
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.routines import Routine, Transposition

_MOST_COPIED_FOR_EACH_READ = 4
"""So that to read one frame of a film does not copy them all."""
_WORK_PER_ELEMENT = 40


def copy_transposes(program: ir.Program, smallest: int) -> ir.Program:
    """Only arrays of more than `smallest` elements are copied."""

    def rewritten(statement: ir.Statement) -> Iterator[ir.Statement]:
        shape, calls = walk.shape_of(statement), dict[tuple[ir.Buffer, tuple[int, ...]], ir.Call]()
        if not isinstance(statement, ir.ArrayStatement) or len(shape) < 2:
            yield statement
            return

        def axes_of(access: ir.Access) -> list[int | None]:
            return [dominant_axis(index, shape) for index in access.indices]

        guide = max(walk.accesses(statement), key=lambda each: len({None, *axes_of(each)}), default=None)
        wanted = [axis for axis in axes_of(guide) if axis is not None] if guide else []

        def in_order(load: ir.Access) -> ir.Access:
            source, places = (
                load.buffer,
                {k: wanted.index(a) for k, a in enumerate(axes_of(load)) if a in wanted},
            )
            moved = iter(sorted(places, key=places.__getitem__))
            order = tuple(next(moved) if k in places else k for k in range(len(source.shape)))
            is_worth_it = smallest < source.size <= _MOST_COPIED_FOR_EACH_READ * math.prod(shape)
            has_gaps = program.sharded and not source.is_packed  # A notebook's ranks get dense copies.
            if list(order) == sorted(order) or has_gaps or not is_worth_it:
                return load
            call = calls.setdefault((source, order), _copy(source, order, statement))
            return ir.Access(call.result, tuple(load.indices[k] for k in order))

        changed = walk.map_loads(statement, in_order)
        for call in calls.values():
            yield from (ir.Allocate(call.result), call)
        yield changed

    return walk.expand(program, rewritten)


def _copy(source: ir.Buffer, order: tuple[int, ...], reader: ir.ArrayStatement) -> ir.Call:
    shape = tuple(source.shape[k] for k in order)
    strides = ir.dense_strides(shape, ir.memory_order(source))
    result = ir.Buffer(
        f"{source.name}_transposed", source.dtype, shape, strides, stands_for=source.users_name
    )
    function, work = functools.partial(np.transpose, axes=order), _WORK_PER_ELEMENT * source.size
    routine = Routine("np.transpose", function, work, meaning=Transposition(order))
    return ir.Call(result, routine, (source,), None, reader.spans)
