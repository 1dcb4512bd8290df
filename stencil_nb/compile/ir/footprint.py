"""The write footprint of a program: the elements of its inputs that a rollback has to save and restore."""

from dataclasses import dataclass

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.ir.overlap import counters_as_axes, reach

Box = tuple[range, ...]


@dataclass(frozen=True)
class Store:
    target: ir.Access
    shape: ir.Shape
    is_exact: bool
    """The store writes every element of its box."""


def masked_store(statement: ir.Statement) -> tuple[ir.Expr, ir.Expr] | None:
    """The mask and the new value, where a statement stores its target's old value outside a mask."""
    if not (isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Op)):
        return None
    name, args = statement.value.name, statement.value.args
    return (args[0], args[1]) if name == "where" and args[2] == statement.target else None


class Footprint:
    def __init__(self, program: ir.Program) -> None:
        everything, flows_to = list(walk.statements(program.body)), walk.flows_to(program.body)
        self._counter = program.loop.counter if program.loop else None
        self._extents = {s.counter: s.extent for s in everything if isinstance(s, ir.Loop) and s.extent}
        conditional = walk.written(tuple(s for s in everything if isinstance(s, ir.If)))
        by_buffer: dict[ir.Symbol, list[Store]] = {}
        for statement in everything:
            if isinstance(statement, ir.Assign | ir.Reduce) and (target := walk.target_of(statement)):
                atoms = target.atoms()
                is_a_box = all(map(self._is_regular, atoms)) and len(set(atoms)) == len(atoms)
                is_exact = is_a_box and not masked_store(statement) and target.buffer not in conditional
                by_buffer.setdefault(target.buffer, []).append(Store(target, statement.shape, is_exact))
        self.stores: dict[ir.Buffer, list[Store]] = {
            buffer: stores
            for buffer in program.inputs
            if isinstance(buffer, ir.Buffer) and not buffer.is_tape
            if (
                stores := [s for name in (buffer, *flows_to.get(buffer, ())) for s in by_buffer.get(name, ())]
            )
        }
        """The stores to each input, under any of its names."""
        self.shared = program.shared
        """These may reach past the memory that exists, so a box on one is of no use."""
        self.is_exact = program.shared.isdisjoint(self.stores) and all(
            store.is_exact for stores in self.stores.values() for store in stores
        )

    def _is_regular(self, atom: ir.Atom) -> bool:
        return isinstance(atom, ir.Axis) or atom is self._counter or atom in self._extents

    def boxes(self, buffer: ir.Buffer, counters: range) -> set[Box]:
        """What the outermost loop may write while its counter takes these values."""
        extents = self._extents | ({self._counter: counters} if self._counter else {})
        return {box for store in self.stores[buffer] if all(box := _box(store, extents))}


def _box(store: Store, extents: dict[ir.Var, range]) -> Box:
    target = store.target.map(counters_as_axes(extents, len(store.shape)))
    shape, sides = (*store.shape, *map(len, extents.values())), []
    for index, length in zip(target.indices, target.buffer.shape, strict=True):
        side = reach(index, shape) or range(length)
        sides.append(range(max(side.start, side.start % side.step), min(side.stop, length), side.step))
    return tuple(sides)


def hull(boxes: set[Box]) -> Box:
    return tuple(
        range(min(side.start for side in sides), max(side.stop for side in sides))
        for sides in zip(*boxes, strict=True)
    )
