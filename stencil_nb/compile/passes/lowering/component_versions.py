"""Renaming for `split_components.py`: move the versions of an array's components to temporaries.

A *version* lasts from one store to all of a component until the next. It moves to a dense temporary, its
*plane*, if nothing can see it afterwards:

    f[0] = a; f[0, 0] = 1; b = f[0]; f[0] = c      ->      f_0 = a; f_0[0] = 1; b = f_0; f[0] = c

A version that is seen afterwards is copied back after its last store. That pays if only the user sees it, on
the final iteration, or if the components are interleaved in memory and it is read several times. For the
same reason, an interleaved component that comes from before the block is fetched into a plane.

Needs: statements that are unrolled along the component axes.
Right because all the accesses to a version move with it. A statement that touches the array in any other way
than by a fixed component sees every version that is open, and ends them.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.lowering.component_axes import Axes
from stencil_nb.system.pacing import give_way

_Component = tuple[ir.Buffer, tuple[int, ...]]


@dataclass(frozen=True)
class Uses:
    """What a whole program does with its arrays."""

    axes: Axes
    """Of the arrays that it reads."""
    mentions: Counter[ir.Symbol]
    kept: set[ir.Symbol]
    """Their contents may be read at any time."""
    shown: set[ir.Symbol]
    """The user reads them after the final iteration."""

    @staticmethod
    def of(program: ir.Program, axes: Axes) -> "Uses":
        readers, outputs = walk.readers(program.body), set(program.outputs)
        shown = outputs if program.has_final_iteration else set()
        kept = walk.moved_symbols(program.body) | (outputs - shown)
        return Uses(
            {b: own for b, own in axes.items() if readers[b]}, walk.mentions(program.body), kept, shown
        )


@dataclass
class _Version:
    is_fetched: bool = False
    loads: list[int] = field(default_factory=list)
    stores: list[int] = field(default_factory=list)
    """These and the `loads` are positions in the block."""
    large_loads: int = 0


def with_versions_moved(uses: Uses, block: ir.Block) -> ir.Block:
    return _Renaming(uses, block).result()


class _Renaming:
    def __init__(self, uses: Uses, block: ir.Block) -> None:
        self._block, self._axes = block, uses.axes
        self._grids = {
            buffer: [k for k in ir.memory_order(buffer) if k not in own and buffer.shape[k] > 1]
            for buffer, own in uses.axes.items()
        }
        """Each array's other axes, as its planes have them."""
        self._open: dict[_Component, _Version] = {}
        self._new: set[ir.Buffer] = set()
        """The arrays that are allocated here, and have so far been touched only by fixed components."""
        self._loads: list[dict[_Component, ir.Buffer]] = [{} for _ in block]
        self._stores: dict[int, ir.Buffer] = {}
        self._before: list[list[ir.Statement]] = [[] for _ in block]
        self._after: dict[int, ir.Assign] = {}
        for position, statement in enumerate(block):
            give_way()
            self._visit(position, statement)
        here = walk.mentions(block) if self._open else uses.mentions
        for component, version in self._open.items():
            buffer = component[0]
            if buffer not in self._new or buffer in uses.kept or here[buffer] < uses.mentions[buffer]:
                self._leave(component, version)
            elif buffer in uses.shown:
                self._copy_back(component, version, final_only=True)
            else:
                self._move(component, version)

    def result(self) -> ir.Block:
        result: list[ir.Statement] = []
        for position, statement in enumerate(self._block):
            give_way()
            statement = self._with_loads(statement, self._loads[position])
            if isinstance(statement, ir.Assign) and (plane := self._stores.get(position)):
                statement = replace(statement, target=self._in(plane, statement.target))
            result += *self._before[position], statement, *filter(None, [self._after.get(position)])
        return tuple(result)

    def _component(self, access: ir.Access) -> _Component | None:
        indices = [access.indices[axis] for axis in self._axes.get(access.buffer, ())]
        is_fixed = indices and not any(index.terms for index in indices)
        return (access.buffer, tuple(index.offset for index in indices)) if is_fixed else None

    def _plane_shape(self, buffer: ir.Buffer) -> ir.Shape:
        return tuple(buffer.shape[axis] for axis in self._grids[buffer])

    def _is_interleaved(self, buffer: ir.Buffer) -> bool:
        return abs(buffer.strides[self._grids[buffer][-1]]) > 1

    def _visit(self, position: int, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Allocate):
            self._new.add(statement.buffer)
            return
        target = walk.target_of(statement)
        is_simple = isinstance(statement, ir.Assign) or (
            isinstance(statement, ir.Let | ir.Reduce) and not target
        )
        seen: set[ir.Symbol] = set(walk.mentions((statement,)))
        if is_simple:
            seen = {a.buffer for a in walk.accesses(statement) if not self._component(a)}
        if not seen.isdisjoint(self._axes):
            self._new -= seen
            for component in [key for key in self._open if key[0] in seen]:
                self._leave(component, self._open.pop(component))
        if not is_simple:
            return
        shape = walk.shape_of(statement)
        for load in walk.loads(*walk.operands(statement)):
            if load.buffer not in seen and (key := self._component(load)):
                self._load(position, key, shape)
        if target and target.buffer not in seen and (key := self._component(target)):
            indices = tuple(target.indices[axis] for axis in self._grids[target.buffer])
            self._store(
                position, key, (indices, shape) == (ir.identity(len(shape)), self._plane_shape(key[0]))
            )

    def _load(self, position: int, component: _Component, shape: ir.Shape) -> None:
        buffer = component[0]
        is_large = 2 * math.prod(shape) > math.prod(self._plane_shape(buffer))
        if is_large and self._is_interleaved(buffer) and buffer not in self._new:
            self._open.setdefault(component, _Version(is_fetched=True))
        if version := self._open.get(component):
            version.loads.append(position)
            version.large_loads += is_large

    def _store(self, position: int, component: _Component, is_whole: bool) -> None:
        earlier = self._open.get(component)
        if is_whole and earlier and (earlier.large_loads > 1 or not earlier.is_fetched):
            self._move(component, earlier)
        if is_whole or (not earlier and component[0] in self._new):
            self._open[component] = _Version()
        if version := self._open.get(component):
            version.stores.append(position)

    def _leave(self, component: _Component, version: _Version) -> None:
        """End a version that has to be in the array afterwards."""
        if self._is_interleaved(component[0]) and version.large_loads > version.is_fetched:
            self._copy_back(component, version, final_only=False)

    def _move(self, component: _Component, version: _Version) -> ir.Access:
        """Returns all of the plane."""
        buffer, numbers = component
        name = "_".join([buffer.name, *map(str, numbers)]) if buffer.name != ir.UNNAMED else buffer.name
        plane = ir.dense_buffer(name, buffer.dtype, self._plane_shape(buffer), buffer.users_name)
        whole = ir.Access(plane, ir.identity(len(plane.shape)))
        first = (version.loads if version.is_fetched else version.stores)[0]
        self._before[first].append(ir.Allocate(plane))
        if version.is_fetched:
            spans = walk.spans_of(self._block[first])
            self._before[first].append(ir.Assign(whole, self._in_place(component), plane.shape, spans))
        self._stores |= dict.fromkeys(version.stores, plane)
        for position in version.loads:
            self._loads[position][component] = plane
        return whole

    def _copy_back(self, component: _Component, version: _Version, final_only: bool) -> None:
        plane = self._move(component, version)
        for last in version.stores[-1:]:
            spans, shape = walk.spans_of(self._block[last]), plane.buffer.shape
            self._after[last] = ir.Assign(self._in_place(component), plane, shape, spans, final_only)

    def _in_place(self, component: _Component) -> ir.Access:
        (buffer, numbers), grid = component, self._grids[component[0]]
        by_axis = dict(zip(self._axes[buffer], map(ir.Index, numbers), strict=True))
        by_axis |= dict(zip(grid, ir.identity(len(grid)), strict=True))
        return ir.Access(buffer, tuple(by_axis.get(axis, ir.Index()) for axis in range(len(buffer.shape))))

    def _in(self, plane: ir.Buffer, access: ir.Access) -> ir.Access:
        return ir.Access(plane, tuple(access.indices[axis] for axis in self._grids[access.buffer]))

    def _with_loads(self, statement: ir.Statement, planes: dict[_Component, ir.Buffer]) -> ir.Statement:
        def redirected(load: ir.Access) -> ir.Access:
            key = self._component(load)
            return self._in(planes[key], load) if key and key in planes else load

        return walk.map_loads(statement, redirected) if planes else statement
