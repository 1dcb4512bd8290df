"""Which elements of its inputs a program touches, and which it stores before anything can read them.

    for n: lap[1:-1] = u[2:] - u[:-2]; u[1:-1] += lap[1:-1]; log[n] = u[:4]

touches all of `u` and writes `u[1:-1]`. It needs nothing of the host's `lap`, whose first use overwrites all
that is ever touched of it. Nor does it need `log`, of which each iteration stores one more row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from stencil_nb.compile import boxes
from stencil_nb.compile.backends.mirrors import device_shape
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.footprint import Box
from stencil_nb.compile.ir.overlap import counters_as_axes, reach


@dataclass(frozen=True)
class Usage:
    """Its boxes have their axes in the order of the memory."""

    touched: Box | None
    written: Box | None
    fills: Box | None = None
    """If the host's contents are not needed: what the first iteration, or any, stores."""
    moving_axis: int | None = None
    """Along this axis, the loop's counter is added to `fills`."""

    def filled_by(self, counters: range) -> Box | None:
        if self.fills is None or not counters:
            return None
        if (axis := self.moving_axis) is None:
            return self.fills
        start = self.fills[axis].start + min(counters[0], counters[-1])
        return *self.fills[:axis], range(start, start + len(counters)), *self.fills[axis + 1 :]


def usages(program: ir.Program) -> dict[ir.Buffer, Usage]:
    """For each input."""
    everything, flows_to = walk.statements(program.body), walk.flows_to(program.body)
    extents = {s.counter: s.extent for s in everything if isinstance(s, ir.Loop) and s.extent}
    read: dict[ir.Symbol, list[Box]] = {}
    written: dict[ir.Symbol, list[Box]] = {}
    for statement in everything:
        for buffer, box in _reads(statement, extents):
            read.setdefault(buffer, []).append(box)
        if target := walk.target_of(statement):
            written.setdefault(target.buffer, []).append(_box(target, walk.shape_of(statement), extents))
    found = {}
    for buffer in (symbol for symbol in program.inputs if isinstance(symbol, ir.Buffer)):
        names = buffer, *flows_to.get(buffer, ())
        stored = _to_copy(buffer, [box for name in names for box in written.get(name, ())])
        touched = _to_copy(buffer, [stored, *(box for name in names for box in read.get(name, ()))])
        found[buffer] = usage = Usage(touched, stored)
        if names == (buffer,) and buffer not in read and len(written.get(buffer, ())) == 1:
            found[buffer] = _row_by_row(program, buffer, usage)
    for buffer in _overwritten(program, found, extents):
        found[buffer] = replace(found[buffer], fills=found[buffer].touched, moving_axis=None)
    return found


def _in_memory_order(buffer: ir.Buffer, sides: list[range]) -> Box:
    return tuple(sides[axis] for axis in ir.memory_order(buffer))


def _all_of(buffer: ir.Buffer) -> Box:
    return boxes.whole(device_shape(buffer))


def _to_copy(buffer: ir.Buffer, parts: list[Box | None]) -> Box | None:
    box, shape = boxes.hull(parts), device_shape(buffer)
    return None if box is None else boxes.without_short_rows(box, shape, buffer.dtype.itemsize)


def _box(access: ir.Access, shape: ir.Shape, extents: dict[ir.Var, range]) -> Box:
    """It holds every element that the access may name."""
    indices = access.map(counters_as_axes(extents, len(shape))).indices
    lengths, sides = (*shape, *map(len, extents.values())), []
    for index, length in zip(indices, access.buffer.shape, strict=True):
        side = reach(index, lengths) or range(length)
        sides.append(range(max(side.start, 0), min(side.stop, length)))
    return _in_memory_order(access.buffer, sides)


def _reads(statement: ir.Statement, extents: dict[ir.Var, range]) -> Iterator[tuple[ir.Buffer, Box]]:
    for load in walk.loads(*walk.operands(statement)):
        yield load.buffer, _box(load, walk.shape_of(statement), extents)
    for buffer in statement.buffers if isinstance(statement, ir.Call) else ():
        yield buffer, _all_of(buffer)


def _stored_for_sure(statement: ir.Statement) -> Box | None:
    """The box of which it stores every element, if there is one."""
    if isinstance(statement, ir.Assign) and not (statement.final_only or statement.only):
        target, count = statement.target, boxes.size(boxes.whole(statement.shape))
        atoms = target.atoms()
        if all(isinstance(atom, ir.Axis) for atom in atoms) and len(set(atoms)) == len(atoms):
            box = _box(target, statement.shape, {})
            is_plain = all(len(index.terms) <= 1 for index in target.indices)
            return box if is_plain and boxes.size(box) == count and 0 not in statement.shape else None
    return None


def _overwritten(
    program: ir.Program, found: dict[ir.Buffer, Usage], extents: dict[ir.Var, range]
) -> list[ir.Buffer]:
    """Follow the first iteration. No store in a branch or an inner loop is counted on."""
    loop = program.loop
    inputs: dict[ir.Symbol, ir.Symbol] = {c.symbol: c.initial for c in loop.carries} if loop else {}
    unstored: dict[ir.Symbol, list[Box]]
    unstored = {buffer: [usage.touched] for buffer, usage in found.items() if usage.touched is not None}
    for statement in loop.body if loop else program.body:
        inside = walk.statements((statement,))
        needed = [read for each in inside for read in _reads(each, extents)]
        if isinstance(statement, ir.Alias):
            inputs[statement.buffer] = inputs.get(statement.source, statement.source)
        else:  # What takes another name there cannot be followed.
            moved = (source for each in inside for _, source in walk.moves(each))
            needed += [(source, _all_of(source)) for source in moved if isinstance(source, ir.Buffer)]
        for name, box in needed:
            if any(boxes.size(boxes.common(box, part)) for part in unstored.get(inputs.get(name, name), ())):
                del unstored[inputs.get(name, name)]
        target, stored = walk.target_of(statement), _stored_for_sure(statement)
        if target and (buffer := inputs.get(target.buffer, target.buffer)) in unstored:
            unstored[buffer] = [rest for part in unstored[buffer] for rest in boxes.outside(part, stored)]
    return [buffer for buffer in found if unstored.get(buffer) == []]


def _row_by_row(program: ir.Program, buffer: ir.Buffer, usage: Usage) -> Usage:
    """For an input that one statement writes and none reads."""
    if not (loop := program.loop) or abs(loop.step) != 1:
        return usage
    for statement in loop.body:
        if isinstance(statement, ir.Assign) and statement.target.buffer is buffer:
            indices, order = statement.target.indices, ir.memory_order(buffer)
            moving = [axis for axis, index in enumerate(indices) if index.terms == ((loop.counter, 1),)]
            if len(moving) != 1:
                break
            first = ir.Access(buffer, (*indices[: moving[0]], ir.Index(), *indices[moving[0] + 1 :]))
            if (row := _stored_for_sure(replace(statement, target=first))) is None:
                break
            axis, offset = order.index(moving[0]), indices[moving[0]].offset
            all_rows = *row[:axis], range(buffer.shape[moving[0]]), *row[axis + 1 :]
            row_bytes = buffer.packed_strides[moving[0]] * len(all_rows[axis]) * buffer.dtype.itemsize
            if _to_copy(buffer, [all_rows]) == all_rows and (axis == 0 or row_bytes >= boxes.SHORT_ROW):
                fills = *row[:axis], range(offset, offset + 1), *row[axis + 1 :]
                return replace(usage, fills=fills, moving_axis=axis)
    return usage
