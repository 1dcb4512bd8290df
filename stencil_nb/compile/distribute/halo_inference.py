"""What one rank has to compute and to receive, found by going backwards through the program.

Halos are exchanged at the top of a loop, once in every few iterations, and after it. There a rank needs only
the planes that it owns. From each such point back to the one before, a statement is computed on the planes
that are needed later, and so needs the planes that it reads. Whatever is needed and not owned on arrival is
the halo. A statement does the same rows on every iteration, so that the loop stays one that the schedule can
block. On later iterations its outer rows are then computed from stale planes, and nothing needs them.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import assert_never

from stencil_nb.compile.distribute.collectives import is_placed
from stencil_nb.compile.distribute.intervals import Footprint, Planes, driver_of, union
from stencil_nb.compile.distribute.partition import Splitting
from stencil_nb.compile.ir import nodes as ir
from stencil_nb.compile.ir import walk
from stencil_nb.compile.passes.lowering.boundary_copies import leaves_steady_edges
from stencil_nb.compile.passes.lowering.double_buffering import plain_slices

Need = dict[ir.Buffer, Planes]
"""Every name that some rank will still use, with the planes of it that this rank will."""
Site = tuple[ir.Var, bool]
"""A loop's counter, and whether the exchange comes after the loop."""


def rows_of(statement: ir.ArrayStatement, splitting: Splitting) -> tuple[int | None, int]:
    """The axis along which ranks share a statement, and its length."""
    index = splitting.index(walk.target_of(statement))
    driver = 0 if isinstance(statement, ir.PartialReduce) else index and driver_of(index, statement.shape)
    return (driver, statement.shape[driver]) if isinstance(driver, int) else (None, 1)


def is_shared(statement: ir.Statement, splitting: Splitting) -> bool:
    return isinstance(statement, ir.PartialReduce) or is_placed(statement, splitting)


class Needs:
    def __init__(
        self, program: ir.Program, splitting: Splitting, rank: int, depths: Mapping[ir.Var, int]
    ) -> None:
        """`depths` gives the iterations between exchanges, by each loop's counter."""
        self._splitting, self._rank, self._depths = splitting, rank, depths
        ends = [s for s in (*program.inputs, *program.outputs) if isinstance(s, ir.Buffer)]
        self._lasting = set(map(splitting.memory, ends))
        self._renewing = _renewing(program, splitting)
        self.rows: dict[int, Planes] = defaultdict(Planes)
        """What it computes of each statement that is shared, by the statement's identity."""
        self.halos: dict[Site, Need] = defaultdict(dict)
        self._block(program.body, {b: self._owned(b) for b in program.outputs if self._is_split(b)})  # type: ignore[misc, arg-type]

        self.held: dict[ir.Buffer, Planes] = defaultdict(Planes)
        """The planes of each memory that it has room for."""
        for statement in walk.statements(program.body):
            if isinstance(statement, ir.ArrayStatement) and is_shared(statement, splitting):
                for access in walk.accesses(statement):
                    self._hold(access.buffer, self._touched(access, statement, self.rows[id(statement)]))
        for halos in self.halos.values():
            for buffer, planes in halos.items():
                self._hold(buffer, planes | self._owned(buffer))
        for buffer in filter(self._is_split, ends):
            self._hold(buffer, self._owned(buffer))

    def _is_split(self, symbol: ir.Symbol) -> bool:
        return isinstance(symbol, ir.Buffer) and self._splitting.axis(symbol) is not None

    def _owned(self, buffer: ir.Buffer) -> Planes:
        return self._splitting.owned(buffer, self._rank)

    def _hold(self, buffer: ir.Buffer, planes: Planes) -> None:
        self.held[self._splitting.memory(buffer)] |= planes

    def _touched(self, access: ir.Access, statement: ir.ArrayStatement, rows: Planes) -> Planes:
        index, (driver, _) = self._splitting.index(access), rows_of(statement, self._splitting)
        return Footprint.of(index, statement.shape, driver).image(rows) if index else Planes()

    def _block(self, block: ir.Block, after: Need) -> Need:
        need = dict(after)
        for statement in reversed(block):
            match statement:
                case ir.Allocate(buffer):
                    need.pop(buffer, None)
                case ir.Alias():
                    need = _moved_back(need, walk.moves(statement))
                case ir.If(_, then, otherwise):
                    need = _joined(self._block(then, need), self._block(otherwise, need))
                case ir.Loop():
                    need = self._loop(statement, need)
                case ir.Assign() | ir.Reduce() | ir.Fetch() | ir.PartialReduce():
                    self._array_statement(statement, need)
                case ir.Let() | ir.Check() | ir.AllReduce():
                    pass  # They read only arrays that every rank has whole.
                case ir.TargetSpecific():
                    raise ir.Unexpected(statement)
                case _:
                    assert_never(statement)
        return need

    def _array_statement(self, statement: ir.ArrayStatement, need: Need) -> None:
        splitting, target = self._splitting, walk.target_of(statement)
        if not is_shared(statement, splitting):
            for load, _ in splitting.split_loads(statement):
                planes = self._owned(load.buffer) if isinstance(statement, ir.Fetch) else Planes()
                need[load.buffer] = need.get(load.buffer, Planes()) | planes
                self._lasting.add(splitting.memory(load.buffer))
            return
        guide = statement.guide if isinstance(statement, ir.PartialReduce) else target
        assert guide
        index, (driver, count) = splitting.index(guide), rows_of(statement, splitting)
        assert index
        footprint, memory = Footprint.of(index, statement.shape, driver), splitting.memory(guide.buffer)
        if isinstance(statement, ir.PartialReduce):
            rows = replace(footprint, high=footprint.low).preimage(self._owned(memory), count)
        else:
            wanted = [planes for name, planes in need.items() if splitting.memory(name) is memory]
            rows = footprint.preimage(
                union([*wanted, *[self._owned(memory)] * (memory in self._lasting)]), count
            )
            if id(statement) in self._renewing and guide.buffer in need:
                need[guide.buffer] -= footprint.image(rows)
        self.rows[id(statement)] |= rows
        for load, _ in splitting.split_loads(statement):
            need[load.buffer] = need.get(load.buffer, Planes()) | self._touched(load, statement, rows)

    def _loop(self, loop: ir.Loop, after: Need) -> Need:
        symbols = (symbol for symbol in walk.written((loop,)) if isinstance(symbol, ir.Buffer))
        changing = set(map(self._splitting.memory, symbols))

        def exchange(need: Need, site: Site) -> Need:
            """What the loop leaves alone is fetched once, before it."""
            before = dict(need)
            for buffer in (name for name in need if self._splitting.memory(name) in changing):
                before[buffer] = self._owned(buffer)
                self.halos[site][buffer] = self.halos[site].get(buffer, Planes()) | (
                    need[buffer] - before[buffer]
                )
            return before

        at_end, carried = (
            exchange(after, (loop.counter, True)),
            [(c.symbol, c.following) for c in loop.carries],
        )
        at_top: Need = {}
        while True:
            need = at_top
            for _ in range(self._depths.get(loop.counter, 1)):
                need = self._block(loop.body, _joined(at_end, _moved_back(need, carried)))
            is_settled, at_top = (
                need.keys() <= at_top.keys(),
                _joined(at_top, exchange(need, (loop.counter, False))),
            )
            if is_settled:
                return _moved_back(at_top, [(c.symbol, c.initial) for c in loop.carries])


def _joined(one: Need, other: Need) -> Need:
    return one | {name: planes | one.get(name, Planes()) for name, planes in other.items()}


def _moved_back(need: Need, moves: list[tuple[ir.Symbol, ir.Symbol]]) -> Need:
    sources, before = dict(moves), dict[ir.Buffer, Planes]()
    for name, planes in need.items():
        source = sources.get(name, name)
        assert isinstance(source, ir.Buffer)
        before[source] = before.get(source, Planes()) | planes
    return before


def _renewing(program: ir.Program, splitting: Splitting) -> set[int]:
    """The statements that leave nothing stale in the planes that they write, by identity.

    The rest of those planes never changes, or is set next. So the second array of a swap is not exchanged.
    """
    writers: dict[ir.Buffer, list[ir.Statement]] = defaultdict(list)
    for statement in walk.statements(program.body):
        if (target := walk.target_of(statement)) and splitting.axis(target.buffer) is not None:
            writers[splitting.memory(target.buffer)].append(statement)
    return {
        id(statement)
        for each in writers.values()
        if len({walk.writes(s)[0] for s in each}) == 1 and all(is_placed(s, splitting) for s in each)
        for statement in each
        if isinstance(statement, ir.Assign)
        and plain_slices(statement)
        and leaves_steady_edges(statement, program.body)
    }
