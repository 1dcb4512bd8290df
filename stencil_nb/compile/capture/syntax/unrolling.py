"""Whether a short loop, which has been captured as a loop of the IR, is better unrolled.

It is if it counts components, directions or coefficients, and each iteration works on whole arrays:

    for q in range(9): f[q] = np.roll(f[q], east[q])        the counter picks from a table, or shifts
    for q in range(9): density += f[q]                      the counter goes through all of a short axis
    for k in range(3): u[k] = u[5 - k]                      the counter fills ghost layers

The copies then have fixed shifts, and fuse with each other and with the rest of the step. A loop that marches
along a short axis of the grid, as in `x[k] -= x[k - 1]`, stays a loop, and so does one that only repeats.
"""

from stencil_nb.compile.ir import growth, walk
from stencil_nb.compile.ir import nodes as ir

_LEAST_ELEMENTS, _LEAST_PER_ITERATION = 128, 8
"""In a statement. With fewer, the loop is more likely to go through the rows of a small grid."""
_MOST_LAYERS = 8
_MOST_OPERATIONS = 1000
"""On arrays, in all the copies together. Each costs time to capture."""


def pays(block: ir.Block, count: int) -> bool:
    """`block` ends with the loop, which has `count` iterations."""
    if not (block and isinstance(loop := block[-1], ir.Loop)) or loop.proceed:
        return False
    body = walk.statements(loop.body)
    least = max(_LEAST_ELEMENTS, _LEAST_PER_ITERATION * count)
    large = [statement for statement in body if growth.elements(statement) >= least]
    if not 0 < len(large) * count <= _MOST_OPERATIONS or any(isinstance(s, ir.Loop) for s in body):
        return False
    moving: set[ir.Symbol | ir.Atom] = {loop.counter}
    for statement in body:
        if isinstance(statement, ir.Let) and not moving.isdisjoint(walk.reads(statement)):
            moving.add(statement.variable)
    picks = [
        (statement, access.buffer, axis, index)
        for statement in body
        for access in walk.accesses(statement)
        for axis, index in enumerate(access.indices)
        if not moving.isdisjoint(index.atoms())
    ]
    written, offsets = walk.written(loop.body), dict[object, int]()
    is_wanted, read = False, walk.readers(loop.body)
    for statement, buffer, axis, index in picks:
        is_shift = any(isinstance(atom, ir.Axis) for atom in index.atoms())
        if buffer.size < least:
            is_wanted |= buffer not in written
        elif is_shift:
            is_wanted = True
        elif 0 < abs(offsets.setdefault((buffer, axis, index.terms), index.offset) - index.offset) < count:
            return False
        else:
            is_wanted |= buffer.shape[axis] == count and len(walk.shape_of(statement)) > 1
            is_thin = count <= _MOST_LAYERS and _LEAST_PER_ITERATION * count <= buffer.shape[axis]
            is_wanted |= is_thin and buffer in written and buffer in read
    return is_wanted
